/* The certificate authorities that are trusted for one registry, beyond the system's. */
#pragma once

#include "base/buf.h"
#include "base/error.h"

/* Appends as PEM: `file` unless that is NULL, $SSL_CERT_FILE, and the registry's *.crt files in
 * Docker's and Podman's certs.d directories. */
MUST_USE int authorities_collect(const char *registry, const char *file, struct buf *pem,
                                 struct error *err);
