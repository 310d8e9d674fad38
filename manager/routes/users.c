/* The routes that list people, remove one, and let one back in. */
#include "base/clock.h"
#include "base/log.h"
#include "base/str.h"
#include "manager/core/manager.h"
#include "manager/core/store.h"
#include "manager/lifecycle/copies.h"
#include "manager/routes/internal.h"
#include "manager/tenant/people.h"
#include "manager/tenant/token_internal.h"
#include "manager/tenant/workspace.h"
#include "manager/workers/assignment.h"

#include <stdio.h>

static bool add_person(const struct api_request *req, const char *name, cJSON *to)
{
    const struct person *person = person_find(req->manager, name);
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    const struct token *token;
    size_t tokens = 0;

    TAILQ_FOREACH(token, &req->manager->tokens->list, link)
        tokens += streq(token->principal.user, name);
    return json_add_str(json, "name", name) && json_add_strv(json, "groups", &person->groups) &&
           json_add_u64(json, "tokens", tokens) &&
           json_add_str(json, "status", person->removed_at_ms ? "removed" : "active") &&
           (!person->seen_at_ms || json_add_time(json, "last_seen_at", person->seen_at_ms)) &&
           (!person->removed_at_ms || json_add_time(json, "removed_at", person->removed_at_ms)) &&
           json_add(to, NULL, take_ptr(json));
}

static void list_person(const char *name, UNUSED void *person, void *listing)
{
    api_listing_add_key(listing, name);
}

static void handle_list(struct api_request *req)
{
    struct api_listing listing = { .head = "{\"users\":[", .add = add_person };

    map_each(&req->manager->people->by_name, list_person, &listing);
    api_reply_listing(req, &listing);
}

static bool strike(struct strv *list, const char *who)
{
    size_t kept = 0, len = list->len;

    for (size_t i = 0; i < len; i++) {
        char *entry = take_ptr(list->items[i]);
        if (streq(entry, who))
            free(entry);
        else
            list->items[kept++] = entry;
    }
    list->len = kept;
    return kept < len;
}

/* By the database, so that a change of the team that is on its way there also counts. */
static void store_leaving(const char *list, const char *who, struct store_batch *batch)
{
    store_batch_add(batch,
                    "UPDATE workspaces SET grants = json_set(grants, ?1, json(("
                    "    SELECT json_group_array(value) FROM json_each(grants, ?1)"
                    "    WHERE value != ?2 COLLATE NOCASE OR (value != ?2 AND ?2 NOT LIKE '%@%'))))"
                    " WHERE CASE WHEN json_valid(grants) THEN json_type(grants, ?1) = 'array' END",
                    STORE_TEXT(list), STORE_TEXT(who));
}

/* The one place that ends what a person has: in memory now, and on disk with the batch. It is
 * harmless a second time, which is how a removal that could not be stored is finished. */
static void end_belongings(struct manager *manager, const struct person *person, const char *who,
                           struct store_batch *batch)
{
    struct token *token, *next;

    copies_remove_user(manager, person->name, batch);
    if (person->sign_in_id) {
        api_disconnect_token(manager, person->sign_in_id);
        workers_end_sessions(manager, person->sign_in_id);
    }

    TAILQ_FOREACH_SAFE(token, &manager->tokens->list, link, next) {
        if (streq(token->principal.user, person->name) || streq(token->sponsor, person->name)) {
            workers_end_sessions(manager, token->principal.id);
            token_revoke_and_disconnect(manager, token);
        }
    }
    store_batch_add(batch, "DELETE FROM tokens WHERE ? IN (user, sponsor)",
                    STORE_TEXT(person->name));

    for (struct workspace *w = NULL; (w = workspace_next(manager, w));)
        if (strike(&w->grants.team.members, who) + strike(&w->grants.team.managers, who) > 0)
            workspace_tell_fronts(w);
    store_leaving("$.members", who, batch);
    store_leaving("$.managers", who, batch);
}

static void on_stored(int result, const struct error *err, void *userdata)
{
    struct api_request *req = userdata;
    bool removing = req->http->method == HTTP_METHOD_DELETE;

    log_write(result < 0 ? LOG_LEVEL_WARN : LOG_LEVEL_INFO, NULL, NULL, "person %s %s by %s%s",
              req->params[0], removing ? "removed" : "admitted", req->caller.name,
              result < 0 ? ", but that is not stored" : "");
    if (result >= 0) {
        api_reply_done(req, removing ? "user removed" : "user admitted", "name", req->params[0]);
        return;
    }
    struct error failure = *err;
    error_prepend(&failure, "this holds only until the daemon reloads, so do it again");
    api_reply_failure(req, "user_update_failed", &failure);
}

struct verdict {
    struct manager *manager;
    const struct person *named;
    bool removed;
    struct store_batch *batch;
};

/* A subject has several names if the provider has changed its address, or not always vouched for
 * it. Each may have tokens. */
