/* Who is calling, and where the request goes. admit() is the one way in, and lists every check.
 * A source address proves nothing, and is never read. */
#include "front/state.h"

#include "base/str.h"
#include "front/cookie.h"
#include "front/forward.h"
#include "front/origin.h"
#include "http/url.h"

#define AUTHORITY_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.:[]"

static const char *bearer_secret(const char *value)
{
    if (!value || strncasecmp(value, "Bearer ", 7) != 0)
        return NULL;
    return value + 7 + strspn(value + 7, " ");
}

static bool is_our_secret(const struct front *front, const char *secret)
{
    char hash[TOKEN_HASH_LENGTH + 1];

    token_hash(secret, strlen(secret), hash);
    return credential_find_token(front, hash) ||
           jwt_is_addressed_to_us(secret, &front->settings.sign_in, front->settings.public_url);
}

bool admit_hides(const struct http_request *req, const struct http_field *field)
{
    const struct connection *c = connection_of(req);

    if (http_field_is(field, FORWARD_CALLER_HEADER))
        return !c->from_host || c->progress.upstream->tenant;
    if (http_field_is(field, "Cookie"))
        return c->progress.upstream->tenant;
    if (!http_field_is(field, "Authorization"))
        return http_field_is(field, TOKEN_HEADER) || http_field_is(field, AGENTAREA_TOKEN_HEADER);
    if (c->progress.owns_authorization || http_is_for_dataplane(req))
        return true;

    const char *secret = bearer_secret(field->value);
    return secret && (is_our_secret(c->front, secret) ||
                      streq(field->value, http_header(req, AGENTAREA_TOKEN_HEADER)));
}

/* `why` is NULL if it showed nothing. */
static void refuse_caller(struct connection *c, const char *why, int code)
{
    /* After a 401 a client looks there for a way to sign in, and must learn that there is none. */
    bool discovering = strstr(c->request.path, "/.well-known/");

    /* No fault of the token's, and a 401 would have the client throw it away. */
    if (code == -ENOMEM || (code == -ENOKEY && c->front->sign_in.keys.len == 0)) {
        reply_error(c, 503, "sign_in_unavailable",
                    "the token cannot be checked at the moment; the daemon's log may say why");
        return;
    }
    if (why || !discovering)
        front_count(c->front, FRONT_AUTH_FAILED, NULL);
    if (discovering && c->front->settings.sign_in.issuer) {
        reply_error(c, 404, "not_found",
                    "/.well-known/oauth-protected-resource names the provider to sign in with");
        return;
    }
    if (discovering) {
        reply_error(c, 404, "not_found",
                    "there is no sign-in here; send a token in the header \"Authorization: Bearer "
                    "TOKEN\"");
        return;
    }
    sign_in_challenge(c, why ? "invalid_token" : NULL, why);
    reply_error(c, 401, "unauthorized", "%s",
                why ?: "send a token in the header \"Authorization: Bearer TOKEN\"");
}

/* Makes the credential, which may be NULL, the request's, if it still holds. */
static int accept_credential(struct connection *c, struct credential *found, struct error *err)
{
    char time[CLOCK_TEXT_SIZE];

    if (!found)
        return error_say(err, EACCES,
                         "the token is unknown or revoked; ask whoever gave it to you for another");
    if (principal_has_expired(&found->principal))
        return error_say(err, EACCES, "the token expired at %s",
                         clock_format(found->principal.expires_ms, time));
    if (credential_is_removed(c->front, found))
        return error_say(err, EACCES, "this person has been removed; ask the admin");
    credential_note_use(c->front, found);
    c->progress.credential = credential_hold(found);

    const struct principal *p = &found->principal;
    c->request.caller =
        (struct http_caller){ p->role, p->id, p->name, p->user, .expires_ms = p->expires_ms };
    return 0;
}

