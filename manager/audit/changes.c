/* Which requests are changes, and to what. One place sees every reply, so no route can forget. */
#include "base/json.h"
#include "base/str.h"
#include "manager/api/api.h"
#include "manager/audit/internal.h"

/* Never the request's own path, which may hold a token. */
static const char *object_of(const struct api_request *req, const cJSON *reply)
{
    size_t index = 0;

    for (const char *brace = req->route->path; (brace = strchr(brace, '{')); brace++, index++)
        if (str_after(brace, "{name}"))
            return req->params[index];
    if (*req->subject.instance)
        return NULL;
    return json_get_str(reply, "token_id") ?: json_get_str(reply, "reference") ?:
        str_after(req->route->path, "/tokens") ? json_get_str(reply, "id") : NULL;
}

/* A refusal has changed nothing. A failure may have, as when a server was put back. */
void audit_observe_reply(const struct api_request *req, int status, const cJSON *reply)
{
    const struct api_caller *caller = &req->caller;
    bool refused = status >= 400 && status < 500 && !req->stored;

    if (refused || streq(json_get_str(reply, "result"), "unchanged"))
        return;

    AUTO_FREE char *action =
        str_format("%s %s", http_method_name(req->http->method), req->route->path);
    const struct audit_change change = {
        .workspace = json_get_str(reply, "workspace_id") ?: req->subject.workspace,
        .instance = json_get_str(reply, "instance_id") ?: req->subject.instance,
        .token = req->http->caller.name,
        .token_id = http_caller_is_tenant(&req->http->caller) ? caller->id : NULL,
        .user = caller->user,
        .action = action,
        .object = object_of(req, reply),
        .revision = json_get_u64(reply, "revision", 0),
        .failed = status >= 400,
    };
    audit_change(req->manager, &change);
}
