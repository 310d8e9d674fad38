#include "runtime/image/isolate.h"

#include "base/fd.h"
#include "base/str.h"
#include "config.h"

#include <linux/landlock.h>
#include <nss.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#define ACCESS_READ (LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR)
#define ACCESS_ALL ((LANDLOCK_ACCESS_FS_REFER << 1) - 1) /* as of Linux 5.19 */
#define ACCESS_TRUNCATE (LANDLOCK_ACCESS_FS_REFER << 1)  /* since Linux 6.2 */
#define ACCESS_TRUNCATE_ABI 3
#define ACCESS_NOWHERE \
    (LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_MAKE_BLOCK | LANDLOCK_ACCESS_FS_MAKE_SOCK)

/* What name lookups and TLS read. The rest of /etc may hold the daemon's own settings. */
static const char *const readable[] = {
    "/etc/ca-certificates",
    "/etc/gai.conf",
    "/etc/host.conf",
    "/etc/hosts",
    "/etc/ld.so.cache",
    "/etc/nsswitch.conf",
    "/etc/resolv.conf",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/etc/pki",
    "/lib",
    "/lib64",
    "/usr",
    "/var/lib/ca-certificates",
#if BULKHEAD_SANITIZED
    "/proc/self",
#endif
};

/* Landlock does not cover chmod or setxattr, so they are here only in the forms that take an fd. */
static const char allowed_calls[] =
    "access bind brk clock_getres clock_gettime clock_nanosleep close connect dup dup2 dup3 "
    "eventfd2 exit exit_group faccessat faccessat2 fchmod fcntl fgetxattr fsetxattr fstat "
    "ftruncate futex getdents64 getegid geteuid getgid getpeername getpid getrandom getrlimit "
    "getsockname getsockopt gettid gettimeofday getuid linkat lseek lstat madvise mkdirat mknodat "
    "mmap mprotect mremap munmap nanosleep newfstatat open openat openat2 pipe pipe2 poll ppoll "
    "pread64 pselect6 read readlink readlinkat readv recvfrom recvmmsg recvmsg restart_syscall "
    "rseq rt_sigaction rt_sigprocmask rt_sigreturn sched_getaffinity sched_yield select sendfile "
    "sendmmsg sendmsg sendto set_robust_list setsockopt shutdown sigaltstack stat statx symlinkat "
    "sysinfo time uname unlinkat utimensat write writev";

static int allow_beneath(int ruleset, int fd, uint64_t access)
{
    struct stat st;

    if (fstat(fd, &st) < 0)
        return -1;
    const struct landlock_path_beneath_attr rule = {
        .allowed_access = S_ISDIR(st.st_mode) ? access : access & LANDLOCK_ACCESS_FS_READ_FILE,
        .parent_fd = fd,
    };
    return (int)syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &rule, 0);
}

static int allow_reading(int ruleset, const char *path)
{
    AUTO_CLOSE int fd = path ? open(path, O_PATH | O_CLOEXEC) : -1;

    return fd < 0 ? 0 : allow_beneath(ruleset, fd, ACCESS_READ);
}

static int fence_with_landlock(int ruleset, uint64_t handled, const struct catalog *catalog,
                               int staging_fd, struct error *err)
{
    int r = allow_reading(ruleset, getenv("SSL_CERT_DIR"));

    for (size_t i = 0; r == 0 && i < ARRAY_LEN(readable); i++)
        r = allow_reading(ruleset, readable[i]);
    if (r < 0 ||
        (staging_fd >= 0 && (allow_beneath(ruleset, catalog->layers_fd, ACCESS_READ) < 0 ||
                             allow_beneath(ruleset, catalog->records_fd, ACCESS_READ) < 0 ||
                             allow_beneath(ruleset, staging_fd, handled & ~ACCESS_NOWHERE) < 0)) ||
        syscall(SYS_landlock_restrict_self, ruleset, 0) < 0)
        return error_set(err, errno, "enter a Landlock domain");
    return 0;
}

/* An fd that was opened outside the namespace would lead, by "..", to the writable mounts. It is
 * exchanged for a detached copy of its directory, from which there is no way up. */
static int detach(int *fd, const char *path, bool read_only)
{
    struct mount_attr attr = { .attr_set = read_only ? MOUNT_ATTR_RDONLY : 0 };

    /* The copy lasts as long as this fd, so it stays open. */
    int tree = open_tree(AT_FDCWD, path, OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    if (tree < 0 || mount_setattr(tree, "", AT_EMPTY_PATH, &attr, sizeof attr) < 0)
        return -1;
    fd_close(fd);
    *fd = openat(tree, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return *fd;
}

static int detach_directory(int *fd, bool read_only)
{
    char link[32], path[PATH_MAX] = "";

    snprintf(link, sizeof link, "/proc/self/fd/%d", *fd);
    return readlink(link, path, sizeof path - 1) < 0 ? -1 : detach(fd, path, read_only);
}

static int cover(const char *path)
{
    return mount("none", path, "tmpfs", MS_RDONLY, "mode=0555") < 0 && errno != ENOENT ? -1 : 0;
}

static int fence_with_mounts(const struct fetch_job *job, struct catalog *catalog, int *staging_fd,
                             struct error *err)
{
    struct mount_attr read_only = { .attr_set = MOUNT_ATTR_RDONLY, .propagation = MS_PRIVATE };

    /* /proc goes too, because other processes' fds and roots can be opened through it. */
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS) < 0 || chdir("/") < 0 ||
        (*staging_fd >= 0 && (detach_directory(staging_fd, false) < 0 ||
                              detach_directory(&catalog->layers_fd, true) < 0 ||
                              detach_directory(&catalog->records_fd, true) < 0)) ||
        mount_setattr(AT_FDCWD, "/", AT_RECURSIVE, &read_only, sizeof read_only) < 0 ||
        cover(job->state_dir) < 0 || cover(job->data_dir) < 0 || cover("/proc") < 0)
        return error_set(err, errno, "this kernel has no Landlock, and a mount namespace failed");
    return 0;
}

