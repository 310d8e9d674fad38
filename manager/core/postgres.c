#include "manager/core/postgres.h"

#include "base/buf.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/str.h"
#include "base/units.h"
#include "manager/core/manager.h"
#include "manager/core/postgres_dial.h"
#include "manager/core/thread.h"

#include <poll.h>
#include <sys/eventfd.h>

#define CONNECT_TIMEOUT_S "10"

enum {
    QUERIES_MAX = 8192,
    OPTIONS_MAX = 10,
    PARAMS_MAX = ARRAY_LEN(((struct postgres_request *)0)->params),
};

struct postgres {
    struct thread *thread;
    int stop_fd; /* readable once the thread is to stop waiting */
    char *url, *connect_timeout;
    const char *keywords[OPTIONS_MAX + 1], *values[OPTIONS_MAX + 1];
    size_t option_count;
    PGconn *connection; /* the thread's */
    int dial_fd;        /* the thread's; a dial goes on when the query that began it times out */
};

struct postgres_query {
    struct thread_job job;
    const char *sql;
    char *params[PARAMS_MAX];
    int param_count;
    uint64_t deadline_ms;
    postgres_done_fn *done; /* the loop's; NULL once cancelled */
    void *userdata;
    PGresult *rows;
    struct error err;
};

static int connection_error(const struct postgres *postgres, struct error *err)
{
    AUTO_BUF struct buf reasons = { 0 };

    /* There is a line for each host that was tried. Indented lines are advice. */
    for (const char *line = PQerrorMessage(postgres->connection); *line;) {
        size_t length = strcspn(line, "\n");

        if (*line != '\t')
            buf_addf(&reasons, "%s%.*s", reasons.len ? "; " : "", (int)length, line);
        line += length + (line[length] == '\n');
    }
    return error_say(err, ENOTCONN, "Postgres: %s", buf_str(&reasons));
}

static int wait_for(const struct postgres *postgres, int fd, short events,
                    struct postgres_query *query)
{
    struct pollfd fds[] = {
        { .fd = postgres->stop_fd, .events = POLLIN },
        { .fd = fd, .events = events },
    };
    int ready;

    do {
        uint64_t now = clock_now_ms();
        ready = now < query->deadline_ms ? poll(fds, 2, (int)(query->deadline_ms - now)) : 0;
    } while (ready < 0 && errno == EINTR);
    if (ready <= 0 || fds[0].revents)
        return error_say(&query->err, ETIMEDOUT, "Postgres did not answer in time");
    return 0;
}

static void ignore_notice(UNUSED void *arg, UNUSED const char *message)
{
}

static int open_connection(struct postgres *postgres, struct postgres_query *query)
{
    if (postgres->dial_fd < 0)
        postgres->dial_fd = postgres_dial(postgres->keywords, postgres->values, &query->err);
    if (postgres->dial_fd < 0 || wait_for(postgres, postgres->dial_fd, POLLIN, query) < 0)
        return error_code(&query->err);

    PGconn *connection = postgres->connection = postgres_dial_finish(&postgres->dial_fd);
    if (!connection)
        return error_oom(&query->err);
    PQsetNoticeProcessor(connection, ignore_notice, NULL);
    if (PQstatus(connection) != CONNECTION_OK || PQsetnonblocking(connection, true) < 0)
        return connection_error(postgres, &query->err);
    return 0;
}

/* Fails only if the connection is no longer of use. */
static int exchange(struct postgres *postgres, struct postgres_query *query)
{
    PGconn *connection = postgres->connection;
    if (!PQsendQueryParams(connection, query->sql, query->param_count, NULL,
                           (const char *const *)query->params, NULL, NULL, 0))
        return connection_error(postgres, &query->err);

    for (;;) {
        int unsent = PQflush(connection);
        if (unsent < 0 || !PQconsumeInput(connection))
            return connection_error(postgres, &query->err);
        while (!PQisBusy(connection)) {
            PGresult *rows = PQgetResult(connection);
            if (!rows)
                return PQstatus(connection) == CONNECTION_OK
                           ? 0
                           : connection_error(postgres, &query->err);
            PQclear(query->rows);
            query->rows = rows;
        }
        if (wait_for(postgres, PQsocket(connection), unsent ? POLLIN | POLLOUT : POLLIN, query) < 0)
            return error_code(&query->err);
    }
}

static int attempt(struct postgres *postgres, struct postgres_query *query)
{
    query->err.code = 0;
    int r = postgres->connection ? 0 : open_connection(postgres, query);
    if (r == 0)
        r = exchange(postgres, query);
    if (r < 0)
        PQfinish(take_ptr(postgres->connection));
    return r;
}

