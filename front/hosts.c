#include "front/hosts.h"

#include "base/fd.h"
#include "base/loop.h"
#include "base/map.h"
#include "base/str.h"
#include "front/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

enum {
    CONNECT_MS = 2000,
    HEAD_MAX_BYTES = 256 * 1024,
};

struct hosts {
    struct event_base *base;
    hosts_dial_fn *dial;
    void *arg;
    SSL_CTX *tls;
    char name[HOST_NAME_SIZE];
    struct map pools;
    TAILQ_HEAD(, host_call) dialling;
};

static void close_socket(UNUSED void *arg, int fd)
{
    close(fd);
}

static struct http_pool *pool_of(struct hosts *hosts, const char *host)
{
    struct http_pool *pool = map_get(&hosts->pools, host);

    if (!pool && (pool = http_pool_new(hosts->base, HEAD_MAX_BYTES, close_socket, NULL)) &&
        map_put(&hosts->pools, host, pool) < 0)
        http_pool_free(take_ptr(pool));
    return pool;
}

void host_call_cancel(struct host_call *call)
{
    if (call->dialling)
        TAILQ_REMOVE(&call->hosts->dialling, call, link);
    call->dialling = false;
    event_drop(&call->wait);
    if (call->session)
        close(SSL_get_fd(call->session));
    SSL_free(take_ptr(call->session));
    http_client_cancel(take_ptr(call->client));
}

static void give_up(struct host_call *call, const char *trouble)
{
    host_call_cancel(call);
    call->trouble = trouble;
    call->hooks->on_done(call, -ENOTCONN);
}

static void on_head(void *call, const struct http_response *response)
{
    ((struct host_call *)call)->hooks->on_head(call, response);
}

static void on_body(void *call, const char *data, size_t len)
{
    ((struct host_call *)call)->hooks->on_body(call, data, len);
}

static void on_done(void *arg, int result)
{
    struct host_call *call = arg;

    call->client = NULL;
    call->hooks->on_done(call, result);
}

static void on_sent(void *call)
{
    ((struct host_call *)call)->hooks->on_sent(call);
}

static void send_request(struct host_call *call)
{
    static const struct http_client_hooks plain = { on_head, on_body, on_done };
    static const struct http_client_hooks upgrading = { on_head, on_body, on_done, on_sent };

    http_client_begin(call->client, call->method, call->hooks->on_sent ? &upgrading : &plain, call);
    http_client_write(call->client, call->head->data, call->head->len);
    http_client_write(call->client, call->body.data, call->body.len);
}

static void on_wait(evutil_socket_t fd, short what, void *arg);

static int await(struct host_call *call, int fd, short what)
{
    uint64_t left_ms = call->deadline_ms - MIN(clock_now_ms(), call->deadline_ms);

    event_drop(&call->wait);
    call->wait = event_new(call->hosts->base, fd, what, on_wait, call);
    return call->wait && event_add(call->wait, TIMEVAL_MS(left_ms)) == 0 ? 0 : -ENOMEM;
}

static void use_session(struct host_call *call, int fd)
{
    struct http_pool *pool = pool_of(call->hosts, call->host);
    SSL *session = pool ? take_ptr(call->session) : NULL;

    event_drop(&call->wait);
    if (!pool || !(call->client = http_pool_add(pool, fd))) {
        SSL_free(session);
        give_up(call, "there is no memory");
        return;
    }
    tls_attach(session, http_client_duplex(call->client));
    send_request(call);
}

static void on_wait(evutil_socket_t fd, short what, void *arg)
{
    struct host_call *call = arg;

    if (what & EV_TIMEOUT) {
        give_up(call, "it does not answer");
        return;
    }
    int r = SSL_connect(call->session), reason = SSL_get_error(call->session, r);
    long verdict = SSL_get_verify_result(call->session);

    ERR_clear_error();
    if (r == 1)
        use_session(call, fd);
    else if (verdict != X509_V_OK)
        give_up(call, "its certificate is not one that this fleet made for it");
    else if (reason != SSL_ERROR_WANT_READ && reason != SSL_ERROR_WANT_WRITE)
        give_up(call, "it refuses the connection");
    else if (await(call, fd, reason == SSL_ERROR_WANT_READ ? EV_READ : EV_WRITE) < 0)
        give_up(call, "there is no memory");
}

void hosts_take_socket(struct hosts *hosts, const char *host, int given_fd)
{
    AUTO_CLOSE int fd = given_fd;
    struct host_call *call;

    TAILQ_FOREACH(call, &hosts->dialling, link)
        if (streq(call->host, host))
            break;
    if (!call)
        return;
    TAILQ_REMOVE(&hosts->dialling, call, link);
    call->dialling = false;

    SSL *session = fd < 0 ? NULL : SSL_new(hosts->tls);
    struct event *writable = session && SSL_set_fd(session, fd) && SSL_set1_host(session, host)
                                 ? event_new(hosts->base, fd, EV_WRITE, on_wait, call)
                                 : NULL;
    if (!writable || event_add(writable, TIMEVAL_MS(CONNECT_MS)) < 0) {
        event_drop(&writable);
        SSL_free(session);
        event_active(call->wait, EV_TIMEOUT, 0);
        return;
    }
    event_free(call->wait);
    call->wait = writable;
    call->session = session;
    take_fd(&fd);
}

int host_call_begin(struct host_call *call, struct hosts *hosts, const char *host)
{
    struct http_pool *pool = map_get(&hosts->pools, host); /* a client may have made the name up */

    if (call->head->failed)
        return -ENOMEM;
    call->hosts = hosts;
    call->trouble = "it broke the connection off";
    str_copy(call->host, sizeof call->host, host);
    if (pool && (call->client = http_pool_take(pool))) {
        send_request(call);
        return 0;
    }

    call->deadline_ms = clock_now_ms() + CONNECT_MS;
    if (await(call, -1, 0) < 0)
        return -ENOMEM;
    TAILQ_INSERT_TAIL(&hosts->dialling, call, link);
    call->dialling = true;
    hosts->dial(hosts->arg, host);
    return 0;
}

int hosts_set_identity(struct hosts *hosts, const char *identity, struct error *err)
{
    SSL_CTX *tls;

    if (tls_context_new_mutual(identity, &tls, err) < 0)
        return error_code(err);
    tls_context_free(hosts->tls);
    hosts->tls = tls;
    X509_NAME_get_text_by_NID(X509_get_subject_name(SSL_CTX_get0_certificate(tls)), NID_commonName,
                              hosts->name, sizeof hosts->name);
    return 0;
}

SSL_CTX *hosts_tls(const struct hosts *hosts)
{
    return hosts->tls;
}

const char *hosts_own_name(const struct hosts *hosts)
{
    return hosts->name;
}

struct hosts *hosts_new(struct event_base *base, hosts_dial_fn *dial, void *arg)
{
    struct hosts *hosts = malloc(sizeof *hosts);

    if (hosts)
        *hosts =
            (struct hosts){ base, dial, arg, .dialling = TAILQ_HEAD_INITIALIZER(hosts->dialling) };
    return hosts;
}

static void free_pool(UNUSED const char *host, void *pool, UNUSED void *arg)
{
    http_pool_free(pool);
}

void hosts_free(struct hosts *hosts)
{
    if (!hosts)
        return;
    map_each(&hosts->pools, free_pool, NULL);
    map_done(&hosts->pools);
    tls_context_free(hosts->tls);
    free(hosts);
}
