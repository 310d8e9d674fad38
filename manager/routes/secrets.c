/* Values go in and never come out: no route returns one. */
#include "base/buf.h"
#include "base/clock.h"
#include "base/json.h"
#include "base/log.h"
#include "base/str.h"
#include "manager/api/api.h"
#include "manager/api/scope.h"
#include "manager/brokers/brokers.h"
#include "manager/core/manager.h"
#include "manager/core/store.h"
#include "manager/lifecycle/copies.h"
#include "manager/routes/internal.h"
#include "manager/tenant/secrets_internal.h"
#include "manager/tenant/workspace.h"

#define STALE_TEXT "these instances get the new value only when they are restarted"
#define STALE_BOUND_TEXT                                                                      \
    "these instances still hold what they were given before it was bound; restart them, and " \
    "revoke a key that they have seen"
#define REMOVED_TEXT "these instances need it to start, and have lost it already if it was bound"

enum {
    SECRETS_PER_WORKSPACE_MAX = 1000
};

/* Instances, by id. */
struct users {
    struct strv all;
    struct strv stale; /* whose sandboxes were given something that no longer holds */
};

static void users_done(struct users *users)
{
    strv_done(&users->all);
    strv_done(&users->stale);
}

/* An instance's own secret hides the workspace's. */
static bool uses(const struct instance *instance, const struct secret *secret)
{
    if (!streq(instance->workspace->id, secret->workspace) ||
        !instance_names_secret(instance, secret->name))
        return false;

    const struct secret *meant =
        secret_find_for(instance->manager, secret->workspace, instance->id, secret->name);
    return !meant || meant == secret;
}

/* A bound secret's placeholder outlasts its values. */
static bool find_users(struct manager *manager, const struct secret *secret, struct users *users)
{
    const uint64_t changed_ms = secret->binding ? secret->binding->since_ms : secret->updated_at_ms;

    for (const struct instance *i = NULL; (i = instance_next(manager, i));) {
        if (!uses(i, secret))
            continue;
        if (strv_add(&users->all, i->id) < 0 ||
            (i->sandbox && sandbox_info(i->sandbox)->started_ms &&
             sandbox_info(i->sandbox)->started_ms < changed_ms &&
             strv_add(&users->stale, i->id) < 0))
            return false;
    }
    return true;
}

static bool add_warning(cJSON *json, const struct strv *instances, const char *text)
{
    if (instances->len == 0)
        return true;

    AUTO_FREE char *ids = strv_join(instances, ", ");
    AUTO_FREE char *warning = ids ? str_format("%s: %s", text, ids) : NULL;
    return warning && json_add_str(cJSON_AddArrayToObject(json, "warnings"), NULL, warning);
}

/* `stale_text` is a warning about the instances that run on an old value, or NULL. */
static cJSON *secret_to_json(struct manager *manager, const struct secret *secret,
                             const char *stale_text)
{
    CLEANUP(users_done) struct users users = { 0 };
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    bool ok = json_add_str(json, "workspace_id", secret->workspace) &&
              json_add_str(json, "name", secret->name) &&
              json_add_time(json, "updated_at", secret->updated_at_ms) &&
              (!secret->binding || binding_add_to_json(secret->binding, json)) &&
              find_users(manager, secret, &users) && json_add_strv(json, "used_by", &users.all) &&
              json_add_strv(json, "stale", &users.stale) &&
              (!stale_text || add_warning(json, &users.stale, stale_text));

    return ok ? take_ptr(json) : NULL;
}

static bool add_secret(const struct api_request *req, const char *key, cJSON *to)
{
    const struct secret *secret = map_get(&req->manager->secrets->stored, key);

    return !secret || json_add(to, NULL, secret_to_json(req->manager, secret, NULL));
}

struct selection {
    const struct api_request *req;
    char only[WORKSPACE_ID_MAX + 1];
    struct api_listing listing;
};

