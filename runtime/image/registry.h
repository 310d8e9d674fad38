/* A registry as a source of images: the pull side of the OCI distribution specification, with
 * logins, bounded retries, and downloads that resume where they broke off. */
#pragma once

#include "runtime/image/fetch.h"
#include "runtime/image/source.h"

/* Sends nothing yet. Call it before the process is confined. The job must outlive the source. */
MUST_USE int registry_open(const struct fetch_job *job, struct source **ret, struct error *err);
