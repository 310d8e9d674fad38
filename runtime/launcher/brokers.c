/* The brokers. A workspace has one for as long as one of its sandboxes has bound secrets.
 *
 * Such a sandbox comes with a table (broker/protocol.h), which is never read here, and gets a
 * socket on which the gateway hands its connections over. Both are kept, as is the socket for the
 * broker's reports, so the broker, the gateway and the manager can each be replaced without the
 * others. */
#include "runtime/launcher/state.h"

#include "base/fd.h"
#include "base/loop.h"
#include "base/str.h"
#include "runtime/command.h"
#include "runtime/supply.h"

#include <inttypes.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>

enum {
    MEMORY_BYTES = 256 * MIB,
    EXIT_MS = 2000,
};

struct broker_process {
    struct service service;
    LIST_ENTRY(broker_process) link;
    uint32_t slot, owner_slot;
    char name[32];
    struct cgroup cgroup;
    LIST_HEAD(, box_table) tables; /* none once it has been dismissed */
    int supply_fd, report_fds[2];
    struct event *supply_room;
};

struct box_table {
    LIST_ENTRY(box_table) link;
    struct box *box;
    struct broker_process *broker; /* NULL until the sandbox is launched */
    int fd;
    int handover_fds[2]; /* the gateway's end, and the broker's */
    struct strv endpoints;
    bool supplied;
};

static struct broker_process *broker_of(struct service *service)
{
    return CONTAINER_OF(service, struct broker_process, service);
}

static int send_table(const struct box_table *table)
{
    AUTO_MSG struct msg m = { .type = SUPPLY_TABLE };
    struct stat st;

    if (fstat(table->fd, &st) < 0)
        return -errno;
    msg_put_u64(&m, table->box->id);
    msg_put_str(&m, table->box->key);
    msg_put_u64(&m, (uint64_t)st.st_size);
    protocol_lend_fd(&m, table->fd);
    protocol_lend_fd(&m, table->handover_fds[1]);
    return msg_send(table->broker->supply_fd, &m);
}

/* Nothing is queued, so a broker that does not read costs us nothing. */
static void supply(struct broker_process *broker)
{
    struct box_table *table;

    LIST_FOREACH(table, &broker->tables, link) {
        if (table->supplied || broker->supply_fd < 0)
            continue;

        const int r = send_table(table);
        table->supplied = r == 0;
        if (r == 0)
            continue;
        if (r != -EAGAIN || event_add(broker->supply_room, NULL) < 0)
            child_signal(&broker->service.child, SIGKILL); /* its successor gets them all */
        return;
    }
}

static void on_supply_room(UNUSED int fd, UNUSED short what, void *broker)
{
    supply(broker);
}

static void close_supply(struct service *service)
{
    event_clear(&broker_of(service)->supply_room);
    fd_close(&broker_of(service)->supply_fd);
}

/* Each broker gets a file of its own, since reading moves its position. */
static int pack_authorities(const struct launcher *launcher, struct error *err)
{
    const char *text = network_authorities(launcher->network);

    AUTO_CLOSE int fd = memfd_open("authorities", false, err);
    if (fd < 0)
        return fd;
    if (pwrite(fd, text, strlen(text), 0) != (ssize_t)strlen(text))
        return error_say(err, ENOSPC, "cannot write a memory file");
    return memfd_seal(fd, err) < 0 ? error_code(err) : take_fd(&fd);
}

static int start_broker(struct service *service, struct error *err)
{
    static const char *const passed[] = { "OPENSSL_CONF", SANITIZER_VARIABLES, NULL };
    struct broker_process *broker = broker_of(service);
    struct launcher *launcher = service->launcher;
    AUTO_STRV struct strv env = { 0 };
    struct box_table *table;
    int pair[2];

    if (peers_pass_variables(&env, passed) < 0)
        return error_oom(err);
    AUTO_CLOSE int authorities_fd = pack_authorities(launcher, err);
    if (authorities_fd < 0 || msg_socketpair(pair, err) < 0)
        return error_code(err);
    AUTO_CLOSE int theirs = pair[1];
    broker->supply_fd = pair[0];
    if (shutdown(pair[0], SHUT_RD) < 0 || fd_set_nonblock(pair[0], true) < 0)
        return error_set(err, errno, "prepare a socket");
    if (!(broker->supply_room =
              event_new(launcher->base, pair[0], EV_WRITE, on_supply_room, broker)))
        return error_oom(err);

    const int fds[] = {
        [STDIN_FILENO] = launcher->null_fd,
        [STDOUT_FILENO] = launcher->null_fd,
        [STDERR_FILENO] = peers_tenant_stderr(launcher),
        [SUPPLY_FD] = theirs,
        [BROKER_FD_REPORT] = broker->report_fds[1],
        [BROKER_FD_AUTHORITIES] = authorities_fd,
        launcher->config->broker_fd,
    };
    const struct program program = {
        .name = "bulkhead-broker",
        .fds = fds,
        .fd_count = ARRAY_LEN(fds),
        .env = env.items ?: (char *[]){ NULL },
        .id = USERNS_BROKER_ID,
        .group = USERNS_BROKER_ID,
    };
    if (service_spawn(service, &program, err) < 0)
        return error_code(err);

    LIST_FOREACH(table, &broker->tables, link)
        table->supplied = false;
    supply(broker);
    return 0;
}

