/* GET /audit: the lines that the caller may see and has asked for, oldest first.
 *
 * The thread reads a chunk, and the loop filters it and sends it on, so a search through the whole
 * log neither stalls calls nor runs ahead of its client. For ?tail=N the reader first goes
 * backwards, counting, to find where to start.
 *
 * The workspaces' archives come before the common journal, one after another. */
#include "base/str.h"
#include "base/units.h"
#include "jsonrpc/scan.h"
#include "manager/api/api.h"
#include "manager/audit/internal.h"
#include "manager/tenant/token.h"

#include <event2/event.h>

enum {
    READERS_MAX = 256,
    READERS_PER_CALLER = 16,
    FOLLOW_MS = 250,
    VALUE_SIZE = 256
};

enum {
    WORKSPACE,
    INSTANCE,
    TYPE,
    TOKEN,
    USER,
    METHOD,
    TOOL,
    OUTCOME,
    FILTER_COUNT
};
static const char *const filter_names[] = {
    "workspace", "instance", "type", "token", "user", "method", "tool", "outcome",
};

struct audit_reader {
    struct audit_job job;
    struct audit *audit;
    struct api_request *req;
    TAILQ_ENTRY(audit_reader) link;

    char wanted[FILTER_COUNT][VALUE_SIZE];               /* "" for any */
    char since[CLOCK_TEXT_SIZE], until[CLOCK_TEXT_SIZE]; /* times of this form sort as text */
    uint64_t tail; /* lines still to find, while going backwards */
    bool backwards, follow;

    struct strv archives;
    size_t source; /* an index of those, or their number for the common journal */
    bool begun;
    struct journal_position position;
    struct buf lines;
    int result;
    struct event *timer;
    bool reading; /* the thread has it */
    bool caught_up;
};

static void reader_end(struct audit_reader *reader, bool complete)
{
    if (complete)
        http_stream_end(reader->req->http);
    else
        http_abort(reader->req->http);
    TAILQ_REMOVE(&reader->audit->readers, reader, link);
    reader->audit->reader_count--;
    event_free(reader->timer);
    strv_done(&reader->archives);
    buf_done(&reader->lines);
    free(reader);
}

/* An earlier workspace of that id may have been another tenant's. */
static bool existed_at(struct manager *manager, const char *id, const char *time)
{
    const struct workspace *workspace = workspace_find(manager, id);
    char created[CLOCK_TEXT_SIZE];

    if (!workspace)
        return false;
    clock_format(workspace->created_at_ms, created);
    return strcmp(time, created) >= 0;
}

static bool may_see(const struct api_request *req, struct span record, const char *time)
{
    char workspace[VALUE_SIZE], instance[VALUE_SIZE];

    if (req->caller.access == API_ADMIN)
        return true;
    if (scan_string_copy(scan_get(record, "workspace"), workspace, sizeof(workspace)) <= 0 ||
        !existed_at(req->manager, workspace, time))
        return false;
    if (scan_string_copy(scan_get(record, "instance"), instance, sizeof(instance)) > 0)
        return api_may_see_instance(req, workspace, instance);
    return api_may_see_workspace(req, workspace);
}

static bool is_wanted(const struct audit_reader *reader, const char *line, size_t len)
{
    char time[CLOCK_TEXT_SIZE];
    struct span record;

    if (scan_document(line, len, SCAN_DEPTH_CEILING, &record) < 0 ||
        scan_string_copy(scan_get(record, "time"), time, sizeof(time)) < 0 ||
        strcmp(time, reader->since) < 0 || (*reader->until && strcmp(time, reader->until) >= 0))
        return false;
    for (size_t i = 0; i < FILTER_COUNT; i++)
        if (reader->wanted[i][0] &&
            !scan_string_is(scan_get(record, filter_names[i]), reader->wanted[i]))
            return false;
    return may_see(reader->req, record, time);
}

