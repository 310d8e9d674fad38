#include "base/clock.h"
#include "base/json.h"
#include "base/log.h"
#include "base/random.h"
#include "base/str.h"
#include "base/units.h"
#include "manager/api/api.h"
#include "manager/api/scope.h"
#include "manager/core/manager.h"
#include "manager/core/store.h"
#include "manager/instance/instance.h"
#include "manager/routes/internal.h"
#include "manager/tenant/people.h"
#include "manager/tenant/token_internal.h"
#include "manager/tenant/workspace.h"

enum {
    TOKENS_PER_WORKSPACE_MAX = 4096,
    INSTANCES_PER_TOKEN_MAX = 256,
    TOKENS_PER_PERSON_MAX = 64, /* each may have a hub, for which no workspace pays */
    NAME_MAX_BYTES = 128,
};

#define DAY_MS UINT64_C(86400000)
/* Of a token that a person makes for themselves. It outlives their account at the provider. */
#define OWN_LIFE_MS (90 * DAY_MS)
#define OWN_LIFE_MAX_MS (365 * DAY_MS)

/* A creation or a revocation on its way to the disk. */
struct change {
    struct api_request *req;
    struct token *token;
    struct workspace *workspace;
    struct strv warnings;
    char secret[TOKEN_SECRET_SIZE];
};

void token_revoke_and_disconnect(struct manager *manager, struct token *token)
{
    token_revoke(manager, token_ref(token));
    api_disconnect_token(manager, token->principal.id);
    token_unref(token);
}

void tokens_revoke_workspace(struct manager *manager, const struct workspace *workspace)
{
    struct token *token, *next;

    TAILQ_FOREACH_SAFE(token, &manager->tokens->list, link, next)
        if (streq(token->principal.workspace, workspace->id))
            token_revoke_and_disconnect(manager, token);
}

static void change_free(struct change *change)
{
    token_unref(change->token);
    workspace_release(change->workspace);
    strv_done(&change->warnings);
    explicit_bzero(change->secret, sizeof(change->secret));
    free(change);
}

DEFINE_CLEANUP(struct change *, change_free)

static cJSON *token_to_json(const struct token *token)
{
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    bool ok = json_add_str(json, "id", token->principal.id) &&
              json_add_str(json, "name", token->principal.name) &&
              json_add_str(json, "workspace_id", token->principal.workspace) &&
              json_add_str(json, "role", token_role_name(token->principal.role)) &&
              json_add_strv(json, "instances", &token->principal.instances) &&
              json_add_time(json, "created_at", token->created_at_ms) &&
              json_add_str(json, "user", token->principal.user) &&
              json_add_str(json, "created_by", token->maker) &&
              json_add_str(json, "sponsor", token->sponsor) &&
              json_add_bool(json, "expired", principal_has_expired(&token->principal)) &&
              (!token->principal.expires_ms ||
               json_add_time(json, "expires_at", token->principal.expires_ms)) &&
              (!token->used_at_ms || json_add_time(json, "last_used_at", token->used_at_ms));

    return ok ? take_ptr(json) : NULL;
}

static bool add_token(const struct api_request *req, const char *hash, cJSON *to)
{
    const struct token *token = map_get(&req->manager->tokens->by_hash, hash);

    return !token || json_add(to, NULL, token_to_json(token));
}

static bool is_for_self(const struct api_request *req)
{
    return str_after(req->route->path, "/me/");
}

/* Where there is no provider, a person's token is how they sign in. */
static bool is_present(const struct api_request *req)
{
    return req->caller.user &&
           (principal_is_signed_in(req->caller.id) || !req->manager->settings.oidc_issuer);
}

/* Returns false once it has answered. */
static bool check_caller(struct api_request *req)
{
    if (!is_for_self(req) || is_present(req))
        return true;
    api_reply_error(req, 403, "forbidden", "only a person who has signed in has tokens here");
    return false;
}

static bool may_see(const struct api_request *req, const struct token *token)
{
    if (is_for_self(req))
        return req->caller.user && streq(token->principal.user, req->caller.user);
    return api_may_see_workspace(req, token->principal.workspace ?: "");
}