static void apply_to_name(const char *name, void *value, void *arg)
{
    const struct verdict *verdict = arg;
    struct person *person = value;
    char who[sizeof "user:" + PRINCIPAL_NAME_MAX];

    if (person != verdict->named &&
        !(person->sign_in_id && streq(person->sign_in_id, verdict->named->sign_in_id)))
        return;
    person->removed_at_ms = verdict->removed ? person->removed_at_ms ?: clock_wall_ms() : 0;
    people_tell_fronts(verdict->manager);
    if (verdict->removed) {
        snprintf(who, sizeof who, "user:%s", name);
        strv_done(&person->groups);
        end_belongings(verdict->manager, person, who, verdict->batch);
    }
    person_save(person, verdict->batch);
}

static void apply(struct api_request *req, const struct person *person, bool removed)
{
    struct verdict verdict = { req->manager, person, removed, store_batch_new() };
    struct error err;

    map_each(&req->manager->people->by_name, apply_to_name, &verdict);
    if (store_commit(req->manager->store, verdict.batch, on_stored, req, &err) < 0)
        on_stored(error_code(&err), &err, req);
}

struct search {
    const char *who;
    bool found;
};

static void search_team(UNUSED const char *id, void *value, void *arg)
{
    const struct team *team = value;
    struct search *search = arg;

    search->found |=
        strv_contains(&team->members, search->who) || strv_contains(&team->managers, search->who);
}

static bool is_in_a_team(struct manager *manager, const char *who)
{
    struct search search = { who };

    workspace_each_team(manager, search_team, &search);
    return search.found;
}

bool users_has_belongings(struct manager *manager, const struct person *person)
{
    AUTO_FREE char *who = str_format("user:%s", person->name);
    const struct token *token;

    TAILQ_FOREACH(token, &manager->tokens->list, link)
        if (streq(token->principal.user, person->name) || streq(token->sponsor, person->name))
            return true;
    for (struct instance *i = NULL; (i = instance_next(manager, i));)
        if (copy_find(i, person->name))
            return true;
    return !who || is_in_a_team(manager, who);
}

void users_end_belongings(struct manager *manager, const struct person *person)
{
    AUTO_FREE char *who = str_format("user:%s", person->name);
    struct store_batch *batch = who ? store_batch_new() : NULL;
    struct error err;

    if (batch)
        end_belongings(manager, person, who, batch);
    if (store_commit(manager->store, batch, NULL, NULL, &err) < 0)
        log_warn("store the removal of %s: %s", person->name, err.text);
}

/* Gives the request's name as a WHO. NULL once it has answered. */
static char *who_for_request(struct api_request *req)
{
    AUTO_FREE char *who = str_format("user:%s", req->params[0]);
    struct error err;

    if (!who)
        api_reply_json(req, 500, NULL);
    else if (principal_parse_who(who, &err) < 0)
        api_reply_failure(req, "invalid_request", &err);
    else
        return take_ptr(who);
    return NULL;
}

static bool is_caller(const struct api_request *req, const char *name)
{
    const struct person *person = person_find(req->manager, name);

    return streq(name, req->caller.user) || (person && streq(req->caller.id, person->sign_in_id)) ||
           (req->caller.token && streq(name, req->caller.token->sponsor));
}

static void handle_remove(struct api_request *req)
{
    AUTO_FREE char *who = who_for_request(req);
    struct person *person;
    struct error err;

    if (!who)
        return;
    const char *name = str_after(who, "user:");
    /* A mistyped name must not look like a removal. */
    if (!person_find(req->manager, name) && !is_in_a_team(req->manager, who)) {
        api_reply_error(req, 404, "user_not_found",
                        "nobody is known as \"%s\"; `bulkhead user ls` shows who is", name);
    } else if (is_caller(req, name)) {
        api_reply_error(req, 409, "user_is_caller", "ask another admin to remove you");
    } else if (person_ensure(req->manager, name, &person, &err) < 0) {
        api_reply_failure(req, "user_update_failed", &err);
    } else {
        apply(req, person, true);
    }
}

static void handle_admit(struct api_request *req)
{
    AUTO_FREE char *who = who_for_request(req);
    struct person *person;
    struct error err;

    if (!who)
        return;
    if (person_ensure(req->manager, str_after(who, "user:"), &person, &err) < 0) {
        api_reply_failure(req, "user_update_failed", &err);
        return;
    }
    apply(req, person, false);
}

int users_add_routes(struct manager *manager, struct error *err)
{
    static const struct api_route routes[] = {
        { HTTP_METHOD_GET, "/users", API_ADMIN, handle_list,
          "List the people who have signed in, have had a token, or were removed" },
        { HTTP_METHOD_PUT, "/users/{name}", API_ADMIN, handle_admit,
          "Make a person known, or let one who was removed sign in again" },
        { HTTP_METHOD_DELETE, "/users/{name}", API_ADMIN, handle_remove,
          "End all that a person has, and refuse their sign-in from now on" },
    };

    return api_add_routes(manager, routes, ARRAY_LEN(routes), err);
}
