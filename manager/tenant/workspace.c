#include "manager/tenant/workspace.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/map.h"
#include "base/random.h"
#include "base/str.h"
#include "base/units.h"
#include "manager/core/manager.h"
#include "manager/core/store.h"
#include "manager/peers/fronts.h"
#include "manager/sandbox/sandbox.h"
#include "manager/tenant/grants.h"
#include "runtime/files.h"

#include <inttypes.h>

#define SOLITARY_MARK '~'

enum {
    SOLITARY_DIGITS = 16,
    SLOTS_MAX = 1 << 20,
};

struct workspaces {
    struct map by_id;
    struct map foreign; /* of struct team */
    struct workspace **by_slot;
    size_t capacity;
    uint32_t lowest_free; /* no slot below it can be given out */
    void (*unheld)(struct workspace *workspace);
};

int workspace_check_id(const char *id, struct error *err)
{
    size_t len = strlen(id);
    bool fits = len > 0 && len <= WORKSPACE_ID_MAX && id[0] != SOLITARY_MARK && !streq(id, ".") &&
                !streq(id, "..");

    for (size_t i = 0; fits && i < len; i++)
        fits = id[i] > ' ' && id[i] <= '~' && id[i] != '/';
    if (!fits)
        return error_say(err, EINVAL,
                         "a workspace's id must be 1 to %d printable ASCII characters, with no "
                         "space or \"/\" and no leading \"~\", and not \".\" or \"..\"",
                         WORKSPACE_ID_MAX);
    return 0;
}

struct workspace *workspace_find(struct manager *manager, const char *id)
{
    return map_get(&manager->workspaces->by_id, id);
}

struct workspace *workspace_find_slot(struct manager *manager, uint32_t slot)
{
    const struct workspaces *all = manager->workspaces;

    return slot < all->capacity ? all->by_slot[slot] : NULL;
}

struct workspace *workspace_next_any(struct manager *manager, const struct workspace *previous)
{
    const struct workspaces *all = manager->workspaces;

    for (size_t slot = previous ? previous->slot + 1 : 0; slot < all->capacity; slot++)
        if (all->by_slot[slot])
            return all->by_slot[slot];
    return NULL;
}

struct workspace *workspace_next(struct manager *manager, const struct workspace *previous)
{
    struct workspace *next = workspace_next_any(manager, previous);

    while (next && (next->personal || next->away))
        next = workspace_next_any(manager, next);
    return next;
}

static int make_room(struct workspaces *all, uint32_t slot)
{
    if (slot < all->capacity)
        return 0;

    size_t capacity = 2 * (size_t)slot + 16;
    struct workspace **by_slot = reallocarray(all->by_slot, capacity, sizeof(*by_slot));
    if (!by_slot)
        return -ENOMEM;
    memset(by_slot + all->capacity, 0, (capacity - all->capacity) * sizeof(*by_slot));
    all->by_slot = by_slot;
    all->capacity = capacity;
    return 0;
}

static struct workspace *add(struct manager *manager, const char *id, uint32_t slot)
{
    struct workspaces *all = manager->workspaces;
    AUTO_FREE struct workspace *workspace = malloc(sizeof(*workspace));
    AUTO_FREE char *copy = strdup(id);

    if (!workspace || !copy || make_room(all, slot) < 0 || map_put(&all->by_id, id, workspace) < 0)
        return NULL;
    *workspace = (struct workspace){
        .id = take_ptr(copy),
        .slot = slot,
        .created_at_ms = clock_wall_ms(),
        .solitary = id[0] == SOLITARY_MARK,
        .personal = id[0] == SOLITARY_MARK && id[1] == SOLITARY_MARK,
        .manager = manager,
    };
    all->by_slot[slot] = workspace;
    return take_ptr(workspace);
}

void workspace_tell_fronts(const struct workspace *workspace)
{
    if (!workspace->away)
        fronts_put_team(workspace->manager, workspace->id, workspace->slot,
                        workspace->removing ? NULL : &workspace->grants.team);
}

uint32_t workspace_gauge(struct manager *manager, const char *id)
{
    const struct workspace *workspace = workspace_find(manager, id);
    char hash[TOKEN_HASH_LENGTH + 1];

    if (workspace && !workspace->away)
        return workspace->slot;
    token_hash(id, strlen(id), hash);
    hash[8] = '\0';
    return SLOTS_MAX / 2 + (uint32_t)(strtoul(hash, NULL, 16) % (SLOTS_MAX / 2));
}

