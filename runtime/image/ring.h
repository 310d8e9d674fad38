/* A bounded queue of large buffers from one thread to another, so that inflating a layer and
 * writing its files each get a processor, and no byte is copied between them. */
#pragma once

#include "base/macro.h"

#include <sys/types.h>

#define RING_BUFFER_BYTES (256 * KIB)

struct ring;

/* NULL without memory. */
struct ring *ring_new(void);
void ring_free(struct ring *ring);
DEFINE_CLEANUP(struct ring *, ring_free)

/* The writer's side. Waits for an empty buffer; NULL once the reader has stopped. */
void *ring_claim(struct ring *ring);
void ring_commit(struct ring *ring, size_t length); /* length is not 0 */
void ring_end(struct ring *ring);

/* The reader's side. Gives the previous buffer back and waits for the next. 0 at the end. */
size_t ring_next(struct ring *ring, const void **ret_data);
void ring_stop(struct ring *ring);
