#include "manager/instance/routes.h"

#include "base/str.h"
#include "manager/api/api.h"
#include "manager/instance/log.h"
#include "manager/instance/order.h"
#include "manager/manager.h"
#include "manager/workspace/workspace.h"

/* Stands in for what a caller of the validate routes has not chosen yet. */
#define PLACEHOLDER "dry-run"

static void handle_list(struct api_request *req)
{
    AUTO_JSON cJSON *reply = cJSON_CreateObject();
    cJSON *list = cJSON_AddArrayToObject(reply, "instances");
    bool with_usage = http_query_flag(req->http, "usage"), ok = list;
    char workspace[WORKSPACE_ID_MAX + 1] = "";
    bool all = http_query(req->http, "workspace_id", workspace, sizeof workspace) == -ENOENT;
    uint64_t total = 0;

    for (const struct instance *i = NULL; ok && (i = instance_next(req->manager, i));) {
        if (!api_may_see_instance(req, i->workspace->id, i->id) ||
            (!all && !streq(i->workspace->id, workspace)))
            continue;
        ok = json_add(list, NULL, instance_to_json(i, with_usage));
        total++;
    }
    api_reply_json(req, 200, ok && json_add_u64(reply, "total", total) ? take_ptr(reply) : NULL);
}

static void handle_get(struct api_request *req)
{
    const struct instance *instance = instance_for_request(req, req->params[0]);

    if (instance)
        api_reply_json(req, 200, instance_to_json(instance, true));
}

static bool copy_member(cJSON *to, const char *to_key, const cJSON *from, const char *from_key)
{
    const cJSON *value = json_get(from, from_key);

    return !value || json_set(to, to_key, cJSON_Duplicate(value, true));
}

/* The member as an object, which is made if it is not one. */
static cJSON *object_member(cJSON *parent, const char *key)
{
    if (!cJSON_IsObject(json_get(parent, key)) && !json_set(parent, key, cJSON_CreateObject()))
        return NULL;
    return json_get(parent, key);
}

/* AgentArea's request may have members beside json_spec that override it. */
static bool apply_overrides(cJSON *spec, const cJSON *body)
{
    const cJSON *limits = json_get(json_get(body, "resources"), "limits");
    const cJSON *environment = json_get(body, "environment"), *item;
    const cJSON *command = json_get(body, "command");
    bool ok = true;

    if (!str_empty(json_get_str(body, "image")))
        ok &= copy_member(spec, "image", body, "image");
    if (json_get_u64(body, "port", 1) != 0)
        ok &= copy_member(spec, "port", body, "port");

    if (cJSON_GetArraySize(command) > 0 && streq(json_get_str(spec, "type"), "command")) {
        ok &= copy_member(spec, "args", body, "command") &&
              json_set(spec, "command", cJSON_DetachItemFromArray(json_get(spec, "args"), 0));
    } else if (cJSON_GetArraySize(command) > 0) {
        ok &= copy_member(spec, "cmd", body, "command");
    }

    if (!cJSON_IsObject(environment))
        ok &= copy_member(spec, "environment", body, "environment");
    else
        cJSON_ArrayForEach(item, environment)
            ok &= json_set(object_member(spec, "environment"), item->string,
                           cJSON_Duplicate(item, true));

    if (limits)
        ok &= copy_member(object_member(spec, "resources"), "memory_limit", limits, "memory") &&
              copy_member(object_member(spec, "resources"), "cpu_limit", limits, "cpu");
    return ok;
}

struct request {
    cJSON *body, *spec;
    struct order order;
};

static void request_done(struct request *r)
{
    cJSON_Delete(r->body);
    cJSON_Delete(r->spec);
}

static bool check_strings(struct api_request *req, const cJSON *body)
{
    static const char *const keys[] = { "instance_id", "name", "service_name", "workspace_id" };

    for (size_t i = 0; i < ARRAY_LEN(keys); i++) {
        if (json_get(body, keys[i]) && !json_get_str(body, keys[i])) {
            api_reply_error(req, 400, "invalid_request", "%s must be a string", keys[i]);
            return false;
        }
    }
    return true;
}

/* Reads the body into an order; what it leaves out comes from `old`, which may be NULL.
 * Returns false once it has answered. */
