/* Reads an untrusted tar stream into a layer. */
#pragma once

#include "runtime/image/tree.h"

/* Yields the next piece of the stream, valid until the next call. Returns its length, 0 at the
 * end, or a negative errno with err filled. */
typedef ssize_t untar_read_fn(void *userdata, const void **ret_data, struct error *err);

/* Reads the stream to its very end, so that all of it can be hashed. -EBADMSG if it is truncated or
 * malformed, -EFBIG past a limit. After a failure the directory holds part of the layer. */
MUST_USE int untar(untar_read_fn *read_more, void *userdata, const struct tree_options *options,
                   struct tally *tally, struct error *err);
