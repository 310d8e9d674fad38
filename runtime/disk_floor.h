/* The free space that is kept for the daemon's own files (BULKHEAD_DISK_FLOOR). */
#pragma once

#include "base/macro.h"

#include <sys/statvfs.h>

/* Whether a file system has less room than the floor, in bytes or in inodes.
 * A floor of 0 means 1 GiB, or a tenth of the file system if that is less. */
static inline bool disk_under_floor(const struct statvfs *fs, uint64_t floor_bytes)
{
    const uint64_t bytes_per_inode = 16 * KIB; /* mkfs.ext4's ratio */
    uint64_t floor = floor_bytes ?: MIN(GIB, (uint64_t)fs->f_blocks * fs->f_frsize / 10);

    return (uint64_t)fs->f_bavail * fs->f_frsize < floor ||
           fs->f_favail < MIN(floor / bytes_per_inode, fs->f_files / 10);
}
