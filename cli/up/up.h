/* What the steps of `bulkhead up` share. command.c runs them in this order:
 *
 *     sources.c      finds the files, and inventory.c reads them
 *     workspaces.c   has the daemon check their workspaces
 *     instances.c    does so for their instances, to which identity.c gives ids
 *     quotas.c       adds those up
 *     prune.c        finds what is no longer listed
 *
 * Only if all of that succeeds is anything changed, in the same order. report.c prints it. */
#pragma once

#include "cli/cli.h"
#include "cli/up/inventory.h"
#include "cli/up/sources.h"

struct up {
    const struct cli_args *args;
    const char *name; /* --name, or NULL */
    bool dry_run;
    struct sources sources;
    cJSON *offered;
    struct inventory_options options;
    struct inventory inventory;
    cJSON *instances;      /* as they were before */
    uint64_t free_permits; /* under MAX_CONTAINERS */

    /* The report. */
    cJSON *workspace_rows; /* one for each workspace of the inventory */
    cJSON *rows;           /* one for each of its entries */
    cJSON *pruned_rows;
};

/* The first row with that value, in that workspace unless it is NULL. */
const cJSON *up_find(const cJSON *rows, const char *key, const char *value, const char *workspace);

/* Appends a row, and returns it. NULL for want of memory. */
cJSON *up_add_row(cJSON *rows, const char *name, const char *id, const char *workspace,
                  const char *result);

/* Gathers all rows in workspace_rows, and prints them. */
MUST_USE int report_print(struct up *up, struct error *err);

/* Returns the number of invalid workspaces, each of which it has reported. */
MUST_USE int workspaces_check(struct up *up, struct error *err);
MUST_USE int workspaces_apply(const struct up *up, struct error *err);

/* The daemon's workspaces as they will be. The caller owns *ret_rows. */
MUST_USE int workspaces_list_planned(const struct up *up, cJSON **ret_rows, struct error *err);

/* The body of PUT /workspaces/{id}, if it changes anything; else NULL. */
const cJSON *workspaces_pending_grants(const struct up *up, const char *id);

/* Gives the entry its workspace and its id, unless another has claimed that. */
MUST_USE int identity_assign(const struct up *up, struct inventory_entry *entry, struct error *err);

/* `is_same`: the entry names the instance's id, and would change nothing but its owner. */
MUST_USE int identity_check_owner(const struct up *up, struct inventory_entry *entry, bool is_same,
                                  struct error *err);

/* Fills rows. Returns the number of invalid entries, each of which it has reported. */
MUST_USE int instances_check(struct up *up, struct error *err);

/* A server that does not start holds up no other. Returns how many did not. */
MUST_USE int instances_apply(struct up *up, struct error *err);

MUST_USE int quotas_check(const struct up *up, struct error *err);

/* Fills pruned_rows, names what is left alone, and asks if that is wanted. */
MUST_USE int prune_find(struct up *up, struct error *err);
MUST_USE int prune_apply(const struct up *up, struct error *err);
