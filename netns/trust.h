/* The certificate authorities that this host trusts beyond its distribution's: those installed by
 * its administrator, and those in the files that SSL_CERT_FILE and its kin name. */
#pragma once

#include "base/buf.h"
#include "base/error.h"

/* PEM certificates and nothing else, so a private key in the same file is never passed on.
 * Both are empty on a host that has no authority of its own. */
struct trust {
    struct buf own;
    struct buf all; /* the system's bundle, and the host's own */
};

/* Fills a zeroed struct. A file that cannot be read gets a warning, as TLS libraries ignore it too.
 * Call trust_done() either way. */
MUST_USE int trust_load(struct trust *trust, struct error *err);
void trust_done(struct trust *trust);
