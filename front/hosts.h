/* Requests to the other hosts of a fleet, over mutual TLS, on connections that are kept for reuse.
 *
 * A front cannot dial, so sockets come from the owner of the `hosts`. A host proves its name with a
 * certificate of the fleet's authority, and is trusted from then on. */
#pragma once

#include "base/error.h"
#include "http/client.h"

#include <sys/queue.h>

#define HOST_NAME_SIZE 64

struct event;
struct hosts;
struct ssl_ctx_st;
struct ssl_st;

/* Is to lead to hosts_take_socket(), at once or later. */
typedef void hosts_dial_fn(void *arg, const char *host);

/* Embed it, and set the first four. `head` and `body` must last until the call is over. */
struct host_call {
    enum http_method method;
    const struct buf *head;
    struct {
        const void *data;
        size_t len;
    } body;
    /* Their argument is the call. on_done gets -ENOTCONN if nothing was sent. */
    const struct http_client_hooks *hooks;

    char host[HOST_NAME_SIZE];
    const char *trouble;        /* why it could not connect */
    struct http_client *client; /* NULL until the request is on its way */

    /* Private. */
    struct hosts *hosts;
    struct event *wait;
    struct ssl_st *session;
    uint64_t deadline_ms;
    TAILQ_ENTRY(host_call) link;
    bool dialling;
};

/* NULL without memory. */
struct hosts *hosts_new(struct event_base *base, hosts_dial_fn *dial, void *arg);
/* Every call must be over. Accepts NULL. */
void hosts_free(struct hosts *hosts);

/* Takes PEM text: this host's certificate, its key, and last the authority's certificate. */
MUST_USE int hosts_set_identity(struct hosts *hosts, const char *identity, struct error *err);
/* For either side of a connection. Borrowed. */
struct ssl_ctx_st *hosts_tls(const struct hosts *hosts);
/* The name in the certificate. */
const char *hosts_own_name(const struct hosts *hosts);

/* Takes over a non-blocking socket that is connecting to the host, or -1 if there is none. */
void hosts_take_socket(struct hosts *hosts, const char *host, int fd);

/* No hook runs from inside it. Returns 0 or -ENOMEM. */
MUST_USE int host_call_begin(struct host_call *call, struct hosts *hosts, const char *host);
/* No hook follows. Harmless for one that is over, or never began. */
void host_call_cancel(struct host_call *call);
