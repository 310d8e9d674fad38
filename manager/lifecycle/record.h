/* Instances in the database. Private to this folder.
 *
 * A spec is stored sealed, since its variables may be secrets. The row of a deleted instance gives
 * way to a tombstone, which keeps its workspace's uid from being reused until its files are gone.
 * Their table is called `graves`. */
#pragma once

#include "manager/core/store.h"
#include "manager/instance/index.h"

/* Adds every stored instance to the index, and resumes the purges that were cut short. */
MUST_USE int record_load_all(struct manager *manager, struct error *err);

/* Only adds instances: one workspace's, or with NULL all. */
MUST_USE int record_load(struct manager *manager, const char *workspace_id, struct error *err);

/* A new instance is launched before its row is stored. Meanwhile an empty file beside its log says
 * so, which tells what a crash left behind from what a lost database did. */
void record_set_pending(struct manager *manager, const char *key, bool pending);
bool record_is_pending(struct manager *manager, const char *key);

/* Each calls `done` once, unless it fails. */
MUST_USE int record_insert(struct instance *instance, store_done_fn *done, void *userdata,
                           struct error *err);
MUST_USE int record_delete(struct instance *instance, store_done_fn *done, void *userdata,
                           struct error *err);

struct record_change {
    const struct instance_draft *draft;
    struct history *history;
    uint64_t made_at_ms;
    bool restarts; /* so no manager may take its present sandbox over */
};

/* Both store the instance as it will be, and the first adds a tombstone for the old key if there is
 * a new one. record_save() does nothing from now until record_thaw(). */
MUST_USE int record_replace(struct instance *instance, const struct record_change *change,
                            store_done_fn *done, void *userdata, struct error *err);
MUST_USE int record_set_stopped(struct instance *instance, bool stopped, store_done_fn *done,
                                void *userdata, struct error *err);
void record_thaw(struct instance *instance);

/* Stores what the lifecycle has learnt, in the background. Losing it costs only a new look-up. */
void record_save(struct instance *instance);
/* The same, for what cannot be learnt again. */
void record_save_synced(struct instance *instance);

/* Deletes the files of a key whose sandbox has ended, then its tombstone. `done` may be NULL, and
 * may run at once. If the files cannot be deleted, the next manager tries again. */
void record_purge(struct workspace *workspace, const char *key, void (*done)(void *userdata),
                  void *userdata);
bool record_is_purging(struct manager *manager, const char *key);

/* Drops the purges under way, without calling anyone back. */
void record_stop(struct manager *manager);
