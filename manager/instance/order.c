/* An order has its id's turn while it validates and stores, and for a deletion until the files are
 * gone. It gives the turn up to wait for the server, so a slow start never holds up a deletion. */
#include "manager/instance/order.h"

#include "base/log.h"
#include "base/random.h"
#include "base/str.h"
#include "manager/instance/lifecycle.h"
#include "manager/instance/record.h"
#include "manager/loop.h"
#include "manager/manager.h"
#include "manager/policy/policy.h"
#include "manager/workspace/workspace.h"

#define JOBS_MAX 8192
#define JOBS_MAX_PER_ID 64

struct job {
    TAILQ_ENTRY(job) link;
    struct manager *manager;
    struct order order; /* its strings and its spec are ours */
    order_done_fn *done;
    void *userdata;

    struct event *turn;
    struct job *next; /* for the same id */
    unsigned place;   /* how many were ahead of it */
    bool queued;

    struct instance *instance; /* referenced */
    bool made_instance;        /* so it also takes it away if the order fails */
    enum order_change change;
    struct validation validation;
    bool validated, rejected;
    struct instance_draft draft;
    struct instance_waiter waiter;
    struct error failure; /* to report once the instance has been taken away */
};

static void run(struct job *job);

static void job_free(struct job *job)
{
    instance_wait_cancel(&job->waiter);
    validation_done(&job->validation);
    instance_draft_done(&job->draft);
    instance_unref(job->instance);
    event_drop(&job->turn);
    free((char *)job->order.id);
    free((char *)job->order.name);
    free((char *)job->order.service_name);
    free((char *)job->order.workspace_id);
    cJSON_Delete((cJSON *)job->order.spec);
    free(job);
}

static void on_turn(UNUSED evutil_socket_t fd, UNUSED short what, void *job)
{
    run(job);
}

/* Returns 1 if it is the job's turn now, and 0 if run() will be called when it is. */
static int queue(struct job *job, struct error *err)
{
    struct map *orders = &job->manager->instances->orders;
    struct job *last = map_get(orders, job->order.id);

    job->place = last ? last->place + 1 : 0;
    if (job->place >= JOBS_MAX_PER_ID || orders->len >= JOBS_MAX)
        return error_say(err, EAGAIN, "too many changes are waiting; try again");
    if (last && !job->turn && !(job->turn = evtimer_new(job->manager->base, on_turn, job)))
        return error_oom(err);
    if (map_put(orders, job->order.id, job) < 0)
        return error_oom(err);

    job->queued = true;
    if (last)
        last->next = job;
    return !last;
}

static void give_up_turn(struct job *job)
{
    if (!job->queued)
        return;
    job->queued = false;
    for (struct job *behind = job->next; behind; behind = behind->next)
        behind->place--;
    if (job->next)
        event_active(take_ptr(job->next)->turn, 0, 0);
    else
        map_remove(&job->manager->instances->orders, job->order.id);
}

static void answer(struct job *job, const struct error *err)
{
    bool has_instance = !err && !job->order.dry_run && job->order.kind != ORDER_DELETE;
    const struct order_outcome outcome = {
        .id = job->order.id,
        .result = err ? error_code(err) : 0,
        .err = err,
        .change = job->change,
        .validation = job->validated ? &job->validation : NULL,
        .rejected = job->rejected,
        .instance = has_instance ? job->instance : NULL,
    };

    give_up_turn(job);
    TAILQ_REMOVE(&job->manager->instances->jobs, job, link);
    if (job->done)
        job->done(&outcome, job->userdata);
    job_free(job);
}

static void PRINTF(3, 4) refuse(struct job *job, int code, const char *fmt, ...)
{
    AUTO_BUF struct buf text = { 0 };
    struct error err;
    va_list ap;

    va_start(ap, fmt);
    buf_vaddf(&text, fmt, ap);
    va_end(ap);
    error_format(&err, code, false, "%s", buf_str(&text));
    answer(job, &err);
}

