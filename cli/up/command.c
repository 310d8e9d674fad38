/* `bulkhead up`: its options, its files, and the order of its steps (up.h). */
#include "base/fd.h"
#include "base/str.h"
#include "cli/client.h"
#include "cli/destroy.h"
#include "cli/diff.h"
#include "cli/draft.h"
#include "cli/output.h"
#include "cli/scope.h"
#include "cli/up/jsonc.h"
#include "cli/up/text.h"
#include "cli/up/up.h"

#include <unistd.h>

static void up_done(struct up *up)
{
    sources_done(&up->sources);
    cJSON_Delete(up->offered);
    strv_done(&up->options.inputs);
    strv_done(&up->options.secrets);
    inventory_done(&up->inventory);
    cJSON_Delete(up->instances);
    cJSON_Delete(up->workspace_rows);
    cJSON_Delete(up->rows);
    cJSON_Delete(up->pruned_rows);
}

/* A failure is wrong usage. */
static int read_options(struct up *up, struct error *err)
{
    const struct cli_args *args = up->args;
    size_t inputs = 0, mounts = 0;

    up->name = cli_value(args, "name");
    up->dry_run = cli_flag(args, "dry-run") || cli_flag(args, "diff");
    if (streq(up->name, ""))
        return error_say(err, EINVAL, "--name is empty");
    if (cli_flag(args, "values") && !cli_flag(args, "diff"))
        return error_say(err, EINVAL, "--values goes with --diff");
    for (char **path = args->operands; *path; path++)
        if (streq(*path, "-") && cli_flag(args, "prune") && !up->name)
            return error_say(err, EINVAL, "--prune needs a file or --name, to know what it owns");

    up->workspace_rows = cJSON_CreateArray();
    up->pruned_rows = cJSON_CreateArray();
    up->offered = cJSON_CreateObject();
    up->rows = cJSON_CreateArray();
    if (!up->workspace_rows || !up->pruned_rows || !up->offered || !up->rows)
        return error_oom(err);
    up->options.offered = up->offered;
    up->options.package = cli_value(args, "package");
    up->options.remote = cli_flag(args, "remote");

    for (const char *text; (text = cli_next_value(args, "mount", &mounts));)
        if (draft_add_mount_text(up->offered, text, err) < 0)
            return error_code(err);
    for (const char *text; (text = cli_next_value(args, "input", &inputs));) {
        AUTO_FREE char *name = strndup(text, strcspn(text, "="));
        if (!strchr(text, '='))
            return error_say(err, EINVAL, "--input takes NAME=VALUE");
        if (!name || strv_env_set(&up->options.inputs, name, strchr(text, '=') + 1) < 0)
            return error_oom(err);
    }
    return 0;
}

static int ask_daemon(struct up *up, struct error *err)
{
    AUTO_JSON cJSON *secrets = NULL;
    const cJSON *secret;

    if (scope_workspace(up->args, &up->options.workspace, err) < 0 ||
        (cli_flag(up->args, "values") && scope_require_admin(err) < 0))
        return error_code(err);
    up->options.workspace = up->options.workspace ?: "default";
    if (client_list_instances(NULL, false, &up->instances, err) < 0 ||
        client_list(client_path("/secrets"), "secrets", &secrets, err) < 0)
        return error_code(err);
    cJSON_ArrayForEach(secret, secrets)
        if (streq(json_get_str(secret, "workspace_id"), up->options.workspace) &&
            strv_add(&up->options.secrets, json_get_str(secret, "name") ?: "") < 0)
            return error_oom(err);
    return 0;
}

static int read_file(struct up *up, const char *path, const char *file, struct error *err)
{
    const char *shown = streq(path, "-") ? "stdin" : path;
    AUTO_CLOSE int fd = streq(path, "-") ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                         : open(path, O_RDONLY | O_CLOEXEC);
    AUTO_WIPE char *text = NULL;
    AUTO_JSON cJSON *json = NULL;

    if (fd < 0)
        return error_set(err, errno, "open %s", shown);
    if (text_read(fd, &text, err) < 0 || jsonc_parse(text, &json, err) < 0)
        return error_wrap(err, "%s", shown);
    if (!up->instances && ask_daemon(up, err) < 0)
        return error_code(err);

    const size_t earlier = up->inventory.count;
    up->options.file = file;
    up->options.shown = shown;
    if (inventory_read(json, &up->options, &up->inventory, err) < 0)
        return error_wrap(err, "%s", shown);

    AUTO_FREE char *unread = strv_join(&up->inventory.unread, ", ");
    if (!unread)
        return error_oom(err);
    if (*unread)
        output_warning("%s: nothing here acts on %s", shown, unread);
    if (up->inventory.count == earlier && !json_get(json, "workspaces"))
        output_warning("%s lists no servers", shown);
    return 0;
}

