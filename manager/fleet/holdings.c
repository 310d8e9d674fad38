#include "manager/fleet/state.h"

#include "base/file.h"
#include "base/log.h"
#include "manager/instance/log.h"
#include "manager/lifecycle/instances.h"
#include "manager/routes/removal.h"
#include "manager/tenant/secrets.h"
#include "manager/tenant/token_internal.h"
#include "runtime/files.h"

#define ASIDE_DIR "aside"

#define HOMES_OF_WORKSPACE \
    "SELECT home FROM copies c JOIN instances i ON i.key = parent_key WHERE workspace = ?1"

DEFINE_CLEANUP(struct store_batch *, store_batch_free)
DEFINE_CLEANUP(struct workspace *, workspace_release)

static int put_home_away(const struct store_row *row, void *arg, struct error *err)
{
    const struct workspace *workspace = arg;
    struct workspace *home = workspace_find(workspace->manager, store_row_text(row, 0));

    return home && str_set(&home->away, workspace->id) < 0 ? error_oom(err) : 0;
}

static void add_away(struct store_batch *batch, const char *id)
{
    store_batch_add(batch,
                    "UPDATE workspaces SET away = ?1 WHERE id = ?1 OR id IN"
                    " (" HOMES_OF_WORKSPACE ")",
                    STORE_TEXT(id));
}

int holdings_put_away(struct workspace *workspace, struct store_batch *batch, struct error *err)
{
    add_away(batch, workspace->id);
    if (str_set(&workspace->away, workspace->id) < 0)
        return error_oom(err);
    return store_read_for(workspace->manager->store, HOMES_OF_WORKSPACE, workspace->id,
                          put_home_away, workspace, err);
}

/* Borrowed: once it is saved, a workspace that is away needs no holder. */
static int reserve(const struct tenure *tenure, const char *id, struct store_batch *batch,
                   struct workspace **ret_workspace, struct error *err)
{
    struct manager *manager = tenure->fleet->manager;
    const bool is_new = !workspace_find(manager, id);

    if (!streq(id, tenure->id) && !str_after(id, "~~"))
        return error_say(err, EBADMSG, "%.128s is no part of it", id);
    if (workspace_acquire_arriving(manager, id, tenure->id, ret_workspace, err) < 0)
        return error_code(err);
    if (is_new)
        token_count_anew(*ret_workspace);
    workspace_save(*ret_workspace, batch);
    workspace_release(*ret_workspace);
    return 0;
}

int holdings_reserve(struct tenure *tenure, const char *id, struct workspace **ret_workspace,
                     struct error *err)
{
    CLEANUP(store_batch_freep) struct store_batch *batch = store_batch_new();

    return reserve(tenure, id, batch, ret_workspace, err)
               ?: store_commit_wait(tenure->fleet->manager->store, take_ptr(batch), err);
}

/* While there are no rows, the offer's epoch takes the place of their stamp. */
int holdings_note_whole(struct tenure *tenure, uint64_t offered_epoch, struct error *err)
{
    struct store_batch *batch = store_batch_new();

    store_batch_add(batch, "REPLACE INTO tenures VALUES (?, 0, ?, '')", STORE_TEXT(tenure->id),
                    STORE_INT(offered_epoch));
    if (store_commit_wait(tenure->fleet->manager->store, batch, err) < 0)
        return error_code(err);
    tenure->stored = true;
    tenure->offered_epoch = offered_epoch;
    return 0;
}

static int add_places(const struct tenure *tenure, const cJSON *rows, struct store_batch *batch,
                      struct error *err)
{
    struct workspace *place;
    const cJSON *row;

    cJSON_ArrayForEach(row, json_get(rows, "instance"))
        if (instance_check_vacant(tenure->fleet->manager, json_get_str(row, "id") ?: "",
                                  json_get_str(row, "key") ?: "", err) < 0)
            return error_code(err);
    cJSON_ArrayForEach(row, json_get(rows, "copy"))
        if (reserve(tenure, json_get_str(row, "home") ?: "", batch, &place, err) < 0)
            return error_code(err);
    return reserve(tenure, tenure->id, batch, &place, err);
}

static int add_rows(const struct tenure *tenure, const cJSON *rows, const cJSON *sessions,
                    struct store_batch *batch, struct error *err)
{
    AUTO_FREE char *records = sessions ? cJSON_PrintUnformatted(sessions) : strdup("[]");

