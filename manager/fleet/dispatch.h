/* What dispatch.c shares with gather.c and orders.c. */
#pragma once

#include "manager/fleet/state.h"

/* Whether the caller has any role in the workspace. */
bool dispatch_may_know(const struct api_request *req, const char *workspace);

/* Whether the instance has no workspace, and `workspace`, which may be NULL, is not served here. */
bool dispatch_cannot_adopt(struct fleet *fleet, const char *instance_id, const char *workspace);

/* `up --prune` deletes what an export lacks. */
static inline bool gather_must_be_whole(const struct api_request *req)
{
    return str_after(req->route->path, "/export/");
}
