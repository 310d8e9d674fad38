/* The front's life, and what the manager tells it. */
#include "front/state.h"

#include "base/fd.h"
#include "base/log.h"
#include "base/str.h"
#include "front/tls.h"

void front_count(struct front *front, enum front_type what, const struct tenant *tenant)
{
    struct trunk *trunk = front->manager.trunk;

    if (trunk_is_congested(trunk))
        return;
    msg_put_str(trunk_begin(trunk, what), tenant ? tenant->id : NULL);
    trunk_end(trunk);
}

static bool take_routes(struct front *front, struct msg *m)
{
    struct error err;

    router_done(&front->router);
    while (!m->bad && m->read_pos < m->body.len) {
        enum http_method method = msg_get_u32(m);
        const char *path = msg_get_str(m);
        size_t count = front->router.count;
        struct route *routes = reallocarray(front->routes, count + 1, sizeof *routes);

        if (!routes)
            return false;
        front->routes = routes;
        routes[count].access = msg_get_u32(m);
        routes[count].for_mcp = msg_get_u32(m);
        if (method > HTTP_METHOD_ANY || router_add(&front->router, method, path, &err) < 0)
            return false;
    }
    return msg_end(m) == 0;
}

static bool take_settings(struct front *front, struct msg *m)
{
    CLEANUP(front_settings_done) struct front_settings settings = { 0 };
    struct ssl_ctx_st *tls = NULL;
    struct error err;

    front_settings_get(m, &settings);
    if (m->bad)
        return false;
    if (settings.tls_chain &&
        tls_context_new(settings.tls_chain, settings.tls_key ?: "", &tls, &err) < 0) {
        log_error("%s", err.text);
        return false;
    }
    log_setup("front", settings.log_level, settings.log_format);
    tls_context_free(front->tls);
    front->tls = tls;
    front_settings_done(&front->settings);
    front->settings = settings;
    settings = (struct front_settings){ 0 };
    front->cut_off = false;
    sign_in_forget(front);
    directory_unlist(front);
    return take_routes(front, m);
}

static bool hear_manager(void *arg, struct msg *m)
{
    struct upstream *manager = arg;
    struct front *front = manager->front;

    if (m->type == FRONT_SETTINGS)
        return take_settings(front, m);
    if (!front->settings.public_url)
        return false;
    if (m->type < MUX_TYPE_END)
        return upstream_receive(manager, m);

    switch (m->type) {
    case FRONT_LISTED:
        directory_sweep(front);
        server_open(front);
        sign_in_resume(front); /* the last manager may have left without an answer */
        return true;
    case FRONT_KEYS:
        return sign_in_take_keys(front, m);
    case FRONT_KEYS_TRIED:
        sign_in_resume(front);
        return true;
    case FRONT_SYNC:
        msg_put_u64(trunk_begin(manager->trunk, FRONT_SYNCED), msg_get_u64(m));
        trunk_end(manager->trunk);
        return true;
    case FRONT_LOCAL:
        if (m->n_fds != 1)
            return false;
        server_adopt(front, msg_get_fd(m), true, NULL);
        return true;
    case FRONT_CLOSE:
        server_close(front);
        return true;
    default:
        return fleet_receive(front, m);
    }
}

int front_join_manager(struct front *front, int fd)
{
    return upstream_join(&front->manager, fd, hear_manager);
}

int front_join_worker(struct front *front, const char *workspace, int fd)
{
    struct tenant *tenant = tenant_acquire(front, workspace);

    if (!tenant) {
        fd_close(&fd);
        return -ENOMEM;
    }
    tenant->hub.told = false;
    int r = upstream_join(&tenant->worker, fd,
                          str_after(workspace, HUB_MARK) ? hubs_receive : upstream_receive);
    tenant_release(tenant);
    return r;
}

DEFINE_CLEANUP(struct front *, front_free)

int front_new(struct event_base *base, const struct front_config *config, struct front **ret_front,
              struct error *err)
{
    CLEANUP(front_freep) struct front *front = malloc(sizeof *front);

    if (!front)
        return error_oom(err);
    *front = (struct front){
        .base = base,
        .index = config->index,
        .count = config->count,
        .connections = TAILQ_HEAD_INITIALIZER(front->connections),
    };
    upstream_init(&front->manager, front, NULL);
    sign_in_init(front);
    if (caps_start(front, config->tally_fd, err) < 0 ||
        server_start(front, config->listen_fd, err) < 0)
        return error_code(err);
    *ret_front = take_ptr(front);
    return 0;
}

void front_free(struct front *front)
{
    if (!front)
        return;
    server_stop(front);

    fleet_stop_front(front);
    upstream_part(&front->manager);
    sign_in_forget(front);
    jwt_keys_done(&front->sign_in.keys);
    directory_done(front);
    caps_stop(front);
    router_done(&front->router);
    tls_context_free(front->tls);
    front_settings_done(&front->settings);
    buf_done(&front->scratch);
    free(front->routes);
    free(front);
}
