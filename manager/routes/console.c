/* The console's files, and its sign-in. All else that it does goes through the public API.
 *
 * Nothing is kept here for a browser. Its cookie holds a token or the provider's access token,
 * which the fronts judge as they would in a header (front/cookie.h). */
#include "base/base64.h"
#include "base/json.h"
#include "base/random.h"
#include "base/str.h"
#include "console/files.h"
#include "front/cookie.h"
#include "http/url.h"
#include "manager/core/manager.h"
#include "manager/routes/internal.h"
#include "manager/tenant/provider.h"
#include "manager/tenant/token_internal.h"
#include "manager/workers/key.h"
#include "worker/signature.h"

#include <nettle/memops.h>

#define COOKIE_VERIFIER "bulkhead-verifier"
#define COOKIE_REFRESH "bulkhead-refresh"

/* Trusted Types leave a script no way to turn text into markup. */
#define CONTENT_POLICY                                                                  \
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "         \
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; " \
    "require-trusted-types-for 'script'; trusted-types 'none'"

enum {
    VERIFIER_DIGITS = 64,
};

static const char *type_of(const char *name)
{
    return str_ends_with(name, ".js")    ? "text/javascript; charset=utf-8"
           : str_ends_with(name, ".css") ? "text/css; charset=utf-8"
           : str_ends_with(name, ".svg") ? "image/svg+xml"
                                         : "text/html; charset=utf-8";
}

static void handle_file(struct api_request *req)
{
    const char *name = req->params[0] ?: "index.html";
    const struct embedded_file *file = console_files;
    struct http_request *http = req->http;

    /* The page's links are relative, so that it works under any base path. */
    if (!req->params[0] && !str_ends_with(http->path, "/")) {
        http_add_header(http, "Location", "console/");
        http_respond(http, 308, NULL, "", 0);
        return;
    }
    while (file->name && !streq(file->name, name))
        file++;
    if (!file->name) {
        api_reply_error(req, 404, "not_found", "the console has no such file");
        return;
    }
    http_add_header(http, "Cache-Control", "no-cache");
    http_add_header(http, "Content-Security-Policy", CONTENT_POLICY);
    http_add_header(http, "Cross-Origin-Opener-Policy", "same-origin");
    http_add_header(http, "Referrer-Policy", "same-origin");
    http_add_header(http, "X-Content-Type-Options", "nosniff");
    http_respond(http, 200, type_of(name), file->data, file->len);
}

static bool get_cookie(const struct api_request *req, const char *name,
                       char value[COOKIE_VALUE_SIZE])
{
    return cookie_get(req->http, req->manager->settings.public_url, name, value);
}

static bool set_cookie(const struct api_request *req, const char *name, const char *value)
{
    return cookie_set(req->http, req->manager->settings.public_url, name, value);
}

/* In a fleet another host may get the cookie, and the admin token is the secret that all have. The
 * salt keeps a signature from being a way to guess that. */
static void sign(const struct manager *manager, const char *token,
                 char signature[SIGNATURE_DIGITS + 1])
{
    const char *salt = api_fleet_salt(manager);

    if (salt)
        signature_with_key((const uint8_t *)manager->tokens->admin->hash, salt, token,
                           strlen(token), signature);
    else
        workers_sign(manager, "/refresh", token, signature);
}

/* That cookie begins with our signature, so that a stranger has nothing sent to the provider. */
static bool set_refresh_token(const struct api_request *req, const char *token)
{
    char signature[SIGNATURE_DIGITS + 1];

    sign(req->manager, token, signature);
    AUTO_WIPE char *value = str_format("%s%s", signature, token);
    return value && set_cookie(req, COOKIE_REFRESH, value);
}

/* Points into `value`, or is NULL. */
static const char *get_refresh_token(const struct api_request *req, char value[COOKIE_VALUE_SIZE])
{
    char signature[SIGNATURE_DIGITS + 1];

    if (!get_cookie(req, COOKIE_REFRESH, value) || strlen(value) <= SIGNATURE_DIGITS)
        return NULL;
    sign(req->manager, value + SIGNATURE_DIGITS, signature);
    return memeql_sec(value, signature, SIGNATURE_DIGITS) ? value + SIGNATURE_DIGITS : NULL;
}

