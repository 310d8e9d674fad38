#include "manager/lifecycle/record.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "base/str.h"
#include "manager/core/manager.h"
#include "manager/instance/log.h"
#include "manager/lifecycle/copies.h"
#include "manager/lifecycle/history.h"
#include "manager/lifecycle/lifecycle.h"
#include "manager/sandbox/sandbox.h"
#include "manager/tenant/secrets.h"
#include "manager/tenant/workspace.h"
#include "manager/workers/assignment.h"

#include <sys/stat.h>

#define RECORD_VERSION 1
#define PENDING_SUFFIX ".pending"

struct tombstone {
    TAILQ_ENTRY(tombstone) link;
    struct workspace *workspace;
    char key[INSTANCE_KEY_DIGITS + 1];
    struct sandbox_request *request;
    void (*done)(void *userdata);
    void *userdata;
};

/* What the other hosts of a fleet need to know of it, which the sealed spec would not tell them. */
static bool add_entry(const struct instance *i, cJSON *record)
{
    cJSON *entry = cJSON_AddObjectToObject(record, "entry");

    return json_add_str(entry, "name", i->name) &&
           json_add_str(entry, "service_name", i->service_name) &&
           json_add_bool(entry, "from_dataplane", i->from_dataplane) &&
           json_add_bool(entry, "stillborn", instance_is_stillborn(i)) &&
           json_add_str(entry, "refusal", assignment_why_no_url(i)) &&
           json_add_strv(entry, "access", &i->spec.access) &&
           (!spec_is_anchored(&i->spec) || json_add_bool(entry, "anchored", true));
}

static int encode(const struct instance *i, char **ret, struct error *err)
{
    AUTO_FREE char *sealed = NULL;
    if (secrets_seal(i->manager, i->spec.text, &sealed, err) < 0)
        return error_wrap(err, "seal the spec");

    AUTO_JSON cJSON *json = cJSON_CreateObject();
    bool ok =
        json_add_u64(json, "version", RECORD_VERSION) && json_add_str(json, "name", i->name) &&
        json_add_str(json, "service_name", i->service_name) &&
        json_add_str(json, "sealed_spec", sealed) &&
        json_add_u64(json, "revision", i->generation) &&
        json_add_u64(json, "created_at_ms", i->created_at_ms) &&
        json_add_u64(json, "updated_at_ms", i->updated_at_ms) &&
        json_add_bool(json, "from_agentarea", i->from_agentarea) &&
        json_add_bool(json, "from_dataplane", i->from_dataplane) &&
        json_add_str(json, "image", i->image_pin) &&
        json_add_str(json, "package", i->package_pin) &&
        json_add_str(json, "transport", spec_transport_name(i->transport)) &&
        json_add_u64(json, "restarts", i->restarts) && json_add_bool(json, "has_run", i->has_run) &&
        json_add_u64(json, "ready_sandbox_ms", i->ready_sandbox_ms) &&
        json_add_bool(json, "asleep", i->state == INSTANCE_SLEEPING) &&
        json_add_bool(json, "stopped", i->stopped) && (!i->manager->fleet || add_entry(i, json)) &&
        (!i->history ||
         json_add(json, "history", cJSON_Duplicate(history_to_json(i->history), true)));

    *ret = ok ? cJSON_PrintUnformatted(json) : NULL;
    return *ret ? 0 : error_oom(err);
}

static int decode_spec(struct manager *manager, const char *sealed, struct spec *spec,
                       struct faults *faults, struct error *err)
{
    AUTO_WIPE char *text = NULL;
    AUTO_JSON cJSON *json = NULL;

    if (secrets_unseal(manager, sealed ?: "", &text, err) < 0 ||
        json_parse(text, strlen(text), CJSON_NESTING_LIMIT, &json, err) < 0)
        return error_wrap(err, "open its spec");
    spec_parse(json, spec, faults);
    if (!faults->invalid)
        return 0;
    if (!spec->text || faults->errors.len == 0)
        return error_oom(err);

    /* A release with a stricter rule must not let one tenant's spec keep the daemon down. */
    spec->refusal = str_format(
        "its stored spec is no longer accepted: %s; change the spec, or delete the instance",
        faults->errors.items[0]);
    return spec->refusal ? 0 : error_oom(err);
}

