/* Calls the echo tool over keep-alive connections as fast as it is answered, and checks each
 * answer. Prints the calls a second, and the median and 99th percentile latency in microseconds.
 *
 *     load PORT PATH TOKEN SECONDS SESSION...     one connection for each SESSION; "-" for none */
#include "base/buf.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/str.h"

#include <arpa/inet.h>
#include <err.h>
#include <inttypes.h>
#include <llhttp.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>

#define SAMPLES_MAX (1 << 23)
#define STALL_MS 30000

struct connection {
    int fd;
    llhttp_t parser;
    struct buf head, body;
    uint64_t id, sent_us;
    bool complete;
};

static uint32_t latencies_us[SAMPLES_MAX];
static size_t calls;

static int on_body(llhttp_t *parser, const char *data, size_t len)
{
    buf_add(&CONTAINER_OF(parser, struct connection, parser)->body, data, len);
    return 0;
}

static int on_complete(llhttp_t *parser)
{
    CONTAINER_OF(parser, struct connection, parser)->complete = true;
    return 0;
}

static void send_call(struct connection *c)
{
    static uint64_t last_id;
    char body[256], request[2048];

    c->id = ++last_id;
    int len =
        snprintf(body, sizeof body,
                 "{\"jsonrpc\":\"2.0\",\"id\":%" PRIu64 ",\"method\":\"tools/call\",\"params\":"
                 "{\"name\":\"echo\",\"arguments\":{\"message\":\"call-%" PRIu64 "\"}}}",
                 c->id, c->id);
    len = snprintf(request, sizeof request, "%sContent-Length: %d\r\n\r\n%s", c->head.data, len,
                   body);
    c->sent_us = clock_now_us();
    if (len >= (int)sizeof request || fd_write_all(c->fd, request, (size_t)len) < 0)
        err(1, "send a call");
}

static void check_answer(struct connection *c)
{
    char echo[40];

    snprintf(echo, sizeof echo, "\"call-%" PRIu64 "\"", c->id);
    if (c->parser.status_code != 200 || !strstr(buf_str(&c->body), echo) ||
        !strstr(buf_str(&c->body), "\"result\""))
        errx(1, "call %" PRIu64 ": status %d: %s", c->id, c->parser.status_code, buf_str(&c->body));
    latencies_us[calls++] = (uint32_t)(clock_now_us() - c->sent_us);
    buf_reset(&c->body);
    c->complete = false;
}

static void open_connection(struct connection *c, char **argv, const char *session, int epoll_fd)
{
    static const llhttp_settings_t callbacks = {
        .on_body = on_body,
        .on_message_complete = on_complete,
    };
    const struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_port = htons((uint16_t)strtoul(argv[1], NULL, 10)),
        .sin_addr.s_addr = htonl(INADDR_LOOPBACK),
    };

    c->fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (c->fd < 0 || connect(c->fd, (const struct sockaddr *)&address, sizeof address) < 0 ||
        setsockopt(c->fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)) < 0 ||
        epoll_ctl(epoll_fd, EPOLL_CTL_ADD, c->fd, &(struct epoll_event){ EPOLLIN, { c } }) < 0)
        err(1, "connect");

    llhttp_init(&c->parser, HTTP_RESPONSE, &callbacks);
    buf_addf(&c->head,
             "POST %s HTTP/1.1\r\nHost: 127.0.0.1:%s\r\nAuthorization: Bearer %s\r\n"
             "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
             "MCP-Protocol-Version: 2025-11-25\r\n",
             argv[2], argv[1], argv[3]);
    if (!streq(session, "-"))
        buf_addf(&c->head, "Mcp-Session-Id: %s\r\n", session);
}

static void receive(struct connection *c)
{
    char data[16384];
    ssize_t n = read(c->fd, data, sizeof data);

    if (n <= 0 || llhttp_execute(&c->parser, data, (size_t)n) != HPE_OK)
        errx(1, "the connection was closed or garbled after %zu calls", calls);
    if (!c->complete)
        return;
    check_answer(c);
    send_call(c);
}

static int compare(const void *a, const void *b)
{
    return (*(const uint32_t *)a > *(const uint32_t *)b) -
           (*(const uint32_t *)a < *(const uint32_t *)b);
}

int main(int argc, char **argv)
{
    static struct connection connections[256];
    struct epoll_event ready[ARRAY_LEN(connections)];
    int count = argc - 5, epoll_fd = epoll_create1(EPOLL_CLOEXEC);

    if (count < 1 || count > (int)ARRAY_LEN(connections))
        errx(2, "usage: load PORT PATH TOKEN SECONDS SESSION...");
    for (int i = 0; i < count; i++)
        open_connection(&connections[i], argv, argv[5 + i], epoll_fd);

    uint64_t began_us = clock_now_us(), run_us = (uint64_t)(strtod(argv[4], NULL) * 1e6);
    for (int i = 0; i < count; i++)
        send_call(&connections[i]);
    while (calls == 0 || (clock_now_us() - began_us < run_us && calls < SAMPLES_MAX - 256)) {
        int n = epoll_wait(epoll_fd, ready, count, STALL_MS);
        if (n <= 0)
            errx(1, "no answer after %zu calls", calls);
        for (int i = 0; i < n; i++)
            receive(ready[i].data.ptr);
    }

    double seconds = (double)(clock_now_us() - began_us) / 1e6;
    qsort(latencies_us, calls, sizeof *latencies_us, compare);
    printf("%.0f %" PRIu32 " %" PRIu32 "\n", (double)calls / seconds, latencies_us[calls / 2],
           latencies_us[calls * 99 / 100]);
    return 0;
}
