/* What the tokens share with their routes. */
#pragma once

#include "base/json.h"
#include "base/map.h"
#include "manager/tenant/token.h"

#define TOKEN_PREFIX "bh_" /* so that a secret scanner can tell one */

enum {
    TOKEN_SECRET_DIGITS = 48,
    TOKEN_SECRET_SIZE = sizeof(TOKEN_PREFIX) + TOKEN_SECRET_DIGITS,
};

struct tokens {
    struct token *admin;
    struct map by_hash, by_id;
    TAILQ_HEAD(, token) list; /* oldest first; without the admin's */

    struct strv unsaved; /* ids of revoked tokens whose rows are still there */
    size_t retried;      /* how many of them the last try was for */
    struct event *retry;
};

/* A row of `tokens` as JSON. */
#define TOKEN_ENTRY_SQL                                                                       \
    "json_object('id', id, 'workspace', workspace, 'hash', hash, 'name', name, 'role', role," \
    " 'instances', instances, 'created_at_ms', created_at_ms, 'user', user, 'maker', maker,"  \
    " 'sponsor', sponsor, 'expires_at_ms', expires_at_ms, 'used_at_ms', used_at_ms)"
MUST_USE int token_load_entry(struct manager *manager, const cJSON *entry, struct error *err);

struct person;
struct workspace;

/* Gives the person the id and the groups of a sign-in, and their tokens those groups. */
void token_note_sign_in(struct manager *manager, struct person *person,
                        const struct principal *principal);

/* Adds its tokens to what a workspace has stored, as it arrives from another host. */
void token_count_anew(struct workspace *workspace);

void token_make_secret(char out[TOKEN_SECRET_SIZE]);
MUST_USE int token_parse_role(const char *name, enum api_access *ret_role, struct error *err);

/* With one reference, and nothing else set. */
struct token *token_new(void);
DEFINE_CLEANUP(struct token *, token_unref)

/* What it counts for in its workspace's share. */
ssize_t token_bytes(const struct token *token);

/* Makes a token valid; the list takes a reference of its own. Returns 0 or -ENOMEM. */
MUST_USE int token_enlist(struct manager *manager, struct token *token);

/* Ends a listed token, but not the requests that it has open. Harmless a second time. */
void token_revoke(struct manager *manager, struct token *token);

/* Keeps trying to delete the row of a revoked token. Returns 0 or -ENOMEM. */
MUST_USE int token_delete_later(struct manager *manager, const struct token *token);
