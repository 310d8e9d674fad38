/* The rows in which the steps of `up` note what they find, and how those are printed. */
#include "base/str.h"
#include "cli/diff.h"
#include "cli/output.h"
#include "cli/up/up.h"

const cJSON *up_find(const cJSON *rows, const char *key, const char *value, const char *workspace)
{
    const cJSON *row;

    cJSON_ArrayForEach(row, rows)
        if (streq(json_get_str(row, key), value) &&
            (!workspace || streq(json_get_str(row, "workspace_id"), workspace)))
            return row;
    return NULL;
}

cJSON *up_add_row(cJSON *rows, const char *name, const char *id, const char *workspace,
                  const char *result)
{
    cJSON *row = cJSON_CreateObject();

    bool ok = json_add(rows, NULL, row) && json_add_str(row, "name", name) &&
              json_add_str(row, "instance_id", id) &&
              json_add_str(row, "workspace_id", workspace) && json_add_str(row, "result", result);
    return ok ? row : NULL;
}

static int print_diff(const cJSON *rows, struct error *err)
{
    const cJSON *row;

    cJSON_ArrayForEach(row, rows) {
        const char *name = json_get_str(row, "name"), *result = json_get_str(row, "result");
        const cJSON *changes = json_get(row, "changes");
        const bool restarts = json_get_bool(row, "needs_restart");

        if (!streq(result, "created") && !streq(result, "deleted") && !restarts &&
            cJSON_GetArraySize(changes) == 0)
            continue;
        if (!json_get(row, "instance_id"))
            output_line(stdout, "%s: %s", name, result);
        else
            output_line(stdout, "instance %s of workspace %s: %s%s", name,
                        json_get_str(row, "workspace_id"), result,
                        !streq(result, "updated") ? ""
                        : restarts                ? ", with a restart"
                                                  : ", with no restart");
        if (diff_print(changes, err) < 0)
            return error_code(err);
    }
    return 0;
}

int report_print(struct up *up, struct error *err)
{
    static const struct output_column columns[] = {
        { "NAME", "name" },
        { "RESULT", "result", OUTPUT_STATE },
        { "URL", "url" },
        { 0 },
    };
    cJSON *all = up->workspace_rows, *more[] = { up->rows, up->pruned_rows };

    for (size_t i = 0; i < ARRAY_LEN(more); i++)
        while (more[i] && more[i]->child)
            cJSON_AddItemToArray(all, cJSON_DetachItemFromArray(more[i], 0));
    if (cli_flag(up->args, "diff") && !cli_flag(up->args, "json"))
        return print_diff(all, err);
    return output_list(up->args, all, columns, err);
}