static void free_team(UNUSED const char *id, void *team, UNUSED void *arg)
{
    if (team)
        team_done(team);
    free(team);
}

int workspace_put_foreign(struct manager *manager, const char *id, struct team *team)
{
    struct team *kept = team ? malloc(sizeof *kept) : NULL;

    free_team(id, map_remove(&manager->workspaces->foreign, id), NULL);
    fronts_put_team(manager, id, workspace_gauge(manager, id), team ?: workspace_team(manager, id));
    if (!team)
        return 0;
    if (!kept || map_put(&manager->workspaces->foreign, id, kept) < 0) {
        free(kept);
        return -ENOMEM;
    }
    *kept = *team;
    *team = (struct team){ 0 };
    return 0;
}

const struct team *workspace_team(struct manager *manager, const char *id)
{
    static const struct team nobody;
    const struct workspace *workspace = workspace_find(manager, id);

    return map_get(&manager->workspaces->foreign, id)
               ?: workspace && !workspace->removing && !workspace->away ? &workspace->grants.team
                                                                        : &nobody;
}

void workspace_each_team(struct manager *manager,
                         void (*visit)(const char *id, void *team, void *arg), void *arg)
{
    for (struct workspace *w = NULL; (w = workspace_next(manager, w));)
        if (!w->removing && !map_get(&manager->workspaces->foreign, w->id))
            visit(w->id, &w->grants.team, arg);
    map_each(&manager->workspaces->foreign, visit, arg);
}

void workspace_forget(struct workspace *workspace)
{
    struct workspaces *all = workspace->manager->workspaces;

    map_remove(&all->by_id, workspace->id);
    all->by_slot[workspace->slot] = NULL;
    all->lowest_free = MIN(all->lowest_free, workspace->slot);
    grants_done(&workspace->grants);
    free(workspace->away);
    free(workspace->volumes_host);
    free(workspace->id);
    free(workspace);
}

static bool has_files(const char *top, const char *dir, uint32_t slot)
{
    AUTO_FREE char *path = str_format("%s/%s/%" PRIu32, top, dir, slot);
    if (!path)
        return true;
    if (rmdir(path) == 0 || errno == ENOENT)
        return false;
    log_warn("%s belongs to no workspace; its uid stays unused until it is removed", path);
    return true;
}

/* Files can outlast their workspace's row, if the database was lost or an older one restored.
 * They must neither pass to the next tenant nor be destroyed with it. `run` is one person, whose
 * runs all share the first slot's volumes. */
static bool has_unowned_files(const struct settings *settings, uint32_t slot)
{
    return (!settings->single_user && has_files(settings->data_dir, FILES_VOLUMES_DIR, slot)) ||
           has_files(settings->state_dir, FILES_SANDBOXES_DIR, slot);
}

static int find_free_slot(struct manager *manager, uint32_t *ret_slot, struct error *err)
{
    const uint32_t count = MIN(sandbox_host(manager)->slot_count, SLOTS_MAX);
    uint32_t *slot = &manager->workspaces->lowest_free;

    while (*slot < count &&
           (workspace_find_slot(manager, *slot) || has_unowned_files(&manager->settings, *slot)))
        ++*slot;
    if (*slot >= count)
        return error_say(err, ENOSPC,
                         "all %" PRIu32 " subordinate uids have a workspace; remove one, or widen "
                         "the account's ranges in /etc/subuid and /etc/subgid",
                         count);
    *ret_slot = *slot;
    return 0;
}

static int create(struct manager *manager, const char *id, struct workspace **ret_workspace,
                  struct error *err)
{
    uint32_t slot = 0;
    if (find_free_slot(manager, &slot, err) < 0)
        return error_code(err);

    struct workspace *workspace = add(manager, id, slot);
    if (!workspace)
        return error_oom(err);
    *ret_workspace = workspace_hold(workspace);
    return 0;
}

int workspace_acquire(struct manager *manager, const char *id, struct workspace **ret_workspace,
                      struct error *err)
{
    if (workspace_check_id(id, err) < 0)
        return error_code(err);

    struct workspace *workspace = workspace_find(manager, id);
    if (!workspace)
        return create(manager, id, ret_workspace, err);
    if (workspace->removing)
        return error_say(err, EBUSY, "workspace %s is being removed; try again once it is gone",
                         id);
    *ret_workspace = workspace_hold(workspace);
    return 0;
}

