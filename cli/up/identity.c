/* Which instance an entry stands for, and whether it may have that one. */
#include "base/slug.h"
#include "base/str.h"
#include "cli/up/owner.h"
#include "cli/up/up.h"

#include <inttypes.h>
#include <stdio.h>

#define SLUG_SIZE 56

/* FNV-1a: for a name that has nothing to make a slug from. */
static void slug_or_hash(const char *text, char slug[SLUG_SIZE])
{
    uint32_t hash = 2166136261U;

    slug_write(text, slug, SLUG_SIZE);
    for (const char *at = text; *at; at++)
        hash = (hash ^ (unsigned char)*at) * 16777619U;
    if (!*slug)
        snprintf(slug, SLUG_SIZE, "%08" PRIx32, hash);
}

static bool is_foreign(const cJSON *rows, const char *id, const char *workspace)
{
    const cJSON *row = up_find(rows, "instance_id", id, NULL);

    return row && !streq(json_get_str(row, "workspace_id"), workspace);
}

/* Any tenant may have taken the id. Later runs find the instance by its name, whichever it gets. */
static int avoid_foreign_ids(const struct up *up, struct inventory_entry *entry, struct error *err)
{
    AUTO_FREE char *stem = entry->id ? strdup(entry->id) : NULL;

    for (unsigned n = 2; stem && entry->id; n++) {
        if (!is_foreign(up->instances, entry->id, entry->workspace) &&
            !is_foreign(up->rows, entry->id, entry->workspace))
            return 0;
        free(entry->id);
        entry->id = str_format("%s.%u", stem, n);
    }
    return error_oom(err);
}

/* Ids are unique across workspaces, so outside the default one they start with its name. */
static int identify(const struct up *up, struct inventory_entry *entry, struct error *err)
{
    const char *flag = cli_value(up->args, "workspace");

    if (flag && entry->workspace && !streq(flag, entry->workspace))
        return error_say(err, EINVAL, "its workspace_id is %s, and --workspace says %s",
                         entry->workspace, flag);
    if (!entry->workspace && str_set(&entry->workspace, up->options.workspace) < 0)
        return error_oom(err);
    if (entry->id)
        return 0;

    const cJSON *namesake = up_find(up->instances, "name", entry->name, entry->workspace);
    char workspace[SLUG_SIZE], name[SLUG_SIZE];
    slug_or_hash(entry->workspace, workspace);
    slug_or_hash(entry->name, name);
    if (namesake)
        entry->id = strdup(json_get_str(namesake, "instance_id") ?: "");
    else if (streq(entry->workspace, "default") && !streq(name, "health") &&
             !streq(name, "validate"))
        entry->id = strdup(name);
    else
        entry->id = str_format("%s.%s", workspace, name);
    return avoid_foreign_ids(up, entry, err);
}

static int check_claim(const struct up *up, struct inventory_entry *entry, struct error *err)
{
    const cJSON *earlier = up_find(up->rows, "instance_id", entry->id, NULL);
    const cJSON *existing = up_find(up->instances, "instance_id", entry->id, NULL);

    if (!earlier)
        earlier = up_find(up->rows, "name", entry->name, entry->workspace);
    if (earlier && !streq(json_get_str(earlier, "result"), "skipped"))
        return error_say(err, EEXIST, "it would get the same URL as \"%s\"; rename one of them",
                         json_get_str(earlier, "name"));
    if (existing && !streq(json_get_str(existing, "workspace_id"), entry->workspace))
        return error_say(err, EEXIST, "its id %s is taken in workspace %s; rename it", entry->id,
                         json_get_str(existing, "workspace_id"));
    return 0;
}

int identity_assign(const struct up *up, struct inventory_entry *entry, struct error *err)
{
    return identify(up, entry, err) < 0 ? error_code(err) : check_claim(up, entry, err);
}

/* An instance that `up` did not make is taken over only if that changes nothing else. */
int identity_check_owner(const struct up *up, struct inventory_entry *entry, bool is_same,
                         struct error *err)
{
    const cJSON *existing = up_find(up->instances, "instance_id", entry->id, NULL);
    const char *name = owner_name(existing), *file = owner_file(existing);
    int r = 0;

    if (!existing)
        return 0;
    if (!name && !file && !is_same)
        return error_say(err, EEXIST,
                         "the instance %s was not made by 'up'; rename this entry, make it what "
                         "'bulkhead export' prints, or delete that with 'bulkhead rm %s'",
                         entry->id, entry->id);
    if (!name && !file)
        r = strv_add(&entry->warnings, "it takes over the instance that was not made by 'up'");
    else if (name && !streq(name, up->name))
        r = strv_addf(&entry->warnings, "it replaces the instance made with --name %s", name);
    else if (!name && (up->name || !streq(file, entry->file)))
        r = strv_addf(&entry->warnings, "it replaces the instance made from %s", file);
    return r < 0 ? error_oom(err) : 0;
}
