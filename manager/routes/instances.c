/* The routes that create, show, change and delete instances. */
#include "base/random.h"
#include "base/str.h"
#include "manager/agentarea/agentarea.h"
#include "manager/api/api.h"
#include "manager/core/manager.h"
#include "manager/instance/log.h"
#include "manager/instance/spec_values.h"
#include "manager/lifecycle/order.h"
#include "manager/lifecycle/overrides.h"
#include "manager/routes/internal.h"
#include "manager/tenant/workspace.h"

static bool add_instance(const struct api_request *req, const char *key, cJSON *to)
{
    const struct instance *instance = instance_find_key(req->manager, key);

    return !instance ||
           json_add(to, NULL, instance_to_json(instance, http_query_flag(req->http, "usage")));
}

static void handle_list(struct api_request *req)
{
    struct api_listing listing = { .head = "{\"instances\":[", .add = add_instance };
    char workspace[WORKSPACE_ID_MAX + 1] = "";
    bool all = http_query(req->http, "workspace_id", workspace, sizeof workspace) == -ENOENT;

    for (const struct instance *i = NULL; (i = visible_next(req, i));)
        if (all || streq(i->workspace->id, workspace))
            api_listing_add_key(&listing, i->key);
    api_reply_listing(req, &listing);
}

static void handle_get(struct api_request *req)
{
    const struct instance *instance = instance_for_request(req, req->params[0]);

    if (instance)
        api_reply_json(req, 200, instance_to_json(instance, true));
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

bool check_identity_strings(struct api_request *req, const cJSON *body)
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

/* These three return false once they have answered. */
static bool read_body(struct api_request *req, struct request *r)
{
    r->body = api_parse_body(req);
    return r->body && check_identity_strings(req, r->body) && check_values_request(req);
}

/* All but the kind and the spec. `old` may be NULL. */
static bool read_order(struct api_request *req, const struct instance *old, struct request *r)
{
    const char *workspace = json_get_str(r->body, "workspace_id");
    if (str_empty(workspace))
        workspace = old && !old->workspace->solitary ? old->workspace->id : req->caller.workspace;

    bool allowed = old && streq(workspace, old->workspace->id);
    if (streq(workspace, "")) {
        api_reply_error(req, 400, "invalid_request",
                        "you manage several workspaces; name one in workspace_id");
        return false;
    }
    if (workspace && !allowed && !api_may_see_workspace(req, workspace)) {
        api_reply_error(req, 404, "workspace_not_found",
                        "this token cannot create instances in the workspace \"%.128s\"",
                        workspace);
        return false;
    }
    r->order = (struct order){
        .id = old ? old->id : json_get_str(r->body, "instance_id"),
        .name = json_get_str(r->body, "name"),
        .service_name = json_get_str(r->body, "service_name"),
        .workspace_id = workspace,
        .needs_workspace = !old,
        .may_adopt = req->caller.access == API_ADMIN,
        .dry_run = http_query_flag(req->http, "dry_run"),
    };
    if (r->order.dry_run && req->caller.access == API_ADMIN)
        r->order.grants = json_get(r->body, "grants");
    return true;
}

static bool read_definition(struct api_request *req, const struct instance *old, struct request *r)
{
    if (!read_order(req, old, r))
        return false;
    r->order.spec = r->spec = overrides_apply(r->body, NULL);
    if (!r->spec)
        api_reply_json(req, 500, NULL);
    return r->spec != NULL;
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
    if (outcome->stored)
        req->stored = true;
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

static bool add_renaming(cJSON *changes, const char *field, const char *from, const char *to)
{
    if (streq(from, to))
        return true;

    AUTO_JSON cJSON *change = cJSON_CreateObject();
    return json_add_str(change, "field", field) && json_add_str(change, "from", from) &&
           json_add_str(change, "to", to) && json_add(changes, NULL, take_ptr(change));
}

/* What a dry run would have changed. */
static bool add_outlook(cJSON *reply, const struct api_request *req,
                        const struct order_outcome *outcome)
{
    const struct instance *old = instance_find(req->manager, outcome->id);
    const struct spec *spec = &outcome->validation->spec;

    /* The id may have passed to another workspace while the order waited. */
    if (old && (outcome->change == ORDER_CREATED ||
                !api_may_see_instance(req, old->workspace->id, old->id)))
        old = NULL;

    AUTO_JSON cJSON *before = old ? spec_to_json(&old->spec) : NULL;
    AUTO_JSON cJSON *after = spec_to_json(spec);
    cJSON *changes =
        after ? diff_to_json(before, after, http_query_flag(req->http, "values")) : NULL;
    if (!json_add(reply, "changes", changes))
        return false;
    if (!old || outcome->change != ORDER_UPDATED)
        return json_add_bool(reply, "needs_restart", false);

    const char *name = outcome->name ?: old->name;
    const char *service =
        str_empty(outcome->service_name) ? old->service_name : outcome->service_name;
    return add_renaming(changes, "name", old->name, name) &&
           add_renaming(changes, "service_name", old->service_name, service) &&
           json_add_bool(reply, "needs_restart",
                         !old->stopped && spec_needs_sandbox(&old->spec) &&
                             !change_is_live(old, name, service, spec));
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
        ok = json_add_u64(reply, "free_slots", outcome->validation->room) &&
             json_add_bool(reply, "gives_way", outcome->validation->gives_way) &&
             add_outlook(reply, req, outcome);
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

    if (!read_body(req, &r) || !read_definition(req, NULL, &r))
        return;
    r.order.kind = ORDER_CREATE;
    api_set_subject(req, r.order.workspace_id, r.order.id);
    order_submit(req->manager, &r.order, on_created, req);
}

/* A token that names instances can create none, even if one is deleted while its order waits. */
static bool names_instances(const struct api_request *req)
{
    return req->caller.principal && req->caller.principal->instances.len > 0;
}

/* Returns false once it has answered. */
static bool restore_values(struct api_request *req, cJSON *spec, const struct instance *old)
{
    struct error err;

    if (spec_restore_values(spec, old ? &old->spec : NULL, &err) == 0)
        return true;
    api_reply_failure(req, "invalid_request", &err);
    return false;
}

static void put_changes(struct api_request *req, struct request *r)
{
    const struct instance *old = instance_for_request(req, req->params[0]);

    if (!old || !read_order(req, old, r) ||
        !restore_values(req, json_get(r->body, "json_spec"), old))
        return;
    r->order.kind = ORDER_AMEND;
    r->order.spec = r->body;
    r->order.confined = names_instances(req);
    order_submit(req->manager, &r->order, on_updated, req);
}

/* It is for that very id; only a change of parts may go by name. */
static void put_definition(struct api_request *req, struct request *r)
{
    const struct instance *old = instance_resolve(req, req->params[0]);

    if (old && !streq(old->id, req->params[0]))
        old = NULL;
    if (!read_definition(req, old, r) || !restore_values(req, r->spec, old))
        return;
    r->order.kind = ORDER_APPLY;
    r->order.id = req->params[0];
    api_set_subject(req, r->order.workspace_id, r->order.id);
    order_submit(req->manager, &r->order, on_updated, req);
}

static void handle_put(struct api_request *req)
{
    CLEANUP(request_done) struct request r = { 0 };

    if (!read_body(req, &r))
        return;
    if (json_get(r.body, "json_spec") && json_get(r.body, "name") && !names_instances(req))
        put_definition(req, &r);
    else
        put_changes(req, &r);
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

    if (!read_body(req, &r) || !read_definition(req, NULL, &r))
        return;

    /* Stands in for what the caller has not chosen yet. A fixed word could be taken by a tenant. */
    char placeholder[INSTANCE_KEY_DIGITS + 1];
    random_hex(placeholder, INSTANCE_KEY_DIGITS);

    r.order.kind = ORDER_APPLY;
    r.order.dry_run = true;
    r.order.needs_workspace = false;
    if (str_empty(r.order.id))
        r.order.id = placeholder;
    if (str_empty(r.order.name))
        r.order.name = placeholder;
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

static void order_for_instance(struct api_request *req, enum order_kind kind, uint64_t revision,
                               order_done_fn *done)
{
    const struct instance *instance = instance_for_request(req, req->params[0]);

    if (!instance)
        return;

    const struct order order = {
        .kind = kind,
        .id = instance->id,
        .workspace_id = req->caller.workspace ? instance->workspace->id : NULL,
        .revision = revision,
        .confined = names_instances(req),
    };
    order_submit(req->manager, &order, done, req);
}

static void handle_delete(struct api_request *req)
{
    const struct instance *instance = instance_resolve(req, req->params[0]);

    /* An event that still waits for its workspace must not bring the instance back. */
    if (instance || req->caller.access == API_ADMIN)
        agentarea_withdraw(req->manager, instance ? instance->id : req->params[0]);
    order_for_instance(req, ORDER_DELETE, 0, on_deleted);
}

static void handle_restart(struct api_request *req)
{
    order_for_instance(req, ORDER_RESTART, 0, on_updated);
}

static void handle_refresh(struct api_request *req)
{
    order_for_instance(req, ORDER_REFRESH, 0, on_updated);
}

static void handle_stop(struct api_request *req)
{
    order_for_instance(req, ORDER_STOP, 0, on_updated);
}

static void handle_start(struct api_request *req)
{
    order_for_instance(req, ORDER_START, 0, on_updated);
}

static void handle_rollback(struct api_request *req)
{
    AUTO_JSON cJSON *body = req->http->body_len ? api_parse_body(req) : NULL;
    uint64_t revision = json_get_u64(body, "revision", 0);

    if (json_get(body, "revision") && revision == 0)
        api_reply_error(req, 400, "invalid_request",
                        "revision must be one of the numbers in the instance's history");
    else if (body || !req->http->body_len)
        order_for_instance(req, ORDER_ROLLBACK, revision, on_updated);
}

static void on_checked(const struct order_outcome *outcome, void *req)
{
    if (!reply_failure(req, outcome, "instance_check_failed"))
        api_reply_json(req, 200, revisions_check_to_json(outcome));
}

static void handle_check(struct api_request *req)
{
    order_for_instance(req, ORDER_CHECK, 0, on_checked);
}

int instance_add_routes(struct manager *manager, struct error *err)
{
    static const struct api_route routes[] = {
        { HTTP_METHOD_GET, "/instances", API_MANAGE, handle_list, "List instances" },
        { HTTP_METHOD_POST, "/instances", API_MANAGE, handle_create,
          "Create an instance, and wait until it can take a call", .has_dry_run = true },
        { HTTP_METHOD_GET, "/instances/{id}", API_MANAGE, handle_get, "Describe an instance" },
        { HTTP_METHOD_PUT, "/instances/{id}", API_MANAGE, handle_put,
          "Change an instance, or create it from a whole definition", .has_dry_run = true },
        { HTTP_METHOD_DELETE, "/instances/{id}", API_MANAGE, handle_delete,
          "Stop an instance and delete it with its files" },
        { HTTP_METHOD_POST, "/instances/{id}/restart", API_MANAGE, handle_restart,
          "Restart an instance" },
        { HTTP_METHOD_POST, "/instances/{id}/update", API_MANAGE, handle_refresh,
          "Move an instance to the current version of its image or package" },
        { HTTP_METHOD_POST, "/instances/{id}/check", API_MANAGE, handle_check,
          "Find out what an update would bring, and leave the instance as it is" },
        { HTTP_METHOD_GET, "/instances/{id}/history", API_MANAGE, revisions_handle_get,
          "List an instance's last revisions" },
        { HTTP_METHOD_POST, "/instances/{id}/rollback", API_MANAGE, handle_rollback,
          "Go back to an earlier revision's spec, image and package" },
        { HTTP_METHOD_POST, "/instances/{id}/stop", API_MANAGE, handle_stop,
          "Take an instance out of service, and keep its files" },
        { HTTP_METHOD_POST, "/instances/{id}/start", API_MANAGE, handle_start,
          "Start an instance that is stopped" },
        { HTTP_METHOD_GET, "/instances/{id}/logs", API_MANAGE, instance_log_handle_get,
          "Read or follow an instance's log" },
        { HTTP_METHOD_POST, "/instances/validate", API_MANAGE, handle_validate,
          "Check a definition without creating it" },
        { HTTP_METHOD_POST, "/containers/validate", API_MANAGE, handle_validate,
          "Check a spec without creating it" },
    };

    return api_add_routes(manager, routes, ARRAY_LEN(routes), err);
}
