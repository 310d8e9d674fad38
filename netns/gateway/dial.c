#include "netns/gateway/dial.h"

#include <netinet/tcp.h>
#include <string.h>

#include "base/clock.h"
#include "base/fd.h"
#include "netns/gateway/resolver.h"

#define CONNECT_TIMEOUT_MS 30000
#define CONNECT_TIMEOUT_WITH_OTHERS_MS 4000
#define PROXY_TIMEOUT_MS 60000
#define PROXY_HEAD_MAX (16 * KIB)
#define KEEPALIVE_IDLE_S 60
#define KEEPALIVE_INTERVAL_S 15
#define UNSENT_BYTES_MAX (512 * KIB)

struct dial {
    struct gateway *gateway;
    struct dial_request request;
    size_t next_address;
    int fd;
    struct event *event;

    bool by_proxy;
    bool resolving;      /* the resolver holds a pointer to us */
    struct buf exchange; /* the request to the proxy, and then its answer */
    uint64_t deadline_ms;

    dial_done_fn *done; /* NULL once cancelled */
    void *userdata;
};

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof(value));
}

void dial_tune_socket(int fd, int buffer_bytes)
{
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_S);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_S);
    if (buffer_bytes > 0) {
        set_option(fd, SOL_SOCKET, SO_RCVBUF, buffer_bytes);
        set_option(fd, SOL_SOCKET, SO_SNDBUF, buffer_bytes);
    } else {
        set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES_MAX);
    }
}

static void free_dial(struct dial *dial)
{
    event_free(dial->event);
    fd_close(&dial->fd);
    buf_wipe(&dial->exchange);
    free(dial);
}

void dial_cancel(struct dial *dial)
{
    if (dial && dial->resolving)
        dial->done = NULL;
    else if (dial)
        free_dial(dial);
}

/* `err` is NULL on success. */
static void finish(struct dial *dial, const struct error *err)
{
    dial_done_fn *done = dial->done;
    void *userdata = dial->userdata;
    const int fd = err ? error_code(err) : take_fd(&dial->fd);
    const bool direct = !err && !dial->by_proxy;
    const struct address peer = dial->request.addresses[direct ? dial->next_address - 1 : 0];

    free_dial(dial);
    done(userdata, fd, direct ? &peer : NULL, err);
}

static void fail(struct dial *dial, int code)
{
    struct error err;

    if (dial->by_proxy)
        error_format(&err, code, true, "the proxy %s", dial->gateway->options.proxy.host);
    else
        error_format(&err, code, false, "%s", strerror(code));
    finish(dial, &err);
}

static void await(struct dial *dial, short what, event_callback_fn next, uint64_t timeout_ms)
{
    event_assign(dial->event, dial->gateway->base, dial->fd, what, next, dial);
    if (event_add(dial->event, TIMEVAL_MS(timeout_ms)) < 0)
        fail(dial, ENOMEM);
}

static void on_proxy_answer(int fd, short what, void *userdata)
{
    struct dial *dial = userdata;
    const size_t had = dial->exchange.len;
    const size_t room = PROXY_HEAD_MAX - had;
    unsigned status;

    char *end = buf_reserve(&dial->exchange, room);
    if (!end || (what & EV_TIMEOUT)) {
        fail(dial, end ? ETIMEDOUT : ENOMEM);
        return;
    }
    const ssize_t size = recv(fd, end, room, MSG_PEEK);
    if (size <= 0) {
        fail(dial, size < 0 ? errno : ECONNRESET);
        return;
    }

    /* What follows the head is the server's first words, and stays in the socket. */
    const int head = proxy_read_answer(dial->exchange.data, had + (size_t)size, &status);
    const size_t used = head > 0 ? (size_t)head - had : (size_t)size;
    if (head < 0 || (head == 0 && used == room) || recv(fd, end, used, 0) != (ssize_t)used) {
        fail(dial, EPROTO);
        return;
    }
    buf_commit(&dial->exchange, used);

    if (head == 0) {
        const uint64_t now_ms = clock_now_ms();
        await(dial, EV_READ, on_proxy_answer, MAX(dial->deadline_ms, now_ms) - now_ms);
    } else if (status / 100 == 2) {
        finish(dial, NULL);
    } else {
        struct error err;
        error_format(&err, ECONNREFUSED, false, "the proxy answered %u%s", status,
                     status == 407 ? "; put a valid user and password in HTTPS_PROXY" : "");
        finish(dial, &err);
    }
}

