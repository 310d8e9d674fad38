/* The hub is a client of Streamable HTTP to each member.
 *
 * A client's first call of a member opens a session with that client's own handshake, and a stream
 * for the member's notices. Until then its lists come from the member's *lister*, whose handshake
 * is the same in every hub, so that the member's cache has the answer.
 *
 * The bridge lets any stdio server take such a handshake. A proxied server that refuses it is taken
 * for a modern one, and is told of no capability, so it has nothing to ask. */
#include "hub/state.h"

#include "config.h"

#define LISTER_GREETING                                                          \
    "{\"protocolVersion\":\"2025-11-25\",\"capabilities\":{\"sampling\":{},"     \
    "\"elicitation\":{}},\"clientInfo\":{\"name\":\"bulkhead-hub\",\"version\":" \
    "\"" BULKHEAD_VERSION "\"}}"

enum {
    TELL_MS = 10000,
    UNANSWERED_MAX = 256, /* past so many queries, a member's pings and questions get no answer */
    STREAMS_MAX = HUB_CONNECTIONS_MAX / 4,
    STREAM_PAUSE_MIN_MS = 500,
    STREAM_PAUSE_MAX_MS = 60000,
};

struct member_session *member_session_find(struct member *member, const struct hub_server *server)
{
    struct member_session *session;

    if (!server)
        return member->lister;
    LIST_FOREACH(session, &member->sessions, member_link)
        if (session->server == server)
            break;
    return session;
}

struct member_session *member_session_get(struct hub *hub, struct member *member,
                                          struct hub_server *server)
{
    struct member_session *session = member_session_find(member, server);

    if (session || !(session = malloc(sizeof *session)))
        return session;
    *session = (struct member_session){
        .hub = hub,
        .member = member,
        .server = server,
        .queries = TAILQ_HEAD_INITIALIZER(session->queries),
    };
    for (enum list_kind kind = 0; kind < LIST_KINDS; kind++)
        session->listings[kind] = (struct listing){ session, kind };
    LIST_INSERT_HEAD(&member->sessions, session, member_link);
    if (server)
        LIST_INSERT_HEAD(&server->sessions, session, server_link);
    else
        member->lister = session;
    return session;
}

static struct query *new_request(struct member_session *session, const char *method,
                                 struct span params)
{
    struct query *query = query_new(session, HTTP_METHOD_POST);
    struct digits digits;

    if (!query)
        return NULL;
    query->number = ++session->last_number;
    buf_reserve(&query->body, ENVELOPE_BYTES + params.len);
    emit_open_message(&query->body, span_of_number(query->number, &digits), method);
    emit_member(&query->body, "params", params);
    emit_close(&query->body);
    return query;
}

static void on_stream_ended(struct query *query, UNUSED const struct rpc_message *response)
{
    struct member_session *session = query->session;
    bool unoffered = query->status / 100 == 4 && query->status != 401 && query->status != 409 &&
                     query->status != 412 && query->status != 429;

    session->stream = NULL;
    session->stream_pause_ms =
        MIN(MAX(2 * session->stream_pause_ms, STREAM_PAUSE_MIN_MS), STREAM_PAUSE_MAX_MS);
    session->stream_due_ms = unoffered ? UINT64_MAX : clock_now_ms() + session->stream_pause_ms;
}

/* Clients rarely close a session, and each stream takes a connection. */
static void make_room_for_stream(const struct hub *hub)
{
    struct query *query, *oldest = NULL;
    size_t count = 0;

    TAILQ_FOREACH(query, &hub->sent, link) {
        if (query->method == HTTP_METHOD_GET) {
            oldest = oldest ?: query;
            count++;
        }
    }
    if (count >= STREAMS_MAX)
        query_free(take_ptr(oldest->session->stream));
}

static void open_stream(struct member_session *session)
{
    if (!session->server || session->modern || session->stream ||
        session->stream_due_ms == UINT64_MAX)
        return;
    make_room_for_stream(session->hub);
    session->stream_due_ms = 0;
    if (!(session->stream = query_new(session, HTTP_METHOD_GET)))
        return;
    session->stream->done = on_stream_ended;
    session->stream->no_wake = true;
    query_enqueue(session->stream);
}

void member_session_tick(struct member_session *session, uint64_t now_ms)
{
    if (session->state == MEMBER_SESSION_OPEN && session->stream_due_ms &&
        now_ms >= session->stream_due_ms)
        open_stream(session);
}

static void begin_handshake(struct member_session *session);

/* What may wake the member has not been tried by a handshake that might not. */
static struct query *find_failed(const struct member_session *session, bool asleep)
{
    struct query *query;

    TAILQ_FOREACH(query, &session->queries, session_link)
        if (query->state == QUERY_HELD && query->number <= session->tried_number &&
            (!asleep || query->no_wake))
            break;
    return query;
}

static void fail_handshake(struct member_session *session, int status, const char *why)
{
    session->tried_number = session->last_number;
    for (struct query *query; (query = find_failed(session, status == 412));) {
        query->status = status;
        query_fail(query, why);
    }
    session->state = MEMBER_SESSION_CLOSED;
    begin_handshake(session);
}

static void take_step(struct member_session *session, struct query *step, query_done_fn *done,
                      bool no_wake)
{
    if (!step) {
        hub_fail(session->hub);
        return;
    }
    step->done = done;
    step->no_wake = no_wake;
    step->deadline_ms = clock_now_ms() + 2 * session->hub->settings.startup_timeout_ms;
    query_enqueue(step);
}

