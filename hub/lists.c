/* A client's request for a list asks every member again, so a change of policy shows at once. That
 * wakes none: a sleeping member's worker answers from its cache, or not at all. A member that is
 * asleep, has failed or is slow keeps its last list, and the client is told if a late one differs.
 *
 * Only the tools of a member of which neither the hub nor its worker knows anything are worth a
 * wake: unlisted, it would never be called. */
#include "hub/state.h"

enum {
    PAGES_MAX = 100,
    CURSOR_MAX_BYTES = 8192,
    LIST_MAX_BYTES = 4 * 1024 * 1024, /* of one member; also where a page of ours ends */
    PATIENCE_MS = 1000,               /* for a member that has a last list */
};

const struct list_words list_words[LIST_KINDS] = {
    [LIST_TOOLS] = { RPC_TOOLS_LIST, RPC_TOOLS_CHANGED, "tools" },
    [LIST_PROMPTS] = { RPC_PROMPTS_LIST, RPC_PROMPTS_CHANGED, "prompts" },
    [LIST_RESOURCES] = { RPC_RESOURCES_LIST, RPC_RESOURCES_CHANGED, "resources" },
    [LIST_TEMPLATES] = { RPC_TEMPLATES_LIST, RPC_RESOURCES_CHANGED, "resourceTemplates" },
};

struct waiter {
    struct hub_server *server;
    enum list_kind kind;
    char only[ALIAS_MAX + 1]; /* "" for all */
    lists_resume_fn *resume;
    uint64_t began_ms;
    struct rpc_message request;
    TAILQ_ENTRY(waiter) link;
    char text[];
};

static struct listing *listing_of(const struct hub_server *server, struct member *member,
                                  enum list_kind kind)
{
    struct member_session *session = member_session_find(member, server) ?: member->lister;

    return session ? &session->listings[kind] : NULL;
}

/* The lister's stands in for a list that a session has never had. */
static struct listing *or_listers(struct listing *listing)
{
    struct member_session *lister = listing->session->member->lister;

    return listing->items.len == 0 && lister ? &lister->listings[listing->kind] : listing;
}

static struct span items_of(struct listing *listing)
{
    return span_of_buf(&or_listers(listing)->items);
}

struct span lists_items(const struct hub_server *server, struct member *member, enum list_kind kind)
{
    struct listing *listing = listing_of(server, member, kind);

    return listing ? items_of(listing) : NO_SPAN;
}

static void end_fetch(struct listing *listing)
{
    listing->query = NULL;
    listing->awaited = false;
    buf_done(&listing->pages);
    strv_done(&listing->cursors);
    map_done(&listing->names);
    event_active(listing->session->hub->review, EV_TIMEOUT, 0);
}

static void drop_items(struct listing *listing)
{
    buf_done(&listing->items);
    buf_done(&listing->source);
    buf_done(&listing->shown);
}

void listing_done(struct listing *listing)
{
    end_fetch(listing);
    drop_items(listing);
}

static void keep_pages(struct listing *listing, struct span last_result)
{
    struct span before = items_of(listing);

    buf_add_char(&listing->pages, ']');
    struct span now = span_of_buf(&listing->pages);
    if (!now.data)
        return;
    if (listing->awaited && !scan_same(before.data ? before : SPAN_LITERAL("[]"), now))
        hub_servers_announce(listing->session->hub, listing->session->member, listing->kind);
    drop_items(listing);
    if (listing->cursors.len == 0 && last_result.len <= LIST_MAX_BYTES)
        emit_span(&listing->source, last_result);
    listing->items = listing->pages;
    listing->pages = (struct buf){ 0 };
}

static bool is_absent_or(struct span value, enum scan_kind kind)
{
    return !value.data || scan_kind(value) == kind;
}

static bool is_sound_schema(struct span schema)
{
    return !schema.data || (scan_string_is(scan_get(schema, "type"), "object") &&
                            is_absent_or(scan_get(schema, "properties"), SCAN_OBJECT) &&
                            is_absent_or(scan_get(schema, "required"), SCAN_ARRAY));
}

