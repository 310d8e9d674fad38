/* The fronts and the workers, and the trunks between them and the manager (runtime/supply.h).
 * Nothing that either says is ever read here. */
#include "runtime/launcher/state.h"

#include "base/channel.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/str.h"
#include "config.h"
#include "runtime/supply.h"

#include <inttypes.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum {
    EXIT_MS = 2000
};

struct front_process {
    struct service service;
    struct channel *supply; /* NULL between two of them */
};

struct worker_process {
    TAILQ_ENTRY(worker_process) link;
    struct launcher *launcher;
    uint32_t slot;

    struct cgroup cgroup;
    struct child child;
    struct channel *supply; /* NULL once it has been dismissed */
    struct event *exited;
    char workspace[];
};

static void hear_nothing(UNUSED void *userdata, UNUSED struct msg *m)
{
}

/* Returns the child's end of a socket that carries messages only towards it. */
static int open_supply(struct launcher *launcher, struct channel **ret_supply, struct error *err)
{
    int pair[2];

    if (msg_socketpair(pair, err) < 0)
        return error_code(err);
    AUTO_CLOSE int ours = pair[0];
    AUTO_CLOSE int theirs = pair[1];
    if (shutdown(ours, SHUT_RD) < 0)
        return error_set(err, errno, "close one way of a socket");
    if (channel_new(launcher->base, take_fd(&ours), hear_nothing, NULL, ret_supply, err) < 0)
        return error_code(err);
    return take_fd(&theirs);
}

/* Adds an end of a new trunk to each. If there is none, both messages are left unsendable. */
static void add_trunk(struct msg *a, struct msg *b)
{
    int pair[2] = { -1, -1 };

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) < 0)
        log_error("make a trunk: %s", strerror(errno));
    msg_put_fd(a, pair[0]);
    msg_put_fd(b, pair[1]);
}

/* One that has missed a trunk is replaced, and its successor gets them all. */
static void supply(struct channel *channel, const struct child *child, struct msg *m)
{
    if (channel_send(channel, m) < 0)
        child_signal(child, SIGKILL);
}

/* Takes `notice`, which says who the peer is. */
static void join_manager(struct launcher *launcher, struct channel *channel,
                         const struct child *child, struct msg *notice)
{
    AUTO_MSG struct msg m = { .type = SUPPLY_MANAGER };

    if (launcher->control) {
        add_trunk(&m, notice);
        if (!notice->bad)
            control_send(launcher, notice);
        supply(channel, child, &m);
    }
    msg_done(notice);
}

static void join_front_to_manager(struct front_process *front)
{
    struct msg m = { .type = NOTICE_FRONT };

    msg_put_u32(&m, (uint32_t)front->service.child.pid);
    join_manager(front->service.launcher, front->supply, &front->service.child, &m);
}

static void join_worker_to_manager(struct worker_process *worker)
{
    struct msg m = { .type = NOTICE_WORKER };

    msg_put_str(&m, worker->workspace);
    msg_put_u32(&m, worker->slot);
    msg_put_u32(&m, (uint32_t)worker->child.pid);
    join_manager(worker->launcher, worker->supply, &worker->child, &m);
}

static void join(struct front_process *front, struct worker_process *worker)
{
    struct msg to_front = { .type = SUPPLY_WORKER }, to_worker = { .type = SUPPLY_FRONT };

    msg_put_str(&to_front, worker->workspace);
    add_trunk(&to_front, &to_worker);
    supply(worker->supply, &worker->child, &to_worker);
    /* Out of fds, it is the worker that goes: the front has everyone's clients. */
    if (!to_front.bad)
        supply(front->supply, &front->service.child, &to_front);
    msg_done(&to_front);
}

void peers_join_manager(struct launcher *launcher)
{
    struct peers *peers = &launcher->peers;
    struct worker_process *worker;

    for (unsigned i = 0; i < peers->front_count; i++)
        if (peers->fronts[i].supply)
            join_front_to_manager(&peers->fronts[i]);
    TAILQ_FOREACH(worker, &peers->workers, link)
        if (worker->supply)
            join_worker_to_manager(worker);
}

