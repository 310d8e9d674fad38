/* Each host reads the directory every second. After a change of its own it also tells the others to
 * do so now, and the reply waits until they have: so a token that was made or revoked through one
 * host holds on all that can be reached. A revocation is named, for a host that has no Postgres. */
#include "manager/fleet/state.h"

#include "manager/routes/internal.h"
#include "manager/tenant/token.h"

enum {
    ANSWER_MS = 3000,
    REVOKED_MAX = 256, /* in one request */
};

/* One host, this one included. At most one request is on its way to it. */
struct listener {
    struct host_request request;
    struct fleet *fleet;
    uint64_t told, heard; /* editions; the second also counts one that it failed to answer */
    bool silent;
    struct strv revoked;
    char name[];
};

struct waiter {
    struct api_request *req;
    uint64_t edition;
    bool strict; /* it takes a right away, so even a host that has been silent is tried */
    bool waits;
    TAILQ_ENTRY(waiter) link;
};

struct news {
    uint64_t serial, edition;
    struct map listeners;
    TAILQ_HEAD(, waiter) waiters;
};

static void weigh(const char *name, void *value, void *arg)
{
    const struct listener *listener = value;
    struct waiter *waiter = arg;

    waiter->waits |= listener->heard < waiter->edition && (waiter->strict || !listener->silent) &&
                     entry_find(listener->fleet, ENTRY_HOST, name);
}

static bool must_wait(const struct news *news, struct waiter *waiter)
{
    waiter->waits = false;
    map_each(&news->listeners, weigh, waiter);
    return waiter->waits;
}

static void release(struct news *news, bool all)
{
    struct waiter *waiter, *next;

    TAILQ_FOREACH_SAFE(waiter, &news->waiters, link, next) {
        if (!all && must_wait(news, waiter))
            continue;
        TAILQ_REMOVE(&news->waiters, waiter, link);
        api_release_reply(waiter->req);
        free(waiter);
    }
}

static void tell(struct listener *listener);

static void on_heard(struct host_request *request, const struct error *err)
{
    struct listener *listener = CONTAINER_OF(request, struct listener, request);

    host_request_end(request);
    listener->heard = listener->told;
    listener->silent = err;
    tell(listener);
    release(listener->fleet->news, false);
}

static void on_synced(void *listener, UNUSED const cJSON *answer, UNUSED const struct error *err)
{
    on_heard(listener, NULL);
}

static void tell(struct listener *listener)
{
    struct fleet *fleet = listener->fleet;
    struct error err;

    if (listener->told > listener->heard || listener->told == fleet->news->edition)
        return;
    listener->told = fleet->news->edition;

    AUTO_FREE char *serial = str_format("%ju", (uintmax_t)fleet->news->serial);
    AUTO_FREE char *revoked = strv_join(&listener->revoked, ",");
    strv_done(&listener->revoked);
    if (streq(listener->name, fleet->name) && fleet->serial < fleet->news->serial) {
        fleet_ask(fleet, NULL, NULL, on_synced, listener);
    } else if (streq(listener->name, fleet->name)) {
        listener->heard = listener->told;
    } else {
        host_request_add_head(&listener->request.head, HTTP_METHOD_POST,
                              API_BETWEEN_HOSTS "/news?serial=%s&revoked=%s", serial ?: "",
                              revoked ?: "");
        if (host_request_send(&listener->request, fleet, listener->name, ANSWER_MS, &err) < 0)
            listener->heard = listener->told;
    }
}

struct edition {
    struct fleet *fleet;
    const char *revoked;
};

static void tell_host(const char *name, UNUSED void *entry, void *arg)
{
    const struct edition *edition = arg;
    struct map *listeners = &edition->fleet->news->listeners;
    struct listener *listener = map_get(listeners, name);

    if (!listener) {
        if (!(listener = malloc(sizeof *listener + strlen(name) + 1)) ||
            map_put(listeners, name, listener) < 0) {
            free(listener);
            return;
        }
        *listener = (struct listener){ .request.done = on_heard, .fleet = edition->fleet };
        memcpy(listener->name, name, strlen(name) + 1);
    }
    if (edition->revoked && listener->revoked.len < REVOKED_MAX &&
        strv_add(&listener->revoked, edition->revoked) < 0)
        strv_done(&listener->revoked);
    tell(listener);
}

static void publish(struct fleet *fleet, const char *revoked)
{
    fleet->news->edition++;
    map_each(&fleet->entries[ENTRY_HOST], tell_host, &(struct edition){ fleet, revoked });
}

void news_spread(struct fleet *fleet, uint64_t serial)
{
    if (!fleet->news || serial <= fleet->news->serial)
        return;
    fleet->news->serial = serial;
    publish(fleet, NULL);
}

bool news_hold_reply(struct api_request *req)
{
    struct fleet *fleet = req->manager->fleet;
    const char *path = req->route->path;
    const bool about_rights = strstr(path, "/tokens") || str_after(path, "/users") ||
                              streq(path, "/workspaces/{workspace}");

    if (str_after(path, API_BETWEEN_HOSTS) || req->route->access == API_PUBLIC)
        return false;
    news_spread(fleet, fleet->mirror.serial);
    if (str_ends_with(path, "{token_id}") && api_reply_status(req) / 100 != 4)
        publish(fleet, req->params[0]);

    AUTO_FREE struct waiter *waiter = malloc(sizeof *waiter);
    if (!waiter)
        return false;
    *waiter = (struct waiter){ req, fleet->news->edition,
                               about_rights && req->http->method != HTTP_METHOD_POST };
    if (!must_wait(fleet->news, waiter))
        return false;
    TAILQ_INSERT_TAIL(&fleet->news->waiters, waiter, link);
    waiter = NULL;
    return true;
}

static void on_caught_up(void *req, UNUSED const cJSON *answer, UNUSED const struct error *err)
{
    api_reply_empty(req);
}

void news_handle(struct api_request *req)
{
    struct fleet *fleet = req->manager->fleet;
    char text[REVOKED_MAX * (TOKEN_ID_LENGTH + 1) + 1];
    AUTO_STRV struct strv revoked = { 0 };

    if (http_query(req->http, "revoked", text, sizeof text) > 0 &&
        strv_split(&revoked, text, ",") == 0) {
        STRV_FOREACH(id, &revoked)
            if (token_find(req->manager, id))
                token_revoke_and_disconnect(req->manager, token_find(req->manager, id));
    }
    if (fleet->online_since_ms && (http_query(req->http, "serial", text, sizeof text) <= 0 ||
                                   strtoull(text, NULL, 10) > fleet->serial))
        fleet_ask(fleet, NULL, NULL, on_caught_up, req);
    else
        api_reply_empty(req);
}

int news_start(struct fleet *fleet, struct error *err)
{
    if (!(fleet->news = calloc(1, sizeof *fleet->news)))
        return error_oom(err);
    TAILQ_INIT(&fleet->news->waiters);
    news_spread(fleet, fleet->serial); /* our own address is in it */
    return 0;
}

static void free_listener(UNUSED const char *name, void *value, UNUSED void *arg)
{
    struct listener *listener = value;

    host_request_end(&listener->request);
    strv_done(&listener->revoked);
    free(listener);
}

void news_stop(struct fleet *fleet)
{
    struct news *news = take_ptr(fleet->news);

    if (!news)
        return;
    release(news, true);
    map_each(&news->listeners, free_listener, NULL);
    map_done(&news->listeners);
    free(news);
}
