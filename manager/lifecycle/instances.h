/* Starting and stopping the instances as a whole, and waiting for one. order.h creates, changes and
 * deletes them. */
#pragma once

#include "manager/instance/instance.h"

/* Someone who waits for a start. Embed it, set `ready`, and find the owner with CONTAINER_OF. */
struct instance_waiter {
    /* err is NULL if the instance is running. Otherwise its text is fit for the tenant. */
    void (*ready)(struct instance_waiter *waiter, const struct error *err);

    struct instance *instance; /* NULL unless it is waiting */
    TAILQ_ENTRY(instance_waiter) link;
};

/* Loads the stored instances, and takes over their sandboxes or starts new ones. Needs every module
 * that an instance uses. */
MUST_USE int instance_start(struct manager *manager, struct error *err);

/* For a restore. The first refuses an id or a key that is taken, or about to be. The second takes
 * in a workspace's stored instances, and starts them. */
MUST_USE int instance_check_vacant(struct manager *manager, const char *id, const char *key,
                                   struct error *err);
MUST_USE int instance_load_workspace(struct workspace *workspace, struct error *err);

/* For a workspace that is away: stops its servers, and drops its instances from memory, but not
 * their rows or files. Call it until it returns true. */
bool instance_unload_workspace(struct workspace *workspace, uint64_t timeout_ms);
/* Its volumes have come, so those that waited for them start. */
void instance_note_volumes(struct workspace *workspace);
/* Stores its instances anew, in the background. */
void instance_save_workspace(struct workspace *workspace);

/* Leaves the sandboxes that still run to the next manager. */
void instance_stop(struct manager *manager);

/* Stops every server gracefully, for the end of the daemon. It is done when no sandbox is left. */
void instance_shut_down_all(struct manager *manager);

/* Returns 0 if the instance is running, and a negative errno if it has failed, is being deleted or
 * cannot be woken. Otherwise returns 1, wakes it if it sleeps, and later calls waiter->ready once,
 * from the loop. The wait is bounded by the time limits of the pull, the install and the start. */
MUST_USE int instance_wait(struct instance *instance, struct instance_waiter *waiter,
                           struct error *err);

/* Harmless if it is not waiting. */
void instance_wait_cancel(struct instance_waiter *waiter);

/* Brings the next health check forward to now, if the instance is running. */
void instance_check_health(struct instance *instance);

/* Records that AgentArea's table has this instance. */
void instance_claim_for_agentarea(struct instance *instance);
