#include "front/tls.h"

#include "http/duplex.h"

#include <event2/buffer.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

enum {
    RECORD_BYTES = 16 * 1024
};

DEFINE_CLEANUP(BIO *, BIO_free)
DEFINE_CLEANUP(X509 *, X509_free)
DEFINE_CLEANUP(EVP_PKEY *, EVP_PKEY_free)
DEFINE_CLEANUP(SSL_CTX *, SSL_CTX_free)

static int fail(struct error *err, int code)
{
    const char *reason = ERR_reason_error_string(ERR_get_error());

    ERR_clear_error();
    return error_say(err, code, "%s", reason ? reason : "it is not in PEM form");
}

int tls_prepare(struct error *err)
{
    return OPENSSL_init_ssl(OPENSSL_INIT_LOAD_CONFIG, NULL) ? 0 : fail(err, EIO);
}

/* Without this, OpenSSL would ask the terminal for an encrypted key's passphrase. */
static int no_passphrase(char *buf, int size, UNUSED int writing, UNUSED void *arg)
{
    memset(buf, 0, (size_t)size);
    return -1;
}

static bool use_chain(SSL_CTX *context, const char *text)
{
    CLEANUP(BIO_freep) BIO *in = BIO_new_mem_buf(text, -1);
    CLEANUP(X509_freep)
    X509 *own = in ? PEM_read_bio_X509_AUX(in, NULL, no_passphrase, NULL) : NULL;

    if (!own || !SSL_CTX_use_certificate(context, own))
        return false;
    for (;;) {
        CLEANUP(X509_freep) X509 *issuer = PEM_read_bio_X509(in, NULL, no_passphrase, NULL);
        if (!issuer)
            return ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
        if (!SSL_CTX_add1_chain_cert(context, issuer))
            return false;
    }
}

static bool use_key(SSL_CTX *context, const char *text)
{
    CLEANUP(BIO_freep) BIO *in = BIO_new_mem_buf(text, -1);
    CLEANUP(EVP_PKEY_freep)
    EVP_PKEY *key = in ? PEM_read_bio_PrivateKey(in, NULL, no_passphrase, NULL) : NULL;

    return key && SSL_CTX_use_PrivateKey(context, key) && SSL_CTX_check_private_key(context);
}

bool tls_configure(SSL_CTX *context)
{
    SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                  SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    return SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION) &&
           SSL_CTX_set_cipher_list(context, "ECDHE+AESGCM:ECDHE+CHACHA20");
}

int tls_context_new(const char *chain, const char *key, SSL_CTX **ret_context, struct error *err)
{
    CLEANUP(SSL_CTX_freep) SSL_CTX *context = SSL_CTX_new(TLS_method());

    if (!context)
        return error_set(err, ENOMEM, "set up TLS");
    if (!tls_configure(context))
        return error_say(err, ENOTSUP, "this OpenSSL has no modern TLS cipher");

    ERR_clear_error();
    if (!use_chain(context, chain))
        return fail(err, EINVAL);
    ERR_clear_error();
    if (!use_key(context, key))
        return fail(err, EKEYREJECTED);
    *ret_context = take_ptr(context);
    return 0;
}

int tls_context_new_mutual(const char *identity, SSL_CTX **ret_context, struct error *err)
{
    CLEANUP(SSL_CTX_freep) SSL_CTX *context = NULL;
    STACK_OF(X509) *chain = NULL;

    if (tls_context_new(identity, identity, &context, err) < 0)
        return error_code(err);
    if (!SSL_CTX_get0_chain_certs(context, &chain) || sk_X509_num(chain) != 1)
        return error_say(err, EINVAL, "it does not end with the authority's certificate");
    if (!X509_STORE_add_cert(SSL_CTX_get_cert_store(context), sk_X509_value(chain, 0)) ||
        !SSL_CTX_build_cert_chain(context, 0) || !SSL_CTX_set_num_tickets(context, 0) ||
        !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION))
        return fail(err, EINVAL);
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    *ret_context = take_ptr(context);
    return 0;
}

void tls_context_free(SSL_CTX *context)
{
    SSL_CTX_free(context);
}

/* Puts the result of a TLS call in the terms of recv() and send(). */
static ssize_t translate(struct duplex *duplex, int result)
{
    if (result > 0)
        return result;

    int reason = SSL_get_error(duplex->layer_state, result);
    ERR_clear_error();
    if (reason == SSL_ERROR_ZERO_RETURN)
        return 0;
    duplex->layer_needs_write = reason == SSL_ERROR_WANT_WRITE;
    errno = reason == SSL_ERROR_WANT_READ || reason == SSL_ERROR_WANT_WRITE ? EAGAIN : EPROTO;
    return -1;
}

static ssize_t layer_receive(struct duplex *duplex, char *data, size_t len)
{
    ERR_clear_error();
    return translate(duplex, SSL_read(duplex->layer_state, data, (int)len));
}

static ssize_t layer_send(struct duplex *duplex)
{
    size_t len = MIN(duplex_queued(duplex), RECORD_BYTES);
    const void *record = evbuffer_pullup(duplex->output, (ssize_t)len);

    if (!record) {
        errno = ENOMEM;
        return -1;
    }
    ERR_clear_error();
    return translate(duplex, SSL_write(duplex->layer_state, record, (int)len));
}

static void layer_shutdown(struct duplex *duplex)
{
    SSL_shutdown(duplex->layer_state);
    ERR_clear_error();
}

static void layer_free(struct duplex *duplex)
{
    SSL_free(duplex->layer_state);
}

void tls_attach(SSL *session, struct duplex *duplex)
{
    static const struct duplex_layer layer = {
        layer_receive,
        layer_send,
        layer_shutdown,
        layer_free,
    };

    duplex->layer = &layer;
    duplex->layer_state = session;
}

int tls_accept(SSL_CTX *context, struct duplex *duplex)
{
    SSL *session = SSL_new(context);

    if (!session || !SSL_set_fd(session, duplex->fd)) {
        SSL_free(session);
        return -ENOMEM;
    }
    SSL_set_accept_state(session);
    tls_attach(session, duplex);
    return 0;
}
