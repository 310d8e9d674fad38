/* Takes a request to its endpoint: applies the tool policy, and hands it to the bridge or the
 * proxy. One that needs something of the manager first is held until that has come. */
#include "worker/state.h"

#include "base/str.h"
#include "http/hub.h"
#include "jsonrpc/mcp_headers.h"
#include "worker/policy/policy.h"
#include "worker/proxy/last_tools.h"
#include "worker/proxy/proxy.h"
#include "worker/stdio/bridge.h"

enum {
    /* Beyond the start-up timeout, so that the manager's account of a failed start comes first. */
    HOLD_MARGIN_MS = 10000,
    STORE_WAIT_MS = 1000,
};

/* Each request's context. */
struct held {
    struct http_request *req; /* NULL unless it is held */
    struct endpoint *endpoint;
    uint64_t since_us, deadline_ms;
    uint64_t batch; /* that must be stored before it gets its 202; 0 if it is yet to be served */
    TAILQ_ENTRY(held) link;
};

static struct http_request *let_go(struct held *held)
{
    http_watch(held->req, NULL, NULL, NULL);
    TAILQ_REMOVE(&held->endpoint->worker->held, held, link);
    return take_ptr(held->req);
}

static void on_client_gone(void *held)
{
    http_abort(let_go(held));
}

static void hold(struct endpoint *endpoint, struct http_request *req, uint64_t timeout_ms)
{
    struct held *held = req->context;

    held->req = req;
    held->endpoint = endpoint;
    held->since_us = held->since_us ?: clock_now_us();
    held->deadline_ms = held->deadline_ms ?: clock_now_ms() + timeout_ms;
    TAILQ_INSERT_TAIL(&endpoint->worker->held, held, link);
    http_watch(req, on_client_gone, NULL, held);
}

uint64_t ingress_held_since_us(const struct http_request *req)
{
    return ((const struct held *)req->context)->since_us;
}

static uint64_t hold_ms(const struct endpoint *endpoint)
{
    return endpoint->settings->startup_timeout_ms + HOLD_MARGIN_MS;
}

static void refuse(struct held *held, const char *why)
{
    if (held->batch)
        http_respond(let_go(held), 202, NULL, "", 0);
    else
        http_respond_error(let_go(held), 503, "instance_unavailable", "%s", why);
}

void endpoint_acknowledge(struct endpoint *endpoint, struct http_request *req)
{
    const struct worker *worker = endpoint->worker;
    struct held *held = req->context;

    if (!worker->manager || worker->outbox.stored >= worker->outbox.last_record) {
        http_respond(req, 202, NULL, "", 0);
        return;
    }
    *held = (struct held){ .batch = worker->outbox.last_record };
    hold(endpoint, req, STORE_WAIT_MS);
}

void ingress_note_stored(struct worker *worker)
{
    struct held *held, *next;

    TAILQ_FOREACH_SAFE(held, &worker->held, link, next)
        if (held->batch && held->batch <= worker->outbox.stored)
            http_respond(let_go(held), 202, NULL, "", 0);
}

/* The front has merged the other headers' copies, but a name may itself be "a, a". */
static void merge_name_copies(struct http_request *req, const struct rpc_body *body)
{
    struct span name = body->count == 1 ? mirror_name(&body->items[0].message) : (struct span){ 0 };

    for (size_t i = 0; name.data && i < req->headers.count; i++) {
        struct http_field *field = (struct http_field *)&req->headers.fields[i];
        if (http_field_is(field, "Mcp-Name") && !scan_string_is(name, field->value))
            http_field_merge_copies(field);
    }
}

static void serve(struct endpoint *endpoint, struct http_request *req)
{
    CLEANUP(rpc_body_done) struct rpc_body body;
    bool metadata = str_after(req->path, PROXY_METADATA_PATH);

    rpc_body_parse(&body, req->body, req->body_len, (unsigned)endpoint->settings->max_json_depth);
    merge_name_copies(req, &body);
    if (!policy_admit(endpoint, req, &body))
        return;
    if (endpoint->proxy)
        endpoint_stir(endpoint);
    if (endpoint->proxy && metadata)
        proxy_serve_metadata(endpoint->proxy, req, &body);
    else if (endpoint->proxy)
        proxy_serve(endpoint->proxy, req, &body);
    else if (metadata)
        http_respond_error(req, 404, "not_found", "a stdio server has no OAuth metadata");
    else
        bridge_serve(endpoint->bridge, req, &body);
}

/* An answer, a cancellation, or the retry that carries a user's input lets an old call finish. */
static bool begins_call(const struct endpoint *endpoint, const struct http_request *req)
{
    CLEANUP(rpc_body_done) struct rpc_body body;

    rpc_body_parse(&body, req->body, req->body_len, (unsigned)endpoint->settings->max_json_depth);
    RPC_BODY_FOREACH(item, &body)
        if (!item->problem && item->message.kind == RPC_REQUEST &&
            !scan_get(item->message.params, "requestState").data)
            return true;
    return false;
}

static void dispatch(struct endpoint *endpoint, struct http_request *req);

static void dispatch_to_copy(struct endpoint *parent, struct http_request *req)
{
    struct endpoint *copy;

    if (parent->state == ENDPOINT_REFUSING && !parent->lacking)
        http_respond_error(req, 503, "instance_unavailable", "%s", parent->refusal);
    else if (parent->state != ENDPOINT_PREPARING && (copy = copies_find(parent, req->caller.user)))
        dispatch(copy, req);
    else
        hold(parent, req, hold_ms(parent));
}

