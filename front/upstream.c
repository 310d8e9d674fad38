/* Relays requests to a backend, and its responses to their clients.
 *
 * A request is read only as fast as its backend's trunk takes it, and a trunk is read and written
 * once in a turn of the loop. So each workspace gets a bounded share of a turn, however many
 * connections it has.
 *
 * A worker may have been taken over, and a connection may carry other tenants' requests next. So a
 * worker chooses no framing, no header that would hold for our whole origin, and no more memory
 * here than its windows. One that tries loses its trunk. Once its response looks whole to the
 * client, it has no more say over the connection. */
#include "front/state.h"

#include "base/fd.h"
#include "base/log.h"
#include "front/forward.h"

enum {
    /* A request this small may pass those that wait for room, until the trunk holds the second. */
    SMALL_BODY_BYTES = 4 * 1024,
    QUEUED_MAX_BYTES = 4 * TRUNK_CONGESTED_BYTES,
    ASK_AGAIN_MS = 200,
};

void upstream_init(struct upstream *upstream, struct front *front, struct tenant *tenant)
{
    *upstream = (struct upstream){
        .front = front,
        .tenant = tenant,
        .waiting = TAILQ_HEAD_INITIALIZER(upstream->waiting),
    };
}

void upstream_ask(struct upstream *upstream)
{
    struct trunk *manager = upstream->front->manager.trunk;
    uint64_t now_ms = clock_now_ms();

    if (!upstream->tenant || upstream->trunk || !manager || trunk_is_congested(manager) ||
        now_ms < upstream->asked_ms + ASK_AGAIN_MS)
        return;
    struct msg *m = trunk_begin(manager, FRONT_WANT);
    msg_put_str(m, upstream->tenant->id);
    msg_put_u32(m, upstream->broken);
    trunk_end(manager);
    upstream->broken = false;
    upstream->asked_ms = now_ms;
}

void upstream_assign(struct connection *c, struct upstream *upstream)
{
    c->progress.upstream = upstream;
    tenant_hold(upstream->tenant);
}

static void stop_waiting(struct connection *c)
{
    struct progress *progress = &c->progress;

    if (!progress->waiting_since_ms)
        return;
    TAILQ_REMOVE(&progress->upstream->waiting, c, waiting_link);
    if (c->phase == PHASE_BODY)
        c->read_deadline_ms += clock_now_ms() - progress->waiting_since_ms;
    progress->waiting_since_ms = 0;
}

/* The backend is done with the request, or knows that we are. */
static void forget(struct connection *c)
{
    struct progress *progress = &c->progress;

    stop_waiting(c);
    if (progress->number)
        progress->upstream->open.items[mux_index(progress->number)] = NULL;
    progress->number = 0;
    tenant_release(take_ptr(progress->upstream)->tenant);
}

static struct msg *begin(const struct connection *c, enum mux_type type)
{
    struct msg *m = trunk_begin(c->progress.upstream->trunk, type);

    msg_put_u64(m, c->progress.number);
    return m;
}

void upstream_cancel(struct connection *c)
{
    if (!c->progress.upstream)
        return;
    if (c->progress.number) {
        begin(c, MUX_CANCEL);
        trunk_end(c->progress.upstream->trunk);
    }
    forget(c);
}

/* Whether the client can tell, without the backend's MUX_END, that the response is over. */
static bool looks_whole(const struct progress *progress)
{
    return progress->responding && (progress->length_left == 0 || progress->head_only);
}

/* The backend will send no more of a response. */
static void cut_off(struct connection *c)
{
    if (looks_whole(&c->progress))
        reply_end(c);
    else
        connection_dispose(c);
}

void upstream_tell_half_close(struct connection *c)
{
    if (c->progress.waiting_since_ms || !c->progress.number || !c->progress.upstream->tenant)
        return;
    begin(c, MUX_HALF_CLOSE);
    trunk_end(c->progress.upstream->trunk);
}

void upstream_credit(struct connection *c)
{
    struct progress *progress = &c->progress;

    if (progress->number && looks_whole(progress)) {
        reply_end(c);
        return;
    }
    if (!progress->number || progress->credit_owed < MUX_WINDOW_BYTES / 2)
        return;
    msg_put_u32(begin(c, MUX_CREDIT), (uint32_t)progress->credit_owed);
    trunk_end(progress->upstream->trunk);
    progress->credit_owed = 0;
}

static bool take_number(struct connection *c)
{
    struct upstream *upstream = c->progress.upstream;
    size_t len = upstream->open.len, tried = 0;

    while (tried < len && upstream->open.items[upstream->next_index % len]) {
        upstream->next_index++;
        tried++;
    }
    upstream->serial = upstream->serial + 1 ?: 1;
    uint64_t number =
        (uint64_t)upstream->serial << 32 | (tried < len ? upstream->next_index % len : len);
    if (mux_table_put(&upstream->open, number, c) < 0)
        return false;
    c->progress.number = number;
    /* Not earlier, since a worker may come before the settings do. It has nothing to say yet. */
    if (upstream->tenant) {
        upstream->config.max_message_bytes =
            mux_max_message_bytes(upstream->front->settings.header_bytes);
        upstream->config.max_queued_bytes =
            4 * QUEUED_MAX_BYTES + upstream->config.max_message_bytes;
    }
    return true;
}

