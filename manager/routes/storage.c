/* Volumes, and what takes up the disk. */
#include "base/fd.h"
#include "base/log.h"
#include "base/str.h"
#include "manager/api/scope.h"
#include "manager/core/manager.h"
#include "manager/routes/internal.h"
#include "manager/routes/usage.h"
#include "manager/sandbox/sandbox.h"
#include "runtime/files.h"

/* Each is a process, for as long as a tenant's files make it last. */
#define SURVEYS_PER_WORKSPACE 2

/* A request that waits for the launcher. */
struct storage_call {
    LIST_ENTRY(storage_call) link;
    struct api_request *req;
    struct sandbox_request *request;
    char filter[WORKSPACE_ID_MAX + 1];
    struct strv slots; /* that are being measured; none for the whole host */
    struct strv ids;   /* of their workspaces, since a slot may pass to another meanwhile */
};

static struct storage_call *call_new(struct api_request *req)
{
    struct storage_call *call = calloc(1, sizeof *call);

    if (!call) {
        api_reply_json(req, 500, NULL);
        return NULL;
    }
    call->req = req;
    LIST_INSERT_HEAD(&req->manager->storage_calls, call, link);
    return call;
}

static void call_free(struct storage_call *call)
{
    LIST_REMOVE(call, link);
    strv_done(&call->slots);
    strv_done(&call->ids);
    free(call);
}

static bool is_for_host(const struct storage_call *call)
{
    return call->req->caller.access == API_ADMIN && !*call->filter;
}

static int read_usage(const struct storage_call *call, int fd, struct usage *usage,
                      struct error *err)
{
    for (struct workspace *w = NULL; (w = workspace_next(usage->manager, w));)
        if ((is_for_host(call) || strv_contains(&call->ids, w->id)) && usage_want(usage, w) < 0)
            return error_oom(err);
    return usage_read(usage, fd, err);
}

static void on_surveyed(void *userdata, int result, const struct error *failure)
{
    struct storage_call *call = userdata;
    struct api_request *req = call->req;
    CLEANUP(usage_done) struct usage usage = { .manager = req->manager };
    AUTO_CLOSE int fd = result;
    struct error err;

    if (failure || read_usage(call, fd, &usage, &err) < 0)
        api_reply_failure(req, "storage_failed", failure ?: &err);
    else if (streq(req->route->path, "/volumes"))
        api_reply_list(req, "volumes", take_ptr(usage.volumes));
    else
        api_reply_json(req, 200, usage_to_json(&usage, is_for_host(call)));
    call_free(call);
}

static int add_slot(struct storage_call *call, const struct workspace *workspace, struct error *err)
{
    const struct storage_call *other;
    size_t count = 0;

    LIST_FOREACH(other, &workspace->manager->storage_calls, link)
        count += strv_contains(&other->ids, workspace->id);
    if (count >= SURVEYS_PER_WORKSPACE && call->req->caller.access != API_ADMIN)
        return error_say(err, EDQUOT, "workspace %s is being measured already; try again shortly",
                         workspace->id);
    if (strv_addf(&call->slots, "%u", workspace->slot) < 0 ||
        strv_add(&call->ids, workspace->id) < 0)
        return error_oom(err);
    return 0;
}

static int start_survey(struct storage_call *call, struct error *err)
{
    struct manager *manager = call->req->manager;

    for (struct workspace *w = NULL; !is_for_host(call) && (w = workspace_next(manager, w));)
        if (workspace_filter_admits(call->req, call->filter, w->id) && add_slot(call, w, err) < 0)
            return error_code(err);
    if (is_for_host(call) || call->slots.len > 0)
        return sandbox_survey(manager, &call->slots, on_surveyed, call, &call->request, err);

    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (nothing < 0)
        return error_set(err, errno, "open /dev/null");
    on_surveyed(call, nothing, NULL);
    return 0;
}

