/* The orders that take an instance out of service, and put it back. */
#include "manager/lifecycle/lifecycle.h"
#include "manager/lifecycle/record.h"
#include "manager/lifecycle/ticket.h"

static void on_halted(void *userdata)
{
    struct ticket *ticket = userdata;

    index_release_permit(ticket->instance);
    ticket_answer(ticket, NULL);
}

static void on_stored(int result, const struct error *err, void *userdata)
{
    struct ticket *ticket = userdata;
    struct instance *instance = ticket->instance;

    if (result >= 0)
        instance->stopped = ticket->order.kind == ORDER_STOP;
    record_thaw(instance);
    if (result < 0) {
        if (instance->stopped)
            index_release_permit(instance);
        ticket_answer(ticket, err);
    } else if (instance->stopped) {
        lifecycle_halt(instance, on_halted, ticket);
    } else {
        change_restart(ticket);
    }
}

static void store(void *userdata)
{
    struct ticket *ticket = userdata;
    struct error err;

    ticket->change = ORDER_UPDATED;
    if (record_set_stopped(ticket->instance, ticket->order.kind == ORDER_STOP, on_stored, ticket,
                           &err) < 0)
        on_stored(error_code(&err), &err, ticket);
}

void service_stop(struct ticket *ticket)
{
    if (ticket->instance->stopped)
        ticket_answer(ticket, NULL);
    else if (ticket->abrupt)
        store(ticket);
    else
        ticket_close_gate(ticket, store);
}

void service_start(struct ticket *ticket)
{
    struct instance *instance = ticket->instance;
    struct error err;

    if (!instance->stopped && instance->state == INSTANCE_FAILED)
        change_restart(ticket);
    else if (!instance->stopped)
        ticket_answer(ticket, NULL);
    else if (spec_needs_sandbox(&instance->spec) && permit_take(instance, &err) < 0)
        ticket_answer(ticket, &err);
    else
        store(ticket);
}
