/* Standing in for AgentArea's MCP Manager: the events that it listens to, with REDIS_URL, and the
 * table that it follows, with DATABASE_URL. */
#pragma once

#include "base/error.h"

struct manager;
struct order;

/* Needs the events and Postgres. It gives its first order from the loop. */
MUST_USE int agentarea_start(struct manager *manager, struct error *err);
void agentarea_stop(struct manager *manager);

/* Call when someone with the right to the id asks to delete it, even if no instance has it yet. An
 * earlier Created event may still be waiting for Postgres, and must not bring it back. */
void agentarea_withdraw(struct manager *manager, const char *id);

/* Has its orders go to `intercept`, which passes on those that are for this host. */
typedef void agentarea_order_fn(struct manager *manager, const struct order *order);
void agentarea_intercept(struct manager *manager, agentarea_order_fn *intercept);
void agentarea_carry_out(struct manager *manager, const struct order *given);
