#include "cgroup/kernel_file.h"

#include "base/file.h"
#include "base/str.h"

uint64_t kernel_file_number(int dir_fd, const char *path, const char *key)
{
    AUTO_FREE char *text = NULL;
    struct error ignored;

    if (file_read(dir_fd, path, 64 * KIB, &text, &ignored) < 0)
        return 0;
    if (!key)
        return strtoull(text, NULL, 10);

    for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
        const char *value = str_after(line, key);
        if (value && (*value == ' ' || *value == ':'))
            return strtoull(value + 1, NULL, 10);
    }
    return 0;
}
