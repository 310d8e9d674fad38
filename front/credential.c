/* The front's copy of who may call: the tokens, the workspaces' teams, and who has been removed.
 * A change that takes something from a caller also cuts off what they have open. */
#include "front/state.h"

#include "base/str.h"

#include <nettle/memops.h>

enum {
    TELL_USE_EVERY_MS = 60000
};

struct credential *credential_new(void)
{
    return credential_hold(calloc(1, sizeof(struct credential)));
}

struct credential *credential_hold(struct credential *credential)
{
    if (credential)
        credential->references++;
    return credential;
}

void credential_release(struct credential *credential)
{
    if (!credential || --credential->references > 0)
        return;
    tenant_release(credential->tenant);
    principal_done(&credential->principal);
    strv_done(&credential->paths);
    free(credential);
}

void credential_note_use(struct front *front, struct credential *credential)
{
    struct trunk *manager = front->manager.trunk;
    uint64_t now_ms = clock_now_ms();

    if (now_ms < credential->tell_use_ms || !manager || trunk_is_congested(manager) ||
        credential == front->directory.admin)
        return;
    credential->tell_use_ms = now_ms + TELL_USE_EVERY_MS;
    principal_put(trunk_begin(manager, FRONT_USED), &credential->principal);
    trunk_end(manager);
}

/* The manager sees to its own requests, since a token that revokes itself gets an answer. */
static bool bears_id(const struct connection *c, const void *id)
{
    return c->progress.upstream && c->progress.upstream->tenant && streq(c->request.caller.id, id);
}

static void drop_token(struct front *front, const char *hash, bool revoked)
{
    struct credential *credential = map_remove(&front->directory.credentials, hash);

    if (!credential)
        return;
    if (credential == front->directory.admin)
        front->directory.admin = NULL;
    map_remove(&front->directory.token_ids, credential->principal.id);
    if (revoked)
        server_disconnect(front, bears_id, credential->principal.id);
    credential_release(credential);
}

static bool has_principal(const struct connection *c, const void *id)
{
    return c->progress.credential && streq(c->progress.credential->principal.id, id);
}

static bool take_token(struct front *front, struct msg *m)
{
    struct directory *directory = &front->directory;
    CLEANUP(credential_releasep) struct credential *credential = credential_new();

    if (!credential)
        return false;
    const struct principal *principal = &credential->principal;
    str_copy(credential->hash, sizeof credential->hash, msg_get_str(m));
    principal_get(m, &credential->principal);
    credential->tenant = tenant_get(front, m);
    if (msg_end(m) < 0)
        return false;

    const struct credential *old = map_get(&directory->credentials, credential->hash);
    if (old && !strv_equal(&old->principal.groups, &principal->groups))
        server_disconnect(front, has_principal, principal->id);
    drop_token(front, credential->hash, false);
    map_remove(&directory->unlisted_credentials, credential->hash);
    if (map_put(&directory->credentials, credential->hash, credential) < 0)
        return false;
    if (principal->role == API_ADMIN)
        directory->admin = credential;
    return map_put(&directory->token_ids, principal->id, take_ptr(credential)) == 0;
}

struct credential *credential_find_token(const struct front *front, const char *hash)
{
    const struct directory *directory = &front->directory;

    /* The operator's own choice of secret may be guessable from its hash; the others are not. */
    if (directory->admin && memeql_sec(hash, directory->admin->hash, TOKEN_HASH_LENGTH))
        return directory->admin;
    return map_get(&directory->credentials, hash);
}

struct team_change {
    const struct tenant *tenant;
    const struct team *before;
};

static bool has_lost_role(const struct connection *c, const void *arg)
{
    const struct team_change *change = arg;
    const struct tenant *tenant = change->tenant;
    const struct upstream *upstream = c->progress.upstream;

    if (!c->progress.credential)
        return false;
    const struct principal *principal = &c->progress.credential->principal;
    enum api_access before = principal_role_in(principal, tenant->id, change->before);
    if (!upstream || !upstream->tenant)
        return before == API_MANAGE &&
               principal_role_in(principal, tenant->id, &tenant->team) < before;
    return upstream->tenant == tenant &&
           (principal_role_in(principal, tenant->id, &tenant->team) < before ||
            (principal_is_among(principal, &change->before->managers) &&
             !principal_is_among(principal, &tenant->team.managers)));
}

