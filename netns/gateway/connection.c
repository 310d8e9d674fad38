#include "netns/gateway/connection.h"

#include <inttypes.h>
#include <linux/netfilter_ipv4.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/rate.h"
#include "base/str.h"
#include "netns/gateway/dial.h"
#include "netns/gateway/dns.h"
#include "netns/gateway/handover.h"
#include "netns/gateway/relay.h"
#include "netns/gateway/report.h"
#include "netns/gateway/roster.h"
#include "netns/gateway/sni.h"
#include "netns/host.h"

/* Socket buffers are the host's memory, outside the workspace's cgroup. A few connections at a time
 * get buffers that grow, as a fast transfer over a long path needs; the others get fixed ones. */
#define ROOMY_CONNECTIONS_MAX 16
#define TIGHT_BUFFER_BYTES (64 * KIB)

/* For a minute after its end, a connection keeps one of the 28,000 ports that the host has toward
 * that peer, which may be everybody's proxy. By default a workspace can take 20,480 at worst. */
#define DIALS_PER_CONNECTION 10
#define DIAL_WINDOW_US UINT64_C(60000000)

#define AUTHORITY_MAX (NAME_LENGTH_MAX + sizeof(":65535"))

struct connection {
    LIST_ENTRY(connection) entry;
    struct client *client;
    struct egress_target target; /* owns its name */
    bool to_host_port;
    bool roomy;
    bool joined; /* bytes may pass */
    int inner_fd, outer_fd;
    struct dial *dial;
    struct sni_wait *sni_wait;
    char *sni; /* NULL unless it was required */
    struct relay *relay;
    struct handover *handover;
};

