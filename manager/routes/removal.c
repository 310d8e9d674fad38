/* Removing a workspace. The intent is stored first, together with the end of its tokens and
 * secrets, so that a crash at any later point is made good by the next start. Its row goes last,
 * since that frees its uid for another tenant. */
#include "manager/routes/removal.h"
#include "base/clock.h"
#include "base/log.h"
#include "manager/agentarea/agentarea.h"
#include "manager/api/api.h"
#include "manager/core/manager.h"
#include "manager/core/store.h"
#include "manager/image/image.h"
#include "manager/instance/failed_logs.h"
#include "manager/lifecycle/order.h"
#include "manager/package/package.h"
#include "manager/routes/internal.h"
#include "manager/sandbox/sandbox.h"
#include "manager/tenant/secrets.h"

#include <event2/event.h>

enum {
    RETRY_MS = 5000,
    RECHECK_MS = 500,
    WAITERS_MAX = 8,
};

struct workspace_removal {
    struct workspace *workspace;
    struct event *next_step;
    size_t busy;  /* commits, orders and requests whose answers are to come */
    bool stalled; /* a step has failed, and next_step is set for the retry */
    struct sandbox_request *deleting_files;
    struct api_request *waiters[WAITERS_MAX];
    size_t waiter_count;
};

static void removal_free(struct workspace_removal *removal)
{
    if (!removal)
        return;
    sandbox_request_cancel(removal->deleting_files);
    event_free(removal->next_step);
    free(removal);
}

static void answer_waiters(struct workspace_removal *removal, const struct error *err)
{
    while (removal->waiter_count > 0) {
        struct api_request *req = removal->waiters[--removal->waiter_count];
        if (err)
            api_reply_failure(req, "workspace_deletion_failed", err);
        else
            api_reply_done(req, "workspace deleted", "workspace_id", removal->workspace->id);
    }
}

static void stall(struct workspace_removal *removal, const struct error *err)
{
    log_write(LOG_LEVEL_ERROR, removal->workspace->id, NULL, "remove the workspace: %s", err->text);
    answer_waiters(removal, err);
    removal->stalled = true;
    evtimer_add(removal->next_step, TIMEVAL_MS(RETRY_MS));
}

static void schedule(struct workspace_removal *removal)
{
    if (!removal->stalled)
        evtimer_add(removal->next_step, TIMEVAL_MS(0));
}

static void on_row_deleted(int result, const struct error *err, void *userdata)
{
    struct workspace_removal *removal = userdata;
    struct workspace *workspace = removal->workspace;

    removal->busy--;
    if (result < 0) {
        stall(removal, err);
        return;
    }
    if (!workspace->solitary && !workspace->away)
        log_write(LOG_LEVEL_INFO, workspace->id, NULL, "workspace removed");
    failed_logs_forget(workspace->manager, workspace->id);
    answer_waiters(removal, NULL);
    if (workspace->holders == 0) {
        removal_free(removal);
        workspace_forget(workspace);
    }
}

static void on_files_deleted(void *userdata, int result, const struct error *failure)
{
    struct workspace_removal *removal = userdata;
    struct workspace *workspace = removal->workspace;

    removal->deleting_files = NULL;
    removal->busy--;
    if (result < 0) {
        stall(removal, failure);
        return;
    }

    struct error err = { 0 };
    int r = workspace->solitary ? 0 : image_remove_private(workspace->manager, workspace->id, &err);
    if (r > 0) {
        evtimer_add(removal->next_step, TIMEVAL_MS(RECHECK_MS));
        return;
    }
    if (r < 0 || package_forget_workspace(workspace->manager, workspace->slot, &err) < 0) {
        stall(removal, &err);
        return;
    }

    struct store_batch *batch = store_batch_new();
    store_batch_add(batch, "DELETE FROM workspaces WHERE id = ?", STORE_TEXT(workspace->id));
    if (store_commit(workspace->manager->store, batch, on_row_deleted, removal, &err) < 0)
        stall(removal, &err);
    else
        removal->busy++;
}

static void on_instance_deleted(const struct order_outcome *outcome, void *userdata)
{
    struct workspace_removal *removal = userdata;

    removal->busy--;
    if (outcome->result < 0 && outcome->result != -ENOENT)
        stall(removal, outcome->err);
    else
        schedule(removal);
}

