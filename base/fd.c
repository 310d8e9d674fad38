#include "base/fd.h"

#include "base/buf.h"
#include "base/str.h"

#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#define OPEN_ATTEMPTS 64
#define TABLE_FDS 16384

void fd_close(int *fd)
{
    int saved = errno;

    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    errno = saved;
}

int fd_open(int dir_fd, const char *path, int flags, mode_t mode, uint64_t resolve)
{
    struct open_how how = {
        .flags = (uint64_t)(flags | O_CLOEXEC),
        .mode = mode,
        .resolve = resolve,
    };

    /* A confined walk through ".." gives EAGAIN if anything on the host was renamed meanwhile. */
    for (int attempt = 1;; attempt++) {
        int fd = (int)syscall(SYS_openat2, dir_fd, path, &how, sizeof how);
        if (fd >= 0)
            return fd;
        if ((errno != EAGAIN && errno != EINTR) || attempt == OPEN_ATTEMPTS)
            return -errno;
    }
}

int fd_set_nonblock(int fd, bool on)
{
    int flags = fcntl(fd, F_GETFL);

    if (flags >= 0 && on == !!(flags & O_NONBLOCK))
        return 0;
    if (flags < 0 || fcntl(fd, F_SETFL, on ? flags | O_NONBLOCK : flags & ~O_NONBLOCK) < 0)
        return -errno;
    return 0;
}

bool fd_is_reset(int fd)
{
    return send(fd, "", 0, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 && errno != EAGAIN;
}

int fd_raise_limit(void)
{
    struct rlimit files;

    if (getrlimit(RLIMIT_NOFILE, &files) < 0)
        return -errno;
    files.rlim_cur = files.rlim_max;
    return setrlimit(RLIMIT_NOFILE, &files) < 0 ? -errno : 0;
}

void fd_grow_table(void)
{
    UNUSED AUTO_CLOSE int last =
        fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, MIN(getdtablesize(), TABLE_FDS) - 1);
}

int fd_write_all(int fd, const void *data, size_t n)
{
    for (const char *p = data; n > 0;) {
        ssize_t written = TEMP_FAILURE_RETRY(write(fd, p, n));
        if (written < 0)
            return -errno;
        p += written;
        n -= (size_t)written;
    }
    return 0;
}

ssize_t fd_read_text(int fd, size_t max_bytes, char **ret_text, struct error *err)
{
    CLEANUP(buf_wipe) struct buf text = { 0 };

    for (;;) {
        size_t want = MAX(text.len, 4095);
        char *end = buf_reserve(&text, want);
        if (!end)
            return error_oom(err);

        ssize_t n = TEMP_FAILURE_RETRY(read(fd, end, want));
        if (n < 0)
            return error_set(err, errno, "read");
        if (n == 0)
            break;
        buf_commit(&text, (size_t)n);
        if (text.len > max_bytes)
            return error_say(err, EFBIG, "larger than the limit of %zu bytes", max_bytes);
    }
    *ret_text = take_ptr(text.data);
    return (ssize_t)text.len;
}

DIR *fd_opendir(int dir_fd)
{
    int fd = openat(dir_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *dir = fd < 0 ? NULL : fdopendir(fd);

    if (!dir)
        fd_close(&fd);
    return dir;
}

struct dirent *dir_next(DIR *dir)
{
    struct dirent *entry;

    do
        entry = readdir(dir);
    while (entry && (streq(entry->d_name, ".") || streq(entry->d_name, "..")));
    return entry;
}