/* The one place where a request's secret becomes a principal. */
static int authenticate(struct connection *c, const char *secret, struct error *err)
{
    char hash[TOKEN_HASH_LENGTH + 1];

    token_hash(secret, strlen(secret), hash);
    struct credential *found = credential_find_token(c->front, hash);
    if (!found && c->front->settings.sign_in.issuer && jwt_is_one(secret) &&
        sign_in_authenticate(c, secret, hash, &found, err) < 0)
        return error_code(err);
    return accept_credential(c, found, err);
}

/* As identify(), on a hub's connection. The credential is looked up anew for each request. */
static bool identify_hub(struct connection *c, const struct route *route, const char *instance)
{
    const struct hub_caller *lender = hubs_find_lender(c);
    const struct front *front = c->front;
    struct error err;

    c->progress.owns_authorization = true;
    if (!route || !route->for_mcp || !instance) {
        reply_error(c, 403, "forbidden", "a hub reaches only its members");
    } else if (!lender) {
        reply_error(c, 401, "unauthorized", "the caller has left");
    } else if (!lender->credential) {
        c->request.caller = (struct http_caller){ API_ADMIN, "admin", lender->name };
        return true;
    } else {
        const char *hash = lender->credential->hash;
        struct credential *found = lender->credential; /* another host has vouched for it */
        if (*hash)
            found = credential_find_token(front, hash) ?: map_get(&front->sign_in.verified, hash);
        if (accept_credential(c, found, &err) == 0)
            return true;
        reply_error(c, 401, "unauthorized", "%s", err.text);
    }
    return false;
}

/* As identify(), for a request that another host has checked and forwarded. */
static bool identify_forwarded(struct connection *c)
{
    CLEANUP(credential_releasep) struct credential *found = NULL;
    struct error err;

    if (fleet_read_caller(c, &found, &err) == 0 && accept_credential(c, found, &err) == 0)
        return true;
    refuse_caller(c, err.text, error_code(&err));
    return false;
}

/* Sets the caller, and the credential if it showed one. Returns false once it has answered, or
 * has kept the request back. */
static bool identify(struct connection *c, const struct route *route)
{
    struct http_request *req = &c->request;
    const char *value = http_header(req, TOKEN_HEADER) ?: http_header(req, AGENTAREA_TOKEN_HEADER);

    req->token_in_own_header = value;
    if (c->local || c->front->settings.anonymous_admin) {
        req->caller = (struct http_caller){ API_ADMIN, "admin", c->local ? "local" : "anonymous" };
        return true;
    }

    c->progress.owns_authorization = !value;
    const char *secret = bearer_secret(value ?: http_header(req, "Authorization"));
    char cookie[COOKIE_VALUE_SIZE];
    if (!secret && route && !route->for_mcp &&
        cookie_get(req, c->front->settings.public_url, COOKIE_SECRET, cookie))
        secret = cookie;

    struct error err;
    int r = secret ? authenticate(c, secret, &err) : -EACCES;
    if (r == 0)
        return true;
    if (route && route->access == API_PUBLIC) {
        req->caller = (struct http_caller){ API_PUBLIC, "", "anonymous" };
    } else {
        if (r != -ENOKEY || !sign_in_await_keys(c))
            refuse_caller(c, secret ? err.text : NULL, r);
        return false;
    }
    return true;
}

/* Counts the request against the caller's workspace. A person may have several, so a call of theirs
 * is left to find_target() or hubs_admit(), and for the rest their role is the highest that they
 * have. */
static bool charge_caller(struct connection *c, const struct route *route)
{
    const struct credential *credential = c->progress.credential;

    if (!credential || credential->principal.role == API_ADMIN)
        return true;
    if (credential->tenant)
        return caps_charge(c, credential->tenant);
    if (route && route->for_mcp)
        return true;

    CLEANUP(tenant_releasep)
    struct tenant *home = credential_find_home(c->front, credential, &c->request.caller.access);
    if (!home)
        reply_error(c, 503, "out_of_memory", "there is no memory for the request");
    return home && caps_charge(c, home);
}

