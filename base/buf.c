#include "base/buf.h"

#include "base/str.h"

#include <stdio.h>
#include <string.h>

void buf_done(struct buf *b)
{
    free(b->data);
    *b = (struct buf){ 0 };
}

void buf_wipe(struct buf *b)
{
    if (b->data)
        explicit_bzero(b->data, b->cap);
    buf_done(b);
}

void buf_reset(struct buf *b)
{
    b->len = 0;
    b->failed = false;
    if (b->data)
        b->data[0] = '\0';
}

void buf_recycle(struct buf *b)
{
    if (b->cap > 8 * KIB)
        buf_done(b);
    else
        buf_reset(b);
}

char *buf_reserve(struct buf *b, size_t n)
{
    if (b->failed || n > SIZE_MAX / 4 - b->len) {
        b->failed = true;
        return NULL;
    }
    if (b->len + n < b->cap)
        return b->data + b->len;

    size_t cap = MAX(b->len + n + 1, b->cap ? b->cap * 2 : 64);
    char *data = realloc(b->data, cap);
    if (!data) {
        b->failed = true;
        return NULL;
    }
    b->data = data;
    b->cap = cap;
    data[b->len] = '\0';
    return data + b->len;
}

void buf_commit(struct buf *b, size_t n)
{
    b->len += n;
    b->data[b->len] = '\0';
}

void buf_add(struct buf *b, const void *data, size_t n)
{
    char *end = buf_reserve(b, n);

    if (!end || n == 0)
        return;
    memcpy(end, data, n);
    buf_commit(b, n);
}

void buf_add_str(struct buf *b, const char *s)
{
    buf_add(b, s, strlen(s));
}

void buf_add_char(struct buf *b, char c)
{
    buf_add(b, &c, 1);
}

void buf_add_u64(struct buf *b, uint64_t n)
{
    char digits[20];
    size_t first = sizeof digits;

    do
        digits[--first] = (char)('0' + n % 10);
    while (n /= 10);
    buf_add(b, digits + first, sizeof digits - first);
}

void buf_vaddf(struct buf *b, const char *fmt, va_list ap)
{
    for (size_t want = 63;;) {
        char *end = buf_reserve(b, want);
        if (!end)
            return;

        va_list copy;
        va_copy(copy, ap);
        int n = vsnprintf(end, b->cap - b->len, fmt, copy);
        va_end(copy);
        if (n < 0) {
            b->failed = true;
            return;
        }
        if ((size_t)n < b->cap - b->len) {
            b->len += (size_t)n;
            return;
        }
        *end = '\0';
        want = (size_t)n;
    }
}

void buf_addf(struct buf *b, const char *fmt, ...)
{
    va_list ap;

    va_start(ap, fmt);
    buf_vaddf(b, fmt, ap);
    va_end(ap);
}

void buf_add_json(struct buf *b, const char *s, size_t n)
{
    size_t plain = 0; /* start of the run that needs no escape */

    buf_add_char(b, '"');
    for (size_t i = 0; i < n;) {
        uint32_t c = (unsigned char)s[i];
        size_t width = c < 0x80 ? 1 : utf8_decode(s + i, n - i, &c);

        if (width && c >= 0x20 && c != '"' && c != '\\' && (c < 0x7f || c > 0x9f)) {
            i += width;
            continue;
        }
        buf_add(b, s + plain, i - plain);
        if (!width)
            buf_add_str(b, "\\ufffd");
        else if (c == '"' || c == '\\' || c == '\n')
            buf_addf(b, "\\%c", c == '\n' ? 'n' : (char)c);
        else
            buf_addf(b, "\\u%04x", c);
        i += width ? width : 1;
        plain = i;
    }
    if (plain < n)
        buf_add(b, s + plain, n - plain);
    buf_add_char(b, '"');
}

static bool steers_terminal(uint32_t c)
{
    return (c < 0x20 && c != '\t') || (c >= 0x7f && c <= 0x9f) || (c >= 0x202a && c <= 0x202e) ||
           (c >= 0x2066 && c <= 0x2069);
}

void buf_add_printable(struct buf *b, const char *s, size_t n)
{
    for (size_t i = 0; i < n;) {
        uint32_t c = 0;
        size_t width = utf8_decode(s + i, n - i, &c);

        if (width && !steers_terminal(c)) {
            buf_add(b, s + i, width);
            i += width;
        } else {
            buf_addf(b, "\\x%02x", (unsigned char)s[i++]);
        }
    }
}

void buf_consume(struct buf *b, size_t n)
{
    n = MIN(n, b->len);
    if (n == 0)
        return;
    memmove(b->data, b->data + n, b->len - n + 1);
    b->len -= n;
}

const char *buf_str(const struct buf *b)
{
    return b->data ? b->data : "";
}

char *buf_take(struct buf *b)
{
    char *s = buf_reserve(b, 0) ? take_ptr(b->data) : NULL;

    buf_done(b);
    return s;
}
