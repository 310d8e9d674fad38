/* The little of DNS's wire format that the gateway needs. Pure functions over hostile bytes.
 * A query is never passed on: only its name and type are, so no other field can carry data out. */
#pragma once

#include "base/macro.h"
#include "netns/name.h"

#define DNS_HEADER_BYTES 12
#define DNS_QUESTION_MAX (255 + 4)
#define DNS_UDP_MAX 512
#define DNS_ADDRESSES_MAX 15 /* fit beside the longest question in DNS_UDP_MAX */

struct dns_question {
    char name[NAME_LENGTH_MAX + 1]; /* normalised */
    uint16_t type;
    uint8_t bytes[DNS_HEADER_BYTES + DNS_QUESTION_MAX]; /* as it came, for the reply to repeat */
    size_t size;
};

/* Returns ns_r_noerror for a question to answer, another ns_rcode to reply with,
 * or -EBADMSG for a packet that gets no reply. */
MUST_USE int dns_message_read(const uint8_t *packet, size_t size, struct dns_question *ret);

/* Writes a reply with this ns_rcode and up to DNS_ADDRESSES_MAX A records. Returns its size. */
size_t dns_message_write(const struct dns_question *question, int rcode, const uint32_t *addresses,
                         size_t count, uint32_t ttl_s, uint8_t out[static DNS_UDP_MAX]);

/* Writes a reply that tells the client to ask again over TCP. */
size_t dns_message_write_truncated(const struct dns_question *question,
                                   uint8_t out[static DNS_UDP_MAX]);

/* Turns an upstream's reply to the same question into a reply to this client.
 * Returns false if it is for another question. */
MUST_USE bool dns_message_adopt(const struct dns_question *question, uint8_t *reply, size_t size);
