#include "manager/lifecycle/lifecycle.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/loop.h"
#include "base/random.h"
#include "base/str.h"
#include "manager/core/manager.h"
#include "manager/instance/explain.h"
#include "manager/instance/log.h"
#include "manager/lifecycle/account.h"
#include "manager/lifecycle/copies.h"
#include "manager/lifecycle/errand.h"
#include "manager/lifecycle/events.h"
#include "manager/lifecycle/exec.h"
#include "manager/lifecycle/record.h"
#include "manager/package/package.h"
#include "manager/sandbox/sandbox.h"
#include "manager/tenant/workspace.h"
#include "manager/workers/assignment.h"
#include "runtime/child.h"

#include <stdio.h>

#define CRASH_LOOP_FAILURES 5
#define BACKOFF_FIRST_MS 100
#define BACKOFF_FAILED_MS 2000
#define BACKOFF_MAX_MS 300000
#define HURRIED_STOP_MS 1000

/* A trial's fate is told to whoever ordered it. */
#define log_instance(level, instance, ...)                                \
    log_write((instance)->original ? LOG_LEVEL_DEBUG : LOG_LEVEL_##level, \
              (instance)->workspace->id, (instance)->id, __VA_ARGS__)

static void count(struct instance *instance, enum metrics_counter counter)
{
    workspace_count(instance->workspace, counter, !instance->original);
}

/* Why a call cannot wait for this instance, or 0. */
static int refusal(const struct instance *instance, struct error *err)
{
    if (instance->parent && copy_check_secrets(instance->parent, instance, err) < 0)
        return error_code(err);
    if (instance->state == INSTANCE_FAILED)
        return error_say(err, EHOSTDOWN, "%s", instance->error ?: "the instance has failed");
    if (instance->state == INSTANCE_STOPPED)
        return error_say(err, EHOSTDOWN,
                         "the instance is stopped, until whoever manages it runs `bulkhead start`");
    if (instance->state < INSTANCE_STOPPING)
        return 0;
    if (instance->manager->exiting)
        return error_say(err, EAGAIN, INSTANCE_EXITING_TEXT);
    return error_say(err, ECANCELED, "the instance has been deleted");
}

static void tell_waiters(struct instance *instance)
{
    struct instance_waiter *waiter;
    struct error err;

    /* A waiter may change the state, or delete the instance. */
    instance_ref(instance);
    while ((waiter = TAILQ_FIRST(&instance->waiters))) {
        int r = refusal(instance, &err);
        if (r == 0 && !instance_is_up(instance))
            break;
        instance_wait_cancel(waiter);
        waiter->ready(waiter, r < 0 ? &err : NULL);
    }
    instance_unref(instance);
}

static void on_notify(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct instance *instance = arg;

    (instance->original ? trial_note_state : tell_waiters)(instance);
}

void lifecycle_set_state(struct instance *instance, enum instance_state state)
{
    if (instance->state == state)
        return;
    instance->state = state;
    if (state != INSTANCE_SLEEPING)
        instance->health.healthy = instance->health.reachable = instance_is_up(instance);

    log_instance(DEBUG, instance, "%s", instance_state_name(instance));
    assignment_update(instance);
    lifecycle_announce(instance);
}

void lifecycle_announce(struct instance *instance)
{
    if (instance->original || !TAILQ_EMPTY(&instance->waiters))
        event_active(instance->lifecycle->notify, 0, 0);
    if (instance_is_listed(instance))
        events_status(instance);
}

/* Stops all that is under way, but for the sandbox itself. */
static void let_go(struct instance *instance, const char *why)
{
    struct lifecycle *l = instance->lifecycle;

    evtimer_del(l->timer);
    launch_cancel(instance);
    watch_cancel(instance);
    exec_detach(instance, why);
    instance_log_stop_stdout(instance->log);
    assignment_detach(instance, why);
}

/* Returns false if there is no sandbox to wait for. */
static bool end_sandbox(struct instance *instance, enum lifecycle_then then, uint64_t timeout_ms,
                        const char *why)
{
    let_go(instance, why);
    if (!instance->sandbox)
        return false;
    instance->lifecycle->then = then;
    sandbox_stop(instance->sandbox, (unsigned)timeout_ms);
    return true;
}

static void set_error(struct instance *instance, const char *why, bool crash_loop)
{
    struct buf text = { 0 };

    if (crash_loop)
        buf_addf(&text, "crash loop: it has ended %u times in a row; the last time, ",
                 instance->lifecycle->failures);
    buf_add_str(&text, why);
    explain_cause(instance, &text);
    package_explain_failure(instance, &text);
    instance_logf(instance, "bulkhead: %s", buf_str(&text));
    explain_add_output(instance, &text);
    free(instance->error);
    instance->error = buf_take(&text);
}

