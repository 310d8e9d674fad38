/* Picks a stored instance up where the last manager left it. */
#include "base/loop.h"
#include "base/str.h"
#include "manager/core/manager.h"
#include "manager/instance/index.h"
#include "manager/instance/log.h"
#include "manager/lifecycle/lifecycle.h"
#include "manager/lifecycle/plan.h"
#include "manager/tenant/workspace.h"

/* Whether a sandbox that an earlier manager left is still what the instance should have. */
static bool can_go_on(struct instance *instance, struct sandbox *sandbox)
{
    char note[SANDBOX_NOTE_MAX + 1];

    plan_note(instance, note);
    return !instance->spec.refusal && !instance->workspace->damaged &&
           !(instance->parent && instance->parent->stopped) &&
           streq(sandbox_info(sandbox)->note, note) && sandbox_next_process(sandbox, NULL) &&
           instance->transport != SPEC_TRANSPORT_DETECT &&
           instance_log_recall_masks(instance->log) >= 0;
}

static void take_over(struct instance *instance, struct sandbox *sandbox)
{
    struct lifecycle *l = instance->lifecycle;

    l->started_us = clock_now_us();
    lifecycle_launched(instance, sandbox);
    if (l->then != THEN_UNASKED)
        return;

    /* To the outside nothing has happened to one that was running, so nothing is published. */
    if (sandbox_info(sandbox)->started_ms == instance->ready_sandbox_ms &&
        instance->ready_sandbox_ms) {
        uint64_t age_ms = clock_wall_ms() - instance->ready_sandbox_ms;

        evtimer_del(l->timer);
        l->ready_ms = clock_now_ms() - MIN(age_ms, LIFECYCLE_STABLE_MS);
        instance->last_used_ms = clock_now_ms();
        instance->state = INSTANCE_RUNNING;
        instance->health.healthy = instance->health.reachable = true;
        watch_begin(instance);
    }
    lifecycle_serve(instance);
    /* The last manager may have stored new limits, and ended before it could apply them. */
    lifecycle_amend(instance, NULL, NULL, NULL);
}

void lifecycle_adopt(struct instance *instance)
{
    struct sandbox *sandbox =
        sandbox_adopt(instance->manager, instance->key, &lifecycle_sandbox_hooks, instance);
    struct error err;

    if (!instance->parent || sandbox)
        launch_hold_pinned(instance);
    if (sandbox && instance->state == INSTANCE_STARTING && can_go_on(instance, sandbox) &&
        permit_take(instance, &err) >= 0)
        take_over(instance, sandbox);
    else
        sandbox_free(sandbox);
}

void lifecycle_resume(struct instance *instance)
{
    if (instance->sandbox || instance->stopped)
        return;
    if (instance->parent) {
        instance->state = INSTANCE_SLEEPING;
        return;
    }
    if (instance->spec.refusal || instance->workspace->damaged ||
        lifecycle_awaits_volumes(instance)) {
        lifecycle_begin(instance);
        return;
    }
    if (!spec_needs_sandbox(&instance->spec))
        instance->state = INSTANCE_RUNNING;
    else if (instance->state != INSTANCE_SLEEPING || !watch_idle_timeout_ms(instance))
        instance->state = INSTANCE_VALIDATING;

    if (instance->state == INSTANCE_VALIDATING)
        lifecycle_begin(instance);
    else
        instance->health.healthy = true;
}
