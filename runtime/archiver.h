/* What the archiver is started with, by a command or by the launcher.
 *
 * The launcher's archiver saves or restores the files of one workspace. It is pid 1 of a namespace,
 * has no network, and gets variables instead of arguments. Its stdin lists the keys of the
 * workspace's instances, one on each line, and its stderr is for the operator. The manager sends
 * those two fds and the archive's. */
#pragma once

enum {
    ARCHIVER_FD_ARCHIVE = 3,
    ARCHIVER_FD_STATE,
    ARCHIVER_FD_DATA,
    ARCHIVER_FD_LOCK, /* of the state directory; only for a host's restore */
};

/* Each holds a decimal number. */
#define ARCHIVER_SLOT "ARCHIVER_SLOT"
#define ARCHIVER_OWNER "ARCHIVER_OWNER" /* the workspace's uid and gid, or the image group */
#define ARCHIVER_FLOOR "ARCHIVER_FLOOR"
#define ARCHIVER_MODE "ARCHIVER_MODE"

#define ARCHIVER_NO_SLOT 0xffffffffU /* for an image */

enum archiver_mode {
    ARCHIVER_SAVE,
    ARCHIVER_RESTORE,         /* each tree takes the place of the one of its name */
    ARCHIVER_RESTORE_VOLUMES, /* only those, and no package: the workspace is in service */
    ARCHIVER_RESTORE_OTHERS,  /* all but those: this host has the real ones */
    /* For these two, stdin has the id of an image's record, and then its layers' names. */
    ARCHIVER_SAVE_IMAGE,
    ARCHIVER_RESTORE_IMAGE,
};