/* A client refuses a whole list for one bad item, and with it the other members'. */
static bool is_sound(struct span item, enum list_kind kind)
{
    enum {
        NAME,
        URI,
        TEMPLATE,
        TITLE,
        DESCRIPTION,
        MIME_TYPE,
        ICONS,
        ARGUMENTS,
        ANNOTATIONS,
        META,
        INPUT,
        OUTPUT,
        COUNT
    };
    static const char *const keys[COUNT] = {
        "name",  "uri",       "uriTemplate", "title", "description", "mimeType",
        "icons", "arguments", "annotations", "_meta", "inputSchema", "outputSchema",
    };
    struct span values[COUNT];

    if (scan_kind(item) != SCAN_OBJECT || scan_pick(item, keys, COUNT, values) < 0)
        return false;
    if (kind != LIST_PROMPTS)
        values[ARGUMENTS] = NO_SPAN;
    for (size_t i = 0; i < COUNT; i++)
        if (!is_absent_or(values[i], i < ICONS         ? SCAN_STRING
                                     : i < ANNOTATIONS ? SCAN_ARRAY
                                                       : SCAN_OBJECT))
            return false;
    size_t needed = kind == LIST_TOOLS       ? INPUT
                    : kind == LIST_RESOURCES ? URI
                    : kind == LIST_TEMPLATES ? TEMPLATE
                                             : NAME;
    return values[NAME].data && values[needed].data && is_sound_schema(values[INPUT]) &&
           is_sound_schema(values[OUTPUT]);
}

/* Model APIs refuse a request that has two tools of one name. */
static bool is_first_of_name(struct listing *listing, struct span item)
{
    if (listing->kind != LIST_TOOLS)
        return true;

    AUTO_FREE char *name = scan_string_dup(scan_get(item, "name"));
    return name && !map_get(&listing->names, name) && map_put(&listing->names, name, listing) == 0;
}

/* Returns whether there is room for more. */
static bool add_page(struct listing *listing, struct span result)
{
    struct scan_cursor cursor = scan_enter(scan_get(result, list_words[listing->kind].items));

    for (struct span item; scan_next(&cursor, NULL, &item);) {
        if (listing->pages.len + item.len > LIST_MAX_BYTES)
            return false;
        if (!is_sound(item, listing->kind) || !is_first_of_name(listing, item))
            continue;
        emit_comma(&listing->pages);
        emit_span(&listing->pages, item);
    }
    return listing->cursors.len + 1 < PAGES_MAX;
}

static void on_page(struct query *query, const struct rpc_message *response);

static void ask_for_page(struct listing *listing, struct span cursor)
{
    struct member_session *session = listing->session;
    const char *method = rpc_method_name(list_words[listing->kind].method);
    AUTO_BUF struct buf params = { 0 };

    buf_add_char(&params, '{');
    emit_member(&params, "cursor", cursor);
    emit_close(&params);
    listing->query = listing->stage == FETCH_LAST_TOOLS
                         ? member_session_ask_worker(session, method, span_of_buf(&params))
                         : member_session_ask(session, method, span_of_buf(&params),
                                              listing->stage == FETCH_QUIETLY);
    if (!listing->query) {
        end_fetch(listing);
        return;
    }
    listing->query->as_lister = !session->server || listing->stage == FETCH_LAST_TOOLS;
    listing->query->done = on_page;
    listing->query->arg = listing;
    listing->query->deadline_ms = clock_now_ms() + 2 * session->hub->settings.startup_timeout_ms;
}

static void ask_for_first_page(struct listing *listing, enum fetch_stage stage)
{
    listing->stage = stage;
    strv_done(&listing->cursors);
    map_done(&listing->names);
    buf_reset(&listing->pages);
    buf_add_char(&listing->pages, '[');
    ask_for_page(listing, NO_SPAN);
}

