#include "manager/fleet/fleet.h"

#include "base/file.h"
#include "base/log.h"
#include "manager/agentarea/agentarea.h"
#include "manager/core/metrics.h"
#include "manager/fleet/state.h"
#include "manager/peers/fronts.h"
#include "manager/tenant/secrets_internal.h"

#include <event2/util.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>

enum {
    TICK_MS = 1000,
    IDENTITY_MAX_BYTES = 64 * 1024,
    UNACKNOWLEDGED_MS = 5000,
};

/* Returns a socket for that address, which must have a port. */
static int open_socket(const char *text, struct sockaddr_storage *address, int *len)
{
    /* A lost host says nothing, so only probes find that out during a quiet call. */
    static const struct {
        int level, name, value;
    } options[] = {
        { SOL_SOCKET, SO_REUSEADDR, 1 },   { IPPROTO_TCP, TCP_NODELAY, 1 },
        { SOL_SOCKET, SO_KEEPALIVE, 1 },   { IPPROTO_TCP, TCP_KEEPIDLE, 3 },
        { IPPROTO_TCP, TCP_KEEPINTVL, 1 }, { IPPROTO_TCP, TCP_KEEPCNT, 5 },
    };

    *len = sizeof *address;
    if (!text || evutil_parse_sockaddr_port(text, (struct sockaddr *)address, len) < 0 ||
        ((struct sockaddr_in *)address)->sin_port == 0)
        return -EINVAL;
    AUTO_CLOSE int fd = socket(address->ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    for (size_t i = 0; i < ARRAY_LEN(options); i++)
        if (fd < 0 ||
            setsockopt(fd, options[i].level, options[i].name, &options[i].value, sizeof(int)) < 0)
            return -errno;
    return take_fd(&fd);
}

static int dial(struct manager *manager, const char *host)
{
    struct sockaddr_storage address;
    int len;
    AUTO_CLOSE int fd =
        open_socket(entry_text(manager->fleet, ENTRY_HOST, host, "address"), &address, &len);

    if (fd < 0)
        return fd;
    if (setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &(int){ UNACKNOWLEDGED_MS }, sizeof(int)) <
            0 ||
        (connect(fd, (struct sockaddr *)&address, (socklen_t)len) < 0 && errno != EINPROGRESS))
        return -errno;
    return take_fd(&fd);
}

static void dial_for_self(void *arg, const char *host)
{
    const struct fleet *fleet = arg;

    hosts_take_socket(fleet->forwarder.hosts, host, MAX(dial(fleet->manager, host), -1));
}

static void on_acceptable(evutil_socket_t listen_fd, UNUSED short what, void *arg)
{
    struct fleet *fleet = arg;
    int fd = accept4(listen_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

    if (fd >= 0 && fleet->manager->exiting)
        close(fd); /* before the handshake, so the other host tries again */
    else if (fd >= 0)
        fronts_adopt_host(fleet->manager, fd);
    else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED)
        event_del(fleet->listener); /* until the next tick, or it would spin the loop */
}

static int listen_for_hosts(struct fleet *fleet, struct error *err)
{
    const char *text = fleet->manager->settings.fleet_address;
    struct sockaddr_storage address;
    int len;
    AUTO_CLOSE int fd = open_socket(text, &address, &len);

    if (fd == -EINVAL || str_after(text, "0.0.0.0:") || str_after(text, "[::]:"))
        return error_say(err, EINVAL,
                         "BULKHEAD_FLEET_ADDRESS must be an IP address that the other hosts can "
                         "reach, and a port, like 10.0.0.1:8001");
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, (socklen_t)len) < 0 ||
        listen(fd, SOMAXCONN) < 0)
        return error_set(err, errno, "BULKHEAD_FLEET_ADDRESS: listen on %s", text);
    fleet->listener =
        event_new(fleet->manager->base, fd, EV_READ | EV_PERSIST, on_acceptable, fleet);
    if (!fleet->listener)
        return error_oom(err);
    take_fd(&fd);
    return 0;
}

static int take_identity(struct fleet *fleet, struct error *err)
{
    const char *path = fleet->manager->settings.fleet_identity;
    struct msg m = { .type = FRONT_IDENTITY };
    AUTO_WIPE char *text = NULL;
    STACK_OF(X509) *chain = NULL;

    if (file_read(AT_FDCWD, path, IDENTITY_MAX_BYTES, &text, err) < 0 ||
        hosts_set_identity(fleet->forwarder.hosts, text, err) < 0)
        return error_wrap(err, "BULKHEAD_FLEET_IDENTITY: cannot use the certificate in %s", path);
    SSL_CTX_get0_chain_certs(hosts_tls(fleet->forwarder.hosts), &chain);
    certificate_digest(sk_X509_value(chain, 0), fleet->authority);
    fleet->name = hosts_own_name(fleet->forwarder.hosts);
    msg_put_str(&m, text);
    fronts_put_whole(fleet->manager, &m);
    return 0;
}

