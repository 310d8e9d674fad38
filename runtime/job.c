#include "runtime/job.h"

#include "base/fd.h"
#include "runtime/child.h"

#include <event2/event.h>
#include <signal.h>

enum {
    JOB_FD_SOCKET = 3
};

struct job {
    LIST_ENTRY(job) link;
    struct job_spec spec;
    struct child child;
    int socket_fd;
    struct event *answered, *exited;
};

static void job_free(struct job *job)
{
    if (job->answered)
        event_free(job->answered);
    if (job->exited)
        event_free(job->exited);
    child_signal(&job->child, SIGKILL);
    child_wait(&job->child);
    fd_close(&job->socket_fd);
    LIST_REMOVE(job, link);
    free(job);
}

__attribute__((noreturn)) static void run_child(const struct job_spec *spec, int socket_fd)
{
    const int fds[] = { STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO, [JOB_FD_SOCKET] = socket_fd };
    struct msg input = { 0 }, output = { 0 };
    struct error err = { 0 };

    if (child_keep_fds(fds, ARRAY_LEN(fds), 0, &err) < 0)
        _exit(EXIT_FAILURE);
    if (spec->discard && msg_recv(JOB_FD_SOCKET, &input) > 0)
        msg_done(&input);

    int r = spec->run ? spec->run(spec->userdata, &output, &err) : 0;
    msg_put_error(&output, r < 0 ? &err : NULL);
    _exit(msg_send(JOB_FD_SOCKET, &output) < 0 ? EXIT_FAILURE : EXIT_SUCCESS);
}

static void on_exited(UNUSED int fd, UNUSED short what, void *userdata)
{
    job_free(userdata);
}

/* The answer is used at once: the child's exit takes longer than some jobs do. */
static void on_answered(int fd, UNUSED short what, void *userdata)
{
    struct job *job = userdata;
    const struct job_spec spec = job->spec;
    AUTO_MSG struct msg output = { 0 };
    struct error err = { 0 };

    int r = msg_recv(fd, &output) > 0 ? msg_get_error(&output, &err)
                                      : error_say(&err, ECHILD, "a helper of the launcher died");
    if (event_add(job->exited, NULL) < 0)
        job_free(job);
    spec.done(spec.userdata, &output, r < 0 ? &err : NULL);
}

static int spawn(struct job *job, struct event_base *base, struct error *err)
{
    int pair[2];
    if (msg_socketpair(pair, err) < 0)
        return error_code(err);
    AUTO_CLOSE int theirs = pair[1];
    job->socket_fd = pair[0];

    if (job->spec.discard) {
        int r = msg_send(job->socket_fd, job->spec.discard);
        msg_done(job->spec.discard);
        if (r < 0)
            return error_set(err, r, "pass fds to a helper");
    }
    int r = child_fork(0, -1, &job->child, err);
    if (r < 0)
        return r;
    if (r == 0)
        run_child(&job->spec, theirs);

    job->answered = event_new(base, job->socket_fd, EV_READ, on_answered, job);
    job->exited = event_new(base, job->child.pidfd, EV_READ, on_exited, job);
    if (!job->answered || !job->exited || event_add(job->answered, NULL) < 0)
        return error_oom(err);
    return 0;
}

int job_start(struct jobs *jobs, struct event_base *base, const struct job_spec *spec,
              struct error *err)
{
    struct job *job = malloc(sizeof *job);
    if (job) {
        *job = (struct job){ .spec = *spec, .child = CHILD_NONE, .socket_fd = -1 };
        LIST_INSERT_HEAD(jobs, job, link);
    }
    int r = job ? spawn(job, base, err) : error_oom(err);
    if (r < 0 && job)
        job_free(job);
    if (spec->discard)
        msg_done(spec->discard);
    return r;
}

void jobs_cancel(struct jobs *jobs)
{
    for (struct job *job = LIST_FIRST(jobs), *next; job; job = next) {
        next = LIST_NEXT(job, link);
        job_free(job);
    }
}
