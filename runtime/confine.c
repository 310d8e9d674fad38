#include "runtime/confine.h"

#include "base/fd.h"
#include "base/str.h"

#include <grp.h>
#include <linux/landlock.h>
#include <linux/magic.h>
#include <linux/seccomp.h>
#include <linux/securebits.h>
#include <sys/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

int confine_become(uid_t id, const gid_t *groups, size_t group_count, struct error *err)
{
    if (setgroups(group_count, groups) < 0 || setresgid(id, id, id) < 0 ||
        setresuid(id, id, id) < 0)
        return error_set(err, errno, "become id %u", id);
    return 0;
}

int confine_bound_capabilities(struct error *err)
{
    if (cap_set_secbits(SECBIT_NOROOT | SECBIT_NOROOT_LOCKED) < 0)
        return error_set(err, errno, "lock the secure bits");
    for (cap_value_t capability = 0; capability < cap_max_bits(); capability++)
        if (cap_drop_bound(capability) < 0)
            return error_set(err, errno, "empty the bounding set");
    return 0;
}

int confine_drop_capabilities(struct error *err)
{
    cap_t none = cap_init();
    if (!none)
        return error_oom(err);
    /* The kernel keeps the ambient set within the permitted one. */
    int code = cap_set_proc(none) < 0 ? errno : 0;
    cap_free(none);
    if (code)
        return error_set(err, code, "drop capabilities");
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0)
        return error_set(err, errno, "set no_new_privs");
    return 0;
}

int confine_load_filter(const struct sock_fprog *filter, struct error *err)
{
    if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, filter) < 0)
        return error_set(err, errno, "load the seccomp filter");
    return 0;
}

int confine_enter_domain(struct error *err)
{
    /* A domain forbids moving files between directories unless it handles and allows that. */
    const struct landlock_ruleset_attr handled = {
        .handled_access_fs = LANDLOCK_ACCESS_FS_MAKE_BLOCK | LANDLOCK_ACCESS_FS_REFER,
    };
    AUTO_CLOSE int ruleset = (int)syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0);
    if (ruleset < 0 && (errno == ENOSYS || errno == EOPNOTSUPP))
        return 0;
    if (ruleset < 0)
        return error_set(err, errno, "create a Landlock ruleset");

    AUTO_CLOSE int root = open("/", O_PATH | O_CLOEXEC);
    const struct landlock_path_beneath_attr everywhere = {
        .allowed_access = LANDLOCK_ACCESS_FS_REFER,
        .parent_fd = root,
    };
    if (syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &everywhere, 0) < 0 ||
        syscall(SYS_landlock_restrict_self, ruleset, 0) < 0)
        return error_set(err, errno, "enter a Landlock domain");
    return 0;
}

int confine_open_proc(struct error *err)
{
    int fd = open("/proc", O_PATH | O_DIRECTORY | O_CLOEXEC);
    return fd < 0 ? error_set(err, errno, "open /proc") : fd;
}

int confine_write_proc(int proc_fd, const char *path, const char *text, struct error *err)
{
    const uint64_t resolve = RESOLVE_BENEATH | RESOLVE_NO_XDEV | RESOLVE_NO_MAGICLINKS;
    struct statfs fs;

    if (fstatfs(proc_fd, &fs) < 0 || fs.f_type != PROC_SUPER_MAGIC)
        return error_say(err, EXDEV, "/proc is not a procfs");

    AUTO_CLOSE int fd = fd_open(proc_fd, path, O_WRONLY, 0, resolve);
    if (fd == -EXDEV)
        return error_say(err, EXDEV, "a mount covers /proc/%s; " CONFINE_UNCOVER_PROC, path);
    if (fd < 0)
        return error_set(err, fd, "open /proc/%s", path);
    if (write(fd, text, strlen(text)) < 0)
        return error_set(err, errno, "write /proc/%s", path);
    return 0;
}
