/* What happens to people's copies (instance/copy.h). One is made at its person's first secret or
 * first call, is started only by them, and goes through the lifecycle as any instance does. It goes
 * with its last secret, its person or its parent.
 *
 * Each change holds in memory at once. */
#pragma once

#include "manager/core/store.h"
#include "manager/instance/copy.h"

/* For a person's call: finds their copy, or makes it if the parent asks for no secret. */
MUST_USE int copies_find_for_call(struct instance *parent, const char *user,
                                  struct instance **ret_copy, struct error *err);

/* Sets one of the secrets that the parent asks for, on its present terms, and adds that to the
 * batch. A NULL value keeps the one that they gave before.
 *
 * A new value for a bound secret that is set restarts nothing: brokers_note_copy() then passes it
 * on. Any other change starts the server anew, so that it lists its tools. */
MUST_USE int copies_set_secret(struct instance *parent, const char *user, const char *name,
                               const char *value, struct store_batch *batch, struct error *err);

/* The copy has that secret, and may be gone afterwards. */
MUST_USE int copies_remove_secret(struct instance *copy, const char *name,
                                  struct store_batch *batch, struct error *err);

/* Kills the sandboxes of all of a person's copies, and deletes their secrets and files. */
void copies_remove_user(struct manager *manager, const char *user, struct store_batch *batch);

/* Call when a secret of the workspace has been set or removed. */
void copies_note_secret(struct manager *manager, const char *workspace, const char *name);

/* The rest is private to this folder, and does nothing for an instance that has no copies. */

/* Call after any change of a parent. Stops the copies that it has outdated or suspended. */
void copies_follow(struct instance *parent);
/* After that, for a change that a running server can take on. */
void copies_amend(struct instance *parent, bool tools_changed);
void copies_rest(struct instance *parent);
void copies_remove_all(struct instance *parent);

/* copy_record.c */
/* One workspace's, or with NULL all. Needs the parents. */
MUST_USE int copy_record_load(struct manager *manager, const char *workspace_id, struct error *err);
MUST_USE int copy_record_add(const struct instance *copy, struct store_batch *batch,
                             struct error *err);
void copy_record_add_deletion(const char *key, struct store_batch *batch);
