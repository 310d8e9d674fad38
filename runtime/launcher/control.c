/* The manager parses what tenants send, so each of its requests is checked as if a tenant had. */
#include "runtime/launcher/state.h"

#include "base/channel.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/str.h"
#include "netns/enter.h"
#include "runtime/disk.h"

#include <signal.h>
#include <sys/socket.h>

void control_send(struct launcher *launcher, struct msg *m)
{
    int r = launcher->control ? channel_send(launcher->control, m) : 0;

    msg_done(m);
    /* A manager that has missed a notice would wait for ever. Its successor is told everything. */
    if (r < 0) {
        log_error("cannot reach the manager (%s); replacing it", strerror(-r));
        child_signal(&launcher->manager.child, SIGKILL);
    }
}

void control_reply(struct launcher *launcher, uint64_t request, const struct error *err, int fd)
{
    struct msg m = { .type = NOTICE_REPLY };

    msg_put_u64(&m, request);
    msg_put_error(&m, err);
    msg_put_u32(&m, fd >= 0);
    if (fd >= 0)
        msg_put_fd(&m, fd);
    control_send(launcher, &m);
}

static void put_status(struct msg *m, const struct box *box)
{
    msg_put_u32(m, (uint32_t)box->init.pid);
    msg_put_u32(m, network_link_address(box->network));
    msg_put_u64(m, box->started_ms);
    msg_put_u32(m, box->pooled);
    msg_put_u32(m, box->table != NULL);
    protocol_lend_optional_fd(m, box->cgroup.fd);
}

void control_tell_started(const struct box *box)
{
    struct msg m = { .type = NOTICE_STARTED };

    msg_put_u64(&m, box->id);
    put_status(&m, box);
    control_send(box->launcher, &m);
}

void control_tell_ended(struct launcher *launcher, uint64_t id, enum sandbox_end end,
                        const struct error *why)
{
    struct msg m = { .type = NOTICE_ENDED };

    msg_put_u64(&m, id);
    msg_put_u32(&m, end);
    msg_put_error(&m, why);
    control_send(launcher, &m);
}

static void handle_ready(struct launcher *launcher, UNUSED struct msg *m)
{
    service_manager_is_ready(launcher);
}

static void handle_pong(struct launcher *launcher, UNUSED struct msg *m)
{
    launcher->pings_unanswered = 0;
}

static void handle_create(struct launcher *launcher, struct msg *m)
{
    uint64_t id = msg_get_u64(m);
    AUTO_CLOSE int command_fd = msg_get_fd(m);
    AUTO_CLOSE int log_read_fd = msg_get_fd(m);
    AUTO_CLOSE int log_write_fd = msg_get_fd(m);
    struct sandbox_plan *plan = NULL;
    struct error err;

    if (protocol_get_plan(m, &plan, &err) < 0)
        control_tell_ended(launcher, id, SANDBOX_END_FAILED, &err);
    else
        box_create(launcher, id, plan, take_fd(&command_fd), take_fd(&log_read_fd),
                   take_fd(&log_write_fd));
}

static void handle_stop(struct launcher *launcher, struct msg *m)
{
    struct box *box = box_find(launcher, msg_get_u64(m));

    if (box)
        box_stop(box, msg_get_u32(m));
}

static void handle_doze(struct launcher *launcher, struct msg *m)
{
    struct box *box = box_find(launcher, msg_get_u64(m));

    if (box && m->type == REQUEST_FREEZE)
        doze_freeze(box, msg_get_u32(m));
    else if (box)
        doze_thaw(box);
}

static void handle_spawn(struct launcher *launcher, struct msg *m)
{
    struct box *box = box_find(launcher, msg_get_u64(m));

    if (box)
        process_spawn(box, m);
}

static void handle_process(struct launcher *launcher, struct msg *m)
{
    struct box *box = box_find(launcher, msg_get_u64(m));
    struct process *process = box ? process_find(box, msg_get_u64(m)) : NULL;

    if (!process)
        return;
    if (m->type == REQUEST_CLOSE_STDIN) {
        fd_close(&process->stdin_fd);
    } else if (m->type == REQUEST_SIGNAL) {
        process_signal(process, (int)msg_get_u32(m));
    } else {
        unsigned eof_ms = msg_get_u32(m);
        process_stop(process, eof_ms, msg_get_u32(m));
    }
}

static void handle_socket(struct launcher *launcher, struct msg *m)
{
    uint64_t request = msg_get_u64(m);
    const struct box *box = box_find(launcher, msg_get_u64(m));
    struct netns_socket wanted = { .domain = (int)msg_get_u32(m),
                                   .type = SOCK_STREAM | SOCK_NONBLOCK };
    struct error err;
    int r;

    if (wanted.domain != AF_INET && wanted.domain != AF_INET6)
        r = error_set(&err, EAFNOSUPPORT, "make a socket in the sandbox");
    else if (!box || box->state != BOX_ALIVE)
        r = error_say(&err, ESRCH, "the sandbox is not running");
    else
        r = netns_make_sockets(box->namespaces.fds[BLANK_NET], &wanted, 1, &err);
    control_reply(launcher, request, r < 0 ? &err : NULL, r < 0 ? -1 : wanted.fd);
}

