/* The launcher's side of the disk limits. */
#include "runtime/disk.h"

#include "base/fd.h"
#include "base/str.h"
#include "base/units.h"
#include "runtime/disk_table.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/pidfd.h>
#include <sys/prctl.h>
#include <sys/wait.h>

struct disk_watch {
    struct disk_config config;
    struct disk_table *table;
    int pidfd;
};

/* A copy of a sandbox's pipe or of a listener would keep it open after its owner has closed it. */
static int keep_only_directories(struct disk_config *config)
{
    enum {
        STATE_FD = 3,
        DATA_FD
    };
    int state_fd = fcntl(config->state_fd, F_DUPFD_CLOEXEC, DATA_FD + 1);
    int data_fd = fcntl(config->data_fd, F_DUPFD_CLOEXEC, DATA_FD + 1);

    if (state_fd < 0 || data_fd < 0 || dup3(state_fd, STATE_FD, O_CLOEXEC) < 0 ||
        dup3(data_fd, DATA_FD, O_CLOEXEC) < 0 || close_range(DATA_FD + 1, ~0U, 0) < 0)
        return -errno;
    config->state_fd = STATE_FD;
    config->data_fd = DATA_FD;
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    return 0;
}

static _Noreturn void become_watcher(struct disk_watch *watch, pid_t launcher)
{
    /* Limits must hold through a graceful stop, so a signal to the process group is not for us. */
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    prctl(PR_SET_NAME, "bulkhead-disk");

    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == launcher &&
        keep_only_directories(&watch->config) == 0)
        disk_watcher_run(&watch->config, watch->table);
    _exit(EXIT_FAILURE);
}

static int spawn(struct disk_watch *watch, struct error *err)
{
    pid_t launcher = getpid();

    /* Of all the launcher's children, only the watcher may have the table. */
    if (madvise(watch->table, sizeof *watch->table, MADV_DOFORK) < 0)
        return error_set(err, errno, "share the disk watcher's table");
    pid_t pid = fork();
    if (pid == 0)
        become_watcher(watch, launcher);
    if (pid < 0)
        return error_set(err, errno, "start the disk watcher");

    watch->pidfd = pidfd_open(pid, 0);
    if (watch->pidfd < 0 || madvise(watch->table, sizeof *watch->table, MADV_DONTFORK) < 0) {
        error_set(err, errno, "start the disk watcher");
        kill(pid, SIGKILL);
        waitpid(pid, NULL, 0);
        fd_close(&watch->pidfd);
        return error_code(err);
    }
    return 0;
}

static void reap(struct disk_watch *watch)
{
    siginfo_t info;

    if (watch->pidfd < 0)
        return;
    pidfd_send_signal(watch->pidfd, SIGKILL, NULL, 0);
    TEMP_FAILURE_RETRY(waitid(P_PIDFD, (id_t)watch->pidfd, &info, WEXITED));
    fd_close(&watch->pidfd);
}

int disk_watch_start(const struct disk_config *config, struct disk_watch **ret_watch,
                     struct error *err)
{
    AUTO_FREE struct disk_watch *watch = malloc(sizeof *watch);
    if (!watch)
        return error_oom(err);