/* With the proof, a front has checked the Origin. Returns false once it has answered. */
static bool check_proof(struct api_request *req)
{
    if (http_header(req->http, COOKIE_PROOF_HEADER))
        return true;
    api_reply_error(req, 403, "forbidden", "only the console's own page may ask for this");
    return false;
}

/* Sends {key: text}, which is no change for the audit log. */
static void reply(struct api_request *req, const char *key, const char *text)
{
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    AUTO_FREE char *body = json_add_str(json, key, text) ? cJSON_PrintUnformatted(json) : NULL;

    http_add_header(req->http, "Cache-Control", "no-store");
    if (body)
        http_respond(req->http, 200, "application/json", body, strlen(body));
    else
        http_abort(req->http);
}

/* Either may be NULL. Without its refresh token, a sign-in ends with the secret. */
static void reply_session(struct api_request *req, const char *secret, const char *refresh_token)
{
    if (!set_cookie(req, COOKIE_SECRET, secret)) {
        http_respond_error(req->http, 400, "token_too_long",
                           "the token has %zu bytes, and a cookie holds under %d; have the "
                           "provider put fewer groups in it",
                           strlen(secret ?: ""), COOKIE_VALUE_SIZE);
        return;
    }
    if (!refresh_token || !set_refresh_token(req, refresh_token))
        set_cookie(req, COOKIE_REFRESH, NULL);
    reply(req, "message", secret ? "signed in" : "signed out");
}

static void handle_site(struct api_request *req)
{
    const struct settings *settings = &req->manager->settings;
    AUTO_JSON cJSON *json = cJSON_CreateObject();

    bool ok = json_add_str(json, "public_url", settings->public_url) &&
              json_add_bool(json, "provider", settings->oidc_issuer) &&
              json_add_bool(json, "client", settings->oidc_client_id);
    api_reply_json(req, 200, ok ? take_ptr(json) : NULL);
}

/* The token comes twice: a front has judged the header, and passes on only the body. */
static void handle_token(struct api_request *req)
{
    AUTO_JSON cJSON *body = check_proof(req) ? api_parse_body(req) : NULL;

    if (body)
        reply_session(req, json_get_str(body, "token"), NULL);
}

static void handle_sign_out(struct api_request *req)
{
    if (check_proof(req))
        reply_session(req, NULL, NULL);
}

static void add_redirect(struct buf *form, const struct settings *settings)
{
    url_add_parameter(form, "redirect_uri", settings->public_url);
    url_encode(form, "/console/");
}

/* A provider with a fixed audience may refuse a resource indicator. */
static void add_audience(struct buf *form, const struct settings *settings)
{
    url_add_parameter(form, settings->oidc_audience ? "audience" : "resource",
                      settings->oidc_audience ?: settings->public_url);
}

static void reply_failure(struct api_request *req, const struct error *err)
{
    http_respond_error(req->http, error_code(err) == -EACCES ? 403 : 503, "sign_in_failed", "%s",
                       err->text);
}

/* PKCE's challenge is the state too, since only the browser that began has its verifier. */
static void handle_begin(struct api_request *req)
{
    const struct settings *settings = &req->manager->settings;
    char verifier[VERIFIER_DIGITS + 1], challenge[BASE64_SHA256_SIZE];
    AUTO_BUF struct buf url = { 0 };
    const char *endpoint;
    struct error err;

    if (!check_proof(req))
        return;
    if (provider_find_sign_in_page(req->manager, &endpoint, &err) < 0) {
        reply_failure(req, &err);
        return;
    }
    random_hex(verifier, VERIFIER_DIGITS);
    base64_sha256(verifier, challenge);
    buf_addf(&url, "%s%cresponse_type=code", endpoint, strchr(endpoint, '?') ? '&' : '?');
    url_add_parameter(&url, "client_id", settings->oidc_client_id);
    url_add_parameter(&url, "scope", settings->oidc_scopes ? "openid email " : "openid email");
    url_encode(&url, settings->oidc_scopes ?: "");
    url_add_parameter(&url, "state", challenge);
    url_add_parameter(&url, "code_challenge", challenge);
    url_add_parameter(&url, "code_challenge_method", "S256");
    add_redirect(&url, settings);
    add_audience(&url, settings);
    if (url.failed || !set_cookie(req, COOKIE_VERIFIER, verifier))
        http_abort(req->http);
    else
        reply(req, "url", buf_str(&url));
}