static int make_plan(struct up *up, struct error *err)
{
    if (sources_find(up->args->operands, &up->sources, err) < 0)
        return error_code(err);
    for (size_t i = 0; i < up->sources.paths.len; i++)
        if (read_file(up, up->sources.paths.items[i], up->sources.files.items[i], err) < 0)
            return error_code(err);

    int invalid = workspaces_check(up, err);
    if (invalid > 0)
        return error_say(err, EINVAL, "%d of the workspaces %s invalid, so nothing was changed",
                         invalid, invalid == 1 ? "is" : "are");
    if (invalid == 0)
        invalid = instances_check(up, err);
    if (invalid > 0)
        return error_say(err, EINVAL, "%d of %zu entries %s invalid, so nothing was changed",
                         invalid, up->inventory.count, invalid == 1 ? "is" : "are");
    if (invalid < 0 || quotas_check(up, err) < 0)
        return error_code(err);
    return cli_flag(up->args, "prune") ? prune_find(up, err) : 0;
}

/* Returns how many servers did not start. */
static int carry_out(struct up *up, struct error *err)
{
    int failed = workspaces_apply(up, err) < 0 ? error_code(err) : instances_apply(up, err);

    if (failed > 0 && cli_flag(up->args, "prune")) {
        output_warning("nothing is pruned, since not every server started");
        cJSON_Delete(take_ptr(up->pruned_rows));
    }
    return failed == 0 ? prune_apply(up, err) : failed;
}

static int run_up(const struct cli_args *args, struct error *err)
{
    CLEANUP(up_done) struct up up = { .args = args, .free_permits = UINT64_MAX };

    if (read_options(&up, err) < 0)
        return cli_usage_error(args, "%s", err->text);
    if (make_plan(&up, err) < 0)
        return error_code(err);

    int failed = up.dry_run ? 0 : carry_out(&up, err);
    if (failed < 0 || report_print(&up, err) < 0)
        return error_code(err);
    if (cli_flag(args, "dry-run"))
        output_line(stderr, "This was a dry run: nothing was changed.");
    else if (up.dry_run && isatty(STDOUT_FILENO))
        output_line(stderr, "Nothing was changed; without --diff it is carried out.");
    return failed > 0 ? CLI_EXIT_FAILED : 0;
}

const struct cli_command command_up = {
    .name = "up",
    .operands = "PATH...",
    .summary = "Create or update the instances and workspaces that files list",
    .description =
        "Reads a client's JSON (Claude, Cursor, Gemini, VS Code, Zed, OpenCode and others), the "
        "MCP registry's server.json, "
        "or Bulkhead's own specs and workspaces; - is stdin, and a directory stands for the .json "
        "and .jsonc files below it. A 'docker run' entry becomes an image instance. If "
        "any "
        "entry is invalid nothing is changed, and an instance that already matches is left "
        "running.\n\n"
        "What the file leaves open, such as ${input:NAME}, ${env:NAME} or a bare -e NAME, is taken "
        "from --input, else from the workspace's secret of that name, else from your environment.",
    .examples = "bulkhead up ~/.config/Claude/claude_desktop_config.json\n"
                "bulkhead up --workspace acme --prune --dry-run .vscode/mcp.json\n"
                "bulkhead up --name prod --prune --diff host/\n"
                "bulkhead up --mount /srv/notes:rw --input region=eu server.json\n",
    .options =
        (const struct cli_option[]){
            { "workspace", 'w', "W", "Where the instances go (default: the token's, or default)" },
            { "dry-run", 'n', NULL, "Check everything and show what would change" },
            { "diff", 0, NULL, "As --dry-run, and show each field that would change" },
            DIFF_OPTION_VALUES,
            { "name", 0, "NAME", "Own the instances by this name, and not by the files' paths" },
            { "prune", 0, NULL, "Delete the instances that it owns and no longer lists" },
            DESTROY_OPTION_YES,
            { "remote", 0, NULL, "Also serve the entries that have a URL, with their headers" },
            { "input", 0, "NAME=VALUE", "A value that the file leaves open; repeatable" },
            { "mount", 0, "SRC[:DST][:rw]",
              "Give this host path to the entries whose arguments name it; repeatable" },
            { "package", 0, "npm|pypi|oci", "Which package of a server.json (default: the first)" },
            CLI_OPTION_JSON,
            { 0 },
        },
    .min_operands = 1,
    .max_operands = CLI_UNLIMITED,
    .run = run_up,
};
