/* The files of one workspace, on a host that is in use. A failure leaves what was unpacked for the
 * next restore, or for the removal of the workspace. */
#include "cli/backup/task.h"

#include "base/file.h"
#include "base/str.h"
#include "runtime/files.h"
#include "runtime/sandbox_config.h"

#include <sys/file.h>

static int open_slot(const struct task *task, int dir_fd, const char *parent, struct error *err)
{
    char path[FILES_PATH_SIZE];

    return dir_make(dir_fd, files_path(parent, (uint32_t)task->slot, NULL, path), S_IRWXU, err);
}

static int open_slots(struct task *task, struct error *err)
{
    STRV_FOREACH(key, &task->keys)
        if (!sandbox_key_is_valid(key))
            return error_say(err, EINVAL, "%.80s is no instance's key", key);
    if ((task->instances_fd = open_slot(task, ARCHIVER_FD_STATE, FILES_SANDBOXES_DIR, err)) < 0 ||
        (task->volumes_fd = open_slot(task, ARCHIVER_FD_DATA, FILES_VOLUMES_DIR, err)) < 0)
        return error_code(err);
    return 0;
}

static int save_trees(const struct task *task, struct pack *pack, struct error *err)
{
    char name[FILES_PATH_SIZE], path[FILES_PATH_SIZE];

    STRV_FOREACH(key, &task->keys) {
        snprintf(name, sizeof name, "%s/upper", key);
        snprintf(path, sizeof path, BACKUP_STATE "/%s", key);
        if (pack_tree(pack, task->instances_fd, name, path, err) < 0)
            return error_code(err);
    }

    AUTO_CLOSEDIR DIR *volumes = fd_opendir(task->volumes_fd);
    if (!volumes)
        return error_set(err, errno, "list the volumes");
    for (const struct dirent *entry; (entry = dir_next(volumes));) {
        snprintf(path, sizeof path, BACKUP_DATA "/%.160s", entry->d_name);
        if (sandbox_volume_name_is_valid(entry->d_name) &&
            pack_tree(pack, task->volumes_fd, entry->d_name, path, err) < 0)
            return error_code(err);
    }
    return 0;
}

static bool is_users(const char *volume)
{
    return !str_after(volume, SANDBOX_OWN_VOLUME_PREFIX);
}

/* A workspace that waits has none of its own here, so they are left from an earlier restore. */
static int clear_volumes(const struct task *task, struct error *err)
{
    AUTO_CLOSEDIR DIR *volumes = fd_opendir(task->volumes_fd);

    if (!volumes)
        return error_set(err, errno, "list the volumes");
    for (const struct dirent *entry; (entry = dir_next(volumes));)
        if (sandbox_volume_name_is_valid(entry->d_name) && is_users(entry->d_name) &&
            tree_remove(task->volumes_fd, entry->d_name, err) < 0)
            return error_code(err);
    return 0;
}

static int adopt_tree(const struct task *task, int from_fd, const char *name, bool is_volume,
                      struct error *err)
{
    const bool is_users_volume = is_volume && is_users(name);
    struct stat st;

    if (task->mode == (is_users_volume ? ARCHIVER_RESTORE_OTHERS : ARCHIVER_RESTORE_VOLUMES))
        return 0;
    if (!(is_volume ? sandbox_volume_name_is_valid(name) : strv_contains(&task->keys, name)) ||
        fstatat(from_fd, name, &st, AT_SYMLINK_NOFOLLOW) < 0 || !S_ISDIR(st.st_mode))
        return error_say(err, EBADMSG, "the backup was altered: %.200s is none of its workspace's",
                         name);

    AUTO_CLOSE int to_fd = is_volume ? fcntl(task->volumes_fd, F_DUPFD_CLOEXEC, 0)
                                     : dir_make(task->instances_fd, name, S_IRWXU, err);
    if (to_fd >= 0 && tree_remove(to_fd, is_volume ? name : "upper", err) < 0)
        return error_code(err);
    if (to_fd < 0 || renameat(from_fd, name, to_fd, is_volume ? name : "upper") < 0)
        return error_set(err, errno, "move %s into place", name);
    return 0;
}

static int adopt(const struct task *task, bool volumes, struct error *err)
{
    const int slot_fd = volumes ? task->volumes_fd : task->instances_fd;
    AUTO_CLOSE int fd = fd_open(slot_fd,
                                volumes ? INBOX_DIR "/" BACKUP_STAGING_DIR "/" BACKUP_DATA
                                        : INBOX_DIR "/" BACKUP_STAGING_DIR "/" BACKUP_STATE,
                                O_RDONLY | O_DIRECTORY, 0, RESOLVE_NO_SYMLINKS);
    AUTO_CLOSEDIR DIR *dir = fd < 0 ? NULL : fd_opendir(fd);

    if (!dir && fd != -ENOENT)
        return error_set(err, fd < 0 ? fd : errno, "list what was unpacked");
    for (const struct dirent *entry; dir && (entry = dir_next(dir));)
        if (adopt_tree(task, fd, entry->d_name, volumes, err) < 0)
            return error_code(err);
    if (tree_remove(slot_fd, INBOX_DIR, err) < 0)
        return error_code(err);
    return syncfs(slot_fd) < 0 ? error_set(err, errno, "write the files to disk") : 0;
}

int task_do_workspace(struct task *task, struct error *err)
{
    if (open_slots(task, err) < 0)
        return error_code(err);
    if (task->mode == ARCHIVER_SAVE)
        return task_save(task, save_trees, err);
    /* One that was called off may still be moving its trees into place. */
    if (flock(task->volumes_fd, LOCK_EX) < 0)
        return error_set(err, errno, "lock the workspace's files");
    return task_unpack(task, task->instances_fd, task->volumes_fd, err)
               ?: (task->mode == ARCHIVER_RESTORE_VOLUMES ? clear_volumes(task, err) : 0)
               ?: adopt(task, false, err) ?: adopt(task, true, err);
}
