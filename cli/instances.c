/* The commands that are one request each on /instances: ps, inspect, stop, start, restart, update
 * and rm. */
#include "base/str.h"
#include "cli/client.h"
#include "cli/destroy.h"
#include "cli/output.h"
#include "cli/revisions.h"

static const struct cli_option workspace_only[] = { CLI_OPTION_WORKSPACE, { 0 } };

static int ps(const struct cli_args *args, struct error *err)
{
    static const struct output_column columns[] = {
        { "NAME", "name" },
        { "WORKSPACE", "workspace_id" },
        { "STATE", "state", OUTPUT_STATE },
        { "RESTARTS", "restarts" },
        { "AGE", "created_at", OUTPUT_AGE },
        { "URL", "url" },
        { 0 },
    };
    AUTO_JSON cJSON *rows = NULL;
    const cJSON *row;

    if (client_list_instances(cli_value(args, "workspace"), false, &rows, err) < 0)
        return error_code(err);
    if (!cli_flag(args, "quiet") || cli_flag(args, "json"))
        return output_list(args, rows, columns, err);
    cJSON_ArrayForEach(row, rows)
        output_line(stdout, "%s", json_get_str(row, "instance_id"));
    return 0;
}

const struct cli_command command_ps = {
    .name = "ps",
    .summary = "List the instances",
    .description =
        "Other commands take an instance's name, its slug, or its id, which ends its URL.",
    .examples = "bulkhead ps\n"
                "bulkhead ps --workspace acme --json\n",
    .options =
        (const struct cli_option[]){
            { "workspace", 'w', "W", "Only this workspace's" },
            { "quiet", 'q', NULL, "Print only their ids" },
            CLI_OPTION_JSON,
            { 0 },
        },
    .run = ps,
};

static int inspect(const struct cli_args *args, struct error *err)
{
    AUTO_JSON cJSON *found = NULL;
    AUTO_JSON cJSON *instance = NULL;

    if (client_find_operand(args, &found, err) < 0 ||
        client_call("GET", client_path("/instances/%s?usage=1", json_get_str(found, "instance_id")),
                    NULL, &instance, err) < 0)
        return error_code(err);
    return output_json(instance, err);
}

const struct cli_command command_inspect = {
    .name = "inspect",
    .operands = "INSTANCE",
    .summary = "Show all about an instance",
    .description = "Prints its spec, state, last error, use and limits as JSON, and names the "
                   "limits that this host does not enforce. Variables are shown without values.",
    .examples = "bulkhead inspect notes\n",
    .options =
        (const struct cli_option[]){
            CLI_OPTION_WORKSPACE,
            { "json", 0, NULL, "Print JSON, as it does anyway" },
            { 0 },
        },
    .min_operands = 1,
    .max_operands = 1,
    .run = inspect,
};

static int delete_instance(const struct cli_args *args, const cJSON *instance, struct error *err)
{
    AUTO_FREE char *what =
        str_format("instance %s of workspace %s, with its files and its log",
                   json_get_str(instance, "name"), json_get_str(instance, "workspace_id"));

    if (!what)
        return error_oom(err);
    return destroy(args, DESTROY_SILENT, what,
                   client_path("/instances/%s", json_get_str(instance, "instance_id")), err);
}

static int act_on(const struct cli_args *args, const char *name, const char *action,
                  struct error *err)
{
    AUTO_JSON cJSON *instance = NULL;
    AUTO_JSON cJSON *reply = NULL;
    if (client_find_instance(name, cli_value(args, "workspace"), &instance, err) < 0)
        return error_code(err);

    const char *id = json_get_str(instance, "instance_id");
    int r =
        action ? client_call("POST", client_path("/instances/%s/%s", id, action), NULL, &reply, err)
               : delete_instance(args, instance, err);
    if (r >= 0 && streq(action, "update"))
        revisions_tell(instance, reply);
    return r < 0 ? error_wrap(err, "%s", name) : 0;
}

/* One that fails does not hold up the others. A NULL action deletes. */
static int act_on_each(const struct cli_args *args, const char *action, struct error *err)
{
    int status = 0;

    for (char **name = args->operands; *name; name++) {
        if (act_on(args, *name, action, err) == 0) {
            output_line(stdout, "%s", *name);
        } else {
            output_error("%s", err->text);
            status = CLI_EXIT_FAILED;
        }
    }
    return status;
}

static int stop(const struct cli_args *args, struct error *err)
{
    return act_on_each(args, "stop", err);
}

const struct cli_command command_stop = {
    .name = "stop",
    .operands = "INSTANCE...",
    .summary = "Take instances out of service",
    .description = "Calls in flight may finish. Files, sessions and the spec stay, and nothing but "
                   "`start` or `restart` starts them again.",
    .examples = "bulkhead stop notes\n",
    .options = workspace_only,
    .min_operands = 1,
    .max_operands = CLI_UNLIMITED,
    .run = stop,
};

static int start(const struct cli_args *args, struct error *err)
{
    return act_on_each(args, "start", err);
}

const struct cli_command command_start = {
    .name = "start",
    .operands = "INSTANCE...",
    .summary = "Start instances that are stopped",
    .description = "Returns when they answer.",
    .examples = "bulkhead start notes\n",
    .options = workspace_only,
    .min_operands = 1,
    .max_operands = CLI_UNLIMITED,
    .run = start,
};

static int restart(const struct cli_args *args, struct error *err)
{
    return act_on_each(args, "restart", err);
}

const struct cli_command command_restart = {
    .name = "restart",
    .operands = "INSTANCE...",
    .summary = "Restart instances",
    .description = "Returns when they answer again. Files, sessions and versions stay; secrets are "
                   "read afresh. Calls in flight finish first, and new ones wait.",
    .examples = "bulkhead restart notes\n",
    .options = workspace_only,
    .min_operands = 1,
    .max_operands = CLI_UNLIMITED,
    .run = restart,
};

static int update(const struct cli_args *args, struct error *err)
{
    if (cli_flag(args, "check"))
        return revisions_check(args, err);
    if (cli_flag(args, "json"))
        return cli_usage_error(args, "--json goes with --check");
    if (!args->operands[0])
        return cli_usage_error(args, "name an instance, or use --check");
    return act_on_each(args, "update", err);
}

const struct cli_command command_update = {
    .name = "update",
    .operands = "[INSTANCE...]",
    .summary = "Move instances to the newest image or package",
    .description = "An instance stays on the image and the package version that it was created "
                   "with. This looks its tag or version up again, and switches over without "
                   "failing a call. If the new version does not start, the old one goes on.",
    .examples = "bulkhead update notes\n"
                "bulkhead update --check\n"
                "bulkhead update $(bulkhead ps -q)\n",
    .options =
        (const struct cli_option[]){
            { "check", 0, NULL, "Only show what would change, by default for all instances" },
            CLI_OPTION_WORKSPACE,
            CLI_OPTION_JSON,
            { 0 },
        },
    .max_operands = CLI_UNLIMITED,
    .run = update,
};

static int rm(const struct cli_args *args, struct error *err)
{
    return act_on_each(args, NULL, err);
}

const struct cli_command command_rm = {
    .name = "rm",
    .operands = "INSTANCE...",
    .summary = "Stop and delete instances",
    .description = "Their files and logs go with them. Volumes stay.",
    .examples = "bulkhead rm notes\n",
    .options = (const struct cli_option[]){ CLI_OPTION_WORKSPACE, DESTROY_OPTIONS, { 0 } },
    .min_operands = 1,
    .max_operands = CLI_UNLIMITED,
    .run = rm,
};
