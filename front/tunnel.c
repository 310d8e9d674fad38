/* An upgraded connection. Its bytes are the manager's to read, but its TLS is here. Each side is
 * read only as fast as the other takes it. */
#include "base/fd.h"
#include "front/state.h"

#include <sys/socket.h>
#include <unistd.h>

#define PROBE_MS 250

struct tunnel {
    struct duplex inner;
    struct connection *client;
    struct event *hang_up; /* the client may leave while it is not being read */
};

static void copy(struct duplex *from, struct duplex *to)
{
    duplex_write(to, from->input, from->input_len);
    duplex_consume(from, from->input_len);
    if (duplex_queued(to) > HTTP_CONGESTED_BYTES)
        duplex_pause(from);
}

void tunnel_take_input(struct connection *c)
{
    copy(&c->duplex, &c->tunnel->inner);
}

void tunnel_resume(struct connection *c)
{
    duplex_resume(&c->tunnel->inner);
}

static struct tunnel *tunnel_of(struct duplex *inner)
{
    return CONTAINER_OF(inner, struct tunnel, inner);
}

static void on_input(struct duplex *inner)
{
    copy(inner, &tunnel_of(inner)->client->duplex);
}

static void on_sent(struct duplex *inner, UNUSED bool progress)
{
    if (duplex_queued(inner) == 0)
        duplex_resume(&tunnel_of(inner)->client->duplex);
}

static void on_end(struct duplex *inner, UNUSED int error)
{
    connection_finish(tunnel_of(inner)->client);
}

static void release(struct duplex *inner)
{
    free(tunnel_of(inner));
}

static void on_hang_up(evutil_socket_t fd, short what, void *client)
{
    if ((what & EV_CLOSED) || fd_is_reset(fd))
        connection_dispose(client);
}

/* On the Unix socket an fd may come with the bytes, as an import's does. The two are passed on
 * together and at once, so they must be the first that the client sends. */
static ssize_t receive_local(struct duplex *client, char *data, size_t len)
{
    const struct tunnel *tunnel = client->layer_state;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct iovec part = { data, len };
    struct msghdr message = {
        .msg_iov = &part,
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = CMSG_LEN(sizeof(int)),
    };
    ssize_t received = recvmsg(client->fd, &message, 0);
    int fd;

    if (received <= 0 || !CMSG_FIRSTHDR(&message))
        return received;
    memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof fd);
    part.iov_len = (size_t)received;
    bool sent = duplex_queued(&tunnel->inner) == 0 &&
                sendmsg(tunnel->inner.fd, &message, MSG_NOSIGNAL) == received;
    close(fd);
    errno = sent ? EAGAIN : EPROTO;
    return -1;
}

void tunnel_begin(struct connection *c, const char *protocol, int fd)
{
    static const struct duplex_ops ops = { on_input, on_sent, on_end, release };
    static const struct duplex_layer local = { .receive = receive_local };
    static const char status[] = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\n";
    struct tunnel *tunnel = c->tunnel = calloc(1, sizeof *tunnel);

    if (!tunnel) {
        close(fd);
        connection_dispose(c);
        return;
    }
    tunnel->client = c;
    tunnel->hang_up =
        event_new(c->front->base, c->duplex.fd, EV_CLOSED | EV_PERSIST, on_hang_up, c);
    reply_add_header(c, "Upgrade", protocol);
    buf_add_str(&c->reply_fields, "\r\n");
    if (duplex_open(&tunnel->inner, c->front->base, fd, &ops) < 0 || c->reply_fields.failed ||
        !tunnel->hang_up || event_add(tunnel->hang_up, TIMEVAL_MS(PROBE_MS)) < 0) {
        connection_dispose(c);
        return;
    }

    duplex_write(&c->duplex, status, sizeof status - 1);
    duplex_write(&c->duplex, c->reply_fields.data, c->reply_fields.len);
    if (c->local) {
        c->duplex.layer = &local;
        c->duplex.layer_state = tunnel;
    }
    caps_release(c); /* the manager limits these */
    c->phase = PHASE_TUNNEL;
    c->progress.keep_alive = false;
    c->read_deadline_ms = c->write_deadline_ms = 0;
    duplex_resume(&c->duplex);
}

void tunnel_free(struct tunnel *tunnel)
{
    if (!tunnel)
        return;
    if (tunnel->client->local)
        tunnel->client->duplex.layer = NULL;
    event_drop(&tunnel->hang_up);
    duplex_dispose(&tunnel->inner);
}