static void refuse_route(struct connection *c, int reason, unsigned methods)
{
    const char *path = c->request.path;
    AUTO_BUF struct buf allowed = { 0 };

    if (reason == -ENOENT) {
        reply_error(c, 404, "not_found", "there is no route %.200s; /openapi.json lists them",
                    path);
        return;
    }
    if (reason == -EINVAL) {
        reply_error(c, 400, "invalid_request", "a name in the path is too long or holds a NUL");
        return;
    }
    for (enum http_method method = HTTP_METHOD_GET; method < HTTP_METHOD_ANY; method++)
        if (methods & 1U << method)
            buf_addf(&allowed, "%s%s", allowed.len ? ", " : "", http_method_name(method));
    reply_add_header(c, "Allow", buf_str(&allowed));
    reply_error(c, 405, "method_not_allowed", "%.200s takes only %s", path, buf_str(&allowed));
}

/* NULL once the request has been answered. */
static const struct target *find_target(struct connection *c, const char *name)
{
    const struct credential *credential = c->progress.credential;
    const struct target *target;
    size_t count = directory_resolve(c->front, credential, name, &target);

    if (http_is_for_dataplane(&c->request) &&
        !(count == 1 && target->from_dataplane && streq(target->id, name)))
        reply_error(c, 404, "instance_not_found", DATAPLANE_NOT_FOUND_FORMAT, name);
    else if (count == 0 || (c->hub && !streq(target->id, name)))
        reply_error(c, 404, "instance_not_found", INSTANCE_NOT_FOUND_FORMAT, name);
    else if (count > 1)
        reply_error(c, 409, "instance_ambiguous", INSTANCE_AMBIGUOUS_FORMAT, count, name);
    else if (!caps_charge(c, target->tenant))
        return NULL;
    else if (*target->refusal)
        reply_error(c, 409, "not_hosted", "%s", target->refusal);
    else
        return target;
    return NULL;
}

static void add_fact(struct buf *facts, const char *text)
{
    buf_add(facts, text, strlen(text) + 1);
}

/* The name by which the client knows us. An outer proxy may have moved it out of Host. It is only
 * ever told back to that client, and must be one that Host could have held. */
static const char *find_outer_host(const struct connection *c)
{
    const char *host = http_header(&c->request, "X-Forwarded-Host");

    return host && !host[strspn(host, AUTHORITY_CHARACTERS)] &&
                   origin_host_allowed(&c->front->settings, host)
               ? host
               : NULL;
}

/* Copies what the backend is to be told, since the manager may replace it while the request waits.
 */
static bool keep_facts(struct connection *c, const struct target *target, const char *key,
                       bool for_worker)
{
    const struct credential *credential = c->progress.credential;
    const struct front_settings *settings = &c->front->settings;
    struct http_request *req = &c->request;
    const char *host = http_header(req, "Host"), *authority;
    const char *outer_host = find_outer_host(c);
    const char *base_path =
        origin_public_path(settings, host) ?: origin_public_path(settings, outer_host);
    struct buf *facts = &c->facts;
    size_t len;

    buf_reset(facts);
    add_fact(facts, req->caller.id);
    add_fact(facts, req->caller.name);
    add_fact(facts, req->caller.user ?: "");
    if (target && credential && directory_may_call(credential, target, facts))
        req->caller.access =
            principal_role_in(&credential->principal, target->tenant->id, &target->tenant->team);
    add_fact(facts, ""); /* ends the tools */
    if (!for_worker && credential && principal_is_signed_in(req->caller.id))
        STRV_FOREACH(group, &credential->principal.groups)
            buf_addf(facts, "%s\n", group);
    add_fact(facts, ""); /* ends the groups */
    add_fact(facts, key);
    if (c->from_host)
        fleet_add_claim(c, "base", facts);
    add_fact(facts, c->from_host ? "" : base_path ?: "");
    /* The public URL knows of a front proxy's TLS; the Unix socket's Host was never checked. */
    if (c->from_host) {
        fleet_add_claim(c, "origin", facts);
    } else if (c->local || c->hub || base_path) {
        const char *path = url_split(settings->public_url, &authority, &len);
        buf_add(facts, settings->public_url, path ? (size_t)(path - settings->public_url) : 0);
    } else {
        bool secure = outer_host ? streq(http_header(req, "X-Forwarded-Proto"), "https")
                                 : c->duplex.layer != NULL;
        buf_addf(facts, "%s://%s", secure ? "https" : "http", outer_host ?: host);
    }
    if (facts->failed)
        return false;

    const char **texts[] = {
        &req->caller.id,     &req->caller.name,  &req->caller.user, &req->caller.tools,
        &req->caller.groups, &req->instance_key, &req->base_path,   &req->origin,
    };
    const char *at = facts->data;
    for (size_t i = 0; i < ARRAY_LEN(texts); at += strlen(at) + 1)
        *texts[i++] = at;
    return true;
}

