#include "cli/connection.h"

#include "base/buf.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/str.h"
#include "base/units.h"
#include "cli/places.h"
#include "cli/remote.h"
#include "cli/sockets.h"

#include <limits.h>
#include <llhttp.h>
#include <poll.h>
#include <sys/socket.h>

struct reader {
    llhttp_t parser;
    struct daemon_request *request;
    struct error *err;
    char name[32]; /* of the header that is being read; a longer one is not one that we want */
    int result;    /* 1 once the reply is over, or a negative errno */
};

static const char *chosen_socket;

void connection_use_socket(const char *path)
{
    chosen_socket = path;
}

static bool nobody_listens(int result)
{
    return result == -ENOENT || result == -ECONNREFUSED || result == -ENOTDIR;
}

static int connect_to(const char *path, struct error *err)
{
    int fd = sockets_connect_unix(path);

    if (nobody_listens(fd))
        return error_say(err, ENOENT,
                         "no daemon answers at %s; start one with 'bulkhead serve', or set "
                         "BULKHEAD_SOCKET to its socket",
                         path);
    if (fd == -EACCES)
        return error_say(err, EACCES,
                         "this account may not use the daemon at %s; use sudo, or join the "
                         "daemon's group (adduser \"$USER\" bulkhead) and log in again",
                         path);
    if (fd < 0)
        return error_set(err, fd, "connect to %s", path);
    return fd;
}

static int connect_daemon(struct error *err)
{
    if (chosen_socket)
        return connect_to(chosen_socket, err);
    if (remote_is_set())
        return remote_connect(err);

    bool named = false;
    AUTO_FREE char *path = places_socket(&named);
    if (!path)
        return connect_to(PLACES_SYSTEM_SOCKET, err);

    int fd = connect_to(path, err);
    if (fd != -ENOENT || named)
        return fd;

    struct error system_err = { 0 };
    fd = connect_to(PLACES_SYSTEM_SOCKET, &system_err);
    if (fd < 0 && (fd != -ENOENT || geteuid() == 0))
        *err = system_err;
    return fd;
}

int connection_probe(struct error *err)
{
    AUTO_CLOSE int fd = connect_daemon(err);

    return fd < 0 ? fd : 0;
}

int connection_send(int fd, const void *data, size_t length)
{
    for (size_t sent = 0; sent < length;) {
        ssize_t count = send(fd, (const char *)data + sent, length - sent, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR)
            return -errno;
        sent += (size_t)MAX(count, 0);
    }
    return 0;
}

static int send_request(int fd, const struct daemon_request *request, struct error *err)
{
    const char *body = request->body ? request->body : "";
    CLEANUP(buf_wipe) struct buf head = { 0 };

    if (chosen_socket || !remote_is_set())
        buf_addf(&head, "%s %s HTTP/1.1\r\nHost: localhost\r\n", request->method, request->target);
    else if (remote_begin_head(&head, request->method, request->target, err) < 0)
        return error_code(err);
    buf_addf(&head, "%s%sContent-Length: %zu\r\n\r\n", request->headers ? request->headers : "",
             request->body ? "Content-Type: application/json\r\n" : "", strlen(body));
    if (head.failed)
        return error_oom(err);

    int r = connection_send(fd, head.data, head.len);
    if (r == 0)
        r = connection_send(fd, body, strlen(body));
    /* The daemon may refuse a request by its head alone, and then its reply says why. */
    if (r < 0 && r != -EPIPE && r != -ECONNRESET)
        return error_set(err, r, "write to the daemon");
    return 0;
}

static void append(char *text, size_t size, const char *more, size_t length)
{
    size_t used = strlen(text);

    snprintf(text + used, size - used, "%.*s", (int)length, more);
}

static int on_header_name(llhttp_t *parser, const char *at, size_t length)
{
    struct reader *reader = parser->data;

    append(reader->name, sizeof(reader->name), at, length);
    return 0;
}

