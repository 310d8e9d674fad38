#include "runtime/launcher/state.h"

#include "base/channel.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/str.h"
#include "runtime/disk.h"
#include "runtime/files.h"
#include "runtime/setup/setup.h"

#include <sched.h>
#include <signal.h>

enum {
    GROUP_NAME_SIZE = 16
};

static const char *group_name(uint32_t slot, char out[GROUP_NAME_SIZE])
{
    snprintf(out, GROUP_NAME_SIZE, "w%u", slot);
    return out;
}

static struct cgroup_limits to_cgroup(const struct sandbox_limits *limits)
{
    return (struct cgroup_limits){
        .memory_bytes = limits->memory_bytes,
        .cpu_millis = limits->cpu_millis,
        .pids = limits->pids,
    };
}

int box_limit_workspace(struct launcher *launcher, uint32_t slot,
                        const struct sandbox_limits *limits, struct error *err)
{
    const struct cgroup_limits total = to_cgroup(limits);
    char name[GROUP_NAME_SIZE];
    struct box *box;

    TAILQ_FOREACH(box, &launcher->boxes, link) {
        if (box->owner_slot != slot)
            continue;
        box->workspace_limits = *limits;
        disk_watch_total(launcher->disk, box->disk_handle, limits->disk_bytes);
    }
    return cgroup_limit_workspace(&launcher->cgroups, group_name(slot, name), &total, err);
}

int box_amend(struct box *box, const struct sandbox_limits *limits, const char *egress,
              struct error *err)
{
    const struct cgroup_limits own = to_cgroup(limits);
    bool same = memcmp(&box->limits, limits, sizeof *limits) == 0;

    box->limits = *limits;
    disk_watch_limit(box->launcher->disk, box->disk_handle, limits->disk_bytes);
    if (!same && cgroup_limit(&box->launcher->cgroups, &box->cgroup, &own, err) < 0)
        return error_wrap(err, "apply its new limits");
    if (box->network)
        return network_set_egress(box->network, egress, err);
    if (!box->plan)
        return 0;
    if (str_set(&box->plan->later_own_egress, egress) < 0)
        return error_oom(err);
    box->plan->config.egress = box->plan->later_own_egress;
    return 0;
}

int box_make_cgroup(struct launcher *launcher, uint32_t slot, const struct sandbox_limits *total,
                    const char *name, const struct sandbox_limits *own, struct cgroup *ret_cgroup,
                    struct error *err)
{
    const struct cgroup_limits outer = to_cgroup(total), inner = to_cgroup(own);
    char group[GROUP_NAME_SIZE];

    return cgroup_create(&launcher->cgroups, group_name(slot, group), &outer, name, &inner,
                         ret_cgroup, err);
}

struct box *box_find(struct launcher *launcher, uint64_t id)
{
    struct box *box = map_get(&launcher->by_id, MAP_KEY(id));

    return box && box->state <= BOX_ALIVE ? box : NULL;
}

static void drop_plan(struct box *box)
{
    sandbox_plan_free(take_ptr(box->plan));
    fd_close(&box->command_fd);
    fd_close(&box->log_write_fd);
}

/* Leaves only the namespaces. Waits for init, which has exited unless the launcher is ending. */
static int take_down(struct box *box)
{
    event_clear(&box->exited);
    event_clear(&box->stop_timer);
    channel_free(take_ptr(box->channel));
    while (!TAILQ_EMPTY(&box->processes))
        process_free(TAILQ_FIRST(&box->processes));
    drop_plan(box);
    fd_close(&box->log_read_fd);

    disk_watch_remove(box->launcher->disk, box->disk_handle);
    box->disk_handle = -1;
    child_signal(&box->init, SIGKILL);
    int status = child_wait(&box->init);
    cgroup_remove(&box->launcher->cgroups, &box->cgroup);
    network_detach(box->network);
    brokers_forget(box);
    return status;
}

