#include "runtime/image/cursor.h"

#include "base/fd.h"
#include "base/str.h"

void cursor_init(struct cursor *cursor, int root_fd)
{
    cursor->path[0] = '\0';
    cursor->depth = 0;
    cursor->levels[0] = (struct cursor_level){ .fd = root_fd };
}

int cursor_fd(const struct cursor *cursor)
{
    return cursor->levels[cursor->depth].fd;
}

void cursor_set_attributes(struct cursor *cursor, mode_t mode, struct timespec mtime)
{
    cursor->levels[cursor->depth].mode = mode;
    cursor->levels[cursor->depth].mtime = mtime;
}

int cursor_enter(struct cursor *cursor, const char *name)
{
    size_t length = cursor->levels[cursor->depth].path_length;
    struct stat st;

    if (cursor->depth == CURSOR_DEPTH_MAX)
        return -EMLINK;
    if (length + 1 + strlen(name) >= PATH_MAX)
        return -ENAMETOOLONG;

    AUTO_CLOSE int fd =
        openat(cursor_fd(cursor), name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return errno == ENOTDIR || errno == ELOOP ? -ENOENT : -errno;
    if (fstat(fd, &st) < 0)
        return -errno;
    if (!(st.st_mode & S_ISGID) && fchmod(fd, st.st_mode | S_ISGID) < 0)
        return -errno;

    length += snprintf(cursor->path + length, PATH_MAX - length, "%s%s", length ? "/" : "", name);
    cursor->levels[++cursor->depth] = (struct cursor_level){
        .fd = take_fd(&fd),
        .path_length = length,
        .mode = st.st_mode & (ACCESSPERMS | S_ISVTX),
        .mtime = st.st_mtim,
    };
    return 0;
}

int cursor_leave(struct cursor *cursor)
{
    struct cursor_level *level = &cursor->levels[cursor->depth--];
    const struct timespec times[2] = { level->mtime, level->mtime };
    AUTO_CLOSE int fd = level->fd;

    cursor->path[cursor->levels[cursor->depth].path_length] = '\0';
    return fchmod(fd, level->mode) < 0 || futimens(fd, times) < 0 ? -errno : 0;
}

static bool is_above(const struct cursor *cursor, const char *path)
{
    const char *rest = str_after(path, cursor->path);

    return cursor->depth == 0 || (rest && (*rest == '\0' || *rest == '/'));
}

int cursor_move(struct cursor *cursor, const char *path)
{
    int r = 0;

    /* Goes on after a failure, so that no fd stays open. */
    while (!is_above(cursor, path)) {
        int left = cursor_leave(cursor);
        r = r ?: left;
    }

    path += cursor->levels[cursor->depth].path_length;
    while (r == 0 && *path) {
        char name[NAME_MAX + 1];

        path += *path == '/';
        size_t n = strcspn(path, "/");
        snprintf(name, sizeof name, "%.*s", (int)n, path);
        path += n;
        r = cursor_enter(cursor, name);
    }
    return r;
}
