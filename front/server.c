/* Accepting connections, and the timer that holds them all to their deadlines. */
#include "front/state.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    SWEEP_MS = 250,
    CLOSING_SWEEP_MS = 2,
    LOCAL_RESERVE = 64, /* the operator gets in even when the network has taken every place */
};

static void arm_sweep(struct front *front)
{
    if (!evtimer_pending(front->sweep, NULL))
        evtimer_add(front->sweep, TIMEVAL_MS(front->closing ? CLOSING_SWEEP_MS : SWEEP_MS));
}

/* Gives up the connection that has waited longest without an admitted request, so that strangers
 * who idle, dawdle or do not read cannot keep a real client out. */
static bool make_room(struct front *front)
{
    struct connection *c;

    TAILQ_FOREACH(c, &front->connections, link) {
        if (!c->progress.admitted && !c->tail.queued) {
            connection_dispose(c);
            return true;
        }
    }
    return false;
}

/* A front can close only its own, so past the limit it falls to those that have more than their
 * share. */
static bool must_make_room(const struct front *front, size_t coming, size_t places)
{
    return (caps_own(front, GAUGE_CONNECTIONS) + coming) * front->count > places &&
           caps_total(front, GAUGE_CONNECTIONS) + coming > places;
}

/* A connection that has sent nothing yet is about to: closing it would fail a request that the
 * client cannot know to be safe to repeat. */
static bool is_between_requests(const struct connection *c)
{
    return c->phase == PHASE_IDLE && c->head.text.data && duplex_queued(&c->duplex) == 0;
}

/* Whether a request is being read, handled or sent, apart from an endless stream. */
static bool is_busy(const struct connection *c)
{
    if (c->phase == PHASE_TUNNEL ||
        (c->from_host && c->phase == PHASE_IDLE && duplex_queued(&c->duplex) == 0))
        return false;
    if (c->phase == PHASE_HANDLING)
        return !c->progress.responding || !mux_is_endless(&c->request, c->progress.events);
    return c->phase == PHASE_CLOSING ? duplex_queued(&c->duplex) > 0 : !is_between_requests(c);
}

static void watch_closing(struct front *front)
{
    const struct connection *c;

    TAILQ_FOREACH(c, &front->connections, link) {
        if (is_busy(c)) {
            arm_sweep(front);
            return;
        }
    }
    trunk_signal(front->manager.trunk, FRONT_IDLE);
}

/* One timer for all, so that a request costs no work on the loop's heap of timers. */
static void on_sweep(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct front *front = arg;
    uint64_t now_ms = clock_now_ms();
    struct connection *c;

    TAILQ_FOREACH(c, &front->connections, link)
        connection_tick(c, now_ms);
    if (front->closing) {
        watch_closing(front);
        return;
    }
    while (must_make_room(front, 0, front->settings.connections + LOCAL_RESERVE) &&
           make_room(front))
        continue;
    if (front->listener)
        event_add(front->listener, NULL);
    if (!TAILQ_EMPTY(&front->connections))
        arm_sweep(front);
}

static void turn_away(int fd, bool plain)
{
#define BODY                                            \
    "{\"error\":\"too_many_connections\",\"code\":503," \
    "\"message\":\"every connection is in use (BULKHEAD_MAX_CONNECTIONS)\"}"
    static const char response[] =
        "HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\n"
        "Content-Type: application/json\r\nConnection: close\r\n\r\n" BODY;
#undef BODY
    if (plain) {
        /* Unread input would turn the close into a reset. */
        recv(fd, NULL, SIZE_MAX / 2, MSG_TRUNC);
        send(fd, response, sizeof(response) - 1, MSG_NOSIGNAL);
    }
    close(fd);
}

static void adopt(struct front *front, int fd, struct ssl_ctx_st *tls, bool local,
                  struct tenant *hub)
{
    size_t places = front->settings.connections + (local ? LOCAL_RESERVE : 0);
    bool full = must_make_room(front, 1, places) && !make_room(front) &&
                caps_own(front, GAUGE_CONNECTIONS) >= places;

