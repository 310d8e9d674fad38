#include "manager/lifecycle/ticket.h"

#include "base/buf.h"
#include "base/loop.h"
#include "base/str.h"
#include "manager/core/manager.h"
#include "manager/image/image.h"
#include "manager/lifecycle/history.h"
#include "manager/lifecycle/lifecycle.h"
#include "manager/package/package.h"
#include "manager/tenant/workspace.h"

#define TICKETS_MAX 8192
#define TICKETS_MAX_PER_ID 64

static void ticket_free(struct ticket *ticket)
{
    instance_wait_cancel(&ticket->waiter);
    image_wait_cancel(ticket->pull);
    sandbox_request_cancel(ticket->amendment);
    trial_free(ticket->trial);
    history_free(ticket->history);
    package_release(ticket->package);
    image_release(ticket->image);
    validation_done(&ticket->validation);
    instance_draft_done(&ticket->draft);
    instance_unref(ticket->instance);
    event_drop(&ticket->turn);
    free((char *)ticket->order.id);
    free((char *)ticket->order.name);
    free((char *)ticket->order.service_name);
    free((char *)ticket->order.workspace_id);
    cJSON_Delete((cJSON *)ticket->order.spec);
    cJSON_Delete((cJSON *)ticket->order.grants);
    cJSON_Delete(ticket->amended);
    free(ticket);
}

static void on_turn(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct ticket *ticket = arg;

    ticket->step(ticket);
}

/* Returns 1 if it is the ticket's turn now, and 0 if on_turn() will be called when it is. */
static int queue(struct ticket *ticket, struct error *err)
{
    struct map *orders = &ticket->manager->instances->orders;
    struct ticket *last = map_get(orders, ticket->order.id);

    ticket->place = last ? last->place + 1 : 0;
    if (ticket->place >= TICKETS_MAX_PER_ID || orders->len >= TICKETS_MAX)
        return error_say(err, EAGAIN, "too many changes are waiting; try again");
    if (last && !ticket->turn &&
        !(ticket->turn = evtimer_new(ticket->manager->base, on_turn, ticket)))
        return error_oom(err);
    if (map_put(orders, ticket->order.id, ticket) < 0)
        return error_oom(err);

    ticket->queued = true;
    if (last)
        last->next = ticket;
    return !last;
}

void ticket_take_turn(struct ticket *ticket, void (*step)(struct ticket *ticket))
{
    struct error err;
    int r = queue(ticket, &err);

    ticket->step = step;
    if (r < 0)
        ticket_answer(ticket, ticket->failure.code ? &ticket->failure : &err);
    else if (r > 0)
        step(ticket);
}

void ticket_give_up_turn(struct ticket *ticket)
{
    if (!ticket->queued)
        return;
    ticket->queued = false;
    for (struct ticket *behind = ticket->next; behind; behind = behind->next)
        behind->place--;
    if (ticket->next)
        event_active(take_ptr(ticket->next)->turn, 0, 0);
    else
        map_remove(&ticket->manager->instances->orders, ticket->order.id);
}

void ticket_answer(struct ticket *ticket, const struct error *err)
{
    bool has_instance = !err && !ticket->order.dry_run && ticket->order.kind != ORDER_DELETE;
    const struct order_outcome outcome = {
        .id = ticket->order.id,
        .name = ticket->order.name,
        .service_name = ticket->order.service_name,
        .result = err ? error_code(err) : 0,
        .err = err,
        .change = ticket->change,
        .validation = ticket->validated ? &ticket->validation : NULL,
        .rejected = ticket->rejected,
        .stored = ticket->stored,
        .instance = has_instance ? ticket->instance : NULL,
        .trial = ticket->trial,
        .trial_failure = ticket->failure.code ? ticket->failure.text : NULL,
    };

    /* A later order may have taken the gate over, or deleted the instance. */
    if (ticket->closed_gate && ticket->instance->lifecycle &&
        ticket->instance->lifecycle->drained_userdata == ticket)
        gate_open(ticket->instance);
    ticket_give_up_turn(ticket);
    TAILQ_REMOVE(&ticket->manager->instances->tickets, ticket, link);
    if (ticket->done)
        ticket->done(&outcome, ticket->userdata);
    ticket_free(ticket);
}

void ticket_refuse(struct ticket *ticket, int code, const char *fmt, ...)
{
    AUTO_BUF struct buf text = { 0 };
    struct error err;
    va_list ap;

    va_start(ap, fmt);
    buf_vaddf(&text, fmt, ap);
    va_end(ap);
    error_format(&err, code, false, "%s", buf_str(&text));
    ticket_answer(ticket, &err);
}

void ticket_close_gate(struct ticket *ticket, void (*drained)(void *ticket))
{
    ticket->closed_gate = true;
    gate_close(ticket->instance, drained, ticket);
}

void ticket_keep_pinned(struct ticket *ticket, const struct instance *trial)
{
    struct image *image = trial->image ? image_hold(trial->image) : NULL;

    image_release(ticket->image);
    ticket->image = image;
    if (trial->package_pin)
        ticket->package = package_hold_pin(trial, trial->package_pin);
}

/* Whether it keeps its turn while it waits for a tenant's code. */
static bool is_interruptible(const struct ticket *ticket)
{
    return ticket->queued && (ticket->trial || ticket->waiter.instance ||
                              (ticket->closed_gate && ticket->instance->gate == GATE_DRAINING));
}

/* Makes way for an order, or with NULL for the manager's exit. An answer may end or add any ticket,
 * so the search starts again. */
