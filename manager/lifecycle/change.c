/* The orders that change an instance that exists, so that no call is lost:
 *
 *     pull -> install -> trial -> drain -> store -> start -> answer
 *     `---- the old serves ----'  `------ calls wait ------'
 *                                                     `-> store the old -> start it -> refuse
 *
 * The ticket's draft and history are what the instance is to have. The switch swaps them with the
 * instance's, so going back is the same step again. */
#include "base/clock.h"
#include "base/log.h"
#include "base/str.h"
#include "manager/core/manager.h"
#include "manager/image/image.h"
#include "manager/lifecycle/copies.h"
#include "manager/lifecycle/history.h"
#include "manager/lifecycle/lifecycle.h"
#include "manager/lifecycle/plan.h"
#include "manager/lifecycle/record.h"
#include "manager/lifecycle/ticket.h"
#include "manager/lifecycle/trial.h"
#include "manager/package/package.h"
#include "manager/tenant/workspace.h"
#include "manager/workers/assignment.h"

#include <inttypes.h>

static void store(struct ticket *ticket);

static bool is_serving(const struct instance *instance)
{
    return (instance_is_up(instance) || instance->state == INSTANCE_SLEEPING) &&
           spec_needs_sandbox(&instance->spec) && instance->spec.sessions != SPEC_SESSIONS_ATTACHED;
}

static bool moves(const struct ticket *ticket)
{
    return ticket->draft.workspace != ticket->instance->workspace;
}

/* Whether there is a server to keep if the new one fails. AgentArea's table says what is wanted,
 * and expects to hear that it has failed. */
static bool has_way_back(const struct ticket *ticket)
{
    return is_serving(ticket->instance) && !moves(ticket) && !ticket->order.from_agentarea &&
           !ticket->hurried && spec_needs_sandbox(&ticket->draft.spec);
}

static void refuse_untouched(struct ticket *ticket, const struct error *why)
{
    instance_logf(ticket->instance, "bulkhead: a change has failed, and nothing was changed");
    ticket_refuse(ticket, why->code, "the instance is left as it was: %s", why->text);
}

static void on_started(struct instance_waiter *waiter, const struct error *failure)
{
    struct ticket *ticket = CONTAINER_OF(waiter, struct ticket, waiter);
    const struct error *first = &ticket->failure;

    if (first->code && failure) {
        ticket_refuse(ticket, failure->code,
                      "the change failed, and so did the way back; the instance's error says why "
                      "that did. The new version: %s",
                      first->text);
    } else if (first->code) {
        ticket_refuse(ticket, first->code,
                      "the new version failed, so the old one was put back, with the files as they "
                      "are now: %s",
                      first->text);
    } else if (failure && ticket->way_back && ticket->instance->state == INSTANCE_FAILED) {
        ticket->failure = *failure;
        store(ticket);
    } else {
        ticket_answer(ticket, failure);
    }
}

static void await_start(struct ticket *ticket)
{
    struct error err;

    if (!ticket->way_back)
        ticket_give_up_turn(ticket);
    ticket->waiter.ready = on_started;
    int r = instance_wait(ticket->instance, &ticket->waiter, &err);
    if (r <= 0)
        on_started(&ticket->waiter, r < 0 ? &err : NULL);
}

/* Returns false once it has answered. */
static bool swap(struct ticket *ticket, int result, const struct error *failure)
{
    struct instance *instance = ticket->instance;
    struct error err;

    if (result < 0 || index_swap(instance, &ticket->draft, &err) < 0) {
        record_thaw(instance);
        ticket_answer(ticket, result < 0 ? failure : &err);
        return false;
    }
    ticket->stored = true;
    SWAP(instance->history, ticket->history);
    SWAP(instance->updated_at_ms, ticket->made_at_ms);
    instance->from_agentarea |= ticket->order.from_agentarea;
    log_write(LOG_LEVEL_INFO, instance->workspace->id, instance->id, "%s revision %" PRIu64,
              ticket->failure.code ? "put back to" : "updated to",
              history_revision(instance->history));
    return true;
}

