/* What the manager says of an instance, and what is said back. */
#include "worker/state.h"

#include "base/fd.h"
#include "base/str.h"
#include "jsonrpc/emit.h"
#include "worker/policy/pins.h"
#include "worker/proxy/last_tools.h"
#include "worker/proxy/proxy.h"
#include "worker/stdio/bridge.h"

enum {
    SLEEP_RETRY_MS = 50
};

static struct msg *begin(struct endpoint *endpoint, enum worker_type type)
{
    struct msg *m = worker_begin(endpoint->worker, type);

    msg_put_str(m, endpoint->key);
    return m;
}

struct msg *endpoint_begin(struct endpoint *endpoint, enum worker_type type)
{
    struct msg *m = begin(endpoint, type);

    msg_put_u64(m, endpoint->sandbox);
    return m;
}

void endpoint_end(struct endpoint *endpoint)
{
    trunk_end(endpoint->worker->manager);
}

void endpoint_signal(struct endpoint *endpoint, enum worker_type type)
{
    endpoint_begin(endpoint, type);
    endpoint_end(endpoint);
}

void endpoint_tell_health(struct endpoint *endpoint, bool healthy, int status)
{
    struct msg *m = endpoint_begin(endpoint, WORKER_HEALTH);

    msg_put_u32(m, healthy);
    msg_put_u32(m, (uint32_t)MAX(status, 0));
    msg_put_u32(m, endpoint->proxied_calls > 0);
    endpoint_end(endpoint);
}

void endpoint_want(struct endpoint *endpoint)
{
    endpoint->waking = false;
    begin(endpoint, WORKER_WANT);
    endpoint_end(endpoint);
    endpoint_note_load(endpoint);
}

static void refuse_waiting(struct endpoint *endpoint, const char *why)
{
    endpoint->waking = false;
    if (endpoint->bridge)
        bridge_refuse_waiting(endpoint->bridge, why);
    ingress_refuse(endpoint, why);
}

void endpoint_wake(struct endpoint *endpoint)
{
    if (endpoint->state == ENDPOINT_REFUSING) {
        refuse_waiting(endpoint, endpoint->refusal);
    } else if (endpoint_rests(endpoint) && !endpoint->waking) {
        endpoint->waking = true;
        begin(endpoint, WORKER_WAKE);
        endpoint_end(endpoint);
    }
}

void endpoint_stir(struct endpoint *endpoint)
{
    endpoint->stirred = true;
    if (endpoint->state == ENDPOINT_DOZING)
        endpoint_wake(endpoint);
}

size_t endpoint_count_calls(const struct endpoint *endpoint)
{
    return endpoint->proxied_calls + (endpoint->bridge ? bridge_stats(endpoint->bridge).calls : 0);
}

uint64_t endpoint_last_used_ms(const struct endpoint *endpoint)
{
    return MAX(endpoint->last_used_ms,
               endpoint->bridge ? bridge_stats(endpoint->bridge).last_used_ms : 0);
}

static void detach(struct endpoint *endpoint, const char *why)
{
    readiness_cancel(endpoint);
    if (endpoint->bridge && endpoint->serving)
        bridge_detach(endpoint->bridge, why);
    proxy_free(take_ptr(endpoint->proxy));
    processes_free(endpoint);
    endpoint->serving = false;
    endpoint->sandbox = 0;
}

static struct endpoint *endpoint_new(struct worker *worker, const char *key)
{
    AUTO_FREE struct endpoint *endpoint = malloc(sizeof *endpoint);

    if (!endpoint)
        return NULL;
    *endpoint = (struct endpoint){
        .worker = worker,
        .base = worker->base,
        .settings = &worker->settings,
        .in_hub = worker->hub,
        .state = ENDPOINT_STARTING,
        .processes = TAILQ_HEAD_INITIALIZER(endpoint->processes),
    };
    if (!str_copy(endpoint->key, sizeof endpoint->key, key) ||
        map_put(&worker->by_key, key, endpoint) < 0)
        return NULL;
    TAILQ_INSERT_TAIL(&worker->endpoints, endpoint, link);
    return take_ptr(endpoint);
}

