#include "cgroup/cgroup.h"

#include "base/file.h"
#include "base/map.h"
#include "base/str.h"
#include "cgroup/kernel_file.h"

/* Fields of /proc/PID/stat, numbered as in proc(5). */
enum {
    STAT_STATE = 3,
    STAT_PARENT = 4,
    STAT_UTIME = 14,
    STAT_CSTIME = 17,
    STAT_THREADS = 20,
};

/* Adds a process to the sum, unless `parents` is given and lacks its parent. */
static bool add_process(const char *pid, const struct map *parents, struct cgroup_usage *sum)
{
    AUTO_FREE char *text = NULL;
    struct error ignored;
    char path[40];

    snprintf(path, sizeof path, "/proc/%s/stat", pid);
    if (file_read(AT_FDCWD, path, 4 * KIB, &text, &ignored) < 0)
        return false;

    /* A process chooses its name, parentheses and spaces included. */
    char *rest = strrchr(text, ')');
    if (!rest || !rest[1])
        return false;
    rest += 2;

    for (int number = STAT_STATE; rest && number <= STAT_THREADS; number++) {
        const char *field = strsep(&rest, " ");
        uint64_t value = strtoull(field, NULL, 10);
        if (number == STAT_PARENT && parents && !map_get(parents, field))
            return false;
        if (number >= STAT_UTIME && number <= STAT_CSTIME)
            sum->cpu_us += value * 1000000 / (uint64_t)sysconf(_SC_CLK_TCK);
        else if (number == STAT_THREADS)
            sum->pids += value;
    }

    /* As with a cgroup, pages of files are left out: all processes of a program share them. */
    snprintf(path, sizeof path, "/proc/%s/status", pid);
    sum->memory_bytes += kernel_file_number(AT_FDCWD, path, "RssAnon") * KIB;
    return true;
}

static void add_members(int cgroup_fd, struct cgroup_usage *sum)
{
    AUTO_FREE char *text = NULL;
    struct error ignored;

    if (file_read(cgroup_fd, "cgroup.procs", MIB, &text, &ignored) < 0)
        return;
    for (char *rest = text, *pid; (pid = strsep(&rest, "\n")) && *pid;)
        add_process(pid, NULL, sum);
}

/* /proc lists pids in order, so one pass meets parents first. It misses those whose pid has
 * wrapped round, which is fair for a figure that no limit depends on. */
static void add_descendants(pid_t init, struct cgroup_usage *sum)
{
    CLEANUP(map_done) struct map family = { 0 };
    AUTO_CLOSEDIR DIR *proc = init > 0 ? opendir("/proc") : NULL;

    for (const struct dirent *entry; proc && (entry = dir_next(proc));) {
        long pid = strtol(entry->d_name, NULL, 10);
        if (pid >= init && add_process(entry->d_name, pid == init ? NULL : &family, sum) &&
            map_put(&family, entry->d_name, sum) < 0)
            return;
    }
}

/* The kernel drops cached files before it kills, so they say nothing of how near the limit is. */
static uint64_t held_bytes(int cgroup_fd)
{
    uint64_t cached = kernel_file_number(cgroup_fd, "memory.stat", "active_file") +
                      kernel_file_number(cgroup_fd, "memory.stat", "inactive_file");
    uint64_t all = kernel_file_number(cgroup_fd, "memory.current", NULL);

    return all - MIN(cached, all);
}

void cgroup_usage_read(const struct cgroup *cgroup, pid_t init, struct cgroup_usage *ret_usage)
{
    struct cgroup_usage usage = { 0 }, sum = { 0 };

    if (cgroup->fd < 0) {
        add_descendants(init, &usage);
    } else {
        usage.memory_bytes = held_bytes(cgroup->fd);
        usage.cpu_us = kernel_file_number(cgroup->fd, "cpu.stat", "usage_usec");
        usage.throttled_us = kernel_file_number(cgroup->fd, "cpu.stat", "throttled_usec");
        usage.pids = kernel_file_number(cgroup->fd, "pids.current", NULL);
        if (usage.memory_bytes == 0 || usage.pids == 0)
            add_members(cgroup->fd, &sum);
        usage.memory_bytes = usage.memory_bytes ?: sum.memory_bytes;
        usage.pids = usage.pids ?: sum.pids;
    }
    *ret_usage = usage;
}
