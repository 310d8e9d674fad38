/* The disk watcher: decides whom to measure and whom to stop.
 *
 * Measuring is dear and statvfs is cheap. No sandbox can have grown by more than the file system
 * has lost, so one is measured when the loss since its last measurement would cover its headroom.
 * Deletions elsewhere can hide a loss; a slow round over all sandboxes makes up for that.
 *
 * A workspace with a total is measured in the same way, as one more subject, for as long as it has
 * a sandbox. */
#include "base/clock.h"
#include "base/fd.h"
#include "runtime/disk_floor.h"
#include "runtime/disk_measure.h"
#include "runtime/disk_table.h"
#include "runtime/files.h"

#include <signal.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/stat.h>

#define TICK_US 20000
#define IDLE_TICK_US 100000 /* while free space stands still */
#define QUIET_AFTER_US 2000000
#define ROUND_AGE_US 2000000
#define ROUND_REST_FACTOR 100 /* the round takes a hundredth of one CPU at most */
#define REST_FACTOR 8
#define MEASURING_MAX 32
#define NOTICEABLE_BYTES MIB

/* A sandbox, or a workspace. */
struct subject {
    uint32_t generation; /* 0 while the row is free */
    pid_t init;
    uint32_t slot;
    uint64_t limit_bytes;
    struct subject *workspace; /* of a sandbox, if that has a total */
    uint32_t members;          /* of a workspace; 0 while it is free */
    bool stopped;

    struct disk_measure *measure; /* in progress */
    uint32_t next_owned;          /* the slot that a workspace's has got to */
    bool in_round;
    uint64_t cost_us;

    uint64_t used_bytes, unlinked_bytes;
    uint64_t measured_at_us; /* 0: never */
    uint64_t lost_at_measure;
    uint64_t rest_until_us;

    /* Where it stood when the floor was reached, or when the last writer was stopped. */
    uint64_t floor_used_bytes;
    uint64_t floor_written_bytes;
};

struct file_system {
    int fd;
    uint64_t free_bytes, free_inodes;
};

struct watcher {
    const struct disk_config *config;
    struct disk_table *table;
    struct subject *subjects, *workspaces;
    uint32_t count, workspace_count;
    unsigned measuring;
    uint32_t next_to_start;
    uint64_t round_at_us;

    struct file_system file_systems[2];
    size_t file_system_count;
    uint64_t lost_bytes; /* the sum of every fall in free space */
    uint64_t lost_at_us;
    bool under_floor;
    uint64_t lost_at_floor;
};

static uint64_t excess(uint64_t a, uint64_t b)
{
    return a > b ? a - b : 0;
}

static bool is_watched(const struct subject *s)
{
    return s->members > 0 || (s->generation != 0 && !s->stopped);
}

static void end_measure(struct watcher *w, struct subject *s)
{
    if (s->measure)
        w->measuring--;
    disk_measure_free(take_ptr(s->measure));
}

/* Iterates from 0 to count + workspace_count. */
static struct subject *subject_at(const struct watcher *w, uint32_t index)
{
    return index < w->count ? &w->subjects[index] : &w->workspaces[index - w->count];
}

static struct subject *find_workspace(struct watcher *w, uint32_t slot)
{
    struct subject *vacant = NULL;

    for (struct subject *s = w->workspaces; s < w->workspaces + w->workspace_count; s++) {
        if (s->members == 0)
            vacant = s;
        else if (s->slot == slot)
            return s;
    }
    vacant = vacant ?: &w->workspaces[w->workspace_count++];
    *vacant = (struct subject){ .slot = slot };
    return vacant;
}

static void follow_total(struct watcher *w, struct subject *s, uint64_t total_bytes)
{
    struct subject *workspace = s->workspace;
    const bool joins = total_bytes > 0 && !workspace;

    if (total_bytes == 0) {
        if (workspace && --workspace->members == 0)
            end_measure(w, workspace);
        s->workspace = NULL;
        return;
    }
    if (joins) {
        workspace = s->workspace = find_workspace(w, s->slot);
        workspace->members++;
    }
    /* No newcomer runs, or is stopped, on the strength of what was found before it came. */
    if (workspace->limit_bytes != total_bytes || (joins && workspace->used_bytes > total_bytes)) {
        end_measure(w, workspace);
        workspace->limit_bytes = total_bytes;
        workspace->measured_at_us = workspace->rest_until_us = 0;
    }
}

static void follow_table(struct watcher *w)
{
    w->count = w->table->count;
    for (uint32_t i = 0; i < w->count; i++) {
        const struct disk_row *row = &w->table->rows[i];
        struct subject *s = &w->subjects[i];
        uint32_t generation = row->generation;
        if (s->generation == (generation % 2 == 1 ? generation : 0)) {
            s->limit_bytes = row->limit_bytes;
            follow_total(w, s, s->generation ? row->total_bytes : 0);
            continue;
        }

        end_measure(w, s);
        follow_total(w, s, 0);
        *s = (struct subject){ .init = row->init,
                               .slot = row->slot,
                               .limit_bytes = row->limit_bytes };
        atomic_thread_fence(memory_order_acquire);
        if (generation % 2 == 1 && row->generation == generation)
            s->generation = generation;
    }
}

