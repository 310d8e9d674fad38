/* An HTTP/1.1 request as a handler sees it, and the ways to answer it.
 *
 * A handler gets the request with its whole body, and must finish it exactly once, at once or
 * later, with http_respond(), http_stream_end(), http_upgrade() or http_abort(). The request and
 * all that it points to stay valid, even if the client has left, until the callback that finished
 * it has returned to the loop.
 *
 * Nothing here fails in a way that a handler could act on: output for a client that has left is
 * dropped, and running out of memory closes the connection. Output is copied, and sent once the
 * current turn of the loop is over, so many small writes cost one system call. No callback is
 * ever made from inside one of these functions. Everything in a request is the client's text. */
#pragma once

#include "base/buf.h"
#include "http/access.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <strings.h>

struct bufferevent;

enum http_method {
    HTTP_METHOD_OTHER,
    HTTP_METHOD_GET,
    HTTP_METHOD_HEAD,
    HTTP_METHOD_POST,
    HTTP_METHOD_PUT,
    HTTP_METHOD_PATCH,
    HTTP_METHOD_DELETE,
    HTTP_METHOD_OPTIONS,
    HTTP_METHOD_ANY, /* in a route: every method */
};

/* Both strings end in NUL, and hold no NUL, CR or LF. */
struct http_field {
    const char *name;
    const char *value;
    size_t name_len;
    size_t value_len;
};

struct http_headers {
    const struct http_field *fields;
    size_t count;
};

struct http_request {
    enum http_method method;
    const char *method_name;
    const char *path;  /* starts with a slash; no dot segments or doubled slashes; still encoded */
    const char *query; /* what followed the "?", or "" */
    struct http_headers headers;
    char *body; /* never NULL, followed by a NUL; the handler may change it in place */
    size_t body_len;

    /* What the front has found out. Our own tokens are no longer among the headers. */
    struct http_caller caller;
    const char *rest;         /* what the route's final {name...} matched: "" or "/a/b" */
    const char *instance_key; /* of the instance that it calls, or "" */
    const char *origin;       /* the scheme and authority by which the client reaches us */
    const char *base_path;    /* what comes before our own paths in its URLs */
    bool local;               /* it came through the Unix socket */
    bool token_in_own_header; /* which a client would take along to a redirect */

    void *context; /* belongs to the owner of the backend */
};

const char *http_method_name(enum http_method method);

/* The value of the first header of that name, in any letter case, or NULL. */
const char *http_headers_find(const struct http_headers *headers, const char *name);
const char *http_header(const struct http_request *req, const char *name);

static inline bool http_field_is(const struct http_field *field, const char *name)
{
    return field->name_len == strlen(name) && strcasecmp(field->name, name) == 0;
}

/* The length of the shortest text of which a value is copies, joined by commas: of "a" for "a, a".
 * A client that sets a header twice sends that. */
size_t http_copy_len(const char *value, size_t len);
/* Cuts the field's value, which must be writable, down to that. */
void http_field_merge_copies(struct http_field *field);

/* Whether a response's header is about its framing or its connection, or is always ours to say. */
bool http_field_frames(const struct http_field *field);

/* Whether a comma-separated value (NULL is fine) has that word, in any letter case. */
bool http_list_has(const char *value, const char *word);

/* Whether a Content-Type value (NULL is fine) names that media type, whatever its parameters. */
bool http_media_type_is(const char *value, const char *type);

/* Whether the Accept header admits the type, by name or by wildcard. No header admits all. */
bool http_accepts(const struct http_request *req, const char *type);

/* Whether it names text/event-stream. A wildcard, as curl sends, does not count. */
bool http_asks_for_events(const struct http_request *req);

/* Decodes a query parameter into buf. Returns its length, -ENOENT if it is absent, -ENOBUFS if it
 * does not fit, or -EINVAL for a broken escape or an encoded NUL. */
int http_query(const struct http_request *req, const char *name, char *buf, size_t size);

