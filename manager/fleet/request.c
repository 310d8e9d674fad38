#include "manager/fleet/state.h"

#include "http/url.h"

#define BODY_MAX_BYTES (256 * MIB)

void host_request_add_head(struct buf *head, enum http_method method, const char *pattern, ...)
{
    AUTO_BUF struct buf target = { 0 };
    va_list ap;

    va_start(ap, pattern);
    for (const char *at; (at = strstr(pattern, "%s")); pattern = at + 2) {
        buf_add(&target, pattern, (size_t)(at - pattern));
        url_encode(&target, va_arg(ap, const char *));
    }
    va_end(ap);
    buf_add_str(&target, pattern);

    const struct http_request req = {
        .method_name = http_method_name(method),
        .path = buf_str(&target),
        .query = "",
        .caller = { API_ADMIN, "admin", "fleet", "", "", "" },
        .origin = "",
        .base_path = "",
    };
    forward_add_head(head, &req);
    head->failed |= target.failed;
}

void host_request_end(struct host_request *request)
{
    host_call_cancel(&request->call);
    event_drop(&request->silence);
    buf_done(&request->head);
    buf_wipe(&request->body);
    request->status = 0;
}

static void fail(struct host_request *request, int code, const char *why)
{
    struct error err;

    host_call_cancel(&request->call);
    event_drop(&request->silence);
    error_format(&err, code, false, "host %s: %s", request->call.host, why);
    request->done(request, &err);
}

static void on_silence(UNUSED evutil_socket_t fd, UNUSED short what, void *request)
{
    fail(request, ENOTCONN, "it does not answer");
}

static void on_head(void *call, const struct http_response *response)
{
    struct host_request *request = call;

    request->status = response->status;
    if (request->on_data && request->status == 200)
        request->on_data(request, "", 0);
}

static void on_body(void *call, const char *data, size_t len)
{
    struct host_request *request = call;

    if (request->silence)
        evtimer_add(request->silence, TIMEVAL_MS(request->silence_ms));
    if (request->on_data && request->status == 200) {
        request->on_data(request, data, len);
        return;
    }
    buf_add(&request->body, data, len);
    if (request->body.failed || request->body.len > BODY_MAX_BYTES)
        fail(request, E2BIG, "its answer is too large");
}

static void on_done(void *call, int result)
{
    struct host_request *request = call;
    AUTO_JSON cJSON *refusal = request->status >= 300 ? cJSON_Parse(buf_str(&request->body)) : NULL;

    event_drop(&request->silence);
    if (result < 0)
        fail(request, ENOTCONN, request->call.trouble);
    else if (request->status >= 300)
        fail(request, request->status == 403 ? EPERM : EBUSY,
             json_get_str(refusal, "message") ?: "it refuses");
    else
        request->done(request, NULL);
}

int host_request_send(struct host_request *request, struct fleet *fleet, const char *host,
                      uint64_t silence_ms, struct error *err)
{
    static const struct http_client_hooks hooks = { on_head, on_body, on_done };

    request->call = (struct host_call){ HTTP_METHOD_GET, &request->head, .hooks = &hooks };
    request->silence_ms = silence_ms;
    if ((silence_ms &&
         timer_set(&request->silence, fleet->manager->base, silence_ms, on_silence, request) < 0) ||
        host_call_begin(&request->call, fleet->forwarder.hosts, host) < 0) {
        host_request_end(request);
        return error_oom(err);
    }
    return 0;
}

void host_refuse(struct api_request *req, const struct error *err)
{
    http_watch(req->http, NULL, NULL, NULL);
    http_respond_error(req->http, err->code == EPERM ? 403 : 409, "refused", "%s", err->text);
}
