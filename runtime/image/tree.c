#include "runtime/image/tree.h"

#include "base/file.h"
#include "base/str.h"
#include "base/units.h"
#include "runtime/image/scaffold.h"

#include <inttypes.h>
#include <sys/sendfile.h>
#include <sys/xattr.h>

#define WHITEOUT_PREFIX ".wh."
#define OPAQUE_MARKER ".wh..wh..opq"
#define AUFS_PREFIX ".wh..wh."
#define IMPLIED_DIR_MODE 0775
#define COPIES_MAX 10000

/* A lower layer's file that was brought into this one for the sake of a hard link. */
struct copy {
    char *path;
    ino_t inode;
};

struct tree {
    const struct tree_options *options;
    struct tally *tally;
    bool lower_ready;
    struct cursor cursor;
    struct scaffold scaffold;
    size_t copy_count;
    struct copy copies[COPIES_MAX];
};

int budget_spend(struct budget *budget, uint64_t bytes, uint64_t entries, struct error *err)
{
    char size[UNITS_TEXT_SIZE];

    if (bytes > budget->max_bytes ||
        atomic_fetch_add(&budget->bytes, bytes) + bytes > budget->max_bytes)
        return error_say(err, EFBIG, "the image is larger than %s (BULKHEAD_MAX_IMAGE_SIZE)",
                         format_bytes(budget->max_bytes, size));
    if (atomic_fetch_add(&budget->entries, entries) + entries > budget->max_entries)
        return error_say(err, EFBIG,
                         "the image has more than %" PRIu64 " entries (BULKHEAD_MAX_IMAGE_ENTRIES)",
                         budget->max_entries);
    return 0;
}

static int spend(struct tree *tree, uint64_t bytes, struct error *err)
{
    tree->tally->bytes += bytes;
    tree->tally->entries++;
    return budget_spend(tree->options->budget, bytes, 1, err);
}

static int own_fd(const struct stack *stack)
{
    return stack->fds[stack->count - 1];
}

struct tree *tree_new(const struct tree_options *options, struct tally *tally)
{
    struct tree *tree = calloc(1, sizeof *tree);

    if (tree) {
        tree->options = options;
        tree->tally = tally;
        cursor_init(&tree->cursor, own_fd(&options->stack));
    }
    return tree;
}

void tree_free(struct tree *tree)
{
    struct error ignored;

    if (tree) {
        int r UNUSED = tree_finish(tree, &ignored);
        for (size_t i = 0; i < tree->copy_count; i++)
            free(tree->copies[i].path);
        scaffold_done(&tree->scaffold);
        free(tree);
    }
}

int tree_finish(struct tree *tree, struct error *err)
{
    int r = cursor_move(&tree->cursor, "");

    return r < 0 ? error_set(err, r, "finish a directory") : 0;
}

/* In Docker, root may read every file and write to every directory whatever the mode says, and
 * images rely on that. A server has no such capability, so the mode has to say it. */
static mode_t stored_mode(mode_t mode)
{
    mode_t owner = (mode & S_IRWXU) | S_IRUSR;

    if (S_ISDIR(mode))
        owner = S_IRWXU;
    else if (mode & (S_IXGRP | S_IXOTH))
        owner |= S_IXUSR;
    return owner | owner >> 3 | (mode & S_IRWXO) | (S_ISDIR(mode) ? mode & S_ISVTX : 0);
}

static int path_error(struct error *err, int code)
{
    if (code == -EMLINK)
        return error_say(err, EFBIG, "directories are nested more than %d deep", CURSOR_DEPTH_MAX);
    return error_set(err, code, "find its directory");
}

/* Splits a clean path in place. Returns the directory part. */
static const char *split(char *path, const char **ret_leaf)
{
    char *slash = strrchr(path, '/');

    *ret_leaf = slash ? slash + 1 : path;
    if (!slash)
        return "";
    *slash = '\0';
    return path;
}

static char *join(const char *dir, const char *name)
{
    return str_format("%s%s%s", dir, *dir && *name ? "/" : "", name);
}

static int mark_opaque(int dir_fd, struct error *err)
{
    if (fsetxattr(dir_fd, OPAQUE_XATTR, "y", 1, 0) == 0)
        return 0;
    if (errno == ENOTSUP)
        return error_say(err, ENOTSUP,
                         "the data directory's file system has no user extended attributes; put "
                         "BULKHEAD_DATA_DIR on ext4, XFS or Btrfs");
    return error_set(err, errno, "mark the directory as opaque");
}

