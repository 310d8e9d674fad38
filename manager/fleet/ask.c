/* The manager's questions to the fleet's database, on a thread. Those that queue up together are
 * followed by one sync, so an answer is never newer than the directory. */
#include "manager/fleet/state.h"

#include "base/log.h"
#include "config.h"
#include "manager/core/thread.h"
#include "manager/instance/instance.h"
#include "manager/routes/internal.h"

enum {
    QUESTIONS_MAX = 4096
};

struct question {
    struct thread_job job;
    const char *function;
    cJSON *args, *answer;
    cJSON *presence; /* what its sync would say of this host */
    bool beat;
    fleet_answer_fn *done;
    void *userdata;
    struct error err;

    /* Only in the first of those that ran together. */
    bool leads;
    cJSON *sync;
    struct error sync_err;
};

static struct question *question_of(struct thread_job *job)
{
    return CONTAINER_OF(job, struct question, job);
}

static void question_free(struct question *q)
{
    cJSON_Delete(q->args);
    cJSON_Delete(q->answer);
    cJSON_Delete(q->presence);
    cJSON_Delete(q->sync);
    free(q);
}
DEFINE_CLEANUP(struct question *, question_free)

static struct question *question_new(const struct fleet *fleet)
{
    const struct manager *manager = fleet->manager;
    CLEANUP(question_freep) struct question *q = calloc(1, sizeof *q);
    AUTO_FREE char *upstream = traefik_upstream_url(&manager->settings);
    cJSON *load;

    bool ok =
        q && (q->presence = cJSON_CreateObject()) &&
        json_add(q->presence, "entry",
                 link_args("address", manager->settings.fleet_address, "upstream", upstream,
                           "release", BULKHEAD_VERSION, NULL)) &&
        json_add(q->presence, "tended", cells_list_tended(fleet)) &&
        (load = cJSON_AddObjectToObject(q->presence, "load")) &&
        json_add_u64(load, "running", manager->instances ? instance_count_running(manager) : 0) &&
        json_add_u64(load, "capacity", manager->settings.max_instances);
    return ok ? take_ptr(q) : NULL;
}

static int sync_directory(struct fleet *fleet, const struct question *beat, struct question *first)
{
    AUTO_JSON cJSON *args = beat || !fleet->greeted
                                ? cJSON_Duplicate((beat ?: first)->presence, true)
                                : cJSON_CreateObject();

    if (!json_add_u64(args, "serial", fleet->asked_serial) ||
        !json_add_bool(args, "greeting", !fleet->greeted))
        return error_oom(&first->sync_err);
    if (link_call(&fleet->link, "sync", args, &first->sync, &first->sync_err) < 0)
        return error_code(&first->sync_err);
    fleet->asked_serial = json_get_u64(first->sync, "serial", 0);
    return 0;
}

static void run(struct thread_job *jobs, void *arg)
{
    struct fleet *fleet = arg;
    struct question *first = question_of(jobs), *beat = NULL;

    first->leads = true;
    for (struct thread_job *job = jobs; job && !first->sync_err.code; job = job->next) {
        struct question *q = question_of(job);

        beat = q->beat ? q : beat;
        if (q->function &&
            link_call(&fleet->link, q->function, q->args, &q->answer, &q->err) == -ENOTCONN)
            first->sync_err = q->err;
    }
    fleet->greeted = !first->sync_err.code && sync_directory(fleet, beat, first) == 0;
    for (struct thread_job *job = jobs; job && !fleet->greeted; job = job->next)
        question_of(job)->err = first->sync_err;
}

static void take_sync(struct fleet *fleet, const struct question *q)
{
    if (!q->sync) {
        if (fleet->online_since_ms || !fleet->thread)
            log_warn("%s", q->sync_err.text);
        fleet->online_since_ms = 0;
        fleet->mirror.online = false;
        return;
    }
    if (!fleet->online_since_ms && fleet->thread)
        log_info("the fleet's database answers again");
    fleet->online_since_ms = fleet->online_since_ms ?: clock_now_ms();
    if (!fleet->verified)
        tenures_verify(fleet, json_get(q->sync, "stamps"));
    fleet->verified = true;
    fleet->mirror.online = true;
    directory_apply(fleet, q->sync);
}

static void finish(struct thread_job *job, bool abandoned, void *arg)
{
    CLEANUP(question_freep) struct question *q = question_of(job);
    struct fleet *fleet = arg;

    if (abandoned)
        return;
    fleet->beating &= !q->beat;
    if (q->leads)
        take_sync(fleet, q);
    if (q->err.code == ENOTCONN)
        q->err.code = EAGAIN;
    if (q->done)
        q->done(q->userdata, q->err.code ? NULL : q->answer, q->err.code ? &q->err : NULL);
    news_spread(fleet, json_get_u64(q->answer, "serial", 0));
}

void fleet_ask(struct fleet *fleet, const char *function, cJSON *args, fleet_answer_fn *done,
               void *userdata)
{
    static const struct error full = { EAGAIN, "too much waits for the fleet's database" };
    struct question *q = args || !function ? question_new(fleet) : NULL;

    if (q) {
        q->function = function;
        q->args = take_ptr(args);
        q->done = done;
        q->userdata = userdata;
        if (thread_submit(fleet->thread, &q->job) == 0)
            return;
        question_free(q);
    }
    cJSON_Delete(args);
    if (done)
        done(userdata, NULL, &full);
}

void fleet_beat(struct fleet *fleet)
{
    struct question *q = fleet->beating ? NULL : question_new(fleet);

    if (!q)
        return;
    q->beat = true;
    fleet->beating = thread_submit(fleet->thread, &q->job) == 0;
    if (!fleet->beating)
        question_free(q);
}

int fleet_greet(struct fleet *fleet, struct error *err)
{
    CLEANUP(question_freep) struct question *q = question_new(fleet);

    if (!q)
        return error_oom(err);
    fleet->asked_serial = fleet->serial;
    run(&q->job, fleet);
    if (q->sync || q->err.code == ENOTCONN)
        take_sync(fleet, q);
    *err = q->err;
    return q->sync ? 0 : error_code(err);
}

int ask_start(struct fleet *fleet, struct error *err)
{
    const struct thread_config config = { "fleet", run, finish, fleet, QUESTIONS_MAX };

    return thread_new(fleet->manager->base, &config, &fleet->thread, err);
}

void ask_stop(struct fleet *fleet)
{
    thread_free(take_ptr(fleet->thread));
}
