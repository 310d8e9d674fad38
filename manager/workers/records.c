/* Each instance's sessions and caches, as named texts that only a worker reads. They are kept in
 * memory too, for a worker that starts. */
#include "manager/workers/internal.h"

#include "base/log.h"
#include "base/str.h"

#include <stdio.h>

enum {
    ROW_BYTES = 256 /* what a record counts for beside its body */
};

struct dropping {
    const char *prefix, *part; /* of its name, and of its body */
    struct strv names;
};

static size_t size_of(const char *body)
{
    return body ? ROW_BYTES + strlen(body) : 0;
}

/* A NULL body deletes it. Returns 0, -EDQUOT or -ENOMEM. */
static int keep(struct assignment *a, const char *name, const char *body, bool forced)
{
    char *old = map_get(&a->records, name);
    AUTO_FREE char *copy = body ? strdup(body) : NULL;

    if (body && !copy)
        return -ENOMEM;
    if (!assignment_charge(a, size_of(old), size_of(copy), forced))
        return -EDQUOT;
    if (!copy) {
        map_remove(&a->records, name);
    } else if (map_put(&a->records, name, copy) < 0) {
        assignment_charge(a, size_of(copy), size_of(old), true);
        return -ENOMEM;
    }
    if (str_after(name, RECORD_SESSION))
        a->sessions += (size_t)(copy != NULL) - (old != NULL);
    copy = old;
    return 0;
}

static void add_deletion(struct store_batch *batch, const struct assignment *a, const char *name)
{
    store_batch_add(batch, "DELETE FROM mcp_records WHERE instance_key = ? AND name = ?",
                    STORE_TEXT(a->key), STORE_TEXT(name));
}

void records_take(struct assignment *a, struct msg *m, struct store_batch **batch)
{
    uint64_t generation = msg_get_u64(m);
    const char *name = msg_get_str(m), *given = msg_get_str(m), *body = *given ? given : NULL;

    m->bad |= strlen(name) > RECORD_NAME_MAX;
    if (m->bad || !a || a->instance->original || streq(map_get(&a->records, name), body))
        return;
    /* What was learnt about a server that has been replaced since. */
    if (body && generation != a->instance->generation &&
        (str_after(name, RECORD_SERVER) || str_after(name, RECORD_CACHE)))
        return;

    int r = keep(a, name, body, false);
    if (r == 0 && body)
        store_batch_add(batch_of(batch),
                        "INSERT OR REPLACE INTO mcp_records (instance_key, name, body) "
                        "VALUES (?, ?, ?)",
                        STORE_TEXT(a->key), STORE_TEXT(name), STORE_TEXT(body));
    else if (r == 0)
        add_deletion(batch_of(batch), a, name);
    else if (a->worker && client_may_warn(a->worker))
        log_write(LOG_LEVEL_WARN, a->workspace->id, a->instance->id,
                  "a session or a cached list is not stored, and lasts only as long as the "
                  "workspace's worker: %s",
                  r == -EDQUOT ? "the workspace has its 64 MiB of sessions, lists and pins; end "
                                 "sessions, or lower BULKHEAD_MAX_SESSIONS"
                               : strerror(-r));
}

static void send_record(const char *name, void *body, void *a)
{
    struct msg *m = assignment_begin(a, WORKER_RECORD);

    msg_put_str(m, name);
    msg_put_str(m, body);
    assignment_end(a);
}

static void send_if_about_server(const char *name, void *body, void *a)
{
    if (str_after(name, RECORD_SERVER) || str_after(name, RECORD_CACHE))
        send_record(name, body, a);
}

void records_describe(struct assignment *a)
{
    const struct instance *parent = a->instance->parent;

    /* What its parent has listed spares a new copy a start. */
    if (parent && !map_get(&a->records, RECORD_SERVER) && !a->attached)
        map_each(&parent->assignment->records, send_if_about_server, a);
    map_each(&a->records, send_record, a);
}

static void collect(const char *name, void *body, void *arg)
{
    struct dropping *dropping = arg;

    if (str_after(name, dropping->prefix) && strstr(body, dropping->part) &&
        strv_add(&dropping->names, name) < 0)
        log_error("there is no memory to drop an outdated record");
}

static void drop_matching(struct assignment *a, const char *prefix, const char *part)
{
    struct dropping dropping = { prefix, part };
    struct store_batch *batch = NULL;
    struct error err;

    map_each(&a->records, collect, &dropping);
    STRV_FOREACH(name, &dropping.names)
        if (keep(a, name, NULL, true) == 0)
            add_deletion(batch_of(&batch), a, name);
    strv_done(&dropping.names);
    store_batch_relax(batch);
    if (batch && store_commit(a->instance->manager->store, batch, NULL, NULL, &err) < 0)
        log_write(LOG_LEVEL_WARN, a->workspace->id, a->instance->id, "drop its cache: %s",
                  err.text);
}

void records_drop(struct assignment *a, const char *prefix)
{
    drop_matching(a, prefix, "");
}

void workers_end_sessions(struct manager *manager, const char *caller)
{
    char lane[RECORD_NAME_MAX + 1], owner[RECORD_NAME_MAX + 1];
    struct worker_client *worker;

    snprintf(lane, sizeof lane, RECORD_LANE "%s", caller);
    snprintf(owner, sizeof owner, "\"caller\":\"%s\"", caller);
    for (struct instance *i = NULL; (i = instance_next(manager, i));) {
        if (i->assignment) {
            drop_matching(i->assignment, lane, "");
            drop_matching(i->assignment, RECORD_SESSION, owner);
        }
    }
    hubs_end(manager, caller);
    TAILQ_FOREACH(worker, &manager->workers->all, link) {
        msg_put_str(trunk_begin(worker->holder.trunk, WORKER_FORGET), caller);
        trunk_end(worker->holder.trunk);
    }
}

/* Only a modern server's record has that member, and only a legacy handshake is cached. */
const char *records_era(const struct assignment *a)
{
    const char *server = map_get(&a->records, RECORD_SERVER);

    if (!server || !strstr(server, "\"discovery\":"))
        return server ? "legacy" : "unknown";
    return map_get(&a->records, RECORD_CACHE "initialize/0") ? "dual" : "modern";
}

static void free_body(UNUSED const char *name, void *body, UNUSED void *arg)
{
    free(body);
}

void records_done(struct assignment *a)
{
    map_each(&a->records, free_body, NULL);
    map_done(&a->records);
}

static int on_row(const struct store_row *row, void *manager, struct error *err)
{
    const struct instance *instance = instance_find_key(manager, store_row_text(row, 0));

    if (instance &&
        keep(instance->assignment, store_row_text(row, 1), store_row_text(row, 2), true) < 0)
        return error_oom(err);
    return 0;
}

int records_load(struct manager *manager, const char *workspace_id, struct error *err)
{
    if (workspace_id)
        return store_read_for(manager->store, STORE_RECORDS_OF_WORKSPACE, workspace_id, on_row,
                              manager, err);

    /* A record can be written just after its instance's row has gone. */
    struct store_batch *batch = store_batch_new();

    store_batch_add(batch,
                    "DELETE FROM mcp_records WHERE instance_key NOT IN"
                    " (SELECT key FROM instances UNION ALL SELECT key FROM copies)",
                    { 0 });
    store_batch_relax(batch);
    if (store_read(manager->store, "SELECT instance_key, name, body FROM mcp_records", on_row,
                   manager, err) < 0) {
        store_batch_free(batch);
        return error_code(err);
    }
    return store_commit(manager->store, batch, NULL, NULL, err);
}
