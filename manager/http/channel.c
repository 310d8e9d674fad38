#include "manager/http/channel.h"

#include "base/macro.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    READ_BYTES = 64 * 1024,
    TLS_RECORD_BYTES = 16 * 1024,
    SEND_VECTORS = 64
};

static void watch(struct channel *channel, struct event *event, bool *watched, bool wanted)
{
    if (*watched == wanted)
        return;
    *watched = wanted;
    if ((wanted ? event_add(event, NULL) : event_del(event)) < 0)
        channel_fail(channel, ENOMEM);
}

static void take_turn(struct channel *channel)
{
    if (channel->turn_due || channel->fd < 0)
        return;
    channel->turn_due = true;
    event_active(channel->turn, 0, 0);
}

/* Puts the result of a TLS call in the terms of recv() and send(). */
static ssize_t tls_result(struct channel *channel, int result)
{
    if (result > 0)
        return result;

    int reason = SSL_get_error(channel->tls, result);
    ERR_clear_error();
    if (reason == SSL_ERROR_ZERO_RETURN)
        return 0;
    channel->tls_needs_write = reason == SSL_ERROR_WANT_WRITE;
    errno = reason == SSL_ERROR_WANT_READ || reason == SSL_ERROR_WANT_WRITE ? EAGAIN : EPROTO;
    return -1;
}

static ssize_t send_some(struct channel *channel, size_t queued)
{
    if (channel->tls) {
        size_t len = queued < TLS_RECORD_BYTES ? queued : TLS_RECORD_BYTES;
        const void *record = evbuffer_pullup(channel->output, (ssize_t)len);
        if (!record) {
            errno = ENOMEM;
            return -1;
        }
        ERR_clear_error();
        return tls_result(channel, SSL_write(channel->tls, record, (int)len));
    }

    struct iovec parts[SEND_VECTORS];
    int count = evbuffer_peek(channel->output, -1, NULL, parts, SEND_VECTORS);
    if (count == 1)
        return send(channel->fd, parts[0].iov_base, parts[0].iov_len, MSG_NOSIGNAL);

    const struct msghdr message = {
        .msg_iov = parts,
        .msg_iovlen = count < SEND_VECTORS ? (size_t)count : SEND_VECTORS,
    };
    return sendmsg(channel->fd, &message, MSG_NOSIGNAL);
}

/* Returns whether anything left, or a negative errno. */
static int send_queued(struct channel *channel)
{
    bool progress = false;
    for (size_t queued; (queued = channel_queued(channel)) > 0; progress = true) {
        ssize_t sent = send_some(channel, queued);
        if (sent < 0)
            return errno == EAGAIN || errno == EINTR ? progress : -errno;
        if (sent == 0)
            return -EPIPE;
        evbuffer_drain(channel->output, (size_t)sent);
    }
    return progress;
}

static void flush(struct channel *channel)
{
    if (channel_queued(channel) == 0)
        return;

    int r = send_queued(channel);
    if (r < 0) {
        channel_fail(channel, -r);
        return;
    }
    watch(channel, channel->writable, &channel->writing, channel_queued(channel) > 0);
    channel->ops->on_sent(channel, r > 0);
}

static void deliver(struct channel *channel)
{
    while (channel->input_len > 0 && !channel->paused && channel->fd >= 0)
        channel->ops->on_input(channel);
    if (channel->fd < 0)
        return;

    if (channel->input_len == 0) {
        free(channel->held);
        channel->held = NULL;
    } else if (!channel->held) {
        channel->held = malloc(channel->input_len);
        if (!channel->held) {
            channel->input_len = 0;
            channel_fail(channel, ENOMEM);
            return;
        }
        channel->input = memcpy(channel->held, channel->input, channel->input_len);
    }
    watch(channel, channel->readable, &channel->reading, !channel->held && !channel->ended);
}

static void receive(struct channel *channel)
{
    /* Shared by all connections, since what is not consumed at once is copied out. It is larger
     * than a TLS record, so OpenSSL never keeps back bytes that epoll cannot see. */
    static char buffer[READ_BYTES];

    ssize_t len;
    if (channel->tls) {
        ERR_clear_error();
        len = tls_result(channel, SSL_read(channel->tls, buffer, sizeof(buffer)));
    } else {
        len = recv(channel->fd, buffer, sizeof(buffer), 0);
    }

    if (len > 0) {
        channel->input = buffer;
        channel->input_len = (size_t)len;
        deliver(channel);
    } else if (len == 0 || (errno != EAGAIN && errno != EINTR)) {
        int error = len == 0 ? 0 : errno;
        channel->ended = true;
        watch(channel, channel->readable, &channel->reading, false);
        channel->ops->on_end(channel, error);
    } else if (channel->tls_needs_write) {
        watch(channel, channel->writable, &channel->writing, true);
    }
}

static void become_writable(struct channel *channel)
{
    if (channel_queued(channel) > 0) {
        flush(channel);
        return;
    }
    /* With nothing queued, it was the TLS handshake that had to wait. */
    channel->tls_needs_write = false;
    watch(channel, channel->writable, &channel->writing, false);
    if (channel->reading)
        receive(channel);
}