static void free_broker(struct service *service)
{
    struct broker_process *broker = broker_of(service);

    service_done(service);
    cgroup_remove(&service->launcher->cgroups, &broker->cgroup);
    fd_close(&broker->report_fds[0]);
    fd_close(&broker->report_fds[1]);
    LIST_REMOVE(broker, link);
    free(broker);
}

static void tell_manager(const struct broker_process *broker)
{
    struct msg m = { .type = NOTICE_BROKER };

    msg_put_u32(&m, broker->slot);
    msg_put_u32(&m, broker->owner_slot);
    protocol_lend_fd(&m, broker->report_fds[0]);
    control_send(broker->service.launcher, &m);
}

void brokers_join_manager(struct launcher *launcher)
{
    const struct broker_process *broker;

    LIST_FOREACH(broker, &launcher->brokers, link)
        tell_manager(broker);
}

/* A new one stays in the list after a failure too, until its only table is dropped. */
static int join_broker(struct box_table *table, struct error *err)
{
    const struct sandbox_limits own = { .memory_bytes = MEMORY_BYTES };
    const struct box *box = table->box;
    struct launcher *launcher = box->launcher;
    struct broker_process *broker;
    char group[32];

    LIST_FOREACH(broker, &launcher->brokers, link)
        if (broker->slot == box->slot && !LIST_EMPTY(&broker->tables))
            break;
    if ((table->broker = broker)) {
        LIST_INSERT_HEAD(&broker->tables, table, link);
        return 0;
    }

    if (!(broker = table->broker = malloc(sizeof *broker)))
        return error_oom(err);
    *broker = (struct broker_process){
        .service = { .launcher = launcher, .child = CHILD_NONE },
        .slot = box->slot,
        .owner_slot = box->owner_slot,
        .cgroup.fd = -1,
        .supply_fd = -1,
        .report_fds = { -1, -1 },
    };
    LIST_INSERT_HEAD(&launcher->brokers, broker, link);
    LIST_INSERT_HEAD(&broker->tables, table, link);
    snprintf(broker->name, sizeof broker->name, "broker of slot %u", box->slot);
    snprintf(group, sizeof group, "broker.%" PRIu64, ++launcher->peers.workers_started);

    const struct service kind = {
        .name = broker->name,
        .start = start_broker,
        .ended = close_supply,
        .cgroup = &broker->cgroup,
    };
    if (msg_socketpair(broker->report_fds, err) < 0 ||
        box_make_cgroup(launcher, box->owner_slot, &box->workspace_limits, group, &own,
                        &broker->cgroup, err) < 0 ||
        service_add(launcher, &broker->service, &kind, err) < 0)
        return error_code(err);
    tell_manager(broker);
    return 0;
}

int brokers_serve(struct box *box, struct error *err)
{
    struct box_table *table = box->table;

    if (!table || !box->network)
        return 0;
    if (!table->broker && join_broker(table, err) < 0)
        return error_code(err);
    supply(table->broker);
    network_set_bound(box->network, &table->endpoints, table->handover_fds[0]);
    return 0;
}

static int add_table(struct box *box, struct error *err)
{
    struct box_table *table = box->table = malloc(sizeof *table);

    if (!table)
        return error_oom(err);
    *table = (struct box_table){ .box = box, .fd = -1, .handover_fds = { -1, -1 } };
    if (msg_socketpair(table->handover_fds, err) < 0)
        return error_code(err);
    if (shutdown(table->handover_fds[0], SHUT_RD) < 0 ||
        fd_set_nonblock(table->handover_fds[0], true) < 0 ||
        fd_set_nonblock(table->handover_fds[1], true) < 0)
        return error_set(err, errno, "prepare a socket");
    return 0;
}

int brokers_bind(struct box *box, struct msg *m, struct error *err)
{
    AUTO_STRV struct strv endpoints = { 0 };

    msg_get_strv(m, &endpoints);
    AUTO_CLOSE int fd = msg_get_fd(m);
    if (msg_end(m) < 0)
        return error_say(err, EBADMSG, "the launcher got a malformed table, or is out of fds");
    if (!box->table && add_table(box, err) < 0)
        return error_code(err);

    struct box_table *table = box->table;
    fd_close(&table->fd);
    table->fd = take_fd(&fd);
    table->supplied = false;
    strv_done(&table->endpoints);
    table->endpoints = endpoints;
    endpoints = (struct strv){ 0 };
    return brokers_serve(box, err);
}

void brokers_forget(struct box *box)
{
    AUTO_FREE struct box_table *table = take_ptr(box->table);

    if (!table)
        return;
    shutdown(table->handover_fds[0], SHUT_RDWR);
    fd_close(&table->handover_fds[0]);
    fd_close(&table->handover_fds[1]);
    fd_close(&table->fd);
    strv_done(&table->endpoints);

    struct broker_process *broker = table->broker;
    if (!broker)
        return;
    LIST_REMOVE(table, link);
    if (!LIST_EMPTY(&broker->tables))
        return;
    close_supply(&broker->service);
    service_dismiss(&broker->service, EXIT_MS, free_broker);
}

void brokers_done(struct launcher *launcher)
{
    const uint64_t deadline_ms = clock_now_ms() + EXIT_MS;

    for (struct broker_process *broker = LIST_FIRST(&launcher->brokers), *next; broker;
         broker = next) {
        next = LIST_NEXT(broker, link);
        peers_await_exit(&broker->service.child, deadline_ms);
        free_broker(&broker->service);
    }
}