struct endpoint *endpoint_get(struct worker *worker, const char *key)
{
    struct endpoint *endpoint = map_get(&worker->by_key, key);

    if (!endpoint && (endpoint = endpoint_new(worker, key)))
        endpoint_want(endpoint);
    return endpoint;
}

void endpoint_free(struct endpoint *endpoint, const char *why)
{
    struct worker *worker = endpoint->worker;

    ingress_refuse(endpoint, why);
    bridge_free(take_ptr(endpoint->bridge), why);
    detach(endpoint, why);
    if (endpoint->load_changed)
        TAILQ_REMOVE(&worker->outbox.loads, endpoint, load_link);
    TAILQ_REMOVE(&worker->endpoints, endpoint, link);
    map_remove(&worker->by_key, endpoint->key);
    pins_free(endpoint->pins);
    copies_forget(endpoint);
    rules_done(&endpoint->tools);
    strv_done(&endpoint->records);
    buf_done(&endpoint->last_tools);
    free(endpoint->id);
    free(endpoint->health_path);
    free(endpoint->mcp_path);
    free(endpoint->sse_path);
    free(endpoint->refusal);
    free(endpoint);
}

static void get_text(struct msg *m, char **slot)
{
    const char *text = msg_get_str(m);

    m->bad |= str_set(slot, *text ? text : NULL) < 0;
}

static void take_definition(struct endpoint *endpoint, struct msg *m)
{
    uint64_t before = endpoint->generation;

    get_text(m, &endpoint->id);
    endpoint->generation = msg_get_u64(m);
    if (endpoint->generation != before) {
        detach(endpoint, "the instance is being updated");
        if (endpoint->bridge)
            bridge_reset(endpoint->bridge);
        buf_done(&endpoint->last_tools);
    }
    endpoint->sessions = msg_get_u32(m);
    endpoint->port = (uint16_t)msg_get_u32(m);
    get_text(m, &endpoint->health_path);
    get_text(m, &endpoint->mcp_path);
    get_text(m, &endpoint->sse_path);
    endpoint->memory_bytes = msg_get_u64(m);
    endpoint->pids = msg_get_u64(m);

    rules_done(&endpoint->tools);
    endpoint->tools.has_allow = msg_get_u32(m);
    endpoint->tools.pin = msg_get_u32(m);
    msg_get_strv(m, &endpoint->tools.allow);
    msg_get_strv(m, &endpoint->tools.deny);
    endpoint->per_user = msg_get_u32(m);
    copies_forget(endpoint); /* what an earlier manager was asked is asked again */
    if (!endpoint->described)
        strv_done(&endpoint->records); /* an earlier manager was cut off in the middle of them */
}

static void take_record(struct endpoint *endpoint, struct msg *m)
{
    const char *name = msg_get_str(m), *body = msg_get_str(m);

    if (endpoint->described)
        return;
    if (streq(name, RECORD_LAST_TOOLS))
        m->bad |= span_keep(&endpoint->last_tools, (struct span){ body, strlen(body) }) < 0;
    else
        m->bad |= strv_add(&endpoint->records, name) < 0 || strv_add(&endpoint->records, body) < 0;
}

static void take_pin(struct endpoint *endpoint, struct msg *m)
{
    const char *tool = msg_get_str(m), *approved = msg_get_str(m), *pending = msg_get_str(m);

    m->bad |= pins_set(endpoint, tool, approved, pending) < 0;
}

static void take_approval(struct endpoint *endpoint, UNUSED struct msg *m)
{
    if (endpoint->bridge)
        bridge_note_approval(endpoint->bridge);
    last_tools_keep(endpoint, (struct span){ 0 });
}

