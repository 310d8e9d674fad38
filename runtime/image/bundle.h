/* The files of an import, by name: a folder, or the members of a tar file.
 *
 * The daemon may have no right to open them, so the operator's command does it, on request
 * (FETCH_OPEN). Members of a plain tar file are read where they lie. One that is compressed, or
 * comes down a pipe, is first copied to an unnamed file in the staging directory. */
#pragma once

#include "runtime/image/source.h"

struct bundle;

/* Both fds are borrowed. max_bytes bounds the copy. */
MUST_USE int bundle_open(int channel_fd, int staging_fd, uint64_t max_bytes, struct bundle **ret,
                         struct error *err);
void bundle_free(struct bundle *bundle);

/* Both give -ENOENT for a file that is absent, and may be called from several threads. */
MUST_USE int bundle_size(struct bundle *bundle, const char *name, uint64_t *ret_bytes,
                         struct error *err);
MUST_USE int bundle_read(struct bundle *bundle, const char *name, blob_fn *receive, void *userdata,
                         struct error *err);
