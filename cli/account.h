/* Leaving root behind. Nothing of Bulkhead's runs as root: it becomes an ordinary account first,
 * and that account then counts as the caller. */
#pragma once

#include "cli/cli.h"

#include <limits.h>
#include <sys/types.h>

#define ACCOUNT_FOR_SERVE "bulkhead"
#define ACCOUNT_FOR_RUN "nobody"

#define ACCOUNT_OPTION(fallback)                                                                   \
    {                                                                                              \
        "user", 0, "ACCOUNT", "The account to become when started by root (default: " fallback ")" \
    }

struct account {
    bool from_root; /* false: the caller stays who it is, and the rest is not filled */
    uid_t uid;
    gid_t gid;
    char name[LOGIN_NAME_MAX];
    char home[PATH_MAX];
};

/* Picks `wanted`, a name or a uid, or else `fallback`. Changes nothing. */
MUST_USE int account_choose(const char *wanted, const char *fallback, struct account *ret_account,
                            struct error *err);

/* For root, points the settings that are unset at the system's directories. */
MUST_USE int account_default_directories(struct error *err);

/* The same, and makes the missing ones for the account. */
MUST_USE int account_make_directories(const struct account *account, struct error *err);

/* Becomes the account for good, with no other group, and sets HOME and USER to match. */
MUST_USE int account_become(const struct account *account, struct error *err);
