/* `backup` and `restore`. The file is opened as the caller, who may be root; the work is done by
 * the archiver, as the daemon's account, or for one workspace by the daemon. */
#include "cli/backup/command.h"

#include "base/file.h"
#include "base/str.h"
#include "base/units.h"
#include "cli/account.h"
#include "cli/backup/archiver.h"
#include "cli/client.h"
#include "cli/output.h"
#include "cli/places.h"
#include "cli/relay.h"
#include "cli/remote.h"
#include "manager/core/settings.h"
#include "manager/core/store.h"
#include "runtime/userns.h"

#include <libgen.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define KEY_FILE_MAX_BYTES (4 * KIB)

#define WORKSPACE_OPTIONS                                                                    \
    { "workspace", 'w', "W", "Only this workspace, through the running daemon" },            \
    {                                                                                        \
        "key-file", 0, "PATH", "With --workspace: the backup's key, which is then not in it" \
    }

#define DIRECTORY_OPTIONS                                                                 \
    { "state-dir", 0, "PATH", "The daemon's state directory, if it is not the default" }, \
        { "data-dir", 0, "PATH", "Its data directory, if it has one apart" },             \
        ACCOUNT_OPTION("the directory's owner")

static int load_settings(const struct cli_args *args, struct settings *settings, struct error *err)
{
    const char *state_dir = cli_value(args, "state-dir");
    const char *data_dir = cli_value(args, "data-dir");
    const char *single_user = getenv("BULKHEAD_SINGLE_USER");

    bool exported = (!state_dir || setenv("BULKHEAD_STATE_DIR", state_dir, 1) == 0) &&
                    (!data_dir || setenv("BULKHEAD_DATA_DIR", data_dir, 1) == 0) &&
                    account_default_directories(err) == 0;
    if (settings_load_paths(settings, err) < 0)
        return error_code(err);
    if (!exported)
        return error_oom(err);
    if (!str_empty(single_user) && parse_bool(single_user, &settings->single_user, err) < 0)
        return error_wrap(err, "BULKHEAD_SINGLE_USER");
    return 0;
}

static int become_owner(const struct cli_args *args, const struct settings *settings,
                        bool restoring, struct error *err)
{
    char owner[32] = ACCOUNT_FOR_SERVE;
    struct account account;
    struct stat st;

    if (stat(settings->state_dir, &st) == 0 && st.st_uid != 0)
        snprintf(owner, sizeof(owner), "%u", st.st_uid);
    umask(S_IRWXG | S_IRWXO);
    if (account_choose(cli_value(args, "user"), owner, &account, err) < 0 ||
        (restoring && account_make_directories(&account, err) < 0))
        return error_code(err);
    return account_become(&account, err);
}

static int check_has_state(const char *state_dir, struct error *err)
{
    AUTO_FREE char *path = str_format("%s/" STORE_FILE, state_dir);

    if (!path || access(path, F_OK) == 0)
        return path ? 0 : error_oom(err);
    error_format(err, errno, true, "%s", path);
    return error_hint(err, "name the daemon's directory with --state-dir, or use sudo for the "
                           "system's");
}

/* Puts fds[i] at number 3 + i, open across exec. The last is only moved out of their way. */
static int arrange_fds(int *fds, size_t count, struct error *err)
{
    for (size_t i = 0; i < count; i++)
        if (fds[i] >= 0 && (fds[i] = fcntl(fds[i], F_DUPFD_CLOEXEC, ARCHIVER_FD_LOCK + 1)) < 0)
            return error_set(err, errno, "copy a file descriptor");
    for (size_t i = 0; i + 1 < count; i++)
        if (fds[i] >= 0 && dup2(fds[i], ARCHIVER_FD_ARCHIVE + (int)i) < 0)
            return error_set(err, errno, "copy a file descriptor");
    return 0;
}

