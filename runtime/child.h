/* Child processes, held by pidfd so that no signal can reach a stranger.
 *
 * The caller must have one thread. A child leaves by _exit() or exec, and uses no event loop. */
#pragma once

#include "base/error.h"

#include <sys/types.h>

struct child {
    pid_t pid;
    int pidfd;   /* readable once it has exited */
    int lent_fd; /* see child_fork_bare() */
};
#define CHILD_NONE ((struct child){ .pidfd = -1, .lent_fd = -1 })

/* As fork, into new `namespaces` (CLONE_NEW*) and into a cgroup unless that is -1. The child is
 * killed when its parent dies, until it changes its ids. Returns 0 in the child, 1 in the parent.
 */
MUST_USE int child_fork(uint64_t namespaces, int cgroup_fd, struct child *ret_child,
                        struct error *err);

/* As child_fork(), but the child has no fd besides stdio and the socket, which this takes over and
 * which becomes CHILD_FD_SOCKET. It costs the same however many fds the caller has.
 *
 * The caller holds the socket open, and so sees no end of file on its peer, until it calls
 * child_has_spoken() or child_wait(). It may call the first once a message has come. */
enum {
    CHILD_FD_SOCKET = 3
};
MUST_USE int child_fork_bare(uint64_t namespaces, int cgroup_fd, int socket_fd,
                             struct child *ret_child, struct error *err);
void child_has_spoken(struct child *child);

/* Sets low fd numbers aside for child_fork_bare(), with copies of `filler_fd`, which must stay
 * open. Call it while the process has few fds. Without them that function is only slower. */
void child_reserve_fds(int filler_fd);
void child_unreserve_fds(void);

/* Both do nothing to CHILD_NONE, which the second leaves behind. It returns the wait status. */
void child_signal(const struct child *child, int signal_number);
int child_wait(struct child *child);

/* "exited with status 1", "was killed by SIGKILL". Returns `out`. */
enum {
    CHILD_STATUS_SIZE = 48
};
const char *child_describe_status(int wait_status, char out[CHILD_STATUS_SIZE]);

/* In the child: fds[i] becomes fd i, and every other fd is closed. The first `inherited` of them
 * survive an exec. */
enum {
    CHILD_FDS_MAX = 16
};
MUST_USE int child_keep_fds(const int *fds, size_t count, size_t inherited, struct error *err);

/* In the child: executes a program with no signal blocked or ignored. Returns only on failure. */
MUST_USE int child_exec(int program_fd, const char *name, char *const *env, struct error *err);
