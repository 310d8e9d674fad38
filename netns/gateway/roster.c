#include "netns/gateway/roster.h"

#include "base/fd.h"
#include "base/log.h"
#include "base/msg.h"
#include "base/str.h"
#include "netns/gateway/connection.h"
#include "netns/gateway/dns.h"
#include "netns/gateway/report.h"
#include "netns/protocol.h"

struct host_port_listener {
    LIST_ENTRY(host_port_listener) entry;
    struct client *client;
    uint16_t port;
    struct event *event;
};

/* Takes the descriptor over, unless it fails. */
static struct event *watch(struct gateway *gateway, int *fd, event_callback_fn ready,
                           void *userdata)
{
    struct event *event = event_new(gateway->base, *fd, EV_READ | EV_PERSIST, ready, userdata);
    if (!event)
        return NULL;
    if (event_add(event, NULL) < 0) {
        event_free(event);
        return NULL;
    }
    take_fd(fd);
    return event;
}

static void unwatch(struct event *event)
{
    if (!event)
        return;
    const int fd = event_get_fd(event);
    event_free(event);
    close(fd);
}

static struct tenant *find_tenant(const struct gateway *gateway, uint32_t slot)
{
    struct tenant *tenant;

    LIST_FOREACH(tenant, &gateway->tenants, entry)
        if (tenant->slot == slot)
            break;
    return tenant;
}

static struct client *find_client(const struct tenant *tenant, uint32_t address)
{
    struct client *client = NULL;

    if (tenant)
        LIST_FOREACH(client, &tenant->clients, entry)
            if (client->address == address)
                break;
    return client;
}

struct client *roster_find_name(const struct tenant *tenant, const char *name)
{
    struct client *client;

    LIST_FOREACH(client, &tenant->clients, entry)
        if (strv_contains(&client->names, name))
            break;
    return client;
}

bool roster_has_host_port(const struct client *client, uint16_t port)
{
    for (size_t i = 0; i < client->host_port_count; i++)
        if (client->host_ports[i] == port)
            return true;
    return false;
}

static void free_listener(struct host_port_listener *listener)
{
    LIST_REMOVE(listener, entry);
    unwatch(listener->event);
    free(listener);
}

static void free_listeners(struct client *client)
{
    while (!LIST_EMPTY(&client->listeners))
        free_listener(LIST_FIRST(&client->listeners));
}

static struct quota *hold_quota(struct gateway *gateway, uint32_t slot)
{
    struct quota *quota;

    LIST_FOREACH(quota, &gateway->quotas, entry)
        if (quota->slot == slot)
            break;
    if (!quota) {
        quota = calloc(1, sizeof(*quota));
        if (!quota)
            return NULL;
        quota->slot = slot;
        LIST_INSERT_HEAD(&gateway->quotas, quota, entry);
    }
    quota->client_count++;
    return quota;
}

static void release_quota(struct quota *quota)
{
    if (!quota || --quota->client_count > 0)
        return;
    LIST_REMOVE(quota, entry);
    free(quota);
}

static void free_client(struct client *client)
{
    report_flush(client);
    free_listeners(client);
    connection_drop_all(client);
    dns_drop_all(client);
    release_quota(client->quota);
    leases_done(&client->leases);
    egress_done(&client->wish);
    egress_done(&client->grant);
    strv_done(&client->names);
    strv_done(&client->bound);
    fd_close(&client->broker_fd);
    LIST_REMOVE(client, entry);
    free(client->id);
    free(client);
}

static void free_tenant(struct tenant *tenant)
{
    while (!LIST_EMPTY(&tenant->clients))
        free_client(LIST_FIRST(&tenant->clients));
    unwatch(tenant->relay_listener);
    unwatch(tenant->dns_listener);
    LIST_REMOVE(tenant, entry);
    free(tenant);
}

static struct tenant *ensure_tenant(struct gateway *gateway, uint32_t slot)
{
    struct tenant *tenant = find_tenant(gateway, slot);
    if (tenant)
        return tenant;

