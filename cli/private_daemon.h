/* A daemon for one command: the launcher of `serve`, forked, in single-user mode.
 *
 * Its state directory is temporary, and lies in the account's data directory, which it shares with
 * other runs. A process has at most one. Once it is started the API client talks to it, and it is
 * stopped when the process exits or gets SIGINT, SIGTERM or SIGHUP. */
#pragma once

#include "base/error.h"

struct private_daemon_config {
    const char *account; /* to become if this is root; NULL for the default */
    bool listen;         /* on TCP as well */
    bool any_port;       /* take a free port if the configured one is in use */
    bool verbose;
    unsigned required_limits; /* CGROUP_* */
};

/* Returns once it answers. The caller is then no longer root. */
MUST_USE int private_daemon_start(const struct private_daemon_config *config, struct error *err);

/* For a command that also serves those who only use `run`: starts one unless a daemon answers or
 * a setting names one. Open the user's files first, since root is left behind here. */
MUST_USE int private_daemon_if_needed(struct error *err);

/* Blocks until it ends by itself, which is always a failure. From now on a signal is the normal
 * way to finish, and makes the process exit with status 0. */
MUST_USE int private_daemon_wait(struct error *err);

/* Stops its servers gracefully, and removes its state. Harmless if there is none. */
void private_daemon_stop(void);

const char *private_daemon_socket(void);
