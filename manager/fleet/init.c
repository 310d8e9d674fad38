/* The program behind `bulkhead fleet init`, which has checked the names. Its arguments are a
 * directory, and then pairs of "host", "cell" or "dedicated" and a name.
 *
 * It changes nothing that is there, so it can be run again: to add, or to migrate. */
#include "base/buf.h"
#include "base/embedded.h"
#include "base/file.h"
#include "base/str.h"
#include "front/protocol.h"
#include "manager/core/certificate.h"
#include "manager/fleet/link.h"
#include "manager/tenant/fernet.h"

#define AUTHORITY_FILE "authority.pem"
#define FILE_MAX_BYTES (64 * KIB)
#define PRIVATE (S_IRUSR | S_IWUSR)

enum {
    HOST_DAYS = 10 * 365
};

extern const struct embedded_file fleet_migrations[];

struct init {
    const char *path;
    int dir_fd;
    X509 *authority;
    EVP_PKEY *key;
    char digest[CERTIFICATE_DIGEST_SIZE];
    struct link link;
};

static void init_done(struct init *init)
{
    fd_close(&init->dir_fd);
    X509_free(init->authority);
    EVP_PKEY_free(init->key);
    link_done(&init->link);
}

static int make_authority(const struct init *init, char **ret_text, struct error *err)
{
    CLEANUP(EVP_PKEY_freep) EVP_PKEY *key = EVP_EC_gen("P-256");
    CLEANUP(X509_freep) X509 *made = certificate_make_authority(key, "Bulkhead fleet");

    if (!made || !(*ret_text = certificate_to_pem(made, key)))
        return certificate_fail(err);
    return file_replace(init->dir_fd, AUTHORITY_FILE, *ret_text, strlen(*ret_text), PRIVATE, err);
}

static int load_authority(struct init *init, bool may_make, struct error *err)
{
    AUTO_WIPE char *text = NULL;
    ssize_t r = file_read(init->dir_fd, AUTHORITY_FILE, FILE_MAX_BYTES, &text, err);

    if (r == -ENOENT && !may_make)
        return error_say(err, ENOENT,
                         "the database has a fleet already, and %s has no " AUTHORITY_FILE
                         "; name the directory that the first `fleet init` wrote",
                         init->path);
    if (r < 0 && (r != -ENOENT || make_authority(init, &text, err) < 0))
        return error_code(err);

    CLEANUP(BIO_freep) BIO *in = BIO_new_mem_buf(text, -1);
    if (!in || !(init->authority = PEM_read_bio_X509(in, NULL, NULL, NULL)) ||
        !(init->key = PEM_read_bio_PrivateKey(in, NULL, NULL, NULL)))
        return error_say(err, EINVAL, "%s/" AUTHORITY_FILE " is damaged", init->path);
    certificate_digest(init->authority, init->digest);
    return 0;
}

static int read_version(struct init *init, struct error *err)
{
    AUTO_JSON cJSON *exists = NULL, *version = NULL;

    if (link_run(&init->link, "SELECT to_json(to_regclass('bulkhead.fleet') IS NOT NULL)", NULL,
                 &exists, err) < 0 ||
        (cJSON_IsTrue(exists) &&
         link_run(&init->link, "SELECT version FROM bulkhead.fleet", NULL, &version, err) < 0))
        return error_code(err);
    if (version && version->valueint > LINK_SCHEMA_VERSION)
        return error_say(
            err, EPROTO,
            "the database has the newer schema version %d, and this release knows only "
            "up to %d; run the newer Bulkhead",
            version->valueint, LINK_SCHEMA_VERSION);
    return version ? version->valueint : 0;
}

/* Statements that are sent together are one transaction. */
static int migrate(struct init *init, int version, struct error *err)
{
    for (const struct embedded_file *file = fleet_migrations + version; file->name; file++) {
        AUTO_FREE char *sql = str_format("SET LOCAL bulkhead.authority = '%s'; %.*s", init->digest,
                                         (int)file->len, file->data);

        if (!sql)
            return error_oom(err);
        if (link_run(&init->link, sql, NULL, NULL, err) < 0)
            return error_wrap(err, "run %s", file->name);
        printf("The database is at schema version %d.\n", ++version);
    }

    AUTO_JSON cJSON *args = cJSON_CreateObject();
    int r = link_call(&init->link, "status", args, NULL, err);
    if (r == -EKEYREJECTED)
        return error_say(
            err, EKEYREJECTED,
            "%s/" AUTHORITY_FILE
            " is that of another fleet; name the directory that was made with this database",
            init->path);
    return r;
}

