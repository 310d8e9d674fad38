/* What a client needs to reach an instance, for `config` and `run`. Each function takes the
 * daemon's description of the instance. */
#pragma once

#include "base/json.h"

/* Its Streamable HTTP endpoint, as a new string, or NULL. */
char *client_config_url(const cJSON *instance);

/* Makes a token that can only call this instance. The caller owns the reply: "id" and "token". */
MUST_USE int client_config_create_token(const cJSON *instance, cJSON **ret_reply,
                                        struct error *err);

/* Prints a configuration file with this one server, under the member `section`. */
MUST_USE int client_config_print(const cJSON *instance, const char *section, const char *token,
                                 struct error *err);