static void handle_list(struct api_request *req)
{
    struct api_listing listing = { .head = "{\"tokens\":[", .add = add_token };
    char only[WORKSPACE_ID_MAX + 1];
    const struct token *token;

    if (!check_caller(req) || !workspace_filter_for_request(req, only))
        return;
    TAILQ_FOREACH(token, &req->manager->tokens->list, link)
        if (may_see(req, token) && (!*only || streq(only, token->principal.workspace)))
            api_listing_add_key(&listing, token->hash);
    api_reply_listing(req, &listing);
}

/* A name is turned into an id now, so that the token does not follow it to another instance. */
static int add_instance(struct change *change, const char *given, struct error *err)
{
    struct manager *manager = change->req->manager;
    const struct instance *found = instance_find(manager, given);

    if (!found || found->workspace != change->workspace) {
        found = NULL;
        for (const struct instance *i = NULL; (i = instance_next(manager, i));)
            if (i->workspace == change->workspace &&
                (streq(i->name, given) || streq(i->slug, given)))
                found = i;
    }
    if (!found && strv_addf(&change->warnings,
                            "workspace %s has no instance %s; the token will reach one that is "
                            "created there with this id",
                            change->workspace->id, given) < 0)
        return error_oom(err);
    return strv_add(&change->token->principal.instances, found ? found->id : given) < 0
               ? error_oom(err)
               : 0;
}

static int parse_instances(struct change *change, const cJSON *list, struct error *err)
{
    /* Empty is refused: a skill with no members must not get the whole workspace. */
    int count = cJSON_GetArraySize(list);
    if (!change->workspace)
        return error_say(err, EINVAL, "a token that names instances needs their workspace");
    if (!cJSON_IsArray(list) || count == 0 || count > INSTANCES_PER_TOKEN_MAX)
        return error_say(err, EINVAL,
                         "instances must list 1 to %d ids or names; leave it out for a token that "
                         "reaches the whole workspace",
                         INSTANCES_PER_TOKEN_MAX);

    const cJSON *item;
    cJSON_ArrayForEach(item, list) {
        const char *given = cJSON_GetStringValue(item);
        if (str_empty(given) || strlen(given) > INSTANCE_NAME_MAX)
            return error_say(err, EINVAL, "each entry of instances must be an id or a name");
        if (add_instance(change, given, err) < 0)
            return error_code(err);
    }
    return 0;
}

static int check_members(const struct api_request *req, const cJSON *body, struct error *err)
{
    const cJSON *member;

    /* A mistyped "instances" would otherwise give a wider token than was meant. */
    cJSON_ArrayForEach(member, body) {
        const char *key = member->string;
        bool common = streq(key, "name") || streq(key, "role") || streq(key, "expires_in");
        bool text = common || streq(key, "workspace_id") || streq(key, "user");
        if (is_for_self(req) ? !common : !text && !streq(key, "instances"))
            return error_say(err, EINVAL, "\"%.64s\" is unknown; a token has %s", key,
                             is_for_self(req) ? "name, role and expires_in"
                                              : "workspace_id, name, role, instances, user and "
                                                "expires_in");
        if (text && !cJSON_IsString(member) && !cJSON_IsNull(member))
            return error_say(err, EINVAL, "%s must be a string", key);
    }
    return 0;
}

/* Or a workspace's manager could call as anyone, with that person's credentials. */
static int set_user(const struct api_request *req, const char *name, struct principal *principal,
                    struct error *err)
{
    if (principal_check_name(name, err) < 0)
        return error_wrap(err, "user");
    if (str_set(&principal->user, name) < 0)
        return error_oom(err);
    principal_fold_user(principal->user);
    if (req->caller.access != API_ADMIN && !is_for_self(req) &&
        !(principal_is_signed_in(req->caller.id) && streq(principal->user, req->caller.user)))
        return error_say(err, EPERM,
                         "only the admin, or that person signed in, can make a person's token");
    if (person_is_removed(req->manager, principal->user))
        return error_say(err, EEXIST, "%s has been removed; `bulkhead user add` lets them back in",
                         principal->user);
    return 0;
}

static int set_expiry(const struct api_request *req, const char *text, struct token *token,
                      struct error *err)
{
    bool own = token->principal.user && req->caller.access != API_ADMIN;
    uint64_t life_ms = own || is_for_self(req) ? OWN_LIFE_MS : 0;

