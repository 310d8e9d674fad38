#include "manager/workers/internal.h"

#include "base/file.h"
#include "base/log.h"
#include "base/random.h"
#include "base/str.h"
#include "http/backend.h"
#include "manager/audit/traces.h"
#include "manager/peers/fronts.h"
#include "manager/sandbox/sandbox.h"
#include "manager/workers/approvals.h"

enum {
    /* A worker that has run this long is replaced at once. */
    STEADY_MS = 1000,
    BACKOFF_FIRST_MS = 25,
    BACKOFF_MAX_MS = 2000,
    FAILURES_TOLERATED = 3,
    EXIT_MS = 1000, /* for one that has closed its trunk */

    /* Its messages get one part in so many of the loop's time, and about a millisecond at once. */
    LOOP_PARTS = 4,
    BURST_US = 4000,
    COMMITS_MAX = 256,
    COMMIT_MAX_BYTES = 4 * 1024 * 1024,

    WORKER_BUDGETS = 4, /* its memory, in what its requests may hold */
    WARN_EVERY_MS = 10000,
    PING_EVERY_MS = 30000,
};

struct receipt {
    struct worker_client *worker;
    pid_t pid;
    size_t bytes;
};

static struct workspace *workspace_of(const struct worker_client *worker)
{
    return workspace_find(worker->holder.manager, worker->workspace);
}

struct worker_client *client_find(struct manager *manager, const char *workspace)
{
    return map_get(&manager->workers->by_workspace, workspace);
}

bool client_may_warn(struct worker_client *worker)
{
    if (worker->warned_ms && clock_now_ms() < worker->warned_ms + WARN_EVERY_MS)
        return false;
    worker->warned_ms = clock_now_ms();
    return true;
}

static struct worker_client *client_get(struct manager *manager, const char *workspace)
{
    struct worker_client *worker = client_find(manager, workspace);

    if (worker)
        return worker;
    worker = calloc(1, sizeof *worker + strlen(workspace) + 1);
    if (!worker || map_put(&manager->workers->by_workspace, workspace, worker) < 0) {
        free(worker);
        return NULL;
    }
    memcpy(worker->workspace, workspace, strlen(workspace));
    worker->holder = (struct holder){ .manager = manager, .sync_type = WORKER_SYNC };
    TAILQ_INIT(&worker->assignments);
    TAILQ_INSERT_TAIL(&manager->workers->all, worker, link);
    return worker;
}

static void client_free(struct worker_client *worker)
{
    struct workers *workers = worker->holder.manager->workers;

    holder_part(&worker->holder);
    event_drop(&worker->restart);
    event_drop(&worker->resume);
    map_remove(&workers->by_workspace, worker->workspace);
    TAILQ_REMOVE(&workers->all, worker, link);
    free(worker);
}

static bool is_pending(const struct event *timer)
{
    return timer && evtimer_pending(timer, NULL);
}

/* The slot and the totals under which a worker runs. False if it has nobody left to serve. */
static bool find_place(struct manager *manager, const char *id, uint32_t *ret_slot,
                       struct sandbox_limits *ret_total)
{
    const char *principal_id = str_after(id, HUB_MARK);
    const struct workspace *workspace = workspace_find(manager, id);

    if (principal_id && !hubs_find_owner(manager, principal_id, &workspace))
        return false;
    *ret_slot = workspace ? workspace->slot : HUBS_SLOT;
    *ret_total = (struct sandbox_limits){ 0 };
    if (workspace)
        workspace_limits(workspace, ret_total);
    return workspace || principal_id;
}

/* Starts the worker if it is needed and may be, and frees the client once nothing is left of it. */
static void settle(struct worker_client *worker)
{
    struct manager *manager = worker->holder.manager;
    struct sandbox_limits total;
    uint32_t slot;

    if (worker->ordered || worker->holder.trunk || is_pending(worker->restart))
        return;
    if ((worker->wanted || !TAILQ_EMPTY(&worker->assignments)) &&
        find_place(manager, worker->workspace, &slot, &total)) {
        const struct settings *settings = &manager->settings;

        sandbox_start_worker(
            manager, worker->workspace, slot, &total,
            WORKER_BUDGETS *
                http_budget_for(settings->max_body_bytes, settings->max_message_bytes).limit_bytes);
        worker->ordered = true;
        worker->wanted = false;
        worker->started_ms = clock_now_ms();
    } else if (worker->commits == 0 && TAILQ_EMPTY(&worker->assignments)) {
        client_free(worker);
    }
}