/* By id, since an order may free instances before it returns. */
static void delete_instances(struct workspace_removal *removal)
{
    struct manager *manager = removal->workspace->manager;
    AUTO_STRV struct strv ids = { 0 };

    for (struct instance *instance = NULL; (instance = instance_next(manager, instance));)
        if (instance->workspace == removal->workspace && strv_add(&ids, instance->id) < 0)
            stall(removal, &(struct error){ .code = ENOMEM, .text = "out of memory" });

    /* A holder that is no instance of it yet may be an order that is about to make one. */
    if (ids.len == 0 && !removal->stalled)
        evtimer_add(removal->next_step, TIMEVAL_MS(RECHECK_MS));

    removal->busy += ids.len;
    STRV_FOREACH(id, &ids) {
        const struct order order = {
            .kind = ORDER_DELETE,
            .id = id,
            .workspace_id = removal->workspace->id,
        };
        agentarea_withdraw(manager, id);
        order_submit(manager, &order, on_instance_deleted, removal);
    }
}

static void on_next_step(UNUSED int fd, UNUSED short what, void *arg)
{
    struct workspace_removal *removal = arg;
    struct workspace *workspace = removal->workspace;
    struct error err = { 0 };

    removal->stalled = false;
    if (removal->busy > 0 || workspace->manager->exiting)
        return;
    if (workspace->holders > 0)
        delete_instances(removal); /* the last holder's release brings us back */
    else if (sandbox_delete_workspace(workspace->manager, workspace->slot, on_files_deleted,
                                      removal, &removal->deleting_files, &err) < 0)
        stall(removal, &err);
    else
        removal->busy++;
}

static struct workspace_removal *removal_of(struct workspace *workspace)
{
    if (workspace->removal)
        return workspace->removal;

    struct workspace_removal *removal = calloc(1, sizeof(*removal));
    if (!removal)
        return NULL;
    removal->workspace = workspace;
    removal->next_step = evtimer_new(workspace->manager->base, on_next_step, removal);
    if (!removal->next_step) {
        free(removal);
        return NULL;
    }
    return workspace->removal = removal;
}

/* Carries on a removal that needs no more consent: one found in the store, or that of a solitary
 * workspace. Does its work later, from the loop, and so never while the manager is stopping. */
static void removal_continue(struct workspace *workspace)
{
    struct workspace_removal *removal = removal_of(workspace);

    workspace->removing = true;
    if (removal)
        schedule(removal);
    else
        log_write(LOG_LEVEL_ERROR, workspace->id, NULL,
                  "out of memory; the workspace will be removed at the next start");
}

static void on_intent_stored(int result, const struct error *err, void *userdata)
{
    struct workspace_removal *removal = userdata;
    struct workspace *workspace = removal->workspace;

    removal->busy--;
    if (result < 0) {
        answer_waiters(removal, err);
        workspace->removing = false;
        removal_free(take_ptr(workspace->removal));
    } else {
        workspace_tell_fronts(workspace);
        tokens_revoke_workspace(workspace->manager, workspace);
        secrets_forget_workspace(workspace->manager, workspace);
        schedule(removal);
    }
    workspace_release(workspace);
}

static void store_intent(struct workspace_removal *removal)
{
    struct workspace *workspace = workspace_hold(removal->workspace);
    struct store_batch *batch = store_batch_new();
    struct error err = { 0 };

    workspace->removing = true;
    removal->busy++;
    workspace_save(workspace, batch);
    store_batch_add(batch, "UPDATE workspaces SET removing = 1 WHERE id = ?",
                    STORE_TEXT(workspace->id));
    store_batch_add(batch, "DELETE FROM tokens WHERE workspace = ?", STORE_TEXT(workspace->id));
    store_batch_add(batch, "DELETE FROM secrets WHERE workspace = ?", STORE_TEXT(workspace->id));
    if (store_commit(workspace->manager->store, batch, on_intent_stored, removal, &err) < 0)
        on_intent_stored(error_code(&err), &err, removal);
}

void removal_request(struct workspace *workspace, struct api_request *req)
{
    struct workspace_removal *removal = removal_of(workspace);

    if (!removal) {
        api_reply_json(req, 500, NULL);
        return;
    }
    if (removal->waiter_count == WAITERS_MAX) {
        api_reply_error(req, 409, "workspace_deletion_failed",
                        "workspace %s is being removed already", workspace->id);
        return;
    }
    removal->waiters[removal->waiter_count++] = req;
    removal->stalled = false;
    if (workspace->removing)
        schedule(removal);
    else
        store_intent(removal);
}

void removal_start(struct manager *manager)
{
    workspace_on_unheld(manager, removal_continue);
}

void removal_resume(struct manager *manager)
{
    for (struct workspace *w = NULL; (w = workspace_next_any(manager, w));)
        if (w->removing || (w->solitary && !w->away && w->holders == 0))
            removal_continue(w);
}

void removal_stop(struct manager *manager)
{
    workspace_on_unheld(manager, NULL);
    for (struct workspace *w = NULL; (w = workspace_next_any(manager, w));)
        removal_free(take_ptr(w->removal));
}