int peers_pass_variables(struct strv *env, const char *const *names)
{
    for (; *names; names++) {
        const char *value = getenv(*names);

        if (!str_empty(value) && strv_env_set(env, *names, value) < 0)
            return -ENOMEM;
    }
    return 0;
}

/* The daemon's log is every tenant's, so only a sanitizer's report may reach it. */
int peers_tenant_stderr(const struct launcher *launcher)
{
    return BULKHEAD_SANITIZED ? STDERR_FILENO : launcher->null_fd;
}

static int start_front(struct service *service, struct error *err)
{
    static const char *const passed[] = { FRONT_TLS_VARIABLE, FRONT_FLEET_VARIABLE, "OPENSSL_CONF",
                                          SANITIZER_VARIABLES, NULL };
    struct front_process *front = CONTAINER_OF(service, struct front_process, service);
    struct launcher *launcher = service->launcher;
    struct peers *peers = &launcher->peers;
    const struct launcher_config *config = launcher->config;
    AUTO_STRV struct strv env = { 0 };
    struct worker_process *worker;

    if (strv_addf(&env, FRONT_INDEX_VARIABLE "=%td", front - peers->fronts) < 0 ||
        strv_addf(&env, FRONT_COUNT_VARIABLE "=%u", peers->front_count) < 0 ||
        peers_pass_variables(&env, passed) < 0)
        return error_oom(err);
    AUTO_CLOSE int supply_fd = open_supply(launcher, &front->supply, err);
    if (supply_fd < 0)
        return supply_fd;

    const int fds[] = {
        [STDIN_FILENO] = launcher->null_fd,
        [STDOUT_FILENO] = launcher->null_fd,
        [STDERR_FILENO] = STDERR_FILENO,
        [SUPPLY_FD] = supply_fd,
        [FRONT_FD_TCP] = config->tcp_listener_fd < 0 ? launcher->null_fd : config->tcp_listener_fd,
        [FRONT_FD_TALLY] = peers->tally_fd,
        config->front_fd,
    };
    const struct program program = {
        .name = "bulkhead-front",
        .fds = fds,
        .fd_count = ARRAY_LEN(fds),
        .env = env.items,
        .id = USERNS_FRONT_ID,
        .group = USERNS_FRONT_ID,
    };
    if (service_spawn(service, &program, err) < 0)
        return error_code(err);

    /* Its workers first: it asks for one that it lacks. */
    TAILQ_FOREACH(worker, &peers->workers, link)
        if (worker->supply)
            join(front, worker);
    join_front_to_manager(front);
    return 0;
}

static void forget_front(struct service *service)
{
    channel_free(take_ptr(CONTAINER_OF(service, struct front_process, service)->supply));
}

/* Returns its wait status. */
static int reap(struct worker_process *worker)
{
    event_clear(&worker->exited);
    child_signal(&worker->child, SIGKILL);
    return child_wait(&worker->child);
}

static void worker_free(struct worker_process *worker)
{
    struct launcher *launcher = worker->launcher;

    reap(worker);
    channel_free(worker->supply);
    cgroup_remove(&launcher->cgroups, &worker->cgroup);
    map_remove(&launcher->peers.by_workspace, worker->workspace);
    TAILQ_REMOVE(&launcher->peers.workers, worker, link);
    free(worker);
}

static void tell_ended(struct launcher *launcher, const char *workspace, const struct error *why)
{
    struct msg m = { .type = NOTICE_WORKER_ENDED };

    msg_put_str(&m, workspace);
    msg_put_error(&m, why);
    control_send(launcher, &m);
}

