/* The three steps. Between them travels a *grant*: the issuer, its token endpoint, the resource,
 * the client, and either PKCE's verifier or the refresh token. A renewal discovers nothing anew, so
 * a refresh token goes only to the endpoint that issued it. */
#include "connector/oauth.h"

#include "base/base64.h"
#include "base/random.h"
#include "base/str.h"
#include "http/url.h"

#define GRANT_VERSION 1
#define VERIFIER_DIGITS 64
#define BASIC "client_secret_basic"
#define POST "client_secret_post"

/* Only the code is quoted, as a description may repeat what was sent. */
static int refusal(const cJSON *reply, int status, struct error *err)
{
    const char *code = json_get_str(reply, "error") ?: "";
    const bool final = streq(code, "invalid_grant") || streq(code, "invalid_client");

    if (!*code || code[strspn(code, "abcdefghijklmnopqrstuvwxyz_")])
        code = "no valid reply";
    return error_say(err, final ? EKEYREVOKED : EIO,
                     "the authorization server answers with status %d and %.40s", status, code);
}

static bool takes(const cJSON *server, const char *method)
{
    return oauth_lists(server, "token_endpoint_auth_methods_supported", method);
}

static const char *secret_method(const cJSON *server)
{
    return takes(server, POST) && !takes(server, BASIC) ? POST : BASIC;
}

static bool add_list(cJSON *json, const char *key, const char *first, const char *second)
{
    cJSON *list = cJSON_AddArrayToObject(json, key);

    return json_add_str(list, NULL, first) && json_add_str(list, NULL, second);
}

/* RFC 7591. */
static int register_client(const cJSON *order, const cJSON *server, oauth_fetch_fn *fetch,
                           cJSON *grant, struct error *err)
{
    const char *endpoint = json_get_str(server, "registration_endpoint");
    const char *redirect = json_get_str(order, "redirect_uri") ?: "";
    const char *method = takes(server, "none") ? "none" : secret_method(server);
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    AUTO_JSON cJSON *client = NULL;

    if (!endpoint)
        return error_say(err, ENOTSUP,
                         "the authorization server registers no clients; whoever manages the "
                         "instance must register one with the redirect URI %s, and put its id in "
                         "oauth.client_id",
                         redirect);

    const bool ok =
        json_add_str(json, "client_name", "Bulkhead") &&
        json_add_str(json, "application_type", str_after(redirect, "http:") ? "native" : "web") &&
        json_add_str(json, "token_endpoint_auth_method", method) &&
        add_list(json, "redirect_uris", redirect, NULL) &&
        add_list(json, "response_types", "code", NULL) &&
        add_list(json, "grant_types", "authorization_code", "refresh_token");
    AUTO_FREE char *body = ok ? cJSON_PrintUnformatted(json) : NULL;
    if (!body)
        return error_oom(err);

    const struct oauth_request request = { endpoint, "application/json", body };
    int status = oauth_fetch_json(fetch, &request, &client, err);
    if (status >= 0 && (status / 100 != 2 || str_empty(json_get_str(client, "client_id"))))
        status = refusal(client, status, err);
    if (status < 0)
        return error_wrap(err, "register a client for %s", redirect);
    return json_add_str(grant, "client_id", json_get_str(client, "client_id")) &&
                   json_add_str(grant, "client_secret", json_get_str(client, "client_secret")) &&
                   json_add_str(grant, "method",
                                json_get_str(client, "token_endpoint_auth_method") ?: method)
               ? 0
               : error_oom(err);
}

static int add_grant(cJSON *result, const cJSON *grant, struct error *err)
{
    AUTO_WIPE char *text = cJSON_PrintUnformatted(grant);

    return text && json_add_str(result, "grant", text) ? 0 : error_oom(err);
}

static void add_scope(struct buf *url, const cJSON *order, const struct oauth_discovery *found)
{
    const char *chosen = json_get_str(order, "scope"), *scope = chosen ?: buf_str(&found->scope);
    bool offline = strstr(scope, "offline_access");

    if (!*scope)
        return;
    url_add_parameter(url, "scope", scope);
    if (!chosen && !offline &&
        (offline = oauth_lists(found->server, "scopes_supported", "offline_access")))
        url_encode(url, " offline_access");
    if (offline) /* or OpenID Connect drops that scope */
        url_add_parameter(url, "prompt", "consent");
}

