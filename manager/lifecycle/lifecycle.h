/* The state machine of one instance (instance.h has its picture). Private to this folder.
 *
 * lifecycle.c decides what follows what. Its helpers report back to it:
 *     launch.c     gets the image, the package and the secrets, and creates the sandbox
 *     watch.c      checks the health of a running one, and notices when it is idle
 *     permit.c     decides who may run, and who gives way
 *     gate.c       holds its calls while an order replaces its server
 *     resume.c     takes over from the last manager
 * The workspace's worker finds out when a new server can take a call, and how. */
#pragma once

#include "base/buf.h"
#include "manager/lifecycle/instances.h"
#include "manager/lifecycle/trial.h"
#include "manager/sandbox/sandbox.h"

struct assignment_hooks;
struct image_request;

#define LIFECYCLE_STABLE_MS 10000 /* a run this long ends a series of failures */

/* What to do once the sandbox has ended. */
enum lifecycle_then {
    THEN_UNASKED, /* it is not being stopped, so its end is a failure */
    THEN_FAIL,
    THEN_START,
    THEN_REST,
};

struct lifecycle {
    struct event *timer;  /* the deadline of a start, or the pause before the next one */
    struct event *notify; /* tells the waiters, from the loop */
    enum lifecycle_then then;
    char *why;           /* for THEN_FAIL */
    unsigned failures;   /* in a row, with no long run between them */
    uint64_t started_us; /* when this start began */
    uint64_t ready_ms;   /* when it became ready; 0 if it has not */
    void (*stopped)(void *userdata);
    void *stopped_userdata;

    /* launch.c */
    bool refresh_package;
    bool prepare_only; /* it is ready once it has its image and its package */
    struct image_wait *pull;
    struct package_wait *install;
    struct secrets_lookup *secrets;

    /* account.c and errand.c */
    bool awaits_renewal; /* its launch does */
    struct errand *renewal;
    struct event *renewal_due;
    LIST_HEAD(, errand) errands;

    /* gate.c */
    struct event *drain;
    uint64_t drain_until_ms;
    void (*drained)(void *userdata);
    void *drained_userdata;

    /* trial.c */
    trial_fn *tried;
    void *tried_userdata;

    /* watch.c */
    struct event *health, *idle;
    uint64_t asleep_by_ms; /* once it has given way */
    unsigned misses;
    uint64_t check_began_us; /* 0 unless a check is under way */
};

struct lifecycle *lifecycle_new(struct instance *instance);

/* Refuses the waiters, and leaves a sandbox to the next manager. */
void lifecycle_free(struct instance *instance);

/* Publishes its state, as each change does by itself. */
void lifecycle_announce(struct instance *instance);

/* For a stored instance. The first takes over its sandbox, if one is still running and right.
 * Failing that, the second starts it or lets it sleep on. */
void lifecycle_adopt(struct instance *instance);
void lifecycle_resume(struct instance *instance);

/* Starts it afresh, after stopping the sandbox that it has. Past failures are forgotten. */
void lifecycle_start(struct instance *instance);

/* Applies its spec's limits, egress policy and idle timeout to the server as it runs. Returns
 * whether `done` will be called. That and `ret_request` may be NULL. */
bool lifecycle_amend(struct instance *instance, sandbox_done_fn *done, void *userdata,
                     struct sandbox_request **ret_request);

/* Ends the server of an instance that has been marked as stopped. `stopped` is as below. */
void lifecycle_halt(struct instance *instance, void (*stopped)(void *userdata), void *userdata);

/* For a copy. The first ends its server in a hurry, and leaves it asleep. The second starts it, if
 * it sleeps and can be started. */
void lifecycle_rest(struct instance *instance, const char *why);
void lifecycle_wake(struct instance *instance);

/* Forgets what was learnt about the server, whose spec has been replaced. */
void lifecycle_forget(struct instance *instance);

