/* The management API: routes, who may use them, and replies in the API's shape.
 *
 * A request reaches its handler only after a front's Host, Origin, token, role and rate checks, and
 * its body is not read before they pass. What is left to the handler is the object: it answers 404
 * for a workspace or instance that api_may_see_*() denies.
 *
 *     static const struct api_route routes[] = {
 *         { HTTP_METHOD_GET, "/instances/{id}", API_MANAGE, handle_get, "Describe an instance" },
 *     };
 *     return api_add_routes(manager, routes, ARRAY_LEN(routes), err);
 *
 * A struct api_request lives exactly as long as its HTTP request (http/http.h), so it can
 * be kept across an asynchronous step. Every api_reply_*() finishes it. */
#pragma once

#include "base/error.h"
#include "http/access.h"
#include "http/http.h"
#include "http/router.h"
#include "manager/tenant/workspace.h"

struct buf;
struct cJSON;
struct manager;
struct principal;
struct token;
struct workspace;

#define API_SUBJECT_MAX 128

struct api_caller {
    enum api_access access; /* its highest role anywhere; api_may_*() say where */
    /* Where a request that names no workspace goes: the token's, or the only one that the person
     * manages, or else "", which is no workspace's id. NULL for an admin. */
    const char *workspace;
    const char *id;   /* unique and stable: the principal's, or "admin" */
    const char *name; /* for logs: the person, the token's name, "admin", "local" or "anonymous" */
    const char *user; /* the person, or NULL */
    /* Both NULL for a stranger, and for an admin who is no person. */
    const struct principal *principal;
    const struct token *token;
};

struct api_request {
    struct manager *manager;
    struct http_request *http;
    const struct api_route *route;
    struct api_caller caller;
    const char *params[ROUTER_PARAMS_MAX]; /* the route's {names} in order, decoded, free of NUL */
    /* What it has been found to be about, or "". */
    struct {
        char workspace[WORKSPACE_ID_MAX + 1], instance[API_SUBJECT_MAX + 1];
        char token[API_SUBJECT_MAX + 1];
    } subject;
    bool stored; /* its change was, even if it is then refused */
};

typedef void api_handler(struct api_request *req);

/* In a path, {name} matches one segment, and a final {name...} any number of them. A literal
 * segment wins over a {name}, whatever the order of the routes. A trailing slash is ignored, and
 * a GET route also answers HEAD. */
struct api_route {
    enum http_method method;
    const char *path;
    enum api_access access;
    api_handler *handler; /* NULL if the fronts take it to the workspace's worker */
    const char *summary;  /* one line for /openapi.json */
    bool has_dry_run;     /* any other that changes something refuses ?dry_run=1 */
};

/* Start before, and stop after, every module that has routes. Stopping frees the requests that
 * are still unfinished, without a callback. */
int api_start(struct manager *manager, struct error *err);
void api_stop(struct manager *manager);

/* Has the fronts keep new requests for the next manager. The API is drained once they all do, and
 * no request is unanswered but the streams that have no end. */
void api_drain(struct manager *manager);
bool api_is_drained(const struct manager *manager);

/* The table must outlive the API. Fails with -EEXIST for a method and path that are taken. */
int api_add_routes(struct manager *manager, const struct api_route *routes, size_t count,
                   struct error *err);

/* The routes one by one, and NULL past the last. */
const struct api_route *api_route_at(const struct manager *manager, size_t index);

/* Whether the caller manages the object, and so may know that it exists. A token that names
 * instances sees those, but not their workspace as a whole (its secrets, its tokens, creating
 * instances in it). */
bool api_may_see_workspace(const struct api_request *req, const char *workspace);
bool api_may_see_instance(const struct api_request *req, const char *workspace,
                          const char *instance_id);

/* Whether it is meant to change nothing. */
bool api_only_asks(const struct api_request *req);

/* Fills in its subject. The instance may be NULL. */
void api_set_subject(struct api_request *req, const char *workspace, const char *instance);

/* Is shown each reply to a request that does more than ask. `reply` may be NULL, as may the
 * observer. */
typedef void api_observer(const struct api_request *req, int status, const struct cJSON *reply);
void api_observe_replies(struct manager *manager, api_observer *observer);

/* Leads the paths that only the hosts of a fleet call. */
#define API_BETWEEN_HOSTS "/fleet/between"

struct api_fleet_hooks {
    /* Sees each request before its handler, and returns whether it has taken it over. */
    bool (*divert)(struct api_request *req);
    /* Returns whether a reply to a change is to wait for api_release_reply(). */
    bool (*hold_reply)(struct api_request *req);
};
void api_set_fleet_hooks(struct manager *manager, const struct api_fleet_hooks *hooks);
/* A text that all hosts of the fleet have, and no client; NULL on a single host. It is borrowed. */
void api_set_fleet_salt(struct manager *manager, const char *salt);
const char *api_fleet_salt(const struct manager *manager);
int api_reply_status(const struct api_request *req);
void api_release_reply(struct api_request *req);
/* The host that answers it will also cut it off, if its token ends. */
void api_note_forwarded(struct api_request *req);

/* http_upgrade(), which is a reply too. */
struct bufferevent *api_upgrade(struct api_request *req, const char *protocol);

/* Holds the reply back until the worker of this slot, too, has every change that was made. */
void api_involve_worker(const struct api_request *req, uint32_t slot);

/* Cuts off the open requests of a token that was revoked. */
void api_disconnect_token(struct manager *manager, const char *token_id);

/* Parses what a tenant has sent, by whichever way, unless it has too many values. */
MUST_USE int api_parse_json(const char *text, size_t len, size_t max_depth, struct cJSON **ret,
                            struct error *err);

/* Parses the body as a JSON object, which the caller frees. On any fault it answers 400
 * invalid_request, which finishes the request, and returns NULL. */
struct cJSON *api_parse_body(struct api_request *req);

/* A reply to anything but a GET or a HEAD leaves once the fronts have every change so far. */

/* Sends json and frees it. NULL stands for a failed allocation, and gives a 500. */
void api_reply_json(struct api_request *req, int status, struct cJSON *json);

/* Sends 204. */
void api_reply_empty(struct api_request *req);

/* Sends 200 with {key: array, "total": its length}, and frees the array. NULL gives a 500. */
void api_reply_list(struct api_request *req, const char *key, struct cJSON *array);

/* Sends 200 with {"message": message, key: value}. */
void api_reply_done(struct api_request *req, const char *message, const char *key,
                    const char *value);

/* Sends a body from http_format_error(). */
void api_reply_error(struct api_request *req, int status, const char *code, const char *format, ...)
    PRINTF(4, 5);

/* The same with err's text, and a status that follows from its errno: EINVAL 400, EPERM and
 * EACCES 403, ENOENT 404, EEXIST and EBUSY 409, E2BIG 413, EDQUOT 429, EAGAIN 503, ETIMEDOUT 504,
 * ENOSPC 507, otherwise 500. */
void api_reply_failure(struct api_request *req, const char *code, const struct error *err);