/* It has no sandbox now. Decides whether and when to try again. */
static void conclude_failure(struct instance *instance, const char *why, bool try_again)
{
    struct lifecycle *l = instance->lifecycle;
    bool was_ready = l->ready_ms != 0;

    if (was_ready && clock_now_ms() - l->ready_ms >= LIFECYCLE_STABLE_MS)
        l->failures = 0;
    l->ready_ms = 0;

    /* The data plane's client polls for the verdict, and paces the next try itself. */
    try_again &= instance->has_run || !instance->from_dataplane;

    bool crash_loop = ++l->failures >= CRASH_LOOP_FAILURES && was_ready;
    bool failed = !was_ready || crash_loop || !try_again;

    set_error(instance, why, crash_loop);
    log_instance(WARN, instance, "%s", instance->error ?: why);
    if (try_again || !was_ready)
        count(instance, was_ready ? METRICS_RESTARTS : METRICS_LAUNCH_FAILURES);
    instance->restarts += was_ready && try_again;
    if (failed && instance->gate == GATE_OPEN) /* or the old version may need it */
        index_release_permit(instance);
    if (!failed && instance->state == INSTANCE_RESTARTING)
        lifecycle_announce(instance); /* again, now that the reason is known */
    if (failed && instance->state == INSTANCE_FAILED)
        assignment_update(instance);
    lifecycle_set_state(instance, failed ? INSTANCE_FAILED : INSTANCE_RESTARTING);
    if (!try_again && !instance->parent)
        return;

    uint64_t pause_ms = (uint64_t)BACKOFF_FIRST_MS << MIN(l->failures - 1, 16);
    pause_ms = MIN(MAX(pause_ms, failed ? BACKOFF_FAILED_MS : 0), BACKOFF_MAX_MS);
    pause_ms -= random_below(pause_ms / 2);
    evtimer_add(l->timer, TIMEVAL_MS(pause_ms));
}

static bool is_attached(const struct instance *instance)
{
    return instance->spec.sessions == SPEC_SESSIONS_ATTACHED;
}

void lifecycle_fail(struct instance *instance, const char *fmt, ...)
{
    struct lifecycle *l = instance->lifecycle;
    char why[sizeof(struct error)];
    va_list ap;

    va_start(ap, fmt);
    vsnprintf(why, sizeof why, fmt, ap);
    va_end(ap);

    explain_note_limits(instance);
    /* The verdict waits for the sandbox's end: only then are its stderr and an OOM kill known. */
    if (!end_sandbox(instance, THEN_FAIL, 0, why)) {
        conclude_failure(instance, why, !is_attached(instance));
        return;
    }
    free(l->why);
    l->why = strdup(why);
    if (instance_is_up(instance))
        lifecycle_set_state(instance, INSTANCE_RESTARTING);
}

static void on_timer(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct instance *instance = arg;
    AUTO_BUF struct buf why = { 0 };

    /* A copy that has failed is tried again only when its person calls. */
    if (instance->parent && instance->state == INSTANCE_FAILED && !instance->sandbox) {
        lifecycle_set_state(instance, INSTANCE_SLEEPING);
        return;
    }
    if (!instance->sandbox) {
        lifecycle_begin(instance);
        return;
    }
    explain_timeout(instance, &why);
    lifecycle_fail(instance, "%s", buf_str(&why));
}

static void on_lost(struct instance *instance, const char *why)
{
    if (instance->lifecycle->ready_ms)
        lifecycle_fail(instance, "the server %s", why);
    else
        lifecycle_fail(instance, "the server %s" EXPLAIN_UNANSWERED, why);
}

static int wake(struct instance *instance, struct error *err)
{
    if (instance->parent && refusal(instance->parent, err) < 0)
        return error_code(err);
    if (permit_take(instance, err) < 0)
        return error_wrap(err, "wake the instance");

    count(instance, METRICS_WAKES);
    instance->last_used_ms = clock_now_ms();
    if (end_sandbox(instance, THEN_START, HURRIED_STOP_MS, "the instance is waking"))
        lifecycle_set_state(instance, INSTANCE_STARTING);
    else
        lifecycle_begin(instance);
    record_save(instance);
    return 0;
}

void lifecycle_wake(struct instance *instance)
{
    struct error err;

    lifecycle_thaw(instance);
    if (refusal(instance, &err) < 0 ||
        (instance->state == INSTANCE_SLEEPING && wake(instance, &err) < 0))
        assignment_refuse(instance, err.text);
}

