/* GET /openapi.json. Its paths, summaries and access levels are read from the router, so they
 * cannot drift from it. shapes.c adds what the router does not know: bodies and queries. */
#include "base/json.h"
#include "base/str.h"
#include "config.h"
#include "manager/api/api.h"
#include "manager/core/manager.h"
#include "manager/routes/internal.h"
#include "manager/routes/shapes.h"

#include <ctype.h>
#include <stdio.h>

/* A document is built in one sweep: any step may be given NULL, and failure is noted once. */
struct builder {
    bool failed;
};

static cJSON *put(struct builder *b, cJSON *parent, const char *key, cJSON *value)
{
    if (json_add(parent, key, value))
        return value;
    b->failed = true;
    return NULL;
}

static void put_text(struct builder *b, cJSON *parent, const char *key, const char *text)
{
    put(b, parent, key, cJSON_CreateString(text));
}

/* Finds the member, or makes it. A NULL key appends to an array. */
static cJSON *object_at(struct builder *b, cJSON *parent, const char *key)
{
    return key && json_get(parent, key) ? json_get(parent, key)
                                        : put(b, parent, key, cJSON_CreateObject());
}

static cJSON *array_at(struct builder *b, cJSON *parent, const char *key)
{
    return json_get(parent, key) ?: put(b, parent, key, cJSON_CreateArray());
}

static void split(struct builder *b, struct strv *parts, const char *text, const char *separators)
{
    if (text && strv_split(parts, text, separators) < 0)
        b->failed = true;
}

static void describe_type(struct builder *b, cJSON *schema, const char *type)
{
    char text[128];

    if (*type == '[') {
        put_text(b, schema, "type", "array");
        snprintf(text, sizeof(text), "%.*s", (int)strlen(type) - 2, type + 1);
        describe_type(b, object_at(b, schema, "items"), text);
    } else if (isupper((unsigned char)*type)) {
        snprintf(text, sizeof(text), "#/components/schemas/%s", type);
        put_text(b, schema, "$ref", text);
    } else if (strchr(type, '|')) {
        AUTO_STRV struct strv words = { 0 };
        split(b, &words, type, "|");
        put_text(b, schema, "type", "string");
        STRV_FOREACH(word, &words)
            put_text(b, array_at(b, schema, "enum"), NULL, word);
    } else if (streq(type, "time")) {
        put_text(b, schema, "type", "string");
        put_text(b, schema, "format", "date-time");
    } else if (!streq(type, "any")) {
        put_text(b, schema, "type", type);
    }
}

struct member {
    const char *name, *type;
    bool required;
};

static struct member parse_member(char *text)
{
    char *colon = strchr(text, ':'), *end = text + strcspn(text, "?:");
    struct member member = { text, colon ? colon + 1 : "string", *end != '?' };

    *end = '\0';
    return member;
}

static void describe_shape(struct builder *b, cJSON *schemas, const struct openapi_shape *shape)
{
    cJSON *schema = object_at(b, schemas, shape->name);
    AUTO_STRV struct strv members = { 0 };

    put_text(b, schema, "description", shape->description);
    put_text(b, schema, "type", "object");
    split(b, &members, shape->members, " ");
    STRV_FOREACH(text, &members) {
        struct member member = parse_member(text);
        cJSON *property = object_at(b, object_at(b, schema, "properties"), member.name);

        describe_type(b, property, member.type);
        if (member.required)
            put_text(b, array_at(b, schema, "required"), NULL, member.name);
        else if (json_get(property, "type") && !json_get(property, "enum"))
            put(b, property, "nullable", cJSON_CreateTrue());
    }
}

static void describe_body(struct builder *b, cJSON *holder, const char *body)
{
    bool is_json = !strchr(body, '/');
    cJSON *media =
        object_at(b, object_at(b, holder, "content"), is_json ? "application/json" : body);

    describe_type(b, object_at(b, media, "schema"), is_json ? body : "string");
}

static void describe_parameter(struct builder *b, cJSON *operation, const char *in,
                               struct member member)
{
    cJSON *parameter = object_at(b, array_at(b, operation, "parameters"), NULL);

    put_text(b, parameter, "name", member.name);
    put_text(b, parameter, "in", in);
    put(b, parameter, "required", cJSON_CreateBool(member.required));
    describe_type(b, object_at(b, parameter, "schema"), member.type);
}

static void describe_parameters(struct builder *b, cJSON *operation, const char *path,
                                const char *query)
{
    AUTO_STRV struct strv segments = { 0 }, members = { 0 };

    split(b, &segments, path, "/}");
    STRV_FOREACH(segment, &segments)
        if (*segment == '{')
            describe_parameter(b, operation, "path", parse_member(segment + 1));
    split(b, &members, query, " ");
    STRV_FOREACH(text, &members)
        describe_parameter(b, operation, "query", parse_member(text));
}

