/* One connection, on which the echo tool is called and each answer is checked. */
#pragma once

#include "base/buf.h"

#include <llhttp.h>
#include <netinet/in.h>

struct caller {
    const char *tool; /* "echo", or what ECHO_TOOL calls it */
    int fd;
    struct sockaddr_in address;
    struct ssl_ctx_st *tls; /* NULL for plain HTTP */
    struct ssl_st *session;
    llhttp_t parser;
    struct buf head, body;
    uint64_t id;
    bool complete;
};

/* `port` is of PLAIN_HOST or the loopback, or HOST:PORT for TLS. `door` is a path, a token, and a
 * session or
 * "-". */
void caller_init(struct caller *c, const char *port, char *const door[3]);

/* Closes any earlier connection. These two return false with errno set. */
bool caller_connect(struct caller *c);
bool caller_send(struct caller *c);

/* Reads once. Returns 1 for the right answer, 0 if more is to come, or else -1. The first failure
 * is explained on stderr. */
int caller_receive(struct caller *c);
