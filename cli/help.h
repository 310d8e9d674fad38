/* Help on the terminal, from the table of commands. */
#pragma once

#include "base/buf.h"
#include "cli/cli.h"

#include <stdio.h>

#define HELP_TAGLINE "run untrusted MCP servers in rootless sandboxes"

void help_overview(FILE *stream);

/* Lists the members of a group, such as "image". */
void help_group(FILE *stream, const char *group);

void help_command(const struct cli_command *command);
void help_usage(FILE *stream, const struct cli_command *command);

/* Adds "bulkhead logs [OPTION...] INSTANCE". */
void help_add_synopsis(struct buf *text, const struct cli_command *command);

/* Adds "-w, --workspace W". */
void help_add_option(struct buf *text, const struct cli_option *option);
