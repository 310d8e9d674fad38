/* Sockets of another network namespace, made without the caller entering it. */
#pragma once

#include <stddef.h>

#include "base/error.h"

/* In place of a namespace's fd: a new namespace, which lives as long as its sockets do. */
#define NETNS_NEW (-1)

struct netns_socket {
    int domain, type, protocol; /* as for socket(2); close-on-exec is added */
    int fd;                     /* the result, which the caller owns */
};

/* Makes all of the sockets or none, in one child that shares our memory and descriptors and is
 * gone on return. Needs CAP_SYS_ADMIN over the namespace. */
MUST_USE int netns_make_sockets(int netns_fd, struct netns_socket *sockets, size_t count,
                                struct error *err);
