/* Says whose the files in a survey (runtime/disk_survey.h) are. */
#pragma once

#include "base/json.h"
#include "base/map.h"

struct manager;
struct workspace;

enum usage_kind {
    USAGE_FILES,
    USAGE_VOLUMES,
    USAGE_UNUSED_VOLUMES,
    USAGE_PACKAGES,
    USAGE_COPIES,
    USAGE_LOGS,
    USAGE_KINDS,
};

/* Start from { .manager = ... }. It is good until control returns to the loop. */
struct usage {
    struct manager *manager;
    uint64_t images_bytes, audit_bytes, other_bytes, total_bytes;
    cJSON *volumes; /* those of the workspaces that were wanted, as the API lists them */

    /* Private. */
    struct map workspaces, instances; /* by slot and by key, to arrays of USAGE_KINDS sizes */
    struct map copies;                /* by the slot of their home */
    cJSON *users;
    struct map users_by_volume;
};

void usage_done(struct usage *usage);

/* Only a workspace that was wanted has files; those of any other count as other_bytes. */
MUST_USE int usage_want(struct usage *usage, const struct workspace *workspace);
MUST_USE int usage_read(struct usage *usage, int survey_fd, struct error *err);

/* The body of GET /storage, or NULL for want of memory. */
cJSON *usage_to_json(const struct usage *usage, bool with_host);
