#include "base/clock.h"
#include "base/map.h"
#include "base/units.h"
#include "cli/client.h"
#include "cli/output.h"

#include <time.h>
#include <unistd.h>

#define FIRST_INTERVAL_MS 500
#define DEFAULT_INTERVAL_MS 2000
#define CLEAR_SCREEN "\033[H\033[J"

struct sample {
    cJSON *rows;
    uint64_t taken_us;
};

static void sample_done(struct sample *sample)
{
    cJSON_Delete(take_ptr(sample->rows));
}

static int sample_take(struct sample *sample, const char *workspace, struct error *err)
{
    if (client_list_instances(workspace, true, &sample->rows, err) < 0)
        return error_code(err);
    sample->taken_us = clock_now_us();
    return 0;
}

/* The daemon counts CPU time, so a rate takes two samples. 100 is one whole CPU. */
static int add_cpu_percent(struct sample *now, const struct sample *before, struct error *err)
{
    CLEANUP(map_done) struct map earlier = { 0 };
    cJSON *row;

    cJSON_ArrayForEach(row, before->rows)
        if (map_put(&earlier, json_get_str(row, "instance_id") ?: "", json_get(row, "usage")) < 0)
            return error_oom(err);

    cJSON_ArrayForEach(row, now->rows) {
        cJSON *usage = json_get(row, "usage");
        const cJSON *old_usage = map_get(&earlier, json_get_str(row, "instance_id") ?: "");
        uint64_t from_us = json_get_u64(old_usage, "cpu_usec", UINT64_MAX);
        uint64_t to_us = json_get_u64(usage, "cpu_usec", 0);
        if (to_us < from_us) /* it is new, asleep, or was restarted */
            continue;

        uint64_t tenths = 1000 * (to_us - from_us) / MAX(now->taken_us - before->taken_us, 1);
        if (!json_add(usage, "cpu_percent", cJSON_CreateNumber((double)tenths / 10)))
            return error_oom(err);
    }
    return 0;
}

static int top(const struct cli_args *args, struct error *err)
{
    static const struct output_column columns[] = {
        { "NAME", "name" },
        { "WORKSPACE", "workspace_id" },
        { "STATE", "state", OUTPUT_STATE },
        { "CPU%", "usage.cpu_percent" },
        { "MEMORY", "usage.memory_bytes", OUTPUT_BYTES },
        { "LIMIT", "limits.memory_bytes", OUTPUT_BYTES },
        { "PIDS", "usage.pids" },
        { "DISK", "usage.disk_bytes", OUTPUT_BYTES },
        { 0 },
    };
    const char *workspace = cli_value(args, "workspace");
    const char *interval = cli_value(args, "interval");
    const bool live = isatty(STDOUT_FILENO) && !cli_flag(args, "once") && !cli_flag(args, "json");
    uint64_t interval_ms = DEFAULT_INTERVAL_MS;
    CLEANUP(sample_done) struct sample before = { 0 };

    if (interval && parse_duration(interval, &interval_ms, err) < 0)
        return cli_usage_error(args, "--interval: %s", err->text);
    if (interval_ms < 100)
        return cli_usage_error(args, "--interval must be at least 100ms");
    if (sample_take(&before, workspace, err) < 0)
        return error_code(err);

    for (uint64_t wait_ms = interval ? interval_ms : FIRST_INTERVAL_MS;; wait_ms = interval_ms) {
        CLEANUP(sample_done) struct sample now = { 0 };

        nanosleep(&(struct timespec){ (time_t)(wait_ms / 1000), (long)(wait_ms % 1000) * 1000000 },
                  NULL);
        if (sample_take(&now, workspace, err) < 0 || add_cpu_percent(&now, &before, err) < 0)
            return error_code(err);
        fputs(live ? CLEAR_SCREEN : "", stdout);
        int r = output_list(args, now.rows, columns, err);
        if (r < 0 || !live)
            return r;

        sample_done(&before);
        before = (struct sample){ take_ptr(now.rows), now.taken_us };
    }
}

const struct cli_command command_top = {
    .name = "top",
    .summary = "Show each instance's use of CPU, memory and disk",
    .description = "On a terminal the table is redrawn until Ctrl-C; elsewhere it is printed once. "
                   "100 in CPU% is one whole CPU.",
    .examples = "bulkhead top\n"
                "bulkhead top --workspace acme --json\n",
    .options =
        (const struct cli_option[]){
            { "workspace", 'w', "W", "Only this workspace's" },
            { "once", 0, NULL, "Print it once, also on a terminal" },
            { "interval", 0, "TIME", "Time between samples (default: 2s)" },
            CLI_OPTION_JSON,
            { 0 },
        },
    .run = top,
};
