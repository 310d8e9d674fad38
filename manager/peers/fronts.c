#include "manager/peers/fronts.h"

#include "base/file.h"
#include "base/log.h"
#include "base/loop.h"
#include "base/map.h"
#include "base/str.h"
#include "front/tls.h"
#include "http/backend.h"
#include "manager/core/manager.h"
#include "manager/core/metrics.h"
#include "manager/peers/holder.h"
#include "manager/peers/operator.h"
#include "manager/sandbox/sandbox.h"
#include "runtime/manager_fds.h"

#include <sys/socket.h>

enum {
    PING_EVERY_MS = 10000
};

struct front_client {
    struct holder holder;
    struct backend_front *requests;
    bool idle;
    TAILQ_ENTRY(front_client) link;
};

struct fronts {
    TAILQ_HEAD(, front_client) all; /* the next to get an operator's connection comes first */
    struct trunk_config config;
    struct backend *backend;
    const struct fronts_hooks *hooks;
    const struct fronts_fleet_hooks *fleet;
    void (*used)(struct manager *manager, const struct principal *principal);
    void (*want_keys)(struct manager *manager);
    /* What a new front is sent. */
    struct msg settings;
    struct map wholes, routes, tokens, teams, instances; /* of struct msg */
    struct event *listener, *ping;
    bool closing;
};

/* The fronts would go on without a change that cannot be kept. The next manager lists all anew. */
static _Noreturn void give_up(void)
{
    log_error("there is no memory to tell the fronts of a change");
    _exit(EXIT_FAILURE);
}

static void broadcast(struct fronts *fronts, const struct msg *m)
{
    struct front_client *front;

    TAILQ_FOREACH(front, &fronts->all, link) {
        trunk_send(front->holder.trunk, m);
        holder_note_change(&front->holder);
    }
}

static void free_entry(UNUSED const char *key, void *m, UNUSED void *arg)
{
    if (m)
        msg_done(m);
    free(m);
}

/* Empties `m`. */
static void put(struct fronts *fronts, struct map *entries, const char *key, struct msg *m)
{
    struct msg *kept = map_get(entries, key);

    if (kept && kept->body.len == m->body.len &&
        (m->body.len == 0 || memcmp(kept->body.data, m->body.data, m->body.len) == 0)) {
        msg_done(m);
        return;
    }
    if (m->body.failed ||
        (!kept && (!(kept = calloc(1, sizeof *kept)) || map_put(entries, key, kept) < 0)))
        give_up();
    msg_done(kept);
    *kept = *m;
    broadcast(fronts, kept);
}

static void drop(struct fronts *fronts, struct map *entries, const char *key, enum front_type type)
{
    AUTO_MSG struct msg m = { .type = type };
    struct msg *kept = map_remove(entries, key);

    msg_put_str(&m, key);
    if (kept)
        broadcast(fronts, &m);
    free_entry(key, kept, NULL);
}

void fronts_put_whole(struct manager *manager, struct msg *m)
{
    put(manager->fronts, &manager->fronts->wholes, MAP_KEY(m->type), m);
}

void fronts_put_team(struct manager *manager, const char *workspace, uint32_t slot,
                     const struct team *team)
{
    struct msg m = { .type = FRONT_TEAM };

    if (!team || team->members.len + team->managers.len == 0) {
        drop(manager->fronts, &manager->fronts->teams, workspace, FRONT_TEAM_GONE);
        return;
    }
    msg_put_str(&m, workspace);
    msg_put_u32(&m, slot);
    msg_put_strv(&m, &team->members);
    msg_put_strv(&m, &team->managers);
    put(manager->fronts, &manager->fronts->teams, workspace, &m);
}

void fronts_put_token(struct manager *manager, const char *hash, const struct principal *principal,
                      uint32_t slot)
{
    struct msg m = { .type = FRONT_TOKEN };

    msg_put_str(&m, hash);
    principal_put(&m, principal);
    msg_put_str(&m, principal->workspace);
    msg_put_u32(&m, slot);
    put(manager->fronts, &manager->fronts->tokens, hash, &m);
}

void fronts_drop_token(struct manager *manager, const char *hash)
{
    const struct msg *kept = map_get(&manager->fronts->tokens, hash);

    if (kept && manager->fronts->hooks) {
        struct msg fields = *kept;
        (void)msg_get_str(&fields); /* the hash */
        manager->fronts->hooks->revoked(manager, msg_get_str(&fields));
    }
    drop(manager->fronts, &manager->fronts->tokens, hash, FRONT_TOKEN_GONE);
}