/* An HTTP server that was started with pipes prints its log there. */
static void follow_stdout(struct instance *instance)
{
    const struct sandbox_process *process = sandbox_next_process(instance->sandbox, NULL);
    int fd = process ? sandbox_process_stdout(process) : -1;
    int r = fd < 0 ? 0 : instance_log_follow_stdout(instance->log, fd);

    if (r < 0)
        lifecycle_fail(instance, "read the server's stdout: %s", strerror(-r));
}

/* The finding is stored, so the question is put once in an instance's life. */
static void on_found(struct instance *instance, enum spec_transport transport)
{
    instance->transport = transport;
    record_save(instance);
    if (transport == SPEC_TRANSPORT_HTTP) {
        follow_stdout(instance);
        return;
    }
    if (instance->spec.type == SPEC_REMOTE)
        instance_logf(instance, "bulkhead: the remote server speaks HTTP+SSE");
    else
        instance_logf(instance,
                      "bulkhead: the server answers on stdin and has not opened port %u, "
                      "so it is served over stdio",
                      instance->spec.port);
    lifecycle_relaunch(instance);
}

/* A server that runs is left alone: the next worker takes it over. */
static void on_unserved(struct instance *instance, const char *why)
{
    if (instance->state == INSTANCE_STARTING && instance->sandbox &&
        instance->lifecycle->then == THEN_UNASKED)
        lifecycle_fail(instance, "its workspace's worker %s", why);
}

const struct assignment_hooks lifecycle_assignment_hooks = {
    .wake = lifecycle_wake,
    .ready = lifecycle_ready,
    .found = on_found,
    .lost = on_lost,
    .unserved = on_unserved,
    .health = watch_note_health,
    .idle = watch_note_idle,
    .drained = gate_note_drained,
    .find_copy = copies_find_for_call,
    .refusal = refusal,
};

void lifecycle_serve(struct instance *instance)
{
    struct error err;

    if (!is_attached(instance)) {
        assignment_attach(instance);
        if (instance->transport == SPEC_TRANSPORT_HTTP)
            follow_stdout(instance);
    } else if (exec_keep_server(instance, &err) < 0) {
        lifecycle_fail(instance, "%s", err.text);
    } else {
        lifecycle_ready(instance);
    }
}

static void on_started(void *userdata)
{
    struct instance *instance = userdata;

    if (instance->lifecycle->then == THEN_UNASKED)
        lifecycle_serve(instance);
}

static void on_exited(void *userdata, UNUSED struct sandbox_process *process, int status)
{
    struct instance *instance = userdata;
    char why[CHILD_STATUS_SIZE];

    if (instance->lifecycle->then == THEN_UNASKED)
        on_lost(instance, child_describe_status(status, why));
}

static void on_ended(void *userdata, enum sandbox_end end, const struct error *cause)
{
    struct instance *instance = userdata;
    struct lifecycle *l = instance->lifecycle;
    enum lifecycle_then then = l->then;
    AUTO_FREE char *ours = take_ptr(l->why);
    bool theirs = !ours || (end != SANDBOX_END_STOPPED && end != SANDBOX_END_DIED);
    const char *why = theirs && cause ? cause->text : ours ?: "the sandbox has ended";

    let_go(instance, why);
    instance_log_detach(instance->log, true);
    sandbox_free(take_ptr(instance->sandbox));
    instance->manager->instances->sandboxes--;
    l->then = THEN_UNASKED;
    if (end == SANDBOX_END_OOM)
        count(instance, METRICS_OOM_KILLS);

    /* A server that filled its disk would only be stopped again. */
    if (then == THEN_UNASKED || then == THEN_FAIL)
        conclude_failure(instance, why, end != SANDBOX_END_DISK && !is_attached(instance));
    else if (then == THEN_START)
        lifecycle_begin(instance);
    else if (l->stopped)
        take_ptr(l->stopped)(l->stopped_userdata);
}

const struct sandbox_hooks lifecycle_sandbox_hooks = {
    .started = on_started,
    .exited = on_exited,
    .ended = on_ended,
};

void lifecycle_launched(struct instance *instance, struct sandbox *sandbox)
{
    uint64_t timeout_ms = instance->manager->settings.startup_timeout_ms;

    instance->sandbox = sandbox;
    instance->manager->instances->sandboxes++;
    evtimer_add(instance->lifecycle->timer, TIMEVAL_MS(timeout_ms));
    if (instance_log_attach(instance->log, sandbox_log_fd(sandbox)) < 0)
        lifecycle_fail(instance, "the daemon is out of memory");
}

