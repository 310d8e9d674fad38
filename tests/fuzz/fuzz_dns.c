/* A sandbox's DNS query, and the same bytes as an upstream's reply and as a proxy's answer. */
#include "tests/fuzz/fuzz.h"

#include <string.h>

#include "netns/gateway/dns_message.h"
#include "netns/proxy.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const uint32_t addresses[DNS_ADDRESSES_MAX + 1] = { 0 };
    struct dns_question question;
    uint8_t reply[DNS_UDP_MAX];
    unsigned status;

    const int head = proxy_read_answer((const char *)data, size, &status);
    REQUIRE(head <= 0 || ((size_t)head <= size && status < 1000));

    const int rcode = dns_message_read(data, size, &question);
    if (rcode < 0)
        return 0;
    const size_t written =
        dns_message_write(&question, rcode, addresses, ARRAY_LEN(addresses), 1, reply);
    REQUIRE(written <= sizeof(reply) && memcmp(reply, data, 2) == 0);
    if (rcode != 0)
        return 0;

    REQUIRE(question.name[strspn(question.name, "abcdefghijklmnopqrstuvwxyz0123456789-_.")] ==
            '\0');
    REQUIRE(question.size == DNS_HEADER_BYTES + strlen(question.name) + 2 + 4);
    REQUIRE(dns_message_adopt(&question, reply, written));
    REQUIRE(!dns_message_adopt(&question, reply, question.size - 1));
    return 0;
}