static void watch_grace(const struct fleet *fleet)
{
    struct msg m = { .type = FRONT_CUT_OFF };

    msg_put_u32(&m, clock_wall_ms() > fleet->heard_ms + fleet->manager->settings.fleet_grace_ms);
    fronts_put_whole(fleet->manager, &m);
}

static void set_gauges(const struct fleet *fleet)
{
    size_t waiting = 0;

    for (struct workspace *w = NULL; (w = workspace_next(fleet->manager, w));)
        waiting += w->volumes_host != NULL;
    metrics_set(fleet->manager, METRICS_FLEET_UP, fleet->online_since_ms > 0);
    metrics_set(fleet->manager, METRICS_FLEET_WAITING, waiting);
}

static void on_tick(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct fleet *fleet = arg;
    struct error err;

    event_add(fleet->listener, NULL);
    watch_grace(fleet);
    set_gauges(fleet);
    fleet_beat(fleet);
    tenures_review_soon(fleet);
    if (fleet->mirror.has_backlog && fleet->mirror.online) {
        struct store_batch *batch = store_batch_new();

        mirror_flush(batch);
        if (store_commit(fleet->manager->store, batch, NULL, NULL, &err) < 0)
            log_warn("%s", err.text);
    }
}

static void on_landed(struct store_mirror *hooks)
{
    struct fleet *fleet = CONTAINER_OF(hooks, struct fleet, mirror.hooks);

    news_spread(fleet, fleet->mirror.serial);
}

static int refuse_member(UNUSED const struct store_row *row, UNUSED void *arg, struct error *err)
{
    return error_say(err, EPERM,
                     "this state directory is a fleet's, whose workspaces may be on other hosts by "
                     "now; set BULKHEAD_FLEET_DATABASE_URL again");
}

static int refuse_namesake(const struct store_row *row, void *fleet, struct error *err)
{
    const char *id = store_row_text(row, 0);
    const char *workspace = entry_text(fleet, ENTRY_INSTANCE, id, "workspace");

    if (!workspace || streq(workspace, store_row_text(row, 1)))
        return 0;
    return error_say(err, EEXIST,
                     "this host and the fleet each have an instance %s; remove one of the two "
                     "before this host joins",
                     id);
}

/* People, and their tokens that name no workspace, go to the fleet at once. Each workspace follows
 * when this host holds a cell. */
static int join(struct fleet *fleet, struct error *err)
{
    if (store_read(fleet->manager->store, "SELECT id, workspace FROM instances", refuse_namesake,
                   fleet, err) < 0)
        return error_code(err);

    struct store_batch *batch = store_batch_new();
    mirror_add_all(batch, NULL);
    directory_put(fleet, ENTRY_SELF, "name", link_args("name", fleet->name, NULL), batch);
    return store_commit_wait(fleet->manager->store, batch, err);
}

static int meet_fleet(struct fleet *fleet, struct error *err)
{
    const char *known_as = entry_text(fleet, ENTRY_SELF, "name", "name");

    if (known_as && !streq(known_as, fleet->name))
        return error_say(err, EINVAL,
                         "BULKHEAD_FLEET_IDENTITY has the certificate of host %s, but this state "
                         "directory is that of host %s",
                         fleet->name, known_as);
    int r = fleet_greet(fleet, err);
    if (r == -ENOTCONN && known_as)
        return 0;
    if (r < 0)
        return r == -EPROTO ? error_wrap(err, LINK_SETTING) : r;
    return known_as ? 0 : join(fleet, err);
}

struct sorting {
    struct fleet *fleet;
    struct error *err;
    int result;
};

/* Its servers must not start, even for a moment. */
static void put_away_if_lost(UNUSED const char *id, void *value, void *arg)
{
    const struct tenure *tenure = value;
    struct sorting *sorting = arg;
    struct manager *manager = sorting->fleet->manager;
    struct workspace *workspace = workspace_find(manager, tenure->id);

    if (sorting->result < 0 || !tenure->stored || tenure->serving || !workspace || workspace->away)
        return;
    struct store_batch *batch = store_batch_new();
    sorting->result = holdings_put_away(workspace, batch, sorting->err);
    if (sorting->result < 0)
        store_batch_free(batch);
    else
        sorting->result = store_commit_wait(manager->store, batch, sorting->err);
    directory_publish(sorting->fleet, tenure->id);
}

