/* A workspace leaves this host: because another has asked for it, or because it is no longer ours.
 *
 *     draining --> unloading --> storing --> offered
 *
 * The second kind skips the first and the last. Once `away` is stored, only a `take` of our own
 * starts its servers here again, even after a crash. */
#include "manager/fleet/state.h"

#include "base/log.h"
#include "manager/image/image.h"
#include "manager/instance/instance.h"
#include "manager/lifecycle/order.h"
#include "manager/peers/fronts.h"
#include "manager/peers/holder.h"

enum {
    STEP_MS = 2,
    OFFER_MS = 5000, /* after the last word from the new host */
    LOST_STOP_MS = 1000,
};

struct departure {
    struct tenure *tenure;
    struct workspace *workspace; /* held; NULL if it was never made */
    enum {
        DRAINING,
        UNLOADING,
        STORING,
        OFFERED
    } phase;
    char to[HOST_NAME_SIZE]; /* "" if nobody waits for it */
    struct api_request *req; /* until it has the manifest */
    struct event *timer;
    uint64_t drain_until_ms;
    bool busy;
    struct strv instances, imports;
    struct store_batch *batch;
};

void departure_free(struct departure *d)
{
    if (!d)
        return;
    if (d->req)
        host_refuse(d->req, &(struct error){ EBUSY, "it could not stop the workspace" });
    d->tenure->departure = NULL;
    tenures_review_soon(d->tenure->fleet);
    workspace_release(d->workspace);
    event_drop(&d->timer);
    strv_done(&d->instances);
    strv_done(&d->imports);
    store_batch_free(d->batch);
    free(d);
}

static void offer(struct tenure *tenure, const char *to, struct api_request *req)
{
    struct fleet *fleet = tenure->fleet;
    struct workspace *workspace = workspace_find(fleet->manager, tenure->id);
    const char *cell = tenure_wanted_by(fleet, tenure->id, to);
    AUTO_JSON cJSON *manifest = cJSON_CreateObject();
    AUTO_WIPE char *key = NULL, *text = NULL;
    struct error err;

    /* A host that holds its cell has the key already. */
    if ((tenure->epoch && !streq(cell, entry_text(fleet, ENTRY_PLACEMENT, tenure->id, "cell")) &&
         key_of_tenure(tenure, &key, &err) < 0) ||
        (workspace &&
         outflow_list(workspace,
                      tenure->departure ? &tenure->departure->imports : &(struct strv){ 0 },
                      manifest, &err) < 0))
        host_refuse(req, &err);
    else if (!json_add_u64(manifest, "epoch", tenure->epoch) ||
             !json_add_str(manifest, "key", key) ||
             !json_add_str(manifest, "waits_for", workspace ? workspace->volumes_host : NULL) ||
             !(text = cJSON_PrintUnformatted(manifest)))
        http_abort(req->http);
    else
        http_respond(req->http, 200, "application/json", text, strlen(text));
}

static void on_stored(int result, const struct error *err, void *arg)
{
    struct departure *d = arg;

    if (result < 0)
        log_write(LOG_LEVEL_WARN, d->tenure->id, NULL, "%s", err->text);
    if (result < 0 || !d->req || http_is_closed(d->req->http) ||
        evtimer_add(d->timer, TIMEVAL_MS(OFFER_MS)) < 0) {
        departure_free(d);
        return;
    }
    d->phase = OFFERED;
    offer(d->tenure, d->to, take_ptr(d->req));
}

static int put_away(struct departure *d, struct error *err)
{
    struct manager *manager = d->tenure->fleet->manager;

    d->phase = UNLOADING;
    d->batch = store_batch_new();
    mirror_flush(d->batch);
    for (const struct instance *i = NULL; (i = instance_next(manager, i));) {
        AUTO_FREE char *import =
            i->workspace == d->workspace && i->image ? image_describe_import(i->image) : NULL;

        if ((i->workspace == d->workspace && strv_add(&d->instances, i->id) < 0) ||
            (import && !strv_contains(&d->imports, import) && strv_add(&d->imports, import) < 0))
            return error_oom(err);
    }
    return d->workspace ? holdings_put_away(d->workspace, d->batch, err) : 0;
}

/* Whether the fronts had no call to it when they last looked. Otherwise has them look again. */
static bool is_drained(struct departure *d)
{
    struct manager *manager = d->tenure->fleet->manager;

    if (!d->workspace || clock_now_ms() >= d->drain_until_ms)
        return true;
    if (!holders_owe_nothing(manager))
        return false;
    if (!d->busy && !order_is_pending_in(d->workspace, false))
        return true;
    d->busy = false;
    fronts_ask_busy(manager, d->tenure->id);
    return false;
}

static void step(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct departure *d = arg;
    struct fleet *fleet = d->tenure->fleet;
    struct manager *manager = fleet->manager;
    struct error err;

    if (d->phase == OFFERED) {
        departure_free(d);
        return;
    }
    if (d->phase == DRAINING && is_drained(d) && put_away(d, &err) < 0) {
        /* Half of it may be marked, and only the store can say which half. */
        log_write(LOG_LEVEL_ERROR, d->tenure->id, NULL, "%s", err.text);
        _exit(EXIT_FAILURE);
    }
    if (d->phase == DRAINING ||
        (d->workspace &&
         !instance_unload_workspace(d->workspace, d->req ? manager->settings.shutdown_timeout_ms
                                                         : LOST_STOP_MS))) {
        evtimer_add(d->timer, TIMEVAL_MS(STEP_MS));
        return;
    }

    d->phase = STORING;
    directory_publish(fleet, d->tenure->id);
    STRV_FOREACH(id, &d->instances)
        directory_publish_instance(fleet, id);
    if (store_commit(manager->store, take_ptr(d->batch), on_stored, d, &err) < 0)
        on_stored(error_code(&err), &err, d);
}

