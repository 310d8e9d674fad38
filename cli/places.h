/* Where things are when nobody says, and the rules for the directories that hold state. */
#pragma once

#include "base/error.h"

/* The system service's; also the defaults of a daemon that root starts. */
#define PLACES_SYSTEM_STATE "/var/lib/bulkhead"
#define PLACES_SYSTEM_RUNTIME "/run/bulkhead"
#define PLACES_SYSTEM_SOCKET PLACES_SYSTEM_RUNTIME "/bulkhead.sock"

/* With a uid appended: the data of an account that has no home. */
#define PLACES_HOMELESS_PREFIX "/var/tmp/bulkhead-uid-"
#define PLACES_LOCK_FILE "lock"

/* Opens one of our programs in libexec, which is found from this one. Returns its fd. */
MUST_USE int places_open_program(const char *name, struct error *err);

/* The socket that `serve` would use with this environment, as a new string, or NULL. *ret_named
 * tells whether a setting chose it. */
char *places_socket(bool *ret_named);

/* Where `run` keeps this account's images, packages and volumes. A new string, or NULL. */
char *places_user_data(void);

/* Makes the directory if it is missing, and returns its fd. Refuses one that another account owns
 * or may enter; `setting` is what the message offers for choosing another. */
MUST_USE int places_open_private(const char *path, const char *setting, struct error *err);

/* Takes the lock that only one user of a state directory can hold, until the returned fd and its
 * copies are closed. -EBUSY if it is taken. */
MUST_USE int places_lock(int dir_fd, const char *path, struct error *err);
