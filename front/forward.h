/* Passes a request to the host that has its workspace, and the response back. Fronts do so with
 * calls, and the manager with the rest.
 *
 * The caller's token stays here. The other host is told who is calling, and judges their rights for
 * itself. It never passes the request on: if the workspace is not there it answers 421, having run
 * nothing. Only that, or a failure to connect, has the request sent again. */
#pragma once

#include "front/hosts.h"

#define FORWARD_HEADER_PREFIX "Bulkhead-"
#define FORWARD_CALLER_HEADER FORWARD_HEADER_PREFIX "Caller"       /* in the form of a query */
#define FORWARD_ELSEWHERE_HEADER FORWARD_HEADER_PREFIX "Elsewhere" /* on our own 421 */

/* In place of a workspace: this and a name mean that very host, which has the client's session. */
#define FORWARD_TO_HOST "/@"

/* Embed it, and set the first four. */
struct forwarder {
    struct event_base *base;
    struct hosts *hosts;
    /* The workspace's host, which may be this one, or "" while nobody serves it. */
    const char *(*route)(struct forwarder *forwarder, const char *workspace);
    uint64_t wait_ms; /* for a workspace that is on its way */

    LIST_HEAD(, forward) all;
};

/* Finishes the request, sooner or later. `workspace` is copied. */
void forward(struct forwarder *forwarder, struct http_request *req, const char *workspace);

/* Some route has changed, so the requests that wait need not sit out their pause. */
void forwarder_reroute(struct forwarder *forwarder);

/* Aborts those under way. */
void forwarder_done(struct forwarder *forwarder);

/* Appends the head of the request as another host is to get it. Its body follows unchanged. */
void forward_add_head(struct buf *out, const struct http_request *req);
