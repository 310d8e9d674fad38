/* Text files as editors save them. */
#pragma once

#include "base/error.h"

#define TEXT_MAX_BYTES (16 * MIB)

/* Turns UTF-8, UTF-16 or UTF-32, with any line ends, into a new string of valid UTF-8 whose lines
 * end in LF, with no byte-order mark. Anything else is refused with its line. */
MUST_USE int text_decode(const char *data, size_t length, char **ret_text, struct error *err);

/* Reads and decodes a file. */
MUST_USE int text_read(int fd, char **ret_text, struct error *err);
