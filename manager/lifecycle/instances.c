/* Brings the instances up with the manager, and down with it. */
#include "manager/lifecycle/instances.h"

#include "base/file.h"
#include "base/log.h"
#include "base/str.h"
#include "manager/core/manager.h"
#include "manager/instance/failed_logs.h"
#include "manager/instance/log.h"
#include "manager/lifecycle/copies.h"
#include "manager/lifecycle/lifecycle.h"
#include "manager/lifecycle/order.h"
#include "manager/lifecycle/record.h"
#include "manager/sandbox/sandbox.h"
#include "manager/tenant/workspace.h"
#include "manager/workers/assignment.h"

/* The path ends in SLOT/KEY. */
static bool is_away(struct manager *manager, const char *path)
{
    const char *slash = memrchr(path, '/', (size_t)(strrchr(path, '/') - path));
    const struct workspace *workspace =
        slash ? workspace_find_slot(manager, (uint32_t)strtoul(slash + 1, NULL, 10)) : NULL;

    return workspace && workspace->away;
}

/* Files without a row are deleted only if their instance never had one. Any others mean that the
 * database is lost or old, and wait for the right one. */
static bool keep_files(void *manager, const char *path, const char *key)
{
    if (instance_find_key(manager, key) || record_is_purging(manager, key) ||
        is_away(manager, path))
        return true;
    if (record_is_pending(manager, key))
        return false;
    log_warn("keeping %s, which " STORE_FILE " does not list; if that is lost or old, stop the "
             "daemon and put the right one back, or else delete the directory",
             path);
    return true;
}

/* Deletes the files of instances that a crash caught between their launch and their row. */
static int sweep(struct manager *manager, struct error *err)
{
    sandbox_sweep_files(manager, keep_files, manager);

    AUTO_CLOSEDIR DIR *logs = fd_opendir(manager->instances->logs_fd);
    if (!logs)
        return error_set(err, errno, "list the directory of logs");
    for (const struct dirent *entry; (entry = dir_next(logs));) {
        char key[INSTANCE_KEY_DIGITS + 1];

        str_copy(key, sizeof key, entry->d_name);
        if (!record_is_pending(manager, key))
            continue;
        if (!instance_find_key(manager, key))
            instance_log_remove(manager, key);
        record_set_pending(manager, key, false);
    }
    return 0;
}

/* Those of a workspace, or with NULL all. */
static void resume_all(struct manager *manager, const struct workspace *only)
{
    for (struct instance *i = NULL; (i = instance_next(manager, i));)
        if (!only || i->workspace == only)
            copies_follow(i);
    /* First those that run already, so that no other takes a permit of theirs. */
    for (struct instance *i = NULL; (i = instance_next_any(manager, i));)
        if (!only || i->workspace == only)
            lifecycle_adopt(i);
    for (struct instance *i = NULL; (i = instance_next_any(manager, i));) {
        if (!only || i->workspace == only) {
            lifecycle_resume(i);
            assignment_update(i);
        }
    }
}

int instance_start(struct manager *manager, struct error *err)
{
    struct instances *instances = calloc(1, sizeof *instances);
    if (!instances)
        return error_oom(err);

    manager->instances = instances;
    TAILQ_INIT(&instances->all);
    TAILQ_INIT(&instances->copies);
    TAILQ_INIT(&instances->tickets);
    TAILQ_INIT(&instances->tombstones);
    if (instance_logs_start(manager, err) < 0 || record_load_all(manager, err) < 0 ||
        copy_record_load(manager, NULL, err) < 0 || workers_load(manager, NULL, err) < 0 ||
        sweep(manager, err) < 0)
        return error_code(err);
    resume_all(manager, NULL);
    return 0;
}

int instance_check_vacant(struct manager *manager, const char *id, const char *key,
                          struct error *err)
{
    const struct instance *other = instance_find(manager, id);

    if (other)
        return error_say(err, EEXIST,
                         "workspace %s has an instance with the id %s; delete that, or restore to "
                         "another host",
                         other->workspace->id, id);
    if (map_get(&manager->instances->orders, id) || instance_find_key(manager, key) ||
        record_is_purging(manager, key))
        return error_say(err, EEXIST, "instance %s is being created or deleted here; try again",
                         id);
    return 0;
}

int instance_load_workspace(struct workspace *workspace, struct error *err)
{
    struct manager *manager = workspace->manager;

    if (record_load(manager, workspace->id, err) < 0 ||
        copy_record_load(manager, workspace->id, err) < 0 ||
        workers_load(manager, workspace->id, err) < 0)
        return error_code(err);
    resume_all(manager, workspace);
    return 0;
}

bool instance_unload_workspace(struct workspace *workspace, uint64_t timeout_ms)
{
    struct manager *manager = workspace->manager;
    bool quiet = !order_is_pending_in(workspace, true);

    for (struct instance *i = NULL; (i = instance_next_any(manager, i));) {
        if (i->workspace == workspace && i->state < INSTANCE_STOPPING)
            lifecycle_stop(i, timeout_ms, NULL, NULL);
        quiet &= i->workspace != workspace || !i->sandbox;
    }
    if (!quiet)
        return false;

    /* Copies first, or they would go for good. */
    for (struct instance *i = copy_next(manager, NULL, NULL), *next; i; i = next) {
        next = copy_next(manager, NULL, i);
        if (i->workspace == workspace)
            lifecycle_destroy(i);
    }
    for (struct instance *i = instance_next(manager, NULL), *next; i; i = next) {
        next = instance_next(manager, i);
        if (i->workspace == workspace)
            lifecycle_destroy(i);
    }
    return true;
}

void instance_note_volumes(struct workspace *workspace)
{
    for (struct instance *i = NULL; (i = instance_next_any(workspace->manager, i));)
        if (i->workspace == workspace && i->state == INSTANCE_FAILED && spec_is_anchored(&i->spec))
            lifecycle_start(i);
}

void instance_save_workspace(struct workspace *workspace)
{
    for (struct instance *i = NULL; (i = instance_next(workspace->manager, i));)
        if (i->workspace == workspace)
            record_save(i);
}

void instance_shut_down_all(struct manager *manager)
{
    order_interrupt_all(manager);
    for (struct instance *i = NULL; (i = instance_next_any(manager, i));)
        if (i->state < INSTANCE_STOPPING)
            lifecycle_stop(i, manager->settings.exit_timeout_ms, NULL, NULL);
}

void instance_stop(struct manager *manager)
{
    struct instances *instances = manager->instances;
    if (!instances)
        return;

    order_abandon_all(manager);
    record_stop(manager);
    while (!TAILQ_EMPTY(&instances->copies)) /* first, or they would go for good */
        lifecycle_destroy(TAILQ_FIRST(&instances->copies));
    while (!TAILQ_EMPTY(&instances->all))
        lifecycle_destroy(TAILQ_FIRST(&instances->all));

    failed_logs_forget(manager, NULL);
    map_done(&instances->by_id);
    map_done(&instances->by_key);
    map_done(&instances->by_slug);
    instance_logs_stop(manager);
    free(take_ptr(manager->instances));
}
