#include "hub/state.h"

#define COMPLETE "completion/complete"

enum {
    QUESTIONS_MAX = 32, /* of one member to one client: half of what the bridge keeps for all */
    QUESTION_ID_MAX = 256,
    NOTICES_MAX_BYTES = 4 * 1024 * 1024, /* that the bridge has yet to read */
};

/* A client's request that a member has. */
struct forward {
    struct query *query;
    struct span id;
    LIST_ENTRY(forward) link;
    char text[]; /* the id, and the progress token */
};

static void forward_free(struct forward *forward)
{
    LIST_REMOVE(forward, link);
    free(forward);
}

static void fail(struct forward *forward, const struct member_session *session, const char *why)
{
    hub_server_refuse(session->server, forward->id, RPC_INTERNAL_ERROR,
                      "the server \"%s\" failed: %s", session->member->alias, why);
}

static void on_answered(struct query *query, const struct rpc_message *response)
{
    const struct member_session *session = query->session;
    struct forward *forward = query->arg;
    AUTO_BUF struct buf out = { 0 };

    if (response && session->modern &&
        scan_string_is(scan_get(response->result, "resultType"), "input_required")) {
        fail(forward, session, "it asks for input, which it can do only at its own URL");
    } else if (response) {
        buf_reserve(&out, ENVELOPE_BYTES + response->result.len);
        emit_open_message(&out, forward->id, NULL);
        emit_member(&out, "error", response->error);
        if (!response->error.data) {
            emit_key(&out, "result");
            shown_uris_emit(&out, session->member->alias, response->result);
        }
        emit_close(&out);
        hub_server_send(session->server, &out);
    } else {
        fail(forward, session, query->why);
    }
    forward_free(forward);
}

void calls_drop(struct member_session *session, const char *why)
{
    for (struct forward *forward = LIST_FIRST(&session->forwards), *next; forward; forward = next) {
        next = LIST_NEXT(forward, link);
        query_abandon(forward->query);
        if (why)
            fail(forward, session, why);
        forward_free(forward);
    }
}

/* Sends the request with `subject`, a string in its params, replaced by the member's own. */
static void send_on(struct hub_server *server, struct member *member,
                    const struct rpc_message *request, struct span subject, const char *own)
{
    struct member_session *session = member_session_get(server->hub, member, server);
    struct span id = request->id, token = request->progress_token;
    AUTO_FREE struct forward *forward = malloc(sizeof *forward + id.len + token.len);
    AUTO_BUF struct buf name = { 0 }, params = { 0 };

    buf_add_json(&name, own, strlen(own));
    emit_replaced(&params, request->params, subject, span_of_buf(&name));
    if (!session || !forward || name.failed || params.failed ||
        !(forward->query = member_session_ask(session, rpc_method_name(request->method) ?: COMPLETE,
                                              span_of_buf(&params), false))) {
        hub_server_refuse(server, id, RPC_INTERNAL_ERROR, "the hub is out of memory");
        return;
    }
    forward->id = (struct span){ memcpy(forward->text, id.data, id.len), id.len };
    if (token.data)
        forward->query->progress_token =
            (struct span){ memcpy(forward->text + id.len, token.data, token.len), token.len };
    forward->query->done = on_answered;
    forward->query->arg = forward;
    LIST_INSERT_HEAD(&session->forwards, forward, link);
    forward = NULL;
}

static void forward_listed(struct hub_server *server, const struct rpc_message *request)
{
    calls_forward(server, request, true);
}

/* NULL if the member's last list has none of that name. */
static char *find_own_name(const struct hub_server *server, struct member *member,
                           enum list_kind kind, const char *shown)
{
    struct scan_cursor cursor = scan_enter(lists_items(server, member, kind));
    char candidate[SHOWN_NAME_MAX + 1];

    for (struct span item; scan_next(&cursor, NULL, &item);) {
        AUTO_FREE char *name = scan_string_dup(scan_get(item, "name"));
        shown_name_write(member->alias, name ?: "", candidate);
        if (streq(candidate, shown))
            return take_ptr(name);
    }
    return NULL;
}

