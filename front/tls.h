/* The fronts' and the brokers' TLS: version 1.2 or later, forward secrecy, no renegotiation. */
#pragma once

#include "base/error.h"

struct duplex;
struct ssl_ctx_st;
struct ssl_st;

/* Reads the system's configuration of OpenSSL, while files can still be opened. */
MUST_USE int tls_prepare(struct error *err);

/* From a certificate chain and its key, as PEM text. Fails with -EINVAL for the chain, and with
 * -EKEYREJECTED for the key. The caller frees the result with tls_context_free(). */
MUST_USE int tls_context_new(const char *chain, const char *key, struct ssl_ctx_st **ret_context,
                             struct error *err);

/* For both sides of a connection between two hosts, which must each show a certificate of the
 * authority. The text has a certificate, its key, and last the authority's certificate. */
MUST_USE int tls_context_new_mutual(const char *identity, struct ssl_ctx_st **ret_context,
                                    struct error *err);
void tls_context_free(struct ssl_ctx_st *context);

/* Makes a new duplex the server's side of a TLS connection. Returns 0 or -ENOMEM. */
MUST_USE int tls_accept(struct ssl_ctx_st *context, struct duplex *duplex);

/* For a caller that makes its own context, and its own session on the duplex's socket. The duplex
 * takes the session over. */
MUST_USE bool tls_configure(struct ssl_ctx_st *context);
void tls_attach(struct ssl_st *session, struct duplex *duplex);
