#include "cli/relay.h"

#include "base/fd.h"
#include "cli/output.h"

#include <poll.h>
#include <string.h>
#include <sys/socket.h>

struct relay {
    int fd;
    bool input_ended;
    int exit_status; /* -1 until it is known */
    size_t outgoing_length, outgoing_sent;
    size_t incoming_length;
    uint8_t outgoing[FRAME_HEAD_BYTES + FRAME_DATA_MAX];
    uint8_t incoming[FRAME_HEAD_BYTES + FRAME_DATA_MAX];
};

static bool try_again(void)
{
    return errno == EINTR || errno == EAGAIN;
}

/* Never blocks: the process may not read again until we have taken its output. */
static void send_outgoing(struct relay *relay)
{
    ssize_t count =
        send(relay->fd, relay->outgoing + relay->outgoing_sent,
             relay->outgoing_length - relay->outgoing_sent, MSG_DONTWAIT | MSG_NOSIGNAL);

    if (count >= 0) {
        relay->outgoing_sent += (size_t)count;
    } else if (!try_again()) { /* what is left to read says why */
        relay->outgoing_sent = relay->outgoing_length;
        relay->input_ended = true;
    }
}

static void read_input(struct relay *relay)
{
    ssize_t count = read(STDIN_FILENO, relay->outgoing + FRAME_HEAD_BYTES, FRAME_DATA_MAX);
    if (count < 0 && try_again())
        return;

    size_t length = (size_t)MAX(count, 0);
    frame_write_head(relay->outgoing, FRAME_STDIN, length);
    relay->input_ended = length == 0;
    relay->outgoing_length = FRAME_HEAD_BYTES + length;
    relay->outgoing_sent = 0;
    send_outgoing(relay);
}

static int write_output(FILE *stream, const uint8_t *data, size_t length, struct error *err)
{
    struct pollfd target = { .fd = fileno(stream), .events = POLLOUT };

    if (isatty(target.fd)) {
        output_text(stream, (const char *)data, length);
        fflush(stream);
        return 0;
    }
    /* Whoever started us may have left the pipe non-blocking. */
    for (size_t written = 0; written < length;) {
        ssize_t count = write(target.fd, data + written, length - written);
        if (count >= 0)
            written += (size_t)count;
        else if (try_again())
            poll(&target, 1, -1);
        else
            return error_set(err, errno, "write the output");
    }
    return 0;
}

static int handle_frame(struct relay *relay, const uint8_t *frame, struct error *err)
{
    const uint8_t *data = frame + FRAME_HEAD_BYTES;
    size_t length = frame_length(frame);

    if (frame[0] == FRAME_STDOUT || frame[0] == FRAME_STDERR)
        return write_output(frame[0] == FRAME_STDOUT ? stdout : stderr, data, length, err);
    if (frame[0] == FRAME_ERROR)
        return error_say(err, EIO, "%.*s", (int)length, (const char *)data);
    if (frame[0] != FRAME_EXIT || length != 1)
        return error_say(err, EPROTO, "the daemon sent a frame of an unknown kind");
    relay->exit_status = data[0];
    return 0;
}

static int receive(struct relay *relay, struct error *err)
{
    ssize_t count = read(relay->fd, relay->incoming + relay->incoming_length,
                         sizeof(relay->incoming) - relay->incoming_length);
    if (count < 0 && try_again())
        return 0;
    if (count <= 0)
        return error_say(err, ECONNRESET,
                         "the daemon closed the connection before the process "
                         "ended; it was stopped or reloaded");

    const uint8_t *frame = relay->incoming;
    size_t left = relay->incoming_length + (size_t)count;
    while (left >= FRAME_HEAD_BYTES) {
        size_t size = FRAME_HEAD_BYTES + frame_length(frame);
        if (size > sizeof(relay->incoming))
            return error_say(err, EPROTO, "the daemon sent a frame that is too long");
        if (size > left)
            break;
        if (handle_frame(relay, frame, err) < 0)
            return error_code(err);
        frame += size;
        left -= size;
    }
    memmove(relay->incoming, frame, left);
    relay->incoming_length = left;
    return 0;
}

int relay_stdio(int fd, struct error *err)
{
    AUTO_FREE struct relay *relay = calloc(1, sizeof(*relay));
    if (!relay)
        return error_oom(err);
    relay->fd = fd;
    relay->exit_status = -1;

    while (relay->exit_status < 0) {
        bool sending = relay->outgoing_sent < relay->outgoing_length;
        struct pollfd ready[] = {
            { .fd = fd, .events = (short)(POLLIN | (sending ? POLLOUT : 0)) },
            { .fd = sending || relay->input_ended ? -1 : STDIN_FILENO, .events = POLLIN },
        };

        if (poll(ready, ARRAY_LEN(ready), -1) < 0 && errno != EINTR)
            return error_set(err, errno, "wait for input");
        if (ready[0].revents & POLLOUT)
            send_outgoing(relay);
        if ((ready[0].revents & ~POLLOUT) && receive(relay, err) < 0)
            return error_code(err);
        if (ready[1].revents)
            read_input(relay);
    }
    return relay->exit_status;
}
