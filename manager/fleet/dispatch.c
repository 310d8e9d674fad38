/* Which host answers a management request: the one that has its workspace, all of them for a
 * listing, and otherwise this one. A guess that is wrong gives nobody a right, since the host that
 * answers judges the request as any other. */
#include "manager/fleet/state.h"

#include "base/slug.h"
#include "manager/api/listing.h"
#include "manager/routes/internal.h"
#include "manager/tenant/token.h"

struct subject {
    char workspace[WORKSPACE_ID_MAX + 1]; /* "" for none */
    bool creates;                         /* it needs a placement, if it has none */
};

static void set(struct subject *subject, const char *workspace)
{
    if (!str_copy(subject->workspace, sizeof subject->workspace, workspace ?: ""))
        *subject->workspace = '\0';
}

struct search {
    const struct api_request *req;
    const char *text, *slug;
    const cJSON *found;
    size_t count;
};

static bool may_know(const struct api_request *req, const char *id, const cJSON *entry)
{
    const char *workspace = json_get_str(entry, "workspace") ?: "";

    if (req->route->access == API_CALL && req->caller.token)
        return token_role_in(req->manager, req->caller.token, workspace) != API_PUBLIC;
    return api_may_see_instance(req, workspace, id);
}

static void match_name(const char *id, void *entry, void *arg)
{
    struct search *search = arg;
    const bool meant = *search->slug ? streq(json_get_str(entry, "slug"), search->slug)
                                     : streq(json_get_str(entry, "name"), search->text);

    if ((meant || (str_after(search->req->route->path, "/containers") &&
                   streq(json_get_str(entry, "service_name"), search->text))) &&
        may_know(search->req, id, entry) && !json_get_bool(entry, "stillborn")) {
        search->found = entry;
        search->count++;
    }
}

static bool find_by_id(const struct api_request *req, const char *id, struct subject *subject)
{
    const struct instance *own = id ? instance_find(req->manager, id) : NULL;
    const cJSON *entry = entry_find(req->manager->fleet, ENTRY_INSTANCE, id);

    if (own && api_may_see_instance(req, own->workspace->id, id))
        set(subject, own->workspace->id);
    else if (entry && may_know(req, id, entry))
        set(subject, json_get_str(entry, "workspace"));
    return *subject->workspace;
}

/* Returns false once it has answered. */
static bool find_instance(struct api_request *req, const char *text, struct subject *subject)
{
    if (find_by_id(req, text, subject) || http_is_for_dataplane(req->http))
        return true;

    AUTO_FREE char *slug = slug_of(text);
    struct search search = { req, text, slug ?: "" };
    map_each(&req->manager->fleet->entries[ENTRY_INSTANCE], match_name, &search);
    if (search.count > 1) {
        api_reply_error(req, 409, "instance_ambiguous", INSTANCE_AMBIGUOUS_FORMAT, search.count,
                        text);
        return false;
    }
    /* Its workspace's host may have the log of a start that failed. */
    set(subject, search.found ? json_get_str(search.found, "workspace") : req->caller.workspace);
    return true;
}

/* For a request whose body may make something. Returns false once it has answered. */
static bool read_body(struct api_request *req, struct subject *subject)
{
    const char *path = req->route->path;
    const bool puts = req->http->method == HTTP_METHOD_PUT;
    AUTO_JSON cJSON *body = NULL;
    struct error err;

    if (api_parse_json(req->http->body, req->http->body_len, req->manager->settings.max_json_depth,
                       &body, &err) < 0)
        return true;
    const char *id = puts ? req->params[0] : json_get_str(body, "instance_id");
    const char *named = json_get_str(body, "workspace_id");

    if (puts && !(json_get(body, "json_spec") && json_get(body, "name")))
        return find_instance(req, id, subject);
    if (find_by_id(req, id, subject))
        return true;
    /* Postgres would refuse it too, but only after its server had taken the other's URL here. */
    if (entry_find(req->manager->fleet, ENTRY_INSTANCE, id) && !instance_find(req->manager, id)) {
        api_reply_error(req, 409, "instance_exists",
                        "an instance with the id %s exists; delete it, or choose another id", id);
        return false;
    }

    subject->creates = !http_query_flag(req->http, "dry_run") && !str_ends_with(path, "/validate");
    const char *seed = http_is_for_dataplane(req->http) ? id
                       : streq(path, "/containers")     ? json_get_str(body, "service_name")
                                                        : NULL;
    if (!str_empty(named) && workspace_check_id(named, &err) == 0)
        set(subject, named);
    else if (req->caller.workspace && !json_get(body, "user"))
        set(subject, req->caller.workspace);
    else if (seed && str_empty(named))
        workspace_solitary_id(seed, subject->workspace);
    return true;
}

