#include "worker/program.h"

#include "base/channel.h"
#include "base/loop.h"
#include "confine/confine.h"
#include "runtime/supply.h"

#include <signal.h>

struct run {
    const struct worker_program *program;
    struct event_base *base;
    void *state;
    bool failed;
};

static void on_supply(void *arg, struct msg *m)
{
    struct run *run = arg;

    if (m)
        run->failed |= run->program->join(run->state, m->type == SUPPLY_MANAGER, msg_get_fd(m)) < 0;
    if (!m || run->failed)
        event_base_loopbreak(run->base);
}

int worker_program_run(const struct worker_program *program)
{
    struct run run = { program, loop_new() };
    struct channel *supply = NULL;
    struct error err;

    signal(SIGPIPE, SIG_IGN);
    if (!run.base || channel_new(run.base, SUPPLY_FD, on_supply, &run, &supply, &err) < 0 ||
        confine_without_files(program->filter, &err) < 0)
        return WORKER_EXIT_UNCONFINED;

    bool ok = (run.state = program->start(run.base)) && event_base_dispatch(run.base) == 0;
    channel_free(supply);
    ok &= run.state && program->stop(run.state);
    event_base_free(run.base);
    return ok && !run.failed ? EXIT_SUCCESS : EXIT_FAILURE;
}