static void interrupt(struct manager *manager, const struct order *order, int code, const char *why)
{
    const bool for_stop = order && order->kind == ORDER_STOP;

    for (struct ticket *ticket = TAILQ_FIRST(&manager->instances->tickets); ticket;) {
        bool meant = (!order || streq(ticket->order.id, order->id)) &&
                     !(for_stop && ticket->order.kind == ORDER_STOP);

        ticket->hurried |= meant;
        ticket->abrupt |= meant && !for_stop;
        if (meant && is_interruptible(ticket)) {
            ticket_refuse(ticket, code, "%s", why);
            ticket = TAILQ_FIRST(&manager->instances->tickets);
        } else {
            ticket = TAILQ_NEXT(ticket, link);
        }
    }
}

void order_interrupt_all(struct manager *manager)
{
    interrupt(manager, NULL, EAGAIN, INSTANCE_EXITING_TEXT);
}

static bool concerns(const struct ticket *ticket, const struct workspace *workspace)
{
    return streq(ticket->order.workspace_id, workspace->id) ||
           (ticket->instance && ticket->instance->workspace == workspace);
}

bool order_is_pending_in(const struct workspace *workspace, bool interrupting)
{
    struct instances *instances = workspace->manager->instances;
    bool pending = false;

    for (struct ticket *ticket = TAILQ_FIRST(&instances->tickets); ticket;) {
        bool meant = concerns(ticket, workspace);

        if (meant && interrupting && (is_interruptible(ticket) || ticket->pull)) {
            ticket_refuse(ticket, EAGAIN, "the workspace is moving to another host; try again");
            ticket = TAILQ_FIRST(&instances->tickets);
            pending = false;
        } else {
            ticket->hurried |= meant && interrupting;
            pending |= meant;
            ticket = TAILQ_NEXT(ticket, link);
        }
    }
    return pending;
}

/* A deletion or a stop must not wait for an install, or for a server that hangs. */
static void clear_the_way(struct manager *manager, const struct order *order)
{
    const struct instance *instance = instance_find(manager, order->id);

    if (!instance || !map_get(&manager->instances->orders, order->id) ||
        (order->workspace_id && !streq(order->workspace_id, instance->workspace->id)))
        return;
    if (order->kind == ORDER_DELETE)
        interrupt(manager, order, ECANCELED, "the instance is being deleted");
    else if (order->kind == ORDER_STOP)
        interrupt(manager, order, EBUSY, "the instance is being stopped");
}

const struct ticket *ticket_next_change(const struct manager *manager,
                                        const struct ticket *previous)
{
    const struct ticket *ticket =
        previous ? TAILQ_NEXT(previous, link) : TAILQ_FIRST(&manager->instances->tickets);

    while (ticket && !(ticket->instance && ticket->draft.name))
        ticket = TAILQ_NEXT(ticket, link);
    return ticket;
}

void ticket_cancel_pulls(const struct instance *instance)
{
    struct instances *instances = instance->manager->instances;

    /* An answer may end or add any ticket, so the search starts again after each. */
    for (struct ticket *ticket = TAILQ_FIRST(&instances->tickets); ticket;) {
        if (ticket->instance == instance && ticket->pull) {
            ticket_refuse(ticket, ECANCELED, "the instance has been deleted");
            ticket = TAILQ_FIRST(&instances->tickets);
        } else {
            ticket = TAILQ_NEXT(ticket, link);
        }
    }
}

static bool copy_text(const char **field, const char *text)
{
    *field = text ? strdup(text) : NULL;
    return *field || !text;
}

static struct ticket *ticket_new(struct manager *manager, const struct order *order)
{
    struct ticket *ticket = calloc(1, sizeof *ticket);
    if (!ticket)
        return NULL;

    ticket->manager = manager;
    ticket->order = *order;
    ticket->order.spec = cJSON_Duplicate(order->spec, true);
    ticket->order.grants = cJSON_Duplicate(order->grants, true);

    bool ok = (ticket->order.spec || !order->spec) && (ticket->order.grants || !order->grants);
    ok &= copy_text(&ticket->order.id, order->id ?: "");
    ok &= copy_text(&ticket->order.name, order->name);
    ok &= copy_text(&ticket->order.service_name, order->service_name);
    ok &= copy_text(&ticket->order.workspace_id, order->workspace_id);
    if (!ok) {
        ticket_free(ticket);
        return NULL;
    }
    return ticket;
}

void order_submit(struct manager *manager, const struct order *order, order_done_fn *done,
                  void *userdata)
{
    struct ticket *ticket = ticket_new(manager, order);
    struct error err;

    if (!ticket) {
        const struct order_outcome outcome = { order->id, error_oom(&err), &err };
        if (done)
            done(&outcome, userdata);
        return;
    }
    clear_the_way(manager, &ticket->order);
    ticket->serial = ++manager->instances->orders_given;
    ticket->hurried = ticket->abrupt = order->from_dataplane;
    ticket->done = done;
    ticket->userdata = userdata;
    TAILQ_INSERT_TAIL(&manager->instances->tickets, ticket, link);

    /* A dry run changes nothing, so it needs no turn and holds up no other. */
    if (order->dry_run)
        order_run(ticket);
    else
        ticket_take_turn(ticket, order_run);
}

void order_abandon_all(struct manager *manager)
{
    struct instances *instances = manager->instances;
    struct ticket *ticket;

    TAILQ_FOREACH(ticket, &instances->tickets, link)
        ticket->queued = false;
    map_done(&instances->orders);
    while ((ticket = TAILQ_FIRST(&instances->tickets)))
        ticket_refuse(ticket, EAGAIN, INSTANCE_EXITING_TEXT);
}