static void finish_turn(struct channel *channel)
{
    channel->turn_due = false;
    if (!channel->writing)
        flush(channel);
    if (channel->fd < 0)
        return;

    if (channel->error)
        channel->ops->on_end(channel, channel->error);
    else if (channel->held)
        deliver(channel);
}

static void on_event(UNUSED evutil_socket_t fd, short what, void *arg)
{
    struct channel *channel = arg;

    channel->in_callback = true;
    if (what & EV_READ)
        receive(channel);
    else if (what & EV_WRITE)
        become_writable(channel);
    else
        finish_turn(channel);
    channel->in_callback = false;

    if (channel->disposed)
        channel->ops->release(channel);
}

int channel_open(struct channel *channel, struct event_base *base, int fd, SSL *tls,
                 const struct channel_ops *ops)
{
    *channel = (struct channel){
        .fd = fd,
        .tls = tls,
        .ops = ops,
        .output = evbuffer_new(),
        .readable = event_new(base, fd, EV_READ | EV_PERSIST, on_event, channel),
        .writable = event_new(base, fd, EV_WRITE | EV_PERSIST, on_event, channel),
        .turn = event_new(base, -1, 0, on_event, channel),
        .reading = true,
    };
    if (channel->output && channel->readable && channel->writable && channel->turn &&
        event_add(channel->readable, NULL) == 0)
        return 0;

    channel_close(channel);
    return -ENOMEM;
}

void channel_pause(struct channel *channel)
{
    channel->paused = true;
}

void channel_resume(struct channel *channel)
{
    channel->paused = false;
    if (channel->held)
        take_turn(channel);
}

void channel_write(struct channel *channel, const void *data, size_t len)
{
    if (channel->fd < 0 || channel->error || len == 0)
        return;
    if (evbuffer_add(channel->output, data, len) < 0)
        channel->error = ENOMEM;
    take_turn(channel);
}

void channel_write_buffer(struct channel *channel, struct evbuffer *data)
{
    if (channel->fd >= 0 && !channel->error && evbuffer_add_buffer(channel->output, data) < 0)
        channel->error = ENOMEM;
    evbuffer_drain(data, evbuffer_get_length(data));
    take_turn(channel);
}

size_t channel_queued(const struct channel *channel)
{
    return channel->output ? evbuffer_get_length(channel->output) : 0;
}

void channel_fail(struct channel *channel, int error)
{
    if (!channel->error)
        channel->error = error;
    take_turn(channel);
}

void channel_shutdown(struct channel *channel)
{
    if (channel->tls) {
        SSL_shutdown(channel->tls);
        ERR_clear_error();
    }
    shutdown(channel->fd, SHUT_WR);
}

/* Frees all but the socket and its TLS state. */
static void dismantle(struct channel *channel)
{
    struct event *events[] = { channel->readable, channel->writable, channel->turn };
    for (size_t i = 0; i < ARRAY_LEN(events); i++)
        if (events[i])
            event_free(events[i]);
    if (channel->output)
        evbuffer_free(channel->output);
    free(channel->held);
    *channel = (struct channel){
        .fd = -1,
        .ops = channel->ops,
        .in_callback = channel->in_callback,
        .disposed = channel->disposed,
    };
}

void channel_close(struct channel *channel)
{
    int fd = channel->fd;
    SSL *tls = channel->tls;
    if (fd < 0)
        return;

    if (!channel->error && !channel->writing)
        send_queued(channel);
    dismantle(channel);
    SSL_free(tls);
    close(fd);
}

void channel_dispose(struct channel *channel)
{
    channel_close(channel);
    channel->disposed = true;
    if (!channel->in_callback)
        channel->ops->release(channel);
}

struct bufferevent *channel_detach(struct channel *channel)
{
    if (channel->fd < 0 || channel->error) {
        channel_close(channel);
        return NULL;
    }

    /* Callers that go on to use the bare socket find the queue empty in all but freak cases. */
    send_queued(channel);

    struct event_base *base = event_get_base(channel->turn);
    struct bufferevent *stream;
    if (channel->tls) {
        /* libevent frees the TLS state even if it fails. */
        stream = bufferevent_openssl_socket_new(base, channel->fd, channel->tls,
                                                BUFFEREVENT_SSL_OPEN, BEV_OPT_CLOSE_ON_FREE);
        channel->tls = NULL;
    } else {
        stream = bufferevent_socket_new(base, channel->fd, BEV_OPT_CLOSE_ON_FREE);
    }
    if (!stream) {
        channel->error = ENOMEM;
        channel_close(channel);
        return NULL;
    }

    bool moved =
        bufferevent_write_buffer(stream, channel->output) == 0 &&
        (channel->input_len == 0 ||
         evbuffer_prepend(bufferevent_get_input(stream), channel->input, channel->input_len) == 0);
    dismantle(channel);
    if (moved)
        return stream;
    bufferevent_free(stream);
    return NULL;
}
