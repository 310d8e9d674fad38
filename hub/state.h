/* A hub's state, and what its files offer each other. A call goes through them in this order:
 *
 *     views.c           the endpoint for a request's query
 *     server.c          the stdio server behind the bridge: one for each client's session
 *     calls.c           finds the member, and relays what that says and asks
 *     member_session.c  an MCP session with one member
 *     query.c           one HTTP request of such a session
 *     fronts.c          the connection that it travels on
 *
 * lists.c fetches and joins the members' lists, which search.c searches. members.c keeps who the
 * members are, and names.c what they are called. host.c does for the worker what a manager would.
 *
 * No function here calls a hook before it returns, unless it says so. */
#pragma once

#include "base/loop.h"
#include "base/map.h"
#include "base/str.h"
#include "base/trunk.h"
#include "http/client.h"
#include "http/duplex.h"
#include "http/hub.h"
#include "http/sse.h"
#include "hub/hub.h"
#include "hub/names.h"
#include "jsonrpc/rpc.h"
#include "worker/protocol.h"
#include "worker/worker.h"

#include <sys/queue.h>

#define NO_SPAN ((struct span){ 0 })

enum {
    ENVELOPE_BYTES = 128 /* room for all of a usual message but its params or its result */
};

enum list_kind {
    LIST_TOOLS,
    LIST_PROMPTS,
    LIST_RESOURCES,
    LIST_TEMPLATES,
    LIST_KINDS,
};

/* What one query of /mcp offers. To the worker it is an instance. */
struct view {
    char key[24];
    struct strv servers; /* empty for all */
    bool search;
    TAILQ_ENTRY(view) link;
};

struct member {
    char *id, *slug, *workspace;
    char alias[ALIAS_MAX + 1];
    enum alias_form form;
    struct member_session *lister; /* gives its lists to the clients that have not called it */
    LIST_HEAD(, member_session) sessions;
};

/* One of a member's lists, as one session has it. */
struct listing {
    struct member_session *session;
    enum list_kind kind;
    struct buf items;  /* an array, under the member's own names; empty until one was whole */
    struct buf source; /* the result that they came in, if it was the only page */
    struct buf shown;  /* the items as a client gets them, made when one asks */
    char shown_alias[ALIAS_MAX + 1];
    bool awaited; /* a client has been answered without the fetch that is under way */

    struct query *query; /* NULL unless it is being fetched */
    uint64_t patience_ms;
    enum fetch_stage {
        FETCH_QUIETLY,
        FETCH_LAST_TOOLS, /* that its worker has kept, since it is asleep */
        FETCH_BY_WAKING,
    } stage;
    struct buf pages;
    struct strv cursors;
    struct map names; /* of the tools in those */
};

struct member_session {
    struct hub *hub;
    struct member *member;
    struct hub_server *server; /* NULL for a lister, and once its server has gone */
    enum {
        MEMBER_SESSION_CLOSED,
        MEMBER_SESSION_OPENING,
        MEMBER_SESSION_OPEN,
    } state;
    char *id;            /* the member's Mcp-Session-Id, or NULL */
    char version[16];    /* "" before its handshake */
    bool modern;         /* it refused that, so each request goes alone, as of 2026-07-28 */
    unsigned generation; /* counts its handshakes */
    int64_t last_number;
    int64_t tried_number; /* the last when a handshake failed */
    TAILQ_HEAD(, query) queries;
    size_t query_count;

    struct query *stream;   /* its GET */
    uint64_t stream_due_ms; /* when to ask for that again; 0 for at its next call */
    uint64_t stream_pause_ms;

    struct listing listings[LIST_KINDS];
    LIST_HEAD(, forward) forwards;
    struct map questions; /* the member's ids, by ours */
    LIST_ENTRY(member_session) member_link, server_link;
};

/* `response` is NULL if none came, and the query then says why. It is freed afterwards. */
typedef void query_done_fn(struct query *query, const struct rpc_message *response);

struct query {
    struct member_session *session;
    enum http_method method;
    struct buf body;
    int64_t number;      /* its JSON-RPC id; 0 unless it is a request */
    query_done_fn *done; /* may be NULL */
    void *arg;
    struct span progress_token; /* borrowed */
    uint64_t deadline_ms;       /* 0 for none */
    bool no_wake, as_lister;
    bool repeatable; /* once, if the member has forgotten the session */

    enum {
        QUERY_HELD, /* until its session is open */
        QUERY_QUEUED,
        QUERY_SENT,
    } state;
    int status; /* of HTTP; 0 if none came */
    char why[400];

    struct hub_front *front;
    struct http_client *client;
    unsigned sent_in; /* its session's generation, or 0 if it went without one */
    bool events;
    struct sse_splitter splitter;
    struct buf input;
    TAILQ_ENTRY(query) session_link, link;
};

struct hub_server {
    struct duplex duplex;
    struct hub *hub;
    struct view *view;
    uint64_t id;
    struct buf line;
    struct buf greeting; /* the client's params of initialize */
    struct buf level;    /* and of logging/setLevel */
    bool listed;
    int64_t last_question;
    LIST_HEAD(, member_session) sessions; /* with the members that it has called */
    LIST_ENTRY(hub_server) link;
};

struct hub_front {
    struct trunk *trunk;
    struct http_pool *pool;
    struct buf members; /* its last HUB_MEMBERS */
    size_t dials;       /* unanswered */
    LIST_ENTRY(hub_front) link;
};

struct hub {
    struct event_base *base;
    struct worker_settings settings;
    struct trunk *manager; /* NULL while it is away */
    struct trunk *host;    /* to the worker */
    struct worker *worker;
    struct worker_hub hooks;
    bool failed;

