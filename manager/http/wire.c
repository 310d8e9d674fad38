#include "manager/http/wire.h"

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

static void watch(struct wire *wire, struct event *event, bool *watched, bool wanted)
{
    if (*watched == wanted)
        return;
    *watched = wanted;
    if ((wanted ? event_add(event, NULL) : event_del(event)) < 0)
        wire_fail(wire, ENOMEM);
}

static void take_turn(struct wire *wire)
{
    if (wire->turn_due || wire->fd < 0)
        return;
    wire->turn_due = true;
    event_active(wire->turn, 0, 0);
}

/* Puts the result of a TLS call in the terms of recv() and send(). */
static ssize_t tls_result(struct wire *wire, int result)
{
    if (result > 0)
        return result;

    int reason = SSL_get_error(wire->tls, result);
    ERR_clear_error();
    if (reason == SSL_ERROR_ZERO_RETURN)
        return 0;
    wire->tls_needs_write = reason == SSL_ERROR_WANT_WRITE;
    errno = reason == SSL_ERROR_WANT_READ || reason == SSL_ERROR_WANT_WRITE ? EAGAIN : EPROTO;
    return -1;
}

static ssize_t send_some(struct wire *wire, size_t queued)
{
    if (wire->tls) {
        size_t len = queued < TLS_RECORD_BYTES ? queued : TLS_RECORD_BYTES;
        const void *record = evbuffer_pullup(wire->output, (ssize_t)len);
        if (!record) {
            errno = ENOMEM;
            return -1;
        }
        ERR_clear_error();
        return tls_result(wire, SSL_write(wire->tls, record, (int)len));
    }

    struct iovec parts[SEND_VECTORS];
    int count = evbuffer_peek(wire->output, -1, NULL, parts, SEND_VECTORS);
    if (count == 1)
        return send(wire->fd, parts[0].iov_base, parts[0].iov_len, MSG_NOSIGNAL);

    const struct msghdr message = {
        .msg_iov = parts,
        .msg_iovlen = count < SEND_VECTORS ? (size_t)count : SEND_VECTORS,
    };
    return sendmsg(wire->fd, &message, MSG_NOSIGNAL);
}

/* Returns whether anything left, or a negative errno. */
static int send_queued(struct wire *wire)
{
    bool progress = false;
    for (size_t queued; (queued = wire_queued(wire)) > 0; progress = true) {
        ssize_t sent = send_some(wire, queued);
        if (sent < 0)
            return errno == EAGAIN || errno == EINTR ? progress : -errno;
        if (sent == 0)
            return -EPIPE;
        evbuffer_drain(wire->output, (size_t)sent);
    }
    return progress;
}

static void flush(struct wire *wire)
{
    if (wire_queued(wire) == 0)
        return;

    int r = send_queued(wire);
    if (r < 0) {
        wire_fail(wire, -r);
        return;
    }
    watch(wire, wire->writable, &wire->writing, wire_queued(wire) > 0);
    wire->ops->on_sent(wire, r > 0);
}

static void deliver(struct wire *wire)
{
    while (wire->input_len > 0 && !wire->paused && wire->fd >= 0)
        wire->ops->on_input(wire);
    if (wire->fd < 0)
        return;

    if (wire->input_len == 0) {
        free(wire->held);
        wire->held = NULL;
    } else if (!wire->held) {
        wire->held = malloc(wire->input_len);
        if (!wire->held) {
            wire->input_len = 0;
            wire_fail(wire, ENOMEM);
            return;
        }
        wire->input = memcpy(wire->held, wire->input, wire->input_len);
    }
    watch(wire, wire->readable, &wire->reading, !wire->held && !wire->ended);
}

static void receive(struct wire *wire)
{
    /* Shared by all connections, since what is not consumed at once is copied out. It is larger
     * than a TLS record, so OpenSSL never keeps back bytes that epoll cannot see. */
    static char buffer[READ_BYTES];

    ssize_t len;
    if (wire->tls) {
        ERR_clear_error();
        len = tls_result(wire, SSL_read(wire->tls, buffer, sizeof(buffer)));
    } else {
        len = recv(wire->fd, buffer, sizeof(buffer), 0);
    }

    if (len > 0) {
        wire->input = buffer;
        wire->input_len = (size_t)len;
        deliver(wire);
    } else if (len == 0 || (errno != EAGAIN && errno != EINTR)) {
        int error = len == 0 ? 0 : errno;
        wire->ended = true;
        watch(wire, wire->readable, &wire->reading, false);
        wire->ops->on_end(wire, error);
    } else if (wire->tls_needs_write) {
        watch(wire, wire->writable, &wire->writing, true);
    }
}

static void become_writable(struct wire *wire)
{
    if (wire_queued(wire) > 0) {
        flush(wire);
        return;
    }
    /* With nothing queued, it was the TLS handshake that had to wait. */
    wire->tls_needs_write = false;
    watch(wire, wire->writable, &wire->writing, false);
    if (wire->reading)
        receive(wire);
}

