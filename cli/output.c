#include "cli/output.h"

#include "base/buf.h"
#include "base/str.h"

#include <unistd.h>

const char *output_style(FILE *stream, enum output_style style)
{
    static const char *const escapes[] = {
        [OUTPUT_PLAIN] = "\033[0m", [OUTPUT_BOLD] = "\033[1m",   [OUTPUT_DIM] = "\033[2m",
        [OUTPUT_RED] = "\033[31m",  [OUTPUT_GREEN] = "\033[32m", [OUTPUT_YELLOW] = "\033[33m",
    };

    if (!str_empty(getenv("NO_COLOR")) || streq(getenv("TERM"), "dumb") || !isatty(fileno(stream)))
        return "";
    return escapes[style];
}

static void add_text(struct buf *safe, const char *text, size_t length)
{
    for (const char *end = text + length; text < end;) {
        const char *newline = memchr(text, '\n', (size_t)(end - text));
        size_t line_length = (size_t)((newline ? newline : end) - text);
        bool crlf = newline && line_length > 0 && newline[-1] == '\r';

        buf_add_printable(safe, text, line_length - crlf);
        if (newline)
            buf_add_char(safe, '\n');
        text += line_length + (newline != NULL);
    }
}

void output_text(FILE *stream, const char *text, size_t length)
{
    AUTO_BUF struct buf safe = { 0 };

    add_text(&safe, text, length);
    fputs(buf_str(&safe), stream);
}

/* In one write, since the daemon of `run` shares our stderr. */
static PRINTF(4, 0) void print_labelled(FILE *stream, enum output_style style, const char *label,
                                        const char *format, va_list ap)
{
    AUTO_BUF struct buf text = { 0 };
    AUTO_BUF struct buf line = { 0 };

    buf_vaddf(&text, format, ap);
    if (label)
        buf_addf(&line, "%s%s:%s ", output_style(stream, style), label,
                 output_style(stream, OUTPUT_PLAIN));
    add_text(&line, buf_str(&text), text.len);
    if (!str_ends_with(buf_str(&line), "\n"))
        buf_add_char(&line, '\n');

    if (stream != stdout)
        fflush(stdout);
    fputs(text.failed || line.failed ? "bulkhead: out of memory\n" : line.data, stream);
}

void output_line(FILE *stream, const char *format, ...)
{
    va_list ap;

    va_start(ap, format);
    print_labelled(stream, OUTPUT_PLAIN, NULL, format, ap);
    va_end(ap);
}

void output_warning(const char *format, ...)
{
    va_list ap;

    va_start(ap, format);
    print_labelled(stderr, OUTPUT_YELLOW, "warning", format, ap);
    va_end(ap);
}

void output_error(const char *format, ...)
{
    va_list ap;

    va_start(ap, format);
    print_labelled(stderr, OUTPUT_RED, "bulkhead", format, ap);
    va_end(ap);
}

void output_reply_warnings(const cJSON *reply, const char *subject)
{
    const cJSON *warnings = json_get(reply, "warnings");
    const cJSON *warning;

    cJSON_ArrayForEach(warning, warnings)
        if (cJSON_IsString(warning))
            output_warning("%s%s%s", subject ? subject : "", subject ? ": " : "",
                           warning->valuestring);
}

/* JSON escapes only the controls below space. These others steer a terminal too. */
static bool steers_terminal(uint32_t c)
{
    return (c >= 0x7f && c <= 0x9f) || (c >= 0x202a && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

void output_json_text(const char *text, size_t length)
{
    for (size_t i = 0, width; i < length; i += width ? width : 1) {
        uint32_t c = 0;

        width = utf8_decode(text + i, length - i, &c);
        if (!width || steers_terminal(c))
            printf("\\u%04x", width ? c : 0xfffd);
        else if (c != '\r')
            fwrite(text + i, 1, width, stdout);
    }
    putchar('\n');
}

int output_json(const cJSON *value, struct error *err)
{
    AUTO_FREE char *text = cJSON_Print(value);
    if (!text)
        return error_oom(err);

    /* cJSON lays out with tabs, also after a colon. A tab in a string is an escape by now. */
    AUTO_BUF struct buf spaced = { 0 };
    for (const char *at = text; *at; at++) {
        if (*at != '\t')
            buf_add_char(&spaced, *at);
        else
            buf_add_str(&spaced, at > text && at[-1] == ':' ? " " : "  ");
    }
    if (spaced.failed)
        return error_oom(err);
    output_json_text(buf_str(&spaced), spaced.len);
    return 0;
}

const char *output_bytes(double bytes, char buffer[OUTPUT_BYTES_MAX])
{
    static const char *const units[] = { "B", "KiB", "MiB", "GiB", "TiB", "PiB" };
    size_t unit = 0;

    for (; bytes >= 1024 && unit + 1 < ARRAY_LEN(units); unit++)
        bytes /= 1024;
    snprintf(buffer, OUTPUT_BYTES_MAX, "%.*f %s", unit > 0 && bytes < 100, bytes, units[unit]);
    return buffer;
}
