/* Moves bytes both ways between two TCP sockets, with half-closes and resets.
 *
 * It keeps no data. Bytes are peeked from one socket, and removed from it only once the other has
 * taken them, so the kernel's socket buffers are the only ones and backpressure is TCP's own. */
#pragma once

#include <event2/event.h>

#include "base/macro.h"

struct relay;

/* `broken`: a side was reset or failed, so the other must not see a clean end of the stream. */
typedef void relay_done_fn(void *userdata, bool broken);

/* Borrows two connected, non-blocking sockets. Returns NULL when out of memory. */
struct relay *relay_new(struct event_base *base, int a_fd, int b_fd, relay_done_fn *done,
                        void *userdata);

/* May be called from `done`. Accepts NULL. */
void relay_free(struct relay *relay);
