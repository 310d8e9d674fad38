/* This host as one of a fleet (docs/fleet.md). state.h has the theory. Without
 * BULKHEAD_FLEET_DATABASE_URL nothing here does anything. */
#pragma once

#include "base/error.h"

struct manager;

/* Before the instances: finds out which workspaces are still this host's. Fails if the database
 * refuses the host, or cannot be reached at its very first start. */
MUST_USE int fleet_start(struct manager *manager, struct error *err);
void fleet_stop(struct manager *manager);

/* After them: from now on workspaces come and go. */
MUST_USE int fleet_begin_work(struct manager *manager, struct error *err);
void fleet_end_work(struct manager *manager);
