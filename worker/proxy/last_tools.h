/* The tools that a proxied server last listed for a hub, so that other hubs need not wake it.
 *
 * Only an answer to a request with LISTER_HEADER is kept, since any other may follow from its
 * client's credentials or calls. It is kept whole, and filtered for each caller. */
#pragma once

#include "worker/endpoint.h"

#define RECORD_LAST_TOOLS RECORD_CACHE "tools/list/proxied"

/* Whether the request asks for the first page of such a list. */
bool last_tools_concern(const struct http_request *req, const struct rpc_message *message);

/* Takes the result of such a request. One with more pages, or an absent one, leaves none. */
void last_tools_keep(struct endpoint *endpoint, struct span result);

/* Returns whether it has answered. */
bool last_tools_answer(struct endpoint *endpoint, struct http_request *req);
