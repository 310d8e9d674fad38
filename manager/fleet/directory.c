/* This host's copy of the directory, and what follows from each entry for the modules and the
 * fronts. What is said of a workspace that is served here is kept, but not followed: this host
 * knows better. */
#include "manager/fleet/state.h"

#include "base/log.h"
#include "base/slug.h"
#include "manager/peers/fronts.h"
#include "manager/routes/internal.h"
#include "manager/tenant/people.h"
#include "manager/tenant/token_internal.h"

#define SERIAL_UNKNOWN (UINT64_C(1) << 48) /* past any real one */

enum {
    STORE_HEARD_EVERY_MS = 5000
};

static const char *const kind_names[ENTRY_KINDS] = {
    "self",   "cell key", "host",    "cell",  "placement", "workspace",
    "person", "visit",    "removal", "token", "instance",
};

/* It would go on with a revoked token. The next manager reads the directory anew. */
static _Noreturn void give_up(void)
{
    log_error("there is no memory for the fleet's directory");
    _exit(EXIT_FAILURE);
}

void directory_route(struct fleet *fleet, const char *workspace)
{
    const char *host = entry_text(fleet, ENTRY_PLACEMENT, workspace, "host");

    if (tenure_is_here(fleet, workspace))
        host = NULL;
    else if (streq(host, fleet->name) || (!host && workspace_find(fleet->manager, workspace)))
        host = "";
    fronts_put_route(fleet->manager, workspace, host);
    forwarder_reroute(&fleet->forwarder);
}

static void publish_team(struct fleet *fleet, const char *id)
{
    const cJSON *entry = tenure_is_here(fleet, id) ? NULL : entry_find(fleet, ENTRY_WORKSPACE, id);
    CLEANUP(team_done) struct team team = { 0 };

    if (json_to_strv(json_get(entry, "members"), &team.members) == -ENOMEM ||
        json_to_strv(json_get(entry, "managers"), &team.managers) == -ENOMEM ||
        workspace_put_foreign(fleet->manager, id, entry ? &team : NULL) < 0)
        give_up();
}

void directory_publish_instance(struct fleet *fleet, const char *id)
{
    const cJSON *entry = entry_find(fleet, ENTRY_INSTANCE, id);
    const char *workspace = json_get_str(entry, "workspace");
    const struct instance *own = instance_find(fleet->manager, id);

    /* Two hosts have made it at once, and ours is about to be refused. */
    if (own && workspace && !streq(workspace, own->workspace->id) &&
        strv_add(&fleet->contested, id) < 0)
        give_up();
    if (own && !own->workspace->away)
        return;
    if (!workspace || tenure_is_here(fleet, workspace)) {
        fronts_drop_instance(fleet->manager, id);
        return;
    }

    struct fronts_instance instance = {
        .id = id,
        .name = json_get_str(entry, "name") ?: id,
        .key = json_get_str(entry, "key"),
        .workspace = workspace,
        .slot = workspace_gauge(fleet->manager, workspace),
        .stillborn = json_get_bool(entry, "stillborn"),
        .from_dataplane = json_get_bool(entry, "from_dataplane"),
        .refusal = json_get_str(entry, "refusal"),
    };
    if (json_to_strv(json_get(entry, "access"), &instance.access) == -ENOMEM)
        give_up();
    fronts_put_instance(fleet->manager, &instance);
    strv_done(&instance.access);
}

static void recheck_person(const char *name, UNUSED void *entry, void *manager)
{
    const struct person *person = person_find(manager, name);

    if (person && person->removed_at_ms && users_has_belongings(manager, person))
        users_end_belongings(manager, person);
}

void directory_review(struct fleet *fleet)
{
    AUTO_STRV struct strv contested = fleet->contested;

    fleet->contested = (struct strv){ 0 };
    STRV_FOREACH(id, &contested)
        directory_publish_instance(fleet, id);
    if (fleet->recheck_people && fleet->online_since_ms) {
        fleet->recheck_people = false;
        map_each(&fleet->entries[ENTRY_REMOVAL], recheck_person, fleet->manager);
    }
}

struct publishing {
    struct fleet *fleet;
    const char *workspace;
};

static void publish_if_its(const char *id, void *entry, void *arg)
{
    const struct publishing *publishing = arg;

    if (streq(json_get_str(entry, "workspace"), publishing->workspace))
        directory_publish_instance(publishing->fleet, id);
}

static void follow_token(struct fleet *fleet, const char *id, const cJSON *entry)
{
    struct token *token = token_find(fleet->manager, id);
    struct error err;

    if (token && entry)
        token->used_at_ms = MAX(token->used_at_ms, json_get_u64(entry, "used_at_ms", 0));
    else if (token)
        token_revoke_and_disconnect(fleet->manager, token);
    else if (entry && !strv_contains(&fleet->manager->tokens->unsaved, id) &&
             token_load_entry(fleet->manager, entry, &err) < 0)
        give_up();
}

