#include "cli/client.h"

#include "base/buf.h"
#include "base/fd.h"
#include "base/slug.h"
#include "base/str.h"
#include "cli/connection.h"
#include "cli/output.h"
#include "cli/remote.h"
#include "cli/scope.h"
#include "cli/suggest.h"

#include <ctype.h>

#define REPLY_MAX_BYTES (256 * MIB)
/* A change may wait for a pull or an install, which the daemon bounds. A read never does. */
#define READ_TIMEOUT_MS (UINT64_C(2) * 60 * 1000)
#define CHANGE_TIMEOUT_MS (UINT64_C(2) * 60 * 60 * 1000)

struct reply {
    struct buf text;
    size_t searched; /* this much of text holds no newline */
    client_line_fn *on_line;
    void *context;
};

static void path_add(struct client_path *path, char c)
{
    if (path->length < sizeof(path->text) - 1)
        path->text[path->length] = c;
    path->length++;
}

static void path_add_encoded(struct client_path *path, const char *text)
{
    static const char digits[] = "0123456789ABCDEF";

    for (const unsigned char *at = (const unsigned char *)(text ? text : ""); *at; at++) {
        if (*at < 0x80 && (isalnum(*at) || strchr("-_.~", *at))) {
            path_add(path, (char)*at);
        } else {
            path_add(path, '%');
            path_add(path, digits[*at >> 4]);
            path_add(path, digits[*at & 15]);
        }
    }
}

struct client_path client_path(const char *pattern, ...)
{
    struct client_path path = { 0 };
    va_list ap;

    va_start(ap, pattern);
    for (const char *at = pattern; *at; at++) {
        if (!str_after(at, "%s")) {
            path_add(&path, *at);
            continue;
        }
        /* The router would drop or climb these segments, and reach another object's route. */
        const char *text = va_arg(ap, const char *);
        if (!strchr(path.text, '?') && (str_empty(text) || streq(text, ".") || streq(text, "..")))
            path.invalid = true;
        path_add_encoded(&path, text);
        at++;
    }
    va_end(ap);
    return path;
}

void client_path_query(struct client_path *path, const char *name, const char *value)
{
    if (!value)
        return;
    path_add(path, strchr(path->text, '?') ? '&' : '?');
    path_add_encoded(path, name);
    path_add(path, '=');
    path_add_encoded(path, value);
}

static int deliver_lines(struct reply *reply, struct error *err)
{
    char *line = reply->text.data;
    char *unseen = line + reply->searched;
    char *end = line + reply->text.len;

    for (char *newline; (newline = memchr(unseen, '\n', (size_t)(end - unseen)));) {
        char *stop = newline > line && newline[-1] == '\r' ? newline - 1 : newline;

        *stop = '\0';
        int r = reply->on_line(line, (size_t)(stop - line), reply->context, err);
        if (r != 0) {
            buf_reset(&reply->text);
            return r;
        }
        line = unseen = newline + 1;
    }
    buf_consume(&reply->text, (size_t)(line - reply->text.data));
    reply->searched = reply->text.len;
    return 0;
}

static int on_body(struct daemon_request *request, const char *data, size_t length,
                   struct error *err)
{
    struct reply *reply = request->context;

    if (reply->text.len + length > REPLY_MAX_BYTES)
        return error_say(err, EFBIG, "the daemon's reply is larger than 256 MiB");
    buf_add(&reply->text, data, length);
    if (reply->text.failed)
        return error_oom(err);
    return reply->on_line && request->status < 300 ? deliver_lines(reply, err) : 0;
}

static int status_errno(int status)
{
    switch (status) {
    case 400:
        return EINVAL;
    case 401:
    case 403:
        return EACCES;
    case 404:
        return ENOENT;
    case 405:
        return ENOTSUP;
    case 409:
        return EEXIST;
    default:
        return EIO;
    }
}

static int refusal(int status, const struct buf *text, struct error *err)
{
    AUTO_JSON cJSON *body = cJSON_ParseWithLength(buf_str(text), text->len);
    const char *message = json_get_str(body, "message");

    if (!message) /* JSON-RPC, from an MCP endpoint */
        message = json_get_str(json_get(body, "error"), "message");
    if (status == 401 && remote_is_set() && str_empty(getenv("BULKHEAD_TOKEN")))
        message = "the daemon at BULKHEAD_URL wants a token; set BULKHEAD_TOKEN";
    if (!message)
        return error_say(err, status_errno(status), "the answer has HTTP status %d", status);
    return error_say(err, status_errno(status), "%s", message);
}