void fronts_put_instance(struct manager *manager, const struct fronts_instance *instance)
{
    struct msg m = { .type = FRONT_INSTANCE };

    msg_put_str(&m, instance->id);
    msg_put_str(&m, instance->name);
    msg_put_str(&m, instance->key);
    msg_put_str(&m, instance->workspace);
    msg_put_u32(&m, instance->slot);
    msg_put_u32(&m, instance->stillborn);
    msg_put_u32(&m, instance->from_dataplane);
    msg_put_str(&m, instance->refusal);
    msg_put_strv(&m, &instance->access);
    put(manager->fronts, &manager->fronts->instances, instance->id, &m);
}

void fronts_drop_instance(struct manager *manager, const char *id)
{
    drop(manager->fronts, &manager->fronts->instances, id, FRONT_INSTANCE_GONE);
}

void fronts_put_route(struct manager *manager, const char *workspace, const char *host)
{
    struct msg m = { .type = FRONT_ROUTE };

    if (!host) {
        drop(manager->fronts, &manager->fronts->routes, workspace, FRONT_ROUTE_GONE);
        return;
    }
    msg_put_str(&m, workspace);
    msg_put_str(&m, host);
    put(manager->fronts, &manager->fronts->routes, workspace, &m);
}

void fronts_note_given(struct manager *manager, const char *user)
{
    AUTO_MSG struct msg m = { .type = FRONT_GIVEN };

    msg_put_str(&m, user);
    msg_put_u64(&m, clock_now_ms());
    broadcast(manager->fronts, &m);
}

void fronts_ask_busy(struct manager *manager, const char *workspace)
{
    AUTO_MSG struct msg m = { .type = FRONT_ASK_BUSY };

    msg_put_str(&m, workspace);
    broadcast(manager->fronts, &m);
}

static void dial_for(const struct front_client *front, const char *host)
{
    const struct fronts_fleet_hooks *fleet = front->holder.manager->fronts->fleet;
    int fd = fleet ? fleet->dial(front->holder.manager, host) : -1;
    struct msg *m = trunk_begin(front->holder.trunk, FRONT_DIALLED);

    msg_put_str(m, host);
    if (fd >= 0)
        msg_put_fd(m, fd);
    trunk_end(front->holder.trunk);
}

static bool hear_use(struct manager *manager, struct msg *m)
{
    CLEANUP(principal_done) struct principal principal = { 0 };

    principal_get(m, &principal);
    if (msg_end(m) < 0)
        return false;
    manager->fronts->used(manager, &principal);
    return true;
}

static bool hear(void *arg, struct msg *m)
{
    struct front_client *front = arg;
    struct manager *manager = front->holder.manager;

    if (m->type < MUX_TYPE_END)
        return backend_receive(front->requests, m);
    if (m->type == FRONT_SYNCED)
        return holder_note_answer(&front->holder, m);
    if (m->type == FRONT_IDLE)
        return (front->idle = true);
    if (m->type == FRONT_USED)
        return hear_use(manager, m);
    if (m->type == FRONT_WANT_KEYS && manager->fronts->want_keys) {
        manager->fronts->want_keys(manager);
        return true;
    }

    if (m->type == FRONT_DIAL) {
        dial_for(front, msg_get_str(m));
        return true;
    }

    const char *workspace = msg_get_str(m);
    if (m->type == FRONT_BUSY && manager->fronts->fleet)
        manager->fronts->fleet->busy(manager, workspace);
    else if (m->type == FRONT_WANT)
        manager->fronts->hooks->want(manager, workspace, msg_get_u32(m));
    else if (m->type == FRONT_THROTTLED)
        manager->fronts->hooks->throttled(manager, workspace);
    else if (m->type == FRONT_AUTH_FAILED)
        metrics_count(manager, METRICS_AUTH_FAILURES);
    else
        return false;
    return msg_end(m) == 0;
}

static void front_client_free(struct front_client *front)
{
    TAILQ_REMOVE(&front->holder.manager->fronts->all, front, link);
    backend_remove_front(front->requests);
    holder_part(&front->holder);
    free(front);
}

/* One that has let go of its trunk would go on with copies that nobody updates. */
static void on_ended(void *arg, int result)
{
    struct front_client *front = arg;

    if (result < 0)
        holder_kill(&front->holder, "broke the protocol, or does not read");
    else
        sandbox_kill_peer(front->holder.manager, front->holder.pid);
    front_client_free(front);
}

static void send_entry(UNUSED const char *key, void *m, void *trunk)
{
    trunk_send(trunk, m);
}

