/* `df`, `volume ls` and `volume rm`. */
#include "base/str.h"
#include "cli/destroy.h"
#include "cli/output.h"
#include "cli/scope.h"

static struct client_path filtered(const char *route, const char *workspace)
{
    struct client_path path = client_path("/%s", route);

    client_path_query(&path, "workspace_id", workspace);
    return path;
}

static void print_host(const cJSON *host)
{
    static const struct {
        const char *title, *field;
    } lines[] = { { "Images", "images_bytes" },
                  { "Audit log", "audit_bytes" },
                  { "Database and other", "other_bytes" },
                  { "In all", "total_bytes" } };
    char size[OUTPUT_BYTES_MAX];

    putchar('\n');
    for (size_t i = 0; i < ARRAY_LEN(lines); i++)
        printf("%-20s%s\n", lines[i].title,
               output_bytes((double)json_get_u64(host, lines[i].field, 0), size));
}

static int df(const struct cli_args *args, struct error *err)
{
    static const struct output_column workspaces[] = {
        { "WORKSPACE", "workspace_id" },
        { "INSTANCES", "files_bytes", OUTPUT_BYTES },
        { "VOLUMES", "volumes_bytes", OUTPUT_BYTES },
        { "UNUSED VOLUMES", "unused_volumes_bytes", OUTPUT_BYTES },
        { "PACKAGES", "packages_bytes", OUTPUT_BYTES },
        { "COPIES", "copies_bytes", OUTPUT_BYTES },
        { "LOGS", "logs_bytes", OUTPUT_BYTES },
        { "IN ALL", "total_bytes", OUTPUT_BYTES },
        { "DISK", "disk" },
        { 0 },
    };
    static const struct output_column instances[] = {
        { "INSTANCE", "instance_id" },
        { "WORKSPACE", "workspace_id" },
        { "FILES", "files_bytes", OUTPUT_BYTES },
        { "LOGS", "logs_bytes", OUTPUT_BYTES },
        { 0 },
    };
    const char *workspace = cli_value(args, "workspace");
    AUTO_JSON cJSON *reply = NULL;

    if (client_call("GET", filtered("storage", workspace), NULL, &reply, err) < 0)
        return error_code(err);
    if (cJSON_GetArraySize(json_get(reply, "workspaces")) == 0)
        scope_check_known(workspace);
    if (cli_flag(args, "instances"))
        return output_list(args, json_get(reply, "instances"), instances, err);
    if (cli_flag(args, "json"))
        return output_json(reply, err);
    if (output_table(json_get(reply, "workspaces"), workspaces, err) < 0)
        return error_code(err);
    if (json_get(reply, "host"))
        print_host(json_get(reply, "host"));
    return 0;
}

const struct cli_command command_df = {
    .name = "df",
    .summary = "Show what takes up the disk",
    .description =
        "Measures each workspace's files now, as du would. COPIES are the images of "
        "instances with own_files, and DISK is the most that the workspace may use. The admin also "
        "sees the images, and the sum of the state and data directories.",
    .examples = "bulkhead df\n"
                "bulkhead df --workspace acme --instances\n",
    .options =
        (const struct cli_option[]){
            CLI_OPTION_WORKSPACE,
            { "instances", 0, NULL, "List each instance instead" },
            CLI_OPTION_JSON,
            { 0 },
        },
    .run = df,
};

static int volume_ls(const struct cli_args *args, struct error *err)
{
    static const struct output_column columns[] = {
        { "VOLUME", "name" },
        { "WORKSPACE", "workspace_id" },
        { "SIZE", "size_bytes", OUTPUT_BYTES },
        { "USED BY", "instances" },
        { 0 },
    };
    const char *workspace = cli_value(args, "workspace");
    AUTO_JSON cJSON *rows = NULL;

    if (client_list(filtered("volumes", workspace), "volumes", &rows, err) < 0)
        return error_code(err);
    if (cJSON_GetArraySize(rows) == 0)
        scope_check_known(workspace);
    return output_list(args, rows, columns, err);
}

const struct cli_command command_volume_ls = {
    .name = "volume ls",
    .summary = "List the volumes, with their sizes and who uses them",
    .examples = "bulkhead volume ls --workspace acme\n",
    .options = (const struct cli_option[]){ CLI_OPTION_WORKSPACE, CLI_OPTION_JSON, { 0 } },
    .run = volume_ls,
};

static int remove_listed(const struct cli_args *args, const char *workspace, const cJSON *volume,
                         struct error *err)
{
    const char *name = args->operands[0];
    const char *user = cJSON_GetStringValue(cJSON_GetArrayItem(json_get(volume, "instances"), 0));
    char size[OUTPUT_BYTES_MAX];

    /* The daemon would refuse too, but only after the question, and not in a dry run. */
    if (user)
        return error_say(err, EBUSY,
                         "volume %s is in use by instance %s; delete that, or take the volume out "
                         "of its spec",
                         name, user);

    AUTO_FREE char *what =
        str_format("volume %s of workspace %s, with %s", name, workspace,
                   output_bytes((double)json_get_u64(volume, "size_bytes", 0), size));
    if (!what)
        return error_oom(err);
    const struct client_path path = client_path("/workspaces/%s/volumes/%s", workspace, name);
    return destroy(args, DESTROY_ASK, what, path, err) < 0 ? error_code(err) : 0;
}

static int volume_rm(const struct cli_args *args, struct error *err)
{
    AUTO_JSON cJSON *rows = NULL;
    const char *workspace, *elsewhere = NULL;
    const cJSON *row;

    if (scope_workspace(args, &workspace, err) < 0)
        return error_code(err);
    if (client_list(filtered("volumes", workspace), "volumes", &rows, err) < 0)
        return error_code(err);
    workspace = workspace ?: "default";
    cJSON_ArrayForEach(row, rows) {
        if (!streq(json_get_str(row, "name"), args->operands[0]))
            continue;
        if (streq(json_get_str(row, "workspace_id"), workspace))
            return remove_listed(args, workspace, row, err);
        elsewhere = json_get_str(row, "workspace_id");
    }
    if (elsewhere)
        return error_say(err, ENOENT, "workspace %s has a volume %s; name it with --workspace",
                         elsewhere, args->operands[0]);
    scope_check_known(workspace);
    return error_say(err, ENOENT, "workspace %s has no volume %s; `bulkhead volume ls` lists them",
                     workspace, args->operands[0]);
}

const struct cli_command command_volume_rm = {
    .name = "volume rm",
    .operands = "NAME",
    .summary = "Delete a volume that no instance uses",
    .description = "A volume is in use while the spec of an instance names it, even a stopped one.",
    .examples = "bulkhead volume rm --workspace acme --dry-run notes\n",
    .options = (const struct cli_option[]){ CLI_OPTION_WORKSPACE, DESTROY_OPTIONS, { 0 } },
    .min_operands = 1,
    .max_operands = 1,
    .run = volume_rm,
};
