#include "manager/tenant/token.h"

#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "base/loop.h"
#include "base/random.h"
#include "base/str.h"
#include "manager/core/manager.h"
#include "manager/core/store.h"
#include "manager/peers/fronts.h"
#include "manager/tenant/people.h"
#include "manager/tenant/token_internal.h"
#include "manager/tenant/workspace.h"

#include <openssl/crypto.h>

enum {
    ADMIN_FILE_MAX_BYTES = 4096,
    ADMIN_SECRET_MIN_LENGTH = 16,
    RETRY_MS = 1000,
};

static const char *const role_names[] = {
    [API_CALL] = "call",
    [API_MANAGE] = "manage",
    [API_ADMIN] = "admin",
};

const char *token_role_name(enum api_access role)
{
    return role_names[role];
}

int token_parse_role(const char *name, enum api_access *ret_role, struct error *err)
{
    for (enum api_access role = API_CALL; role < API_ADMIN; role++)
        if (streq(name, role_names[role])) {
            *ret_role = role;
            return 0;
        }
    return error_say(err, EINVAL, "role must be \"call\" or \"manage\"");
}

void token_make_secret(char out[TOKEN_SECRET_SIZE])
{
    random_hex(stpcpy(out, TOKEN_PREFIX), TOKEN_SECRET_DIGITS);
}

struct token *token_authenticate(struct manager *manager, const char *secret, size_t length)
{
    const struct tokens *tokens = manager->tokens;
    char hash[TOKEN_HASH_LENGTH + 1];

    token_hash(secret, length, hash);
    /* The operator's own choice of secret may be guessable from its hash; the others are not. */
    if (CRYPTO_memcmp(hash, tokens->admin->hash, TOKEN_HASH_LENGTH) == 0)
        return tokens->admin;
    return map_get(&tokens->by_hash, hash);
}

struct token *token_find(struct manager *manager, const char *id)
{
    return map_get(&manager->tokens->by_id, id);
}

static void tell_fronts(struct manager *manager, const struct token *token)
{
    const char *id = token->principal.workspace;

    fronts_put_token(manager, token->hash, &token->principal,
                     id ? workspace_gauge(manager, id) : 0);
}

struct token *token_for_caller(struct manager *manager, const struct http_caller *caller)
{
    if (!principal_is_signed_in(caller->id))
        return token_ref(token_find(manager, caller->id));

    CLEANUP(token_unrefp) struct token *token = token_new();
    if (!token || person_is_removed(manager, caller->user))
        return NULL;
    struct principal *p = &token->principal;
    p->role = caller->access == API_ADMIN ? API_ADMIN : API_MANAGE;
    p->expires_ms = caller->expires_ms;
    if (str_set(&p->id, caller->id) < 0 || str_set(&p->name, caller->name) < 0 ||
        str_set(&p->user, caller->user) < 0 || strv_split(&p->groups, caller->groups, "\n") < 0)
        return NULL;
    return take_ptr(token);
}

/* A token that cannot be given its person's groups goes on with none. */
static void copy_groups(struct token *token, const struct person *person)
{
    strv_done(&token->principal.groups);
    if (person && strv_extend(&token->principal.groups, &person->groups) < 0)
        strv_done(&token->principal.groups);
}

void token_note_sign_in(struct manager *manager, struct person *person,
                        const struct principal *principal)
{
    struct token *token;

    if (str_set(&person->sign_in_id, principal->id) < 0 ||
        strv_equal(&person->groups, &principal->groups))
        return;
    strv_done(&person->groups);
    if (strv_extend(&person->groups, &principal->groups) < 0)
        strv_done(&person->groups);
    TAILQ_FOREACH(token, &manager->tokens->list, link) {
        if (streq(token->principal.user, person->name)) {
            copy_groups(token, person);
            tell_fronts(manager, token);
        }
    }
}

static void on_use(struct manager *manager, const struct principal *principal)
{
    struct token *token = token_find(manager, principal->id);
    struct store_batch *batch = store_batch_new();
    struct person *person;
    struct error err;

    if (token) {
        token->used_at_ms = clock_wall_ms();
        store_batch_add(batch, "UPDATE tokens SET used_at_ms = ? WHERE id = ?",
                        STORE_INT(token->used_at_ms), STORE_TEXT(principal->id));
    }
    if (principal->user && person_ensure(manager, principal->user, &person, &err) == 0 &&
        !person->removed_at_ms) {
        person->seen_at_ms = clock_wall_ms();
        if (principal_is_signed_in(principal->id))
            token_note_sign_in(manager, person, principal);
        person_save(person, batch);
    }
    store_batch_relax(batch);
    if (store_commit(manager->store, batch, NULL, NULL, &err) < 0)
        log_warn("store a token's last use: %s", err.text);
}

struct token *token_new(void)
{
    return token_ref(calloc(1, sizeof(struct token)));
}

struct token *token_ref(struct token *token)
{
    if (token)
        token->references++;
    return token;
}

