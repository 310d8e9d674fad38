/* Makes one TCP connection from the host, directly or as a tunnel through its proxy.
 * Nothing is judged here: the caller has already admitted every address that it passes. */
#pragma once

#include "netns/gateway/gateway.h"

#define DIAL_ADDRESSES_MAX 4

struct dial;

struct dial_request {
    /* Tried in turn. The sandbox's own connect() has already succeeded, so it cannot do that. */
    struct address addresses[DIAL_ADDRESSES_MAX];
    size_t address_count;
    uint16_t port;
    const char *tunnel; /* if set, in place of the above: HOST:PORT, to ask the proxy for */
    int buffer_bytes;   /* 0 lets the kernel grow the socket's buffers */
};

/* `fd` is a connected, non-blocking socket that the callee owns, or negative with `err` filled.
 * `peer` is the address that answered: NULL on failure, and for a tunnel. The dial has been freed.
 * Never called from inside dial_start(). */
typedef void dial_done_fn(void *userdata, int fd, const struct address *peer,
                          const struct error *err);

/* Returns NULL when out of memory. */
struct dial *dial_start(struct gateway *gateway, const struct dial_request *request,
                        dial_done_fn *done, void *userdata);

/* Accepts NULL. */
void dial_cancel(struct dial *dial);

/* Sets up a socket, dialled or accepted, for relaying. */
void dial_tune_socket(int fd, int buffer_bytes);