/* Returns false once it has answered. */
static bool find_subject(struct api_request *req, struct subject *subject)
{
    const char *path = req->route->path;
    const enum http_method method = req->http->method;
    char name[INSTANCE_NAME_MAX + 1];
    struct error err;

    if (strstr(path, "{workspace}")) {
        set(subject, req->params[0]);
        subject->creates = (method == HTTP_METHOD_PUT || str_ends_with(path, "/restore")) &&
                           workspace_check_id(req->params[0], &err) == 0;
    } else if (strstr(path, "{token_id}")) {
        const struct token *token = token_find(req->manager, req->params[0]);
        set(subject, token ? token->principal.workspace : NULL);
    } else if (method == HTTP_METHOD_PUT && streq(path, "/instances/{id}")) {
        return read_body(req, subject);
    } else if (strstr(path, "{id}") || strstr(path, "{instance}") || strstr(path, "{service}")) {
        return find_instance(req, req->params[0], subject);
    } else if (method == HTTP_METHOD_POST &&
               (strstr(path, "/instances") || str_after(path, "/containers") ||
                streq(path, "/tokens"))) {
        return read_body(req, subject);
    } else if (str_ends_with(path, "/health") &&
               http_query(req->http, path[1] == 'i' ? "instance_id" : "service", name,
                          sizeof name) > 0) {
        return find_instance(req, name, subject);
    }
    return true;
}

static bool is_listing(const struct api_request *req)
{
    static const char *const paths[] = {
        "/containers",
        "/containers/health",
        "/export/instances",
        "/export/workspaces",
        "/instances",
        "/instances/health",
        "/me",
        "/monitoring/health-summary",
        "/monitoring/status",
        "/secrets",
        "/storage",
        "/volumes",
        "/workspaces",
        (HTTP_DATAPLANE_PATH "/instances"),
        (HTTP_DATAPLANE_PATH "/usage"),
    };

    for (size_t i = 0; req->http->method == HTTP_METHOD_GET && i < ARRAY_LEN(paths); i++)
        if (streq(req->route->path, paths[i]))
            return true;
    return false;
}

/* A solitary workspace's id is used again, once the last of that id has gone. */
bool dispatch_is_ready(struct fleet *fleet, const char *id)
{
    const struct workspace *workspace = workspace_find(fleet->manager, id);
    struct tenure *tenure = map_get(&fleet->tenures, id);

    if (tenure && tenure->serving)
        tenure->used_ms = clock_now_ms();
    return tenure_is_here(fleet, id) &&
           (workspace ? !workspace->solitary || workspace->instance_count > 0
                      : !(tenure && tenure->asking));
}

const char *dispatch_route(struct forwarder *forwarder, const char *workspace)
{
    struct fleet *fleet = CONTAINER_OF(forwarder, struct fleet, forwarder);
    const char *host = entry_text(fleet, ENTRY_PLACEMENT, workspace, "host");

    if (!host || dispatch_is_ready(fleet, workspace))
        return fleet->name;
    return streq(host, fleet->name) ? "" : host;
}

static void send_on(struct api_request *req, const char *workspace)
{
    api_note_forwarded(req);
    forward(&req->manager->fleet->forwarder, req->http, workspace);
}

static void send_back(struct api_request *req)
{
    http_add_header(req->http, FORWARD_ELSEWHERE_HEADER, "1");
    http_respond_error(req->http, 421, "elsewhere", "this host does not serve the workspace");
}

