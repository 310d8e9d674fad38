/* The workspaces' networks, as the launcher sees them.
 *
 * Each workspace has a network namespace that holds one Linux bridge and no link to anything else.
 * It is made for the first sandbox that attaches and goes with the last. The launcher keeps every
 * listening socket and lends it to the gateway, so a new gateway carries on where the old one died.
 *
 * Needs CAP_NET_ADMIN and CAP_SYS_ADMIN in the user namespace that owns the sandboxes' network
 * namespaces. The caller never changes namespace: short-lived children, which are reaped here
 * and raise no SIGCHLD, make the sockets. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* The gateway is started with these two descriptors and network_gateway_environment(), in the
 * host's network namespace. It confines itself, and exits when the control socket closes. */
#define NETWORK_GATEWAY_FD_CONTROL 3 /* from network_connect_gateway() */
#define NETWORK_GATEWAY_FD_REPORT 4  /* SOCK_SEQPACKET; the manager reads the other end */

#define NETWORK_HOST_PORTS_MAX 64

struct network;
struct network_link;
struct strv;

/* What the operator has granted to a workspace. */
struct network_grants {
    const char *egress; /* text of a policy (netns/egress.h), which only the gateway parses */
    const uint16_t *host_ports;
    size_t host_port_count;
};

struct network_request {
    uint32_t workspace; /* its slot */
    uint32_t owner;     /* that of the workspace whose limits it counts against */
    int netns_fd;       /* the sandbox's; borrowed, and must stay open until network_release() */
    const char *id;     /* names the sandbox in reports */
    const char *const *names; /* what siblings call it; ends in NULL; may be NULL */
    const char *egress;       /* the instance's own policy, or NULL for all that is granted */
    struct network_grants grants;
    bool own_grants;   /* an installer's: network_set_grants() leaves them alone */
    uint16_t own_port; /* the server's port, which no host port may take; or 0 */
};

/* Reads the proxy, CA and BULKHEAD_EGRESS_* variables, and fails on one that does not parse.
 * `hidden` is a NULL-terminated list of absolute directories that the gateway must not see. */
MUST_USE int network_open(const char *const *hidden, struct network **ret, struct error *err);
void network_free(struct network *network);

char *const *network_gateway_environment(const struct network *network);

/* Returns the control socket for a new gateway, which the caller owns, in place of any earlier.
 * Start the gateway, close this copy, then call network_replay(). */
MUST_USE int network_connect_gateway(struct network *network, struct error *err);

/* Tells a new gateway of every workspace and sandbox. */
MUST_USE int network_replay(struct network *network, struct error *err);

/* Gives a sandbox its loopback, eth0, address, default route and host ports. Call it before the
 * sandbox's first program starts. On failure nothing is left behind, and the launch must fail. */
MUST_USE int network_attach(struct network *network, const struct network_request *request,
                            struct network_link **ret, struct error *err);

/* The sandbox's IPv4 address, in host byte order. */
uint32_t network_link_address(const struct network_link *link);

/* Ends the connections of a sandbox that has died, and withdraws its names. Accepts NULL. */
void network_detach(struct network_link *link);

/* Detaches and frees. Call it when the sandbox's namespace is released, which takes the veth
 * along: a workspace's namespace goes with its last link, and so at the same pace. Accepts NULL. */
void network_release(struct network_link *link);

/* Applies new grants to a workspace's running sandboxes, and ends the connections that they no
 * longer admit. */
MUST_USE int network_set_grants(struct network *network, uint32_t slot,
                                const struct network_grants *grants, struct error *err);

/* The same for one sandbox's own policy, which is as in struct network_request. */
MUST_USE int network_set_egress(struct network_link *link, const char *egress, struct error *err);

/* Has the gateway hand the sandbox's connections to these (HOST:PORT) over on that socket. Both are
 * borrowed until the link is detached. */
void network_set_bound(struct network_link *link, const struct strv *endpoints, int broker_fd);

/* Keeps one blank workspace network ready for the next workspace that needs one.
 * Optional; call it with the warm pool's refill, off the request path. */
MUST_USE int network_prepare(struct network *network, struct error *err);

/* What every sandbox needs in order to use the network. */

struct network_file {
    const char *path; /* absolute, inside the sandbox; its directory may be missing */
    const char *data;
    size_t length;
};

/* /etc/resolv.conf, and the CA bundles of a host that has a CA of its own. Ends at a NULL path. */
const struct network_file *network_sandbox_files(const struct network *network);
bool network_has_own_authorities(const struct network *network);

/* The same with one more authority (PEM), and so always with bundles. Good until the next call. */
MUST_USE int network_files_trusting(struct network *network, const char *authority,
                                    const struct network_file **ret_files, struct error *err);

/* All that the host trusts, as PEM. */
const char *network_authorities(const struct network *network);

/* NULL-terminated NAME=VALUE defaults that point programs at those bundles, where there are any.
 * A variable that the spec sets wins; this one holds a list of options, and is added to. */
#define NETWORK_JAVA_OPTIONS "JAVA_TOOL_OPTIONS"
extern const char *const network_trust_environment[];
