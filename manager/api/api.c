/* Takes the fronts' requests to the routes, a workspace at a time. */
#include "manager/api/internal.h"

#include "base/loop.h"
#include "base/map.h"
#include "base/str.h"
#include "base/units.h"
#include "manager/core/manager.h"
#include "manager/peers/fronts.h"
#include "manager/tenant/token.h"
#include "manager/tenant/workspace.h"

/* What one workspace has under way here. The admin has one too, and so have all strangers. */
struct share {
    struct http_budget budget;
    size_t requests;
    TAILQ_HEAD(, api_context) queue;
    TAILQ_ENTRY(share) link; /* among the turns, unless its queue is empty */
    char name[];
};

struct api {
    struct backend *backend;
    struct router router;
    const struct api_route **routes; /* as the router numbers them */
    struct map shares;
    TAILQ_HEAD(, share) turns;
    struct event *turn;
    api_observer *observer;
    const struct api_fleet_hooks *fleet;
    const char *fleet_salt;
};

bool api_only_asks(const struct api_request *req)
{
    const char *last = strrchr(req->route->path, '/');

    return req->route->method == HTTP_METHOD_GET || streq(last, "/validate") ||
           streq(last, "/health") || streq(last, "/check") ||
           (req->route->has_dry_run && http_query_flag(req->http, "dry_run"));
}

static int check_dry_run(const struct api_request *req, struct error *err)
{
    char text[64];
    const int len = http_query(req->http, "dry_run", text, sizeof text);
    bool wanted = true;

    if (len == -ENOENT)
        return 0;
    if (len != 0 && parse_bool(len < 0 ? "" : text, &wanted, err) < 0)
        return error_wrap(err, "dry_run");
    if (wanted && !api_only_asks(req))
        return error_say(err, EINVAL,
                         "%s %s has no dry run, so nothing was done; leave dry_run out",
                         http_method_name(req->route->method), req->route->path);
    return 0;
}

/* One request in a turn of the loop, so that none waits for more than one of each workspace. */
static void on_turn(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct api *api = arg;
    struct share *share = TAILQ_FIRST(&api->turns);
    struct api_context *context = TAILQ_FIRST(&share->queue);
    struct api_request *req = &context->request;
    struct error err;

    TAILQ_REMOVE(&share->queue, context, link);
    TAILQ_REMOVE(&api->turns, share, link);
    if (!TAILQ_EMPTY(&share->queue))
        TAILQ_INSERT_TAIL(&api->turns, share, link);
    if (!TAILQ_EMPTY(&api->turns))
        evtimer_add(api->turn, TIMEVAL_MS(0));

    if (context->token && context->token->revoked)
        http_abort(req->http);
    else if (check_dry_run(req, &err) < 0)
        api_reply_failure(req, "invalid_request", &err);
    else if (!api->fleet || !api->fleet->divert(req))
        req->route->handler(req);
}

static void handle(void *manager, struct http_request *http)
{
    struct api *api = ((struct manager *)manager)->api;
    struct api_context *context = http->context;
    struct share *share = context->share;

    if (TAILQ_EMPTY(&api->turns))
        evtimer_add(api->turn, TIMEVAL_MS(0));
    if (TAILQ_EMPTY(&share->queue))
        TAILQ_INSERT_TAIL(&api->turns, share, link);
    TAILQ_INSERT_TAIL(&share->queue, context, link);
}

static struct share *take_share(struct manager *manager, const struct api_caller *caller)
{
    /* No workspace's id has a slash. */
    const char *name = caller->workspace ?: caller->access == API_ADMIN ? "/admin" : "/";
    const struct settings *settings = &manager->settings;
    struct share *share = map_get(&manager->api->shares, name);

    if (!share) {
        share = calloc(1, sizeof *share + strlen(name) + 1);
        if (!share || map_put(&manager->api->shares, name, share) < 0) {
            free(share);
            return NULL;
        }
        share->budget = http_budget_for(settings->max_body_bytes, settings->max_message_bytes);
        TAILQ_INIT(&share->queue);
        memcpy(share->name, name, strlen(name));
    }
    share->requests++;
    return share;
}

struct managed {
    struct api_request *req;
    size_t count;
};

static void count_managed(const char *id, UNUSED void *team, void *arg)
{
    struct managed *managed = arg;
    struct api_context *context = context_of(managed->req);

    if (token_role_in(managed->req->manager, context->token, id) == API_MANAGE &&
        managed->count++ == 0)
        str_copy(context->workspace, sizeof context->workspace, id);
}

static void set_principal(struct api_request *req, const struct token *token)
{
    const struct principal *principal = &token->principal;
    struct api_caller *caller = &req->caller;
    struct managed managed = { req };

    caller->token = token;
    caller->principal = principal;
    caller->user = principal->user;
    caller->name = principal->user ?: principal->name;
    caller->workspace = principal->workspace;
    caller->access = principal->role;
    if (principal->workspace || principal->role == API_ADMIN)
        return;

    workspace_each_team(req->manager, count_managed, &managed);
    caller->workspace = managed.count == 1 ? context_of(req)->workspace : "";
    caller->access = managed.count ? API_MANAGE : API_CALL;
}

/* The front has checked all this, against copies that may be a moment old. */
static struct http_budget *admit(void *arg, struct http_request *http)
{
    struct manager *manager = arg;
    struct api_context *context = http->context;
    struct api_request *req = &context->request;
    struct router_match *match = &context->match;

