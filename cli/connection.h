/* One HTTP request to the daemon, on a connection of its own. Commands use cli/client.h.
 *
 * The daemon is at BULKHEAD_URL, else at the socket that `serve` would use with this environment,
 * or else at the system service's. */
#pragma once

#include "base/error.h"

struct daemon_request {
    const char *method;
    const char *target;
    const char *headers; /* more lines, each ending in CRLF; or NULL */
    const char *body;    /* JSON, or NULL */
    uint64_t timeout_ms; /* for the whole request; 0 for none */

    void (*on_head)(void); /* may be NULL */
    /* Receives the body in pieces. Returns 0 to go on, 1 to stop, or a negative errno. */
    int (*on_body)(struct daemon_request *request, const char *data, size_t length,
                   struct error *err);
    void *context;

    /* Set before the first piece. */
    int status;
    char content_type[64];
    char session_id[256];
    char unreachable[256]; /* the hosts of a fleet that the answer lacks */
    char moving[256];      /* and a workspace that it may lack */
};

/* Any status counts as success. Returns the socket, which the caller owns; after a 101, nothing
 * past the head has been read from it. */
MUST_USE int connection_perform(struct daemon_request *request, struct error *err);

/* Returns 0 if a daemon listens, -ENOENT if none does, or why it cannot be reached. */
MUST_USE int connection_probe(struct error *err);

/* Makes every later request use this socket. The string must outlive them. */
void connection_use_socket(const char *path);

/* Writes all of it to a blocking socket. A closed peer gives -EPIPE and no signal. */
MUST_USE int connection_send(int fd, const void *data, size_t length);