/* Makes a directory, or takes the one that is there, and enters it. */
static int enter_new_dir(struct tree *tree, const char *name, mode_t mode, struct timespec mtime,
                         bool scaffolding, struct error *err)
{
    int parent = cursor_fd(&tree->cursor);
    bool replaced = false;

    if (mkdirat(parent, name, 0770) < 0) {
        if (errno != EEXIST)
            return error_set(err, errno, "create a directory");
        replaced = unlinkat(parent, name, 0) == 0;
        if (replaced ? mkdirat(parent, name, 0770) < 0 : errno != EISDIR)
            return error_set(err, errno, "replace a file with a directory");
    }

    int r = cursor_enter(&tree->cursor, name)
                ?: scaffold_set(&tree->scaffold, cursor_fd(&tree->cursor), scaffolding);
    if (r < 0)
        return path_error(err, r);
    cursor_set_attributes(&tree->cursor, mode, mtime);

    /* What stood here hid the lower layers, and they must stay hidden. */
    return replaced ? mark_opaque(cursor_fd(&tree->cursor), err) : 0;
}

/* Moves to a directory whose path has no links, and makes what this layer lacks of it. The
 * topmost layer decides how a directory looks, so each one copies its counterpart below. */
static int move_and_make(struct tree *tree, const char *real, bool scaffolding, struct error *err)
{
    int r = cursor_move(&tree->cursor, real);

    if (r < 0 && r != -ENOENT)
        return path_error(err, r);
    while (!streq(tree->cursor.path, real)) {
        size_t start = strlen(tree->cursor.path) + (tree->cursor.depth > 0);
        char path[PATH_MAX];
        struct stat st = { 0 };

        snprintf(path, sizeof path, "%.*s", (int)(start + strcspn(real + start, "/")), real);
        AUTO_CLOSE int found = stack_find(&tree->options->stack, path, &st);
        if (found == -ENOENT)
            st = (struct stat){ .st_mode = S_IFDIR | IMPLIED_DIR_MODE };
        else if (found < 0)
            return path_error(err, found);
        if (!S_ISDIR(st.st_mode))
            return error_say(err, EBADMSG, "/%.200s is not a directory", path);
        if (spend(tree, 0, err) < 0 || enter_new_dir(tree, path + start, stored_mode(st.st_mode),
                                                     st.st_mtim, scaffolding, err) < 0)
            return error_code(err);
    }
    return 0;
}

static int resolve(struct tree *tree, const char *dir, char real[PATH_MAX], struct error *err)
{
    const struct tree_options *options = tree->options;

    if (!tree->lower_ready && options->wait_for_lower &&
        options->wait_for_lower(options->userdata, err) < 0)
        return error_code(err);
    tree->lower_ready = true;

    int r = stack_resolve(&options->stack, dir, real);
    return r < 0 ? path_error(err, r) : 0;
}

/* Returns 1 once there, or 0 if the directory does not exist and `make` is false. */
static int move_to(struct tree *tree, const char *dir, bool make, struct error *err)
{
    char real[PATH_MAX];

    int r = cursor_move(&tree->cursor, dir);
    if (r != -ENOENT)
        return r < 0 ? path_error(err, r) : 1;

    if (resolve(tree, dir, real, err) < 0)
        return error_code(err);
    if (!make && real[0]) {
        struct stat st = { 0 };
        AUTO_CLOSE int found = stack_find(&tree->options->stack, real, &st);

        if (found < 0 && found != -ENOENT)
            return path_error(err, found);
        if (found < 0 || !S_ISDIR(st.st_mode))
            return 0;
    }
    return move_and_make(tree, real, !make, err) < 0 ? error_code(err) : 1;
}

/* Returns an fd for a regular file, 0 for the other kinds, or -1 with errno. */
static int make_node(int parent, const char *name, const struct tree_entry *entry)
{
    const struct timespec times[2] = { entry->mtime, entry->mtime };
    int r;

    switch (entry->mode & S_IFMT) {
    case S_IFREG:
        return openat(parent, name, O_WRONLY | O_CREAT | O_EXCL | O_NOFOLLOW | O_CLOEXEC,
                      stored_mode(entry->mode));
    case S_IFLNK:
        r = symlinkat(entry->target ?: "", parent, name);
        break;
    case S_IFIFO:
        r = mknodat(parent, name, S_IFIFO | stored_mode(entry->mode), 0);
        break;
    default: /* A device is left out, but still takes the place of what had its name. */
        return mknodat(parent, name, S_IFCHR, 0);
    }
    return r < 0 ? r : utimensat(parent, name, times, AT_SYMLINK_NOFOLLOW);
}