void workspace_solitary_id(const char *seed, char out[WORKSPACE_SOLITARY_ID_SIZE])
{
    char hash[TOKEN_HASH_LENGTH + 1];

    token_hash(seed, strlen(seed), hash);
    out[0] = SOLITARY_MARK;
    str_copy(out + 1, WORKSPACE_SOLITARY_ID_SIZE - 1, hash);
}

int workspace_acquire_solitary(struct manager *manager, const char *seed,
                               struct workspace **ret_workspace, struct error *err)
{
    char id[WORKSPACE_SOLITARY_ID_SIZE] = { SOLITARY_MARK };

    if (manager->fleet && seed)
        workspace_solitary_id(seed, id);
    else
        random_hex(id + 1, SOLITARY_DIGITS);
    if (workspace_find(manager, id))
        return error_say(err, EBUSY, "an earlier instance of that name is still there; try again");
    return create(manager, id, ret_workspace, err);
}

int workspace_acquire_arriving(struct manager *manager, const char *id, const char *with,
                               struct workspace **ret_workspace, struct error *err)
{
    struct workspace *workspace = workspace_find(manager, id);

    if (workspace && (workspace->removing || !streq(workspace->away, with)))
        return error_say(err, EBUSY, "an earlier copy of it is still here");
    if (workspace) {
        *ret_workspace = workspace_hold(workspace);
        return 0;
    }
    if (create(manager, id, ret_workspace, err) < 0)
        return error_code(err);
    if (str_set(&(*ret_workspace)->away, with) == 0)
        return 0;
    workspace_release(take_ptr(*ret_workspace));
    return error_oom(err);
}

int workspace_acquire_personal(struct manager *manager, struct workspace **ret_workspace,
                               struct error *err)
{
    const uint32_t count = MIN(sandbox_host(manager)->slot_count, SLOTS_MAX);
    char id[2 + SOLITARY_DIGITS + 1] = { SOLITARY_MARK, SOLITARY_MARK };

    if (manager->workspaces->by_id.len >= count - count / 8)
        return error_say(err, ENOSPC,
                         "no uid is left for a person's sandbox; the operator can widen the "
                         "account's ranges in /etc/subuid and /etc/subgid");
    random_hex(id + 2, SOLITARY_DIGITS);
    return create(manager, id, ret_workspace, err);
}

struct workspace *workspace_hold(struct workspace *workspace)
{
    if (workspace)
        workspace->holders++;
    return workspace;
}

void workspace_release(struct workspace *workspace)
{
    if (!workspace || --workspace->holders > 0)
        return;

    const struct workspaces *all = workspace->manager->workspaces;
    if (!workspace->saved)
        workspace_forget(workspace); /* a request that was refused leaves nothing behind */
    else if ((workspace->removing || (workspace->solitary && !workspace->away)) && all->unheld)
        all->unheld(workspace);
}

void workspace_on_unheld(struct manager *manager, void (*unheld)(struct workspace *workspace))
{
    manager->workspaces->unheld = unheld;
}

void workspace_save(struct workspace *workspace, struct store_batch *batch)
{
    workspace->saved = true;
    store_batch_add(batch,
                    "INSERT INTO workspaces (id, slot, grants, created_at_ms, away)"
                    " VALUES (?, ?, '{}', ?, ?) ON CONFLICT (id) DO NOTHING",
                    STORE_TEXT(workspace->id), STORE_INT(workspace->slot),
                    STORE_INT(workspace->created_at_ms), STORE_TEXT(workspace->away));
}

void workspace_count(struct workspace *workspace, enum metrics_counter counter, uint64_t amount)
{
    if (counter < METRICS_WORKSPACE_COUNTERS && !workspace->solitary)
        workspace->counters[counter] += amount;
    else
        metrics_add(workspace->manager, counter, amount);
}

int workspace_check_room(const struct manager *manager, const struct workspace *workspace,
                         size_t bytes, size_t replaced_bytes, struct error *err)
{
    uint64_t stored = workspace ? workspace->stored_bytes : 0;
    uint64_t share = manager->settings.workspace_state_bytes;
    char text[UNITS_TEXT_SIZE];

    if (bytes <= replaced_bytes || stored + (bytes - replaced_bytes) <= share)
        return 0;
    return error_say(err, EDQUOT,
                     "the workspace's specs, secrets and tokens would be past its limit of %s; "
                     "delete some, or have the operator raise BULKHEAD_WORKSPACE_STATE",
                     format_bytes(share, text));
}

