/* The variables in which a connector is told what to do. Their values may be secrets. */
#pragma once

#define CONNECTOR_URL_VARIABLE "REMOTE_URL"
#define CONNECTOR_HEADER_PREFIX "REMOTE_HEADER_" /* and a header's name */
#define CONNECTOR_PORT_VARIABLE "MCP_CONTAINER_PORT"
#define CONNECTOR_TRANSPORT_VARIABLE                                                      \
    "REMOTE_TRANSPORT"                          /* to the worker; unset until it is known \
                                                 */
#define CONNECTOR_OAUTH_VARIABLE "REMOTE_OAUTH" /* set if its Authorization is a person's token */

/* In place of all those: one step of OAuth, as a JSON object. The result is one too, on stdout.
 *
 *     step     order                                                result
 *     begin    url, redirect_uri, state, client_id, issuer, scope   url, grant
 *     finish   grant, redirect_uri, code, iss                       token, expires_in, grant
 *     renew    grant                                                the same
 *
 * The last two take a client_secret, and give no grant if there is nothing to renew with. A failure
 * gives `error`, and `revoked` if the grant is no good any more. */
#define CONNECTOR_ERRAND_VARIABLE "REMOTE_ERRAND"

/* Its paths for the worker. */
#define CONNECTOR_MCP_PATH "/mcp"
#define CONNECTOR_HEALTH_PATH "/health"
