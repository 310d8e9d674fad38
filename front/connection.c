/* One client's connection: reads a request at a time, and passes its body on as it comes. */
#include "front/state.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/str.h"
#include "front/tls.h"
#include "http/url.h"

enum {
    SMALL_BYTES = 64 * 1024, /* a refused body up to this size is read and dropped */
    LINGER_MS = 5000,
    HALF_CLOSE_WITHIN_MS = 2000, /* of a request's end; a later one is a client that gave up */
};

static struct connection *connection_of_parser(const llhttp_t *parser)
{
    return (struct connection *)((uintptr_t)parser - offsetof(struct connection, parser));
}

static struct connection *connection_of_duplex(struct duplex *duplex)
{
    return (struct connection *)duplex;
}

static void enter_phase(struct connection *c, enum connection_phase phase, uint64_t timeout_ms)
{
    c->phase = phase;
    c->read_deadline_ms = timeout_ms ? clock_now_ms() + timeout_ms : 0;
}

static void await_request(struct connection *c, uint64_t timeout_ms)
{
    head_reset(&c->head);
    buf_recycle(&c->reply_fields);
    c->progress = (struct progress){ 0 };
    c->request = (struct http_request){ .local = c->local };
    llhttp_init(&c->parser, HTTP_REQUEST, &c->front->parser_settings);
    c->parser.data = &c->head;
    enter_phase(c, PHASE_IDLE, timeout_ms);
}

/* A client that sends requests without reading the answers is not heard until it catches up. */
static void await_next_request(struct connection *c)
{
    await_request(c, c->front->settings.idle_timeout_ms);
    if (duplex_queued(&c->duplex) > HTTP_CONGESTED_BYTES)
        duplex_pause(&c->duplex);
    else
        duplex_resume(&c->duplex);
}

/* Closing a socket with unread input resets it, and the client may lose our last response. So
 * we only shut down our side, and drop what comes until the client leaves. */
static void linger(struct connection *c)
{
    if (c->duplex.ended) {
        connection_dispose(c);
        return;
    }
    duplex_shutdown(&c->duplex);
    enter_phase(c, PHASE_CLOSING, LINGER_MS);
}

static void end_request(struct connection *c)
{
    upstream_cancel(c);
    tunnel_free(take_ptr(c->tunnel));
    credential_release(take_ptr(c->progress.credential));
    if (c->progress.admitted) {
        caps_add(c->front, GAUGE_REQUESTS, -1);
        caps_begin_tail(c);
    }
    caps_release(c);
    c->progress.admitted = false;
    c->progress.finished = true;
    buf_wipe(&c->body);
}

void connection_finish(struct connection *c)
{
    end_request(c);
    if (!c->progress.keep_alive || c->front->closing || c->duplex.ended) {
        enter_phase(c, PHASE_CLOSING, 0);
        duplex_resume(&c->duplex);
        if (duplex_queued(&c->duplex) == 0)
            linger(c);
    } else if (c->progress.received) {
        await_next_request(c);
    } else {
        duplex_resume(&c->duplex);
    }
}

/* The request breaks the protocol or a limit, so where the next one would start is unknown. */
#define refuse(c, ...) ((c)->progress.keep_alive = false, reply_error(c, __VA_ARGS__))

/* AgentArea has admitted the body before we see it. Only the admin's are read on these routes. */
static uint64_t body_limit(const struct connection *c)
{
    uint64_t limit = c->front->settings.body_bytes;

    return http_is_for_dataplane(&c->request) ? MAX(limit, 32 * MIB) : limit;
}

static void refuse_large_body(struct connection *c)
{
    refuse(c, 413, "body_too_large",
           "the request body is larger than %" PRIu64 " bytes (BULKHEAD_MAX_BODY_SIZE)",
           body_limit(c));
}

static enum http_method method_of(const llhttp_t *parser)
{
    switch (parser->method) {
    case HTTP_GET:
        return HTTP_METHOD_GET;
    case HTTP_HEAD:
        return HTTP_METHOD_HEAD;
    case HTTP_POST:
        return HTTP_METHOD_POST;
    case HTTP_PUT:
        return HTTP_METHOD_PUT;
    case HTTP_PATCH:
        return HTTP_METHOD_PATCH;
    case HTTP_DELETE:
        return HTTP_METHOD_DELETE;
    case HTTP_OPTIONS:
        return HTTP_METHOD_OPTIONS;
    default:
        return HTTP_METHOD_OTHER;
    }
}

