#include "cgroup/files.h"

#include "base/file.h"
#include "base/str.h"
#include "base/strv.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#define FILE_MAX_BYTES MIB

/* In the order of the CGROUP_* bits. */
static const char *const controller_names[] = { "memory", "cpu", "pids" };

const char *cgroup_controllers_text(unsigned controllers)
{
    static const char *const texts[] = {
        [0] = "none",
        [CGROUP_MEMORY] = "memory",
        [CGROUP_CPU] = "cpu",
        [CGROUP_PIDS] = "pids",
        [CGROUP_MEMORY | CGROUP_CPU] = "memory and cpu",
        [CGROUP_MEMORY | CGROUP_PIDS] = "memory and pids",
        [CGROUP_CPU | CGROUP_PIDS] = "cpu and pids",
        [CGROUP_ALL] = "memory, cpu and pids",
    };

    return texts[controllers & CGROUP_ALL];
}

const char *cgroup_mount_point(void)
{
    static const char *const places[] = { CGROUP_MOUNT, CGROUP_MOUNT "/unified" };
    struct statfs fs;

    for (size_t i = 0; i < ARRAY_LEN(places); i++)
        if (statfs(places[i], &fs) == 0 && fs.f_type == CGROUP2_SUPER_MAGIC)
            return places[i];
    return NULL;
}

int cgroup_open_child(int dir_fd, const char *name, struct error *err)
{
    int fd = openat(dir_fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    return fd < 0 ? error_set(err, errno, "open cgroup %s", name) : fd;
}

int cgroup_open_own(char ret_path[CGROUP_PATH_MAX], struct error *err)
{
    const char *mount = cgroup_mount_point();
    if (!mount)
        return error_say(err, ENOENT, "no cgroup v2 tree is mounted on " CGROUP_MOUNT);

    AUTO_FREE char *text = NULL;
    if (file_read(AT_FDCWD, "/proc/self/cgroup", FILE_MAX_BYTES, &text, err) < 0)
        return error_code(err);

    const char *path = NULL;
    for (char *rest = text, *line; !path && (line = strsep(&rest, "\n"));)
        path = str_after(line, "0::");
    if (!path || path_within(path, "/.."))
        return error_say(err, ENOENT, "this process is outside the cgroup tree on %s", mount);

    int n = snprintf(ret_path, CGROUP_PATH_MAX, "%s%s", mount, streq(path, "/") ? "" : path);
    if (n >= CGROUP_PATH_MAX)
        return error_set(err, ENAMETOOLONG, "cgroup %s", path);
    return cgroup_open_child(AT_FDCWD, ret_path, err);
}

static void read_words(int dir_fd, const char *path, struct strv *words)
{
    AUTO_FREE char *text = NULL;
    struct error ignored;

    if (file_read(dir_fd, path, FILE_MAX_BYTES, &text, &ignored) >= 0 &&
        strv_split(words, text, " \n") < 0)
        strv_done(words);
}

unsigned cgroup_read_controllers(int dir_fd, const char *path)
{
    AUTO_STRV struct strv words = { 0 };
    unsigned controllers = 0;

    read_words(dir_fd, path, &words);
    for (size_t i = 0; i < ARRAY_LEN(controller_names); i++)
        if (strv_contains(&words, controller_names[i]))
            controllers |= 1U << i;
    return controllers;
}

int cgroup_hand_down(int dir_fd, unsigned controllers, bool on, struct error *err)
{
    char text[32];
    int n = 0;

    for (size_t i = 0; i < ARRAY_LEN(controller_names); i++)
        if (controllers & 1U << i)
            n += snprintf(text + n, sizeof text - n, "%c%s ", on ? '+' : '-', controller_names[i]);
    return n == 0 ? 0 : file_write(dir_fd, "cgroup.subtree_control", text, err);
}

bool cgroup_has_company(int dir_fd)
{
    AUTO_STRV struct strv pids = { 0 };

    read_words(dir_fd, "cgroup.procs", &pids);
    STRV_FOREACH(pid, &pids)
        if (strtol(pid, NULL, 10) != getpid())
            return true;
    return false;
}
