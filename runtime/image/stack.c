#include "runtime/image/stack.h"

#include "base/fd.h"
#include "base/str.h"

#include <sys/xattr.h>

#define LINKS_MAX 40 /* as in the kernel */

bool stat_is_whiteout(const struct stat *st)
{
    return S_ISCHR(st->st_mode) && st->st_rdev == 0;
}

bool dir_is_opaque(int dir_fd)
{
    char value;

    return fgetxattr(dir_fd, OPAQUE_XATTR, &value, 1) == 1 && value == 'y';
}

const char *path_leaf(const char *path)
{
    const char *slash = strrchr(path, '/');

    return slash ? slash + 1 : path;
}

static void path_pop(char *path)
{
    char *slash = strrchr(path, '/');

    *(slash ?: path) = '\0';
}

/* Applies the first component of *rest to a clean path. Returns 1 if the path grew. */
static int path_step(char path[PATH_MAX], const char **rest)
{
    const char *name = *rest;
    size_t n = strcspn(name, "/");

    *rest += n + strspn(name + n, "/");
    if (n == 0 || (n == 1 && name[0] == '.'))
        return 0;
    if (n == 2 && name[0] == '.' && name[1] == '.') {
        path_pop(path);
        return 0;
    }

    size_t length = strlen(path);
    if (n > NAME_MAX || length + 1 + n >= PATH_MAX)
        return -ENAMETOOLONG;
    if (length > 0)
        path[length++] = '/';
    memcpy(path + length, name, n);
    path[length + n] = '\0';
    return 1;
}

int path_clean(const char *name, char out[PATH_MAX])
{
    out[0] = '\0';
    while (*name) {
        int r = path_step(out, &name);
        if (r < 0)
            return r;
    }
    return 0;
}

/* Opens the directory that would hold path in one layer. *hides says that the layers below have
 * nothing to add, because of an opaque directory or something else in a directory's place. */
static int open_parent(int root_fd, const char *path, bool *hides)
{
    AUTO_CLOSE int fd = fcntl(root_fd, F_DUPFD_CLOEXEC, 0);

    if (fd < 0)
        return -errno;
    for (;;) {
        char name[NAME_MAX + 1];
        size_t n = strcspn(path, "/");

        *hides |= dir_is_opaque(fd);
        if (path[n] == '\0')
            return take_fd(&fd);
        snprintf(name, sizeof name, "%.*s", (int)n, path);
        path += n + 1;

        int next = openat(fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
        if (next < 0 && (errno == ENOTDIR || errno == ELOOP)) {
            *hides = true;
            return -ENOENT;
        }
        if (next < 0)
            return -errno;
        fd_close(&fd);
        fd = next;
    }
}

int stack_find(const struct stack *stack, const char *path, struct stat *ret_stat)
{
    bool hides = false;

    for (size_t i = stack->count; i-- > 0 && !hides;) {
        AUTO_CLOSE int parent = open_parent(stack->fds[i], path, &hides);

        if (parent == -ENOENT)
            continue;
        if (parent < 0)
            return parent;
        if (fstatat(parent, path_leaf(path), ret_stat, AT_SYMLINK_NOFOLLOW) == 0)
            return stat_is_whiteout(ret_stat) ? -ENOENT : take_fd(&parent);
        if (errno != ENOENT)
            return -errno;
    }
    return -ENOENT;
}

/* Returns 1 with the target if path shows a link, and 0 if it shows anything else or nothing. */
static int read_link(const struct stack *stack, const char *path, char target[PATH_MAX])
{
    struct stat st = { 0 };
    AUTO_CLOSE int parent = stack_find(stack, path, &st);

    if (parent < 0)
        return parent == -ENOENT ? 0 : parent;
    if (!S_ISLNK(st.st_mode))
        return 0;

    ssize_t n = readlinkat(parent, path_leaf(path), target, PATH_MAX - 1);
    if (n < 0)
        return -errno;
    target[n] = '\0';
    return 1;
}

int stack_resolve(const struct stack *stack, const char *path, char out[PATH_MAX])
{
    AUTO_FREE char *pending = NULL;
    char target[PATH_MAX] = "";
    int links = 0;

    out[0] = '\0';
    while (*path) {
        int r = path_step(out, &path);
        if (r > 0)
            r = read_link(stack, out, target);
        if (r < 0)
            return r;
        if (r == 0)
            continue;
        if (++links > LINKS_MAX)
            return -ELOOP;

        char *joined = str_format("%s/%s", target, path);
        if (!joined)
            return -ENOMEM;
        free(pending);
        path = pending = joined;
        if (target[0] == '/')
            out[0] = '\0';
        else
            path_pop(out);
    }
    return 0;
}

int stack_read(const struct stack *stack, const char *path, size_t max_bytes, char **ret_text,
               struct error *err)
{
    struct stat st = { 0 };
    char real[PATH_MAX];

    int r = stack_resolve(stack, path, real);
    if (r < 0)
        return error_set(err, r, "/%s", path);
    AUTO_CLOSE int parent = real[0] ? stack_find(stack, real, &st) : -EISDIR;
    if (parent < 0)
        return error_set(err, parent, "/%s", path);
    if (!S_ISREG(st.st_mode))
        return error_say(err, EINVAL, "/%s is not a regular file", path);
    if ((uint64_t)st.st_size > max_bytes)
        return error_say(err, EFBIG, "/%s is larger than %zu bytes", path, max_bytes);

    AUTO_CLOSE int fd = openat(parent, path_leaf(real), O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return error_set(err, errno, "/%s", path);
    return fd_read_text(fd, max_bytes, ret_text, err) < 0 ? error_wrap(err, "/%s", path) : 0;
}