static void count_backwards(struct audit_reader *reader)
{
    const char *text = reader->lines.data;
    size_t end = reader->lines.len;

    /* Only one archive continues the common journal in the order of time. */
    if (end == 0 && reader->source == 1 && reader->archives.len == 1) {
        reader->source = 0;
        reader->position = JOURNAL_END;
        return;
    }
    reader->backwards = end > 0;
    if (end == 0)
        reader->position = JOURNAL_START;
    while (end > 0 && reader->tail > 0) {
        const char *feed = memrchr(text, '\n', end - 1);
        size_t start = feed ? (size_t)(feed + 1 - text) : 0;
        reader->tail -= is_wanted(reader, text + start, end - start);
        end = start;
    }
    if (reader->tail == 0) {
        reader->position.offset += end;
        reader->backwards = false;
    }
}

static void send_lines(struct audit_reader *reader)
{
    const char *line = reader->lines.data, *end = line + reader->lines.len;
    for (const char *feed; (feed = memchr(line, '\n', (size_t)(end - line))); line = feed + 1)
        if (is_wanted(reader, line, (size_t)(feed - line)))
            http_stream_write(reader->req->http, line, (size_t)(feed + 1 - line));
}

static void read_more(void *arg)
{
    struct audit_reader *reader = arg;
    if (reader->reading)
        return;
    while (!reader->backwards && !*reader->wanted[WORKSPACE] &&
           reader->source < reader->archives.len &&
           !api_may_see_workspace(reader->req, reader->archives.items[reader->source])) {
        reader->source++;
        reader->position = JOURNAL_START;
    }

    reader->reading = thread_submit(reader->audit->thread, &reader->job.job) == 0;
    if (!reader->reading)
        reader_end(reader, false);
}

static bool goes_back_to(const struct journal *journal, const char *since)
{
    struct journal_position position = JOURNAL_START;
    AUTO_BUF struct buf lines = { 0 };
    char time[CLOCK_TEXT_SIZE];
    struct span record;

    return *since && journal_read(journal, &position, &lines) == 0 &&
           scan_document(buf_str(&lines), strcspn(buf_str(&lines), "\n"), SCAN_DEPTH_CEILING,
                         &record) == 0 &&
           scan_string_copy(scan_get(record, "time"), time, sizeof(time)) > 0 &&
           strcmp(time, since) < 0;
}

static int choose_archives(struct audit_reader *reader, const struct journal *journal)
{
    const char *workspace = reader->wanted[WORKSPACE];
    int r = 0;

    if (!goes_back_to(journal, reader->since))
        r = *workspace ? strv_add(&reader->archives, workspace)
                       : archive_list(&reader->audit->archive, &reader->archives);
    reader->source = reader->backwards ? reader->archives.len : 0;
    reader->begun = true;
    return r;
}

static void run_read(struct audit_job *job, struct journal *journal)
{
    struct audit_reader *reader = CONTAINER_OF(job, struct audit_reader, job);

    if (!reader->begun && (reader->result = choose_archives(reader, journal)) < 0)
        return;
    if (reader->source < reader->archives.len) {
        reader->result =
            archive_read(&reader->audit->archive, reader->archives.items[reader->source],
                         reader->backwards, &reader->position, &reader->lines);
        if (reader->lines.len == 0 && !reader->backwards) {
            reader->source++;
            reader->position = JOURNAL_START;
        }
        return;
    }
    reader->result = reader->backwards
                         ? journal_read_back(journal, &reader->position, &reader->lines)
                         : journal_read(journal, &reader->position, &reader->lines);
    reader->caught_up = !reader->backwards && reader->position.generation == journal->generation &&
                        (reader->lines.len == 0 || reader->position.offset >= journal->size);
}

static void finish_read(struct audit_job *job)
{
    struct audit_reader *reader = CONTAINER_OF(job, struct audit_reader, job);
    struct http_request *http = reader->req->http;

    reader->reading = false;
    if (reader->result < 0 || http_is_closed(http)) {
        reader_end(reader, false);
        return;
    }
    if (reader->backwards)
        count_backwards(reader);
    else if (reader->lines.len > 0)
        send_lines(reader);

    if (reader->caught_up && !reader->follow)
        reader_end(reader, true);
    else if (http_stream_congested(http))
        return;
    else if (!reader->caught_up)
        read_more(reader);
    else if (evtimer_add(reader->timer, TIMEVAL_MS(FOLLOW_MS)) < 0)
        reader_end(reader, false);
}