static int begin(const cJSON *order, oauth_fetch_fn *fetch, cJSON *result, struct error *err)
{
    CLEANUP(oauth_discovery_done) struct oauth_discovery found = { 0 };
    const char *client_id = json_get_str(order, "client_id");
    char verifier[VERIFIER_DIGITS + 1], challenge[BASE64_SHA256_SIZE];
    AUTO_JSON cJSON *grant = cJSON_CreateObject();
    AUTO_BUF struct buf url = { 0 };

    if (oauth_discover(json_get_str(order, "url"), json_get_str(order, "issuer"), fetch, &found,
                       err) < 0 ||
        (!client_id && register_client(order, found.server, fetch, grant, err) < 0))
        return error_code(err);

    const cJSON *server = found.server;
    random_hex(verifier, VERIFIER_DIGITS);
    base64_sha256(verifier, challenge);
    if (!json_add_u64(grant, "version", GRANT_VERSION) ||
        !json_add_str(grant, "issuer", json_get_str(server, "issuer")) ||
        !json_add_bool(grant, "sends_iss",
                       json_get_bool(server, "authorization_response_iss_parameter_supported")) ||
        !json_add_str(grant, "endpoint", json_get_str(server, "token_endpoint")) ||
        !json_add_str(grant, "resource", found.resource) ||
        !json_add_str(grant, "verifier", verifier) ||
        !json_add_str(grant, "client_id", client_id) ||
        (client_id && !json_add_str(grant, "method", secret_method(server))))
        return error_oom(err);

    const char *page = json_get_str(server, "authorization_endpoint");
    buf_addf(&url, "%s%cresponse_type=code", page, strchr(page, '?') ? '&' : '?');
    url_add_parameter(&url, "client_id", json_get_str(grant, "client_id"));
    url_add_parameter(&url, "redirect_uri", json_get_str(order, "redirect_uri") ?: "");
    url_add_parameter(&url, "state", json_get_str(order, "state") ?: "");
    url_add_parameter(&url, "code_challenge", challenge);
    url_add_parameter(&url, "code_challenge_method", "S256");
    url_add_parameter(&url, "resource", found.resource);
    add_scope(&url, order, &found);
    if (url.failed || !json_add_str(result, "url", buf_str(&url)))
        return error_oom(err);
    return add_grant(result, grant, err);
}

/* Adds the client to the form, or to a value for Authorization. */
static void add_client(const cJSON *order, const cJSON *grant, struct buf *form, struct buf *header)
{
    const char *id = json_get_str(grant, "client_id") ?: "";
    const char *secret =
        json_get_str(order, "client_secret") ?: json_get_str(grant, "client_secret");
    CLEANUP(buf_wipe) struct buf login = { 0 };

    if (!secret || !streq(json_get_str(grant, "method"), BASIC)) {
        url_add_parameter(form, "client_id", id);
        if (secret)
            url_add_parameter(form, "client_secret", secret);
        return;
    }
    url_encode(&login, id);
    buf_add_char(&login, ':');
    url_encode(&login, secret);
    buf_add_str(header, "Basic ");

    char *out = buf_reserve(header, BASE64_SIZE(login.len));
    header->failed |= login.failed;
    if (out) {
        base64_encode(buf_str(&login), login.len, out);
        buf_commit(header, strlen(out));
    }
}

static int ask_for_token(const cJSON *order, cJSON *grant, struct buf *form, oauth_fetch_fn *fetch,
                         cJSON *result, struct error *err)
{
    CLEANUP(buf_wipe) struct buf header = { 0 };
    AUTO_JSON cJSON *reply = NULL;

    url_add_parameter(form, "resource", json_get_str(grant, "resource") ?: "");
    add_client(order, grant, form, &header);
    if (form->failed || header.failed)
        return error_oom(err);

    const struct oauth_request request = { json_get_str(grant, "endpoint") ?: "",
                                           "application/x-www-form-urlencoded", buf_str(form),
                                           header.data };
    const int status = oauth_fetch_json(fetch, &request, &reply, err);
    if (status < 0)
        return status;

    const char *token = json_get_str(reply, "access_token");
    const char *refresh = json_get_str(reply, "refresh_token");
    if (status != 200 || str_empty(token))
        return refusal(reply, status, err);
    if (strcasecmp(json_get_str(reply, "token_type") ?: "Bearer", "Bearer") != 0)
        return error_say(err, EPROTO, "the authorization server's token is not a bearer token");

    /* One that sends no new refresh token leaves the old one good. */
    cJSON_DeleteItemFromObjectCaseSensitive(grant, "verifier");
    if (!json_add_str(result, "token", token) ||
        !json_add_u64(result, "expires_in", json_get_u64(reply, "expires_in", 0)) ||
        (!str_empty(refresh) && !json_set(grant, "refresh_token", cJSON_CreateString(refresh))))
        return error_oom(err);
    return json_get(grant, "refresh_token") ? add_grant(result, grant, err) : 0;
}

int oauth_run(const cJSON *order, oauth_fetch_fn *fetch, cJSON *result, struct error *err)
{
    const char *text = json_get_str(order, "grant"), *code = json_get_str(order, "code");
    const char *issuer = json_get_str(order, "iss");
    CLEANUP(buf_wipe) struct buf form = { 0 };
    AUTO_JSON cJSON *grant = NULL;

    if (!text)
        return begin(order, fetch, result, err);
    if (json_parse(text, strlen(text), JSON_DEFAULT_DEPTH, &grant, err) < 0)
        return error_wrap(err, "read the grant");
    if (json_get_u64(grant, "version", 0) != GRANT_VERSION)
        return error_say(err, EPROTO, "a newer Bulkhead has connected this account");
    if (!code) {
        buf_add_str(&form, "grant_type=refresh_token");
        url_add_parameter(&form, "refresh_token", json_get_str(grant, "refresh_token") ?: "");
        return ask_for_token(order, grant, &form, fetch, result, err);
    }

    /* RFC 9207: one server's code must not be shown to another. */
    if (issuer ? !streq(issuer, json_get_str(grant, "issuer")) : json_get_bool(grant, "sends_iss"))
        return error_say(err, EPROTO, "the answer is not from the issuer that was asked");
    buf_add_str(&form, "grant_type=authorization_code");
    url_add_parameter(&form, "code", code);
    url_add_parameter(&form, "code_verifier", json_get_str(grant, "verifier") ?: "");
    url_add_parameter(&form, "redirect_uri", json_get_str(order, "redirect_uri") ?: "");
    return ask_for_token(order, grant, &form, fetch, result, err);
}
