/* The front's copy of the workspaces and the instances. */
#include "front/state.h"

#include "base/slug.h"
#include "base/str.h"

struct tenant *tenant_acquire(struct front *front, const char *id)
{
    struct tenant *tenant = map_get(&front->directory.tenants, id);

    if (tenant)
        return tenant_hold(tenant);
    tenant = calloc(1, sizeof *tenant + strlen(id) + 1);
    if (!tenant || map_put(&front->directory.tenants, id, tenant) < 0) {
        free(tenant);
        return NULL;
    }
    memcpy(tenant->id, id, strlen(id));
    upstream_init(&tenant->worker, front, tenant);
    return tenant_hold(tenant);
}

struct tenant *tenant_hold(struct tenant *tenant)
{
    if (tenant)
        tenant->references++;
    return tenant;
}

void tenant_release(struct tenant *tenant)
{
    if (!tenant || --tenant->references > 0)
        return;
    map_remove(&tenant->worker.front->directory.tenants, tenant->id);
    team_done(&tenant->team);
    hub_caller_done(&tenant->hub);
    free(tenant);
}

static char *get_copy(struct msg *m)
{
    char *copy = strdup(msg_get_str(m));

    m->bad |= !copy;
    return copy;
}

/* A workspace that is made again under its id may have another slot. */
struct tenant *tenant_get(struct front *front, struct msg *m)
{
    const char *id = msg_get_str(m);
    struct tenant *tenant = *id ? tenant_acquire(front, id) : NULL;
    uint32_t slot = msg_get_u32(m);

    m->bad |= *id && !tenant;
    if (tenant)
        tenant->slot = slot;
    return tenant;
}

static void target_free(struct target *target)
{
    tenant_release(target->tenant);
    free(target->id);
    free(target->name);
    free(target->slug);
    free(target->key);
    free(target->refusal);
    strv_done(&target->access);
    free(target);
}
DEFINE_CLEANUP(struct target *, target_free)

static void drop_target(struct front *front, const char *id)
{
    struct directory *directory = &front->directory;
    struct target *target = map_remove(&directory->targets, id);

    if (!target)
        return;
    hubs_note_change(front, target);
    struct target *first = map_get(&directory->slugs, target->slug);
    for (struct target **at = &first; *at; at = &(*at)->next_of_slug) {
        if (*at == target) {
            *at = target->next_of_slug;
            break;
        }
    }
    if (!first || map_put(&directory->slugs, target->slug, first) < 0) /* in place */
        map_remove(&directory->slugs, target->slug);
    target_free(target);
}

bool directory_may_call(const struct credential *caller, const struct target *target,
                        struct buf *tools)
{
    return !caller || principal_may_call(&caller->principal, target->tenant->id,
                                         &target->tenant->team, target->id, &target->access, tools);
}

static bool has_other_access(const struct connection *c, const void *arg)
{
    const struct target *target = arg;
    AUTO_BUF struct buf tools = { 0 };

    if (!streq(c->request.instance_key, target->key))
        return false;
    bool may = directory_may_call(c->progress.credential, target, &tools);
    buf_add_char(&tools, '\0');
    return !may || tools.failed || !streq(tools.data, c->request.caller.tools);
}

static bool take_target(struct front *front, struct msg *m)
{
    struct directory *directory = &front->directory;
    CLEANUP(target_freep) struct target *target = calloc(1, sizeof *target);

    if (!target)
        return false;
    target->id = get_copy(m);
    target->name = get_copy(m);
    target->key = get_copy(m);
    target->tenant = tenant_get(front, m);
    target->stillborn = msg_get_u32(m);
    target->from_dataplane = msg_get_u32(m);
    target->refusal = get_copy(m);
    msg_get_strv(m, &target->access);
    if (msg_end(m) < 0 || !target->tenant || !(target->slug = slug_of(target->name)))
        return false;

    const struct target *old = map_get(&directory->targets, target->id);
    if (old && !strv_equal(&old->access, &target->access))
        server_disconnect(front, has_other_access, target);
    drop_target(front, target->id);
    map_remove(&directory->unlisted_targets, target->id);
    if (map_put(&directory->targets, target->id, target) < 0)
        return false;
    struct target *listed = take_ptr(target);
    hubs_note_change(front, listed);
    listed->next_of_slug = map_get(&directory->slugs, listed->slug);
    return map_put(&directory->slugs, listed->slug, listed) == 0;
}

size_t directory_resolve(const struct front *front, const struct credential *caller,
                         const char *id_or_name, const struct target **ret_target)
{
    const struct target *target = *ret_target = map_get(&front->directory.targets, id_or_name);

    if (target && directory_may_call(caller, target, NULL))
        return 1;

    AUTO_FREE char *slug = slug_of(id_or_name);
    size_t alive = 0, stillborn = 0;
    for (target = slug ? map_get(&front->directory.slugs, slug) : NULL; target;
         target = target->next_of_slug) {
        if (!directory_may_call(caller, target, NULL) ||
            (!*slug && !streq(target->name, id_or_name)))
            continue;
        if (!target->stillborn || alive == 0)
            *ret_target = target;
        *(target->stillborn ? &stillborn : &alive) += 1;
    }
    return alive ?: stillborn;
}

bool directory_receive(struct front *front, struct msg *m)
{
    if (m->type == FRONT_INSTANCE)
        return take_target(front, m);
    if (m->type == FRONT_GIVEN) {
        const char *user = msg_get_str(m);

        hubs_note_given(front, user, msg_get_u64(m));
        return msg_end(m) == 0;
    }
    if (m->type == FRONT_TEAM || m->type == FRONT_TEAM_GONE)
        hubs_note_change(front, NULL);
    if (m->type != FRONT_INSTANCE_GONE)
        return credentials_receive(front, m);
    drop_target(front, msg_get_str(m));
    return msg_end(m) == 0;
}

static void unlist(const char *key, void *value, void *unlisted)
{
    if (map_put(unlisted, key, value) < 0)
        abort(); /* or a revoked token could stay */
}

void directory_unlist(struct front *front)
{
    struct directory *directory = &front->directory;

    hubs_note_change(front, NULL);
    map_each(&directory->credentials, unlist, &directory->unlisted_credentials);
    map_each(&directory->teams, unlist, &directory->unlisted_teams);
    map_each(&directory->routes, unlist, &directory->unlisted_routes);
    map_each(&directory->targets, unlist, &directory->unlisted_targets);
}

static void sweep_target(const char *id, UNUSED void *value, void *front)
{
    drop_target(front, id);
}

void directory_sweep(struct front *front)
{
    struct directory *directory = &front->directory;

    hubs_note_change(front, NULL);
    credentials_sweep(front);
    fleet_sweep_routes(front);
    map_each(&directory->unlisted_targets, sweep_target, front);
    map_done(&directory->unlisted_targets);
}

static void part_from_worker(UNUSED const char *id, void *value, UNUSED void *arg)
{
    upstream_part(&((struct tenant *)value)->worker);
}

void directory_done(struct front *front)
{
    directory_unlist(front);
    directory_sweep(front);
    map_done(&front->directory.removed_users);
    map_done(&front->directory.removed_ids);
    /* A hub holds workspaces, so the hubs go first. */
    for (struct hub_caller *hub; (hub = LIST_FIRST(&front->hubs));)
        upstream_part(&CONTAINER_OF(hub, struct tenant, hub)->worker);
    /* Only their trunks hold those that are left, and each leaves the map as it goes. */
    struct map tenants = front->directory.tenants;
    front->directory.tenants = (struct map){ 0 };
    map_each(&tenants, part_from_worker, NULL);
    map_done(&tenants);
}