void client_assign(struct assignment *a)
{
    if (a->worker)
        return;
    /* Without memory the start times out, and says so. */
    if (!(a->worker = client_get(a->instance->manager, a->workspace->id)))
        return;
    TAILQ_INSERT_TAIL(&a->worker->assignments, a, link);
    if (a->worker->holder.trunk && a->worker->holder.slot != a->workspace->slot)
        sandbox_kill_peer(a->instance->manager, a->worker->holder.pid); /* a namesake's */
    else if (a->worker->holder.trunk)
        assignment_describe(a);
    else
        settle(a->worker);
}

void client_unassign(struct assignment *a)
{
    if (a->worker)
        TAILQ_REMOVE(&a->worker->assignments, a, link);
    a->worker = NULL;
    a->described = false;
}

static void regulate(struct worker_client *worker);

static void on_resume(UNUSED evutil_socket_t fd, UNUSED short what, void *worker)
{
    regulate(worker);
}

/* Reads its trunk exactly while it is within its shares of the loop and of the store, and takes
 * the answers, whose memory and fds are ours until then. */
static void regulate(struct worker_client *worker)
{
    struct trunk *trunk = worker->holder.trunk;
    uint64_t now_us = clock_now_us();
    bool in_debt = worker->pace_us > now_us + BURST_US &&
                   timer_set(&worker->resume, worker->holder.manager->base,
                             (worker->pace_us - now_us) / 1000, on_resume, worker) == 0;

    if (!trunk)
        return;
    if (in_debt || worker->commits >= COMMITS_MAX || worker->commit_bytes >= COMMIT_MAX_BYTES ||
        trunk_is_congested(trunk))
        trunk_pause(trunk);
    else
        trunk_resume(trunk);
}

static void on_drained(void *worker)
{
    regulate(worker);
}

static void note_failed_commit(struct worker_client *worker, const struct error *err)
{
    struct assignment *a;

    /* Clients are served from memory either way. A pin is tried again, since a lost one would have
     * the next list trusted. */
    TAILQ_FOREACH(a, &worker->assignments, link)
        a->approvals_unsaved = a->listed;
    if (client_may_warn(worker))
        log_write(LOG_LEVEL_WARN, worker->workspace, NULL, "save MCP sessions and pins: %s",
                  err->text);
}

static void on_stored(int result, const struct error *err, void *userdata)
{
    AUTO_FREE struct receipt *receipt = userdata;
    struct worker_client *worker = receipt->worker;

    worker->commits--;
    worker->commit_bytes -= receipt->bytes;
    if (result < 0)
        note_failed_commit(worker, err);
    if (receipt->pid == worker->holder.pid)
        trunk_signal(worker->holder.trunk, WORKER_STORED);
    regulate(worker);
    settle(worker);
}

void client_store(struct worker_client *worker, struct store_batch *batch, size_t bytes)
{
    struct receipt *receipt = NULL;
    struct error err = { ENOMEM, "out of memory" };

    /* Answers go in order, so an empty batch stands in line too. */
    if (!batch && worker->commits == 0) {
        trunk_signal(worker->holder.trunk, WORKER_STORED);
        return;
    }
    if ((receipt = malloc(sizeof *receipt)))
        *receipt = (struct receipt){ worker, worker->holder.pid, bytes };
    else
        store_batch_free(batch);
    if (receipt && store_commit(worker->holder.manager->store, batch_of(&batch), on_stored, receipt,
                                &err) == 0) {
        worker->commits++;
        worker->commit_bytes += bytes;
        return;
    }
    free(receipt);
    note_failed_commit(worker, &err);
    trunk_signal(worker->holder.trunk, WORKER_STORED);
}

static bool hear(void *arg, struct msg *m)
{
    struct worker_client *worker = arg;
    uint64_t began_us = clock_now_us();
    bool understood;

    if (m->type == WORKER_SYNCED)
        understood = holder_note_answer(&worker->holder, m);
    else if (client_is_hub(worker))
        understood = false;
    else if (m->type == WORKER_REPORT)
        understood = entries_receive(worker, m);
    else if (m->type == WORKER_VERIFY)
        understood = key_verify(worker, m);
    else
        understood = requests_receive(worker, m);

    worker->pace_us = MAX(worker->pace_us, began_us) + LOOP_PARTS * (clock_now_us() - began_us + 1);
    regulate(worker);
    return understood;
}

