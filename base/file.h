/* Whole files and directories, named relative to a directory fd or AT_FDCWD. The paths are
 * trusted: links in them are followed. Only tree_remove is safe on a tenant's files. */
#pragma once

#include "base/fd.h"

#include <sys/stat.h>

/* Returns the length of the new string, which may hold NULs. */
MUST_USE ssize_t file_read(int dir_fd, const char *path, size_t max_bytes, char **ret_text,
                           struct error *err);

/* One write to a file that exists, as procfs and cgroupfs want it. */
MUST_USE int file_write(int dir_fd, const char *path, const char *text, struct error *err);

/* Creates or replaces the file `name` of a directory, durably: after a crash it has its old
 * content or its new one. */
MUST_USE int file_replace(int dir_fd, const char *name, const void *data, size_t n, mode_t mode,
                          struct error *err);

/* Makes the directory and its missing parents with this mode, and returns an O_RDONLY fd of it. */
MUST_USE int dir_make(int dir_fd, const char *path, mode_t mode, struct error *err);

/* Removes the entry `name` and all below it, at any depth, with a few fds. It follows no link and
 * crosses no mount. Nothing may be changing the tree. A missing entry is no error. */
MUST_USE int tree_remove(int dir_fd, const char *name, struct error *err);
