/* A front in a fleet: which workspaces are elsewhere, the way there, and the way in from there.
 *
 * The way there is a backend inside this process, on a trunk like a worker's. So a forwarded call
 * is read, bounded and answered by the same code as any other. */
#include "front/state.h"

#include "base/fd.h"
#include "base/log.h"
#include "base/str.h"
#include "base/units.h"
#include "front/forward.h"
#include "http/backend.h"

#include <sys/socket.h>

#define SESSION_HEADER "Mcp-Session-Id"
#define SESSION_HOST_MARK '@'

struct front_fleet {
    struct forwarder forwarder;
    struct front *front;
    struct tenant *tenant; /* held; stands for all that is elsewhere */
    struct backend *backend;
    struct backend_front *requests;
    struct trunk *trunk;
    struct trunk_config config;
};

static const char *route(struct forwarder *forwarder, const char *workspace)
{
    const struct front *front = CONTAINER_OF(forwarder, struct front_fleet, forwarder)->front;

    return map_get(&front->directory.routes, workspace) ?: hosts_own_name(forwarder->hosts);
}

static void dial(void *arg, const char *host)
{
    const struct front *front = arg;

    msg_put_str(trunk_begin(front->manager.trunk, FRONT_DIAL), host);
    trunk_end(front->manager.trunk);
}

/* admit.c has put the workspace where a worker finds the instance's key. */
static struct http_budget *charge(void *arg, struct http_request *req)
{
    struct front *front = arg;
    const char *id = str_after(req->instance_key, FORWARD_TO_HOST) ? NULL : req->instance_key;
    AUTO_FREE char *hub = id ? NULL : str_format(HUB_MARK "%s", req->caller.id);
    struct tenant *tenant = id || hub ? tenant_acquire(front, id ?: hub) : NULL;

    if (!tenant) {
        http_abort(req);
        return NULL;
    }
    *(struct tenant **)req->context = tenant;
    tenant->forwarded.limit_bytes = http_budget_for(front->settings.body_bytes, 0).limit_bytes;
    return &tenant->forwarded;
}

static void handle(void *front, struct http_request *req)
{
    forward(&((struct front *)front)->fleet->forwarder, req, req->instance_key);
}

static void release(struct http_request *req)
{
    tenant_release(*(struct tenant **)req->context);
}

static bool hear(void *fleet, struct msg *m)
{
    return backend_receive(((struct front_fleet *)fleet)->requests, m);
}

static void part(void *arg, UNUSED int result)
{
    struct front_fleet *fleet = arg;

    backend_remove_front(take_ptr(fleet->requests));
    trunk_free(take_ptr(fleet->trunk));
}

static bool join(struct front_fleet *fleet)
{
    int pair[2];

    part(fleet, 0);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) < 0)
        return false;
    AUTO_CLOSE int fd = pair[1];
    return (fleet->trunk = trunk_new(fleet->front->base, pair[0], &fleet->config, fleet)) &&
           (fleet->requests = backend_add_front(fleet->backend, fleet->trunk)) &&
           upstream_join(&fleet->tenant->worker, take_fd(&fd), upstream_receive) == 0;
}

void fleet_send_back(struct connection *c)
{
    reply_add_header(c, FORWARD_ELSEWHERE_HEADER, "1");
    reply_error(c, 421, "elsewhere", "this host does not serve the workspace");
}

struct upstream *fleet_find_way(struct connection *c)
{
    struct front_fleet *fleet = c->front->fleet;

    if (c->from_host)
        fleet_send_back(c);
    else if (fleet && (fleet->tenant->worker.trunk || join(fleet)))
        return &fleet->tenant->worker;
    else
        reply_error(c, 503, "out_of_memory", "there is no memory for the request");
    return NULL;
}

bool fleet_find_session_host(struct connection *c, struct buf *out)
{
    const struct front_fleet *fleet = c->front->fleet;

    for (size_t i = 0; fleet && i < c->request.headers.count; i++) {
        struct http_field *field = &c->head.fields[i];
        char *mark = http_field_is(field, SESSION_HEADER)
                         ? strrchr((char *)field->value, SESSION_HOST_MARK)
                         : NULL;

        if (!mark || !mark[1])
            continue;
        if (!c->from_host && !streq(mark + 1, hosts_own_name(fleet->forwarder.hosts))) {
            buf_addf(out, FORWARD_TO_HOST "%s", mark + 1);
            return true;
        }
        field->value_len = (size_t)(mark - field->value);
        *mark = '\0';
    }
    return false;
}

bool fleet_mark_session(struct connection *c, const struct http_field *field)
{
    const struct front_fleet *fleet = c->front->fleet;
    const struct tenant *tenant = c->progress.upstream->tenant;

    if (!fleet || !tenant || !tenant->hub.name || !http_field_is(field, SESSION_HEADER))
        return false;

    AUTO_FREE char *marked = str_format("%s%c%s", field->value, SESSION_HOST_MARK,
                                        hosts_own_name(fleet->forwarder.hosts));
    reply_add_header(c, field->name, marked ?: field->value);
    return true;
}

bool fleet_add_claim(const struct connection *c, const char *name, struct buf *out)
{
    const struct http_request claims = { .query = http_header(&c->request, FORWARD_CALLER_HEADER) };
    size_t size = strlen(claims.query ?: "") + 1;
    char *at = claims.query ? buf_reserve(out, size) : NULL;
    int len = at ? http_query(&claims, name, at, size) : -ENOENT;

    if (at)
        buf_commit(out, (size_t)MAX(len, 0));
    return len >= 0;
}

