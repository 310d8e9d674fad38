#include "http/client.h"

#include "base/clock.h"
#include "http/duplex.h"
#include "http/head.h"

#include <event2/event.h>
#include <unistd.h>

/* A POST is never sent twice, so it must not meet a connection that the server is just closing.
 * The most impatient common server does that after two seconds. */
enum {
    IDLE_MS = 1000,
    IDLE_MAX = 256
};

struct http_client {
    struct duplex duplex;
    struct http_pool *pool;
    TAILQ_ENTRY(http_client) link;
    uint64_t idle_since_ms;

    llhttp_t parser;
    struct head head;
    const struct http_client_hooks *hooks; /* NULL while idle */
    void *arg;
    bool bodiless, answered, complete, keep_alive;
};

struct http_pool {
    struct event_base *base;
    size_t max_head_bytes;
    void (*closed)(void *arg, int fd);
    void *arg;
    TAILQ_HEAD(, http_client) idle; /* the most recent comes first */
    size_t idle_count;
    struct event *expiry;
    bool expiry_armed;
};

static bool is_interim(const llhttp_t *parser)
{
    return parser->status_code < 200 && parser->status_code != 101;
}

static bool is_upgraded(const struct http_client *client)
{
    return client->complete && client->parser.status_code == 101;
}

static int on_headers_complete(llhttp_t *parser)
{
    struct http_client *client = CONTAINER_OF(parser, struct http_client, parser);
    const struct http_response response = {
        .status = parser->status_code,
        .headers = head_finish(&client->head),
        .has_length = parser->flags & F_CONTENT_LENGTH,
        .length = parser->content_length,
    };

    if (response.status < 100 || (response.status == 101 && !client->hooks->on_sent) ||
        response.status > 599)
        return -1;
    if (is_interim(parser))
        return 1;

    /* 1 tells the parser that no body follows, whatever the headers say. */
    int verdict = client->bodiless || response.status == 101 || response.status == 204 ||
                  response.status == 304;
    client->hooks->on_head(client->arg, &response);
    return client->duplex.fd < 0 ? -1 : verdict;
}

static int on_body(llhttp_t *parser, const char *data, size_t len)
{
    struct http_client *client = CONTAINER_OF(parser, struct http_client, parser);
    if (len > 0)
        client->hooks->on_body(client->arg, data, len);
    return client->duplex.fd < 0 ? -1 : 0;
}

static int on_message_complete(llhttp_t *parser)
{
    struct http_client *client = CONTAINER_OF(parser, struct http_client, parser);
    client->complete = true;
    client->keep_alive = llhttp_should_keep_alive(parser);
    return HPE_PAUSED;
}

static void await_response(struct http_client *client)
{
    static llhttp_settings_t settings;
    if (!settings.on_body) {
        head_install(&settings);
        settings.on_headers_complete = on_headers_complete;
        settings.on_body = on_body;
        settings.on_message_complete = on_message_complete;
    }

    head_reset(&client->head);
    llhttp_init(&client->parser, HTTP_RESPONSE, &settings);
    client->parser.data = &client->head;
    client->complete = false;
}

static void leave_pool(struct http_client *client)
{
    TAILQ_REMOVE(&client->pool->idle, client, link);
    client->pool->idle_count--;
}

static void drop_idle(struct http_client *client)
{
    leave_pool(client);
    duplex_dispose(&client->duplex);
}

static void arm_expiry(struct http_pool *pool)
{
    if (!pool->expiry_armed)
        pool->expiry_armed = evtimer_add(pool->expiry, TIMEVAL_MS(IDLE_MS / 2)) == 0;
}

static void on_expiry(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct http_pool *pool = arg;
    uint64_t now_ms = clock_now_ms();
    struct http_client *client, *next;

    TAILQ_FOREACH_SAFE(client, &pool->idle, link, next)
        if (now_ms - client->idle_since_ms >= IDLE_MS)
            drop_idle(client);

    pool->expiry_armed = false;
    if (pool->idle_count > 0)
        arm_expiry(pool);
}

static void end_exchange(struct http_client *client, int result)
{
    const struct http_client_hooks *hooks = take_ptr(client->hooks);
    struct http_pool *pool = client->pool;
    struct duplex *duplex = &client->duplex;
    void *arg = client->arg;

    /* Bytes left over on either side would be taken for a part of the next exchange. */
    if (result == 0 && client->keep_alive && !is_upgraded(client) && !duplex->ended &&
        duplex->input_len == 0 && duplex_queued(duplex) == 0 && pool->idle_count < IDLE_MAX) {
        client->idle_since_ms = clock_now_ms();
        TAILQ_INSERT_HEAD(&pool->idle, client, link);
        pool->idle_count++;
        duplex_resume(duplex);
        arm_expiry(pool);
    } else {
        duplex_dispose(duplex);
    }
    hooks->on_done(arg, result);
}

