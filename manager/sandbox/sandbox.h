/* Sandboxes, as the manager sees them: its client of the launcher.
 *
 *     sandbox_create()   ask for a sandbox and its first server; `started` or `ended` follows
 *     sandbox_spawn()    one more process in it
 *     sandbox_stop()     ask it to end; `ended` follows
 *     sandbox_free()     forget it
 *
 * Nothing here blocks or waits for the launcher. Callbacks come from the event loop, never from
 * inside a call made here, and may call anything here, sandbox_free() included. The launcher owns
 * the sandboxes and a copy of each pipe, so they outlive this process: see sandbox_adopt(). */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/error.h"
#include "base/strv.h"
#include "runtime/archiver.h"
#include "runtime/sandbox_config.h"

struct manager;
struct sandbox;
struct sandbox_process;
struct sandbox_request;

/* Learns what an earlier manager left running. Start it before anything that has a sandbox, and
 * stop it after. If the launcher dies, so does this process. */
MUST_USE int sandbox_client_start(struct manager *manager, struct error *err);
void sandbox_client_stop(struct manager *manager);

/* Call once, when requests are being served. Kills every sandbox that was not adopted, and tells
 * the launcher (which tells systemd) that this manager is up. */
void sandbox_client_ready(struct manager *manager);

struct sandbox_host {
    bool single_user;
    unsigned controllers; /* the CGROUP_* limits that are enforced (cgroup/cgroup.h) */
    gid_t image_gid;      /* as this process sees it */
    uint32_t slot_count;  /* slots 0 to slot_count - 1 have a uid */
    uid_t first_host_uid; /* slot 0's uid on the host; in single-user mode, every slot's */
};
const struct sandbox_host *sandbox_host(const struct manager *manager);

/* ---- Sandboxes ---- */

struct sandbox_hooks {
    /* The first process has been executed. Not called for an adopted sandbox. */
    void (*started)(void *userdata);
    /* A process that has no callback of its own has exited; the sandbox stays. May be NULL. */
    void (*exited)(void *userdata, struct sandbox_process *process, int wait_status);
    /* No process is left, and no other callback follows, not even for the processes. `why` is fit
     * for the tenant, and names the cause and the fix. What remains of the log can be read. */
    void (*ended)(void *userdata, enum sandbox_end end, const struct error *why);
};

/* Starts a sandbox that runs `command`, which it remembers for sandbox_spawn(). HOME, PATH,
 * USER and HOSTNAME are added to an environment that lacks them. On the host base the command's
 * toolchain is added (runtime/toolchain.h). The files of an earlier sandbox with this key are kept;
 * if that one still runs it is killed first. Only `hooks` must outlive the call. */
MUST_USE int sandbox_create(struct manager *manager, const struct sandbox_config *config,
                            const struct sandbox_command *command, enum sandbox_stdio stdio,
                            const struct sandbox_hooks *hooks, void *userdata,
                            struct sandbox **ret_sandbox, struct error *err);

/* Takes over the running sandbox with this key, or returns NULL. Valid until
 * sandbox_client_ready(). Processes that exited meanwhile are not listed; there may be none. */
struct sandbox *sandbox_adopt(struct manager *manager, const char *key,
                              const struct sandbox_hooks *hooks, void *userdata);

/* Closes every stdin, sends each process the stop signal, and ends the sandbox when all have
 * exited or timeout_ms has passed; 0 kills at once. May be called again with a shorter time. */
void sandbox_stop(struct sandbox *sandbox, unsigned timeout_ms);

/* A frozen sandbox runs nothing, and loses what memory can be reclaimed. Anything that needs its
 * processes thaws it, as does the end of this manager. Only a started one in a cgroup can be. */
bool sandbox_can_freeze(const struct sandbox *sandbox);
void sandbox_freeze(struct sandbox *sandbox, bool swap);
void sandbox_thaw(struct sandbox *sandbox);

/* Both free the sandbox and its processes, close their fds and cancel their callbacks. The first
 * kills what still runs; the second leaves it for the next manager. Both accept NULL. */
void sandbox_free(struct sandbox *sandbox);
void sandbox_leave(struct sandbox *sandbox);

/* The non-blocking read end of the pipe that takes all its servers' stderr. Borrowed. It must be
 * drained at all times, and reaches its end only after the sandbox has. */
int sandbox_log_fd(const struct sandbox *sandbox);

/* Never 0, and the same for every manager. */
uint64_t sandbox_id(const struct sandbox *sandbox);

struct sandbox_info {
    const char *note;    /* as configured; "" for none */
    pid_t pid;           /* of its init, on the host; for display only; 0 until started */
    uint32_t address;    /* on its workspace's network, in host byte order; 0 until started */
    uint64_t started_ms; /* since the epoch */
    bool pooled;         /* it came from the warm pool */
    bool has_table;      /* it was created with one */
};
const struct sandbox_info *sandbox_info(const struct sandbox *sandbox);

