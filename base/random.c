#include "base/random.h"

#include "base/str.h"

#include <assert.h>
#include <sys/random.h>
#include <unistd.h>

void random_bytes(void *out, size_t n)
{
    for (char *p = out; n > 0;) {
        ssize_t got = TEMP_FAILURE_RETRY(getrandom(p, n, 0));
        if (got < 0)
            abort();
        p += got;
        n -= (size_t)got;
    }
}

void random_hex(char *out, size_t digits)
{
    unsigned char bytes[64];
    char hex[2 * sizeof bytes + 1];

    assert(digits < sizeof hex);
    random_bytes(bytes, (digits + 1) / 2);
    hex_encode(bytes, (digits + 1) / 2, hex);
    str_copy(out, digits + 1, hex);
    explicit_bzero(bytes, sizeof bytes);
    explicit_bzero(hex, sizeof hex);
}

uint64_t random_below(uint64_t limit)
{
    uint64_t value;

    random_bytes(&value, sizeof value);
    return limit ? value % limit : 0;
}
