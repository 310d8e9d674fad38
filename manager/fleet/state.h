/* How a fleet works, and what the files of this folder offer each other.
 *
 * Nomad says which host holds a *cell*. A *placement* in Postgres says which host serves a
 * workspace, and at which epoch. The holder of a cell brings each of its workspaces over, one by
 * one, and until then the old host goes on serving it. Every host has a copy of the *directory*:
 * hosts, cells, placements, teams, people, tokens, and the names of instances.
 *
 *     new holder                 old host
 *     POST handover  ----------> finishes the calls, stops the servers, stores that it has
 *     GET files, logs <--------- streams them
 *     take, in Postgres          hears of it, and deletes its copy
 *
 * A `take` raises the epoch, and succeeds only at the epoch that was handed over. An old host that
 * goes back to serving does so by a `take` too. So exactly one of the two wins. If the old host is
 * lost, the rows alone are taken, and the placement remembers where the volumes are.
 *
 * Nothing follows a script. tenure.c compares the directory with what is here, and starts whatever
 * step is missing, so a crash or a partition at any point is made good by the next review. */
#pragma once

#include "base/loop.h"
#include "base/map.h"
#include "base/str.h"
#include "front/forward.h"
#include "manager/api/api.h"
#include "manager/core/certificate.h"
#include "manager/core/manager.h"
#include "manager/fleet/mirror.h"

/* In the order in which changes are applied. The first two never leave this host. */
enum entry_kind {
    ENTRY_SELF,
    ENTRY_CELL_KEY,
    ENTRY_HOST,
    ENTRY_CELL,
    ENTRY_PLACEMENT,
    ENTRY_WORKSPACE,
    ENTRY_PERSON,
    ENTRY_VISIT,
    ENTRY_REMOVAL,
    ENTRY_TOKEN,
    ENTRY_INSTANCE,
    ENTRY_KINDS,
};

/* What this host has to do with one workspace. */
struct tenure {
    struct fleet *fleet;
    uint64_t epoch; /* of the rows that are here; 0 if none are */
    uint64_t stamp; /* as the manager found it at its start */
    bool stored;    /* its files have been here whole, and it has a row in `tenures` */
    bool serving;
    uint64_t used_ms;
    uint64_t offered_epoch; /* of files that were handed over, but not served yet; or 0 */

    /* At most one of these is under way. */
    bool asking;
    struct arrival *arrival;
    struct departure *departure;

    unsigned failures; /* in a row */
    uint64_t retry_ms;
    uint64_t refused_ms; /* when its files last did not fit here, or 0 */
    char id[];
};

struct fleet {
    struct manager *manager;
    const char *name; /* of this host */
    char authority[CERTIFICATE_DIGEST_SIZE];
    struct forwarder forwarder;
    struct mirror mirror;
    struct event *listener, *tick;

    /* ask.c */
    struct thread *thread;
    struct link link;
    uint64_t asked_serial; /* these two are the thread's */
    bool greeted;
    bool beating, verified;
    uint64_t online_since_ms; /* 0 unless the last sync succeeded */

    /* directory.c */
    struct map entries[ENTRY_KINDS]; /* of cJSON */
    uint64_t serial;
    uint64_t heard_ms;     /* from Postgres, on the wall clock */
    bool cache_has_gap;    /* so the next manager must read it whole */
    struct strv contested; /* ids of instances */
    bool recheck_people;   /* a workspace may have come with what a removed person had */

    /* tenure.c */
    struct map tenures;
    struct event *review; /* NULL until the instances are loaded */
    LIST_HEAD(, arrival) arrivals;

    struct map tended; /* cells.c: when each cell's task last called */
    struct news *news;
    LIST_HEAD(, gathering) gatherings;
    LIST_HEAD(, outflow) outflows;
    TAILQ_HEAD(, held_order) orders;
    size_t order_count;
};

/* ask.c */

/* `answer` is NULL on failure, and for a mere sync; `err` is NULL on success. */
typedef void fleet_answer_fn(void *userdata, const cJSON *answer, const struct error *err);

