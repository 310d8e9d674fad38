#include "manager/lifecycle/pump.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/loop.h"
#include "manager/lifecycle/frame.h"
#include "manager/sandbox/sandbox.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define QUEUED_MAX_BYTES (256 * KIB)
/* Enough for the largest pipe. A sibling that holds its other end could keep it filled for ever. */
#define LAST_READS_MAX 32
/* How long a client may take to read the end of the output and leave. */
#define LINGER_MS (10 * 60 * 1000)
#define PROBE_MS 250

struct pump {
    struct bufferevent *connection; /* NULL until the client comes */
    struct evbuffer *backlog;       /* the last frames of a process that ended before that */
    struct event *gone;             /* the client hung up, or lingers too long */
    struct event *probe;            /* for a reset, while the client is not being read */
    void (*finished)(void *userdata);
    void *userdata;

    struct sandbox_process *process; /* NULL once the last frame is queued */
    struct event *pipes[3];          /* by frame type; NULL if absent or at its end */
    size_t stdin_left;               /* of the frame whose head has been read */
    void (*failed)(void *userdata, int wait_status);
    void *failed_userdata;
};

static void drop_pipe(struct pump *pump, enum frame_type type)
{
    if (pump->pipes[type])
        event_free(take_ptr(pump->pipes[type]));
}

static void let_go(struct pump *pump, bool kill)
{
    for (size_t type = 0; type < ARRAY_LEN(pump->pipes); type++)
        drop_pipe(pump, (enum frame_type)type);
    if (pump->process && kill) {
        sandbox_process_on_exit(pump->process, NULL, NULL);
        sandbox_process_signal(pump->process, SIGKILL);
    }
    pump->process = NULL;
}

static void give_up(struct pump *pump)
{
    if (pump->gone)
        event_active(pump->gone, EV_TIMEOUT, 0);
}

static void send_frame(struct pump *pump, enum frame_type type, const void *data, size_t length)
{
    struct evbuffer *output =
        pump->connection ? bufferevent_get_output(pump->connection) : pump->backlog;
    uint8_t head[FRAME_HEAD_BYTES];

    frame_write_head(head, type, length);
    if (evbuffer_add(output, head, sizeof(head)) < 0 || evbuffer_add(output, data, length) < 0)
        give_up(pump);
}

static void regulate_input(struct pump *pump);

static void on_probe(UNUSED int fd, UNUSED short what, void *arg)
{
    struct pump *pump = arg;

    if (fd_is_reset(bufferevent_getfd(pump->connection)))
        give_up(pump);
    else
        regulate_input(pump);
}

/* Listens to the client exactly while the process keeps up. A watermark would not do: at one,
 * libevent calls back without pause until the input is taken. */
static void regulate_input(struct pump *pump)
{
    bool room = evbuffer_get_length(bufferevent_get_input(pump->connection)) < QUEUED_MAX_BYTES;

    if ((room ? bufferevent_enable : bufferevent_disable)(pump->connection, EV_READ) < 0 ||
        (!room && timer_set(&pump->probe, bufferevent_get_base(pump->connection), PROBE_MS,
                            on_probe, pump) < 0))
        give_up(pump);
}

static void discard_input(struct pump *pump)
{
    struct evbuffer *input = bufferevent_get_input(pump->connection);

    evbuffer_drain(input, evbuffer_get_length(input));
    regulate_input(pump);
}

/* The client closes first: closing over its unread input could reset the connection and lose the
 * last frame. */
static void send_last_frame(struct pump *pump, enum frame_type type, const void *data,
                            size_t length)
{
    send_frame(pump, type, data, length);
    if (pump->connection) {
        event_add(pump->gone, TIMEVAL_MS(LINGER_MS));
        discard_input(pump);
    }
}

void pump_abort(struct pump *pump, const char *why)
{
    if (!pump->process)
        return;
    let_go(pump, true);
    send_last_frame(pump, FRAME_ERROR, why, strlen(why));
}

/* Returns whether there may be more to read at once. */
static bool forward_output(struct pump *pump, enum frame_type type)
{
    char data[FRAME_DATA_MAX];

    if (!pump->pipes[type])
        return false;
    ssize_t count = read(event_get_fd(pump->pipes[type]), data, sizeof(data));
    if (count > 0)
        send_frame(pump, type, data, (size_t)count);
    else if (count == 0 || (errno != EAGAIN && errno != EINTR))
        drop_pipe(pump, type);
    return count > 0;
}

/* Listens to the process's output exactly while the client keeps up. */
static void regulate_output(struct pump *pump)
{
    bool room = evbuffer_get_length(bufferevent_get_output(pump->connection)) < QUEUED_MAX_BYTES;

    for (size_t type = FRAME_STDOUT; type <= FRAME_STDERR; type++) {
        struct event *pipe = pump->pipes[type];
        if (pipe && (room ? event_add(pipe, NULL) : event_del(pipe)) < 0)
            give_up(pump);
    }
}

static void on_output(int fd, UNUSED short what, void *arg)
{
    struct pump *pump = arg;

    forward_output(pump, fd == sandbox_process_stdout(pump->process) ? FRAME_STDOUT : FRAME_STDERR);
    regulate_output(pump);
}

static void on_exit_of_process(void *userdata, UNUSED struct sandbox_process *process,
                               int wait_status)
{
    struct pump *pump = userdata;
    uint8_t status =
        WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);

    for (size_t type = FRAME_STDOUT; type <= FRAME_STDERR; type++)
        for (int i = 0; i < LAST_READS_MAX && forward_output(pump, (enum frame_type)type); i++)
            ;
    if (status != 0 && pump->failed)
        pump->failed(pump->failed_userdata, wait_status);
    let_go(pump, false);
    send_last_frame(pump, FRAME_EXIT, &status, sizeof(status));
}

