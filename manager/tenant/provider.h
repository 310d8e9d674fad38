/* The operator's OpenID provider: finds its signing keys, stores them, and hands them to the
 * fronts, which verify tokens. While it cannot be reached, the keys that were last fetched hold.
 * The console is a client of it too. */
#pragma once

#include "base/buf.h"
#include "base/error.h"

struct cJSON;
struct manager;
struct token_request;

/* Needs the store and the fronts. Does nothing without BULKHEAD_OIDC_ISSUER. */
MUST_USE int provider_start(struct manager *manager, struct error *err);
void provider_stop(struct manager *manager);

/* Lends the URL of its authorization endpoint. */
MUST_USE int provider_find_sign_in_page(struct manager *manager, const char **ret_url,
                                        struct error *err);

/* `tokens` has an access_token. If it is NULL, the error is -EACCES where the provider refused. */
typedef void provider_granted_fn(const struct cJSON *tokens, const struct error *err, void *arg);

/* Posts a form to its token endpoint, as the console's client. A `renewal` must be known not to be
 * a stranger's. After success `done` runs once, from the loop, unless the request is cancelled or
 * the manager stops first. */
MUST_USE int provider_grant(struct manager *manager, const struct buf *form, bool renewal,
                            provider_granted_fn *done, void *arg,
                            struct token_request **ret_request, struct error *err);
/* Returns its `arg`. */
void *provider_cancel_grant(struct token_request *request);