void directory_publish(struct fleet *fleet, const char *workspace)
{
    struct token *token, *next;

    directory_route(fleet, workspace);
    publish_team(fleet, workspace);
    if (tenure_is_here(fleet, workspace))
        return;
    map_each(&fleet->entries[ENTRY_INSTANCE], publish_if_its,
             &(struct publishing){ fleet, workspace });
    /* The rows that were here may have been old. */
    TAILQ_FOREACH_SAFE(token, &fleet->manager->tokens->list, link, next)
        if (streq(token->principal.workspace, workspace) &&
            !entry_find(fleet, ENTRY_TOKEN, token->principal.id))
            token_revoke_and_disconnect(fleet->manager, token);
}

static void store_token(const char *id, const cJSON *entry, struct store_batch *batch)
{
    AUTO_FREE char *text = entry ? cJSON_PrintUnformatted(entry) : NULL;

    if (entry && !text)
        give_up();
    if (entry)
        mirror_add_token(batch, text);
    else
        store_batch_add(batch, "DELETE FROM tokens WHERE id = ?", STORE_TEXT(id));
    mirror_add_heard(batch, kind_names[ENTRY_TOKEN], id);
}

static void follow_person(struct fleet *fleet, enum entry_kind kind, const char *name,
                          const cJSON *entry, struct store_batch *batch)
{
    struct manager *manager = fleet->manager;
    const uint64_t at_ms = json_get_u64(entry, "at_ms", 0);
    CLEANUP(principal_done) struct principal last = { 0 };
    struct person *person;
    struct error err;

    if (person_ensure(manager, name, &person, &err) < 0) {
        log_error("%s", err.text);
        return;
    }
    const bool removes = kind == ENTRY_REMOVAL && at_ms && !person->removed_at_ms;
    if (kind == ENTRY_VISIT) {
        person->seen_at_ms = MAX(person->seen_at_ms, at_ms);
    } else if (kind == ENTRY_REMOVAL) {
        person->removed_at_ms = at_ms;
    } else {
        if (str_set(&last.id, json_get_str(entry, "sign_in_id")) < 0 ||
            strv_split(&last.groups, json_get_str(entry, "groups") ?: "", "\n") < 0)
            give_up();
        token_note_sign_in(manager, person, &last);
    }
    if (kind == ENTRY_REMOVAL || person->removed_at_ms)
        people_tell_fronts(manager);
    person_save(person, batch);
    mirror_add_heard(batch, kind_names[kind], name);
    if (removes && fleet->review)
        users_end_belongings(manager, person);
}

/* With no batch, the store has it already. */
static void follow(struct fleet *fleet, enum entry_kind kind, const char *key, const cJSON *old,
                   struct store_batch *batch)
{
    const cJSON *entry = entry_find(fleet, kind, key);
    const char *workspace = json_get_str(entry ?: old, "workspace");

    if (kind == ENTRY_PLACEMENT) {
        tenure_follow_placement(fleet, key);
        directory_route(fleet, key);
    } else if (kind == ENTRY_WORKSPACE) {
        publish_team(fleet, key);
    } else if (kind == ENTRY_INSTANCE && !tenure_is_here(fleet, workspace ?: "")) {
        directory_publish_instance(fleet, key);
    } else if (kind == ENTRY_TOKEN && old && entry) {
        /* Only its last use is new, which must not undo a revocation that is on its way. */
        if (token_find(fleet->manager, key))
            follow_token(fleet, key, entry);
    } else if (kind == ENTRY_TOKEN && workspace) {
        if (!tenure_is_here(fleet, workspace))
            follow_token(fleet, key, entry);
    } else if (kind == ENTRY_TOKEN && batch) {
        follow_token(fleet, key, entry);
        store_token(key, entry, batch);
    } else if (kind == ENTRY_TOKEN && token_find(fleet->manager, key)) {
        follow_token(fleet, key, entry);
    } else if (kind >= ENTRY_PERSON && kind <= ENTRY_REMOVAL && batch) {
        follow_person(fleet, kind, key, entry, batch);
    }
    if (kind == ENTRY_PLACEMENT || kind == ENTRY_CELL || kind == ENTRY_CELL_KEY)
        tenures_review_soon(fleet);
}

void directory_put(struct fleet *fleet, enum entry_kind kind, const char *key, cJSON *entry,
                   struct store_batch *batch)
{
    AUTO_JSON cJSON *old = map_remove(&fleet->entries[kind], key);
    AUTO_FREE char *text = entry && batch ? cJSON_PrintUnformatted(entry) : NULL;

    if (entry && ((batch && !text) || map_put(&fleet->entries[kind], key, entry) < 0))
        give_up();
    if (entry)
        store_batch_add(batch, "REPLACE INTO fleet_entries VALUES (?, ?, ?)",
                        STORE_TEXT(kind_names[kind]), STORE_TEXT(key), STORE_TEXT(text));
    else
        store_batch_add(batch, "DELETE FROM fleet_entries WHERE kind = ? AND key = ?",
                        STORE_TEXT(kind_names[kind]), STORE_TEXT(key));