static void on_worker_exited(UNUSED int fd, UNUSED short what, void *userdata)
{
    static const char *const whose[] = {
        [CGROUP_OOM_INSTANCE] = "at its own limit",
        [CGROUP_OOM_WORKSPACE] = "at its workspace's total",
        [CGROUP_OOM_HOST] = "because the host or the service's cgroup ran out",
    };
    struct worker_process *worker = userdata;
    enum cgroup_oom oom = cgroup_oom_cause(&worker->launcher->cgroups, &worker->cgroup);
    int status = reap(worker);
    char how[CHILD_STATUS_SIZE];
    struct error why = { 0 };

    if (oom != CGROUP_OOM_NONE)
        (void)error_say(&why, ENOMEM, "ran out of memory, and was killed %s", whose[oom]);
    else if (status == W_EXITCODE(WORKER_EXIT_UNCONFINED, 0))
        (void)error_say(&why, EPERM, "could not confine itself; `bulkhead doctor` may say why");
    else if (status != 0)
        (void)error_say(&why, ECHILD, "%s", child_describe_status(status, how));
    tell_ended(worker->launcher, worker->workspace, &why);
    worker_free(worker);
}

static int start_worker(struct worker_process *worker, const struct sandbox_limits *total,
                        uint64_t memory_bytes, struct error *err)
{
    static const char *const passed[] = { SANITIZER_VARIABLES, NULL };
    struct launcher *launcher = worker->launcher;
    const struct sandbox_limits own = { .memory_bytes = memory_bytes };
    bool hub = str_after(worker->workspace, HUB_MARK);
    AUTO_STRV struct strv env = { 0 };
    char name[32];

    /* No sandbox's key has a dot. */
    snprintf(name, sizeof name, "worker.%" PRIu64, ++launcher->peers.workers_started);
    if (peers_pass_variables(&env, passed) < 0)
        return error_oom(err);
    if (box_make_cgroup(launcher, worker->slot, total, name, &own, &worker->cgroup, err) < 0)
        return error_code(err);
    AUTO_CLOSE int supply_fd = open_supply(launcher, &worker->supply, err);
    if (supply_fd < 0)
        return supply_fd;

    const int fds[] = {
        [STDIN_FILENO] = launcher->null_fd,
        [STDOUT_FILENO] = launcher->null_fd,
        [STDERR_FILENO] = peers_tenant_stderr(launcher),
        [SUPPLY_FD] = supply_fd,
        hub ? launcher->config->hub_fd : launcher->config->worker_fd,
    };
    const struct program program = {
        .name = hub ? "bulkhead-hub" : "bulkhead-worker",
        .fds = fds,
        .fd_count = ARRAY_LEN(fds),
        .env = env.items ?: (char *[]){ NULL },
        .id = USERNS_WORKER_ID,
        .group = USERNS_WORKER_ID,
    };
    if (program_start(launcher, &program, worker->cgroup.fd, &worker->child, err) < 0)
        return error_code(err);
    worker->exited =
        event_new(launcher->base, worker->child.pidfd, EV_READ, on_worker_exited, worker);
    return worker->exited && event_add(worker->exited, NULL) == 0 ? 0 : error_oom(err);
}

void peers_start_worker(struct launcher *launcher, const char *workspace, uint32_t slot,
                        const struct sandbox_limits *total, uint64_t memory_bytes)
{
    struct peers *peers = &launcher->peers;
    struct error err;

    if (map_get(&peers->by_workspace, workspace))
        return; /* the manager is about to hear of it */

    struct worker_process *worker = malloc(sizeof *worker + strlen(workspace) + 1);
    if (!worker) {
        (void)error_oom(&err);
        tell_ended(launcher, workspace, &err);
        return;
    }
    *worker = (struct worker_process){
        .launcher = launcher,
        .slot = slot,
        .cgroup.fd = -1,
        .child = CHILD_NONE,
    };
    memcpy(worker->workspace, workspace, strlen(workspace) + 1);
    TAILQ_INSERT_TAIL(&peers->workers, worker, link);

    if ((map_put(&peers->by_workspace, workspace, worker) < 0 && error_oom(&err)) ||
        start_worker(worker, total, memory_bytes, &err) < 0) {
        error_prepend(&err, "could not be started");
        tell_ended(launcher, workspace, &err);
        worker_free(worker);
        return;
    }
    join_worker_to_manager(worker);
    for (unsigned i = 0; i < peers->front_count; i++)
        if (peers->fronts[i].supply)
            join(&peers->fronts[i], worker);
}

