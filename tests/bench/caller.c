#include "tests/bench/caller.h"

#include "base/fd.h"
#include "base/str.h"

#include <arpa/inet.h>
#include <err.h>
#include <inttypes.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>

enum {
    STALL_SECONDS = 60
};

static int on_body(llhttp_t *parser, const char *data, size_t len)
{
    buf_add(&CONTAINER_OF(parser, struct caller, parser)->body, data, len);
    return 0;
}

static int on_complete(llhttp_t *parser)
{
    CONTAINER_OF(parser, struct caller, parser)->complete = true;
    return 0;
}

void caller_init(struct caller *c, const char *port, char *const door[3])
{
    const struct addrinfo hints = { .ai_family = AF_INET, .ai_socktype = SOCK_STREAM };
    const char *colon = strchr(port, ':');
    const char *plain = getenv("PLAIN_HOST") ?: "127.0.0.1";
    AUTO_FREE char *host = colon ? strndup(port, (size_t)(colon - port)) : strdup(plain);
    struct addrinfo *found;

    port = colon ? colon + 1 : port;
    if (!host || getaddrinfo(host, port, &hints, &found) != 0)
        errx(1, "cannot look the host up");
    *c = (struct caller){ .fd = -1, .tls = colon ? SSL_CTX_new(TLS_client_method()) : NULL };
    memcpy(&c->address, found->ai_addr, sizeof c->address);
    freeaddrinfo(found);
    c->tool = getenv("ECHO_TOOL") ?: "echo";
    buf_addf(&c->head,
             "POST %s HTTP/1.1\r\nHost: %s:%s\r\nAuthorization: Bearer %s\r\n"
             "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
             "MCP-Protocol-Version: 2025-11-25\r\n",
             door[0], host, port, door[1]);
    if (!streq(door[2], "-"))
        buf_addf(&c->head, "Mcp-Session-Id: %s\r\n", door[2]);
}

static bool start_tls(struct caller *c)
{
    SSL_free(c->session);
    c->session = SSL_new(c->tls);
    return c->session && SSL_set_fd(c->session, c->fd) && SSL_connect(c->session) == 1;
}

bool caller_connect(struct caller *c)
{
    static const llhttp_settings_t callbacks = {
        .on_body = on_body,
        .on_message_complete = on_complete,
    };
    const struct timeval stall = { .tv_sec = STALL_SECONDS };

    llhttp_init(&c->parser, HTTP_RESPONSE, &callbacks);
    fd_close(&c->fd);
    c->fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    return c->fd >= 0 &&
           connect(c->fd, (const struct sockaddr *)&c->address, sizeof c->address) == 0 &&
           setsockopt(c->fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)) == 0 &&
           setsockopt(c->fd, SOL_SOCKET, SO_RCVTIMEO, &stall, sizeof stall) == 0 &&
           (!c->tls || start_tls(c));
}

bool caller_send(struct caller *c)
{
    static uint64_t last_id;
    char body[256], request[2048], mark[48] = "";

    c->id = ++last_id;
    c->complete = false;
    buf_reset(&c->body);
    int len =
        snprintf(body, sizeof body,
                 "{\"jsonrpc\":\"2.0\",\"id\":%" PRIu64 ",\"method\":\"tools/call\",\"params\":"
                 "{\"name\":\"%s\",\"arguments\":{\"message\":\"call-%" PRIu64 "\"}}}",
                 c->id, c->tool, c->id);
    if (c->tls) /* for nginx, which can echo only a header */
        snprintf(mark, sizeof mark, "X-Call: call-%" PRIu64 "\r\n", c->id);
    len = snprintf(request, sizeof request, "%s%sContent-Length: %d\r\n\r\n%s", c->head.data, mark,
                   len, body);
    if (len >= (int)sizeof request)
        errx(2, "the request is too long");
    return (c->tls ? SSL_write(c->session, request, len)
                   : send(c->fd, request, (size_t)len, MSG_NOSIGNAL)) == len;
}

int caller_receive(struct caller *c)
{
    static unsigned failures;
    char data[16384], echo[40];
    ssize_t n = c->tls ? SSL_read(c->session, data, sizeof data) : read(c->fd, data, sizeof data);

    if (n <= 0 || llhttp_execute(&c->parser, data, (size_t)n) != HPE_OK) {
        if (failures++ == 0)
            warnx("call %" PRIu64 ": the connection was closed, garbled or stalled", c->id);
        return -1;
    }
    if (!c->complete)
        return 0;

    const char *body = buf_str(&c->body);
    snprintf(echo, sizeof echo, "\"call-%" PRIu64 "\"", c->id);
    if (c->parser.status_code == 200 && strstr(body, echo) && strstr(body, "\"result\""))
        return 1;
    if (failures++ == 0)
        warnx("call %" PRIu64 ": status %d: %s", c->id, c->parser.status_code, body);
    return -1;
}