static bool read_claim(const struct connection *c, const char *name, char **field)
{
    AUTO_BUF struct buf text = { 0 };

    return fleet_add_claim(c, name, &text) && str_set(field, buf_str(&text)) == 0;
}

int fleet_read_caller(struct connection *c, struct credential **ret_credential, struct error *err)
{
    CLEANUP(credential_releasep) struct credential *credential = credential_new();
    struct principal *p = credential ? &credential->principal : NULL;
    const struct http_request claims = { .query = http_header(&c->request, FORWARD_CALLER_HEADER) };
    AUTO_FREE char *groups = NULL, *expires = NULL;

    if (!p || !read_claim(c, "id", &p->id) || !read_claim(c, "name", &p->name) ||
        !read_claim(c, "user", &p->user) || !read_claim(c, "groups", &groups) ||
        !read_claim(c, "expires", &expires) || strv_split(&p->groups, groups, "\n") < 0 ||
        parse_uint(expires, 0, UINT64_MAX, &p->expires_ms, err) < 0)
        return error_say(err, EACCES, "the other host has not said who is calling");
    c->request.token_in_own_header = http_query_flag(&claims, "own");
    c->progress.owns_authorization = !c->request.token_in_own_header;

    /* Each host has its own admin token, and has checked the sign-in. Any other token is looked up
     * again, since that host may not have heard of its end. */
    p->role = http_query_flag(&claims, "admin") ? API_ADMIN : API_MANAGE;
    if (!*p->user)
        free(take_ptr(p->user));
    *ret_credential = p->role == API_ADMIN || principal_is_signed_in(p->id)
                          ? take_ptr(credential)
                          : credential_hold(map_get(&c->front->directory.token_ids, p->id));
    return 0;
}

static bool take_identity(struct front *front, struct msg *m)
{
    const struct backend_config config = {
        charge, handle, .release = release, .arg = front, .context_bytes = sizeof(struct tenant *),
    };
    struct front_fleet *fleet = front->fleet;
    struct error err;

    if (!fleet) {
        if (!(fleet = front->fleet = calloc(1, sizeof *fleet)))
            return false;
        fleet->front = front;
        fleet->forwarder =
            (struct forwarder){ front->base, hosts_new(front->base, dial, front), route };
        fleet->tenant = tenant_acquire(front, "/fleet"); /* no workspace's id has a slash */
        fleet->backend = backend_new(front->base, &config);
    }
    fleet->forwarder.wait_ms = front->settings.wait_timeout_ms;
    fleet->config = (struct trunk_config){
        hear, part, .max_message_bytes = mux_max_message_bytes(front->settings.header_bytes),
        .max_queued_bytes = SIZE_MAX, /* the windows bound it */
    };
    if (!fleet->forwarder.hosts || !fleet->tenant || !fleet->backend)
        return false;
    if (hosts_set_identity(fleet->forwarder.hosts, msg_get_str(m), &err) < 0) {
        log_error("%s", err.text);
        return false;
    }
    return true;
}

static void drop_route(const char *workspace, UNUSED void *value, void *front)
{
    free(map_remove(&((struct front *)front)->directory.routes, workspace));
}

static bool take_route(struct front *front, struct msg *m)
{
    struct directory *directory = &front->directory;
    const char *workspace = msg_get_str(m);

    drop_route(workspace, NULL, front);
    map_remove(&directory->unlisted_routes, workspace);
    if (m->type == FRONT_ROUTE) {
        char *host = strdup(msg_get_str(m));

        if (!host || map_put(&directory->routes, workspace, host) < 0)
            abort(); /* or calls would go to a workspace that has left */
    }
    if (front->fleet)
        forwarder_reroute(&front->fleet->forwarder);
    return true;
}

void fleet_sweep_routes(struct front *front)
{
    map_each(&front->directory.unlisted_routes, drop_route, front);
    map_done(&front->directory.unlisted_routes);
}

static bool is_from_outside(const struct connection *c, UNUSED const void *arg)
{
    return !c->local;
}

static void answer_busy(struct front *front, const char *workspace)
{
    const struct tenant *tenant = map_get(&front->directory.tenants, workspace);

    if (tenant && server_has_calls(front, &tenant->worker)) {
        msg_put_str(trunk_begin(front->manager.trunk, FRONT_BUSY), workspace);
        trunk_end(front->manager.trunk);
    }
}

bool fleet_receive(struct front *front, struct msg *m)
{
    const char *host;

    switch (m->type) {
    case FRONT_IDENTITY:
        return take_identity(front, m);
    case FRONT_ROUTE:
    case FRONT_ROUTE_GONE:
        return take_route(front, m);
    case FRONT_CUT_OFF:
        if ((front->cut_off = msg_get_u32(m)))
            server_disconnect(front, is_from_outside, NULL);
        return true;
    case FRONT_ASK_BUSY:
        answer_busy(front, msg_get_str(m));
        return true;
    case FRONT_DIALLED:
        host = msg_get_str(m);
        if (front->fleet)
            hosts_take_socket(front->fleet->forwarder.hosts, host, m->n_fds ? msg_get_fd(m) : -1);
        return true;
    case FRONT_FROM_HOST:
        if (front->fleet && m->n_fds == 1)
            server_adopt_host(front, msg_get_fd(m), hosts_tls(front->fleet->forwarder.hosts));
        return true;
    default:
        return directory_receive(front, m);
    }
}

void fleet_stop_front(struct front *front)
{
    struct front_fleet *fleet = front->fleet;

    if (!fleet)
        return;
    forwarder_done(&fleet->forwarder);
    part(fleet, 0);
    backend_free(fleet->backend);
    hosts_free(fleet->forwarder.hosts);
    tenant_release(fleet->tenant);
    free(take_ptr(front->fleet));
}