    if (!records)
        return error_oom(err);
    if (add_places(tenure, rows, batch, err) < 0)
        return error_code(err);
    add_away(batch, tenure->id);
    if (mirror_add_rows(batch, tenure->id, rows, err) < 0)
        return error_code(err);
    store_batch_add(batch,
                    "REPLACE INTO mcp_records SELECT json_extract(value, '$[0]'),"
                    " json_extract(value, '$[1]'), json_extract(value, '$[2]') FROM json_each(?2)"
                    " WHERE json_extract(value, '$[0]') IN (" STORE_KEYS_OF_WORKSPACE ")",
                    STORE_TEXT(tenure->id), STORE_TEXT(records));
    store_batch_add(batch, "UPDATE workspaces SET away = NULL WHERE away = ?",
                    STORE_TEXT(tenure->id));
    return 0;
}

static int bring_up(struct tenure *tenure, const cJSON *own, struct error *err)
{
    struct fleet *fleet = tenure->fleet;
    struct manager *manager = fleet->manager;
    CLEANUP(workspace_releasep)
    struct workspace *workspace = workspace_hold(workspace_find(manager, tenure->id));

    for (struct workspace *w = NULL; (w = workspace_next_any(manager, w));)
        if (streq(w->away, tenure->id))
            free(take_ptr(w->away));
    workspace_load_grants(workspace, json_get_str(own, "grants") ?: "");
    workspace->created_at_ms = json_get_u64(own, "created_at_ms", 0);
    workspace->removing = json_get_u64(own, "removing", 0);
    if (str_set(&workspace->volumes_host, NULL) < 0)
        return error_oom(err);
    tenure_follow_placement(fleet, tenure->id);
    secrets_forget_workspace(manager, workspace);
    if (secrets_load(manager, tenure->id, err) < 0 || instance_load_workspace(workspace, err) < 0)
        return error_code(err);
    removal_resume(manager);
    fleet->recheck_people = true;
    return 0;
}

int holdings_load(struct tenure *tenure, const char *cell, const cJSON *taken,
                  const cJSON *sessions, struct error *err)
{
    struct fleet *fleet = tenure->fleet;
    struct workspace *workspace = workspace_find(fleet->manager, tenure->id);
    const uint64_t epoch = json_get_u64(taken, "epoch", 0), stamp = json_get_u64(taken, "stamp", 0);
    const bool joining = workspace && !workspace->away;
    CLEANUP(store_batch_freep) struct store_batch *batch = store_batch_new();
    AUTO_WIPE char *text = NULL;
    AUTO_FREE char *sealed = NULL;
    AUTO_JSON cJSON *rows = NULL;
    struct fernet_key key;

    /* The fleet has written it before, so what is here is an old copy, which must leave first. */
    if (joining && stamp > 0) {
        tenure->stored = true;
        return error_say(err, EBUSY, "the copy on this host is older than the fleet's");
    }
    if (key_unwrap(fleet, cell, json_get_str(taken, "key"), &text, err) < 0 ||
        secrets_seal(fleet->manager, text, &sealed, err) < 0)
        return error_code(err);
    if (fernet_key_parse(text, &key) < 0)
        return error_say(err, EBADMSG, "its key is damaged");
    int r = mirror_open(&fleet->mirror, &key, json_get(taken, "rows"), &rows, err);
    explicit_bzero(&key, sizeof key);
    if (r < 0)
        return r;

    const cJSON *own = cJSON_GetArrayItem(json_get(rows, "workspace"), 0);
    if (joining) {
        instance_save_workspace(workspace);
        mirror_add_all(batch, tenure->id);
    } else if (own && add_rows(tenure, rows, sessions, batch, err) < 0) {
        return error_code(err);
    } else if (!own && workspace) {
        return holdings_strip(tenure, false, err) ?: holdings_discard(tenure, false, err)
                   ?: error_say(err, EBUSY, "an earlier copy of it is still here");
    }
    store_batch_add(batch, "REPLACE INTO tenures VALUES (?, ?, ?, ?)", STORE_TEXT(tenure->id),
                    STORE_INT(epoch), STORE_INT(stamp), STORE_TEXT(sealed));
    /* If that is lost, the stamp shows it, and the rows are taken again. */
    if (!joining && !sessions)
        store_batch_relax(batch);
    if (store_commit_wait(fleet->manager->store, take_ptr(batch), err) < 0)
        return error_code(err);

    tenure->epoch = epoch;
    tenure->offered_epoch = 0;
    tenure->stored = tenure->serving = true;
    tenure->used_ms = clock_now_ms();
    if (own && !joining && bring_up(tenure, own, err) < 0)
        tenure->serving = false;
    directory_publish(fleet, tenure->id);
    news_spread(fleet, fleet->mirror.serial);
    return tenure->serving ? 0 : error_code(err);
}

