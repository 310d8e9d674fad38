#include "manager/routes/usage.h"

#include "base/fd.h"
#include "base/str.h"
#include "base/units.h"
#include "manager/instance/copy.h"
#include "manager/tenant/workspace.h"
#include "runtime/files.h"
#include "runtime/image/catalog.h"
#include "runtime/sandbox_config.h"

#define SURVEY_MAX_BYTES (64 * MIB)

static const char *const kind_names[USAGE_KINDS] = {
    [USAGE_FILES] = "files_bytes",
    [USAGE_VOLUMES] = "volumes_bytes",
    [USAGE_UNUSED_VOLUMES] = "unused_volumes_bytes",
    [USAGE_PACKAGES] = "packages_bytes",
    [USAGE_COPIES] = "copies_bytes",
    [USAGE_LOGS] = "logs_bytes",
};

static void free_sizes(UNUSED const char *key, void *sizes, UNUSED void *arg)
{
    free(sizes);
}

void usage_done(struct usage *usage)
{
    map_each(&usage->workspaces, free_sizes, NULL);
    map_each(&usage->instances, free_sizes, NULL);
    map_done(&usage->workspaces);
    map_done(&usage->instances);
    map_done(&usage->copies);
    map_done(&usage->users_by_volume);
    cJSON_Delete(usage->users);
    cJSON_Delete(usage->volumes);
}

static int add_sizes(struct map *map, const char *key)
{
    uint64_t *sizes = calloc(USAGE_KINDS, sizeof *sizes);

    if (sizes && map_put(map, key, sizes) == 0)
        return 0;
    free(sizes);
    return -ENOMEM;
}

int usage_want(struct usage *usage, const struct workspace *workspace)
{
    return add_sizes(&usage->workspaces, MAP_KEY(workspace->slot));
}

static int note_instance(struct usage *usage, const struct instance *instance)
{
    char path[FILES_PATH_SIZE];

    for (size_t i = 0; i < instance->spec.volumes.len; i++) {
        files_volume_path(instance->workspace->slot, instance->spec.volumes.items[i].source, path);
        cJSON *users = map_get(&usage->users_by_volume, path);

        if (!users && (!json_add(usage->users, NULL, users = cJSON_CreateArray()) ||
                       map_put(&usage->users_by_volume, path, users) < 0))
            return -ENOMEM;
        if (!json_add_str(users, NULL, instance->id))
            return -ENOMEM;
    }
    return add_sizes(&usage->instances, instance->key);
}

/* Returns the volume's kind, or -ENOMEM. */
static int list_volume(struct usage *usage, const struct workspace *workspace, const char *name,
                       uint64_t bytes)
{
    char path[FILES_PATH_SIZE];
    const cJSON *users =
        map_get(&usage->users_by_volume, files_volume_path(workspace->slot, name, path));
    cJSON *row = cJSON_CreateObject();

    bool ok =
        json_add(usage->volumes, NULL, row) && json_add_str(row, "workspace_id", workspace->id) &&
        json_add_str(row, "name", name) && json_add_u64(row, "size_bytes", bytes) &&
        json_add(row, "instances", users ? cJSON_Duplicate(users, true) : cJSON_CreateArray());
    return !ok ? -ENOMEM : users ? USAGE_VOLUMES : USAGE_UNUSED_VOLUMES;
}

/* What a workspace has below one of the top directories. `name` is NULL for all of it. */
static int kind_of(struct usage *usage, const struct workspace *workspace, const char *top,
                   const char *name, uint64_t bytes)
{
    if (streq(top, FILES_LOGS_DIR))
        return USAGE_LOGS;
    if (streq(top, FILES_COPIES_DIR))
        return USAGE_COPIES;
    if (streq(top, FILES_PACKAGES_DIR) || (name && str_after(name, SANDBOX_OWN_VOLUME_PREFIX)))
        return USAGE_PACKAGES;
    if (streq(top, FILES_VOLUMES_DIR) && name && sandbox_volume_name_is_valid(name))
        return list_volume(usage, workspace, name, bytes);
    return USAGE_FILES;
}

