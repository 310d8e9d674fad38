/* The bodies and queries of the routes, in a short notation.
 *
 * A list of members has spaces between them. A member is NAME or NAME:TYPE, with "?" after the
 * name if it may be absent or null. A type is string (the default), integer, boolean, time, object,
 * any, the name of a shape, words with "|" between them, or [TYPE] for an array. */
#pragma once

#include <stddef.h>

struct openapi_shape {
    const char *name;
    const char *description;
    const char *members;
};

/* A body is a type, or a media type for what is not JSON. */
struct openapi_operation {
    const char *route; /* "GET /instances" */
    int status;        /* of a success */
    const char *reply;
    const char *request; /* or NULL */
    const char *query;   /* members, or NULL */
};

/* Both end in a zeroed entry. */
extern const struct openapi_shape openapi_shapes[], openapi_fleet_shapes[];
extern const struct openapi_operation openapi_operations[];
