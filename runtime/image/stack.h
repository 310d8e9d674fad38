/* A stack of layers, read as overlayfs would show it, without mounting it.
 *
 * Names and links in the layers are untrusted. The kernel never follows a link here: they are
 * resolved by hand, as they would be inside the sandbox, so none reaches the host.
 *
 * A *clean* path is relative, with single slashes and no "." or ".."; "" is the root.
 * A *real* path is clean, and has no link before its last component. */
#pragma once

#include "base/error.h"

#include <limits.h>
#include <sys/stat.h>

#define OPAQUE_XATTR "user.overlay.opaque"

struct stack {
    const int *fds; /* borrowed; lowest first */
    size_t count;
};

bool stat_is_whiteout(const struct stat *st);
bool dir_is_opaque(int dir_fd);

/* Cleans a name from an archive. As at the root of a file system, ".." cannot climb out.
 * Returns 0 or -ENAMETOOLONG. */
MUST_USE int path_clean(const char *name, char out[PATH_MAX]);

/* The last component of a clean path. */
const char *path_leaf(const char *path);

/* Finds what a real path shows. Returns an fd of the directory that holds it, in the layer that
 * supplies it, or a negative errno: -ENOENT if it is absent or hidden. The path is not "". */
MUST_USE int stack_find(const struct stack *stack, const char *path, struct stat *ret_stat);

/* Follows every link in a clean path, the last component included. Components that do not exist
 * are kept. Returns 0, -ELOOP, -ENAMETOOLONG or another negative errno. */
MUST_USE int stack_resolve(const struct stack *stack, const char *path, char out[PATH_MAX]);

/* Reads a regular file into a new string. -EINVAL for any other kind, -EFBIG past max_bytes. */
MUST_USE int stack_read(const struct stack *stack, const char *path, size_t max_bytes,
                        char **ret_text, struct error *err);
