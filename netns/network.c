#include "netns/network.h"

#include <sys/socket.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/msg.h"
#include "base/str.h"
#include "netns/options.h"
#include "netns/protocol.h"
#include "netns/segment.h"
#include "netns/trust.h"

#define GATEWAY_PATIENCE_MS 10000
#define ALL_AUTHORITIES_PATH "/etc/bulkhead/ca-bundle.crt"
#define OWN_AUTHORITIES_PATH "/etc/bulkhead/ca-host.crt"
#define JAVA_AUTHORITIES_PATH "/etc/bulkhead/ca-bundle.jks"
#define POLICY_FILE "/policies/managed/bulkhead.json"

static const int host_port_families[] = { AF_INET, AF_INET6 };

struct host_port {
    uint16_t port;
    int fds[ARRAY_LEN(host_port_families)]; /* -1 where the sandbox cannot have it */
};

struct network_link {
    TAILQ_ENTRY(network_link) entry;
    struct network_workspace *workspace;
    int netns_fd;
    uint32_t owner;
    uint32_t address;
    bool attached;

    char *id;
    struct strv names;
    char *egress;
    bool own_grants;
    uint16_t own_port;

    char *granted_egress;
    struct host_port *host_ports;
    size_t host_port_count;

    const struct strv *bound; /* NULL for none; borrowed, as is the fd */
    int broker_fd;
};

struct network_workspace {
    TAILQ_ENTRY(network_workspace) entry;
    struct network *network;
    uint32_t slot;
    struct segment *segment;
    TAILQ_HEAD(, network_link) links;
};

/* What a sandbox trusts, and its files, which point into that. */
struct file_set {
    struct trust trust;
    struct network_file files[9];
};

struct network {
    TAILQ_HEAD(, network_workspace) workspaces;
    struct segment *spare;
    int gateway_fd;
    struct strv gateway_environment;

    struct file_set plain, extended;
    char *authority; /* that `extended` has, once it is filled */
};

DEFINE_CLEANUP(struct network *, network_free)
DEFINE_CLEANUP(struct network_link *, network_release)

/* An update that cannot be delivered is no error: a gateway that misses one is cut off, which makes
 * it exit, and its successor is told everything. Until then nothing gets out. */
static void send_update(struct network *network, struct msg *update)
{
    const int r = network->gateway_fd < 0 ? 0 : msg_send(network->gateway_fd, update);

    if (r < 0) {
        if (r != -EPIPE && r != -ECONNRESET)
            log_error("replacing the gateway, which missed an update: %s", strerror(-r));
        shutdown(network->gateway_fd, SHUT_RDWR);
        fd_close(&network->gateway_fd);
    }
    msg_done(update);
}

static void lend_fd(struct msg *update, int fd)
{
    const int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);

    if (copy < 0)
        update->bad = true;
    else
        msg_put_fd(update, copy);
}

static struct msg start_link_update(const struct network_link *link, enum gateway_update type)
{
    struct msg update = { .type = type };

    msg_put_u32(&update, link->workspace->slot);
    msg_put_u32(&update, link->address);
    return update;
}

static void announce_workspace(const struct network_workspace *workspace)
{
    struct msg update = { .type = UPDATE_SERVE_WORKSPACE };

    msg_put_u32(&update, workspace->slot);
    lend_fd(&update, workspace->segment->relay_fd);
    lend_fd(&update, workspace->segment->dns_fd);
    send_update(workspace->network, &update);
}

static void announce_bound(const struct network_link *link)
{
    struct msg update = start_link_update(link, UPDATE_SET_BOUND);

    msg_put_strv(&update, link->bound);
    lend_fd(&update, link->broker_fd);
    send_update(link->workspace->network, &update);
}

static void announce_link(const struct network_link *link)
{
    struct network *network = link->workspace->network;
    uint16_t ports[NETWORK_HOST_PORTS_MAX];

    for (size_t i = 0; i < link->host_port_count; i++)
        ports[i] = link->host_ports[i].port;

    struct msg update = start_link_update(link, UPDATE_SET_SANDBOX);
    msg_put_u32(&update, link->owner);
    msg_put_str(&update, link->id);
    msg_put_strv(&update, &link->names);
    msg_put_str(&update, link->egress);
    msg_put_str(&update, link->granted_egress);
    msg_put_bytes(&update, ports, link->host_port_count * sizeof(ports[0]));
    send_update(network, &update);
    if (link->bound)
        announce_bound(link);

    for (size_t i = 0; i < link->host_port_count; i++) {
        for (size_t j = 0; j < ARRAY_LEN(host_port_families); j++) {
            if (link->host_ports[i].fds[j] < 0)
                continue;
            update = start_link_update(link, UPDATE_SERVE_HOST_PORT);
            msg_put_u32(&update, ports[i]);
            lend_fd(&update, link->host_ports[i].fds[j]);
            send_update(network, &update);
        }
    }
}