    if (text && (parse_duration(text, &life_ms, err) < 0 || life_ms == 0))
        return error_say(err, EINVAL, "expires_in must be a time such as 90d or 12h");
    if (own && life_ms > OWN_LIFE_MAX_MS)
        return error_say(err, EINVAL, "expires_in can be at most 365d for a token of your own");
    token->principal.expires_ms = life_ms ? token->created_at_ms + life_ms : 0;
    return 0;
}

/* A token makes none that is wider than itself, or that outlives it. */
static int inherit(const struct api_request *req, struct token *token, struct error *err)
{
    const struct principal *maker = req->caller.principal;
    struct principal *made = &token->principal;

    if (!maker || principal_is_signed_in(maker->id))
        return 0;
    if (made->role > maker->role)
        return error_say(err, EPERM, "a token cannot make one with a higher role");
    if (maker->expires_ms)
        made->expires_ms = MIN(made->expires_ms ?: UINT64_MAX, maker->expires_ms);
    return strv_extend(&made->instances, &maker->instances) < 0 ? error_oom(err) : 0;
}

static int build_token(struct change *change, const cJSON *body, struct error *err)
{
    const struct api_request *req = change->req;
    struct token *token = change->token = token_new();
    char id[TOKEN_ID_LENGTH + 1];

    if (!token)
        return error_oom(err);
    struct principal *principal = &token->principal;
    random_hex(id, TOKEN_ID_LENGTH);
    principal->role = API_CALL;
    token_make_secret(change->secret);
    token->created_at_ms = clock_wall_ms();

    const char *name = json_get_str(body, "name"), *role = json_get_str(body, "role");
    const char *user = is_for_self(req) ? req->caller.user : json_get_str(body, "user");
    const cJSON *instances = json_get(body, "instances");
    if (name && strlen(name) > NAME_MAX_BYTES)
        return error_say(err, EINVAL, "name is longer than %d bytes", NAME_MAX_BYTES);
    if ((role && token_parse_role(role, &principal->role, err) < 0) ||
        (instances && parse_instances(change, instances, err) < 0) ||
        (user && set_user(req, user, principal, err) < 0) ||
        set_expiry(req, json_get_str(body, "expires_in"), token, err) < 0 ||
        inherit(req, token, err) < 0)
        return error_code(err);

    const char *sponsor = req->caller.token ? req->caller.user ?: req->caller.token->sponsor : NULL;
    if (str_set(&principal->id, id) < 0 ||
        str_set(&principal->name, str_empty(name) ? id : name) < 0 ||
        str_set(&principal->workspace, change->workspace ? change->workspace->id : NULL) < 0 ||
        str_set(&token->maker, req->caller.name) < 0 || str_set(&token->sponsor, sponsor) < 0)
        return error_oom(err);
    token_hash(change->secret, strlen(change->secret), token->hash);
    return 0;
}

static void on_created(int result, const struct error *err, void *userdata)
{
    CLEANUP(change_freep) struct change *change = userdata;
    struct api_request *req = change->req;
    if (result < 0) {
        token_revoke(req->manager, change->token);
        api_reply_failure(req, "token_creation_failed", err);
        return;
    }
    log_write(LOG_LEVEL_INFO, change->token->principal.workspace, NULL, "token %s created by %s",
              change->token->principal.id, req->caller.name);

    AUTO_JSON cJSON *json = token_to_json(change->token);
    bool ok = json_add_str(json, "token", change->secret) &&
              json_add_strv(json, "warnings", &change->warnings);
    http_add_header(req->http, "Cache-Control", "no-store");
    api_reply_json(req, 201, ok ? take_ptr(json) : NULL);
}

