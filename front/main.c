/* A front's process. The launcher starts it under an id of its own, as runtime/supply.h says. */
#include "front/front.h"

#include "base/channel.h"
#include "base/log.h"
#include "base/loop.h"
#include "base/units.h"
#include "confine/confine.h"
#include "front/tls.h"
#include "runtime/supply.h"
#include "seccomp-profiles/profiles.h"

#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

struct process {
    struct event_base *base;
    struct front *front;
    struct channel *supply;
    int status;
};

static void on_supply(void *arg, struct msg *m)
{
    struct process *p = arg;
    int r = 0;

    if (m && m->type == SUPPLY_MANAGER) {
        r = front_join_manager(p->front, msg_get_fd(m));
    } else if (m) {
        const char *workspace = msg_get_str(m);
        r = front_join_worker(p->front, workspace, msg_get_fd(m));
    }
    /* Its successor is joined to every peer afresh. */
    if (r < 0) {
        log_error("join a backend: %s", strerror(-r));
        p->status = EXIT_FAILURE;
    }
    if (!m || r < 0)
        event_base_loopbreak(p->base);
}

static int start(struct process *p, struct error *err)
{
    uint64_t index, count;
    struct stat st;

    if (parse_uint(getenv(FRONT_COUNT_VARIABLE) ?: "", 1, FRONTS_MAX, &count, err) < 0 ||
        parse_uint(getenv(FRONT_INDEX_VARIABLE) ?: "", 0, count - 1, &index, err) < 0)
        return error_say(err, EINVAL, "this program is started by `bulkhead serve`");

    const struct front_config config = {
        .index = (unsigned)index,
        .count = (unsigned)count,
        .tally_fd = FRONT_FD_TALLY,
        .listen_fd = fstat(FRONT_FD_TCP, &st) == 0 && S_ISSOCK(st.st_mode) ? FRONT_FD_TCP : -1,
    };
    if (!(p->base = loop_new()))
        return error_set(err, errno, "create the event loop");
    /* Both read files. */
    tzset();
    if ((getenv(FRONT_TLS_VARIABLE) || getenv(FRONT_FLEET_VARIABLE)) && tls_prepare(err) < 0)
        return error_code(err);
    if (front_new(p->base, &config, &p->front, err) < 0 ||
        channel_new(p->base, SUPPLY_FD, on_supply, p, &p->supply, err) < 0)
        return error_code(err);
    return confine_without_files(&seccomp_profile_front, err);
}

int main(void)
{
    struct process p = { .status = EXIT_SUCCESS };
    struct error err;

    signal(SIGPIPE, SIG_IGN);

    int r = start(&p, &err);
    if (r == 0 && event_base_dispatch(p.base) < 0)
        r = error_set(&err, errno, "wait for events");
    if (r < 0)
        log_error("%s", err.text);

    channel_free(p.supply);
    front_free(p.front);
    if (p.base)
        event_base_free(p.base);
    return r < 0 ? EXIT_FAILURE : p.status;
}
