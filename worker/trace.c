#include "worker/trace.h"

#include "base/random.h"
#include "jsonrpc/emit.h"

/* The message's own wins: one HTTP request may carry several, and a stream outlives them all. */
static bool find_parent(const struct http_request *req, const struct rpc_message *message,
                        struct traceparent *ret)
{
    char text[2 * TRACEPARENT_SIZE];

    return (scan_string_copy(scan_get(message->meta, "traceparent"), text, sizeof text) > 0 &&
            traceparent_parse(text, ret)) ||
           traceparent_parse(http_header(req, "Traceparent") ?: "", ret);
}

void trace_begin(struct trace *trace, const struct trace_sampling *sampling,
                 const struct http_request *req, const struct rpc_message *message)
{
    struct traceparent parent, own;
    bool has_parent = find_parent(req, message, &parent);
    uint32_t lot;

    random_bytes(&own, offsetof(struct traceparent, sampled));
    if (has_parent) {
        memcpy(own.trace_id, parent.trace_id, sizeof own.trace_id);
        memcpy(trace->report.parent_id, parent.span_id, sizeof parent.span_id);
    }
    memcpy(&lot, own.trace_id + sizeof own.trace_id - sizeof lot, sizeof lot);
    own.sampled = has_parent && sampling->follows_parent ? parent.sampled : lot < sampling->share;

    memcpy(trace->report.trace_id, own.trace_id, sizeof own.trace_id);
    memcpy(trace->report.span_id, own.span_id, sizeof own.span_id);
    trace->sampled = own.sampled;
    traceparent_format(&own, trace->parent);
}

void trace_relay(struct trace *trace, const struct http_request *req,
                 const struct rpc_message *message)
{
    struct traceparent parent;

    if (find_parent(req, message, &parent))
        traceparent_format(&parent, trace->parent);
}

void trace_write_request(struct buf *out, const struct rpc_message *request, const char *parent)
{
    emit_open(out, request->text, KEYS("params"));
    emit_key(out, "params");
    emit_open(out, request->params, KEYS("_meta"));
    emit_key(out, "_meta");
    emit_open(out, request->meta, KEYS("traceparent"));
    emit_key(out, "traceparent");
    buf_add_json(out, parent, strlen(parent));
    emit_close(out);
    emit_close(out);
    emit_close(out);
}