static void select_secret(const char *key, void *value, void *arg)
{
    struct selection *selection = arg;
    const struct secret *secret = value;

    if (workspace_filter_admits(selection->req, selection->only, secret->workspace))
        api_listing_add_key(&selection->listing, key);
}

static void handle_list(struct api_request *req)
{
    struct selection selection = {
        .req = req,
        .listing = { .head = "{\"secrets\":[", .add = add_secret },
    };

    if (!workspace_filter_for_request(req, selection.only))
        return;
    map_each(&req->manager->secrets->stored, select_secret, &selection);
    api_reply_listing(req, &selection.listing);
}

struct change {
    struct api_request *req;
    struct workspace *workspace;
    struct secret *secret; /* listed as pending */
    size_t reserved_bytes; /* of the workspace's share, while the secret is on its way */
};

static void change_free(struct change *change)
{
    if (change->workspace)
        change->workspace->stored_bytes -= change->reserved_bytes;
    workspace_release(change->workspace);
    if (change->secret)
        LIST_REMOVE(change->secret, pending);
    secret_free(change->secret);
    free(change);
}

DEFINE_CLEANUP(struct change *, change_free)

/* The reply waits for them, so that the next request of a server finds the change made. */
static void tell_brokers(struct api_request *req, sandbox_done_fn *reply)
{
    struct error err;

    copies_note_secret(req->manager, req->params[0], req->params[1]);
    if (brokers_note_change(req->manager, req->params[0], req->params[1], reply, req, &err) < 0)
        reply(req, error_code(&err), &err);
}

static void reply_stored(void *userdata, int result, const struct error *err)
{
    struct api_request *req = userdata;
    const struct secret *secret = secret_find(req->manager, req->params[0], req->params[1]);

    if (result < 0)
        api_reply_failure(req, "secret_update_failed", err);
    else if (!secret)
        api_reply_error(req, 409, "secret_update_failed", "it was removed as soon as it was set");
    else
        api_reply_json(
            req, 200,
            secret_to_json(req->manager, secret, secret->binding ? STALE_BOUND_TEXT : STALE_TEXT));
}

static void on_stored(int result, const struct error *err, void *userdata)
{
    CLEANUP(change_freep) struct change *change = userdata;
    struct api_request *req = change->req;

    if (result < 0) {
        api_reply_failure(req, "secret_update_failed", err);
    } else if (secret_insert(req->manager, change->secret) < 0) {
        api_reply_json(req, 500, NULL);
    } else {
        struct secret *secret = take_ptr(change->secret);
        LIST_REMOVE(secret, pending);
        log_write(LOG_LEVEL_INFO, secret->workspace, NULL, "secret %s set by %s", secret->name,
                  req->caller.name);
        tell_brokers(req, reply_stored);
    }
}

/* The one that a new value replaces, since batches commit in order. */
static const struct secret *find_latest(struct manager *manager, const char *workspace,
                                        const char *name)
{
    const struct secret *secret;

    LIST_FOREACH(secret, &manager->secrets->pending, pending)
        if (streq(secret->workspace, workspace) && streq(secret->name, name))
            return secret;
    return secret_find(manager, workspace, name);
}

struct tally {
    const char *workspace;
    size_t count;
};

static void count_secret(UNUSED const char *key, void *value, void *arg)
{
    struct tally *tally = arg;

    tally->count += streq(((const struct secret *)value)->workspace, tally->workspace);
}

static size_t count_secrets(struct manager *manager, const char *workspace)
{
    struct tally tally = { .workspace = workspace };
    const struct secret *secret;

    map_each(&manager->secrets->stored, count_secret, &tally);
    LIST_FOREACH(secret, &manager->secrets->pending, pending)
        tally.count +=
            streq(secret->workspace, workspace) && !secret_find(manager, workspace, secret->name);
    return tally.count;
}

