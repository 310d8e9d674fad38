#include "netns/enter.h"

#include <sched.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "base/fd.h"

struct errand {
    int netns_fd;
    struct netns_socket *sockets;
    size_t count;
    int code;
    const char *step;
};

/* Shares the caller's memory while the caller is suspended. It makes bare system calls only, so
 * that neither libc nor a sanitizer meets a stack that it does not know. */
__attribute__((no_sanitize("address"))) static int run_errand(void *userdata)
{
    struct errand *errand = userdata;

    if (errand->netns_fd != NETNS_NEW && syscall(SYS_setns, errand->netns_fd, CLONE_NEWNET) < 0) {
        errand->code = errno;
        return 0;
    }

    errand->step = "make a socket in a network namespace";
    for (size_t i = 0; i < errand->count; i++) {
        struct netns_socket *s = &errand->sockets[i];
        s->fd = (int)syscall(SYS_socket, s->domain, s->type | SOCK_CLOEXEC, s->protocol);
        if (s->fd < 0) {
            errand->code = errno;
            return 0;
        }
    }
    errand->code = 0;
    return 0;
}

int netns_make_sockets(int netns_fd, struct netns_socket *sockets, size_t count, struct error *err)
{
    _Alignas(16) char stack[16 * KIB];
    struct errand errand = { netns_fd, sockets, count, EINTR, "enter a network namespace" };
    sigset_t all, saved;

    for (size_t i = 0; i < count; i++)
        sockets[i].fd = -1;

    /* With no exit signal, the child is invisible to the caller's own waitpid(-1). */
    const int flags =
        CLONE_VM | CLONE_VFORK | CLONE_FILES | (netns_fd == NETNS_NEW ? CLONE_NEWNET : 0);
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &saved);
    const pid_t pid = clone(run_errand, stack + sizeof(stack), flags, &errand);
    const int clone_errno = errno;
    if (pid > 0)
        waitpid(pid, NULL, __WCLONE);
    sigprocmask(SIG_SETMASK, &saved, NULL);

    if (pid < 0 && clone_errno == ENOSPC)
        return error_say(err, ENOSPC,
                         "no network namespace is left; raise the sysctl user.max_net_namespaces");
    if (pid < 0)
        return error_set(err, clone_errno, "start a child in a network namespace");
    if (errand.code == 0)
        return 0;

    for (size_t i = 0; i < count; i++)
        fd_close(&sockets[i].fd);
    return error_set(err, errand.code, "%s", errand.step);
}