const char *const network_trust_environment[] = {
    "SSL_CERT_FILE=" ALL_AUTHORITIES_PATH,
    "REQUESTS_CA_BUNDLE=" ALL_AUTHORITIES_PATH,
    "CURL_CA_BUNDLE=" ALL_AUTHORITIES_PATH,
    "GIT_SSL_CAINFO=" ALL_AUTHORITIES_PATH,
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH=" ALL_AUTHORITIES_PATH,
    "HTTPLIB2_CA_CERTS=" ALL_AUTHORITIES_PATH,
    "NODE_EXTRA_CA_CERTS=" OWN_AUTHORITIES_PATH,
    "DENO_CERT=" OWN_AUTHORITIES_PATH,
    NETWORK_JAVA_OPTIONS "=-Djavax.net.ssl.trustStore=" JAVA_AUTHORITIES_PATH,
    NULL,
};

static void list_files(struct file_set *set)
{
    /* With no search line, resolvers search the domain of the host name, which is an instance's id.
     * musl before 1.2.4 fails on this one, and ndots:0 keeps it from ever looking there. */
    static const char resolver[] =
        "nameserver " INSIDE_GATEWAY_TEXT "\nsearch .\noptions ndots:0\n";
    const struct trust *trust = &set->trust;

    set->files[0] = (struct network_file){ "/etc/resolv.conf", resolver, strlen(resolver) };
    if (trust->own.len == 0)
        return;

    const struct network_file authorities[] = {
        { ALL_AUTHORITIES_PATH, trust->all.data, trust->all.len },
        { OWN_AUTHORITIES_PATH, trust->own.data, trust->own.len },
        { JAVA_AUTHORITIES_PATH, trust->java.data, trust->java.len },
        { "/etc/chromium" POLICY_FILE, trust->chromium.data, trust->chromium.len },
        { "/etc/opt/chrome" POLICY_FILE, trust->chromium.data, trust->chromium.len },
        { "/etc/opt/chrome_for_testing" POLICY_FILE, trust->chromium.data, trust->chromium.len },
        { "/etc/opt/edge" POLICY_FILE, trust->chromium.data, trust->chromium.len },
    };
    _Static_assert(ARRAY_LEN(authorities) + 2 == ARRAY_LEN(set->files), "and an end");
    memcpy(set->files + 1, authorities, sizeof(authorities));
}

int network_open(const char *const *hidden, struct network **ret, struct error *err)
{
    CLEANUP(gateway_options_done) struct gateway_options options = { 0 };
    if (gateway_options_load(&options, err) < 0)
        return error_code(err);

    CLEANUP(network_freep) struct network *network = calloc(1, sizeof(*network));
    if (!network)
        return error_oom(err);
    TAILQ_INIT(&network->workspaces);
    network->gateway_fd = -1;

    if (gateway_options_export(&network->gateway_environment) < 0)
        return error_oom(err);
    for (size_t i = 0; hidden && hidden[i]; i++)
        if (strv_addf(&network->gateway_environment, GATEWAY_HIDE_VARIABLE "%zu=%s", i, hidden[i]) <
            0)
            return error_oom(err);
    if (trust_load(&network->plain.trust, err) < 0)
        return error_wrap(err, "read the host's certificate authorities");
    list_files(&network->plain);

    *ret = take_ptr(network);
    return 0;
}

void network_free(struct network *network)
{
    if (!network)
        return;

    fd_close(&network->gateway_fd);
    while (!TAILQ_EMPTY(&network->workspaces))
        network_release(TAILQ_FIRST(&TAILQ_FIRST(&network->workspaces)->links));
    segment_free(network->spare);
    strv_done(&network->gateway_environment);
    trust_done(&network->plain.trust);
    trust_done(&network->extended.trust);
    free(network->authority);
    free(network);
}

char *const *network_gateway_environment(const struct network *network)
{
    static char *const none[] = { NULL };
    return network->gateway_environment.items ?: none;
}

const char *network_authorities(const struct network *network)
{
    return buf_str(&network->plain.trust.all);
}

bool network_has_own_authorities(const struct network *network)
{
    return network->plain.trust.own.len > 0;
}

const struct network_file *network_sandbox_files(const struct network *network)
{
    return network->plain.files;
}

