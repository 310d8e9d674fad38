#include "base/clock.h"
#include "base/str.h"
#include "cli/daemon.h"
#include "cli/sockets.h"

#include <ctype.h>
#include <stdio.h>
#include <unistd.h>

#define SETTINGS_MAX 160
#define PREDECESSOR_WAIT_MS 1000

static const struct cli_option own_options[] = {
    { "listen", 'l', "HOST:PORT", "Short for --server-host and --server-port" },
    ACCOUNT_OPTION(ACCOUNT_FOR_SERVE),
};

/* The own options, then one for each row of settings_table. */
static struct cli_option options[ARRAY_LEN(own_options) + SETTINGS_MAX + 1];

static const char *placeholder(const struct setting *setting)
{
    static const char *const by_kind[] = {
        [SETTING_TEXT] = "TEXT",     [SETTING_SECRET] = "SECRET", [SETTING_URL] = "URL",
        [SETTING_PATH] = "PATH",     [SETTING_EGRESS] = "POLICY", [SETTING_RANGES] = "CIDR,...",
        [SETTING_LIST] = "LIST",     [SETTING_PATHS] = "DIR,...", [SETTING_BOOL] = "true|false",
        [SETTING_COUNT] = "N",       [SETTING_BYTES] = "SIZE",    [SETTING_CPUS] = "CPUS",
        [SETTING_DURATION] = "TIME",
    };

    return setting->choices ? setting->choices : by_kind[setting->kind];
}

/* SERVER_PORT becomes --server-port, and BULKHEAD_STATE_DIR --state-dir. */
static const struct cli_option *make_options(void)
{
    static struct {
        char name[48];
        char help[256];
    } texts[SETTINGS_MAX];

    if (options[0].name)
        return options;
    memcpy(options, own_options, sizeof(own_options));
    for (size_t i = 0; i < MIN(settings_count, SETTINGS_MAX); i++) {
        const struct setting *setting = &settings_table[i];
        char *name = texts[i].name;

        str_copy(name, sizeof(texts[i].name),
                 str_after(setting->name, "BULKHEAD_") ?: setting->name);
        for (char *at = name; *at; at++)
            *at = (char)(*at == '_' ? '-' : tolower(*at));
        snprintf(texts[i].help, sizeof(texts[i].help), "%s (%s%s%s)", setting->help, setting->name,
                 setting->fallback ? "=" : "", setting->fallback ?: "");
        options[ARRAY_LEN(own_options) + i] =
            (struct cli_option){ name, 0, placeholder(setting), texts[i].help };
    }
    return options;
}

static int export_flags(const struct cli_args *args, struct error *err)
{
    for (const struct cli_given *given = args->given; given < args->given + args->given_count;
         given++) {
        size_t index = (size_t)(given->option - options);

        if (streq(given->option->name, "listen") && sockets_export_address(given->value, err) < 0)
            return error_code(err);
        if (index < ARRAY_LEN(own_options))
            continue;

        const struct setting *setting = &settings_table[index - ARRAY_LEN(own_options)];
        if (setenv(setting->name, given->value, 1) < 0)
            return error_oom(err);
        /* Every account can read our command line, for as long as we run. */
        if (setting->kind == SETTING_SECRET)
            memset((char *)given->value, '*', strlen(given->value));
    }
    return 0;
}

/* The children of a daemon that was killed hold its lock and its sockets a moment longer. */
static int insist(int (*step)(struct daemon *, struct error *), struct daemon *daemon,
                  struct error *err)
{
    const uint64_t deadline_ms = clock_now_ms() + PREDECESSOR_WAIT_MS;

    for (;;) {
        int r = step(daemon, err);
        if ((r != -EBUSY && r != -EADDRINUSE) || clock_now_ms() >= deadline_ms)
            return r;
        usleep(20 * 1000);
    }
}

static int serve(const struct cli_args *args, struct error *err)
{
    CLEANUP(daemon_done) struct daemon daemon = DAEMON_INIT;
    struct account account;

    if (export_flags(args, err) < 0 ||
        account_choose(cli_value(args, "user"), ACCOUNT_FOR_SERVE, &account, err) < 0 ||
        account_make_directories(&account, err) < 0 ||
        daemon_leave_root(&daemon, &account, err) < 0 || insist(daemon_prepare, &daemon, err) < 0)
        return error_code(err);

    int status = insist(daemon_listen_tcp, &daemon, err);
    if (status == 0)
        status = daemon_run(&daemon, err);
    daemon_unlink_socket(&daemon);
    return status;
}

const struct cli_command command_serve = {
    .name = "serve",
    .summary = "Run the daemon, for many servers and tenants",
    .description =
        "Serves the API and each instance's URL until SIGTERM or SIGINT, then stops the servers "
        "gracefully. SIGHUP replaces the manager; servers and their sessions go on.\n\n"
        "Each setting is an environment variable, shown with its default, and also a flag, which "
        "wins. Give secrets as variables. The account needs subordinate ids and a delegated "
        "cgroup; 'bulkhead doctor' checks both.",
    .examples = "bulkhead serve\n"
                "bulkhead serve --listen 127.0.0.1:9000 --limits best-effort\n",
    .make_options = make_options,
    .run = serve,
};