static void forward_by_name(struct hub_server *server, const struct rpc_message *request,
                            struct span subject, enum list_kind kind, bool listed)
{
    AUTO_FREE char *shown = scan_string_dup(subject), *own = NULL;
    char alias[ALIAS_MAX + 1];
    const char *name = shown ? shown_name_split(shown, alias) : NULL;
    struct member *member = name ? members_find(server, alias) : NULL;

    if (member && shown_name_is_shortened(name))
        name = own = find_own_name(server, member, kind, shown);
    if (member && name)
        send_on(server, member, request, subject, name);
    else if (member && !listed)
        lists_await(server, request, kind, member, forward_listed);
    else
        hub_server_refuse(server, request->id, RPC_INVALID_PARAMS,
                          "\"%.128s\" is none of your %s; here they are named SERVER__NAME",
                          shown ?: "", list_words[kind].items);
}

static void forward_by_uri(struct hub_server *server, const struct rpc_message *request,
                           struct span subject)
{
    AUTO_FREE char *uri = scan_string_dup(subject);
    char alias[ALIAS_MAX + 1];
    struct member *member = uri && shown_uri_split(uri, alias) ? members_find(server, alias) : NULL;
    AUTO_BUF struct buf data = { 0 }, out = { 0 };

    if (member) {
        send_on(server, member, request, subject, uri);
        return;
    }
    buf_add_char(&data, '{');
    emit_member(&data, "uri", subject);
    emit_close(&data);
    emit_error(&out, request->id, RPC_LEGACY_NO_RESOURCE,
               "that is none of your resources; here they are named SERVER+URI",
               span_of_buf(&data));
    hub_server_send(server, &out);
}

void calls_forward(struct hub_server *server, const struct rpc_message *request, bool listed)
{
    enum rpc_method method = request->method;

    if (method == RPC_TOOLS_CALL || method == RPC_PROMPTS_GET) {
        forward_by_name(server, request, request->name,
                        method == RPC_TOOLS_CALL ? LIST_TOOLS : LIST_PROMPTS, listed);
    } else if (method == RPC_RESOURCES_READ || method == RPC_SUBSCRIBE ||
               method == RPC_UNSUBSCRIBE) {
        forward_by_uri(server, request, request->uri);
    } else if (scan_string_is(request->method_name, COMPLETE)) {
        struct span ref = scan_get(request->params, "ref");
        if (scan_string_is(scan_get(ref, "type"), "ref/resource"))
            forward_by_uri(server, request, scan_get(ref, "uri"));
        else
            forward_by_name(server, request, scan_get(ref, "name"), LIST_PROMPTS, listed);
    } else {
        hub_server_refuse(server, request->id, RPC_METHOD_NOT_FOUND, "Method not found");
    }
}

static void cancel(struct forward *forward, const struct rpc_message *notice, struct span id)
{
    struct query *query = forward->query;
    AUTO_BUF struct buf out = { 0 };
    struct digits digits;

    if (query->state == QUERY_SENT) {
        emit_replaced(&out, notice->text, id, span_of_number(query->number, &digits));
        member_session_tell(query->session, &out);
        query_abandon(query);
    } else {
        query_free(query);
    }
    forward_free(forward);
}

void calls_cancel(struct hub_server *server, const struct rpc_message *notice)
{
    struct span id = scan_get(notice->params, "requestId");
    struct member_session *session;
    struct forward *forward;

    if (!id.data)
        return;
    lists_cancel(server, id);
    LIST_FOREACH(session, &server->sessions, server_link) {
        LIST_FOREACH(forward, &session->forwards, link) {
            if (scan_same(forward->id, id)) {
                cancel(forward, notice, id);
                return;
            }
        }
    }
}

void calls_answer_question(struct hub_server *server, const struct rpc_message *response)
{
    struct member_session *session;
    int64_t number;

    if (!scan_integer(response->id, &number))
        return;
    LIST_FOREACH(session, &server->sessions, server_link) {
        AUTO_FREE char *id = map_remove(&session->questions, MAP_KEY((uint64_t)number));
        AUTO_BUF struct buf out = { 0 };

        if (!id)
            continue;
        emit_replaced(&out, response->text, response->id, (struct span){ id, strlen(id) });
        member_session_tell(session, &out);
    }
}

