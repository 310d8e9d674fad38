/* GET /metrics, in the text format of Prometheus. */
#include "manager/routes/metrics.h"
#include "base/buf.h"
#include "base/clock.h"
#include "config.h"
#include "manager/api/api.h"
#include "manager/core/manager.h"
#include "manager/instance/instance.h"
#include "manager/routes/internal.h"
#include "manager/sandbox/sandbox.h"
#include "manager/tenant/workspace.h"

#include <inttypes.h>

static const struct family counters[METRICS_COUNTERS] = {
    [METRICS_LAUNCHES] = { "launches_total", "Servers that started and became ready." },
    [METRICS_LAUNCH_FAILURES] = { "launch_failures_total", "Starts that did not become ready." },
    [METRICS_RESTARTS] = { "restarts_total", "Servers restarted after an exit or failed checks." },
    [METRICS_OOM_KILLS] = { "oom_kills_total", "Sandboxes killed at a memory limit." },
    [METRICS_SLEEPS] = { "sleeps_total", "Idle instances put to sleep." },
    [METRICS_WAKES] = { "wakes_total", "Sleeping instances woken by a call." },
    [METRICS_DOZES] = { "dozes_total", "Idle instances frozen." },
    [METRICS_THAWS] = { "thaws_total", "Dozing instances thawed." },
    [METRICS_CALLS] = { "calls_total", "MCP requests that were answered." },
    [METRICS_CALL_ERRORS] = { "call_errors_total", "MCP requests that ended in an error." },
    [METRICS_POLICY_DENIALS] = { "policy_denials_total", "Calls refused by a tool policy." },
    [METRICS_EGRESS_CONNECTIONS] = { "egress_connections_total", "Outbound connections allowed." },
    [METRICS_EGRESS_DENIALS] = { "egress_denials_total", "Outbound attempts that were denied." },
    [METRICS_THROTTLED] = { "throttled_requests_total", "Requests answered with 429." },
    [METRICS_PULLS] = { "pulls_total", "Image pulls that succeeded." },
    [METRICS_PULL_FAILURES] = { "pull_failures_total", "Image pulls that failed." },
    [METRICS_POOL_HITS] = { "pool_hits_total", "Launches that claimed a warm sandbox." },
    [METRICS_POOL_MISSES] = { "pool_misses_total", "Launches that found the pool empty." },
    [METRICS_AUTH_FAILURES] = { "auth_failures_total", "Requests without a valid token." },
    [METRICS_EVENTS_RECEIVED] = { "events_received_total", "Messages received from Redis." },
    [METRICS_EVENTS_REJECTED] = { "events_rejected_total", "Of those, the unreadable ones." },
    [METRICS_EVENTS_PUBLISHED] = { "events_published_total", "Messages that Redis confirmed." },
    [METRICS_EVENTS_DROPPED] = { "events_dropped_total", "Messages dropped from a full queue." },
    [METRICS_TRACES_SENT] = { "traced_calls_total", "Calls whose spans the collector took." },
    [METRICS_TRACES_DROPPED] = { "traced_calls_dropped_total", "Calls whose spans were dropped." },
    [METRICS_RECONCILIATIONS] = { "reconciliations_total", "Comparisons with AgentArea's table." },
    [METRICS_RECONCILIATION_FAILURES] = { "reconciliation_failures_total",
                                          "Times that AgentArea's table could not be read." },
};

static const struct family gauges[METRICS_GAUGES] = {
    [METRICS_POOL_READY] = { "pool_ready", "Blank sandboxes in the warm pool." },
    [METRICS_EVENTS_QUEUED] = { "events_queued", "Messages that are waiting for Redis." },
    [METRICS_REDIS_UP] = { "redis_up", "1 while subscribed to Redis; absent without REDIS_URL." },
    [METRICS_FLEET_UP] = { "fleet_database_up", "1 while the fleet's Postgres answers." },
    [METRICS_FLEET_WAITING] = { "fleet_workspaces_waiting",
                                "Workspaces here whose volumes are on another host." },
};

static const struct family timings[METRICS_TIMINGS] = {
    [METRICS_LAUNCH_TIME] = { "launch_duration_seconds", "From a start to a ready server." },
    [METRICS_CALL_TIME] = { "call_duration_seconds", "From an MCP request to its answer." },
    [METRICS_PULL_TIME] = { "pull_duration_seconds", "From the start of a pull to its end." },
};

void metrics_add_header(struct buf *out, const struct family *family, const char *type)
{
    buf_addf(out, "# HELP bulkhead_%s %s\n# TYPE bulkhead_%s %s\n", family->name, family->help,
             family->name, type);
}

void metrics_add_single(struct buf *out, const struct family *family, const char *type,
                        uint64_t value)
{
    metrics_add_header(out, family, type);
    buf_addf(out, "bulkhead_%s %" PRIu64 "\n", family->name, value);
}

