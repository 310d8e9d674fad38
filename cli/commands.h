/* Every command, in the order in which help shows them. */
#pragma once

#include "base/strv.h"
#include "cli/cli.h"

struct command_section {
    const char *title;                         /* NULL ends the table */
    const struct cli_command *const *commands; /* ends with NULL */
};

extern const struct command_section command_sections[];

/* The commands one by one, and NULL past the last. */
const struct cli_command *commands_at(size_t index);

/* The command called `word`, in a group unless that is NULL. NULL if there is none. */
const struct cli_command *commands_find(const char *group, const char *word);

/* The command's second word if its first is `group`, else NULL. */
const char *commands_member(const struct cli_command *command, const char *group);

/* Adds the words that may follow `group`, or with NULL those that may come first. */
MUST_USE int commands_words(const char *group, struct strv *words);
