/* Connecting a person's account at a remote server (lifecycle/account.h).
 *
 * Nothing is kept between the two steps. The first returns a sealed *voucher*, which names the
 * person, the instance and its terms, and holds the state and the grant so far. The second needs
 * that voucher and that person, so a link from the authorization server does nothing in anyone
 * else's browser. */
#include "base/clock.h"
#include "base/random.h"
#include "base/str.h"
#include "http/url.h"
#include "manager/core/manager.h"
#include "manager/instance/copy.h"
#include "manager/lifecycle/account.h"
#include "manager/lifecycle/errand.h"
#include "manager/routes/internal.h"
#include "manager/tenant/secrets.h"

#define VOUCHER_KIND "connect1"

enum {
    STATE_DIGITS = 32,
    VOUCHER_LIFE_MS = 15 * 60 * 1000,
    CODE_MAX_BYTES = 8192,
};

/* A request that waits for an errand, which fails before its instance goes. */
struct step {
    struct api_request *req;
    struct instance *parent;
    struct errand *errand;
    char terms[INSTANCE_TERMS_SIZE], state[STATE_DIGITS + 1];
};

static void reply_failure(struct api_request *req, const struct error *err)
{
    if (err->code == EPROTO || err->code == EKEYREVOKED)
        api_reply_error(req, 502, "connect_failed", "%s", err->text);
    else
        api_reply_failure(req, "connect_failed", err);
}

static int check_terms(const struct api_request *req, const struct instance *parent,
                       const char *terms, struct error *err)
{
    if (!*parent->terms || !streq(terms, parent->terms) || !me_may_call(req, parent, NULL))
        return error_say(err, EBUSY, "the server has changed meanwhile; connect again");
    return 0;
}

/* Each instance has its own, so that no remote can collect a code that was meant for another, or
 * for the console's sign-in, by naming that one's client. */
static bool add_redirect(const struct instance *parent, cJSON *order)
{
    AUTO_BUF struct buf url = { 0 };

    buf_addf(&url, "%s/console/callback/", parent->manager->settings.public_url);
    url_encode(&url, parent->id);
    return !url.failed && json_add_str(order, "redirect_uri", buf_str(&url));
}

static void on_abandoned(void *userdata)
{
    struct step *step = userdata;

    errand_cancel(step->errand);
    http_abort(step->req->http);
    free(step);
}

/* `state` may be "". */
static int start_step(struct api_request *req, struct instance *parent, cJSON *order,
                      const char *state, errand_done_fn *done, struct error *err)
{
    AUTO_FREE struct step *step = calloc(1, sizeof *step);

    if (!step || !add_redirect(parent, order))
        return error_oom(err);
    *step = (struct step){ req, parent };
    str_copy(step->terms, sizeof step->terms, parent->terms);
    str_copy(step->state, sizeof step->state, state);
    if (errand_start(parent, req->caller.user, order, done, step, &step->errand, err) < 0)
        return error_code(err);
    http_watch(req->http, on_abandoned, NULL, take_ptr(step));
    return 0;
}

/* NULL once it has answered. */
static struct instance *remote_for_request(struct api_request *req)
{
    struct instance *parent = me_parent_for_request(req);

    if (parent && !parent->spec.oauth.url) {
        api_reply_error(req, 404, "connect_failed", "this server has no account to connect");
        return NULL;
    }
    if (parent)
        copy_update_terms(parent);
    return parent;
}

static int make_voucher(const struct step *step, const char *grant, char **ret_voucher,
                        struct error *err)
{
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    const bool ok =
        json_add_str(json, "kind", VOUCHER_KIND) &&
        json_add_str(json, "user", step->req->caller.user) &&
        json_add_str(json, "key", step->parent->key) && json_add_str(json, "terms", step->terms) &&
        json_add_str(json, "state", step->state) && json_add_str(json, "grant", grant) &&
        json_add_u64(json, "expires_ms", clock_wall_ms() + VOUCHER_LIFE_MS);
    AUTO_WIPE char *text = ok ? cJSON_PrintUnformatted(json) : NULL;

    return text ? secrets_seal(step->req->manager, text, ret_voucher, err) : error_oom(err);
}

static void on_begun(void *userdata, const cJSON *result, const struct error *failure)
{
    AUTO_FREE struct step *step = userdata;
    const char *url = json_get_str(result, "url") ?: "", *grant = json_get_str(result, "grant");
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    AUTO_FREE char *voucher = NULL;
    struct error err;

    http_watch(step->req->http, NULL, NULL, NULL);
    if (failure || make_voucher(step, grant, &voucher, &err) < 0)
        reply_failure(step->req, failure ?: &err);
    else if (!grant || !str_after(url, "https://")) /* a browser goes there */
        api_reply_error(step->req, 502, "connect_failed", "the connector names no https page");
    else
        api_reply_json(step->req, 200,
                       json_add_str(json, "url", url) && json_add_str(json, "state", step->state) &&
                               json_add_str(json, "voucher", voucher)
                           ? take_ptr(json)
                           : NULL);
}

