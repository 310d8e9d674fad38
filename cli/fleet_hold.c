/* A cell's task. It claims the cell once, as it starts, and from then on only asks: a task that
 * outlives its place must not take the cell back. */
#include "base/buf.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/str.h"
#include "cli/client.h"
#include "cli/connection.h"
#include "cli/fleet.h"
#include "cli/output.h"

#include <signal.h>

enum {
    KEY_MAX_BYTES = 4096,
    ASK_EVERY_MS = 1000,
    ASK_AGAIN_MS = 100,
    DAEMON_AWAY_MS = 30000, /* long enough for an upgrade */
};

struct hold {
    const char *cell;
    cJSON *claim;
    char epoch[32]; /* "" until the cell is ours */
    char *said;
    bool stopping;
};

static void hold_done(struct hold *hold)
{
    cJSON_Delete(hold->claim);
    free(hold->said);
}

static void say(struct hold *hold, const char *text)
{
    if (!streq(text, hold->said) && str_set(&hold->said, text) == 0)
        output_line(stderr, "%s", text);
}

static int make_claim(const struct cli_args *args, struct hold *hold, struct error *err)
{
    const char *secrets = getenv("NOMAD_SECRETS_DIR"), *given = cli_value(args, "key-file");
    AUTO_FREE char *path = given ? strdup(given) : str_format("%s/key", secrets ?: "");
    AUTO_FREE char *job = str_format("%s/%s", getenv("NOMAD_NAMESPACE") ?: "default",
                                     getenv("NOMAD_JOB_ID") ?: "none");
    AUTO_WIPE char *key = NULL;

    if (!given && !secrets)
        return error_say(err, EINVAL, "outside Nomad, name the cell's key with --key-file");
    if (!path || !job)
        return error_oom(err);
    if (file_read(AT_FDCWD, path, KEY_MAX_BYTES, &key, err) < 0)
        return error_code(err);

    AUTO_JSON cJSON *variable = cJSON_Parse(key); /* as `fleet init` writes it */
    const char *text = json_get_str(json_get(variable, "Items"), "key") ?: str_trim(key);
    hold->claim = cJSON_CreateObject();
    return json_add_str(hold->claim, "key", text) && json_add_str(hold->claim, "job", job)
               ? 0
               : error_oom(err);
}

static int claim(struct hold *hold, struct error *err)
{
    AUTO_JSON cJSON *reply = NULL;

    if (client_call("PUT", client_path("/fleet/cells/%s", hold->cell), hold->claim, &reply, err) <
        0)
        return fleet_explain(err);
    snprintf(hold->epoch, sizeof hold->epoch, "%ju", (uintmax_t)json_get_u64(reply, "epoch", 0));
    return 0;
}

/* Returns 1 if the task is to stay. */
static int tend(struct hold *hold, struct error *err)
{
    struct client_path path = client_path("/fleet/cells/%s", hold->cell);
    AUTO_JSON cJSON *reply = NULL;
    AUTO_BUF struct buf text = { 0 };
    const cJSON *row;

    client_path_query(&path, "epoch", hold->epoch);
    if (client_call("GET", path, NULL, &reply, err) < 0)
        return fleet_explain(err);
    cJSON_ArrayForEach(row, json_get(reply, "refused"))
        return error_say(err, ENOSPC, "workspace %s stays where it was: %s",
                         json_get_str(row, "workspace_id") ?: "?",
                         json_get_str(row, "trouble") ?: "?");

    const cJSON *waits = json_get(reply, hold->stopping ? "anchored" : "coming");
    buf_addf(&text, "%s cell %s at epoch %s", hold->stopping ? "Leaving" : "Holding", hold->cell,
             hold->epoch);
    cJSON_ArrayForEach(row, waits)
        if (json_get(row, "trouble"))
            buf_addf(&text, "; workspace %s waits: %s", json_get_str(row, "workspace_id") ?: "?",
                     json_get_str(row, "trouble") ?: "?");
    say(hold, buf_str(&text));
    return !hold->stopping || cJSON_GetArraySize(waits) > 0;
}

static int fleet_hold(const struct cli_args *args, struct error *err)
{
    CLEANUP(hold_done) struct hold hold = { .cell = args->operands[0] };
    uint64_t answered_ms = clock_now_ms();
    struct error ignored;
    sigset_t stops;

    sigemptyset(&stops);
    sigaddset(&stops, SIGINT);
    sigaddset(&stops, SIGTERM);
    sigprocmask(SIG_BLOCK, &stops, NULL);
    if (make_claim(args, &hold, err) < 0)
        return error_code(err);

    for (;;) {
        int r = *hold.epoch ? 0 : claim(&hold, err);

        if (r == 0)
            r = tend(&hold, err);
        if (r <= 0 && hold.stopping)
            return 0;
        const bool daemon_away = r < 0 && connection_probe(&ignored) < 0;
        if (!daemon_away)
            answered_ms = clock_now_ms();
        /* A refusal is for Nomad to hear of. The daemon and Postgres are waited for. */
        if (daemon_away ? clock_now_ms() - answered_ms > DAEMON_AWAY_MS
                        : r == -EEXIST || r == -EINVAL || r == -ENOSPC || r == -EACCES ||
                              (r == -ENOENT && str_after(err->text, "there is no cell")))
            return r;
        if (r < 0)
            say(&hold, err->text);

        const long pause_ms = r < 0 ? ASK_AGAIN_MS : ASK_EVERY_MS;
        if (sigtimedwait(&stops, NULL,
                         &(struct timespec){ pause_ms / 1000, pause_ms % 1000 * 1000000 }) > 0)
            hold.stopping = true;
        if (hold.stopping && !*hold.epoch)
            return 0;
    }
}

const struct cli_command command_fleet_hold = {
    .name = "fleet hold",
    .operands = "CELL",
    .summary = "Have this host serve a cell; Nomad runs this",
    .description = "The cell's workspaces come to this host, and stay until a task for the cell "
                   "starts on another. The command fails if that has happened, or if the "
                   "workspaces do not fit here. When it is told to stop, it names any host mount "
                   "that cannot move, and waits.",
    .examples = "bulkhead fleet hold c1 --key-file fleet/cell-c1.nv.json\n",
    .options =
        (const struct cli_option[]){
            { "key-file", 0, "PATH", "The cell's key; by default the one that the job renders" },
            { 0 },
        },
    .min_operands = 1,
    .max_operands = 1,
    .local = true,
    .run = fleet_hold,
};
