#include "cgroup/scope.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/random.h"
#include "base/str.h"
#include "cgroup/files.h"

#include <dlfcn.h>
#include <sys/wait.h>
#include <systemd/sd-bus.h>

#define SCOPE_TIMEOUT_S 15

#define LOOK_UP(library, name) ((__typeof__(name) *)dlsym(library, #name))

bool scope_possible(void)
{
    return access("/run/systemd/system", F_OK) == 0;
}

/* Runs in a child that is about to exit, so it frees nothing. */
static int request(enum scope_manager manager, const char *unit, pid_t pid, struct error *err)
{
    void *library = dlopen("libsystemd.so.0", RTLD_NOW);
    if (!library)
        return error_say(err, ENOENT, "%s", dlerror());

    __auto_type open_bus = manager == SCOPE_USER ? LOOK_UP(library, sd_bus_open_user)
                                                 : LOOK_UP(library, sd_bus_open_system);
    __auto_type call = LOOK_UP(library, sd_bus_call_method);
    if (!open_bus || !call)
        return error_say(err, ENOENT, "libsystemd has no sd-bus");

    sd_bus *bus = NULL;
    int r = open_bus(&bus);
    if (r < 0)
        return error_say(err, r, "its D-Bus does not answer");

    sd_bus_error failure = SD_BUS_ERROR_NULL;
    /* clang-format off */
    r = call(bus, "org.freedesktop.systemd1", "/org/freedesktop/systemd1",
             "org.freedesktop.systemd1.Manager", "StartTransientUnit", &failure, NULL,
             "ssa(sv)a(sa(sv))", unit, "fail",
             4,
             "Description", "s", "Bulkhead sandboxes",
             "Delegate", "b", 1,
             "CollectMode", "s", "inactive-or-failed",
             "PIDs", "au", 1, (unsigned)pid,
             0);
    /* clang-format on */
    return r < 0 ? error_say(err, r, "%s", failure.message ?: strerror(-r)) : 0;
}

/* The launcher is cloned for every sandbox, so libsystemd and all that it loads stay in a child. */
static int request_in_child(enum scope_manager manager, const char *unit, struct error *err)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_set(err, errno, "pipe");
    AUTO_CLOSE int read_fd = ends[0];
    AUTO_CLOSE int write_fd = ends[1];

    struct error outcome = { 0 };
    pid_t self = getpid(), child = fork();
    if (child < 0)
        return error_set(err, errno, "fork");
    if (child == 0) {
        alarm(SCOPE_TIMEOUT_S);
        request(manager, unit, self, &outcome);
        _exit(fd_write_all(write_fd, &outcome, sizeof outcome) < 0);
    }

    fd_close(&write_fd);
    ssize_t n = TEMP_FAILURE_RETRY(read(read_fd, &outcome, sizeof outcome));
    TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    if (n != sizeof outcome)
        return error_say(err, ETIMEDOUT, "no answer in %d s", SCOPE_TIMEOUT_S);
    return outcome.code ? error_say(err, outcome.code, "%s", outcome.text) : 0;
}

/* The reply says only that the job is queued. */
static int wait_until_inside(const char *unit, struct error *err)
{
    for (uint64_t end_ms = clock_now_ms() + SCOPE_TIMEOUT_S * 1000; clock_now_ms() < end_ms;) {
        char path[CGROUP_PATH_MAX];
        AUTO_CLOSE int fd = cgroup_open_own(path, err);
        if (fd < 0)
            return fd;
        if (str_ends_with(path, unit))
            return 0;
        usleep(1000);
    }
    return error_say(err, ETIMEDOUT, "%s did not start in %d s", unit, SCOPE_TIMEOUT_S);
}

int scope_enter(enum scope_manager manager, struct error *err)
{
    char id[13], unit[32];

    random_hex(id, sizeof id - 1);
    snprintf(unit, sizeof unit, "bulkhead-%s.scope", id);
    if (request_in_child(manager, unit, err) < 0 || wait_until_inside(unit, err) < 0)
        return error_wrap(err, "ask %s for a scope",
                          manager == SCOPE_USER ? "the user's systemd" : "systemd");
    return 0;
}
