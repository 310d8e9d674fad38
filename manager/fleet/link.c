#include "manager/fleet/link.h"

#include "base/clock.h"
#include "base/str.h"

#include <libpq-fe.h>
#include <poll.h>
#include <stdarg.h>

enum {
    SILENCE_MS = 3000,
    BYTES_PER_MS = 256, /* that a large call is given time for */
};

DEFINE_CLEANUP(PGresult *, PQclear)

void link_done(struct link *link)
{
    PQfinish(take_ptr(link->connection));
}

static int lose(struct link *link, const char *why, struct error *err)
{
    error_format(err, ENOTCONN, false, "the fleet's database cannot be reached: %.*s",
                 (int)strcspn(why, "\n"), why);
    link_done(link);
    return error_code(err);
}

static void ignore_notice(UNUSED void *arg, UNUSED const char *text)
{
}

static int connect_now(struct link *link, struct error *err)
{
    const char *const keywords[] = {
        "connect_timeout", "fallback_application_name", "client_encoding", "dbname", NULL,
    };
    const char *const values[] = { "2", "bulkhead", "UTF8", link->url, NULL };
    PQconninfoOption *parsed = PQconninfoParse(link->url, NULL);

    /* libpq would quote it, password and all. */
    if (!parsed)
        return error_say(err, EINVAL,
                         LINK_SETTING " is not a URL like postgresql://USER@HOST/NAME");
    PQconninfoFree(parsed);
    link->connection = PQconnectdbParams(keywords, values, true);
    if (PQstatus(link->connection) != CONNECTION_OK || PQsetnonblocking(link->connection, true) < 0)
        return lose(link, PQerrorMessage(link->connection), err);
    PQsetNoticeProcessor(link->connection, ignore_notice, NULL);
    return 0;
}

/* libpq has no time limit of its own for a server that has stopped answering. */
static int await_result(struct link *link, int silence_ms, struct error *err)
{
    for (int unsent; (unsent = PQflush(link->connection)) != 0 || PQisBusy(link->connection);) {
        struct pollfd ready = { PQsocket(link->connection), unsent ? POLLIN | POLLOUT : POLLIN };

        if (unsent >= 0 && poll(&ready, 1, silence_ms) == 0)
            return lose(link, "it does not answer", err);
        if (unsent < 0 || !PQconsumeInput(link->connection))
            return lose(link, PQerrorMessage(link->connection), err);
    }
    return 0;
}

static int explain(struct link *link, const PGresult *result, struct error *err)
{
    static const struct {
        const char *state;
        int code;
    } codes[] = {
        { "BHAGA", EAGAIN },       { "BHBUS", EBUSY },  { "BHENT", ENOENT }, { "BHEXI", EEXIST },
        { "BHKEY", EKEYREJECTED }, { "BHPRO", EPROTO }, { "BHSTA", ESTALE },
    };
    const char *state = PQresultErrorField(result, PG_DIAG_SQLSTATE);
    const char *text = PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY);

    for (size_t i = 0; i < ARRAY_LEN(codes); i++)
        if (streq(state, codes[i].state))
            return error_say(err, codes[i].code, "%s", text);
    if (streq(state, "3F000"))
        return error_say(err, EPROTO, "it is not prepared; run `bulkhead fleet init`");
    return lose(link, text ?: PQresultErrorMessage(result), err);
}

/* A server that has restarted has said so, or closed, by now. */
static bool is_usable(PGconn *connection)
{
    return connection && poll(&(struct pollfd){ PQsocket(connection), POLLIN }, 1, 0) == 0;
}

int link_run(struct link *link, const char *sql, const char *parameter, cJSON **ret,
             struct error *err)
{
    const int silence_ms = SILENCE_MS + (int)(strlen(parameter ?: sql) / BYTES_PER_MS);
    CLEANUP(PQclearp) PGresult *last = NULL;

    if (!is_usable(link->connection))
        link_done(link);
    if (!link->connection && connect_now(link, err) < 0)
        return error_code(err);
    if (!(parameter ? PQsendQueryParams(link->connection, sql, 1, NULL, &parameter, NULL, NULL, 0)
                    : PQsendQuery(link->connection, sql)))
        return lose(link, PQerrorMessage(link->connection), err);

    for (;;) {
        if (await_result(link, silence_ms, err) < 0)
            return error_code(err);
        PGresult *next = PQgetResult(link->connection);
        if (!next)
            break;
        PQclear(last);
        last = next;
    }
    if (PQresultStatus(last) != PGRES_TUPLES_OK && PQresultStatus(last) != PGRES_COMMAND_OK)
        return explain(link, last, err);
    if (ret && !(*ret = cJSON_Parse(PQgetvalue(last, 0, 0))))
        return lose(link, "there is no memory for its answer", err);
    return 0;
}

int link_call(struct link *link, const char *function, cJSON *args, cJSON **ret, struct error *err)
{
    bool ok = json_add_u64(args, "version", LINK_SCHEMA_VERSION) &&
              json_add_str(args, "host", link->host) &&
              json_add_str(args, "authority", link->authority);
    AUTO_FREE char *text = ok ? cJSON_PrintUnformatted(args) : NULL;
    AUTO_FREE char *sql = str_format("SELECT bulkhead.%s($1)", function);

    return text && sql ? link_run(link, sql, text, ret, err) : error_oom(err);
}

cJSON *link_args(const char *name, ...)
{
    AUTO_JSON cJSON *args = cJSON_CreateObject();
    bool ok = args;
    va_list ap;

    va_start(ap, name);
    for (; ok && name; name = va_arg(ap, const char *))
        ok = json_add_str(args, name, va_arg(ap, const char *));
    va_end(ap);
    return ok ? take_ptr(args) : NULL;
}
