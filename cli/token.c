#include "base/buf.h"
#include "base/str.h"
#include "cli/client.h"
#include "cli/destroy.h"
#include "cli/draft.h"
#include "cli/output.h"
#include "cli/scope.h"

/* A token names ids. An instance that is yet to be made can only be named by its id. */
static int add_instance(cJSON *body, const char *name, const char *workspace, struct error *err)
{
    AUTO_JSON cJSON *instance = NULL;

    int r = client_find_instance(name, workspace, &instance, err);
    if (r < 0 && r != -ENOENT)
        return r;
    if (!json_add_str(draft_array(body, "instances"), NULL,
                      json_get_str(instance, "instance_id") ?: name))
        return error_oom(err);
    return 0;
}

static int token_create(const struct cli_args *args, struct error *err)
{
    const char *workspace = NULL;
    const char *role = cli_value(args, "role");
    AUTO_JSON cJSON *body = cJSON_CreateObject();
    AUTO_JSON cJSON *reply = NULL;
    size_t position = 0;

    /* A person's token needs no workspace, so none is assumed for it. */
    if (cli_value(args, "user"))
        workspace = cli_value(args, "workspace");
    else if (scope_workspace(args, &workspace, err) < 0)
        return error_code(err);
    if (!workspace && !cli_value(args, "user"))
        return cli_usage_error(args, "token create needs --workspace or --user");
    if (role && !streq(role, "call") && !streq(role, "manage"))
        return cli_usage_error(args, "--role is call or manage, not '%s'", role);
    if (!json_add_str(body, "workspace_id", workspace) || !json_add_str(body, "role", role) ||
        !json_add_str(body, "name", cli_value(args, "name")) ||
        !json_add_str(body, "user", cli_value(args, "user")) ||
        !json_add_str(body, "expires_in", cli_value(args, "expires")))
        return error_oom(err);
    scope_check_new(workspace);
    for (const char *name; (name = cli_next_value(args, "instance", &position));)
        if (add_instance(body, name, workspace, err) < 0)
            return error_code(err);

    if (client_call("POST", client_path("/tokens"), body, &reply, err) < 0)
        return error_code(err);
    output_reply_warnings(reply, NULL);
    if (cli_flag(args, "json"))
        return output_json(reply, err);
    output_line(stdout, "%s", json_get_str(reply, "token"));
    return 0;
}

const struct cli_command command_token_create = {
    .name = "token create",
    .summary = "Make a token for a workspace or a person",
    .description =
        "Prints the token alone. Only its hash is kept, so it cannot be shown again. A person's "
        "token with no workspace sees those that have them as a member or a manager.",
    .examples = "bulkhead token create --workspace acme --role manage\n"
                "bulkhead token create --workspace acme --instance notes --name laptop\n"
                "bulkhead token create --user dev@example.com --expires 90d\n",
    .options =
        (const struct cli_option[]){
            { "workspace", 'w', "W", "The workspace that it sees" },
            { "user", 0, "NAME", "The person whose token it is" },
            { "expires", 0, "TIME", "How long it lasts, as 90d or 12h; by default for ever" },
            { "instance", 'i', "INSTANCE", "See only this instance; repeatable" },
            { "role", 0, "call|manage",
              "call (the default) allows /mcp/ alone; manage adds the API" },
            { "name", 0, "NAME", "What the audit log calls it" },
            { "json", 0, NULL, "Print its id and the rest as well" },
            { 0 },
        },
    .run = token_create,
};

static int list_tokens(const char *workspace, cJSON **ret_rows, struct error *err)
{
    struct client_path path = client_path("/tokens");

    client_path_query(&path, "workspace_id", workspace);
    if (client_list(path, "tokens", ret_rows, err) < 0)
        return error_code(err);
    if (cJSON_GetArraySize(*ret_rows) == 0)
        scope_check_known(workspace);
    return 0;
}