/* True for "?name", and for a value that parse_bool() takes as true. */
bool http_query_flag(const struct http_request *req, const char *name);

/* Whether the request is for AgentArea's data plane. Its head need not be whole. */
#define HTTP_DATAPLANE_PATH "/dataplane/v1"
bool http_is_for_dataplane(const struct http_request *req);

/* Appends {"error": code, "code": status, "message": ...}, the form of all our refusals but the
 * data plane's, which are {"error": message}. */
void http_format_error(const struct http_request *req, struct buf *out, int status,
                       const char *code, const char *format, va_list args) PRINTF(5, 0);

/* Whether a refusal with this status gets a Retry-After. */
static inline bool http_status_is_passing(int status)
{
    return status == 429 || status == 503;
}

/* Appends the base path, and the request's path up to `rest`: "/mcp/<slug>". */
void http_add_prefix(const struct http_request *req, struct buf *out);

/* Adds a header to the coming response. Control characters in the value become spaces. */
void http_add_header(struct http_request *req, const char *name, const char *value);

/* The same for a field that came out of the HTTP parser, and needs no cleaning. */
void http_add_field(struct http_request *req, const struct http_field *field);

/* Sends a complete response and finishes the request. content_type may be NULL. */
void http_respond(struct http_request *req, int status, const char *content_type, const void *body,
                  size_t len);

/* The same with a body from http_format_error(). */
void http_respond_error(struct http_request *req, int status, const char *code, const char *format,
                        ...) PRINTF(4, 5);

/* Finishes the request by closing its connection, so that a cut stream does not look complete. */
void http_abort(struct http_request *req);

/* Asks to hear about a request that outlives its handler. Either callback may be NULL.
 * on_close: the client left, stalled for too long, or lost its token. Called at most once, and
 *           the request must still be finished.
 * on_drain: a congested stream has sent all that was queued. */
typedef void http_callback(void *arg);
void http_watch(struct http_request *req, http_callback *on_close, http_callback *on_drain,
                void *arg);
bool http_is_closed(const struct http_request *req);
/* Whether its client has shut its sending side, and so may have left unnoticed. */
bool http_is_half_closed(const struct http_request *req);

/* A response of unknown length. It has no time limit while the client keeps reading. */
void http_stream_begin(struct http_request *req, int status, const char *content_type);
void http_stream_write(struct http_request *req, const void *data, size_t len);
void http_stream_end(struct http_request *req);
bool http_stream_begun(const struct http_request *req);

/* Begins a stream to which the caller then writes exactly len bytes, or which it aborts. */
void http_stream_begin_sized(struct http_request *req, int status, const char *content_type,
                             uint64_t len);

/* Writes are never refused, so the writer bounds the queue: once the stream is congested, it
 * either pauses its source until on_drain, or gives up on the client with http_abort(). */
enum {
    HTTP_CONGESTED_BYTES = 256 * 1024
};
size_t http_stream_queued(const struct http_request *req);
bool http_stream_congested(const struct http_request *req);

/* Says how much the handler now keeps in memory for this request, which counts against the
 * caller's workspace until the next call or the request's end. Returns false if that is too much.
 */
bool http_hold(struct http_request *req, size_t bytes);

/* A 200 stream of server-sent events, which gets a comment whenever it has been quiet for the
 * keep-alive interval. End it with http_stream_end(). type and id may be NULL. Each line of data
 * becomes a "data:" line. */
void http_sse_begin(struct http_request *req);
void http_sse_send(struct http_request *req, const char *type, const char *id, const char *data,
                   size_t len);

/* Switches those comments on or off, for a writer that is not always between two events. */
void http_sse_keep_alive(struct http_request *req, bool enabled);

/* Answers 101 and finishes the request. The caller owns the result, which is not yet enabled for
 * reading: a socket to and from which the front copies the connection's bytes. Returns NULL if the
 * client has left, or, after answering 426, if it did not send "Connection: Upgrade" and
 * "Upgrade: <protocol>". */
struct bufferevent *http_upgrade(struct http_request *req, const char *protocol);
