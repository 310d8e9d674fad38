/* Which host answers a management request: the one that has its workspace, all of them for a
 * listing, and otherwise this one. The host that answers judges the request as any other, but takes
 * its workspace to be there. So this file must read a request exactly as its handler does. */
#include "manager/fleet/dispatch.h"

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

bool dispatch_may_know(const struct api_request *req, const char *workspace)
{
    return !req->caller.token ||
           token_role_in(req->manager, req->caller.token, workspace) != API_PUBLIC;
}

/* A stranger to it gets the 404 here, and so cannot tell from a delay that it exists. */
static void set_named(const struct api_request *req, struct subject *subject, const char *workspace)
{
    set(subject, dispatch_may_know(req, workspace) ? workspace : NULL);
}

static bool find_by_filter(const struct api_request *req, struct subject *subject)
{
    char filter[WORKSPACE_ID_MAX + 1];

    if (http_query(req->http, "workspace_id", filter, sizeof filter) > 0)
        set_named(req, subject, filter);
    return *subject->workspace;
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

    return req->route->access == API_CALL ? dispatch_may_know(req, workspace)
                                          : api_may_see_instance(req, workspace, id);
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
    /* A person may have left the team since they gave it a secret. */
    const bool takes_back =
        req->route->access == API_CALL && req->http->method == HTTP_METHOD_DELETE;

    if (own && api_may_see_instance(req, own->workspace->id, id))
        set(subject, own->workspace->id);
    else if (entry && (takes_back || may_know(req, id, entry)))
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

bool dispatch_cannot_adopt(struct fleet *fleet, const char *instance_id, const char *workspace)
{
    const struct instance *own = instance_id ? instance_find(fleet->manager, instance_id) : NULL;

    return own && own->workspace->solitary && entry_find(fleet, ENTRY_PLACEMENT, workspace) &&
           !dispatch_is_ready(fleet, workspace);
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
    const bool validates = str_ends_with(path, "/validate");
    const char *id = puts                                      ? req->params[0]
                     : validates || strstr(path, "/instances") ? json_get_str(body, "instance_id")
                                                               : NULL;
    const char *named = json_get_str(body, "workspace_id");

    if (req->caller.access == API_ADMIN && dispatch_cannot_adopt(req->manager->fleet, id, named)) {
        api_reply_error(req, 409, "instance_exists",
                        "workspace %s is on another host than instance %s; delete the instance, "
                        "and create it there",
                        named, id);
        return false;
    }
    if (puts && !(json_get(body, "json_spec") && json_get(body, "name")))
        return find_instance(req, id, subject);
    if (find_by_id(req, id, subject))
        return true;

    subject->creates = !api_only_asks(req) && !str_after(path, "/images");
    const char *seed = http_is_for_dataplane(req->http) ? id
                       : streq(path, "/containers")     ? json_get_str(body, "service_name")
                                                        : NULL;
    if (!str_empty(named) && workspace_check_id(named, &err) == 0)
        set_named(req, subject, named);
    else if (req->caller.workspace && !(streq(path, "/tokens") && json_get(body, "user")))
        set(subject, req->caller.workspace);
    else if (seed && str_empty(named))
        workspace_solitary_id(seed, subject->workspace);

    /* Postgres would refuse it too, but only after its server had taken the other's URL here. */
    if (entry_find(req->manager->fleet, ENTRY_INSTANCE, id) && !instance_find(req->manager, id) &&
        api_may_see_workspace(req, subject->workspace)) {
        api_reply_error(req, 409, "instance_exists",
                        "an instance with the id %s exists; delete it, or choose another id", id);
        return false;
    }
    return true;
}

static const struct listing {
    const char *path;
    bool has_filter;
} listings[] = {
    { "/containers" },
    { "/containers/health" },
    { "/export/instances", true },
    { "/export/workspaces", true },
    { "/instances", true },
    { "/instances/health" },
    { "/me" },
    { "/monitoring/health-summary" },
    { "/monitoring/status" },
    { "/secrets", true },
    { "/storage", true },
    { "/volumes", true },
    { "/workspaces" },
    { HTTP_DATAPLANE_PATH "/instances" },
    { HTTP_DATAPLANE_PATH "/usage" },
};

static const struct listing *find_listing(const struct api_request *req)
{
    for (size_t i = 0; req->http->method == HTTP_METHOD_GET && i < ARRAY_LEN(listings); i++)
        if (streq(req->route->path, listings[i].path))
            return &listings[i];
    return NULL;
}

/* Returns false once it has answered. */
static bool find_subject(struct api_request *req, struct subject *subject)
{
    const char *path = req->route->path;
    const enum http_method method = req->http->method;
    const struct listing *listing = find_listing(req);
    const char *own = req->caller.principal ? req->caller.principal->workspace : NULL;
    char name[INSTANCE_NAME_MAX + 1];
    struct token *token;
    struct error err;

    if (strstr(path, "{workspace}")) {
        set_named(req, subject, req->params[0]);
        subject->creates = (method == HTTP_METHOD_PUT || str_ends_with(path, "/restore")) &&
                           workspace_check_id(req->params[0], &err) == 0;
    } else if (strstr(path, "{token_id}")) {
        if (tokens_resolve(req, req->params[0], &token) == 1)
            set(subject, token->principal.workspace);
    } else if (str_ends_with(path, "/logs") && find_by_filter(req, subject)) {
        return true;
    } else if (method == HTTP_METHOD_PUT && streq(path, "/instances/{id}")) {
        return read_body(req, subject);
    } else if (strstr(path, "{id}") || strstr(path, "{instance}") || strstr(path, "{service}")) {
        return find_instance(req, req->params[0], subject);
    } else if (method == HTTP_METHOD_POST &&
               (strstr(path, "/instances") || str_after(path, "/containers") ||
                streq(path, "/tokens") || streq(path, "/images/pull"))) {
        return read_body(req, subject);
    } else if (str_ends_with(path, "/health") &&
               http_query(req->http, path[1] == 'i' ? "instance_id" : "service", name,
                          sizeof name) > 0) {
        return find_instance(req, name, subject);
    } else if (own && (listing || (method == HTTP_METHOD_POST && streq(path, "/me/tokens")))) {
        set(subject, own);
    } else if (listing && listing->has_filter) {
        find_by_filter(req, subject);
    }
    return true;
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

static void note_moving(const char *id, void *value, void *arg)
{
    const struct tenure *tenure = value;
    struct fleet *fleet = tenure->fleet;
    struct search *search = arg;

    if (!tenure_is_here(fleet, id) && entry_find(fleet, ENTRY_WORKSPACE, id) &&
        (tenure->arrival || streq(entry_text(fleet, ENTRY_PLACEMENT, id, "host"), fleet->name)) &&
        api_may_see_workspace(search->req, id))
        search->text = id;
}

/* Between two hosts, a workspace is in the listing of neither. Returns whether it has answered. */
static bool refuse_if_moving(struct api_request *req)
{
    struct search search = { req };

    map_each(&req->manager->fleet->tenures, note_moving, &search);
    if (search.text)
        api_reply_error(req, 503, "workspace_unavailable", "workspace %s is moving", search.text);
    return search.text;
}

/* The directory is up to date now, or is known not to be. */
static void on_synced(void *arg, UNUSED const cJSON *answer, UNUSED const struct error *err)
{
    struct api_request *req = arg;

    if (req->caller.token && req->caller.token->revoked)
        http_abort(req->http);
    else
        gather(req, GATHER_OBJECT);
}

/* For one that names no workspace. Returns whether it has been taken over. */
static bool dispatch_general(struct api_request *req)
{
    const char *path = req->route->path;

    if (req->http->method != HTTP_METHOD_GET)
        return false;
    if (is_forwarded(req))
        return gather_must_be_whole(req) && refuse_if_moving(req);

    if (streq(path, "/traefik/config"))
        reply_routers(req);
    else if (streq(path, "/audit"))
        gather(req, GATHER_LINES);
    else if (streq(path, "/events"))
        gather(req, GATHER_EVENTS);
    else if (gather_must_be_whole(req) && req->manager->fleet->online_since_ms)
        fleet_ask(req->manager->fleet, NULL, NULL, on_synced, req);
    else if (find_listing(req))
        gather(req, GATHER_OBJECT);
    else
        return false;
    return true;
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
    if (!*subject.workspace)
        return dispatch_general(req);

    const char *workspace = subject.workspace;
    const bool placed = entry_find(fleet, ENTRY_PLACEMENT, workspace);
    if (dispatch_is_ready(fleet, workspace) ||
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
