/* Durable state, in one SQLite database in the state directory.
 *
 * Modules read their tables once, at start-up, and answer from memory afterwards. Changes are
 * batches of statements that a thread commits, so a slow disk never stalls the event loop.
 * Batches commit in the order they were given, each whole or not at all; those that queue up
 * together share one sync. The tables are listed in schema.c. */
#pragma once

#include "base/error.h"

#define STORE_FILE "state.db"

/* After a workspace's id in SQL: it is served here (tenant/workspace.h). */
#define STORE_IS_HERE " NOT IN (SELECT away FROM workspaces WHERE away IS NOT NULL)"

/* The keys of the instances and copies of workspace ?1, and their sessions and caches. */
#define STORE_KEYS_OF_WORKSPACE                                                           \
    "SELECT key FROM instances WHERE workspace = ?1 UNION ALL SELECT c.key FROM copies c" \
    " JOIN instances i ON i.key = parent_key WHERE workspace = ?1"
#define STORE_RECORDS_OF_WORKSPACE                                           \
    "SELECT instance_key, name, body FROM mcp_records WHERE instance_key IN" \
    " (" STORE_KEYS_OF_WORKSPACE ")"

struct event_base;
struct store;
struct store_batch;
struct store_row;

struct store_config {
    const char *directory;
    /* The state dies with the process, so nothing is synced and no disk space is reserved. */
    bool temporary;
};

/* Opens or creates the database and brings its schema up to date.
 * Fails with -EPROTO if a newer release wrote it. */
MUST_USE int store_open(struct event_base *base, const struct store_config *config,
                        struct store **ret_store, struct error *err);

/* Commits what is queued, without calling anybody back, and frees the store. Accepts NULL. */
void store_close(struct store *store);

/* Reading blocks, so it is for start-up and for backups. A row is valid only during the callback,
 * which must not commit. A negative result from the callback ends the query and is returned. */
typedef int store_row_fn(const struct store_row *row, void *userdata, struct error *err);
MUST_USE int store_read(struct store *store, const char *sql, store_row_fn *on_row, void *userdata,
                        struct error *err);

/* The same with a value for ?1, which may be NULL. */
MUST_USE int store_read_for(struct store *store, const char *sql, const char *text,
                            store_row_fn *on_row, void *userdata, struct error *err);

const char *store_row_text(const struct store_row *row, int column); /* "" for an SQL NULL */
int64_t store_row_int(const struct store_row *row, int column);

struct store_value {
    enum {
        STORE_VALUE_END,
        STORE_VALUE_INT,
        STORE_VALUE_TEXT
    } kind;
    int64_t number;
    const char *text;
};

#define STORE_INT(n) ((struct store_value){ .kind = STORE_VALUE_INT, .number = (int64_t)(n) })
#define STORE_TEXT(s) ((struct store_value){ .kind = STORE_VALUE_TEXT, .text = (s) })

/* Building a batch needs no checks: a failed allocation, a NULL batch included, is remembered and
 * reported by the commit.
 *
 *     struct store_batch *batch = store_batch_new();
 *     store_batch_add(batch, "DELETE FROM graves WHERE key = ?", STORE_TEXT(key));
 *     int r = store_commit(store, batch, on_committed, instance, err);
 *
 * The statement must be a string literal: it is prepared once and found again by its address.
 * Values are copied. A NULL text is stored as NULL. */
struct store_batch *store_batch_new(void);
void store_batch_free(struct store_batch *batch);
void store_batch_add_values(struct store_batch *batch, const char *sql,
                            const struct store_value *values);
#define store_batch_add(batch, sql, ...) \
    store_batch_add_values(batch, "" sql, (const struct store_value[]){ __VA_ARGS__, { 0 } })

/* Marks a batch that must survive a crash of this process, but may be lost with the machine's
 * power. It then costs no sync. */
void store_batch_relax(struct store_batch *batch);

/* `result` is 0 once the batch is on disk. Otherwise nothing of it was stored, and `err` says why:
 * -ENOSPC for a full disk, -EEXIST for a broken constraint. */
typedef void store_done_fn(int result, const struct error *err, void *userdata);

/* Queues the batch and takes it over, also on failure (-ENOMEM, or -EBUSY for a full queue).
 * After success `done` runs exactly once, from the loop and never from inside this call. It cannot
 * be cancelled, so `userdata` must live until then. With no `done`, a failure is logged. */
MUST_USE int store_commit(struct store *store, struct store_batch *batch, store_done_fn *done,
                          void *userdata, struct error *err);

/* Commits the batch and blocks for the result. For start-up and for a restore. */
MUST_USE int store_commit_wait(struct store *store, struct store_batch *batch, struct error *err);

/* Another place that a transaction must reach before it is committed (fleet/mirror.h). */
struct database;
struct sqlite3;
struct store_mirror {
    int (*install)(struct sqlite3 *db, struct error *err);
    /* Both on the thread: before the commit, which a failure prevents, and after the outcome. */
    int (*push)(struct store_mirror *mirror, struct database *database, bool relaxed,
                struct error *err);
    void (*conclude)(struct store_mirror *mirror, struct database *database, bool committed);
    /* On the loop, after each batch and before its `done`. */
    void (*landed)(struct store_mirror *mirror);
};
MUST_USE int store_set_mirror(struct store *store, struct store_mirror *mirror, struct error *err);
void store_drop_mirror(struct store *store);

/* Blocks until the queue is empty and every callback has run. Call it before stopping the modules
 * that those callbacks belong to. */
void store_flush(struct store *store);