void me_handle_begin_account(struct api_request *req)
{
    struct instance *parent = remote_for_request(req);
    AUTO_JSON cJSON *order = cJSON_CreateObject();
    char state[STATE_DIGITS + 1];
    struct error err;

    if (!parent)
        return;
    random_hex(state, STATE_DIGITS);
    if (!json_add_str(order, "url", parent->spec.oauth.url) ||
        !json_add_str(order, "client_id", parent->spec.oauth.client_id) ||
        !json_add_str(order, "issuer", parent->spec.oauth.issuer) ||
        !json_add_str(order, "scope", parent->spec.oauth.scope) ||
        !json_add_str(order, "state", state))
        api_reply_json(req, 500, NULL);
    else if (start_step(req, parent, order, state, on_begun, &err) < 0)
        reply_failure(req, &err);
}

static void on_finished(void *userdata, const cJSON *result, const struct error *failure)
{
    AUTO_FREE struct step *step = userdata;
    struct api_request *req = step->req;
    struct error err;

    http_watch(req->http, NULL, NULL, NULL);
    if (failure || check_terms(req, step->parent, step->terms, &err) < 0) {
        reply_failure(req, failure ?: &err);
        return;
    }
    struct store_batch *batch = store_batch_new();
    me_conclude_change(req, batch,
                       account_connect(step->parent, req->caller.user, result, batch, &err), &err);
}

static int make_order(const struct api_request *req, const struct instance *parent,
                      const cJSON *body, cJSON *order, struct error *err)
{
    const char *sealed = json_get_str(body, "voucher"), *state = json_get_str(body, "state");
    const char *code = json_get_str(body, "code"), *issuer = json_get_str(body, "iss");
    AUTO_WIPE char *text = NULL;
    AUTO_JSON cJSON *voucher = NULL;

    if (!sealed || !state || str_empty(code) ||
        strlen(code) + strlen(issuer ?: "") > CODE_MAX_BYTES)
        return error_say(err, EINVAL,
                         "the body must have the voucher, and the code, state and any iss that the "
                         "authorization server sent back");
    if (secrets_unseal(req->manager, sealed, &text, err) < 0 ||
        api_parse_json(text, strlen(text), 2, &voucher, err) < 0 ||
        !streq(json_get_str(voucher, "kind"), VOUCHER_KIND) ||
        !streq(json_get_str(voucher, "user"), req->caller.user) ||
        !streq(json_get_str(voucher, "key"), parent->key) ||
        !streq(json_get_str(voucher, "state"), state) || !json_get_str(voucher, "grant"))
        return error_say(err, EACCES, "you did not begin this connection here; connect again");
    if (json_get_u64(voucher, "expires_ms", 0) < clock_wall_ms())
        return error_say(err, EACCES, "this connection was begun too long ago; connect again");
    if (check_terms(req, parent, json_get_str(voucher, "terms"), err) < 0)
        return error_code(err);
    if (!json_add_str(order, "grant", json_get_str(voucher, "grant")) ||
        !json_add_str(order, "code", code) || !json_add_str(order, "iss", issuer))
        return error_oom(err);
    return account_add_client_secret(parent, order, err);
}

void me_handle_finish_account(struct api_request *req)
{
    struct instance *parent = remote_for_request(req);
    AUTO_JSON cJSON *body = parent ? api_parse_body(req) : NULL;
    AUTO_JSON cJSON *order = cJSON_CreateObject();
    struct error err;

    if (body && (make_order(req, parent, body, order, &err) < 0 ||
                 start_step(req, parent, order, "", on_finished, &err) < 0))
        reply_failure(req, &err);
}

/* Anyone may ask, and nothing changes: the console's page takes the answer from there. */
void me_handle_callback(struct api_request *req)
{
    AUTO_BUF struct buf url = { 0 };

    buf_addf(&url, "%s/console/#/connect/", req->manager->settings.public_url);
    url_encode(&url, req->params[0]);
    buf_add_char(&url, '/');
    url_encode(&url, req->http->query ?: "");
    if (url.failed || url.len > 2 * CODE_MAX_BYTES) {
        api_reply_error(req, 400, "connect_failed", "the answer is too long");
        return;
    }
    http_add_header(req->http, "Location", buf_str(&url));
    http_add_header(req->http, "Cache-Control", "no-store");
    http_respond(req->http, 303, NULL, "", 0);
}
