/* Reading and writing cgroupfs. Private to cgroup/. */
#pragma once

#include "cgroup/cgroup.h"

#define CGROUP_MOUNT "/sys/fs/cgroup"
#define CGROUP_SUPERVISOR "supervisor"
#define CGROUP_PIDS_MAX (4 * 1024 * 1024) /* the kernel's */

/* Where the v2 tree is mounted, or NULL. */
const char *cgroup_mount_point(void);

/* Opens the caller's cgroup as a directory, and gives its path. */
MUST_USE int cgroup_open_own(char ret_path[CGROUP_PATH_MAX], struct error *err);
MUST_USE int cgroup_open_child(int dir_fd, const char *name, struct error *err);

/* The controllers that a file such as cgroup.controllers lists; 0 if it cannot be read. */
unsigned cgroup_read_controllers(int dir_fd, const char *path);

/* Hands controllers down to the children of a cgroup, or takes them back. */
MUST_USE int cgroup_hand_down(int dir_fd, unsigned controllers, bool on, struct error *err);

/* Whether any process but the caller is in the cgroup itself. */
bool cgroup_has_company(int dir_fd);
