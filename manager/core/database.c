/* A full disk must not stop the operator from deleting what filled it, and deleting is a commit. So
 * a file beside the database holds some space back, and gives it up a slice at a time: whoever
 * filled the disk may snatch a slice before SQLite does. */
#include "manager/core/database.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/str.h"

#include <sys/stat.h>

#define RESERVE_FILE "state.reserve"
#define RESERVE_BYTES ((off_t)(8 * MIB))
#define RESERVE_SLICE_BYTES ((off_t)(512 * KIB))

enum {
    RESERVE_REFILL_MS = 10000,
    BUSY_TIMEOUT_MS = 5000, /* only an operator's own sqlite3 can hold a lock */
    PREPARED_MAX = 96,
};

struct database {
    sqlite3 *db;
    struct store_mirror *mirror;
    struct {
        const char *sql;
        sqlite3_stmt *statement;
    } prepared[PREPARED_MAX];
    size_t prepared_count;
    bool temporary;
    bool relaxed; /* how the connection is set now */
    bool removed;
    int reserve_fd;
    bool reserve_whole;
    uint64_t refill_at_ms;
};

int database_error(sqlite3 *db, struct error *err)
{
    int code = sqlite3_errcode(db) & 0xff;
    int cause = code == SQLITE_IOERR || code == SQLITE_CANTOPEN ? sqlite3_system_errno(db) : 0;

    if (code == SQLITE_FULL || cause == ENOSPC || cause == EDQUOT ||
        sqlite3_extended_errcode(db) == SQLITE_IOERR_SHMSIZE)
        return error_say(err, ENOSPC, "the state directory's disk is full; free some space on it");
    if (code == SQLITE_CORRUPT || code == SQLITE_NOTADB)
        return error_say(err, EUCLEAN,
                         "%s; restore a backup, or move " STORE_FILE
                         "* away to start with no instances, whose files are kept",
                         sqlite3_errmsg(db));
    if (code == SQLITE_CONSTRAINT)
        return error_say(err, EEXIST, "%s", sqlite3_errmsg(db));
    if (code == SQLITE_NOMEM)
        return error_oom(err);
    if (cause != 0)
        return error_say(err, EIO, "%s: %s", sqlite3_errmsg(db), strerror(cause));
    return error_say(err, EIO, "%s", sqlite3_errmsg(db));
}

int database_exec(sqlite3 *db, const char *sql, struct error *err)
{
    return sqlite3_exec(db, sql, NULL, NULL, NULL) == SQLITE_OK ? 0 : database_error(db, err);
}

static bool reserve_release(struct database *database)
{
    struct stat st;

    if (database->reserve_fd < 0 || fstat(database->reserve_fd, &st) < 0 || st.st_size == 0)
        return false;
    database->reserve_whole = false;
    database->refill_at_ms = clock_now_ms() + RESERVE_REFILL_MS;
    return ftruncate(database->reserve_fd, MAX(st.st_size - RESERVE_SLICE_BYTES, 0)) == 0;
}

static void reserve_refill(struct database *database)
{
    if (database->reserve_fd < 0 || database->reserve_whole ||
        clock_now_ms() < database->refill_at_ms)
        return;
    database->reserve_whole = posix_fallocate(database->reserve_fd, 0, RESERVE_BYTES) == 0;
    database->refill_at_ms = clock_now_ms() + RESERVE_REFILL_MS;
}

static int create_private(const char *path, struct error *err)
{
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);

    return fd < 0 ? error_set(err, errno, "open %s", path) : fd;
}

static int connect_and_migrate(struct database *database, const char *path, struct error *err)
{
    const int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX;

    sqlite3_close(take_ptr(database->db));
    if (sqlite3_open_v2(path, &database->db, flags, NULL) != SQLITE_OK)
        return database->db ? database_error(database->db, err) : error_oom(err);
    sqlite3_busy_timeout(database->db, BUSY_TIMEOUT_MS);

    /* All reading is done at start-up, so a large cache would only cost memory. */
    if (database_exec(database->db,
                      "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;"
                      "PRAGMA cache_size = -512; PRAGMA temp_store = MEMORY;",
                      err) < 0 ||
        database_exec(database->db,
                      database->temporary ? "PRAGMA synchronous = OFF"
                                          : "PRAGMA synchronous = FULL",
                      err) < 0)
        return error_code(err);
    return schema_migrate(database->db, err);
}