/* A stranger's body is dropped, so nothing waits for it. */
static bool is_whole(const struct connection *c)
{
    return c->progress.received || c->request.caller.access == API_PUBLIC;
}

static void send_request(struct connection *c)
{
    struct progress *progress = &c->progress;
    bool first = !progress->number;

    stop_waiting(c);
    if (first && !take_number(c)) {
        reply_error(c, 503, "out_of_memory", "there is no memory for the request");
        return;
    }
    hubs_attend(progress->upstream);
    struct msg *m = begin(c, first ? MUX_REQUEST : MUX_BODY);
    if (first)
        mux_put_request(m, &c->request, admit_hides);
    msg_put_bytes(m, c->body.data, c->body.len);
    msg_put_u32(m, is_whole(c));
    trunk_end(progress->upstream->trunk);

    if (progress->upstream->tenant)
        buf_recycle(&c->body);
    else
        buf_wipe(&c->body);
    if (!progress->received)
        duplex_resume(&c->duplex);
    else if (c->duplex.ended)
        upstream_tell_half_close(c);
}

static bool is_open_to(const struct upstream *upstream, const struct connection *c)
{
    return upstream->trunk && (!upstream->draining || c->progress.number);
}

void upstream_feed(struct connection *c)
{
    struct upstream *upstream = c->progress.upstream;
    bool small = is_whole(c) && c->body.len <= SMALL_BODY_BYTES;

    if (c->progress.number && c->request.caller.access == API_PUBLIC)
        return;
    if (is_open_to(upstream, c) &&
        trunk_queued(upstream->trunk) < (small ? QUEUED_MAX_BYTES : TRUNK_CONGESTED_BYTES) &&
        (small || upstream->draining || TAILQ_EMPTY(&upstream->waiting))) {
        send_request(c);
        return;
    }
    duplex_pause(&c->duplex);
    c->progress.waiting_since_ms = clock_now_ms();
    TAILQ_INSERT_TAIL(&upstream->waiting, c, waiting_link);
    upstream_ask(upstream);
}

static void feed_waiting(void *arg)
{
    struct upstream *upstream = arg;
    struct connection *c, *next;

    TAILQ_FOREACH_SAFE(c, &upstream->waiting, waiting_link, next) {
        if (trunk_is_congested(upstream->trunk))
            break;
        if (is_open_to(upstream, c))
            send_request(c);
    }
}

static bool has_prefix(const struct http_field *field, const char *prefix)
{
    return strncasecmp(field->name, prefix, strlen(prefix)) == 0;
}

/* Whether a worker may set that header. */
static bool is_workers(const struct connection *c, const struct http_field *field)
{
    /* All tenants share our origin, so none may read or set a browser's state for it. */
    static const char *const ours[] = {
        "accept-ch",       "alt-svc",
        "clear-site-data", "nel",
        "report-to",       "service-worker-allowed",
        "set-cookie",      "strict-transport-security",
    };

    for (size_t i = 0; i < ARRAY_LEN(ours); i++)
        if (http_field_is(field, ours[i]))
            return false;
    /* The client would take its refresh token to whichever provider that names. */
    if (c->front->settings.sign_in.issuer && c->progress.owns_authorization &&
        http_field_is(field, "www-authenticate"))
        return false;
    /* The second would steer an nginx in front of us. */
    return !has_prefix(field, "access-control-") && !has_prefix(field, "x-accel-") &&
           !has_prefix(field, FORWARD_HEADER_PREFIX);
}

/* Stricter than for a request, since a browser guesses the type if the value is malformed. */
static bool has_type(const char *value, const char *type)
{
    if (!http_media_type_is(value, type) || strchr(value, ','))
        return false;
    value += strlen(type);
    return strchr(";", value[strspn(value, " \t")]);
}

static bool take_head(struct connection *c, struct msg *m)
{
    uint32_t status = msg_get_u32(m);
    uint64_t length = msg_get_u64(m);
    const char *type = msg_get_str(m);
    size_t len;
    const char *at = msg_get_bytes(m, &len), *end = at + len;

    if (msg_end(m) < 0 || status < 200 || status > 599 || (c && c->progress.responding))
        return false;
    if (!c)
        return true;

    bool from_worker = c->progress.upstream->tenant;
    size_t own_len = c->reply_fields.len;
    for (struct http_field field; mux_next_field(&at, end, &field);)
        if (!http_field_frames(&field) && (!from_worker || is_workers(c, &field)) &&
            !fleet_mark_session(c, &field))
            reply_add_header(c, field.name, field.value);
    if (at != end) {
        c->reply_fields.len = own_len;
        return false;
    }

    /* The token says whose instance a name means, and a server may call its answer public. */
    if (from_worker && c->request.method != HTTP_METHOD_POST)
        reply_add_header(c, "Vary", "Authorization, " TOKEN_HEADER ", " AGENTAREA_TOKEN_HEADER);
    c->progress.events = has_type(type, "text/event-stream");
    if (c->progress.events) {
        reply_add_header(c, "X-Accel-Buffering", "no");
    } else if (from_worker && length > 0 && !has_type(type, "application/json")) {
        /* A tenant's page must not run with the rights of the origin that the API is on. */
        reply_add_header(c, "Content-Security-Policy", "sandbox");
        reply_add_header(c, "X-Content-Type-Options", "nosniff");
    }
    c->progress.length_left = length;
    reply_begin(c, (int)status, type, length);
    return true;
}

