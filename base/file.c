#include "base/file.h"

#include "base/random.h"
#include "base/str.h"

ssize_t file_read(int dir_fd, const char *path, size_t max_bytes, char **ret_text,
                  struct error *err)
{
    AUTO_CLOSE int fd = openat(dir_fd, path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
    if (fd < 0)
        return error_set(err, errno, "open %s", path);

    ssize_t len = fd_read_text(fd, max_bytes, ret_text, err);
    return len < 0 ? error_wrap(err, "%s", path) : len;
}

int file_write(int dir_fd, const char *path, const char *text, struct error *err)
{
    AUTO_CLOSE int fd = openat(dir_fd, path, O_WRONLY | O_CLOEXEC | O_NOCTTY);
    if (fd < 0)
        return error_set(err, errno, "open %s", path);

    ssize_t n = write(fd, text, strlen(text));
    if (n != (ssize_t)strlen(text))
        return error_set(err, n < 0 ? errno : EIO, "write %s", path);
    return 0;
}

int file_replace(int dir_fd, const char *name, const void *data, size_t n, mode_t mode,
                 struct error *err)
{
    char temp[24] = ".new-";
    random_hex(temp + strlen(temp), 16);

    AUTO_CLOSE int parent = openat(dir_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (parent < 0)
        return error_set(err, errno, "open the directory of %s", name);
    AUTO_CLOSE int fd = openat(parent, temp, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return error_set(err, errno, "create %s", name);

    int r = fd_write_all(fd, data, n);
    if (r == 0 && (fchmod(fd, mode) < 0 || fsync(fd) < 0 ||
                   renameat(parent, temp, parent, name) < 0 || fsync(parent) < 0))
        r = -errno;
    if (r < 0) {
        unlinkat(parent, temp, 0);
        return error_set(err, r, "write %s", name);
    }
    return 0;
}

int dir_make(int dir_fd, const char *path, mode_t mode, struct error *err)
{
    const int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
    int fd = openat(dir_fd, path, flags);

    if (fd < 0 && errno == ENOENT && *path) {
        AUTO_FREE char *part = strdup(path);
        if (!part)
            return error_oom(err);

        for (char *end = part; *end;) {
            end = strchrnul(end + 1, '/');
            char next = *end;
            *end = '\0';
            if (mkdirat(dir_fd, part, mode) < 0 && errno != EEXIST)
                return error_set(err, errno, "create the directory %s", part);
            *end = next;
        }
        fd = openat(dir_fd, path, flags);
    }
    return fd < 0 ? error_set(err, errno, "open the directory %s", path) : fd;
}

/* Opens a directory that is about to be emptied, whatever its mode is. */
static int open_doomed(int parent, const char *name)
{
    const uint64_t resolve = RESOLVE_NO_SYMLINKS | RESOLVE_NO_XDEV;
    int fd = fd_open(parent, name, O_RDONLY | O_DIRECTORY, 0, resolve);

    if (fd == -EACCES && fchmodat(parent, name, S_IRWXU, AT_SYMLINK_NOFOLLOW) == 0)
        fd = fd_open(parent, name, O_RDONLY | O_DIRECTORY, 0, resolve);
    if (fd >= 0)
        (void)fchmod(fd, S_IRWXU); /* if this was needed and failed, so does the next unlink */
    return fd;
}

/* Returns 0 once the entry is gone, and 1 if it is a directory that holds something. */
static int remove_entry(int parent, const char *name)
{
    if (unlinkat(parent, name, 0) == 0 || errno == ENOENT)
        return 0;
    if (errno == EISDIR && unlinkat(parent, name, AT_REMOVEDIR) == 0)
        return 0;
    return errno == ENOTEMPTY ? 1 : -errno;
}

/* Removes what it can of a directory. Returns 0 if it is empty now, or 1 with the fd of a
 * subdirectory that must be emptied first. */
static int remove_entries(int fd, int *ret_child)
{
    AUTO_CLOSEDIR DIR *dir = fd_opendir(fd);
    if (!dir)
        return -errno;

    for (const struct dirent *entry; (entry = dir_next(dir));) {
        int r = remove_entry(fd, entry->d_name);
        if (r < 0)
            return r;
        if (r > 0) {
            *ret_child = open_doomed(fd, entry->d_name);
            return *ret_child < 0 ? *ret_child : 1;
        }
    }
    return 0;
}

int tree_remove(int dir_fd, const char *name, struct error *err)
{
    int r = remove_entry(dir_fd, name);
    if (r <= 0)
        return r < 0 ? error_set(err, r, "remove %s", name) : 0;

    /* Down into each subdirectory and back by "..": the tree's owner chose its depth, so neither
     * the stack nor the fds may grow with it. */
    AUTO_CLOSE int fd = open_doomed(dir_fd, name);
    for (size_t depth = 0;;) {
        int next = -1;

        r = fd < 0 ? fd : remove_entries(fd, &next);
        if (r < 0)
            return error_set(err, r, "empty %s", name);
        if (r > 0) {
            depth++;
        } else if (depth > 0) {
            depth--;
            next = fd_open(fd, "..", O_RDONLY | O_DIRECTORY, 0, RESOLVE_NO_XDEV);
        } else {
            break;
        }
        fd_close(&fd);
        fd = next;
    }
    return unlinkat(dir_fd, name, AT_REMOVEDIR) < 0 ? error_set(err, errno, "remove %s", name) : 0;
}
