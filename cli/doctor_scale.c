/* Kernel limits that a host meets only once it is busy, most of them without a clear error. */
#include "base/fd.h"
#include "base/str.h"
#include "cgroup/cgroup.h"
#include "cgroup/kernel_file.h"
#include "cli/doctor.h"

#include <inttypes.h>
#include <sys/resource.h>

/* For an instance with one session. A Node server has eleven threads, and a workspace may take only
 * half of the tasks that there are. */
#define FDS_EACH 16
#define TASKS_EACH (2 * 16)
#define PIPE_PAGES_EACH (3 * 16)

/* For the daemon itself, and for whatever else the host runs. */
#define SPARE 64

struct demand {
    const char *name;
    uint64_t each, spare;
    const char *symptom;
};

static const struct demand sysctls[] = {
    { "fs.pipe-user-pages-soft", PIPE_PAGES_EACH, 16 * SPARE,
      "new pipes shrink, and calls slow down" },
    { "net.ipv4.neigh.default.gc_thresh3", 1, SPARE, "siblings fail to reach each other" },
    { "kernel.pid_max", TASKS_EACH, 16 * SPARE, "nothing on the host can fork" },
    { "kernel.threads-max", TASKS_EACH, 16 * SPARE, "nothing on the host can fork" },
    { "user.max_user_namespaces", 1, 1, "launches fail" },
    { "user.max_net_namespaces", 2, 1, "launches fail" },
    { "user.max_mnt_namespaces", 1, 1, "launches fail" },
    { "user.max_pid_namespaces", 1, 1, "launches fail" },
    { "user.max_ipc_namespaces", 1, 1, "launches fail" },
    { "user.max_uts_namespaces", 1, 1, "launches fail" },
    { "user.max_cgroup_namespaces", 1, 1, "launches fail" },
};

struct scale {
    struct doctor_report *report;
    uint64_t wanted;    /* MAX_CONTAINERS */
    uint64_t sandboxes; /* with the pool */
    unsigned warnings;
};

/* A limit of 0 is none, or one that this kernel or namespace does not show. The fix is completed
 * with a value that leaves room. */
static void compare(struct scale *scale, const struct demand *demand, uint64_t limit,
                    const char *fix)
{
    uint64_t needed = demand->each * scale->sandboxes + demand->spare;

    if (limit == 0 || limit >= needed)
        return;
    scale->warnings++;
    doctor_note(scale->report, "scale", DOCTOR_WARNING,
                "%s is %" PRIu64 ", and MAX_CONTAINERS=%" PRIu64 " needs about %" PRIu64
                "; past it, %s; %s=%" PRIu64,
                demand->name, limit, scale->wanted, needed, demand->symptom, fix, 2 * needed);
}

static void check_sysctl(struct scale *scale, const struct demand *demand)
{
    char path[96], fix[96];

    snprintf(path, sizeof path, "/proc/sys/%s", demand->name);
    for (char *dot = path; (dot = strchr(dot, '.'));)
        *dot = '/';
    snprintf(fix, sizeof fix, "in /etc/sysctl.d, set %s", demand->name);
    compare(scale, demand, kernel_file_number(AT_FDCWD, path, NULL), fix);
}

static void check_rlimits(struct scale *scale, const struct settings *settings)
{
    const struct demand files = { "the hard limit on open files", FDS_EACH,
                                  settings->max_connections + SPARE,
                                  "launches and connections fail" };
    const struct demand tasks = { "the limit on the account's processes", TASKS_EACH, SPARE,
                                  "servers cannot fork" };
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        compare(scale, &files, limit.rlim_max, "in the unit, set LimitNOFILE");
    if (getrlimit(RLIMIT_NPROC, &limit) == 0)
        compare(scale, &tasks, limit.rlim_cur, "in the unit, set LimitNPROC");
}

void doctor_check_scale(struct doctor_report *report, const struct settings *settings,
                        const char *cgroup_path)
{
    struct scale scale = {
        .report = report,
        .wanted = settings->max_instances,
        .sandboxes = settings->max_instances + settings->pool_size,
    };

    for (size_t i = 0; i < ARRAY_LEN(sysctls); i++)
        check_sysctl(&scale, &sysctls[i]);
    check_rlimits(&scale, settings);

    if (cgroup_path) {
        const struct demand tasks = { "the cgroup's pids.max", TASKS_EACH, SPARE,
                                      "servers cannot fork" };
        char path[CGROUP_PATH_MAX + 16];
        snprintf(path, sizeof path, "%s/pids.max", cgroup_path);
        compare(&scale, &tasks, kernel_file_number(AT_FDCWD, path, NULL),
                "in the unit, set TasksMax");
    }
    if (scale.warnings == 0)
        doctor_note(report, "scale", DOCTOR_OK, "the kernel's limits allow MAX_CONTAINERS=%" PRIu64,
                    scale.wanted);
}