/* Returns the socket. What no callback took stays in reply->text. */
static int perform(struct daemon_request *request, const struct client_path *path,
                   struct reply *reply, struct error *err)
{
    if (path->invalid)
        return error_say(err, EINVAL, "a name may not be empty, \".\" or \"..\"");
    if (path->length >= sizeof(path->text))
        return error_say(err, ENAMETOOLONG, "that name is too long");

    request->target = path->text;
    request->on_body = on_body;
    request->context = reply;
    AUTO_CLOSE int fd = connection_perform(request, err);
    request->target = NULL;
    request->context = NULL;
    if (fd < 0)
        return fd;
    if (request->status >= 300)
        return refusal(request->status, &reply->text, err);
    if (*request->unreachable)
        output_warning("host %s did not answer, so this lacks what is there", request->unreachable);
    if (*request->moving)
        output_warning("workspace %s is moving to another host, so this may lack it",
                       request->moving);
    return take_fd(&fd);
}

static int print_body(const cJSON *body, char **ret_text, struct error *err)
{
    *ret_text = body ? cJSON_PrintUnformatted(body) : NULL;
    return body && !*ret_text ? error_oom(err) : 0;
}

static void reply_done(struct reply *reply)
{
    buf_done(&reply->text);
}

int client_call(const char *method, struct client_path path, const cJSON *body, cJSON **ret_reply,
                struct error *err)
{
    AUTO_WIPE char *text = NULL;
    if (print_body(body, &text, err) < 0)
        return error_code(err);

    CLEANUP(reply_done) struct reply reply = { 0 };
    struct daemon_request request = {
        .method = method,
        .body = text,
        .timeout_ms = streq(method, "GET") ? READ_TIMEOUT_MS : CHANGE_TIMEOUT_MS,
    };
    AUTO_CLOSE int fd = perform(&request, &path, &reply, err);
    if (fd < 0)
        return fd;

    /* Also if nobody reads it: a web page at a wrong URL must not pass for success. */
    AUTO_JSON cJSON *json = reply.text.len ? cJSON_ParseWithLength(reply.text.data, reply.text.len)
                                           : cJSON_CreateObject();
    if (!json)
        return error_say(err, EPROTO, "the daemon's reply is not JSON%s",
                         remote_is_set() ? "; check BULKHEAD_URL" : "");
    if (ret_reply)
        *ret_reply = take_ptr(json);
    return 0;
}

int client_perform(struct daemon_request *request, struct client_path path, client_line_fn *on_line,
                   void *context, struct error *err)
{
    CLEANUP(reply_done) struct reply reply = { .on_line = on_line, .context = context };
    AUTO_CLOSE int fd = perform(request, &path, &reply, err);

    if (fd < 0 || !on_line || reply.text.len == 0)
        return MIN(fd, 0);
    int r = on_line(reply.text.data, reply.text.len, context, err);
    return MIN(r, 0);
}

int client_stream(const char *method, struct client_path path, const cJSON *body,
                  client_line_fn *on_line, void *context, struct error *err)
{
    AUTO_WIPE char *text = NULL;
    if (print_body(body, &text, err) < 0)
        return error_code(err);

    struct daemon_request request = { .method = method, .body = text };
    return client_perform(&request, path, on_line, context, err);
}

int client_upgrade(struct client_path path, const char *protocol, const cJSON *body,
                   struct error *err)
{
    AUTO_WIPE char *text = NULL;
    AUTO_FREE char *headers = str_format("Connection: Upgrade\r\nUpgrade: %s\r\n", protocol);
    if (!headers || print_body(body, &text, err) < 0)
        return error_oom(err);

    CLEANUP(reply_done) struct reply reply = { 0 };
    struct daemon_request request = {
        .method = "POST",
        .headers = headers,
        .body = text,
        .timeout_ms = CHANGE_TIMEOUT_MS,
    };
    AUTO_CLOSE int fd = perform(&request, &path, &reply, err);
    if (fd >= 0 && request.status != 101)
        return error_say(err, EPROTO, "the daemon did not switch to %s", protocol);
    return take_fd(&fd);
}