static int check_room(const struct change *change, struct error *err)
{
    struct manager *manager = change->req->manager;
    const struct principal *principal = &change->token->principal;
    const struct token *other;
    size_t count = 0, persons = 0;

    TAILQ_FOREACH(other, &manager->tokens->list, link) {
        count += streq(other->principal.workspace, principal->workspace);
        persons += principal->user && streq(other->principal.user, principal->user);
    }
    if (persons >= TOKENS_PER_PERSON_MAX)
        return error_say(err, EDQUOT, "%s has %d tokens, which is the limit; revoke some",
                         principal->user, TOKENS_PER_PERSON_MAX);
    if (!change->workspace)
        return 0;
    if (count >= TOKENS_PER_WORKSPACE_MAX)
        return error_say(err, EDQUOT, "workspace %s has %d tokens, which is the limit; revoke some",
                         principal->workspace, TOKENS_PER_WORKSPACE_MAX);
    return workspace_check_room(manager, change->workspace, (size_t)token_bytes(change->token), 0,
                                err);
}

static int store_token(struct change *change, struct error *err)
{
    struct manager *manager = change->req->manager;
    struct token *token = change->token;
    struct person *person = NULL;

    if (check_room(change, err) < 0 ||
        (token->principal.user && person_ensure(manager, token->principal.user, &person, err) < 0))
        return error_code(err);

    /* Listed at once, so that it counts. Nobody learns its secret before it is stored. */
    AUTO_JSON cJSON *json = token_to_json(token);
    AUTO_FREE char *instances = cJSON_PrintUnformatted(json_get(json, "instances"));
    if (!instances || token_enlist(manager, token) < 0)
        return error_oom(err);

    struct store_batch *batch = store_batch_new();
    if (change->workspace)
        workspace_save(change->workspace, batch);
    if (person)
        person_save(person, batch);
    const struct principal *p = &token->principal;
    store_batch_add(
        batch,
        "INSERT INTO tokens (id, workspace, hash, name, role, instances, created_at_ms,"
        " user, maker, sponsor, expires_at_ms) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        STORE_TEXT(p->id), STORE_TEXT(p->workspace), STORE_TEXT(token->hash), STORE_TEXT(p->name),
        STORE_TEXT(token_role_name(p->role)), STORE_TEXT(instances),
        STORE_INT(token->created_at_ms), STORE_TEXT(p->user), STORE_TEXT(token->maker),
        STORE_TEXT(token->sponsor), STORE_INT(p->expires_ms));
    int r = store_commit(manager->store, batch, on_created, change, err);
    if (r < 0)
        token_revoke(manager, token);
    return r;
}

static void handle_create(struct api_request *req)
{
    AUTO_JSON cJSON *body = check_caller(req) ? api_parse_body(req) : NULL;
    if (!body)
        return;
    CLEANUP(change_freep) struct change *change = calloc(1, sizeof(*change));
    if (!change) {
        api_reply_json(req, 500, NULL);
        return;
    }
    change->req = req;

    const char *id = json_get_str(body, "workspace_id");
    if (is_for_self(req)) {
        id = req->caller.principal->workspace;
        if (id && !(change->workspace = workspace_hold(workspace_find(req->manager, id)))) {
            workspace_for_request(req, id);
            return;
        }
    } else if (id || !json_get(body, "user")) {
        change->workspace = workspace_acquire_for_request(req, id ?: req->caller.workspace ?: "");
        if (!change->workspace)
            return;
    }

    struct error err = { 0 };
    if (check_members(req, body, &err) < 0 || build_token(change, body, &err) < 0)
        api_reply_failure(req, "invalid_request", &err);
    else if (store_token(change, &err) < 0)
        api_reply_failure(req, "token_creation_failed", &err);
    else
        change = NULL;
}

/* Also by its secret, which is all that the finder of a leaked token has. */
size_t tokens_resolve(const struct api_request *req, const char *id_or_name,
                      struct token **ret_token)
{
    const struct token *by_secret =
        token_authenticate(req->manager, id_or_name, strlen(id_or_name));
    struct token *token;
    size_t namesakes = 0;

    TAILQ_FOREACH(token, &req->manager->tokens->list, link) {
        if (!may_see(req, token))
            continue;
        if (token == by_secret || streq(token->principal.id, id_or_name)) {
            *ret_token = token;
            return 1;
        }
        if (streq(token->principal.name, id_or_name)) {
            *ret_token = token;
            namesakes++;
        }
    }
    return namesakes;
}

static struct token *token_for_request(struct api_request *req, const char *id_or_name)
{
    struct token *token = NULL;
    const size_t namesakes = tokens_resolve(req, id_or_name, &token);

