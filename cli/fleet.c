/* The operator's commands for a fleet. fleet_hold.c has the one that Nomad runs. */
#include "cli/fleet.h"

#include "base/buf.h"
#include "base/fd.h"
#include "base/str.h"
#include "base/units.h"
#include "cli/backup/command.h"
#include "cli/destroy.h"
#include "cli/output.h"
#include "cli/places.h"

#include <limits.h>
#include <poll.h>

enum {
    NAME_MAX_LENGTH = 63,
    MOVE_POLL_MS = 100,
};

int fleet_explain(struct error *err)
{
    if (err->code == ENOENT && strstr(err->text, "there is no route"))
        return error_say(err, EINVAL,
                         "this daemon is in no fleet; BULKHEAD_FLEET_DATABASE_URL puts it in one");
    return error_code(err);
}

static int get_status(cJSON **ret_status, struct error *err)
{
    return client_call("GET", client_path("/fleet"), NULL, ret_status, err) < 0 ? fleet_explain(err)
                                                                                : 0;
}

/* It goes into a certificate, a file's name and a job. */
static int check_name(const char *name, struct error *err)
{
    size_t len = strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789-");

    if (len == 0 || len > NAME_MAX_LENGTH || name[len] || *name == '-' || name[len - 1] == '-')
        return error_say(err, EINVAL,
                         "\"%.80s\" is no name for a host or a cell; use up to %d lower-case "
                         "letters, digits and inner dashes",
                         name, NAME_MAX_LENGTH);
    return 0;
}

static int fleet_init(const struct cli_args *args, struct error *err)
{
    AUTO_CLOSE int program = places_open_program("fleet-init", err);
    AUTO_STRV struct strv argv = { 0 };

    if (program < 0)
        return program;
    if (strv_add(&argv, "bulkhead-fleet-init") < 0 || strv_add(&argv, args->operands[0]) < 0)
        return error_oom(err);
    for (const struct cli_given *given = args->given; given < args->given + args->given_count;
         given++) {
        AUTO_STRV struct strv names = { 0 };

        if (strv_split(&names, given->value, ",") < 0)
            return error_oom(err);
        STRV_FOREACH(name, &names) {
            if (check_name(name, err) < 0)
                return error_code(err);
            if (strv_add(&argv, given->option->name) < 0 || strv_add(&argv, name) < 0)
                return error_oom(err);
        }
    }
    fexecve(program, argv.items, environ);
    return error_set(err, errno, "start fleet-init");
}

const struct cli_command command_fleet_init = {
    .name = "fleet init",
    .operands = "DIRECTORY",
    .summary = "Prepare a fleet's database, its cells' keys and its hosts' certificates",
    .description =
        "The database is that of BULKHEAD_FLEET_DATABASE_URL. The directory gets the fleet's "
        "authority, a certificate for each host, and a Nomad variable with each cell's key; keep "
        "it as you would the keys themselves.\n\n"
        "Run it again, with the same directory, to add hosts or cells, and after an upgrade.",
    .examples = "bulkhead fleet init fleet --host a,b,c --cell c1,c2,c3,c4,c5,c6\n"
                "bulkhead fleet init fleet --dedicated acme\n",
    .options =
        (const struct cli_option[]){
            { "host", 0, "NAME,...", "Make a certificate for each of these hosts" },
            { "cell", 0, "NAME,...", "Add these cells" },
            { "dedicated", 0, "NAME,...", "Add cells that get only what 'fleet move' puts there" },
            { 0 },
        },
    .min_operands = 1,
    .max_operands = 1,
    .run = fleet_init,
};

/* No deployments: once one has failed, for whichever cell, Nomad replaces none of its tasks. */
static const char job_head[] = "job \"bulkhead\" {\n"
                               "  type = \"service\"\n"
                               "\n"
                               "  update {\n"
                               "    max_parallel = 0\n"
                               "  }\n";

/* A task is never restarted where it is: only Nomad's servers know where the cell should be.
 * The key is read once, since a template that loses those servers for long kills its task. */