void lifecycle_ready(struct instance *instance)
{
    struct lifecycle *l = instance->lifecycle;

    if (instance_is_up(instance)) /* taken over from another manager */
        return;

    evtimer_del(l->timer);
    free(take_ptr(instance->error));
    l->ready_ms = instance->last_used_ms = clock_now_ms();
    instance->has_run = true;
    instance_log_forget_start(instance->log);
    instance->health.checked_at_ms = clock_wall_ms();
    lifecycle_set_state(instance, INSTANCE_RUNNING);
    instance->ready_sandbox_ms =
        instance->sandbox ? sandbox_info(instance->sandbox)->started_ms : 0;
    record_save(instance);
    if (!instance->sandbox)
        return;

    uint64_t took_us = clock_now_us() - l->started_us;
    count(instance, METRICS_LAUNCHES);
    if (!instance->original)
        metrics_observe(instance->manager, METRICS_LAUNCH_TIME, took_us);
    log_instance(INFO, instance, "running after %.1f ms", (double)took_us / 1000);
    watch_begin(instance);
}

bool lifecycle_awaits_volumes(const struct instance *instance)
{
    return instance->workspace->volumes_host && spec_is_anchored(&instance->spec);
}

void lifecycle_begin(struct instance *instance)
{
    struct error err;

    instance->lifecycle->started_us = clock_now_us();
    instance->lifecycle->ready_ms = 0;
    instance_log_clear_tail(instance->log);
    explain_forget(instance);
    if (instance->stopped) {
        lifecycle_set_state(instance, INSTANCE_STOPPED);
    } else if (instance->spec.refusal) {
        conclude_failure(instance, instance->spec.refusal, false);
    } else if (instance->workspace->damaged) {
        conclude_failure(instance, WORKSPACE_DAMAGED_TEXT, false);
    } else if (lifecycle_awaits_volumes(instance)) {
        error_format(&err, EAGAIN, false,
                     "it waits for host %s, which has its volumes or host mounts; "
                     "the operator sees why in `bulkhead fleet ls`, and can give that host up with "
                     "`fleet recover`",
                     instance->workspace->volumes_host);
        conclude_failure(instance, err.text, false);
    } else if (spec_needs_sandbox(&instance->spec) && !instance->lifecycle->prepare_only &&
               !instance_runs_only_copies(instance) && permit_take(instance, &err) < 0) {
        conclude_failure(instance, err.text, true);
    } else if (spec_needs_sandbox(&instance->spec)) {
        launch_begin(instance);
    } else {
        index_release_permit(instance);
        lifecycle_ready(instance);
    }
}

static void restart(struct instance *instance, uint64_t timeout_ms)
{
    if (instance->state >= INSTANCE_STOPPING)
        return;
    if (end_sandbox(instance, THEN_START, timeout_ms, "the instance is restarting"))
        lifecycle_set_state(instance, INSTANCE_STARTING);
    else
        lifecycle_begin(instance);
}

void lifecycle_relaunch(struct instance *instance)
{
    restart(instance, 0);
}

void lifecycle_start(struct instance *instance)
{
    bool slept = instance->state == INSTANCE_SLEEPING;

    instance->lifecycle->failures = 0;
    restart(instance, instance->lifecycle->ready_ms
                          ? instance->manager->settings.shutdown_timeout_ms
                          : HURRIED_STOP_MS);
    if (slept)
        record_save(instance);
}

void lifecycle_forget(struct instance *instance)
{
    let_go(instance, "the instance is being updated");
    instance->generation++;
    copies_follow(instance);
    assignment_redefine(instance);
}

bool lifecycle_amend(struct instance *instance, sandbox_done_fn *done, void *userdata,
                     struct sandbox_request **ret_request)
{
    struct sandbox_limits limits;
    struct error err;

    if (instance->state == INSTANCE_SLEEPING && !watch_idle_timeout_ms(instance)) {
        lifecycle_start(instance);
        return false;
    }
    if (!instance->sandbox || instance->lifecycle->then != THEN_UNASKED)
        return false;

    lifecycle_thaw(instance);
    instance_limits(instance, &limits);
    if (sandbox_amend(instance->sandbox, &limits, instance->spec.egress, done, userdata,
                      ret_request, &err) < 0) {
        lifecycle_fail(instance, "%s", err.text);
        return false;
    }
    if (instance->state == INSTANCE_RUNNING)
        watch_begin(instance);
    return true;
}

void lifecycle_doze(struct instance *instance)
{
    sandbox_freeze(instance->sandbox, instance->manager->settings.doze_swap);
    count(instance, METRICS_DOZES);
    lifecycle_set_state(instance, INSTANCE_DOZING);
    watch_begin(instance);
}

