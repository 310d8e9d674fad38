/* The client's side of MCP's authorization, for one person's account at a remote server.
 *
 * The manager starts a connector for each step, in a sandbox of its own, with an order in JSON
 * (environment.h lists the members). All that the remote and its authorization server answer is
 * read here. What a later step needs goes back as text, which the manager seals unread. */
#pragma once

#include "base/buf.h"
#include "base/json.h"

#define OAUTH_BODY_MAX_BYTES (256 * KIB)

struct oauth_request {
    const char *url;           /* https */
    const char *type, *body;   /* both NULL for a GET */
    const char *authorization; /* may be NULL */
    bool head_only;
};

struct oauth_reply {
    int status;
    struct buf challenges; /* each WWW-Authenticate, with commas between */
    struct buf body;
};

/* Fills a zeroed reply, and follows no redirect. */
typedef int oauth_fetch_fn(const struct oauth_request *request, struct oauth_reply *reply,
                           struct error *err);

/* Adds the outcome to `result`. Fails with -EKEYREVOKED if only the person can mend it. */
MUST_USE int oauth_run(const cJSON *order, oauth_fetch_fn *fetch, cJSON *result, struct error *err);

/* errand.c: runs an order over the network, and prints the result. Returns the exit status. */
int errand_main(const char *text);

/* The rest is discovery.c, for oauth.c. */

struct oauth_discovery {
    char *resource;
    struct buf scope; /* what the remote asks for */
    cJSON *server;    /* the authorization server's metadata, with its endpoints checked */
};

/* Fills a zeroed struct. Call oauth_discovery_done() either way. Unless `wanted` is NULL, the
 * remote must name that issuer. */
MUST_USE int oauth_discover(const char *url, const char *wanted, oauth_fetch_fn *fetch,
                            struct oauth_discovery *found, struct error *err);
void oauth_discovery_done(struct oauth_discovery *found);

/* *ret_json is NULL unless the body is a JSON object. Returns the status. */
MUST_USE int oauth_fetch_json(oauth_fetch_fn *fetch, const struct oauth_request *request,
                              cJSON **ret_json, struct error *err);

/* Whether that member is an array with this string. */
bool oauth_lists(const cJSON *object, const char *key, const char *wanted);

/* Appends a parameter of the Bearer challenge among those at `at`, if there is one. */
void oauth_read_challenge(const char *at, const char *name, struct buf *value);
