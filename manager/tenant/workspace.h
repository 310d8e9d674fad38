/* Workspaces: the tenants, with what the operator has granted to each.
 *
 * A workspace appears with its first instance, secret, token or grant, and stays until it is
 * removed, since it may own volumes. Its slot picks its host uid and names its files; a slot is
 * given out again only after those files are gone. The id is a tenant's text: never use it as a
 * path. */
#pragma once

#include "base/error.h"
#include "base/strv.h"
#include "front/principal.h"
#include "manager/core/metrics.h"

#define WORKSPACE_ID_MAX 128
#define WORKSPACE_MCP_MAX_BYTES (64 * MIB)
#define WORKSPACE_DAMAGED_TEXT                                                                    \
    "the workspace's stored record is damaged; the operator can give it all of its grants again " \
    "with `bulkhead "                                                                             \
    "workspace set`, or restore a backup"

struct manager;
struct network_grants;
struct sandbox_limits;
struct store_batch;

/* A zero or NULL field means that nothing was set. */
struct workspace_grants {
    uint64_t memory_bytes; /* totals over all of its instances */
    uint64_t cpu_millis;
    uint64_t pids;
    uint64_t disk_bytes;
    uint64_t instances;
    uint64_t running; /* of those, at once */
    char *egress;     /* as typed: "none", "public,db.corp:5432" */
    uint16_t *host_ports;
    size_t host_port_count;
    struct strv mounts; /* absolute host directories, normalised */
    struct team team;
};

struct workspace {
    char *id;
    uint32_t slot;
    struct workspace_grants grants;
    uint64_t created_at_ms;
    /* Made for one instance whose owner is unknown. It has no secrets, tokens or grants, and it
     * goes when that instance does. */
    bool solitary;
    bool personal; /* a solitary one that is only the home of a copy (instance/copy.h) */
    bool removing; /* it takes no new instance, and is freed when the last holder lets go */
    bool damaged;  /* its grants are unknown, and the defaults may be wider, so nothing may start */
    /* In a fleet. It is not served here, and has no instances in memory: this is its id, or for a
     * copy's home that of the workspace which it belongs to. Otherwise NULL. */
    char *away;
    char *volumes_host; /* another host that still has its volumes, or NULL */
    bool filling;       /* those are being written, from that host or from a backup */
    uint64_t
        stored_bytes;   /* of its specs, secrets and tokens, and those on their way to the disk */
    uint64_t mcp_bytes; /* of its sessions, cached lists and pins */
    uint64_t history_bytes;  /* of its instances' earlier specs, sealed */
    uint64_t log_pace_us;    /* of its servers' logs, as base/rate.h keeps it */
    uint64_t broker_pace_us; /* belongs to brokers/reports.c */
    size_t instance_count;   /* kept by the index */
    size_t permits;          /* that its instances hold */
    uint64_t counters[METRICS_WORKSPACE_COUNTERS];
    struct metrics_cpu cpu;
    uint64_t trace_rate;               /* belongs to audit/traces.c */
    struct workspace_removal *removal; /* belongs to routes/removal.c */

    /* Private to this module. */
    struct manager *manager;
    size_t holders;
    bool saved;
};

/* Loads the workspaces. Needs the store; goes before the instances. */
MUST_USE int workspace_start(struct manager *manager, struct error *err);
void workspace_stop(struct manager *manager);

/* Returns -EINVAL, with the rule in `err`, for an id that a caller may not give to a workspace. */
MUST_USE int workspace_check_id(const char *id, struct error *err);

/* Both return a borrowed pointer, or NULL. */
struct workspace *workspace_find(struct manager *manager, const char *id);
struct workspace *workspace_find_slot(struct manager *manager, uint32_t slot);

/* Both iterate in slot order: pass NULL for the first. Only the second has the personal ones,
 * and those that are away. */
struct workspace *workspace_next(struct manager *manager, const struct workspace *previous);
struct workspace *workspace_next_any(struct manager *manager, const struct workspace *previous);

/* Finds or creates a workspace, and holds it. Fails with -EINVAL for a bad id, -EBUSY while one of
 * that id is being removed, and -ENOSPC when no uid is left. */