static void run_query(struct postgres *postgres, struct postgres_query *query)
{
    /* A connection that has been idle may have died with a restart of the server, and an earlier
     * query's dial may have failed long ago. */
    bool reused = postgres->connection || postgres->dial_fd >= 0;
    int r = attempt(postgres, query);
    if (r == -ENOTCONN && reused)
        r = attempt(postgres, query);
    if (r < 0 || PQresultStatus(query->rows) == PGRES_TUPLES_OK)
        return;

    const char *state = PQresultErrorField(query->rows, PG_DIAG_SQLSTATE);
    const char *text = PQresultErrorField(query->rows, PG_DIAG_MESSAGE_PRIMARY);
    int code = streq(state, "42P01") ? ENOENT : streq(state, "42703") ? ENODATA : EIO;
    error_format(&query->err, code, false, "Postgres: %s", text ? text : "the query failed");
}

static void run_queries(struct thread_job *jobs, void *userdata)
{
    struct postgres *postgres = userdata;

    for (struct thread_job *job = jobs; job; job = job->next) {
        struct postgres_query *query = CONTAINER_OF(job, struct postgres_query, job);
        struct pollfd stop = { .fd = postgres->stop_fd, .events = POLLIN };

        if (clock_now_ms() >= query->deadline_ms || poll(&stop, 1, 0) > 0)
            error_format(&query->err, ETIMEDOUT, false, "Postgres did not answer in time");
        else
            run_query(postgres, query);
    }
}

static void query_free(struct postgres_query *query)
{
    for (int i = 0; i < query->param_count; i++)
        free(query->params[i]);
    PQclear(query->rows);
    free(query);
}

DEFINE_CLEANUP(struct postgres_query *, query_free)

static void finish_query(struct thread_job *job, bool abandoned, UNUSED void *userdata)
{
    struct postgres_query *query = CONTAINER_OF(job, struct postgres_query, job);

    if (query->done && !abandoned)
        query->done(-query->err.code, query->rows, &query->err, query->userdata);
    query_free(query);
}

int postgres_query(struct manager *manager, const struct postgres_request *request,
                   struct postgres_query **ret_query, struct error *err)
{
    CLEANUP(query_freep) struct postgres_query *query = calloc(1, sizeof(*query));
    if (!query)
        return error_oom(err);
    query->sql = request->sql;
    query->deadline_ms = clock_now_ms() + request->timeout_ms;
    query->done = request->done;
    query->userdata = request->userdata;
    for (int i = 0; i < PARAMS_MAX && request->params[i]; i++)
        if (str_set(&query->params[query->param_count++], request->params[i]) < 0)
            return error_oom(err);

    if (thread_submit(manager->postgres->thread, &query->job) < 0)
        return error_say(err, EBUSY, "%d queries are waiting for Postgres", QUERIES_MAX);
    *ret_query = take_ptr(query);
    return 0;
}

void postgres_cancel(struct postgres_query *query)
{
    if (query)
        query->done = NULL;
}

static void add_option(struct postgres *postgres, const char *keyword, const char *value,
                       const char *fallback)
{
    postgres->keywords[postgres->option_count] = keyword;
    postgres->values[postgres->option_count++] = value ? value : fallback;
}

/* AgentArea's own copy of the setting names SQLAlchemy's driver: postgresql+asyncpg://. */
static char *without_driver(const char *url)
{
    const char *rest = strstr(url, "://");
    bool has_driver = rest && str_after(url, "postgres") && memchr(url, '+', rest - url);

    return has_driver ? str_format("postgresql%s", rest) : strdup(url);
}

static int use_url(struct postgres *postgres, const char *url, struct error *err)
{
    postgres->url = without_driver(url);
    if (!postgres->url)
        return error_oom(err);

    /* libpq's own message would quote the password. */
    PQconninfoOption *options = PQconninfoParse(postgres->url, NULL);
    if (!options)
        return error_say(err, EINVAL,
                         "DATABASE_URL is not of the form postgresql://USER:PASSWORD@HOST:5432/DB"
                         "?sslmode=require, or has a parameter that libpq does not know");
    int r = 0;
    for (const PQconninfoOption *o = options; o->keyword; o++)
        if (streq(o->keyword, "connect_timeout"))
            r = str_set(&postgres->connect_timeout, o->val);
    PQconninfoFree(options);
    add_option(postgres, "dbname", postgres->url, NULL);
    return r < 0 ? error_oom(err) : 0;
}

/* To libpq, 0 or nothing means for ever, and one silent host would then never be given up. */
static void bound_connecting(struct postgres *postgres)
{
    const char *wanted = postgres->connect_timeout ?: getenv("PGCONNECT_TIMEOUT");

    add_option(postgres, "connect_timeout", wanted && strtol(wanted, NULL, 10) > 0 ? wanted : NULL,
               CONNECT_TIMEOUT_S);
}