static bool read_target(struct http_request *req, char *target)
{
    /* In the absolute form the URL names the host, while our checks read the header. */
    const char *authority;
    size_t len;
    const char *rest = target[0] == '/' ? NULL : url_split(target, &authority, &len);
    if (rest) {
        const char *host = http_header(req, "Host");
        if (!host || strlen(host) != len || strncasecmp(host, authority, len) != 0)
            return false;
        target += rest - target;
        if (target[0] != '/')
            *--target = '/';
    }

    char *query = strchrnul(target, '?');
    if (*query)
        *query++ = '\0';
    for (const char *at = query; *at; at++)
        if ((unsigned char)*at <= ' ' || *at == 0x7f || *at == '#')
            return false;

    req->path = target;
    req->query = query;
    /* Dot segments are refused, not resolved: a proxy in front that lets only /mcp/ through
     * may have taken /mcp/../instances for such a path. */
    return url_normalize_path(target) == 0;
}

/* Returns false once it has refused the request. */
static bool check_head(struct connection *c)
{
    const llhttp_t *parser = &c->parser;
    const char *coding =
        parser->flags & F_TRANSFER_ENCODING ? http_header(&c->request, "Transfer-Encoding") : NULL;

    if (parser->http_major != 1)
        refuse(c, 505, "invalid_request", "only HTTP/1.1 and HTTP/1.0 are spoken here");
    else if (!read_target(&c->request, c->head.text.data))
        refuse(c, 400, "invalid_request", "the request target is not a valid path");
    else if (coding && (strcasecmp(coding, "chunked") != 0 || c->progress.http10))
        refuse(c, 400, "invalid_request", "the only transfer coding is chunked, in HTTP/1.1");
    else if (parser->content_length > body_limit(c))
        refuse_large_body(c);
    else
        return true;
    return false;
}

static void admit_and_count(struct connection *c)
{
    struct progress *progress = &c->progress;

    admit(c);
    progress->admitted = progress->upstream && c->request.caller.access != API_PUBLIC &&
                         progress->upstream != &c->front->sign_in.keyless;
    caps_add(c->front, GAUGE_REQUESTS, progress->admitted);
}

void connection_admit_again(struct connection *c)
{
    buf_reset(&c->reply_fields);
    c->request.caller = (struct http_caller){ 0 };
    admit_and_count(c);
    if (c->progress.upstream)
        upstream_feed(c);
}

static int on_headers_complete(llhttp_t *parser)
{
    struct connection *c = connection_of_parser(parser);
    struct http_request *req = &c->request;
    struct progress *progress = &c->progress;

    req->method = method_of(parser);
    req->method_name = llhttp_method_name(parser->method);
    req->headers = head_finish(&c->head);
    req->headers.count = copies_merge(c->head.fields, c->head.count);
    bool expects = http_list_has(http_header(req, "Expect"), "100-continue");
    progress->http10 = parser->http_minor == 0;
    progress->keep_alive = llhttp_should_keep_alive(parser);
    progress->skippable =
        !expects && !(parser->flags & F_CHUNKED) && parser->content_length <= SMALL_BYTES;
    if (!check_head(c))
        return HPE_PAUSED;

    enter_phase(c, PHASE_BODY, c->front->settings.body_timeout_ms);
    admit_and_count(c);
    if (c->phase != PHASE_BODY)
        return HPE_PAUSED;

    static const char go_on[] = "HTTP/1.1 100 Continue\r\n\r\n";
    if (expects && !progress->http10)
        duplex_write(&c->duplex, go_on, sizeof(go_on) - 1);
    return 0;
}

static int on_body(llhttp_t *parser, const char *data, size_t len)
{
    struct connection *c = connection_of_parser(parser);

    /* A stranger's body is not worth passing on. */
    if (c->progress.finished || c->request.caller.access == API_PUBLIC)
        return 0;
    c->progress.body_bytes += len;
    if (c->progress.body_bytes > body_limit(c)) {
        refuse_large_body(c);
        return -1;
    }
    buf_add(&c->body, data, len);
    /* It may hold a secret, and lies in the buffer that all connections are read into. */
    if (!c->progress.upstream->tenant)
        explicit_bzero((char *)data, len);
    if (!c->body.failed)
        return 0;
    refuse(c, 503, "out_of_memory", "there is no memory for the request body");
    return -1;
}

