/* libcurl, as the manager's threads use it. It is for URLs that the operator has set, and never for
 * a tenant's: nothing here applies an egress policy. */
#pragma once

#include "base/macro.h"

#include <curl/curl.h>
#include <stdatomic.h>

/* For one thread at a time. It keeps its connection, and must not move. */
struct web_client {
    CURL *curl;
    char why[CURL_ERROR_SIZE];
};

/* Call on the loop. A transfer follows no redirect, fails on a status from 400, and ends early once
 * `stopping` is set. `authorities` is a file, or NULL for SSL_CERT_FILE or else the system's store.
 * False without memory; web_client_done() is due either way. */
MUST_USE bool web_client_init(struct web_client *client, long timeout_ms, const char *authorities,
                              atomic_bool *stopping);
void web_client_done(struct web_client *client);

/* Why the last transfer ended with that code. */
const char *web_client_explain(const struct web_client *client, CURLcode code);