    LIST_HEAD(, hub_front) fronts;
    struct hub_front *front; /* that brought the last request, and so has the freshest credential */
    TAILQ_HEAD(, query) queued, sent;
    struct event *dispatch, *sweep;

    struct buf roll; /* the HUB_MEMBERS that these come from */
    struct map members_by_id, members_by_alias;
    struct member **members; /* in the order of their aliases */
    size_t member_count;
    bool too_many;

    TAILQ_HEAD(views, view) views; /* the longest unused first */
    uint64_t views_made;
    LIST_HEAD(, hub_server) servers;
    TAILQ_HEAD(, waiter) waiters; /* for lists */
    struct event *review;
};

/* hub.c */

void hub_fail(struct hub *hub);

/* host.c */

MUST_USE int host_start(struct hub *hub);
/* Has the worker drop a view's sessions. */
void host_drop_view(struct hub *hub, const struct view *view);

/* views.c */

const char *views_choose(void *arg, struct http_request *req);
struct view *views_find(const struct hub *hub, const char *key);
bool view_has(const struct view *view, const struct member *member);
void views_done(struct hub *hub);

/* members.c */

/* Takes the body of a HUB_MEMBERS. */
MUST_USE bool members_take(struct hub *hub, const struct buf *roll);
struct member *members_find(const struct hub_server *server, const char *alias);
void members_done(struct hub *hub);

/* fronts.c */

bool hub_fronts_hear(void *arg, struct trunk *trunk, struct msg *m);
void hub_fronts_part(void *arg, struct trunk *trunk);
/* Gives the queued queries their connections, later in this turn. */
void hub_fronts_kick(struct hub *hub);
void hub_fronts_dispatch(evutil_socket_t fd, short what, void *arg);

/* query.c */

/* Makes a held query, with no body. NULL without memory. */
struct query *query_new(struct member_session *session, enum http_method method);
void query_enqueue(struct query *query);
void query_send(struct query *query, struct hub_front *front, struct http_client *client);
/* Calls its hook, and frees it. */
void query_fail(struct query *query, const char *why);
/* Accepts NULL. */
void query_free(struct query *query);
/* Nobody waits for it any more. It gets a moment to end, so that its connection is kept. */
void query_abandon(struct query *query);
void queries_sweep(struct hub *hub, uint64_t now_ms);

/* member_session.c */

/* The server's session with the member, or the lister for a NULL server. */
struct member_session *member_session_find(struct member *member, const struct hub_server *server);
/* The same, made if need be. NULL without memory. */
struct member_session *member_session_get(struct hub *hub, struct member *member,
                                          struct hub_server *server);
/* Sends a request once the session is open. NULL without memory. */
struct query *member_session_ask(struct member_session *session, const char *method,
                                 struct span params, bool no_wake);
/* The same, for the member's worker alone: it opens no session, and wakes nothing. */
struct query *member_session_ask_worker(struct member_session *session, const char *method,
                                        struct span params);
/* Sends a notification or a response, if the session is open. */
void member_session_tell(struct member_session *session, const struct buf *message);
/* The member does not know the session. Holds the query for the next one. */
void member_session_renew(struct member_session *session, struct query *query);
void member_session_tick(struct member_session *session, uint64_t now_ms);
/* Its server is going: tells the member, and frees it after that. */
void member_session_close(struct member_session *session);
void member_session_free(struct member_session *session);

/* server.c */

/* Takes over the socket. */
MUST_USE int hub_server_new(struct hub *hub, struct view *view, uint64_t id, int fd);
void hub_server_free(struct hub_server *server);
void hub_server_send(struct hub_server *server, struct buf *message);
void hub_server_refuse(struct hub_server *server, struct span id, int code, const char *format, ...)
    PRINTF(4, 5);
/* Tells each client that has listed, and has that member or NULL, that a list has changed. */
void hub_servers_announce(struct hub *hub, const struct member *member, enum list_kind kind);

/* calls.c */

/* Sends a request on, to the member that it names. `listed` says that it has waited for a list. */
void calls_forward(struct hub_server *server, const struct rpc_message *request, bool listed);
void calls_cancel(struct hub_server *server, const struct rpc_message *notice);
void calls_answer_question(struct hub_server *server, const struct rpc_message *response);
/* A member's request or notification, in the response to that query. */
void calls_hear(struct query *query, const struct rpc_message *message);
/* Call before a session ends. Fails its calls with `why`, unless that is NULL. */
void calls_drop(struct member_session *session, const char *why);

/* lists.c */

extern const struct list_words {
    enum rpc_method method, change;
    const char *items; /* the result's key */
} list_words[LIST_KINDS];

/* Fetches one list of a member, or of all for NULL, and then passes a copy of the request to
 * `resume`, also if some have failed or are slow. */
typedef void lists_resume_fn(struct hub_server *server, const struct rpc_message *request);
void lists_await(struct hub_server *server, const struct rpc_message *request, enum list_kind kind,
                 struct member *only, lists_resume_fn *resume);
/* Drops a server's waiting request, or all of them for an absent id. */
void lists_cancel(struct hub_server *server, struct span id);
void lists_review(evutil_socket_t fd, short what, void *arg);
/* The array that the member last gave, or the absent span. */
struct span lists_items(const struct hub_server *server, struct member *member,
                        enum list_kind kind);
/* Answers a request for a list. */
void lists_serve(struct hub_server *server, const struct rpc_message *request);
void listing_done(struct listing *listing);

/* search.c */

/* Answers tools/list or tools/call in a view with `search`. */
void search_serve(struct hub_server *server, const struct rpc_message *request);
