/* Each workspace's name server. It answers for siblings and for the host itself, and looks up only
 * the names that the asking sandbox's policies admit, so that DNS carries nothing else out. */
#pragma once

#include "netns/gateway/gateway.h"

/* Reads one datagram from the workspace's socket, and answers it now or later. */
void dns_receive(struct tenant *tenant, int fd);

/* Takes over a TCP connection to the name server. */
void dns_serve_stream(struct client *client, int fd);

/* Closes a sandbox's streams and forgets its queries. */
void dns_drop_all(struct client *client);
