/* An instance's assignment to its workspace's worker (worker/protocol.h), which has all its MCP
 * traffic. The worker is started when it is needed, and told again when it has been replaced, so
 * the lifecycle need not know whether there is one at the moment. */
#pragma once

#include "base/map.h"
#include "manager/instance/instance.h"

/* What a worker reports, once it has been checked. Each comes from the loop, and may call anything
 * here. All but `wake` are about the sandbox that is attached. */
struct assignment_hooks {
    void (*wake)(struct instance *instance);
    void (*ready)(struct instance *instance);
    void (*found)(struct instance *instance, enum spec_transport transport);
    /* `why` reads like "exited with status 1". */
    void (*lost)(struct instance *instance, const char *why);
    /* The worker keeps ending. `why` reads as above. */
    void (*unserved)(struct instance *instance, const char *why);
    /* `status` is that of an HTTP answer, or 0. `busy` says that a proxied call is open. */
    void (*health)(struct instance *instance, bool healthy, int status, bool busy);
    /* 0 if it is idle; unless it is only to doze, it has then been detached. */
    void (*idle)(struct instance *instance, bool to_doze, uint64_t ask_again_ms);
    void (*drained)(struct instance *instance);
    int (*find_copy)(struct instance *parent, const char *user, struct instance **ret_copy,
                     struct error *err);
    /* Why a call cannot wait for the instance, as a negative errno; or 0. -ENOKEY is for want of a
     * person's secret. */
    int (*refusal)(const struct instance *instance, struct error *err);
};

/* The first goes before the instances. The second, after them, reads their sessions and pins. */
MUST_USE int workers_start(struct manager *manager, struct error *err);
MUST_USE int workers_load(struct manager *manager, const char *workspace_id, struct error *err);
/* Leaves the workers running, for the next manager. */
void workers_stop(struct manager *manager);

/* Has each worker report all that it has, as a change to acknowledge (peers/holder.h). */
void workers_collect(struct manager *manager);

/* Ends the sessions of a principal, stored or live, and the processes that it has to itself. */
void workers_end_sessions(struct manager *manager, const char *caller);

/* For an instance that has its workspace and its key. Returns 0 or -ENOMEM. */
MUST_USE int assignment_new(struct instance *instance, const struct assignment_hooks *hooks);

/* Unless the manager is leaving, the fronts and the worker drop the instance too. */
void assignment_free(struct instance *instance);

/* Passes on its state, its transport and its name. */
void assignment_update(struct instance *instance);

/* The spec or the image changed: the worker gets the new one, and what was learnt about the server
 * is dropped. Call while detached. */
void assignment_redefine(struct instance *instance);

/* Only its limits or its tool policy changed, and its server goes on. */
void assignment_amend(struct instance *instance, bool tools_changed);

/* A sandbox is being made, so the worker can start meanwhile. */
void assignment_prepare(struct instance *instance);

/* The worker takes over the processes of the instance's sandbox, which must stay until it is
 * detached. That fails the calls in flight with `why`, and is harmless if it is not attached. */
void assignment_attach(struct instance *instance);
void assignment_detach(struct instance *instance, const char *why);

/* Fails the requests that wait for a wake. */
void assignment_refuse(struct instance *instance, const char *why);

/* Each leads to one `health` or `idle` hook, or to none if it is detached first. An offer is
 * dropped while the last one is unanswered. */
void assignment_check_health(struct instance *instance);
void assignment_offer_rest(struct instance *instance, bool to_doze, uint64_t idle_ms);

/* As its worker last reported, a moment ago. */
bool assignment_is_busy(const struct instance *instance);
uint64_t assignment_last_used_ms(const struct instance *instance);

/* Leads to a `drained` hook if its gate is draining and no call is left, and else to nothing. */
void assignment_ask_drained(struct instance *instance);

struct assignment_stats {
    size_t sessions, processes, calls;
    const char *era; /* "legacy", "modern", "dual" or "unknown" */
};

/* False unless it is served over stdio. */
bool assignment_get_stats(const struct instance *instance, struct assignment_stats *ret_stats);

/* NULL if it has one. */
const char *assignment_why_no_url(const struct instance *instance);