    *req = (struct api_request){
        .manager = manager,
        .http = http,
        .caller = { .access = http->caller.access,
                    .id = http->caller.id,
                    .name = http->caller.name },
    };
    context->slot = HOLDER_NO_SLOT;
    if (http_caller_is_tenant(&http->caller) || *http->caller.user) {
        if (!(context->token = token_for_caller(manager, &http->caller))) {
            http_add_header(http, "WWW-Authenticate", "Bearer error=\"invalid_token\"");
            http_respond_error(http, 401, "unauthorized", "the token has been revoked");
            return NULL;
        }
        set_principal(req, context->token);
    }

    if (router_find(&manager->api->router, http->method, http->path, match) == 0)
        req->route = manager->api->routes[match->route];
    if (!req->route || !req->route->handler || req->caller.access < req->route->access ||
        !(context->share = take_share(manager, &req->caller))) {
        http_abort(http);
        return NULL;
    }
    memcpy(req->params, match->params, sizeof req->params);
    return &context->share->budget;
}

static void release(struct http_request *http)
{
    struct api_context *context = http->context;
    struct share *share = context->share;

    token_unref(context->token);
    if (share && --share->requests == 0) {
        map_remove(&context->request.manager->api->shares, share->name);
        free(share);
    }
}

int api_start(struct manager *manager, struct error *err)
{
    const struct backend_config config = {
        .admit = admit,
        .handle = handle,
        .release = release,
        .arg = manager,
        .context_bytes = sizeof(struct api_context),
        .sse_keepalive_ms = manager->settings.sse_keepalive_ms,
    };
    struct api *api = manager->api = calloc(1, sizeof(*api));

    if (!api)
        return error_oom(err);
    TAILQ_INIT(&api->turns);
    api->turn = evtimer_new(manager->base, on_turn, api);
    api->backend = backend_new(manager->base, &config);
    fronts_set_backend(manager, api->backend);
    return api->turn && api->backend ? 0 : error_oom(err);
}

void api_stop(struct manager *manager)
{
    struct api *api = manager->api;

    if (!api)
        return;
    holders_end_waits(manager);
    fronts_part(manager);
    backend_free(api->backend);
    event_drop(&api->turn);
    router_done(&api->router);
    free(api->routes);
    free(take_ptr(manager->api));
}

void api_drain(struct manager *manager)
{
    backend_drain(manager->api->backend, true);
}

bool api_is_drained(const struct manager *manager)
{
    return backend_is_drained(manager->api->backend) && backend_is_idle(manager->api->backend);
}

int api_add_routes(struct manager *manager, const struct api_route *routes, size_t count,
                   struct error *err)
{
    struct api *api = manager->api;
    const struct api_route **all =
        reallocarray(api->routes, api->router.count + count, sizeof *all);

    if (!all)
        return error_oom(err);
    api->routes = all;
    for (const struct api_route *route = routes; route < routes + count; route++) {
        all[api->router.count] = route;
        if (router_add(&api->router, route->method, route->path, err) < 0 ||
            fronts_add_route(manager, route->method, route->path, route->access, !route->handler,
                             err) < 0)
            return error_code(err);
    }
    return 0;
}

void api_observe_replies(struct manager *manager, api_observer *observer)
{
    if (manager->api)
        manager->api->observer = observer;
}

void api_set_fleet_hooks(struct manager *manager, const struct api_fleet_hooks *hooks)
{
    manager->api->fleet = hooks;
}

void api_set_fleet_salt(struct manager *manager, const char *salt)
{
    manager->api->fleet_salt = salt;
}

const char *api_fleet_salt(const struct manager *manager)
{
    return manager->api->fleet_salt;
}

bool api_holds_reply(struct api_request *req)
{
    return req->manager->api->fleet && req->manager->api->fleet->hold_reply(req);
}

void api_note_forwarded(struct api_request *req)
{
    context_of(req)->status = -1;
}

void api_show_observer(const struct api_request *req, int status, const struct cJSON *reply)
{
    api_observer *observer = req->manager->api->observer;

    if (observer && !str_after(req->route->path, API_BETWEEN_HOSTS) && !api_only_asks(req))
        observer(req, status, reply);
}

void api_set_subject(struct api_request *req, const char *workspace, const char *instance)
{
    str_copy(req->subject.workspace, sizeof req->subject.workspace, workspace ?: "");
    str_copy(req->subject.instance, sizeof req->subject.instance, instance ?: "");
}

const struct api_route *api_route_at(const struct manager *manager, size_t index)
{
    return index < manager->api->router.count ? manager->api->routes[index] : NULL;
}

static bool manages(const struct api_request *req, const char *workspace)
{
    const struct token *token = req->caller.token;

    return token && token_role_in(req->manager, token, workspace) >= API_MANAGE;
}

bool api_may_see_workspace(const struct api_request *req, const char *workspace)
{
    return req->caller.access == API_ADMIN ||
           (manages(req, workspace) && req->caller.principal->instances.len == 0);
}

bool api_may_see_instance(const struct api_request *req, const char *workspace,
                          const char *instance_id)
{
    return req->caller.access == API_ADMIN ||
           (manages(req, workspace) && principal_reaches(req->caller.principal, instance_id));
}

static bool bears_token(const struct http_request *http, const void *token_id)
{
    const struct api_context *context = http->context;

    /* A token may revoke itself, and gets its answer. */
    return context->token && !context->status && streq(context->token->principal.id, token_id);
}

void api_disconnect_token(struct manager *manager, const char *token_id)
{
    backend_disconnect(manager->api->backend, bears_token, token_id);
}