static struct boxes *queue_of(struct box *box)
{
    if (box->state == BOX_QUEUED)
        return &box->launcher->pool.queue;
    if (box->state == BOX_ALIVE && box->unreaped)
        return &box->launcher->reaper.queue;
    return box->state == BOX_DEAD ? &box->launcher->release.queue : NULL;
}

/* Workspaces take turns: a box joins the round after that of its workspace's last one, or else
 * after the round that is being served. */
static void enqueue(struct boxes *queue, struct box *box)
{
    struct box *other;

    box->round = 0;
    TAILQ_FOREACH(other, queue, turn)
        if (other == TAILQ_FIRST(queue) || other->owner_slot == box->owner_slot)
            box->round = other->round + 1;
    TAILQ_FOREACH(other, queue, turn)
        if (other->round > box->round)
            break;
    if (other)
        TAILQ_INSERT_BEFORE(other, box, turn);
    else
        TAILQ_INSERT_TAIL(queue, box, turn);
}

void box_set_state(struct box *box, enum box_state state)
{
    struct boxes *from = queue_of(box);
    if (from)
        TAILQ_REMOVE(from, box, turn);

    box->state = state;
    struct boxes *to = queue_of(box);
    if (to)
        enqueue(to, box);
}

void box_free(struct box *box)
{
    struct map *by_key = &box->launcher->by_key;

    take_down(box);
    network_release(box->network);
    blank_done(&box->namespaces);

    if (box->predecessor)
        box->predecessor->successor = box->successor;
    if (box->successor)
        box->successor->predecessor = box->predecessor;
    else if (!box->predecessor || map_put(by_key, box->key, box->predecessor) < 0)
        map_remove(by_key, box->key);
    map_remove(&box->launcher->by_id, MAP_KEY(box->id));
    box_set_state(box, BOX_RELEASING);
    TAILQ_REMOVE(&box->launcher->boxes, box, link);
    free(box->why_text);
    free(box);
}

void box_forget(struct box *box)
{
    struct box *successor = box->successor;

    box_free(box);
    if (successor)
        pool_claim(successor);
}

static void note_end(struct box *box, enum sandbox_end end, const struct error *why)
{
    box->end = end;
    box->why_code = why->code;
    free(box->why_text);
    box->why_text = strdup(why->text);
}

static void tell_ended(const struct box *box)
{
    struct error why = { box->why_code };

    str_copy(why.text, sizeof why.text, box->why_text ?: strerror(why.code));
    control_tell_ended(box->launcher, box->id, box->end, &why);
}

bool box_hit_limit(struct box *box)
{
    struct launcher *launcher = box->launcher;
    enum cgroup_oom oom = cgroup_oom_cause(&launcher->cgroups, &box->cgroup);
    struct disk_report disk = { .verdict = DISK_OK };
    struct error why;

    if (box->disk_handle >= 0)
        disk = disk_watch_report(launcher->disk, box->disk_handle);
    if (disk.verdict != DISK_OK) {
        why.code = EDQUOT;
        disk_report_describe(&disk, why.text, sizeof why.text);
        note_end(box, SANDBOX_END_DISK, &why);
    } else if (oom != CGROUP_OOM_NONE) {
        why.code = ENOMEM;
        cgroup_oom_describe(oom, box->limits.memory_bytes, box->workspace_limits.memory_bytes,
                            why.text, sizeof why.text);
        note_end(box, SANDBOX_END_OOM, &why);
    }
    return disk.verdict != DISK_OK || oom != CGROUP_OOM_NONE;
}