static bool relay_question(struct member_session *session, const struct rpc_message *question)
{
    struct hub_server *server = session->server;
    AUTO_BUF struct buf out = { 0 };
    struct digits digits;

    if (!server || session->questions.len >= QUESTIONS_MAX || question->id.len > QUESTION_ID_MAX)
        return false;
    char *id = strndup(question->id.data, question->id.len);
    int64_t number = ++server->last_question;
    if (!id || map_put(&session->questions, MAP_KEY((uint64_t)number), id) < 0) {
        free(id);
        return false;
    }
    emit_replaced(&out, question->text, question->id, span_of_number(number, &digits));
    hub_server_send(server, &out);
    return true;
}

static void take_question(struct member_session *session, const struct rpc_message *question)
{
    AUTO_BUF struct buf out = { 0 };

    if (question->method == RPC_PING)
        emit_result(&out, question->id, SPAN_LITERAL("{}"));
    else if (!relay_question(session, question))
        emit_error(&out, question->id, RPC_METHOD_NOT_FOUND, "no client can be asked", NO_SPAN);
    if (out.len > 0)
        member_session_tell(session, &out);
}

struct withdrawal {
    struct span id;
    uint64_t number;
};

static void match_question(const char *key, void *id, void *arg)
{
    struct withdrawal *withdrawal = arg;

    if (scan_same(withdrawal->id, (struct span){ id, strlen(id) }))
        withdrawal->number = strtoull(key, NULL, 16);
}

static void withdraw_question(struct member_session *session, const struct rpc_message *notice,
                              struct buf *out)
{
    struct withdrawal withdrawal = { scan_get(notice->params, "requestId") };
    struct digits digits;

    map_each(&session->questions, match_question, &withdrawal);
    if (withdrawal.number == 0)
        return;
    free(map_remove(&session->questions, MAP_KEY(withdrawal.number)));
    emit_open_message(out, NO_SPAN, rpc_method_name(RPC_CANCELLED));
    buf_add_str(out, ",\"params\":{");
    emit_member(out, "requestId", span_of_number((int64_t)withdrawal.number, &digits));
    buf_add_str(out, "}}");
}

/* Leaves `out` empty for a notice that the client is not to get. */
static void restate_notice(struct query *query, const struct rpc_message *notice, struct buf *out)
{
    static const char *const token_key[] = { "progressToken" };
    struct member_session *session = query->session;
    struct span token;

    switch (notice->method) {
    case RPC_PROGRESS:
        if (query->progress_token.data && scan_pick(notice->params, token_key, 1, &token) == 0 &&
            scan_same(token, query->progress_token))
            emit_span(out, notice->text);
        break;
    case RPC_CANCELLED:
        withdraw_question(session, notice, out);
        break;
    case RPC_RESOURCE_UPDATED:
        if (!notice->params.data)
            break;
        emit_open_message(out, NO_SPAN, rpc_method_name(notice->method));
        emit_key(out, "params");
        shown_uris_emit(out, session->member->alias, notice->params);
        emit_close(out);
        break;
    case RPC_TOOLS_CHANGED:
    case RPC_PROMPTS_CHANGED:
    case RPC_RESOURCES_CHANGED:
        if (!session->server->view->search)
            emit_span(out, notice->text);
        break;
    default:
        if (notice->method == RPC_LOG ||
            scan_string_is(notice->method_name, "notifications/elicitation/complete"))
            emit_span(out, notice->text);
    }
}

void calls_hear(struct query *query, const struct rpc_message *message)
{
    struct hub_server *server = query->session->server;
    AUTO_BUF struct buf out = { 0 };

    if (message->kind == RPC_REQUEST)
        take_question(query->session, message);
    else if (server && duplex_queued(&server->duplex) < NOTICES_MAX_BYTES)
        restate_notice(query, message, &out);
    if (out.len > 0)
        hub_server_send(server, &out);
}