static bool take_data(struct connection *c, struct msg *m)
{
    size_t len;
    const void *data = msg_get_bytes(m, &len);

    if (msg_end(m) < 0 || !c)
        return msg_end(m) == 0;

    struct progress *progress = &c->progress;
    if (!progress->responding || len > progress->length_left ||
        len > MUX_WINDOW_BYTES - progress->credit_owed)
        return false;
    if (progress->length_left != MUX_LENGTH_UNKNOWN)
        progress->length_left -= len;
    progress->credit_owed += len;
    reply_write(c, data, len);
    if (duplex_queued(&c->duplex) == 0)
        upstream_credit(c);
    return true;
}

static bool take_end(struct connection *c)
{
    const struct progress *progress = &c->progress;

    if (!progress->responding || (progress->length_left != 0 && !progress->head_only &&
                                  progress->length_left != MUX_LENGTH_UNKNOWN))
        return false;
    forget(c);
    reply_end(c);
    return true;
}

static bool take_upgrade(struct upstream *upstream, struct connection *c, struct msg *m)
{
    const char *protocol = msg_get_str(m);
    AUTO_CLOSE int fd = msg_get_fd(m);

    if (msg_end(m) < 0 || upstream->tenant || (c && c->progress.responding))
        return false;
    if (c) {
        forget(c);
        tunnel_begin(c, protocol, take_fd(&fd));
    }
    return true;
}

bool upstream_receive(void *arg, struct msg *m)
{
    struct upstream *upstream = arg;

    if (m->type == MUX_DRAIN || m->type == MUX_OPEN) {
        upstream->draining = m->type == MUX_DRAIN;
        if (upstream->draining)
            trunk_signal(upstream->trunk, MUX_DRAINED);
        else
            feed_waiting(upstream);
        return true;
    }

    uint64_t number = msg_get_u64(m);
    struct connection *c = mux_table_get(&upstream->open, number);
    if (c && c->progress.number != number)
        c = NULL;

    switch (m->type) {
    case MUX_RESPONSE:
        return take_head(c, m);
    case MUX_DATA:
        return take_data(c, m);
    case MUX_END:
        return msg_end(m) == 0 && (!c || take_end(c));
    case MUX_ABORT:
        if (c) {
            forget(c);
            cut_off(c);
        }
        return msg_end(m) == 0;
    case MUX_UPGRADE:
        return take_upgrade(upstream, c, m);
    default:
        return false;
    }
}

void upstream_part(struct upstream *upstream)
{
    if (!upstream->trunk)
        return;
    for (size_t i = 0; i < upstream->open.len; i++) {
        struct connection *c = upstream->open.items[i];
        if (!c)
            continue;
        forget(c);
        if (upstream->tenant && !c->progress.responding)
            reply_error(c, 502, "bad_gateway",
                        "the workspace's worker ended before it had answered, perhaps for want of "
                        "memory; the call may or may not have run");
        else
            cut_off(c);
    }
    mux_table_done(&upstream->open);
    trunk_free(take_ptr(upstream->trunk));
    upstream->draining = false;
    upstream->asked_ms = 0;
    tenant_release(upstream->tenant);
}

static void on_ended(void *arg, int result)
{
    struct upstream *upstream = arg;
    struct tenant *tenant = tenant_hold(upstream->tenant);

    if (result < 0)
        log_write(LOG_LEVEL_ERROR, tenant ? tenant->id : NULL, NULL, "dropped the trunk to %s: %s",
                  tenant ? "its worker" : "the manager", strerror(-result));
    upstream_part(upstream);
    upstream->broken = result < 0;
    if (upstream->broken || !TAILQ_EMPTY(&upstream->waiting))
        upstream_ask(upstream);
    tenant_release(tenant);
}

int upstream_join(struct upstream *upstream, int fd, bool (*receive)(void *, struct msg *))
{
    bool worker = upstream->tenant;

    trunk_drain(upstream->trunk); /* its predecessor's last answers */
    upstream_part(upstream);
    upstream->config = (struct trunk_config){
        .receive = receive,
        .ended = on_ended,
        .drained = feed_waiting,
        .max_message_bytes = worker ? 0 : 64 * MIB, /* until take_number() */
        .max_queued_bytes = worker ? 4 * QUEUED_MAX_BYTES : 64 * MIB,
        .takes_fds = !worker,
        .wipes = !worker,
    };
    if (!(upstream->trunk = trunk_new(upstream->front->base, fd, &upstream->config, upstream)))
        return -ENOMEM;
    tenant_hold(upstream->tenant);
    upstream->broken = false;
    feed_waiting(upstream);
    return 0;
}