void lifecycle_thaw(struct instance *instance)
{
    if (instance->state != INSTANCE_DOZING)
        return;
    sandbox_thaw(instance->sandbox);
    count(instance, METRICS_THAWS);
    lifecycle_set_state(instance, INSTANCE_RUNNING);
    watch_begin(instance);
}

void lifecycle_sleep(struct instance *instance)
{
    uint64_t timeout_ms = instance->manager->settings.shutdown_timeout_ms;

    end_sandbox(instance, THEN_REST,
                permit_may_linger(instance) ? timeout_ms : MIN(timeout_ms, HURRIED_STOP_MS),
                "the instance is going to sleep");
    instance->lifecycle->failures = 0;
    log_instance(INFO, instance, "%s, so it sleeps until the next call",
                 permit_is_lacking(instance) ? "another instance needs its slot" : "idle");
    index_release_permit(instance);
    count(instance, METRICS_SLEEPS);
    lifecycle_set_state(instance, INSTANCE_SLEEPING);
    record_save(instance);
}

void lifecycle_rest(struct instance *instance, const char *why)
{
    if (instance->state >= INSTANCE_STOPPING)
        return;
    end_sandbox(instance, THEN_REST, HURRIED_STOP_MS, why);
    instance->lifecycle->failures = 0;
    index_release_permit(instance);
    lifecycle_set_state(instance, INSTANCE_SLEEPING);
}

static void come_to_rest(struct instance *instance, enum instance_state state, uint64_t timeout_ms,
                         void (*stopped)(void *userdata), void *userdata)
{
    struct lifecycle *l = instance->lifecycle;
    bool waits = end_sandbox(instance, THEN_REST, timeout_ms, "the instance is being stopped");

    lifecycle_set_state(instance, state);
    if (instance->gate != GATE_OPEN)
        gate_open(instance);
    if (stopped && !waits) {
        stopped(userdata);
    } else if (stopped) {
        l->stopped = stopped;
        l->stopped_userdata = userdata;
    }
}

void lifecycle_halt(struct instance *instance, void (*stopped)(void *userdata), void *userdata)
{
    free(take_ptr(instance->error));
    log_instance(INFO, instance, "stopped");
    copies_rest(instance);
    come_to_rest(instance, instance->state < INSTANCE_STOPPING ? INSTANCE_STOPPED : instance->state,
                 instance->manager->settings.shutdown_timeout_ms, stopped, userdata);
}

void lifecycle_stop(struct instance *instance, uint64_t timeout_ms, void (*stopped)(void *userdata),
                    void *userdata)
{
    come_to_rest(instance, INSTANCE_STOPPING, timeout_ms, stopped, userdata);
}

int instance_wait(struct instance *instance, struct instance_waiter *waiter, struct error *err)
{
    lifecycle_thaw(instance);
    if (instance->state == INSTANCE_RUNNING)
        return 0;
    if ((instance->state == INSTANCE_SLEEPING && wake(instance, err) < 0) ||
        refusal(instance, err) < 0)
        return error_code(err);

    waiter->instance = instance;
    TAILQ_INSERT_TAIL(&instance->waiters, waiter, link);
    return 1;
}

void instance_wait_cancel(struct instance_waiter *waiter)
{
    if (waiter->instance)
        TAILQ_REMOVE(&waiter->instance->waiters, waiter, link);
    waiter->instance = NULL;
}

struct lifecycle *lifecycle_new(struct instance *instance)
{
    struct lifecycle *l = calloc(1, sizeof *l);
    if (!l)
        return NULL;

    l->timer = evtimer_new(instance->manager->base, on_timer, instance);
    l->notify = evtimer_new(instance->manager->base, on_notify, instance);
    if (l->timer && l->notify)
        return l;
    event_drop(&l->timer);
    event_drop(&l->notify);
    free(l);
    return NULL;
}

void lifecycle_free(struct instance *instance)
{
    struct lifecycle *l = instance->lifecycle;
    if (!l)
        return;

    account_cancel(instance);
    errand_fail_all(instance);
    if (instance->log) {
        let_go(instance, "the daemon is reloading");
        instance_log_detach(instance->log, false);
    }
    instance->manager->instances->sandboxes -= instance->sandbox != NULL;
    bool for_good = instance->original || (instance->parent && !instance->manager->leaving);
    (for_good ? sandbox_free : sandbox_leave)(take_ptr(instance->sandbox));
    tell_waiters(instance);

    event_drop(&l->timer);
    event_drop(&l->notify);
    event_drop(&l->drain);
    free(l->why);
    free(take_ptr(instance->lifecycle));
}
