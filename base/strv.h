/* A list of strings that it owns. Start from { 0 }. Once it holds any, items ends in NULL, as
 * execve wants. Functions that allocate return 0 or -ENOMEM. */
#pragma once

#include "base/macro.h"

struct strv {
    char **items;
    size_t len;
};

#define STRV_FOREACH(s, v) \
    for (char *const *s##_at = (v)->items, *(s); s##_at && ((s) = *s##_at); s##_at++)

/* Wipes the strings too: lists of arguments and variables may hold secrets. */
void strv_done(struct strv *v);
#define AUTO_STRV CLEANUP(strv_done)

MUST_USE int strv_add(struct strv *v, const char *s);
MUST_USE int strv_addf(struct strv *v, const char *fmt, ...) PRINTF(2, 3);

/* Takes s over, also when it fails. A NULL s counts as a failed allocation. */
MUST_USE int strv_push(struct strv *v, char *s);

MUST_USE int strv_extend(struct strv *v, const struct strv *more);

/* Adds the fields of text, trimmed, and leaves out the empty ones. */
MUST_USE int strv_split(struct strv *v, const char *text, const char *separators);

/* A new string, or NULL. */
char *strv_join(const struct strv *v, const char *separator);

bool strv_equal(const struct strv *a, const struct strv *b);
bool strv_contains(const struct strv *v, const char *s);

/* For a list of NAME=VALUE entries. */
const char *strv_env_get(const struct strv *env, const char *name);
MUST_USE int strv_env_set(struct strv *env, const char *name, const char *value);

/* Sets each entry of more in env, replacing those of the same name. */
MUST_USE int strv_env_merge(struct strv *env, const struct strv *more);