static void on_timer(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    read_more(arg);
}

static void on_client_gone(void *arg)
{
    struct audit_reader *reader = arg;
    if (!reader->reading)
        reader_end(reader, false);
}

static int parse_bound(const struct http_request *http, const char *name, bool at_end,
                       char out[CLOCK_TEXT_SIZE], struct error *err)
{
    char text[64];
    uint64_t wall_ms;
    int r = http_query(http, name, text, sizeof(text));

    if (r == -ENOENT)
        return 0;
    if (parse_time(r < 0 ? "" : text, clock_wall_ms(), at_end, &wall_ms, err) < 0)
        return error_wrap(err, "%s", name);
    clock_format(wall_ms, out);
    return 0;
}

static int parse_query(struct audit_reader *reader, struct error *err)
{
    const struct http_request *http = reader->req->http;
    char text[32];
    int r;

    for (size_t i = 0; i < FILTER_COUNT; i++)
        if ((r = http_query(http, filter_names[i], reader->wanted[i], VALUE_SIZE)) < 0 &&
            r != -ENOENT)
            return error_say(err, EINVAL, "%s is too long, or badly encoded", filter_names[i]);

    if (!*reader->wanted[WORKSPACE] && reader->req->caller.principal)
        str_copy(reader->wanted[WORKSPACE], VALUE_SIZE,
                 reader->req->caller.principal->workspace ?: "");
    if (parse_bound(http, "since", false, reader->since, err) < 0 ||
        parse_bound(http, "until", true, reader->until, err) < 0)
        return error_code(err);
    if ((r = http_query(http, "tail", text, sizeof(text))) != -ENOENT) {
        if (r < 0 || parse_uint(text, 0, INT32_MAX, &reader->tail, err) < 0)
            return error_say(err, EINVAL, "tail must be a number of records");
        reader->backwards = true;
    }
    reader->follow = http_query_flag(http, "follow");
    reader->position = reader->backwards ? JOURNAL_END : JOURNAL_START;
    return 0;
}

static bool has_room(const struct audit *audit, const struct api_request *req)
{
    size_t own = 0;
    const struct audit_reader *reader;
    TAILQ_FOREACH(reader, &audit->readers, link)
        own += streq(reader->req->caller.workspace, req->caller.workspace);
    return own < READERS_PER_CALLER &&
           (audit->reader_count < READERS_MAX || !req->caller.workspace);
}

void audit_read(struct api_request *req)
{
    struct audit *audit = req->manager->audit;
    struct error err;

    if (!has_room(audit, req)) {
        api_reply_error(req, 429, "too_many_requests", "the audit log has too many readers");
        return;
    }
    AUTO_FREE struct audit_reader *reader = malloc(sizeof(*reader));
    if (!reader) {
        api_reply_json(req, 500, NULL);
        return;
    }
    *reader = (struct audit_reader){
        .job = { .run = run_read, .finish = finish_read },
        .audit = audit,
        .req = req,
    };
    if (parse_query(reader, &err) < 0) {
        api_reply_failure(req, "invalid_request", &err);
        return;
    }
    reader->timer = evtimer_new(req->manager->base, on_timer, reader);
    if (!reader->timer) {
        api_reply_json(req, 500, NULL);
        return;
    }

    TAILQ_INSERT_TAIL(&audit->readers, reader, link);
    audit->reader_count++;
    http_watch(req->http, on_client_gone, read_more, reader);
    http_stream_begin(req->http, 200, "application/x-ndjson");
    audit_flush(audit);
    read_more(take_ptr(reader));
}

void audit_end_readers(struct audit *audit)
{
    struct audit_reader *reader, *next;
    TAILQ_FOREACH_SAFE(reader, &audit->readers, link, next)
        reader_end(reader, reader->follow);
}
