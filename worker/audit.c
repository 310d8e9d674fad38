/* The report of a call. The manager makes the audit log's line of it, and masks the secrets. */
#include "worker/state.h"

#include "worker/trace.h"

struct audit_call {
    struct endpoint *endpoint;
    uint64_t started_us;
    bool is_tool_call;
    struct msg fields; /* those that are known from the request */
    struct buf arguments;
    size_t arguments_len;
    struct trace trace;
};

/* A name that is too long, or is no proper string, is shown as it was written, and cut. */
static void put_name(struct msg *m, struct span value)
{
    char name[AUDIT_NAME_MAX];
    ptrdiff_t len = scan_string_copy(value, name, sizeof name);

    msg_put_u32(m, value.data != NULL);
    if (len >= 0)
        msg_put_bytes(m, name, (size_t)len);
    else
        msg_put_bytes(m, value.data, MIN(value.len, sizeof name));
}

static void put_value(struct msg *m, const char *text, size_t len)
{
    msg_put_u64(m, len);
    msg_put_bytes(m, text, len <= AUDIT_VALUE_MAX_BYTES ? len : 0);
}

static void audit_call_free(struct audit_call *call)
{
    buf_done(&call->fields.body);
    buf_done(&call->arguments);
    free(call);
}

struct audit_call *audit_call_begin(const struct http_request *req, struct endpoint *endpoint,
                                    const struct rpc_message *message)
{
    struct audit_call *call = malloc(sizeof *call);

    if (!call)
        return NULL;
    *call = (struct audit_call){
        .endpoint = endpoint,
        .started_us = clock_now_us(),
        .is_tool_call = message->method == RPC_TOOLS_CALL,
        .arguments_len = endpoint->settings->audit_values ? message->arguments.len : 0,
    };
    /* A hub reports nothing: the member's worker does. */
    if (endpoint->in_hub) {
        if (endpoint->settings->sampling.on)
            trace_relay(&call->trace, req, message);
        return call;
    }
    if (endpoint->settings->sampling.on) {
        trace_begin(&call->trace, &endpoint->settings->sampling, req, message);
        call->trace.report.came_us = ingress_held_since_us(req) ?: call->started_us;
    }
    struct msg *m = &call->fields;
    buf_reserve(&m->body, 255);
    msg_put_str(m, endpoint->id);
    msg_put_str(m, req->caller.name);
    msg_put_str(m, http_caller_is_tenant(&req->caller) ? req->caller.id : NULL);
    msg_put_str(m, req->caller.user);
    put_name(m, message->method_name);
    put_name(m, call->is_tool_call ? message->name : (struct span){ 0 });
    if (call->arguments_len > 0 && call->arguments_len <= AUDIT_VALUE_MAX_BYTES)
        buf_add(&call->arguments, message->arguments.data, call->arguments_len);
    if (!m->body.failed && !call->arguments.failed)
        return call;
    audit_call_free(call);
    return NULL;
}

const char *audit_call_pass_on(struct audit_call *call)
{
    if (!call || !*call->trace.parent)
        return NULL;
    call->trace.report.waited_us = clock_now_us() - call->trace.report.came_us;
    return call->trace.parent;
}

static bool reports_tool_error(struct span response)
{
    static const char key[] = "isError";

    return response.data && memmem(response.data, response.len, key, sizeof(key) - 1) &&
           scan_is_true(scan_get(scan_get(response, "result"), key));
}

/* A whole line or nothing, since the manager could not hide a secret that was cut. */
static void put_message(struct msg *m, struct span response)
{
    struct span text = scan_get(scan_get(response, "error"), "message"), first;
    struct scan_cursor content = scan_enter(scan_get(scan_get(response, "result"), "content"));

    if (!text.data && scan_next(&content, NULL, &first))
        text = scan_get(first, "text");

    AUTO_FREE char *plain =
        text.data && text.len <= AUDIT_VALUE_MAX_BYTES ? malloc(text.len) : NULL;
    size_t len = plain && scan_string_copy(text, plain, text.len) > 0 ? strcspn(plain, "\n") : 0;
    msg_put_bytes(m, plain, len <= AUDIT_MESSAGE_MAX_BYTES ? len : 0);
}

void audit_call_end(struct audit_call *call, enum call_outcome outcome, const char *response,
                    size_t len)
{
    if (!call)
        return;

    const struct span text = { response, len };
    struct endpoint *endpoint = call->endpoint;
    struct msg *m = endpoint->in_hub ? NULL : endpoint_report(endpoint, ENTRY_CALL);

    if (m && outcome == AUDIT_OK && call->is_tool_call && reports_tool_error(text))
        outcome = AUDIT_ERROR;
    if (m) {
        buf_add(&m->body, call->fields.body.data, call->fields.body.len);
        msg_put_u64(m, endpoint->sandbox);
        msg_put_u32(m, outcome);
        msg_put_u64(m, clock_now_us() - call->started_us);
        put_message(m, outcome == AUDIT_OK ? (struct span){ 0 } : text);
        call->trace.report.took_us = clock_now_us() - call->trace.report.came_us;
        msg_put_bytes(m, &call->trace.report, call->trace.sampled ? sizeof call->trace.report : 0);
    }
    if (m && endpoint->settings->audit_values) {
        const struct span result = scan_get(text, "result"), error = scan_get(text, "error");
        put_value(m, call->arguments.data, call->arguments_len);
        put_value(m, result.data, result.len);
        put_value(m, error.data, error.len);
    }
    audit_call_free(call);
}
