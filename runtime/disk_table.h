/* The memory that the launcher shares with the disk watcher. Private to runtime/disk*.c.
 *
 * Each field has one writer, and neither side ever waits for the other. The launcher fills a row
 * and then makes its generation odd; the watcher copies it, and trusts the copy if the generation
 * has not moved meanwhile. */
#pragma once

#include "runtime/disk_measure.h"

#include <stdatomic.h>

#define DISK_ROWS 32768
#define DISK_SLOTS (1 << 20)

struct disk_row {
    _Atomic uint32_t generation; /* odd while in use */
    pid_t init;
    uint32_t slot;
    _Atomic uint64_t limit_bytes, total_bytes; /* may change while the row is in use */

    /* The watcher's answer, valid while answered equals generation. */
    _Atomic uint32_t answered;
    _Atomic uint32_t verdict;
    _Atomic uint64_t used_bytes;
};

struct disk_table {
    _Atomic uint32_t count; /* no row from here on has ever been used */
    struct disk_row rows[DISK_ROWS];
    char paths[DISK_ROWS][DISK_PATHS_BYTES]; /* apart from the rows, which both sides scan */

    /* For the slot of a person's sandbox, 1 more than that of its workspace; else 0. */
    _Atomic uint32_t owners[DISK_SLOTS];
    _Atomic uint32_t owners_end; /* none from here on has ever been set */
};

/* As disk_watch_next_owned(). */
static inline bool disk_table_next_owned(const struct disk_table *table, uint32_t owner_slot,
                                         uint32_t *slot)
{
    for (; *slot < table->owners_end; ++*slot)
        if (table->owners[*slot] == owner_slot + 1)
            return true;
    return false;
}

/* The watcher's life. Returns only if it cannot start. */
void disk_watcher_run(const struct disk_config *config, struct disk_table *table);
