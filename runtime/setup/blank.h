/* A blank sandbox: the namespaces and mounts that can be made before anyone knows whose they are.
 * It has no process, no uid, no root and no link, and is used once. */
#pragma once

#include "base/error.h"

enum blank_namespace {
    BLANK_MOUNT,
    BLANK_NET,
    BLANK_IPC,
    BLANK_UTS,
    BLANK_NAMESPACES
};

struct blank {
    int fds[BLANK_NAMESPACES];
};
#define BLANK_NONE ((struct blank){ { -1, -1, -1, -1 } })

/* A tmpfs in the blank's mount namespace, on which the root is put together. It covers a directory
 * that every kernel has and that no mount may take as its source, so no sandbox gets to see it. */
#define BLANK_STAGE "/proc/fs"

/* The stage's directories. All are empty but the first, which is a finished /dev. */
#define STAGE_DEV "dev"
#define STAGE_EMPTY "empty"
#define STAGE_ROOT "root"
#define STAGE_TOP_LAYER "top"
#define STAGE_BOTTOM_LAYER "bottom"

/* Moves the caller, a child of the launcher, into new namespaces and prepares them. */
MUST_USE int blank_prepare(struct blank *ret_blank, struct error *err);

void blank_done(struct blank *blank);
