#include "runtime/image/scaffold.h"

#include "base/fd.h"
#include "runtime/image/stack.h"

#include <search.h>

struct directory {
    ino_t inode;
    bool is_scaffolding;
};

static int by_inode(const void *a, const void *b)
{
    ino_t first = ((const struct directory *)a)->inode;
    ino_t second = ((const struct directory *)b)->inode;

    return (first > second) - (first < second);
}

static struct directory *find(const struct scaffold *scaffold, ino_t inode)
{
    struct directory **found =
        tfind(&(struct directory){ .inode = inode }, &scaffold->directories, by_inode);

    return found ? *found : NULL;
}

void scaffold_done(struct scaffold *scaffold)
{
    tdestroy(take_ptr(scaffold->directories), free);
}

int scaffold_set(struct scaffold *scaffold, int dir_fd, bool is_scaffolding)
{
    struct stat st;

    if (!is_scaffolding && !scaffold->directories)
        return 0;
    if (fstat(dir_fd, &st) < 0)
        return -errno;

    struct directory *directory = find(scaffold, st.st_ino);
    if (directory)
        directory->is_scaffolding = is_scaffolding;
    if (directory || !is_scaffolding)
        return 0;

    directory = malloc(sizeof *directory);
    if (!directory)
        return -ENOMEM;
    *directory = (struct directory){ st.st_ino, true };
    if (tsearch(directory, &scaffold->directories, by_inode))
        return 0;
    free(directory);
    return -ENOMEM;
}

/* Recurses no deeper than the cursor goes. */
int scaffold_clear(const struct scaffold *scaffold, struct cursor *cursor)
{
    if (!scaffold->directories)
        return 0;
    AUTO_CLOSEDIR DIR *entries = fd_opendir(cursor_fd(cursor));
    if (!entries)
        return -errno;

    int r = 0;
    for (const struct dirent *entry; r >= 0 && (entry = dir_next(entries));) {
        struct stat st;

        if (fstatat(dirfd(entries), entry->d_name, &st, AT_SYMLINK_NOFOLLOW) < 0 ||
            (stat_is_whiteout(&st) && unlinkat(dirfd(entries), entry->d_name, 0) < 0))
            return -errno;
        if (S_ISDIR(st.st_mode))
            r = scaffold_remove(scaffold, cursor, entry->d_name);
    }
    return MIN(r, 0);
}

int scaffold_remove(const struct scaffold *scaffold, struct cursor *cursor, const char *name)
{
    struct stat st;

    int r = cursor_enter(cursor, name) ?: scaffold_clear(scaffold, cursor) ?: cursor_leave(cursor);
    if (r < 0)
        return r;
    if (fstatat(cursor_fd(cursor), name, &st, AT_SYMLINK_NOFOLLOW) < 0)
        return -errno;

    const struct directory *directory = find(scaffold, st.st_ino);
    if (!directory || !directory->is_scaffolding)
        return 0;
    if (unlinkat(cursor_fd(cursor), name, AT_REMOVEDIR) == 0)
        return 1;
    return errno == ENOTEMPTY ? 0 : -errno;
}
