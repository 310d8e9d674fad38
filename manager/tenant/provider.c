#include "manager/tenant/provider.h"

#include "base/json.h"
#include "base/log.h"
#include "base/loop.h"
#include "base/str.h"
#include "http/url.h"
#include "manager/core/manager.h"
#include "manager/core/store.h"
#include "manager/core/thread.h"
#include "manager/core/web.h"
#include "manager/peers/fronts.h"

#include <sys/queue.h>

enum {
    REPLY_MAX_BYTES = 256 * 1024,
    TIMEOUT_MS = 5000,
    REFRESH_MS = 10 * 60 * 1000,
    RETRY_MS = 30000,
    WANTED_EVERY_MS = 5000, /* any stranger can name a key that is not known */
    CLERKS = 8,
    TURN_WITHIN_MS = 20000,
};

/* A request to the token endpoint. Only the provider can tell a stranger's code from a real one, so
 * none is turned away: each waits its turn for as long as its client keeps a connection, and the
 * fronts bound those. Renewals have a queue of their own, and every other turn. */
struct token_request {
    struct thread_job job; /* first, so that the two have one address */
    struct provider *provider;
    bool renewal, waiting;
    uint64_t deadline_ms;
    TAILQ_ENTRY(token_request) link;
    provider_granted_fn *done; /* NULL once it is cancelled */
    void *arg;

    char *url;
    struct buf form;
    cJSON *tokens;
    struct error failure;
};

/* A thread that makes one such request at a time. */
struct clerk {
    struct thread *thread;
    struct web_client client;
};

struct provider {
    struct manager *manager;
    struct thread *thread;
    struct event *timer;
    char *keys;           /* the JWK set that the fronts have */
    cJSON *configuration; /* as it was last fetched, or NULL */
    uint64_t next_wanted_ms;
    bool fetching, failing;
    bool wanted; /* since the fetch began, so what it brings may be too old */
    atomic_bool stopping;

    struct clerk clerks[CLERKS];
    TAILQ_HEAD(, token_request) queues[2]; /* by `renewal` */
    bool renewals_turn;

    /* The thread's, while it is fetching. */
    struct thread_job job;
    struct web_client client;
    struct buf fetched;
    cJSON *fetched_configuration;
    struct error failure;
};

static size_t on_data(char *data, UNUSED size_t size, size_t len, void *arg)
{
    struct buf *body = arg;

    if (body->len + len > REPLY_MAX_BYTES)
        return 0;
    buf_add(body, data, len);
    return body->failed ? 0 : len;
}

/* Leaves the text in `body`. Without a form it is a GET. */
static int fetch_json(struct web_client *client, const char *url, const struct buf *form,
                      struct buf *body, cJSON **ret, struct error *err)
{
    CURL *curl = client->curl;

    if (settings_check_provider_url(url, err) < 0)
        return error_wrap(err, "%.200s", url);
    buf_reset(body);
    if (curl_easy_setopt(curl, CURLOPT_URL, url) ||
        curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_data) ||
        curl_easy_setopt(curl, CURLOPT_WRITEDATA, body) ||
        curl_easy_setopt(curl, CURLOPT_PROXY, str_after(url, "http:") ? "" : NULL) ||
        (form && curl_easy_setopt(curl, CURLOPT_POSTFIELDS, buf_str(form))))
        return error_oom(err);

    CURLcode code = curl_easy_perform(curl);
    if (code != CURLE_OK)
        return error_say(err, EIO, "%.200s: %s", url, web_client_explain(client, code));
    if (json_parse(buf_str(body), body->len, JSON_DEFAULT_DEPTH, ret, err) < 0)
        return error_wrap(err, "%.200s", url);
    return 0;
}

