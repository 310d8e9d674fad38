/* The host's HTTP proxy, as HTTPS_PROXY and NO_PROXY describe it. Pure functions. */
#pragma once

#include "base/buf.h"
#include "base/error.h"
#include "base/strv.h"
#include "netns/address.h"
#include "netns/name.h"

/* Zeroed: there is no proxy. */
struct proxy {
    char host[NAME_LENGTH_MAX + 1]; /* a name, or an address without brackets */
    uint16_t port;
    char *credentials; /* in Base64, or NULL */
    struct strv exceptions;
};

/* `url` is [http://][USER:PASSWORD@]HOST[:PORT]. Either text may be NULL or empty.
 * An error never quotes the URL, which may hold a password. Call proxy_done() either way. */
MUST_USE int proxy_parse(const char *url, const char *no_proxy, struct proxy *proxy,
                         struct error *err);
void proxy_done(struct proxy *proxy);

/* Whether connections to this normalised name, or this address, go through the proxy. */
bool proxy_takes_name(const struct proxy *proxy, const char *name);
bool proxy_takes_address(const struct proxy *proxy, const struct address *address);

/* Appends the request for a tunnel to `authority`, which is HOST:PORT. */
void proxy_write_request(const struct proxy *proxy, const char *authority, struct buf *out);

/* Looks at the start of the proxy's answer. Returns the length of its head, with the status in
 * *ret_status; 0 if the head is not complete; -EPROTO if it is not HTTP. */
int proxy_read_answer(const char *text, size_t length, unsigned *ret_status);