    if (full || caps_total(front, GAUGE_REQUESTS) >= places) {
        turn_away(fd, !tls);
        return;
    }
    arm_sweep(front);
    connection_new(front, fd, tls, local, hub);
}

void server_adopt(struct front *front, int fd, bool local, struct tenant *hub)
{
    adopt(front, fd, local || hub ? NULL : front->tls, local, hub);
}

void server_adopt_host(struct front *front, int fd, struct ssl_ctx_st *tls)
{
    adopt(front, fd, tls, false, NULL);
}

bool server_has_calls(const struct front *front, const struct upstream *upstream)
{
    const struct connection *c;

    TAILQ_FOREACH(c, &front->connections, link)
        if (c->progress.upstream == upstream && !connection_is_listening(c))
            return true;
    return false;
}

/* One at a time, so that a burst of clients spreads over the fronts. */
static void on_acceptable(evutil_socket_t listen_fd, UNUSED short what, void *arg)
{
    struct front *front = arg;
    int fd = accept4(listen_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

    if (fd >= 0) {
        server_adopt(front, fd, false, NULL);
    } else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED && !make_room(front)) {
        /* Out of descriptors, the listener would stay ready and spin the loop. */
        event_del(front->listener);
        arm_sweep(front);
    }
}

/* Accepted sockets inherit these. The probes find a peer that vanished during a quiet stream. */
static int tune_tcp(int fd)
{
    static const struct {
        int level, name, value;
    } options[] = {
        { IPPROTO_TCP, TCP_NODELAY, 1 },   { SOL_SOCKET, SO_KEEPALIVE, 1 },
        { IPPROTO_TCP, TCP_KEEPIDLE, 60 }, { IPPROTO_TCP, TCP_KEEPINTVL, 15 },
        { IPPROTO_TCP, TCP_KEEPCNT, 4 },
    };
    for (size_t i = 0; i < ARRAY_LEN(options); i++)
        if (setsockopt(fd, options[i].level, options[i].name, &options[i].value, sizeof(int)) < 0)
            return -errno;
    return 0;
}

int server_start(struct front *front, int listen_fd, struct error *err)
{
    connection_install(&front->parser_settings);
    if (!(front->sweep = evtimer_new(front->base, on_sweep, front)))
        return error_oom(err);
    if (listen_fd < 0)
        return 0;
    if (evutil_make_socket_nonblocking(listen_fd) < 0 || tune_tcp(listen_fd) < 0)
        return error_set(err, errno, "set up the listening socket");
    front->listener = event_new(front->base, listen_fd, EV_READ | EV_PERSIST, on_acceptable, front);
    return front->listener ? 0 : error_oom(err);
}

void server_open(struct front *front)
{
    if (front->listener && event_add(front->listener, NULL) < 0)
        arm_sweep(front);
}

static void close_listener(struct front *front)
{
    int fd = front->listener ? event_get_fd(front->listener) : -1;

    event_drop(&front->listener);
    if (fd >= 0)
        close(fd);
}

void server_close(struct front *front)
{
    struct connection *c;

    front->closing = true;
    close_listener(front);
    TAILQ_FOREACH(c, &front->connections, link)
        if (is_between_requests(c) && !c->from_host) /* those are sent back instead */
            duplex_fail(&c->duplex, ESHUTDOWN);
    evtimer_del(front->sweep);
    watch_closing(front);
}

void server_stop(struct front *front)
{
    struct connection *c, *next;

    close_listener(front);
    TAILQ_FOREACH_SAFE(c, &front->connections, link, next)
        connection_dispose(c);
    event_drop(&front->sweep);
}

void server_disconnect(struct front *front,
                       bool (*match)(const struct connection *c, const void *arg), const void *arg)
{
    struct connection *c, *next;

    TAILQ_FOREACH_SAFE(c, &front->connections, link, next) {
        const struct upstream *upstream = c->progress.upstream;
        bool open = upstream ? upstream->tenant || c->progress.responding : c->tunnel != NULL;

        if (open && match(c, arg))
            connection_dispose(c);
    }
}