int network_files_trusting(struct network *network, const char *authority,
                           const struct network_file **ret_files, struct error *err)
{
    struct file_set *set = &network->extended;

    if (!streq(authority, network->authority)) {
        free(take_ptr(network->authority));
        trust_done(&set->trust);
        *set = (struct file_set){ 0 };
        if (trust_extend(&set->trust, &network->plain.trust, authority) < 0 ||
            str_set(&network->authority, authority) < 0)
            return error_oom(err);
        list_files(set);
    }
    *ret_files = set->files;
    return 0;
}

int network_connect_gateway(struct network *network, struct error *err)
{
    int fds[2];

    if (msg_socketpair(fds, err) < 0)
        return error_wrap(err, "connect the gateway");

    AUTO_CLOSE int ours = fds[0], theirs = fds[1];
    if (setsockopt(ours, SOL_SOCKET, SO_SNDTIMEO, TIMEVAL_MS(GATEWAY_PATIENCE_MS),
                   sizeof(struct timeval)) < 0 ||
        shutdown(ours, SHUT_RD) < 0)
        return error_set(err, errno, "connect the gateway");

    fd_close(&network->gateway_fd);
    network->gateway_fd = take_fd(&ours);
    return take_fd(&theirs);
}

int network_replay(struct network *network, struct error *err)
{
    struct network_workspace *workspace;
    struct network_link *link;

    /* Sandboxes come first, or the connections that have queued up would be from strangers. */
    TAILQ_FOREACH(workspace, &network->workspaces, entry) {
        TAILQ_FOREACH(link, &workspace->links, entry)
            if (link->attached)
                announce_link(link);
        announce_workspace(workspace);
    }
    return network->gateway_fd < 0 ? error_say(err, EPIPE, "the gateway takes no updates") : 0;
}

int network_prepare(struct network *network, struct error *err)
{
    if (!network->spare && segment_new(&network->spare, err) < 0)
        return error_wrap(err, "make a workspace's network");
    return 0;
}

static struct network_workspace *find_workspace(const struct network *network, uint32_t slot)
{
    struct network_workspace *workspace;

    TAILQ_FOREACH(workspace, &network->workspaces, entry)
        if (workspace->slot == slot)
            break;
    return workspace;
}

/* Puts a link into its workspace, which is made if this is its first. */
static int enrol_link(struct network *network, uint32_t slot, struct network_link *link,
                      struct error *err)
{
    struct network_workspace *workspace = find_workspace(network, slot);

    if (!workspace) {
        if (network_prepare(network, err) < 0)
            return error_code(err);
        workspace = calloc(1, sizeof(*workspace));
        if (!workspace)
            return error_oom(err);
        workspace->network = network;
        workspace->slot = slot;
        workspace->segment = take_ptr(network->spare);
        TAILQ_INIT(&workspace->links);
        TAILQ_INSERT_HEAD(&network->workspaces, workspace, entry);
        announce_workspace(workspace);
    }

    link->workspace = workspace;
    TAILQ_INSERT_TAIL(&workspace->links, link, entry);
    return 0;
}

static void remove_workspace(struct network_workspace *workspace)
{
    struct msg update = { .type = UPDATE_FORGET_WORKSPACE };

    msg_put_u32(&update, workspace->slot);
    send_update(workspace->network, &update);
    TAILQ_REMOVE(&workspace->network->workspaces, workspace, entry);
    segment_free(workspace->segment);
    free(workspace);
}

static void close_host_ports(struct network_link *link)
{
    for (size_t i = 0; i < link->host_port_count; i++)
        for (size_t j = 0; j < ARRAY_LEN(host_port_families); j++)
            if (link->host_ports[i].fds[j] >= 0) {
                /* The gateway has a copy, which must not keep the port from being used again. */
                shutdown(link->host_ports[i].fds[j], SHUT_RDWR);
                fd_close(&link->host_ports[i].fds[j]);
            }
    free(take_ptr(link->host_ports));
    link->host_port_count = 0;
}

/* Returns the link's listener for this port, a new one if it has none, or a negative errno. */
static int take_listener(struct network_link *link, uint16_t port, size_t family, struct error *err)
{
    for (size_t i = 0; i < link->host_port_count; i++)
        if (link->host_ports[i].port == port && link->host_ports[i].fds[family] >= 0)
            return take_fd(&link->host_ports[i].fds[family]);

    if (port == link->own_port)
        return -EADDRINUSE;
    return segment_listen_in_sandbox(link->netns_fd, host_port_families[family], port, err);
}