    if (namesakes == 1) {
        /* What the caller wrote may be the secret, or a name that is another token's id. */
        str_copy(req->subject.token, sizeof req->subject.token, token->principal.id);
        req->params[0] = req->subject.token;
        return token;
    }

    /* Not quoted: it may be a token's secret. */
    if (namesakes == 0)
        api_reply_error(req, 404, "token_not_found",
                        "no token has that id or name; `bulkhead token ls` shows them");
    else
        api_reply_error(req, 409, "token_ambiguous", "%zu tokens have that name; give the id",
                        namesakes);
    return NULL;
}

static void handle_get(struct api_request *req)
{
    const struct token *token = token_for_request(req, req->params[0]);

    if (token)
        api_reply_json(req, 200, token_to_json(token));
}

static void on_revoked(int result, const struct error *err, void *userdata)
{
    CLEANUP(change_freep) struct change *change = userdata;
    struct manager *manager = change->req->manager;

    log_write(result < 0 ? LOG_LEVEL_WARN : LOG_LEVEL_INFO, change->token->principal.workspace,
              NULL, "token %s revoked by %s%s", change->token->principal.id,
              change->req->caller.name, result < 0 ? ", but that is not stored yet" : "");

    /* The answer goes first, since a token may revoke itself. */
    if (result >= 0) {
        api_reply_done(change->req, "token revoked", "id", change->token->principal.id);
    } else if (token_delete_later(manager, change->token) < 0) {
        api_reply_json(change->req, 500, NULL);
    } else {
        struct error failure = *err;
        error_prepend(&failure, "the token is refused from now on, but that is not yet durable, "
                                "and is retried until it is");
        api_reply_failure(change->req, "token_revocation_failed", &failure);
    }
    token_revoke_and_disconnect(manager, change->token);
}

static void handle_revoke(struct api_request *req)
{
    struct token *token = check_caller(req) ? token_for_request(req, req->params[0]) : NULL;
    if (!token)
        return;
    struct change *change = calloc(1, sizeof(*change));
    if (!change) {
        api_reply_json(req, 500, NULL);
        return;
    }
    api_set_subject(req, token->principal.workspace, NULL);
    change->req = req;
    change->token = token_ref(token);

    struct error err = { 0 };
    struct store_batch *batch = store_batch_new();
    store_batch_add(batch, "DELETE FROM tokens WHERE id = ?", STORE_TEXT(token->principal.id));
    if (store_commit(req->manager->store, batch, on_revoked, change, &err) < 0)
        on_revoked(error_code(&err), &err, change);
}

static void handle_caller(struct api_request *req)
{
    AUTO_JSON cJSON *json = cJSON_CreateObject();

    bool ok = json_add_str(json, "name", req->caller.name) &&
              json_add_str(json, "workspace_id", req->caller.workspace);
    api_reply_json(req, 200, ok ? take_ptr(json) : NULL);
}

int token_add_routes(struct manager *manager, struct error *err)
{
    static const struct api_route routes[] = {
        { HTTP_METHOD_GET, "/caller", API_MANAGE, handle_caller, "Whose token this is" },
        { HTTP_METHOD_GET, "/tokens", API_MANAGE, handle_list,
          "List tokens, without their secrets" },
        { HTTP_METHOD_POST, "/tokens", API_MANAGE, handle_create,
          "Create a token for a workspace, for some of its instances, or for a person" },
        { HTTP_METHOD_GET, "/tokens/{token_id}", API_MANAGE, handle_get,
          "Describe a token, given its id, name or secret" },
        { HTTP_METHOD_DELETE, "/tokens/{token_id}", API_MANAGE, handle_revoke,
          "Revoke a token, given its id, name or secret, and cut off its open requests" },
        { HTTP_METHOD_GET, "/me/tokens", API_CALL, handle_list, "List the person's own tokens" },
        { HTTP_METHOD_POST, "/me/tokens", API_CALL, handle_create,
          "Create a token that is the person's own, and expires" },
        { HTTP_METHOD_DELETE, "/me/tokens/{token_id}", API_CALL, handle_revoke,
          "Revoke one of the person's own tokens" },
    };

    return api_add_routes(manager, routes, ARRAY_LEN(routes), err);
}