void token_unref(struct token *token)
{
    if (!token || --token->references > 0)
        return;
    principal_done(&token->principal);
    free(token->maker);
    free(token->sponsor);
    free(token);
}

enum api_access token_role_in(struct manager *manager, const struct token *token,
                              const char *workspace_id)
{
    if (token->revoked || person_is_removed(manager, token->principal.user))
        return API_PUBLIC;
    return principal_role_in(&token->principal, workspace_id,
                             workspace_team(manager, workspace_id));
}

static void charge(struct manager *manager, const struct token *token, ssize_t bytes)
{
    if (token->principal.workspace)
        workspace_charge(manager, token->principal.workspace, bytes);
}

ssize_t token_bytes(const struct token *token)
{
    size_t bytes = TOKEN_ID_LENGTH + TOKEN_HASH_LENGTH + strlen(token->principal.name);

    STRV_FOREACH(id, &token->principal.instances)
        bytes += strlen(id) + sizeof "\"\"";
    return (ssize_t)bytes;
}

int token_enlist(struct manager *manager, struct token *token)
{
    if (map_put(&manager->tokens->by_id, token->principal.id, token) < 0)
        return -ENOMEM;
    if (map_put(&manager->tokens->by_hash, token->hash, token) < 0) {
        map_remove(&manager->tokens->by_id, token->principal.id);
        return -ENOMEM;
    }
    copy_groups(token, person_find(manager, token->principal.user));
    tell_fronts(manager, token);
    charge(manager, token, token_bytes(token));
    TAILQ_INSERT_TAIL(&manager->tokens->list, token, link);
    token_ref(token);
    return 0;
}

void token_revoke(struct manager *manager, struct token *token)
{
    if (token->revoked)
        return;
    token->revoked = true;
    map_remove(&manager->tokens->by_hash, token->hash);
    map_remove(&manager->tokens->by_id, token->principal.id);
    fronts_drop_token(manager, token->hash);
    charge(manager, token, -token_bytes(token));
    TAILQ_REMOVE(&manager->tokens->list, token, link);
    token_unref(token);
}

static void on_retry(evutil_socket_t fd, short what, void *arg);

static void on_retried(int result, UNUSED const struct error *err, void *userdata)
{
    struct manager *manager = userdata;
    struct tokens *tokens = manager->tokens;

    if (result >= 0 && tokens->retried == tokens->unsaved.len) {
        log_info("every revocation of a token is now stored");
        strv_done(&tokens->unsaved);
    } else if (timer_set(&tokens->retry, manager->base, RETRY_MS, on_retry, manager) < 0) {
        log_error("out of memory; a revoked token will be valid again after a restart");
    }
}

static void on_retry(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct manager *manager = arg;
    struct store_batch *batch = store_batch_new();
    struct error err;

    STRV_FOREACH(id, &manager->tokens->unsaved)
        store_batch_add(batch, "DELETE FROM tokens WHERE id = ?", STORE_TEXT(id));
    manager->tokens->retried = manager->tokens->unsaved.len;
    if (store_commit(manager->store, batch, on_retried, manager, &err) < 0)
        on_retried(error_code(&err), &err, manager);
}

int token_delete_later(struct manager *manager, const struct token *token)
{
    struct tokens *tokens = manager->tokens;

    if (tokens->unsaved.len == 0 &&
        timer_set(&tokens->retry, manager->base, RETRY_MS, on_retry, manager) < 0)
        return -ENOMEM;
    return strv_add(&tokens->unsaved, token->principal.id);
}

int token_check_stored(const struct manager *manager, struct error *err)
{
    if (manager->tokens->unsaved.len == 0)
        return 0;
    return error_say(err, ENOSPC,
                     "the revocation of a token is not stored yet, and a new manager would accept "
                     "the token; free some space on the state directory's disk");
}

int token_load_entry(struct manager *manager, const cJSON *entry, struct error *err)
{
    CLEANUP(token_unrefp) struct token *token = token_new();
    struct principal *p = token ? &token->principal : NULL;

    if (!p || str_set(&p->id, json_get_str(entry, "id") ?: "") < 0 ||
        str_set(&p->workspace, json_get_str(entry, "workspace")) < 0 ||
        str_set(&p->name, json_get_str(entry, "name") ?: "") < 0 ||
        str_set(&p->user, json_get_str(entry, "user")) < 0 ||
        str_set(&token->maker, json_get_str(entry, "maker")) < 0 ||
        str_set(&token->sponsor, json_get_str(entry, "sponsor")) < 0)
        return error_oom(err);
    str_copy(token->hash, sizeof(token->hash), json_get_str(entry, "hash") ?: p->id);
    token->created_at_ms = json_get_u64(entry, "created_at_ms", 0);
    token->used_at_ms = json_get_u64(entry, "used_at_ms", 0);
    p->expires_ms = json_get_u64(entry, "expires_at_ms", 1);

    const char *instances = json_get_str(entry, "instances") ?: "";
    AUTO_JSON cJSON *json = NULL;
    if (strlen(json_get_str(entry, "hash") ?: "") != TOKEN_HASH_LENGTH ||
        token_parse_role(json_get_str(entry, "role"), &p->role, err) < 0 ||
        json_parse(instances, strlen(instances), JSON_DEFAULT_DEPTH, &json, err) < 0 ||
        json_to_strv(json, &p->instances) < 0) {
        /* No secret hashes to an id, so it opens nothing, yet can be listed and revoked. */
        str_copy(token->hash, sizeof(token->hash), p->id);
        log_write(LOG_LEVEL_ERROR, p->workspace, NULL,
                  "the stored token %s is damaged, and is refused; revoke it and create another",
                  p->id);
    }
    return token_enlist(manager, token) < 0 ? error_oom(err) : 0;
}

