/* What the files of this folder share. */
#pragma once

#include "manager/agentarea/agentarea.h"
#include "manager/lifecycle/order.h"

struct agentarea {
    agentarea_order_fn *intercept;
    struct intake *intake;         /* NULL without Redis */
    struct reconciler *reconciler; /* NULL without Postgres, and under SKIP_INSTANCE_SYNC */
};

/* Submits an order for AgentArea, which is not waiting for the answer: a refusal is logged and
 * published instead. `given` needs only its kind and what the event or the row says. */
void agentarea_order(struct manager *manager, const struct order *order);

MUST_USE int intake_start(struct manager *manager, struct error *err);
void intake_stop(struct manager *manager);

MUST_USE int reconcile_start(struct manager *manager, struct error *err);
void reconcile_stop(struct manager *manager);

/* The next three do nothing where there is no reconciler. This one asks for a round now, because
 * events may have been missed. */
void reconcile_soon(struct manager *manager);

/* Keeps the id's row from bringing it back, until the row has gone or the id is created again. */
void reconcile_dismiss(struct manager *manager, const char *id);

/* Takes that back, for an instance that went only because it was refused. */
void reconcile_readmit(struct manager *manager, const char *id);
