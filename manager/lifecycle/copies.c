#include "manager/lifecycle/copies.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "base/str.h"
#include "manager/core/manager.h"
#include "manager/lifecycle/lifecycle.h"
#include "manager/lifecycle/record.h"
#include "manager/peers/fronts.h"
#include "manager/tenant/people.h"
#include "manager/tenant/secrets_internal.h"
#include "manager/tenant/workspace.h"
#include "manager/workers/assignment.h"

enum {
    VALUE_MAX_BYTES = 16 * 1024,
    /* A worker may name a person just before a front reports their first sign-in. */
    UNKNOWN_PEOPLE_MAX = 64,
};

/* The walk survives the removal of the copy that it is at. */
#define FOREACH_COPY(copy, manager, parent)                                   \
    for (struct instance * (copy) = copy_next(manager, parent, NULL), *next_; \
         (copy) && (next_ = copy_next(manager, parent, copy), true); (copy) = next_)

/* NULL, with `err` filled, if it cannot be made. */
static struct instance *create(struct instance *parent, const char *user, struct error *err)
{
    char key[INSTANCE_KEY_DIGITS + 1];
    struct workspace *home;
    struct instance *copy;

    if (parent->manager->settings.single_user) {
        error_format(err, EINVAL, false, "a sandbox for each person needs `bulkhead serve`");
        return NULL;
    }
    if (workspace_acquire_personal(parent->manager, &home, err) < 0)
        return NULL;
    random_hex(key, INSTANCE_KEY_DIGITS);
    int r = lifecycle_create_copy(parent, user, home, key, &copy, err);
    workspace_release(home);
    return r < 0 ? NULL : copy;
}

static void discard(struct instance *copy, struct store_batch *batch)
{
    copy_record_add_deletion(copy->key, batch);
    lifecycle_destroy(instance_ref(copy));
    record_purge(copy->copy->home, copy->key, NULL, NULL);
    instance_unref(copy);
}

/* A row that stays is found to be obsolete at the next start. */
static void commit(const struct instance *parent, struct store_batch *batch)
{
    struct error err;

    if (batch && store_commit(parent->manager->store, batch, NULL, NULL, &err) < 0)
        log_write(LOG_LEVEL_WARN, parent->workspace->id, parent->id, "store its copies: %s",
                  err.text);
}

static int check_parent(const struct instance *parent, struct error *err)
{
    if (parent->manager->exiting)
        return error_say(err, EAGAIN, INSTANCE_EXITING_TEXT);
    if (!instance_is_per_user(parent) || !parent->stored || parent->state >= INSTANCE_STOPPING)
        return error_say(err, EAGAIN, "the instance is being changed; try again");
    return 0;
}

int copies_find_for_call(struct instance *parent, const char *user, struct instance **ret_copy,
                         struct error *err)
{
    struct manager *manager = parent->manager;

    if ((*ret_copy = copy_find(parent, user)))
        return 0;
    if (check_parent(parent, err) < 0 || copy_check_secrets(parent, NULL, err) < 0 ||
        principal_check_name(user, err) < 0)
        return error_code(err);
    if (person_is_removed(manager, user) ||
        parent->copies.len >= manager->people->by_name.len + UNKNOWN_PEOPLE_MAX)
        return error_say(err, EACCES, "this person is not known");
    if (!(*ret_copy = create(parent, user, err)))
        return error_code(err);
    record_save(*ret_copy);
    return 0;
}

static void follow(struct instance *copy)
{
    const struct instance *parent = copy->parent;
    uint64_t generation = parent->generation + copy->copy->changes;
    struct error err;

    if (generation != copy->generation) {
        lifecycle_rest(copy, "the instance is being updated");
        copy->generation = generation;
        copy->transport = parent->transport;
        free(take_ptr(copy->error));
        assignment_redefine(copy);
    } else if (copy_check_secrets(parent, copy, &err) < 0) {
        lifecycle_rest(copy, err.text);
        assignment_update(copy);
    } else {
        assignment_update(copy);
    }
}

/* Drops the secrets that are no longer asked for. Returns whether there were any. */
static bool drop_unasked(struct instance *copy)
{
    bool dropped = false;

    for (struct user_secret *given = LIST_FIRST(&copy->copy->secrets), *next; given; given = next) {
        next = LIST_NEXT(given, link);
        if (!spec_find_user_secret(&copy->spec, given->secret->name)) {
            user_secret_free(given);
            dropped = true;
        }
    }
    return dropped;
}

