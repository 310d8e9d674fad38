#include "base/fd.h"
#include "base/str.h"
#include "cli/client.h"
#include "cli/output.h"

#define VALUE_MAX_BYTES MIB

static const struct cli_option required_workspace[] = {
    { "workspace", 'w', "W", "The workspace that owns it (required)" },
    { 0 },
};

static int read_value(const char *name, char **ret_value, struct error *err)
{
    if (isatty(STDIN_FILENO)) {
        output_line(stderr, "Type the value of %s, which is not shown.", name);
        char *typed = getpass("Value: ");
        *ret_value = strdup(typed ?: "");
        if (typed)
            explicit_bzero(typed, strlen(typed));
        return *ret_value ? 0 : error_oom(err);
    }

    ssize_t length = fd_read_text(STDIN_FILENO, VALUE_MAX_BYTES, ret_value, err);
    if (length < 0)
        return error_wrap(err, "read the value from stdin");
    char *value = *ret_value;
    if (strlen(value) != (size_t)length)
        return error_say(err, EINVAL,
                         "the value holds a NUL byte, which no variable can; save it "
                         "as UTF-8, or encode it with base64");

    /* What echo or an editor put at the end is not part of it. */
    if (str_ends_with(value, "\n"))
        value[length - (str_ends_with(value, "\r\n") ? 2 : 1)] = '\0';
    return 0;
}

static int secret_set(const struct cli_args *args, struct error *err)
{
    const char *workspace = cli_value(args, "workspace");
    const char *name = args->operands[0];
    AUTO_JSON cJSON *body = cJSON_CreateObject();
    AUTO_WIPE char *value = NULL;

    if (!workspace)
        return cli_usage_error(args, "secret set needs --workspace");
    if (args->operand_count > 1 || strchr(name, '='))
        return cli_usage_error(args, "the value goes on stdin: other accounts can read a command "
                                     "line");
    if (read_value(name, &value, err) < 0)
        return error_code(err);
    if (!*value)
        return error_say(err, EINVAL, "the value is empty; give it on stdin");
    if (!utf8_valid(value, strlen(value)))
        return error_say(err, EINVAL, "the value is not UTF-8 text; encode it with base64");

    /* By reference, so that no copy is left unwiped. */
    if (!json_add(body, "value", cJSON_CreateStringReference(value)))
        return error_oom(err);
    return client_call("PUT", client_path("/workspaces/%s/secrets/%s", workspace, name), body, NULL,
                       err);
}

const struct cli_command command_secret_set = {
    .name = "secret set",
    .operands = "NAME",
    .summary = "Store a secret, read from stdin",
    .description = "One final line break is dropped. A spec uses the secret as ${secret:NAME} in a "
                   "value or an argument, or lists NAME in env_vars. Running servers get a new "
                   "value when they are restarted.",
    .examples = "bulkhead secret set --workspace acme API_KEY < key.txt\n",
    .options = required_workspace,
    .min_operands = 1,
    .max_operands = 2,
    .run = secret_set,
};

static int secret_ls(const struct cli_args *args, struct error *err)
{
    static const struct output_column columns[] = {
        { "NAME", "name" },
        { "WORKSPACE", "workspace_id" },
        { "AGE", "updated_at", OUTPUT_AGE },
        { 0 },
    };
    struct client_path path = client_path("/secrets");
    AUTO_JSON cJSON *rows = NULL;

    client_path_query(&path, "workspace_id", cli_value(args, "workspace"));
    if (client_list(path, "secrets", &rows, err) < 0)
        return error_code(err);
    return output_list(args, rows, columns, err);
}

const struct cli_command command_secret_ls = {
    .name = "secret ls",
    .summary = "List the names of the secrets",
    .examples = "bulkhead secret ls --workspace acme\n",
    .options = (const struct cli_option[]){ CLI_OPTION_WORKSPACE, CLI_OPTION_JSON, { 0 } },
    .run = secret_ls,
};

static int secret_rm(const struct cli_args *args, struct error *err)
{
    const char *workspace = cli_value(args, "workspace");

    if (!workspace)
        return cli_usage_error(args, "secret rm needs --workspace");
    return client_call("DELETE",
                       client_path("/workspaces/%s/secrets/%s", workspace, args->operands[0]), NULL,
                       NULL, err);
}

const struct cli_command command_secret_rm = {
    .name = "secret rm",
    .operands = "NAME",
    .summary = "Delete a secret",
    .examples = "bulkhead secret rm --workspace acme API_KEY\n",
    .options = required_workspace,
    .min_operands = 1,
    .max_operands = 1,
    .run = secret_rm,
};