static bool read_request(struct api_request *req, const struct instance *old, struct request *r)
{
    r->body = api_parse_body(req);
    if (!r->body || !check_strings(req, r->body))
        return false;

    const cJSON *given = json_get(r->body, "json_spec");
    r->spec = given ? cJSON_Duplicate(given, true)
              : old ? spec_to_json(&old->spec)
                    : cJSON_CreateObject();
    if (!r->spec || (cJSON_IsObject(r->spec) && !apply_overrides(r->spec, r->body))) {
        api_reply_json(req, 500, NULL);
        return false;
    }

    const char *workspace = json_get_str(r->body, "workspace_id");
    if (str_empty(workspace))
        workspace = old && !old->workspace->solitary ? old->workspace->id : req->caller.workspace;

    bool allowed = old && streq(workspace, old->workspace->id);
    if (workspace && !allowed && !api_may_see_workspace(req, workspace)) {
        api_reply_error(req, 404, "workspace_not_found",
                        "this token cannot create instances in the workspace \"%.128s\"",
                        workspace);
        return false;
    }
    r->order = (struct order){
        .id = old ? old->id : json_get_str(r->body, "instance_id"),
        .name = json_get_str(r->body, "name") ?: (old ? old->name : NULL),
        .service_name = json_get_str(r->body, "service_name"),
        .workspace_id = workspace,
        .spec = given || r->spec->child ? r->spec : NULL,
        .needs_workspace = !old,
        .may_adopt = req->caller.access == API_ADMIN,
        .dry_run = http_query_flag(req->http, "dry_run"),
    };
    return true;
}

static void reply_rejection(struct api_request *req, const struct order_outcome *outcome)
{
    AUTO_JSON cJSON *reply = validation_to_json(outcome->validation);

    bool ok = json_add_str(reply, "error", "validation_failed") &&
              json_add_u64(reply, "code", 400) &&
              json_add_str(reply, "message", outcome->err->text);
    api_reply_json(req, 400, ok ? take_ptr(reply) : NULL);
}

/* Answers for an order that failed, and returns whether it did. */
static bool reply_failure(struct api_request *req, const struct order_outcome *outcome,
                          const char *code)
{
    if (outcome->rejected)
        reply_rejection(req, outcome);
    else if (outcome->result == -EEXIST)
        api_reply_failure(req, "instance_exists", outcome->err);
    else if (outcome->result == -ENOENT)
        api_reply_failure(req, "instance_not_found", outcome->err);
    else if (outcome->result == -ECANCELED)
        api_reply_error(req, 410, code, "%s", outcome->err->text);
    else if (outcome->result < 0)
        api_reply_failure(req, code, outcome->err);
    return outcome->result < 0;
}

static void reply_change(struct api_request *req, const struct order_outcome *outcome)
{
    static const char *const changes[] = { "unchanged", "created", "updated" };
    AUTO_JSON cJSON *reply = outcome->instance ? instance_to_json(outcome->instance, false)
                                               : validation_to_json(outcome->validation);
    AUTO_FREE char *message = str_format("instance %s", changes[outcome->change]);
    bool created = outcome->instance && outcome->change == ORDER_CREATED;

    bool ok = json_add_str(reply, "result", changes[outcome->change]) &&
              json_add_str(reply, "message", outcome->instance ? message : NULL);
    if (ok && !outcome->instance) /* for a client that is about to create several */
        ok = json_add_u64(reply, "free_slots",
                          req->manager->settings.max_instances -
                              instance_count_running(req->manager));
    else if (ok && outcome->validation)
        ok = json_add_strv(reply, "warnings", &outcome->validation->faults.warnings);
    api_reply_json(req, created ? 201 : 200, ok ? take_ptr(reply) : NULL);
}

static void on_created(const struct order_outcome *outcome, void *req)
{
    if (!reply_failure(req, outcome, "instance_creation_failed"))
        reply_change(req, outcome);
}

static void on_updated(const struct order_outcome *outcome, void *req)
{
    if (!reply_failure(req, outcome, "instance_update_failed"))
        reply_change(req, outcome);
}

static void handle_create(struct api_request *req)
{
    CLEANUP(request_done) struct request r = { 0 };

    if (!read_request(req, NULL, &r))
        return;
    r.order.kind = ORDER_CREATE;
    order_submit(req->manager, &r.order, on_created, req);
}

