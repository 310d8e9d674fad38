/* Orders: every way to create, change or delete an instance.
 *
 * Orders for one id are carried out in turn, so an event and a request for it give one instance.
 * An order is answered when it is both stored and in effect. Its `done`, which may be NULL, runs
 * exactly once, possibly before the call returns, and at the latest in instance_stop(). */
#pragma once

#include "manager/lifecycle/instances.h"
#include "manager/lifecycle/validation.h"

enum order_kind {
    /* -EEXIST if the id is taken, unless by an instance that may be adopted, or by one of the same
     * workspace that never managed to start. */
    ORDER_CREATE,
    ORDER_APPLY, /* create it, or change it to match */
    /* Change one that exists. `spec` is the body of a request (overrides.h), which is laid over the
     * instance as it is when the order's turn comes. A NULL name keeps its own. */
    ORDER_AMEND,
    ORDER_ROLLBACK, /* change it to an earlier revision's spec, image and package */
    ORDER_REFRESH,  /* look its image's tag and its package's version up again, and restart it */
    ORDER_CHECK,    /* look them up and try them, and leave the instance as it is */
    ORDER_RESTART,
    ORDER_STOP,
    ORDER_START,
    ORDER_DELETE, /* -ENOENT for an unknown id */
};

/* Copied by order_submit(). The kinds from ORDER_ROLLBACK on use only the id, and the workspace if
 * it is set: an instance of another is then not found. */
struct order {
    enum order_kind kind;
    const char *id;
    const char *name;
    const char *service_name; /* NULL for the id */
    const char *workspace_id; /* NULL: a new instance is isolated alone, an old one stays put */
    const cJSON *spec;
    const cJSON *grants; /* as in struct validation_request */
    uint64_t revision;   /* for ORDER_ROLLBACK; 0 for the one before the present */

    bool needs_workspace; /* a NULL workspace_id is a fault */
    bool dry_run;         /* validate and report, and change nothing */
    bool confined;        /* see validation_check_confined(); for ORDER_AMEND and ORDER_ROLLBACK */
    bool may_adopt;       /* move an instance that has no workspace into this one */
    /* From an event or AgentArea's table. Nobody waits for the answer, so an instance whose first
     * start fails is kept and tried again. Otherwise it is deleted. */
    bool from_agentarea;
    /* From AgentArea's data plane, whose client polls. The order is answered once it is stored, and
     * a start that fails is kept. Only such orders define such an instance, and they touch no
     * other. */
    bool from_dataplane;
};

/* What every host of a fleet knows of an order that names no workspace. */
static inline const char *order_solitary_seed(const struct order *order)
{
    return order->from_agentarea || order->from_dataplane ? order->id : order->service_name;
}

enum order_change {
    ORDER_UNCHANGED,
    ORDER_CREATED, /* also when adopted */
    ORDER_UPDATED,
};

/* Valid during the callback. */
struct order_outcome {
    const char *id;
    int result;                          /* 0, or a negative errno */
    const struct error *err;             /* NULL on success; its text is fit for the tenant */
    enum order_change change;            /* what was done, or would be */
    const struct validation *validation; /* NULL if it did not get that far */
    /* Validation refused it (-EINVAL), and err lists the faults. The instance, if one was being
     * made, is gone, and nothing was published about it but "validating". */
    bool rejected;
    bool stored;               /* its definition took effect, whatever came after that */
    struct instance *instance; /* on success, but for a deletion or a dry run */
    /* Of an ORDER_CHECK: what was found, or NULL; and why that did not start, or NULL. */
    const struct instance *trial;
    const char *trial_failure;
    const char *name, *service_name; /* as they were ordered */
};

typedef void order_done_fn(const struct order_outcome *outcome, void *userdata);

void order_submit(struct manager *manager, const struct order *order, order_done_fn *done,
                  void *userdata);

/* Whether the instance can take these on with no restart. */
bool change_is_live(const struct instance *instance, const char *name, const char *service_name,
                    const struct spec *spec);

/* Fails the orders that wait for a trial or for calls, as the daemon stops. */
void order_interrupt_all(struct manager *manager);

/* Whether an order for this workspace is unanswered. With `interrupting`, those that wait for a
 * tenant's code are failed first. */
bool order_is_pending_in(const struct workspace *workspace, bool interrupting);

/* For instance_stop(): fails every order that is unanswered. The store must have been flushed. */
void order_abandon_all(struct manager *manager);
