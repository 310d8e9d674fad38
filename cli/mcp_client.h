/* Just enough of an MCP client for `tools` and `call`. It goes through the daemon's ingress as any
 * client does, so the tool policy and the audit log apply.
 *
 * It opens with Streamable HTTP. A server that speaks HTTP itself and refuses that is tried with
 * the stateless revision, then with HTTP+SSE. What a server sends is untrusted. */
#pragma once

#include "base/buf.h"
#include "base/error.h"
#include "base/json.h"

enum mcp_shape {
    MCP_SHAPE_STREAMABLE,
    MCP_SHAPE_STATELESS,
    MCP_SHAPE_SSE,
};

/* Start from { .instance_id, .timeout_ms }. */
struct mcp_client {
    const char *instance_id;
    uint64_t timeout_ms; /* for each request; 0 for none */

    bool opened;
    enum mcp_shape shape;
    unsigned last_id;
    char session_id[256];
    char version[32];
};

struct mcp_request {
    const char *method;
    const char *name;   /* of the tool, or NULL */
    const char *params; /* the other members of params as JSON text, without braces; or NULL */
};

/* Puts the result, as the server wrote it, in an empty buffer. A JSON-RPC error is an error. */
MUST_USE int mcp_client_request(struct mcp_client *client, const struct mcp_request *request,
                                struct buf *result, struct error *err);

/* Gives the definitions of all pages, as an array that the caller frees. */
MUST_USE int mcp_client_list_tools(struct mcp_client *client, cJSON **ret_tools, struct error *err);

/* Ends the session, if there is one. */
void mcp_client_done(struct mcp_client *client);
