/* A front's state, and what its files offer each other. A request goes through them in this order:
 *
 *     server.c      accepts connections, and holds them to their deadlines
 *     connection.c  reads a request's head and body; copies.c tidies its headers
 *     admit.c       every check before a body is read; cors.c, caps.c and sign_in.c have some of
 * them upstream.c    relays the request to its backend, and checks what comes back reply.c writes
 * the response tunnel.c      takes over a connection that is upgraded
 *
 * front.c hears the manager. directory.c keeps what it says of instances, and credential.c what it
 * says of who may call. hubs.c lets the hub behind /mcp act for its caller. fleet.c knows
 * what other hosts have. */
#pragma once

#include "base/loop.h"
#include "base/map.h"
#include "base/trunk.h"
#include "front/front.h"
#include "front/protocol.h"
#include "http/backend.h"
#include "http/duplex.h"
#include "http/head.h"
#include "http/hub.h"
#include "http/router.h"

#include <sys/queue.h>

/* The way to one backend. */
struct upstream {
    struct front *front;
    struct tenant *tenant; /* NULL for the manager */
    struct trunk *trunk;   /* NULL while the backend is away */
    struct trunk_config config;
    struct mux_table open;
    uint32_t next_index, serial;
    TAILQ_HEAD(, connection) waiting; /* for the trunk, or for room on it */
    bool draining, broken;
    uint64_t asked_ms; /* for a worker */
};

/* The principal of a hub, as this front last saw it. */
struct hub_caller {
    const char *name;              /* if it has no credential; NULL until it has been here */
    struct credential *credential; /* held; NULL for an admin who needs none */
    struct tenant *home;           /* held; what a person's requests for /mcp are charged to */
    uint64_t seen_ms;
    uint64_t given_ms;  /* when they last gave a secret, which may bring them tools */
    size_t connections; /* that the hub has */
    bool told;          /* the hub has its members as they now are */
    LIST_ENTRY(hub_caller) link;
};

/* A workspace, or a hub. It lasts as long as a token, a team, an instance, a request or a trunk
 * refers to it. */
struct tenant {
    struct upstream worker;
    uint32_t slot;
    struct team team;
    struct hub_caller hub;
    struct http_budget forwarded; /* of its calls to another host */
    size_t references;
    char id[];
};

/* A bearer's secret, and whom it proves. Each open request holds its own. */
struct credential {
    char hash[TOKEN_HASH_LENGTH + 1];
    struct principal principal;
    struct tenant *tenant; /* the principal's workspace, or NULL */
    uint64_t tell_use_ms;
    size_t references;

    /* Of a JWT. */
    struct strv paths; /* those that it was issued for */
    size_t bytes;
    STAILQ_ENTRY(credential) link;
};

struct sign_in {
    struct jwt_keys keys;
    struct map verified; /* credentials, by hash */
    STAILQ_HEAD(, credential) by_age;
    size_t verified_bytes;
    struct upstream keyless; /* it never has a trunk, so its requests wait */
    bool asked;              /* for keys, with no answer yet */
};

/* An instance. */
struct target {
    char *id, *name, *slug, *key;
    char *refusal;      /* why it has no URL, or "" */
    struct strv access; /* as principal_may_call() takes it */
    struct tenant *tenant;
    bool stillborn, from_dataplane;
    struct target *next_of_slug;
};

struct directory {
    struct map tenants, credentials, targets, slugs;
    struct map teams; /* the tenants that have one, held */
    struct map removed_users, removed_ids;
    struct map token_ids; /* the credentials again */
    struct map routes;    /* as FRONT_ROUTE has them */
    struct credential *admin;
    struct map unlisted_credentials, unlisted_teams, unlisted_routes,
        unlisted_targets; /* by the manager that is listing */
};

struct route {
    enum api_access access;
    bool for_mcp;
};

struct front {
    struct event_base *base;
    struct front_settings settings;
    struct ssl_ctx_st *tls;
    struct router router;
    struct route *routes; /* as the router numbers them */
    struct directory directory;
    struct sign_in sign_in;
    struct upstream manager;
    LIST_HEAD(, hub_caller) hubs;
    struct front_fleet *fleet; /* NULL on a single host */
    bool cut_off;

    struct tally *tally;
    unsigned index, count;

