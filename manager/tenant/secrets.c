#include "manager/tenant/secrets.h"

#include "base/str.h"
#include "manager/core/manager.h"
#include "manager/core/store.h"
#include "manager/tenant/secrets_internal.h"
#include "manager/tenant/workspace.h"

#include <stdio.h>

enum {
    MAP_KEY_SIZE = WORKSPACE_ID_MAX + 1 + SECRET_NAME_MAX + 1
};

int secrets_seal(struct manager *manager, const char *text, char **ret_sealed, struct error *err)
{
    return fernet_encrypt(&manager->secrets->keyring.data, text, ret_sealed, err);
}

int secrets_unseal(struct manager *manager, const char *sealed, char **ret_text, struct error *err)
{
    int r = fernet_decrypt(&manager->secrets->keyring.data, sealed, ret_text, err);

    return r == -EKEYREJECTED ? error_say(err, EBADMSG, "its encrypted form is damaged") : r;
}

bool secret_name_is_valid(const char *name)
{
    size_t len = strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-");

    return len > 0 && len <= SECRET_NAME_MAX && name[len] == '\0';
}

struct secret *secret_new(const char *workspace, const char *name, const char *sealed,
                          uint64_t updated_at_ms)
{
    struct secret *secret =
        malloc(sizeof(*secret) + strlen(workspace) + strlen(name) + strlen(sealed) + 3);
    if (!secret)
        return NULL;

    char *name_at = stpcpy(secret->text, workspace) + 1;
    char *sealed_at = stpcpy(name_at, name) + 1;
    memcpy(sealed_at, sealed, strlen(sealed) + 1);
    secret->workspace = secret->text;
    secret->name = name_at;
    secret->sealed = sealed_at;
    secret->updated_at_ms = updated_at_ms;
    secret->binding = NULL;
    return secret;
}

static void drop_binding(struct secret *secret)
{
    if (secret && secret->binding) {
        binding_done(secret->binding);
        free(take_ptr(secret->binding));
    }
}

void secret_free(struct secret *secret)
{
    drop_binding(secret);
    free(secret);
}

/* One that cannot be read stays bound, to nothing. A launch that needs it says why. */
int secret_read_binding(struct manager *manager, struct secret *secret)
{
    struct error err;

    if (secret->binding || !binding_is_in(secret->sealed))
        return 0;
    if (!(secret->binding = calloc(1, sizeof(*secret->binding))))
        return -ENOMEM;
    return binding_unseal(manager, secret->sealed, secret->binding, NULL, &err) == -ENOMEM ? -ENOMEM
                                                                                           : 0;
}

ssize_t secret_bytes(const struct secret *secret)
{
    return secret ? (ssize_t)(strlen(secret->name) + strlen(secret->sealed)) : 0;
}

/* A workspace's id has no space in it. What does not fit becomes a key that no secret has. */
static const char *map_key(const char *workspace, const char *name, char out[MAP_KEY_SIZE])
{
    return snprintf(out, MAP_KEY_SIZE, "%s %s", workspace, name) < MAP_KEY_SIZE ? out : "";
}

const struct secret *secret_find(struct manager *manager, const char *workspace, const char *name)
{
    char key[MAP_KEY_SIZE];

    return map_get(&manager->secrets->stored, map_key(workspace, name, key));
}

const struct secret *secret_find_for(struct manager *manager, const char *workspace,
                                     const char *instance_id, const char *name)
{
    char own[MAP_KEY_SIZE];

    snprintf(own, sizeof(own), SECRETS_INSTANCE_PREFIX "%s_%s", instance_id, name);
    return secret_find(manager, workspace, own) ?: secret_find(manager, workspace, name);
}

int secret_insert(struct manager *manager, struct secret *secret)
{
    char key[MAP_KEY_SIZE];
    struct map *stored = &manager->secrets->stored;
    struct secret *old = map_get(stored, map_key(secret->workspace, secret->name, key));

    if (secret_read_binding(manager, secret) < 0 || map_put(stored, key, secret) < 0) {
        drop_binding(secret);
        return -ENOMEM;
    }
    workspace_charge(manager, secret->workspace, secret_bytes(secret) - secret_bytes(old));
    secret_free(old);
    return 0;
}

void secret_remove(struct manager *manager, const char *workspace, const char *name)
{
    char key[MAP_KEY_SIZE];
    AUTO_FREE struct secret *secret =
        map_remove(&manager->secrets->stored, map_key(workspace, name, key));

    workspace_charge(manager, workspace, -secret_bytes(secret));
    drop_binding(secret);
}

int secrets_get(struct manager *manager, const char *workspace_id, const char *name,
                char **ret_value, struct error *err)
{
    const struct secret *secret = secret_find(manager, workspace_id, name);

    if (!secret)
        return error_say(err, ENOENT, "workspace %s has no secret %s", workspace_id, name);
    if (secret->binding)
        return error_say(err, EPERM,
                         "secret %s is bound, and so goes only through the broker; set it again "
                         "with --unbind",
                         name);
    return secrets_unseal(manager, secret->sealed, ret_value, err);
}

struct doomed {
    const char *workspace;
    struct secret *first;
};

static void collect_doomed(UNUSED const char *key, void *value, void *arg)
{
    struct doomed *doomed = arg;
    struct secret *secret = value;

    if (streq(secret->workspace, doomed->workspace)) {
        secret->next_doomed = doomed->first;
        doomed->first = secret;
    }
}

void secrets_forget_workspace(struct manager *manager, const struct workspace *workspace)
{
    struct doomed doomed = { .workspace = workspace->id };

    map_each(&manager->secrets->stored, collect_doomed, &doomed);
    while (doomed.first) {
        const struct secret *secret = doomed.first;
        doomed.first = secret->next_doomed;
        secret_remove(manager, workspace->id, secret->name);
    }
}

static int load_row(const struct store_row *row, void *userdata, struct error *err)
{
    struct secret *secret = secret_new(store_row_text(row, 0), store_row_text(row, 1),
                                       store_row_text(row, 2), store_row_int(row, 3));

    if (!secret || secret_insert(userdata, secret) < 0) {
        free(secret);
        return error_oom(err);
    }
    return 0;
}

int secrets_load(struct manager *manager, const char *workspace_id, struct error *err)
{
    return store_read_for(manager->store,
                          "SELECT workspace, name, sealed, updated_at_ms FROM secrets"
                          " WHERE ?1 IS NULL OR workspace = ?1",
                          workspace_id, load_row, manager, err);
}

int secrets_start(struct manager *manager, struct error *err)
{
    manager->secrets = calloc(1, sizeof(*manager->secrets));
    if (!manager->secrets)
        return error_oom(err);
    if (keyring_load(manager, &manager->secrets->keyring, err) < 0)
        return error_code(err);
    return secrets_load(manager, NULL, err);
}

static void free_secret(UNUSED const char *key, void *value, UNUSED void *arg)
{
    secret_free(value);
}

void secrets_stop(struct manager *manager)
{
    struct secrets *secrets = take_ptr(manager->secrets);

    if (!secrets)
        return;
    map_each(&secrets->stored, free_secret, NULL);
    map_done(&secrets->stored);
    explicit_bzero(&secrets->keyring, sizeof(secrets->keyring));
    free(secrets);
}
