/* A member's response is read as JSON or as events. It can answer only the request that it belongs
 * to, so no member can speak for another. */
#include "hub/state.h"

#include "base/base64.h"
#include "jsonrpc/mcp_headers.h"
#include "worker/stdio/translate.h"

#include <ctype.h>
#include <stdio.h>

enum {
    ABANDONED_MS = 1000,
    USUAL_HEAD_BYTES = 512,
};

struct query *query_new(struct member_session *session, enum http_method method)
{
    struct query *query = malloc(sizeof *query);

    if (!query)
        return NULL;
    *query = (struct query){ .session = session, .method = method };
    TAILQ_INSERT_TAIL(&session->queries, query, session_link);
    session->query_count++;
    return query;
}

static void hold(struct query *query)
{
    struct hub *hub = query->session->hub;

    http_client_cancel(take_ptr(query->client));
    if (query->state == QUERY_QUEUED)
        TAILQ_REMOVE(&hub->queued, query, link);
    else if (query->state == QUERY_SENT)
        TAILQ_REMOVE(&hub->sent, query, link);
    query->state = QUERY_HELD;
    buf_done(&query->input);
}

static void detach(struct query *query)
{
    hold(query);
    TAILQ_REMOVE(&query->session->queries, query, session_link);
    query->session->query_count--;
    buf_done(&query->body);
}

void query_free(struct query *query)
{
    if (query)
        detach(query);
    free(query);
}

/* The hook may free the session. */
void query_fail(struct query *query, const char *why)
{
    if (why != query->why)
        str_copy(query->why, sizeof query->why, why);
    detach(query);
    if (query->done)
        query->done(query, NULL);
    free(query);
}

void query_abandon(struct query *query)
{
    query->done = NULL;
    query->progress_token = NO_SPAN;
    query->deadline_ms = clock_now_ms() + ABANDONED_MS;
}

void query_enqueue(struct query *query)
{
    query->state = QUERY_QUEUED;
    TAILQ_INSERT_TAIL(&query->session->hub->queued, query, link);
    hub_fronts_kick(query->session->hub);
}

/* A hook may end other queries, so the search starts anew after each. */
static struct query *find_overdue(const struct hub *hub, uint64_t now_ms)
{
    struct query *query;

    TAILQ_FOREACH(query, &hub->sent, link)
        if (query->deadline_ms && now_ms >= query->deadline_ms)
            break;
    return query;
}

void queries_sweep(struct hub *hub, uint64_t now_ms)
{
    for (struct query *query; (query = find_overdue(hub, now_ms));)
        query_fail(query, "it did not answer in time");
}

static void note_refusal(struct query *query, struct span message)
{
    AUTO_FREE char *text = scan_string_dup(message);

    if (text)
        str_copy(query->why, sizeof query->why, text);
}

static void take_message(struct query *query, const char *text, size_t len)
{
    unsigned depth = (unsigned)query->session->hub->settings.max_json_depth;
    struct rpc_message message;
    const char *problem;
    struct span value;
    int64_t number;

    if (scan_document(text, len, depth, &value) < 0)
        return;
    if (rpc_parse(value, &message, &problem) < 0) {
        note_refusal(query, scan_get(value, "message")); /* a front's or a worker's */
    } else if (message.kind != RPC_RESPONSE) {
        calls_hear(query, &message);
    } else if ((query->status / 100 != 2 && !query->session->modern) ||
               !scan_integer(message.id, &number) || number != query->number || number == 0) {
        note_refusal(query, scan_get(message.error, "message"));
    } else if (query->done) {
        query_done_fn *done = query->done;
        query_abandon(query);
        done(query, &message);
    }
}

static void on_head(void *arg, const struct http_response *response)
{
    struct query *query = arg;
    struct member_session *session = query->session;
    const char *id = http_headers_find(&response->headers, "Mcp-Session-Id");

    query->status = response->status;
    query->events = http_media_type_is(http_headers_find(&response->headers, "Content-Type"),
                                       "text/event-stream");
    if (id && !session->id && session->state == MEMBER_SESSION_OPENING && query->done &&
        !query->sent_in)
        session->id = strdup(id);
}

static void take_event(struct query *query)
{
    AUTO_SSE_EVENT struct sse_event event = { 0 };

    if (sse_parse(query->input.data, query->input.len, &event) == 0 && event.data &&
        sse_event_is(&event, "message"))
        take_message(query, event.data, event.data_len);
    buf_recycle(&query->input);
}

static void on_body(void *arg, const char *data, size_t len)
{
    struct query *query = arg;

    for (size_t used; len > 0; data += used, len -= used) {
        bool ended = false;

        used = query->events ? sse_split(&query->splitter, data, len, &ended) : len;
        buf_add(&query->input, data, used);
        if (query->input.failed ||
            query->input.len > query->session->hub->settings.max_message_bytes) {
            query_fail(query, "its answer is larger than BULKHEAD_MAX_MESSAGE_SIZE");
            return;
        }
        if (ended)
            take_event(query);
    }
}

