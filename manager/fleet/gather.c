/* One answer from all hosts. Each is asked as the caller, this one too.
 *
 * Objects are merged: their arrays are joined, and their numbers added. Lines of the audit log are
 * merged by their time, and what is followed is passed on as it comes. */
#include "manager/fleet/state.h"

#include "base/units.h"

#define UNREACHABLE_HEADER FORWARD_HEADER_PREFIX "Unreachable"
#define GATHERED_MAX_BYTES (128 * MIB)

enum {
    ANSWER_MS = 5000,
    SURVEY_MS = 120000, /* of a host's files */
    QUEUED_MAX_BYTES = 256 * 1024,
};

struct source {
    struct host_request request;
    struct gathering *gathering;
    struct buf text;
    size_t sent; /* of that */
    bool answered, ended, failed;
};

struct gathering {
    struct api_request *req;
    enum gather_form form;
    bool live;     /* it has no end, and no order */
    uint64_t tail; /* how many of the last lines are wanted, or UINT64_MAX */
    LIST_ENTRY(gathering) link;
    size_t count;
    struct source sources[];
};

#define FOREACH_SOURCE(s, g) \
    for (struct source * (s) = (g)->sources; (s) < (g)->sources + (g)->count; (s)++)

static void gathering_free(struct gathering *g)
{
    FOREACH_SOURCE(source, g)
    {
        host_request_end(&source->request);
        buf_done(&source->text);
    }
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

static void reply_object(struct gathering *g, const struct strv *unreachable)
{
    AUTO_JSON cJSON *whole = cJSON_CreateObject();
    bool ok = whole;

    FOREACH_SOURCE(source, g)
    {
        AUTO_JSON cJSON *part = source->failed ? NULL : cJSON_Parse(buf_str(&source->text));

        ok &= source->failed || cJSON_IsObject(part);
        if (ok && part)
            merge(whole, part);
    }
    ok = ok && (unreachable->len == 0 || json_add_strv(whole, "unreachable_hosts", unreachable));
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

    FOREACH_SOURCE(source, g)
    {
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

    FOREACH_SOURCE(source, g)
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
    FOREACH_SOURCE(source, g)
    {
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

    FOREACH_SOURCE(source, g)
    {
        const struct host_request *request = &source->request;

        /* What is wrong with the request is wrong on every host. */
        if (request->status >= 400 && request->status < 500) {
            http_respond(http, request->status, "application/json", request->body.data,
                         request->body.len);
            gathering_free(g);
            return;
        }
        source->answered &= !source->failed;
        if (source->failed && strv_add(&unreachable, request->call.host) < 0) {
            gathering_abort(g);
            return;
        }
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
    FOREACH_SOURCE(source, g)
    if (!source->ended && (needs_all || !source->answered))
        return;
    begin_reply(g);
}

static void on_data(struct host_request *request, const char *data, size_t len)
{
    struct source *source = CONTAINER_OF(request, struct source, request);
    struct gathering *g = source->gathering;

    source->answered = true;
    if (g->form != GATHER_OBJECT)
        event_drop(&request->silence);
    buf_add(&source->text, data, len);
    if (source->text.failed || !http_hold(g->req->http, source->text.len * g->count) ||
        source->text.len > GATHERED_MAX_BYTES)
        gathering_abort(g);
    else
        advance(g);
}

static void on_ended(struct host_request *request, const struct error *err)
{
    struct source *source = CONTAINER_OF(request, struct source, request);

    source->ended = true;
    source->failed = err;
    advance(source->gathering);
}

static void on_client_drained(void *g)
{
    pass_on(g);
}

static void note_server(UNUSED const char *workspace, void *placement, void *hosts)
{
    if (map_put(hosts, json_get_str(placement, "host") ?: "", hosts) < 0)
        ((struct map *)hosts)->len = SIZE_MAX;
}

static void ask_host(const char *host, UNUSED void *value, void *arg)
{
    struct gathering *g = arg;
    struct source *source = &g->sources[g->count++];
    const bool surveys =
        streq(g->req->route->path, "/storage") || streq(g->req->route->path, "/volumes");
    struct error err;

    *source = (struct source){ { .on_data = on_data, .done = on_ended }, g };
    forward_add_head(&source->request.head, g->req->http);
    buf_add(&source->request.head, g->req->http->body, g->req->http->body_len);
    source->ended = source->failed =
        host_request_send(&source->request, g->req->manager->fleet, host,
                          surveys ? SURVEY_MS : ANSWER_MS, &err) < 0;
}

void gather(struct api_request *req, enum gather_form form)
{
    struct fleet *fleet = req->manager->fleet;
    CLEANUP(map_done) struct map servers = { 0 };
    struct error err;
    char tail[32];

    /* A host with no workspace has nothing to list, but may have had, or may get, some. */
    if (form == GATHER_OBJECT && map_put(&servers, fleet->name, fleet) == 0)
        map_each(&fleet->entries[ENTRY_PLACEMENT], note_server, &servers);
    const struct map *hosts = servers.len > 0 && servers.len <= fleet->entries[ENTRY_HOST].len
                                  ? &servers
                                  : &fleet->entries[ENTRY_HOST];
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
    map_each(hosts, ask_host, g);
    advance(g);
}

void gatherings_end(struct fleet *fleet)
{
    for (struct gathering *g = LIST_FIRST(&fleet->gatherings), *next; g; g = next) {
        next = LIST_NEXT(g, link);
        gathering_abort(g);
    }
}