static int add_record(struct usage *usage, char *record)
{
    const uint64_t bytes = strtoull(record, &record, 10);
    char *name = record + strspn(record, " ");
    const char *top = strsep(&name, "/");
    char *second = strsep(&name, "/");
    const struct workspace *workspace = NULL;
    const struct instance *instance = NULL;
    const char *key = streq(top, FILES_SANDBOXES_DIR) ? name : NULL;
    struct error ignored;
    uint64_t slot;

    if (second && streq(top, FILES_LOGS_DIR)) {
        instance = instance_find_key(usage->manager, key = strsep(&second, "."));
    } else if (second && parse_uint(second, 0, UINT32_MAX, &slot, &ignored) == 0) {
        workspace = workspace_find_slot(usage->manager, (uint32_t)slot);
        instance = map_get(&usage->copies, MAP_KEY(slot));
    }
    if (instance)
        workspace = instance->workspace;
    /* All that a copy has is its parent's, and its volumes are not the workspace's. */
    if (instance && instance->parent) {
        key = instance->parent->key;
        name = NULL;
    }

    usage->total_bytes += bytes;
    uint64_t *sizes = workspace ? map_get(&usage->workspaces, MAP_KEY(workspace->slot)) : NULL;
    if (!sizes) {
        *(streq(top, CATALOG_DIR) ? &usage->images_bytes
          : streq(top, "audit")   ? &usage->audit_bytes
                                  : &usage->other_bytes) += bytes;
        return 0;
    }

    int kind = kind_of(usage, workspace, top, name, bytes);
    if (kind < 0)
        return kind;
    sizes[kind] += bytes;
    if (key && (sizes = map_get(&usage->instances, key)))
        sizes[kind] += bytes;
    return 0;
}

int usage_read(struct usage *usage, int survey_fd, struct error *err)
{
    AUTO_FREE char *text = NULL;

    ssize_t length = fd_read_text(survey_fd, SURVEY_MAX_BYTES, &text, err);
    if (length < 0)
        return error_wrap(err, "read the sizes");
    if (!(usage->users = cJSON_CreateArray()) || !(usage->volumes = cJSON_CreateArray()))
        return error_oom(err);

    for (struct instance *i = NULL; (i = instance_next(usage->manager, i));)
        if (map_get(&usage->workspaces, MAP_KEY(i->workspace->slot)) && note_instance(usage, i) < 0)
            return error_oom(err);
    for (struct instance *copy = NULL; (copy = copy_next(usage->manager, NULL, copy));)
        if (map_put(&usage->copies, MAP_KEY(instance_home(copy)->slot), copy) < 0)
            return error_oom(err);
    for (char *record = text, *next; record < text + length; record = next) {
        next = record + strlen(record) + 1;
        if (add_record(usage, record) < 0)
            return error_oom(err);
    }
    return 0;
}

static bool add_workspace(cJSON *rows, const struct workspace *workspace, const uint64_t *sizes)
{
    const uint64_t limit = workspace->grants.disk_bytes;
    cJSON *row = cJSON_CreateObject();
    char text[UNITS_TEXT_SIZE];
    uint64_t total = 0;

    bool ok = json_add(rows, NULL, row) && json_add_str(row, "workspace_id", workspace->id);
    for (size_t kind = 0; ok && kind < USAGE_KINDS; kind++) {
        ok = json_add_u64(row, kind_names[kind], sizes[kind]);
        total += sizes[kind];
    }
    return ok && json_add_u64(row, "total_bytes", total) &&
           json_add_str(row, "disk", limit ? format_bytes(limit, text) : NULL);
}

static bool add_instance(cJSON *rows, const struct instance *instance, const uint64_t *sizes)
{
    cJSON *row = cJSON_CreateObject();

    return json_add(rows, NULL, row) && json_add_str(row, "instance_id", instance->id) &&
           json_add_str(row, "workspace_id", instance->workspace->id) &&
           json_add_u64(row, kind_names[USAGE_FILES], sizes[USAGE_FILES]) &&
           json_add_u64(row, kind_names[USAGE_LOGS], sizes[USAGE_LOGS]);
}

static bool add_host(cJSON *json, const struct usage *usage)
{
    cJSON *host = cJSON_AddObjectToObject(json, "host");

    return json_add_u64(host, "images_bytes", usage->images_bytes) &&
           json_add_u64(host, "audit_bytes", usage->audit_bytes) &&
           json_add_u64(host, "other_bytes", usage->other_bytes) &&
           json_add_u64(host, "total_bytes", usage->total_bytes);
}

cJSON *usage_to_json(const struct usage *usage, bool with_host)
{
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    cJSON *workspaces = cJSON_AddArrayToObject(json, "workspaces");
    cJSON *instances = cJSON_AddArrayToObject(json, "instances");
    bool ok = workspaces && instances && (!with_host || add_host(json, usage));
    const uint64_t *sizes;

    for (struct workspace *w = NULL; ok && (w = workspace_next(usage->manager, w));)
        if ((sizes = map_get(&usage->workspaces, MAP_KEY(w->slot))))
            ok = add_workspace(workspaces, w, sizes);
    for (struct instance *i = NULL; ok && (i = instance_next(usage->manager, i));)
        if ((sizes = map_get(&usage->instances, i->key)))
            ok = add_instance(instances, i, sizes);
    return ok ? take_ptr(json) : NULL;
}