static const char job_group[] = "\n"
                                "  group \"%1$s\" {\n"
                                "    restart {\n"
                                "      attempts = 0\n"
                                "      mode     = \"fail\"\n"
                                "    }\n"
                                "    reschedule {\n"
                                "      delay          = \"5s\"\n"
                                "      delay_function = \"exponential\"\n"
                                "      max_delay      = \"1m\"\n"
                                "      unlimited      = true\n"
                                "    }\n"
                                "    migrate {\n"
                                "      health_check     = \"task_states\"\n"
                                "      min_healthy_time = \"1s\"\n"
                                "    }\n"
                                "\n"
                                "    task \"hold\" {\n"
                                "      driver       = \"raw_exec\"\n"
                                "      kill_timeout = \"30s\"\n"
                                "      config {\n"
                                "        command = %2$s\n"
                                "        args    = [\"fleet\", \"hold\", \"%1$s\"]\n"
                                "      }\n"
                                "      env {\n"
                                "        BULKHEAD_SOCKET = %3$s\n"
                                "      }\n"
                                "      template {\n"
                                "        data        = \"{{ with nomadVar "
                                "\\\"nomad/jobs/bulkhead/%1$s\\\" }}{{ .key }}{{ end }}\"\n"
                                "        destination = \"secrets/key\"\n"
                                "        perms       = \"600\"\n"
                                "        change_mode = \"noop\"\n"
                                "        once        = true\n"
                                "      }\n"
                                "      resources {\n"
                                "        cpu    = %4$ju\n"
                                "        memory = %5$ju\n"
                                "      }\n"
                                "    }\n"
                                "  }\n";

static int list_cells(const struct cli_args *args, struct strv *cells, struct error *err)
{
    AUTO_JSON cJSON *status = NULL;
    const cJSON *cell;

    for (char **name = args->operands; *name; name++) {
        if (strv_contains(cells, *name))
            return error_say(err, EINVAL, "cell %.80s is named twice", *name);
        if (strv_add(cells, *name) < 0)
            return error_oom(err);
    }
    if (cells->len == 0 && get_status(&status, err) < 0)
        return error_hint(err, "or name the cells");
    cJSON_ArrayForEach(cell, json_get(status, "cells"))
        if (strv_add(cells, json_get_str(cell, "name") ?: "") < 0)
            return error_oom(err);
    if (cells->len == 0)
        return error_say(err, ENOENT,
                         "the fleet has no cell; `bulkhead fleet init --cell` adds some");
    STRV_FOREACH(name, cells)
        if (check_name(name, err) < 0)
            return error_code(err);
    return 0;
}

static int fleet_job(const struct cli_args *args, struct error *err)
{
    const char *socket = cli_value(args, "socket") ?: PLACES_SYSTEM_SOCKET;
    AUTO_BUF struct buf quoted_program = { 0 }, quoted_socket = { 0 };
    AUTO_STRV struct strv cells = { 0 };
    char program[PATH_MAX];
    uint64_t mhz, bytes;

    if (parse_uint(cli_value(args, "cpu") ?: "100", 1, UINT32_MAX, &mhz, err) < 0)
        return error_wrap(err, "--cpu");
    if (parse_bytes(cli_value(args, "memory") ?: "256m", &bytes, err) < 0)
        return error_wrap(err, "--memory");
    if (list_cells(args, &cells, err) < 0)
        return error_code(err);
    if (!realpath("/proc/self/exe", program))
        return error_set(err, errno, "find this program");
    buf_add_json(&quoted_program, program, strlen(program));
    buf_add_json(&quoted_socket, socket, strlen(socket));

    fputs(job_head, stdout);
    STRV_FOREACH(cell, &cells)
        printf(job_group, cell, buf_str(&quoted_program), buf_str(&quoted_socket), (uintmax_t)mhz,
               (uintmax_t)MAX(bytes / MIB, 64));
    puts("}");
    return 0;
}