static int fetch_keys(struct provider *provider, struct error *err)
{
    const char *issuer = provider->manager->settings.oidc_issuer;
    AUTO_FREE char *url = str_format("%s%s.well-known/openid-configuration", issuer,
                                     str_ends_with(issuer, "/") ? "" : "/");
    AUTO_JSON cJSON *configuration = NULL;
    AUTO_JSON cJSON *set = NULL;

    if (!url)
        return error_oom(err);
    if (fetch_json(&provider->client, url, NULL, &provider->fetched, &configuration, err) < 0)
        return error_code(err);
    const char *named = json_get_str(configuration, "issuer");
    const char *keys_url = json_get_str(configuration, "jwks_uri");
    if (!streq(named, issuer))
        return error_say(err, EINVAL,
                         "it calls itself \"%.200s\"; BULKHEAD_OIDC_ISSUER must be just that",
                         named ?: "");
    if (!keys_url || (str_after(issuer, "https:") && !str_after(keys_url, "https:")))
        return error_say(err, EINVAL, "%s names no https URL as jwks_uri", url);
    if (fetch_json(&provider->client, keys_url, NULL, &provider->fetched, &set, err) < 0)
        return error_code(err);
    provider->fetched_configuration = take_ptr(configuration);
    return cJSON_IsArray(json_get(set, "keys"))
               ? 0
               : error_say(err, EINVAL, "%.200s is not a JWK set", keys_url);
}

static void run(UNUSED struct thread_job *job, void *arg)
{
    struct provider *provider = arg;
    struct error err;

    provider->failure = fetch_keys(provider, &err) < 0 ? err : (struct error){ 0 };
}

static int use_keys(struct provider *provider, const char *keys, struct error *err)
{
    struct msg m = { .type = FRONT_KEYS };

    if (str_set(&provider->keys, keys) < 0)
        return error_oom(err);
    msg_put_str(&m, keys);
    fronts_put_whole(provider->manager, &m);
    return 0;
}

static int keep_keys(struct provider *provider, const char *keys, struct error *err)
{
    struct manager *manager = provider->manager;

    if (use_keys(provider, keys, err) < 0)
        return error_code(err);
    struct store_batch *batch = store_batch_new();
    store_batch_add(batch, "REPLACE INTO meta VALUES ('provider', ?), ('provider_keys', ?)",
                    STORE_TEXT(manager->settings.oidc_issuer), STORE_TEXT(keys));
    return store_commit(manager->store, batch, NULL, NULL, err);
}

static void on_timer(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct provider *provider = arg;

    if (!provider->fetching)
        provider->fetching = thread_submit(provider->thread, &provider->job) == 0;
}

static void on_wanted(struct manager *manager)
{
    struct provider *provider = manager->provider;

    provider->wanted = provider->fetching;
    if (!provider->fetching && clock_now_ms() >= provider->next_wanted_ms) {
        provider->next_wanted_ms = clock_now_ms() + WANTED_EVERY_MS;
        on_timer(-1, 0, provider);
    }
    if (!provider->fetching)
        fronts_signal(manager, FRONT_KEYS_TRIED);
}

static void finish(UNUSED struct thread_job *job, bool abandoned, void *arg)
{
    struct provider *provider = arg;
    const char *keys = buf_str(&provider->fetched);
    bool failed = provider->failure.code, changed = !failed && !streq(keys, provider->keys);
    struct error err;

    if (provider->fetched_configuration) {
        cJSON_Delete(provider->configuration);
        provider->configuration = take_ptr(provider->fetched_configuration);
    }
    if (abandoned)
        return;
    if (failed && !provider->failing)
        log_warn("fetch the provider's keys: %s; %s", provider->failure.text,
                 provider->keys ? "the known ones still hold" : "nobody can sign in meanwhile");
    else if (!failed && provider->failing)
        log_info("the provider answers again");
    if (changed && keep_keys(provider, keys, &err) < 0)
        log_error("keep the provider's keys: %s", err.text);

    provider->failing = failed;
    provider->fetching = false;
    evtimer_add(provider->timer, TIMEVAL_MS(failed ? RETRY_MS : REFRESH_MS));
    bool again = provider->wanted && !failed && !changed;
    provider->wanted = false;
    if (again)
        on_wanted(provider->manager);
    else
        fronts_signal(provider->manager, FRONT_KEYS_TRIED);
}

static int find_endpoint(struct manager *manager, const char *name, const char **ret_url,
                         struct error *err)
{
    const struct provider *provider = manager->provider;

