#include "front/forward.h"

#include "base/loop.h"
#include "base/str.h"
#include "http/duplex.h"
#include "http/url.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>

enum {
    PAUSE_FIRST_MS = 4,
    PAUSE_MAX_MS = 250,
    /* Long enough for a daemon to restart, or for Nomad to notice a loss. */
    UNREACHABLE_MS = 30000,
};

struct forward {
    struct host_call call;
    struct forwarder *forwarder;
    struct http_request *req;   /* NULL once it has been upgraded */
    struct bufferevent *tunnel; /* to the client, from then on */
    struct buf head;
    struct event *pause;
    uint64_t pause_ms, began_ms;
    bool elsewhere;
    LIST_ENTRY(forward) link;
    char workspace[];
};

static bool is_hop_by_hop(const struct http_field *field)
{
    return (http_field_frames(field) && !http_field_is(field, "Content-Type")) ||
           http_field_is(field, "Expect") || http_field_is(field, FORWARD_CALLER_HEADER);
}

void forward_add_head(struct buf *out, const struct http_request *req)
{
    const struct http_caller *caller = &req->caller;
    const char *upgrade = http_header(req, "Upgrade");

    buf_addf(out,
             "%s %s%s%s HTTP/1.1\r\nContent-Length: %zu\r\n" FORWARD_CALLER_HEADER ": admin=%d",
             req->method_name, req->path, *req->query ? "?" : "", req->query, req->body_len,
             caller->access == API_ADMIN);
    url_add_parameter(out, "id", caller->id);
    url_add_parameter(out, "name", caller->name);
    url_add_parameter(out, "user", caller->user);
    url_add_parameter(out, "groups", caller->groups);
    url_add_parameter(out, "origin", req->origin);
    url_add_parameter(out, "base", req->base_path);
    buf_addf(out, "&expires=%ju&own=%d\r\n", (uintmax_t)caller->expires_ms,
             req->token_in_own_header);
    if (upgrade && http_list_has(http_header(req, "Connection"), "upgrade"))
        buf_addf(out, "Connection: Upgrade\r\nUpgrade: %s\r\n", upgrade);

    for (const struct http_field *f = req->headers.fields;
         f < req->headers.fields + req->headers.count; f++) {
        if (is_hop_by_hop(f))
            continue;
        buf_add(out, f->name, f->name_len);
        buf_add_str(out, ": ");
        buf_add(out, f->value, f->value_len);
        buf_add_str(out, "\r\n");
    }
    buf_add_str(out, "\r\n");
}

static void forward_free(struct forward *f)
{
    host_call_cancel(&f->call);
    if (f->tunnel)
        bufferevent_free(f->tunnel);
    LIST_REMOVE(f, link);
    event_drop(&f->pause);
    buf_done(&f->head);
    free(f);
}

static void forward_abort(void *arg)
{
    struct forward *f = arg;

    if (f->req)
        http_abort(f->req);
    forward_free(f);
}

#define refuse(f, ...) (http_respond_error((f)->req, __VA_ARGS__), forward_free(f))

static const char *route(const struct forward *f)
{
    return str_after(f->workspace, FORWARD_TO_HOST)
               ?: f->forwarder->route(f->forwarder, f->workspace);
}

static void attempt(evutil_socket_t fd, short what, void *arg);

static void try_later(struct forward *f)
{
    f->pause_ms = MIN(MAX(f->pause_ms * 3 / 2, PAUSE_FIRST_MS), PAUSE_MAX_MS);
    if (clock_now_ms() - f->began_ms >= f->forwarder->wait_ms)
        refuse(f, 503, "workspace_unavailable",
               "no host took the workspace up within STARTUP_TIMEOUT; nothing was run");
    else if (timer_set(&f->pause, f->forwarder->base, f->pause_ms, attempt, f) < 0)
        forward_abort(f);
}

static void attempt(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct forward *f = arg;
    const char *host = route(f);

    host_call_cancel(&f->call);
    f->elsewhere = false;
    if (!*host)
        try_later(f);
    else if (host_call_begin(&f->call, f->forwarder->hosts, host) < 0)
        forward_abort(f);
}

static void on_client_drained(void *arg)
{
    const struct forward *f = arg;

    if (f->call.client)
        http_client_resume(f->call.client);
}

/* Each side of a tunnel is read only as fast as the other takes it. */
static void pump(struct bufferevent *tunnel, void *arg)
{
    struct forward *f = arg;
    struct evbuffer *input = bufferevent_get_input(tunnel);
    size_t len = evbuffer_get_length(input);
    bool flushed = evbuffer_get_length(bufferevent_get_output(tunnel)) == 0;

    if (!f->call.client) {
        evbuffer_drain(input, len);
        if (flushed)
            forward_free(f);
        return;
    }
    http_client_write(f->call.client, evbuffer_pullup(input, -1), len);
    evbuffer_drain(input, len);
    if (duplex_queued(http_client_duplex(f->call.client)) > HTTP_CONGESTED_BYTES)
        bufferevent_disable(tunnel, EV_READ);
    if (flushed)
        http_client_resume(f->call.client);
}

