/* What the launcher starts the archiver for (runtime/archiver.h).
 *
 * An archive is read by a child that has no capability, two empty directories, and for a workspace
 * that one's uid. Once nothing of the child is left, we move the trees that it made into place. */
#pragma once

#include "base/strv.h"
#include "cli/backup/archiver.h"
#include "cli/backup/pack.h"

#define INBOX_DIR ".inbox" /* neither a key nor a volume's name */

struct task {
    uint64_t slot, owner, floor_bytes, mode;
    struct strv keys;
    int instances_fd, volumes_fd; /* a workspace's directories */
};

typedef int task_trees_fn(const struct task *task, struct pack *pack, struct error *err);
MUST_USE int task_save(const struct task *task, task_trees_fn *add_trees, struct error *err);

/* Fills INBOX_DIR in two directories: with the archive's state, and with its data. Returns 1 for a
 * failure that has been told, as do the next two. */
MUST_USE int task_unpack(const struct task *task, int state_fd, int data_fd, struct error *err);

MUST_USE int task_do_workspace(struct task *task, struct error *err);
MUST_USE int task_do_image(const struct task *task, struct error *err);
