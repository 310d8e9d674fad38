/* The client side of HTTP/1.1: a pool of keep-alive connections to one untrusted server.
 *
 * The pool dials nothing: its owner adds connected sockets. A connection carries one exchange at
 * a time, and goes back to the pool by itself. Hooks are called from the loop, and may call any
 * function here, http_pool_free() included. */
#pragma once

#include "http/http.h"

struct duplex;
struct event_base;
struct http_client;
struct http_pool;

/* Good only during on_head. */
struct http_response {
    int status; /* interim responses are skipped */
    struct http_headers headers;
    bool has_length;
    uint64_t length;
};

struct http_client_hooks {
    void (*on_head)(void *arg, const struct http_response *response);
    void (*on_body)(void *arg, const char *data, size_t len);
    /* The last call, after which the client is no longer the caller's. 0 for a complete response,
     * -EPIPE if the connection closed before its first byte, -ECONNRESET if later, -EBADMSG for one
     * that is not HTTP, -EMSGSIZE for too large a head. */
    void (*on_done)(void *arg, int result);
    /* All that was written has left. Only with this hook is a 101 accepted: on_body then gets the
     * connection's bytes, until it ends. */
    void (*on_sent)(void *arg);
};

/* `closed` takes over the socket of each connection that ends. NULL without memory. */
struct http_pool *http_pool_new(struct event_base *base, size_t max_head_bytes,
                                void (*closed)(void *arg, int fd), void *arg);

/* Every exchange must have ended or been cancelled. Accepts NULL. */
void http_pool_free(struct http_pool *pool);

/* The connection that was last in use, or NULL if none is idle. */
struct http_client *http_pool_take(struct http_pool *pool);

/* Takes over a connected, non-blocking socket, even if it returns NULL for want of memory. */
struct http_client *http_pool_add(struct http_pool *pool, int fd);

/* Starts an exchange on a client from either of those. The caller then writes the request. */
void http_client_begin(struct http_client *client, enum http_method method,
                       const struct http_client_hooks *hooks, void *arg);
void http_client_write(struct http_client *client, const void *data, size_t len);

/* For adding TLS, and for seeing how much is queued. */
struct duplex *http_client_duplex(struct http_client *client);

/* Backpressure on the response. One more on_body may follow a pause. */
void http_client_pause(struct http_client *client);
void http_client_resume(struct http_client *client);

/* Ends the exchange by closing its connection. No hook follows. Accepts NULL. */
void http_client_cancel(struct http_client *client);
