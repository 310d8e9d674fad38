#include "runtime/image/whiteouts.h"

#include "base/fd.h"
#include "base/str.h"
#include "runtime/image/cursor.h"

static int drop_if_idle(const struct stack *lower, const struct cursor *cursor, const char *name,
                        const char *path)
{
    struct stat st;
    AUTO_CLOSE int found = stack_find(lower, path, &st);

    if (found != -ENOENT)
        return MIN(found, 0);
    return unlinkat(cursor_fd(cursor), name, 0) < 0 ? -errno : 0;
}

/* Recurses no deeper than the cursor goes. */
static int drop_idle_below(struct stack lower, struct cursor *cursor, const char *dir)
{
    int r = cursor_move(cursor, dir);
    if (r < 0)
        return r;
    AUTO_CLOSEDIR DIR *entries = fd_opendir(cursor_fd(cursor));
    if (!entries)
        return -errno;
    if (dir_is_opaque(cursor_fd(cursor)))
        lower.count = 0;

    for (const struct dirent *entry; r == 0 && (entry = dir_next(entries));) {
        unsigned type = entry->d_type;
        struct stat st;

        if (type == DT_UNKNOWN) {
            if (fstatat(dirfd(entries), entry->d_name, &st, AT_SYMLINK_NOFOLLOW) < 0)
                return -errno;
            type = IFTODT(st.st_mode);
        }
        if (type != DT_DIR && type != DT_CHR)
            continue;

        AUTO_FREE char *path = str_format("%s%s%s", dir, *dir ? "/" : "", entry->d_name);
        if (!path)
            return -ENOMEM;
        if (type == DT_DIR)
            r = drop_idle_below(lower, cursor, path) ?: cursor_move(cursor, dir);
        else
            r = drop_if_idle(&lower, cursor, entry->d_name, path);
    }
    return r;
}

int whiteouts_drop_idle(const struct stack *stack, struct error *err)
{
    struct cursor cursor;

    cursor_init(&cursor, stack->fds[stack->count - 1]);
    int r = drop_idle_below((struct stack){ stack->fds, stack->count - 1 }, &cursor, "");
    int closed = cursor_move(&cursor, "");
    return r < 0 || closed < 0 ? error_set(err, r ?: closed, "check the whiteouts") : 0;
}