static void on_timer(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct worker_client *worker = arg;

    if (worker->ordered)
        holder_kill(&worker->holder, "has closed its trunk, and not exited");
    else
        settle(worker);
}

static void part(struct worker_client *worker)
{
    struct assignment *a, *next;

    holder_part(&worker->holder);
    TAILQ_FOREACH_SAFE(a, &worker->assignments, link, next)
        assignment_note_worker_gone(a);
}

static void on_ended(void *arg, int result)
{
    struct worker_client *worker = arg;

    if (result < 0 && worker->ordered)
        holder_kill(&worker->holder, "broke the protocol, or does not read");
    part(worker);
    if (worker->ordered &&
        timer_set(&worker->restart, worker->holder.manager->base, EXIT_MS, on_timer, worker) < 0)
        sandbox_kill_peer(worker->holder.manager, worker->holder.pid);
    settle(worker);
}

static void greet(struct worker_client *worker)
{
    const struct manager *manager = worker->holder.manager;
    const struct settings *s = &manager->settings;
    struct worker_settings settings = {
        .max_header_bytes = s->max_header_bytes,
        .max_body_bytes = s->max_body_bytes,
        .max_message_bytes = s->max_message_bytes,
        .max_json_depth = s->max_json_depth,
        .startup_timeout_ms = s->startup_timeout_ms,
        .health_timeout_ms = s->health_timeout_ms,
        .call_timeout_ms = s->call_timeout_ms,
        .sse_keepalive_ms = s->sse_keepalive_ms,
        .session_timeout_ms = s->session_timeout_ms,
        .session_idle_timeout_ms = s->session_idle_timeout_ms,
        .max_sessions = s->max_sessions,
        .max_session_processes = s->max_session_processes,
        .audit_values = s->audit == SETTINGS_AUDIT_FULL,
        .sampling = traces_sampling(manager),
        .boot = manager->workers->boot,
    };
    struct assignment *a;

    if (!client_is_hub(worker))
        key_derive(worker, settings.signing_key);
    msg_put_bytes(trunk_begin(worker->holder.trunk, WORKER_SETTINGS), &settings, sizeof settings);
    trunk_end(worker->holder.trunk);
    TAILQ_FOREACH(a, &worker->assignments, link)
        assignment_describe(a);
}

static void on_worker(struct manager *manager, const char *id, uint32_t slot, pid_t pid, int taken)
{
    AUTO_CLOSE int fd = taken;
    struct worker_client *worker = client_get(manager, id);
    struct sandbox_limits total;
    uint32_t own_slot;

    /* A new manager orders one unaware of the last, whose end may then come just before this. */
    if (worker && worker->holder.trunk)
        part(worker);
    if (worker) {
        event_drop(&worker->restart);
        worker->ordered = true;
        worker->ending = false;
        worker->holder.slot = slot;
        worker->holder.pid = pid;
    }
    /* One that an earlier manager left may serve a workspace that is no more. */
    if (worker && find_place(manager, id, &own_slot, &total) && own_slot == slot)
        worker->holder.trunk =
            trunk_new(manager->base, take_fd(&fd), &manager->workers->config, worker);
    if (worker && worker->holder.trunk)
        greet(worker);
    else
        sandbox_kill_peer(manager, pid);
    if (worker && client_is_hub(worker))
        hubs_make_room(worker);
}

static void tell_unserved(struct worker_client *worker, const char *why)
{
    struct assignment *a, *next;

    TAILQ_FOREACH_SAFE(a, &worker->assignments, link, next)
        a->hooks->unserved(a->instance, why);
}