static void answer(struct watcher *w, struct subject *s, enum disk_verdict verdict)
{
    struct disk_row *row = &w->table->rows[s - w->subjects];

    row->used_bytes = s->used_bytes;
    row->verdict = verdict;
    row->answered = s->generation;
    if (verdict == DISK_OK)
        return;

    /* The launcher frees a row before it reaps, so a row still in use proves whose pid it was.
     * Killing pid 1 of a namespace kills all the rest. */
    AUTO_CLOSE int pidfd = pidfd_open(s->init, 0);
    s->stopped = pidfd >= 0 && row->generation == s->generation &&
                 pidfd_send_signal(pidfd, SIGKILL, NULL, 0) == 0;
    end_measure(w, s);
}

static void answer_members(struct watcher *w, const struct subject *workspace,
                           enum disk_verdict verdict)
{
    for (struct subject *s = w->subjects; verdict != DISK_OK && s < w->subjects + w->count; s++)
        if (s->workspace == workspace && is_watched(s))
            answer(w, s, verdict);
}

/* What a walk of the workspace's directories misses. */
static uint64_t members_unlinked_bytes(const struct watcher *w, const struct subject *workspace)
{
    uint64_t bytes = 0;

    for (const struct subject *s = w->subjects; s < w->subjects + w->count; s++)
        if (s->workspace == workspace && is_watched(s))
            bytes += s->unlinked_bytes;
    return bytes;
}

/* Returns whether this file system is under its floor. */
static bool sample(struct watcher *w, struct file_system *fs, uint64_t now_us)
{
    struct statvfs st;
    if (fstatvfs(fs->fd, &st) < 0)
        return false;

    uint64_t free_bytes = (uint64_t)st.f_bavail * st.f_frsize;
    uint64_t lost = excess(fs->free_bytes, free_bytes) +
                    excess(fs->free_inodes, st.f_favail) * DISK_ENTRY_BYTES;
    fs->free_bytes = free_bytes;
    fs->free_inodes = st.f_favail;
    w->lost_bytes += lost;
    if (lost > 0)
        w->lost_at_us = now_us;
    return disk_under_floor(&st, w->config->floor_bytes);
}

static void mark_floor(struct watcher *w)
{
    w->lost_at_floor = w->lost_bytes;
    for (struct subject *s = w->subjects; s < w->subjects + w->count; s++) {
        if (!is_watched(s))
            continue;
        s->floor_used_bytes = s->used_bytes;
        s->floor_written_bytes = disk_written_bytes(s->init);
    }
}

/* Growth misses files that were hidden from the measurement; writes miss empty files and tmpfs. */
static uint64_t taken_under_floor(const struct subject *s)
{
    uint64_t grown = excess(s->used_bytes, s->floor_used_bytes);
    uint64_t written = excess(disk_written_bytes(s->init), s->floor_written_bytes);

    return MAX(grown, written);
}

static void stop_largest_writer(struct watcher *w)
{
    struct subject *largest = NULL;
    uint64_t most = NOTICEABLE_BYTES;

    for (struct subject *s = w->subjects; s < w->subjects + w->count; s++) {
        uint64_t taken = is_watched(s) ? taken_under_floor(s) : 0;
        if (taken >= most) {
            most = taken;
            largest = s;
        }
    }
    if (largest) {
        answer(w, largest, DISK_FLOOR);
        mark_floor(w);
    }
}

static void guard_floor(struct watcher *w, uint64_t now_us)
{
    bool was_under = w->under_floor;

    w->under_floor = false;
    for (size_t i = 0; i < w->file_system_count; i++)
        w->under_floor |= sample(w, &w->file_systems[i], now_us);

    if (w->under_floor && !was_under)
        mark_floor(w);
    else if (w->under_floor && w->lost_bytes - w->lost_at_floor >= NOTICEABLE_BYTES &&
             now_us - w->lost_at_us < QUIET_AFTER_US)
        stop_largest_writer(w);
}

static void list_slot(uint32_t slot, char *paths)
{
    paths += strlen(files_instance_path(slot, NULL, paths)) + 1;
    paths += strlen(files_volume_path(slot, NULL, paths)) + 1;
    files_copy_path(slot, NULL, paths);
}

/* Goes on with the next person's files, if there is one. A tree of theirs that is too deep stops
 * their own sandbox alone, since the workspace's managers could not remove it. */
static bool extend_measure(const struct watcher *w, struct subject *workspace)
{
    char paths[DISK_PATHS_BYTES] = "";

    if (!disk_table_next_owned(w->table, workspace->slot, &workspace->next_owned))
        return false;
    list_slot(workspace->next_owned++, paths);
    disk_measure_extend(workspace->measure, paths);
    return true;
}

/* Returns false if the sandbox's row has passed to another. */
static bool list_paths(const struct watcher *w, const struct subject *s, char *paths)
{
    if (s->members > 0) {
        list_slot(s->slot, paths);
        return true;
    }
    memcpy(paths, w->table->paths[s - w->subjects], DISK_PATHS_BYTES);
    atomic_thread_fence(memory_order_acquire);
    return w->table->rows[s - w->subjects].generation == s->generation;
}

