/* The gateway: the only way out of a workspace.
 *
 * It runs in the host's network namespace, and holds sockets of each workspace's that the launcher
 * has lent it. On those it answers DNS and accepts every outbound TCP connection, which it judges
 * and, if the policy admits it, makes again from the host.
 *
 * A sandbox is known by its source address, which it cannot forge: it has no capability in its
 * network namespace. Everything else that arrives on those sockets is hostile.
 *
 *     roster.c      the launcher's updates: workspaces, sandboxes and their listeners
 *     dns.c         the name server, on resolver.c, dns_message.c and lease.c
 *     connection.c  judging and dialling; relay.c then moves the bytes
 *     handover.c    or else the workspace's broker does, for a host that a secret is bound to
 *     sni.c         the name that a TLS connection asks for, on client_hello.c
 *     report.c      what the manager is told */
#pragma once

#include <event2/event.h>

#include "base/msg.h"
#include "netns/gateway/lease.h"
#include "netns/inside.h"
#include "netns/network.h"
#include "netns/options.h"
#include "netns/protocol.h"

struct gateway {
    struct event_base *base;
    struct gateway_options options;
    struct host_routes *routes;
    struct resolver *resolver;

    struct event *updates;
    bool failed; /* an update could not be carried out, so we must not go on */
    LIST_HEAD(, tenant) tenants;
    uint64_t tenants_made;
    LIST_HEAD(, quota) quotas;

    struct msg_queue reports;
    struct event *report_room, *report_timer;

    size_t connection_count;
    size_t connections_max; /* what the descriptor limit leaves room for */
    int spare_fd;
};

/* A network: a workspace's, or that of one person's sandbox. */
struct tenant {
    LIST_ENTRY(tenant) entry;
    struct gateway *gateway;
    uint32_t slot;
    uint64_t serial; /* tells it from an earlier network in the same slot */
    struct event *relay_listener;
    struct event *dns_listener;
    LIST_HEAD(, client) clients;
};

/* What a workspace's sandboxes use together, in whichever networks they are. */
struct quota {
    LIST_ENTRY(quota) entry;
    uint32_t slot;
    size_t client_count;

    size_t connection_count; /* DNS over TCP included */
    size_t roomy_count;      /* of those, the ones whose buffers may grow */
    size_t query_count;
    uint64_t dials_paid_until_us;
};

/* A sandbox. */
struct client {
    LIST_ENTRY(client) entry;
    struct tenant *tenant;
    struct quota *quota;
    uint32_t address;
    char *id;
    struct strv names;

    bool has_wish;
    struct egress_policy wish, grant;
    uint16_t host_ports[NETWORK_HOST_PORTS_MAX];
    size_t host_port_count;
    struct leases leases;
    struct strv bound; /* HOST:PORT */
    int broker_fd;

    LIST_HEAD(, host_port_listener) listeners;
    LIST_HEAD(, connection) connections;
    LIST_HEAD(, dns_query) queries;
    LIST_HEAD(, dns_stream) streams;

    uint64_t reports_paid_until_ms[OUTCOME_COUNT];
    uint64_t reports_missed[OUTCOME_COUNT];
};