void peers_dismiss_worker(struct launcher *launcher, uint32_t slot)
{
    struct worker_process *worker;

    TAILQ_FOREACH(worker, &launcher->peers.workers, link) {
        if (worker->slot != slot || !worker->supply)
            continue;
        channel_free(take_ptr(worker->supply));
        if (event_add(worker->exited, TIMEVAL_MS(EXIT_MS)) < 0)
            child_signal(&worker->child, SIGKILL);
    }
}

void peers_kill(struct launcher *launcher, pid_t pid)
{
    struct peers *peers = &launcher->peers;
    const struct worker_process *worker;

    for (unsigned i = 0; i < peers->front_count; i++)
        if (peers->fronts[i].service.child.pid == pid)
            child_signal(&peers->fronts[i].service.child, SIGKILL);
    TAILQ_FOREACH(worker, &peers->workers, link)
        if (worker->child.pid == pid)
            child_signal(&worker->child, SIGKILL);
}

/* `bulkhead run` has one client. */
static unsigned count_fronts(const struct launcher *launcher)
{
    cpu_set_t cpus;

    if (launcher->userns.single_user)
        return 1;
    /* The call fails on a host with more CPUs than the set has room for. */
    return sched_getaffinity(0, sizeof cpus, &cpus) < 0
               ? FRONTS_MAX
               : MIN((unsigned)CPU_COUNT(&cpus), FRONTS_MAX);
}

int peers_start(struct launcher *launcher, struct error *err)
{
    struct peers *peers = &launcher->peers;
    unsigned count = count_fronts(launcher);

    if ((peers->tally_fd = memfd_create("bulkhead-tally", MFD_CLOEXEC)) < 0)
        return error_set(err, errno, "make the fronts' shared memory");
    if (!(peers->fronts = calloc(count, sizeof *peers->fronts)))
        return error_oom(err);
    peers->front_count = count;
    for (unsigned i = 0; i < count; i++)
        peers->fronts[i].service.child = CHILD_NONE;
    for (unsigned i = 0; i < count; i++) {
        const struct service kind = { .name = "front",
                                      .start = start_front,
                                      .ended = forget_front };
        if (service_add(launcher, &peers->fronts[i].service, &kind, err) < 0)
            return error_code(err);
    }
    return 0;
}

void peers_await_exit(const struct child *child, uint64_t deadline_ms)
{
    struct pollfd exited = { .fd = child->pidfd, .events = POLLIN };

    if (exited.fd >= 0)
        poll(&exited, 1, (int)(deadline_ms - MIN(clock_now_ms(), deadline_ms)));
}

/* Each leaves by itself once its supply has closed: the workers first, with a last word for their
 * clients. */
void peers_done(struct launcher *launcher)
{
    struct peers *peers = &launcher->peers;
    uint64_t deadline_ms = clock_now_ms() + EXIT_MS;
    struct worker_process *worker, *next;

    TAILQ_FOREACH(worker, &peers->workers, link)
        channel_free(take_ptr(worker->supply));
    TAILQ_FOREACH_SAFE(worker, &peers->workers, link, next) {
        peers_await_exit(&worker->child, deadline_ms);
        worker_free(worker);
    }

    deadline_ms = clock_now_ms() + EXIT_MS;
    for (unsigned i = 0; i < peers->front_count; i++)
        forget_front(&peers->fronts[i].service);
    for (unsigned i = 0; i < peers->front_count; i++) {
        peers_await_exit(&peers->fronts[i].service.child, deadline_ms);
        service_done(&peers->fronts[i].service);
    }
    free(peers->fronts);
    fd_close(&peers->tally_fd);
}
