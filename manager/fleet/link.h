/* A connection to the fleet's database. Everything blocks, for a bounded time, and one thread at a
 * time may use it. It connects when it is needed, and again after a failure. */
#pragma once

#include "base/json.h"

#define LINK_SCHEMA_VERSION 1
#define LINK_SETTING "BULKHEAD_FLEET_DATABASE_URL"

struct pg_conn;

/* Set the first three, which are borrowed. */
struct link {
    const char *url;
    const char *host, *authority; /* who we are, as each call says */
    struct pg_conn *connection;
};

/* Calls a function of schema-1.sql, and adds to `args` what all of them take. The function's own
 * refusals come with their errno and text. With -ENOTCONN it is unknown whether it ran. */
MUST_USE int link_call(struct link *link, const char *function, cJSON *args, cJSON **ret,
                       struct error *err);

/* Runs SQL, in which $1 is `parameter` unless that is NULL. `ret` may be NULL, or else gets the
 * last statement's one value, which must be JSON. */
MUST_USE int link_run(struct link *link, const char *sql, const char *parameter, cJSON **ret,
                      struct error *err);

void link_done(struct link *link);

/* An object of texts, from names and values that end with NULL. NULL without memory. */
cJSON *link_args(const char *name, ...) __attribute__((sentinel));