static void on_sent(void *call)
{
    const struct forward *f = call;

    if (f->tunnel)
        bufferevent_enable(f->tunnel, EV_READ);
}

static void on_tunnel_closed(UNUSED struct bufferevent *tunnel, UNUSED short what, void *f)
{
    forward_free(f);
}

static void begin_tunnel(struct forward *f)
{
    struct http_request *req = take_ptr(f->req);

    http_watch(req, NULL, NULL, NULL);
    f->tunnel = http_upgrade(req, http_header(req, "Upgrade") ?: "");
    if (!f->tunnel || bufferevent_enable(f->tunnel, EV_READ | EV_WRITE) < 0)
        forward_free(f);
    else
        bufferevent_setcb(f->tunnel, pump, pump, on_tunnel_closed, f);
}

static void on_head(void *call, const struct http_response *response)
{
    struct forward *f = call;
    const struct http_headers *headers = &response->headers;
    const char *type = http_headers_find(headers, "Content-Type");

    f->elsewhere = response->status == 421 && http_headers_find(headers, FORWARD_ELSEWHERE_HEADER);
    if (f->elsewhere)
        return;
    if (response->status == 101) {
        begin_tunnel(f);
        return;
    }
    for (size_t i = 0; i < headers->count; i++)
        if (!http_field_frames(&headers->fields[i]))
            http_add_field(f->req, &headers->fields[i]);
    if (response->has_length || response->status == 204)
        http_stream_begin_sized(f->req, response->status, type, response->length);
    else
        http_stream_begin(f->req, response->status, type);
}

static void on_body(void *call, const char *data, size_t len)
{
    struct forward *f = call;

    if (f->tunnel) {
        if (bufferevent_write(f->tunnel, data, len) < 0)
            forward_free(f);
        else if (evbuffer_get_length(bufferevent_get_output(f->tunnel)) > HTTP_CONGESTED_BYTES)
            http_client_pause(f->call.client);
    } else if (!f->elsewhere) {
        http_stream_write(f->req, data, len);
        if (http_stream_congested(f->req))
            http_client_pause(f->call.client);
    }
}

static void on_done(void *call, int result)
{
    struct forward *f = call;

    if (f->tunnel) {
        pump(f->tunnel, f);
    } else if ((result == -ENOTCONN || f->elsewhere) && str_after(f->workspace, FORWARD_TO_HOST)) {
        refuse(f, 404, "session_not_found",
               "the host that had this session is gone; initialize again");
    } else if (result == -ENOTCONN && clock_now_ms() - f->began_ms >= UNREACHABLE_MS) {
        refuse(f, 503, "host_unavailable", "host %s has the workspace, but %s; nothing was run",
               f->call.host, f->call.trouble);
    } else if (result == -ENOTCONN || f->elsewhere) {
        try_later(f);
    } else if (result == 0) {
        http_stream_end(f->req);
        forward_free(f);
    } else if (http_stream_begun(f->req)) {
        forward_abort(f);
    } else {
        refuse(f, 502, "bad_gateway",
               "host %s broke off before it had answered; the request may or may not have run",
               f->call.host);
    }
}

void forward(struct forwarder *forwarder, struct http_request *req, const char *workspace)
{
    static const struct http_client_hooks hooks = { on_head, on_body, on_done, on_sent };
    struct forward *f = malloc(sizeof *f + strlen(workspace) + 1);

    if (!f) {
        http_abort(req);
        return;
    }
    *f = (struct forward){
        .call = { req->method, &f->head, { req->body, req->body_len }, &hooks },
        .forwarder = forwarder,
        .req = req,
        .began_ms = clock_now_ms(),
    };
    memcpy(f->workspace, workspace, strlen(workspace) + 1);
    LIST_INSERT_HEAD(&forwarder->all, f, link);
    forward_add_head(&f->head, req);
    http_watch(req, forward_abort, on_client_drained, f);
    attempt(-1, 0, f);
}

void forwarder_reroute(struct forwarder *forwarder)
{
    struct forward *f;

    LIST_FOREACH(f, &forwarder->all, link) {
        if (f->call.client || !f->req || !*route(f) || streq(route(f), f->call.host))
            continue;
        if (timer_set(&f->pause, forwarder->base, 0, attempt, f) == 0)
            host_call_cancel(&f->call);
    }
}

void forwarder_done(struct forwarder *forwarder)
{
    for (struct forward *f = LIST_FIRST(&forwarder->all), *next; f; f = next) {
        next = LIST_NEXT(f, link);
        forward_abort(f);
    }
}