static void on_open(struct query *step, UNUSED const struct rpc_message *response)
{
    struct member_session *session = step->session;
    struct query *query;

    session->state = MEMBER_SESSION_OPEN;
    open_stream(session);
    TAILQ_FOREACH(query, &session->queries, session_link)
        if (query->state == QUERY_HELD && query != step)
            query_enqueue(query);
}

static void on_initialized(struct query *step, const struct rpc_message *response)
{
    struct member_session *session = step->session;
    struct span level = session->server ? span_of_buf(&session->server->level) : NO_SPAN;

    if (step->status / 100 != 2)
        fail_handshake(session, step->status, step->why);
    else if (level.data)
        take_step(session, new_request(session, rpc_method_name(RPC_SET_LEVEL), level), on_open,
                  step->no_wake);
    else
        on_open(step, response);
}

static void on_greeted(struct query *step, const struct rpc_message *response)
{
    struct member_session *session = step->session;
    char *version = session->version;

    if (response ? response->error.data != NULL : step->status == 400) {
        session->modern = true;
        on_open(step, response);
        return;
    }
    if (!response) {
        fail_handshake(session, step->status, step->why);
        return;
    }
    if (scan_string_copy(scan_get(response->result, "protocolVersion"), version,
                         sizeof session->version) <= 0 ||
        version[strspn(version, "0123456789-")]) {
        version[0] = '\0';
        fail_handshake(session, step->status, "its answer to initialize names no revision");
        return;
    }

    struct query *notice = query_new(session, HTTP_METHOD_POST);
    if (notice) {
        emit_open_message(&notice->body, NO_SPAN, rpc_method_name(RPC_INITIALIZED));
        emit_close(&notice->body);
    }
    take_step(session, notice, on_initialized, step->no_wake);
}

static void forget_question(UNUSED const char *key, void *id, UNUSED void *arg)
{
    free(id);
}

static void forget(struct member_session *session)
{
    query_free(take_ptr(session->stream));
    map_each(&session->questions, forget_question, NULL);
    map_done(&session->questions);
    free(take_ptr(session->id));
    session->version[0] = '\0';
    session->modern = false;
    session->stream_due_ms = session->stream_pause_ms = 0;
}

/* Does nothing unless it is closed, and a query waits for it. */
static void begin_handshake(struct member_session *session)
{
    bool wanted = false, no_wake = true;
    const struct query *query;

    if (session->state != MEMBER_SESSION_CLOSED)
        return;
    TAILQ_FOREACH(query, &session->queries, session_link) {
        wanted |= query->state == QUERY_HELD;
        no_wake &= query->state != QUERY_HELD || query->no_wake;
    }
    if (!wanted)
        return;
    forget(session);
    session->state = MEMBER_SESSION_OPENING;
    session->generation++;

    struct span greeting =
        session->server ? span_of_buf(&session->server->greeting) : SPAN_LITERAL(LISTER_GREETING);
    take_step(session, new_request(session, rpc_method_name(RPC_INITIALIZE), greeting), on_greeted,
              no_wake);
}

static void submit(struct member_session *session, struct query *query)
{
    if (session->state != MEMBER_SESSION_OPEN) {
        begin_handshake(session);
        return;
    }
    if (!query->no_wake)
        open_stream(session);
    query_enqueue(query);
}

struct query *member_session_ask(struct member_session *session, const char *method,
                                 struct span params, bool no_wake)
{
    struct query *query = new_request(session, method, params);

    if (!query)
        return NULL;
    query->no_wake = no_wake;
    query->repeatable = true;
    submit(session, query);
    return query;
}

struct query *member_session_ask_worker(struct member_session *session, const char *method,
                                        struct span params)
{
    struct query *query = new_request(session, method, params);

    if (!query)
        return NULL;
    query->no_wake = true;
    query_enqueue(query);
    return query;
}

void member_session_renew(struct member_session *session, struct query *query)
{
    query->repeatable = false;
    if (query->sent_in == session->generation && session->state == MEMBER_SESSION_OPEN)
        session->state = MEMBER_SESSION_CLOSED;
    submit(session, query);
}

void member_session_tell(struct member_session *session, const struct buf *message)
{
    struct query *query = session->version[0] && session->query_count < UNANSWERED_MAX
                              ? query_new(session, HTTP_METHOD_POST)
                              : NULL;

    if (!query)
        return;
    emit_span(&query->body, span_of_buf(message));
    query->no_wake = true;
    query->deadline_ms = clock_now_ms() + TELL_MS;
    query_enqueue(query);
}

static void leave_server(struct member_session *session)
{
    if (take_ptr(session->server))
        LIST_REMOVE(session, server_link);
}

static void drop_queries(struct member_session *session)
{
    struct query *query, *next;

    session->stream = NULL;
    TAILQ_FOREACH_SAFE(query, &session->queries, session_link, next)
        query_free(query);
    for (enum list_kind kind = 0; kind < LIST_KINDS; kind++)
        listing_done(&session->listings[kind]);
}

static void on_closed(struct query *query, UNUSED const struct rpc_message *response)
{
    member_session_free(query->session);
}

void member_session_close(struct member_session *session)
{
    leave_server(session);
    drop_queries(session);

    struct query *query = session->id ? query_new(session, HTTP_METHOD_DELETE) : NULL;
    if (!query) {
        member_session_free(session);
        return;
    }
    query->done = on_closed;
    query->no_wake = true;
    query->deadline_ms = clock_now_ms() + TELL_MS;
    query_enqueue(query);
}

void member_session_free(struct member_session *session)
{
    drop_queries(session);
    forget(session);
    leave_server(session);
    if (session->member->lister == session)
        session->member->lister = NULL;
    LIST_REMOVE(session, member_link);
    free(session);
}