struct sandbox_usage {
    bool has_memory, has_cpu, has_pids; /* false where this host cannot tell */
    uint64_t memory_bytes;              /* without reclaimable cache, where that is known */
    uint64_t cpu_us, throttled_us;
    uint64_t pids;
    uint64_t disk_bytes; /* at the last measurement */
};
/* Reads a few small kernel files. */
void sandbox_read_usage(const struct sandbox *sandbox, struct sandbox_usage *ret_usage);

/* Whether a cgroup's limit has denied it a process or a thread. False once it has ended. */
bool sandbox_forks_refused(const struct sandbox *sandbox);

/* The first few TCP ports that are listened on inside it. None where the host hides them. */
struct sandbox_ports {
    size_t count;
    uint16_t ports[256];
};
void sandbox_read_ports(const struct sandbox *sandbox, struct sandbox_ports *ret_ports);

/* What its workspace's broker is to do for it. Start from { .fd = -1 }. */
struct sandbox_table {
    int fd;                /* a sealed memory file (broker/protocol.h) */
    struct strv endpoints; /* HOST:PORT: the connections that go to the broker */
};
void sandbox_table_done(struct sandbox_table *table);

/* For a sandbox that has one. Does nothing unless it is in that slot. */
MUST_USE int sandbox_replace_table(struct sandbox *sandbox, uint32_t slot,
                                   const struct sandbox_table *table, struct error *err);

/* ---- Processes ---- */

/* Starts one more process: another server if `command` is NULL, or else that command, with its
 * environment laid over the server's. Its pipes can be used at once. The sandbox owns the process,
 * and frees it when its exit has been reported. A program that cannot be executed says why on its
 * stderr and exits with status 127 or 126, as in a shell. */
MUST_USE int sandbox_spawn(struct sandbox *sandbox, const struct sandbox_command *command,
                           enum sandbox_stdio stdio, struct sandbox_process **ret_process,
                           struct error *err);

/* The same for another stdio server, under an id of the caller's that is not in use. */
MUST_USE int sandbox_spawn_server(struct sandbox *sandbox, uint64_t id,
                                  struct sandbox_process **ret_process, struct error *err);
struct sandbox_process *sandbox_find_process(struct sandbox *sandbox, uint64_t id);

/* Lists the servers, oldest first: pass NULL for the first. Skips SANDBOX_STDIO_EXEC processes and
 * those that were told to stop. */
struct sandbox_process *sandbox_next_process(struct sandbox *sandbox,
                                             struct sandbox_process *after);

/* Called once the process and all its descendants are gone (the rest are killed when it exits).
 * Its last output can still be read here; on return the process is freed and its fds are closed. */
typedef void sandbox_exit_fn(void *userdata, struct sandbox_process *process, int wait_status);
/* NULL goes back to the sandbox's `exited` hook, which is not told about a process that was asked
 * to stop or that has SANDBOX_STDIO_EXEC. */
void sandbox_process_on_exit(struct sandbox_process *process, sandbox_exit_fn *exited,
                             void *userdata);

/* Our non-blocking ends of its pipes, or -1. Borrowed: remove your events before they close. */
int sandbox_process_stdin(const struct sandbox_process *process);
int sandbox_process_stdout(const struct sandbox_process *process);
int sandbox_process_stderr(const struct sandbox_process *process);

/* Never 0, and the same for every manager. Our own choices never recur, even after a reboot. */
uint64_t sandbox_process_id(const struct sandbox_process *process);
/* Whether an earlier manager started it, so that its pipes may be in the middle of a line. */
bool sandbox_process_inherited(const struct sandbox_process *process);

/* Closes our copy of stdin and the launcher's, so that the process reads its end. */
void sandbox_process_close_stdin(struct sandbox_process *process);

/* Closes stdin; after eof_ms sends the stop signal to its process group; after signal_ms more
 * kills its whole tree. The launcher sees this through, even if this manager goes. */
void sandbox_process_stop(struct sandbox_process *process, unsigned eof_ms, unsigned signal_ms);

/* Sends a signal to its process group. SIGKILL ends its whole tree. */
void sandbox_process_signal(struct sandbox_process *process, int signal_number);

/* ---- Fronts and workers ---- */

/* Each `fd` is a trunk to that process, which the callee owns. Set all before the loop runs. */
struct sandbox_peer_hooks {
    void (*front)(struct manager *manager, pid_t pid, int fd);
    void (*worker)(struct manager *manager, const char *workspace, uint32_t slot, pid_t pid,
                   int fd);

    /* `why` is NULL if it left of its own accord, and else reads like "was killed". */
    void (*worker_ended)(struct manager *manager, const char *workspace, const struct error *why);

