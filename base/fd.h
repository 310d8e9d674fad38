/* File descriptors. Every fd made here is close-on-exec. Functions return a negative errno. */
#pragma once

#include "base/error.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <unistd.h>

/* Closes *fd if it is open and leaves -1. Keeps errno. */
void fd_close(int *fd);
#define AUTO_CLOSE CLEANUP(fd_close)

DEFINE_CLEANUP(DIR *, closedir)
#define AUTO_CLOSEDIR CLEANUP(closedirp)
DEFINE_CLEANUP(FILE *, fclose)
#define AUTO_FCLOSE CLEANUP(fclosep)

static inline int take_fd(int *fd)
{
    int taken = *fd;

    *fd = -1;
    return taken;
}

/* openat2 with RESOLVE_* flags. Returns the fd or a negative errno. */
MUST_USE int fd_open(int dir_fd, const char *path, int flags, mode_t mode, uint64_t resolve);

MUST_USE int fd_set_nonblock(int fd, bool on);

/* For a stream socket that is not being read. libevent's EV_CLOSED does not tell of a reset. */
bool fd_is_reset(int fd);

/* Raises the soft limit on open fds to the hard one. Returns 0 or a negative errno. */
int fd_raise_limit(void);

/* Makes room for many fds now. Growing a table that a thread or a child shares waits for an RCU
 * grace period, which would stall whichever launch happened to need the next fd. */
void fd_grow_table(void);

/* For a blocking fd. */
MUST_USE int fd_write_all(int fd, const void *data, size_t n);

/* Reads to the end into a new string, which may hold NULs. Returns its length, or -EFBIG past
 * max_bytes. */
MUST_USE ssize_t fd_read_text(int fd, size_t max_bytes, char **ret_text, struct error *err);

/* A stream of the directory's entries, with an fd and a position of its own. NULL with errno. */
DIR *fd_opendir(int dir_fd);

/* The next entry but "." and "..", or NULL. */
struct dirent *dir_next(DIR *dir);