/* Returns only on failure, and its process then exits. */
static int exec_archiver(const struct cli_args *args, int archive_fd, struct error *err)
{
    enum {
        ARCHIVE,
        STATE,
        DATA,
        LOCK,
        PROGRAM
    };
    const bool restoring = streq(args->command->name, "restore");
    CLEANUP(settings_done) struct settings settings = { 0 };
    int fds[] = {
        [ARCHIVE] = archive_fd, [LOCK] = -1, [PROGRAM] = places_open_program("archiver", err)
    };
    struct userns userns;

    if (fds[PROGRAM] < 0 || load_settings(args, &settings, err) < 0 ||
        (!restoring && check_has_state(settings.state_dir, err) < 0) ||
        become_owner(args, &settings, restoring, err) < 0 ||
        (fds[STATE] = places_open_private(settings.state_dir, "--state-dir", err)) < 0 ||
        (fds[DATA] = places_open_private(settings.data_dir, "--data-dir", err)) < 0 ||
        (restoring && (fds[LOCK] = places_lock(fds[STATE], settings.state_dir, err)) < 0) ||
        userns_choose_ids(settings.single_user, &userns, err) < 0 ||
        userns_enter(&userns, err) < 0 || arrange_fds(fds, ARRAY_LEN(fds), err) < 0)
        return error_code(err);

    const char *const argv[] = {
        "bulkhead-archiver",
        args->command->name,
        cli_flag(args, "no-images") ? ARCHIVER_NO_IMAGES : "",
        cli_flag(args, "replace") ? ARCHIVER_REPLACE : "",
        settings.single_user ? ARCHIVER_SINGLE_USER : "",
        NULL,
    };
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    fexecve(fds[PROGRAM], (char *const *)argv, environ);
    return error_set(err, errno, "start the archiver");
}

/* The daemon starts the archiver, and joins it to our stdin or stdout. */
static int ask_daemon(const char *workspace, enum archiver_mode mode, const char *key_file,
                      int archive_fd, struct error *err)
{
    const bool restoring = mode != ARCHIVER_SAVE;
    AUTO_JSON cJSON *body = cJSON_CreateObject();
    AUTO_WIPE char *key = NULL;

    if (key_file && file_read(AT_FDCWD, key_file, KEY_FILE_MAX_BYTES, &key, err) < 0)
        return error_code(err);
    if (!body || (key && !json_add_str(body, "key", str_trim(key))) ||
        (mode == ARCHIVER_RESTORE_VOLUMES && !json_add_bool(body, "only_volumes", true)))
        return error_oom(err);

    AUTO_CLOSE int fd = client_upgrade(
        client_path("/workspaces/%s/%s", workspace, restoring ? "restore" : "backup"),
        FRAME_PROTOCOL, body, err);
    if (fd < 0)
        return fd;
    AUTO_CLOSE int null_fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (dup2(restoring ? archive_fd : null_fd, STDIN_FILENO) < 0 ||
        (!restoring && dup2(archive_fd, STDOUT_FILENO) < 0))
        return error_set(err, errno, "copy a file descriptor");
    return relay_stdio(fd, err);
}

int backup_restore_volumes(const char *workspace, const char *key_file, int archive_fd,
                           struct error *err)
{
    return ask_daemon(workspace, ARCHIVER_RESTORE_VOLUMES, key_file, archive_fd, err);
}

/* Returns 0, or the exit status for options that do not go together. */
static int check_options(const struct cli_args *args)
{
    const bool one = cli_flag(args, "workspace");

    for (size_t i = 0; i < args->given_count; i++) {
        const char *name = args->given[i].option->name;

        if (one != (streq(name, "workspace") || streq(name, "key-file")))
            return cli_usage_error(args, "--%s %s --workspace", name,
                                   one ? "does not go with" : "needs");
    }
    return 0;
}

/* Returns an exit status; the child has said why if it is not 0. */
static int run_archiver(const struct cli_args *args, int archive_fd, struct error *err)
{
    int status = check_options(args);

    if (status != 0)
        return status;
    if (cli_flag(args, "workspace"))
        return ask_daemon(cli_value(args, "workspace"),
                          streq(args->command->name, "restore") ? ARCHIVER_RESTORE : ARCHIVER_SAVE,
                          cli_value(args, "key-file"), archive_fd, err);
    if (remote_is_set())
        return error_say(err, EPERM,
                         "a whole host's %s is for the operator, on the daemon's own machine; only "
                         "--workspace works through BULKHEAD_URL",
                         args->command->name);

    pid_t pid = fork();
    if (pid == 0) {
        exec_archiver(args, archive_fd, err);
        output_error("%s", err->text);
        _exit(CLI_EXIT_FAILED);
    }
    /* Ctrl-C ends the child, and we clean up after it. */
    signal(SIGINT, SIG_IGN);
    if (pid < 0 || waitpid(pid, &status, 0) < 0)
        return error_set(err, errno, "run the archiver");
    if (WIFSIGNALED(status))
        return error_say(err, EINTR, "the %s was cut off: %s", args->command->name,
                         strsignal(WTERMSIG(status)));
    return WEXITSTATUS(status) == 0 ? 0 : CLI_EXIT_FAILED;
}