static void on_removed(void *userdata)
{
    struct job *job = userdata;

    answer(job, job->failure.code ? &job->failure : NULL);
}

static void on_stopped(void *userdata)
{
    struct job *job = userdata;
    struct instance *instance = job->instance;

    log_write(job->failure.code ? LOG_LEVEL_DEBUG : LOG_LEVEL_INFO, instance->workspace->id,
              instance->id, "deleted");
    lifecycle_set_state(instance, INSTANCE_DELETED);
    policy_forget(instance);
    registry_remove(instance);
    record_bury(instance->workspace, instance->key, on_removed, job);
}

static void on_row_deleted(int result, const struct error *err, void *userdata)
{
    struct job *job = userdata;
    bool undoing = job->failure.code != 0;

    if (result < 0)
        answer(job, undoing ? &job->failure : err);
    else
        lifecycle_stop(job->instance, undoing ? 0 : job->manager->settings.shutdown_timeout_ms,
                       on_stopped, job);
}

static void delete_instance(struct job *job)
{
    struct error err;

    if (record_delete(job->instance, on_row_deleted, job, &err) < 0)
        on_row_deleted(error_code(&err), &err, job);
}

/* The first start has failed, and someone is there to be told: leave nothing behind. */
static void undo_creation(struct job *job)
{
    const struct instance *instance = job->instance;

    if (instance_is_stillborn(instance) && !instance->from_agentarea)
        delete_instance(job);
    else /* another order has taken it up meanwhile */
        answer(job, &job->failure);
}

static void on_ready(struct instance_waiter *waiter, const struct error *failure)
{
    struct job *job = CONTAINER_OF(waiter, struct job, waiter);
    struct error err;

    if (!failure || job->change != ORDER_CREATED || !instance_is_stillborn(job->instance)) {
        answer(job, failure);
        return;
    }
    job->failure = *failure;
    int r = queue(job, &err);
    if (r < 0)
        answer(job, failure);
    else if (r > 0)
        undo_creation(job);
}

static void await_start(struct job *job)
{
    struct error err;

    give_up_turn(job);
    job->waiter.ready = on_ready;
    int r = instance_wait(job->instance, &job->waiter, &err);
    if (r <= 0)
        on_ready(&job->waiter, r < 0 ? &err : NULL);
}

static void on_inserted(int result, const struct error *err, void *userdata)
{
    struct job *job = userdata;

    if (result >= 0) {
        await_start(job);
        return;
    }
    job->failure = *err;
    job->instance->stored = false;
    lifecycle_stop(job->instance, 0, on_stopped, job);
}

/* The launch goes first, and runs while the row is on its way to the disk. */
static void launch_new(struct job *job)
{
    struct error err;

    lifecycle_start(job->instance);
    if (record_insert(job->instance, on_inserted, job, &err) < 0)
        on_inserted(error_code(&err), &err, job);
}

static void on_replaced(int result, const struct error *failure, void *userdata)
{
    struct job *job = userdata;
    struct instance *instance = job->instance;
    bool slept = instance->state == INSTANCE_SLEEPING;
    struct error err;

    if (result >= 0 && registry_swap(instance, &job->draft, &err) < 0)
        failure = &err;
    else if (result >= 0)
        failure = NULL;
    if (failure) {
        record_thaw(instance);
        answer(job, failure);
        return;
    }

    /* The draft now holds what the instance had. */
    lifecycle_forget(instance);
    if (!streq(job->draft.key, instance->key)) {
        lifecycle_relaunch(instance);
        record_bury(job->draft.workspace, job->draft.key, NULL, NULL);
    } else {
        lifecycle_start(instance);
    }
    instance_draft_done(&job->draft);
    instance->from_agentarea |= job->order.from_agentarea;
    record_thaw(instance);
    log_write(LOG_LEVEL_INFO, instance->workspace->id, instance->id, "updated%s",
              slept ? ", and so woken" : "");
    await_start(job);
}

static bool moves(const struct job *job)
{
    return job->order.workspace_id && !streq(job->order.workspace_id, job->instance->workspace->id);
}