static int check_secret(struct manager *manager, const char *workspace, const char *name,
                        const char *value, struct error *err)
{
    if (!secret_name_is_valid(name))
        return error_say(err, EINVAL,
                         "a secret's name must be 1 to %d letters, digits, \"_\", \".\" or \"-\"",
                         SECRET_NAME_MAX);
    if (!value)
        return error_say(err, EINVAL, "the body must be {\"value\": \"...\"}");
    if (strlen(value) > SECRET_VALUE_MAX_BYTES)
        return error_say(err, E2BIG, "a secret may have at most %d bytes", SECRET_VALUE_MAX_BYTES);
    if (!find_latest(manager, workspace, name) &&
        count_secrets(manager, workspace) >= SECRETS_PER_WORKSPACE_MAX)
        return error_say(err, EDQUOT,
                         "workspace %s has %d secrets, which is the limit; remove some", workspace,
                         SECRETS_PER_WORKSPACE_MAX);
    return 0;
}

/* A member that was meant to bind must not be passed over, and the value then stored unbound. */
static int check_members(const cJSON *body, struct error *err)
{
    const cJSON *member;

    cJSON_ArrayForEach(member, body) {
        const char *key = member->string;

        if (streq(key, "unbind")
                ? !cJSON_IsBool(member)
                : !streq(key, "hosts") && (strcasestr(key, "host") || strcasestr(key, "bind")))
            return error_say(err, EINVAL,
                             "bind a secret with \"hosts\": [\"api.example.com\"], or unbind it "
                             "with \"unbind\": true");
    }
    return 0;
}

/* Seals the value with the body's binding, or else with the one that the secret has. */
static int seal(const struct api_request *req, const cJSON *body, char **ret_sealed,
                struct error *err)
{
    const struct secret *old = find_latest(req->manager, req->params[0], req->params[1]);
    const struct binding *earlier = old ? old->binding : NULL;
    const bool binds =
        json_get(body, "hosts") || json_get(body, "header") || json_get(body, "query");
    const bool unbinds = json_get_bool(body, "unbind");
    const char *value = json_get_str(body, "value");
    CLEANUP(binding_done) struct binding given = { 0 };

    if (check_members(body, err) < 0)
        return error_code(err);
    if (binds && unbinds)
        return error_say(err, EINVAL, "a secret is either bound or unbound; ask for one of them");
    if (unbinds || (!binds && !earlier))
        return secrets_seal(req->manager, value, ret_sealed, err);
    if (binds && binding_parse(body, &given, err) < 0)
        return error_code(err);
    if (!binds && !earlier->placeholder)
        return error_say(err, EINVAL, "its binding cannot be read; give --host again, or --unbind");
    return binding_seal(req->manager, binds ? &given : earlier, earlier, value, ret_sealed, err);
}

static int store_secret(struct change *change, const char *sealed, struct error *err)
{
    struct manager *manager = change->req->manager;
    struct secret *secret = change->secret =
        secret_new(change->workspace->id, change->req->params[1], sealed, clock_wall_ms());
    if (!secret)
        return error_oom(err);
    LIST_INSERT_HEAD(&manager->secrets->pending, secret, pending);
    if (secret_read_binding(manager, secret) < 0)
        return error_oom(err);

    size_t bytes = (size_t)secret_bytes(secret);
    size_t old_bytes = (size_t)secret_bytes(secret_find(manager, secret->workspace, secret->name));
    if (workspace_check_room(manager, change->workspace, bytes, old_bytes, err) < 0)
        return error_code(err);
    change->reserved_bytes = bytes;
    change->workspace->stored_bytes += bytes;

    struct store_batch *batch = store_batch_new();
    workspace_save(change->workspace, batch);
    store_batch_add(batch,
                    "INSERT OR REPLACE INTO secrets (workspace, name, sealed, updated_at_ms)"
                    " VALUES (?, ?, ?, ?)",
                    STORE_TEXT(secret->workspace), STORE_TEXT(secret->name), STORE_TEXT(sealed),
                    STORE_INT(secret->updated_at_ms));
    return store_commit(manager->store, batch, on_stored, change, err);
}

