/* An import as a source of images: an OCI image layout, or the output of `docker save`. */
#pragma once

#include "runtime/image/fetch.h"
#include "runtime/image/source.h"

/* Of several images, the one that bears the job's reference is taken. Both arguments must outlive
 * the source. */
MUST_USE int layout_open(const struct fetch_job *job, int staging_fd, struct source **ret,
                         struct error *err);
