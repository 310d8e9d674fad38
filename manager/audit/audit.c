/* The queue between the loop, which makes lines, and the thread, which writes them. */
#include "base/log.h"
#include "manager/api/api.h"
#include "manager/audit/internal.h"
#include "manager/tenant/workspace.h"

#include <event2/event.h>
#include <inttypes.h>
#include <string.h>

enum {
    FLUSH_MS = 200,
    FLUSH_BYTES = 128 * KIB,
    /* Past what is common to all, the queue has only a share for each workspace. */
    QUEUE_COMMON_BYTES = 16 * MIB,
    QUEUE_SHARE_BYTES = 128 * KIB,
    QUEUE_BYTES_MAX = 32 * MIB,
    JOBS_MAX = 1024,
};

static void add_line_head(struct audit *audit)
{
    uint64_t now_ms = clock_wall_ms();
    if (now_ms != audit->stamp_ms)
        clock_format(now_ms, audit->stamp);
    audit->stamp_ms = now_ms;

    audit->line_start = audit->queued.len;
    buf_add_str(&audit->queued, "{\"v\":1,\"time\":\"");
    buf_add_str(&audit->queued, audit->stamp);
    buf_add_char(&audit->queued, '"');
}

/* Returns false if there was no memory for the line, which is then taken back. */
static bool add_line_tail(struct audit *audit)
{
    buf_add_str(&audit->queued, "}\n");
    if (!audit->queued.failed)
        return true;
    audit->queued.failed = false;
    audit->queued.len = audit->line_start;
    return false;
}

static void arm_timer(struct audit *audit)
{
    if (!audit->timer_armed)
        audit->timer_armed = evtimer_add(audit->timer, TIMEVAL_MS(FLUSH_MS)) == 0;
}

static size_t *find_share(struct audit *audit, const char *workspace)
{
    size_t *used = map_get(&audit->shares, workspace);

    if (!used && (used = calloc(1, sizeof *used)) && map_put(&audit->shares, workspace, used) < 0)
        free(take_ptr(used));
    return used;
}

static void free_share(UNUSED const char *workspace, void *used, UNUSED void *arg)
{
    free(used);
}

static void forget_shares(struct audit *audit)
{
    map_each(&audit->shares, free_share, NULL);
    map_done(&audit->shares);
    audit->shares = (struct map){ 0 };
}

static bool take_room(struct audit *audit, const char *workspace)
{
    audit->line_share = NULL;
    if (audit->queued.len < QUEUE_COMMON_BYTES)
        return true;
    if (audit->queued.len < QUEUE_BYTES_MAX)
        audit->line_share = find_share(audit, workspace ?: "");
    return audit->line_share && *audit->line_share < QUEUE_SHARE_BYTES;
}

struct buf *audit_open_line(struct audit *audit, const char *workspace)
{
    if (!take_room(audit, workspace)) {
        audit->lost++;
        return NULL;
    }
    add_line_head(audit);
    return &audit->queued;
}

void audit_close_line(struct audit *audit)
{
    audit->lost += !add_line_tail(audit);
    if (audit->line_share)
        *audit->line_share += audit->queued.len - audit->line_start;
    if (audit->queued.len >= FLUSH_BYTES)
        audit_flush(audit);
    arm_timer(audit);
}

static void run_sweep(struct audit_job *job, UNUSED struct journal *journal)
{
    struct audit *audit = CONTAINER_OF(job, struct audit, sweep.job);

    archive_sweep(&audit->archive, &audit->sweep.workspaces);
}

static void finish_sweep(struct audit_job *job)
{
    struct audit *audit = CONTAINER_OF(job, struct audit, sweep.job);

    map_done(&audit->sweep.workspaces);
    audit->sweep.running = false;
}

/* The journals of removed workspaces go whenever others grow. */
static void sweep(struct audit *audit)
{
    bool ok = true;

    if (!audit->sweep.due || audit->sweep.running || audit->manager->exiting)
        return;
    for (struct workspace *w = NULL; ok && (w = workspace_next(audit->manager, w));)
        ok = map_put(&audit->sweep.workspaces, w->id, w) == 0;
    audit->sweep.running = ok && thread_submit(audit->thread, &audit->sweep.job.job) == 0;
    if (!audit->sweep.running)
        finish_sweep(&audit->sweep.job);
}

static void run_write(struct audit_job *job, struct journal *journal)
{
    struct audit *audit = CONTAINER_OF(job, struct audit, write.job);
    const struct buf *lines = &audit->write.lines;

    if (journal_append(journal, lines->data, lines->len, &audit->write.written,
                       &audit->write.err) == 0)
        audit->write.err.code = 0;
    audit->sweep.due = audit->archive.grown;
}

