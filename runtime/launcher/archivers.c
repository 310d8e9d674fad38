/* Starts the archiver on one workspace's files, which the manager may not read or give away. */
#include "runtime/launcher/state.h"

#include "base/fd.h"
#include "base/log.h"
#include "runtime/archiver.h"

#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum {
    ARCHIVER_NICENESS = 10
};

struct archiver {
    LIST_ENTRY(archiver) link;
    struct launcher *launcher;
    uint64_t request;
    uint32_t slot;
    struct child child;
    struct event *exited;
};

/* Returns its wait status. */
static int archiver_free(struct archiver *archiver)
{
    event_clear(&archiver->exited);
    child_signal(&archiver->child, SIGKILL);

    int status = child_wait(&archiver->child);
    LIST_REMOVE(archiver, link);
    free(archiver);
    return status;
}

static void on_exited(UNUSED int fd, UNUSED short what, void *userdata)
{
    struct archiver *archiver = userdata;
    struct launcher *launcher = archiver->launcher;
    const uint64_t request = archiver->request;
    const int status = archiver_free(archiver);
    char how[CHILD_STATUS_SIZE];
    struct error err;

    (void)error_say(&err, WIFEXITED(status) ? ECANCELED : ECHILD, "the archiver %s",
                    child_describe_status(status, how));
    control_reply(launcher, request, status == 0 ? NULL : &err, -1);
    trash_advance(launcher);
}

static int spawn(struct archiver *archiver, struct msg *request, struct error *err)
{
    struct launcher *launcher = archiver->launcher;
    const uint32_t mode = msg_get_u32(request);
    AUTO_CLOSE int keys_fd = msg_get_fd(request);
    AUTO_CLOSE int notes_fd = msg_get_fd(request);
    AUTO_CLOSE int archive_fd = msg_get_fd(request);
    const int fds[] = {
        [STDIN_FILENO] = keys_fd,
        [STDOUT_FILENO] = launcher->null_fd,
        [STDERR_FILENO] = notes_fd,
        [ARCHIVER_FD_ARCHIVE] = archive_fd,
        [ARCHIVER_FD_STATE] = launcher->state_fd,
        [ARCHIVER_FD_DATA] = launcher->data_fd,
        launcher->config->archiver_fd,
    };
    const size_t program = ARRAY_LEN(fds) - 1;
    AUTO_STRV struct strv env = { 0 };
    uid_t owner;

    if (msg_end(request) < 0)
        return error_say(err, EBADMSG, "the launcher got a malformed request");
    if (mode >= ARCHIVER_SAVE_IMAGE)
        owner = userns_image_gid(launcher->userns.single_user);
    else if (userns_workspace_id(&launcher->userns, archiver->slot, &owner, err) < 0)
        return error_code(err);
    if (strv_addf(&env, ARCHIVER_SLOT "=%u", archiver->slot) < 0 ||
        strv_addf(&env, ARCHIVER_OWNER "=%u", owner) < 0 ||
        strv_addf(&env, ARCHIVER_FLOOR "=%" PRIu64, launcher->config->disk_floor_bytes) < 0 ||
        strv_addf(&env, ARCHIVER_MODE "=%u", mode) < 0)
        return error_oom(err);

    int r = child_fork(CLONE_NEWPID | CLONE_NEWNET, -1, &archiver->child, err);
    if (r == 0) {
        setpriority(PRIO_PROCESS, 0, ARCHIVER_NICENESS);
        if (child_keep_fds(fds, ARRAY_LEN(fds), program, err) < 0 ||
            child_exec((int)program, "bulkhead-archiver", env.items, err) < 0)
            log_error("cannot start the archiver: %s", err->text);
        _exit(EXIT_FAILURE);
    }
    if (r < 0)
        return r;
    archiver->exited =
        event_new(launcher->base, archiver->child.pidfd, EV_READ, on_exited, archiver);
    return archiver->exited && event_add(archiver->exited, NULL) == 0 ? 0 : error_oom(err);
}

void archiver_start(struct launcher *launcher, struct msg *request)
{
    struct archiver *archiver = malloc(sizeof *archiver);
    const uint64_t id = msg_get_u64(request);
    struct error err = { ENOMEM, "out of memory" };

    if (archiver) {
        *archiver = (struct archiver){
            .launcher = launcher,
            .request = id,
            .slot = msg_get_u32(request),
            .child = CHILD_NONE,
        };
        LIST_INSERT_HEAD(&launcher->archivers, archiver, link);
        if (spawn(archiver, request, &err) == 0)
            return;
        archiver_free(archiver);
    }
    control_reply(launcher, id, &err, -1);
}

bool archivers_kill(struct launcher *launcher, uint32_t slot)
{
    const struct archiver *archiver;
    bool any = false;

    LIST_FOREACH(archiver, &launcher->archivers, link) {
        if (archiver->slot == slot) {
            child_signal(&archiver->child, SIGKILL);
            any = true;
        }
    }
    return any;
}

void archivers_done(struct launcher *launcher)
{
    for (struct archiver *next, *one = LIST_FIRST(&launcher->archivers); one; one = next) {
        next = LIST_NEXT(one, link);
        archiver_free(one);
    }
}