static const char *service_name(const struct job *job)
{
    if (!str_empty(job->order.service_name))
        return job->order.service_name;
    return job->instance ? job->instance->service_name : job->order.id;
}

static int fill_draft(struct job *job, struct error *err)
{
    struct instance_draft *draft = &job->draft;
    CLEANUP(faults_done) struct faults again = { 0 };
    int r = 0;

    /* Files belong to a workspace's uid, so they cannot move with the instance. */
    if (job->instance && !moves(job)) {
        draft->workspace = workspace_hold(job->instance->workspace);
        memcpy(draft->key, job->instance->key, sizeof draft->key);
    } else {
        r = job->order.workspace_id
                ? workspace_acquire(job->manager, job->order.workspace_id, &draft->workspace, err)
                : workspace_acquire_solitary(job->manager, &draft->workspace, err);
        random_hex(draft->key, INSTANCE_KEY_DIGITS);
    }
    if (r < 0)
        return r;

    draft->name = strdup(job->order.name);
    draft->service_name = strdup(service_name(job));
    spec_parse(job->order.spec, &draft->spec, &again);
    return draft->name && draft->service_name && !again.invalid ? 0 : error_oom(err);
}

static void reject(struct job *job)
{
    AUTO_FREE char *faults = strv_join(&job->validation.faults.errors, "; ");

    if (job->made_instance) {
        lifecycle_set_state(job->instance, INSTANCE_DELETED);
        registry_remove(job->instance);
    }
    job->rejected = true;
    refuse(job, EINVAL, "%s", faults ?: "out of memory");
}

/* A person who applies a failed instance's spec again wants to see it tried. Reconciliation does
 * so on every round, and leaves the pace to the lifecycle. */
static bool retries_now(const struct job *job)
{
    return job->instance->state == INSTANCE_FAILED && !job->order.from_agentarea;
}

static void on_validated(void *userdata)
{
    struct job *job = userdata;
    struct error err;

    job->validated = true;
    if (job->validation.faults.invalid)
        reject(job);
    else if (job->order.dry_run)
        answer(job, NULL);
    else if (job->manager->exiting)
        refuse(job, EAGAIN, "the daemon is stopping or reloading; try again");
    else if (job->made_instance)
        launch_new(job);
    else if (job->change == ORDER_UNCHANGED && !retries_now(job))
        answer(job, NULL);
    else if (fill_draft(job, &err) < 0 ||
             record_replace(job->instance, &job->draft, on_replaced, job, &err) < 0)
        answer(job, &err);
}

/* Takes the id, the name and the slot, so that no other order passes a limit along with this. */
static int reserve(struct job *job, struct error *err)
{
    struct instance *instance;

    if (fill_draft(job, err) < 0 ||
        registry_add(job->manager, job->order.id, &job->draft, &instance, err) < 0)
        return error_code(err);
    if (spec_needs_sandbox(&instance->spec) && registry_take_slot(instance, err) < 0) {
        registry_remove(instance);
        return error_code(err);
    }
    instance->from_agentarea = job->order.from_agentarea;
    job->instance = instance_ref(instance);
    job->made_instance = true;
    lifecycle_announce(instance);
    return 0;
}

static enum order_change compare(const struct job *job)
{
    const struct instance *old = job->instance;

    if (!old || moves(job) || job->order.kind == ORDER_CREATE)
        return ORDER_CREATED;
    if (streq(old->spec.text, job->validation.spec.text) && streq(old->name, job->order.name) &&
        streq(old->service_name, service_name(job)))
        return ORDER_UNCHANGED;
    return ORDER_UPDATED;
}

