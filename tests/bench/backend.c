/* An HTTP server that answers load.c's calls and little else, so that a proxy in front of it is
 * what gets measured.
 *
 *     backend PORT */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

struct client {
    int fd;
    size_t len;
    char data[8192];
};

/* The digits that follow a text, or "0". */
static const char *number_after(const char *body, const char *text, int *ret_len)
{
    const char *at = strstr(body, text);

    at = at ? at + strlen(text) : "0";
    at += *at == ' ';
    *ret_len = (int)strspn(at, "0123456789");
    return at;
}

static bool answer(int fd, const char *request_body)
{
    char body[256], response[512];
    int id_len, call_len;
    const char *id = number_after(request_body, "\"id\":", &id_len);
    const char *call = number_after(request_body, "call-", &call_len);

    int len = snprintf(body, sizeof body,
                       "{\"jsonrpc\":\"2.0\",\"id\":%.*s,\"result\":{\"content\":"
                       "[{\"type\":\"text\",\"text\":\"call-%.*s\"}]}}",
                       id_len, id, call_len, call);
    len = snprintf(response, sizeof response,
                   "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
                   "Content-Length: %d\r\n\r\n%s",
                   len, body);
    return send(fd, response, (size_t)len, MSG_NOSIGNAL) == len;
}

/* Returns false when the connection is over. No client here pipelines. */
static bool serve(struct client *c)
{
    ssize_t n = read(c->fd, c->data + c->len, sizeof c->data - 1 - c->len);
    if (n <= 0)
        return false;
    c->len += (size_t)n;
    c->data[c->len] = '\0';

    const char *end = strstr(c->data, "\r\n\r\n");
    const char *length = strstr(c->data, "ength: ");
    if (!end || strlen(end + 4) < (length ? strtoul(length + 7, NULL, 10) : 0))
        return true;
    c->len = 0;
    return answer(c->fd, end + 4);
}

static void admit(int listener, int epoll_fd)
{
    struct client *c = calloc(1, sizeof *c);

    if (!c || (c->fd = accept(listener, NULL, NULL)) < 0 ||
        epoll_ctl(epoll_fd, EPOLL_CTL_ADD, c->fd, &(struct epoll_event){ EPOLLIN, { c } }) < 0)
        err(1, "accept");
}

int main(int argc, char **argv)
{
    if (argc != 2)
        errx(2, "usage: backend PORT");

    const struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_port = htons((unsigned short)strtoul(argv[1], NULL, 10)),
        .sin_addr.s_addr = htonl(INADDR_LOOPBACK),
    };
    int listener = socket(AF_INET, SOCK_STREAM, 0), epoll_fd = epoll_create1(0);
    if (listener < 0 || setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)) ||
        bind(listener, (const struct sockaddr *)&address, sizeof address) < 0 ||
        listen(listener, SOMAXCONN) < 0 ||
        epoll_ctl(epoll_fd, EPOLL_CTL_ADD, listener, &(struct epoll_event){ EPOLLIN, { 0 } }) < 0)
        err(1, "listen");

    for (;;) {
        struct epoll_event ready[64];
        int n = epoll_wait(epoll_fd, ready, 64, -1);

        for (int i = 0; i < n; i++) {
            struct client *c = ready[i].data.ptr;

            if (!c) {
                admit(listener, epoll_fd);
            } else if (!serve(c)) {
                close(c->fd);
                free(c);
            }
        }
    }
}