static void on_done(void *arg, int result)
{
    struct query *query = arg;
    struct member_session *session = query->session;

    query->client = NULL;
    hub_fronts_kick(session->hub);
    if (result == 0 && !query->events)
        take_message(query, buf_str(&query->input), query->input.len);

    /* Many servers say 400 of a session that they do not know. Either way nothing has run. */
    if ((query->status == 404 || query->status == 400) && query->sent_in && query->done &&
        query->repeatable) {
        hold(query);
        member_session_renew(session, query);
    } else if (query->why[0]) {
        query_fail(query, query->why);
    } else if (result < 0) {
        query_fail(query, "the connection to it broke; the call may or may not have run");
    } else {
        snprintf(query->why, sizeof query->why, "it sent HTTP %d, and no answer", query->status);
        query_fail(query, query->why);
    }
}

static void add_header(struct buf *head, const char *start, const char *value)
{
    if (str_empty(value))
        return;
    buf_add_str(head, start);
    buf_add_str(head, value);
}

static void add_name_header(struct buf *head, const char *name)
{
    size_t len = strlen(name);
    bool plain = !str_after(name, "=?");

    for (size_t i = 0; i < len; i++)
        plain = plain && name[i] > ' ' && name[i] <= '~';
    AUTO_FREE char *encoded = plain ? NULL : malloc(BASE64_SIZE(len));
    if (encoded)
        base64_encode(name, len, encoded);
    head->failed |= !plain && !encoded;
    buf_addf(head, plain ? "\r\nMcp-Name: %s" : "\r\nMcp-Name: =?base64?%s?=", encoded ?: name);
}

/* Writes the query's request for a modern member, and the headers that repeat it. */
static void restate(const struct query *query, struct buf *head, struct buf *body)
{
    struct rpc_message request;
    const char *problem;

    if (query->body.failed || rpc_parse(span_of_buf(&query->body), &request, &problem) < 0) {
        body->failed = true;
        return;
    }
    const struct hub_server *server = query->session->server;
    int level = server ? log_level_from_json(scan_get(span_of_buf(&server->level), "level")) : 0;
    translate_request_to_modern(body, &request,
                                &(struct request_names){ request.id, request.progress_token },
                                bridge_greeting(), level);
    buf_addf(head, "\r\nMCP-Protocol-Version: 2026-07-28\r\nMcp-Method: %.*s",
             (int)request.method_name.len - 2, request.method_name.data + 1);

    AUTO_FREE char *name = scan_string_dup(mirror_name(&request));
    if (name)
        add_name_header(head, name);
}

void query_send(struct query *query, struct hub_front *front, struct http_client *client)
{
    static const struct http_client_hooks hooks = { on_head, on_body, on_done };
    const struct member_session *session = query->session;
    AUTO_BUF struct buf head = { 0 }, restated = { 0 };
    const struct buf *body = &query->body;

    TAILQ_REMOVE(&session->hub->queued, query, link);
    TAILQ_INSERT_TAIL(&session->hub->sent, query, link);
    query->state = QUERY_SENT;
    query->front = front;
    query->client = client;
    query->sent_in = session->id || session->modern ? session->generation : 0;
    query->status = 0;
    query->splitter = (struct sse_splitter){ 0 };
    query->why[0] = '\0';

    buf_reserve(&head, USUAL_HEAD_BYTES);
    buf_add_str(&head, http_method_name(query->method));
    buf_add_str(&head, " /mcp/");
    for (const unsigned char *at = (const unsigned char *)session->member->id; *at; at++) {
        if (isalnum(*at) || *at == '-')
            buf_add_char(&head, (char)*at);
        else
            buf_addf(&head, "%%%02X", *at);
    }
    buf_add_str(&head, "/mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
                       "Accept: application/json, text/event-stream");
    if (session->modern && query->number) {
        restate(query, &head, &restated);
        body = &restated;
    }
    buf_add_str(&head, "\r\nContent-Length: ");
    buf_add_u64(&head, body->len);
    add_header(&head, "\r\nMcp-Session-Id: ", session->id);
    add_header(&head, "\r\nMCP-Protocol-Version: ", session->version);
    if (query->no_wake)
        buf_add_str(&head, "\r\n" NO_WAKE_HEADER ": 1");
    if (query->as_lister)
        buf_add_str(&head, "\r\n" LISTER_HEADER ": 1");
    buf_add_str(&head, "\r\n\r\n");

    http_client_begin(client, query->method, &hooks, query);
    if (head.failed || body->failed) {
        query_fail(query, "the hub is out of memory");
        return;
    }
    http_client_write(client, head.data, head.len);
    http_client_write(client, buf_str(body), body->len);
}
