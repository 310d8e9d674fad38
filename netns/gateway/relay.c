#include "netns/gateway/relay.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "base/clock.h"

/* One turn of one connection, after which the others have theirs. */
#define CHUNK_BYTES (256 * KIB)

/* Nothing watches a socket that has reached its end, so its death has to be asked for. */
#define HALF_CLOSED_CHECK_MS 30000
#define DRAINING_CHECK_MS 500

struct flow {
    struct relay *relay;
    int from_fd, to_fd;
    struct event *readable, *writable; /* one of them is pending, until the flow has ended */
    bool blocked;
    bool ended;
};

struct relay {
    struct flow flows[2];
    struct event *check;
    bool broken;
    relay_done_fn *done;
    void *userdata;
};

static bool has_died(int fd)
{
    int code = 0;
    socklen_t size = sizeof(code);

    return getsockopt(fd, SOL_SOCKET, SO_ERROR, &code, &size) < 0 || code != 0;
}

static bool has_unsent_bytes(int fd)
{
    int count = 0;

    return ioctl(fd, SIOCOUTQNSD, &count) == 0 && count > 0;
}

/* A socket that is closed with bytes in it keeps them, where no cap counts them. */
static bool is_over(const struct relay *relay)
{
    return relay->flows[0].ended && relay->flows[1].ended &&
           (relay->broken ||
            (!has_unsent_bytes(relay->flows[0].to_fd) && !has_unsent_bytes(relay->flows[1].to_fd)));
}

static void on_check(UNUSED int fd, UNUSED short what, void *userdata)
{
    struct relay *relay = userdata;

    if (relay->broken || has_died(relay->flows[0].from_fd) || has_died(relay->flows[0].to_fd))
        relay->done(relay->userdata, true);
    else if (is_over(relay))
        relay->done(relay->userdata, false);
}

static void end_flow(struct flow *flow)
{
    struct relay *relay = flow->relay;

    event_del(flow->readable);
    event_del(flow->writable);
    flow->ended = true;
    if (is_over(relay))
        relay->done(relay->userdata, relay->broken);
    else if (relay->flows[0].ended && relay->flows[1].ended)
        evtimer_add(relay->check, TIMEVAL_MS(DRAINING_CHECK_MS));
    else
        evtimer_add(relay->check, TIMEVAL_MS(HALF_CLOSED_CHECK_MS));
}

static void set_blocked(struct flow *flow, bool blocked)
{
    if (blocked == flow->blocked)
        return;
    flow->blocked = blocked;
    event_del(blocked ? flow->readable : flow->writable);
    if (event_add(blocked ? flow->writable : flow->readable, NULL) < 0)
        flow->relay->done(flow->relay->userdata, true);
}

static void on_flow(UNUSED int fd, UNUSED short what, void *userdata)
{
    static char chunk[CHUNK_BYTES];
    struct flow *flow = userdata;
    struct relay *relay = flow->relay;

    const ssize_t size = recv(flow->from_fd, chunk, sizeof(chunk), MSG_PEEK);
    if (size < 0 && errno == EAGAIN) {
        set_blocked(flow, false);
        return;
    }
    /* The kernel reports a reset only once: if the other flow had it, this one sees an end. */
    if (size < 0 || (size == 0 && relay->broken)) {
        relay->done(relay->userdata, true);
        return;
    }
    if (size == 0) {
        shutdown(flow->to_fd, SHUT_WR);
        end_flow(flow);
        return;
    }

    const ssize_t sent = send(flow->to_fd, chunk, (size_t)size, MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) {
        /* The other flow goes on: a server that refuses an upload says why before it closes. */
        relay->broken = true;
        end_flow(flow);
        return;
    }
    /* On TCP, MSG_TRUNC discards without copying. */
    if (sent > 0 && recv(flow->from_fd, chunk, (size_t)sent, MSG_TRUNC) != sent)
        relay->done(relay->userdata, true);
    else
        set_blocked(flow, sent < size);
}

static bool start_flow(struct relay *relay, struct flow *flow, struct event_base *base, int from_fd,
                       int to_fd)
{
    *flow = (struct flow){
        .relay = relay,
        .from_fd = from_fd,
        .to_fd = to_fd,
        .readable = event_new(base, from_fd, EV_READ | EV_PERSIST, on_flow, flow),
        .writable = event_new(base, to_fd, EV_WRITE | EV_PERSIST, on_flow, flow),
    };
    return flow->readable && flow->writable && event_add(flow->readable, NULL) == 0;
}

struct relay *relay_new(struct event_base *base, int a_fd, int b_fd, relay_done_fn *done,
                        void *userdata)
{
    struct relay *relay = calloc(1, sizeof(*relay));
    if (!relay)
        return NULL;

    relay->done = done;
    relay->userdata = userdata;
    relay->check = event_new(base, -1, EV_PERSIST, on_check, relay);
    if (!relay->check || !start_flow(relay, &relay->flows[0], base, a_fd, b_fd) ||
        !start_flow(relay, &relay->flows[1], base, b_fd, a_fd)) {
        relay_free(relay);
        return NULL;
    }
    return relay;
}

static void free_event(struct event *event)
{
    if (event)
        event_free(event);
}

void relay_free(struct relay *relay)
{
    if (!relay)
        return;
    for (size_t i = 0; i < ARRAY_LEN(relay->flows); i++) {
        free_event(relay->flows[i].readable);
        free_event(relay->flows[i].writable);
    }
    free_event(relay->check);
    free(relay);
}