static void on_input(struct duplex *duplex)
{
    struct http_client *client = CONTAINER_OF(duplex, struct http_client, duplex);
    if (!client->hooks) {
        drop_idle(client);
        return;
    }

    size_t used = duplex->input_len;
    if (is_upgraded(client)) {
        duplex_consume(duplex, used);
        client->hooks->on_body(client->arg, duplex->input - used, used);
        return;
    }

    client->answered = true;
    int r = head_parse(&client->parser, duplex->input, duplex->input_len,
                       client->pool->max_head_bytes, &used);
    if (duplex->fd < 0)
        return;
    duplex_consume(duplex, used);

    if (r < 0)
        end_exchange(client, r == -EBADMSG ? r : -EMSGSIZE);
    else if (client->complete && is_interim(&client->parser))
        await_response(client);
    else if (client->complete && !is_upgraded(client))
        end_exchange(client, 0);
}

static void on_sent(struct duplex *duplex, UNUSED bool progress)
{
    const struct http_client *client = CONTAINER_OF(duplex, struct http_client, duplex);

    if (client->hooks && client->hooks->on_sent && duplex_queued(duplex) == 0)
        client->hooks->on_sent(client->arg);
}

static void on_end(struct duplex *duplex, int error)
{
    struct http_client *client = CONTAINER_OF(duplex, struct http_client, duplex);
    if (!client->hooks) {
        drop_idle(client);
        return;
    }

    /* A body of no stated length ends with the connection. */
    if (error == 0 && client->head.complete)
        llhttp_finish(&client->parser);
    end_exchange(client, client->complete ? 0 : client->answered ? -ECONNRESET : -EPIPE);
}

static void release(struct duplex *duplex)
{
    struct http_client *client = CONTAINER_OF(duplex, struct http_client, duplex);
    head_done(&client->head);
    free(client);
}

static void keep_socket(struct duplex *duplex, int fd)
{
    const struct http_pool *pool = CONTAINER_OF(duplex, struct http_client, duplex)->pool;

    pool->closed(pool->arg, fd);
}

struct http_pool *http_pool_new(struct event_base *base, size_t max_head_bytes,
                                void (*closed)(void *arg, int fd), void *arg)
{
    AUTO_FREE struct http_pool *pool = calloc(1, sizeof(*pool));
    if (!pool)
        return NULL;

    pool->base = base;
    pool->max_head_bytes = max_head_bytes;
    pool->closed = closed;
    pool->arg = arg;
    TAILQ_INIT(&pool->idle);
    pool->expiry = evtimer_new(base, on_expiry, pool);
    return pool->expiry ? take_ptr(pool) : NULL;
}

void http_pool_free(struct http_pool *pool)
{
    if (!pool)
        return;

    struct http_client *client, *next;
    TAILQ_FOREACH_SAFE(client, &pool->idle, link, next)
        drop_idle(client);
    event_free(pool->expiry);
    free(pool);
}

struct http_client *http_pool_take(struct http_pool *pool)
{
    struct http_client *client = TAILQ_FIRST(&pool->idle);
    if (client)
        leave_pool(client);
    return client;
}

struct http_client *http_pool_add(struct http_pool *pool, int fd)
{
    static const struct duplex_ops ops = {
        .on_input = on_input,
        .on_sent = on_sent,
        .on_end = on_end,
        .release = release,
        .keep_socket = keep_socket,
    };

    AUTO_FREE struct http_client *client = calloc(1, sizeof(*client));
    if (!client) {
        close(fd);
        return NULL;
    }
    client->pool = pool;
    return duplex_open(&client->duplex, pool->base, fd, &ops) < 0 ? NULL : take_ptr(client);
}

void http_client_begin(struct http_client *client, enum http_method method,
                       const struct http_client_hooks *hooks, void *arg)
{
    client->hooks = hooks;
    client->arg = arg;
    client->bodiless = method == HTTP_METHOD_HEAD;
    client->answered = false;
    await_response(client);
}

void http_client_write(struct http_client *client, const void *data, size_t len)
{
    duplex_write(&client->duplex, data, len);
}

struct duplex *http_client_duplex(struct http_client *client)
{
    return &client->duplex;
}

void http_client_pause(struct http_client *client)
{
    duplex_pause(&client->duplex);
}

void http_client_resume(struct http_client *client)
{
    duplex_resume(&client->duplex);
}

void http_client_cancel(struct http_client *client)
{
    if (!client)
        return;
    /* A request that has not left yet stays unsent. */
    duplex_fail(&client->duplex, ECANCELED);
    duplex_dispose(&client->duplex);
}