/* Init exits only when the kernel has killed every other process of its namespace. */
static void reap(struct box *box)
{
    struct launcher *launcher = box->launcher;
    char how[CHILD_STATUS_SIZE];
    struct error why;

    if (box->channel)
        channel_drain(box->channel);
    box_hit_limit(box);
    int status = take_down(box);
    if (box->why_code == 0) {
        (void)error_say(&why, ECHILD, "the sandbox's init %s", child_describe_status(status, how));
        note_end(box, SANDBOX_END_DIED, &why);
    }
    box_set_state(box, BOX_DEAD);
    tell_ended(box);
    trash_advance(launcher);
    release_schedule(box);
    launcher_advance_stop(launcher);
}

/* One death for each turn of the loop, so that a launch does not wait behind hundreds, and one more
 * for each launch, so that the dead do not pile up behind those. */
static void on_reaper_turn(UNUSED int fd, UNUSED short what, void *userdata)
{
    struct reaper *reaper = userdata;

    for (unsigned n = reaper->launches + 1; n > 0 && !TAILQ_EMPTY(&reaper->queue); n--)
        reap(TAILQ_FIRST(&reaper->queue));
    reaper->launches = 0;
    if (!TAILQ_EMPTY(&reaper->queue))
        evtimer_add(reaper->timer, TIMEVAL_MS(0));
}

static void on_init_exited(UNUSED int fd, UNUSED short what, void *userdata)
{
    struct box *box = userdata;
    struct reaper *reaper = &box->launcher->reaper;

    if (TAILQ_EMPTY(&reaper->queue)) {
        reaper->launches = 0;
        evtimer_add(reaper->timer, TIMEVAL_MS(0));
    }
    box->unreaped = true;
    enqueue(&reaper->queue, box);
}

int reaper_start(struct launcher *launcher, struct error *err)
{
    TAILQ_INIT(&launcher->reaper.queue);
    launcher->reaper.timer = evtimer_new(launcher->base, on_reaper_turn, &launcher->reaper);
    return launcher->reaper.timer ? 0 : error_oom(err);
}

void box_kill(struct box *box, enum sandbox_end end, const struct error *why)
{
    if (box->killed || box->state > BOX_ALIVE)
        return;
    box->killed = true;
    if (box->why_code == 0 && (why || end == SANDBOX_END_STOPPED))
        note_end(box, end, why ?: &(struct error){ ECANCELED, "it was stopped" });
    if (box->state == BOX_ALIVE) {
        cgroup_kill(&box->cgroup);
        child_signal(&box->init, SIGKILL);
        return;
    }
    tell_ended(box);
    box_free(box);
}

static void on_stop_timeout(UNUSED int fd, UNUSED short what, void *userdata)
{
    struct box *box = userdata;

    if (box->launcher->stopping && !box->unreaped)
        log_warn("sandbox %s did not exit within %u ms, and is killed; BULKHEAD_EXIT_TIMEOUT gives "
                 "it longer",
                 box->key, box->launcher->config->exit_timeout_ms);
    box_kill(box, SANDBOX_END_STOPPED, NULL);
}

void box_stop(struct box *box, unsigned timeout_ms)
{
    if (box->launcher->stopping)
        timeout_ms = MIN(timeout_ms, box->launcher->config->exit_timeout_ms);

    bool graceful = timeout_ms > 0 && box->started_ms > 0 && box->process_count > 0;
    struct process *process;

    if (graceful && !box->stop_timer)
        box->stop_timer = evtimer_new(box->launcher->base, on_stop_timeout, box);
    if (!graceful || !box->stop_timer || evtimer_add(box->stop_timer, TIMEVAL_MS(timeout_ms)) < 0) {
        box_kill(box, SANDBOX_END_STOPPED, NULL);
        return;
    }
    if (box->stopping)
        return;
    box->stopping = true;
    TAILQ_FOREACH(process, &box->processes, link) {
        fd_close(&process->stdin_fd);
        process_signal(process, box->stop_signal);
    }
}