    /* This one is a socket that brings its reports, or -1. */
    void (*broker)(struct manager *manager, uint32_t slot, uint32_t owner_slot, int fd);
};

struct sandbox_peer_hooks *sandbox_peer_hooks(struct manager *manager);

/* Leads to `worker`, or to `worker_ended`. */
void sandbox_start_worker(struct manager *manager, const char *workspace, uint32_t slot,
                          const struct sandbox_limits *total, uint64_t memory_bytes);
void sandbox_kill_peer(struct manager *manager, pid_t pid);

/* ---- Requests ----
 * Each calls `done` exactly once unless it returns an error or is cancelled. `done` and
 * `ret_request` may be NULL. err is NULL on success. */

typedef void sandbox_done_fn(void *userdata, int result, const struct error *err);

/* The work goes on, but `done` is not called. Not after `done` has been. Accepts NULL. */
void sandbox_request_cancel(struct sandbox_request *request);

/* Done once the launcher has carried out all that it was sent before. */
MUST_USE int sandbox_sync(struct manager *manager, sandbox_done_fn *done, void *userdata,
                          struct error *err);

/* Makes a non-blocking TCP socket, AF_INET or AF_INET6, in the sandbox's network namespace.
 * `result` is its fd, which the callee owns. The request may outlive the sandbox. */
MUST_USE int sandbox_socket(struct sandbox *sandbox, int family, sandbox_done_fn *done,
                            void *userdata, struct sandbox_request **ret_request,
                            struct error *err);

/* Changes its limits and its own egress policy (as in struct sandbox_config). If that cannot be
 * done, the sandbox ends. The sizes of /tmp and of the largest file stay as they were. */
MUST_USE int sandbox_amend(struct sandbox *sandbox, const struct sandbox_limits *limits,
                           const char *egress, sandbox_done_fn *done, void *userdata,
                           struct sandbox_request **ret_request, struct error *err);

/* Deletes an instance's files, but not its volumes, killing its sandbox if there is one. Done once
 * the key can be used afresh; the space comes back in the background. */
MUST_USE int sandbox_delete_files(struct manager *manager, uint32_t slot, const char *key,
                                  sandbox_done_fn *done, void *userdata,
                                  struct sandbox_request **ret_request, struct error *err);

/* Kills a workspace's sandboxes and deletes all its files and volumes. Done once the slot can be
 * given to another. */
MUST_USE int sandbox_delete_workspace(struct manager *manager, uint32_t slot, sandbox_done_fn *done,
                                      void *userdata, struct sandbox_request **ret_request,
                                      struct error *err);

/* Deletes the files of every instance for which `wanted` says false. The path is for messages. */
void sandbox_sweep_files(struct manager *manager,
                         bool (*wanted)(void *userdata, const char *path, const char *key),
                         void *userdata);

/* Changes the total of a workspace that has sandboxes. Each sandbox_create() sets it too. */
MUST_USE int sandbox_limit_workspace(struct manager *manager, uint32_t slot,
                                     const struct sandbox_limits *limits, sandbox_done_fn *done,
                                     void *userdata, struct sandbox_request **ret_request,
                                     struct error *err);

/* Changes what a workspace's running sandboxes may reach, but for those with grants of their own.
 */
MUST_USE int sandbox_grant_workspace(struct manager *manager, uint32_t slot,
                                     const struct network_grants *grants, sandbox_done_fn *done,
                                     void *userdata, struct sandbox_request **ret_request,
                                     struct error *err);

/* Deletes a volume that no sandbox has. Done once the name can be used afresh. */
MUST_USE int sandbox_delete_volume(struct manager *manager, uint32_t slot, const char *name,
                                   sandbox_done_fn *done, void *userdata,
                                   struct sandbox_request **ret_request, struct error *err);

/* Runs the archiver on a workspace's files (runtime/archiver.h). The fds stay the caller's. */
struct sandbox_archive {
    uint32_t slot;
    enum archiver_mode mode;
    int keys_fd, notes_fd, archive_fd;
};
MUST_USE int sandbox_archive(struct manager *manager, const struct sandbox_archive *archive,
                             sandbox_done_fn *done, void *userdata,
                             struct sandbox_request **ret_request, struct error *err);

/* Has the files in a person's slot count as that workspace's, until the slot's are deleted. A
 * launch does this too. */
void sandbox_tell_owner(struct manager *manager, uint32_t slot, uint32_t owner_slot);

/* Has files measured, as by disk_survey(), with those of the slots that these own. `result` is its
 * fd, which the callee owns. */
struct strv;
MUST_USE int sandbox_survey(struct manager *manager, const struct strv *slots,
                            sandbox_done_fn *done, void *userdata,
                            struct sandbox_request **ret_request, struct error *err);

/* Returns a socket on which the account's registry logins will arrive, for login_receive(). */
MUST_USE int sandbox_ask_for_logins(struct manager *manager, struct error *err);
