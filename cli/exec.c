#include "base/fd.h"
#include "cli/client.h"
#include "cli/relay.h"

static int exec(const struct cli_args *args, struct error *err)
{
    AUTO_JSON cJSON *instance = NULL;
    AUTO_JSON cJSON *body = cJSON_CreateObject();
    const struct strv argv = { args->operands + 1, args->operand_count - 1 };

    if (!json_add_strv(body, "argv", &argv))
        return error_oom(err);
    if (client_find_operand(args, &instance, err) < 0)
        return error_code(err);

    AUTO_CLOSE int fd =
        client_upgrade(client_path("/instances/%s/exec", json_get_str(instance, "instance_id")),
                       FRAME_PROTOCOL, body, err);
    return fd < 0 ? fd : relay_stdio(fd, err);
}

const struct cli_command command_exec = {
    .name = "exec",
    .operands = "INSTANCE [--] COMMAND [ARG...]",
    .summary = "Run a command in an instance's sandbox",
    .description = "The command gets the server's user, files, network, limits and environment, "
                   "secrets included. It has pipes and no terminal, and is killed if you leave. "
                   "Its exit status becomes ours.",
    .examples = "bulkhead exec notes -- ls -l /data\n"
                "bulkhead exec notes -- tar -c -C /data . > notes.tar\n",
    .options = (const struct cli_option[]){ CLI_OPTION_WORKSPACE, { 0 } },
    .min_operands = 2,
    .max_operands = CLI_UNLIMITED,
    .options_end_after = 2,
    .run = exec,
};