    struct event *listener, *sweep;
    llhttp_settings_t parser_settings;
    TAILQ_HEAD(, connection) connections; /* the one whose last request is oldest comes first */

    struct buf scratch;
    bool closing;
};

enum connection_phase {
    PHASE_IDLE,
    PHASE_HEAD,
    PHASE_BODY,
    PHASE_HANDLING,
    PHASE_TUNNEL,
    PHASE_CLOSING, /* sending the last response, and then waiting for the client to leave */
};

/* What starts afresh with each request. */
struct progress {
    bool admitted;   /* it is being relayed, and not for a stranger */
    bool received;   /* its body is whole */
    bool finished;   /* it has been answered */
    bool keep_alive; /* another may follow */
    bool http10;
    bool skippable; /* its body is small enough to be read and dropped after a refusal */
    bool responding, chunked, head_only, events;
    bool awaited_keys;
    bool owns_authorization; /* that header has our token, whatever it says */

    struct credential *credential; /* held; NULL if it showed none */
    struct tenant *charged;        /* held */
    uint32_t charged_slot;

    struct upstream *upstream; /* NULL unless it is being relayed */
    uint64_t number;           /* 0 until the backend has its head */
    uint64_t waiting_since_ms; /* 0 unless it is in the upstream's queue */

    uint64_t received_ms;
    size_t body_bytes;
    uint64_t length_left; /* of the response */
    size_t credit_owed;
};

/* The end of an admitted request's response, while that is still queued. */
struct tail {
    bool queued;
    bool stuck;   /* its client is not taking it, so it counts as an open request */
    size_t gauge; /* in which it counts */
};

struct connection {
    struct duplex duplex;
    struct http_request request;
    struct front *front;
    TAILQ_ENTRY(connection) link, waiting_link;

    llhttp_t parser;
    struct head head;
    struct buf facts;        /* the texts that admit.c adds to the request */
    struct buf body;         /* read, and not yet relayed */
    struct buf reply_fields; /* as they are sent */

    enum connection_phase phase;
    struct progress progress;
    struct tail tail;
    struct tunnel *tunnel;
    uint64_t read_deadline_ms, write_deadline_ms; /* 0 for none */
    bool local, from_host;
    struct tenant *hub; /* held, if it is a hub's */
};

static inline struct connection *connection_of(const struct http_request *req)
{
    return (struct connection *)((uintptr_t)req - offsetof(struct connection, request));
}

/* front.c */

/* Tells the manager, if it is there and keeps up. The tenant may be NULL. */
void front_count(struct front *front, enum front_type what, const struct tenant *tenant);

/* directory.c */

/* Takes a FRONT_INSTANCE or the end of one, and passes the rest to credentials_receive(). */
MUST_USE bool directory_receive(struct front *front, struct msg *m);
/* Around a listing. The second drops what it has not named. */
void directory_unlist(struct front *front);
void directory_sweep(struct front *front);
void directory_done(struct front *front);

/* Finds or makes a tenant, and holds it. NULL without memory. */
struct tenant *tenant_acquire(struct front *front, const char *id);
struct tenant *tenant_hold(struct tenant *tenant);
void tenant_release(struct tenant *tenant); /* both accept NULL */
DEFINE_CLEANUP(struct tenant *, tenant_release)
/* Reads a workspace's id and slot, and holds it. NULL for the id "". */
struct tenant *tenant_get(struct front *front, struct msg *m);

/* Whether the caller, who is an admin if NULL, may call it. `tools` is principal_may_call()'s. */
bool directory_may_call(const struct credential *caller, const struct target *target,
                        struct buf *tools);
/* Returns how many instances that the caller may see the text could mean. NULL sees all. */
size_t directory_resolve(const struct front *front, const struct credential *caller,
                         const char *id_or_name, const struct target **ret_target);

/* credential.c */

MUST_USE bool credentials_receive(struct front *front, struct msg *m);
void credentials_sweep(struct front *front);

/* Held once, and otherwise empty. The other two accept NULL. */
struct credential *credential_new(void);
struct credential *credential_hold(struct credential *credential);
void credential_release(struct credential *credential);
DEFINE_CLEANUP(struct credential *, credential_release)