static int decode_progress(const cJSON *json, struct instance *i, struct error *err)
{
    i->generation = json_get_u64(json, "revision", 0);
    i->created_at_ms = json_get_u64(json, "created_at_ms", 0);
    i->updated_at_ms = json_get_u64(json, "updated_at_ms", 0);
    i->restarts = json_get_u64(json, "restarts", 0);
    i->from_agentarea = json_get_bool(json, "from_agentarea");
    i->has_run = json_get_bool(json, "has_run");
    i->ready_sandbox_ms = json_get_u64(json, "ready_sandbox_ms", 0);
    i->state = json_get_bool(json, "asleep") ? INSTANCE_SLEEPING : INSTANCE_STARTING;
    i->stopped = json_get_bool(json, "stopped");
    if (i->stopped)
        i->state = INSTANCE_STOPPED;
    i->stored = true;
    i->transport = i->spec.transport;
    for (enum spec_transport t = SPEC_TRANSPORT_STDIO; t <= SPEC_TRANSPORT_HTTP; t++)
        if (streq(spec_transport_name(t), json_get_str(json, "transport")))
            i->transport = t;

    if (str_set(&i->image_pin, json_get_str(json, "image")) < 0 ||
        str_set(&i->package_pin, json_get_str(json, "package")) < 0)
        return error_oom(err);
    return history_load(i, json_get(json, "history"), &i->history, err);
}

/* Stands in for a spec that cannot be read, so that its instance can be seen, changed or deleted.
 */
static int make_damaged_spec(struct spec *spec, struct error *err)
{
    spec_done(spec);
    spec->damaged = true;
    spec->text = strdup("{}");
    spec->refusal = str_format("its stored record is damaged: %s; give it a spec again, delete it, "
                               "or restore a backup",
                               err->text);
    return spec->text && spec->refusal ? 0 : error_oom(err);
}

/* Gives the draft a workspace and a key: new ones, with -EUCLEAN, if the row's are of no use. */
static int decode_place(struct manager *manager, const struct store_row *row,
                        struct instance_draft *draft, struct error *err)
{
    const char *key = store_row_text(row, 2);
    int r = 0;

    if (!sandbox_key_is_valid(key) || !str_copy(draft->key, sizeof draft->key, key)) {
        random_hex(draft->key, INSTANCE_KEY_DIGITS);
        r = error_say(err, EUCLEAN, "the name of its directory is not valid");
    }
    draft->workspace = workspace_hold(workspace_find(manager, store_row_text(row, 1)));
    if (draft->workspace)
        return r;
    if (workspace_acquire_solitary(manager, NULL, &draft->workspace, err) < 0)
        return error_code(err);
    return error_say(err, EUCLEAN, "its workspace is not stored");
}

static int decode(struct manager *manager, const struct store_row *row, struct error *err)
{
    const char *id = store_row_text(row, 0), *text = store_row_text(row, 3);
    CLEANUP(instance_draft_done) struct instance_draft draft = { 0 };
    CLEANUP(faults_done) struct faults faults = { 0 };
    AUTO_JSON cJSON *json = NULL;
    struct instance *instance;

    int r = decode_place(manager, row, &draft, err);
    if (!draft.workspace)
        return r;
    if (r >= 0)
        r = json_parse(text, strlen(text), JSON_DEFAULT_DEPTH, &json, err);
    if (r >= 0 && json_get_u64(json, "version", 0) > RECORD_VERSION)
        r = error_say(err, EPROTO, "it seems to be from a newer Bulkhead");
    if (r >= 0)
        r = decode_spec(manager, json_get_str(json, "sealed_spec"), &draft.spec, &faults, err);
    if (r == -ENOMEM || (r < 0 && make_damaged_spec(&draft.spec, err) < 0))
        return error_code(err);

    draft.from_dataplane = json_get_bool(json, "from_dataplane");
    draft.name = strdup(json_get_str(json, "name") ?: id);
    draft.service_name = strdup(json_get_str(json, "service_name") ?: id);
    if (!draft.name || !draft.service_name)
        return error_oom(err);
    instance_draft_charge(&draft);
    if (lifecycle_create(manager, id, NULL, &draft, &instance, err) < 0)
        return error_code(err);
    return decode_progress(json, instance, err);
}

static int on_instance_row(const struct store_row *row, void *manager, struct error *err)
{
    if (decode(manager, row, err) < 0)
        return error_wrap(err, "load instance %s", store_row_text(row, 0));
    return 0;
}

static struct tombstone *tombstone_new(struct workspace *workspace, const char *key)
{
    struct tombstone *tombstone = calloc(1, sizeof *tombstone);

    if (!tombstone)
        return NULL;
    tombstone->workspace = workspace_hold(workspace);
    str_copy(tombstone->key, sizeof tombstone->key, key);
    TAILQ_INSERT_TAIL(&workspace->manager->instances->tombstones, tombstone, link);
    return tombstone;
}

