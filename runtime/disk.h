/* Soft disk limits. An ordinary user has no quotas, so a child of the launcher watches free space,
 * measures the sandboxes that may have grown, and kills one that is over its limit or that writes
 * the most while the file system is under its floor, and all of a workspace that is over its total.
 *
 * The two share a table in memory: no call here waits for the watcher, and adding or removing a
 * sandbox makes no system call. The files that are measured are hostile; the watcher follows no
 * link and reads only their sizes. */
#pragma once

#include "base/error.h"

#include <sys/types.h>

struct disk_watch;

struct disk_config {
    int state_fd;         /* borrowed: holds the sandboxes' own files and the database */
    int data_fd;          /* borrowed: holds the volumes; may be the same directory */
    uint64_t floor_bytes; /* see disk_under_floor() */
};

struct disk_subject {
    pid_t init;
    uint64_t limit_bytes;       /* 0: only the floor applies */
    const char *directory;      /* below state_fd: everything that it can write but volumes */
    const char *const *volumes; /* below data_fd; a copy of its image counts as one */
    size_t volume_count;
    uint32_t slot;        /* its workspace */
    uint64_t total_bytes; /* for all the files of that; 0 for none */
};

enum disk_verdict {
    DISK_OK,
    DISK_OVER_LIMIT,
    DISK_UNMEASURABLE, /* its directories nest too deeply to be measured */
    DISK_FLOOR,
    DISK_OVER_TOTAL, /* its workspace is */
};

struct disk_report {
    enum disk_verdict verdict; /* why the watcher killed it */
    uint64_t used_bytes;       /* at the last measurement */
    uint64_t limit_bytes, total_bytes;
};

/* Forks the watcher, which dies with the caller. Call it inside the launcher's user namespace,
 * whose capabilities it needs to read tenants' directories. */
MUST_USE int disk_watch_start(const struct disk_config *config, struct disk_watch **ret_watch,
                              struct error *err);
void disk_watch_free(struct disk_watch *watch);

/* A pidfd that becomes readable if the watcher dies. Then call disk_watch_revive(), which reaps it
 * and starts another with a new pidfd. If that fails, limits no longer hold: stop. */
int disk_watch_pidfd(const struct disk_watch *watch);
MUST_USE int disk_watch_revive(struct disk_watch *watch, struct error *err);

/* Starts watching a sandbox. Returns a handle (>= 0), or a negative errno. */
MUST_USE int disk_watch_add(struct disk_watch *watch, const struct disk_subject *subject,
                            struct error *err);
/* Change its own limit, or its workspace's total. Both ignore -1. */
void disk_watch_limit(struct disk_watch *watch, int handle, uint64_t limit_bytes);
void disk_watch_total(struct disk_watch *watch, int handle, uint64_t total_bytes);
struct disk_report disk_watch_report(const struct disk_watch *watch, int handle);

/* Has the files of a person's slot count towards a workspace's total, awake or not. With the slot
 * as its own owner, they no longer do. */
void disk_watch_set_owner(struct disk_watch *watch, uint32_t slot, uint32_t owner_slot);
/* Raises *slot, if need be, to the first that has this owner. Returns false if there is none. */
bool disk_watch_next_owned(const struct disk_watch *watch, uint32_t owner_slot, uint32_t *slot);

/* Call this before reaping init, so that its pid cannot be someone else's. Ignores -1. */
void disk_watch_remove(struct disk_watch *watch, int handle);

/* Writes the sentence that users see for a verdict: the cause, and the fix. */
void disk_report_describe(const struct disk_report *report, char *text, size_t size);