static bool is_unchanged(const struct listing *listing, struct span result)
{
    return listing->cursors.len == 0 && result.data && result.len == listing->source.len &&
           memcmp(result.data, listing->source.data, result.len) == 0;
}

static bool has_next_stage(struct listing *listing, const struct query *query,
                           const struct rpc_message *response)
{
    bool unknown = !items_of(listing).data;

    if (listing->stage == FETCH_QUIETLY)
        return listing->kind == LIST_TOOLS && query->status == 412 &&
               (unknown || !listing->session->server);
    return listing->stage == FETCH_LAST_TOOLS && unknown && !(response && response->result.data);
}

static void on_page(struct query *query, const struct rpc_message *response)
{
    struct listing *listing = query->arg;

    if (has_next_stage(listing, query, response)) {
        ask_for_first_page(listing, listing->stage + 1);
        return;
    }
    bool unoffered = response && rpc_error_code(response) == RPC_METHOD_NOT_FOUND;
    if (!unoffered &&
        (!response || response->error.data || is_unchanged(listing, response->result))) {
        end_fetch(listing);
        return;
    }

    struct span cursor = scan_get(response->result, "nextCursor");
    AUTO_FREE char *text = cursor.len <= CURSOR_MAX_BYTES ? scan_string_dup(cursor) : NULL;
    bool loops = text && strv_contains(&listing->cursors, text);
    if (!loops && add_page(listing, response->result) && !str_empty(text) &&
        strv_push(&listing->cursors, take_ptr(text)) == 0) {
        ask_for_page(listing, cursor);
        return;
    }
    keep_pages(listing, response->result);
    end_fetch(listing);
}

static void refresh(struct hub_server *server, struct member *member, enum list_kind kind)
{
    struct hub *hub = server->hub;
    struct member_session *session =
        member_session_find(member, server) ?: member_session_get(hub, member, NULL);

    if (!session || session->listings[kind].query)
        return;
    struct listing *listing = &session->listings[kind];
    listing->patience_ms =
        clock_now_ms() + (items_of(listing).data ? PATIENCE_MS : hub->settings.health_timeout_ms);
    ask_for_first_page(listing, FETCH_QUIETLY);
}

static bool concerns(const struct waiter *waiter, const struct member *member)
{
    return waiter->only[0] ? streq(waiter->only, member->alias)
                           : view_has(waiter->server->view, member);
}

void lists_await(struct hub_server *server, const struct rpc_message *request, enum list_kind kind,
                 struct member *only, lists_resume_fn *resume)
{
    struct hub *hub = server->hub;
    struct span text = request->text;
    AUTO_FREE struct waiter *waiter = malloc(sizeof *waiter + text.len);
    const char *problem;

    if (waiter)
        *waiter = (struct waiter){ server, kind, .resume = resume, .began_ms = clock_now_ms() };
    if (!waiter || rpc_parse((struct span){ memcpy(waiter->text, text.data, text.len), text.len },
                             &waiter->request, &problem) < 0) {
        hub_server_refuse(server, request->id, RPC_INTERNAL_ERROR, "the hub is out of memory");
        return;
    }
    str_copy(waiter->only, sizeof waiter->only, only ? only->alias : "");
    for (size_t i = 0; i < hub->member_count; i++)
        if (concerns(waiter, hub->members[i]))
            refresh(server, hub->members[i], kind);
    TAILQ_INSERT_TAIL(&hub->waiters, waiter, link);
    waiter = NULL;
    event_active(hub->review, EV_TIMEOUT, 0);
}

void lists_cancel(struct hub_server *server, struct span id)
{
    struct waiter *waiter, *next;

    TAILQ_FOREACH_SAFE(waiter, &server->hub->waiters, link, next) {
        if (waiter->server == server && (!id.data || scan_same(id, waiter->request.id))) {
            TAILQ_REMOVE(&server->hub->waiters, waiter, link);
            free(waiter);
        }
    }
}