static void start_measure(struct watcher *w, struct subject *s, bool in_round)
{
    struct disk_request request = { .init = s->init, .limit_bytes = s->limit_bytes };
    uint64_t start_us = clock_now_us();

    if (!list_paths(w, s, request.paths) || !(s->measure = disk_measure_new(w->config, &request)))
        return;
    w->measuring++;
    s->next_owned = 0;
    s->in_round = in_round;
    s->lost_at_measure = w->lost_bytes;
    s->cost_us = clock_now_us() - start_us;
}

static bool may_be_over(const struct watcher *w, const struct subject *s)
{
    if (s->measured_at_us == 0)
        return true;

    uint64_t headroom = s->limit_bytes ? excess(s->limit_bytes, s->used_bytes) : UINT64_MAX;
    /* Only a sandbox's own measurement finds its unlinked files. */
    if (s->workspace)
        headroom = MIN(headroom, excess(s->workspace->limit_bytes, s->workspace->used_bytes));
    if (w->under_floor)
        headroom = 0;
    return w->lost_bytes - s->lost_at_measure >= MAX(headroom, NOTICEABLE_BYTES);
}

static void start_measures(struct watcher *w, uint64_t now_us)
{
    const uint32_t count = w->count + w->workspace_count;
    struct subject *stalest = NULL;

    /* Going on from where the last pass stopped gives everyone a turn when many are due. */
    for (uint32_t i = 0; i < count && w->measuring < MEASURING_MAX; i++) {
        struct subject *s = subject_at(w, w->next_to_start++ % count);
        if (!is_watched(s) || s->measure || now_us < s->rest_until_us)
            continue;
        if (may_be_over(w, s))
            start_measure(w, s, false);
        else if (!stalest || s->measured_at_us < stalest->measured_at_us)
            stalest = s;
    }
    if (stalest && w->measuring < MEASURING_MAX && now_us >= w->round_at_us &&
        now_us >= stalest->measured_at_us + ROUND_AGE_US)
        start_measure(w, stalest, true);
}

static void continue_measure(struct watcher *w, struct subject *s)
{
    uint64_t start_us = clock_now_us(), bytes = s->used_bytes;
    int r = disk_measure_step(s->measure, &bytes);
    uint64_t now_us = clock_now_us();

    s->cost_us += now_us - start_us;
    if (s->in_round)
        w->round_at_us = now_us + s->cost_us * ROUND_REST_FACTOR;
    if (r > 0 || (r == 0 && s->members > 0 && bytes <= s->limit_bytes && extend_measure(w, s)))
        return;
    if (s->members > 0 && r == 0)
        bytes += members_unlinked_bytes(w, s);
    s->unlinked_bytes = disk_measure_unlinked_bytes(s->measure);
    end_measure(w, s);

    /* One that sits still near its limit must not keep us busy with other people's writes. */
    bool growing = bytes >= s->used_bytes + NOTICEABLE_BYTES;
    s->rest_until_us = growing ? 0 : now_us + s->cost_us * REST_FACTOR;
    if (s->measured_at_us == 0)
        s->floor_used_bytes = bytes;
    s->measured_at_us = now_us;
    s->used_bytes = bytes;

    const bool over = s->limit_bytes > 0 && bytes > s->limit_bytes;
    if (s->members > 0)
        answer_members(w, s, r == -ELOOP ? DISK_UNMEASURABLE : over ? DISK_OVER_TOTAL : DISK_OK);
    else
        answer(w, s, r == -ELOOP ? DISK_UNMEASURABLE : over ? DISK_OVER_LIMIT : DISK_OK);
}

static void tick(struct watcher *w)
{
    uint64_t start_us = clock_now_us();

    follow_table(w);
    guard_floor(w, start_us);
    do {
        start_measures(w, clock_now_us());
        if (w->measuring == 0) {
            usleep(start_us - w->lost_at_us < QUIET_AFTER_US ? TICK_US : IDLE_TICK_US);
            return;
        }
        for (uint32_t i = 0; i < w->count + w->workspace_count; i++)
            if (subject_at(w, i)->measure)
                continue_measure(w, subject_at(w, i));
    } while (clock_now_us() - start_us < TICK_US);
}

void disk_watcher_run(const struct disk_config *config, struct disk_table *table)
{
    AUTO_FREE struct subject *subjects = calloc(2 * (size_t)DISK_ROWS, sizeof *subjects);
    struct stat state, data;
    if (!subjects || fstat(config->state_fd, &state) < 0 || fstat(config->data_fd, &data) < 0)
        return;

    struct watcher w = {
        .config = config,
        .table = table,
        .subjects = subjects,
        .workspaces = subjects + DISK_ROWS,
        .file_systems = { { .fd = config->state_fd }, { .fd = config->data_fd } },
        .file_system_count = state.st_dev == data.st_dev ? 1 : 2,
    };
    for (;;)
        tick(&w);
}