MUST_USE int ask_start(struct fleet *fleet, struct error *err);
void ask_stop(struct fleet *fleet);
/* Calls a function in Postgres, unless that is NULL, and brings the directory up to date before
 * `done`. That may be NULL, may run at once, and does not run once the manager leaves. Takes `args`
 * over. */
void fleet_ask(struct fleet *fleet, const char *function, cJSON *args, fleet_answer_fn *done,
               void *userdata);
/* Tells Postgres that this host is there. The second blocks, for the start. */
void fleet_beat(struct fleet *fleet);
MUST_USE int fleet_greet(struct fleet *fleet, struct error *err);

/* directory.c */

static inline const cJSON *entry_find(const struct fleet *fleet, enum entry_kind kind,
                                      const char *key)
{
    return key ? map_get(&fleet->entries[kind], key) : NULL;
}

static inline const char *entry_text(const struct fleet *fleet, enum entry_kind kind,
                                     const char *key, const char *field)
{
    return json_get_str(entry_find(fleet, kind, key), field);
}

MUST_USE int directory_load(struct fleet *fleet, struct error *err);
void directory_apply(struct fleet *fleet, const cJSON *sync);
/* Takes the entry over, which is NULL for a deletion. */
void directory_put(struct fleet *fleet, enum entry_kind kind, const char *key, cJSON *entry,
                   struct store_batch *batch);
/* Call when a workspace has come or gone. The first is for its calls alone. */
void directory_route(struct fleet *fleet, const char *workspace);
void directory_publish(struct fleet *fleet, const char *workspace);
void directory_publish_instance(struct fleet *fleet, const char *id);
/* Catches up on what could not be followed at the time. */
void directory_review(struct fleet *fleet);
void directory_free(struct fleet *fleet);

/* tenure.c */

MUST_USE int tenures_load(struct fleet *fleet, struct error *err);
void tenures_free(struct fleet *fleet);
/* Whether requests for it are this host's to answer. */
bool tenure_is_here(struct fleet *fleet, const char *workspace);
/* The cell for whose sake `host` is to take the workspace over, or NULL. */
const char *tenure_wanted_by(const struct fleet *fleet, const char *workspace, const char *host);
/* Both stop serving what Postgres says is no longer ours, or is not as we have it. */
void tenure_follow_placement(struct fleet *fleet, const char *workspace);
void tenures_verify(struct fleet *fleet, const cJSON *stamps);
void tenures_review_soon(struct fleet *fleet);
void tenures_review(evutil_socket_t fd, short what, void *arg);
/* Ends a step. After a failure the next waits a while. */
void tenure_conclude(struct tenure *tenure, const struct error *err);

/* keys.c: each `text` is a Fernet key's, to be freed with str_wipe() */

MUST_USE int key_of_tenure(const struct tenure *tenure, char **ret_text, struct error *err);
MUST_USE int key_wrap(struct fleet *fleet, const char *cell, const char *text, char **ret_wrapped,
                      struct error *err);
MUST_USE int key_unwrap(struct fleet *fleet, const char *cell, const char *wrapped, char **ret_text,
                        struct error *err);

/* holdings.c: a workspace's rows, files and memory on this host. Each blocks for the store. */

/* Marks it and its copies' homes as away, in memory, and adds that to the batch. */
MUST_USE int holdings_put_away(struct workspace *workspace, struct store_batch *batch,
                               struct error *err);
/* Gives a workspace, or a home of its, a slot for the files that are coming. Borrowed. */
MUST_USE int holdings_reserve(struct tenure *tenure, const char *id,
                              struct workspace **ret_workspace, struct error *err);
/* Stores that they have all come. Once a `take` is sent they may be the only copy. */
MUST_USE int holdings_note_whole(struct tenure *tenure, uint64_t offered_epoch, struct error *err);
/* Brings it into service with what `take` has answered. `sessions` may be NULL. */
MUST_USE int holdings_load(struct tenure *tenure, const char *cell, const cJSON *taken,
                           const cJSON *sessions, struct error *err);
