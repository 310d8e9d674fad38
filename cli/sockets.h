/* The daemon's two listeners, and the way to the Unix one. Each function returns a close-on-exec
 * socket that the caller owns, or a negative errno. A path may be longer than sun_path. */
#pragma once

#include "base/error.h"

/* Port 0 picks a free one. */
MUST_USE int sockets_listen_tcp(const char *host, uint16_t port, struct error *err);

/* For this account and its group. Replaces a dead socket, but no live one and no other file. */
MUST_USE int sockets_listen_unix(const char *path, struct error *err);

MUST_USE int sockets_connect_unix(const char *path);

/* Splits HOST:PORT, [HOST]:PORT, :PORT or PORT into SERVER_HOST and SERVER_PORT. */
MUST_USE int sockets_export_address(const char *address, struct error *err);