int workspace_check_has_volumes(const struct workspace *workspace, struct error *err)
{
    if (!workspace->volumes_host)
        return 0;
    return error_say(err, EBUSY, "host %s still has the volumes of workspace %s",
                     workspace->volumes_host, workspace->id);
}

int workspace_check_not_filling(const struct workspace *workspace, struct error *err)
{
    if (!workspace || !workspace->filling)
        return 0;
    return error_say(err, EBUSY,
                     "the volumes of workspace %s are being restored; let that end first",
                     workspace->id);
}

void workspace_charge(struct manager *manager, const char *id, ssize_t bytes)
{
    struct workspace *workspace = workspace_find(manager, id);

    if (workspace)
        workspace->stored_bytes += (uint64_t)bytes;
}

const char *workspace_egress(const struct workspace *workspace)
{
    const char *granted = workspace->grants.egress;

    return granted ? granted : workspace->manager->settings.egress;
}

void workspace_limits(const struct workspace *workspace, struct sandbox_limits *ret_limits)
{
    *ret_limits = (struct sandbox_limits){
        .memory_bytes = workspace->grants.memory_bytes,
        .disk_bytes = workspace->grants.disk_bytes,
        .cpu_millis = (uint32_t)workspace->grants.cpu_millis,
        .pids = (uint32_t)workspace->grants.pids,
    };
}

void workspace_network(const struct workspace *workspace, struct network_grants *ret_grants)
{
    *ret_grants = (struct network_grants){
        .egress = workspace_egress(workspace),
        .host_ports = workspace->grants.host_ports,
        .host_port_count = workspace->grants.host_port_count,
    };
}

void workspace_load_grants(struct workspace *workspace, const char *text)
{
    AUTO_JSON cJSON *json = NULL;
    struct error err;

    grants_done(&workspace->grants);
    workspace->grants = (struct workspace_grants){ 0 };
    workspace->damaged = json_parse(text, strlen(text), JSON_DEFAULT_DEPTH, &json, &err) < 0 ||
                         !cJSON_IsObject(json) || grants_parse(json, &workspace->grants, &err) < 0;
    if (workspace->damaged) {
        grants_done(&workspace->grants);
        log_write(LOG_LEVEL_ERROR, workspace->id, NULL, WORKSPACE_DAMAGED_TEXT);
    }
}

static int load_row(const struct store_row *row, void *manager, struct error *err)
{
    const char *id = store_row_text(row, 0);
    int64_t slot = store_row_int(row, 1);
    bool has_slot = slot >= 0 && slot < SLOTS_MAX && !workspace_find_slot(manager, (uint32_t)slot);
    uint32_t given = (uint32_t)slot;

    if (!has_slot && find_free_slot(manager, &given, err) < 0)
        return error_wrap(err, "load workspace %s", id);

    struct workspace *workspace = add(manager, id, given);
    if (!workspace)
        return error_oom(err);
    workspace->saved = true;
    workspace->removing = store_row_int(row, 3) == 1;
    workspace->created_at_ms = store_row_int(row, 4);
    if (*store_row_text(row, 5) && str_set(&workspace->away, store_row_text(row, 5)) < 0)
        return error_oom(err);
    workspace_load_grants(workspace, has_slot ? store_row_text(row, 2) : "");
    workspace_tell_fronts(workspace);
    return 0;
}

int workspace_start(struct manager *manager, struct error *err)
{
    manager->workspaces = calloc(1, sizeof(*manager->workspaces));
    if (!manager->workspaces)
        return error_oom(err);

    /* A row whose slot is damaged comes last, and gets one that is left. */
    return store_read(manager->store,
                      "SELECT id, slot, grants, removing, created_at_ms, away FROM workspaces"
                      " ORDER BY slot < 0, slot",
                      load_row, manager, err);
}

void workspace_stop(struct manager *manager)
{
    struct workspaces *all = manager->workspaces;

    if (!all)
        return;
    for (size_t slot = 0; slot < all->capacity; slot++)
        if (all->by_slot[slot])
            workspace_forget(all->by_slot[slot]);
    map_each(&all->foreign, free_team, NULL);
    map_done(&all->foreign);
    map_done(&all->by_id);
    free(all->by_slot);
    free(take_ptr(manager->workspaces));
}
