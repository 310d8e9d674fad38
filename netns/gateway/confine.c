#include "netns/gateway/confine.h"

#include <libgen.h>
#include <linux/landlock.h>
#include <linux/sockios.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/capability.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "base/fd.h"
#include "config.h"
#include "netns/protocol.h"

/* All that the first version of Landlock knows. */
#define LANDLOCK_ALL_FILE_ACCESS ((LANDLOCK_ACCESS_FS_MAKE_SYM << 1) - 1)

/* Directories, since these files are replaced by rename. */
static const char *const readable[] = {
    "/etc", "/run/systemd/resolve", "/run/NetworkManager", "/run/resolvconf", "/dev/urandom",
#if BULKHEAD_SANITIZED
    "/",
#endif
};

static const char *const system_calls[] = {
    "accept4",
    "bind",
    "brk",
    "clock_gettime",
    "close",
    "connect",
    "epoll_ctl",
    "epoll_pwait",
    "epoll_pwait2",
    "epoll_wait",
    "exit",
    "exit_group",
    "fcntl",
    "fstat",
    "futex",
    "getegid",
    "geteuid",
    "getgid",
    "getpid",
    "getrandom",
    "getsockname",
    "getsockopt",
    "gettid",
    "gettimeofday",
    "getuid",
    "lseek",
    "madvise",
    "mmap",
    "mprotect",
    "mremap",
    "munmap",
    "newfstatat",
    "read",
    "readv",
    "recvfrom",
    "recvmsg",
    "restart_syscall",
    "rt_sigaction",
    "rt_sigprocmask",
    "rt_sigreturn",
    "sendmsg",
    "sendto",
    "setsockopt",
    "shutdown",
    "statx",
    "uname",
    "write",
    "writev",
#if BULKHEAD_SANITIZED
    "clone",
    "getdents",
    "getdents64",
    "getppid",
    "mkdir",
    "open",
    "openat",
    "pipe",
    "pipe2",
    "prctl",
    "prlimit64",
    "ptrace",
    "readlink",
    "readlinkat",
    "sched_yield",
    "sigaltstack",
    "stat",
    "wait4",
#endif
};

static const char *hidden_directory(size_t index)
{
    char name[sizeof(GATEWAY_HIDE_VARIABLE) + 20];

    snprintf(name, sizeof(name), GATEWAY_HIDE_VARIABLE "%zu", index);
    return getenv(name);
}

/* With subordinate ids the gateway has a uid of its own, and there is nothing to hide. Without,
 * its own user namespace also keeps it from the manager's memory and descriptors. */
static int hide_directories(struct error *err)
{
    const char *directory;
    bool unshared = false;

    for (size_t i = 0; (directory = hidden_directory(i)); i++) {
        if (faccessat(AT_FDCWD, directory, X_OK, AT_EACCESS) < 0 &&
            (errno == EACCES || errno == ENOENT))
            continue;
        if (!unshared && unshare(CLONE_NEWUSER | CLONE_NEWNS) < 0)
            return error_set(err, errno, "make a mount namespace");
        unshared = true;
        if (mount("hidden", directory, "tmpfs", MS_RDONLY, "mode=0") < 0)
            return error_set(err, errno, "hide %s", directory);
    }
    return chdir("/") < 0 ? error_set(err, errno, "leave the working directory") : 0;
}

static int drop_capabilities(struct error *err)
{
    cap_t none = cap_init();
    const int code = none && cap_set_proc(none) == 0 ? 0 : errno;

    cap_free(none);
    if (code != 0)
        return error_set(err, code, "drop capabilities");
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0)
        return error_set(err, errno, "set no_new_privs");
    return 0;
}