/* Answers a request that does not parse, and returns whether it was one. */
static bool refuse_malformed(struct launcher *launcher, uint64_t request, const struct msg *m)
{
    static const struct error malformed = { EBADMSG, "the launcher got a malformed request" };

    if (msg_end(m) < 0)
        control_reply(launcher, request, &malformed, -1);
    return msg_end(m) < 0;
}

static void handle_delete(struct launcher *launcher, struct msg *m)
{
    uint64_t request = msg_get_u64(m);
    uint32_t kind = msg_get_u32(m);
    uint32_t slot = msg_get_u32(m);
    const char *name = msg_get_str(m);

    if (refuse_malformed(launcher, request, m))
        return;
    if (kind == DELETE_WORKSPACE) {
        peers_dismiss_worker(launcher, slot);
        disk_watch_set_owner(launcher->disk, slot, slot);
    }
    trash_delete(launcher, request, kind, slot, name);
}

static void handle_owner(struct launcher *launcher, struct msg *m)
{
    uint32_t slot = msg_get_u32(m), owner_slot = msg_get_u32(m);

    if (msg_end(m) == 0)
        disk_watch_set_owner(launcher->disk, slot, owner_slot);
}

static void handle_limit(struct launcher *launcher, struct msg *m)
{
    uint64_t request = msg_get_u64(m);
    uint32_t slot = msg_get_u32(m);
    const struct sandbox_limits limits = protocol_get_limits(m);
    struct error err;

    if (refuse_malformed(launcher, request, m))
        return;
    int r = box_limit_workspace(launcher, slot, &limits, &err);
    control_reply(launcher, request, r < 0 ? &err : NULL, -1);
}

static void handle_amend(struct launcher *launcher, struct msg *m)
{
    uint64_t request = msg_get_u64(m);
    struct box *box = box_find(launcher, msg_get_u64(m));
    const struct sandbox_limits limits = protocol_get_limits(m);
    const char *egress = msg_get_str(m);
    struct error err;

    if (refuse_malformed(launcher, request, m))
        return;
    /* It must not go on under the old terms. Its successor starts under the new. */
    if (box && box_amend(box, &limits, *egress ? egress : NULL, &err) < 0)
        box_kill(box, SANDBOX_END_FAILED, &err);
    control_reply(launcher, request, NULL, -1);
}

static void handle_bind(struct launcher *launcher, struct msg *m)
{
    struct box *box = box_find(launcher, msg_get_u64(m));
    uint32_t slot = msg_get_u32(m);
    struct error err;

    /* An instance may have moved to another workspace while its last sandbox stops. */
    if (box && box->slot == slot && brokers_bind(box, m, &err) < 0)
        box_kill(box, SANDBOX_END_FAILED, &err);
}

static void handle_sync(struct launcher *launcher, struct msg *m)
{
    control_reply(launcher, msg_get_u64(m), NULL, -1);
}

static void handle_grant(struct launcher *launcher, struct msg *m)
{
    static const struct error changed = { EAGAIN,
                                          "its workspace's grants changed while it waited" };
    uint16_t ports[NETWORK_HOST_PORTS_MAX];
    uint64_t request = msg_get_u64(m);
    uint32_t slot = msg_get_u32(m);
    const struct network_grants grants = protocol_get_grants(m, ports);
    struct box *box, *next;
    struct error err;

    if (refuse_malformed(launcher, request, m))
        return;
    /* A plan that waits would bring the old grants back. */
    TAILQ_FOREACH_SAFE(box, &launcher->boxes, link, next)
        if (box->owner_slot == slot && box->state < BOX_ALIVE && !box->plan->config.own_grants &&
            sandbox_plan_set_grants(box->plan, &grants) < 0)
            box_kill(box, SANDBOX_END_FAILED, &changed);
    /* A person's sandbox has a network of its own. */
    TAILQ_FOREACH_SAFE(box, &launcher->boxes, link, next)
        if (box->owner_slot == slot && box->slot != slot &&
            network_set_grants(launcher->network, box->slot, &grants, &err) < 0)
            box_kill(box, SANDBOX_END_FAILED, &err);
    int r = network_set_grants(launcher->network, slot, &grants, &err);
    control_reply(launcher, request, r < 0 ? &err : NULL, -1);
}