static int add_host(const struct init *init, const char *name, struct error *err)
{
    AUTO_FREE char *file = str_format("host-%s.pem", name), *names = str_format("DNS:%s", name);
    const struct certificate_subject subject = { name, names, "serverAuth,clientAuth", HOST_DAYS };

    if (!file || !names)
        return error_oom(err);
    if (faccessat(init->dir_fd, file, F_OK, 0) == 0)
        return 0;

    CLEANUP(EVP_PKEY_freep) EVP_PKEY *key = EVP_EC_gen("P-256");
    CLEANUP(X509_freep) X509 *made = certificate_make(init->authority, init->key, key, &subject);
    AUTO_WIPE char *own = made ? certificate_to_pem(made, key) : NULL;
    AUTO_FREE char *authority = certificate_to_pem(init->authority, NULL);
    AUTO_WIPE char *text = own && authority ? str_format("%s%s", own, authority) : NULL;
    if (!text)
        return certificate_fail(err);
    if (file_replace(init->dir_fd, file, text, strlen(text), PRIVATE, err) < 0)
        return error_code(err);
    printf("%s/%s is the BULKHEAD_FLEET_IDENTITY of host %s.\n", init->path, file, name);
    return 0;
}

/* In the form that `nomad var put` takes. */
static int write_variable(const struct init *init, const char *file, const char *name,
                          char **ret_text, struct error *err)
{
    char key[FERNET_KEY_TEXT_SIZE];

    fernet_key_generate(key);
    *ret_text = str_format("{\"Path\": \"nomad/jobs/bulkhead/%s\", \"Items\": {\"key\": \"%s\"}}\n",
                           name, key);
    explicit_bzero(key, sizeof key);
    if (!*ret_text)
        return error_oom(err);
    return file_replace(init->dir_fd, file, *ret_text, strlen(*ret_text), PRIVATE, err);
}

static int add_cell(struct init *init, const char *name, bool dedicated, struct error *err)
{
    AUTO_FREE char *file = str_format("cell-%s.nv.json", name);
    AUTO_WIPE char *text = NULL;
    char proof[TOKEN_HASH_LENGTH + 1];

    if (!file)
        return error_oom(err);
    ssize_t r = file_read(init->dir_fd, file, FILE_MAX_BYTES, &text, err);
    if (r < 0 && (r != -ENOENT || write_variable(init, file, name, &text, err) < 0))
        return error_code(err);

    AUTO_JSON cJSON *variable = cJSON_Parse(text);
    const char *key = json_get_str(json_get(variable, "Items"), "key");
    if (!key)
        return error_say(err, EINVAL, "%s/%s is damaged", init->path, file);
    token_hash(key, strlen(key), proof);

    AUTO_JSON cJSON *args = link_args("cell", name, "proof", proof, NULL);
    if (!json_add_bool(args, "dedicated", dedicated))
        return error_oom(err);
    if (link_call(&init->link, "add_cell", args, NULL, err) < 0) {
        if (r < 0 && err->code == EEXIST)
            unlinkat(init->dir_fd, file, 0);
        return error_code(err);
    }
    if (r < 0)
        printf("nomad var put @%s/%s    # the key of cell %s\n", init->path, file, name);
    return 0;
}

static int run(char **args, struct error *err)
{
    CLEANUP(init_done) struct init init = { .path = args[0], .dir_fd = -1 };

    init.link = (struct link){ getenv(LINK_SETTING), "", init.digest };
    if (str_empty(init.link.url))
        return error_say(err, EINVAL, "set " LINK_SETTING " to the URL of the fleet's Postgres");

    int version = read_version(&init, err);
    if (version < 0 || (init.dir_fd = dir_make(AT_FDCWD, init.path, S_IRWXU, err)) < 0 ||
        load_authority(&init, version == 0, err) < 0 || migrate(&init, version, err) < 0)
        return error_code(err);
    for (char **pair = args + 1; pair[0] && pair[1]; pair += 2)
        if ((streq(pair[0], "host")
                 ? add_host(&init, pair[1], err)
                 : add_cell(&init, pair[1], streq(pair[0], "dedicated"), err)) < 0)
            return error_code(err);
    return 0;
}

int main(int argc, char **argv)
{
    struct error err = { EINVAL, "this program is started by `bulkhead fleet init`" };

    if (argc >= 2 && run(argv + 1, &err) == 0)
        return EXIT_SUCCESS;
    fprintf(stderr, "bulkhead: %s\n", err.text);
    return EXIT_FAILURE;
}