void pump_on_failure(struct pump *pump, void (*failed)(void *userdata, int wait_status),
                     void *userdata)
{
    pump->failed = failed;
    pump->failed_userdata = userdata;
}

static void close_stdin(struct pump *pump)
{
    drop_pipe(pump, FRAME_STDIN);
    sandbox_process_close_stdin(pump->process);
}

/* Returns false if it has to wait for more. */
static bool read_head(struct pump *pump, struct evbuffer *input)
{
    uint8_t head[FRAME_HEAD_BYTES];

    if (evbuffer_get_length(input) < sizeof(head))
        return false;
    evbuffer_remove(input, head, sizeof(head));
    pump->stdin_left = frame_length(head);
    if (head[0] != FRAME_STDIN || pump->stdin_left > FRAME_DATA_MAX)
        pump_abort(pump, "a client may send only stdin frames, of at most 65536 bytes");
    else if (pump->stdin_left == 0)
        close_stdin(pump);
    return true;
}

/* Returns false if it has to wait, for the client or for the process. */
static bool write_data(struct pump *pump, struct evbuffer *input)
{
    struct event *pipe = pump->pipes[FRAME_STDIN];
    size_t length = MIN(evbuffer_get_length(input), pump->stdin_left);
    if (length == 0)
        return false;

    const unsigned char *data = evbuffer_pullup(input, (ssize_t)length);
    ssize_t count = pipe && data ? write(event_get_fd(pipe), data, length) : (ssize_t)length;
    if (!data || (count < 0 && errno == EAGAIN)) {
        if (!data || event_add(pipe, NULL) < 0)
            give_up(pump);
        return false;
    }
    if (count < 0) { /* it reads no more, and the rest is dropped */
        close_stdin(pump);
        return true;
    }
    pump->stdin_left -= (size_t)count;
    evbuffer_drain(input, (size_t)count);
    return true;
}

static void forward_input(struct pump *pump)
{
    struct evbuffer *input = bufferevent_get_input(pump->connection);

    while (pump->process && (pump->stdin_left ? write_data(pump, input) : read_head(pump, input)))
        ;
    if (pump->process)
        regulate_input(pump);
    else
        discard_input(pump);
}

static void on_stdin_room(UNUSED int fd, UNUSED short what, void *arg)
{
    forward_input(arg);
}

static void on_client_data(UNUSED struct bufferevent *connection, void *arg)
{
    forward_input(arg);
}

static void on_client_drained(UNUSED struct bufferevent *connection, void *arg)
{
    regulate_output(arg);
}

static void on_client_event(UNUSED struct bufferevent *connection, short what, void *arg)
{
    if (what & (BEV_EVENT_EOF | BEV_EVENT_ERROR | BEV_EVENT_TIMEOUT))
        give_up(arg);
}

static void on_gone(UNUSED int fd, UNUSED short what, void *arg)
{
    struct pump *pump = arg;

    pump->finished(pump->userdata);
}

static bool watch_pipes(struct pump *pump, struct event_base *base)
{
    const int fds[] = {
        [FRAME_STDIN] = sandbox_process_stdin(pump->process),
        [FRAME_STDOUT] = sandbox_process_stdout(pump->process),
        [FRAME_STDERR] = sandbox_process_stderr(pump->process),
    };

    for (size_t type = 0; type < ARRAY_LEN(fds); type++) {
        if (fds[type] < 0)
            continue;
        pump->pipes[type] = type == FRAME_STDIN
                                ? event_new(base, fds[type], EV_WRITE, on_stdin_room, pump)
                                : event_new(base, fds[type], EV_READ | EV_PERSIST, on_output, pump);
        if (!pump->pipes[type])
            return false;
    }
    return true;
}

int pump_new(struct event_base *base, struct sandbox_process *process, struct pump **ret_pump,
             struct error *err)
{
    struct pump *pump = calloc(1, sizeof(*pump));
    if (!pump) {
        sandbox_process_signal(process, SIGKILL);
        return error_oom(err);
    }
    pump->process = process;
    pump->backlog = evbuffer_new();
    if (!pump->backlog || !watch_pipes(pump, base)) {
        pump_free(pump);
        return error_oom(err);
    }
    sandbox_process_on_exit(process, on_exit_of_process, pump);
    *ret_pump = pump;
    return 0;
}

int pump_connect(struct pump *pump, struct bufferevent *connection,
                 void (*finished)(void *userdata), void *userdata, struct error *err)
{
    pump->connection = connection;
    pump->finished = finished;
    pump->userdata = userdata;

    /* The connection is not read while stdin is full, so a hang-up needs an event of its own. */
    pump->gone = event_new(bufferevent_get_base(connection), bufferevent_getfd(connection),
                           EV_CLOSED, on_gone, pump);
    bufferevent_setcb(connection, on_client_data, on_client_drained, on_client_event, pump);
    bufferevent_set_timeouts(connection, NULL, NULL);
    if (!pump->gone || event_add(pump->gone, pump->process ? NULL : TIMEVAL_MS(LINGER_MS)) < 0 ||
        bufferevent_write_buffer(connection, pump->backlog) < 0 ||
        bufferevent_enable(connection, EV_READ | EV_WRITE) < 0)
        return error_oom(err);

    regulate_output(pump);
    forward_input(pump);
    return 0;
}

void pump_free(struct pump *pump)
{
    if (!pump)
        return;
    let_go(pump, true);
    event_drop(&pump->gone);
    event_drop(&pump->probe);
    if (pump->connection)
        bufferevent_free(pump->connection);
    if (pump->backlog)
        evbuffer_free(pump->backlog);
    free(pump);
}