static int sort_workspaces(struct fleet *fleet, struct error *err)
{
    struct sorting sorting = { fleet, err };

    for (struct workspace *w = NULL; (w = workspace_next(fleet->manager, w));) {
        const char *host = entry_text(fleet, ENTRY_PLACEMENT, w->id, "host");
        const struct tenure *tenure = map_get(&fleet->tenures, w->id);

        if (host && !streq(host, fleet->name) && !(tenure && tenure->stored))
            return error_say(err, EEXIST,
                             "this host and the fleet each have a workspace %s; remove one of the "
                             "two before this host joins",
                             w->id);
    }
    map_each(&fleet->tenures, put_away_if_lost, &sorting);
    return sorting.result;
}

int fleet_start(struct manager *manager, struct error *err)
{
    static const struct fronts_fleet_hooks fronts_hooks = { dial, departure_note_busy };
    const struct settings *settings = &manager->settings;

    if (!settings->fleet_database_url)
        return store_read(manager->store, "SELECT 1 FROM tenures LIMIT 1", refuse_member, NULL,
                          err);

    struct fleet *fleet = manager->fleet = calloc(1, sizeof *fleet);
    if (!fleet)
        return error_oom(err);
    fleet->manager = manager;
    TAILQ_INIT(&fleet->orders);
    fleet->forwarder = (struct forwarder){
        manager->base,
        hosts_new(manager->base, dial_for_self, fleet),
        dispatch_route,
        settings->startup_timeout_ms,
    };
    if (!fleet->forwarder.hosts)
        return error_oom(err);
    if (take_identity(fleet, err) < 0 || listen_for_hosts(fleet, err) < 0)
        return error_code(err);

    fleet->link = (struct link){ settings->fleet_database_url, fleet->name, fleet->authority };
    fleet->mirror.link = fleet->link;
    fleet->mirror.host_key = &manager->secrets->keyring.data;
    fleet->mirror.hooks.landed = on_landed;
    fronts_set_fleet_hooks(manager, &fronts_hooks);
    if (mirror_start(&fleet->mirror, manager->store, err) < 0 || tenures_load(fleet, err) < 0 ||
        directory_load(fleet, err) < 0 || meet_fleet(fleet, err) < 0 ||
        sort_workspaces(fleet, err) < 0)
        return error_code(err);
    return cells_add_routes(manager, err);
}

int fleet_begin_work(struct manager *manager, struct error *err)
{
    static const struct api_fleet_hooks api_hooks = { dispatch, news_hold_reply };
    struct fleet *fleet = manager->fleet;

    if (!fleet)
        return 0;
    fleet->review = event_new(manager->base, -1, 0, tenures_review, fleet);
    fleet->tick = event_new(manager->base, -1, EV_PERSIST, on_tick, fleet);
    if (!fleet->review || !fleet->tick || event_add(fleet->tick, TIMEVAL_MS(TICK_MS)) < 0)
        return error_oom(err);
    if (ask_start(fleet, err) < 0 || news_start(fleet, err) < 0)
        return error_code(err);
    api_set_fleet_hooks(manager, &api_hooks);
    agentarea_intercept(manager, orders_intercept);
    fleet->recheck_people = true;
    on_tick(-1, 0, fleet);
    log_info("this is host %s of a fleet", fleet->name);
    return 0;
}

void fleet_end_work(struct manager *manager)
{
    struct fleet *fleet = manager->fleet;

    if (!fleet)
        return;
    api_set_fleet_hooks(manager, NULL);
    event_drop(&fleet->tick);
    event_drop(&fleet->review);
    ask_stop(fleet);
    news_stop(fleet);
    forwarder_done(&fleet->forwarder);
    gatherings_end(fleet);
    outflows_end(fleet);
    orders_drop(fleet);
    tenures_free(fleet);
}

void fleet_stop(struct manager *manager)
{
    struct fleet *fleet = manager->fleet;

    if (!fleet)
        return;
    fronts_set_fleet_hooks(manager, NULL);
    mirror_stop(&fleet->mirror, manager->store);
    link_done(&fleet->link);
    tenures_free(fleet);
    directory_free(fleet);
    map_done(&fleet->tended);
    hosts_free(fleet->forwarder.hosts);
    if (fleet->listener)
        close(event_get_fd(fleet->listener));
    event_drop(&fleet->listener);
    free(take_ptr(manager->fleet));
}