void copies_follow(struct instance *parent)
{
    /* While a change may yet be taken back, or a spec cannot be read, nothing is thrown away. */
    bool settled = parent->gate == GATE_OPEN && !parent->spec.refusal;
    struct store_batch *batch = NULL;

    if (!instance_is_listed(parent))
        return;
    copy_update_terms(parent);
    FOREACH_COPY(copy, parent->manager, parent) {
        bool dropped = settled && drop_unasked(copy);

        /* Files that were written beside a secret must not pass to code that needs no consent. */
        if (copy->workspace != parent->workspace || (settled && !instance_is_per_user(parent)) ||
            (dropped && LIST_EMPTY(&copy->copy->secrets))) {
            discard(copy, batch = batch ?: store_batch_new());
            continue;
        }
        follow(copy);
        if (dropped)
            record_save(copy);
    }
    commit(parent, batch);
}

void copies_amend(struct instance *parent, bool tools_changed)
{
    FOREACH_COPY(copy, parent->manager, parent) {
        assignment_amend(copy, tools_changed);
        lifecycle_amend(copy, NULL, NULL, NULL);
    }
}

void copies_rest(struct instance *parent)
{
    FOREACH_COPY(copy, parent->manager, parent)
        lifecycle_rest(copy, "the instance is being stopped");
}

void copies_remove_all(struct instance *parent)
{
    struct store_batch *batch = NULL;

    FOREACH_COPY(copy, parent->manager, parent)
        discard(copy, batch = batch ?: store_batch_new());
    commit(parent, batch);
}

void copies_remove_user(struct manager *manager, const char *user, struct store_batch *batch)
{
    FOREACH_COPY(copy, manager, NULL)
        if (streq(copy->copy->user, user))
            discard(copy, batch);
    /* Also those of an earlier try that could not be stored. */
    store_batch_add(batch, "DELETE FROM copies WHERE user = ?", STORE_TEXT(user));
}

void copies_note_secret(struct manager *manager, const char *workspace, const char *name)
{
    for (struct instance *i = NULL; (i = instance_next(manager, i));)
        if (i->spec.per_user && streq(i->workspace->id, workspace) &&
            instance_names_secret(i, name))
            copies_follow(i);
}

static int recall(struct manager *manager, const struct user_secret *given, char **ret_value,
                  struct error *err)
{
    if (!given)
        return error_say(err, EINVAL, "you have not given this secret; send its value");

    const char *sealed = given->secret->sealed;
    return binding_is_in(sealed) ? binding_unseal(manager, sealed, NULL, ret_value, err)
                                 : secrets_unseal(manager, sealed, ret_value, err);
}

static int seal(struct manager *manager, const struct spec_user_secret *asked,
                const struct binding *earlier, const char *value, char **ret_sealed,
                struct error *err)
{
    if (str_empty(value) || strlen(value) > VALUE_MAX_BYTES)
        return error_say(err, EINVAL, "the value must have 1 to %d bytes", VALUE_MAX_BYTES);
    if (asked->binding.hosts.len == 0)
        return secrets_seal(manager, value, ret_sealed, err);
    return binding_seal(manager, &asked->binding, earlier, value, ret_sealed, err);
}

int copies_set_secret(struct instance *parent, const char *user, const char *name,
                      const char *value, struct store_batch *batch, struct error *err)
{
    copy_update_terms(parent); /* a new one has none yet */

    const struct spec_user_secret *asked = spec_find_user_secret(&parent->spec, name);
    struct instance *copy = copy_find(parent, user);
    const struct user_secret *old = copy_find_secret(copy, name);
    bool was_set = copy_secret_state(copy, name) == USER_SECRET_SET;
    bool restarts = !was_set || (value && !old->secret->binding) || (asked && asked->oauth);
    AUTO_WIPE char *recalled = NULL;
    AUTO_FREE char *sealed = NULL;

    if (check_parent(parent, err) < 0)
        return error_code(err);
    if (!asked)
        return error_say(err, ENOENT, "the server asks for no such secret; GET /me lists them");
    /* Until then it is not known what they would agree to. */
    if (parent->state < INSTANCE_RUNNING || parent->gate != GATE_OPEN)
        return error_say(err, EBUSY, "the server is being installed or changed; try again");
    if ((!value && recall(parent->manager, old, &recalled, err) < 0) ||
        seal(parent->manager, asked, was_set ? old->secret->binding : NULL, value ?: recalled,
             &sealed, err) < 0 ||
        (!copy && !(copy = create(parent, user, err))))
        return error_code(err);
    if (copy_put_secret(copy, name, sealed, parent->terms, clock_wall_ms()) < 0)
        return error_oom(err);

    copy->copy->changes += restarts;
    follow(copy);
    if (copy_record_add(copy, batch, err) < 0)
        return error_code(err);
    if (restarts)
        lifecycle_wake(copy);
    if (!was_set)
        fronts_note_given(parent->manager, user);
    return 0;
}

int copies_remove_secret(struct instance *copy, const char *name, struct store_batch *batch,
                         struct error *err)
{
    user_secret_free(copy_find_secret(copy, name));
    if (LIST_EMPTY(&copy->copy->secrets)) {
        discard(copy, batch);
        return 0;
    }
    copy->copy->changes++;
    follow(copy);
    return copy_record_add(copy, batch, err);
}