static void take_state(struct endpoint *endpoint, struct msg *m)
{
    endpoint->state = msg_get_u32(m);
    endpoint->lacking = endpoint->state == ENDPOINT_LACKING;
    if (endpoint->lacking)
        endpoint->state = ENDPOINT_REFUSING;
    enum endpoint_transport transport = msg_get_u32(m);
    m->bad |= str_set(&endpoint->refusal, msg_get_str(m)) < 0 || !endpoint->id;
    if (m->bad)
        return;

    if ((transport == ENDPOINT_STDIO) != (endpoint->bridge != NULL)) {
        detach(endpoint, "the instance is being updated");
        bridge_free(take_ptr(endpoint->bridge), "the instance is being updated");
    }
    endpoint->transport = transport;
    if (transport == ENDPOINT_STDIO && !endpoint->bridge) {
        endpoint->bridge = bridge_new(endpoint, endpoint->worker->wires, &endpoint->records);
        strv_done(&endpoint->records);
        m->bad |= !endpoint->bridge;
    }
    endpoint->described = true;
    endpoint->waking = false;
    if (endpoint->lacking)
        ingress_retry(endpoint->worker, endpoint);
    if (endpoint->state == ENDPOINT_REFUSING && !(endpoint->lacking && endpoint->per_user))
        refuse_waiting(endpoint, endpoint->refusal);
    else if (endpoint->lacking && endpoint->bridge)
        bridge_refuse_waiting(endpoint->bridge, endpoint->refusal);
    if (endpoint->stirred)
        endpoint_stir(endpoint);
    if (endpoint->bridge)
        bridge_kick(endpoint->bridge);
    ingress_retry(endpoint->worker, endpoint);
}

static void take_refusal(struct endpoint *endpoint, struct msg *m)
{
    refuse_waiting(endpoint, msg_get_str(m));
}

static void take_end(struct endpoint *endpoint, UNUSED struct msg *m)
{
    endpoint_free(endpoint, "the instance has been deleted");
}

static void take_sandbox(struct endpoint *endpoint, struct msg *m)
{
    uint64_t sandbox = msg_get_u64(m);
    struct process *process;

    if (sandbox != endpoint->sandbox || !endpoint->serving)
        detach(endpoint, "the instance is restarting");
    endpoint->sandbox = sandbox;
    endpoint->address = msg_get_u32(m);
    TAILQ_FOREACH(process, &endpoint->processes, link)
        process->listed = false;
}

static void take_process(struct endpoint *endpoint, struct msg *m)
{
    m->bad |= !process_receive(endpoint, m);
}

static void take_exit(struct endpoint *endpoint, struct msg *m)
{
    m->bad |= !process_receive_exit(endpoint, m);
}

static void take_service(struct endpoint *endpoint, struct msg *m)
{
    bool ready = msg_get_u32(m), again = endpoint->serving;

    if (!endpoint->sandbox || !endpoint->described)
        return;
    endpoint->serving = true;
    if (endpoint->bridge && again) {
        processes_reconcile(endpoint);
        bridge_remind(endpoint->bridge);
    } else if (endpoint->bridge) {
        bridge_attach(endpoint->bridge);
    } else if (!again && !(endpoint->proxy = proxy_new(endpoint))) {
        m->bad = true;
    } else {
        proxy_remind(endpoint->proxy);
        if (!ready)
            readiness_begin(endpoint);
        ingress_retry(endpoint->worker, endpoint);
    }
}

static void take_detachment(struct endpoint *endpoint, struct msg *m)
{
    detach(endpoint, msg_get_str(m));
}

static void take_socket(struct endpoint *endpoint, struct msg *m)
{
    int code = (int)(msg_get_u32(m) & INT16_MAX);
    AUTO_CLOSE int fd = code ? -1 : msg_get_fd(m);

    if (endpoint->proxy && !m->bad)
        proxy_take_socket(endpoint->proxy, code ? -code : take_fd(&fd));
}

static void take_usage(struct endpoint *endpoint, struct msg *m)
{
    uint64_t memory_bytes = msg_get_u64(m), pids = msg_get_u64(m);

    if (endpoint->bridge && endpoint->serving)
        bridge_take_usage(endpoint->bridge, memory_bytes, pids);
}

