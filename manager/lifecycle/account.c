#include "manager/lifecycle/account.h"

#include "base/loop.h"
#include "base/str.h"
#include "manager/brokers/brokers.h"
#include "manager/core/manager.h"
#include "manager/lifecycle/copies.h"
#include "manager/lifecycle/errand.h"
#include "manager/lifecycle/lifecycle.h"
#include "manager/lifecycle/record.h"
#include "manager/tenant/secrets_internal.h"
#include "manager/tenant/workspace.h"
#include "manager/workers/assignment.h"

enum {
    /* A renewal is a launch, so a remote gets no more of them than a server that keeps ending. */
    RENEW_MIN_MS = LIFECYCLE_STABLE_MS,
    RETRY_MS = 30000,
    LIFE_MAX_S = 30 * 24 * 60 * 60,
};

/* NULL unless it can be renewed, and on the terms that its person has agreed to. */
static struct user_secret *find_account(const struct instance *instance)
{
    if (!instance->parent || copy_secret_state(instance, SPEC_OAUTH_SECRET) != USER_SECRET_SET)
        return NULL;

    struct user_secret *account = copy_find_secret(instance, SPEC_OAUTH_SECRET);
    return account->grant ? account : NULL;
}

int account_add_client_secret(const struct instance *instance, cJSON *order, struct error *err)
{
    const char *name = instance->spec.oauth.client_secret;
    AUTO_WIPE char *value = NULL;

    if (name && secrets_get(instance->manager, instance->workspace->id, name, &value, err) < 0)
        return error_wrap(err, "whoever manages the instance must mend oauth.client_secret");
    return json_add_str(order, "client_secret", value) ? 0 : error_oom(err);
}

static int keep_grant(struct instance *copy, const cJSON *result, struct error *err)
{
    struct user_secret *account = copy_find_secret(copy, SPEC_OAUTH_SECRET);
    const uint64_t life_ms = MIN(json_get_u64(result, "expires_in", 0), LIFE_MAX_S) * 1000;
    const char *grant = json_get_str(result, "grant");

    account->renew_at_ms = life_ms ? clock_wall_ms() + MAX(life_ms / 4 * 3, RENEW_MIN_MS) : 0;
    if (grant && secrets_seal(copy->manager, grant, &account->grant, err) < 0)
        return error_code(err);
    account_watch(copy);
    return 0;
}

static void resume_launch(struct instance *copy)
{
    if (copy->lifecycle->awaits_renewal) {
        copy->lifecycle->awaits_renewal = false;
        launch_get_secrets(copy);
    }
}

int account_connect(struct instance *parent, const char *user, const cJSON *result,
                    struct store_batch *batch, struct error *err)
{
    const char *token = json_get_str(result, "token") ?: "";

    if (copies_set_secret(parent, user, SPEC_OAUTH_SECRET, token, batch, err) < 0)
        return error_code(err);

    struct instance *copy = copy_find(parent, user);
    account_cancel(copy);
    return keep_grant(copy, result, err) < 0 ? error_code(err) : copy_record_add(copy, batch, err);
}

/* With the binding and the terms that it had, even if the spec has changed meanwhile. */
static int replace_token(struct instance *copy, const cJSON *result, struct error *err)
{
    const struct user_secret *old = copy_find_secret(copy, SPEC_OAUTH_SECRET);
    AUTO_FREE char *sealed = NULL;

    if (!old || !old->secret->binding)
        return error_say(err, ENOKEY, "the account has been disconnected");
    if (binding_seal(copy->manager, old->secret->binding, old->secret->binding,
                     json_get_str(result, "token") ?: "", &sealed, err) < 0)
        return error_code(err);
    if (copy_put_secret(copy, SPEC_OAUTH_SECRET, sealed, old->terms, old->secret->updated_at_ms) <
        0)
        return error_oom(err);
    if (keep_grant(copy, result, err) < 0)
        return error_code(err);
    record_save_synced(copy);
    return brokers_note_copy(copy, NULL, NULL, err);
}

/* With no terms it is suspended, so the person is asked to connect again. */
static void lapse(struct instance *copy, struct user_secret *account)
{
    *account->terms = '\0';
    free(take_ptr(account->grant));
    lifecycle_rest(copy, "your account's grant has ended; connect it again in the console");
    assignment_update(copy);
    record_save(copy);
}

static bool is_due(const struct user_secret *account)
{
    return account->renew_at_ms && account->renew_at_ms <= clock_wall_ms();
}

static void on_due(evutil_socket_t fd, short what, void *userdata);

static void set_timer(struct instance *copy, uint64_t after_ms)
{
    if (timer_set(&copy->lifecycle->renewal_due, copy->manager->base, after_ms, on_due, copy) < 0)
        instance_logf(copy, "bulkhead: no memory to plan the renewal of your account's token");
}

static void on_renewed(void *userdata, const cJSON *result, const struct error *failure)
{
    struct instance *copy = userdata;
    struct error err;

    copy->lifecycle->renewal = NULL;
    if (!failure && replace_token(copy, result, &err) < 0)
        failure = &err;

    struct user_secret *account = failure ? find_account(copy) : NULL;
    if (!account) {
        resume_launch(copy);
    } else if (failure->code == EKEYREVOKED) {
        lapse(copy, account);
    } else if (copy->lifecycle->awaits_renewal && is_due(account)) {
        lifecycle_fail(copy, "renew your account's token: %s", failure->text);
    } else {
        instance_logf(copy, "bulkhead: renew your account's token: %s", failure->text);
        set_timer(copy, RETRY_MS);
        resume_launch(copy);
    }
}

static int start_renewal(struct instance *copy, const struct user_secret *account,
                         struct error *err)
{
    AUTO_JSON cJSON *order = cJSON_CreateObject();
    AUTO_WIPE char *grant = NULL;

    if (secrets_unseal(copy->manager, account->grant, &grant, err) < 0 ||
        account_add_client_secret(copy, order, err) < 0)
        return error_code(err);
    if (!json_add_str(order, "grant", grant))
        return error_oom(err);
    return errand_start(copy, instance_user(copy), order, on_renewed, copy,
                        &copy->lifecycle->renewal, err);
}

/* A refresh token may be good only once, so a renewal is shared, and outlasts the sandbox. */
static void renew(struct instance *copy, const struct user_secret *account)
{
    struct error err;

    if (!copy->lifecycle->renewal && start_renewal(copy, account, &err) < 0)
        on_renewed(copy, NULL, &err);
}

static void on_due(UNUSED evutil_socket_t fd, UNUSED short what, void *userdata)
{
    struct instance *copy = userdata;
    const struct user_secret *account = find_account(copy);

    if (account && copy->sandbox && is_due(account))
        renew(copy, account);
    else
        account_watch(copy);
}

void account_watch(struct instance *instance)
{
    const struct user_secret *account = find_account(instance);
    const uint64_t now_ms = clock_wall_ms();

    if (account && account->renew_at_ms && instance->sandbox)
        set_timer(instance, MAX(account->renew_at_ms, now_ms) - now_ms);
}

bool account_delays_launch(struct instance *instance)
{
    struct lifecycle *l = instance->lifecycle;
    const struct user_secret *account = find_account(instance);

    /* A connector ends when its token is refused. */
    if (!account || (!is_due(account) && l->failures == 0 && !l->renewal))
        return false;
    lifecycle_set_state(instance, INSTANCE_STARTING);
    l->awaits_renewal = true;
    renew(instance, account);
    return true;
}

void account_cancel(struct instance *instance)
{
    errand_cancel(take_ptr(instance->lifecycle->renewal));
    event_drop(&instance->lifecycle->renewal_due);
}
