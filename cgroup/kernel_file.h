/* Numbers from the small text files of cgroupfs and procfs. */
#pragma once

#include <stdint.h>

/* The number on the line that starts with `key`, or with a NULL key the file's first number.
 * 0 if the file, the key or the number is missing. */
uint64_t kernel_file_number(int dir_fd, const char *path, const char *key);