static int allow_reading(int ruleset_fd, const char *path, struct error *err)
{
    AUTO_CLOSE int fd = open(path, O_PATH | O_CLOEXEC);
    if (fd < 0)
        return 0;

    const struct landlock_path_beneath_attr rule = {
        /* LeakSanitizer lists our threads, and a report may go to a file. */
        .allowed_access = BULKHEAD_SANITIZED && path[1] == '\0' ? LANDLOCK_ALL_FILE_ACCESS
                                                                : LANDLOCK_ACCESS_FS_READ_FILE,
        .parent_fd = fd,
    };
    if (syscall(SYS_landlock_add_rule, ruleset_fd, LANDLOCK_RULE_PATH_BENEATH, &rule, 0) < 0)
        return error_set(err, errno, "keep %s readable", path);
    return 0;
}

/* A second wall, where the kernel has it: the rest of the account's files are hidden too. */
static int restrict_files(struct error *err)
{
    static const char *const links[] = { "/etc/resolv.conf", "/etc/hosts" };
    const struct landlock_ruleset_attr handled = { .handled_access_fs = LANDLOCK_ALL_FILE_ACCESS };

    AUTO_CLOSE int fd = (int)syscall(SYS_landlock_create_ruleset, &handled, sizeof(handled), 0);
    if (fd < 0)
        return errno == ENOSYS || errno == EOPNOTSUPP ? 0 : error_set(err, errno, "use Landlock");

    for (size_t i = 0; i < ARRAY_LEN(readable); i++)
        if (allow_reading(fd, readable[i], err) < 0)
            return error_code(err);
    for (size_t i = 0; i < ARRAY_LEN(links); i++) {
        AUTO_FREE char *target = realpath(links[i], NULL);
        if (target && allow_reading(fd, dirname(target), err) < 0)
            return error_code(err);
    }
    if (syscall(SYS_landlock_restrict_self, fd, 0) < 0)
        return error_set(err, errno, "restrict file access");
    return 0;
}

static int allow_if(scmp_filter_ctx filter, int call, struct scmp_arg_cmp condition)
{
    return seccomp_rule_add_array(filter, SCMP_ACT_ALLOW, call, 1, &condition);
}

static int add_rules(scmp_filter_ctx filter)
{
    int r = 0;

    for (size_t i = 0; r == 0 && i < ARRAY_LEN(system_calls); i++) {
        const int call = seccomp_syscall_resolve_name(system_calls[i]);
        if (call >= 0)
            r = seccomp_rule_add(filter, SCMP_ACT_ALLOW, call, 0);
    }
    if (r == 0)
        r = allow_if(filter, SCMP_SYS(socket), SCMP_A0(SCMP_CMP_EQ, AF_INET));
    if (r == 0)
        r = allow_if(filter, SCMP_SYS(socket), SCMP_A0(SCMP_CMP_EQ, AF_INET6));
    if (r == 0)
        r = allow_if(filter, SCMP_SYS(ioctl), SCMP_A1(SCMP_CMP_EQ, FIONREAD));
    if (r == 0)
        r = allow_if(filter, SCMP_SYS(ioctl), SCMP_A1(SCMP_CMP_EQ, SIOCOUTQNSD));
    if (r == 0) /* the interface of a link-local name server */
        r = allow_if(filter, SCMP_SYS(ioctl), SCMP_A1(SCMP_CMP_EQ, SIOCGIFINDEX));
    if (r == 0)
        r = allow_if(filter, SCMP_SYS(openat),
                     SCMP_A2(SCMP_CMP_MASKED_EQ, O_ACCMODE | O_CREAT | O_TRUNC, O_RDONLY));
    return r;
}

static int restrict_system_calls(struct error *err)
{
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ERRNO(EPERM));
    if (!filter)
        return error_oom(err);

    int r = add_rules(filter);
    if (r == 0)
        r = seccomp_load(filter);
    seccomp_release(filter);
    return r < 0 ? error_set(err, r, "load the system call filter") : 0;
}

int confine_gateway(struct error *err)
{
    if (hide_directories(err) < 0 || drop_capabilities(err) < 0 || restrict_files(err) < 0 ||
        restrict_system_calls(err) < 0)
        return error_wrap(err, "confine the gateway");
    return 0;
}
