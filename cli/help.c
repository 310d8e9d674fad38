#include "cli/help.h"

#include "base/str.h"
#include "cli/commands.h"
#include "cli/output.h"

#define PAGE_WIDTH 80
#define COMMAND_COLUMN 20
#define OPTION_COLUMN 28

static void heading(FILE *stream, const char *title)
{
    fprintf(stream, "\n%s%s:%s\n", output_style(stream, OUTPUT_BOLD), title,
            output_style(stream, OUTPUT_PLAIN));
}

/* Fills lines from `indent`, where the cursor is, to the edge. Line breaks in the text stay. */
static void wrap(FILE *stream, const char *text, int indent)
{
    int column = indent;

    while (*text) {
        int length = (int)strcspn(text, " \n");
        if (column > indent && column + 1 + length > PAGE_WIDTH)
            column = fprintf(stream, "\n%*s", indent, "") - 1;
        column += fprintf(stream, "%s%.*s", column > indent ? " " : "", length, text);
        text += length;
        if (*text == '\n')
            column = fprintf(stream, "\n%*s", indent, "") - 1;
        if (*text)
            text++;
    }
    fputc('\n', stream);
}

static void entry(FILE *stream, const char *term, const char *meaning, int column)
{
    int used = fprintf(stream, "  %s", term);

    if (used + 2 > column)
        fprintf(stream, "\n%*s", column, "");
    else
        fprintf(stream, "%*s", column - used, "");
    wrap(stream, meaning, column);
}

void help_add_synopsis(struct buf *text, const struct cli_command *command)
{
    buf_addf(text, "bulkhead %s", command->name);
    if (cli_options(command)->name)
        buf_add_str(text, " [OPTION...]");
    if (command->operands)
        buf_addf(text, " %s", command->operands);
}

void help_add_option(struct buf *text, const struct cli_option *option)
{
    if (option->letter)
        buf_addf(text, "-%c, ", option->letter);
    buf_addf(text, "--%s", option->name);
    if (option->value)
        buf_addf(text, " %s", option->value);
}

void help_usage(FILE *stream, const struct cli_command *command)
{
    AUTO_BUF struct buf synopsis = { 0 };

    help_add_synopsis(&synopsis, command);
    fprintf(stream, "Usage: %s\n", buf_str(&synopsis));
}

void help_command(const struct cli_command *command)
{
    help_usage(stdout, command);
    printf("\n%s.\n", command->summary);
    if (command->description) {
        putchar('\n');
        wrap(stdout, command->description, 0);
    }

    const struct cli_option *option = cli_options(command);
    if (option->name)
        heading(stdout, "Options");
    for (; option->name; option++) {
        AUTO_BUF struct buf term = { 0 };
        buf_add_str(&term, option->letter ? "" : "    ");
        help_add_option(&term, option);
        entry(stdout, buf_str(&term), option->help, OPTION_COLUMN);
    }

    heading(stdout, "Examples");
    for (const char *line = command->examples; !str_empty(line);) {
        int length = (int)strcspn(line, "\n");
        printf("  %.*s\n", length, line);
        line += length + (line[length] == '\n');
    }
}

void help_group(FILE *stream, const char *group)
{
    const struct cli_command *command;

    fprintf(stream, "Usage: bulkhead %s COMMAND [OPTION...]\n", group);
    heading(stream, "Commands");
    for (size_t i = 0; (command = commands_at(i)); i++) {
        const char *member = commands_member(command, group);
        if (member)
            entry(stream, member, command->summary, COMMAND_COLUMN / 2 + 2);
    }
    fprintf(stream, "\nSee 'bulkhead %s COMMAND --help' for options and examples.\n", group);
}

void help_overview(FILE *stream)
{
    fputs("bulkhead - " HELP_TAGLINE "\n\nUsage: bulkhead COMMAND [OPTION...]\n", stream);
    for (const struct command_section *section = command_sections; section->title; section++) {
        heading(stream, section->title);
        for (const struct cli_command *const *command = section->commands; *command; command++)
            entry(stream, (*command)->name, (*command)->summary, COMMAND_COLUMN);
    }
    heading(stream, "Examples");
    fputs("  bulkhead run -- npx -y @modelcontextprotocol/server-memory\n"
          "  bulkhead up mcp.json\n"
          "\nSee 'bulkhead COMMAND --help' for options and examples.\n",
          stream);
}
