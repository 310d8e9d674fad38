/* Counters and timings for GET /metrics. Recording is a few additions: it never allocates, fails
 * or blocks. Counts start again from zero with each manager, as Prometheus expects. */
#pragma once

#include "base/error.h"

#define METRICS_BUCKETS 12

struct manager;

enum metrics_counter {
    /* Kept for each workspace. */
    METRICS_LAUNCHES,        /* a sandbox became ready */
    METRICS_LAUNCH_FAILURES, /* a start did not get that far */
    METRICS_RESTARTS,        /* a server died or turned unhealthy, and is started again */
    METRICS_OOM_KILLS,
    METRICS_SLEEPS,
    METRICS_WAKES,
    METRICS_DOZES,
    METRICS_THAWS,
    METRICS_CALLS,       /* an MCP request was answered */
    METRICS_CALL_ERRORS, /* of those, the ones that ended in an error */
    METRICS_POLICY_DENIALS,
    METRICS_EGRESS_CONNECTIONS,
    METRICS_EGRESS_DENIALS,
    METRICS_THROTTLED, /* a request got 429 */
    METRICS_WORKSPACE_COUNTERS,

    /* Kept for the host. */
    METRICS_PULLS = METRICS_WORKSPACE_COUNTERS,
    METRICS_PULL_FAILURES,
    METRICS_POOL_HITS,
    METRICS_POOL_MISSES,
    METRICS_AUTH_FAILURES,
    METRICS_EVENTS_RECEIVED,
    METRICS_EVENTS_REJECTED,
    METRICS_EVENTS_PUBLISHED,
    METRICS_EVENTS_DROPPED,
    METRICS_TRACES_SENT,
    METRICS_TRACES_DROPPED,
    METRICS_RECONCILIATIONS,
    METRICS_RECONCILIATION_FAILURES,
    METRICS_COUNTERS,
};

enum metrics_timing {
    METRICS_LAUNCH_TIME,
    METRICS_CALL_TIME,
    METRICS_PULL_TIME,
    METRICS_TIMINGS,
};

enum metrics_gauge {
    METRICS_POOL_READY,
    METRICS_EVENTS_QUEUED,
    METRICS_REDIS_UP,
    METRICS_FLEET_UP, /* this and the rest only in a fleet */
    METRICS_FLEET_WAITING,
    METRICS_GAUGES,
};

/* A workspace's CPU time, carried from one scrape to the next. */
struct metrics_cpu {
    uint64_t last_us, total_us;
};

struct histogram {
    uint64_t
        buckets[METRICS_BUCKETS + 1]; /* not cumulative; the last has what is beyond every bound */
    uint64_t sum_us;
};

struct metrics {
    uint64_t counters[METRICS_COUNTERS]; /* a workspace's: what had none, or a solitary one */
    uint64_t gauges[METRICS_GAUGES];
    struct histogram histograms[METRICS_TIMINGS];
    struct metrics_cpu solitary_cpu;
};

extern const uint32_t metrics_bounds_ms[METRICS_TIMINGS][METRICS_BUCKETS];

MUST_USE int metrics_start(struct manager *manager, struct error *err);
void metrics_stop(struct manager *manager);

/* For the host. What a workspace has caused goes to workspace_count(). */
void metrics_count(struct manager *manager, enum metrics_counter counter);
void metrics_add(struct manager *manager, enum metrics_counter counter, uint64_t amount);
void metrics_observe(struct manager *manager, enum metrics_timing timing, uint64_t duration_us);
void metrics_set(struct manager *manager, enum metrics_gauge gauge, uint64_t value);