static void on_stored(int result, const struct error *failure, void *userdata)
{
    struct ticket *ticket = userdata;
    struct instance *instance = ticket->instance;

    if (!swap(ticket, result, failure))
        return;
    lifecycle_forget(instance);
    if (moves(ticket)) {
        lifecycle_relaunch(instance);
        record_purge(ticket->draft.workspace, ticket->draft.key, NULL, NULL);
    } else if (ticket->failure.code && ticket->slept) {
        lifecycle_sleep(instance);
    } else {
        lifecycle_start(instance);
    }
    /* The draft now holds what the instance had, and claims that name while it may be put back. */
    if (!ticket->way_back)
        instance_draft_done(&ticket->draft);
    record_thaw(instance);
    if (instance->stopped || instance->state == INSTANCE_SLEEPING || ticket->order.from_dataplane)
        on_started(&ticket->waiter, NULL);
    else
        await_start(ticket);
}

static void store(struct ticket *ticket)
{
    const struct record_change change = { &ticket->draft, ticket->history, ticket->made_at_ms,
                                          .restarts = true };
    struct error err;

    if (record_replace(ticket->instance, &change, on_stored, ticket, &err) < 0)
        ticket_answer(ticket, &err);
}

static void on_drained(void *ticket)
{
    store(ticket);
}

static bool same_version(const struct instance *a, const struct instance *b)
{
    return streq(a->image_pin, b->image_pin) &&
           streq(a->package ? package_version(a->package) : NULL,
                 b->package ? package_version(b->package) : NULL);
}

/* An instance that moves leaves its past behind, and the data plane's past is AgentArea's. A retry
 * or a refresh may change nothing. */
static int make_history(struct ticket *ticket, struct error *err)
{
    struct instance *instance = ticket->instance;
    bool same = streq(ticket->draft.spec.text, instance->spec.text) &&
                (!ticket->trial || same_version(ticket->trial, instance));

    ticket->made_at_ms = clock_wall_ms();
    if (moves(ticket) || instance->from_dataplane)
        return 0;
    if (same || instance->spec.refusal)
        return history_load(instance, history_to_json(instance->history), &ticket->history, err);
    return history_extend(instance, &ticket->history, err);
}

static void begin_switch(struct ticket *ticket)
{
    const struct instance *trial = ticket->trial;
    struct instance_draft *draft = &ticket->draft;
    struct error err;

    if (make_history(ticket, &err) < 0 || (trial &&
                                           (str_set(&draft->image_pin, trial->image_pin) < 0 ||
                                            str_set(&draft->package_pin, trial->package_pin) < 0) &&
                                           error_oom(&err))) {
        ticket_answer(ticket, &err);
        return;
    }
    if (trial) {
        draft->transport = trial->transport;
        ticket_keep_pinned(ticket, trial);
    }
    trial_free(take_ptr(ticket->trial));

    ticket->way_back = has_way_back(ticket);
    ticket->slept = ticket->instance->state == INSTANCE_SLEEPING;
    if (is_serving(ticket->instance) && !moves(ticket) && !ticket->abrupt)
        ticket_close_gate(ticket, on_drained);
    else
        store(ticket);
}

/* A server may need what its volumes hold, so then only a real start can tell. */
static bool is_refuted(struct ticket *ticket, const struct error *err)
{
    if (err && !spec_has_storage(&ticket->draft.spec)) {
        instance_logf(ticket->instance, "bulkhead: the trial has failed, and the server goes on");
        ticket_refuse(ticket, err->code,
                      "the old server goes on, since a trial on a scratch root failed (`bulkhead "
                      "stop` first to do without one): %s",
                      err->text);
        return true;
    }
    if (err)
        instance_logf(ticket->instance, "bulkhead: the trial has failed, perhaps for want of its "
                                        "volumes or mounts; going on without it");
    return false;
}

static void on_tried(void *ticket, const struct error *err)
{
    if (!is_refuted(ticket, err))
        begin_switch(ticket);
}

static void on_checked(void *userdata, const struct error *err)
{
    struct ticket *ticket = userdata;

    if (err)
        ticket->failure = *err;
    ticket_answer(ticket, NULL);
}