static void handle_survey(struct api_request *req)
{
    struct storage_call *call = call_new(req);
    struct error err;

    if (call && !workspace_filter_for_request(req, call->filter))
        call_free(call);
    else if (call && start_survey(call, &err) < 0)
        on_surveyed(call, error_code(&err), &err);
}

static int check_exists(const struct workspace *workspace, const char *name, struct error *err)
{
    char path[FILES_PATH_SIZE];

    if (sandbox_check_volume_name(name, err) < 0)
        return error_code(err);
    AUTO_FREE char *whole = str_format("%s/%s", workspace->manager->settings.data_dir,
                                       files_volume_path(workspace->slot, name, path));
    if (!whole)
        return error_oom(err);
    if (access(whole, F_OK) < 0)
        return error_say(err, ENOENT,
                         "workspace %s has no volume %s; `bulkhead volume ls` lists them",
                         workspace->id, name);
    return 0;
}

static int check_unused(const struct workspace *workspace, const char *name, struct error *err)
{
    for (struct instance *i = NULL; (i = instance_next(workspace->manager, i));) {
        if (i->workspace != workspace)
            continue;
        for (size_t n = 0; n < i->spec.volumes.len; n++)
            if (streq(i->spec.volumes.items[n].source, name))
                return error_say(err, EBUSY,
                                 "volume %s is in use by instance %s; delete that, or take the "
                                 "volume out of its spec",
                                 name, i->id);
        /* A change that fails goes back to the spec that it replaced. */
        if (i->spec.refusal || i->gate != GATE_OPEN)
            return error_say(err, EBUSY, "instance %s may be using volume %s, and %s", i->id, name,
                             i->spec.refusal ? "its spec cannot be read; mend or delete it first"
                                             : "is being changed; try again shortly");
    }
    return 0;
}

static void on_deleted(void *userdata, UNUSED int result, const struct error *err)
{
    struct storage_call *call = userdata;
    struct api_request *req = call->req;

    if (err) {
        api_reply_failure(req, "volume_deletion_failed", err);
    } else {
        log_write(LOG_LEVEL_INFO, req->params[0], NULL, "volume %s deleted by %s", req->params[1],
                  req->caller.name);
        api_reply_done(req, "volume deleted", "name", req->params[1]);
    }
    call_free(call);
}

/* The launcher takes requests in order, so a sandbox that is asked for later gets a new volume. */
static void handle_delete(struct api_request *req)
{
    const struct workspace *workspace = workspace_for_request(req, req->params[0]);
    struct storage_call *call = workspace ? call_new(req) : NULL;
    struct error err;

    if (call && (workspace_check_has_volumes(workspace, &err) < 0 ||
                 check_exists(workspace, req->params[1], &err) < 0 ||
                 check_unused(workspace, req->params[1], &err) < 0 ||
                 sandbox_delete_volume(req->manager, workspace->slot, req->params[1], on_deleted,
                                       call, &call->request, &err) < 0))
        on_deleted(call, error_code(&err), &err);
}

int storage_add_routes(struct manager *manager, struct error *err)
{
    static const struct api_route routes[] = {
        { HTTP_METHOD_GET, "/storage", API_MANAGE, handle_survey,
          "Measure what takes up the disk" },
        { HTTP_METHOD_GET, "/volumes", API_MANAGE, handle_survey,
          "List volumes, with their sizes and users" },
        { HTTP_METHOD_DELETE, "/workspaces/{workspace}/volumes/{name}", API_MANAGE, handle_delete,
          "Delete a volume, unless it is in use" },
    };

    return api_add_routes(manager, routes, ARRAY_LEN(routes), err);
}

void storage_end_calls(struct manager *manager)
{
    for (struct storage_call *next, *call = LIST_FIRST(&manager->storage_calls); call;
         call = next) {
        next = LIST_NEXT(call, link);
        sandbox_request_cancel(call->request);
        http_abort(call->req->http);
        call_free(call);
    }
}
