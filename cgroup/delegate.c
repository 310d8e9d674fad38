/* What root does for the account that it is about to become. */
#include "cgroup/cgroup.h"

#include "base/file.h"
#include "base/str.h"
#include "cgroup/files.h"
#include "cgroup/scope.h"

#include <sys/xattr.h>

/* The cgroup's own limits stay root's, so the account cannot lift them. */
static int hand_over(int fd, uid_t uid, gid_t gid, struct error *err)
{
    static const char *const names[] = { ".", "cgroup.procs", "cgroup.subtree_control" };

    for (size_t i = 0; i < ARRAY_LEN(names); i++)
        if (fchownat(fd, names[i], uid, gid, 0) < 0)
            return error_set(err, errno, "delegate a cgroup to uid %u", (unsigned)uid);
    return 0;
}

static int hand_over_new_scope(uid_t uid, gid_t gid, struct error *err)
{
    char path[CGROUP_PATH_MAX];

    if (scope_enter(SCOPE_SYSTEM, err) < 0)
        return error_code(err);
    AUTO_CLOSE int fd = cgroup_open_own(path, err);
    return fd < 0 ? fd : hand_over(fd, uid, gid, err);
}

/* Without systemd nobody would remove a cgroup after us, so each account has one for all runs. */
static int hand_over_standing_cgroup(int root_fd, uid_t uid, gid_t gid, struct error *err)
{
    char name[32];
    snprintf(name, sizeof name, "bulkhead-%u", (unsigned)uid);

    if (cgroup_hand_down(root_fd, cgroup_read_controllers(root_fd, "cgroup.controllers"), true,
                         err) < 0)
        return error_code(err);
    AUTO_CLOSE int fd = dir_make(root_fd, name, 0755, err);
    if (fd < 0 || hand_over(fd, uid, gid, err) < 0)
        return error_code(err);
    AUTO_CLOSE int leaf_fd = dir_make(fd, CGROUP_SUPERVISOR, 0755, err);
    if (leaf_fd < 0 || hand_over(leaf_fd, uid, gid, err) < 0)
        return error_code(err);
    return file_write(leaf_fd, "cgroup.procs", "0", err);
}

int cgroup_delegate(uid_t uid, gid_t gid, struct error *err)
{
    const char *mount = cgroup_mount_point();
    if (!mount)
        return 0;
    AUTO_CLOSE int root_fd = cgroup_open_child(AT_FDCWD, mount, err);
    if (root_fd < 0)
        return root_fd;
    if (cgroup_read_controllers(root_fd, "cgroup.controllers") == 0)
        return 0;

    char path[CGROUP_PATH_MAX];
    AUTO_CLOSE int fd = cgroup_open_own(path, err);
    if (fd < 0)
        return fd;

    /* Stay in a cgroup that was made for us, under whatever limits it has. systemd marks those. */
    bool ours = !streq(path, mount) && !cgroup_has_company(fd) &&
                (!scope_possible() || fgetxattr(fd, "trusted.delegate", NULL, 0) > 0);
    if (ours)
        return hand_over(fd, uid, gid, err);
    if (scope_possible())
        return hand_over_new_scope(uid, gid, err);
    return hand_over_standing_cgroup(root_fd, uid, gid, err);
}
