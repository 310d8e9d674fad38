#include "hub/hub.h"

#include "seccomp-profiles/profiles.h"
#include "worker/program.h"

static void *start(struct event_base *base)
{
    return hub_new(base);
}

static int join(void *hub, bool manager, int fd)
{
    return manager ? hub_join_manager(hub, fd) : hub_join_front(hub, fd);
}

static bool stop(void *hub)
{
    bool ok = !hub_has_failed(hub);

    hub_free(hub);
    return ok;
}

int main(void)
{
    return worker_program_run(&(struct worker_program){ &seccomp_profile_hub, start, join, stop });
}
