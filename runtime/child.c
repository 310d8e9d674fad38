#include "runtime/child.h"

#include "base/fd.h"
#include "base/str.h"

#include <linux/sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

int child_fork(uint64_t namespaces, int cgroup_fd, struct child *ret_child, struct error *err)
{
    int pidfd = -1;
    struct clone_args args = {
        .flags = namespaces | CLONE_PIDFD | (cgroup_fd >= 0 ? CLONE_INTO_CGROUP : 0),
        .pidfd = (uintptr_t)&pidfd,
        .exit_signal = SIGCHLD,
        .cgroup = cgroup_fd >= 0 ? (uint64_t)cgroup_fd : 0,
    };
    long pid = syscall(SYS_clone3, &args, sizeof args);
    if (pid < 0) {
        int code = errno;
        (void)error_set(err, code, "start a process");
        if (code == EAGAIN)
            return error_hint(err, "a limit on processes has been reached");
        if (code == ENOSPC)
            return error_hint(err, "raise the user.max_*_namespaces sysctls");
        if (code == ENOSYS)
            return error_hint(err, "clone3 is needed: Linux 6.1, and no outer filter against it");
        return error_code(err);
    }
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        return 0;
    }
    *ret_child = (struct child){ .pid = (pid_t)pid, .pidfd = pidfd };
    return 1;
}

void child_signal(const struct child *child, int signal_number)
{
    if (child->pidfd >= 0)
        syscall(SYS_pidfd_send_signal, child->pidfd, signal_number, NULL, 0);
}

int child_wait(struct child *child)
{
    int status = W_EXITCODE(0, SIGKILL);

    /* The pid cannot be another's before this very call. */
    if (child->pidfd >= 0)
        TEMP_FAILURE_RETRY(waitpid(child->pid, &status, 0));
    fd_close(&child->pidfd);
    *child = CHILD_NONE;
    return status;
}

const char *child_describe_status(int wait_status, char out[CHILD_STATUS_SIZE])
{
    const char *name = WIFSIGNALED(wait_status) ? sigabbrev_np(WTERMSIG(wait_status)) : NULL;

    if (name)
        snprintf(out, CHILD_STATUS_SIZE, "was killed by SIG%s", name);
    else if (WIFSIGNALED(wait_status))
        snprintf(out, CHILD_STATUS_SIZE, "was killed by signal %d", WTERMSIG(wait_status));
    else
        snprintf(out, CHILD_STATUS_SIZE, "exited with status %d", WEXITSTATUS(wait_status));
    return out;
}

int child_keep_fds(const int *fds, size_t count, size_t inherited, struct error *err)
{
    int copies[CHILD_FDS_MAX];

    if (count > CHILD_FDS_MAX)
        return error_set(err, E2BIG, "keep %zu fds", count);
    /* First out of the way, since one fd's place may be another's number. */
    for (size_t i = 0; i < count; i++) {
        copies[i] = fds[i] >= (int)count ? fds[i] : fcntl(fds[i], F_DUPFD_CLOEXEC, (int)count);
        if (copies[i] < 0)
            return error_set(err, errno, "copy fd %d", fds[i]);
    }
    for (size_t i = 0; i < count; i++)
        if (dup3(copies[i], (int)i, i < inherited ? 0 : O_CLOEXEC) < 0)
            return error_set(err, errno, "move fd %d", fds[i]);
    if (close_range((unsigned)count, ~0U, 0) < 0)
        return error_set(err, errno, "close the other fds");
    return 0;
}

int child_exec(int program_fd, const char *name, char *const *env, struct error *err)
{
    char *const argv[] = { (char *)name, NULL };
    sigset_t none;

    for (int number = 1; number < SIGRTMIN; number++)
        signal(number, SIG_DFL);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    fexecve(program_fd, argv, env);
    return error_set(err, errno, "execute %s", name);
}
