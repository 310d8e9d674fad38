#include "netns/gateway/dns_message.h"

#include <arpa/nameser.h>
#include <ctype.h>
#include <string.h>

enum {
    AT_ID = 0,
    AT_FLAGS = 2,
    AT_QUESTIONS = 4,
    AT_ANSWERS = 6
};

#define FLAG_RESPONSE 0x8000U
#define FLAG_OPCODE 0x7800U
#define FLAG_TRUNCATED 0x0200U
#define FLAG_RECURSION_DESIRED 0x0100U
#define FLAG_RECURSION_AVAILABLE 0x0080U

#define POINTER_TO_QUESTION (0xc000U | DNS_HEADER_BYTES)
#define A_RECORD_BYTES 16

_Static_assert(DNS_HEADER_BYTES + DNS_QUESTION_MAX + DNS_ADDRESSES_MAX * A_RECORD_BYTES <=
                   DNS_UDP_MAX,
               "a reply of addresses is never truncated");

static unsigned get16(const uint8_t *at)
{
    return (unsigned)at[0] << 8 | at[1];
}

static uint8_t *put16(uint8_t *at, unsigned value)
{
    at[0] = (uint8_t)(value >> 8);
    at[1] = (uint8_t)value;
    return at + 2;
}

static uint8_t *put32(uint8_t *at, uint32_t value)
{
    return put16(put16(at, value >> 16), value & 0xffff);
}

int dns_message_read(const uint8_t *packet, size_t size, struct dns_question *ret)
{
    char text[NS_MAXCDNAME];
    size_t length = 0;
    size_t at = DNS_HEADER_BYTES;
    bool dot_in_label = false;

    if (size < DNS_HEADER_BYTES || (get16(packet + AT_FLAGS) & FLAG_RESPONSE))
        return -EBADMSG;
    *ret = (struct dns_question){ .size = DNS_HEADER_BYTES };
    memcpy(ret->bytes, packet, DNS_HEADER_BYTES);
    if (get16(packet + AT_FLAGS) & FLAG_OPCODE)
        return ns_r_notimpl;
    if (get16(packet + AT_QUESTIONS) != 1)
        return ns_r_formerr;

    /* The first name of a message has nothing before it to point to, so a pointer is malformed. */
    while (at < size && packet[at] != 0) {
        const size_t label = packet[at++];
        if (label > NS_MAXLABEL || label > size - at || length + label + 1 >= sizeof(text))
            return ns_r_formerr;
        dot_in_label |= memchr(packet + at, '.', label) != NULL;
        memcpy(text + length, packet + at, label);
        length += label;
        text[length++] = '.';
        at += label;
    }
    if (size - at < 1 + NS_QFIXEDSZ)
        return ns_r_formerr;

    ret->size = at + 1 + NS_QFIXEDSZ;
    memcpy(ret->bytes, packet, ret->size);
    ret->type = (uint16_t)get16(packet + at + 1);
    if (get16(packet + at + 3) != ns_c_in)
        return ns_r_notimpl;
    return !dot_in_label && name_normalise(text, length, ret->name) ? ns_r_noerror : ns_r_nxdomain;
}

static uint8_t *write_head(const struct dns_question *question, unsigned flags, size_t answers,
                           uint8_t *out)
{
    const unsigned echoed =
        get16(question->bytes + AT_FLAGS) & (FLAG_OPCODE | FLAG_RECURSION_DESIRED);

    memcpy(out, question->bytes, question->size);
    memset(out + AT_FLAGS, 0, DNS_HEADER_BYTES - AT_FLAGS);
    put16(out + AT_FLAGS, FLAG_RESPONSE | FLAG_RECURSION_AVAILABLE | echoed | flags);
    put16(out + AT_QUESTIONS, question->size > DNS_HEADER_BYTES);
    put16(out + AT_ANSWERS, (unsigned)answers);
    return out + question->size;
}

size_t dns_message_write(const struct dns_question *question, int rcode, const uint32_t *addresses,
                         size_t count, uint32_t ttl_s, uint8_t out[static DNS_UDP_MAX])
{
    count = MIN(count, DNS_ADDRESSES_MAX);

    uint8_t *at = write_head(question, (unsigned)rcode, count, out);
    for (size_t i = 0; i < count; i++) {
        at = put16(at, POINTER_TO_QUESTION);
        at = put16(at, ns_t_a);
        at = put16(at, ns_c_in);
        at = put32(at, ttl_s);
        at = put16(at, NS_INADDRSZ);
        at = put32(at, addresses[i]);
    }
    return (size_t)(at - out);
}

size_t dns_message_write_truncated(const struct dns_question *question,
                                   uint8_t out[static DNS_UDP_MAX])
{
    return (size_t)(write_head(question, FLAG_TRUNCATED, 0, out) - out);
}

bool dns_message_adopt(const struct dns_question *question, uint8_t *reply, size_t size)
{
    if (size < question->size || get16(reply + AT_QUESTIONS) != 1)
        return false;
    for (size_t i = DNS_HEADER_BYTES; i < question->size; i++)
        if (tolower(reply[i]) != tolower(question->bytes[i]))
            return false;

    memcpy(reply + AT_ID, question->bytes + AT_ID, 2);
    memcpy(reply + DNS_HEADER_BYTES, question->bytes + DNS_HEADER_BYTES,
           question->size - DNS_HEADER_BYTES);
    return true;
}
