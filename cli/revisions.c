/* What an instance ran and could run: history, rollback and update --check. */
#include "cli/revisions.h"

#include "base/str.h"
#include "base/units.h"
#include "cli/client.h"
#include "cli/diff.h"
#include "cli/output.h"

#include <inttypes.h>

#define SHORT_DIGEST_LENGTH (sizeof "sha256:" - 1 + 12)

/* Its package, or else the start of its image's digest. */
static bool add_short_version(cJSON *row, const char *key, const cJSON *version)
{
    const char *digest = json_get_str(version, "image_digest");
    AUTO_FREE char *start = digest ? strndup(digest, SHORT_DIGEST_LENGTH) : NULL;

    return json_add_str(row, key, json_get_str(version, "package") ?: start);
}

static int print_changes(const cJSON *rows, struct error *err)
{
    const cJSON *row;

    cJSON_ArrayForEach(row, rows) {
        if (cJSON_GetArraySize(json_get(row, "changes")) > 0)
            output_line(stdout, "\nrevision %" PRIu64, json_get_u64(row, "revision", 0));
        if (diff_print(json_get(row, "changes"), err) < 0)
            return error_code(err);
    }
    return 0;
}

static int history(const struct cli_args *args, struct error *err)
{
    static const struct output_column columns[] = {
        { "REVISION", "revision" }, { "AGE", "created_at", OUTPUT_AGE },
        { "IMAGE", "image" },       { "VERSION", "version" },
        { "CHANGED", "changed" },   { 0 },
    };
    AUTO_JSON cJSON *instance = NULL;
    AUTO_JSON cJSON *rows = NULL;
    cJSON *row;

    if (client_find_operand(args, &instance, err) < 0)
        return error_code(err);

    struct client_path path =
        client_path("/instances/%s/history", json_get_str(instance, "instance_id"));
    client_path_query(&path, "values", cli_flag(args, "values") ? "1" : NULL);
    if (client_list(path, "revisions", &rows, err) < 0)
        return error_code(err);
    cJSON_ArrayForEach(row, rows)
        if (!cli_flag(args, "json") && !add_short_version(row, "version", row))
            return error_oom(err);
    if (output_list(args, rows, columns, err) < 0)
        return error_code(err);
    return cli_flag(args, "values") && !cli_flag(args, "json") ? print_changes(rows, err) : 0;
}

const struct cli_command command_history = {
    .name = "history",
    .operands = "INSTANCE",
    .summary = "List an instance's last revisions",
    .description = "The present one comes first. Each change of its spec, image or package makes "
                   "one, and the last three are kept. --values adds each change, field by field.",
    .examples = "bulkhead history notes\n",
    .options =
        (const struct cli_option[]){
            DIFF_OPTION_VALUES, CLI_OPTION_WORKSPACE, CLI_OPTION_JSON, { 0 } },
    .min_operands = 1,
    .max_operands = 1,
    .run = history,
};

void revisions_tell(const cJSON *before, const cJSON *after)
{
    const char *version = json_get_str(after, "package") ?: json_get_str(after, "image_digest");
    const char *name = json_get_str(before, "name");
    const uint64_t revision = json_get_u64(after, "revision", 0);

    if (revision != json_get_u64(before, "revision", 0))
        output_line(stderr, "%s is now on %s%srevision %" PRIu64, name, version ?: "",
                    version ? ", as " : "", revision);
    else if (version)
        output_line(stderr, "%s stays on %s", name, version);
}

static int rollback(const struct cli_args *args, struct error *err)
{
    AUTO_JSON cJSON *body = cJSON_CreateObject();
    AUTO_JSON cJSON *instance = NULL;
    AUTO_JSON cJSON *reply = NULL;
    uint64_t revision;

    if (args->operands[1] && parse_uint(args->operands[1], 1, UINT32_MAX, &revision, err) < 0)
        return cli_usage_error(args, "REVISION is a number from `bulkhead history`");
    if (!body || (args->operands[1] && !json_add_u64(body, "revision", revision)))
        return error_oom(err);
    if (client_find_operand(args, &instance, err) < 0 ||
        client_call("POST",
                    client_path("/instances/%s/rollback", json_get_str(instance, "instance_id")),
                    body, &reply, err) < 0)
        return error_code(err);
    revisions_tell(instance, reply);
    output_line(stdout, "%s", args->operands[0]);
    return 0;
}

