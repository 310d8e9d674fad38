/* What the host's routing table says about an address. It is asked each time, so an address
 * that the host gains while we run is its own at once. */
#pragma once

#include "base/error.h"
#include "netns/address.h"

struct host_routes;

/* Opens a route netlink socket in the caller's network namespace. */
MUST_USE int host_routes_open(struct host_routes **ret, struct error *err);
void host_routes_free(struct host_routes *routes);

/* address_classify(), but ADDRESS_OWN for an address that the host delivers to itself,
 * and also where the kernel does not answer. */
enum address_kind host_classify(struct host_routes *routes, const struct address *address);

/* Whether the host has any route to the address. */
bool host_can_reach(struct host_routes *routes, const struct address *address);