static void finish_write(struct audit_job *job)
{
    struct audit *audit = CONTAINER_OF(job, struct audit, write.job);
    struct buf *lines = &audit->write.lines;
    bool failed = audit->write.err.code != 0;

    if (failed) {
        /* If the last line told of earlier losses, they are untold again. */
        for (size_t i = audit->write.written; i < lines->len; i++)
            audit->lost += lines->data[i] == '\n';
        audit->lost += audit->write.owned_up - (audit->write.owned_up > 0);
        if (!audit->failing)
            log_error("audit records are being lost: %s", audit->write.err.text);
    }
    audit->failing = failed;
    audit->write.running = false;
    sweep(audit);

    /* Under load the two buffers take turns; at rest their memory goes back. */
    if (audit->queued.len > 0 && lines->cap <= 4 * FLUSH_BYTES)
        buf_reset(lines);
    else
        buf_done(lines);
}

/* Queues a line that tells of the losses, and returns how many those are. */
static uint64_t own_up(struct audit *audit)
{
    const uint64_t lost = audit->lost;

    if (lost == 0)
        return 0;
    add_line_head(audit);
    buf_addf(&audit->queued, ",\"type\":\"lost\",\"records\":%" PRIu64, lost);
    if (!add_line_tail(audit))
        return 0;
    audit->lost = 0;
    return lost;
}

void audit_flush(struct audit *audit)
{
    if (audit->write.running || (audit->queued.len == 0 && audit->lost == 0))
        return;

    audit->write.owned_up = own_up(audit);
    forget_shares(audit);

    struct buf spare = audit->write.lines;
    audit->write.lines = audit->queued;
    audit->queued = spare;
    audit->write.running = true;
    if (thread_submit(audit->thread, &audit->write.job.job) < 0) {
        audit->write.written = 0;
        error_format(&audit->write.err, EBUSY, false, "the audit thread has too much to do");
        finish_write(&audit->write.job);
    }
}

static void on_timer(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct audit *audit = arg;
    audit->timer_armed = false;
    audit_flush(audit);
    if (audit->queued.len > 0)
        arm_timer(audit);
}

static void run_jobs(struct thread_job *jobs, void *arg)
{
    struct audit *audit = arg;
    for (; jobs; jobs = jobs->next) {
        struct audit_job *job = CONTAINER_OF(jobs, struct audit_job, job);
        job->run(job, &audit->journal);
    }
}

static void finish_job(struct thread_job *finished, bool abandoned, UNUSED void *arg)
{
    struct audit_job *job = CONTAINER_OF(finished, struct audit_job, job);
    if (!abandoned || job->finish == finish_write)
        job->finish(job);
}

int audit_start(struct manager *manager, struct error *err)
{
    struct audit *audit = manager->audit = calloc(1, sizeof(*audit));
    if (!audit)
        return error_oom(err);

    const struct thread_config config = {
        .name = "audit",
        .run = run_jobs,
        .finish = finish_job,
        .userdata = audit,
        .max_jobs = JOBS_MAX,
    };
    audit->manager = manager;
    audit->write.job = (struct audit_job){ .run = run_write, .finish = finish_write };
    audit->sweep.job = (struct audit_job){ .run = run_sweep, .finish = finish_sweep };
    audit->timer = evtimer_new(manager->base, on_timer, audit);
    TAILQ_INIT(&audit->readers);

    int r = journal_open(&audit->journal, manager->state_fd, "audit", manager->settings.audit_bytes,
                         err);
    archive_init(&audit->archive, &audit->journal);
    api_observe_replies(manager, audit_observe_reply);
    if (r == 0)
        r = audit->timer ? thread_new(manager->base, &config, &audit->thread, err) : error_oom(err);
    if (r < 0)
        audit_stop(manager);
    return r;
}

void audit_stop(struct manager *manager)
{
    struct audit *audit = take_ptr(manager->audit);
    if (!audit)
        return;

    api_observe_replies(manager, NULL);
    thread_free(audit->thread);
    audit_end_readers(audit);

    size_t written;
    struct error err;
    own_up(audit);
    if (audit->queued.len > 0 &&
        journal_append(&audit->journal, audit->queued.data, audit->queued.len, &written, &err) < 0)
        log_error("audit records are being lost: %s", err.text);

    if (audit->timer)
        event_free(audit->timer);
    journal_close(&audit->journal);
    archive_done(&audit->archive);
    map_done(&audit->sweep.workspaces);
    forget_shares(audit);
    buf_done(&audit->queued);
    buf_done(&audit->write.lines);
    free(audit);
}
