/* A front's HTTP server, fed the input through a socket as a client's requests, or as those
 * that another host has forwarded. */
#include "base/str.h"
#include "front/forward.h"
#include "tests/fuzz/front_rig.h"

#include <sys/socket.h>
#include <unistd.h>

enum {
    BODY_BYTES = 256,
    INPUT_BYTES = 8192
};

static bool from_host;

static void check_request(const struct http_request *req)
{
    REQUIRE(req->path[0] == '/' && !strpbrk(req->path, "\r\n\t ?#"));
    REQUIRE(!strstr(req->path, "//") && !strstr(req->path, "/../"));
    REQUIRE(!strpbrk(req->query, "\r\n ") && (req->rest[0] == '\0' || req->rest[0] == '/'));
    REQUIRE(req->body_len <= BODY_BYTES && req->body[req->body_len] == '\0');

    if (*req->instance_key)
        REQUIRE(req->caller.access == API_ADMIN || streq(req->caller.id, req->instance_key));
    if (req->caller.access == API_PUBLIC)
        REQUIRE(str_after(req->path, "/health") && req->body_len == 0);
    if (str_after(req->path, "/admin"))
        REQUIRE(req->caller.access == API_ADMIN);

    for (size_t i = 0; i < req->headers.count; i++) {
        const struct http_field *field = &req->headers.fields[i];
        REQUIRE(!http_field_is(field, "X-Bulkhead-Authorization"));
        REQUIRE(!http_field_is(field, FORWARD_CALLER_HEADER) || (from_host && !*req->instance_key));
        REQUIRE(!http_field_is(field, "Cookie") || !*req->instance_key);
        REQUIRE(from_host || !http_field_is(field, "Authorization") ||
                !streq(field->value, "Bearer secret-b"));
    }
}

static void handle(UNUSED void *arg, struct http_request *req)
{
    check_request(req);
    if (!*req->instance_key && http_query_flag(req, "upgrade")) {
        struct bufferevent *stream = http_upgrade(req, "raw");
        if (stream) {
            send(bufferevent_getfd(stream), req->body, req->body_len, MSG_NOSIGNAL);
            bufferevent_free(stream);
        }
    } else if (http_query_flag(req, "abort")) {
        http_abort(req);
    } else if (http_header(req, "Accept") && http_accepts(req, "text/event-stream")) {
        http_sse_begin(req);
        http_sse_send(req, req->path, req->query, req->body, req->body_len);
        http_stream_end(req);
    } else {
        /* As the proxy passes a server's on. */
        for (size_t i = 0; i < req->headers.count; i++)
            http_add_field(req, &req->headers.fields[i]);
        http_respond(req, 200, "text/plain", req->body, req->body_len);
    }
}

/* The input's size picks the pieces that it comes in, their pace, and the socket. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    size = MIN(size, INPUT_BYTES);
    size_t step = size % 3 ? size : 1 + size / 7;
    int fd;

    rig_begin(data, size);
    struct front *front = front_rig_start(handle, BODY_BYTES);
    server_adopt(front, rig_socket_pair(&fd), size % 11 == 0, NULL);
    from_host = TAILQ_FIRST(&front->connections)->from_host = size % 11 == 1;
    for (size_t at = 0; at < size; at += step) {
        send(fd, data + at, MIN(step, size - at), MSG_NOSIGNAL);
        rig_settle();
        rig_advance(size % 5 ? 1 : FRONT_RIG_TIMEOUT_MS / 3);
        front_rig_check(front);
    }
    shutdown(fd, SHUT_WR);
    front_rig_stop(front);
    close(fd);
    rig_end();
    return 0;
}
