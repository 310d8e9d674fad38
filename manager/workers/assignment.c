#include "manager/workers/internal.h"

#include "base/str.h"
#include "manager/instance/index.h"
#include "manager/peers/fronts.h"
#include "manager/sandbox/sandbox.h"
#include "runtime/child.h"
#include "runtime/protocol.h"

static struct trunk *trunk_of(const struct assignment *a)
{
    return a->described ? a->worker->holder.trunk : NULL;
}

struct msg *assignment_begin(struct assignment *a, enum worker_type type)
{
    struct msg *m = trunk_begin(trunk_of(a), type);

    msg_put_str(m, a->key);
    return m;
}

void assignment_end(struct assignment *a)
{
    trunk_end(trunk_of(a));
}

static void tell_text(struct assignment *a, enum worker_type type, const char *text)
{
    msg_put_str(assignment_begin(a, type), text);
    assignment_end(a);
}

const char *assignment_why_no_url(const struct instance *instance)
{
    if (instance->spec.type == SPEC_URL)
        return "a \"url\" instance has no server on this host";
    if (instance->spec.type == SPEC_BUNDLE)
        return "a \"bundle\" instance has no server on this host";
    if (instance->spec.sessions == SPEC_SESSIONS_ATTACHED)
        return "this instance is served on stdio, and has no URL";
    return NULL;
}

static void tell_fronts(const struct instance *instance)
{
    const struct fronts_instance entry = {
        .id = instance->id,
        .name = instance->name,
        .key = instance->assignment->key,
        .workspace = instance->assignment->workspace->id,
        .slot = instance->assignment->workspace->slot,
        .stillborn = instance_is_stillborn(instance),
        .from_dataplane = instance->from_dataplane,
        .refusal = assignment_why_no_url(instance),
        .access = instance->spec.access,
    };

    if (instance_is_listed(instance) && !instance->workspace->away)
        fronts_put_instance(instance->manager, &entry);
}

static void tell_definition(struct assignment *a)
{
    static const enum endpoint_sessions sessions[] = {
        [SPEC_SESSIONS_AUTO] = SESSIONS_AUTO,
        [SPEC_SESSIONS_SHARED] = SESSIONS_SHARED,
        [SPEC_SESSIONS_ISOLATED] = SESSIONS_ISOLATED,
        [SPEC_SESSIONS_ATTACHED] = SESSIONS_AUTO,
    };
    const struct spec *spec = &a->instance->spec;
    struct msg *m = assignment_begin(a, WORKER_DEFINE);
    struct sandbox_limits limits;

    instance_limits(a->instance, &limits);
    msg_put_str(m, a->instance->id);
    msg_put_u64(m, a->instance->generation);
    msg_put_u32(m, sessions[spec->sessions]);
    msg_put_u32(m, spec->port);
    msg_put_str(m, spec->health_path);
    msg_put_str(m, spec->mcp_path);
    msg_put_str(m, spec->sse_path);
    msg_put_u64(m, limits.memory_bytes);
    msg_put_u64(m, limits.pids);
    msg_put_u32(m, spec->tools.has_allow);
    msg_put_u32(m, spec->tools.pin);
    msg_put_strv(m, &spec->tools.allow);
    msg_put_strv(m, &spec->tools.deny);
    msg_put_u32(m, instance_is_per_user(a->instance));
    assignment_end(a);
}

static enum endpoint_state endpoint_state_of(const struct instance *instance)
{
    switch (instance->state) {
    case INSTANCE_RUNNING:
        return ENDPOINT_RUNNING;
    case INSTANCE_DOZING:
        return ENDPOINT_DOZING;
    case INSTANCE_SLEEPING:
        return ENDPOINT_SLEEPING;
    case INSTANCE_PULLING:
    case INSTANCE_INSTALLING:
        return ENDPOINT_PREPARING;
    default:
        return ENDPOINT_STARTING;
    }
}

static void tell_state(struct assignment *a)
{
    static const enum endpoint_transport transports[] = {
        [SPEC_TRANSPORT_DETECT] = ENDPOINT_DETECT,
        [SPEC_TRANSPORT_STDIO] = ENDPOINT_STDIO,
        [SPEC_TRANSPORT_HTTP] = ENDPOINT_HTTP,
    };
    const struct instance *instance = a->instance;
    struct error err;
    const char *no_url = assignment_why_no_url(instance);
    int r = a->hooks->refusal(instance, &err);

    if (r == 0 && instance_is_up(instance) && instance_runs_only_copies(instance))
        r = error_say(&err, ENOKEY,
                      "this server uses each person's own secrets, and this token is nobody's; "
                      "sign in, or make a personal token at %s/console/",
                      instance->manager->settings.public_url);

    const char *refusal = r < 0 ? err.text : no_url;
    struct msg *m = assignment_begin(a, WORKER_STATE);

    if (instance->gate != GATE_OPEN && instance->state < INSTANCE_STOPPING)
        msg_put_u32(m, instance->gate == GATE_DRAINING ? ENDPOINT_DRAINING : ENDPOINT_SWITCHING);
    else if (r == -ENOKEY)
        msg_put_u32(m, ENDPOINT_LACKING);
    else
        msg_put_u32(m, refusal ? ENDPOINT_REFUSING : endpoint_state_of(instance));
    msg_put_u32(m, no_url ? ENDPOINT_DETECT : transports[instance->transport]);
    msg_put_str(m, refusal);
    assignment_end(a);
}

