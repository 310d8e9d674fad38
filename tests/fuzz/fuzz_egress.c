/* A policy's text. What is stored must read back as itself. */
#include "tests/fuzz/fuzz.h"

#include "base/str.h"
#include "netns/egress.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    AUTO_EGRESS struct egress_policy policy = { 0 }, again = { 0 };
    const struct egress_policy public = { .public = true }, none = { 0 };
    struct error err;

    AUTO_FREE char *text = strndup((const char *)data, size);
    REQUIRE(text);
    if (egress_parse(text, &policy, &err) < 0)
        return 0;

    AUTO_FREE char *first = egress_format(&policy);
    REQUIRE(first && strlen(first) < EGRESS_TEXT_MAX);
    REQUIRE(egress_parse(first, &again, &err) == 0);
    AUTO_FREE char *second = egress_format(&again);
    REQUIRE(streq(first, second));

    /* No wish opens a private address. */
    const struct egress_target target = { address_from_ipv4(0x0a000001), ADDRESS_PRIVATE, 443,
                                          "db.corp" };
    REQUIRE(egress_judge(&policy, &public, &none, &target) == EGRESS_NOT_PUBLIC);
    return 0;
}