const struct cli_command command_rollback = {
    .name = "rollback",
    .operands = "INSTANCE [REVISION]",
    .summary = "Go back to an earlier spec, image and package",
    .description = "By default to the revision before the present one. It needs no registry, and "
                   "makes a new revision. Files and secrets stay as they are.",
    .examples = "bulkhead rollback notes\n"
                "bulkhead rollback notes 4\n",
    .options = (const struct cli_option[]){ CLI_OPTION_WORKSPACE, { 0 } },
    .min_operands = 1,
    .max_operands = 2,
    .run = rollback,
};

static bool add_columns(cJSON *row)
{
    cJSON *names = cJSON_AddArrayToObject(row, "withheld_names");
    const cJSON *pin;
    bool ok = names;

    cJSON_ArrayForEach(pin, json_get(row, "withheld")) {
        AUTO_FREE char *name =
            str_format("%s (%s)", json_get_str(pin, "tool"), json_get_str(pin, "state"));
        ok = ok && name && json_add_str(names, NULL, name);
    }
    return ok && add_short_version(row, "from", json_get(row, "current")) &&
           add_short_version(row, "to", json_get(row, "latest")) &&
           json_add_str(row, "verdict",
                        json_get(row, "trial_error")             ? "fails its trial"
                        : json_get_bool(row, "update_available") ? "available"
                                                                 : "none");
}

static int check_one(const struct cli_args *args, const cJSON *instance, cJSON *rows,
                     struct error *err)
{
    const char *name = json_get_str(instance, "name");
    AUTO_JSON cJSON *row = NULL;

    if (client_call("POST",
                    client_path("/instances/%s/check", json_get_str(instance, "instance_id")), NULL,
                    &row, err) < 0)
        return error_wrap(err, "%s", name);
    if (!cli_flag(args, "json") && json_get(row, "trial_error"))
        output_warning("%s: %s", name, json_get_str(row, "trial_error"));
    if ((!cli_flag(args, "json") && !add_columns(row)) || !json_add(rows, NULL, take_ptr(row)))
        return error_oom(err);
    return 0;
}

static int find_named(const struct cli_args *args, cJSON **ret_instances, struct error *err)
{
    AUTO_JSON cJSON *instances = cJSON_CreateArray();

    for (char **name = args->operands; *name; name++) {
        cJSON *instance = NULL;

        if (client_find_instance(*name, cli_value(args, "workspace"), &instance, err) < 0)
            return error_code(err);
        if (!json_add(instances, NULL, instance))
            return error_oom(err);
    }
    *ret_instances = take_ptr(instances);
    return 0;
}

int revisions_check(const struct cli_args *args, struct error *err)
{
    static const struct output_column columns[] = {
        { "NAME", "name" },
        { "WORKSPACE", "workspace_id" },
        { "CURRENT", "from" },
        { "LATEST", "to" },
        { "UPDATE", "verdict" },
        { "PINS WOULD WITHHOLD", "withheld_names" },
        { 0 },
    };
    AUTO_JSON cJSON *instances = NULL;
    AUTO_JSON cJSON *rows = cJSON_CreateArray();
    const cJSON *instance;
    int status = 0;

    if ((args->operands[0]
             ? find_named(args, &instances, err)
             : client_list_instances(cli_value(args, "workspace"), false, &instances, err)) < 0)
        return error_code(err);
    /* One that fails does not hold up the others. */
    cJSON_ArrayForEach(instance, instances) {
        if (check_one(args, instance, rows, err) < 0) {
            output_error("%s", err->text);
            status = CLI_EXIT_FAILED;
        }
    }
    return output_list(args, rows, columns, err) < 0 ? error_code(err) : status;
}
