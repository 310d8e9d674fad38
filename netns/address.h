/* IP addresses and ranges, and what kind of place each one is.
 * Everything here is a pure function of its arguments. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

#define ADDRESS_TEXT_MAX INET6_ADDRSTRLEN
#define ADDRESS_ENDPOINT_TEXT_MAX (ADDRESS_TEXT_MAX + sizeof("[]:65535"))
#define ADDRESS_RANGE_TEXT_MAX (ADDRESS_TEXT_MAX + sizeof("/128"))

/* IPv4 is held in its mapped form, so that an address has one spelling. */
struct address {
    uint8_t bytes[16];
};

struct address_range {
    struct address base;
    uint8_t bits; /* out of 128 for both families */
};

enum address_kind {
    ADDRESS_PUBLIC,
    ADDRESS_PRIVATE,  /* somebody's inner network: RFC 1918, carrier NAT, unique local */
    ADDRESS_OWN,      /* one of the host's; only host_classify() can tell */
    ADDRESS_LOCAL,    /* link-local, and the clouds' metadata services */
    ADDRESS_LOOPBACK, /* the host's loopback */
    ADDRESS_UNUSABLE, /* unspecified, multicast, broadcast, and the sandboxes' own block */
};

struct address address_from_ipv4(uint32_t host_order);
uint32_t address_to_ipv4(const struct address *address);
bool address_is_ipv4(const struct address *address);
bool address_equal(const struct address *a, const struct address *b);

/* Both return false for a family other than IPv4 and IPv6, or text in any but the strict forms. */
bool address_from_sockaddr(const struct sockaddr *sockaddr, struct address *ret);
bool address_parse(const char *text, struct address *ret);

socklen_t address_to_sockaddr(const struct address *address, uint16_t port,
                              struct sockaddr_storage *ret);
const char *address_format(const struct address *address, char text[static ADDRESS_TEXT_MAX]);
const char *address_format_endpoint(const struct address *address, uint16_t port,
                                    char text[static ADDRESS_ENDPOINT_TEXT_MAX]);

/* Takes "ADDRESS" or "ADDRESS/BITS". Bits past the prefix are cleared. */
bool address_range_parse(const char *text, struct address_range *ret);
const char *address_range_format(const struct address_range *range,
                                 char text[static ADDRESS_RANGE_TEXT_MAX]);

/* A range holds addresses of its own family only: ::/0 holds no IPv4. */
bool address_range_contains(const struct address_range *range, const struct address *address);
bool address_range_covers(const struct address_range *outer, const struct address_range *inner);

/* The IPv4 address that a NAT64 or 6to4 address carries. Any other comes back as it is. */
struct address address_translate(const struct address *address);

/* An address has the kind of its translation. */
enum address_kind address_classify(const struct address *address);

/* For messages: "a private address". */
const char *address_kind_text(enum address_kind kind);
