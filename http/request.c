/* Reading what a request says: its headers and its query. */
#include <errno.h>
#include <string.h>
#include <strings.h>

#include "base/str.h"
#include "base/units.h"
#include "http/http.h"
#include "http/url.h"

const char *http_method_name(enum http_method method)
{
    static const char *const names[] = {
        [HTTP_METHOD_OTHER] = "OTHER",   [HTTP_METHOD_GET] = "GET",
        [HTTP_METHOD_HEAD] = "HEAD",     [HTTP_METHOD_POST] = "POST",
        [HTTP_METHOD_PUT] = "PUT",       [HTTP_METHOD_PATCH] = "PATCH",
        [HTTP_METHOD_DELETE] = "DELETE", [HTTP_METHOD_OPTIONS] = "OPTIONS",
        [HTTP_METHOD_ANY] = "ANY",
    };
    return names[method];
}

const char *http_headers_find(const struct http_headers *headers, const char *name)
{
    size_t len = strlen(name);
    for (size_t i = 0; i < headers->count; i++)
        if (headers->fields[i].name_len == len && strcasecmp(headers->fields[i].name, name) == 0)
            return headers->fields[i].value;
    return NULL;
}

const char *http_header(const struct http_request *req, const char *name)
{
    return http_headers_find(&req->headers, name);
}

static bool repeats(const char *value, size_t len, size_t copy_len)
{
    for (size_t at = copy_len; at < len; at += copy_len) {
        if (value[at++] != ',')
            return false;
        while (at < len && (value[at] == ' ' || value[at] == '\t'))
            at++;
        if (len - at < copy_len || memcmp(value, value + at, copy_len) != 0)
            return false;
    }
    return true;
}

size_t http_copy_len(const char *value, size_t len)
{
    /* Each try is a pass over the value. */
    unsigned tries = 16;

    for (size_t at = 1; at <= len / 2 && tries > 0; at++) {
        if (value[at] != ',')
            continue;
        if (repeats(value, len, at))
            return at;
        tries--;
    }
    return len;
}

void http_field_merge_copies(struct http_field *field)
{
    field->value_len = http_copy_len(field->value, field->value_len);
    ((char *)field->value)[field->value_len] = '\0';
}

bool http_field_frames(const struct http_field *field)
{
    static const char *const names[] = {
        "connection", "content-length", "content-type",      "date",    "keep-alive",
        "te",         "trailer",        "transfer-encoding", "upgrade",
    };

    for (size_t i = 0; i < ARRAY_LEN(names); i++)
        if (http_field_is(field, names[i]))
            return true;
    return false;
}

/* Whether a list item starts with these bytes, and has at most parameters after them. */
static bool item_is(const char *item, const char *word, size_t len)
{
    return strncasecmp(item, word, len) == 0 && strchr(",; \t", item[len]);
}

static const char *next_item(const char *item)
{
    const char *comma = strchr(item, ',');
    return comma ? comma + 1 + strspn(comma + 1, " \t") : NULL;
}

bool http_list_has(const char *value, const char *word)
{
    for (const char *item = value; item; item = next_item(item))
        if (item_is(item, word, strlen(word)))
            return true;
    return false;
}

bool http_media_type_is(const char *value, const char *type)
{
    return value && item_is(value, type, strlen(type));
}

static bool range_admits(const char *range, const char *type)
{
    size_t major = strcspn(type, "/") + 1;
    return item_is(range, type, strlen(type)) || item_is(range, "*/*", 3) ||
           (strncasecmp(range, type, major) == 0 && item_is(range + major, "*", 1));
}

bool http_accepts(const struct http_request *req, const char *type)
{
    bool restricted = false;
    for (size_t i = 0; i < req->headers.count; i++) {
        const struct http_field *field = &req->headers.fields[i];
        if (!http_field_is(field, "Accept"))
            continue;
        restricted = true;
        for (const char *range = field->value; range; range = next_item(range))
            if (range_admits(range, type))
                return true;
    }
    return !restricted;
}

bool http_asks_for_events(const struct http_request *req)
{
    for (size_t i = 0; i < req->headers.count; i++)
        if (http_field_is(&req->headers.fields[i], "Accept") &&
            strcasestr(req->headers.fields[i].value, "text/event-stream"))
            return true;
    return false;
}

int http_query(const struct http_request *req, const char *name, char *buf, size_t size)
{
    size_t name_len = strlen(name);
    for (const char *pair = req->query; *pair;) {
        size_t len = strcspn(pair, "&");
        if (strncmp(pair, name, name_len) == 0 && (len == name_len || pair[name_len] == '=')) {
            size_t skip = name_len + (len > name_len);
            return url_decode(pair + skip, len - skip, true, buf, size);
        }
        pair += len + (pair[len] == '&');
    }
    return -ENOENT;
}

bool http_query_flag(const struct http_request *req, const char *name)
{
    char value[8];
    int len = http_query(req, name, value, sizeof(value));
    struct error err;
    bool set;

    return len == 0 || (len > 0 && parse_bool(value, &set, &err) == 0 && set);
}

void http_add_prefix(const struct http_request *req, struct buf *out)
{
    buf_add_str(out, req->base_path);
    buf_add(out, req->path, (size_t)(req->rest - req->path));
}

bool http_is_for_dataplane(const struct http_request *req)
{
    return req->path && str_after(req->path, HTTP_DATAPLANE_PATH "/");
}

void http_format_error(const struct http_request *req, struct buf *out, int status,
                       const char *code, const char *format, va_list args)
{
    AUTO_BUF struct buf message = { 0 };

    buf_vaddf(&message, format, args);
    buf_add_str(out, "{\"error\":");
    if (!http_is_for_dataplane(req))
        buf_addf(out, "\"%s\",\"code\":%d,\"message\":", code, status);
    buf_add_json(out, buf_str(&message), message.len);
    /* A client takes a 401 for OAuth's, and shows only this member. */
    if (status == 401 && !http_is_for_dataplane(req)) {
        buf_add_str(out, ",\"error_description\":");
        buf_add_json(out, buf_str(&message), message.len);
    }
    buf_add_char(out, '}');
    out->failed |= message.failed;
}
