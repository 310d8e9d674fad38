/* How the launcher joins the fronts, the workers and the manager.
 *
 * Whenever one of them starts, the launcher makes a trunk (base/trunk.h) between it and each peer,
 * and hands out the two ends. A front or a worker gets its ends on a socket that it can only read,
 * and exits when that socket closes. */
#pragma once

enum supply_type {
    SUPPLY_MANAGER = 1, /* fd */
    SUPPLY_FRONT,       /* to a worker: fd */
    SUPPLY_WORKER,      /* to a front: its workspace's id; fd */
    /* To a broker, which has no trunks: u64 a sandbox's id, its key, u64 the size of its table;
     * fds: that table, and the socket on which its connections arrive. It replaces an earlier. */
    SUPPLY_TABLE,
};

enum {
    SUPPLY_FD = 3,
    FRONT_FD_TCP,   /* listening, unless there is no port */
    FRONT_FD_TALLY, /* a memory file that all fronts share */
};

enum {
    BROKER_FD_REPORT = SUPPLY_FD + 1, /* to the manager */
    BROKER_FD_AUTHORITIES,            /* a memory file: those that the host trusts, as PEM */
};

enum {
    FRONTS_MAX = 64
};

/* A hub (http/hub.h) is started and joined as the worker of a workspace whose id is this and its
 * principal's. No workspace's id has a slash. */
#define HUB_MARK "/"

/* A front's environment. */
#define FRONT_INDEX_VARIABLE "FRONT_INDEX"
#define FRONT_COUNT_VARIABLE "FRONT_COUNT"
#define FRONT_TLS_VARIABLE "BULKHEAD_TLS_CERT"        /* only whether it is set counts */
#define FRONT_FLEET_VARIABLE "BULKHEAD_FLEET_ADDRESS" /* the same */

enum {
    WORKER_EXIT_UNCONFINED = 3 /* so it has read nothing */
};