static int publish(int fd, const char *temporary, char *path, struct error *err)
{
    if (fsync(fd) < 0 || rename(temporary, path) < 0)
        return error_set(err, errno, "write %s", path);

    AUTO_CLOSE int dir_fd = open(dirname(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return dir_fd >= 0 && fsync(dir_fd) < 0 ? error_set(err, errno, "write to %s", path) : 0;
}

static int backup(const struct cli_args *args, struct error *err)
{
    const char *name = args->operands[0];
    struct stat st;

    if (streq(name, "-") && isatty(STDOUT_FILENO))
        return cli_usage_error(args, "a backup is not for a terminal; name a file, or pipe it");
    if (streq(name, "-"))
        return run_archiver(args, STDOUT_FILENO, err);
    if (lstat(name, &st) == 0 && !S_ISREG(st.st_mode))
        return error_say(err, EINVAL, "%s is not a regular file; name one, or - for stdout", name);

    /* An earlier backup of that name is replaced only by a whole one. */
    AUTO_FREE char *path = strdup(name);
    AUTO_FREE char *temporary = str_format("%s.partial-XXXXXX", name);
    if (!path || !temporary)
        return error_oom(err);
    AUTO_CLOSE int fd = mkostemp(temporary, O_CLOEXEC);
    if (fd < 0)
        return error_set(err, errno, "create %s", name);

    int status = run_archiver(args, fd, err);
    if (status == 0)
        status = publish(fd, temporary, path, err);
    if (status != 0)
        unlink(temporary);
    return status;
}

const struct cli_command command_backup = {
    .name = "backup",
    .operands = "FILE",
    .summary = "Save the daemon's state, while it runs or not",
    .description =
        "Saves the database as of one instant, the keys, each instance's files, the volumes, the "
        "prepared packages and the images; - is stdout. Logs and settings are not saved. A file "
        "that a server writes meanwhile is named in a warning.\n\n"
        "The backup holds every secret and its key, so guard it. Run it as the daemon's account, "
        "or as root.\n\n"
        "With --workspace, the admin saves one tenant's instances, files, volumes, packages, "
        "secrets, "
        "tokens and grants, under a key of that backup's own.",
    .examples = "sudo bulkhead backup /var/backups/bulkhead.tar.zst\n"
                "bulkhead backup --no-images - | gpg -e -r ops > state.tar.zst.gpg\n"
                "bulkhead backup --workspace acme acme.tar.zst\n",
    .options =
        (const struct cli_option[]){
            { "no-images", 0, NULL, "Leave out the images; a restored daemon pulls them again" },
            WORKSPACE_OPTIONS,
            DIRECTORY_OPTIONS,
            { 0 },
        },
    .min_operands = 1,
    .max_operands = 1,
    .run = backup,
};

static int restore(const struct cli_args *args, struct error *err)
{
    const char *name = args->operands[0];

    if (streq(name, "-"))
        return run_archiver(args, STDIN_FILENO, err);
    AUTO_CLOSE int fd = open(name, O_RDONLY | O_CLOEXEC);
    return fd < 0 ? error_set(err, errno, "open %s", name) : run_archiver(args, fd, err);
}

const struct cli_command command_restore = {
    .name = "restore",
    .operands = "FILE",
    .summary = "Put a backup in place, for the next start",
    .description =
        "The daemon must be stopped; - is stdin. Nothing changes unless the whole backup "
        "can be read. The host, the account and its subordinate ids may differ from those "
        "that made it.\n\n"
        "With --workspace the daemon must run instead, and the workspace joins those that it has.",
    .examples = "sudo bulkhead restore --replace /var/backups/bulkhead.tar.zst\n"
                "bulkhead restore --workspace acme acme.tar.zst\n",
    .options =
        (const struct cli_option[]){
            { "replace", 0, NULL, "Move the state that is there aside, instead of refusing" },
            WORKSPACE_OPTIONS,
            DIRECTORY_OPTIONS,
            { 0 },
        },
    .min_operands = 1,
    .max_operands = 1,
    .run = restore,
};
