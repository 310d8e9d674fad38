/* The SQLite side of the store. Everything here blocks, and one thread at a time may use it. */
#pragma once

#include "manager/core/store.h"
#include "manager/core/thread.h"

#include <sqlite3.h>

struct database;

struct store_statement {
    struct store_statement *next;
    const char *sql;
    size_t value_count;
    struct store_value values[]; /* their texts follow, in the same allocation */
};

struct store_batch {
    struct thread_job job;
    struct store_statement *first, *last;
    bool incomplete; /* an allocation failed while it was built */
    bool relaxed;
    store_done_fn *done;
    void *userdata;
    int result;
    struct error *err; /* of a failure; NULL also if there was no memory for it */
};

static inline struct store_batch *store_batch_of(struct thread_job *job)
{
    return CONTAINER_OF(job, struct store_batch, job);
}

int database_open(const struct store_config *config, struct database **ret_database,
                  struct error *err);
void database_close(struct database *database);

int database_read(struct database *database, const char *sql, const char *text,
                  store_row_fn *on_row, void *userdata, struct error *err);

/* Both keep the statement prepared, so it must be a string literal. */
int database_run(struct database *database, const char *sql, const struct store_value *values,
                 size_t count, struct error *err);
int database_query(struct database *database, const char *sql, store_row_fn *on_row, void *userdata,
                   struct error *err);

sqlite3 *database_connection(const struct database *database);
void database_set_mirror(struct database *database, struct store_mirror *mirror);

/* Carries out a list of batches in order, and leaves each one's outcome in it. */
void database_apply(struct database *database, struct thread_job *batches);

/* Runs statements that take no values. A failure is -ENOSPC, -EEXIST, -ENOMEM, -EUCLEAN or -EIO. */
int database_exec(sqlite3 *db, const char *sql, struct error *err);

/* Turns the connection's last failure into an error, as above. */
int database_error(sqlite3 *db, struct error *err);

/* Brings a database of any earlier version, an empty one included, up to this release's. */
int schema_migrate(sqlite3 *db, struct error *err);