static bool is_renewal(const struct api_request *req)
{
    return str_ends_with(req->route->path, "/refresh");
}

static void on_granted(const cJSON *tokens, const struct error *err, void *arg)
{
    struct api_request *req = arg;
    char earlier[COOKIE_VALUE_SIZE];

    if (!tokens) {
        reply_failure(req, err);
        return;
    }
    /* A provider need not rotate its refresh token. */
    const char *kept = is_renewal(req) ? get_refresh_token(req, earlier) : NULL;
    reply_session(req, json_get_str(tokens, "access_token"),
                  json_get_str(tokens, "refresh_token") ?: kept);
}

static void on_browser_gone(void *request)
{
    const struct api_request *req = provider_cancel_grant(request);

    http_abort(req->http);
}

static void ask_provider(struct api_request *req, struct buf *form)
{
    struct token_request *request;
    struct error err;

    add_audience(form, &req->manager->settings);
    if (provider_grant(req->manager, form, is_renewal(req), on_granted, req, &request, &err) < 0)
        reply_failure(req, &err);
    else
        http_watch(req->http, on_browser_gone, NULL, request);
}

static void handle_code(struct api_request *req)
{
    char verifier[COOKIE_VALUE_SIZE], code[4096], state[BASE64_SHA256_SIZE],
        challenge[BASE64_SHA256_SIZE];
    CLEANUP(buf_wipe) struct buf form = { 0 };

    if (!check_proof(req))
        return;
    bool begun = get_cookie(req, COOKIE_VERIFIER, verifier);
    if (begun)
        base64_sha256(verifier, challenge);
    if (!begun || http_query(req->http, "state", state, sizeof state) < 0 ||
        !streq(state, challenge) || http_query(req->http, "code", code, sizeof code) <= 0) {
        api_reply_error(req, 403, "sign_in_failed",
                        "this sign-in was not begun in this browser; sign in again");
        return;
    }
    set_cookie(req, COOKIE_VERIFIER, NULL);
    buf_add_str(&form, "grant_type=authorization_code");
    url_add_parameter(&form, "code", code);
    url_add_parameter(&form, "code_verifier", verifier);
    add_redirect(&form, &req->manager->settings);
    ask_provider(req, &form);
}

static void handle_refresh(struct api_request *req)
{
    char cookie[COOKIE_VALUE_SIZE];
    const char *token = get_refresh_token(req, cookie);
    CLEANUP(buf_wipe) struct buf form = { 0 };

    if (!token) {
        api_reply_error(req, 403, "sign_in_failed", "there is no sign-in to renew");
        return;
    }
    buf_add_str(&form, "grant_type=refresh_token");
    url_add_parameter(&form, "refresh_token", token);
    ask_provider(req, &form);
}

int console_add_routes(struct manager *manager, struct error *err)
{
    /* With no summary, since they are not part of the API. */
    static const struct api_route routes[] = {
        { HTTP_METHOD_GET, "/console", API_PUBLIC, handle_file },
        { HTTP_METHOD_GET, "/console/{file}", API_PUBLIC, handle_file },
        { HTTP_METHOD_GET, "/console/site", API_PUBLIC, handle_site },
        { HTTP_METHOD_POST, "/console/session", API_CALL, handle_token },
        { HTTP_METHOD_DELETE, "/console/session", API_PUBLIC, handle_sign_out },
        { HTTP_METHOD_POST, "/console/session/begin", API_PUBLIC, handle_begin },
        { HTTP_METHOD_POST, "/console/session/code", API_PUBLIC, handle_code },
        { HTTP_METHOD_POST, "/console/session/refresh", API_PUBLIC, handle_refresh },
    };

    return api_add_routes(manager, routes, ARRAY_LEN(routes), err);
}
