/* One connected socket, plain or TLS, under both the server and the client side of HTTP.
 *
 * It does less than a bufferevent, and so needs one read and one write for an exchange: input is
 * parsed where it was read, output leaves at the end of the loop's turn, and the set of watched
 * events changes only when a peer falls behind.
 *
 * The owner embeds the struct. Callbacks come from the loop, never from a channel_*() call, and may
 * call any function here. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct bufferevent;
struct evbuffer;
struct event;
struct event_base;
struct ssl_st;
struct channel;

struct channel_ops {
    /* Takes some of channel->input with channel_consume(). Called until none is left or it pauses.
     */
    void (*on_input)(struct channel *channel);
    /* An attempt to send is over. Whatever is still in channel->output waits for the peer. */
    void (*on_sent)(struct channel *channel, bool progress);
    /* The peer has no more to say (error 0; sending still works), or the socket failed. */
    void (*on_end)(struct channel *channel, int error);
    /* Frees the owner, as channel_dispose() asked. */
    void (*release)(struct channel *channel);
};

struct channel {
    int fd; /* -1 once closed */
    struct ssl_st *tls;
    struct evbuffer *output;
    const char *input;
    size_t input_len;

    /* Private. */
    const struct channel_ops *ops;
    struct event *readable, *writable, *turn;
    char *held; /* where the input lies while the owner is paused */
    int error;
    bool paused, ended, reading, writing, turn_due, tls_needs_write, in_callback, disposed;
};

/* Takes over a non-blocking socket and its TLS state (or NULL), also when it returns -ENOMEM. */
int channel_open(struct channel *channel, struct event_base *base, int fd, struct ssl_st *tls,
                 const struct channel_ops *ops);

static inline void channel_consume(struct channel *channel, size_t len)
{
    channel->input += len;
    channel->input_len -= len;
}

/* While paused, at most one read's worth of input is held. If none is, the end is still seen. */
void channel_pause(struct channel *channel);
void channel_resume(struct channel *channel);

/* Both do nothing on a closed channel. channel_write_buffer() empties its argument. */
void channel_write(struct channel *channel, const void *data, size_t len);
void channel_write_buffer(struct channel *channel, struct evbuffer *data);
size_t channel_queued(const struct channel *channel);

/* Makes on_end report this errno soon. */
void channel_fail(struct channel *channel, int error);

/* Tells the peer that nothing more will come. */
void channel_shutdown(struct channel *channel);

/* Sends what the socket takes at once and closes it. No callback follows. Safe to repeat. */
void channel_close(struct channel *channel);

/* Closes, and calls `release`: at once, or when the callback that is running returns. */
void channel_dispose(struct channel *channel);

/* Moves the socket and both queues into a bufferevent, or returns NULL. Closes the channel. */
struct bufferevent *channel_detach(struct channel *channel);