/* An id holds no control character. */
void metrics_begin_sample(struct buf *out, const char *name, const char *workspace)
{
    buf_addf(out, "bulkhead_%s{workspace=\"", name);
    for (const char *c = workspace; *c; c++) {
        if (*c == '"' || *c == '\\')
            buf_add_char(out, '\\');
        buf_add_char(out, *c);
    }
    buf_add_char(out, '"');
}

static void add_histogram(struct buf *out, enum metrics_timing timing,
                          const struct histogram *histogram)
{
    const char *name = timings[timing].name;
    uint64_t count = 0;

    metrics_add_header(out, &timings[timing], "histogram");
    for (size_t i = 0; i < METRICS_BUCKETS; i++) {
        count += histogram->buckets[i];
        buf_addf(out, "bulkhead_%s_bucket{le=\"%g\"} %" PRIu64 "\n", name,
                 metrics_bounds_ms[timing][i] / 1e3, count);
    }
    count += histogram->buckets[METRICS_BUCKETS];
    buf_addf(out, "bulkhead_%s_bucket{le=\"+Inf\"} %" PRIu64 "\n", name, count);
    buf_addf(out, "bulkhead_%s_sum %.6f\n", name, (double)histogram->sum_us / 1e6);
    buf_addf(out, "bulkhead_%s_count %" PRIu64 "\n", name, count);
}

static void add_host(struct buf *out, const struct manager *manager)
{
    const struct metrics *metrics = manager->metrics;
    uint64_t uptime_ms = clock_now_ms() - manager->started_ms;

    metrics_add_header(out, &(struct family){ "build_info", "The release that is running." },
                       "gauge");
    buf_add_str(out, "bulkhead_build_info{version=\"" BULKHEAD_VERSION "\"} 1\n");
    metrics_add_single(
        out, &(struct family){ "manager_uptime_seconds", "Since the last start or reload." },
        "gauge", uptime_ms / 1000);
    metrics_add_single(
        out, &(struct family){ "slots_used", "Instances that count against MAX_CONTAINERS." },
        "gauge", instance_count_running(manager));
    metrics_add_single(out, &(struct family){ "slots", "MAX_CONTAINERS." }, "gauge",
                       manager->settings.max_instances);

    for (size_t i = METRICS_WORKSPACE_COUNTERS; i < METRICS_COUNTERS; i++)
        metrics_add_single(out, &counters[i], "counter", metrics->counters[i]);
    for (size_t i = 0; i < (manager->fleet ? METRICS_GAUGES : METRICS_FLEET_UP); i++)
        if (i != METRICS_REDIS_UP || manager->settings.redis_url)
            metrics_add_single(out, &gauges[i], "gauge", metrics->gauges[i]);
    for (size_t i = 0; i < METRICS_TIMINGS; i++)
        add_histogram(out, i, &metrics->histograms[i]);
}

enum use {
    USE_MEMORY,
    USE_CPU,
    USE_PIDS,
    USE_DISK,
    USE_MEMORY_LIMIT,
    USES,
};

static const struct {
    struct family family;
    const char *type;
    double unit;
} uses[USES] = {
    [USE_MEMORY] = { { "workspace_memory_bytes", "Memory that its sandboxes use." }, "gauge", 1 },
    [USE_CPU] = { { "workspace_cpu_seconds_total", "CPU time that its sandboxes have used." },
                  "counter",
                  1e6 },
    [USE_PIDS] = { { "workspace_tasks", "Processes and threads in its sandboxes." }, "gauge", 1 },
    [USE_DISK] = { { "workspace_disk_bytes", "Disk that its running instances use." }, "gauge", 1 },
    [USE_MEMORY_LIMIT] = { { "workspace_memory_limit_bytes", "Its total, where one is set." },
                           "gauge",
                           1 },
};

/* One workspace's samples. Solitary workspaces come and go with their instances, and share the row
 * whose label is empty. */
struct row {
    const char *label; /* NULL if the row is not shown */
    const uint64_t *counters;
    uint64_t instances[INSTANCE_DELETED + 1];
    uint64_t use[USES];
    bool known[USES];
};

static void add_use(struct row *row, enum use use, bool known, uint64_t value)
{
    row->known[use] = row->known[use] || known;
    row->use[use] += value;
}

static void tally_instance(struct row *row, const struct instance *instance,
                           const struct sandbox_usage *usage)
{
    row->instances[instance->state] += !instance->parent;
    if (!instance->sandbox)
        return;
    add_use(row, USE_MEMORY, usage->has_memory, usage->memory_bytes);
    add_use(row, USE_CPU, usage->has_cpu, usage->cpu_us);
    add_use(row, USE_PIDS, usage->has_pids, usage->pids);
    add_use(row, USE_DISK, true, usage->disk_bytes);
}

static size_t row_index(const struct workspace *workspace)
{
    return workspace->solitary ? 0 : workspace->slot + 1;
}

