/* What the files of this folder share. */
#pragma once

#include "base/clock.h"
#include "manager/audit/archive.h"
#include "manager/audit/audit.h"
#include "manager/audit/journal.h"
#include "manager/core/manager.h"
#include "manager/core/thread.h"

/* Work for the audit thread, which alone touches the journal. */
struct audit_job {
    struct thread_job job;
    void (*run)(struct audit_job *job, struct journal *journal);
    void (*finish)(struct audit_job *job);
};

struct audit {
    struct manager *manager;
    struct thread *thread;
    struct journal journal;
    struct archive archive;
    TAILQ_HEAD(, audit_reader) readers;
    size_t reader_count;

    struct buf queued;  /* lines that wait for the next write */
    size_t line_start;  /* in `queued`, of the line that is being built */
    struct map shares;  /* a size_t for each workspace: its bytes past the queue's common part */
    size_t *line_share; /* the one that that line counts against, or NULL */
    uint64_t lost;      /* lines that no record has yet owned up to */
    struct event *timer;
    bool timer_armed, failing;

    struct {
        struct audit_job job;
        struct buf lines;
        uint64_t owned_up; /* the count of lost lines that it reports */
        size_t written;
        struct error err;
        bool running;
    } write;

    struct {
        struct audit_job job;
        struct map workspaces; /* those that there were when it was ordered */
        bool due, running;
    } sweep;

    uint64_t stamp_ms;
    char stamp[CLOCK_TEXT_SIZE];
};

/* Starts a line with its version and time, and returns where its other members go, each with a
 * comma before it. Returns NULL, and counts the loss, if too much is queued. The workspace
 * may be NULL. */
struct buf *audit_open_line(struct audit *audit, const char *workspace);
void audit_close_line(struct audit *audit);

/* Hands the queued lines to the thread, unless a write is still running. */
void audit_flush(struct audit *audit);

/* The API's observer. */
struct cJSON;
void audit_observe_reply(const struct api_request *req, int status, const struct cJSON *reply);

/* Ends every reader. The thread must be gone. */
void audit_end_readers(struct audit *audit);