    *watch = (struct disk_watch){ .config = *config, .pidfd = -1 };
    watch->table = mmap(NULL, sizeof *watch->table, PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (watch->table == MAP_FAILED)
        return error_set(err, errno, "map the disk watcher's table");
    if (spawn(watch, err) < 0) {
        disk_watch_free(take_ptr(watch));
        return error_code(err);
    }
    *ret_watch = take_ptr(watch);
    return 0;
}

void disk_watch_free(struct disk_watch *watch)
{
    if (!watch)
        return;
    reap(watch);
    munmap(watch->table, sizeof *watch->table);
    free(watch);
}

int disk_watch_pidfd(const struct disk_watch *watch)
{
    return watch->pidfd;
}

int disk_watch_revive(struct disk_watch *watch, struct error *err)
{
    reap(watch);
    return spawn(watch, err);
}

static bool pack_paths(const struct disk_subject *subject, char paths[DISK_PATHS_BYTES])
{
    size_t used = 0;

    for (size_t i = 0; i <= subject->volume_count; i++) {
        const char *path = i == 0 ? subject->directory : subject->volumes[i - 1];
        if (!str_copy(paths + used, DISK_PATHS_BYTES - used, path))
            return false;
        used += strlen(path) + 1;
        if (used == DISK_PATHS_BYTES)
            return false;
    }
    paths[used] = '\0';
    return true;
}

int disk_watch_add(struct disk_watch *watch, const struct disk_subject *subject, struct error *err)
{
    struct disk_table *table = watch->table;
    uint32_t handle = 0;

    while (handle < table->count && table->rows[handle].generation % 2 == 1)
        handle++;
    if (handle == DISK_ROWS)
        return error_say(err, ENOSPC, "no more than %d sandboxes can run at once", DISK_ROWS);

    struct disk_row *row = &table->rows[handle];
    if (!pack_paths(subject, table->paths[handle]))
        return error_say(err, E2BIG, "too many volumes to watch; use fewer, or shorter names");
    row->init = subject->init;
    row->slot = subject->slot;
    row->limit_bytes = subject->limit_bytes;
    row->total_bytes = subject->total_bytes;
    row->generation++;
    if (handle == table->count)
        table->count++;
    return (int)handle;
}

void disk_watch_limit(struct disk_watch *watch, int handle, uint64_t limit_bytes)
{
    if (handle >= 0)
        watch->table->rows[handle].limit_bytes = limit_bytes;
}

void disk_watch_total(struct disk_watch *watch, int handle, uint64_t total_bytes)
{
    if (handle >= 0)
        watch->table->rows[handle].total_bytes = total_bytes;
}

void disk_watch_set_owner(struct disk_watch *watch, uint32_t slot, uint32_t owner_slot)
{
    struct disk_table *table = watch->table;

    if (slot >= DISK_SLOTS)
        return;
    table->owners[slot] = slot == owner_slot ? 0 : owner_slot + 1;
    if (slot != owner_slot && slot >= table->owners_end)
        table->owners_end = slot + 1;
}

bool disk_watch_next_owned(const struct disk_watch *watch, uint32_t owner_slot, uint32_t *slot)
{
    return disk_table_next_owned(watch->table, owner_slot, slot);
}

struct disk_report disk_watch_report(const struct disk_watch *watch, int handle)
{
    if (handle < 0)
        return (struct disk_report){ 0 };

    const struct disk_row *row = &watch->table->rows[handle];
    struct disk_report report = { .limit_bytes = row->limit_bytes,
                                  .total_bytes = row->total_bytes };
    if (row->answered == row->generation) {
        report.verdict = (enum disk_verdict)row->verdict;
        report.used_bytes = row->used_bytes;
    }
    return report;
}

void disk_watch_remove(struct disk_watch *watch, int handle)
{
    if (handle >= 0 && watch->table->rows[handle].generation % 2 == 1)
        watch->table->rows[handle].generation++;
}

void disk_report_describe(const struct disk_report *report, char *text, size_t size)
{
    char limit[UNITS_TEXT_SIZE];

    switch (report->verdict) {
    case DISK_OK:
        str_copy(text, size, "");
        break;
    case DISK_OVER_LIMIT:
        snprintf(text, size,
                 "stopped: its files and volumes are over its disk limit of %s; raise "
                 "resources.disk_limit",
                 format_bytes(report->limit_bytes, limit));
        break;
    case DISK_OVER_TOTAL:
        snprintf(text, size,
                 "stopped: its workspace's files are over their disk total of %s; `bulkhead df` "
                 "shows them. Delete an instance or a volume, or have the operator raise the "
                 "total, and then restart it",
                 format_bytes(report->total_bytes, limit));
        break;
    case DISK_UNMEASURABLE:
        str_copy(text, size,
                 "stopped: its directories nest too deeply to be held to a disk limit; delete "
                 "the instance, and if a volume holds them, use another");
        break;
    case DISK_FLOOR:
        str_copy(text, size,
                 "stopped: the host's disk is nearly full and this instance was writing the "
                 "most; the operator must free space, or lower BULKHEAD_DISK_FLOOR");
        break;
    }
}
