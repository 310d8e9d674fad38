/* What a front and a hub say on their trunk, beside http/mux.h.
 *
 * A hub serves /mcp to one principal. To the launcher, the fronts and the manager it is the worker
 * of a workspace whose id is HUB_MARK and the principal's. It calls its members on connections that
 * a front makes for it, on which the front takes each request for one of that principal's. */
#pragma once

#include "http/mux.h"
#include "runtime/supply.h"

/* A request with this header gets 412 from a worker, where it would have woken the server. */
#define NO_WAKE_HEADER "Bulkhead-No-Wake"
#define NO_WAKE_TEXT "the server would have to wake, and the request has " NO_WAKE_HEADER
/* On a tools/list whose answer would be the same for any hub. The worker of a proxied server keeps
 * that answer, and gives it in place of the 412, with or without a session. */
#define LISTER_HEADER "X-Bulkhead-Lister"

enum hub_type {
    /* From a front. */
    HUB_MEMBERS = MUX_TYPE_END, /* of each: id, slug, workspace, a digest of what sets its lists */
    HUB_SOCKET,                 /* answers HUB_DIAL: whether it has an fd; that fd */

    /* From a hub. */
    HUB_DIAL,
};

enum {
    HUB_MEMBERS_MAX = 1024, /* a front names one more, if there are more */
    HUB_CONNECTIONS_MAX = 512,
};