static int add_conditional_rules(scmp_filter_ctx filter)
{
    const uint32_t allow = SCMP_ACT_ALLOW;
    const scmp_datum_t self = (scmp_datum_t)getpid();

    return seccomp_rule_add(filter, allow, SCMP_SYS(socket), 1, SCMP_A0(SCMP_CMP_EQ, AF_INET))
        ?: seccomp_rule_add(filter, allow, SCMP_SYS(socket), 1, SCMP_A0(SCMP_CMP_EQ, AF_INET6))
        ?: seccomp_rule_add(filter, allow, SCMP_SYS(socket), 2, SCMP_A0(SCMP_CMP_EQ, AF_NETLINK),
                            SCMP_A2(SCMP_CMP_EQ, 0))
        /* A pair of datagram sockets could be pointed elsewhere; a pair of streams cannot. */
        ?: seccomp_rule_add(filter, allow, SCMP_SYS(socketpair), 1,
                            SCMP_A1(SCMP_CMP_MASKED_EQ, 0xf, SOCK_STREAM))
        ?: seccomp_rule_add(filter, allow, SCMP_SYS(ioctl), 1, SCMP_A1(SCMP_CMP_EQ, FIONREAD))
        ?: seccomp_rule_add(filter, allow, SCMP_SYS(ioctl), 1, SCMP_A1(SCMP_CMP_EQ, FIONBIO))
        /* For a name server with a link-local address, as in fe80::1%eth0. */
        ?: seccomp_rule_add(filter, allow, SCMP_SYS(ioctl), 1, SCMP_A1(SCMP_CMP_EQ, SIOCGIFINDEX))
        ?: seccomp_rule_add(filter, allow, SCMP_SYS(tgkill), 1, SCMP_A0(SCMP_CMP_EQ, self))
        ?: seccomp_rule_add(filter, allow, SCMP_SYS(prlimit64), 2, SCMP_A0(SCMP_CMP_EQ, 0),
                            SCMP_A2(SCMP_CMP_EQ, 0))
        ?: seccomp_rule_add(filter, allow, SCMP_SYS(clone), 1,
                            SCMP_A0(SCMP_CMP_MASKED_EQ, CLONE_THREAD, CLONE_THREAD));
}

static int load_filter(struct error *err)
{
    /* Only after ENOSYS does a library go back from a new call, such as clone3(), to an old one. */
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ERRNO(ENOSYS));
    AUTO_STRV struct strv names = { 0 };

    int r = filter ? strv_split(&names, allowed_calls, " ") : -ENOMEM;
    STRV_FOREACH(name, &names) {
        int number = seccomp_syscall_resolve_name(name);

        /* A negative number is a call that this architecture lacks. */
        if (r == 0 && number >= 0)
            r = seccomp_rule_add(filter, SCMP_ACT_ALLOW, number, 0);
    }
    r = r ?: add_conditional_rules(filter) ?: seccomp_load(filter);
    seccomp_release(filter);
    return r < 0 ? error_set(err, r, "load the seccomp filter") : 0;
}

int isolate_worker(const struct fetch_job *job, struct catalog *catalog, int *staging_fd,
                   struct error *err)
{
    long abi = syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION);
    /* Unless truncation is handled, a file that may be read can be emptied with O_TRUNC. */
    const struct landlock_ruleset_attr handled = {
        .handled_access_fs = ACCESS_ALL | (abi >= ACCESS_TRUNCATE_ABI ? ACCESS_TRUNCATE : 0),
    };

    fd_close(&catalog->fd);
    fd_close(&catalog->tmp_fd);
    if (*staging_fd < 0)
        catalog_close(catalog);
    /* The other sources of names (systemd-resolved's, sssd, nscd) are behind Unix sockets, and a
     * host that has one need not list "dns" after it. */
    if (__nss_configure_lookup("hosts", "files dns") < 0)
        return error_set(err, errno, "set up name lookups");
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0)
        return error_set(err, errno, "set no_new_privs");

    AUTO_CLOSE int ruleset = (int)syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0);
    if (ruleset < 0 && errno != ENOSYS && errno != EOPNOTSUPP)
        return error_set(err, errno, "create a Landlock ruleset");
    if ((ruleset < 0 ? fence_with_mounts(job, catalog, staging_fd, err)
                     : fence_with_landlock(ruleset, handled.handled_access_fs, catalog, *staging_fd,
                                           err)) < 0)
        return error_code(err);
    return load_filter(err);
}
