#include "base/str.h"
#include "cli/client.h"
#include "cli/destroy.h"
#include "cli/output.h"
#include "cli/scope.h"

static int user_ls(const struct cli_args *args, struct error *err)
{
    static const struct output_column columns[] = {
        { "NAME", "name" },     { "STATUS", "status" },
        { "TOKENS", "tokens" }, { "LAST SEEN", "last_seen_at", OUTPUT_AGE },
        { "GROUPS", "groups" }, { 0 },
    };
    AUTO_JSON cJSON *rows = NULL;

    if (client_list(client_path("/users"), "users", &rows, err) < 0)
        return error_code(err);
    return output_list(args, rows, columns, err);
}

const struct cli_command command_user_ls = {
    .name = "user ls",
    .summary = "List the people who have signed in or have had a token",
    .examples = "bulkhead user ls\n",
    .options = (const struct cli_option[]){ CLI_OPTION_JSON, { 0 } },
    .run = user_ls,
};

static int user_add(const struct cli_args *args, struct error *err)
{
    return client_call("PUT", client_path("/users/%s", args->operands[0]), NULL, NULL, err);
}

const struct cli_command command_user_add = {
    .name = "user add",
    .operands = "NAME",
    .summary = "Let a person who was removed come back",
    .description = "Nobody else needs adding: a person is known from their first sign-in or token. "
                   "What the removal ended is not brought back.",
    .examples = "bulkhead user add dev@example.com\n",
    .min_operands = 1,
    .max_operands = 1,
    .run = user_add,
};

/* A service may rely on one, and it is not the leaver's own. */
static int warn_of_sponsored_tokens(const char *name, struct error *err)
{
    AUTO_JSON cJSON *tokens = NULL;
    const cJSON *token;

    if (client_list(client_path("/tokens"), "tokens", &tokens, err) < 0)
        return error_code(err);
    cJSON_ArrayForEach(token, tokens) {
        const char *sponsor = json_get_str(token, "sponsor");

        if (sponsor && (strchr(name, '@') ? strcasecmp : strcmp)(sponsor, name) == 0 &&
            !streq(json_get_str(token, "user"), sponsor))
            output_warning(
                "token %s of %s goes too, since it stems from %s", json_get_str(token, "name"),
                json_get_str(token, "user") ?: json_get_str(token, "workspace_id"), sponsor);
    }
    return 0;
}

static int user_rm(const struct cli_args *args, struct error *err)
{
    const char *name = args->operands[0];
    AUTO_FREE char *what =
        str_format("all tokens, sessions, secrets, sandboxes and memberships of %s", name);

    if (!what)
        return error_oom(err);
    if (scope_require_admin(err) < 0 || warn_of_sponsored_tokens(name, err) < 0 ||
        destroy(args, DESTROY_ASK, what, client_path("/users/%s", name), err) < 0)
        return error_code(err);
    return 0;
}

const struct cli_command command_user_rm = {
    .name = "user rm",
    .operands = "NAME",
    .summary = "End all that a person has, and refuse their sign-in",
    .description = "Revokes their tokens and those that they made, ends their sessions and open "
                   "streams, deletes their own secrets and sandboxes, and takes their name out of "
                   "every workspace's members and managers.",
    .examples = "bulkhead user rm dev@example.com\n",
    .options = (const struct cli_option[]){ DESTROY_OPTIONS, { 0 } },
    .min_operands = 1,
    .max_operands = 1,
    .run = user_rm,
};
