/* The JSON-RPC calls that pass through, matched with their answers for the audit log. */
#include "jsonrpc/rpc.h"
#include "worker/proxy/internal.h"
#include "worker/proxy/last_tools.h"

/* Past these, a call is still forwarded and recorded, but its answer is not looked for. */
enum {
    CALLS_MAX = 1024,
    ID_BYTES_MAX = 256
};

struct passing_call {
    TAILQ_ENTRY(passing_call) link;
    struct audit_call *record;
    bool for_lister;
    size_t id_len; /* 0 if no answer can be matched */
    char id[];
};

typedef void message_fn(struct forward *f, const struct rpc_message *message, bool valid);

static void visit(struct forward *f, struct span value, message_fn *fn)
{
    struct rpc_message message;
    const char *problem;
    fn(f, &message, rpc_parse(value, &message, &problem) == 0);
}

static void visit_all(struct forward *f, struct span document, message_fn *fn)
{
    if (scan_kind(document) != SCAN_ARRAY) {
        visit(f, document, fn);
        return;
    }
    struct scan_cursor batch = scan_enter(document);
    for (struct span value; scan_next(&batch, NULL, &value);)
        visit(f, value, fn);
}

static struct passing_call *find_call(const struct forward *f, struct span id)
{
    struct passing_call *call;
    TAILQ_FOREACH(call, &f->calls, link)
        if (call->id_len > 0 && id.data && scan_same(id, (struct span){ call->id, call->id_len }))
            return call;
    return NULL;
}

static void close_call(struct forward *f, struct passing_call *call, enum call_outcome outcome,
                       struct span response)
{
    audit_call_end(call->record, outcome, response.data, response.len);
    TAILQ_REMOVE(&f->calls, call, link);
    f->call_count--;
    free(call);
    proxy_call_end(f->proxy);
}

static void open_call(struct forward *f, const struct rpc_message *message)
{
    /* An HTTP+SSE server may answer on the stream before it has answered the POST. */
    struct forward *stream = route_find_stream(f);
    struct forward *owner = stream && message->id.data ? stream : f;
    struct audit_call *record = audit_call_begin(f->req, f->proxy->endpoint, message);
    size_t id_len = message->id.len <= ID_BYTES_MAX ? message->id.len : 0;

    const char *parent = audit_call_pass_on(record);
    if (parent && !*f->traceparent)
        memcpy(f->traceparent, parent, sizeof f->traceparent);

    struct passing_call *call =
        owner->call_count < CALLS_MAX ? malloc(sizeof(*call) + id_len) : NULL;
    if (!call) {
        audit_call_end(record, AUDIT_UNKNOWN, NULL, 0);
        return;
    }
    call->record = record;
    call->for_lister = last_tools_concern(f->req, message);
    call->id_len = id_len;
    if (id_len > 0)
        memcpy(call->id, message->id.data, id_len);
    TAILQ_INSERT_TAIL(&owner->calls, call, link);
    owner->call_count++;
    proxy_call_begin(f->proxy);
}

static void cancel_call(struct forward *f, const struct rpc_message *message)
{
    struct forward *stream = route_find_stream(f);
    struct passing_call *call =
        stream ? find_call(stream, scan_get(message->params, "requestId")) : NULL;
    if (call)
        close_call(stream, call, AUDIT_CANCELLED, (struct span){ 0 });
}

/* The server may act on what we could not read, so that is recorded too, without a method. */
static void on_request(struct forward *f, const struct rpc_message *message, bool valid)
{
    if (!valid) {
        if (f->mcp && f->call_count == 0)
            open_call(f, &(struct rpc_message){ 0 });
    } else if (message->kind == RPC_REQUEST || message->method == RPC_TOOLS_CALL) {
        f->listening |= message->method == RPC_LISTEN;
        open_call(f, message);
    } else if (message->method == RPC_CANCELLED) {
        cancel_call(f, message);
    }
}

void calls_open(struct forward *f, const struct rpc_body *body)
{
    if (f->req->body_len == 0)
        return;
    if (body->result == -E2BIG)
        visit_all(f, body->document, on_request);
    else if (body->result < 0)
        on_request(f, NULL, false);
    RPC_BODY_FOREACH(item, body)
        on_request(f, &item->message, !item->problem);
}

static void on_response(struct forward *f, const struct rpc_message *message, bool valid)
{
    struct passing_call *call =
        valid && message->kind == RPC_RESPONSE ? find_call(f, message->id) : NULL;
    if (call && call->for_lister)
        last_tools_keep(f->proxy->endpoint, message->result);
    if (call)
        close_call(f, call, message->error.data ? AUDIT_ERROR : AUDIT_OK, message->text);
}

void calls_answer(struct forward *f, struct span document)
{
    if (f->call_count > 0)
        visit_all(f, document, on_response);
}

static void send_error(struct forward *f, const struct passing_call *call, const char *why)
{
    AUTO_BUF struct buf text = { 0 };
    buf_addf(&text, "{\"jsonrpc\":\"2.0\",\"id\":%.*s,\"error\":{\"code\":%d,\"message\":",
             (int)call->id_len, call->id, RPC_INTERNAL_ERROR);
    buf_add_json(&text, why, strlen(why));
    buf_add_str(&text, "}}");
    if (!text.failed)
        http_sse_send(f->req, "message", NULL, text.data, text.len);
}

void calls_close(struct forward *f, enum call_outcome outcome, const char *why)
{
    struct passing_call *call, *next;
    TAILQ_FOREACH_SAFE(call, &f->calls, link, next) {
        if (why && call->id_len > 0)
            send_error(f, call, why);
        close_call(f, call, outcome, (struct span){ 0 });
    }
}

static void on_refused(struct forward *stream, const struct rpc_message *message, bool valid)
{
    struct passing_call *call =
        valid && message->kind == RPC_REQUEST ? find_call(stream, message->id) : NULL;
    if (call)
        close_call(stream, call, AUDIT_FAILED, (struct span){ 0 });
}

void calls_withdraw(struct forward *f)
{
    const struct http_request *http = f->req;
    struct forward *stream = route_find_stream(f);
    struct span document;

    if (stream && scan_document(http->body, http->body_len, SCAN_DEPTH_CEILING, &document) == 0)
        visit_all(stream, document, on_refused);
}
