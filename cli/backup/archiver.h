/* The archiver: the program behind `backup` and `restore`, which keeps SQLite and libarchive out
 * of the launcher. It runs as root of a user namespace with the launcher's map, so it can read
 * every workspace's files, and the ids that it records hold on a host with other subordinate ids.
 *
 * A backup is a zstd-compressed pax archive, with its members in this order:
 *
 *     backup.json   the format's version
 *     state/...     from the state directory
 *     data/...      from the data directory
 *     complete      empty; without it the archive was cut short */
#pragma once

#include "base/error.h"

#define BACKUP_VERSION 1
#define BACKUP_MANIFEST "backup.json"
#define BACKUP_END "complete"
#define BACKUP_STATE "state"
#define BACKUP_DATA "data"
#define BACKUP_PACKAGES_DIR "packages"

/* The archiver's arguments are its verb, then any of these words. */
#define ARCHIVER_NO_IMAGES "no-images"
#define ARCHIVER_REPLACE "replace"
#define ARCHIVER_SINGLE_USER "single-user"

/* The fds that it is started with. */
enum {
    ARCHIVER_FD_ARCHIVE = 3,
    ARCHIVER_FD_STATE,
    ARCHIVER_FD_DATA,
    ARCHIVER_FD_LOCK, /* of the state directory; only for a restore */
};

struct archiver_options {
    bool no_images, replace, single_user;
};

MUST_USE int archiver_save(const struct archiver_options *options, struct error *err);
MUST_USE int archiver_restore(const struct archiver_options *options, struct error *err);

/* Prints a line for the operator. It may quote a tenant's file name. */
void archiver_tell(const char *format, ...) PRINTF(1, 2);