/* For one that another host serves now. The first leaves only its volumes, and the second nothing.
 * Files that were not handed over are set aside. */
MUST_USE int holdings_strip(struct tenure *tenure, bool handed_over, struct error *err);
MUST_USE int holdings_discard(struct tenure *tenure, bool handed_over, struct error *err);

/* arrival.c */

/* Takes the workspace up under that cell; with NULL, fetches the volumes of one that is served.
 * Does nothing while too many like it are under way. */
void arrival_begin(struct tenure *tenure, const char *cell);
/* Ends one for volumes that has had no answer yet. Both accept NULL. */
void arrival_call_off(struct arrival *arrival);
void arrival_free(struct arrival *arrival);

/* departure.c */

/* For a workspace that is no longer ours to serve. */
void departure_begin(struct tenure *tenure);
void departure_review(struct departure *departure);
void departure_free(struct departure *departure);
void departure_note_busy(struct manager *manager, const char *workspace);
/* Fails, and names the instance, if a host mount keeps the workspace where it is. */
MUST_USE int departure_check_movable(struct manager *manager, const char *workspace,
                                     struct error *err);
api_handler departure_handle_offer, departure_handle_ping, departure_handle_cancel;

/* outflow.c */

/* Adds "files", "logs" and "sessions": what there is to fetch of a workspace and its images. */
MUST_USE int outflow_list(struct workspace *workspace, const struct strv *imports, cJSON *manifest,
                          struct error *err);
api_handler outflow_handle_files, outflow_handle_image, outflow_handle_log;
void outflows_end(struct fleet *fleet);
bool outflow_is_log(const char *name);

/* request.c: this host's own requests to another */

struct host_request {
    struct host_call call;
    /* Gets the body of a 200 in pieces. If it is NULL, `body` has all of it in the end. */
    void (*on_data)(struct host_request *request, const char *data, size_t len);
    /* -EBUSY for 409, -EPERM for 403, and -ENOTCONN if the host said nothing. */
    void (*done)(struct host_request *request, const struct error *err);
    int status; /* 0 until it has answered */
    struct buf head, body;
    struct event *silence;
    uint64_t silence_ms;
};

/* Appends the head of a request by the admin. Each %s is a text, which is escaped. */
void host_request_add_head(struct buf *head, enum http_method method, const char *pattern, ...)
    PRINTF(3, 4);
/* Sends request->head. No hook runs from inside it. */
MUST_USE int host_request_send(struct host_request *request, struct fleet *fleet, const char *host,
                               uint64_t silence_ms, struct error *err);
/* Cancels it if need be, and leaves it empty, with its hooks, for another use. */
void host_request_end(struct host_request *request);
void host_refuse(struct api_request *req, const struct error *err); /* the other side */

/* news.c */

MUST_USE int news_start(struct fleet *fleet, struct error *err);
void news_stop(struct fleet *fleet);
/* This host has changed the directory up to that serial. */
void news_spread(struct fleet *fleet, uint64_t serial);
bool news_hold_reply(struct api_request *req);
api_handler news_handle;

/* dispatch.c, gather.c, cells.c and orders.c */

bool dispatch(struct api_request *req);
/* Whether an order for the workspace can be carried out here now. */
bool dispatch_is_ready(struct fleet *fleet, const char *workspace);
const char *dispatch_route(struct forwarder *forwarder, const char *workspace);

enum gather_form {
    GATHER_OBJECT,
    GATHER_LINES,
    GATHER_EVENTS
};
void gather(struct api_request *req, enum gather_form form);
void gatherings_end(struct fleet *fleet);

MUST_USE int cells_add_routes(struct manager *manager, struct error *err);
/* The cells whose tasks have called lately. NULL without memory. */
cJSON *cells_list_tended(const struct fleet *fleet);

struct order;
void orders_intercept(struct manager *manager, const struct order *order);
void orders_review(struct fleet *fleet);
void orders_drop(struct fleet *fleet);