static void handle_worker(struct launcher *launcher, struct msg *m)
{
    const char *workspace = msg_get_str(m);
    uint32_t slot = msg_get_u32(m);
    const struct sandbox_limits total = protocol_get_limits(m);
    uint64_t memory_bytes = msg_get_u64(m);

    if (msg_end(m) == 0)
        peers_start_worker(launcher, workspace, slot, &total, memory_bytes);
}

static void handle_kill(struct launcher *launcher, struct msg *m)
{
    peers_kill(launcher, (pid_t)msg_get_u32(m));
}

static void receive(void *userdata, struct msg *m)
{
    static void (*const handlers[REQUEST_TYPE_END])(struct launcher *, struct msg *) = {
        [REQUEST_READY] = handle_ready,
        [REQUEST_PONG] = handle_pong,
        [REQUEST_CREATE] = handle_create,
        [REQUEST_STOP] = handle_stop,
        [REQUEST_SPAWN] = handle_spawn,
        [REQUEST_CLOSE_STDIN] = handle_process,
        [REQUEST_STOP_PROCESS] = handle_process,
        [REQUEST_SIGNAL] = handle_process,
        [REQUEST_SOCKET] = handle_socket,
        [REQUEST_DELETE] = handle_delete,
        [REQUEST_LIMIT] = handle_limit,
        [REQUEST_GRANT] = handle_grant,
        [REQUEST_AMEND] = handle_amend,
        [REQUEST_LOGINS] = logins_send,
        [REQUEST_WORKER] = handle_worker,
        [REQUEST_KILL] = handle_kill,
        [REQUEST_FREEZE] = handle_doze,
        [REQUEST_THAW] = handle_doze,
        [REQUEST_BIND] = handle_bind,
        [REQUEST_SYNC] = handle_sync,
        [REQUEST_SURVEY] = survey_start,
        [REQUEST_ARCHIVE] = archiver_start,
        [REQUEST_OWNER] = handle_owner,
    };
    struct launcher *launcher = userdata;

    if (!m)
        return;
    if (m->type < ARRAY_LEN(handlers) && handlers[m->type]) {
        handlers[m->type](launcher, m);
        return;
    }
    log_error("the manager sent a message of type %u, which is no request; replacing it", m->type);
    child_signal(&launcher->manager.child, SIGKILL);
}

static void tell_host(struct launcher *launcher)
{
    const struct userns *userns = &launcher->userns;
    struct msg m = { .type = NOTICE_HOST };

    msg_put_u32(&m, userns->single_user);
    msg_put_u32(&m, launcher->cgroups.controllers);
    msg_put_u32(&m, userns_slot_count(userns));
    msg_put_u32(&m, userns_host_uid(userns, USERNS_FIRST_WORKSPACE_ID));
    msg_put_u32(&m, network_has_own_authorities(launcher->network));
    control_send(launcher, &m);
}

static void tell_box(struct box *box)
{
    struct msg m = { .type = NOTICE_SANDBOX };
    const struct process *process;

    msg_put_u64(&m, box->id);
    msg_put_str(&m, box->key);
    msg_put_str(&m, box->note);
    protocol_lend_fd(&m, box->log_read_fd);
    put_status(&m, box);
    control_send(box->launcher, &m);
    box->disk_bytes_told = 0;

    TAILQ_FOREACH(process, &box->processes, link) {
        if (process->stopping)
            continue;
        m.type = NOTICE_PROCESS;
        msg_put_u64(&m, box->id);
        msg_put_u64(&m, process->id);
        protocol_lend_optional_fd(&m, process->stdin_fd);
        protocol_lend_optional_fd(&m, process->stdout_fd);
        control_send(box->launcher, &m);
    }
}

int control_open(struct launcher *launcher, int fd, struct error *err)
{
    struct box *box;

    if (channel_new(launcher->base, fd, receive, launcher, &launcher->control, err) < 0)
        return error_code(err);
    tell_host(launcher);
    TAILQ_FOREACH(box, &launcher->boxes, link)
        if (box->state == BOX_ALIVE && !box->killed && !box->stopping)
            tell_box(box);
    control_send(launcher, &(struct msg){ .type = NOTICE_LISTED });
    pool_tell(launcher);
    peers_join_manager(launcher);
    brokers_join_manager(launcher);
    return 0;
}

/* Only what has started can be handed to the next manager, which expects it to answer. */
void control_close(struct launcher *launcher)
{
    struct box *box, *next_box;
    struct process *process;

    if (!launcher->control)
        return;
    channel_drain(launcher->control);
    channel_free(take_ptr(launcher->control));

    TAILQ_FOREACH_SAFE(box, &launcher->boxes, link, next_box) {
        if (!box->started_ms) {
            box_kill(box, SANDBOX_END_STOPPED, NULL);
            continue;
        }
        doze_thaw(box);
        TAILQ_FOREACH(process, &box->processes, link)
            if (process->stdio == SANDBOX_STDIO_EXEC)
                process_stop(process, 0, 0);
    }
}
