/* The store's rows, as the fleet's database has them.
 *
 * Triggers note which rows a transaction touches. Before SQLite commits it, those rows go to
 * Postgres as they then are, under their workspace's epoch, and a refusal undoes the transaction.
 * So no module knows of the fleet, and a change is acknowledged only once it is there.
 *
 * What a relaxed batch touched waits for the next write, or for mirror_flush(). So does what a
 * failed write did, since that may have arrived: sending the rows again puts them right. */
#pragma once

#include "manager/core/store.h"
#include "manager/fleet/link.h"
#include "manager/tenant/fernet.h"

#include <stdatomic.h>

struct sqlite3;

struct mirror {
    struct store_mirror hooks;
    struct link link;
    const struct fernet_key *host_key;

    /* Shared with the loop. */
    atomic_bool online;      /* otherwise a change is refused at once */
    atomic_bool has_backlog; /* for mirror_flush() */
    _Atomic uint64_t serial; /* of the directory, after the last write */

    uint64_t stamp;
    char *unsure; /* the rows of a write whose transaction is not committed yet */
};

/* The link, the key and hooks.landed must be set. */
MUST_USE int mirror_start(struct mirror *mirror, struct store *store, struct error *err);
void mirror_stop(struct mirror *mirror, struct store *store);

/* Each adds statements to a batch. The first sends what waits, if it can. The second requires all
 * rows of a workspace to be sent, or with NULL those that belong to none. */
void mirror_flush(struct store_batch *batch);
void mirror_add_all(struct store_batch *batch, const char *workspace);
/* Follows a change that came from the fleet, to a row that belongs to no workspace. */
void mirror_add_heard(struct store_batch *batch, const char *kind, const char *key);

/* Opens the rows that `take` gave: an array of objects for each kind, sealed for this host. */
MUST_USE int mirror_open(const struct mirror *mirror, const struct fernet_key *key,
                         const cJSON *sealed_rows, cJSON **ret_rows, struct error *err);
/* Puts those in the place of a workspace's own, which must be stored as away. NULL deletes them. */
MUST_USE int mirror_add_rows(struct store_batch *batch, const char *workspace, const cJSON *rows,
                             struct error *err);
/* Stores an entry of the kind "token" that belongs to no workspace. */
void mirror_add_token(struct store_batch *batch, const char *entry);