static void relay(struct connection *c, struct upstream *upstream, bool has_facts)
{
    if (has_facts)
        upstream_assign(c, upstream);
    else
        reply_error(c, 503, "out_of_memory", "there is no memory for the request");
}

static void relay_elsewhere(struct connection *c, const char *workspace)
{
    struct upstream *way = fleet_find_way(c);

    if (way)
        relay(c, way, keep_facts(c, NULL, workspace, false));
}

static void relay_to_instance(struct connection *c, const char *name)
{
    const struct target *target = find_target(c, name);

    if (target && map_get(&c->front->directory.routes, target->tenant->id))
        relay_elsewhere(c, target->tenant->id);
    else if (target)
        relay(c, &target->tenant->worker, keep_facts(c, target, target->key, true));
}

static void relay_to_hub(struct connection *c)
{
    CLEANUP(tenant_releasep) struct tenant *hub = hubs_admit(c);
    AUTO_BUF struct buf host = { 0 };

    if (hub && fleet_find_session_host(c, &host))
        relay_elsewhere(c, buf_str(&host));
    else if (hub)
        relay(c, &hub->worker, keep_facts(c, NULL, "", true));
}

void admit(struct connection *c)
{
    struct front *front = c->front;
    struct router_match match;
    int found = router_find(&front->router, c->request.method, c->request.path, &match);
    const struct route *route = match.route < 0 ? NULL : &front->routes[match.route];

    /* Who is calling comes first, so that a stranger learns nothing of the routes. */
    if (front->closing && c->from_host) {
        fleet_send_back(c);
        return;
    }
    if (front->cut_off && !c->local) {
        reply_error(c, 503, "host_cut_off",
                    "this host has not reached the fleet's database for BULKHEAD_FLEET_GRACE, and "
                    "may have missed a revocation");
        return;
    }
    if (c->hub         ? !identify_hub(c, route, match.params[0])
        : c->from_host ? !identify_forwarded(c)
                       : sign_in_serve_metadata(c) || !cors_admit(c) || !identify(c, route))
        return;
    if (!charge_caller(c, route))
        return;
    if (found < 0 || !route) {
        refuse_route(c, found, match.methods);
        return;
    }
    if (c->request.caller.access < route->access) {
        sign_in_challenge(c, "insufficient_scope", NULL);
        reply_error(c, 403, "forbidden", "this needs %s",
                    route->access == API_ADMIN
                        ? "the admin token"
                        : "a token with the role \"manage\", or a workspace's manager");
        return;
    }
    c->request.rest = *match.rest ? match.rest : strchr(c->request.path, '\0');
    if (!route->for_mcp)
        relay(c, &front->manager, keep_facts(c, NULL, "", false));
    else if (match.params[0])
        relay_to_instance(c, match.params[0]);
    else
        relay_to_hub(c);
}
