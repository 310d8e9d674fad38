/* The directories that a layer does not list, and has only to hold a whiteout or the copy of a hard
 * link's target. They still stand for the lower layers' directories, so a later whiteout of the
 * same layer must take them too. Functions return a negative errno on failure. */
#pragma once

#include "runtime/image/cursor.h"

#include <stdbool.h>

/* Start from { 0 }. */
struct scaffold {
    void *directories; /* a tsearch() tree, by inode */
};

void scaffold_done(struct scaffold *scaffold);

/* Records whether a directory is scaffolding. Call it for each one that is made or listed, since
 * inode numbers are reused. */
MUST_USE int scaffold_set(struct scaffold *scaffold, int dir_fd, bool is_scaffolding);

/* Removes the whiteouts below the cursor, and the scaffolding that is then empty. The caller is
 * about to hide the lower layers there. The cursor ends where it began. */
MUST_USE int scaffold_clear(const struct scaffold *scaffold, struct cursor *cursor);

/* The same for a child directory, and for that itself. Returns 1 if it is gone, and 0 if not. */
MUST_USE int scaffold_remove(const struct scaffold *scaffold, struct cursor *cursor,
                             const char *name);
