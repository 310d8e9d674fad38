/* Measuring what a sandbox holds on disk. Private to runtime/disk*.c.
 *
 * A tenant decides how long a measurement takes, so it proceeds in short steps between which others
 * get their turn. The tree may change meanwhile; what vanishes is not counted. */
#pragma once

#include "runtime/disk.h"

#define DISK_PATHS_BYTES 4000

struct disk_request {
    pid_t init; /* 0 for files alone */
    uint64_t limit_bytes;
    bool as_du;                   /* blocks alone count, and what lies too deep is passed over */
    char paths[DISK_PATHS_BYTES]; /* the directory, each volume, then ""; all end in a NUL */
};

/* What any directory entry costs at least. It makes the limit bound inodes, and the work here. */
#define DISK_ENTRY_BYTES (4 * KIB)

struct disk_measure;

/* NULL for want of memory. The config must outlive the measurement; the request is copied. */
struct disk_measure *disk_measure_new(const struct disk_config *config,
                                      const struct disk_request *request);
void disk_measure_free(struct disk_measure *measure);

/* Returns 1 while there is more to do, and 0 with *ret_bytes set at the end or once past the
 * limit. -ELOOP if the tree is too deep; any other error is ours and worth another try. */
int disk_measure_step(struct disk_measure *measure, uint64_t *ret_bytes);

/* After an end within the limit, goes on with more paths, in the form of a request's. What lies too
 * deep in those is passed over. */
void disk_measure_extend(struct disk_measure *measure, const char paths[DISK_PATHS_BYTES]);

/* The part of the bytes that is in open files that have no name. */
uint64_t disk_measure_unlinked_bytes(const struct disk_measure *measure);

/* How many bytes the sandbox's processes have ever sent towards a disk. Unlike a measurement this
 * sees every file, but it also counts what was overwritten or deleted. */
uint64_t disk_written_bytes(pid_t init);
