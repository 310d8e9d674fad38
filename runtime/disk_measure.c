#include "runtime/disk_measure.h"

#include "base/fd.h"
#include "base/map.h"
#include "base/str.h"
#include "cgroup/kernel_file.h"

#include <inttypes.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#define DEPTH_MAX 128
#define STEP_ENTRIES 1024

/* Open files that have no name come first, then the trees. */
struct disk_measure {
    const struct disk_config *config;
    struct disk_request request;
    uint64_t bytes, unlinked_bytes;

    DIR *processes;
    DIR *open_files;
    struct map unlinked; /* "device:inode" of those already counted */

    const char *next_path;
    DIR *stack[DEPTH_MAX];
    size_t depth;
    bool extended;
};

/* The sandbox's own /proc, which lists its processes and no others. NULL if the sandbox has ended,
 * or has not entered its root yet. */
static DIR *processes_open(pid_t init)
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

/* An fd of the next process's directory, or -1 after the last. */
static int processes_next(DIR *processes)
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

struct disk_measure *disk_measure_new(const struct disk_config *config,
                                      const struct disk_request *request)
{
    struct disk_measure *m = calloc(1, sizeof *m);

    if (m) {
        m->config = config;
        m->request = *request;
        m->processes = request->init ? processes_open(request->init) : NULL;
        m->next_path = m->request.paths;
    }
    return m;
}

void disk_measure_free(struct disk_measure *m)
{
    if (!m)
        return;
    closedirp(&m->processes);
    closedirp(&m->open_files);
    map_done(&m->unlinked);
    while (m->depth > 0)
        closedir(m->stack[--m->depth]);
    free(m);
}

/* A file's links are all inside one tree, since none can cross a mount. Each pays its share. */
static void charge(struct disk_measure *m, const struct statx *st)
{
    uint64_t links = S_ISDIR(st->stx_mode) ? 1 : MAX(st->stx_nlink, 1);

    m->bytes += MAX(st->stx_blocks * 512 / links, m->request.as_du ? 0 : DISK_ENTRY_BYTES);
}

static int look_at(int dir_fd, const char *name, int flags, struct statx *st)
{
    return statx(dir_fd, name, flags | AT_STATX_DONT_SYNC | AT_NO_AUTOMOUNT,
                 STATX_TYPE | STATX_NLINK | STATX_INO | STATX_BLOCKS, st);
}

static DIR *open_stream(int dir_fd, const char *path)
{
    AUTO_CLOSE int fd = fd_open(dir_fd, path, O_RDONLY | O_DIRECTORY, 0, RESOLVE_NO_SYMLINKS);
    if (fd < 0) {
        errno = -fd;
        return NULL;
    }

    DIR *dir = fdopendir(fd);
    if (dir)
        take_fd(&fd);
    return dir;
}

static int charge_if_unlinked(struct disk_measure *m, const char *fd_name)
{
    struct statx st;
    if (look_at(dirfd(m->open_files), fd_name, 0, &st) < 0 || !S_ISREG(st.stx_mode) ||
        st.stx_nlink > 0)
        return 0;

    /* What lives in memory counts against the memory limit. */
    AUTO_CLOSE int fd = openat(dirfd(m->open_files), fd_name, O_PATH | O_CLOEXEC);
    struct statfs fs;
    if (fd < 0 || fstatfs(fd, &fs) < 0 || fs.f_type == TMPFS_MAGIC)
        return 0;

    char key[64];
    snprintf(key, sizeof key, "%u:%u:%" PRIu64, st.stx_dev_major, st.stx_dev_minor,
             (uint64_t)st.stx_ino);
    if (map_get(&m->unlinked, key))
        return 0;
    charge(m, &st);
    m->unlinked_bytes = m->bytes;
    return map_put(&m->unlinked, key, m);
}

static int advance_open_files(struct disk_measure *m)
{
    if (!m->open_files) {
        AUTO_CLOSE int process_fd = processes_next(m->processes);
        if (process_fd >= 0)
            m->open_files = open_stream(process_fd, "fd");
        else
            closedir(take_ptr(m->processes));
        return 0;
    }

    const struct dirent *entry = dir_next(m->open_files);
    if (entry)
        return charge_if_unlinked(m, entry->d_name);
    closedir(take_ptr(m->open_files));
    return 0;
}

static int descend(struct disk_measure *m, int dir_fd, const char *path)
{
    if (m->depth == DEPTH_MAX)
        return m->request.as_du || m->extended ? 0 : -ELOOP;

    DIR *dir = open_stream(dir_fd, path);
    if (!dir)
        return errno == EMFILE || errno == ENFILE || errno == ENOMEM ? -errno : 0;
    m->stack[m->depth++] = dir;
    return 0;
}

static int advance_trees(struct disk_measure *m)
{
    if (m->depth == 0) {
        const char *path = m->next_path;
        m->next_path += strlen(path) + 1;
        return descend(m, path == m->request.paths ? m->config->state_fd : m->config->data_fd,
                       path);
    }

    DIR *dir = m->stack[m->depth - 1];
    const struct dirent *entry = dir_next(dir);
    if (!entry) {
        closedir(m->stack[--m->depth]);
        return 0;
    }

    struct statx st;
    if (look_at(dirfd(dir), entry->d_name, AT_SYMLINK_NOFOLLOW, &st) < 0)
        return 0;
    charge(m, &st);
    return S_ISDIR(st.stx_mode) ? descend(m, dirfd(dir), entry->d_name) : 0;
}

static bool is_finished(const struct disk_measure *m)
{
    if (m->request.limit_bytes > 0 && m->bytes > m->request.limit_bytes)
        return true;
    return !m->processes && m->depth == 0 && !*m->next_path;
}

int disk_measure_step(struct disk_measure *m, uint64_t *ret_bytes)
{
    for (int i = 0; i < STEP_ENTRIES; i++) {
        if (is_finished(m)) {
            *ret_bytes = m->bytes;
            return 0;
        }
        int r = m->processes ? advance_open_files(m) : advance_trees(m);
        if (r < 0)
            return r;
    }
    return 1;
}

void disk_measure_extend(struct disk_measure *m, const char paths[DISK_PATHS_BYTES])
{
    m->next_path = memcpy(m->request.paths, paths, DISK_PATHS_BYTES);
    m->extended = true;
}

uint64_t disk_measure_unlinked_bytes(const struct disk_measure *m)
{
    return m->unlinked_bytes;
}

uint64_t disk_written_bytes(pid_t init)
{
    AUTO_CLOSEDIR DIR *processes = processes_open(init);
    uint64_t bytes = 0;

    /* The kernel adds a reaped child's figure to its parent's, so short lives are counted too. */
    for (int fd; (fd = processes_next(processes)) >= 0; close(fd))
        bytes += kernel_file_number(fd, "io", "write_bytes");
    return bytes;
}
