/* A sandbox's processes are killed at once, but its namespaces are let go at a pace. Taking a
 * network namespace apart holds locks that every launch needs, and unmounting an overlay flushes
 * the file system under it, which a job waits for in the launcher's place. */
#include "runtime/launcher/state.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"

enum {
    PACE_MS = 16,
    /* Past this many, the memory that the dead hold matters more than an even pace. */
    BACKLOG_MAX = 256,
    BATCH_MAX = MSG_MAX_FDS,
};

static void schedule(struct launcher *launcher)
{
    struct release *release = &launcher->release;

    if (release->jobs == 0 && !evtimer_pending(release->timer, NULL))
        evtimer_add(release->timer, TIMEVAL_MS(PACE_MS));
}

static void forget_batch(struct box *first)
{
    for (struct box *box = first, *next; box; box = next) {
        next = box->released_with;
        box_forget(box);
    }
}

static void on_released(void *userdata, UNUSED struct msg *output, UNUSED const struct error *err)
{
    struct box *first = userdata;
    struct launcher *launcher = first->launcher;

    launcher->release.jobs--;
    forget_batch(first);
    schedule(launcher);
}

static void release_batch(struct box *first)
{
    struct launcher *launcher = first->launcher;
    struct msg mounts = { 0 };
    const struct job_spec spec = { .done = on_released, .userdata = first, .discard = &mounts };
    struct error err;

    for (struct box *box = first; box; box = box->released_with) {
        box_set_state(box, BOX_RELEASING);
        msg_put_fd(&mounts, take_fd(&box->namespaces.fds[BLANK_MOUNT]));
    }
    if (job_start(&launcher->jobs, launcher->base, &spec, &err) >= 0) {
        launcher->release.jobs++;
        return;
    }
    /* The fds have been closed here instead. */
    log_debug("unmounted in the launcher itself: %s", err.text);
    forget_batch(first);
    schedule(launcher);
}

static void on_turn(UNUSED int fd, UNUSED short what, void *userdata)
{
    struct launcher *launcher = userdata;
    struct box *box, *batch = NULL;
    uint64_t now_ms = clock_now_ms(), backlog = 0;

    TAILQ_FOREACH(box, &launcher->release.queue, turn)
        backlog++;

    /* A slow disk makes the turns longer, and so the batches larger. */
    uint64_t quota = launcher->release.last_ms ? (now_ms - launcher->release.last_ms) / PACE_MS : 1;
    quota = backlog > BACKLOG_MAX ? BATCH_MAX : MIN(MAX(quota, 1), BATCH_MAX);
    launcher->release.last_ms = backlog > quota ? now_ms : 0;

    for (box = TAILQ_FIRST(&launcher->release.queue); box && quota-- > 0;
         box = TAILQ_NEXT(box, turn)) {
        box->released_with = batch;
        batch = box;
    }
    if (batch)
        release_batch(batch);
}

void release_schedule(struct box *box)
{
    if (box->successor)
        release_batch(box);
    else
        schedule(box->launcher);
}

int release_start(struct launcher *launcher, struct error *err)
{
    TAILQ_INIT(&launcher->release.queue);
    launcher->release.timer = evtimer_new(launcher->base, on_turn, launcher);
    return launcher->release.timer ? 0 : error_oom(err);
}