MUST_USE int workspace_acquire(struct manager *manager, const char *id,
                               struct workspace **ret_workspace, struct error *err);

/* The same for an instance that came without a workspace: it gets a new, solitary one. In a fleet
 * every host must come to the same id, which is then made from `seed`, unless that is NULL. */
#define WORKSPACE_SOLITARY_ID_SIZE 34
void workspace_solitary_id(const char *seed, char out[WORKSPACE_SOLITARY_ID_SIZE]);
MUST_USE int workspace_acquire_solitary(struct manager *manager, const char *seed,
                                        struct workspace **ret_workspace, struct error *err);

/* And for one of any kind that another host had. A new one is away, with the workspace `with`. */
MUST_USE int workspace_acquire_arriving(struct manager *manager, const char *id, const char *with,
                                        struct workspace **ret_workspace, struct error *err);

/* And for a copy. These leave an eighth of the uids to the others. */
MUST_USE int workspace_acquire_personal(struct manager *manager, struct workspace **ret_workspace,
                                        struct error *err);

/* An instance holds its workspace until its own files are gone. When loading one, use
 * workspace_hold(workspace_find(...)), which works for any kind. Both accept NULL. */
struct workspace *workspace_hold(struct workspace *workspace);
void workspace_release(struct workspace *workspace);

/* `unheld` hears when the last holder lets go of a workspace that is being removed, or of a
 * stored solitary one. NULL ends that. */
void workspace_on_unheld(struct manager *manager, void (*unheld)(struct workspace *workspace));

/* Call when its team has changed, or its removal has begun. */
void workspace_tell_fronts(const struct workspace *workspace);

/* Keeps the team of a workspace that is served elsewhere, and takes its lists over. NULL ends
 * that. Returns 0 or -ENOMEM. */
MUST_USE int workspace_put_foreign(struct manager *manager, const char *id, struct team *team);

/* The team of any workspace of the fleet; an empty one if it has none, or is being removed. */
const struct team *workspace_team(struct manager *manager, const char *id);
void workspace_each_team(struct manager *manager,
                         void (*visit)(const char *id, void *team, void *arg), void *arg);

/* Where the fronts count its requests: its slot, or a number that is no slot here. */
uint32_t workspace_gauge(struct manager *manager, const char *id);

/* Reads grants as they are stored. If they are damaged, so is the workspace. */
void workspace_load_grants(struct workspace *workspace, const char *text);

/* Frees a workspace that nobody holds, and gives its slot back. */
void workspace_forget(struct workspace *workspace);

/* A new workspace exists only in memory. Add it to every batch that stores a row which refers to
 * it, ahead of that row; this changes nothing if it is stored already. */
void workspace_save(struct workspace *workspace, struct store_batch *batch);

/* Solitary workspaces come and go, so their counts are added to the host's. */
void workspace_count(struct workspace *workspace, enum metrics_counter counter, uint64_t amount);

/* Whether it may store this much in place of that much: -EDQUOT if it would grow past its share.
 * NULL stands for a workspace that does not exist yet. */
MUST_USE int workspace_check_room(const struct manager *manager, const struct workspace *workspace,
                                  size_t bytes, size_t replaced_bytes, struct error *err);

/* Fails with -EBUSY while another host has its volumes. */
MUST_USE int workspace_check_has_volumes(const struct workspace *workspace, struct error *err);

/* Fails with -EBUSY while its volumes are being written. Accepts NULL. */
MUST_USE int workspace_check_not_filling(const struct workspace *workspace, struct error *err);

/* Adds to what the workspace of that id has stored, if there is one. */
void workspace_charge(struct manager *manager, const char *id, ssize_t bytes);

/* The egress policy that bounds its instances, as text: its own grant, else the host's default. */
const char *workspace_egress(const struct workspace *workspace);

/* Its totals and its network grants, as a sandbox takes them. The latter borrow from it. */
void workspace_limits(const struct workspace *workspace, struct sandbox_limits *ret_limits);
void workspace_network(const struct workspace *workspace, struct network_grants *ret_grants);
