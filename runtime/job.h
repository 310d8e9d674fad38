/* Work that the launcher may not do itself, because it blocks or changes namespace, done by a
 * short-lived child. The child sees the launcher's memory as it was, and none of its fds. */
#pragma once

#include "base/msg.h"

struct event_base;

/* The jobs that have not been reaped. Start from { 0 }. */
LIST_HEAD(jobs, job);

/* Runs in the child. It may put fds, but no fields, in `output`. */
typedef int job_run_fn(void *userdata, struct msg *output, struct error *err);

/* Runs in the launcher's loop, once. err is NULL on success. */
typedef void job_done_fn(void *userdata, struct msg *output, const struct error *err);

struct job_spec {
    job_run_fn *run; /* may be NULL */
    job_done_fn *done;
    void *userdata;
    /* Fds for the child to close before it runs: it, and not the caller, then waits for whatever
     * their last close sets off. Emptied, also on failure. May be NULL. */
    struct msg *discard;
};

MUST_USE int job_start(struct jobs *jobs, struct event_base *base, const struct job_spec *spec,
                       struct error *err);

/* Kills and reaps them all. No callback runs. */
void jobs_cancel(struct jobs *jobs);
