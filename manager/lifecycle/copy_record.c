/* Copies in the database. A record is sealed as a whole, since its terms are a digest of values
 * that may be guessed. A deleted row leaves a tombstone, by a trigger. */
#include "base/log.h"
#include "base/str.h"
#include "manager/core/manager.h"
#include "manager/lifecycle/copies.h"
#include "manager/lifecycle/lifecycle.h"
#include "manager/lifecycle/record.h"
#include "manager/sandbox/sandbox.h"
#include "manager/tenant/secrets_internal.h"
#include "manager/tenant/workspace.h"

#define RECORD_VERSION 1

struct loading {
    struct manager *manager;
    struct store_batch *batch;
};

static bool add_secrets(const struct instance *copy, cJSON *all)
{
    const struct user_secret *given;

    LIST_FOREACH(given, &copy->copy->secrets, link) {
        cJSON *json = cJSON_AddObjectToObject(all, given->secret->name);

        if (!json_add_str(json, "sealed", given->secret->sealed) ||
            !json_add_str(json, "terms", given->terms) ||
            !json_add_str(json, "grant", given->grant) ||
            (given->renew_at_ms && !json_add_u64(json, "renew_at_ms", given->renew_at_ms)) ||
            !json_add_u64(json, "updated_at_ms", given->secret->updated_at_ms))
            return false;
    }
    return all;
}

int copy_record_add(const struct instance *copy, struct store_batch *batch, struct error *err)
{
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    bool ok = json_add_u64(json, "version", RECORD_VERSION) &&
              json_add_u64(json, "generation", copy->generation) &&
              json_add_u64(json, "changes", copy->copy->changes) &&
              json_add_str(json, "transport", spec_transport_name(copy->transport)) &&
              json_add_u64(json, "ready_sandbox_ms", copy->ready_sandbox_ms) &&
              add_secrets(copy, cJSON_AddObjectToObject(json, "secrets"));
    AUTO_FREE char *text = ok ? cJSON_PrintUnformatted(json) : NULL, *sealed = NULL;

    if (!text)
        return error_oom(err);
    if (secrets_seal(copy->manager, text, &sealed, err) < 0)
        return error_code(err);
    workspace_save(copy->copy->home, batch);
    store_batch_add(batch,
                    "INSERT INTO copies (key, parent_key, user, home, sealed)"
                    " VALUES (?, ?, ?, ?, ?)"
                    " ON CONFLICT (key) DO UPDATE SET sealed = excluded.sealed",
                    STORE_TEXT(copy->key), STORE_TEXT(copy->parent->key),
                    STORE_TEXT(copy->copy->user), STORE_TEXT(copy->copy->home->id),
                    STORE_TEXT(sealed));
    return 0;
}

void copy_record_add_deletion(const char *key, struct store_batch *batch)
{
    store_batch_add(batch, "DELETE FROM copies WHERE key = ?", STORE_TEXT(key));
}

static int open_record(struct manager *manager, const char *sealed, cJSON **ret, struct error *err)
{
    AUTO_FREE char *text = NULL;

    if (secrets_unseal(manager, sealed, &text, err) < 0 ||
        json_parse(text, strlen(text), JSON_DEFAULT_DEPTH, ret, err) < 0)
        return error_code(err);
    if (json_get_u64(*ret, "version", 0) > RECORD_VERSION)
        return error_say(err, EPROTO, "it seems to be from a newer Bulkhead");
    return 0;
}

static int decode(const cJSON *json, struct instance *copy, struct error *err)
{
    const cJSON *secret;

    copy->state = INSTANCE_STARTING; /* until it is known whether its sandbox still runs */
    copy->generation = json_get_u64(json, "generation", 0);
    copy->copy->changes = json_get_u64(json, "changes", 0);
    copy->ready_sandbox_ms = json_get_u64(json, "ready_sandbox_ms", 0);
    for (enum spec_transport t = SPEC_TRANSPORT_STDIO; t <= SPEC_TRANSPORT_HTTP; t++)
        if (streq(spec_transport_name(t), json_get_str(json, "transport")))
            copy->transport = t;
    cJSON_ArrayForEach(secret, json_get(json, "secrets"))
        if (copy_put_secret(copy, secret->string ?: "", json_get_str(secret, "sealed") ?: "",
                            json_get_str(secret, "terms") ?: "",
                            json_get_u64(secret, "updated_at_ms", 0)) < 0)
            return error_oom(err);

    struct user_secret *account = copy_find_secret(copy, SPEC_OAUTH_SECRET);
    if (!account)
        return 0;
    secret = json_get(json_get(json, "secrets"), SPEC_OAUTH_SECRET);
    account->renew_at_ms = json_get_u64(secret, "renew_at_ms", 0);
    return str_set(&account->grant, json_get_str(secret, "grant")) < 0 ? error_oom(err) : 0;
}

static int on_row(const struct store_row *row, void *arg, struct error *err)
{
    const struct loading *loading = arg;
    const char *key = store_row_text(row, 0), *user = store_row_text(row, 2);
    struct instance *parent = instance_find_key(loading->manager, store_row_text(row, 1)), *copy;
    struct workspace *home = workspace_find(loading->manager, store_row_text(row, 3));
    bool has_place = home && home->personal && !home->damaged && sandbox_key_is_valid(key) &&
                     strlen(key) == INSTANCE_KEY_DIGITS;
    AUTO_JSON cJSON *json = NULL;

    if (!has_place || !parent || !instance_is_listed(parent) || copy_find(parent, user)) {
        copy_record_add_deletion(key, loading->batch);
        if (has_place)
            record_purge(home, key, NULL, NULL);
        return 0;
    }
    int r = open_record(loading->manager, store_row_text(row, 4), &json, err);
    if (r == -ENOMEM || r == -EPROTO)
        return error_wrap(err, "load a copy of instance %s", parent->id);
    if (r < 0)
        log_write(LOG_LEVEL_ERROR, parent->workspace->id, parent->id,
                  "the secrets of %s are lost, and must be given again: %s", user, err->text);
    if (lifecycle_create_copy(parent, user, home, key, &copy, err) < 0)
        return error_code(err);
    sandbox_tell_owner(loading->manager, home->slot, parent->workspace->slot);
    return decode(json, copy, err);
}

int copy_record_load(struct manager *manager, const char *workspace_id, struct error *err)
{
    struct loading loading = { manager, store_batch_new() };

    /* Newest first: an older one of the same person is left of a deletion that was not stored. */
    if (store_read_for(
            manager->store,
            "SELECT key, parent_key, user, home, sealed FROM copies WHERE iif(?1 IS NULL,"
            " home NOT IN (SELECT id FROM workspaces WHERE away IS NOT NULL),"
            " parent_key IN (SELECT key FROM instances WHERE workspace = ?1))"
            " ORDER BY rowid DESC",
            workspace_id, on_row, &loading, err) < 0) {
        store_batch_free(loading.batch);
        return error_code(err);
    }
    store_batch_relax(loading.batch);
    return store_commit(manager->store, loading.batch, NULL, NULL, err);
}