/* The bridge answers in any state. A proxied request waits for its server, and a detected transport
 * is known only then, so the policy is applied after the wait: the spec may be another by then. */
static void dispatch(struct endpoint *endpoint, struct http_request *req)
{
    bool draining = endpoint->state == ENDPOINT_DRAINING;
    bool running = endpoint->proxy && (endpoint->state == ENDPOINT_RUNNING || draining);

    if (endpoint->state == ENDPOINT_SWITCHING || (draining && begins_call(endpoint, req))) {
        hold(endpoint, req, hold_ms(endpoint));
    } else if (endpoint->per_user && !str_empty(req->caller.user)) {
        dispatch_to_copy(endpoint, req);
    } else if (endpoint->lacking) {
        copies_refuse(endpoint, req, endpoint->refusal);
    } else if (endpoint->bridge || (running && proxy_knows_sessions(endpoint->proxy, req))) {
        serve(endpoint, req);
    } else if (endpoint->state == ENDPOINT_REFUSING) {
        http_respond_error(req, 503, "instance_unavailable", "%s", endpoint->refusal);
    } else if (endpoint_rests(endpoint) && http_header(req, NO_WAKE_HEADER)) {
        if (!last_tools_answer(endpoint, req))
            http_respond_error(req, 412, "instance_asleep", NO_WAKE_TEXT);
    } else {
        hold(endpoint, req, hold_ms(endpoint));
        endpoint_wake(endpoint);
    }
}

void ingress_retry(struct worker *worker, const struct endpoint *endpoint)
{
    TAILQ_HEAD(, held) due = TAILQ_HEAD_INITIALIZER(due);
    struct held *held, *next;

    TAILQ_FOREACH_SAFE(held, &worker->held, link, next) {
        if (!held->batch && (!endpoint || held->endpoint == endpoint)) {
            TAILQ_REMOVE(&worker->held, held, link);
            TAILQ_INSERT_TAIL(&due, held, link);
        }
    }
    while ((held = TAILQ_FIRST(&due))) {
        TAILQ_REMOVE(&due, held, link);
        http_watch(held->req, NULL, NULL, NULL);
        dispatch(held->endpoint, take_ptr(held->req));
    }
}

void ingress_refuse(struct endpoint *endpoint, const char *why)
{
    struct held *held, *next;

    TAILQ_FOREACH_SAFE(held, &endpoint->worker->held, link, next)
        if (held->endpoint == endpoint)
            refuse(held, why);
}

void ingress_refuse_user(struct endpoint *parent, const char *user, const char *why)
{
    struct held *held, *next;

    TAILQ_FOREACH_SAFE(held, &parent->worker->held, link, next)
        if (held->endpoint == parent && !held->batch && streq(held->req->caller.user, user))
            copies_refuse(parent, let_go(held), why);
}

static bool has_own_deadline(enum endpoint_state state)
{
    return state == ENDPOINT_PREPARING || state == ENDPOINT_DRAINING || state == ENDPOINT_SWITCHING;
}

void ingress_tick(struct worker *worker, uint64_t now_ms)
{
    struct held *held, *next;

    TAILQ_FOREACH_SAFE(held, &worker->held, link, next) {
        if (!held->batch && has_own_deadline(held->endpoint->state) && worker->manager)
            held->deadline_ms = now_ms + hold_ms(held->endpoint);
        else if (now_ms >= held->deadline_ms)
            refuse(held, "the request needs the manager, which has not answered within "
                         "STARTUP_TIMEOUT; the daemon's log may say why");
    }
}

static struct http_budget *admit(void *arg, UNUSED struct http_request *req)
{
    return &((struct worker *)arg)->budget;
}

static void handle(void *arg, struct http_request *req)
{
    struct worker *worker = arg;
    const struct worker_hub *hub = worker->hub;
    const char *key = hub ? hub->choose_endpoint(hub->arg, req) : req->instance_key;

    if (!key)
        return;
    struct endpoint *endpoint = endpoint_get(worker, key);
    if (endpoint)
        dispatch(endpoint, req);
    else
        http_respond_error(req, 503, "out_of_memory", "the workspace's worker is out of memory");
}

/* To close is how a 2026-07-28 client cancels, and how any client ends the stream of a GET. */
static bool outlives_half_close(void *arg, const struct http_request *req)
{
    const struct worker *worker = arg;
    CLEANUP(rpc_body_done) struct rpc_body body;

    rpc_body_parse(&body, req->body, req->body_len, (unsigned)worker->settings.max_json_depth);
    if (req->method == HTTP_METHOD_GET)
        return !http_asks_for_events(req) && !http_stream_begun(req);
    return body.count != 1 || !body.items[0].message.version.data;
}

int ingress_start(struct worker *worker)
{
    const struct worker_settings *settings = &worker->settings;
    const struct backend_config config = {
        .admit = admit,
        .handle = handle,
        .outlives_half_close = outlives_half_close,
        .arg = worker,
        .context_bytes = sizeof(struct held),
        .sse_keepalive_ms = settings->sse_keepalive_ms,
    };

    worker->budget = http_budget_for(settings->max_body_bytes, settings->max_message_bytes);
    worker->backend = backend_new(worker->base, &config);
    return worker->backend ? 0 : -ENOMEM;
}