    if (!manager->settings.oidc_client_id)
        return error_say(err, EACCES, "BULKHEAD_OIDC_CLIENT_ID is not set; sign in with a token");
    if (!provider->configuration) {
        on_wanted(manager);
        return error_say(err, EAGAIN, "the provider has not answered yet; try again in a moment");
    }

    const char *url = json_get_str(provider->configuration, name);
    if (!url || settings_check_provider_url(url, err) < 0 ||
        (str_after(manager->settings.oidc_issuer, "https:") && !str_after(url, "https:")))
        return error_say(err, EINVAL, "the provider names no https URL as its %s", name);
    *ret_url = url;
    return 0;
}

int provider_find_sign_in_page(struct manager *manager, const char **ret_url, struct error *err)
{
    return find_endpoint(manager, "authorization_endpoint", ret_url, err);
}

static void token_request_free(struct token_request *request)
{
    if (request->waiting)
        TAILQ_REMOVE(&request->provider->queues[request->renewal], request, link);
    free(request->url);
    buf_wipe(&request->form);
    cJSON_Delete(request->tokens);
    free(request);
}
DEFINE_CLEANUP(struct token_request *, token_request_free)

static int fetch_tokens(struct clerk *clerk, struct token_request *request, struct error *err)
{
    CLEANUP(buf_wipe) struct buf body = { 0 };
    AUTO_JSON cJSON *reply = NULL;

    if (fetch_json(&clerk->client, request->url, &request->form, &body, &reply, err) < 0)
        return error_wrap(err, "ask the provider");
    if (!json_get_str(reply, "access_token"))
        return error_say(err, EACCES, "the provider refused: %.200s",
                         json_get_str(reply, "error_description") ?: json_get_str(reply, "error") ?: "it sent no token");
    request->tokens = take_ptr(reply);
    return 0;
}

static void run_grant(struct thread_job *job, void *clerk)
{
    struct token_request *request = (struct token_request *)job;
    struct error err;

    if (fetch_tokens(clerk, request, &err) < 0)
        request->failure = err;
}

static void conclude(struct token_request *request)
{
    if (request->done)
        request->done(request->tokens, &request->failure, request->arg);
    token_request_free(request);
}

static void hand_out(struct provider *provider)
{
    for (size_t i = 0; i < CLERKS; i++) {
        struct token_request *request =
            TAILQ_FIRST(&provider->queues[provider->renewals_turn])
                ?: TAILQ_FIRST(&provider->queues[!provider->renewals_turn]);

        if (!request || thread_submit(provider->clerks[i].thread, &request->job) < 0)
            continue;
        TAILQ_REMOVE(&provider->queues[request->renewal], request, link);
        request->waiting = false;
        provider->renewals_turn = !request->renewal;
    }
}

/* Fails the requests whose turn has not come in time, or drops them all while it stops. */
static void prune(struct provider *provider)
{
    struct token_request *request, *next;

    for (size_t i = 0; i < ARRAY_LEN(provider->queues); i++) {
        TAILQ_FOREACH_SAFE(request, &provider->queues[i], link, next) {
            if (provider->stopping)
                request->done = NULL;
            else if (clock_now_ms() < request->deadline_ms)
                break;
            error_say(&request->failure, EAGAIN,
                      "too many sign-ins are under way; try again in a moment");
            conclude(request);
        }
    }
}

static void finish_grant(struct thread_job *job, bool abandoned, UNUSED void *clerk)
{
    struct token_request *request = (struct token_request *)job;
    struct provider *provider = request->provider;

    if (abandoned) {
        token_request_free(request);
        return;
    }
    conclude(request);
    prune(provider);
    hand_out(provider);
}

int provider_grant(struct manager *manager, const struct buf *form, bool renewal,
                   provider_granted_fn *done, void *arg, struct token_request **ret_request,
                   struct error *err)
{
    const struct settings *settings = &manager->settings;
    CLEANUP(token_request_freep) struct token_request *request = NULL;
    const char *url = NULL;

