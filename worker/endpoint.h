/* An endpoint is an instance as its worker serves it. This is all that the bridge, the proxy and
 * the policy know of the world around them. Nothing here calls back before it returns. */
#pragma once

#include "base/loop.h"
#include "base/map.h"
#include "base/msg.h"
#include "http/http.h"
#include "jsonrpc/body.h"
#include "worker/policy/rules.h"
#include "worker/protocol.h"

#include <sys/queue.h>

/* A server process. The pipes of a new one come a moment after it is asked for. */
struct process {
    struct endpoint *endpoint;
    uint64_t id; /* never 0, and never that of another process, even after a reboot */
    int stdin_fd, stdout_fd;
    bool inherited; /* another worker had it, so its pipes may be in the middle of a line */
    bool stopping, listed;
    struct child *child; /* the bridge's, or NULL */
    TAILQ_ENTRY(process) link;
};

struct endpoint {
    struct worker *worker;
    struct event_base *base;
    const struct worker_settings *settings;
    char key[ENDPOINT_KEY_MAX + 1];
    bool in_hub; /* its processes cost next to nothing, and their lists come and go */

    /* As the manager says. */
    char *id;
    uint64_t generation;
    enum endpoint_sessions sessions;
    uint16_t port;
    char *health_path;         /* NULL for "/" */
    char *mcp_path, *sse_path; /* NULL for the usual ones */
    uint64_t memory_bytes, pids;
    struct tool_rules tools;
    bool per_user;
    enum endpoint_state state;
    enum endpoint_transport transport;
    char *refusal;
    bool lacking; /* its state is then ENDPOINT_REFUSING */

    uint64_t sandbox; /* 0 for none */
    uint32_t address; /* of that, in host byte order */
    TAILQ_HEAD(, process) processes;

    struct bridge *bridge; /* NULL unless it is served over stdio */
    struct proxy *proxy;   /* NULL unless an HTTP server's sandbox is attached */
    struct pins *pins;     /* NULL until it has listed its tools */
    struct buf last_tools; /* proxy/last_tools.h */
    size_t proxied_calls;
    uint64_t last_used_ms; /* by those */

    /* Private to worker/. */
    bool described, serving, waking, load_changed;
    bool stirred;        /* since the last offer of a doze */
    struct strv records; /* name, body, name, ...: until there is a bridge to take them */
    struct readiness *readiness;
    struct map copies; /* from a person to the key of theirs */
    TAILQ_ENTRY(endpoint) link, load_link;
};

/* To the manager, about the attached sandbox. Put the fields between the two. While the manager is
 * away they are dropped, and its successor has each part say again what it still needs. */
struct msg *endpoint_begin(struct endpoint *endpoint, enum worker_type type);
void endpoint_end(struct endpoint *endpoint);
void endpoint_signal(struct endpoint *endpoint, enum worker_type type);
void endpoint_tell_health(struct endpoint *endpoint, bool healthy, int status);

static inline bool endpoint_rests(const struct endpoint *endpoint)
{
    return endpoint->state == ENDPOINT_SLEEPING || endpoint->state == ENDPOINT_DOZING;
}

/* A request needs a server, and there is no sandbox. May refuse the requests that wait. */
void endpoint_wake(struct endpoint *endpoint);

/* Something has been sent to its server, which must not stay frozen. */
void endpoint_stir(struct endpoint *endpoint);

/* Both are over the bridge and the proxy. Call the third when they change. */
size_t endpoint_count_calls(const struct endpoint *endpoint);
uint64_t endpoint_last_used_ms(const struct endpoint *endpoint);
void endpoint_note_load(struct endpoint *endpoint);

/* Add a line to the instance's log: what a server wrote, and a remark of ours. The manager masks
 * the secrets. */
void endpoint_log(struct endpoint *endpoint, const char *text, size_t len);
void endpoint_logf(struct endpoint *endpoint, const char *fmt, ...) PRINTF(2, 3);

/* Has the manager store a record, or delete it for a NULL body. */
void endpoint_store(struct endpoint *endpoint, const char *name, const char *body);

/* Answers 202 once all that was stored so far would survive a crash, or the manager is slow. */
void endpoint_acknowledge(struct endpoint *endpoint, struct http_request *req);

/* An entry about this endpoint (worker/protocol.h), which waits for as long as the manager is away.
 * NULL if too much waits already. */
struct msg *endpoint_report(struct endpoint *endpoint, enum entry_type type);

/* NULL without memory. One that cannot be started exits with status 127. */
struct process *process_spawn(struct endpoint *endpoint);
/* Closes its stdin, and has it ended. It stays until its exit is reported. */
void process_stop(struct process *process);

/* The record of a client's request, for the audit log and the metrics. It copies what it needs,
 * and must end before its endpoint does. NULL without memory. */
struct audit_call *audit_call_begin(const struct http_request *req, struct endpoint *endpoint,
                                    const struct rpc_message *message);

/* It goes to the server now. Returns the traceparent to send with it, or NULL. Accepts NULL. */
const char *audit_call_pass_on(struct audit_call *call);

/* `response` is the whole JSON-RPC response, as scan_document() accepted it, or NULL; with one,
 * AUDIT_OK is corrected for isError. Accepts a NULL call. */
void audit_call_end(struct audit_call *call, enum call_outcome outcome, const char *response,
                    size_t len);

/* Hex digits that only this workspace's worker can make, and that differ for each caller and id. */
void signature_make(const struct endpoint *endpoint, const char *caller, const char *id, size_t len,
                    char signature[SIGNATURE_DIGITS + 1]);

/* Whether the manager's own key made the signature, as it did before there were workers.
 * -EAGAIN while the manager is being asked. */
int signature_check_old(struct endpoint *endpoint, const char *caller, const char *id, size_t len,
                        const char *signature);