static void on_prepared(void *userdata, const struct error *err)
{
    struct ticket *ticket = userdata;
    bool checking = ticket->order.kind == ORDER_CHECK;

    if (checking && !err && !same_version(ticket->trial, ticket->instance))
        ticket->change = ORDER_UPDATED;

    if (err)
        refuse_untouched(ticket, err);
    else if (checking && ticket->change == ORDER_UPDATED)
        trial_run(ticket->trial, true, on_checked);
    else if (checking)
        on_checked(ticket, NULL);
    else if (has_way_back(ticket) && instance_is_up(ticket->instance))
        trial_run(ticket->trial, false, on_tried);
    else
        begin_switch(ticket);
}

static bool looks_up_anew(const struct ticket *ticket)
{
    return ticket->order.kind == ORDER_REFRESH || ticket->order.kind == ORDER_CHECK;
}

static void prepare(struct ticket *ticket, trial_fn *prepared)
{
    struct error err;

    if (trial_prepare(ticket->instance, &ticket->draft, looks_up_anew(ticket), prepared, ticket,
                      &ticket->trial, &err) < 0)
        ticket_answer(ticket, &err);
}

/* Starts the order over, since anything may have happened while it had no turn. */
static void run_again(struct ticket *ticket)
{
    if (ticket->instance->state == INSTANCE_DELETED) {
        ticket_refuse(ticket, ECANCELED, "the instance has been deleted");
    } else if (!looks_up_anew(ticket) && ticket->instance->last_order > ticket->serial) {
        ticket_refuse(
            ticket, ECANCELED,
            "a later change overtook this one while its image was pulled; make it again if "
            "it is still wanted");
    } else {
        instance_unref(take_ptr(ticket->instance));
        order_run(ticket);
    }
}

static void on_pulled(void *userdata, int result, struct image *image, const struct error *err)
{
    struct ticket *ticket = userdata;

    ticket->pull = NULL;
    ticket->image = image;
    if (result < 0)
        ticket_refuse(ticket, EIO, "%s; the instance is left as it was", err->text);
    else
        ticket_take_turn(ticket, run_again);
}

/* Returns false if the image is there. A pull may be slow, so the ticket gives up its turn. */
static bool pull_first(struct ticket *ticket)
{
    struct image_request request = launch_describe_image(ticket->instance, &ticket->draft.spec);
    struct error err;

    request.digest = ticket->draft.image_pin;
    if (!request.reference || ticket->image ||
        (!looks_up_anew(ticket) &&
         image_find(ticket->manager, &request, &ticket->image, &err) != -ENOENT))
        return false;

    instance_logf(ticket->instance, "bulkhead: pulling %s", request.reference);
    if (image_pull(ticket->manager, &request, on_pulled, ticket, &ticket->pull, &err) < 0) {
        on_pulled(ticket, error_code(&err), NULL, &err);
        return true;
    }
    ticket->validated = false;
    validation_done(&ticket->validation);
    instance_draft_done(&ticket->draft);
    ticket_give_up_turn(ticket);
    return true;
}

static void on_amended(void *userdata, UNUSED int result, UNUSED const struct error *err)
{
    struct ticket *ticket = userdata;

    ticket->amendment = NULL;
    ticket_answer(ticket, NULL);
}

static bool same_tools(const struct spec_tools *a, const struct spec_tools *b)
{
    return a->has_allow == b->has_allow && a->pin == b->pin && strv_equal(&a->allow, &b->allow) &&
           strv_equal(&a->deny, &b->deny);
}

static void on_stored_live(int result, const struct error *failure, void *userdata)
{
    struct ticket *ticket = userdata;
    struct instance *instance = ticket->instance;

    /* A start may have learnt these meanwhile. */
    if (result >= 0 && instance_draft_keep_pins(&ticket->draft, instance) == 0)
        ticket->draft.transport = instance->transport;
    if (!swap(ticket, result, failure))
        return;
    record_thaw(instance);

    bool tools_changed = !same_tools(&instance->spec.tools, &ticket->draft.spec.tools);
    assignment_amend(instance, tools_changed);
    copies_follow(instance);
    copies_amend(instance, tools_changed);
    if (!lifecycle_amend(instance, on_amended, ticket, &ticket->amendment))
        ticket_answer(ticket, NULL);
}