static void tombstone_free(struct tombstone *tombstone)
{
    TAILQ_REMOVE(&tombstone->workspace->manager->instances->tombstones, tombstone, link);
    sandbox_request_cancel(tombstone->request);
    workspace_release(tombstone->workspace);
    free(tombstone);
}

static void on_purged(void *userdata, int result, const struct error *failure)
{
    struct tombstone *tombstone = userdata;
    struct error err;

    tombstone->request = NULL;
    if (result >= 0) {
        struct store_batch *batch = store_batch_new();
        record_set_pending(tombstone->workspace->manager, tombstone->key, false);
        store_batch_add(batch, "DELETE FROM graves WHERE key = ?", STORE_TEXT(tombstone->key));
        result = store_commit(tombstone->workspace->manager->store, batch, NULL, NULL, &err);
        failure = &err;
    }
    if (result < 0)
        log_write(LOG_LEVEL_WARN, tombstone->workspace->id, NULL,
                  "delete the files %s: %s; the next start tries again", tombstone->key,
                  failure->text);
    if (tombstone->done)
        tombstone->done(tombstone->userdata);
    tombstone_free(tombstone);
}

static void purge(struct tombstone *tombstone)
{
    struct manager *manager = tombstone->workspace->manager;
    struct error err;

    instance_log_remove(manager, tombstone->key);
    if (sandbox_delete_files(manager, tombstone->workspace->slot, tombstone->key, on_purged,
                             tombstone, &tombstone->request, &err) < 0)
        on_purged(tombstone, error_code(&err), &err);
}

void record_purge(struct workspace *workspace, const char *key, void (*done)(void *userdata),
                  void *userdata)
{
    struct tombstone *tombstone = tombstone_new(workspace, key);

    if (!tombstone) {
        if (done)
            done(userdata);
        return;
    }
    tombstone->done = done;
    tombstone->userdata = userdata;
    purge(tombstone);
}

static int on_tombstone_row(const struct store_row *row, void *manager, struct error *err)
{
    struct workspace *workspace = workspace_find_slot(manager, (uint32_t)store_row_int(row, 1));

    if (!workspace || !sandbox_key_is_valid(store_row_text(row, 0)))
        return 0;
    return tombstone_new(workspace, store_row_text(row, 0)) ? 0 : error_oom(err);
}

int record_load(struct manager *manager, const char *workspace_id, struct error *err)
{
    return store_read_for(manager->store,
                          "SELECT id, workspace, key, record FROM instances"
                          " WHERE (?1 IS NULL AND workspace" STORE_IS_HERE
                          ") OR workspace = ?1 ORDER BY rowid",
                          workspace_id, on_instance_row, manager, err);
}

int record_load_all(struct manager *manager, struct error *err)
{
    struct tombstone *tombstone, *next;

    if (record_load(manager, NULL, err) < 0 ||
        store_read(manager->store, "SELECT key, slot FROM graves", on_tombstone_row, manager, err) <
            0)
        return error_code(err);

    TAILQ_FOREACH_SAFE(tombstone, &manager->instances->tombstones, link, next)
        purge(tombstone);

    /* A workspace that is gone took its files along. */
    struct store_batch *batch = store_batch_new();
    store_batch_add(batch, "DELETE FROM graves WHERE slot NOT IN (SELECT slot FROM workspaces)",
                    (struct store_value){ 0 });
    return store_commit(manager->store, batch, NULL, NULL, err);
}

bool record_is_purging(struct manager *manager, const char *key)
{
    const struct tombstone *tombstone;

    TAILQ_FOREACH(tombstone, &manager->instances->tombstones, link)
        if (streq(tombstone->key, key))
            return true;
    return false;
}

void record_stop(struct manager *manager)
{
    while (!TAILQ_EMPTY(&manager->instances->tombstones))
        tombstone_free(TAILQ_FIRST(&manager->instances->tombstones));
}

void record_set_pending(struct manager *manager, const char *key, bool pending)
{
    AUTO_FREE char *name = str_format("%s" PENDING_SUFFIX, key);

    if (name && pending)
        mknodat(manager->instances->logs_fd, name, S_IFREG | 0600, 0);
    else if (name)
        unlinkat(manager->instances->logs_fd, name, 0);
}

bool record_is_pending(struct manager *manager, const char *key)
{
    AUTO_FREE char *name = str_format("%s" PENDING_SUFFIX, key);

    return name && faccessat(manager->instances->logs_fd, name, F_OK, 0) == 0;
}

