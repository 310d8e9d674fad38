/* Errors. A function that fails returns a negative errno and fills the caller's struct error.
 * Each level on the way up adds what it knows, and the one that decides logs or shows it once:
 *
 *     look up user node: open etc/passwd: No such file or directory
 *
 * A struct error holds no pointer, so it can be copied, and sent to another process.
 * Every function here returns -err->code, which is never 0. Text that does not fit is cut. */
#pragma once

#include "base/macro.h"

struct error {
    int code; /* a positive errno; 0 while nothing has failed */
    char text[2044];
};

void error_format(struct error *err, int code, bool with_cause, const char *fmt, ...) PRINTF(4, 5);
void error_prepend(struct error *err, const char *fmt, ...) PRINTF(2, 3);
void error_append(struct error *err, const char *fmt, ...) PRINTF(2, 3);

/* Inline, so that the compiler and the analyzer both see that a failure is negative. */
static inline int error_code(const struct error *err)
{
    return err->code > 0 ? -err->code : -EIO;
}

/* "text: strerror(code)". The code may have either sign. */
#define error_set(err, code, ...) (error_format(err, code, true, __VA_ARGS__), error_code(err))

/* The text alone, where it says more than the errno would. */
#define error_say(err, code, ...) (error_format(err, code, false, __VA_ARGS__), error_code(err))

/* "context: earlier text" */
#define error_wrap(err, ...) (error_prepend(err, __VA_ARGS__), error_code(err))

/* "earlier text; the fix" */
#define error_hint(err, ...) (error_append(err, __VA_ARGS__), error_code(err))

#define error_oom(err) error_say(err, ENOMEM, "out of memory")