    tenant = calloc(1, sizeof(*tenant));
    if (tenant) {
        tenant->gateway = gateway;
        tenant->slot = slot;
        tenant->serial = gateway->tenants_made++;
        LIST_INSERT_HEAD(&gateway->tenants, tenant, entry);
    }
    return tenant;
}

static void on_redirected(int fd, UNUSED short what, void *userdata)
{
    connection_accept_redirected(userdata, fd);
}

static void on_datagram(int fd, UNUSED short what, void *userdata)
{
    dns_receive(userdata, fd);
}

static void on_host_port(int fd, UNUSED short what, void *userdata)
{
    struct host_port_listener *listener = userdata;

    /* The launcher has shut it down, and would have it signal for ever. */
    if (connection_accept_host_port(listener->client, fd, listener->port) == -EINVAL)
        free_listener(listener);
}

static int serve_workspace(struct gateway *gateway, uint32_t slot, struct msg *update)
{
    AUTO_CLOSE int relay_fd = msg_get_fd(update);
    AUTO_CLOSE int dns_fd = msg_get_fd(update);
    struct tenant *tenant = ensure_tenant(gateway, slot);
    if (!tenant)
        return -ENOMEM;
    if (msg_end(update) < 0 || tenant->relay_listener)
        return -EBADMSG;

    tenant->relay_listener = watch(gateway, &relay_fd, on_redirected, tenant);
    tenant->dns_listener = watch(gateway, &dns_fd, on_datagram, tenant);
    return tenant->relay_listener && tenant->dns_listener ? 0 : -ENOMEM;
}

/* A policy that does not parse admits nothing. */
static void set_policy(struct client *client, struct egress_policy *policy, const char *text)
{
    struct error err;

    egress_done(policy);
    if (egress_parse(text, policy, &err) < 0)
        log_error("sandbox %s may reach nothing: %s", client->id, err.text);
}

/* Only single labels: no sandbox can stand in for a name outside. */
static int add_names(struct client *client, const struct strv *names)
{
    char label[NAME_LENGTH_MAX + 1];

    STRV_FOREACH(name, names) {
        if (!name_normalise(name, strlen(name), label) || strchr(label, '.'))
            continue;
        if (strv_add(&client->names, label) < 0)
            return -ENOMEM;
    }
    return 0;
}

static int set_sandbox(struct gateway *gateway, uint32_t slot, struct msg *update)
{
    AUTO_STRV struct strv names = { 0 };
    size_t port_bytes;

    const uint32_t address = msg_get_u32(update);
    const uint32_t owner = msg_get_u32(update);
    const char *id = msg_get_str(update);
    msg_get_strv(update, &names);
    const char *wish = msg_get_str(update);
    const char *grant = msg_get_str(update);
    const void *ports = msg_get_bytes(update, &port_bytes);
    if (msg_end(update) < 0 || port_bytes > NETWORK_HOST_PORTS_MAX * sizeof(uint16_t))
        return -EBADMSG;

    struct tenant *tenant = ensure_tenant(gateway, slot);
    if (!tenant)
        return -ENOMEM;

    struct client *client = find_client(tenant, address);
    if (!client) {
        client = calloc(1, sizeof(*client));
        if (!client)
            return -ENOMEM;
        client->tenant = tenant;
        client->address = address;
        client->broker_fd = -1;
        leases_init(&client->leases);
        LIST_INSERT_HEAD(&tenant->clients, client, entry);
        client->quota = hold_quota(gateway, owner);
        if (!client->quota || str_set(&client->id, id) < 0 || add_names(client, &names) < 0)
            return -ENOMEM;
    }

    client->has_wish = !str_empty(wish);
    set_policy(client, &client->wish, wish);
    set_policy(client, &client->grant, grant);
    if (port_bytes > 0)
        memcpy(client->host_ports, ports, port_bytes);
    client->host_port_count = port_bytes / sizeof(uint16_t);
    free_listeners(client); /* the launcher sends those that remain again */
    connection_review_all(client);
    return 0;
}

