#include "manager/brokers/issuer.h"

#include "base/buf.h"
#include "base/str.h"
#include "manager/core/certificate.h"
#include "manager/core/manager.h"
#include "manager/core/store.h"
#include "manager/tenant/secrets.h"

enum {
    LEAF_DAYS = 90, /* and it is replaced each day */
};

static void forget_key(struct issuer *issuer)
{
    X509_free(take_ptr(issuer->certificate));
    EVP_PKEY_free(take_ptr(issuer->key));
}

static bool read_stored(struct issuer *issuer)
{
    AUTO_WIPE char *text = NULL;
    struct error err;

    if (!issuer->sealed || secrets_unseal(issuer->manager, issuer->sealed, &text, &err) < 0)
        return false;

    CLEANUP(BIO_freep) BIO *in = BIO_new_mem_buf(text, -1);
    return in && (issuer->certificate = PEM_read_bio_X509(in, NULL, NULL, NULL)) &&
           (issuer->key = PEM_read_bio_PrivateKey(in, NULL, NULL, NULL));
}

static int create(struct issuer *issuer, struct error *err)
{
    AUTO_WIPE char *text = NULL;

    forget_key(issuer);
    issuer->key = EVP_EC_gen("P-256");
    issuer->certificate = certificate_make_authority(issuer->key, "Bulkhead bound secrets");
    if (!issuer->certificate || !(text = certificate_to_pem(issuer->certificate, issuer->key)))
        return certificate_fail(err);
    free(take_ptr(issuer->sealed));
    if (secrets_seal(issuer->manager, text, &issuer->sealed, err) < 0)
        return error_code(err);

    struct store_batch *batch = store_batch_new();
    store_batch_add(batch, "INSERT OR REPLACE INTO meta (name, value) VALUES ('issuer', ?)",
                    STORE_TEXT(issuer->sealed));
    if (store_commit(issuer->manager->store, batch, NULL, NULL, err) == 0)
        return 0;
    free(take_ptr(issuer->sealed));
    return error_code(err);
}

/* One that cannot be read was sealed with a data key that has been replaced, as nothing used it. */
static int prepare(struct issuer *issuer, struct error *err)
{
    if (issuer->pem)
        return 0;
    forget_key(issuer);
    if (!read_stored(issuer) && create(issuer, err) < 0)
        return error_code(err);
    return (issuer->pem = certificate_to_pem(issuer->certificate, NULL)) ? 0
                                                                         : certificate_fail(err);
}

int issuer_sign(struct issuer *issuer, const struct strv *endpoints, char **ret_certificate,
                char **ret_key, struct error *err)
{
    AUTO_BUF struct buf names = { 0 };

    if (prepare(issuer, err) < 0)
        return error_code(err);
    STRV_FOREACH(endpoint, endpoints)
        buf_addf(&names, "%sDNS:%.*s", names.len ? "," : "", (int)strcspn(endpoint, ":"), endpoint);
    if (names.failed)
        return error_oom(err);

    const struct certificate_subject subject = { "Bulkhead broker", buf_str(&names), "serverAuth",
                                                 LEAF_DAYS };
    CLEANUP(EVP_PKEY_freep) EVP_PKEY *key = EVP_EC_gen("P-256");
    CLEANUP(X509_freep)
    X509 *leaf = certificate_make(issuer->certificate, issuer->key, key, &subject);
    if (!leaf || !(*ret_certificate = certificate_to_pem(leaf, NULL)) ||
        !(*ret_key = certificate_to_pem(NULL, key)))
        return certificate_fail(err);
    return 0;
}

static int load_row(const struct store_row *row, void *userdata, struct error *err)
{
    struct issuer *issuer = userdata;

    return str_set(&issuer->sealed, store_row_text(row, 0)) < 0 ? error_oom(err) : 0;
}

int issuer_load(struct issuer *issuer, struct manager *manager, struct error *err)
{
    issuer->manager = manager;
    return store_read(manager->store, "SELECT value FROM meta WHERE name = 'issuer'", load_row,
                      issuer, err);
}

void issuer_done(struct issuer *issuer)
{
    forget_key(issuer);
    free(issuer->sealed);
    free(issuer->pem);
}