/* The time taken tells nothing about any secret. */
struct credential *credential_find_token(const struct front *front, const char *hash);
bool credential_is_removed(const struct front *front, const struct credential *credential);
void credential_note_use(struct front *front, struct credential *credential);
/* For a person's credential that names no workspace: their highest role, and a workspace where they
 * have it, held, to charge. Those who are in no team share one. NULL without memory. */
struct tenant *credential_find_home(struct front *front, const struct credential *credential,
                                    enum api_access *ret_role);

/* hubs.c */

/* Returns the caller's hub, held, or NULL once it has answered. */
struct tenant *hubs_admit(struct connection *c);
/* Whom a request on a hub's connection is made for, or NULL if they have left. */
const struct hub_caller *hubs_find_lender(const struct connection *c);
/* A request is open on this upstream, which may be NULL or no hub's. Tells a hub what has changed.
 */
void hubs_attend(struct upstream *upstream);
/* That person has given a secret, which may bring them tools. */
void hubs_note_given(struct front *front, const char *user, uint64_t when_ms);
/* An instance comes or goes. NULL stands for a change that may concern anyone. */
void hubs_note_change(struct front *front, const struct target *target);
/* The hook of a hub's trunk. */
bool hubs_receive(void *upstream, struct msg *m);
void hub_caller_done(struct hub_caller *hub);

/* fleet.c */

/* Takes a fleet's messages, and passes the rest to directory_receive(). */
MUST_USE bool fleet_receive(struct front *front, struct msg *m);
void fleet_sweep_routes(struct front *front);
void fleet_stop_front(struct front *front);
/* Tells the host that has forwarded the request that it was not run. */
void fleet_send_back(struct connection *c);
/* The way to another host, or NULL once the request has been answered. */
struct upstream *fleet_find_way(struct connection *c);

/* A session at /mcp lives on one host, which its id names. The first says whether that is another,
 * and then appends what forward() takes for it. The second adds a hub's header to the reply, if it
 * is the one with the id. */
bool fleet_find_session_host(struct connection *c, struct buf *out);
bool fleet_mark_session(struct connection *c, const struct http_field *field);

/* For a request from another host. The credential is held, and NULL for a token that has ended. */
MUST_USE int fleet_read_caller(struct connection *c, struct credential **ret_credential,
                               struct error *err);
/* Appends one thing that the host has said of it, and returns whether it has. */
bool fleet_add_claim(const struct connection *c, const char *name, struct buf *out);

/* sign_in.c */

void sign_in_init(struct front *front);
/* Has every JWT verified anew. */
void sign_in_forget(struct front *front);
MUST_USE bool sign_in_take_keys(struct front *front, struct msg *m);
/* Lends the credential of a JWT that is good for this request. Fails as jwt_verify() does. */
MUST_USE int sign_in_authenticate(struct connection *c, const char *secret, const char *hash,
                                  struct credential **ret_credential, struct error *err);
/* Keeps a request back, once, until sign_in_resume() has it admitted again. False if it cannot. */
bool sign_in_await_keys(struct connection *c);
void sign_in_resume(struct front *front);
/* Adds WWW-Authenticate. Either text may be NULL. */
void sign_in_challenge(struct connection *c, const char *error, const char *why);
/* Returns whether the request was for our OAuth metadata, and has been answered. */
bool sign_in_serve_metadata(struct connection *c);

/* server.c */

MUST_USE int server_start(struct front *front, int listen_fd, struct error *err);
void server_open(struct front *front);
/* Stops accepting, closes each connection once it is idle, and sends FRONT_IDLE. */
void server_close(struct front *front);
void server_stop(struct front *front);
/* Serves one connected, non-blocking socket, which it takes over. `hub` may be NULL. */
void server_adopt(struct front *front, int fd, bool local, struct tenant *hub);
/* The same for one from another host, which must prove itself to `tls`. */
void server_adopt_host(struct front *front, int fd, struct ssl_ctx_st *tls);
/* Whether a request that will end by itself is under way there. */
bool server_has_calls(const struct front *front, const struct upstream *upstream);
/* Cuts off the calls, streams and tunnels that `match` picks. A management request that has no
 * answer yet is left to get it. */
void server_disconnect(struct front *front,
                       bool (*match)(const struct connection *c, const void *arg), const void *arg);

/* connection.c */