static int token_ls(const struct cli_args *args, struct error *err)
{
    static const struct output_column columns[] = {
        { "ID", "id" },
        { "NAME", "name" },
        { "WORKSPACE", "workspace_id" },
        { "ROLE", "role" },
        { "AGE", "created_at", OUTPUT_AGE },
        { "INSTANCES", "instances" },
        { "USER", "user" },
        { "MADE BY", "created_by" },
        { "LAST USED", "last_used_at", OUTPUT_AGE },
        { "EXPIRES", "expires_at" },
        { 0 },
    };
    AUTO_JSON cJSON *rows = NULL;

    if (list_tokens(cli_value(args, "workspace"), &rows, err) < 0)
        return error_code(err);
    return output_list(args, rows, columns, err);
}

const struct cli_command command_token_ls = {
    .name = "token ls",
    .summary = "List the tokens",
    .examples = "bulkhead token ls --workspace acme\n",
    .options = (const struct cli_option[]){ CLI_OPTION_WORKSPACE, CLI_OPTION_JSON, { 0 } },
    .run = token_ls,
};

/* The word is not quoted in a message: it may be the token itself. */
static int find_id(const cJSON *rows, const char *word, const char **ret_id, struct error *err)
{
    const cJSON *row;
    size_t matches = 0;

    cJSON_ArrayForEach(row, rows) {
        if (streq(json_get_str(row, "id"), word) || streq(json_get_str(row, "name"), word)) {
            *ret_id = json_get_str(row, "id");
            matches++;
        }
        if (streq(json_get_str(row, "id"), word))
            return 0;
    }
    if (matches == 1)
        return 0;
    return error_say(err, matches ? ENOTUNIQ : ENOENT,
                     "%s of that workspace has that name; give an id from 'bulkhead token ls'",
                     matches ? "more than one token" : "no token");
}

static void describe(const cJSON *token, struct buf *what)
{
    const char *id = json_get_str(token, "id"), *name = json_get_str(token, "name");
    const char *workspace = json_get_str(token, "workspace_id");

    buf_addf(what, "token %s", id ?: "as given");
    if (name && !streq(name, id))
        buf_addf(what, " (%s)", name);
    if (workspace)
        buf_addf(what, " of workspace %s", workspace);
    if (json_get_str(token, "user"))
        buf_addf(what, " for %s", json_get_str(token, "user"));
}

static int token_revoke(const struct cli_args *args, struct error *err)
{
    const char *workspace = cli_value(args, "workspace");
    const char *id = args->operands[0];
    AUTO_JSON cJSON *rows = NULL;
    AUTO_JSON cJSON *token = NULL;
    AUTO_BUF struct buf what = { 0 };

    if (workspace && (list_tokens(workspace, &rows, err) < 0 || find_id(rows, id, &id, err) < 0))
        return error_code(err);
    /* A daemon of an earlier release cannot describe a token, which must not keep it alive. */
    if (client_call("GET", client_path("/tokens/%s", id), NULL, &token, err) < 0 &&
        cli_flag(args, "dry-run"))
        return error_code(err);
    describe(token, &what);

    const struct client_path path = client_path("/tokens/%s", json_get_str(token, "id") ?: id);
    return destroy(args, DESTROY_SILENT, buf_str(&what), path, err) < 0 ? error_code(err) : 0;
}

const struct cli_command command_token_revoke = {
    .name = "token revoke",
    .operands = "ID",
    .summary = "End a token, and cut off its open requests",
    .description = "Takes the id or the name that 'bulkhead token ls' shows, or, without "
                   "--workspace, the token itself.",
    .examples = "bulkhead token revoke --workspace acme laptop\n",
    .options = (const struct cli_option[]){ CLI_OPTION_WORKSPACE, DESTROY_OPTIONS, { 0 } },
    .min_operands = 1,
    .max_operands = 1,
    .run = token_revoke,
};
