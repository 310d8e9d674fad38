/* The entries of the files, as the daemon's instances: each is put as a dry run, and then for good.
 */
#include "base/str.h"
#include "cli/client.h"
#include "cli/client_config.h"
#include "cli/draft.h"
#include "cli/image.h"
#include "cli/output.h"
#include "cli/remote.h"
#include "cli/scope.h"
#include "cli/up/owner.h"
#include "cli/up/up.h"

#include <unistd.h>

static int put(const struct up *up, const struct inventory_entry *entry, bool dry_run,
               cJSON **ret_reply, struct error *err)
{
    struct client_path path = client_path("/instances/%s", entry->id);
    const cJSON *grants = dry_run ? workspaces_pending_grants(up, entry->workspace) : NULL;
    AUTO_JSON cJSON *body = cJSON_CreateObject();

    if (!json_add_str(body, "name", entry->name) ||
        !json_add_str(body, "workspace_id", entry->workspace) ||
        !json_add_str(body, "service_name", entry->service_name) ||
        !cJSON_AddItemReferenceToObject(body, "json_spec", entry->spec))
        return error_oom(err);
    /* It is judged by the grants that its workspace is about to get. */
    if (grants && !cJSON_AddItemReferenceToObject(body, "grants", (cJSON *)grants))
        return error_oom(err);
    client_path_query(&path, "values", cli_flag(up->args, "values") ? "1" : NULL);
    client_path_query(&path, "dry_run", dry_run ? "1" : NULL);
    return client_call("PUT", path, body, ret_reply, err);
}

static bool is_absent(const char *path)
{
    return path && access(path, F_OK) < 0 && errno == ENOENT;
}

/* The daemon does not look at the host's files until it launches, and a dry run launches nothing.
 */
static int check_mounted_files(const cJSON *spec, struct error *err)
{
    const char *command = json_get_str(spec, "command") ?: "";
    const cJSON *mounts = json_get(spec, "mounts");
    const cJSON *mount;

    cJSON_ArrayForEach(mount, mounts) {
        const char *source = json_get_str(mount, "source");
        const char *target = json_get_str(mount, "target") ?: source;

        if (is_absent(source))
            return error_say(err, ENOENT, "it mounts %s, which this host does not have", source);
        if (streq(source, target) && draft_mount_at(spec, command) == mount && *command == '/' &&
            is_absent(command))
            return error_say(err, ENOENT, "this host has no program %s", command);
    }
    return 0;
}

static int validate(const struct up *up, struct inventory_entry *entry, cJSON **ret_reply,
                    struct error *err)
{
    const bool has_id = entry->id;

    if (entry->fault)
        return error_say(err, EINVAL, "%s", entry->fault);
    if (identity_assign(up, entry, err) < 0)
        return error_code(err);
    if (owner_mark(entry->spec, up->name, entry->file, err) < 0 ||
        put(up, entry, true, ret_reply, err) < 0)
        return error_code(err);

    cJSON *changes = json_get(*ret_reply, "changes");
    if (!changes && (up->inventory.version >= 2 || cli_flag(up->args, "diff")))
        return error_say(err, ENOTSUP,
                         "the daemon is of an earlier release; upgrade or restart it");
    owner_drop_changes(changes);
    if (identity_check_owner(up, entry, has_id && changes && !changes->child, err) < 0 ||
        (up->dry_run && !remote_is_set() && check_mounted_files(entry->spec, err) < 0))
        return error_code(err);
    if (!up_find(up->instances, "workspace_id", entry->workspace, NULL) &&
        !up_find(up->rows, "workspace_id", entry->workspace, NULL))
        scope_check_new(entry->workspace);
    return json_to_strv(json_get(*ret_reply, "warnings"), &entry->warnings) < 0 ? error_oom(err)
                                                                                : 0;
}