    if (entry && kind == ENTRY_INSTANCE) {
        AUTO_FREE char *slug = slug_of(json_get_str(entry, "name") ?: key);
        if (!slug || !json_add_str(entry, "slug", slug))
            give_up();
    }
    /* A store from before this host joined has people's tokens, but no entries for them. */
    const struct token *token = kind == ENTRY_TOKEN ? token_find(fleet->manager, key) : NULL;
    if (entry || old || (token && !token->principal.workspace))
        follow(fleet, kind, key, old, batch);
}

static void list_key(const char *key, UNUSED void *entry, void *keys)
{
    if (map_put(keys, key, keys) < 0)
        give_up();
}

struct sweep {
    struct fleet *fleet;
    enum entry_kind kind;
    struct store_batch *batch;
};

static void sweep_key(const char *key, UNUSED void *value, void *arg)
{
    const struct sweep *sweep = arg;

    directory_put(sweep->fleet, sweep->kind, key, NULL, sweep->batch);
}

static void apply_kind(struct sweep *sweep, const cJSON *sync)
{
    struct map unlisted = { 0 };
    const cJSON *change;

    if (json_get_bool(sync, "whole"))
        map_each(&sweep->fleet->entries[sweep->kind], list_key, &unlisted);
    cJSON_ArrayForEach(change, json_get(sync, "entries")) {
        const char *key = cJSON_GetStringValue(cJSON_GetArrayItem(change, 1));
        const cJSON *entry = cJSON_GetArrayItem(change, 2);

        if (!key || !streq(cJSON_GetStringValue(change->child), kind_names[sweep->kind]))
            continue;
        cJSON *copy = cJSON_IsObject(entry) ? cJSON_Duplicate(entry, true) : NULL;
        if (!copy && cJSON_IsObject(entry))
            give_up();
        map_remove(&unlisted, key);
        directory_put(sweep->fleet, sweep->kind, key, copy, sweep->batch);
    }
    map_each(&unlisted, sweep_key, sweep);
    map_done(&unlisted);
}

static void on_stored(int result, const struct error *err, void *arg)
{
    struct fleet *fleet = arg;

    if (result < 0)
        log_warn("keep a copy of the fleet's directory: %s", err->text);
    fleet->cache_has_gap |= result < 0;
}

void directory_apply(struct fleet *fleet, const cJSON *sync)
{
    const uint64_t serial = json_get_u64(sync, "serial", 0);
    const uint64_t stored_ms = json_get_u64(entry_find(fleet, ENTRY_SELF, "sync"), "heard_ms", 0);
    struct error err;

    fleet->heard_ms = clock_wall_ms();
    if (serial == fleet->serial && fleet->heard_ms - stored_ms < STORE_HEARD_EVERY_MS)
        return;
    fleet->serial = serial;

    struct sweep sweep = { fleet, ENTRY_HOST, store_batch_new() };
    cJSON *progress = cJSON_CreateObject();
    if (!sweep.batch || !json_add_u64(progress, "heard_ms", fleet->heard_ms) ||
        !json_add_u64(progress, "serial", fleet->cache_has_gap ? SERIAL_UNKNOWN : serial))
        give_up();
    for (; sweep.kind < ENTRY_KINDS; sweep.kind++)
        apply_kind(&sweep, sync);
    directory_put(fleet, ENTRY_SELF, "sync", progress, sweep.batch);
    /* What a power cut loses of it is fetched again. */
    store_batch_relax(sweep.batch);
    if (store_commit(fleet->manager->store, sweep.batch, on_stored, fleet, &err) < 0)
        on_stored(error_code(&err), &err, fleet);
}

static int load_row(const struct store_row *row, void *arg, struct error *err)
{
    const struct sweep *sweep = arg;
    cJSON *entry = cJSON_Parse(store_row_text(row, 1));

    if (!entry)
        return error_say(err, EUCLEAN, "the fleet's directory in " STORE_FILE " is damaged");
    directory_put(sweep->fleet, sweep->kind, store_row_text(row, 0), entry, NULL);
    return 0;
}

int directory_load(struct fleet *fleet, struct error *err)
{
    for (struct sweep sweep = { fleet }; sweep.kind < ENTRY_KINDS; sweep.kind++)
        if (store_read_for(fleet->manager->store,
                           "SELECT key, entry FROM fleet_entries WHERE kind = ? ORDER BY rowid",
                           kind_names[sweep.kind], load_row, &sweep, err) < 0)
            return error_code(err);
    fleet->serial = json_get_u64(entry_find(fleet, ENTRY_SELF, "sync"), "serial", 0);
    fleet->heard_ms = json_get_u64(entry_find(fleet, ENTRY_SELF, "sync"), "heard_ms", 0);
    return 0;
}

static void free_entry(UNUSED const char *key, void *entry, UNUSED void *arg)
{
    cJSON_Delete(entry);
}

void directory_free(struct fleet *fleet)
{
    strv_done(&fleet->contested);
    for (size_t kind = 0; kind < ENTRY_KINDS; kind++) {
        map_each(&fleet->entries[kind], free_entry, NULL);
        map_done(&fleet->entries[kind]);
    }
}
