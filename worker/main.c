#include "worker/worker.h"

#include "seccomp-profiles/profiles.h"
#include "worker/program.h"

static void *start(struct event_base *base)
{
    return worker_new(base);
}

static int join(void *worker, bool manager, int fd)
{
    return manager ? worker_join_manager(worker, fd) : worker_join_front(worker, fd);
}

static bool stop(void *worker)
{
    bool ok = !worker_has_failed(worker);

    worker_free(worker);
    return ok;
}

int main(void)
{
    return worker_program_run(
        &(struct worker_program){ &seccomp_profile_worker, start, join, stop });
}
