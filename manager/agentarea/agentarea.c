#include "manager/agentarea/agentarea.h"

#include "base/log.h"
#include "base/str.h"
#include "manager/agentarea/internal.h"
#include "manager/audit/audit.h"
#include "manager/core/manager.h"
#include "manager/lifecycle/events.h"

struct submission {
    struct manager *manager;
    enum order_kind kind;
    char *id, *name, *workspace;
};

static void submission_free(struct submission *submission)
{
    free(submission->id);
    free(submission->name);
    free(submission->workspace);
    free(submission);
}

DEFINE_CLEANUP(struct submission *, submission_free)

static void on_outcome(const struct order_outcome *outcome, void *userdata)
{
    CLEANUP(submission_freep) struct submission *submission = userdata;
    struct manager *manager = submission->manager;
    bool deleting = submission->kind == ORDER_DELETE;
    const struct audit_change change = {
        .workspace = submission->workspace,
        .instance = submission->id,
        .token = "agentarea",
        .action = deleting ? "DELETE /instances/{id}" : "PUT /instances/{id}",
    };

    if (outcome->result >= 0 && (deleting || outcome->change != ORDER_UNCHANGED))
        audit_change(manager, &change);
    if (outcome->result >= 0 || outcome->result == (deleting ? -ENOENT : -ECANCELED))
        return;

    /* One that did not get to run is still there, speaks for itself, and is tried again. */
    const struct instance *instance = instance_find(manager, submission->id);
    if (!deleting && !outcome->rejected && instance &&
        (instance->state == INSTANCE_FAILED || manager->exiting))
        return;

    log_write(LOG_LEVEL_WARN, submission->workspace, submission->id, "AgentArea's %s failed: %s",
              deleting ? "deletion" : "request", outcome->err->text);
    if (!deleting)
        reconcile_readmit(manager, submission->id);
    events_refusal(manager, &(struct events_refusal){ .id = submission->id,
                                                      .name = submission->name,
                                                      .workspace_id = submission->workspace,
                                                      .reason = outcome->err->text });
}

void agentarea_order(struct manager *manager, const struct order *order)
{
    (manager->agentarea->intercept ?: agentarea_carry_out)(manager, order);
}

void agentarea_intercept(struct manager *manager, agentarea_order_fn *intercept)
{
    manager->agentarea->intercept = intercept;
}

void agentarea_carry_out(struct manager *manager, const struct order *given)
{
    const struct instance *existing = instance_find(manager, given->id);
    struct order order = *given;

    if (str_empty(order.name))
        order.name = existing ? existing->name : order.id;
    /* As in the Go manager, it is the display name here and the id in POST /instances. Whichever
     * came first stays, so that the second does not restart the server. */
    order.service_name = existing ? existing->service_name : order.name;
    order.may_adopt = true;
    order.from_agentarea = true;

    CLEANUP(submission_freep) struct submission *submission = calloc(1, sizeof(*submission));
    if (!submission || str_set(&submission->id, order.id) < 0 ||
        str_set(&submission->name, order.name) < 0 ||
        str_set(&submission->workspace, order.workspace_id) < 0) {
        log_write(LOG_LEVEL_ERROR, NULL, order.id, "out of memory; AgentArea's request is dropped");
        return;
    }
    submission->manager = manager;
    submission->kind = order.kind;
    order_submit(manager, &order, on_outcome, take_ptr(submission));
}

int agentarea_start(struct manager *manager, struct error *err)
{
    const struct settings *settings = &manager->settings;

    manager->agentarea = calloc(1, sizeof(*manager->agentarea));
    if (!manager->agentarea)
        return error_oom(err);
    if (manager->postgres && !settings->skip_instance_sync && reconcile_start(manager, err) < 0)
        return error_code(err);
    return settings->redis_url ? intake_start(manager, err) : 0;
}

void agentarea_stop(struct manager *manager)
{
    if (!manager->agentarea)
        return;
    intake_stop(manager);
    reconcile_stop(manager);
    free(take_ptr(manager->agentarea));
}