/* The first message on the socket, which setup_run() reads. */
static int send_fds(struct box *box, struct error *err)
{
    const int fds[SETUP_FDS] = {
        [SETUP_NULL] = box->launcher->null_fd,
        [SETUP_LOG] = box->log_write_fd,
        [SETUP_COMMAND] = box->command_fd,
        [SETUP_INIT] = box->launcher->init_fd,
    };
    struct msg m = { 0 };

    for (size_t i = 0; i < SETUP_FDS; i++)
        protocol_lend_fd(&m, fds[i]);
    for (size_t i = 0; i < BLANK_NAMESPACES; i++)
        protocol_lend_fd(&m, box->namespaces.fds[i]);
    int r = m.bad ? -EMFILE : channel_send(box->channel, &m);
    msg_done(&m);
    return r < 0 ? error_set(err, r, "pass fds to the sandbox") : 0;
}

static int start_init(struct box *box, struct error *err)
{
    struct launcher *launcher = box->launcher;
    struct setup setup = {
        .config = &box->plan->config,
        .userns = &launcher->userns,
        .state_dir = launcher->config->state_dir,
        .data_dir = launcher->config->data_dir,
        .network_files = network_sandbox_files(launcher->network),
        .controllers = launcher->cgroups.controllers,
    };
    int pair[2];

    if (userns_workspace_id(&launcher->userns, box->slot, &setup.id, err) < 0 ||
        (setup.config->authority &&
         network_files_trusting(launcher->network, setup.config->authority,
                                &setup.own_network_files, err) < 0) ||
        msg_socketpair(pair, err) < 0)
        return error_code(err);
    AUTO_CLOSE int theirs = pair[1];
    if (channel_new(launcher->base, pair[0], process_hear_init, box, &box->channel, err) < 0 ||
        send_fds(box, err) < 0)
        return error_code(err);

    /* Born in its cgroup, so the limits hold from its first instruction. */
    int r = child_fork_bare(CLONE_NEWPID | CLONE_NEWCGROUP, box->cgroup.fd, take_fd(&theirs),
                            &box->init, err);
    if (r < 0)
        return r;
    if (r == 0)
        setup_run(&setup);

    box->exited = event_new(launcher->base, box->init.pidfd, EV_READ, on_init_exited, box);
    if (!box->exited || event_add(box->exited, NULL) < 0)
        return error_oom(err);
    box_set_state(box, BOX_ALIVE);
    launcher->reaper.launches++;
    return 0;
}

static int watch_disk(struct box *box, struct error *err)
{
    const struct sandbox_config *config = &box->plan->config;
    AUTO_STRV struct strv volumes = { 0 };
    char path[FILES_PATH_SIZE];

    for (size_t i = 0; i < config->volume_count; i++)
        if (strv_add(&volumes, files_volume_path(box->slot, config->volumes[i].name, path)) < 0)
            return error_oom(err);
    if (config->copy && strv_add(&volumes, files_copy_path(box->slot, config->copy, path)) < 0)
        return error_oom(err);

    const struct disk_subject subject = {
        .init = box->init.pid,
        .limit_bytes = box->limits.disk_bytes,
        .directory = files_instance_path(box->slot, box->key, path),
        .volumes = (const char *const *)volumes.items,
        .volume_count = volumes.len,
        .slot = box->owner_slot,
        .total_bytes = box->workspace_limits.disk_bytes,
    };
    disk_watch_set_owner(box->launcher->disk, box->slot, box->owner_slot);
    int handle = disk_watch_add(box->launcher->disk, &subject, err);
    box->disk_handle = handle < 0 ? -1 : handle;
    return handle;
}

static int attach_network(struct box *box, struct error *err)
{
    const struct sandbox_config *config = &box->plan->config;
    const struct network_request request = {
        .workspace = box->slot,
        .owner = box->owner_slot,
        .netns_fd = box->namespaces.fds[BLANK_NET],
        .id = box->key,
        .names = config->names,
        .egress = config->egress,
        .grants = config->grants,
        .own_grants = config->own_grants,
        .own_port = config->own_port,
    };
    return network_attach(box->launcher->network, &request, &box->network, err);
}

