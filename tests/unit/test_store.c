#include "base/buf.h"
#include "base/file.h"
#include "manager/core/store.h"
#include "tests/unit/support.h"

#include <event2/event.h>
#include <sqlite3.h>

struct fixture {
    void *scratch;
    struct store_config config;
    struct event_base *base;
    struct store *store;
    struct buf outcomes; /* a letter for each callback: "." for success, "x" for -EEXIST */
    char path[128];
};

static void reopen(struct fixture *f)
{
    struct error err;

    store_close(take_ptr(f->store));
    assert_ok(store_open(f->base, &f->config, &f->store, &err), err);
}

static int setup(void **state)
{
    struct fixture *f = *state = calloc(1, sizeof(*f));

    assert_int_equal(scratch_setup(&f->scratch), 0);
    f->config.directory = ((struct scratch *)f->scratch)->path;
    snprintf(f->path, sizeof(f->path), "%s/" STORE_FILE, f->config.directory);
    f->base = event_base_new();
    reopen(f);
    return 0;
}

static int teardown(void **state)
{
    AUTO_FREE struct fixture *f = *state;

    store_close(f->store);
    event_base_free(f->base);
    buf_done(&f->outcomes);
    return scratch_teardown(&f->scratch);
}

static void note_outcome(int result, UNUSED const struct error *err, void *userdata)
{
    struct fixture *f = userdata;

    buf_add_str(&f->outcomes, result == 0 ? "." : result == -EEXIST ? "x" : "?");
}

static void commit_graves(struct fixture *f, const char *first, const char *second)
{
    struct store_batch *batch = store_batch_new();
    struct error err;

    store_batch_add(batch, "INSERT INTO graves VALUES (?, ?)", STORE_TEXT(first), STORE_INT(1));
    store_batch_add(batch, "INSERT INTO graves VALUES (?, ?)", STORE_TEXT(second), STORE_INT(2));
    assert_ok(store_commit(f->store, batch, note_outcome, f, &err), err);
}

static int add_row(const struct store_row *row, void *out, UNUSED struct error *err)
{
    buf_addf(out, "%s ", store_row_text(row, 0));
    return 0;
}

static void assert_rows(struct fixture *f, const char *sql, const char *want)
{
    AUTO_BUF struct buf rows = { 0 };
    struct error err;

    assert_ok(store_read(f->store, sql, add_row, &rows, &err), err);
    assert_string_equal(buf_str(&rows), want);
}

static void test_a_failed_batch_takes_none_of_its_neighbours_with_it(void **state)
{
    struct fixture *f = *state;

    commit_graves(f, "a", "b");
    commit_graves(f, "c", "a");
    commit_graves(f, "d", "'; DROP TABLE graves; --");
    assert_string_equal(buf_str(&f->outcomes), "");
    while (f->outcomes.len < 3)
        event_base_loop(f->base, EVLOOP_ONCE);

    assert_string_equal(buf_str(&f->outcomes), ".x.");
    reopen(f);
    assert_rows(f, "SELECT key FROM graves ORDER BY rowid", "a b d '; DROP TABLE graves; -- ");
}

static void test_batches_commit_in_order_and_closing_loses_none(void **state)
{
    struct fixture *f = *state;
    struct error err;

    for (int i = 1; i <= 500; i++) {
        struct store_batch *batch = store_batch_new();
        store_batch_add(batch,
                        "INSERT INTO graves VALUES ('n', ?1) ON CONFLICT (key)"
                        " DO UPDATE SET slot = ?1 WHERE slot = ?1 - 1",
                        STORE_INT(i));
        if (i % 3)
            store_batch_relax(batch);
        assert_ok(store_commit(f->store, batch, note_outcome, f, &err), err);
    }
    reopen(f);
    assert_string_equal(buf_str(&f->outcomes), "");
    assert_rows(f, "SELECT slot FROM graves", "500 ");
}

static void test_a_batch_that_could_not_be_built_is_refused(void **state)
{
    struct fixture *f = *state;
    struct error err;

    store_batch_add(NULL, "DELETE FROM graves WHERE key = ?", STORE_TEXT("a"));
    assert_int_equal(store_commit(f->store, NULL, note_outcome, f, &err), -ENOMEM);
    store_flush(f->store);
    assert_string_equal(buf_str(&f->outcomes), "");
}

static void run_sql(const struct fixture *f, const char *sql)
{
    sqlite3 *db = NULL;

    assert_int_equal(sqlite3_open(f->path, &db), SQLITE_OK);
    assert_int_equal(sqlite3_exec(db, sql, NULL, NULL, NULL), SQLITE_OK);
    sqlite3_close(db);
}

static void test_a_newer_schema_is_refused_and_left_alone(void **state)
{
    struct fixture *f = *state;
    struct error err;

    commit_graves(f, "a", "b");
    assert_rows(f, "PRAGMA user_version", "4 ");
    store_close(take_ptr(f->store));
    run_sql(f, "PRAGMA user_version = 99");

    assert_int_equal(store_open(f->base, &f->config, &f->store, &err), -EPROTO);
    assert_contains(err.text, "schema version 99");
    assert_contains(err.text, f->path);

    run_sql(f, "PRAGMA user_version = 4");
    reopen(f);
    assert_rows(f, "SELECT key FROM graves ORDER BY key", "a b ");
}

static void test_a_file_that_is_no_database_is_refused_and_kept(void **state)
{
    struct fixture *f = *state;
    const char junk[] = "These are somebody's notes, and they are long enough for a header.";
    int dir_fd = ((struct scratch *)f->scratch)->fd;
    AUTO_FREE char *after = NULL;
    struct error err;

    store_close(take_ptr(f->store));
    assert_ok(file_replace(dir_fd, STORE_FILE, junk, strlen(junk), 0600, &err), err);
    assert_int_equal(store_open(f->base, &f->config, &f->store, &err), -EUCLEAN);
    assert_contains(err.text, "restore a backup");
    assert_ok(file_read(dir_fd, STORE_FILE, 4096, &after, &err), err);
    assert_string_equal(after, junk);
}

#define store_test(test) cmocka_unit_test_setup_teardown(test, setup, teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        store_test(test_a_failed_batch_takes_none_of_its_neighbours_with_it),
        store_test(test_batches_commit_in_order_and_closing_loses_none),
        store_test(test_a_batch_that_could_not_be_built_is_refused),
        store_test(test_a_newer_schema_is_refused_and_left_alone),
        store_test(test_a_file_that_is_no_database_is_refused_and_kept),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
