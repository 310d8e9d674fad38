/* A growing byte string. Start from { 0 }. Once it holds anything, data ends in a NUL.
 *
 * Appending returns nothing: a failed allocation sets `failed` and makes later appends do
 * nothing, so the caller builds the whole text and checks once. */
#pragma once

#include "base/macro.h"

#include <stdarg.h>

struct buf {
    char *data;
    size_t len;
    size_t cap;
    bool failed;
};

void buf_done(struct buf *b);
#define AUTO_BUF CLEANUP(buf_done)

/* As buf_done, for a buffer that held a secret. */
void buf_wipe(struct buf *b);

/* Empties the buffer and clears `failed`, but keeps its memory. */
void buf_reset(struct buf *b);

/* As buf_reset, but gives the memory back if an unusually large text made it grow. */
void buf_recycle(struct buf *b);

/* Makes room for n more bytes and returns where they go, or NULL. Follow with buf_commit. */
char *buf_reserve(struct buf *b, size_t n);
void buf_commit(struct buf *b, size_t n);

void buf_add(struct buf *b, const void *data, size_t n);
void buf_add_str(struct buf *b, const char *s);
void buf_add_char(struct buf *b, char c);
void buf_add_u64(struct buf *b, uint64_t n); /* in decimal */
void buf_addf(struct buf *b, const char *fmt, ...) PRINTF(2, 3);
void buf_vaddf(struct buf *b, const char *fmt, va_list ap) PRINTF(2, 0);

/* Adds s as a JSON string, quotes included. Invalid UTF-8 becomes U+FFFD. */
void buf_add_json(struct buf *b, const char *s, size_t n);

/* Adds s as one line that is safe on a terminal: control characters but tab, bidirectional
 * overrides and invalid UTF-8 are written as \xNN. */
void buf_add_printable(struct buf *b, const char *s, size_t n);

/* Removes the first n bytes. */
void buf_consume(struct buf *b, size_t n);

/* Never NULL. */
const char *buf_str(const struct buf *b);

/* Hands the string to the caller and leaves the buffer empty. NULL if an append failed. */
char *buf_take(struct buf *b);