static void handle_put(struct api_request *req)
{
    const struct instance *old = instance_resolve(req, req->params[0]);
    CLEANUP(request_done) struct request r = { 0 };

    if (!read_request(req, old, &r))
        return;

    /* A whole definition is for that very id; only a change of parts may go by name. */
    if (json_get(r.body, "json_spec") && json_get(r.body, "name")) {
        r.order.id = req->params[0];
        if (old && !streq(old->id, r.order.id) && !api_may_see_workspace(req, old->workspace->id)) {
            api_reply_error(req, 404, "instance_not_found", "this token cannot create instances");
            return;
        }
    } else if (!old) {
        instance_for_request(req, req->params[0]);
        return;
    }
    r.order.kind = ORDER_APPLY;
    order_submit(req->manager, &r.order, on_updated, req);
}

static void on_validated(const struct order_outcome *outcome, void *req)
{
    if (outcome->validation)
        api_reply_json(req, 200, validation_to_json(outcome->validation));
    else
        api_reply_failure(req, "validation_failed", outcome->err);
}

static void handle_validate(struct api_request *req)
{
    CLEANUP(request_done) struct request r = { 0 };

    if (!read_request(req, NULL, &r))
        return;
    r.order.kind = ORDER_APPLY;
    r.order.dry_run = true;
    r.order.needs_workspace = false;
    if (str_empty(r.order.id))
        r.order.id = PLACEHOLDER;
    if (str_empty(r.order.name))
        r.order.name = PLACEHOLDER;
    order_submit(req->manager, &r.order, on_validated, req);
}

static void on_deleted(const struct order_outcome *outcome, void *userdata)
{
    struct api_request *req = userdata;

    if (reply_failure(req, outcome, "instance_deletion_failed"))
        return;

    AUTO_JSON cJSON *reply = cJSON_CreateObject();
    bool ok = json_add_str(reply, "message", "instance deleted") &&
              json_add_str(reply, "instance_id", outcome->id);
    api_reply_json(req, 200, ok ? take_ptr(reply) : NULL);
}

static void order_for_instance(struct api_request *req, enum order_kind kind, order_done_fn *done)
{
    const struct instance *instance = instance_for_request(req, req->params[0]);

    if (!instance)
        return;

    const struct order order = {
        .kind = kind,
        .id = instance->id,
        .workspace_id = req->caller.workspace,
    };
    order_submit(req->manager, &order, done, req);
}

static void handle_delete(struct api_request *req)
{
    order_for_instance(req, ORDER_DELETE, on_deleted);
}

static void handle_restart(struct api_request *req)
{
    order_for_instance(req, ORDER_RESTART, on_updated);
}

static void handle_refresh(struct api_request *req)
{
    order_for_instance(req, ORDER_REFRESH, on_updated);
}

int instance_add_routes(struct manager *manager, struct error *err)
{
    static const struct api_route routes[] = {
        { HTTP_METHOD_GET, "/instances", API_MANAGE, handle_list, "List instances" },
        { HTTP_METHOD_POST, "/instances", API_MANAGE, handle_create,
          "Create an instance, and wait until it can take a call" },
        { HTTP_METHOD_GET, "/instances/{id}", API_MANAGE, handle_get, "Describe an instance" },
        { HTTP_METHOD_PUT, "/instances/{id}", API_MANAGE, handle_put,
          "Change an instance, or create it from a whole definition" },
        { HTTP_METHOD_DELETE, "/instances/{id}", API_MANAGE, handle_delete,
          "Stop an instance and delete it with its files" },
        { HTTP_METHOD_POST, "/instances/{id}/restart", API_MANAGE, handle_restart,
          "Restart an instance" },
        { HTTP_METHOD_POST, "/instances/{id}/update", API_MANAGE, handle_refresh,
          "Move an instance to the current version of its image or package" },
        { HTTP_METHOD_GET, "/instances/{id}/logs", API_MANAGE, instance_log_handle_get,
          "Read or follow an instance's log" },
        { HTTP_METHOD_POST, "/instances/validate", API_MANAGE, handle_validate,
          "Check a definition without creating it" },
        { HTTP_METHOD_POST, "/containers/validate", API_MANAGE, handle_validate,
          "Check a spec without creating it" },
    };

    return api_add_routes(manager, routes, ARRAY_LEN(routes), err);
}
