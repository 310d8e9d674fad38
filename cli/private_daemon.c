#include "cli/private_daemon.h"

#include "base/file.h"
#include "base/random.h"
#include "base/str.h"
#include "cli/client.h"
#include "cli/connection.h"
#include "cli/daemon.h"
#include "cli/output.h"
#include "cli/places.h"
#include "cli/remote.h"

#include <signal.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define RUNS_DIR "runs"
#define RUN_NAME_DIGITS 12

static const int stop_signals[] = { SIGINT, SIGTERM, SIGHUP, SIGPIPE };

/* Static, since a signal handler and atexit() need it. */
static volatile sig_atomic_t launcher_pid, signals_seen, serving;
static pid_t owner_pid;
static int failure_fd = -1; /* the launcher's struct error arrives here */
static char state_dir[PATH_MAX];
static char socket_path[PATH_MAX];

const char *private_daemon_socket(void)
{
    return socket_path;
}

/* A shell or a client's configuration sets these for the server or for the system's daemon. */
static int set_environment(const struct private_daemon_config *config, const char *data_dir,
                           struct error *err)
{
    static const char *const foreign[] = {
        "REDIS_",
        "DATABASE_URL",
        "POSTGRES_",
        "SECRET_MANAGER_",
        "CONTAINER_",
        "MAX_CONTAINERS",
        "BULKHEAD_HOST_MOUNTS",
        "BULKHEAD_FLEET_",
    };
    const char *const ours[][2] = {
        { "BULKHEAD_SINGLE_USER", "true" },
        { "BULKHEAD_TEMPORARY_STATE", "true" },
        { "BULKHEAD_DATA_DIR", data_dir },
        { "BULKHEAD_STATE_DIR", state_dir },
        { "BULKHEAD_SOCKET", socket_path },
        { "BULKHEAD_LIMITS", "best-effort" },
        { "WARM_POOL_SIZE", "0" },
        { "LOG_FORMAT", "text" },
        { "LOG_LEVEL", config->verbose ? "debug" : "error" },
    };

    for (size_t i = 0; i < settings_count; i++)
        for (size_t j = 0; j < ARRAY_LEN(foreign); j++)
            if (str_after(settings_table[i].name, foreign[j]))
                unsetenv(settings_table[i].name);
    if (!config->listen) {
        unsetenv("SERVER_HOST");
        unsetenv("SERVER_PORT");
    }
    for (size_t i = 0; i < ARRAY_LEN(ours); i++)
        if (setenv(ours[i][0], ours[i][1], 1) < 0)
            return error_oom(err);
    return setenv("SHUTDOWN_TIMEOUT", "5s", 0) < 0 ? error_oom(err) : 0;
}

