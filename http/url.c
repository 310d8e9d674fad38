#include "http/url.h"

#include "base/buf.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <strings.h>

static int hex_value(char c)
{
    if (c >= '0' && c <= '9')
        return c - '0';
    c |= 0x20;
    return c >= 'a' && c <= 'f' ? c - 'a' + 10 : -1;
}

/* The byte that the escape at `text` stands for, or -1. */
static int escape_value(const char *text, size_t len)
{
    if (len < 3 || !isxdigit((unsigned char)text[1]) || !isxdigit((unsigned char)text[2]))
        return -1;
    return hex_value(text[1]) * 16 + hex_value(text[2]);
}

static bool is_unreserved(int c)
{
    return isalnum(c) || c == '-' || c == '.' || c == '_' || c == '~';
}

static bool decode_unreserved(char *path)
{
    char *out = path;
    for (const char *in = path; *in; in++) {
        unsigned char c = (unsigned char)*in;
        if (c <= ' ' || c == 0x7f || c == '#')
            return false;
        if (c == '%') {
            int value = escape_value(in, strnlen(in, 3));
            if (value < 0)
                return false;
            if (is_unreserved(value)) {
                c = (unsigned char)value;
                in += 2;
            }
        }
        *out++ = (char)c;
    }
    *out = '\0';
    return true;
}

int url_normalize_path(char *path)
{
    if (path[0] != '/' || !decode_unreserved(path))
        return -EINVAL;

    int dots = 0;
    /* The output so far always ends in a slash, until the last segment is copied. */
    char *out = path + 1;
    for (const char *in = path + 1; *in;) {
        size_t len = (size_t)(strchrnul(in, '/') - in);
        size_t step = len + (in[len] == '/');
        if (len == 2 && in[0] == '.' && in[1] == '.') {
            dots++;
            if (out > path + 1)
                out = (char *)memrchr(path, '/', (size_t)(out - 1 - path)) + 1;
        } else if (len == 1 && in[0] == '.') {
            dots++;
        } else if (len > 0) {
            memmove(out, in, step);
            out += step;
        }
        in += step;
    }
    *out = '\0';
    return dots;
}

int url_decode(const char *text, size_t len, bool form, char *buf, size_t size)
{
    if (size == 0 || len > INT_MAX)
        return -ENOBUFS;

    size_t used = 0;
    for (size_t i = 0; i < len; i++) {
        int c = (unsigned char)text[i];
        if (c == '%') {
            c = escape_value(text + i, len - i);
            i += 2;
        } else if (c == '+' && form) {
            c = ' ';
        }
        if (c <= 0)
            return -EINVAL;
        if (used + 1 == size)
            return -ENOBUFS;
        buf[used++] = (char)c;
    }
    buf[used] = '\0';
    return (int)used;
}

void url_encode(struct buf *out, const char *text)
{
    while (*text) {
        size_t len = 0;

        while (is_unreserved((unsigned char)text[len]))
            len++;
        buf_add(out, text, len);
        text += len;
        if (*text)
            buf_addf(out, "%%%02X", (unsigned char)*text++);
    }
}

void url_add_parameter(struct buf *out, const char *name, const char *value)
{
    buf_add_str(out, "&");
    buf_add_str(out, name);
    buf_add_str(out, "=");
    url_encode(out, value);
}

const char *url_split(const char *url, const char **ret_authority, size_t *ret_authority_len)
{
    if (strncasecmp(url, "http://", 7) == 0)
        url += 7;
    else if (strncasecmp(url, "https://", 8) == 0)
        url += 8;
    else
        return NULL;

    *ret_authority = url;
    *ret_authority_len = strcspn(url, "/?#");
    return url + *ret_authority_len;
}

size_t url_host_len(const char *authority, size_t len)
{
    size_t host = 0;
    if (len > 0 && authority[0] == '[') {
        for (host = 1; host < len && authority[host] != ']'; host++)
            if (!isxdigit((unsigned char)authority[host]) && authority[host] != ':' &&
                authority[host] != '.')
                return 0;
        if (host++ == len)
            return 0;
    } else {
        while (host < len && is_unreserved((unsigned char)authority[host]))
            host++;
    }

    if (host < len && authority[host] != ':')
        return 0;
    for (size_t i = host + 1; i < len; i++)
        if (!isdigit((unsigned char)authority[i]))
            return 0;
    return host;
}