static void validate(struct job *job)
{
    const struct instance *old = job->instance;
    const char *old_workspace = old && !old->workspace->solitary ? old->workspace->id : NULL;
    const struct validation_request request = {
        .id = job->order.id,
        .name = job->order.name,
        .service_name = job->order.service_name,
        .workspace_id = job->order.workspace_id ?: old_workspace,
        .spec = job->order.spec,
        .needs_workspace = job->order.needs_workspace,
        .replaces = old,
    };
    struct error err;

    validation_begin(job->manager, &request, &job->validation);
    job->change = compare(job);
    if (!old && !job->order.dry_run && !job->validation.faults.invalid && reserve(job, &err) < 0)
        answer(job, &err);
    else if (validation_finish(job->manager, &request, &job->validation, on_validated, job))
        on_validated(job);
}

/* Whether a creation or a change may have the id of the instance that exists. */
static bool may_replace(const struct job *job)
{
    if (moves(job))
        return job->instance->workspace->solitary && job->order.may_adopt;
    return job->order.kind == ORDER_APPLY ||
           (instance_is_stillborn(job->instance) && !job->order.from_agentarea);
}

static void run(struct job *job)
{
    const struct order *order = &job->order;

    if (job->failure.code) {
        undo_creation(job);
        return;
    }
    job->instance = instance_ref(instance_find(job->manager, order->id));

    /* The caller's right to it was checked when the order was given, and the id may have passed to
     * another workspace since. */
    bool defines = order->kind == ORDER_CREATE || order->kind == ORDER_APPLY;
    bool found = job->instance && (defines || !moves(job));

    if (job->manager->exiting) {
        refuse(job, EAGAIN, "the daemon is stopping or reloading; try again");
    } else if (defines && (!found || may_replace(job))) {
        validate(job);
    } else if (defines) {
        if (order->from_agentarea && !order->dry_run && !moves(job))
            instance_claim_for_agentarea(job->instance);
        refuse(job, EEXIST, "an instance with the id %s exists; delete it, or choose another id",
               order->id);
    } else if (!found) {
        refuse(job, ENOENT, "no instance has the id \"%.128s\"", order->id);
    } else if (order->kind == ORDER_DELETE) {
        delete_instance(job);
    } else {
        job->change = ORDER_UPDATED;
        (order->kind == ORDER_REFRESH ? lifecycle_refresh : lifecycle_start)(job->instance);
        await_start(job);
    }
}

static bool copy_text(const char **slot, const char *text)
{
    *slot = text ? strdup(text) : NULL;
    return *slot || !text;
}

static struct job *job_new(struct manager *manager, const struct order *order)
{
    struct job *job = calloc(1, sizeof *job);
    if (!job)
        return NULL;

    job->manager = manager;
    job->order = *order;
    job->order.spec = cJSON_Duplicate(order->spec, true);

    bool ok = job->order.spec || !order->spec;
    ok &= copy_text(&job->order.id, order->id ?: "");
    ok &= copy_text(&job->order.name, order->name);
    ok &= copy_text(&job->order.service_name, order->service_name);
    ok &= copy_text(&job->order.workspace_id, order->workspace_id);
    if (!ok) {
        job_free(job);
        return NULL;
    }
    return job;
}

void order_submit(struct manager *manager, const struct order *order, order_done_fn *done,
                  void *userdata)
{
    struct job *job = job_new(manager, order);
    struct error err;

    if (!job) {
        const struct order_outcome outcome = { order->id, error_oom(&err), &err };
        if (done)
            done(&outcome, userdata);
        return;
    }
    job->done = done;
    job->userdata = userdata;
    TAILQ_INSERT_TAIL(&manager->instances->jobs, job, link);

    /* A dry run changes nothing, so it needs no turn and holds up no other. */
    int r = order->dry_run ? 1 : queue(job, &err);
    if (r < 0)
        answer(job, &err);
    else if (r > 0)
        run(job);
}

void order_abandon_all(struct manager *manager)
{
    struct instances *instances = manager->instances;
    struct job *job;

    TAILQ_FOREACH(job, &instances->jobs, link)
        job->queued = false;
    map_done(&instances->orders);
    while ((job = TAILQ_FIRST(&instances->jobs)))
        refuse(job, EAGAIN, "the daemon is stopping or reloading; try again");
}
