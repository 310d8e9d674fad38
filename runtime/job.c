#include "runtime/job.h"

#include "base/fd.h"
#include "runtime/child.h"

#include <event2/event.h>
#include <signal.h>

struct job {
    LIST_ENTRY(job) link;
    struct job_spec spec;
    struct child child;
    int socket_fd;
    struct event *answered, *exited;
    bool done;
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

__attribute__((noreturn)) static void run_child(const struct job_spec *spec)
{
    struct msg input = { 0 }, output = { 0 };
    struct error err = { 0 };

    if (spec->discard && msg_recv(CHILD_FD_SOCKET, &input) > 0)
        msg_done(&input);

    int r = spec->run ? spec->run(spec->userdata, &output, &err) : 0;
    msg_put_error(&output, r < 0 ? &err : NULL);
    _exit(msg_send(CHILD_FD_SOCKET, &output) < 0 ? EXIT_FAILURE : EXIT_SUCCESS);
}

/* The answer is used at once: the child's exit takes longer than some jobs do. */
static void on_answered(UNUSED int fd, UNUSED short what, void *userdata)
{
    struct job *job = userdata;
    AUTO_MSG struct msg output = { 0 };
    struct error err = { 0 };

    child_has_spoken(&job->child);
    int r = msg_recv(job->socket_fd, &output) > 0
                ? msg_get_error(&output, &err)
                : error_say(&err, ECHILD, "a helper of the launcher died");
    job->done = true;
    job->spec.done(job->spec.userdata, &output, r < 0 ? &err : NULL);
}

static void on_exited(int fd, short what, void *userdata)
{
    struct job *job = userdata;

    if (!job->done)
        on_answered(fd, what, job);
    job_free(job);
}

static int spawn(struct job *job, struct event_base *base, struct error *err)
{
    int pair[2];
    if (msg_socketpair(pair, err) < 0)
        return error_code(err);
    AUTO_CLOSE int theirs = pair[1];
    job->socket_fd = pair[0];

    int r = fd_set_nonblock(job->socket_fd, true);
    if (r == 0 && job->spec.discard) {
        r = msg_send(job->socket_fd, job->spec.discard);
        msg_done(job->spec.discard);
    }
    if (r < 0)
        return error_set(err, r, "prepare a helper's socket");

    r = child_fork_bare(0, -1, take_fd(&theirs), &job->child, err);
    if (r < 0)
        return r;
    if (r == 0)
        run_child(&job->spec);

    job->answered = event_new(base, job->socket_fd, EV_READ, on_answered, job);
    job->exited = event_new(base, job->child.pidfd, EV_READ, on_exited, job);
    if (!job->answered || !job->exited || event_add(job->answered, NULL) < 0 ||
        event_add(job->exited, NULL) < 0)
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