/* The link is made while the child builds the root. No tenant's code runs before both are done,
 * since init starts nothing until it is asked. */
static int launch(struct box *box, struct error *err)
{
    if (copies_use(box->launcher, box->slot, box->key, box->plan->config.copy, err) < 0 ||
        box_make_cgroup(box->launcher, box->owner_slot, &box->workspace_limits, box->key,
                        &box->limits, &box->cgroup, err) < 0 ||
        start_init(box, err) < 0 || watch_disk(box, err) < 0 || attach_network(box, err) < 0)
        return error_code(err);
    return brokers_serve(box, err);
}

void box_launch(struct box *box, struct blank *blank)
{
    struct error err = { 0 };

    box->namespaces = *blank;
    *blank = BLANK_NONE;
    if (launch(box, &err) < 0) {
        box_kill(box, SANDBOX_END_FAILED, &err);
        return;
    }
    process_start_waiting(box);
    drop_plan(box);
    fd_close(&box->namespaces.fds[BLANK_IPC]);
    fd_close(&box->namespaces.fds[BLANK_UTS]);
}

/* Two overlays must not share an upper directory, so a sandbox waits for those that had its key. */
static void queue(struct box *box)
{
    struct launcher *launcher = box->launcher;
    struct box *other = map_get(&launcher->by_key, box->key);
    struct error err;

    if (other)
        box_kill(other, SANDBOX_END_STOPPED, NULL);
    other = box->predecessor = map_get(&launcher->by_key, box->key);
    if (other)
        other->successor = box;
    TAILQ_INSERT_HEAD(&launcher->boxes, box, link);

    if (map_put(&launcher->by_key, box->key, box) < 0 ||
        map_put(&launcher->by_id, MAP_KEY(box->id), box) < 0) {
        (void)error_oom(&err);
        box_kill(box, SANDBOX_END_FAILED, &err);
    } else if (!other) {
        pool_claim(box);
    } else if (other->state == BOX_DEAD) {
        release_schedule(other);
    }
}

void box_create(struct launcher *launcher, uint64_t id, struct sandbox_plan *plan, int command_fd,
                int log_read_fd, int log_write_fd)
{
    const struct sandbox_config *config = &plan->config;
    struct box made = {
        .launcher = launcher,
        .id = id,
        .state = BOX_BLOCKED,
        .slot = config->slot,
        .owner_slot = sandbox_owner_slot(config),
        .limits = config->limits,
        .workspace_limits = config->workspace_limits,
        .stop_signal = config->stop_signal ? config->stop_signal : SIGTERM,
        .plan = plan,
        .command_fd = command_fd,
        .log_write_fd = log_write_fd,
        .log_read_fd = log_read_fd,
        .namespaces = BLANK_NONE,
        .cgroup.fd = -1,
        .disk_handle = -1,
        .init = CHILD_NONE,
    };
    struct box *box = malloc(sizeof *box);
    if (!box) {
        control_tell_ended(launcher, id, SANDBOX_END_FAILED,
                           &(struct error){ ENOMEM, "out of memory" });
        take_down(&made);
        return;
    }
    *box = made;
    str_copy(box->key, sizeof box->key, config->key);
    str_copy(box->note, sizeof box->note, config->note);
    TAILQ_INIT(&box->processes);
    queue(box);
}

void box_tell_disk_usage(struct box *box)
{
    if (box->disk_handle < 0)
        return;
    uint64_t bytes = disk_watch_report(box->launcher->disk, box->disk_handle).used_bytes;
    if (bytes == box->disk_bytes_told)
        return;

    struct msg m = { .type = NOTICE_DISK };
    msg_put_u64(&m, box->id);
    msg_put_u64(&m, bytes);
    control_send(box->launcher, &m);
    box->disk_bytes_told = bytes;
}
