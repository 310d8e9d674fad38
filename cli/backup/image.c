/* One imported image, on its way to another host of a fleet, since no registry has it. The
 * archive's state is its record, and its data are its layers. */
#include "cli/backup/task.h"

#include "base/file.h"
#include "base/random.h"
#include "base/str.h"
#include "runtime/files.h"
#include "runtime/image/catalog.h"
#include "runtime/image/layers.h"

#include <sys/file.h>

#define RECORDS_DIR CATALOG_DIR "/records"
#define UNPACKED(side) side "/" INBOX_DIR "/" BACKUP_STAGING_DIR "/" side

static int save_trees(const struct task *task, struct pack *pack, struct error *err)
{
    char name[FILES_PATH_SIZE], path[FILES_PATH_SIZE];

    for (size_t i = 0; i < task->keys.len; i++) {
        snprintf(name, sizeof name, "%s/%s", i ? LAYERS_DIR : RECORDS_DIR, task->keys.items[i]);
        snprintf(path, sizeof path, "%s/%s", i ? BACKUP_DATA : BACKUP_STATE, task->keys.items[i]);
        if (pack_tree(pack, ARCHIVER_FD_DATA, name, path, err) < 0)
            return error_code(err);
    }
    return 0;
}

/* The record comes last, and a layer that is here already is the same. */
static int adopt(const struct task *task, int staging_fd, int data_fd, struct error *err)
{
    AUTO_CLOSE int lock_fd = openat(data_fd, CATALOG_DIR, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    char to[FILES_PATH_SIZE];

    if (lock_fd < 0 || flock(lock_fd, LOCK_EX) < 0)
        return error_set(err, errno, "lock the image store");
    for (size_t i = task->keys.len; i-- > 0;) {
        const char *name = task->keys.items[i];
        AUTO_CLOSE int from_fd =
            fd_open(staging_fd, i ? UNPACKED(BACKUP_DATA) : UNPACKED(BACKUP_STATE),
                    O_RDONLY | O_DIRECTORY, 0, RESOLVE_NO_SYMLINKS);
        struct stat st;

        snprintf(to, sizeof to, "%s/%s", i ? LAYERS_DIR : RECORDS_DIR, name);
        if (from_fd < 0 || fstatat(from_fd, name, &st, AT_SYMLINK_NOFOLLOW) < 0 ||
            !S_ISDIR(st.st_mode))
            return error_say(err, EBADMSG, "the image has come without %s", name);
        if (renameat2(from_fd, name, data_fd, to, RENAME_NOREPLACE) < 0 && errno != EEXIST)
            return error_set(err, errno, "move %s into place", to);
    }
    return syncfs(data_fd) < 0 ? error_set(err, errno, "write the files to disk") : 0;
}

/* In a staging directory like a fetcher's, so that one sweeps up after a crash. */
static int restore(const struct task *task, struct error *err)
{
    AUTO_CLOSE int data_fd = fcntl(ARCHIVER_FD_DATA, F_DUPFD_CLOEXEC, ARCHIVER_FD_LOCK);
    AUTO_CLOSE int tmp_fd = dir_make(data_fd, CATALOG_DIR "/tmp", S_IRWXU, err);
    char name[LAYER_NAME_LENGTH + 1];
    struct error ignored;

    random_hex(name, LAYER_NAME_LENGTH);
    AUTO_CLOSE int fd = tmp_fd < 0 ? tmp_fd : dir_make(tmp_fd, name, S_IRWXU, err);
    AUTO_CLOSE int record_fd = fd < 0 ? fd : dir_make(fd, BACKUP_STATE, S_IRWXU, err);
    AUTO_CLOSE int layers_fd = record_fd < 0 ? record_fd : dir_make(fd, BACKUP_DATA, S_IRWXU, err);
    if (layers_fd < 0)
        return layers_fd;
    if (flock(fd, LOCK_EX) < 0)
        return error_set(err, errno, "lock a staging directory");

    int r = task_unpack(task, record_fd, layers_fd, err) ?: adopt(task, fd, data_fd, err);
    if (tree_remove(tmp_fd, name, &ignored) < 0)
        archiver_tell("warning: %s", ignored.text);
    return r;
}

int task_do_image(const struct task *task, struct error *err)
{
    STRV_FOREACH(name, &task->keys)
        if (!layer_name_is_valid(name))
            return error_say(err, EINVAL, "%.80s is no part of an image", name);
    return task->mode == ARCHIVER_SAVE_IMAGE ? task_save(task, save_trees, err)
                                             : restore(task, err);
}
