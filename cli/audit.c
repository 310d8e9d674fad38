#include "base/buf.h"
#include "base/json.h"
#include "base/str.h"
#include "base/units.h"
#include "cli/audit_summary.h"
#include "cli/client.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/scope.h"

#include <inttypes.h>

#define TYPES "call, change, connection, secret or lost"
#define OUTCOMES "ok, error, denied, cancelled, failed, unknown or allowed"

enum {
    RECORD_VERSION = 1
};

static const char *field(const cJSON *record, const char *key)
{
    const char *value = json_get_str(record, key);
    return value ? value : "-";
}

static const char *who(const cJSON *record)
{
    return json_get_str(record, "user") ?: field(record, "token");
}

static void describe_change(const cJSON *record, struct buf *line)
{
    buf_addf(line, "%s  %s", who(record), field(record, "action"));
    if (json_get(record, "object"))
        buf_addf(line, "  %s", field(record, "object"));
    if (json_get(record, "revision"))
        buf_addf(line, "  revision %" PRIu64, json_get_u64(record, "revision", 0));
}

static void describe_call(const cJSON *record, struct buf *line)
{
    buf_addf(line, "%s  %s", who(record), field(record, "method"));
    if (json_get(record, "tool"))
        buf_addf(line, " %s", field(record, "tool"));
    buf_addf(line, "  %.1f ms", (double)json_get_u64(record, "duration_us", 0) / 1000);
    if (json_get(record, "message"))
        buf_addf(line, ": %s", field(record, "message"));
}

static void describe_connection(const cJSON *record, struct buf *line)
{
    const char *host = json_get_str(record, "host"), *address = json_get_str(record, "address");

    buf_addf(line, "connect %s", host ? host : field(record, "address"));
    if (host && address)
        buf_addf(line, " (%s)", address);
    if (json_get(record, "port"))
        buf_addf(line, " port %" PRIu64, json_get_u64(record, "port", 0));
    if (json_get_bool(record, "install"))
        buf_addf(line, ", for the install");
    if (json_get(record, "reason"))
        buf_addf(line, ": %s", field(record, "reason"));
}

static void describe_use(const cJSON *record, struct buf *line)
{
    buf_addf(line, "secret %s  %s %s:%" PRIu64 "%s", field(record, "secret"),
             field(record, "method"), field(record, "host"), json_get_u64(record, "port", 0),
             json_get_str(record, "path") ?: "");
    if (json_get(record, "status"))
        buf_addf(line, "  %" PRIu64, json_get_u64(record, "status", 0));
}

static void describe(const cJSON *record, struct buf *line)
{
    const char *type = field(record, "type");

    buf_addf(line, "%s  ", field(record, "time"));
    if (streq(type, "lost")) {
        buf_addf(line, "%" PRIu64 " records were lost", json_get_u64(record, "records", 0));
        return;
    }
    buf_addf(line, "%-9s  %s/%s  ", field(record, "outcome"), field(record, "workspace"),
             field(record, "instance"));
    if (streq(type, "connection"))
        describe_connection(record, line);
    else if (streq(type, "change"))
        describe_change(record, line);
    else if (streq(type, "secret"))
        describe_use(record, line);
    else
        describe_call(record, line);
}

static void print_text(const cJSON *record)
{
    AUTO_BUF struct buf line = { 0 };
    AUTO_BUF struct buf safe = { 0 };

    describe(record, &line);
    buf_add_printable(&safe, buf_str(&line), line.len);
    puts(buf_str(&safe));
}

struct printer {
    enum {
        AS_TEXT,
        AS_ARRAY,
        AS_LINES,
        AS_SUMMARY
    } form;
    size_t count;
    struct summary *summary;
};

static int print_record(char *text, size_t length, void *context, struct error *err)
{
    struct printer *printer = context;
    /* Not the strict parser: a record may quote a client's JSON, repeated keys and all. */
    AUTO_JSON cJSON *record = cJSON_ParseWithLength(text, length);

    if (json_get_u64(record, "v", 0) > RECORD_VERSION)
        return error_say(err, EPROTO, "the audit log has a record from a newer Bulkhead; upgrade");
    if (printer->form == AS_SUMMARY)
        return summary_add(printer->summary, record, err);
    if (printer->form == AS_ARRAY)
        printf("%s%s", printer->count++ ? ",\n" : "[\n", text);
    else if (printer->form == AS_LINES)
        puts(text);
    else
        print_text(record);
    return ferror(stdout) ? error_set(err, errno, "write the records") : 0;
}

/* A deleted instance's records are still there, under its id. */
static int add_instance(const struct cli_args *args, struct client_path *path, struct error *err)
{
    AUTO_JSON cJSON *instance = NULL;
    int r = client_find_operand(args, &instance, err);
    if (r < 0 && r != -ENOENT)
        return r;
    if (!instance)
        output_warning("there is no instance '%s', so it is taken for the id of a deleted one",
                       args->operands[0]);
    client_path_query(path, "instance",
                      instance ? json_get_str(instance, "instance_id") : args->operands[0]);
    return 0;
}

