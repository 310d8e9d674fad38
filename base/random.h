/* Randomness from the kernel, good for keys. It cannot fail on a supported kernel; if it does, the
 * process aborts rather than go on with a guessable value. */
#pragma once

#include "base/macro.h"

void random_bytes(void *out, size_t n);

/* Writes that many hex digits, at most 128, and a NUL. */
void random_hex(char *out, size_t digits);

/* From 0 to limit - 1; 0 if limit is. */
uint64_t random_below(uint64_t limit);