/* When it is to stop waiting for the fetches that are under way. With `leaving`, marks them. */
static uint64_t find_deadline(const struct hub *hub, const struct waiter *waiter, bool leaving)
{
    uint64_t deadline_ms = 0;

    for (size_t i = 0; i < hub->member_count; i++) {
        struct listing *listing = listing_of(waiter->server, hub->members[i], waiter->kind);

        if (!listing || !listing->query || !concerns(waiter, hub->members[i]))
            continue;
        deadline_ms = MAX(deadline_ms, listing->patience_ms);
        listing->awaited |= leaving;
    }
    return MIN(deadline_ms, waiter->began_ms + hub->settings.health_timeout_ms);
}

void lists_review(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct hub *hub = arg;
    uint64_t now_ms = clock_now_ms(), next_ms = UINT64_MAX;
    struct waiter *waiter, *next;

    TAILQ_FOREACH_SAFE(waiter, &hub->waiters, link, next) {
        uint64_t deadline_ms = find_deadline(hub, waiter, false);

        if (deadline_ms > now_ms) {
            next_ms = MIN(next_ms, deadline_ms);
            continue;
        }
        find_deadline(hub, waiter, true);
        TAILQ_REMOVE(&hub->waiters, waiter, link);
        waiter->resume(waiter->server, &waiter->request);
        free(waiter);
    }
    if (next_ms != UINT64_MAX && evtimer_add(hub->review, TIMEVAL_MS(next_ms - now_ms)) < 0)
        hub_fail(hub);
}

static enum list_kind kind_of(const struct rpc_message *request)
{
    enum list_kind kind = LIST_TOOLS;

    while (kind + 1 < LIST_KINDS && list_words[kind].method != request->method)
        kind++;
    return kind;
}

/* The items under the names of /mcp, with commas between them. */
static struct span show(struct listing *listing)
{
    const char *alias = listing->session->member->alias;
    struct scan_cursor cursor = scan_enter(span_of_buf(&listing->items));
    struct buf *shown = &listing->shown;

    if (shown->len > 0 && !shown->failed && streq(listing->shown_alias, alias))
        return span_of_buf(shown);
    buf_reset(shown);
    for (struct span item; scan_next(&cursor, NULL, &item);) {
        emit_comma(shown);
        (listing->kind <= LIST_PROMPTS ? shown_definition_emit : shown_uris_emit)(shown, alias,
                                                                                  item);
    }
    str_copy(listing->shown_alias, sizeof listing->shown_alias, alias);
    return span_of_buf(shown);
}

/* A cursor is the alias with which its page begins. */
static void answer(struct hub_server *server, const struct rpc_message *request)
{
    const struct hub *hub = server->hub;
    enum list_kind kind = kind_of(request);
    AUTO_FREE char *first = scan_string_dup(scan_get(request->params, "cursor"));
    AUTO_BUF struct buf out = { 0 };
    size_t i;

    emit_open_message(&out, request->id, NULL);
    buf_addf(&out, ",\"result\":{\"%s\":[", list_words[kind].items);
    for (i = 0; i < hub->member_count && out.len < LIST_MAX_BYTES; i++) {
        struct member *member = hub->members[i];

        if (!view_has(server->view, member) || strcmp(member->alias, first ?: "") < 0)
            continue;
        struct listing *listing = listing_of(server, member, kind);
        struct span shown = listing ? show(or_listers(listing)) : NO_SPAN;
        if (shown.data)
            emit_comma(&out);
        emit_span(&out, shown);
    }
    buf_add_char(&out, ']');
    if (i < hub->member_count)
        buf_addf(&out, ",\"nextCursor\":\"%s\"", hub->members[i]->alias);
    buf_add_str(&out, "}}");
    server->listed = true;
    hub_server_send(server, &out);
}

void lists_serve(struct hub_server *server, const struct rpc_message *request)
{
    if (scan_kind(scan_get(request->params, "cursor")) == SCAN_STRING)
        answer(server, request);
    else
        lists_await(server, request, kind_of(request), NULL, answer);
}