static void drop_team(const char *id, UNUSED void *value, void *arg)
{
    struct front *front = arg;
    struct tenant *tenant = map_remove(&front->directory.teams, id);

    if (!tenant)
        return;
    CLEANUP(team_done) struct team before = tenant->team;
    tenant->team = (struct team){ 0 };
    server_disconnect(front, has_lost_role, &(struct team_change){ tenant, &before });
    tenant_release(tenant);
}

static bool take_team(struct front *front, struct msg *m)
{
    struct directory *directory = &front->directory;
    CLEANUP(tenant_releasep) struct tenant *tenant = tenant_get(front, m);

    if (!tenant)
        return false;
    CLEANUP(team_done) struct team before = tenant->team;
    tenant->team = (struct team){ 0 };
    msg_get_strv(m, &tenant->team.members);
    msg_get_strv(m, &tenant->team.managers);
    if (!strv_equal(&before.members, &tenant->team.members) ||
        !strv_equal(&before.managers, &tenant->team.managers))
        server_disconnect(front, has_lost_role, &(struct team_change){ tenant, &before });

    map_remove(&directory->unlisted_teams, tenant->id);
    if (!map_get(&directory->teams, tenant->id)) {
        if (map_put(&directory->teams, tenant->id, tenant) < 0)
            return false;
        tenant_hold(tenant);
    }
    return msg_end(m) == 0;
}

struct home_search {
    const struct principal *principal;
    struct tenant *tenant;
    enum api_access role;
};

static void weigh_home(const char *id, void *value, void *arg)
{
    struct home_search *search = arg;
    struct tenant *tenant = value;
    enum api_access role = principal_role_in(search->principal, id, &tenant->team);

    if (role > search->role)
        *search = (struct home_search){ search->principal, tenant, role };
}

struct tenant *credential_find_home(struct front *front, const struct credential *credential,
                                    enum api_access *ret_role)
{
    struct home_search search = { .principal = &credential->principal };

    map_each(&front->directory.teams, weigh_home, &search);
    *ret_role = MAX(search.role, API_CALL);
    if (search.tenant)
        return tenant_hold(search.tenant);

    struct tenant *guests = tenant_acquire(front, "/"); /* no workspace's id has a slash */
    if (guests)
        guests->slot = UINT32_MAX;
    return guests;
}

bool credential_is_removed(const struct front *front, const struct credential *credential)
{
    const struct principal *principal = &credential->principal;

    return principal->user && (map_get(&front->directory.removed_users, principal->user) ||
                               map_get(&front->directory.removed_ids, principal->id));
}

static bool is_removed(const struct connection *c, UNUSED const void *arg)
{
    return c->progress.credential && credential_is_removed(c->front, c->progress.credential);
}

static bool take_removed(struct front *front, struct msg *m)
{
    struct directory *directory = &front->directory;

    map_done(&directory->removed_users);
    map_done(&directory->removed_ids);
    while (!m->bad && m->read_pos < m->body.len)
        if (map_put(&directory->removed_users, msg_get_str(m), front) < 0 ||
            map_put(&directory->removed_ids, msg_get_str(m), front) < 0)
            abort(); /* or they could go on calling */
    server_disconnect(front, is_removed, NULL);
    return msg_end(m) == 0;
}

bool credentials_receive(struct front *front, struct msg *m)
{
    switch (m->type) {
    case FRONT_TOKEN:
        return take_token(front, m);
    case FRONT_TOKEN_GONE:
        drop_token(front, msg_get_str(m), true);
        return msg_end(m) == 0;
    case FRONT_TEAM:
        return take_team(front, m);
    case FRONT_TEAM_GONE:
        drop_team(msg_get_str(m), NULL, front);
        return msg_end(m) == 0;
    case FRONT_REMOVED:
        return take_removed(front, m);
    default:
        return false;
    }
}

static void sweep_token(const char *hash, UNUSED void *value, void *front)
{
    drop_token(front, hash, true);
}

void credentials_sweep(struct front *front)
{
    struct directory *directory = &front->directory;

    map_each(&directory->unlisted_credentials, sweep_token, front);
    map_each(&directory->unlisted_teams, drop_team, front);
    map_done(&directory->unlisted_credentials);
    map_done(&directory->unlisted_teams);
}