static int add_node(struct tree *tree, const char *name, const struct tree_entry *entry,
                    int *ret_fd, struct error *err)
{
    int parent = cursor_fd(&tree->cursor);

    int r = make_node(parent, name, entry);
    if (r < 0 && errno == EEXIST) {
        if (tree_remove(parent, name, err) < 0)
            return error_code(err);
        r = make_node(parent, name, entry);
    }
    if (r < 0)
        return error_set(err, errno, "create");

    if (S_ISREG(entry->mode)) {
        *ret_fd = r;
    } else if (!S_ISLNK(entry->mode) && !S_ISFIFO(entry->mode)) {
        tree->tally->devices++;
        tree->tally->whiteouts++;
    }
    return 0;
}

/* A copy still stands for the lower file, so a whiteout takes it too. Ends where it began. */
static int remove_copies(struct tree *tree, const char *name)
{
    AUTO_FREE char *start = strdup(tree->cursor.path);
    AUTO_FREE char *hidden = join(tree->cursor.path, name);

    if (!start || !hidden)
        return -ENOMEM;
    for (size_t i = 0; i < tree->copy_count; i++) {
        struct copy *copy = &tree->copies[i];
        const char *leaf;
        struct stat st;

        if (!copy->path || (*hidden && !path_within(copy->path, hidden)))
            continue;
        AUTO_FREE char *path = take_ptr(copy->path);
        if (cursor_move(&tree->cursor, split(path, &leaf)) == 0 &&
            fstatat(cursor_fd(&tree->cursor), leaf, &st, AT_SYMLINK_NOFOLLOW) == 0 &&
            st.st_ino == copy->inode && unlinkat(cursor_fd(&tree->cursor), leaf, 0) < 0)
            return -errno;
    }
    return cursor_move(&tree->cursor, start);
}

/* What this layer has put under the name itself stays, but no longer shows what lies below it. */
static int hide(struct tree *tree, const char *name, struct error *err)
{
    int parent = cursor_fd(&tree->cursor);
    struct stat st;

    tree->tally->whiteouts++;
    if (fstatat(parent, name, &st, AT_SYMLINK_NOFOLLOW) == 0) {
        if (!S_ISDIR(st.st_mode))
            return 0;

        int gone = scaffold_remove(&tree->scaffold, &tree->cursor, name);
        int r = gone ?: cursor_enter(&tree->cursor, name);
        if (r < 0)
            return path_error(err, r);
        if (!gone)
            return mark_opaque(cursor_fd(&tree->cursor), err);
    }
    return mknodat(parent, name, S_IFCHR, 0) < 0 ? error_set(err, errno, "create a whiteout") : 0;
}

/* A whiteout concerns only the layers below, wherever it stands in the archive. */
static int add_whiteout(struct tree *tree, const char *dir, const char *marker, struct error *err)
{
    const char *name = marker + strlen(WHITEOUT_PREFIX);

    if (streq(name, "") || streq(name, ".") || streq(name, ".."))
        return error_say(err, EBADMSG, "the whiteout names no file");
    int r = move_to(tree, dir, false, err);
    if (r <= 0)
        return r;
    bool opaque = streq(marker, OPAQUE_MARKER);
    r = remove_copies(tree, opaque ? "" : name);
    if (r < 0)
        return error_set(err, r, "remove a linked file");
    if (!opaque)
        return hide(tree, name, err);
    r = scaffold_clear(&tree->scaffold, &tree->cursor);
    return r < 0 ? path_error(err, r) : mark_opaque(cursor_fd(&tree->cursor), err);
}

static int copy_contents(int from_dir, const char *name, const struct stat *st, int to,
                         struct error *err)
{
    const struct timespec times[2] = { st->st_mtim, st->st_mtim };
    AUTO_CLOSE int from = openat(from_dir, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    ssize_t n = from < 0 ? -1 : 1;

    while (n > 0)
        n = sendfile(to, from, NULL, GIB);
    return n < 0 || futimens(to, times) < 0 ? error_set(err, errno, "copy the link's target") : 0;
}

/* A lower layer is shared and must not gain a link, so its file is first brought into this one. */
static int copy_up(struct tree *tree, int from_dir, const char *name, const struct stat *st,
                   struct error *err)
{
    char target[PATH_MAX] = "";
    const struct tree_entry entry = { .mode = st->st_mode, .mtime = st->st_mtim, .target = target };
    AUTO_CLOSE int fd = -1;
    struct stat made;

