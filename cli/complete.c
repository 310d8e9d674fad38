/* Shell completion. The scripts in cli/completions/ only pass the words to `bulkhead complete`, so
 * both shells know exactly the commands and options of the program that is installed. */
#include "base/str.h"
#include "cli/client.h"
#include "cli/commands.h"
#include "cli/output.h"

/* Names come from tenants, and end up on the operator's command line. */
static void offer(const char *word)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";

    if (!str_empty(word) && word[strspn(word, plain)] == '\0')
        puts(word);
}

static void offer_listed(const char *route, const char *field)
{
    AUTO_JSON cJSON *rows = NULL;
    struct error ignored;
    const cJSON *row;

    if (client_list(client_path("/%s", route), route, &rows, &ignored) == 0)
        cJSON_ArrayForEach(row, rows)
            offer(json_get_str(row, field));
}

/* Offers what a placeholder of the help stands for. Offering nothing leaves the shell to files. */
static int offer_values(const char *placeholder, struct error *err)
{
    AUTO_STRV struct strv choices = { 0 };

    if (str_after(placeholder, "INSTANCE"))
        offer_listed("instances", "name");
    else if (streq(placeholder, "W") || streq(placeholder, "WORKSPACE"))
        offer_listed("workspaces", "id");
    else if (strchr(placeholder, '|') && strv_split(&choices, placeholder, "|") < 0)
        return error_oom(err);
    STRV_FOREACH(choice, &choices)
        offer(choice);
    return 0;
}

static int offer_words(const char *group, struct error *err)
{
    AUTO_STRV struct strv words = { 0 };

    if (commands_words(group, &words) < 0)
        return error_oom(err);
    STRV_FOREACH(word, &words)
        offer(word);
    return 0;
}

static const struct cli_option *option_with_value(const struct cli_command *command,
                                                  const char *word)
{
    for (const struct cli_option *option = cli_options(command); option->name; option++) {
        const char letter[] = { '-', option->letter, '\0' };
        bool named = streq(str_after(word, "--"), option->name);

        if (option->value && (named || (option->letter && streq(word, letter))))
            return option;
    }
    return NULL;
}

/* `words` follow the command's name, and the last is the one being typed. */
static int offer_arguments(const struct cli_command *command, char **words, struct error *err)
{
    size_t operands = 0;

    for (; words[1]; words++) {
        const struct cli_option *option = option_with_value(command, *words);

        if (streq(*words, "--"))
            return 0;
        if (option && !words[2])
            return offer_values(option->value, err);
        if (option)
            words++;
        else if (**words != '-' && ++operands == (size_t)command->options_end_after)
            return 0;
    }

    if (**words == '-') {
        for (const struct cli_option *option = cli_options(command); option->name; option++)
            printf("--%s\n", option->name);
        puts("--help");
        return 0;
    }
    if (!command->operands || (operands > 0 && !streq(command->operands, "INSTANCE...")))
        return 0;
    return offer_values(command->operands, err);
}

static int complete(const struct cli_args *args, struct error *err)
{
    char **words = args->operands;

    if (words[1] && streq(words[0], "help"))
        words++;
    if (!words[1])
        return offer_words(NULL, err);

    const struct cli_command *command = commands_find(NULL, words[0]);
    if (command)
        return offer_arguments(command, words + 1, err);
    if (!words[2])
        return offer_words(words[0], err);
    command = commands_find(words[0], words[1]);
    return command ? offer_arguments(command, words + 2, err) : 0;
}

const struct cli_command command_complete = {
    .name = "complete",
    .operands = "-- WORD...",
    .summary = "List what may stand for the last word, for a shell",
    .description = "The completions for bash and zsh, which are installed with the program, call "
                   "this.",
    .examples = "bulkhead complete -- logs --workspace ''\n",
    .min_operands = 1,
    .max_operands = CLI_UNLIMITED,
    .run = complete,
};
