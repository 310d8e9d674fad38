#include "cli/backup/task.h"

#include "base/file.h"
#include "base/str.h"
#include "base/units.h"
#include "confine/confine.h"
#include "confine/ruleset.h"

#include <inttypes.h>
#include <signal.h>
#include <sys/wait.h>

#define KEYS_MAX_BYTES (32 * MIB)
#define MANIFEST_FORMAT "{\"version\": %d, \"workspace\": true}\n"

static void task_done(struct task *task)
{
    strv_done(&task->keys);
    fd_close(&task->instances_fd);
    fd_close(&task->volumes_fd);
}

static int read_number(const char *variable, uint64_t *ret, struct error *err)
{
    return parse_uint(getenv(variable) ?: "", 0, UINT64_MAX, ret, err);
}

int task_save(const struct task *task, task_trees_fn *add_trees, struct error *err)
{
    AUTO_FREE char *manifest = str_format(MANIFEST_FORMAT, BACKUP_WORKSPACE_VERSION);
    CLEANUP(pack_freep) struct pack *pack = NULL;
    char size[UNITS_TEXT_SIZE];
    uint64_t files, bytes;

    if (!manifest)
        return error_oom(err);
    if (pack_new(ARCHIVER_FD_ARCHIVE, &pack, err) < 0 ||
        pack_bytes(pack, BACKUP_MANIFEST, manifest, strlen(manifest), err) < 0 ||
        add_trees(task, pack, err) < 0 || pack_finish(pack, &files, &bytes, err) < 0)
        return error_code(err);
    archiver_tell("Instances: %zu, files: %" PRIu64 " (%s before compression).", task->keys.len,
                  files, format_bytes(bytes, size));
    return 0;
}

/* An image's files are the daemon's own. */
static uid_t uid_of(const struct task *task)
{
    return task->mode == ARCHIVER_RESTORE_IMAGE ? 0 : (uid_t)task->owner;
}

/* The inbox takes the place of one of the daemon's directories. */
static int make_inbox(const struct task *task, int slot_fd, int place, struct error *err)
{
    if (tree_remove(slot_fd, INBOX_DIR, err) < 0)
        return error_code(err);

    AUTO_CLOSE int fd = mkdirat(slot_fd, INBOX_DIR, S_IRWXU) < 0
                            ? -1
                            : openat(slot_fd, INBOX_DIR, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);

    if (fd < 0 || fchown(fd, uid_of(task), (gid_t)task->owner) < 0 || dup2(fd, place) < 0)
        return error_set(err, errno, "make a directory for the workspace");
    return 0;
}

static int become_owner(const struct task *task, struct error *err)
{
    const gid_t group = (gid_t)task->owner;

    if (uid_of(task) != 0)
        return confine_become(uid_of(task), &group, 1, err);
    return setresgid(group, group, group) < 0 ? error_set(err, errno, "join group %u", group) : 0;
}

static int unpack_confined(const struct task *task, struct error *err)
{
    const struct archiver_options options = { .workspace = true, .floor_bytes = task->floor_bytes };

    if (close_range(ARCHIVER_FD_DATA + 1, ~0U, 0) < 0)
        return error_set(err, errno, "close the archiver's fds");
    if (confine_bound_capabilities(err) < 0 || become_owner(task, err) < 0 ||
        confine_drop_capabilities(err) < 0)
        return error_code(err);

    struct ruleset rules = ruleset_new();
    ruleset_allow_fd(&rules, ARCHIVER_FD_STATE, RULESET_WRITE);
    ruleset_allow_fd(&rules, ARCHIVER_FD_DATA, RULESET_WRITE);
    return ruleset_enter(&rules, err) < 0 ? error_code(err) : archiver_unpack(&options, err);
}

int task_unpack(const struct task *task, int state_fd, int data_fd, struct error *err)
{
    int status;

    if (getpid() != 1)
        return error_say(err, EPERM, "only the launcher can have a workspace restored");
    if (make_inbox(task, state_fd, ARCHIVER_FD_STATE, err) < 0 ||
        make_inbox(task, data_fd, ARCHIVER_FD_DATA, err) < 0)
        return error_code(err);

    pid_t pid = fork();
    if (pid == 0)
        archiver_exit(unpack_confined(task, err), err);
    if (pid < 0 || waitpid(pid, &status, 0) < 0)
        return error_set(err, errno, "read the backup");

    /* From pid 1, this reaches its own namespace alone. */
    kill(-1, SIGKILL);
    while (waitpid(-1, NULL, __WALL) > 0)
        ;
    if (WIFSIGNALED(status))
        return error_say(err, EINTR, "the restore was cut off: %s", strsignal(WTERMSIG(status)));
    return status != 0;
}

int archiver_serve_launcher(struct error *err)
{
    CLEANUP(task_done) struct task task = { .instances_fd = -1, .volumes_fd = -1 };
    AUTO_FREE char *keys = NULL;

    if (read_number(ARCHIVER_SLOT, &task.slot, err) < 0 ||
        read_number(ARCHIVER_OWNER, &task.owner, err) < 0 ||
        read_number(ARCHIVER_FLOOR, &task.floor_bytes, err) < 0 ||
        read_number(ARCHIVER_MODE, &task.mode, err) < 0 ||
        fd_read_text(STDIN_FILENO, KEYS_MAX_BYTES, &keys, err) < 0)
        return error_code(err);
    if (strv_split(&task.keys, keys, "\n") < 0)
        return error_oom(err);
    return task.mode >= ARCHIVER_SAVE_IMAGE ? task_do_image(&task, err)
                                            : task_do_workspace(&task, err);
}
