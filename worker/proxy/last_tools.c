#include "worker/proxy/last_tools.h"

#include "base/str.h"
#include "http/hub.h"
#include "jsonrpc/emit.h"
#include "worker/policy/policy.h"

enum {
    LIST_MAX_BYTES = WORKER_MESSAGE_MAX_BYTES / 2
};

bool last_tools_concern(const struct http_request *req, const struct rpc_message *message)
{
    return message->kind == RPC_REQUEST && message->method == RPC_TOOLS_LIST &&
           http_header(req, LISTER_HEADER) && !scan_get(message->params, "cursor").data;
}

void last_tools_keep(struct endpoint *endpoint, struct span result)
{
    struct span tools = scan_get(result, "tools"), cursor = scan_get(result, "nextCursor");
    struct buf *kept = &endpoint->last_tools;
    AUTO_BUF struct buf list = { 0 };

    if (scan_kind(tools) == SCAN_ARRAY && tools.len <= LIST_MAX_BYTES &&
        (scan_kind(cursor) != SCAN_STRING || scan_string_is(cursor, ""))) {
        buf_add_char(&list, '{');
        emit_member(&list, "tools", tools);
        emit_close(&list);
    }
    if (streq(buf_str(&list), buf_str(kept)))
        return;
    if (span_keep(kept, span_of_buf(&list)) < 0)
        buf_done(kept);
    endpoint_store(endpoint, RECORD_LAST_TOOLS, span_of_buf(kept).data);
}

bool last_tools_answer(struct endpoint *endpoint, struct http_request *req)
{
    CLEANUP(rpc_body_done) struct rpc_body body;
    AUTO_BUF struct buf whole = { 0 }, filtered = { 0 };
    const struct rpc_message *request = &body.only.message;

    rpc_body_parse(&body, req->body, req->body_len, (unsigned)endpoint->settings->max_json_depth);
    if (endpoint->last_tools.len == 0 || body.result < 0 || body.batch || body.only.problem ||
        !last_tools_concern(req, request))
        return false;
    emit_result(&whole, request->id, span_of_buf(&endpoint->last_tools));
    if (whole.failed || policy_filter(endpoint, req->caller.tools, whole.data, whole.len,
                                      &filtered.data, &filtered.len) < 0)
        return false;

    const struct buf *answer = filtered.data ? &filtered : &whole;
    audit_call_end(audit_call_begin(req, endpoint, request), AUDIT_OK, answer->data, answer->len);
    http_respond(req, 200, "application/json", answer->data, answer->len);
    return true;
}
