/* Whether there is room for all the new instances. The daemon has judged each of them alone. */
#include "base/str.h"
#include "cli/up/up.h"

#include <inttypes.h>

static bool is_new(const cJSON *row, const char *workspace)
{
    return streq(json_get_str(row, "result"), "created") &&
           (!workspace || streq(json_get_str(row, "workspace_id"), workspace));
}

static uint64_t count_new(const struct up *up, const char *workspace)
{
    const cJSON *row;
    uint64_t count = 0;

    cJSON_ArrayForEach(row, up->rows)
        count += is_new(row, workspace);
    return count;
}

/* Those that give way to each other need only one between them. */
static uint64_t count_permits(const struct up *up, const char *workspace)
{
    const struct inventory_entry *entry = up->inventory.entries;
    uint64_t kept = 0, passed_on = 0;
    const cJSON *row;

    cJSON_ArrayForEach(row, up->rows) {
        if (is_new(row, workspace) && !streq(json_get_str(entry->spec, "type"), "remote"))
            *(entry->gives_way ? &passed_on : &kept) += 1;
        entry++;
    }
    return kept + MIN(passed_on, 1);
}

int quotas_check(const struct up *up, struct error *err)
{
    AUTO_JSON cJSON *workspaces = NULL;
    const cJSON *workspace;

    if (count_permits(up, NULL) > up->free_permits)
        return error_say(err, EDQUOT,
                         "the file adds %" PRIu64 " instances, and the daemon has room for %" PRIu64
                         ", so nothing was changed; give them an idle_timeout, so that they share "
                         "slots, or have the operator raise MAX_CONTAINERS",
                         count_permits(up, NULL), up->free_permits);
    if (workspaces_list_planned(up, &workspaces, err) < 0)
        return error_code(err);
    cJSON_ArrayForEach(workspace, workspaces) {
        const char *id = json_get_str(workspace, "id");
        uint64_t added = count_new(up, id);
        uint64_t total = json_get_u64(workspace, "instance_count", 0) + added;
        uint64_t quota = json_get_u64(workspace, "instances", UINT64_MAX);

        if (added > 0 && total > quota)
            return error_say(err, EDQUOT,
                             "workspace %s would have %" PRIu64 " instances, and may have %" PRIu64
                             ", so nothing was changed; the operator can raise that with 'bulkhead "
                             "workspace set %s "
                             "--instances N'",
                             id, total, quota, id);
        if (count_permits(up, id) > json_get_u64(workspace, "running", UINT64_MAX))
            return error_say(err, EDQUOT,
                             "workspace %s may not run so many at once, so nothing was changed; "
                             "give them an idle_timeout, or have the operator raise that with "
                             "'bulkhead workspace "
                             "set %s --running N'",
                             id, id);
    }
    return 0;
}