static void on_front(struct manager *manager, pid_t pid, int fd)
{
    struct fronts *fronts = manager->fronts;
    struct front_client *front = calloc(1, sizeof *front);

    if (!front)
        give_up();
    struct trunk *trunk = trunk_new(manager->base, fd, &fronts->config, front);
    front->holder = (struct holder){ manager, trunk, FRONT_SYNC, HOLDER_NO_SLOT, pid };
    TAILQ_INSERT_TAIL(&fronts->all, front, link);
    if (trunk)
        trunk_send(trunk, &fronts->settings);
    if (!trunk || !(front->requests = backend_add_front(fronts->backend, trunk))) {
        on_ended(front, 0);
        return;
    }
    map_each(&fronts->wholes, send_entry, trunk);
    map_each(&fronts->routes, send_entry, trunk);
    map_each(&fronts->tokens, send_entry, trunk);
    map_each(&fronts->teams, send_entry, trunk);
    map_each(&fronts->instances, send_entry, trunk);
    trunk_signal(trunk, FRONT_LISTED);
    if (fronts->closing)
        trunk_signal(trunk, FRONT_CLOSE);
    if (fronts->listener)
        event_add(fronts->listener, NULL);
}

/* The fronts take turns. */
static void hand_over(struct fronts *fronts, enum front_type type, int fd)
{
    struct front_client *front = TAILQ_FIRST(&fronts->all);

    msg_put_fd(trunk_begin(front->holder.trunk, type), fd);
    trunk_end(front->holder.trunk);
    TAILQ_REMOVE(&fronts->all, front, link);
    TAILQ_INSERT_TAIL(&fronts->all, front, link);
}

void fronts_adopt_host(struct manager *manager, int fd)
{
    const struct front_client *front = TAILQ_FIRST(&manager->fronts->all);

    if (!front || trunk_is_congested(front->holder.trunk))
        close(fd);
    else
        hand_over(manager->fronts, FRONT_FROM_HOST, fd);
}

static void on_operator(evutil_socket_t listen_fd, UNUSED short what, void *arg)
{
    struct fronts *fronts = arg;
    struct front_client *front = TAILQ_FIRST(&fronts->all);
    AUTO_CLOSE int fd = front ? accept4(listen_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC) : -1;

    /* With no front or no descriptor, the listener would stay ready and spin the loop. */
    if (!front || (fd < 0 && errno != EAGAIN && errno != EINTR && errno != ECONNABORTED))
        event_del(fronts->listener);
    if (fd >= 0 && operator_is_peer_of(fd))
        hand_over(fronts, FRONT_LOCAL, take_fd(&fd));
}

static void on_ping(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct fronts *fronts = arg;
    struct front_client *front;

    TAILQ_FOREACH(front, &fronts->all, link)
        holder_ping(&front->holder);
    if (fronts->listener)
        event_add(fronts->listener, NULL);
}

void fronts_stop_accepting(struct manager *manager)
{
    event_drop(&manager->fronts->listener);
}

void fronts_close(struct manager *manager)
{
    if (!manager->fronts->closing)
        fronts_signal(manager, FRONT_CLOSE);
    manager->fronts->closing = true;
}

bool fronts_are_idle(const struct manager *manager)
{
    const struct front_client *front;

    TAILQ_FOREACH(front, &manager->fronts->all, link)
        if (!front->idle)
            return false;
    return true;
}

int fronts_add_route(struct manager *manager, enum http_method method, const char *path,
                     enum api_access access, bool for_mcp, struct error *err)
{
    struct msg *m = &manager->fronts->settings;

    msg_put_u32(m, method);
    msg_put_str(m, path);
    msg_put_u32(m, access);
    msg_put_u32(m, for_mcp);
    return m->body.failed ? error_oom(err) : 0;
}

void fronts_set_backend(struct manager *manager, struct backend *backend)
{
    manager->fronts->backend = backend;
}

void fronts_on_use(struct manager *manager,
                   void (*used)(struct manager *manager, const struct principal *principal))
{
    manager->fronts->used = used;
}

void fronts_on_want_keys(struct manager *manager, void (*want)(struct manager *manager))
{
    manager->fronts->want_keys = want;
}

void fronts_signal(struct manager *manager, enum front_type type)
{
    struct front_client *front;

    TAILQ_FOREACH(front, &manager->fronts->all, link)
        trunk_signal(front->holder.trunk, type);
}

void fronts_set_hooks(struct manager *manager, const struct fronts_hooks *hooks)
{
    manager->fronts->hooks = hooks;
}

void fronts_set_fleet_hooks(struct manager *manager, const struct fronts_fleet_hooks *hooks)
{
    manager->fronts->fleet = hooks;
}

