/* Reads an `npx` or `uvx` command line. It is a pure function of a tenant's text, and recognises
 * only the forms whose meaning is certain: anything else runs as typed. No string that it yields
 * can be taken for an option. */
#pragma once

#include "base/macro.h"

#define RECIPE_PACKAGES_MAX 16
#define RECIPE_PROGRAM_MAX 255

enum recipe_kind {
    RECIPE_NPM,
    RECIPE_UV,
};

/* Points into the arguments that it was read from. */
struct recipe {
    enum recipe_kind kind;
    const char *packages[RECIPE_PACKAGES_MAX]; /* the first has the program */
    size_t package_count;
    char program[RECIPE_PROGRAM_MAX + 1]; /* "" for the one that npx would choose */
    const char *python;                   /* a version, or NULL */
    bool confirmed;                       /* npx was told to download, by -y or a version */
    size_t own_arguments;                 /* how many of `args` are not the server's */
};

/* `args` follow the command. */
bool recipe_read(const char *command, char *const *args, size_t count, struct recipe *ret);

/* Whether a variable of this name, or a NAME=VALUE entry, changes what the command would install.
 */
bool recipe_heeds_variable(const struct recipe *recipe, const char *entry);

/* The same for a file or directory that is mounted at this path. */
bool recipe_heeds_mount(const struct recipe *recipe, const char *target);