bool change_is_live(const struct instance *instance, const char *name, const char *service_name,
                    const struct spec *spec)
{
    return is_serving(instance) && streq(name, instance->name) &&
           streq(service_name, instance->service_name) && spec_runs_the_same(spec, &instance->spec);
}

static bool is_live(const struct ticket *ticket)
{
    const struct instance *instance = ticket->instance;
    const struct instance_draft *draft = &ticket->draft;

    return !moves(ticket) && streq(draft->image_pin, instance->image_pin) &&
           streq(draft->package_pin, instance->package_pin) &&
           change_is_live(instance, draft->name, draft->service_name, &draft->spec);
}

static void change_live(struct ticket *ticket)
{
    struct error err;

    ticket->draft.transport = ticket->instance->transport;
    int r = make_history(ticket, &err);
    const struct record_change change = { &ticket->draft, ticket->history, ticket->made_at_ms };
    if (r < 0 || record_replace(ticket->instance, &change, on_stored_live, ticket, &err) < 0)
        ticket_answer(ticket, &err);
}

void change_apply(struct ticket *ticket)
{
    struct instance *instance = ticket->instance;
    bool prepares = instance->has_run && !moves(ticket) && !ticket->hurried &&
                    ticket->change != ORDER_UNCHANGED && spec_needs_sandbox(&ticket->draft.spec);

    if (prepares && !is_live(ticket) && pull_first(ticket))
        return;
    instance->last_order = ticket->serial;
    if (is_live(ticket))
        change_live(ticket);
    else if (prepares)
        prepare(ticket, on_prepared);
    else
        begin_switch(ticket);
}

static void on_drained_for_restart(void *userdata)
{
    struct ticket *ticket = userdata;

    copies_rest(ticket->instance);
    lifecycle_start(ticket->instance);
    await_start(ticket);
}

static void on_tried_for_restart(void *userdata, const struct error *err)
{
    struct ticket *ticket = userdata;

    if (is_refuted(ticket, err))
        return;
    trial_free(take_ptr(ticket->trial));
    ticket_close_gate(ticket, on_drained_for_restart);
}

static void on_prepared_for_restart(void *userdata, const struct error *err)
{
    struct ticket *ticket = userdata;

    if (err)
        refuse_untouched(ticket, err);
    else
        trial_run(ticket->trial, false, on_tried_for_restart);
}

/* All that can be new is its secrets, and the old values are gone once its server is. */
void change_restart(struct ticket *ticket)
{
    struct instance *instance = ticket->instance;
    const struct secrets_request secrets = plan_secrets(&instance->spec, NULL, NULL);
    struct error err;

    ticket->change = ORDER_UPDATED;
    if (!is_serving(instance) || ticket->abrupt)
        on_drained_for_restart(ticket);
    else if (ticket->hurried || !instance_is_up(instance) || !secrets_needed(&secrets))
        ticket_close_gate(ticket, on_drained_for_restart);
    else if (instance_draft_of(&ticket->draft, instance, &err) < 0)
        ticket_answer(ticket, &err);
    else
        prepare(ticket, on_prepared_for_restart);
}

void change_refresh(struct ticket *ticket)
{
    struct instance *instance = ticket->instance;
    bool checking = ticket->order.kind == ORDER_CHECK;
    struct error err;

    if (!spec_needs_sandbox(&instance->spec) || instance->spec.refusal) {
        if (checking)
            ticket_answer(ticket, NULL);
        else
            change_restart(ticket);
        return;
    }
    if (instance_draft_of(&ticket->draft, instance, &err) < 0) {
        ticket_answer(ticket, &err);
        return;
    }
    free(take_ptr(ticket->draft.image_pin));
    free(take_ptr(ticket->draft.package_pin));
    ticket->draft.transport = instance->spec.transport;
    ticket->change = checking ? ORDER_UNCHANGED : ORDER_UPDATED;
    if (!pull_first(ticket))
        prepare(ticket, on_prepared);
}