static void on_worker_ended(struct manager *manager, const char *id, const struct error *why)
{
    struct worker_client *worker = client_find(manager, id);

    if (!worker)
        return;
    if (why && workspace_of(worker))
        log_write(LOG_LEVEL_ERROR, id, NULL, "its worker %s", why->text);
    else if (why && client_is_hub(worker) && !worker->ending)
        log_error("the hub of the caller %s %s", id + strlen(HUB_MARK), why->text);
    /* Whatever its exit status, which is its own choice: a quiet one stays longer than this. */
    worker->failures = clock_now_ms() < worker->started_ms + STEADY_MS ? worker->failures + 1 : 0;
    if (why && worker->failures >= FAILURES_TOLERATED)
        tell_unserved(worker, why->text);

    worker->ordered = false;
    event_drop(&worker->restart);
    /* Without a timer it is only tried again sooner. */
    if (worker->failures > 0)
        (void)timer_set(&worker->restart, manager->base,
                        MIN(BACKOFF_FIRST_MS << MIN(worker->failures - 1, 8), BACKOFF_MAX_MS),
                        on_timer, worker);
    settle(worker);
}

static void on_want(struct manager *manager, const char *id, bool broken)
{
    struct sandbox_limits total;
    uint32_t slot;
    struct worker_client *worker =
        find_place(manager, id, &slot, &total) ? client_get(manager, id) : NULL;

    if (!worker)
        return;
    if (broken && worker->holder.trunk)
        holder_kill(&worker->holder, "broke the protocol with a front");
    /* If it runs, the front's trunk to it is on its way, or else the front asks again. */
    worker->wanted = !worker->holder.trunk;
    settle(worker);
}

static void on_throttled(struct manager *manager, const char *id)
{
    struct workspace *workspace = workspace_find(manager, id);

    if (workspace)
        workspace_count(workspace, METRICS_THROTTLED, 1);
}

void workers_collect(struct manager *manager)
{
    struct worker_client *worker;

    TAILQ_FOREACH(worker, &manager->workers->all, link)
        if (!client_is_hub(worker))
            holder_note_change(&worker->holder);
}

static void on_ping(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct workers *workers = arg;
    struct worker_client *worker;

    TAILQ_FOREACH(worker, &workers->all, link)
        holder_ping(&worker->holder);
}

static int read_boot(uint64_t *ret_boot, struct error *err)
{
    AUTO_FREE char *id = NULL;

    if (file_read(AT_FDCWD, "/proc/sys/kernel/random/boot_id", KIB, &id, err) < 0)
        return error_code(err);
    *ret_boot = 1 + strtoull(strrchr(id, '-') ? strrchr(id, '-') + 1 : id, NULL, 16);
    return 0;
}

int workers_start(struct manager *manager, struct error *err)
{
    static const struct fronts_hooks hooks = { on_want, on_throttled, hubs_end };
    struct workers *workers = manager->workers = malloc(sizeof *workers);

    if (!workers)
        return error_oom(err);
    *workers = (struct workers){
        .all = TAILQ_HEAD_INITIALIZER(workers->all),
        .config = {
            .receive = hear,
            .ended = on_ended,
            .drained = on_drained,
            .max_message_bytes = WORKER_MESSAGE_MAX_BYTES + manager->settings.max_header_bytes,
            .max_queued_bytes = 4 * WORKSPACE_MCP_MAX_BYTES,
        },
        .ping = event_new(manager->base, -1, EV_PERSIST, on_ping, workers),
    };
    if (!workers->ping || event_add(workers->ping, TIMEVAL_MS(PING_EVERY_MS)) < 0)
        return error_oom(err);
    fronts_set_hooks(manager, &hooks);
    sandbox_peer_hooks(manager)->worker = on_worker;
    sandbox_peer_hooks(manager)->worker_ended = on_worker_ended;
    return key_load(manager, err) < 0 ? error_code(err) : read_boot(&workers->boot, err);
}

int workers_load(struct manager *manager, const char *workspace_id, struct error *err)
{
    if (records_load(manager, workspace_id, err) < 0)
        return error_wrap(err, "read the MCP sessions");
    return approvals_load(manager, workspace_id, err) < 0 ? error_wrap(err, "load the tool pins")
                                                          : 0;
}

void workers_stop(struct manager *manager)
{
    struct workers *workers = manager->workers;
    struct worker_client *worker, *next;

    if (!workers)
        return;
    TAILQ_FOREACH_SAFE(worker, &workers->all, link, next)
        client_free(worker);
    event_drop(&workers->ping);
    explicit_bzero(workers->key, sizeof workers->key);
    free(take_ptr(manager->workers));
}
