/* Copies between an upgraded connection and a process's pipes, in frames. Neither end is trusted,
 * and each is read only as fast as the other takes it. */
#pragma once

#include "base/error.h"

struct bufferevent;
struct pump;
struct sandbox_process;

/* Takes the connection over, also on failure, and the process's exit callback. `finished` is called
 * once, from the loop, when the client has left; the owner then frees the pump. */
MUST_USE int pump_new(struct bufferevent *connection, struct sandbox_process *process,
                      void (*finished)(void *userdata), void *userdata, struct pump **ret_pump,
                      struct error *err);

/* Lets go of a process that still runs, kills it, and tells the client why. */
void pump_abort(struct pump *pump, const char *why);

/* Kills a process that still runs. Accepts NULL. */
void pump_free(struct pump *pump);