/* Stops it for good. `stopped` may be NULL, and runs once it has no sandbox, perhaps at once. */
void lifecycle_stop(struct instance *instance, uint64_t timeout_ms, void (*stopped)(void *userdata),
                    void *userdata);

/* For the helpers. */
void lifecycle_set_state(struct instance *instance, enum instance_state state);
void lifecycle_begin(struct instance *instance); /* it has no sandbox, and is to get one */
/* Whether another host of the fleet has its volumes or host mounts. */
bool lifecycle_awaits_volumes(const struct instance *instance);
void lifecycle_launched(struct instance *instance, struct sandbox *sandbox);
void lifecycle_serve(struct instance *instance);
void lifecycle_ready(struct instance *instance);
void lifecycle_relaunch(struct instance *instance);
void lifecycle_doze(struct instance *instance);
void lifecycle_thaw(struct instance *instance); /* if it dozes */
void lifecycle_sleep(struct instance *instance);
void lifecycle_fail(struct instance *instance, const char *fmt, ...) PRINTF(2, 3);

extern const struct assignment_hooks lifecycle_assignment_hooks;
extern const struct sandbox_hooks lifecycle_sandbox_hooks;

/* create.c */
/* Makes a new instance, which has no sandbox and is not stored: a trial if `original` is not NULL.
 * Empties the draft on success. */
MUST_USE int lifecycle_create(struct manager *manager, const char *id, struct instance *original,
                              struct instance_draft *draft, struct instance **ret,
                              struct error *err);

/* The same for a person's copy, which sleeps. */
MUST_USE int lifecycle_create_copy(struct instance *parent, const char *user,
                                   struct workspace *home, const char *key, struct instance **ret,
                                   struct error *err);

/* Unlists an instance and lets go of all that it holds. A sandbox is left running, unless it is a
 * trial's, or a copy's while this manager stays. */
void lifecycle_destroy(struct instance *instance);

/* launch.c */
/* What the instance would run on if it had this spec. The reference is NULL for the host base. */
struct image_request launch_describe_image(const struct instance *instance,
                                           const struct spec *spec);
void launch_begin(struct instance *instance);
void launch_get_secrets(struct instance *instance); /* goes on from there */
void launch_cancel(struct instance *instance);
void launch_hold_pinned(struct instance *instance); /* keeps what it was made from from a prune */

/* permit.c */
/* `asker` is NULL for a workspace that is yet to be made. Both fail with EAGAIN and the fix. */
MUST_USE int permit_check(struct manager *manager, const struct workspace *asker,
                          struct error *err);
MUST_USE int permit_take(struct instance *instance, struct error *err);
/* A trial takes its original's, which then keeps that until this is called. */
void permit_end_loan(struct instance *original);
/* If it runs all the same, it has given way. */
bool permit_is_lacking(const struct instance *instance);
/* Whether it may take its time to exit with no permit: in a workspace, as many may as can run. */
bool permit_may_linger(const struct instance *instance);
/* The free permits, and those of the instances that would give way. */
uint64_t permit_count_room(struct manager *manager, const struct workspace *asker);

/* gate.c */
/* New calls wait from now until gate_open(). `drained` runs, perhaps at once, when those in flight
 * have ended, at its copies too, or SHUTDOWN_TIMEOUT has passed, unless the gate is opened first.
 */
void gate_close(struct instance *instance, void (*drained)(void *userdata), void *userdata);
void gate_open(struct instance *instance);
void gate_note_drained(struct instance *instance);

/* watch.c */
void watch_begin(struct instance *instance); /* or anew, after a change of its state or spec */
void watch_give_way(struct instance *instance);
void watch_cancel(struct instance *instance);
void watch_note_health(struct instance *instance, bool healthy, int status, bool busy);
void watch_note_idle(struct instance *instance, bool to_doze, uint64_t ask_again_ms);
uint64_t watch_idle_timeout_ms(const struct instance *instance);
uint64_t watch_doze_after_ms(const struct instance *instance);
