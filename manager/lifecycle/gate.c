/* Holds an instance's new calls while its server is replaced. Its copies' gates go with its own. */
#include "base/clock.h"
#include "base/loop.h"
#include "manager/core/manager.h"
#include "manager/instance/index.h"
#include "manager/lifecycle/copies.h"
#include "manager/lifecycle/lifecycle.h"
#include "manager/workers/assignment.h"

/* The question is repeated, so the worker keeps no state for it, and may be replaced meanwhile. */
#define ASK_EVERY_MS 10

static void set_gate(struct instance *instance, enum instance_gate gate)
{
    event_drop(&instance->lifecycle->drain);
    instance->gate = gate;
    assignment_update(instance);
}

static bool has_draining_copy(const struct instance *instance)
{
    for (struct instance *copy = NULL; (copy = copy_next(instance->manager, instance, copy));)
        if (copy->gate == GATE_DRAINING)
            return true;
    return false;
}

static void end_drain(struct instance *instance)
{
    struct lifecycle *l = instance->lifecycle;

    set_gate(instance, GATE_CLOSED);
    if (l->drained)
        l->drained(l->drained_userdata);
}

void gate_note_drained(struct instance *instance)
{
    if (instance->gate == GATE_DRAINING && !has_draining_copy(instance))
        end_drain(instance);
}

static void on_drain_due(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct instance *instance = arg;
    struct lifecycle *l = instance->lifecycle;
    const bool serves = instance->state == INSTANCE_RUNNING && instance->sandbox &&
                        instance->spec.sessions != SPEC_SESSIONS_ATTACHED;

    if ((!serves && !has_draining_copy(instance)) || clock_now_ms() >= l->drain_until_ms ||
        timer_set(&l->drain, instance->manager->base, ASK_EVERY_MS, on_drain_due, instance) < 0)
        end_drain(instance);
    else if (serves)
        assignment_ask_drained(instance);
}

void gate_close(struct instance *instance, void (*drained)(void *userdata), void *userdata)
{
    struct lifecycle *l = instance->lifecycle;

    lifecycle_thaw(instance); /* a call may be on its way to it */
    l->drained = drained;
    l->drained_userdata = userdata;
    l->drain_until_ms = clock_now_ms() + instance->manager->settings.shutdown_timeout_ms;
    set_gate(instance, GATE_DRAINING);
    for (struct instance *copy = NULL; (copy = copy_next(instance->manager, instance, copy));)
        gate_close(copy, NULL, NULL);
    on_drain_due(-1, 0, instance);
}

void gate_open(struct instance *instance)
{
    if (instance->state == INSTANCE_FAILED || instance->spec.type == SPEC_REMOTE)
        index_release_permit(instance);
    instance->gate = GATE_OPEN;
    copies_follow(instance); /* before the calls that waited are let in */
    for (struct instance *copy = NULL; (copy = copy_next(instance->manager, instance, copy));)
        gate_open(copy);
    if (instance_runs_only_copies(instance))
        index_release_permit(instance);
    set_gate(instance, GATE_OPEN);
}
