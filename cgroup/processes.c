#include "cgroup/processes.h"

#include "base/file.h"
#include "base/str.h"

#include <linux/magic.h>
#include <sys/vfs.h>

DIR *processes_open(pid_t init)
{
    char path[40];
    snprintf(path, sizeof path, "/proc/%d/root", (int)init);
    AUTO_CLOSE int root_fd = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (root_fd < 0)
        return NULL;
    AUTO_CLOSE int fd = fd_open(root_fd, "proc", O_RDONLY | O_DIRECTORY, 0, RESOLVE_NO_SYMLINKS);

    /* Until init has changed its root, that path leads to our own /proc. */
    struct statfs fs;
    struct stat theirs, ours;
    if (fd < 0 || fstatfs(fd, &fs) < 0 || fs.f_type != PROC_SUPER_MAGIC || fstat(fd, &theirs) < 0 ||
        stat("/proc", &ours) < 0 || theirs.st_dev == ours.st_dev)
        return NULL;
    return fd_opendir(fd);
}

int processes_next(DIR *processes)
{
    for (const struct dirent *entry; processes && (entry = dir_next(processes));) {
        if (entry->d_name[0] < '1' || entry->d_name[0] > '9')
            continue;
        int fd = openat(dirfd(processes), entry->d_name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        if (fd >= 0)
            return fd;
    }
    return -1;
}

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
