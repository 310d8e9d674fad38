#include "cgroup/cgroup.h"

#include "base/file.h"
#include "base/str.h"
#include "cgroup/processes.h"

/* Fields of /proc/PID/stat, numbered as in proc(5). */
enum {
    STAT_STATE = 3,
    STAT_UTIME = 14,
    STAT_CSTIME = 17,
    STAT_THREADS = 20,
    STAT_RSS = 24,
};

static void add_process(int process_fd, struct cgroup_usage *sum)
{
    AUTO_FREE char *text = NULL;
    struct error ignored;
    if (file_read(process_fd, "stat", 4 * KIB, &text, &ignored) < 0)
        return;

    /* A process chooses its name, parentheses and spaces included. */
    char *rest = strrchr(text, ')');
    if (!rest || !rest[1])
        return;
    rest += 2;

    for (int number = STAT_STATE; rest && number <= STAT_RSS; number++) {
        uint64_t value = strtoull(strsep(&rest, " "), NULL, 10);
        if (number >= STAT_UTIME && number <= STAT_CSTIME)
            sum->cpu_us += value * 1000000 / (uint64_t)sysconf(_SC_CLK_TCK);
        else if (number == STAT_THREADS)
            sum->pids += value;
        else if (number == STAT_RSS)
            sum->memory_bytes += value * (uint64_t)sysconf(_SC_PAGESIZE);
    }
}

void cgroup_usage_read(const struct cgroup *cgroup, pid_t init, struct cgroup_usage *ret_usage)
{
    struct cgroup_usage usage = { 0 }, sum = { 0 };

    if (cgroup->fd >= 0) {
        usage.memory_bytes = kernel_file_number(cgroup->fd, "memory.current", NULL);
        usage.cpu_us = kernel_file_number(cgroup->fd, "cpu.stat", "usage_usec");
        usage.throttled_us = kernel_file_number(cgroup->fd, "cpu.stat", "throttled_usec");
        usage.pids = kernel_file_number(cgroup->fd, "pids.current", NULL);
    }
    if (usage.memory_bytes == 0 || usage.pids == 0) {
        AUTO_CLOSEDIR DIR *processes = processes_open(init);
        for (int fd; (fd = processes_next(processes)) >= 0; close(fd))
            add_process(fd, &sum);
    }
    *ret_usage = (struct cgroup_usage){
        .memory_bytes = usage.memory_bytes ?: sum.memory_bytes,
        .cpu_us = usage.cpu_us ?: sum.cpu_us,
        .throttled_us = usage.throttled_us,
        .pids = usage.pids ?: sum.pids,
    };
}