int client_list(struct client_path path, const char *key, cJSON **ret_rows, struct error *err)
{
    AUTO_JSON cJSON *reply = NULL;

    if (client_call("GET", path, NULL, &reply, err) < 0)
        return error_code(err);
    if (!cJSON_IsArray(json_get(reply, key)))
        return error_say(err, EPROTO, "the daemon's reply has no list of %s", key);
    *ret_rows = cJSON_DetachItemFromObjectCaseSensitive(reply, key);
    return 0;
}

int client_list_instances(const char *workspace, bool with_usage, cJSON **ret_rows,
                          struct error *err)
{
    struct client_path path = client_path("/instances");

    client_path_query(&path, "usage", with_usage ? "1" : NULL);
    client_path_query(&path, "workspace_id", workspace);
    if (client_list(path, "instances", ret_rows, err) < 0)
        return error_code(err);
    if (cJSON_GetArraySize(*ret_rows) == 0)
        scope_check_known(workspace);
    return 0;
}

static int no_such_instance(const cJSON *rows, const char *name, const char *workspace,
                            struct error *err)
{
    struct suggestion nearest = { .typed = name };
    const cJSON *row;

    cJSON_ArrayForEach(row, rows)
        if (json_get_str(row, "name"))
            suggest_consider(&nearest, json_get_str(row, "name"));

    error_format(err, ENOENT, false, "there is no instance '%s'%s%s", name,
                 workspace ? " in workspace " : "", workspace ? workspace : "");
    if (nearest.best)
        return error_hint(err, "did you mean '%s'?", nearest.best);
    return error_hint(err, "'bulkhead ps' lists them");
}

int client_find_instance(const char *name, const char *workspace, cJSON **ret_instance,
                         struct error *err)
{
    AUTO_JSON cJSON *rows = NULL;
    if (client_list_instances(workspace, false, &rows, err) < 0)
        return error_code(err);

    cJSON *by_id = NULL, *by_name = NULL, *other = NULL, *row;
    cJSON_ArrayForEach(row, rows) {
        if (streq(json_get_str(row, "instance_id"), name))
            by_id = row;
        else if (streq(json_get_str(row, "name"), name))
            *(by_name ? &other : &by_name) = row;
    }

    /* A slug comes last, so that it makes no id or name ambiguous. */
    const bool found = by_id || by_name;
    cJSON_ArrayForEach(row, rows)
        if (!found && streq(json_get_str(row, "slug"), name))
            *(by_name ? &other : &by_name) = row;

    /* Tenants choose ids too, so an id does not win over another instance's name. */
    cJSON *first = by_id ? by_id : by_name;
    cJSON *second = by_id ? by_name : other;
    if (!first)
        return no_such_instance(rows, name, workspace, err);
    if (second && !(by_id && workspace))
        return error_say(err, ENOTUNIQ,
                         "'%s' could be %s in workspace %s or %s in workspace %s; add --workspace",
                         name, json_get_str(first, "instance_id"),
                         json_get_str(first, "workspace_id"), json_get_str(second, "instance_id"),
                         json_get_str(second, "workspace_id"));
    *ret_instance = cJSON_DetachItemViaPointer(rows, first);
    return 0;
}

int client_find_operand(const struct cli_args *args, cJSON **ret_instance, struct error *err)
{
    return client_find_instance(args->operands[0], cli_value(args, "workspace"), ret_instance, err);
}

int client_find_callable(const struct cli_args *args, cJSON **ret_instance, struct error *err)
{
    const char *name = args->operands[0];

    int r = client_find_operand(args, ret_instance, err);
    if (r != -EACCES || !remote_is_set())
        return r;

    /* /mcp/ takes an id or a slug, and neither has a space. */
    AUTO_FREE char *slug = strchr(name, ' ') ? slug_of(name) : strdup(name);
    *ret_instance = cJSON_CreateObject();
    return slug && json_add_str(*ret_instance, "instance_id", slug) ? 0 : error_oom(err);
}
