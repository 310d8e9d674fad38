/* One answer from all hosts. Each is asked as the caller, this one too.
 *
 * Objects are merged: their arrays are joined, and their numbers added. Lines of the audit log are
 * merged by their time, and what is followed is passed on as it comes. */
#include "manager/fleet/dispatch.h"

#include "base/log.h"
#include "base/units.h"

#define UNREACHABLE_HEADER FORWARD_HEADER_PREFIX "Unreachable"
#define MOVING_HEADER FORWARD_HEADER_PREFIX "Moving"

enum {
    ANSWER_MS = 5000,
    SURVEY_MS = 120000, /* of a host's files */
    RETRY_MS = 2000,
    MOVING_MAX = 100,
    QUEUED_MAX_BYTES = 256 * 1024,
};

struct source {
    struct host_request request;
    struct gathering *gathering;
    char host[HOST_NAME_SIZE];
    struct buf text;
    size_t sent; /* of that */
    bool answered, ended, failed;
};

struct gathering {
    struct api_request *req;
    enum gather_form form;
    bool live;     /* it has no end, and no order */
    uint64_t tail; /* how many of the last lines are wanted, or UINT64_MAX */
    struct event *retry;
    struct error failure; /* of some source */
    struct strv moving;   /* workspaces that may be in no host's listing */
    LIST_ENTRY(gathering) link;
    size_t count;
    struct source sources[];
};

static void gathering_free(struct gathering *g)
{
    for (struct source *source = g->sources; source < g->sources + g->count; source++) {
        host_request_end(&source->request);
        buf_done(&source->text);
    }
    event_drop(&g->retry);
    strv_done(&g->moving);
    LIST_REMOVE(g, link);
    free(g);
}

