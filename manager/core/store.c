#include "manager/core/store.h"

#include "base/log.h"
#include "base/str.h"
#include "manager/core/database.h"

enum {
    QUEUED_BATCHES_MAX = 65536
};

struct store {
    struct database *database;
    struct thread *thread;
    struct store_mirror *mirror;
};

struct store_batch *store_batch_new(void)
{
    return calloc(1, sizeof(struct store_batch));
}

void store_batch_free(struct store_batch *batch)
{
    if (!batch)
        return;
    while (batch->first) {
        struct store_statement *statement = batch->first;
        batch->first = statement->next;
        free(statement);
    }
    free(batch->err);
    free(batch);
}

void store_batch_add_values(struct store_batch *batch, const char *sql,
                            const struct store_value *values)
{
    if (!batch)
        return;

    size_t count = 0, text_bytes = 0;
    for (; values[count].kind != STORE_VALUE_END; count++)
        if (values[count].text)
            text_bytes += strlen(values[count].text) + 1;

    struct store_statement *statement =
        malloc(sizeof(*statement) + count * sizeof(values[0]) + text_bytes);
    if (!statement) {
        batch->incomplete = true;
        return;
    }
    *statement = (struct store_statement){ .sql = sql, .value_count = count };

    char *texts = (char *)&statement->values[count];
    for (size_t i = 0; i < count; i++) {
        statement->values[i] = values[i];
        if (values[i].text) {
            statement->values[i].text = texts;
            texts = stpcpy(texts, values[i].text) + 1;
        }
    }

    if (batch->last)
        batch->last->next = statement;
    else
        batch->first = statement;
    batch->last = statement;
}

void store_batch_relax(struct store_batch *batch)
{
    if (batch)
        batch->relaxed = true;
}

static void run_batches(struct thread_job *jobs, void *userdata)
{
    const struct store *store = userdata;

    database_apply(store->database, jobs);
}

static void finish_batch(struct thread_job *job, bool abandoned, void *userdata)
{
    const struct store *store = userdata;
    static const struct error no_error, no_memory = { .code = ENOMEM, .text = "out of memory" };
    struct store_batch *batch = store_batch_of(job);
    const struct error *err = batch->result == 0 ? &no_error : batch->err ? batch->err : &no_memory;

    if (store->mirror && !abandoned)
        store->mirror->landed(store->mirror);
    if (batch->done && !abandoned)
        batch->done(batch->result, err, batch->userdata);
    else if (batch->result < 0)
        log_error("%s", err->text);
    store_batch_free(batch);
}

DEFINE_CLEANUP(struct store *, store_close)

int store_open(struct event_base *base, const struct store_config *config, struct store **ret_store,
               struct error *err)
{
    CLEANUP(store_closep) struct store *store = calloc(1, sizeof(*store));
    if (!store)
        return error_oom(err);

    const struct thread_config thread = {
        .name = "store",
        .run = run_batches,
        .finish = finish_batch,
        .userdata = store,
        .max_jobs = QUEUED_BATCHES_MAX,
    };
    if (database_open(config, &store->database, err) < 0)
        return error_wrap(err, "open %s/" STORE_FILE, config->directory);
    if (thread_new(base, &thread, &store->thread, err) < 0)
        return error_code(err);

    *ret_store = take_ptr(store);
    return 0;
}

void store_close(struct store *store)
{
    if (!store)
        return;
    thread_free(store->thread);
    database_close(store->database);
    free(store);
}

int store_read(struct store *store, const char *sql, store_row_fn *on_row, void *userdata,
               struct error *err)
{
    return store_read_for(store, sql, NULL, on_row, userdata, err);
}

int store_read_for(struct store *store, const char *sql, const char *text, store_row_fn *on_row,
                   void *userdata, struct error *err)
{
    thread_wait(store->thread);
    return database_read(store->database, sql, text, on_row, userdata, err);
}

int store_commit(struct store *store, struct store_batch *batch, store_done_fn *done,
                 void *userdata, struct error *err)
{
    if (!batch || batch->incomplete) {
        store_batch_free(batch);
        return error_oom(err);
    }
    batch->done = done;
    batch->userdata = userdata;
    if (thread_submit(store->thread, &batch->job) < 0) {
        store_batch_free(batch);
        return error_say(err, EBUSY,
                         "%d changes are waiting for the state directory's disk; try again later",
                         QUEUED_BATCHES_MAX);
    }
    return 0;
}

int store_commit_wait(struct store *store, struct store_batch *batch, struct error *err)
{
    if (!batch || batch->incomplete) {
        store_batch_free(batch);
        return error_oom(err);
    }
    thread_wait(store->thread);
    database_apply(store->database, &batch->job);

    int r = batch->result;
    if (batch->err)
        *err = *batch->err;
    else if (r < 0)
        r = error_oom(err);
    store_batch_free(batch);
    return r;
}

int store_set_mirror(struct store *store, struct store_mirror *mirror, struct error *err)
{
    thread_wait(store->thread);
    database_set_mirror(store->database, store->mirror = mirror);
    return mirror->install(database_connection(store->database), err);
}

void store_drop_mirror(struct store *store)
{
    thread_wait(store->thread);
    database_set_mirror(store->database, store->mirror = NULL);
}

void store_flush(struct store *store)
{
    if (store)
        thread_flush(store->thread);
}