const struct cli_command command_fleet_job = {
    .name = "fleet job",
    .operands = "[CELL...]",
    .summary = "Print the Nomad job that holds the cells",
    .description = "It has a group for each cell, by default for all. Nomad places a group by what "
                   "it reserves, so reserve what a cell's servers need. Add constraints to the "
                   "group of a cell that needs a certain kind of host.",
    .examples = "bulkhead fleet job --memory 8g | nomad job run -\n",
    .options =
        (const struct cli_option[]){
            { "cpu", 0, "MHZ", "What each cell reserves; by default 100" },
            { "memory", 0, "SIZE", "The same; by default 256m" },
            { "socket", 0, "PATH", "The daemon's socket on each host; by default the service's" },
            { 0 },
        },
    .max_operands = CLI_UNLIMITED,
    .run = fleet_job,
};

static int fleet_ls(const struct cli_args *args, struct error *err)
{
    static const struct output_column hosts[] = {
        { "HOST", "name" },
        { "STATE", "state", OUTPUT_STATE },
        { "ADDRESS", "address" },
        { "RELEASE", "release" },
        { "CELLS", "cells" },
        { "WORKSPACES", "workspaces" },
        { "INSTANCES", "instances" },
        { "RUNNING", "running" },
        { "CAPACITY", "capacity" },
        { "LAST SEEN", "last_seen", OUTPUT_AGE },
        { 0 },
    };
    static const struct output_column cells[] = {
        { "CELL", "name" },
        { "STATE", "state" },
        { "HOST", "host" },
        { "EPOCH", "epoch" },
        { "WORKSPACES", "workspaces" },
        { "INSTANCES", "instances" },
        { 0 },
    };
    static const struct output_column workspaces[] = {
        { "WORKSPACE", "id" }, { "CELL", "cell" },   { "HOST", "host" },
        { "WAITS", "waits" },  { "WHY", "trouble" }, { 0 },
    };
    AUTO_JSON cJSON *status = NULL;

    if (get_status(&status, err) < 0)
        return error_code(err);
    if (cli_flag(args, "json"))
        return output_json(status, err);

    cJSON *shown = json_get(status, "workspaces");
    for (cJSON *row = cJSON_GetArrayItem(shown, 0), *next; row && !cli_flag(args, "all");
         row = next) {
        next = row->next;
        if (!json_get(row, "waits"))
            cJSON_Delete(cJSON_DetachItemViaPointer(shown, row));
    }
    if (output_table(json_get(status, "hosts"), hosts, err) < 0 || putchar('\n') < 0 ||
        output_table(json_get(status, "cells"), cells, err) < 0)
        return error_code(err);
    if (cJSON_GetArraySize(shown) == 0)
        return 0;
    putchar('\n');
    return output_table(shown, workspaces, err);
}

const struct cli_command command_fleet_ls = {
    .name = "fleet ls",
    .summary = "List the hosts, the cells, and the workspaces that wait",
    .examples = "bulkhead fleet ls\n",
    .options =
        (const struct cli_option[]){
            { "all", 'a', NULL, "List every workspace" },
            CLI_OPTION_JSON,
            { 0 },
        },
    .run = fleet_ls,
};

/* Gives one of the status's workspaces. */
static int find_workspace(const char *id, cJSON **ret_row, struct error *err)
{
    AUTO_JSON cJSON *status = NULL;
    cJSON *row;

    if (get_status(&status, err) < 0)
        return error_code(err);
    cJSON_ArrayForEach(row, json_get(status, "workspaces")) {
        if (streq(json_get_str(row, "id"), id)) {
            *ret_row = cJSON_DetachItemViaPointer(json_get(status, "workspaces"), row);
            return 0;
        }
    }
    return error_say(err, ENOENT, "there is no workspace %s; `bulkhead workspace ls` lists them",
                     id);
}

