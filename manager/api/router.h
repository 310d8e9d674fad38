/* Picks the route for a method and a normalised path. Start from a zeroed struct. */
#pragma once

#include "base/error.h"
#include "manager/api/api.h"

enum {
    ROUTER_PARAMS_BYTES = 1024
};

struct router {
    const struct api_route **routes;
    size_t count;
};

struct router_match {
    const struct api_route *route;
    const char *params[API_PARAMS_MAX]; /* in `text` */
    const char *rest;                   /* in the path */
    unsigned methods;                   /* a bit for each method that the path has a route for */
    char text[ROUTER_PARAMS_BYTES];
};

/* -EEXIST for a method and pattern that are taken, -EINVAL for a pattern that cannot be served. */
MUST_USE int router_add(struct router *router, const struct api_route *route, struct error *err);
void router_done(struct router *router);

/* Returns 0, -ENOENT for an unknown path, -ENOTSUP if it has only other methods, or -EINVAL for a
 * parameter that is too long or holds a NUL. */
MUST_USE int router_find(const struct router *router, enum http_method method, const char *path,
                         struct router_match *match);
