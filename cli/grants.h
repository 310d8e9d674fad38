/* The flags that `workspace set` and `run` share. */
#pragma once

#include "base/json.h"
#include "cli/cli.h"

/* Adds --egress and --host-port to a body for PUT /workspaces/{id}. A failure is wrong usage. */
MUST_USE int grants_add_network(cJSON *grants, const struct cli_args *args, struct error *err);