static int fleet_move(const struct cli_args *args, struct error *err)
{
    const char *id = args->operands[0], *cell = args->operands[1];
    AUTO_JSON cJSON *body = cJSON_CreateObject();

    if (!json_add_str(body, "cell", cell))
        return error_oom(err);
    if (client_call("PUT", client_path("/fleet/moves/%s", id), body, NULL, err) < 0)
        return fleet_explain(err);
    for (;; poll(NULL, 0, MOVE_POLL_MS)) {
        AUTO_JSON cJSON *row = NULL;

        if (find_workspace(id, &row, err) < 0)
            return error_hint(err, "the move may go on, as `bulkhead fleet ls` shows");
        if (streq(json_get_str(row, "bound_for"), cell))
            continue;
        if (!streq(json_get_str(row, "cell"), cell))
            return error_say(err, EBUSY, "workspace %s stays in cell %s: %s", id,
                             json_get_str(row, "cell") ?: "?",
                             json_get_str(row, "trouble") ?: "the move was called off");
        output_line(stderr, "Workspace %s is in cell %s, on host %s.", id, cell,
                    json_get_str(row, "host") ?: "?");
        return 0;
    }
}

const struct cli_command command_fleet_move = {
    .name = "fleet move",
    .operands = "WORKSPACE CELL",
    .summary = "Put a workspace in another cell",
    .description = "If another host holds that cell, the workspace moves there with its files and "
                   "sessions, and its requests wait meanwhile. A move that fails leaves it where "
                   "it was. Naming its own cell calls a move off.",
    .examples = "bulkhead fleet move acme c2\n",
    .min_operands = 2,
    .max_operands = 2,
    .run = fleet_move,
};

static int fleet_recover(const struct cli_args *args, struct error *err)
{
    const char *id = args->operands[0], *file = cli_value(args, "from");
    AUTO_JSON cJSON *row = NULL;

    if (!file == !cli_flag(args, "give-up"))
        return cli_usage_error(args, "give either --from or --give-up");
    if (find_workspace(id, &row, err) < 0)
        return error_code(err);
    if (!json_get(row, "volumes_host"))
        return error_say(err, EINVAL, "workspace %s waits for no host's volumes", id);

    AUTO_CLOSE int fd = file ? open(file, O_RDONLY | O_CLOEXEC) : -1;
    if (file && fd < 0)
        return error_set(err, errno, "open %s", file);

    AUTO_FREE char *what = str_format("the volumes that workspace %s has on host %s", id,
                                      json_get_str(row, "volumes_host"));
    int r = what ? destroy_confirm(args, DESTROY_ASK, what, err) : error_oom(err);
    if (r <= 0)
        return r;
    if (file && (r = backup_restore_volumes(id, cli_value(args, "key-file"), fd, err)) != 0)
        return r;
    if (client_call("POST", client_path("/workspaces/%s/recover", id), NULL, NULL, err) < 0)
        return error_code(err);
    output_line(stderr, "Workspace %s goes on with %s.", id,
                file ? "the backup's volumes" : "empty volumes");
    return 0;
}

const struct cli_command command_fleet_recover = {
    .name = "fleet recover",
    .operands = "WORKSPACE",
    .summary = "Stop waiting for the volumes on a host that is gone for good",
    .description = "The instances that waited start, those with host mounts too. Make sure first "
                   "that the host no longer runs them. If it ever comes back, it sets its volumes "
                   "aside.\n\n"
                   "Only the volumes are taken from a backup, and one that it lacks starts empty. "
                   "A dry run does not read the backup.",
    .examples = "bulkhead fleet recover acme --from acme.tar.zst\n"
                "bulkhead fleet recover acme --give-up\n",
    .options =
        (const struct cli_option[]){
            { "from", 0, "FILE", "Take the volumes from this backup of the workspace" },
            { "key-file", 0, "PATH", "The backup's key, if it was kept apart" },
            { "give-up", 0, NULL, "Go on with empty volumes" },
            DESTROY_OPTIONS,
            { 0 },
        },
    .min_operands = 1,
    .max_operands = 1,
    .run = fleet_recover,
};
