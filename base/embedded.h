/* A file that embed.sh has compiled into a program. */
#pragma once

#include <stddef.h>

struct embedded_file {
    const char *name; /* NULL after the last of a table */
    const unsigned char *data;
    size_t len;
};
