/* One connected socket, plain or TLS, under both the server and the client side of HTTP.
 *
 * It does less than a bufferevent, and so needs one read and one write for an exchange: input is
 * parsed where it was read, output leaves at the end of the loop's turn, and the set of watched
 * events changes only when a peer falls behind.
 *
 * The owner embeds the struct. Callbacks come from the loop, never from a wire_*() call, and may
 * call any function here. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct bufferevent;
struct evbuffer;
struct event;
struct event_base;
struct ssl_st;
struct wire;

struct wire_ops {
    /* Takes some of wire->input with wire_consume(). Called until none is left or it pauses. */
    void (*on_input)(struct wire *wire);
    /* An attempt to send is over. Whatever is still in wire->output waits for the peer. */
    void (*on_sent)(struct wire *wire, bool progress);
    /* The peer has no more to say (error 0; sending still works), or the socket failed. */
    void (*on_end)(struct wire *wire, int error);
    /* Frees the owner, as wire_dispose() asked. */
    void (*release)(struct wire *wire);
};

struct wire {
    int fd; /* -1 once closed */
    struct ssl_st *tls;
    struct evbuffer *output;
    const char *input;
    size_t input_len;

    /* Private. */
    const struct wire_ops *ops;
    struct event *readable, *writable, *turn;
    char *held; /* where the input lies while the owner is paused */
    int error;
    bool paused, ended, reading, writing, turn_due, tls_needs_write, in_callback, disposed;
};

/* Takes over a non-blocking socket and its TLS state (or NULL), also when it returns -ENOMEM. */
int wire_open(struct wire *wire, struct event_base *base, int fd, struct ssl_st *tls,
              const struct wire_ops *ops);

static inline void wire_consume(struct wire *wire, size_t len)
{
    wire->input += len;
    wire->input_len -= len;
}

/* While paused, at most one read's worth of input is held. If none is, the end is still seen. */
void wire_pause(struct wire *wire);
void wire_resume(struct wire *wire);

/* Both do nothing on a closed wire. wire_write_buffer() empties its argument. */
void wire_write(struct wire *wire, const void *data, size_t len);
void wire_write_buffer(struct wire *wire, struct evbuffer *data);
size_t wire_queued(const struct wire *wire);

/* Makes on_end report this errno soon. */
void wire_fail(struct wire *wire, int error);

/* Tells the peer that nothing more will come. */
void wire_shutdown(struct wire *wire);

/* Sends what the socket takes at once and closes it. No callback follows. Safe to repeat. */
void wire_close(struct wire *wire);

/* Closes, and calls `release`: at once, or when the callback that is running returns. */
void wire_dispose(struct wire *wire);

/* Moves the socket and both queues into a bufferevent, or returns NULL. Closes the wire. */
struct bufferevent *wire_detach(struct wire *wire);