    if (tree->copy_count == COPIES_MAX)
        return error_say(err, EFBIG, "the layer links to more than %d lower files", COPIES_MAX);
    if (S_ISLNK(st->st_mode) && readlinkat(from_dir, name, target, sizeof target - 1) < 0)
        return error_set(err, errno, "read the link's target");
    if (spend(tree, S_ISREG(st->st_mode) ? (uint64_t)st->st_size : 0, err) < 0 ||
        add_node(tree, name, &entry, &fd, err) < 0)
        return error_code(err);
    if (fstatat(cursor_fd(&tree->cursor), name, &made, AT_SYMLINK_NOFOLLOW) < 0)
        return error_set(err, errno, "copy the link's target");

    char *path = join(tree->cursor.path, name);
    if (!path)
        return error_oom(err);
    tree->copies[tree->copy_count++] = (struct copy){ path, made.st_ino };
    return fd < 0 ? 0 : copy_contents(from_dir, name, st, fd, err);
}

/* Sees to it that a hard link's target is in this layer, and moves to its directory. */
static int move_to_target(struct tree *tree, const char *dir, const char *name, struct stat *st,
                          struct error *err)
{
    int r = *name ? move_to(tree, dir, false, err) : 0;
    if (r < 0)
        return r;

    AUTO_CLOSE int found = -1;
    if (r > 0 && fstatat(cursor_fd(&tree->cursor), name, st, AT_SYMLINK_NOFOLLOW) < 0) {
        char real[PATH_MAX];

        if (resolve(tree, tree->cursor.path, real, err) < 0)
            return error_code(err);
        AUTO_FREE char *path = join(real, name);
        if (!path)
            return error_oom(err);
        found = stack_find(&tree->options->stack, path, st);
        r = found >= 0;
    }
    if (r == 0 || stat_is_whiteout(st) || S_ISDIR(st->st_mode))
        return error_say(err, EBADMSG, "the hard link's target is not a file in the image");
    return found < 0 ? 0 : copy_up(tree, found, name, st, err);
}

static int add_hard_link(struct tree *tree, const char *dir, const char *name, const char *target,
                         struct error *err)
{
    struct stat st = { 0 }, existing;
    char path[PATH_MAX];
    const char *target_name;

    int r = path_clean(target, path);
    if (r < 0)
        return error_set(err, r, "the hard link's target");
    const char *target_dir = split(path, &target_name);
    if (move_to_target(tree, target_dir, target_name, &st, err) < 0)
        return error_code(err);
    AUTO_CLOSE int from = fcntl(cursor_fd(&tree->cursor), F_DUPFD_CLOEXEC, 0);
    if (from < 0)
        return error_set(err, errno, "hold the hard link's target");

    if (move_to(tree, dir, true, err) < 0)
        return error_code(err);
    int to = cursor_fd(&tree->cursor);
    if (fstatat(to, name, &existing, AT_SYMLINK_NOFOLLOW) == 0) {
        if (existing.st_ino == st.st_ino)
            return 0;
        if (tree_remove(to, name, err) < 0)
            return error_code(err);
    }
    return linkat(from, target_name, to, name, 0) < 0 ? error_set(err, errno, "link") : 0;
}

int tree_add(struct tree *tree, const struct tree_entry *entry, int *ret_fd, struct error *err)
{
    bool has_contents = S_ISREG(entry->mode) && !entry->hard_link;
    char path[PATH_MAX];
    const char *name;

    *ret_fd = -1;
    int r = path_clean(entry->name, path);
    if (r < 0)
        return error_set(err, r, "read its name");
    if (spend(tree, has_contents ? entry->size : 0, err) < 0)
        return error_code(err);
    if (!path[0])
        return S_ISDIR(entry->mode) ? 0 : error_say(err, EBADMSG, "the root must be a directory");

    /* Images from the days of AUFS carry its bookkeeping at the top. */
    if (str_after(path, AUFS_PREFIX) && !streq(path, OPAQUE_MARKER))
        return 0;

    const char *dir = split(path, &name);
    if (str_after(name, WHITEOUT_PREFIX))
        return add_whiteout(tree, dir, name, err);
    if (entry->hard_link)
        return add_hard_link(tree, dir, name, entry->target, err);
    if (move_to(tree, dir, true, err) < 0)
        return error_code(err);
    if (S_ISDIR(entry->mode))
        return enter_new_dir(tree, name, stored_mode(entry->mode), entry->mtime, false, err);
    return add_node(tree, name, entry, ret_fd, err);
}