    if (find_endpoint(manager, "token_endpoint", &url, err) < 0)
        return error_code(err);
    if (!(request = malloc(sizeof *request)))
        return error_oom(err);
    *request = (struct token_request){
        .provider = manager->provider,
        .renewal = renewal,
        .deadline_ms = clock_now_ms() + TURN_WITHIN_MS,
        .done = done,
        .arg = arg,
        .url = str_format("%s", url),
    };
    buf_add(&request->form, form->data, form->len);
    if (!settings->oidc_client_secret)
        url_add_parameter(&request->form, "client_id", settings->oidc_client_id);
    if (!request->url || form->failed || request->form.failed)
        return error_oom(err);

    request->waiting = true;
    TAILQ_INSERT_TAIL(&manager->provider->queues[renewal], request, link);
    *ret_request = take_ptr(request);
    hand_out(manager->provider);
    return 0;
}

void *provider_cancel_grant(struct token_request *request)
{
    void *arg = request->arg;

    request->done = NULL;
    if (request->waiting)
        token_request_free(request);
    return arg;
}

static int start_clerk(struct provider *provider, struct clerk *clerk, struct error *err)
{
    const struct settings *settings = &provider->manager->settings;
    const struct thread_config config = { "sign-in", run_grant, finish_grant, clerk,
                                          .max_jobs = 1 };
    CLEANUP(buf_wipe) struct buf login = { 0 };

    url_encode(&login, settings->oidc_client_id);
    buf_add_char(&login, ':');
    url_encode(&login, settings->oidc_client_secret ?: "");
    /* A refusal is read too, since it says why. */
    if (login.failed || !web_client_init(&clerk->client, TIMEOUT_MS, NULL, &provider->stopping) ||
        curl_easy_setopt(clerk->client.curl, CURLOPT_FAILONERROR, 0L) ||
        (settings->oidc_client_secret &&
         curl_easy_setopt(clerk->client.curl, CURLOPT_USERPWD, buf_str(&login))))
        return error_oom(err);
    return thread_new(provider->manager->base, &config, &clerk->thread, err);
}

static int load_row(const struct store_row *row, void *arg, struct error *err)
{
    struct provider *provider = arg;

    if (!streq(store_row_text(row, 0), provider->manager->settings.oidc_issuer))
        return 0;
    return use_keys(provider, store_row_text(row, 1), err);
}

int provider_start(struct manager *manager, struct error *err)
{
    if (!manager->settings.oidc_issuer)
        return 0;

    struct provider *provider = manager->provider = calloc(1, sizeof *provider);
    const struct thread_config config = { "provider", run, finish, provider, .max_jobs = 1 };
    if (!provider || !web_client_init(&provider->client, TIMEOUT_MS, NULL, &provider->stopping) ||
        !(provider->timer = evtimer_new(manager->base, on_timer, provider)))
        return error_oom(err);
    provider->manager = manager;
    if (store_read(manager->store,
                   "SELECT issuer.value, keys.value FROM meta AS issuer, meta AS keys"
                   " WHERE issuer.name = 'provider' AND keys.name = 'provider_keys'",
                   load_row, provider, err) < 0 ||
        thread_new(manager->base, &config, &provider->thread, err) < 0)
        return error_code(err);
    for (size_t i = 0; i < ARRAY_LEN(provider->queues); i++)
        TAILQ_INIT(&provider->queues[i]);
    for (size_t i = 0; manager->settings.oidc_client_id && i < CLERKS; i++)
        if (start_clerk(provider, &provider->clerks[i], err) < 0)
            return error_code(err);
    fronts_on_want_keys(manager, on_wanted);
    on_timer(-1, 0, provider);
    return 0;
}

void provider_stop(struct manager *manager)
{
    struct provider *provider = take_ptr(manager->provider);

    if (!provider)
        return;
    provider->stopping = true;
    thread_free(provider->thread);
    web_client_done(&provider->client);
    prune(provider);
    for (size_t i = 0; i < CLERKS; i++) {
        thread_free(provider->clerks[i].thread);
        web_client_done(&provider->clerks[i].client);
    }
    cJSON_Delete(provider->configuration);
    event_drop(&provider->timer);
    buf_done(&provider->fetched);
    free(provider->keys);
    free(provider);
}
