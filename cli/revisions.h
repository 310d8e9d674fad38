#pragma once

#include "base/json.h"
#include "cli/cli.h"

/* `bulkhead update --check` */
int revisions_check(const struct cli_args *args, struct error *err);

/* Says on stderr what an update or a rollback has made of an instance. An update that finds nothing
 * newer succeeds too. */
void revisions_tell(const cJSON *before, const cJSON *after);
