/* What the manager and a front say on their trunk, beside http/mux.h.
 *
 * The manager owns the tokens and the instances, and each front has a copy, with which it goes on
 * while the manager is away. A new trunk starts with FRONT_SETTINGS, then has every token, team
 * and instance, and then FRONT_LISTED, at which the front drops whatever was not named. */
#pragma once

#include "front/jwt.h"
#include "http/mux.h"

enum front_type {
    /* From the manager. */
    FRONT_SETTINGS = MUX_TYPE_END, /* settings, then each route: method, path, access, for MCP */
    FRONT_TOKEN,                   /* hash, principal, workspace, slot */
    FRONT_TOKEN_GONE,              /* hash */
    FRONT_INSTANCE, /* id, name, key, workspace, slot, stillborn, data plane's, refusal, access */
    FRONT_INSTANCE_GONE, /* id */
    FRONT_TEAM,          /* workspace, slot, members, managers */
    FRONT_TEAM_GONE,     /* workspace */
    FRONT_REMOVED,       /* of everyone who has been: the name, and the id of their sign-in */
    FRONT_KEYS,          /* the provider's JWK set */
    FRONT_KEYS_TRIED,    /* answers FRONT_WANT_KEYS, after any FRONT_KEYS */
    FRONT_GIVEN,         /* a person who has given a secret, and when */
    FRONT_LISTED,
    FRONT_SYNC,  /* a number, for FRONT_SYNCED */
    FRONT_LOCAL, /* fd: an operator's connection to the Unix socket */
    FRONT_CLOSE, /* take no more clients, and send FRONT_IDLE once none waits for an answer */

    /* From a front. */
    FRONT_SYNCED,
    FRONT_IDLE,
    FRONT_WANT,      /* workspace, whether its worker has broken the protocol */
    FRONT_THROTTLED, /* workspace */
    FRONT_AUTH_FAILED,
    FRONT_WANT_KEYS,
    FRONT_USED, /* principal; at its first request, and then at most once a minute */

    /* From the manager, in a fleet. */
    FRONT_IDENTITY,   /* as hosts_set_identity() takes it */
    FRONT_ROUTE,      /* workspace, the host that has it or "" while it is on its way */
    FRONT_ROUTE_GONE, /* workspace; it is here, or nowhere */
    FRONT_CUT_OFF,    /* whether BULKHEAD_FLEET_GRACE is over */
    FRONT_ASK_BUSY,   /* workspace */
    FRONT_DIALLED,    /* host; fd, unless it cannot be dialled */
    FRONT_FROM_HOST,  /* fd: a connection to the fleet's port */

    /* From a front, in a fleet. */
    FRONT_BUSY, /* workspace; answers FRONT_ASK_BUSY only if a call to it is under way */
    FRONT_DIAL, /* host */
};

struct front_settings {
    uint64_t header_bytes, body_bytes;
    uint64_t connections, workspace_connections, workspace_rate;
    uint64_t header_timeout_ms; /* from a request's first byte to the end of its head */
    uint64_t body_timeout_ms;   /* from there to the end of its body */
    uint64_t write_timeout_ms;  /* for a client that takes none of what is queued */
    uint64_t idle_timeout_ms;   /* between requests */
    uint64_t wait_timeout_ms;   /* for a backend that is away, or does not read */
    uint64_t log_level, log_format;
    uint64_t anonymous_admin; /* BULKHEAD_AUTH=none */

    char *public_url, *server_host, *traefik_upstream;
    char *tls_chain, *tls_key; /* PEM; NULL without TLS */
    struct strv allowed_hosts, allowed_origins;
    struct jwt_rules sign_in;
};

void front_settings_put(struct msg *m, const struct front_settings *settings);

/* Fills zeroed settings with copies. */
void front_settings_get(struct msg *m, struct front_settings *settings);
void front_settings_done(struct front_settings *settings);

/* SHA-256 in hex. A secret of 192 random bits needs neither a salt nor a slow hash. */
#define TOKEN_HASH_LENGTH 64
void token_hash(const char *secret, size_t length, char out[TOKEN_HASH_LENGTH + 1]);

/* What an id or a name that a caller gave is refused with, here and in the manager. */
#define INSTANCE_NOT_FOUND_FORMAT \
    "no instance has the id or name \"%.128s\", among those that this token sees"
#define DATAPLANE_NOT_FOUND_FORMAT "the data plane has made no instance with the id \"%.128s\""
#define INSTANCE_AMBIGUOUS_FORMAT "%zu instances have the name \"%.128s\"; use the id of one"