/* Gives the two files' texts, which the caller frees whatever the result, and tries them. */
static int read_tls(const struct settings *settings, char **ret_chain, char **ret_key,
                    struct error *err)
{
    struct ssl_ctx_st *context = NULL;
    int r;

    if (!settings->tls_cert)
        return 0;
    if (file_read(AT_FDCWD, settings->tls_cert, MIB, ret_chain, err) < 0)
        r = -EINVAL;
    else if (file_read(AT_FDCWD, settings->tls_key, MIB, ret_key, err) < 0)
        r = -EKEYREJECTED;
    else
        r = tls_context_new(*ret_chain, *ret_key, &context, err);
    tls_context_free(context);

    if (r == -EINVAL)
        return error_wrap(err, "BULKHEAD_TLS_CERT: cannot use %s", settings->tls_cert);
    return r == -EKEYREJECTED
               ? error_wrap(err, "BULKHEAD_TLS_KEY: cannot use %s", settings->tls_key)
               : r;
}

int fronts_check_tls(const struct manager *manager, struct error *err)
{
    AUTO_FREE char *chain = NULL;
    AUTO_WIPE char *key = NULL;

    return read_tls(&manager->settings, &chain, &key, err);
}

static int describe_settings(const struct settings *s, struct msg *m, struct error *err)
{
    AUTO_FREE char *chain = NULL;
    AUTO_WIPE char *key = NULL;

    if (read_tls(s, &chain, &key, err) < 0)
        return error_code(err);
    const struct front_settings settings = {
        .header_bytes = s->max_header_bytes,
        .body_bytes = s->max_body_bytes,
        .connections = s->max_connections,
        .workspace_connections = s->workspace_connections,
        .workspace_rate = s->workspace_rate,
        .header_timeout_ms = s->header_timeout_ms,
        .body_timeout_ms = s->body_timeout_ms,
        .write_timeout_ms = s->write_timeout_ms,
        .idle_timeout_ms = s->keepalive_timeout_ms,
        .wait_timeout_ms = MAX(s->startup_timeout_ms, s->body_timeout_ms),
        .log_level = s->log_level,
        .log_format = s->log_format,
        .anonymous_admin = s->auth == SETTINGS_AUTH_NONE,
        .public_url = s->public_url,
        .server_host = s->server_host,
        .traefik_upstream = s->traefik_upstream,
        .tls_chain = chain,
        .tls_key = key,
        .allowed_hosts = s->allowed_hosts,
        .allowed_origins = s->allowed_origins,
        .sign_in = { s->oidc_issuer, s->oidc_audience, s->oidc_user_claim, s->oidc_groups_claim,
                     s->oidc_scopes, s->oidc_admins },
    };
    m->type = FRONT_SETTINGS;
    front_settings_put(m, &settings);
    return 0;
}

int fronts_start(struct manager *manager, struct error *err)
{
    struct fronts *fronts = manager->fronts = malloc(sizeof *fronts);

    if (!fronts)
        return error_oom(err);
    *fronts = (struct fronts){
        .all = TAILQ_HEAD_INITIALIZER(fronts->all),
        .config = {
            .receive = hear,
            .ended = on_ended,
            .max_message_bytes = mux_max_message_bytes(manager->settings.max_header_bytes),
            .max_queued_bytes = SIZE_MAX, /* the windows bound it, and a front that hangs is killed */
        },
        .listener = event_new(manager->base, MANAGER_FD_UNIX, EV_READ | EV_PERSIST, on_operator, fronts),
        .ping = event_new(manager->base, -1, EV_PERSIST, on_ping, fronts),
    };
    if (!fronts->listener || !fronts->ping ||
        event_add(fronts->ping, TIMEVAL_MS(PING_EVERY_MS)) < 0)
        return error_oom(err);
    sandbox_peer_hooks(manager)->front = on_front;
    return describe_settings(&manager->settings, &fronts->settings, err);
}

void fronts_part(struct manager *manager)
{
    struct front_client *front, *next;

    TAILQ_FOREACH_SAFE(front, &manager->fronts->all, link, next)
        front_client_free(front);
}

void fronts_stop(struct manager *manager)
{
    struct fronts *fronts = take_ptr(manager->fronts);

    if (!fronts)
        return;
    struct map *kept[] = { &fronts->wholes, &fronts->routes, &fronts->tokens, &fronts->teams,
                           &fronts->instances };
    for (size_t i = 0; i < ARRAY_LEN(kept); i++) {
        map_each(kept[i], free_entry, NULL);
        map_done(kept[i]);
    }
    msg_done(&fronts->settings);
    event_drop(&fronts->listener);
    event_drop(&fronts->ping);
    free(fronts);
}