static void on_exit_of_server(void *userdata, struct sandbox_process *process, int wait_status)
{
    struct assignment *a = userdata;
    char why[CHILD_STATUS_SIZE];

    if (!a->attached)
        return;
    if (!a->described && !sandbox_next_process(a->instance->sandbox, NULL)) {
        a->hooks->lost(a->instance, child_describe_status(wait_status, why));
        return;
    }
    struct msg *m = assignment_begin(a, WORKER_EXITED);
    msg_put_u64(m, sandbox_process_id(process));
    msg_put_u32(m, (uint32_t)wait_status);
    assignment_end(a);
}

void assignment_hand_over(struct assignment *a, struct sandbox_process *process, bool inherited)
{
    if (a->instance->transport == SPEC_TRANSPORT_STDIO)
        sandbox_process_on_exit(process, on_exit_of_server, a);
    if (!a->described || sandbox_process_stdin(process) < 0 || sandbox_process_stdout(process) < 0)
        return;

    struct msg *m = assignment_begin(a, WORKER_PROCESS);
    msg_put_u64(m, sandbox_process_id(process));
    msg_put_u32(m, inherited || sandbox_process_inherited(process));
    protocol_lend_fd(m, sandbox_process_stdin(process));
    protocol_lend_fd(m, sandbox_process_stdout(process));
    assignment_end(a);
}

static void tell_check(struct assignment *a)
{
    msg_put_u32(assignment_begin(a, WORKER_CHECK),
                (uint32_t)a->instance->manager->settings.health_timeout_ms);
    assignment_end(a);
}

static void tell_offer(struct assignment *a)
{
    msg_put_u64(assignment_begin(a, a->to_doze ? WORKER_DOZE : WORKER_SLEEP), a->idle_ms);
    assignment_end(a);
}

static void tell_sandbox(struct assignment *a)
{
    struct instance *instance = a->instance;
    struct msg *m = assignment_begin(a, WORKER_ATTACH);

    msg_put_u64(m, a->sandbox);
    msg_put_u32(m, sandbox_info(instance->sandbox)->address);
    assignment_end(a);
    /* An HTTP server's stdout goes to its log. */
    for (struct sandbox_process *process = NULL;
         instance->transport != SPEC_TRANSPORT_HTTP &&
         (process = sandbox_next_process(instance->sandbox, process));)
        assignment_hand_over(a, process, a->inherited);
    msg_put_u32(assignment_begin(a, WORKER_SERVE), instance_is_up(instance));
    assignment_end(a);
    a->inherited |= a->described;

    if (a->checking)
        tell_check(a);
    if (a->idle_ms)
        tell_offer(a);
}

void assignment_describe(struct assignment *a)
{
    a->described = true;
    tell_definition(a);
    records_describe(a);
    approvals_describe(a);
    tell_state(a);
    if (a->attached)
        tell_sandbox(a);
    else
        tell_text(a, WORKER_DETACH, "the server stopped while the manager was away");
}

void assignment_note_worker_gone(struct assignment *a)
{
    a->described = false;
    a->calls = 0;
    sandbox_request_cancel(take_ptr(a->socket));
    if (!a->attached)
        client_unassign(a);
}

void assignment_update(struct instance *instance)
{
    if (!instance->assignment)
        return;
    tell_fronts(instance);
    if (instance->assignment->described)
        tell_state(instance->assignment);
}

/* The worker may know the instance from the last manager, so it is told in any case. */
static void withdraw(struct assignment *a)
{
    struct worker_client *worker = client_find(a->instance->manager, a->workspace->id);

    if (worker) {
        msg_put_str(trunk_begin(worker->holder.trunk, WORKER_GONE), a->key);
        trunk_end(worker->holder.trunk);
    }
    if (a->described && a->instance->parent) /* no front knows of it */
        holder_note_change(&a->worker->holder);
    client_unassign(a);
}

