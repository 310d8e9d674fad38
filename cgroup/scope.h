/* Asking systemd for a delegated cgroup. Private to cgroup/. */
#pragma once

#include "base/error.h"

enum scope_manager {
    SCOPE_USER,
    SCOPE_SYSTEM,
};

/* Whether systemd manages this host's cgroups. */
bool scope_possible(void);

/* Moves the caller into a new transient scope, which systemd removes once it is empty. */
MUST_USE int scope_enter(enum scope_manager manager, struct error *err);
