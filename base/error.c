#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void add_text(char *text, size_t size, const char *separator, const char *more)
{
    size_t len = strlen(text);

    snprintf(text + len, size - len, "%s%s", separator, more);
}

void error_format(struct error *err, int code, bool with_cause, const char *fmt, ...)
{
    char text[sizeof err->text]; /* an argument may be err->text itself */
    va_list ap;

    va_start(ap, fmt);
    vsnprintf(text, sizeof text, fmt, ap);
    va_end(ap);

    err->code = code ? abs(code) : EIO;
    if (with_cause)
        add_text(text, sizeof text, ": ", strerror(err->code));
    memset(err->text, 0, sizeof err->text); /* no stale bytes travel to another process */
    memcpy(err->text, text, strlen(text));
}

void error_prepend(struct error *err, const char *fmt, ...)
{
    char context[sizeof err->text];
    va_list ap;

    va_start(ap, fmt);
    vsnprintf(context, sizeof context, fmt, ap);
    va_end(ap);
    error_format(err, err->code, false, "%s: %s", context, err->text);
}

void error_append(struct error *err, const char *fmt, ...)
{
    char fix[sizeof err->text];
    va_list ap;

    va_start(ap, fmt);
    vsnprintf(fix, sizeof fix, fmt, ap);
    va_end(ap);
    add_text(err->text, sizeof err->text, "; ", fix);
}