static void reset_socket(int *fd)
{
    const struct linger at_once = { .l_onoff = 1, .l_linger = 0 };

    if (*fd >= 0)
        setsockopt(*fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
    fd_close(fd);
}
#define AUTO_RESET CLEANUP(reset_socket)

static void free_connection(struct connection *connection, bool broken)
{
    const struct client *client = connection->client;

    dial_cancel(connection->dial);
    sni_wait_cancel(connection->sni_wait);
    relay_free(connection->relay);
    handover_free(connection->handover);
    (broken ? reset_socket : fd_close)(&connection->inner_fd);
    (broken ? reset_socket : fd_close)(&connection->outer_fd);

    client->quota->roomy_count -= connection->roomy;
    client->quota->connection_count--;
    client->tenant->gateway->connection_count--;
    LIST_REMOVE(connection, entry);
    free((char *)connection->target.name);
    free(connection->sni);
    free(connection);
}

static void deny(struct client *client, const struct egress_target *target, const char *reason)
{
    report_connection(client, OUTCOME_DENIED, target, reason);
}

static const char *option_that_grants(const struct egress_target *target)
{
    if (target->kind == ADDRESS_LOOPBACK)
        return "--host-port";
    return target->name && target->kind != ADDRESS_LOCAL ? "--egress " EGRESS_PRIVATE_PREFIX "NAME"
                                                         : "--egress";
}

static void deny_by_policy(struct client *client, const struct egress_target *target,
                           enum egress_verdict verdict)
{
    char reason[256];

    if (verdict == EGRESS_NOT_WISHED)
        str_copy(reason, sizeof(reason), "it is not in the instance's `egress`");
    else if (verdict == EGRESS_NOT_GRANTED)
        str_copy(reason, sizeof(reason),
                 "it is not granted to the workspace (the operator's `bulkhead workspace set "
                 "--egress`)");
    else if (target->kind == ADDRESS_UNUSABLE)
        str_copy(reason, sizeof(reason),
                 "it is a reserved address; if a name had it, look the name up again");
    else
        snprintf(reason, sizeof(reason),
                 "it is %s, which only the operator can grant (`bulkhead workspace set %s`)",
                 address_kind_text(target->kind), option_that_grants(target));
    report_not_admitted(client, target, reason);
}

static void deny_host_port(struct client *client, struct egress_target target)
{
    target.kind = ADDRESS_LOOPBACK;
    report_not_admitted(client, &target,
                        "this port of the host is not granted (the operator's `bulkhead workspace "
                        "set --host-port`)");
}

static enum egress_verdict judge(const struct client *client, const struct egress_target *target)
{
    /* The host's loopback is reached through host ports alone, whatever counts as public. */
    if (target->kind == ADDRESS_LOOPBACK)
        return EGRESS_NOT_PUBLIC;
    return egress_judge(client->has_wish ? &client->wish : NULL, &client->grant,
                        &client->tenant->gateway->options.public_ranges, target);
}

static struct egress_target target_from_lease(const struct client *client,
                                              const struct lease *lease, uint16_t port)
{
    return (struct egress_target){
        .address = lease->address,
        .kind = lease->name_only ? ADDRESS_PUBLIC
                                 : host_classify(client->tenant->gateway->routes, &lease->address),
        .port = port,
        .name = lease->name,
        .name_only = lease->name_only,
    };
}

/* Works out what the sandbox means by an address. Several names may share it, and any that the
 * policies admit will do. A denial is described by the name that was looked up last. */
static enum egress_verdict choose_target(struct client *client, uint32_t shown, uint16_t port,
                                         struct egress_target *ret)
{
    enum egress_verdict verdict = EGRESS_NOT_PUBLIC;
    bool leased = false;
    struct lease *lease;

    TAILQ_FOREACH(lease, &client->leases.list, entry) {
        if (lease->shown != shown)
            continue;
        if (!leased) {
            *ret = target_from_lease(client, lease, port);
            verdict = judge(client, ret);
            leased = true;
        }

        /* Leases that show the same address also dial the same one. */
        struct egress_target other = *ret;
        other.name = lease->name;
        if (verdict == EGRESS_ALLOWED || judge(client, &other) == EGRESS_ALLOWED) {
            leases_touch(&client->leases, lease);
            *ret = other;
            return EGRESS_ALLOWED;
        }
    }
    if (leased)
        return verdict;

    *ret = (struct egress_target){ .address = address_from_ipv4(shown), .port = port };
    ret->kind = host_classify(client->tenant->gateway->routes, &ret->address);
    return judge(client, ret);
}

/* Adds the name's other addresses, as far as the policies admit each. */
static void add_fallbacks(const struct client *client, const struct egress_target *target,
                          struct dial_request *request)
{
    const struct lease *lease;
    size_t judged = 0;

    TAILQ_FOREACH(lease, &client->leases.list, entry) {
        if (request->address_count == DIAL_ADDRESSES_MAX || judged == 2 * DIAL_ADDRESSES_MAX)
            break;
        if (!streq(lease->name, target->name) || address_equal(&lease->address, &target->address))
            continue;

        const struct egress_target other = target_from_lease(client, lease, target->port);
        if (!other.name_only && judge(client, &other) == EGRESS_ALLOWED)
            request->addresses[request->address_count++] = other.address;
        judged++;
    }
}

/* One workspace may not take more than half of what the others have left. */
static bool has_room(struct client *client, const struct egress_target *target)
{
    const struct gateway *gateway = client->tenant->gateway;
    char reason[256];

    if (client->quota->connection_count >= gateway->options.connections_max)
        snprintf(reason, sizeof(reason),
                 "the workspace has its %" PRIu64 " connections open (BULKHEAD_EGRESS_CONNECTIONS)",
                 gateway->options.connections_max);
    else if (gateway->connection_count + client->quota->connection_count >=
             gateway->connections_max)
        str_copy(reason, sizeof(reason),
                 "the gateway is short of file descriptors; raise the hard limit (LimitNOFILE=)");
    else
        return true;

    deny(client, target, reason);
    return false;
}

static bool pay_for_dial(struct client *client, const struct egress_target *target)
{
    const uint64_t dials = client->tenant->gateway->options.connections_max * DIALS_PER_CONNECTION;
    const uint64_t now_us = clock_now_ms() * 1000;
    char reason[256];

    if (rate_admit(&client->quota->dials_paid_until_us, now_us, DIAL_WINDOW_US / dials,
                   DIAL_WINDOW_US))
        return true;
    snprintf(reason, sizeof(reason),
             "the workspace may open %" PRIu64 " connections a minute; reuse them, or raise "
             "BULKHEAD_EGRESS_CONNECTIONS",
             dials);
    deny(client, target, reason);
    return false;
}

static void on_relayed(void *userdata, bool broken)
{
    free_connection(userdata, broken);
}

static bool needs_sni(const struct connection *connection)
{
    return !connection->to_host_port && sni_is_required(connection->client, &connection->target);
}

static bool lacks_sni(const struct connection *connection)
{
    return connection->joined && needs_sni(connection) &&
           !sni_is_admitted(connection->client, &connection->target, connection->sni);
}

/* Closes a connection that the policies no longer admit. Returns whether it is still open. */
static bool review(struct connection *connection)
{
    struct client *client = connection->client;
    const struct egress_target *target = &connection->target;

    if (connection->to_host_port
            ? roster_has_host_port(client, target->port)
            : judge(client, target) == EGRESS_ALLOWED && !lacks_sni(connection))
        return true;
    deny(client, target, "its grant was withdrawn, so the connection is closed");
    free_connection(connection, true);
    return false;
}

static void join(struct connection *connection)
{
    const struct tenant *tenant = connection->client->tenant;
    const int fd = connection->outer_fd;

    connection->joined = true;
    report_connection(connection->client, OUTCOME_ALLOWED, &connection->target, NULL);
    if (handover_is_wanted(connection->client, connection->target.name, connection->target.port))
        connection->handover = handover_new(connection->client, &connection->target,
                                            &connection->inner_fd, fd, on_relayed, connection);
    else
        connection->relay =
            relay_new(tenant->gateway->base, connection->inner_fd, fd, on_relayed, connection);
    if (!connection->relay && !connection->handover)
        free_connection(connection, true);
}

static void on_sni(void *userdata, const char *name, const char *refusal)
{
    struct connection *connection = userdata;
    char reason[NAME_LENGTH_MAX + 64];

    connection->sni_wait = NULL;
    if (sni_is_admitted(connection->client, &connection->target, name)) {
        connection->sni = name ? strdup(name) : NULL;
        join(connection);
        return;
    }
    if (name)
        snprintf(reason, sizeof(reason), "its TLS asks for %s, which is not an admitted name",
                 name);
    deny(connection->client, &connection->target, name ? reason : refusal);
    free_connection(connection, true);
}

static void on_dialled(void *userdata, int fd, const struct address *peer, const struct error *err)
{
    struct connection *connection = userdata;
    struct tenant *tenant = connection->client->tenant;

    connection->dial = NULL;
    if (fd < 0) {
        report_connection(connection->client, OUTCOME_FAILED, &connection->target, err->text);
        free_connection(connection, true);
        return;
    }

    /* If another of the name's addresses answered, that is the one to record and to judge. */
    connection->outer_fd = fd;
    if (peer && !connection->to_host_port && !address_equal(peer, &connection->target.address)) {
        connection->target.address = *peer;
        connection->target.kind = host_classify(tenant->gateway->routes, peer);
        if (!review(connection))
            return;
    }

    if (!needs_sni(connection)) {
        join(connection);
        return;
    }
    connection->sni_wait =
        sni_wait_start(tenant->gateway->base, connection->inner_fd, on_sni, connection);
    if (!connection->sni_wait)
        free_connection(connection, true);
}

/* Takes *fd over, unless it fails early. */
static void open_connection(struct client *client, int *fd, const struct egress_target *target,
                            bool to_host_port, struct dial_request *request)
{
    struct tenant *tenant = client->tenant;

    if (!has_room(client, target) || !pay_for_dial(client, target))
        return;
    AUTO_FREE char *name = target->name ? strdup(target->name) : NULL;
    struct connection *connection = name || !target->name ? malloc(sizeof(*connection)) : NULL;
    if (!connection)
        return;

    *connection = (struct connection){
        .client = client,
        .target = *target,
        .to_host_port = to_host_port,
        .roomy = client->quota->roomy_count < ROOMY_CONNECTIONS_MAX,
        .inner_fd = take_fd(fd),
        .outer_fd = -1,
    };
    connection->target.name = take_ptr(name);
    LIST_INSERT_HEAD(&client->connections, connection, entry);
    client->quota->roomy_count += connection->roomy;
    client->quota->connection_count++;
    tenant->gateway->connection_count++;

    request->port = target->port;
    request->buffer_bytes = connection->roomy ? 0 : TIGHT_BUFFER_BYTES;
    dial_tune_socket(connection->inner_fd, request->buffer_bytes);
    connection->dial = dial_start(tenant->gateway, request, on_dialled, connection);
    if (!connection->dial)
        free_connection(connection, true);
}

static void open_to_host_port(struct client *client, int *fd, uint16_t port)
{
    const struct egress_target target = {
        .port = port,
        .name = "host.docker.internal",
        .name_only = true,
    };
    struct dial_request request = {
        .addresses = { address_from_ipv4(INADDR_LOOPBACK), { { [15] = 1 } } },
        .address_count = 2,
    };

    if (roster_has_host_port(client, port))
        open_connection(client, fd, &target, true, &request);
    else
        deny_host_port(client, target);
}

static void open_to_outside(struct client *client, int *fd, uint32_t shown, uint16_t port)
{
    const struct proxy *proxy = &client->tenant->gateway->options.proxy;
    struct egress_target target;
    char authority[AUTHORITY_MAX];

    const enum egress_verdict verdict = choose_target(client, shown, port, &target);
    if (verdict != EGRESS_ALLOWED) {
        deny_by_policy(client, &target, verdict);
        return;
    }

    /* A name that has an address here was exempt from the proxy, and private networks are local. */
    struct dial_request request = { .addresses = { target.address }, .address_count = 1 };
    if (target.name_only) {
        snprintf(authority, sizeof(authority), "%s:%u", target.name, port);
        request.tunnel = authority;
    } else if (target.name) {
        add_fallbacks(client, &target, &request);
    } else if (target.kind == ADDRESS_PUBLIC && proxy_takes_address(proxy, &target.address)) {
        request.tunnel = address_format_endpoint(&target.address, port, authority);
    }
    open_connection(client, fd, &target, false, &request);
}

/* With no descriptor left, a waiting connection would signal for ever. The spare one lets us
 * refuse it. */
static int accept_one(struct gateway *gateway, int listener_fd, struct sockaddr_in *ret_source)
{
    socklen_t size = sizeof(*ret_source);

    const int fd = accept4(listener_fd, (struct sockaddr *)ret_source, ret_source ? &size : NULL,
                           SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0)
        return fd;

    const int code = errno;
    if (code == EMFILE || code == ENFILE) {
        fd_close(&gateway->spare_fd);
        int refused = accept4(listener_fd, NULL, NULL, SOCK_CLOEXEC);
        reset_socket(&refused);
        gateway->spare_fd = fcntl(NETWORK_GATEWAY_FD_REPORT, F_DUPFD_CLOEXEC, 0);
    }
    return -code;
}

void connection_accept_redirected(struct tenant *tenant, int listener_fd)
{
    struct sockaddr_in source = { 0 }, original;
    socklen_t size = sizeof(original);

    AUTO_RESET int fd = accept_one(tenant->gateway, listener_fd, &source);
    if (fd < 0 || getsockopt(fd, SOL_IP, SO_ORIGINAL_DST, &original, &size) < 0)
        return;
    struct client *client = roster_identify(tenant, &source);
    if (!client)
        return;

    const uint32_t shown = ntohl(original.sin_addr.s_addr);
    const uint16_t port = ntohs(original.sin_port);
    if (shown != INSIDE_GATEWAY) {
        open_to_outside(client, &fd, shown, port);
    } else if (port != INSIDE_DNS_PORT) {
        open_to_host_port(client, &fd, port);
    } else if (has_room(client,
                        &(struct egress_target){ address_from_ipv4(shown), .port = port })) {
        dial_tune_socket(fd, TIGHT_BUFFER_BYTES);
        dns_serve_stream(client, take_fd(&fd));
    }
}

int connection_accept_host_port(struct client *client, int listener_fd, uint16_t port)
{
    AUTO_RESET int fd = accept_one(client->tenant->gateway, listener_fd, NULL);
    if (fd < 0)
        return fd;
    open_to_host_port(client, &fd, port);
    return 0;
}

void connection_review_all(struct client *client)
{
    struct connection *next;

    for (struct connection *connection = LIST_FIRST(&client->connections); connection;
         connection = next) {
        next = LIST_NEXT(connection, entry);
        review(connection);
    }
}

void connection_drop_all(struct client *client)
{
    while (!LIST_EMPTY(&client->connections))
        free_connection(LIST_FIRST(&client->connections), true);
}
