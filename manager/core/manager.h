/* The manager: one event loop, and the modules that run on it. Each module keeps its own state
 * behind its pointer here, from its NAME_start() to its NAME_stop(). modules.c has the order. */
#pragma once

#include "base/error.h"
#include "manager/core/settings.h"

struct event_base;

struct manager {
    struct event_base *base;
    struct settings settings; /* server_port and public_url are those of the real listener */
    int state_fd;             /* the state directory */
    uint64_t started_ms;      /* on the monotonic clock */
    bool exiting;             /* it takes no new work */
    bool leaving; /* its modules are being stopped, and what they free lives on for the next */
    size_t modules_started;
    LIST_HEAD(, listing_reply) listings;     /* belongs to api/listing.c */
    LIST_HEAD(, storage_call) storage_calls; /* belongs to routes/storage.c */
    LIST_HEAD(, backup) backups;             /* belongs to routes/backup.c */

    struct agentarea *agentarea;
    struct api *api;
    struct audit *audit;
    struct brokers *brokers;
    struct traces *traces; /* NULL unless they are sent */
    struct egress_reports *egress_reports;
    struct events *events;
    struct execs *execs;
    struct fleet *fleet; /* NULL on a single host */
    struct fronts *fronts;
    struct holders *holders;
    struct images *images;
    struct instances *instances;
    struct metrics *metrics;
    struct packages *packages;
    struct people *people;
    struct postgres *postgres;
    struct provider *provider;
    struct sandbox_client *sandboxes;
    struct secrets *secrets;
    struct store *store;
    struct tokens *tokens;
    struct workers *workers;
    struct workspaces *workspaces;
};
