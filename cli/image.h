/* What other commands use of `bulkhead image`. */
#pragma once

#include "base/json.h"
#include "cli/cli.h"

/* Pulls with progress on stderr. workspace may be NULL.
 * Says nothing if only_if_missing is set and the image is stored. */
MUST_USE int image_command_pull(const char *reference, const char *workspace, bool only_if_missing,
                                struct error *err);

/* Prints the daemon's description of one image on stdout: as REPOSITORY@DIGEST, or with --json. */
MUST_USE int image_command_print(const struct cli_args *args, const cJSON *image,
                                 struct error *err);
