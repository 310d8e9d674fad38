/* The directory of a layer that is being written to, and the chain of open directories above it.
 *
 * Archives list a directory's files together, so most entries need no path walk at all. Each
 * directory is opened by one component and never through a link, and only children of the
 * innermost one are ever changed, so the chain cannot go stale or lead out of the layer.
 *
 * A directory is setgid while it is open, which gives new files the image group at no cost. It
 * gets its own mode and time when it is left. Functions return 0 or a negative errno. */
#pragma once

#include "base/macro.h"

#include <limits.h>
#include <sys/stat.h>

#define CURSOR_DEPTH_MAX 128

struct cursor_level {
    int fd;
    size_t path_length;
    mode_t mode;
    struct timespec mtime;
};

struct cursor {
    char path[PATH_MAX]; /* a real path, as in stack.h */
    size_t depth;        /* 0 at the root */
    struct cursor_level levels[CURSOR_DEPTH_MAX + 1];
};

/* root_fd is borrowed, and its mode is the caller's business. */
void cursor_init(struct cursor *cursor, int root_fd);

int cursor_fd(const struct cursor *cursor);

/* Moves to a directory of this layer. -ENOENT if a component is missing or is no directory; the
 * cursor then rests on the last one that is. Moving to "" closes everything. */
MUST_USE int cursor_move(struct cursor *cursor, const char *path);

/* Enters a child that is a directory. -EMLINK past CURSOR_DEPTH_MAX. */
MUST_USE int cursor_enter(struct cursor *cursor, const char *name);

/* Goes back to the parent. The cursor must not be at the root. */
MUST_USE int cursor_leave(struct cursor *cursor);

/* Sets what the innermost directory will have once it is left. */
void cursor_set_attributes(struct cursor *cursor, mode_t mode, struct timespec mtime);