static void describe_responses(struct builder *b, cJSON *operation,
                               const struct openapi_operation *details, const char *error)
{
    cJSON *responses = object_at(b, operation, "responses");
    char status[8] = "2XX";

    if (details->status)
        snprintf(status, sizeof(status), "%d", details->status);
    cJSON *success = object_at(b, responses, status);
    put_text(b, success, "description", details->status == 101 ? "Switching protocols" : "Success");
    if (details->reply)
        describe_body(b, success, details->reply);

    cJSON *failure = object_at(b, responses, "default");
    put_text(b, failure, "description", "A refusal or a failure");
    describe_body(b, failure, error);
}

/* "GET /instances/{id}" gives "get_instances_id". */
static void put_operation_id(struct builder *b, cJSON *operation, const char *route)
{
    AUTO_STRV struct strv words = { 0 };

    split(b, &words, route, " /{}.-");
    AUTO_FREE char *id = strv_join(&words, "_");
    for (char *c = id; c && *c; c++)
        *c = (char)tolower((unsigned char)*c);
    put_text(b, operation, "operationId", id);
}

static void describe_operation(struct builder *b, cJSON *paths, const struct api_route *route,
                               enum http_method method, const char *path)
{
    static const char *const levels[] = {
        [API_PUBLIC] = "public",
        [API_CALL] = "call",
        [API_MANAGE] = "manage",
        [API_ADMIN] = "admin",
    };
    char name[256], verb[16] = "";
    snprintf(name, sizeof(name), "%s %s", http_method_name(method), path);
    for (size_t i = 0; name[i] != ' '; i++)
        verb[i] = (char)tolower((unsigned char)name[i]);

    const struct openapi_operation *details = openapi_operations;
    while (details->route && !streq(details->route, name))
        details++;

    cJSON *operation = object_at(b, object_at(b, paths, path), verb);
    put_operation_id(b, operation, name);
    put_text(b, operation, "summary", route->summary);
    put_text(b, operation, "x-access", levels[route->access]);
    if (route->access == API_PUBLIC)
        array_at(b, operation, "security");
    describe_parameters(b, operation, path, details->query);
    if (details->request)
        describe_body(b, object_at(b, operation, "requestBody"), details->request);
    describe_responses(b, operation, details,
                       str_after(path, HTTP_DATAPLANE_PATH) ? "DataplaneError" : "Error");
}

static void describe_route(struct builder *b, cJSON *paths, const struct api_route *route)
{
    static const enum http_method any[] = { HTTP_METHOD_GET, HTTP_METHOD_POST, HTTP_METHOD_DELETE };

    /* OpenAPI has no parameter that takes several segments. */
    char path[200];
    const char *dots = strstr(route->path, "...}");
    snprintf(path, sizeof(path), "%.*s%s", dots ? (int)(dots - route->path) : (int)sizeof(path),
             route->path, dots ? "}" : "");

    if (route->method != HTTP_METHOD_ANY)
        describe_operation(b, paths, route, route->method, path);
    for (size_t i = 0; route->method == HTTP_METHOD_ANY && i < ARRAY_LEN(any); i++)
        describe_operation(b, paths, route, any[i], path);
}

static void handle_document(struct api_request *req)
{
    struct builder builder = { 0 }, *b = &builder;
    AUTO_JSON cJSON *document = cJSON_CreateObject();

    put_text(b, document, "openapi", "3.0.3");
    cJSON *info = object_at(b, document, "info");
    put_text(b, info, "title", "Bulkhead");
    put_text(b, info, "version", BULKHEAD_VERSION);
    put_text(b, info, "description",
             "x-access is the least role that may use a route: public, call, manage or admin. "
             "What lies outside a token's scope is answered with 404.");
    put_text(b, object_at(b, array_at(b, document, "servers"), NULL), "url",
             req->manager->settings.public_url);
    array_at(b, object_at(b, array_at(b, document, "security"), NULL), "token");

    cJSON *paths = object_at(b, document, "paths");
    const struct api_route *route;
    for (size_t i = 0; (route = api_route_at(req->manager, i)); i++)
        if (route->summary)
            describe_route(b, paths, route);

    cJSON *components = object_at(b, document, "components");
    cJSON *scheme = object_at(b, object_at(b, components, "securitySchemes"), "token");
    put_text(b, scheme, "type", "http");
    put_text(b, scheme, "scheme", "bearer");
    for (const struct openapi_shape *shape = openapi_shapes; shape->name; shape++)
        describe_shape(b, object_at(b, components, "schemas"), shape);
    for (const struct openapi_shape *shape = openapi_fleet_shapes;
         req->manager->fleet && shape->name; shape++)
        describe_shape(b, object_at(b, components, "schemas"), shape);

    api_reply_json(req, 200, b->failed ? NULL : take_ptr(document));
}

int openapi_add_routes(struct manager *manager, struct error *err)
{
    static const struct api_route routes[] = {
        { HTTP_METHOD_GET, "/openapi.json", API_MANAGE, handle_document, "This description" },
    };

    return api_add_routes(manager, routes, ARRAY_LEN(routes), err);
}
