/* What the processes of a worker and of a hub share. The launcher starts each in a cgroup, under an
 * id that owns no file, as runtime/supply.h says. Neither has a log: an exit status is all that it
 * can say. */
#pragma once

#include "base/macro.h"

struct event_base;
struct sock_fprog;

struct worker_program {
    const struct sock_fprog *filter;
    /* Runs confined. NULL is a failure. */
    void *(*start)(struct event_base *base);
    /* Takes over the socket of a trunk. Returns 0 or a negative errno. */
    int (*join)(void *state, bool manager, int fd);
    /* Frees the state, and returns whether all had gone well. */
    bool (*stop)(void *state);
};

/* Returns the exit status. */
int worker_program_run(const struct worker_program *program);