/* SQLite would delete such a log, which has the last commits of the database that is missing. */
static bool has_only_log(const char *path)
{
    AUTO_FREE char *log_path = str_format("%s-wal", path);
    struct stat st;

    return (stat(path, &st) < 0 || st.st_size == 0) && log_path && stat(log_path, &st) == 0 &&
           st.st_size > 0;
}

DEFINE_CLEANUP(struct database *, database_close)

int database_open(const struct store_config *config, struct database **ret_database,
                  struct error *err)
{
    CLEANUP(database_closep) struct database *database = calloc(1, sizeof(*database));
    if (!database)
        return error_oom(err);
    database->reserve_fd = -1;
    database->temporary = config->temporary;

    AUTO_FREE char *path = str_format("%s/" STORE_FILE, config->directory);
    AUTO_FREE char *reserve_path = str_format("%s/" RESERVE_FILE, config->directory);
    if (!path || !reserve_path)
        return error_oom(err);

    if (has_only_log(path))
        return error_say(err, EUCLEAN,
                         "it is missing or empty, but " STORE_FILE "-wal is not; put it back, or "
                         "move that away too");

    /* SQLite would let everybody read it. Its other files take their mode from this one. */
    int fd = create_private(path, err);
    if (fd < 0)
        return fd;
    close(fd);
    if (!config->temporary && (database->reserve_fd = create_private(reserve_path, err)) < 0)
        return error_code(err);

    int r;
    do
        r = connect_and_migrate(database, path, err);
    while (r == -ENOSPC && reserve_release(database));
    if (r < 0)
        return r;

    reserve_refill(database);
    *ret_database = take_ptr(database);
    return 0;
}

static void forget_prepared(struct database *database)
{
    while (database->prepared_count > 0)
        sqlite3_finalize(database->prepared[--database->prepared_count].statement);
}

void database_close(struct database *database)
{
    if (!database)
        return;
    forget_prepared(database);
    sqlite3_close(database->db);
    fd_close(&database->reserve_fd);
    free(database);
}

struct store_row {
    sqlite3_stmt *query;
};

const char *store_row_text(const struct store_row *row, int column)
{
    const unsigned char *text = sqlite3_column_text(row->query, column);

    return text ? (const char *)text : "";
}

int64_t store_row_int(const struct store_row *row, int column)
{
    return sqlite3_column_int64(row->query, column);
}

static int read_rows(const struct store_row *row, store_row_fn *on_row, void *userdata,
                     struct error *err)
{
    int r = 0, step = SQLITE_DONE;

    while (r >= 0 && (step = sqlite3_step(row->query)) == SQLITE_ROW)
        r = on_row(row, userdata, err);
    if (r >= 0 && step != SQLITE_DONE) {
        database_error(sqlite3_db_handle(row->query), err);
        r = error_wrap(err, "read " STORE_FILE);
    }
    return MIN(r, 0);
}

int database_read(struct database *database, const char *sql, const char *text,
                  store_row_fn *on_row, void *userdata, struct error *err)
{
    struct store_row row = { 0 };
    int r;

    if (sqlite3_prepare_v2(database->db, sql, -1, &row.query, NULL) == SQLITE_OK &&
        (!text || sqlite3_bind_text(row.query, 1, text, -1, SQLITE_STATIC) == SQLITE_OK)) {
        r = read_rows(&row, on_row, userdata, err);
    } else {
        database_error(database->db, err);
        r = error_wrap(err, "read " STORE_FILE);
    }
    sqlite3_finalize(row.query);
    return r;
}

static sqlite3_stmt *prepare(struct database *database, const char *sql)
{
    for (size_t i = 0; i < database->prepared_count; i++)
        if (database->prepared[i].sql == sql)
            return database->prepared[i].statement;

    if (database->prepared_count == PREPARED_MAX)
        forget_prepared(database);
    sqlite3_stmt *statement = NULL;
    if (sqlite3_prepare_v3(database->db, sql, -1, SQLITE_PREPARE_PERSISTENT, &statement, NULL) !=
        SQLITE_OK)
        return NULL;
    database->prepared[database->prepared_count].sql = sql;
    database->prepared[database->prepared_count++].statement = statement;
    return statement;
}

int database_query(struct database *database, const char *sql, store_row_fn *on_row, void *userdata,
                   struct error *err)
{
    const struct store_row row = { prepare(database, sql) };
    int r = row.query ? read_rows(&row, on_row, userdata, err) : database_error(database->db, err);

    sqlite3_reset(row.query);
    return r;
}

sqlite3 *database_connection(const struct database *database)
{
    return database->db;
}