int record_insert(struct instance *i, store_done_fn *done, void *userdata, struct error *err)
{
    AUTO_FREE char *record = NULL;
    if (encode(i, &record, err) < 0)
        return error_code(err);

    struct store_batch *batch = store_batch_new();
    workspace_save(i->workspace, batch);
    store_batch_add(batch, "INSERT INTO instances (id, workspace, key, record) VALUES (?, ?, ?, ?)",
                    STORE_TEXT(i->id), STORE_TEXT(i->workspace->id), STORE_TEXT(i->key),
                    STORE_TEXT(record));
    if (store_commit(i->manager->store, batch, done, userdata, err) < 0)
        return error_code(err);
    i->stored = true;
    return 0;
}

static void add_tombstone(const struct instance *i, struct store_batch *batch)
{
    store_batch_add(batch, "INSERT OR IGNORE INTO graves (key, slot) VALUES (?, ?)",
                    STORE_TEXT(i->key), STORE_INT(i->workspace->slot));
}

int record_delete(struct instance *i, store_done_fn *done, void *userdata, struct error *err)
{
    struct store_batch *batch = store_batch_new();

    store_batch_add(batch, "DELETE FROM instances WHERE id = ?", STORE_TEXT(i->id));
    add_tombstone(i, batch);
    return store_commit(i->manager->store, batch, done, userdata, err);
}

static int add_update(const struct instance *i, struct store_batch *batch, struct error *err)
{
    AUTO_FREE char *record = NULL;

    if ((i->parent ? copy_record_add(i, batch, err) : encode(i, &record, err)) < 0) {
        store_batch_free(batch);
        return error_code(err);
    }
    if (i->parent)
        return 0;
    store_batch_add(batch, "UPDATE instances SET workspace = ?, key = ?, record = ? WHERE id = ?",
                    STORE_TEXT(i->workspace->id), STORE_TEXT(i->key), STORE_TEXT(record),
                    STORE_TEXT(i->id));
    return 0;
}

static int store_next(struct instance *instance, const struct instance *next,
                      struct store_batch *batch, store_done_fn *done, void *userdata,
                      struct error *err)
{
    if (add_update(next, batch, err) < 0 ||
        store_commit(instance->manager->store, batch, done, userdata, err) < 0)
        return error_code(err);
    instance->frozen = true;
    return 0;
}

int record_replace(struct instance *instance, const struct record_change *change,
                   store_done_fn *done, void *userdata, struct error *err)
{
    const struct instance_draft *draft = change->draft;
    struct instance next = *instance; /* borrows everything, and is only read */

    next.workspace = draft->workspace;
    next.name = draft->name;
    next.service_name = draft->service_name;
    next.spec = draft->spec;
    next.transport = draft->transport;
    next.image_pin = draft->image_pin;
    next.package_pin = draft->package_pin;
    next.history = change->history;
    next.generation += change->restarts;
    next.updated_at_ms = change->made_at_ms;
    memcpy(next.key, draft->key, sizeof next.key);

    struct store_batch *batch = store_batch_new();
    workspace_save(draft->workspace, batch);
    if (!streq(draft->key, instance->key))
        add_tombstone(instance, batch);
    return store_next(instance, &next, batch, done, userdata, err);
}

int record_set_stopped(struct instance *instance, bool stopped, store_done_fn *done, void *userdata,
                       struct error *err)
{
    struct instance next = *instance;

    if (instance->spec.damaged)
        return error_say(err, EBUSY, "%s", instance->spec.refusal);
    next.stopped = stopped;
    return store_next(instance, &next, store_batch_new(), done, userdata, err);
}

void record_thaw(struct instance *instance)
{
    instance->frozen = false;
    record_save(instance);
}

static void save(struct instance *instance, bool synced)
{
    if (!instance->stored || instance->frozen || instance->spec.damaged ||
        instance->state >= INSTANCE_STOPPING)
        return;

    struct store_batch *batch = store_batch_new();
    struct error err;

    if (!synced)
        store_batch_relax(batch); /* or its sync would hold up the next order's */
    if (add_update(instance, batch, &err) < 0 ||
        store_commit(instance->manager->store, batch, NULL, NULL, &err) < 0)
        log_write(LOG_LEVEL_WARN, instance->workspace->id, instance->id, "store its state: %s",
                  err.text);
}

void record_save(struct instance *instance)
{
    save(instance, false);
}

void record_save_synced(struct instance *instance)
{
    save(instance, true);
}

void instance_claim_for_agentarea(struct instance *instance)
{
    if (instance->from_agentarea)
        return;
    instance->from_agentarea = true;
    record_save(instance);
}
