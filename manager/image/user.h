/* An image's users, looked up in the text of its /etc/passwd and /etc/group. The C library is not
 * asked, because it would load the image's code. All text is untrusted. Pure. */
#pragma once

#include "base/error.h"

#include <sys/types.h>

/* Where a text is NULL, its fault says why. */
struct user_files {
    const char *passwd, *passwd_fault;
    const char *group, *group_fault;
};

/* The strings are the caller's to free, and NULL if /etc/passwd does not know the user. */
struct image_user {
    uid_t uid;
    gid_t gid;
    char *name;
    char *home;
};

/* `spec` is USER[:GROUP], each a name or a number; NULL or "" is root. As in Docker, a number need
 * not be listed, and then has group 0. Anything else that is unknown or malformed is -EINVAL. */
MUST_USE int image_user_resolve(const struct user_files *files, const char *spec,
                                struct image_user *ret, struct error *err);