static void gathering_abort(void *arg)
{
    struct gathering *g = arg;

    http_abort(g->req->http);
    gathering_free(g);
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as our own replies */
static void merge(cJSON *into, cJSON *from)
{
    for (cJSON *item = from->child, *next; item; item = next) {
        cJSON *have = cJSON_GetObjectItemCaseSensitive(into, item->string);

        next = item->next;
        if (!have) {
            cJSON_AddItemToArray(into, cJSON_DetachItemViaPointer(from, item));
        } else if (cJSON_IsNumber(have) && cJSON_IsNumber(item)) {
            cJSON_SetNumberValue(have, have->valuedouble + item->valuedouble);
        } else if (cJSON_IsObject(have) && cJSON_IsObject(item)) {
            merge(have, item);
        } else if (cJSON_IsArray(have) && cJSON_IsArray(item) && !streq(item->string, "groups")) {
            while (item->child)
                cJSON_AddItemToArray(have, cJSON_DetachItemViaPointer(item, item->child));
        }
    }
}

/* One with a trouble stays where it is. */
static void note_moving(const char *workspace, void *placement, void *arg)
{
    struct gathering *g = arg;
    const char *cell = json_get_str(placement, "cell"), *host = json_get_str(placement, "host");

    if ((json_get(placement, "bound_for") ||
         !streq(host, entry_text(g->req->manager->fleet, ENTRY_CELL, cell, "host"))) &&
        !json_get(placement, "trouble") && g->moving.len < MOVING_MAX &&
        !strv_contains(&g->moving, workspace) && dispatch_may_know(g->req, workspace) &&
        strv_add(&g->moving, workspace) < 0)
        log_warn("no memory to note a move");
}

static void reply_object(struct gathering *g, const struct strv *unreachable)
{
    AUTO_JSON cJSON *whole = cJSON_CreateObject();
    bool ok = whole;

    for (struct source *source = g->sources; source < g->sources + g->count; source++) {
        AUTO_JSON cJSON *part = source->failed ? NULL : cJSON_Parse(buf_str(&source->text));

        ok &= source->failed || cJSON_IsObject(part);
        if (ok && part)
            merge(whole, part);
    }
    ok = ok && (unreachable->len == 0 || json_add_strv(whole, "unreachable_hosts", unreachable));
    map_each(&g->req->manager->fleet->entries[ENTRY_PLACEMENT], note_moving, g);
    if (g->moving.len > 0 && !gather_must_be_whole(g->req)) {
        ok = ok && json_add_strv(whole, "moving_workspaces", &g->moving);
        http_add_header(g->req->http, MOVING_HEADER, g->moving.items[0]);
    }
    http_add_header(g->req->http, "Cache-Control", "no-store");
    api_reply_json(g->req, 200, ok ? take_ptr(whole) : NULL);
    gathering_free(g);
}

/* The length of its next whole line or event, or 0. */
static size_t next_len(const struct source *source)
{
    const char *end_mark = source->gathering->form == GATHER_EVENTS ? "\n\n" : "\n";
    const char *start = buf_str(&source->text) + source->sent, *end = strstr(start, end_mark);

    return end ? (size_t)(end - start) + strlen(end_mark) : 0;
}

/* Times of this form sort as text. */
static const char *next_time(const struct source *source)
{
    static const char name[] = "\"time\":\"";

    return memmem(buf_str(&source->text) + source->sent, next_len(source), name, sizeof name - 1)
               ?: "";
}

/* NULL if there is none, or it is too early to tell. */
static struct source *choose_next(struct gathering *g)
{
    struct source *first = NULL;

    for (struct source *source = g->sources; source < g->sources + g->count; source++) {
        if (next_len(source) == 0 && !source->ended && !g->live)
            return NULL;
        if (next_len(source) > 0 &&
            (!first || strncmp(next_time(source), next_time(first), CLOCK_TEXT_SIZE) < 0))
            first = source;
    }
    return first;
}

/* Each host has sent that many. */
static void skip_to_tail(struct gathering *g)
{
    uint64_t lines = 0;

    for (struct source *source = g->sources; source < g->sources + g->count; source++)
        for (const char *at = buf_str(&source->text); (at = strchr(at, '\n')); at++)
            lines++;
    for (struct source *next; lines-- > g->tail && (next = choose_next(g));)
        next->sent += next_len(next);
    g->tail = UINT64_MAX;
}

static void pass_on(void *arg)
{
    struct gathering *g = arg;
    struct http_request *http = g->req->http;
    bool over = !g->live, cut = false;

    for (struct source *next; !http_stream_congested(http) && (next = choose_next(g));) {
        size_t len = next_len(next);

        http_stream_write(http, next->text.data + next->sent, len);
        next->sent += len;
    }
    for (struct source *source = g->sources; source < g->sources + g->count; source++) {
        buf_consume(&source->text, source->sent);
        source->sent = 0;
        over &= source->ended && next_len(source) == 0;
        cut |= source->answered && (source->failed || (g->live && source->ended));
        if (source->request.call.client)
            (source->text.len > QUEUED_MAX_BYTES && next_len(source) > 0
                 ? http_client_pause
                 : http_client_resume)(source->request.call.client);
    }
    /* A follower comes back, and then has all the hosts again. */
    if (cut && !g->live) {
        gathering_abort(g);
    } else if (over || cut) {
        http_stream_end(http);
        gathering_free(g);
    }
}

static void begin_reply(struct gathering *g)
{
    struct http_request *http = g->req->http;
    AUTO_STRV struct strv unreachable = { 0 };

    for (struct source *source = g->sources; source < g->sources + g->count; source++) {
        const struct host_request *request = &source->request;

        /* This host says what is wrong with the request. Another may lag behind, or be leaving. */
        if (streq(source->host, g->req->manager->fleet->name) && request->status / 100 == 4 &&
            request->status != 421) {
            http_respond(http, request->status, "application/json", request->body.data,
                         request->body.len);
            gathering_free(g);
            return;
        }
        source->answered &= !source->failed;
        if (source->failed && strv_add(&unreachable, source->host) < 0) {
            gathering_abort(g);
            return;
        }
    }

    if (unreachable.len > 0 && gather_must_be_whole(g->req)) {
        api_reply_error(g->req, 503, "host_unavailable",
                        "the export would not be whole: %s; try again, or name one workspace",
                        g->failure.text);
        gathering_free(g);
        return;
    }

    AUTO_FREE char *names = strv_join(&unreachable, ", ");
    if (unreachable.len > 0)
        http_add_header(http, UNREACHABLE_HEADER, names ?: "?");
    if (g->form == GATHER_OBJECT) {
        reply_object(g, &unreachable);
        return;
    }
    if (g->form == GATHER_EVENTS)
        http_sse_begin(http);
    else
        http_stream_begin(http, 200, "application/x-ndjson");
    if (g->tail != UINT64_MAX)
        skip_to_tail(g);
    pass_on(g);
}

static void advance(struct gathering *g)
{
    const bool needs_all = g->form == GATHER_OBJECT || g->tail != UINT64_MAX;

    if (http_stream_begun(g->req->http)) {
        pass_on(g);
        return;
    }
    for (struct source *source = g->sources; source < g->sources + g->count; source++)
        if (!source->ended && (needs_all || !source->answered))
            return;
    begin_reply(g);
}

static void on_data(struct host_request *request, const char *data, size_t len)
{
    struct source *source = CONTAINER_OF(request, struct source, request);
    struct gathering *g = source->gathering;
    size_t held = 0;

    source->answered = true;
    if (g->form != GATHER_OBJECT)
        event_drop(&request->silence);
    buf_add(&source->text, data, len);
    for (struct source *each = g->sources; each < g->sources + g->count; each++)
        held += each->text.len;

    if (!source->text.failed && http_hold(g->req->http, held)) {
        advance(g);
    } else if (http_stream_begun(g->req->http)) {
        gathering_abort(g);
    } else {
        api_reply_error(g->req, 503, "answer_too_large",
                        "the hosts' answers are too large to join; ask for one workspace, or for "
                        "fewer lines");
        gathering_free(g);
    }
}

static void on_ended(struct host_request *request, const struct error *err)
{
    struct source *source = CONTAINER_OF(request, struct source, request);

    source->ended = true;
    source->failed = err;
    if (err)
        source->gathering->failure = *err;
    advance(source->gathering);
}

static void on_client_drained(void *g)
{
    pass_on(g);
}

static void ask(struct source *source)
{
    struct gathering *g = source->gathering;
    const struct api_request *req = g->req;
    const bool surveys = streq(req->route->path, "/storage") || streq(req->route->path, "/volumes");

    forward_add_head(&source->request.head, req->http);
    buf_add(&source->request.head, req->http->body, req->http->body_len);
    source->ended = source->failed =
        host_request_send(&source->request, req->manager->fleet, source->host,
                          surveys ? SURVEY_MS : ANSWER_MS, &g->failure) < 0;
}

static void add_source(const char *host, UNUSED void *value, void *arg)
{
    struct gathering *g = arg;
    struct source *source = &g->sources[g->count++];

    *source = (struct source){ { .on_data = on_data, .done = on_ended }, g };
    str_copy(source->host, sizeof source->host, host);
    ask(source);
}

/* A follower must not go on without a host that has come back, or has joined. */
static void on_retry(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct gathering *g = arg;

    evtimer_add(g->retry, TIMEVAL_MS(RETRY_MS));
    if (!http_stream_begun(g->req->http))
        return;
    if (g->count != g->req->manager->fleet->entries[ENTRY_HOST].len) {
        http_stream_end(g->req->http);
        gathering_free(g);
        return;
    }
    for (struct source *source = g->sources; source < g->sources + g->count; source++) {
        if (source->failed) {
            host_request_end(&source->request);
            ask(source);
        }
    }
}

struct servers {
    const struct api_request *req;
    struct map names;
    bool incomplete;
};

static void note_server(const char *workspace, void *placement, void *arg)
{
    struct servers *servers = arg;
    const char *host = json_get_str(placement, "host");

    if (host && dispatch_may_know(servers->req, workspace))
        servers->incomplete |= map_put(&servers->names, host, servers) < 0;
}

/* Only a host with a workspace of the caller's has anything to list. */
static int find_servers(const struct api_request *req, struct map *ret_names)
{
    struct fleet *fleet = req->manager->fleet;
    struct servers servers = { req };

    servers.incomplete = map_put(&servers.names, fleet->name, fleet) < 0;
    map_each(&fleet->entries[ENTRY_PLACEMENT], note_server, &servers);
    *ret_names = servers.names;
    return servers.incomplete ? -ENOMEM : 0;
}

void gather(struct api_request *req, enum gather_form form)
{
    struct fleet *fleet = req->manager->fleet;
    CLEANUP(map_done) struct map servers = { 0 };
    /* Any host may have had, or may get, such a workspace; without Postgres, any may have it. */
    const bool asks_all = form != GATHER_OBJECT || !fleet->online_since_ms;
    struct error err;
    char tail[32];

    if (!asks_all && find_servers(req, &servers) < 0) {
        api_reply_json(req, 500, NULL);
        return;
    }
    const struct map *hosts = asks_all ? &fleet->entries[ENTRY_HOST] : &servers;
    struct gathering *g = malloc(sizeof *g + hosts->len * sizeof g->sources[0]);
    if (!g) {
        api_reply_json(req, 500, NULL);
        return;
    }
    *g = (struct gathering){
        req,
        form,
        form == GATHER_EVENTS || http_query_flag(req->http, "follow"),
        UINT64_MAX,
    };
    if (form != GATHER_LINES || g->live || http_query(req->http, "tail", tail, sizeof tail) < 0 ||
        parse_uint(tail, 0, INT32_MAX, &g->tail, &err) < 0)
        g->tail = UINT64_MAX;
    LIST_INSERT_HEAD(&fleet->gatherings, g, link);
    http_watch(req->http, gathering_abort, on_client_drained, g);
    if (form == GATHER_OBJECT)
        map_each(&fleet->entries[ENTRY_PLACEMENT], note_moving, g);
    map_each(hosts, add_source, g);
    if (g->live && timer_set(&g->retry, req->manager->base, RETRY_MS, on_retry, g) < 0)
        gathering_abort(g);
    else
        advance(g);
}

void gatherings_end(struct fleet *fleet)
{
    for (struct gathering *g = LIST_FIRST(&fleet->gatherings), *next; g; g = next) {
        next = LIST_NEXT(g, link);
        gathering_abort(g);
    }
}