static int check_parts(const struct settings *s, struct error *err)
{
    static const char *const modes[] = { "disable", "allow",     "prefer",
                                         "require", "verify-ca", "verify-full" };
    uint64_t port;

    if (s->postgres_port && parse_uint(s->postgres_port, 1, UINT16_MAX, &port, err) < 0)
        return error_wrap(err, "POSTGRES_PORT");
    for (size_t i = 0; i < ARRAY_LEN(modes); i++)
        if (!s->postgres_sslmode || streq(s->postgres_sslmode, modes[i]))
            return 0;
    return error_say(
        err, EINVAL,
        "POSTGRES_SSLMODE must be disable, allow, prefer, require, verify-ca or verify-full");
}

static int choose_options(struct postgres *postgres, const struct settings *s, struct error *err)
{
    add_option(postgres, "fallback_application_name", "bulkhead", NULL);
    add_option(postgres, "client_encoding", "UTF8", NULL);
    if (s->database_url)
        return use_url(postgres, s->database_url, err);
    if (check_parts(s, err) < 0)
        return error_code(err);

    add_option(postgres, "host", s->postgres_host, "db");
    add_option(postgres, "port", s->postgres_port, "5432");
    add_option(postgres, "user", s->postgres_user, "postgres");
    add_option(postgres, "password", s->postgres_password, "");
    add_option(postgres, "dbname", s->postgres_db, "aiagents");
    add_option(postgres, "sslmode", s->postgres_sslmode, "prefer");
    return 0;
}

bool postgres_is_configured(const struct settings *s)
{
    return s->database_url || s->postgres_host || s->postgres_user;
}

/* Takes the options over. */
static int add_files(PQconninfoOption *options, struct strv *files)
{
    int r = 0;

    for (const PQconninfoOption *o = options; r == 0 && o && o->keyword; o++) {
        if (str_empty(o->val))
            continue;
        if (streq(o->keyword, "service")) /* so that PQconndefaults() reads its entry */
            r = setenv("PGSERVICE", o->val, 1) < 0 ? -ENOMEM : 0;
        else if (streq(o->keyword, "sslcrldir"))
            r = strv_addf(files, "%s/*", o->val);
        else if (streq(o->keyword, "passfile") || streq(o->keyword, "sslcert") ||
                 streq(o->keyword, "sslcrl") || streq(o->keyword, "sslkey") ||
                 streq(o->keyword, "sslrootcert"))
            r = strv_add(files, o->val);
    }
    PQconninfoFree(options);
    return r;
}

int postgres_list_files(const struct settings *s, struct strv *files)
{
    const char *services = getenv("PGSERVICEFILE"), *system_dir = getenv("PGSYSCONFDIR");

    if (!postgres_is_configured(s) && !s->fleet_database_url)
        return 0;
    AUTO_WIPE char *url = without_driver(s->database_url ?: "");
    if (!url || (services && strv_add(files, services) < 0) ||
        (system_dir && strv_addf(files, "%s/pg_service.conf", system_dir) < 0))
        return -ENOMEM;

    int r = add_files(PQconninfoParse(s->fleet_database_url ?: "", NULL), files);
    return r ?: add_files(PQconninfoParse(url, NULL), files) ?: add_files(PQconndefaults(), files);
}

int postgres_start(struct manager *manager, struct error *err)
{
    const struct settings *s = &manager->settings;
    if (!postgres_is_configured(s))
        return 0;

    struct postgres *postgres = manager->postgres = calloc(1, sizeof(*postgres));
    if (!postgres)
        return error_oom(err);
    postgres->dial_fd = -1;
    postgres->stop_fd = eventfd(0, EFD_CLOEXEC);
    if (postgres->stop_fd < 0)
        return error_set(err, errno, "make an eventfd");
    if (choose_options(postgres, s, err) < 0)
        return error_code(err);
    bound_connecting(postgres);

    const struct thread_config config = {
        .name = "postgres",
        .run = run_queries,
        .finish = finish_query,
        .userdata = postgres,
        .max_jobs = QUERIES_MAX,
    };
    return thread_new(manager->base, &config, &postgres->thread, err);
}

void postgres_stop(struct manager *manager)
{
    struct postgres *postgres = take_ptr(manager->postgres);

    if (!postgres)
        return;
    if (postgres->thread)
        eventfd_write(postgres->stop_fd, 1);
    thread_free(postgres->thread);
    PQfinish(postgres->connection);
    PQfinish(postgres_dial_finish(&postgres->dial_fd));
    fd_close(&postgres->stop_fd);
    free(postgres->connect_timeout);
    str_wipe(postgres->url);
    free(postgres);
}
