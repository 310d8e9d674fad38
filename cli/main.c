/* Finds the command that the first one or two words name, and runs it. */
#include "base/fd.h"
#include "base/str.h"
#include "cli/commands.h"
#include "cli/help.h"
#include "cli/output.h"
#include "cli/suggest.h"
#include "config.h"

/* Words that people bring from other tools, and which no edit distance would find. */
static const struct {
    const char *typed, *meant;
} synonyms[] = {
    { "ls", "ps" },           { "list", "ps" },         { "status", "ps" },
    { "stats", "top" },       { "stop", "rm" },         { "kill", "rm" },
    { "delete", "rm" },       { "remove", "rm" },       { "down", "rm" },
    { "start", "up" },        { "apply", "up" },        { "daemon", "serve" },
    { "images", "image ls" }, { "pull", "image pull" }, { "rmi", "image rm" },
    { "shell", "exec" },
};

static bool asks_for_help(const char *word)
{
    return streq(word, "help") || streq(word, "--help") || streq(word, "-h");
}

static int refuse_command(const char *word)
{
    struct suggestion nearest = { .typed = word };
    AUTO_STRV struct strv words = { 0 };

    if (commands_words(NULL, &words) == 0)
        STRV_FOREACH(candidate, &words)
            suggest_consider(&nearest, candidate);
    for (size_t i = 0; i < ARRAY_LEN(synonyms); i++)
        if (streq(word, synonyms[i].typed))
            nearest.best = synonyms[i].meant;

    if (word[0] == '-')
        output_error("options go after the command");
    else if (nearest.best)
        output_error("unknown command '%s'; did you mean '%s'?", word, nearest.best);
    else
        output_error("unknown command '%s'", word);
    fputs("See 'bulkhead --help'.\n", stderr);
    return CLI_EXIT_USAGE;
}

static int refuse_member(const char *group, const struct strv *members, const char *word)
{
    struct suggestion nearest = { .typed = word };

    STRV_FOREACH(member, members)
        suggest_consider(&nearest, member);
    for (size_t i = 0; i < ARRAY_LEN(synonyms); i++) {
        const char *meant = streq(synonyms[i].meant, "ps") ? "ls" : synonyms[i].meant;
        if (streq(word, synonyms[i].typed) && strv_contains(members, meant))
            nearest.best = meant;
    }

    if (nearest.best)
        output_error("unknown command '%s %s'; did you mean '%s %s'?", group, word, group,
                     nearest.best);
    else
        output_error("unknown command '%s %s'", group, word);
    help_group(stderr, group);
    return CLI_EXIT_USAGE;
}

static int run_or_explain(const struct cli_command *command, bool explain, int argc, char **argv)
{
    if (!explain)
        return cli_run(command, argc, argv);
    help_command(command);
    return 0;
}

/* argv[0] is the command's first word. */
static int dispatch(int argc, char **argv, bool explain)
{
    const char *word = argv[0];
    const struct cli_command *command = commands_find(NULL, word);
    if (command)
        return run_or_explain(command, explain, argc, argv);

    AUTO_STRV struct strv members = { 0 };
    if (commands_words(word, &members) < 0 || members.len == 0)
        return refuse_command(word);

    if (argc == 1 || asks_for_help(argv[1])) {
        bool asked = explain || argc > 1;
        help_group(asked ? stdout : stderr, word);
        return asked ? 0 : CLI_EXIT_USAGE;
    }
    command = commands_find(word, argv[1]);
    if (!command)
        return refuse_member(word, &members, argv[1]);
    return run_or_explain(command, explain, argc - 1, argv + 1);
}

static int run_words(int argc, char **argv)
{
    if (argc <= 0) {
        help_overview(stderr);
        return CLI_EXIT_USAGE;
    }
    if (streq(argv[0], "--version") || streq(argv[0], "-V") || streq(argv[0], "version")) {
        puts("bulkhead " BULKHEAD_VERSION);
        return 0;
    }
    if (!asks_for_help(argv[0]))
        return dispatch(argc, argv, false);
    if (argc > 1)
        return dispatch(argc - 1, argv + 1, true);
    help_overview(stdout);
    return 0;
}

/* Started with one of them closed, we would print into the next file or socket that we open. */
static bool open_standard_fds(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) != fd)
            return false;
    return true;
}

int main(int argc, char **argv)
{
    if (!open_standard_fds())
        return CLI_EXIT_FAILED;

    int status = run_words(argc - 1, argv + 1);
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == 0) {
        output_error("the output could not be written in full");
        return CLI_EXIT_FAILED;
    }
    return status;
}
