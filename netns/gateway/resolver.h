/* Looks names up as the host does, with c-ares: /etc/hosts, then the servers and search domains of
 * /etc/resolv.conf, which is read again whenever it has changed.
 *
 * A callback runs exactly once, possibly before the call returns, and cannot be cancelled.
 * `rcode` is ns_r_noerror (also for a name without such records), ns_r_nxdomain or ns_r_servfail.
 */
#pragma once

#include <event2/event.h>

#include "base/error.h"
#include "netns/gateway/dns_message.h"
#include "netns/host.h"

struct resolver;

MUST_USE int resolver_new(struct event_base *base, struct host_routes *routes,
                          struct resolver **ret, struct error *err);

/* Fails the lookups that remain. */
void resolver_free(struct resolver *resolver);

struct resolver_addresses {
    struct address addresses[DNS_ADDRESSES_MAX];
    size_t count;
    uint32_t ttl_s;
};

typedef void resolver_addresses_fn(void *userdata, int rcode,
                                   const struct resolver_addresses *found);

/* Finds IPv4 addresses, or IPv6 ones where there is no IPv4 one that the host has a route to. */
void resolver_find_addresses(struct resolver *resolver, const char *name,
                             resolver_addresses_fn *done, void *userdata);

/* `reply` is the upstream's whole message, or NULL if it holds no records. */
typedef void resolver_records_fn(void *userdata, int rcode, const uint8_t *reply, size_t size);

void resolver_find_records(struct resolver *resolver, const char *name, uint16_t type,
                           resolver_records_fn *done, void *userdata);