/* The CPU time of the sandboxes that are running falls when one ends, and a counter must not. */
static void keep_cpu_rising(struct row *row, struct metrics_cpu *cpu)
{
    if (row->use[USE_CPU] > cpu->last_us)
        cpu->total_us += row->use[USE_CPU] - cpu->last_us;
    cpu->last_us = row->use[USE_CPU];
    row->use[USE_CPU] = cpu->total_us;
    row->known[USE_CPU] = row->known[USE_CPU] || cpu->total_us > 0;
}

static struct sandbox_usage *read_usages(const struct api_request *req)
{
    size_t count = 0;

    for (const struct instance *i = NULL; (i = instance_next_any(req->manager, i));)
        count++;
    struct sandbox_usage *usages = calloc(count + 1, sizeof *usages), *usage = usages;
    for (const struct instance *i = NULL; usages && (i = instance_next_any(req->manager, i));
         usage++)
        if (i->sandbox && api_may_see_instance(req, i->workspace->id, i->id))
            sandbox_read_usage(i->sandbox, usage);
    return usages;
}

static struct row *tally(const struct api_request *req, const struct sandbox_usage *usages,
                         size_t *ret_count)
{
    struct manager *manager = req->manager;
    size_t count = 1;
    for (const struct workspace *w = NULL; (w = workspace_next(manager, w));)
        count = MAX(count, row_index(w) + 1);
    struct row *rows = calloc(count, sizeof(*rows));
    if (!rows)
        return NULL;

    if (req->caller.access == API_ADMIN)
        rows[0] = (struct row){ .label = "", .counters = manager->metrics->counters };
    for (const struct workspace *w = NULL; (w = workspace_next(manager, w));)
        if (!w->solitary && api_may_see_workspace(req, w->id)) {
            struct row *row = &rows[row_index(w)];
            *row = (struct row){ .label = w->id, .counters = w->counters };
            add_use(row, USE_MEMORY_LIMIT, w->grants.memory_bytes > 0, w->grants.memory_bytes);
        }
    for (const struct instance *i = NULL; (i = instance_next_any(manager, i)); usages++)
        if (rows[row_index(i->workspace)].label)
            tally_instance(&rows[row_index(i->workspace)], i, usages);

    for (size_t i = 0; i < count; i++)
        if (rows[i].label)
            keep_cpu_rising(&rows[i], i == 0 ? &manager->metrics->solitary_cpu
                                             : &workspace_find_slot(manager, i - 1)->cpu);
    *ret_count = count;
    return rows;
}

static void add_workspaces(struct buf *out, const struct row *rows, size_t count)
{
    const struct row *end = rows + count;

    metrics_add_header(out, &(struct family){ "instances", "Instances, by their state." }, "gauge");
    for (const struct row *row = rows; row < end; row++)
        for (size_t state = 0; row->label && state < INSTANCE_DELETED; state++) {
            metrics_begin_sample(out, "instances", row->label);
            buf_addf(out, ",state=\"%s\"} %" PRIu64 "\n", instance_words[state].state,
                     row->instances[state]);
        }

    for (size_t i = 0; i < METRICS_WORKSPACE_COUNTERS; i++) {
        metrics_add_header(out, &counters[i], "counter");
        for (const struct row *row = rows; row < end; row++)
            if (row->label) {
                metrics_begin_sample(out, counters[i].name, row->label);
                buf_addf(out, "} %" PRIu64 "\n", row->counters[i]);
            }
    }

    for (size_t i = 0; i < USES; i++) {
        metrics_add_header(out, &uses[i].family, uses[i].type);
        for (const struct row *row = rows; row < end; row++)
            if (row->known[i]) {
                metrics_begin_sample(out, uses[i].family.name, row->label);
                buf_addf(out, "} %.15g\n", (double)row->use[i] / uses[i].unit);
            }
    }
}

static void handle_metrics(struct api_request *req)
{
    AUTO_BUF struct buf out = { 0 };
    size_t count = 0;
    AUTO_FREE struct sandbox_usage *usages = read_usages(req);
    AUTO_FREE struct row *rows = usages ? tally(req, usages, &count) : NULL;

    if (req->caller.access == API_ADMIN)
        add_host(&out, req->manager);
    if (rows) {
        add_workspaces(&out, rows, count);
        metrics_add_instances(&out, req, usages);
    }
    if (!rows || out.failed)
        api_reply_json(req, 500, NULL);
    else
        http_respond(req->http, 200, "text/plain; version=0.0.4; charset=utf-8", out.data, out.len);
}

int metrics_add_routes(struct manager *manager, struct error *err)
{
    static const struct api_route routes[] = {
        { HTTP_METHOD_GET, "/metrics", API_MANAGE, handle_metrics,
          "Prometheus metrics; a workspace's token gets only its own" },
    };

    return api_add_routes(manager, routes, ARRAY_LEN(routes), err);
}