/* A mistyped filter would look like a clean log. */
static bool is_one_of(const char *value, const char *const *words)
{
    for (; value && *words; words++)
        if (streq(value, *words))
            return true;
    return !value;
}

static int audit(const struct cli_args *args, struct error *err)
{
    static const char *const passed[] = {
        "workspace", "type", "token", "user", "method", "tool", "outcome", "since", "until", "tail",
    };
    static const char *const types[] = { "call", "change", "connection", "secret", "lost", NULL };
    static const char *const outcomes[] = {
        "ok", "error", "denied", "cancelled", "failed", "unknown", "allowed", NULL,
    };
    static const char *const groupings[] = { "instance", "tool", "person", NULL };
    CLEANUP(summary_done) struct summary summary = { cli_value(args, "by") ?: "instance" };
    bool summing = cli_flag(args, "summary") || cli_value(args, "by");
    const char *since = cli_value(args, "since"), *until = cli_value(args, "until"),
               *tail = cli_value(args, "tail");
    bool follow = cli_flag(args, "follow");
    struct client_path path = client_path("/audit");
    uint64_t number;

    if (!is_one_of(cli_value(args, "type"), types))
        return cli_usage_error(args, "--type must be " TYPES);
    if (!is_one_of(cli_value(args, "outcome"), outcomes))
        return cli_usage_error(args, "--outcome must be " OUTCOMES);
    if (!is_one_of(summary.by, groupings))
        return cli_usage_error(args, "--by must be " SUMMARY_GROUPINGS);
    if (summing && (follow || cli_value(args, "type")))
        return cli_usage_error(args,
                               "--summary counts past calls, so it takes no --follow or --type");
    if (since && parse_time(since, 0, false, &number, err) < 0)
        return cli_usage_error(args, "--since: %s", err->text);
    if (until && parse_time(until, 0, true, &number, err) < 0)
        return cli_usage_error(args, "--until: %s", err->text);
    if (tail && parse_uint(tail, 0, INT32_MAX, &number, err) < 0)
        return cli_usage_error(args, "--tail: %s", err->text);
    if (args->operand_count > 0 && add_instance(args, &path, err) < 0)
        return error_code(err);
    scope_check_known(cli_value(args, "workspace"));
    for (size_t i = 0; i < ARRAY_LEN(passed); i++)
        client_path_query(&path, passed[i], cli_value(args, passed[i]));
    client_path_query(&path, "follow", follow ? "1" : NULL);
    client_path_query(&path, "type", summing ? "call" : NULL);

    struct printer printer = { summing ? AS_SUMMARY : AS_TEXT, .summary = &summary };
    if (!summing && cli_flag(args, "json"))
        printer.form = follow ? AS_LINES : AS_ARRAY;
    if (follow)
        setlinebuf(stdout);
    if (client_stream("GET", path, NULL, print_record, &printer, err) < 0)
        return error_code(err);
    if (printer.form == AS_ARRAY)
        puts(printer.count ? "\n]" : "[]");
    return summing ? summary_print(&summary, args, err) : 0;
}

const struct cli_command command_audit = {
    .name = "audit",
    .operands = "[INSTANCE]",
    .summary = "Show who called and changed what, and where servers connected",
    .description = "Arguments and results are recorded only under BULKHEAD_AUDIT=full, and shown "
                   "only by --json. With --follow, --json prints one object a line.",
    .examples = "bulkhead audit --since 1h notes\n"
                "bulkhead audit --outcome denied --workspace acme\n"
                "bulkhead audit --summary --by tool --since 7d\n"
                "bulkhead audit -f --tail 0 --type connection\n",
    .options =
        (const struct cli_option[]){
            { "follow", 'f', NULL, "Go on printing new records" },
            { "tail", 'n', "N", "Start with the last N records" },
            { "since", 0, "TIME", "Only records from then on: 15m, 7d, 2026-03-02 (UTC)" },
            { "until", 0, "TIME", "Only records before then; a date alone includes that day" },
            { "summary", 0, NULL, "Count the calls, with their errors and latency" },
            { "by", 0, "WHAT", "Group the summary by " SUMMARY_GROUPINGS },
            { "user", 0, "NAME", "Only what this person did" },
            { "type", 0, "TYPE", TYPES },
            { "token", 0, "NAME", "Only the calls made with this token" },
            { "method", 0, "METHOD", "Only this JSON-RPC method" },
            { "tool", 0, "TOOL", "Only the calls of this tool" },
            { "outcome", 0, "OUTCOME", OUTCOMES },
            CLI_OPTION_WORKSPACE,
            CLI_OPTION_JSON,
            { 0 },
        },
    .max_operands = 1,
    .run = audit,
};
