/* A blocking client of the daemon's API, over its Unix socket.
 *
 * The socket is the one that `serve` would use with this environment, else the system service's.
 * Replies come from our own daemon but may quote tenants, so print their text through
 * cli/output.h. A reply with a status of 400 or more is an error, and its message is in err:
 * -ENOENT for 404, -EEXIST for 409, -EINVAL for 400, -EACCES for 401 and 403, else -EIO. */
#pragma once

#include <cJSON.h>
#include <stddef.h>

#include "base/error.h"

/* A request target. Building one cannot fail: an overlong one is refused when it is sent. */
struct client_path {
    char text[2048];
    size_t length;
};

/* Each %s in the pattern takes a string and percent-encodes it. No other conversion exists. */
__attribute__((format(printf, 1, 2))) struct client_path client_path(const char *pattern, ...);

/* Appends a query parameter, unless value is NULL. */
void client_path_query(struct client_path *path, const char *name, const char *value);

/* Sends body, if any, and parses the reply. The caller owns *ret_reply, which is an empty object
 * for a reply without a body. ret_reply may be NULL. */
int client_call(const char *method, struct client_path path, const cJSON *body, cJSON **ret_reply,
                struct error *err);

/* Receives one line of a reply without its line break, terminated by NUL. Returns 0 to go on, 1 to
 * stop reading, or a negative errno with err filled. */
typedef int client_line_fn(char *line, size_t length, void *context, struct error *err);

/* As client_call(), for a reply that arrives line by line for as long as the daemon likes. */
int client_stream(const char *method, struct client_path path, const cJSON *body,
                  client_line_fn *on_line, void *context, struct error *err);

/* Sends body and upgrades the connection to the named protocol. Returns the socket, which the
 * caller owns; nothing past the reply's head has been read from it. */
int client_upgrade(struct client_path path, const char *protocol, const cJSON *body,
                   struct error *err);

/* Finds the instance that a person means by its id or its name, within workspace unless that is
 * NULL. The caller owns *ret_instance, the daemon's description of it; its "id" goes in paths. */
int client_find_instance(const char *name, const char *workspace, cJSON **ret_instance,
                         struct error *err);

/* Makes every later call use this socket. The string must outlive them. */
void client_use_socket(const char *path);