static int on_header_value(llhttp_t *parser, const char *at, size_t length)
{
    struct reader *reader = parser->data;
    struct daemon_request *request = reader->request;

    if (strcasecmp(reader->name, "Content-Type") == 0)
        append(request->content_type, sizeof(request->content_type), at, length);
    else if (strcasecmp(reader->name, "Mcp-Session-Id") == 0)
        append(request->session_id, sizeof(request->session_id), at, length);
    else if (strcasecmp(reader->name, "Bulkhead-Unreachable") == 0)
        append(request->unreachable, sizeof(request->unreachable), at, length);
    else if (strcasecmp(reader->name, "Bulkhead-Moving") == 0)
        append(request->moving, sizeof(request->moving), at, length);
    return 0;
}

static int on_header_end(llhttp_t *parser)
{
    struct reader *reader = parser->data;

    reader->name[0] = '\0';
    return 0;
}

static int on_head_end(llhttp_t *parser)
{
    struct reader *reader = parser->data;

    reader->request->status = parser->status_code;
    if (reader->request->on_head)
        reader->request->on_head();
    return 0;
}

static int on_body(llhttp_t *parser, const char *at, size_t length)
{
    struct reader *reader = parser->data;

    reader->result = reader->request->on_body(reader->request, at, length, reader->err);
    return reader->result == 0 ? 0 : -1;
}

static int on_reply_end(llhttp_t *parser)
{
    struct reader *reader = parser->data;

    reader->result = 1;
    return HPE_PAUSED;
}

static int wait_readable(int fd, const struct daemon_request *request, uint64_t start_ms,
                         struct error *err)
{
    while (request->timeout_ms > 0) {
        uint64_t spent_ms = clock_now_ms() - start_ms;
        char text[UNITS_TEXT_SIZE];

        if (spent_ms >= request->timeout_ms)
            return error_say(err, ETIMEDOUT, "no answer within %s",
                             format_duration(request->timeout_ms, text));
        struct pollfd wanted = { .fd = fd, .events = POLLIN };
        if (poll(&wanted, 1, (int)MIN(request->timeout_ms - spent_ms, INT_MAX)) > 0)
            break;
    }
    return 0;
}

static int read_reply(int fd, struct daemon_request *request, struct error *err)
{
    static const llhttp_settings_t callbacks = {
        .on_header_field = on_header_name,
        .on_header_value = on_header_value,
        .on_header_value_complete = on_header_end,
        .on_headers_complete = on_head_end,
        .on_body = on_body,
        .on_message_complete = on_reply_end,
    };
    struct reader reader = { .request = request, .err = err };
    const uint64_t start_ms = clock_now_ms();
    /* Another protocol may follow the head, and its bytes are not ours to take. */
    const bool upgrading = request->headers && strstr(request->headers, "Upgrade:");

    llhttp_init(&reader.parser, HTTP_RESPONSE, &callbacks);
    reader.parser.data = &reader;
    while (reader.result == 0) {
        char data[32 * KIB];

        if (wait_readable(fd, request, start_ms, err) < 0)
            return error_code(err);
        ssize_t count = read(fd, data, upgrading ? 1 : sizeof(data));
        if (count < 0 && errno == EINTR)
            continue;

        llhttp_errno_t status = count > 0 ? llhttp_execute(&reader.parser, data, (size_t)count)
                                          : llhttp_finish(&reader.parser);
        if (reader.result == 0 && count <= 0)
            return error_say(err, ECONNRESET,
                             "the daemon closed the connection early; its log may say why");
        if (reader.result == 0 && status != HPE_OK)
            return error_say(err, EPROTO, "the daemon's reply is not HTTP: %s",
                             llhttp_get_error_reason(&reader.parser));
    }
    return MIN(reader.result, 0);
}

int connection_perform(struct daemon_request *request, struct error *err)
{
    AUTO_CLOSE int fd = connect_daemon(err);

    if (fd < 0 || send_request(fd, request, err) < 0 || read_reply(fd, request, err) < 0)
        return error_code(err);
    return take_fd(&fd);
}