/* For an instance, or NULL. An HTTP+SSE server has nothing at the instance's own URL. */
static int set_url(cJSON *row, const cJSON *instance, struct error *err)
{
    const char *url = json_get_str(instance, "url");

    if (!url || !client_config_needs_sse(json_get(instance, "json_spec")))
        return url ? draft_set_str(row, "url", url, err) : 0;

    AUTO_FREE char *stream = client_config_url(instance, true);
    return stream ? draft_set_str(row, "url", stream, err) : error_oom(err);
}

/* `reply` is that of a dry run, or NULL. */
static int add_row(struct up *up, const struct inventory_entry *entry, const char *result,
                   cJSON *reply, struct error *err)
{
    const cJSON *existing =
        entry->id ? up_find(up->instances, "instance_id", entry->id, NULL) : NULL;
    cJSON *row = up_add_row(up->rows, entry->name, entry->id, entry->workspace, result);

    if (!row || set_url(row, existing, err) < 0)
        return error_oom(err);
    if (!json_get(reply, "changes") || !cli_flag(up->args, "diff"))
        return 0;
    return json_add_bool(row, "needs_restart", json_get_bool(reply, "needs_restart")) &&
                   json_add(row, "changes", cJSON_DetachItemFromObject(reply, "changes"))
               ? 0
               : error_oom(err);
}

/* What holds for the host is said once, not for every entry. */
static void print_warnings(const struct up *up, const struct inventory_entry *entry)
{
    STRV_FOREACH(warning, &entry->warnings) {
        const struct inventory_entry *earlier = up->inventory.entries;

        while (earlier < entry && !strv_contains(&earlier->warnings, warning))
            earlier++;
        if (!strstr(warning, "on this host"))
            output_warning("%s: line %d: %s: %s", entry->shown, entry->line, entry->name, warning);
        else if (earlier == entry)
            output_warning("%s", warning);
    }
    if (entry->skipped)
        output_warning("%s: line %d: %s is skipped: %s", entry->shown, entry->line, entry->name,
                       entry->skipped);
}

int instances_check(struct up *up, struct error *err)
{
    int invalid = 0;

    for (size_t i = 0; i < up->inventory.count; i++) {
        struct inventory_entry *entry = &up->inventory.entries[i];
        AUTO_JSON cJSON *reply = NULL;
        const char *result = "skipped";

        if (!entry->skipped && validate(up, entry, &reply, err) < 0) {
            output_error("%s: line %d: %s: %s", entry->shown, entry->line, entry->name, err->text);
            result = "invalid";
            invalid++;
        } else {
            print_warnings(up, entry);
            up->free_permits = json_get_u64(reply, "free_slots", up->free_permits);
            entry->gives_way = json_get_bool(reply, "gives_way");
        }
        if (add_row(up, entry, json_get_str(reply, "result") ?: result, reply, err) < 0)
            return error_code(err);
    }
    return invalid;
}

static int apply(const struct up *up, const struct inventory_entry *entry, cJSON *row,
                 struct error *err)
{
    const char *image = json_get_str(entry->spec, "image"), *result = json_get_str(row, "result");
    AUTO_JSON cJSON *reply = NULL;

    if (!streq(result, "unchanged")) {
        output_line(stderr, "%s %s", streq(result, "created") ? "Starting" : "Updating",
                    entry->name);
        /* Only for its progress, which is the admin's to see. The PUT pulls what is missing. */
        if (image && scope_require_admin(err) == 0 &&
            image_command_pull(image, entry->workspace, true, err) < 0)
            return error_code(err);
    }
    if (put(up, entry, false, &reply, err) < 0 ||
        draft_set_str(row, "result", json_get_str(reply, "result") ?: "", err) < 0)
        return error_code(err);
    return set_url(row, reply, err);
}

int instances_apply(struct up *up, struct error *err)
{
    cJSON *row = up->rows->child;
    int failed = 0;

    for (size_t i = 0; i < up->inventory.count; i++, row = row->next) {
        const struct inventory_entry *entry = &up->inventory.entries[i];

        if (entry->skipped || apply(up, entry, row, err) == 0)
            continue;
        output_error("%s: %s", entry->name, err->text);
        failed++;
        if (draft_set_str(row, "result", "failed", err) < 0)
            return error_code(err);
    }
    return failed;
}