void assignment_redefine(struct instance *instance)
{
    struct assignment *a = instance->assignment;

    if (!streq(a->key, instance->key)) {
        withdraw(a);
        a->workspace->mcp_bytes -= a->stored_bytes;
        a->workspace = instance->workspace;
        a->workspace->mcp_bytes += a->stored_bytes;
        memcpy(a->key, instance->key, sizeof a->key);
    }
    records_drop(a, RECORD_SERVER);
    records_drop(a, RECORD_CACHE);
    tell_fronts(instance);
    if (!a->described)
        return;
    tell_definition(a);
    tell_state(a);
    holder_note_change(&a->worker->holder);
}

void assignment_amend(struct instance *instance, bool tools_changed)
{
    struct assignment *a = instance->assignment;

    tell_fronts(instance);
    if (!a->described)
        return;
    tell_definition(a);
    if (tools_changed) {
        assignment_begin(a, WORKER_APPROVED);
        assignment_end(a);
    }
    holder_note_change(&a->worker->holder);
}

void assignment_prepare(struct instance *instance)
{
    instance->assignment->sandbox = 0;
    if (!assignment_why_no_url(instance))
        client_assign(instance->assignment);
}

void assignment_attach(struct instance *instance)
{
    struct assignment *a = instance->assignment;

    client_assign(a);
    a->inherited = a->sandbox == sandbox_id(instance->sandbox);
    a->sandbox = sandbox_id(instance->sandbox);
    a->attached = true;
    if (a->described)
        tell_state(a);
    tell_sandbox(a);
}

void assignment_let_go(struct assignment *a)
{
    a->attached = a->checking = false;
    a->idle_ms = 0;
    sandbox_request_cancel(take_ptr(a->socket));
}

void assignment_detach(struct instance *instance, const char *why)
{
    struct assignment *a = instance->assignment;

    if (!a || !a->attached)
        return;
    assignment_let_go(a);
    tell_text(a, WORKER_DETACH, why);
}

void assignment_refuse(struct instance *instance, const char *why)
{
    tell_text(instance->assignment, WORKER_REFUSE, why);
}

void assignment_check_health(struct instance *instance)
{
    struct assignment *a = instance->assignment;

    a->checking = true;
    tell_check(a);
}

void assignment_offer_rest(struct instance *instance, bool to_doze, uint64_t idle_ms)
{
    struct assignment *a = instance->assignment;

    if (a->idle_ms)
        return;
    a->idle_ms = idle_ms;
    a->to_doze = to_doze;
    tell_offer(a);
}

bool assignment_is_busy(const struct instance *instance)
{
    return instance->assignment->calls > 0;
}

uint64_t assignment_last_used_ms(const struct instance *instance)
{
    return MAX(instance->assignment->last_used_ms, instance->last_used_ms);
}

void assignment_ask_drained(struct instance *instance)
{
    assignment_begin(instance->assignment, WORKER_DRAIN);
    assignment_end(instance->assignment);
}

bool assignment_get_stats(const struct instance *instance, struct assignment_stats *ret_stats)
{
    const struct assignment *a = instance->assignment;

    if (!a || assignment_why_no_url(instance) || instance->transport != SPEC_TRANSPORT_STDIO)
        return false;
    *ret_stats = (struct assignment_stats){
        .sessions = a->sessions,
        .calls = a->calls,
        .era = records_era(a),
    };
    for (struct sandbox_process *process = NULL;
         a->attached && (process = sandbox_next_process(instance->sandbox, process));)
        ret_stats->processes++;
    return true;
}

bool assignment_charge(struct assignment *a, size_t old_bytes, size_t new_bytes, bool forced)
{
    if (!forced && new_bytes > old_bytes &&
        a->workspace->mcp_bytes + new_bytes - old_bytes > WORKSPACE_MCP_MAX_BYTES)
        return false;
    a->workspace->mcp_bytes += new_bytes - old_bytes;
    a->stored_bytes += new_bytes - old_bytes;
    return true;
}

int assignment_new(struct instance *instance, const struct assignment_hooks *hooks)
{
    struct assignment *a = instance->assignment = malloc(sizeof *a);

    if (!a)
        return -ENOMEM;
    *a = (struct assignment){ .instance = instance,
                              .hooks = hooks,
                              .workspace = instance->workspace };
    memcpy(a->key, instance->key, sizeof a->key);
    tell_fronts(instance);
    return 0;
}

void assignment_free(struct instance *instance)
{
    struct assignment *a = instance->assignment;

    if (!a)
        return;
    if (!instance->manager->leaving) {
        if (instance_is_listed(instance) && !instance->workspace->away)
            fronts_drop_instance(instance->manager, instance->id);
        withdraw(a);
    }
    client_unassign(a);
    assignment_let_go(a);
    a->workspace->mcp_bytes -= a->stored_bytes;
    records_done(a);
    approvals_done(a);
    free(take_ptr(instance->assignment));
}