/* Moves `dir`/SLOT, for it and each of its homes, to where the operator can look through it. */
static int set_aside(const struct tenure *tenure, const char *top, const char *dir,
                     const char *contents, struct error *err)
{
    AUTO_CLOSE int top_fd = open(top, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    char time[CLOCK_TEXT_SIZE], from[FILES_PATH_SIZE];

    clock_format(clock_wall_ms(), time);
    for (struct workspace *w = NULL; (w = workspace_next_any(tenure->fleet->manager, w));) {
        files_path(dir, w->slot, NULL, from);
        if (!streq(w->away, tenure->id) || unlinkat(top_fd, from, AT_REMOVEDIR) == 0 ||
            errno == ENOENT)
            continue;

        AUTO_FREE char *to = str_format(ASIDE_DIR "/%s-%u", time, w->slot);
        AUTO_CLOSE int to_fd = to ? dir_make(top_fd, to, S_IRWXU, err) : error_oom(err);
        if (to_fd < 0 ||
            file_replace(to_fd, "contents", contents, strlen(contents), S_IRUSR | S_IWUSR, err) < 0)
            return error_code(err);
        if (renameat(top_fd, from, to_fd, dir) < 0)
            return error_set(err, errno, "set %s/%s aside", top, from);
        log_write(LOG_LEVEL_WARN, tenure->id, NULL,
                  "another host took it over without its files; they are in %s/%s", top, to);
    }
    return 0;
}

struct inventory {
    struct buf text;
    struct strv keys;
};

static void inventory_done(struct inventory *inventory)
{
    buf_done(&inventory->text);
    strv_done(&inventory->keys);
}

static int add_key(const struct store_row *row, void *arg, struct error *err)
{
    struct inventory *inventory = arg;

    buf_addf(&inventory->text, "%s %s\n", store_row_text(row, 0), store_row_text(row, 1));
    return strv_add(&inventory->keys, store_row_text(row, 0)) < 0 ? error_oom(err) : 0;
}

int holdings_strip(struct tenure *tenure, bool handed_over, struct error *err)
{
    struct manager *manager = tenure->fleet->manager;
    struct workspace *workspace = workspace_find(manager, tenure->id);
    CLEANUP(store_batch_freep) struct store_batch *batch = store_batch_new();
    CLEANUP(inventory_done) struct inventory inventory = { 0 };

    buf_addf(&inventory.text, "workspace %s\n", tenure->id);
    if (store_read_for(
            manager->store,
            "SELECT key, id FROM instances WHERE workspace = ?1 UNION ALL SELECT c.key,"
            " i.id || ' of ' || user FROM copies c JOIN instances i ON i.key = parent_key"
            " WHERE workspace = ?1",
            tenure->id, add_key, &inventory, err) < 0 ||
        (!handed_over && set_aside(tenure, manager->settings.state_dir, FILES_SANDBOXES_DIR,
                                   buf_str(&inventory.text), err) < 0))
        return error_code(err);

    add_away(batch, tenure->id);
    store_batch_add(batch, "UPDATE tenures SET epoch = 0, stamp = 0 WHERE workspace = ?",
                    STORE_TEXT(tenure->id));
    if (mirror_add_rows(batch, tenure->id, NULL, err) < 0)
        return error_code(err);
    /* The keys may come back, and must not find their files marked for deletion. */
    store_batch_add(batch,
                    "DELETE FROM graves WHERE slot IN (SELECT slot FROM workspaces WHERE away = ?)",
                    STORE_TEXT(tenure->id));
    if (store_commit_wait(manager->store, take_ptr(batch), err) < 0)
        return error_code(err);
    tenure->epoch = tenure->offered_epoch = 0;
    STRV_FOREACH(key, &inventory.keys)
        instance_log_remove(manager, key);
    if (workspace)
        secrets_forget_workspace(manager, workspace);
    return 0;
}

int holdings_discard(struct tenure *tenure, bool handed_over, struct error *err)
{
    struct manager *manager = tenure->fleet->manager;
    AUTO_FREE char *contents = str_format("workspace %s\n", tenure->id);
    CLEANUP(store_batch_freep) struct store_batch *batch = store_batch_new();

    if (!handed_over &&
        set_aside(tenure, manager->settings.data_dir, FILES_VOLUMES_DIR, contents ?: "", err) < 0)
        return error_code(err);
    store_batch_add(batch, "UPDATE workspaces SET removing = 1 WHERE away = ?",
                    STORE_TEXT(tenure->id));
    store_batch_add(batch, "DELETE FROM tenures WHERE workspace = ?", STORE_TEXT(tenure->id));
    if (store_commit_wait(manager->store, take_ptr(batch), err) < 0)
        return error_code(err);
    tenure->stored = false;
    tenure->offered_epoch = 0;
    for (struct workspace *w = NULL; (w = workspace_next_any(manager, w));)
        w->removing |= streq(w->away, tenure->id);
    removal_resume(manager);
    return 0;
}
