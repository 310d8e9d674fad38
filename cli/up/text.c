#include "cli/up/text.h"

#include "base/buf.h"
#include "base/fd.h"
#include "base/str.h"

#include <iconv.h>

#define BYTE_ORDER_MARK 0xfeff
#define DOS_END_OF_FILE 0x1a

/* Without a mark, the zero bytes of a first character in ASCII tell. */
static const char *wide_encoding(const unsigned char *data, size_t length)
{
    if (length >= 4 && data[2] == 0 && data[3] == 0 && (data[0] || data[1]))
        return "UTF-32LE";
    if (length >= 4 && data[0] == 0 && data[1] == 0)
        return "UTF-32BE";
    if (length >= 2 && ((data[0] == 0xff && data[1] == 0xfe) || data[1] == 0))
        return "UTF-16LE";
    if (length >= 2 && ((data[0] == 0xfe && data[1] == 0xff) || data[0] == 0))
        return "UTF-16BE";
    return NULL;
}

static size_t last_line(const struct buf *text)
{
    size_t line = 1;

    for (size_t i = 0; i < text->len; i++)
        line += text->data[i] == '\n';
    return line;
}

static int convert(const char *encoding, const char *data, size_t length, struct buf *utf8,
                   struct error *err)
{
    size_t room = 2 * length;
    char *start = buf_reserve(utf8, room);
    if (!start)
        return error_oom(err);
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return error_say(err, ENOTSUP, "this system cannot read %s; save it as UTF-8", encoding);

    char *in = (char *)data, *out = start;
    size_t result = iconv(converter, &in, &length, &out, &room);
    iconv_close(converter);
    buf_commit(utf8, (size_t)(out - start));
    if (result == (size_t)-1)
        return error_say(err, EILSEQ, "line %zu: damaged %s text; save it as UTF-8",
                         last_line(utf8), encoding);
    return 0;
}

int text_decode(const char *data, size_t length, char **ret_text, struct error *err)
{
    CLEANUP(buf_wipe) struct buf converted = { 0 };
    CLEANUP(buf_wipe) struct buf text = { 0 };
    const char *encoding = wide_encoding((const unsigned char *)data, length);

    if (encoding) {
        if (convert(encoding, data, length, &converted, err) < 0)
            return error_code(err);
        data = converted.data;
        length = converted.len;
    }
    for (size_t i = 0, width; i < length; i += width) {
        uint32_t c = 0;

        width = utf8_decode(data + i, length - i, &c);
        if (width == 0 || c == 0)
            return error_say(err, EILSEQ,
                             "line %zu: the byte 0x%02x is not UTF-8 text; save the "
                             "file as UTF-8",
                             last_line(&text), (unsigned char)data[i]);
        if (c == '\r' && i + 1 < length && data[i + 1] == '\n')
            continue;
        if ((c == BYTE_ORDER_MARK && text.len == 0) || (c == DOS_END_OF_FILE && i + 1 == length))
            continue;
        buf_add(&text, c == '\r' ? "\n" : data + i, width);
    }
    *ret_text = buf_take(&text);
    return *ret_text ? 0 : error_oom(err);
}

int text_read(int fd, char **ret_text, struct error *err)
{
    AUTO_WIPE char *data = NULL;

    ssize_t length = fd_read_text(fd, TEXT_MAX_BYTES, &data, err);
    return length < 0 ? error_code(err) : text_decode(data, (size_t)length, ret_text, err);
}
