/* What the secrets share with their routes, and with the brokers' tables. */
#pragma once

#include "base/map.h"
#include "manager/tenant/binding.h"
#include "manager/tenant/fernet.h"
#include "manager/tenant/secrets.h"

enum {
    SECRET_NAME_MAX = 255,
    SECRET_VALUE_MAX_BYTES = 64 * 1024,
    KEYRING_KEYS_MAX = 8,
};

/* What we store is sealed with a random data key, and only that key with the operator's. So
 * changing the operator's key rewrites one row. */
struct keyring {
    struct fernet_key data;
    struct fernet_key given[KEYRING_KEYS_MAX]; /* SECRET_MANAGER_ENCRYPTION_KEY, newest first */
    size_t given_count;
};

MUST_USE int keyring_load(struct manager *manager, struct keyring *keyring, struct error *err);

/* As fernet_decrypt, with whichever of the operator's keys fits. */
MUST_USE int keyring_decrypt(const struct keyring *keyring, const char *token, char **ret_text,
                             struct error *err);

struct secret {
    const char *workspace, *name, *sealed;
    uint64_t updated_at_ms;
    struct binding *binding; /* NULL unless it is bound; filled by secret_insert() */
    LIST_ENTRY(secret) pending;
    struct secret *next_doomed; /* so that forgetting a workspace needs no memory */
    char text[];                /* holds the three strings */
};

struct secrets {
    struct keyring keyring;
    struct map stored;           /* struct secret, by workspace and then name */
    LIST_HEAD(, secret) pending; /* on their way to the disk, newest first */
};

bool secret_name_is_valid(const char *name);

/* One allocation, or NULL. */
struct secret *secret_new(const char *workspace, const char *name, const char *sealed,
                          uint64_t updated_at_ms);

/* For one that is kept outside the store. The first returns 0 or -ENOMEM; the second accepts NULL.
 */
MUST_USE int secret_read_binding(struct manager *manager, struct secret *secret);
void secret_free(struct secret *secret);

/* What it counts for in its workspace's share; 0 for NULL. */
ssize_t secret_bytes(const struct secret *secret);

/* These change only the memory. secret_insert replaces a namesake, and takes over on success. */
const struct secret *secret_find(struct manager *manager, const char *workspace, const char *name);
/* What an instance means by a name: its own secret of that name, or else the workspace's. */
const struct secret *secret_find_for(struct manager *manager, const char *workspace,
                                     const char *instance_id, const char *name);
MUST_USE int secret_insert(struct manager *manager, struct secret *secret);
void secret_remove(struct manager *manager, const char *workspace, const char *name);