static void remove_state(void)
{
    char *slash = strrchr(state_dir, '/');
    struct error err = { 0 };

    if (!slash)
        return;
    *slash = '\0';
    AUTO_CLOSE int runs_fd = open(state_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (runs_fd >= 0 && tree_remove(runs_fd, slash + 1, &err) < 0)
        log_debug("%s", err.text);
    state_dir[0] = '\0';
}

/* Removes the state of runs that were killed, which is any whose lock is free. */
static void sweep(int runs_fd)
{
    AUTO_CLOSEDIR DIR *runs = fd_opendir(runs_fd);
    struct error err = { 0 };

    for (const struct dirent *entry; runs && (entry = dir_next(runs));) {
        AUTO_CLOSE int fd = openat(runs_fd, entry->d_name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
        AUTO_CLOSE int lock_fd = fd < 0 ? -1 : places_lock(fd, entry->d_name, &err);

        if (lock_fd >= 0 && tree_remove(runs_fd, entry->d_name, &err) < 0)
            log_debug("%s", err.text);
    }
}

static int prepare(struct daemon *daemon, const struct private_daemon_config *config,
                   struct error *err)
{
    AUTO_FREE char *named = places_user_data();
    if (!named)
        return error_oom(err);
    AUTO_CLOSE int data_fd = places_open_private(named, "BULKHEAD_DATA_DIR", err);
    AUTO_CLOSE int runs_fd = data_fd < 0 ? data_fd : dir_make(data_fd, RUNS_DIR, S_IRWXU, err);
    if (runs_fd < 0)
        return runs_fd;

    /* Held until the new directory has its own lock, or another run would sweep it. */
    AUTO_FREE char *data_dir = realpath(named, NULL);
    if (!data_dir || flock(runs_fd, LOCK_EX) < 0)
        return error_set(err, errno, "lock %s/" RUNS_DIR, named);
    sweep(runs_fd);

    char name[RUN_NAME_DIGITS + 1];
    random_hex(name, RUN_NAME_DIGITS);
    if ((size_t)snprintf(socket_path, sizeof(socket_path), "%s/" RUNS_DIR "/%s/bulkhead.sock",
                         data_dir, name) >= sizeof(socket_path))
        return error_set(err, ENAMETOOLONG, "%s", data_dir);
    snprintf(state_dir, sizeof(state_dir), "%s/" RUNS_DIR "/%s", data_dir, name);
    if (set_environment(config, data_dir, err) < 0 || daemon_prepare(daemon, err) < 0)
        return error_code(err);
    daemon->launcher.required_limits = config->required_limits;

    int r = config->listen ? daemon_listen_tcp(daemon, err) : 0;
    if (r == -EADDRINUSE && config->any_port) {
        daemon->settings.server_port = 0;
        r = daemon_listen_tcp(daemon, err);
    }
    return r;
}

/* It removes the state itself, so that this also happens when its parent is killed. */
static _Noreturn void become_launcher(struct daemon *daemon, int report_fd)
{
    struct error err = { 0 };
    int null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
    int status;

    /* Stdin and stdout may carry MCP, and Ctrl-C must reach the parent alone. */
    if (null_fd < 0 || dup2(null_fd, STDIN_FILENO) < 0 || dup2(null_fd, STDOUT_FILENO) < 0 ||
        setsid() < 0 || prctl(PR_SET_PDEATHSIG, SIGTERM) < 0 || getppid() != owner_pid)
        status = error_set(&err, errno, "start the launcher");
    else
        status = daemon_run(daemon, &err);

    remove_state();
    if (status < 0 && fd_write_all(report_fd, &err, sizeof(err)) < 0)
        log_error("%s", err.text);
    _exit(status < 0 ? CLI_EXIT_FAILED : status);
}

static void reap(void)
{
    while (launcher_pid > 0 && waitpid(launcher_pid, NULL, 0) < 0 && errno == EINTR)
        ;
    launcher_pid = 0;
}

/* Further signals interrupt this handler's wait: the second kills the servers, the third all. */
static void on_signal(int number)
{
    if (launcher_pid > 0 && getpid() == owner_pid) {
        kill(launcher_pid, signals_seen++ < 2 ? SIGINT : SIGKILL);
        reap();
    }
    _exit(serving ? 0 : 128 + number);
}

static void catch_signals(void)
{
    const struct sigaction action = { .sa_handler = on_signal, .sa_flags = SA_NODEFER };

    for (size_t i = 0; i < ARRAY_LEN(stop_signals); i++) {
        struct sigaction before;

        /* As nohup asks. */
        if (stop_signals[i] == SIGHUP && sigaction(SIGHUP, NULL, &before) == 0 &&
            before.sa_handler == SIG_IGN)
            continue;
        sigaction(stop_signals[i], &action, NULL);
    }
}

void private_daemon_stop(void)
{
    if (getpid() != owner_pid)
        return;
    if (launcher_pid > 0)
        kill(launcher_pid, SIGTERM);
    reap();
    remove_state();
}

/* The launcher has ended or is about to. Replaces err with its own account, if it gives one. */
static int collect_failure(struct error *err)
{
    struct error reported;

    private_daemon_stop();
    if (read(failure_fd, &reported, sizeof(reported)) == sizeof(reported))
        *err = reported;
    return error_code(err);
}

static int fork_launcher(const struct private_daemon_config *config, struct error *err)
{
    CLEANUP(daemon_done) struct daemon daemon = DAEMON_INIT;
    struct account account;
    int report[2];

    if (account_choose(config->account, ACCOUNT_FOR_RUN, &account, err) < 0 ||
        daemon_leave_root(&daemon, &account, err) < 0 || prepare(&daemon, config, err) < 0)
        return error_code(err);
    if (pipe2(report, O_CLOEXEC | O_NONBLOCK) < 0)
        return error_set(err, errno, "make a pipe");
    AUTO_CLOSE int report_fd = report[1];
    failure_fd = report[0];

    /* A signal waits until each side is ready to clean up after it. */
    sigset_t stops, before;
    sigemptyset(&stops);
    for (size_t i = 0; i < ARRAY_LEN(stop_signals); i++)
        sigaddset(&stops, stop_signals[i]);
    sigprocmask(SIG_BLOCK, &stops, &before);

    fflush(NULL);
    pid_t pid = fork();
    if (pid == 0)
        become_launcher(&daemon, report_fd);
    int r = pid < 0 ? error_set(err, errno, "start the launcher") : 0;
    launcher_pid = pid;
    catch_signals();
    sigprocmask(SIG_SETMASK, &before, NULL);
    return r;
}

int private_daemon_start(const struct private_daemon_config *config, struct error *err)
{
    owner_pid = getpid();
    if (atexit(private_daemon_stop) != 0)
        return error_oom(err);
    if (fork_launcher(config, err) < 0)
        return error_code(err);

    /* The socket already listens, so this waits in its backlog until the manager is up. */
    connection_use_socket(socket_path);
    if (client_call("GET", client_path("/health"), NULL, NULL, err) == 0)
        return 0;
    error_format(err, EIO, false, "the sandbox host did not start; 'bulkhead doctor' may say why");
    return collect_failure(err);
}

int private_daemon_if_needed(struct error *err)
{
    bool named = false;
    AUTO_FREE char *path = places_socket(&named);

    if (owner_pid != 0 || remote_is_set())
        return 0;
    int r = connection_probe(err);
    if ((r != -ENOENT && r != -EACCES) || named)
        return r;
    if (private_daemon_start(&(struct private_daemon_config){ 0 }, err) < 0)
        return error_code(err);

    /* The service may only be stopped, and what is done here would not reach it. */
    output_line(stderr, "No daemon can be reached, so this is the store of 'bulkhead run': %s",
                getenv("BULKHEAD_DATA_DIR"));
    return 0;
}

int private_daemon_wait(struct error *err)
{
    serving = true;
    reap();
    error_format(err, EIO, false, "the sandbox host ended unexpectedly; --verbose shows its log");
    return collect_failure(err);
}