static void finish_turn(struct wire *wire)
{
    wire->turn_due = false;
    if (!wire->writing)
        flush(wire);
    if (wire->fd < 0)
        return;

    if (wire->error)
        wire->ops->on_end(wire, wire->error);
    else if (wire->held)
        deliver(wire);
}

static void on_event(UNUSED evutil_socket_t fd, short what, void *arg)
{
    struct wire *wire = arg;

    wire->in_callback = true;
    if (what & EV_READ)
        receive(wire);
    else if (what & EV_WRITE)
        become_writable(wire);
    else
        finish_turn(wire);
    wire->in_callback = false;

    if (wire->disposed)
        wire->ops->release(wire);
}

int wire_open(struct wire *wire, struct event_base *base, int fd, SSL *tls,
              const struct wire_ops *ops)
{
    *wire = (struct wire){
        .fd = fd,
        .tls = tls,
        .ops = ops,
        .output = evbuffer_new(),
        .readable = event_new(base, fd, EV_READ | EV_PERSIST, on_event, wire),
        .writable = event_new(base, fd, EV_WRITE | EV_PERSIST, on_event, wire),
        .turn = event_new(base, -1, 0, on_event, wire),
        .reading = true,
    };
    if (wire->output && wire->readable && wire->writable && wire->turn &&
        event_add(wire->readable, NULL) == 0)
        return 0;

    wire_close(wire);
    return -ENOMEM;
}

void wire_pause(struct wire *wire)
{
    wire->paused = true;
}

void wire_resume(struct wire *wire)
{
    wire->paused = false;
    if (wire->held)
        take_turn(wire);
}

void wire_write(struct wire *wire, const void *data, size_t len)
{
    if (wire->fd < 0 || wire->error || len == 0)
        return;
    if (evbuffer_add(wire->output, data, len) < 0)
        wire->error = ENOMEM;
    take_turn(wire);
}

void wire_write_buffer(struct wire *wire, struct evbuffer *data)
{
    if (wire->fd >= 0 && !wire->error && evbuffer_add_buffer(wire->output, data) < 0)
        wire->error = ENOMEM;
    evbuffer_drain(data, evbuffer_get_length(data));
    take_turn(wire);
}

size_t wire_queued(const struct wire *wire)
{
    return wire->output ? evbuffer_get_length(wire->output) : 0;
}

void wire_fail(struct wire *wire, int error)
{
    if (!wire->error)
        wire->error = error;
    take_turn(wire);
}

void wire_shutdown(struct wire *wire)
{
    if (wire->tls) {
        SSL_shutdown(wire->tls);
        ERR_clear_error();
    }
    shutdown(wire->fd, SHUT_WR);
}

/* Frees all but the socket and its TLS state. */
static void dismantle(struct wire *wire)
{
    struct event *events[] = { wire->readable, wire->writable, wire->turn };
    for (size_t i = 0; i < ARRAY_LEN(events); i++)
        if (events[i])
            event_free(events[i]);
    if (wire->output)
        evbuffer_free(wire->output);
    free(wire->held);
    *wire = (struct wire){
        .fd = -1,
        .ops = wire->ops,
        .in_callback = wire->in_callback,
        .disposed = wire->disposed,
    };
}

void wire_close(struct wire *wire)
{
    int fd = wire->fd;
    SSL *tls = wire->tls;
    if (fd < 0)
        return;

    if (!wire->error && !wire->writing)
        send_queued(wire);
    dismantle(wire);
    SSL_free(tls);
    close(fd);
}

void wire_dispose(struct wire *wire)
{
    wire_close(wire);
    wire->disposed = true;
    if (!wire->in_callback)
        wire->ops->release(wire);
}

struct bufferevent *wire_detach(struct wire *wire)
{
    if (wire->fd < 0 || wire->error) {
        wire_close(wire);
        return NULL;
    }

    /* Callers that go on to use the bare socket find the queue empty in all but freak cases. */
    send_queued(wire);

    struct event_base *base = event_get_base(wire->turn);
    struct bufferevent *stream;
    if (wire->tls) {
        /* libevent frees the TLS state even if it fails. */
        stream = bufferevent_openssl_socket_new(base, wire->fd, wire->tls, BUFFEREVENT_SSL_OPEN,
                                                BEV_OPT_CLOSE_ON_FREE);
        wire->tls = NULL;
    } else {
        stream = bufferevent_socket_new(base, wire->fd, BEV_OPT_CLOSE_ON_FREE);
    }
    if (!stream) {
        wire->error = ENOMEM;
        wire_close(wire);
        return NULL;
    }

    bool moved = bufferevent_write_buffer(stream, wire->output) == 0 &&
                 (wire->input_len == 0 || evbuffer_prepend(bufferevent_get_input(stream),
                                                           wire->input, wire->input_len) == 0);
    dismantle(wire);
    if (moved)
        return stream;
    bufferevent_free(stream);
    return NULL;
}
