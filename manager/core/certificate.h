/* Making certificates, for the brokers and for the hosts of a fleet. */
#pragma once

#include "base/error.h"

#include <openssl/pem.h>

#define CERTIFICATE_DIGEST_SIZE 65

DEFINE_CLEANUP(BIO *, BIO_free)
DEFINE_CLEANUP(X509 *, X509_free)
DEFINE_CLEANUP(EVP_PKEY *, EVP_PKEY_free)

struct certificate_subject {
    const char *name;
    const char *alternative_names, *usage; /* as OpenSSL's configuration has them */
    int days;
};

/* These three give NULL on failure, or for a NULL key, and certificate_fail() then says why. */
X509 *certificate_make_authority(EVP_PKEY *key, const char *name);
X509 *certificate_make(X509 *authority, EVP_PKEY *authority_key, EVP_PKEY *key,
                       const struct certificate_subject *subject);
char *certificate_to_pem(const X509 *certificate, const EVP_PKEY *key); /* either may be NULL */
MUST_USE int certificate_fail(struct error *err);

/* Its SHA-256 in hex, or "". */
void certificate_digest(const X509 *certificate, char out[CERTIFICATE_DIGEST_SIZE]);