/* Whatever fails here, nothing that was revoked stays in force. */
static int apply_grants(struct network_link *link, const struct network_grants *grants,
                        struct error *err)
{
    const size_t count = grants->host_port_count;
    struct host_port *ports = calloc(count + 1, sizeof(*ports));
    int r = 0;

    free(link->granted_egress);
    link->granted_egress = strdup(grants->egress ? grants->egress : "none");
    if (!ports || !link->granted_egress)
        r = error_oom(err);
    if (count > NETWORK_HOST_PORTS_MAX) {
        r = error_say(err, E2BIG, "a workspace may have %d host ports", NETWORK_HOST_PORTS_MAX);
        free(take_ptr(ports));
    }

    for (size_t i = 0; ports && i < count; i++) {
        ports[i].port = grants->host_ports[i];
        for (size_t family = 0; family < ARRAY_LEN(host_port_families); family++) {
            struct error why;
            const int fd = take_listener(link, ports[i].port, family, &why);
            ports[i].fds[family] = MAX(fd, -1);
            /* The server's own port stays its own, and a host need not have IPv6. */
            if (fd < 0 && fd != -EADDRINUSE && fd != -EAFNOSUPPORT && fd != -EADDRNOTAVAIL) {
                *err = why;
                r = fd;
            }
        }
    }

    close_host_ports(link);
    link->host_ports = ports;
    link->host_port_count = ports ? count : 0;
    return r;
}

static int describe_link(struct network_link *link, const struct network_request *request)
{
    link->netns_fd = request->netns_fd;
    link->owner = request->owner;
    link->own_grants = request->own_grants;
    link->own_port = request->own_port;

    /* To the gateway, an empty policy means that the instance has none of its own. */
    if (str_set(&link->id, request->id) < 0 ||
        str_set(&link->egress, streq(request->egress, "") ? "none" : request->egress) < 0)
        return -ENOMEM;
    for (const char *const *name = request->names; name && *name; name++)
        if (strlen(*name) <= NAME_LENGTH_MAX && strv_add(&link->names, *name) < 0)
            return -ENOMEM;
    return 0;
}

int network_attach(struct network *network, const struct network_request *request,
                   struct network_link **ret, struct error *err)
{
    CLEANUP(network_releasep) struct network_link *link = calloc(1, sizeof(*link));
    if (!link || describe_link(link, request) < 0)
        return error_oom(err);

    if (enrol_link(network, request->workspace, link, err) < 0)
        return error_code(err);
    if (segment_join(link->workspace->segment, link->netns_fd, &link->address, err) < 0 ||
        apply_grants(link, &request->grants, err) < 0)
        return error_wrap(err, "join the workspace's network");

    link->attached = true;
    announce_link(link);
    *ret = take_ptr(link);
    return 0;
}

uint32_t network_link_address(const struct network_link *link)
{
    return link->address;
}

void network_detach(struct network_link *link)
{
    if (!link)
        return;

    if (link->attached) {
        struct msg update = start_link_update(link, UPDATE_FORGET_SANDBOX);
        send_update(link->workspace->network, &update);
        link->attached = false;
    }
    close_host_ports(link);
}

void network_release(struct network_link *link)
{
    if (!link)
        return;

    network_detach(link);
    if (link->workspace) {
        if (link->address)
            segment_leave(link->workspace->segment, link->address);
        TAILQ_REMOVE(&link->workspace->links, link, entry);
        if (TAILQ_EMPTY(&link->workspace->links))
            remove_workspace(link->workspace);
    }
    free(link->id);
    strv_done(&link->names);
    free(link->egress);
    free(link->granted_egress);
    free(link);
}

int network_set_egress(struct network_link *link, const char *egress, struct error *err)
{
    if (streq(link->egress, egress))
        return 0;
    if (str_set(&link->egress, egress) < 0)
        return error_oom(err);
    if (link->attached)
        announce_link(link);
    return 0;
}

void network_set_bound(struct network_link *link, const struct strv *endpoints, int broker_fd)
{
    link->bound = endpoints;
    link->broker_fd = broker_fd;
    if (link->attached)
        announce_bound(link);
}

int network_set_grants(struct network *network, uint32_t slot, const struct network_grants *grants,
                       struct error *err)
{
    struct network_workspace *workspace = find_workspace(network, slot);
    struct network_link *link;
    int r = 0;

    if (!workspace)
        return 0;

    TAILQ_FOREACH(link, &workspace->links, entry) {
        if (!link->attached || link->own_grants)
            continue;
        if (apply_grants(link, grants, err) < 0)
            r = error_wrap(err, "apply the workspace's grants");
        announce_link(link);
    }
    return r;
}