void database_set_mirror(struct database *database, struct store_mirror *mirror)
{
    database->mirror = mirror;
}

int database_run(struct database *database, const char *sql, const struct store_value *values,
                 size_t count, struct error *err)
{
    sqlite3_stmt *statement = prepare(database, sql);
    if (!statement)
        return database_error(database->db, err);

    int status = SQLITE_OK;
    for (size_t i = 0; i < count && status == SQLITE_OK; i++)
        status = values[i].kind == STORE_VALUE_INT
                     ? sqlite3_bind_int64(statement, (int)i + 1, values[i].number)
                     : sqlite3_bind_text(statement, (int)i + 1, values[i].text, -1, SQLITE_STATIC);
    if (status == SQLITE_OK)
        status = sqlite3_step(statement);

    int r = status == SQLITE_DONE || status == SQLITE_ROW ? 0 : database_error(database->db, err);
    sqlite3_reset(statement);
    sqlite3_clear_bindings(statement);
    return r;
}

static int choose_durability(struct database *database, struct thread_job *first,
                             struct thread_job *end, struct error *err)
{
    bool relaxed = true;
    for (struct thread_job *job = first; job != end; job = job->next)
        relaxed = relaxed && store_batch_of(job)->relaxed;
    if (database->temporary || relaxed == database->relaxed)
        return 0;

    const char *sql = relaxed ? "PRAGMA synchronous = NORMAL" : "PRAGMA synchronous = FULL";
    if (database_exec(database->db, sql, err) < 0)
        return error_code(err);
    database->relaxed = relaxed;
    return 0;
}

/* Commits the batches from `first` up to, but not including, `end` as one transaction. */
static int transact(struct database *database, struct thread_job *first, struct thread_job *end,
                    struct error *err)
{
    int r = choose_durability(database, first, end, err);

    if (r == 0)
        r = database_run(database, "BEGIN IMMEDIATE", NULL, 0, err);
    for (struct thread_job *job = first; r == 0 && job != end; job = job->next)
        for (const struct store_statement *s = store_batch_of(job)->first; r == 0 && s; s = s->next)
            r = database_run(database, s->sql, s->values, s->value_count, err);
    if (r == 0 && database->mirror)
        r = database->mirror->push(database->mirror, database, database->relaxed, err);
    if (r == 0)
        r = database_run(database, "COMMIT", NULL, 0, err);
    if (!sqlite3_get_autocommit(database->db))
        sqlite3_exec(database->db, "ROLLBACK", NULL, NULL, NULL);
    if (database->mirror)
        database->mirror->conclude(database->mirror, database, r == 0);
    return r;
}

/* After a checkpoint the log is written from its start again, over blocks that it already has. */
static bool rewind_log(struct database *database)
{
    return sqlite3_wal_checkpoint_v2(database->db, NULL, SQLITE_CHECKPOINT_RESTART, NULL, NULL) ==
           SQLITE_OK;
}

static int commit_alone(struct database *database, struct thread_job *job, struct error *err)
{
    int r = transact(database, job, job->next, err);

    if (r == -ENOSPC && rewind_log(database))
        r = transact(database, job, job->next, err);
    while (r == -ENOSPC && reserve_release(database)) {
        rewind_log(database);
        r = transact(database, job, job->next, err);
    }
    return r < 0 ? error_wrap(err, "save the state") : 0;
}

static void apply_alone(struct database *database, struct store_batch *batch)
{
    struct error err = { 0 };

    batch->result = commit_alone(database, &batch->job, &err);
    if (batch->result < 0 && (batch->err = malloc(sizeof(err))))
        *batch->err = err;
}

/* Commits go on, since deleting a server must work whatever has become of the file. */
static void notice_removal(struct database *database)
{
    int moved = 0;

    if (database->removed)
        return;
    sqlite3_file_control(database->db, "main", SQLITE_FCNTL_HAS_MOVED, &moved);
    database->removed = moved != 0;
    if (moved)
        log_error(STORE_FILE
                  " has been deleted or replaced, so no change will outlast this manager; "
                  "stop the daemon and restore a backup");
}

void database_apply(struct database *database, struct thread_job *batches)
{
    struct error ignored;

    /* If the shared transaction fails, each is tried alone, so that only the guilty ones fail. */
    if (!batches->next || transact(database, batches, NULL, &ignored) < 0)
        for (struct thread_job *job = batches; job; job = job->next)
            apply_alone(database, store_batch_of(job));
    reserve_refill(database);
    notice_removal(database);
}
