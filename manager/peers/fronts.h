/* The manager's side of the fronts (front/protocol.h): keeps their copies of the tokens and the
 * instances up to date, and takes their management requests to the API. */
#pragma once

#include "base/error.h"
#include "base/strv.h"
#include "front/protocol.h"

struct backend;
struct manager;

/* Fails on a TLS certificate or key that the fronts could not use. */
MUST_USE int fronts_start(struct manager *manager, struct error *err);
void fronts_stop(struct manager *manager);

/* Lets go of the fronts, before the backend goes. They keep their copies. */
void fronts_part(struct manager *manager);

/* Whether the next manager could load the TLS certificate and key as they now are on disk. */
MUST_USE int fronts_check_tls(const struct manager *manager, struct error *err);

struct fronts_hooks {
    /* A request waits for this workspace's worker, or the worker has broken the protocol. */
    void (*want)(struct manager *manager, const char *workspace, bool broken);
    void (*throttled)(struct manager *manager, const char *workspace);
    void (*revoked)(struct manager *manager, const char *principal_id);
};

/* Who hears that a token or a sign-in is in use. */
void fronts_on_use(struct manager *manager,
                   void (*used)(struct manager *manager, const struct principal *principal));

/* And who hears that a token names a key which the fronts lack. */
void fronts_on_want_keys(struct manager *manager, void (*want)(struct manager *manager));
/* Sends each a message that has no fields. */
void fronts_signal(struct manager *manager, enum front_type type);

/* Call these before the loop runs. The backend and the hooks must outlive this module. */
MUST_USE int fronts_add_route(struct manager *manager, enum http_method method, const char *path,
                              enum api_access access, bool for_mcp, struct error *err);
void fronts_set_backend(struct manager *manager, struct backend *backend);
void fronts_set_hooks(struct manager *manager, const struct fronts_hooks *hooks);

struct fronts_instance {
    const char *id, *name, *key, *workspace;
    uint32_t slot;
    bool stillborn, from_dataplane;
    const char *refusal; /* why it has no URL, or NULL */
    struct strv access;  /* as principal_may_call() takes it */
};

/* Each is a change (holder.h), unless the fronts have just that already. */
void fronts_put_token(struct manager *manager, const char *hash, const struct principal *principal,
                      uint32_t slot);
void fronts_drop_token(struct manager *manager, const char *hash);
void fronts_put_instance(struct manager *manager, const struct fronts_instance *instance);
void fronts_drop_instance(struct manager *manager, const char *id);
/* NULL takes the team away. */
void fronts_put_team(struct manager *manager, const char *workspace, uint32_t slot,
                     const struct team *team);
/* Has that person's clients of /mcp list their tools again. */
void fronts_note_given(struct manager *manager, const char *user);
/* For a message that replaces the last of its type. Empties it. */
void fronts_put_whole(struct manager *manager, struct msg *m);

struct fronts_fleet_hooks {
    /* Returns a socket that is connecting to the host, or a negative errno. */
    int (*dial)(struct manager *manager, const char *host);
    void (*busy)(struct manager *manager, const char *workspace);
};
void fronts_set_fleet_hooks(struct manager *manager, const struct fronts_fleet_hooks *hooks);

/* A change too. `host` is as FRONT_ROUTE has it, or NULL for FRONT_ROUTE_GONE. */
void fronts_put_route(struct manager *manager, const char *workspace, const char *host);
/* If a call to it is under way, `busy` runs before a holders_wait() that begins now is over. */
void fronts_ask_busy(struct manager *manager, const char *workspace);
/* Takes over a connection from another host. */
void fronts_adopt_host(struct manager *manager, int fd);

/* Leaves the operator's new connections to the next manager. */
void fronts_stop_accepting(struct manager *manager);

/* For the end of the daemon: the fronts take no more clients, and are idle once none of those that
 * they have waits for an answer. */
void fronts_close(struct manager *manager);
bool fronts_are_idle(const struct manager *manager);
