/* JSON in and out. */
#include "base/buf.h"
#include "base/json.h"
#include "manager/api/internal.h"
#include "manager/core/manager.h"

static const char json_type[] = "application/json";

static void reply_out_of_memory(struct api_request *req)
{
    static const char body[] =
        "{\"error\":\"out_of_memory\",\"code\":500,\"message\":\"the daemon is out of memory\"}";
    http_respond(req->http, 500, json_type, body, sizeof(body) - 1);
}

static void send_reply(struct holders_wait *wait)
{
    struct api_context *context = CONTAINER_OF(wait, struct api_context, wait);
    AUTO_FREE char *text = context->reply;

    http_respond(context->request.http, context->status, json_type, text, strlen(text));
}

/* Takes the text over. */
static void reply(struct api_request *req, int status, char *text)
{
    struct api_context *context = context_of(req);

    if (!text) {
        reply_out_of_memory(req);
        return;
    }
    context->status = status;
    context->reply = text;
    context->wait.done = send_reply;
    http_watch(req->http, NULL, NULL, NULL);
    if (req->http->method == HTTP_METHOD_GET || req->http->method == HTTP_METHOD_HEAD)
        send_reply(&context->wait);
    else if (!api_holds_reply(req))
        api_release_reply(req);
}

int api_reply_status(const struct api_request *req)
{
    return context_of(req)->status;
}

void api_release_reply(struct api_request *req)
{
    holders_wait(req->manager, &context_of(req)->wait, context_of(req)->slot);
}

void api_involve_worker(const struct api_request *req, uint32_t slot)
{
    context_of(req)->slot = slot;
}

int api_parse_json(const char *text, size_t len, size_t max_depth, cJSON **ret, struct error *err)
{
    /* Room for the largest spec several times over. AgentArea keeps a server's tools in its spec,
     * schemas and all: we never read them, so there may be any number. */
    const struct json_bounds bounds = { max_depth, 32768, "available_tools" };

    return json_parse_within(text, len, &bounds, ret, err);
}

cJSON *api_parse_body(struct api_request *req)
{
    const struct http_request *http = req->http;
    size_t max_depth = req->manager->settings.max_json_depth;
    struct error err = { 0 };
    AUTO_JSON cJSON *json = NULL;

    if (http->body_len > 0 &&
        api_parse_json(http->body, http->body_len, max_depth, &json, &err) < 0)
        api_reply_error(req, 400, "invalid_request", "the request body: %s", err.text);
    else if (!cJSON_IsObject(json))
        api_reply_error(req, 400, "invalid_request", "the request body must be a JSON object");
    else
        return take_ptr(json);
    return NULL;
}

void api_reply_json(struct api_request *req, int status, cJSON *json)
{
    api_show_observer(req, status, json);
    reply(req, status, json ? cJSON_PrintUnformatted(json) : NULL);
    cJSON_Delete(json);
}

void api_reply_empty(struct api_request *req)
{
    api_show_observer(req, 204, NULL);
    reply(req, 204, strdup(""));
}

struct bufferevent *api_upgrade(struct api_request *req, const char *protocol)
{
    api_show_observer(req, 101, NULL);
    return http_upgrade(req->http, protocol);
}

void api_reply_list(struct api_request *req, const char *key, cJSON *array)
{
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    int total = cJSON_GetArraySize(array);
    bool built = json_add(json, key, array) && json_add_u64(json, "total", (uint64_t)total);
    api_reply_json(req, 200, built ? take_ptr(json) : NULL);
}

void api_reply_done(struct api_request *req, const char *message, const char *key,
                    const char *value)
{
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    bool built = json_add_str(json, "message", message) && json_add_str(json, key, value);
    api_reply_json(req, 200, built ? take_ptr(json) : NULL);
}

void api_reply_error(struct api_request *req, int status, const char *code, const char *format, ...)
{
    struct buf body = { 0 };
    va_list args;

    va_start(args, format);
    http_format_error(req->http, &body, status, code, format, args);
    va_end(args);
    if (http_status_is_passing(status))
        http_add_header(req->http, "Retry-After", "1");
    api_show_observer(req, status, NULL);
    reply(req, status, buf_take(&body));
}

static int status_of(int code)
{
    switch (code) {
    case EINVAL:
        return 400;
    case EPERM:
    case EACCES:
        return 403;
    case ENOENT:
        return 404;
    case EEXIST:
    case EBUSY:
        return 409;
    case E2BIG:
        return 413;
    case EDQUOT:
        return 429;
    case EAGAIN:
        return 503;
    case ETIMEDOUT:
        return 504;
    case ENOSPC:
        return 507;
    default:
        return 500;
    }
}

void api_reply_failure(struct api_request *req, const char *code, const struct error *err)
{
    api_reply_error(req, status_of(err->code), code, "%s", err->text);
}
