/* A call's place in its caller's trace. */
#pragma once

#include "http/traceparent.h"
#include "worker/endpoint.h"

struct trace {
    bool sampled;
    char parent[TRACEPARENT_SIZE]; /* for the server: it names our span. "" with traces off */
    struct call_trace report;
};

/* Fills a zeroed trace, but for its times. */
void trace_begin(struct trace *trace, const struct trace_sampling *sampling,
                 const struct http_request *req, const struct rpc_message *message);

/* In its place, where no span is reported: the server is told of the caller's own, if any. */
void trace_relay(struct trace *trace, const struct http_request *req,
                 const struct rpc_message *message);

/* Copies a request, with that traceparent in its _meta. Its params and their _meta must each be an
 * object, or absent. */
void trace_write_request(struct buf *out, const struct rpc_message *request, const char *parent);