void connection_install(llhttp_settings_t *settings);
/* `tls` and `hub` may be NULL. */
void connection_new(struct front *front, int fd, struct ssl_ctx_st *tls, bool local,
                    struct tenant *hub);
/* Whether its response has begun, and has no end to wait for. */
bool connection_is_listening(const struct connection *c);
/* Ends the current request, once its response is queued, and gets ready for the next. */
void connection_finish(struct connection *c);
/* For a request that waited before it was admitted, and has no upstream now. */
void connection_admit_again(struct connection *c);
void connection_dispose(struct connection *c);
/* Acts on the deadlines that have passed. Never frees a connection. */
void connection_tick(struct connection *c, uint64_t now_ms);

/* copies.c */

/* Merges the equal copies of a header, in place. Returns how many fields are left. */
size_t copies_merge(struct http_field *fields, size_t count);

/* admit.c and cors.c */

/* These can carry our token instead, and leave Authorization to a proxied server. */
#define TOKEN_HEADER "X-Bulkhead-Authorization"
#define AGENTAREA_TOKEN_HEADER "X-AgentArea-Manager-Authorization"

/* Answers the request, or gives it its upstream. */
void admit(struct connection *c);
/* Whether a header carries one of our tokens, which no backend may see. */
bool admit_hides(const struct http_request *req, const struct http_field *field);
/* Checks Host and Origin, and sees to CORS. Returns false once it has answered. */
bool cors_admit(struct connection *c);

/* caps.c: what all fronts have open together */

enum gauge {
    GAUGE_CONNECTIONS,
    GAUGE_REQUESTS,
    GAUGE_NO_WORKSPACE,
    GAUGE_WORKSPACES, /* the open requests of slot 0, and so on upwards */
};

MUST_USE int caps_start(struct front *front, int tally_fd, struct error *err);
void caps_stop(struct front *front);
void caps_add(struct front *front, size_t gauge, int amount);
size_t caps_own(const struct front *front, size_t gauge);
size_t caps_total(const struct front *front, size_t gauge);
/* Counts the request against a workspace, once. Returns false once it has answered 429. */
bool caps_charge(struct connection *c, struct tenant *tenant);
void caps_release(struct connection *c);

/* Call the first as an admitted request ends, and the second whenever the queue has changed. */
void caps_begin_tail(struct connection *c);
void caps_follow_tail(struct connection *c);

/* upstream.c */

void upstream_init(struct upstream *upstream, struct front *front, struct tenant *tenant);
MUST_USE int upstream_join(struct upstream *upstream, int fd,
                           bool (*receive)(void *, struct msg *));
/* Fails the requests that the backend had. Those that wait go on waiting. */
void upstream_part(struct upstream *upstream);
/* The trunk's hook, for the messages of http/mux.h. */
bool upstream_receive(void *upstream, struct msg *m);

void upstream_assign(struct connection *c, struct upstream *upstream);
/* Relays what has been read of the request, or stops reading until that can be done. */
void upstream_feed(struct connection *c);
/* The client has taken all that was queued. That may finish the request. */
void upstream_credit(struct connection *c);
/* Tells a worker of that now, or once it has the whole request. */
void upstream_tell_half_close(struct connection *c);
/* Takes the request back. Harmless if it has no upstream. */
void upstream_cancel(struct connection *c);
/* Asks the manager for the worker that requests are waiting for. */
void upstream_ask(struct upstream *upstream);

/* reply.c */

/* Control characters in the value become spaces. */
void reply_add_header(struct connection *c, const char *name, const char *value);
/* The length may be MUX_LENGTH_UNKNOWN, and the type "". */
void reply_begin(struct connection *c, int status, const char *content_type, uint64_t length);
void reply_write(struct connection *c, const void *data, size_t len);
void reply_end(struct connection *c);
/* Answers with an error of our own, or fails the connection if a response has begun. */
void reply_error(struct connection *c, int status, const char *code, const char *format, ...)
    PRINTF(4, 5);

/* tunnel.c */

/* Answers 101, and copies between the client and `fd`, which it takes over, until either ends. */
void tunnel_begin(struct connection *c, const char *protocol, int fd);
/* These two take the place of the connection's own hooks. */
void tunnel_take_input(struct connection *c);
void tunnel_resume(struct connection *c);
/* Accepts NULL. */
void tunnel_free(struct tunnel *tunnel);
