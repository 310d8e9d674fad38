/* The messages between the manager and the launcher (base/msg.h), with their fields in order.
 *
 * The manager picks the ids of sandboxes, processes and requests, so it never waits for one. An id
 * that the receiver does not know is no error: the other side may not have heard of an end yet.
 * Both sides are one build, so there is no version. */
#pragma once

#include "base/msg.h"
#include "runtime/sandbox_config.h"

/* From the manager. Those with a request id are answered by NOTICE_REPLY. */
enum request_type {
    REQUEST_READY = 1,
    REQUEST_PONG,
    REQUEST_CREATE,       /* sandbox, config; fds: command, both ends of the log */
    REQUEST_STOP,         /* sandbox, timeout_ms */
    REQUEST_FREEZE,       /* sandbox, whether its memory may go to swap */
    REQUEST_THAW,         /* sandbox */
    REQUEST_SPAWN,        /* sandbox, process, stdio, has_command; fds: see stdio_pipe_count() */
    REQUEST_CLOSE_STDIN,  /* sandbox, process */
    REQUEST_STOP_PROCESS, /* sandbox, process, eof_ms, signal_ms */
    REQUEST_SIGNAL,       /* sandbox, process, signal */
    REQUEST_SOCKET,       /* request, sandbox, family */
    REQUEST_DELETE,       /* request, enum delete_kind, slot, key or volume name */
    REQUEST_LOGINS,       /* fd: the socket to send the account's registry logins on */
    REQUEST_LIMIT,        /* request, slot, limits */
    REQUEST_GRANT,        /* request, slot, grants */
    REQUEST_AMEND,        /* request, sandbox, limits, its own egress policy or "" */
    REQUEST_WORKER,       /* workspace, slot, its limits, the worker's own memory */
    REQUEST_KILL,         /* pid of a front or a worker */
    REQUEST_BIND,         /* sandbox, slot, strv of HOST:PORT; fd: its broker's table */
    REQUEST_SYNC,         /* request: answered once all before it is done */
    REQUEST_SURVEY,       /* request, slots as for disk_survey(); the reply has its fd */
    REQUEST_ARCHIVE,      /* request, slot, restoring; fds: see runtime/archiver.h */
    REQUEST_OWNER,        /* slot of a person's sandbox, that of the workspace that pays for it */
    REQUEST_TYPE_END,
};

enum delete_kind {
    DELETE_INSTANCE,
    DELETE_VOLUME,
    DELETE_WORKSPACE,
};

/* From the launcher. A new manager first gets NOTICE_HOST, then what runs, then NOTICE_LISTED. */
enum notice_type {
    NOTICE_HOST = 1, /* single_user, controllers, slots, first uid, has own authorities */
    NOTICE_SANDBOX,  /* sandbox, key, note, status; fd: log, then the status's */
    NOTICE_PROCESS,  /* sandbox, process, has_stdin, has_stdout; those fds */
    NOTICE_LISTED,
    NOTICE_STARTED, /* sandbox, status: pid, address, started_ms, pooled, has_table,
                     * has_cgroup; that fd */
    NOTICE_EXITED,  /* sandbox, process, wait status */
    NOTICE_ENDED,   /* sandbox, enum sandbox_end, error */
    NOTICE_DISK,    /* sandbox, bytes */
    NOTICE_POOL,    /* blank sandboxes ready */
    NOTICE_REPLY,   /* request, error, has_fd; that fd */
    NOTICE_PING,
    NOTICE_FRONT,        /* pid; fd: a trunk to it */
    NOTICE_WORKER,       /* workspace, slot, pid; fd: a trunk to it */
    NOTICE_WORKER_ENDED, /* workspace, error */
    NOTICE_BROKER,       /* slot, its owner's; fd: its reports */
};

/* A spawn carries the process's end of this many pipes, from stdin on. Then come the manager's
 * ends if it is SANDBOX_STDIO_PIPES, for the launcher to keep, and then the command if any. */
static inline unsigned stdio_pipe_count(enum sandbox_stdio stdio)
{
    if (stdio == SANDBOX_STDIO_LOG)
        return 0;
    return stdio == SANDBOX_STDIO_PIPES ? 2 : 3;
}

/* A decoded configuration, with the memory that it points into. */
struct sandbox_plan {
    struct sandbox_config config;
    struct buf text;
    char *later_egress, *later_own_egress;
    const char *names[SANDBOX_NAMES_MAX + 1];
    const char *layers[SANDBOX_LAYERS_MAX + 1];
    struct sandbox_mount mounts[SANDBOX_MOUNTS_MAX];
    struct sandbox_volume volumes[SANDBOX_MOUNTS_MAX];
    uint16_t host_ports[NETWORK_HOST_PORTS_MAX];
};

void protocol_put_config(struct msg *m, const struct sandbox_config *config);

/* Reads the last field of a message, whose fds have been taken, and takes over its body.
 * The configuration has passed sandbox_config_check(). */
MUST_USE int protocol_get_plan(struct msg *m, struct sandbox_plan **ret_plan, struct error *err);
void sandbox_plan_free(struct sandbox_plan *plan);
MUST_USE int sandbox_plan_set_grants(struct sandbox_plan *plan,
                                     const struct network_grants *grants);

void protocol_put_limits(struct msg *m, const struct sandbox_limits *limits);
struct sandbox_limits protocol_get_limits(struct msg *m);

void protocol_put_grants(struct msg *m, const struct network_grants *grants);
/* The result points into the message and into `ports`. */
struct network_grants protocol_get_grants(struct msg *m, uint16_t ports[NETWORK_HOST_PORTS_MAX]);

/* Adds a copy of an fd that the caller keeps. */
void protocol_lend_fd(struct msg *m, int fd);

/* A flag, and an fd if it is set: -1 travels too. The first keeps the caller's fd open. */
void protocol_lend_optional_fd(struct msg *m, int fd);
int protocol_get_optional_fd(struct msg *m);
