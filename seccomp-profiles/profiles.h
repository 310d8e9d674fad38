/* The profiles of this directory, compiled at build time for the machine's own architecture. */
#pragma once

#include <linux/filter.h>

/* default.json: all that a sandbox may ask of the kernel. Anything that it does not name, clone3
 * and io_uring among them, gives ENOSYS, on which programs fall back to older calls. */
extern const struct sock_fprog seccomp_profile_default;

/* manager.json: what the manager and its children may not. */
extern const struct sock_fprog seccomp_profile_manager;
