/* The processes of one sandbox, read through its own /proc. This needs no cgroup, and lists
 * nothing of the host. */
#pragma once

#include "base/fd.h"

/* A stream of the /proc of the sandbox whose pid 1 is `init`. NULL if the sandbox has ended, or has
 * not entered its root yet. */
DIR *processes_open(pid_t init);

/* An fd of the next process's directory, which the caller owns, or -1 after the last. Accepts a
 * NULL stream. */
int processes_next(DIR *processes);

/* From a small file of procfs or cgroupfs: the number on the line that starts with `key`, or with
 * a NULL key the first number. 0 if either is missing. */
uint64_t kernel_file_number(int dir_fd, const char *path, const char *key);
