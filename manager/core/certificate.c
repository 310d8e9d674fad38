#include "manager/core/certificate.h"

#include "base/random.h"
#include "base/str.h"

#include <openssl/err.h>
#include <openssl/x509v3.h>

enum {
    BACKDATED_DAYS = 2,
    AUTHORITY_DAYS = 40 * 365,
};

struct extension {
    int nid;
    const char *value;
};

int certificate_fail(struct error *err)
{
    const char *reason = ERR_reason_error_string(ERR_get_error());

    ERR_clear_error();
    return error_say(err, EIO, "make a certificate: %s", reason ?: "out of memory");
}

char *certificate_to_pem(const X509 *certificate, const EVP_PKEY *key)
{
    CLEANUP(BIO_freep) BIO *out = BIO_new(BIO_s_secmem());
    char *data;

    if (!out || (certificate && !PEM_write_bio_X509(out, certificate)) ||
        (key && !PEM_write_bio_PrivateKey(out, key, NULL, NULL, 0, NULL, NULL)))
        return NULL;
    const long len = BIO_get_mem_data(out, &data);
    return strndup(data, (size_t)len);
}

/* With no authority, it signs itself. */
static X509 *certify(X509 *authority, EVP_PKEY *authority_key, EVP_PKEY *key, const char *name,
                     int days, const struct extension *extensions)
{
    CLEANUP(X509_freep) X509 *made = X509_new();
    X509 *signer = authority ?: made;
    X509V3_CTX context = { 0 };

    if (!made || !key || !X509_set_version(made, X509_VERSION_3) ||
        !ASN1_INTEGER_set_uint64(X509_get_serialNumber(made), 1 + random_below(INT64_MAX)) ||
        !X509_NAME_add_entry_by_NID(X509_get_subject_name(made), NID_commonName, MBSTRING_ASC,
                                    (const unsigned char *)name, -1, -1, 0) ||
        !X509_set_issuer_name(made, X509_get_subject_name(signer)) ||
        !X509_time_adj_ex(X509_getm_notBefore(made), -BACKDATED_DAYS, 0, NULL) ||
        !X509_time_adj_ex(X509_getm_notAfter(made), days, 0, NULL) || !X509_set_pubkey(made, key))
        return NULL;

    X509V3_set_ctx(&context, signer, made, NULL, NULL, 0);
    for (const struct extension *e = extensions; e->value; e++) {
        X509_EXTENSION *extension = X509V3_EXT_conf_nid(NULL, &context, e->nid, e->value);
        const bool added = extension && X509_add_ext(made, extension, -1);

        X509_EXTENSION_free(extension);
        if (!added)
            return NULL;
    }
    return X509_sign(made, authority_key, EVP_sha256()) ? take_ptr(made) : NULL;
}

X509 *certificate_make_authority(EVP_PKEY *key, const char *name)
{
    static const struct extension extensions[] = {
        { NID_basic_constraints, "critical,CA:TRUE,pathlen:0" },
        { NID_key_usage, "critical,keyCertSign,cRLSign" },
        { NID_subject_key_identifier, "hash" },
        { 0 },
    };

    return certify(NULL, key, key, name, AUTHORITY_DAYS, extensions);
}

X509 *certificate_make(X509 *authority, EVP_PKEY *authority_key, EVP_PKEY *key,
                       const struct certificate_subject *subject)
{
    /* Python's strict mode wants both identifiers. */
    const struct extension extensions[] = {
        { NID_basic_constraints, "critical,CA:FALSE" },
        { NID_key_usage, "critical,digitalSignature" },
        { NID_ext_key_usage, subject->usage },
        { NID_subject_key_identifier, "hash" },
        { NID_authority_key_identifier, "keyid:always" },
        { NID_subject_alt_name, subject->alternative_names },
        { 0 },
    };

    return certify(authority, authority_key, key, subject->name, subject->days, extensions);
}

void certificate_digest(const X509 *certificate, char out[CERTIFICATE_DIGEST_SIZE])
{
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned len = 0;

    if (!X509_digest(certificate, EVP_sha256(), digest, &len))
        len = 0;
    hex_encode(digest, len, out);
}