static bool is_forwarded(const struct api_request *req)
{
    return http_header(req->http, FORWARD_CALLER_HEADER);
}

/* The directory is up to date now. */
static void on_looked_up(void *arg, UNUSED const cJSON *answer, const struct error *err)
{
    struct api_request *req = arg;
    struct fleet *fleet = req->manager->fleet;
    const char *workspace = req->subject.workspace;

    if (err)
        api_reply_failure(req, "fleet_unavailable", err);
    else if (req->caller.token && req->caller.token->revoked)
        http_abort(req->http);
    else if (!entry_find(fleet, ENTRY_PLACEMENT, workspace) || dispatch_is_ready(fleet, workspace))
        req->route->handler(req);
    else if (is_forwarded(req))
        send_back(req);
    else
        send_on(req, workspace);
}

struct routers {
    const struct fleet *fleet;
    struct api_listing listing;
    cJSON *hosts;
};

static void list_router(const char *id, void *entry, void *arg)
{
    struct routers *routers = arg;
    const char *host =
        entry_text(routers->fleet, ENTRY_PLACEMENT, json_get_str(entry, "workspace"), "host");
    const char *url = entry_text(routers->fleet, ENTRY_HOST, host, "upstream");
    AUTO_FREE char *key = url ? str_format("%s/%s", host, id) : NULL;

    if (!url || json_get(entry, "refusal"))
        return;
    routers->listing.incomplete |=
        !key || (!json_get(routers->hosts, host) && !json_add_str(routers->hosts, host, url));
    api_listing_add_key(&routers->listing, key ?: "");
}

static void reply_routers(struct api_request *req)
{
    AUTO_JSON cJSON *hosts = cJSON_CreateObject();
    struct routers routers = { req->manager->fleet, .hosts = hosts };

    api_listing_add_key(&routers.listing, TRAEFIK_CATCH_ALL);
    map_each(&routers.fleet->entries[ENTRY_INSTANCE], list_router, &routers);
    traefik_reply(req, hosts, &routers.listing);
}

/* For one that names no workspace. Returns whether it has been taken over. */
static bool dispatch_general(struct api_request *req, struct subject *subject)
{
    const char *path = req->route->path;
    const bool gets = req->http->method == HTTP_METHOD_GET;

    if (gets && streq(path, "/traefik/config"))
        reply_routers(req);
    else if (gets && (streq(path, "/audit") || streq(path, "/events")))
        gather(req, streq(path, "/audit") ? GATHER_LINES : GATHER_EVENTS);
    else if (!is_listing(req))
        return false;
    else if (req->caller.principal && req->caller.principal->workspace)
        set(subject, req->caller.principal->workspace);
    else
        gather(req, GATHER_OBJECT);
    return !*subject->workspace;
}

bool dispatch(struct api_request *req)
{
    struct fleet *fleet = req->manager->fleet;
    struct subject subject = { 0 };

    if (str_after(req->route->path, API_BETWEEN_HOSTS) && !is_forwarded(req)) {
        http_respond_error(req->http, 403, "forbidden", "only a host of the fleet calls this");
        return true;
    }
    if (req->route->access == API_PUBLIC || str_after(req->route->path, API_BETWEEN_HOSTS))
        return false;
    if (!find_subject(req, &subject))
        return true;
    if (!*subject.workspace && is_forwarded(req) && is_listing(req) && req->caller.principal)
        set(&subject, req->caller.principal->workspace);
    else if (!*subject.workspace && !is_forwarded(req) && dispatch_general(req, &subject))
        return true;

    const char *workspace = subject.workspace;
    const bool placed = entry_find(fleet, ENTRY_PLACEMENT, workspace);
    if (!*workspace || dispatch_is_ready(fleet, workspace) ||
        (!placed && !(subject.creates && req->caller.access == API_ADMIN)))
        return false;

    api_set_subject(req, workspace, NULL);
    if (!placed)
        fleet_ask(fleet, "place", link_args("workspace", workspace, NULL), on_looked_up, req);
    else if (is_forwarded(req))
        send_back(req);
    else
        send_on(req, workspace);
    return true;
}
