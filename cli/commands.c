#include "cli/commands.h"

#include "base/str.h"

#define COMMANDS(...) ((const struct cli_command *const[]){ __VA_ARGS__, NULL })

extern const struct cli_command command_approve, command_audit, command_backup, command_call,
    command_complete, command_config, command_doctor, command_egress_suggest, command_exec,
    command_export, command_history, command_image_import, command_image_ls, command_image_prune,
    command_image_pull, command_image_rm, command_inspect, command_logs, command_manual, command_ps,
    command_restart, command_restore, command_rm, command_rollback, command_run, command_secret_ls,
    command_secret_rm, command_secret_set, command_serve, command_start, command_stop,
    command_token_create, command_token_ls, command_token_revoke, command_tools, command_top,
    command_up, command_update, command_user_add, command_user_ls, command_user_rm,
    command_workspace_ls, command_workspace_rm, command_workspace_set;
extern const struct cli_command command_cp, command_df, command_volume_ls, command_volume_rm;
extern const struct cli_command command_fleet_hold, command_fleet_init, command_fleet_job,
    command_fleet_ls, command_fleet_move, command_fleet_recover;

const struct command_section command_sections[] = {
    { "Start servers", COMMANDS(&command_run, &command_serve, &command_up, &command_export) },
    { "Use them", COMMANDS(&command_tools, &command_call, &command_config) },
    { "Manage instances",
      COMMANDS(&command_ps, &command_top, &command_inspect, &command_logs, &command_exec,
               &command_stop, &command_start, &command_restart, &command_update, &command_history,
               &command_rollback, &command_approve, &command_egress_suggest, &command_rm) },
    { "Manage tenants",
      COMMANDS(&command_workspace_ls, &command_workspace_set, &command_workspace_rm,
               &command_user_ls, &command_user_add, &command_user_rm, &command_token_create,
               &command_token_ls, &command_token_revoke, &command_secret_set, &command_secret_ls,
               &command_secret_rm) },
    { "Manage files", COMMANDS(&command_df, &command_cp, &command_volume_ls, &command_volume_rm) },
    { "Manage images", COMMANDS(&command_image_pull, &command_image_import, &command_image_ls,
                                &command_image_rm, &command_image_prune) },
    { "Look after the host", COMMANDS(&command_doctor, &command_audit, &command_backup,
                                      &command_restore, &command_complete, &command_manual) },
    { "Run a fleet", COMMANDS(&command_fleet_init, &command_fleet_job, &command_fleet_ls,
                              &command_fleet_move, &command_fleet_recover, &command_fleet_hold) },
    { 0 },
};

const struct cli_command *commands_at(size_t index)
{
    for (const struct command_section *section = command_sections; section->title; section++)
        for (const struct cli_command *const *command = section->commands; *command; command++)
            if (index-- == 0)
                return *command;
    return NULL;
}

const char *commands_member(const struct cli_command *command, const char *group)
{
    const char *rest = str_after(command->name, group);

    return rest && *rest == ' ' ? rest + 1 : NULL;
}

const struct cli_command *commands_find(const char *group, const char *word)
{
    const struct cli_command *command;

    for (size_t i = 0; (command = commands_at(i)); i++)
        if (streq(group ? commands_member(command, group) : command->name, word))
            break;
    return command;
}

int commands_words(const char *group, struct strv *words)
{
    const struct cli_command *command;

    for (size_t i = 0; (command = commands_at(i)); i++) {
        const char *rest = group ? commands_member(command, group) : command->name;
        if (!rest)
            continue;
        AUTO_FREE char *word = strndup(rest, strcspn(rest, " "));
        if (!word || (!strv_contains(words, word) && strv_add(words, word) < 0))
            return -ENOMEM;
    }
    return 0;
}