static void on_probed(struct endpoint *endpoint, int status)
{
    endpoint_tell_health(endpoint, status > 0 && status < 500, status);
}

static void take_check(struct endpoint *endpoint, struct msg *m)
{
    unsigned timeout_ms = msg_get_u32(m);

    if (endpoint->bridge && endpoint->serving)
        bridge_check_health(endpoint->bridge, timeout_ms);
    else if (endpoint->proxy && proxy_probe(endpoint->proxy, timeout_ms, on_probed) < 0)
        m->bad = true;
}

/* How long it must stay awake yet. */
static uint64_t time_to_sleep_ms(struct endpoint *endpoint, uint64_t timeout_ms)
{
    uint64_t idle_ms = clock_now_ms() - endpoint_last_used_ms(endpoint);

    if (endpoint_count_calls(endpoint) > 0)
        return timeout_ms;
    if (idle_ms < timeout_ms)
        return timeout_ms - idle_ms;
    return endpoint->bridge && !bridge_prepare_sleep(endpoint->bridge) ? SLEEP_RETRY_MS : 0;
}

/* It detaches in the same step in which it is found idle, so no call can race with the sleep: the
 * next one asks for a wake, which the manager reads after this answer. Whatever races with a doze
 * lies in a pipe or a socket, and has stirred the endpoint by the time that it hears of it. */
static void take_offer(struct endpoint *endpoint, struct msg *m)
{
    uint64_t timeout_ms = msg_get_u64(m), sandbox = endpoint->sandbox;

    if (!endpoint->serving)
        return;
    uint64_t wait_ms = time_to_sleep_ms(endpoint, timeout_ms);
    if (m->type == WORKER_DOZE) {
        if (wait_ms == 0 && endpoint->bridge && !bridge_prepare_doze(endpoint->bridge))
            wait_ms = SLEEP_RETRY_MS;
        endpoint->stirred = false;
    } else if (wait_ms == 0) {
        detach(endpoint, "the instance is going to sleep");
        endpoint->state = ENDPOINT_SLEEPING;
    }
    struct msg *answer = begin(endpoint, WORKER_IDLE);
    msg_put_u64(answer, sandbox);
    msg_put_u64(answer, wait_ms);
    endpoint_end(endpoint);
}

static void take_drain(struct endpoint *endpoint, UNUSED struct msg *m)
{
    if (endpoint->state == ENDPOINT_DRAINING && endpoint_count_calls(endpoint) == 0)
        endpoint_signal(endpoint, WORKER_DRAINED);
}

bool endpoint_receive(struct worker *worker, struct msg *m)
{
    static void (*const handlers[])(struct endpoint *, struct msg *) = {
        [WORKER_DEFINE] = take_definition,
        [WORKER_RECORD] = take_record,
        [WORKER_PIN] = take_pin,
        [WORKER_APPROVED] = take_approval,
        [WORKER_STATE] = take_state,
        [WORKER_REFUSE] = take_refusal,
        [WORKER_GONE] = take_end,
        [WORKER_ATTACH] = take_sandbox,
        [WORKER_PROCESS] = take_process,
        [WORKER_SERVE] = take_service,
        [WORKER_DETACH] = take_detachment,
        [WORKER_EXITED] = take_exit,
        [WORKER_SOCKET] = take_socket,
        [WORKER_USAGE] = take_usage,
        [WORKER_CHECK] = take_check,
        [WORKER_SLEEP] = take_offer,
        [WORKER_DOZE] = take_offer,
        [WORKER_DRAIN] = take_drain,
        [WORKER_COPY] = copies_take_answer,
    };
    const char *key = msg_get_str(m);
    struct endpoint *endpoint = map_get(&worker->by_key, key);

    if (m->bad || m->type >= ARRAY_LEN(handlers) || !handlers[m->type])
        return false;
    if (!endpoint && m->type != WORKER_DEFINE)
        return true;
    if (!endpoint && !(endpoint = endpoint_new(worker, key)))
        return false;
    handlers[m->type](endpoint, m);
    return msg_end(m) == 0;
}
