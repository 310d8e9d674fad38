#pragma once

#include "base/error.h"

/* Has the daemon put a backup's volumes into a workspace that waits for a lost host's. `key_file`
 * may be NULL. Returns as a command does. */
MUST_USE int backup_restore_volumes(const char *workspace, const char *key_file, int archive_fd,
                                    struct error *err);