static struct departure *departure_new(struct tenure *tenure)
{
    struct manager *manager = tenure->fleet->manager;
    struct departure *d = calloc(1, sizeof *d);

    if (!d || timer_set(&d->timer, manager->base, 0, step, d) < 0) {
        free(d);
        return NULL;
    }
    d->tenure = tenure;
    d->workspace = workspace_hold(workspace_find(manager, tenure->id));
    d->busy = true;
    tenure->departure = d;
    tenure->serving = false;
    directory_route(tenure->fleet, tenure->id);
    return d;
}

void departure_begin(struct tenure *tenure)
{
    if (departure_new(tenure))
        log_write(LOG_LEVEL_WARN, tenure->id, NULL,
                  "stale epoch: the fleet's record of it has changed, so its servers stop here");
}

void departure_review(struct departure *d)
{
    const struct tenure *tenure = d->tenure;
    const cJSON *placement = entry_find(tenure->fleet, ENTRY_PLACEMENT, tenure->id);

    if (json_get_u64(placement, "epoch", 0) == tenure->epoch &&
        tenure_wanted_by(tenure->fleet, tenure->id, d->to))
        return;
    d->drain_until_ms = 0;
    if (d->phase == OFFERED)
        departure_free(d);
}

void departure_note_busy(struct manager *manager, const char *workspace)
{
    const struct tenure *tenure = map_get(&manager->fleet->tenures, workspace);

    if (tenure && tenure->departure)
        tenure->departure->busy = true;
}

int departure_check_movable(struct manager *manager, const char *workspace, struct error *err)
{
    for (const struct instance *i = NULL; (i = instance_next(manager, i));)
        if (i->spec.mounts.len > 0 && streq(i->workspace->id, workspace))
            return error_say(err, EPERM,
                             "instance %s has the host mount %s, which cannot move; take the mount "
                             "away, or keep the workspace on that host",
                             i->id, i->spec.mounts.items[0].source);
    return 0;
}

/* NULL once it has answered. */
static struct tenure *find_tenure(struct api_request *req, char to[HOST_NAME_SIZE])
{
    struct tenure *tenure = map_get(&req->manager->fleet->tenures, req->params[0]);

    if (tenure && http_query(req->http, "to", to, HOST_NAME_SIZE) > 0)
        return tenure;
    host_refuse(req, &(struct error){ EBUSY, "it has nothing of the workspace" });
    return NULL;
}

/* Whether nothing but its volumes is left here, and that host serves it. */
static bool has_volumes_for(const struct tenure *tenure, const char *to)
{
    const struct fleet *fleet = tenure->fleet;
    const cJSON *placement = entry_find(fleet, ENTRY_PLACEMENT, tenure->id);
    const struct workspace *workspace = workspace_find(fleet->manager, tenure->id);

    return workspace && workspace->away && !workspace->removing && tenure->stored &&
           !tenure->epoch && streq(json_get_str(placement, "host"), to) &&
           streq(json_get_str(placement, "volumes"), fleet->name);
}

void departure_handle_offer(struct api_request *req)
{
    char to[HOST_NAME_SIZE];
    struct tenure *tenure = find_tenure(req, to);
    const struct workspace *workspace = workspace_find(req->manager, req->params[0]);
    struct departure *d;
    struct error err;

    if (!tenure)
        return;
    if (tenure_wanted_by(tenure->fleet, tenure->id, to))
        arrival_call_off(tenure->arrival);
    if (has_volumes_for(tenure, to)) {
        offer(tenure, to, req);
    } else if (!tenure->serving || !tenure_wanted_by(tenure->fleet, tenure->id, to) ||
               !tenure->fleet->online_since_ms || tenure->asking || tenure->arrival ||
               req->manager->exiting || (workspace && workspace->removing)) {
        host_refuse(req, &(struct error){ EBUSY, "it is not ready to hand the workspace over" });
    } else if ((workspace && workspace->volumes_host
                    ? workspace_check_not_filling(workspace, &err)
                    : departure_check_movable(req->manager, tenure->id, &err)) < 0) {
        host_refuse(req, &err);
    } else if ((d = departure_new(tenure))) {
        d->req = req;
        d->drain_until_ms = clock_now_ms() + req->manager->settings.shutdown_timeout_ms;
        str_copy(d->to, sizeof d->to, to);
    } else {
        http_abort(req->http);
    }
}

/* NULL once it has answered. */
static struct departure *find_offer(struct api_request *req)
{
    char to[HOST_NAME_SIZE];
    const struct tenure *tenure = find_tenure(req, to);
    struct departure *d = tenure ? tenure->departure : NULL;

    if (d && d->phase == OFFERED && streq(d->to, to)) {
        http_respond(req->http, 204, NULL, "", 0);
        return d;
    }
    if (tenure)
        host_refuse(req, &(struct error){ EBUSY, "it has gone back to serving the workspace" });
    return NULL;
}

void departure_handle_ping(struct api_request *req)
{
    const struct departure *d = find_offer(req);

    if (d)
        evtimer_add(d->timer, TIMEVAL_MS(OFFER_MS));
}

void departure_handle_cancel(struct api_request *req)
{
    departure_free(find_offer(req));
}