static int on_message_complete(llhttp_t *parser)
{
    connection_of_parser(parser)->progress.received = true;
    return HPE_PAUSED;
}

void connection_install(llhttp_settings_t *settings)
{
    llhttp_settings_init(settings);
    head_install(settings);
    settings->on_headers_complete = on_headers_complete;
    settings->on_body = on_body;
    settings->on_message_complete = on_message_complete;
}

static void pass_on(struct connection *c)
{
    if (c->progress.received) {
        enter_phase(c, PHASE_HANDLING, 0);
        c->progress.received_ms = clock_now_ms();
        duplex_pause(&c->duplex);
    }
    upstream_feed(c);
}

static void on_input(struct duplex *duplex)
{
    struct connection *c = connection_of_duplex(duplex);
    struct front *front = c->front;

    if (c->phase == PHASE_TUNNEL) {
        tunnel_take_input(c);
        return;
    }
    if (c->phase == PHASE_CLOSING) {
        duplex_consume(duplex, duplex->input_len);
        return;
    }
    if (c->phase == PHASE_IDLE) {
        enter_phase(c, PHASE_HEAD, front->settings.header_timeout_ms);
        TAILQ_REMOVE(&front->connections, c, link);
        TAILQ_INSERT_TAIL(&front->connections, c, link);
    }

    size_t used;
    int r = head_parse(&c->parser, duplex->input, duplex->input_len, front->settings.header_bytes,
                       &used);
    if (c->phase == PHASE_CLOSING)
        return;
    duplex_consume(duplex, used);

    if (r == -EMSGSIZE)
        refuse(c, 431, "headers_too_large",
               "the request head is larger than %" PRIu64 " bytes (BULKHEAD_MAX_HEADER_SIZE)",
               front->settings.header_bytes);
    else if (r == -E2BIG)
        refuse(c, 431, "headers_too_large", "the request has more than %d header fields",
               HEAD_FIELDS_MAX);
    else if (r < 0)
        refuse(c, 400, "invalid_request", "this is not valid HTTP/1.1: %s",
               llhttp_get_error_reason(&c->parser));
    else if (c->progress.received && c->progress.finished)
        await_next_request(c);
    else if (c->progress.upstream)
        pass_on(c);
}

static void on_sent(struct duplex *duplex, bool progress)
{
    struct connection *c = connection_of_duplex(duplex);

    caps_follow_tail(c);
    if (duplex_queued(duplex) > 0) {
        /* Whoever reads a command's output may pause for as long as they like. */
        if (c->phase != PHASE_TUNNEL && (progress || !c->write_deadline_ms))
            c->write_deadline_ms = clock_now_ms() + c->front->settings.write_timeout_ms;
        return;
    }

    c->write_deadline_ms = 0;
    if (c->phase == PHASE_CLOSING) {
        linger(c);
    } else if (c->phase == PHASE_TUNNEL) {
        tunnel_resume(c);
    } else if (c->phase == PHASE_IDLE) {
        enter_phase(c, PHASE_IDLE, c->front->settings.idle_timeout_ms);
        duplex_resume(duplex);
    } else {
        duplex_check_peer(duplex);
        upstream_credit(c);
    }
}

static void on_end(struct duplex *duplex, int error)
{
    struct connection *c = connection_of_duplex(duplex);
    const struct progress *progress = &c->progress;
    bool asked = error == 0 && c->phase == PHASE_HANDLING;

    /* Scripts shut down their side as soon as they have asked. The manager gets a moment to answer.
     * A worker is told, since only the body shows whether that is how this client cancels. */
    if (asked && !progress->upstream->tenant && !progress->responding)
        enter_phase(c, PHASE_HANDLING, LINGER_MS);
    else if (asked && progress->upstream->tenant &&
             clock_now_ms() - progress->received_ms <= HALF_CLOSE_WITHIN_MS)
        upstream_tell_half_close(c);
    else if (error == 0 && !progress->upstream && !c->tunnel && duplex_queued(duplex) > 0)
        enter_phase(c, PHASE_CLOSING, 0);
    else
        connection_dispose(c);
}