static int serve_host_port(struct gateway *gateway, uint32_t slot, struct msg *update)
{
    struct client *client = find_client(find_tenant(gateway, slot), msg_get_u32(update));
    const uint16_t port = (uint16_t)msg_get_u32(update);
    AUTO_CLOSE int fd = msg_get_fd(update);
    if (msg_end(update) < 0 || !client)
        return -EBADMSG;

    struct host_port_listener *listener = calloc(1, sizeof(*listener));
    if (!listener)
        return -ENOMEM;
    listener->client = client;
    listener->port = port;
    listener->event = watch(gateway, &fd, on_host_port, listener);
    LIST_INSERT_HEAD(&client->listeners, listener, entry);
    return listener->event ? 0 : -ENOMEM;
}

static int set_bound(struct gateway *gateway, uint32_t slot, struct msg *update)
{
    struct client *client = find_client(find_tenant(gateway, slot), msg_get_u32(update));
    if (!client)
        return -EBADMSG;

    strv_done(&client->bound);
    fd_close(&client->broker_fd);
    msg_get_strv(update, &client->bound);
    client->broker_fd = msg_get_fd(update);
    return msg_end(update);
}

static int carry_out(struct gateway *gateway, struct msg *update)
{
    const uint32_t slot = msg_get_u32(update);
    struct tenant *tenant;
    struct client *client;

    switch (update->type) {
    case UPDATE_SERVE_WORKSPACE:
        return serve_workspace(gateway, slot, update);
    case UPDATE_SET_SANDBOX:
        return set_sandbox(gateway, slot, update);
    case UPDATE_SERVE_HOST_PORT:
        return serve_host_port(gateway, slot, update);
    case UPDATE_SET_BOUND:
        return set_bound(gateway, slot, update);
    case UPDATE_FORGET_SANDBOX:
        client = find_client(find_tenant(gateway, slot), msg_get_u32(update));
        if (client)
            free_client(client);
        return msg_end(update);
    case UPDATE_FORGET_WORKSPACE:
        tenant = find_tenant(gateway, slot);
        if (tenant)
            free_tenant(tenant);
        return msg_end(update);
    default:
        return -EBADMSG;
    }
}

static void read_updates(struct gateway *gateway)
{
    AUTO_MSG struct msg update = { 0 };
    int r;

    while ((r = msg_recv(NETWORK_GATEWAY_FD_CONTROL, &update)) > 0) {
        r = carry_out(gateway, &update);
        if (r < 0)
            break;
    }
    if (r == -EAGAIN)
        return;

    if (r < 0) {
        log_error("cannot carry out the launcher's update: %s", strerror(-r));
        gateway->failed = true;
    }
    event_base_loopbreak(gateway->base);
}

static void on_updates(UNUSED int fd, UNUSED short what, void *userdata)
{
    read_updates(userdata);
}

struct client *roster_identify(struct tenant *tenant, const struct sockaddr_in *source)
{
    struct gateway *gateway = tenant->gateway;
    const uint32_t slot = tenant->slot;
    const uint64_t serial = tenant->serial;
    const uint32_t address = ntohl(source->sin_addr.s_addr);

    struct client *client = find_client(tenant, address);
    if (client)
        return client;

    /* A sandbox is announced before it starts, but its first packet can overtake the news. */
    read_updates(gateway);

    /* The news may also be of a new network, where a dead sandbox's address is another's. */
    tenant = find_tenant(gateway, slot);
    if (gateway->failed || !tenant || tenant->serial != serial)
        return NULL;
    return find_client(tenant, address);
}

int roster_start(struct gateway *gateway, struct error *err)
{
    int fd = NETWORK_GATEWAY_FD_CONTROL;

    const int r = fd_set_nonblock(fd, true);
    if (r < 0)
        return error_set(err, r, "use the control socket");
    gateway->updates = watch(gateway, &fd, on_updates, gateway);
    return gateway->updates ? 0 : error_say(err, EIO, "cannot watch the control socket");
}

void roster_stop(struct gateway *gateway)
{
    while (!LIST_EMPTY(&gateway->tenants))
        free_tenant(LIST_FIRST(&gateway->tenants));
    unwatch(take_ptr(gateway->updates));
}
