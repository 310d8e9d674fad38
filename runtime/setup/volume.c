#include "runtime/setup/root.h"

#include "base/file.h"
#include "base/units.h"
#include "runtime/files.h"
#include "runtime/setup/mount.h"

#include <limits.h>
#include <sys/sendfile.h>

enum {
    COPY_DEPTH_MAX = 128,
    ENTRY_COST_BYTES = 4096
};

/* A copy of an image's directory, which is hostile, into one that only we can reach. */
struct copy {
    uid_t owner;
    uint64_t limit_bytes, used_bytes;
    unsigned depth;
};

static int copy_directory(struct copy *copy, int from_fd, int to_fd, struct error *err);

static int copy_content(int from_fd, int to_fd, off_t size)
{
    for (off_t done = 0; done < size;) {
        ssize_t n = sendfile(to_fd, from_fd, &done, (size_t)(size - done));
        if (n <= 0)
            return n < 0 ? -errno : 0;
    }
    return 0;
}

static int copy_link(int from_dir, int to_dir, const char *name)
{
    char target[PATH_MAX] = "";

    if (readlinkat(from_dir, name, target, sizeof target - 1) < 0 ||
        symlinkat(target, to_dir, name) < 0)
        return -errno;
    return 0;
}

static int copy_node(struct copy *copy, int from_dir, int to_dir, const char *name,
                     const struct stat *st, struct error *err)
{
    const int flags = O_NOFOLLOW | O_CLOEXEC | O_NONBLOCK;
    bool directory = S_ISDIR(st->st_mode);

    AUTO_CLOSE int from_fd = openat(from_dir, name, O_RDONLY | flags);
    if (from_fd < 0 || (directory && mkdirat(to_dir, name, 0700) < 0))
        return error_set(err, errno, "copy %s", name);
    AUTO_CLOSE int to_fd =
        openat(to_dir, name, flags | (directory ? O_DIRECTORY : O_WRONLY | O_CREAT | O_EXCL), 0600);
    if (to_fd < 0)
        return error_set(err, errno, "create %s", name);

    if (directory && copy_directory(copy, from_fd, to_fd, err) < 0)
        return error_code(err);
    int r = directory ? 0 : copy_content(from_fd, to_fd, st->st_size);
    /* A layer's group may write only because that is how sandboxes use it. */
    if (r == 0 && fchmod(to_fd, st->st_mode & ACCESSPERMS & ~(mode_t)S_IWGRP) < 0)
        r = -errno;
    return r < 0 ? error_set(err, r, "copy %s", name) : 0;
}

static int copy_entry(struct copy *copy, int from_dir, int to_dir, const char *name,
                      struct error *err)
{
    char limit[UNITS_TEXT_SIZE];
    struct stat st;

    if (fstatat(from_dir, name, &st, AT_SYMLINK_NOFOLLOW) < 0)
        return error_set(err, errno, "stat %s", name);
    if (!S_ISLNK(st.st_mode) && !S_ISDIR(st.st_mode) && !S_ISREG(st.st_mode))
        return 0;
    copy->used_bytes += MAX((uint64_t)st.st_size, ENTRY_COST_BYTES);
    if (copy->limit_bytes > 0 && copy->used_bytes > copy->limit_bytes)
        return error_say(err, EFBIG, "they take more than %s; raise resources.disk_limit",
                         format_bytes(copy->limit_bytes, limit));

    if (!S_ISLNK(st.st_mode) && copy_node(copy, from_dir, to_dir, name, &st, err) < 0)
        return error_code(err);
    const struct timespec times[] = { st.st_atim, st.st_mtim };
    if ((S_ISLNK(st.st_mode) && copy_link(from_dir, to_dir, name) < 0) ||
        fchownat(to_dir, name, copy->owner, copy->owner, AT_SYMLINK_NOFOLLOW) < 0 ||
        utimensat(to_dir, name, times, AT_SYMLINK_NOFOLLOW) < 0)
        return error_set(err, errno, "copy %s", name);
    return 0;
}

static int copy_directory(struct copy *copy, int from_fd, int to_fd, struct error *err)
{
    if (copy->depth == COPY_DEPTH_MAX)
        return error_say(err, ELOOP, "they nest more than %d deep", COPY_DEPTH_MAX);
    AUTO_CLOSEDIR DIR *dir = fd_opendir(from_fd);
    if (!dir)
        return error_set(err, errno, "read a directory");

    copy->depth++;
    for (const struct dirent *entry; (entry = dir_next(dir));)
        if (copy_entry(copy, from_fd, to_fd, entry->d_name, err) < 0)
            return error_code(err);
    copy->depth--;
    return 0;
}

static int fill(const struct root *root, int volumes_fd, const char *name, const char *target,
                struct error *err)
{
    struct copy copy = { .owner = root->setup->id, .limit_bytes = root->config->limits.disk_bytes };

    AUTO_CLOSE int to_fd = dir_make(volumes_fd, name, 0755, err);
    if (to_fd < 0)
        return to_fd;
    AUTO_CLOSE int from_fd = root_open(root->fd, target, O_RDONLY | O_DIRECTORY, 0);
    if (from_fd >= 0 && copy_directory(&copy, from_fd, to_fd, err) < 0)
        return error_wrap(err, "start it with the image's files at %s", target);
    if (fchown(to_fd, copy.owner, copy.owner) < 0)
        return error_set(err, errno, "give it to the workspace");
    return 0;
}

/* It appears whole, by rename. Of two sandboxes that make it at once, the first wins. */
static int create(const struct root *root, int volumes_fd, const struct sandbox_volume *volume,
                  struct error *err)
{
    char draft[SANDBOX_KEY_MAX + 8];
    snprintf(draft, sizeof draft, ".new-%s", root->config->key);

    int r = tree_remove(volumes_fd, draft, err);
    if (r == 0)
        r = fill(root, volumes_fd, draft, volume->target, err);
    if (r == 0 && renameat2(volumes_fd, draft, volumes_fd, volume->name, RENAME_NOREPLACE) < 0 &&
        errno != EEXIST)
        r = error_set(err, errno, "name it");

    struct error ignored;
    (void)!tree_remove(volumes_fd, draft, &ignored);
    return r;
}

static int add_volume(struct root *root, int volumes_fd, const struct sandbox_volume *volume,
                      struct error *err)
{
    if (faccessat(volumes_fd, volume->name, F_OK, AT_EACCESS) < 0 &&
        create(root, volumes_fd, volume, err) < 0)
        return error_code(err);

    AUTO_CLOSE int fd =
        fd_open(volumes_fd, volume->name, O_PATH | O_DIRECTORY, 0, RESOLVE_NO_SYMLINKS);
    if (fd < 0)
        return error_set(err, fd, "open it");
    return root_add(root, mount_clone(fd, MOUNT_HARMLESS, err), volume->target, err);
}

int volume_add_all(struct root *root, struct error *err)
{
    const struct sandbox_config *config = root->config;
    char path[FILES_PATH_SIZE];

    if (config->volume_count == 0)
        return 0;
    AUTO_CLOSE int volumes_fd =
        dir_make(root->data_fd, files_volume_path(config->slot, NULL, path), 0700, err);
    if (volumes_fd < 0)
        return volumes_fd;

    for (size_t i = 0; i < config->volume_count; i++)
        if (add_volume(root, volumes_fd, &config->volumes[i], err) < 0)
            return error_wrap(err, "volume %s", config->volumes[i].name);
    return 0;
}