static void release(struct duplex *duplex)
{
    struct connection *c = connection_of_duplex(duplex);
    head_done(&c->head);
    buf_done(&c->facts);
    buf_done(&c->body);
    buf_done(&c->reply_fields);
    free(c);
}

void connection_new(struct front *front, int fd, struct ssl_ctx_st *tls, bool local,
                    struct tenant *hub)
{
    static const struct duplex_ops ops = {
        .on_input = on_input,
        .on_sent = on_sent,
        .on_end = on_end,
        .release = release,
    };
    struct connection *c = calloc(1, sizeof(*c));

    if (!c) {
        close(fd);
        return;
    }
    if (duplex_open(&c->duplex, front->base, fd, &ops) < 0 ||
        (tls && tls_accept(tls, &c->duplex) < 0)) {
        duplex_dispose(&c->duplex);
        return;
    }
    c->front = front;
    c->local = local;
    c->from_host = tls && tls != front->tls;
    if ((c->hub = tenant_hold(hub)))
        c->hub->hub.connections++;
    TAILQ_INSERT_TAIL(&front->connections, c, link);
    caps_add(front, GAUGE_CONNECTIONS, 1);
    /* A stranger gets less patience than a client between two requests. */
    await_request(c, local ? front->settings.idle_timeout_ms : front->settings.header_timeout_ms);
}

void connection_dispose(struct connection *c)
{
    end_request(c);
    c->tail.queued = false;
    caps_follow_tail(c);

    if (c->hub)
        c->hub->hub.connections--;
    tenant_release(take_ptr(c->hub));
    TAILQ_REMOVE(&c->front->connections, c, link);
    caps_add(c->front, GAUGE_CONNECTIONS, -1);
    c->phase = PHASE_CLOSING;
    duplex_dispose(&c->duplex);
}

static void miss_read_deadline(struct connection *c)
{
    const struct front_settings *limits = &c->front->settings;
    if (c->phase == PHASE_HEAD)
        refuse(c, 408, "request_timeout",
               "the request head took longer than %g s (BULKHEAD_HEADER_TIMEOUT)",
               (double)limits->header_timeout_ms / 1000);
    else if (c->phase == PHASE_BODY)
        refuse(c, 408, "request_timeout",
               "the request body took longer than %g s (BULKHEAD_BODY_TIMEOUT)",
               (double)limits->body_timeout_ms / 1000);
    else if (duplex_queued(&c->duplex) == 0)
        duplex_fail(&c->duplex, ETIMEDOUT);
}

bool connection_is_listening(const struct connection *c)
{
    return c->progress.responding &&
           (mux_is_endless(&c->request, c->progress.events) ||
            streq(http_header(&c->request, "Mcp-Method"), "subscriptions/listen"));
}

/* A call that was admitted gets its answer, but what has no end must show a fresh token. */
static bool has_outlived_token(const struct connection *c)
{
    const struct progress *progress = &c->progress;

    if (!progress->credential || !principal_has_expired(&progress->credential->principal))
        return false;
    return c->tunnel || connection_is_listening(c);
}

void connection_tick(struct connection *c, uint64_t now_ms)
{
    uint64_t waiting_since_ms = c->progress.waiting_since_ms;

    if (c->phase == PHASE_HANDLING)
        duplex_check_peer(&c->duplex);
    if (c->duplex.error)
        return;
    hubs_attend(c->progress.upstream);
    if ((c->write_deadline_ms && now_ms >= c->write_deadline_ms) || has_outlived_token(c))
        duplex_fail(&c->duplex, ETIMEDOUT);
    else if (waiting_since_ms && now_ms >= waiting_since_ms + c->front->settings.wait_timeout_ms)
        reply_error(c, 503, "instance_unavailable",
                    "%s did not take the request within STARTUP_TIMEOUT; the daemon's log may say "
                    "why",
                    c->progress.upstream->tenant ? "the workspace's worker" : "the manager");
    else if (waiting_since_ms && c->phase == PHASE_BODY)
        upstream_ask(c->progress.upstream); /* the delay is not the client's */
    else if (c->read_deadline_ms && now_ms >= c->read_deadline_ms)
        miss_read_deadline(c);
    else if (waiting_since_ms)
        upstream_ask(c->progress.upstream);
}