static void put_secret(struct api_request *req, const cJSON *body)
{
    AUTO_FREE char *sealed = NULL;
    CLEANUP(change_freep) struct change *change = calloc(1, sizeof(*change));
    struct error err = { 0 };

    if (!change) {
        api_reply_json(req, 500, NULL);
        return;
    }
    change->req = req;
    change->workspace = workspace_acquire_for_request(req, req->params[0]);
    if (!change->workspace)
        return;

    if (check_secret(req->manager, req->params[0], req->params[1], json_get_str(body, "value"),
                     &err) < 0 ||
        seal(req, body, &sealed, &err) < 0)
        api_reply_failure(req, "invalid_request", &err);
    else if (store_secret(change, sealed, &err) < 0)
        api_reply_failure(req, "secret_update_failed", &err);
    else
        change = NULL;
}

static void handle_put(struct api_request *req)
{
    AUTO_JSON cJSON *body = api_parse_body(req);
    if (!body)
        return;
    explicit_bzero(req->http->body, req->http->body_len);

    char *value = cJSON_GetStringValue(json_get(body, "value"));
    put_secret(req, body);
    if (value)
        explicit_bzero(value, strlen(value));
}

static void reply_deleted(void *userdata, int result, const struct error *err)
{
    struct api_request *req = userdata;
    const struct secret gone = { .workspace = req->params[0], .name = req->params[1] };
    CLEANUP(users_done) struct users users = { 0 };

    if (result < 0) {
        api_reply_failure(req, "secret_deletion_failed", err);
        return;
    }

    AUTO_JSON cJSON *json = cJSON_CreateObject();
    bool ok = json_add_str(json, "message", "secret deleted") &&
              json_add_str(json, "name", gone.name) && find_users(req->manager, &gone, &users) &&
              json_add_strv(json, "used_by", &users.all) &&
              add_warning(json, &users.all, REMOVED_TEXT);
    api_reply_json(req, 200, ok ? take_ptr(json) : NULL);
}

static void on_deleted(int result, const struct error *err, void *userdata)
{
    struct api_request *req = userdata;

    if (result < 0) {
        api_reply_failure(req, "secret_deletion_failed", err);
        return;
    }
    secret_remove(req->manager, req->params[0], req->params[1]);
    log_write(LOG_LEVEL_INFO, req->params[0], NULL, "secret %s removed by %s", req->params[1],
              req->caller.name);
    tell_brokers(req, reply_deleted);
}

static void handle_delete(struct api_request *req)
{
    const char *workspace = req->params[0], *name = req->params[1];
    if (!workspace_for_request(req, workspace))
        return;
    if (!secret_find(req->manager, workspace, name)) {
        api_reply_error(req, 404, "secret_not_found", "workspace %s has no secret %s", workspace,
                        name);
        return;
    }

    struct error err = { 0 };
    struct store_batch *batch = store_batch_new();
    store_batch_add(batch, "DELETE FROM secrets WHERE workspace = ? AND name = ?",
                    STORE_TEXT(workspace), STORE_TEXT(name));
    if (store_commit(req->manager->store, batch, on_deleted, req, &err) < 0)
        on_deleted(error_code(&err), &err, req);
}

int secrets_add_routes(struct manager *manager, struct error *err)
{
    static const struct api_route routes[] = {
        { HTTP_METHOD_GET, "/secrets", API_MANAGE, handle_list, "List secrets by name" },
        { HTTP_METHOD_PUT, "/workspaces/{workspace}/secrets/{name}", API_MANAGE, handle_put,
          "Set a secret, and bind it to hosts or unbind it" },
        { HTTP_METHOD_DELETE, "/workspaces/{workspace}/secrets/{name}", API_MANAGE, handle_delete,
          "Remove a secret" },
    };

    return api_add_routes(manager, routes, ARRAY_LEN(routes), err);
}