static int load_row(const struct store_row *row, void *manager, struct error *err)
{
    AUTO_JSON cJSON *entry = cJSON_Parse(store_row_text(row, 0));

    return entry ? token_load_entry(manager, entry, err) : error_oom(err);
}

void token_count_anew(struct workspace *workspace)
{
    const struct token *token;

    TAILQ_FOREACH(token, &workspace->manager->tokens->list, link)
        if (streq(token->principal.workspace, workspace->id))
            workspace->stored_bytes += (uint64_t)token_bytes(token);
}

/* Deleting the file and reloading is how the admin token is replaced. */
static int read_admin_file(const struct manager *manager, char **ret_text, struct error *err)
{
    ssize_t r = file_read(manager->state_fd, TOKEN_ADMIN_FILE, ADMIN_FILE_MAX_BYTES, ret_text, err);
    if (r != -ENOENT)
        return r < 0 ? (int)r : 0;

    char secret[TOKEN_SECRET_SIZE];
    token_make_secret(secret);
    *ret_text = str_format("%s\n", secret);
    explicit_bzero(secret, sizeof(secret));
    if (!*ret_text)
        return error_oom(err);
    return file_replace(manager->state_fd, TOKEN_ADMIN_FILE, *ret_text, strlen(*ret_text), 0600,
                        err);
}

static int load_admin(struct manager *manager, struct error *err)
{
    const struct settings *settings = &manager->settings;
    AUTO_WIPE char *text = NULL;
    if (!settings->admin_token && read_admin_file(manager, &text, err) < 0)
        return error_wrap(err, "the admin token in %s", settings->state_dir);

    const char *secret = text ? str_trim(text) : settings->admin_token;
    if (str_empty(secret))
        return error_say(err, EINVAL,
                         "%s/" TOKEN_ADMIN_FILE " is empty; delete it to get a new one",
                         settings->state_dir);
    if (strlen(secret) < ADMIN_SECRET_MIN_LENGTH)
        log_warn("the admin token is short enough to guess; use at least %d random characters",
                 ADMIN_SECRET_MIN_LENGTH);

    struct token *admin = manager->tokens->admin = token_new();
    if (!admin || str_set(&admin->principal.name, "admin") < 0 ||
        str_set(&admin->principal.id, "admin") < 0)
        return error_oom(err);
    token_hash(secret, strlen(secret), admin->hash);
    admin->principal.role = API_ADMIN;
    tell_fronts(manager, admin);
    return 0;
}

int token_load(struct manager *manager, const char *workspace_id, struct error *err)
{
    return store_read_for(manager->store,
                          "SELECT " TOKEN_ENTRY_SQL " FROM tokens"
                          " WHERE (?1 IS NULL AND coalesce(workspace, '')" STORE_IS_HERE ")"
                          " OR workspace = ?1 ORDER BY created_at_ms, rowid",
                          workspace_id, load_row, manager, err);
}

int token_start(struct manager *manager, struct error *err)
{
    manager->tokens = calloc(1, sizeof(*manager->tokens));
    if (!manager->tokens)
        return error_oom(err);
    TAILQ_INIT(&manager->tokens->list);
    fronts_on_use(manager, on_use);

    if (load_admin(manager, err) < 0)
        return error_code(err);
    return token_load(manager, NULL, err);
}

void token_stop(struct manager *manager)
{
    struct tokens *tokens = manager->tokens;
    struct token *token, *next;

    if (!tokens)
        return;
    if (tokens->unsaved.len > 0) {
        on_retry(-1, 0, manager);
        store_flush(manager->store);
    }
    STRV_FOREACH(id, &tokens->unsaved)
        log_error("the revocation of token %s was never stored; revoke it again", id);
    strv_done(&tokens->unsaved);
    event_drop(&tokens->retry);

    TAILQ_FOREACH_SAFE(token, &tokens->list, link, next)
        token_unref(token);
    token_unref(tokens->admin);
    map_done(&tokens->by_hash);
    map_done(&tokens->by_id);
    free(take_ptr(manager->tokens));
}
