/* What the files of this folder share:
 *
 *     client.c      a workspace's worker: its start, its trunk, its pace and its end
 *     assignment.c  what a worker is told of an instance
 *     requests.c    what it asks and says about one
 *     entries.c     what it reports for keeping
 *     records.c     sessions and caches, which are stored unread
 *     approvals.c   pins
 *     hubs.c        where a hub runs, and when it must end
 *     key.c         the key that ties proxied sessions to tokens
 *
 * A worker may have been taken over. So it can name only its own workspace's instances, gets a
 * bounded share of the loop and of the store, and is killed if it breaks the protocol. */
#pragma once

#include "base/loop.h"
#include "base/str.h"
#include "http/hub.h"
#include "manager/core/manager.h"
#include "manager/core/store.h"
#include "manager/peers/holder.h"
#include "manager/sandbox/sandbox.h"
#include "manager/tenant/workspace.h"
#include "manager/workers/assignment.h"
#include "worker/protocol.h"

struct workers {
    struct map by_workspace;
    TAILQ_HEAD(, worker_client) all;
    struct trunk_config config;
    struct event *ping;
    uint8_t key[32];
    uint64_t boot;
};

struct worker_client {
    struct holder holder; /* its pid is that of the last one that the launcher started */
    TAILQ_ENTRY(worker_client) link;
    TAILQ_HEAD(, assignment) assignments; /* those that it knows of, or that wait for it */

    bool ordered; /* the launcher has been asked for it, and has not said that it has ended */
    bool wanted;  /* by a front */
    bool ending;  /* a hub that is being killed for no fault of its own */
    uint64_t started_ms;
    unsigned failures; /* short lives in a row */
    struct event *restart;

    uint64_t pace_us; /* as base/rate.h keeps it */
    struct event *resume;
    size_t commits, commit_bytes; /* that the store has yet to finish */
    uint64_t warned_ms;
    char workspace[];
};

struct assignment {
    struct instance *instance;
    const struct assignment_hooks *hooks;
    struct workspace *workspace;       /* and its key, as the worker knows them */
    char key[INSTANCE_KEY_DIGITS + 1]; /* since an update can change both */
    struct worker_client *worker;      /* NULL unless it is in that one's list */
    TAILQ_ENTRY(assignment) link;

    bool described; /* to the worker that runs now */
    bool attached;
    bool inherited;   /* an earlier worker had this sandbox */
    uint64_t sandbox; /* the last that was attached, for as long as the log has its masks */
    bool checking;    /* a health check is unanswered */
    uint64_t idle_ms; /* of an unanswered offer of rest, or 0 */
    bool to_doze;     /* whether that is of a doze, and not of sleep */
    uint64_t last_used_ms;
    struct sandbox_request *socket;
    size_t calls;

    struct map records; /* from name to body */
    size_t sessions;    /* among those */
    struct map approvals;
    size_t approval_bytes;
    bool listed, approvals_unsaved;
    uint64_t trusting_until_ms; /* while the pages of its first list arrive */
    size_t stored_bytes;        /* its part of its workspace's mcp_bytes */
};

/* client.c */

/* Puts it in the list of its workspace's worker, which is started if need be. */
void client_assign(struct assignment *a);
void client_unassign(struct assignment *a);
/* The worker of a workspace, whether or not it runs, or NULL. */
struct worker_client *client_find(struct manager *manager, const char *workspace);
/* Commits a batch, which may be NULL, and then sends WORKER_STORED. */
void client_store(struct worker_client *worker, struct store_batch *batch, size_t bytes);
/* Whether the daemon's log, which all tenants share, may get a warning about this one now. */
bool client_may_warn(struct worker_client *worker);

/* assignment.c */

/* A message about the instance. It is dropped unless the worker has had its description. */
struct msg *assignment_begin(struct assignment *a, enum worker_type type);
void assignment_end(struct assignment *a);
void assignment_describe(struct assignment *a);
void assignment_note_worker_gone(struct assignment *a);
void assignment_hand_over(struct assignment *a, struct sandbox_process *process, bool inherited);
/* As assignment_detach(), where the worker has done its part. */
void assignment_let_go(struct assignment *a);
/* Changes what it counts for in its workspace's quota. False, with no change, past that. */
bool assignment_charge(struct assignment *a, size_t old_bytes, size_t new_bytes, bool forced);

/* requests.c and entries.c. Both return false for a breach of the protocol. */

MUST_USE bool requests_receive(struct worker_client *worker, struct msg *m);
MUST_USE bool entries_receive(struct worker_client *worker, struct msg *m);
/* The assignment with that key, if it is in that worker's workspace. */
struct assignment *requests_find(const struct worker_client *worker, const char *key);

/* records.c and approvals.c. Each `take` reads the rest of an entry, whose assignment may be NULL,
 * and makes *batch if it has a row to add. */

MUST_USE int records_load(struct manager *manager, const char *workspace_id, struct error *err);
void records_take(struct assignment *a, struct msg *m, struct store_batch **batch);
void records_describe(struct assignment *a);
/* Deletes those whose name starts like this. */
void records_drop(struct assignment *a, const char *prefix);
const char *records_era(const struct assignment *a);
void records_done(struct assignment *a);

void approvals_take(struct assignment *lister, struct msg *m, struct store_batch **batch);
void approvals_take_listed(struct assignment *a, struct msg *m, struct store_batch **batch);
/* Adds all its rows if a commit has failed since they were last added. */
void approvals_resave(struct assignment *a, struct store_batch **batch);
void approvals_describe(struct assignment *a);
void approvals_done(struct assignment *a);

static inline struct store_batch *batch_of(struct store_batch **batch)
{
    return *batch = *batch ?: store_batch_new();
}

/* hubs.c */

static inline bool client_is_hub(const struct worker_client *worker)
{
    return str_after(worker->workspace, HUB_MARK);
}

#define HUBS_SLOT (HOLDER_NO_SLOT - 1) /* of those that no workspace pays for */

/* The workspace that pays for a principal's hub, or NULL. False if the principal is no more. */
bool hubs_find_owner(struct manager *manager, const char *principal_id,
                     const struct workspace **ret_workspace);
/* Ends a workspace's oldest hub, if it has too many beside this one. */
void hubs_make_room(const struct worker_client *hub);
void hubs_end(struct manager *manager, const char *principal_id);

/* key.c */

MUST_USE int key_load(struct manager *manager, struct error *err);
void key_derive(const struct worker_client *worker, uint8_t out[32]);
MUST_USE bool key_verify(struct worker_client *worker, struct msg *m);