static void ask_proxy(struct dial *dial)
{
    /* A new socket has room for a request this small. */
    const ssize_t sent = send(dial->fd, dial->exchange.data, dial->exchange.len, MSG_NOSIGNAL);
    if (sent != (ssize_t)dial->exchange.len) {
        fail(dial, sent < 0 ? errno : EMSGSIZE);
        return;
    }
    buf_wipe(&dial->exchange);
    dial->deadline_ms = clock_now_ms() + PROXY_TIMEOUT_MS;
    await(dial, EV_READ, on_proxy_answer, PROXY_TIMEOUT_MS);
}

static void try_next_address(struct dial *dial, int last_code);

static void on_connected(int fd, short what, void *userdata)
{
    struct dial *dial = userdata;
    int code = ETIMEDOUT;
    socklen_t size = sizeof(code);

    if (!(what & EV_TIMEOUT) && getsockopt(fd, SOL_SOCKET, SO_ERROR, &code, &size) < 0)
        code = errno;
    if (code != 0)
        try_next_address(dial, code);
    else if (dial->by_proxy)
        ask_proxy(dial);
    else
        finish(dial, NULL);
}

static int start_connecting(struct dial *dial, const struct address *address)
{
    struct sockaddr_storage peer;
    const socklen_t size = address_to_sockaddr(address, dial->request.port, &peer);

    fd_close(&dial->fd);
    dial->fd = socket(peer.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (dial->fd < 0)
        return errno;
    dial_tune_socket(dial->fd, dial->request.buffer_bytes);
    return connect(dial->fd, (struct sockaddr *)&peer, size) < 0 && errno != EINPROGRESS ? errno
                                                                                         : 0;
}

static void try_next_address(struct dial *dial, int last_code)
{
    while (dial->next_address < dial->request.address_count) {
        const int code = start_connecting(dial, &dial->request.addresses[dial->next_address++]);
        if (code == 0) {
            const bool others = dial->next_address < dial->request.address_count;
            await(dial, EV_WRITE, on_connected,
                  others ? CONNECT_TIMEOUT_WITH_OTHERS_MS : CONNECT_TIMEOUT_MS);
            return;
        }
        /* That the host lacks a family says less than an earlier address's answer. */
        if (dial->next_address == 1 || (code != EAFNOSUPPORT && code != EADDRNOTAVAIL))
            last_code = code;
    }
    fail(dial, last_code);
}

static void on_proxy_addresses(void *userdata, UNUSED int rcode,
                               const struct resolver_addresses *found)
{
    struct dial *dial = userdata;
    struct error err;

    dial->resolving = false;
    if (!dial->done) {
        free_dial(dial);
    } else if (found->count == 0) {
        error_format(&err, EHOSTUNREACH, false, "the proxy's name %s does not resolve",
                     dial->gateway->options.proxy.host);
        finish(dial, &err);
    } else {
        dial->request.address_count = MIN(found->count, DIAL_ADDRESSES_MAX);
        memcpy(dial->request.addresses, found->addresses,
               dial->request.address_count * sizeof(found->addresses[0]));
        try_next_address(dial, EHOSTUNREACH);
    }
}

static void on_start(UNUSED int fd, UNUSED short what, void *userdata)
{
    struct dial *dial = userdata;
    const struct proxy *proxy = &dial->gateway->options.proxy;

    if (dial->by_proxy) {
        dial->request.port = proxy->port;
        dial->request.address_count = 1;
        if (!address_parse(proxy->host, &dial->request.addresses[0])) {
            dial->resolving = true;
            resolver_find_addresses(dial->gateway->resolver, proxy->host, on_proxy_addresses, dial);
            return;
        }
    }
    try_next_address(dial, EHOSTUNREACH);
}

struct dial *dial_start(struct gateway *gateway, const struct dial_request *request,
                        dial_done_fn *done, void *userdata)
{
    AUTO_FREE struct dial *dial = malloc(sizeof(*dial));
    if (!dial)
        return NULL;

    *dial = (struct dial){
        .gateway = gateway,
        .request = *request,
        .fd = -1,
        .event = evtimer_new(gateway->base, on_start, dial),
        .by_proxy = request->tunnel != NULL,
        .done = done,
        .userdata = userdata,
    };
    if (!dial->event)
        return NULL;

    if (dial->by_proxy)
        proxy_write_request(&gateway->options.proxy, take_ptr(dial->request.tunnel),
                            &dial->exchange);
    if (dial->exchange.failed) {
        free_dial(take_ptr(dial));
        return NULL;
    }
    event_active(dial->event, EV_TIMEOUT, 0);
    return take_ptr(dial);
}
