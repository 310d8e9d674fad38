/* Outbound TCP: where the policy is applied. A connection that is denied or fails is reset at once,
 * with nothing read from it, and the reason goes to the instance's log. */
#pragma once

#include "netns/gateway/gateway.h"

/* Accepts one connection that the redirect rules have brought to a workspace's listener. */
void connection_accept_redirected(struct tenant *tenant, int listener_fd);

/* Accepts one from a listener on a sandbox's loopback. Returns accept()'s negative errno, or 0. */
int connection_accept_host_port(struct client *client, int listener_fd, uint16_t port);

/* Resets the connections that the sandbox's grants no longer admit. */
void connection_review_all(struct client *client);

void connection_drop_all(struct client *client);
