/* /mcp/<slug>: finds the instance, applies its tool policy, and hands the request to the bridge or
 * the proxy. A request for an instance that is starting or asleep waits for it. */
#pragma once

#include "base/error.h"

struct manager;

/* Adds the routes. Stopping answers the requests that still wait. */
MUST_USE int ingress_start(struct manager *manager, struct error *err);
void ingress_stop(struct manager *manager);
