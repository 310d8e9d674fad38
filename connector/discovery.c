/* From a remote's URL to its authorization server: RFC 9728, and then RFC 8414 or OpenID's form. */
#include "connector/oauth.h"

#include "base/str.h"
#include "connector/remote.h"
#include "http/url.h"

#define URL_MAX_BYTES 2048
#define RESOURCE_METADATA "/.well-known/oauth-protected-resource"
#define SERVER_METADATA "/.well-known/oauth-authorization-server"
#define OPENID_METADATA "/.well-known/openid-configuration"

static const char *read_value(const char *at, struct buf *value)
{
    const bool quoted = *at == '"';

    for (at += quoted; *at && !strchr(quoted ? "\"" : ", \t", *at); at++) {
        at += quoted && *at == '\\' && at[1];
        if (value)
            buf_add_char(value, *at);
    }
    return at + (*at == '"');
}

static bool is_word(const char *text, size_t len, const char *word)
{
    return len == strlen(word) && strncasecmp(text, word, len) == 0;
}

void oauth_read_challenge(const char *at, const char *name, struct buf *value)
{
    for (bool bearer = false; *(at += strspn(at, ", \t"));) {
        const char *word = at;
        const size_t len = strcspn(word, ", \t=");

        at += len + strspn(at + len, " \t");
        if (*at != '=') {
            bearer = is_word(word, len, "Bearer");
            continue;
        }
        const bool wanted = bearer && is_word(word, len, name);
        at = read_value(at + 1 + strspn(at + 1, " \t"), wanted ? value : NULL);
        if (wanted)
            return;
    }
}

bool oauth_lists(const cJSON *object, const char *key, const char *wanted)
{
    const cJSON *item;

    cJSON_ArrayForEach(item, json_get(object, key))
        if (streq(cJSON_GetStringValue(item), wanted))
            return true;
    return false;
}

int oauth_fetch_json(oauth_fetch_fn *fetch, const struct oauth_request *request, cJSON **ret_json,
                     struct error *err)
{
    struct oauth_reply reply = { 0 };
    AUTO_JSON cJSON *json = NULL;
    struct error ignored;

    const int r = fetch(request, &reply, err);
    const bool parsed = r >= 0 && json_parse(buf_str(&reply.body), reply.body.len,
                                             JSON_DEFAULT_DEPTH, &json, &ignored) == 0;
    *ret_json = parsed && cJSON_IsObject(json) ? take_ptr(json) : NULL;
    buf_done(&reply.challenges);
    buf_wipe(&reply.body);
    return r < 0 ? r : reply.status;
}

/* Returns what follows the origin, or NULL unless a browser and libcurl would read it alike. */
static const char *split(const char *url)
{
    const char *authority;
    size_t len;

    if (!url || !str_after(url, "https://") || strlen(url) > URL_MAX_BYTES)
        return NULL;
    for (const char *c = url; *c; c++)
        if (*c <= ' ' || *c > '~' || *c == '\\' || *c == '#')
            return NULL;

    const char *rest = url_split(url, &authority, &len);
    return rest && !memchr(authority, '@', len) && url_host_len(authority, len) > 0 ? rest : NULL;
}

static int trim_slash(const char *text, size_t len)
{
    return (int)len - (len > 0 && text[len - 1] == '/');
}

static bool same_issuer(const char *a, const char *b)
{
    const int len = trim_slash(a, strlen(a));

    return trim_slash(b, strlen(b)) == len && strncmp(a, b, (size_t)len) == 0;
}

static int path_len(const char *rest)
{
    return trim_slash(rest, strcspn(rest, "?"));
}

/* Leaves *ret_json NULL if none of them has a document. */
static int fetch_first(oauth_fetch_fn *fetch, const struct strv *urls, cJSON **ret_json,
                       struct error *err)
{
    STRV_FOREACH(url, urls) {
        AUTO_JSON cJSON *json = NULL;
        const int status = oauth_fetch_json(fetch, &(struct oauth_request){ url }, &json, err);

        if (status < 0)
            return status;
        if (status >= 500)
            return error_say(err, EIO, "%.300s answers with status %d; try again", url, status);
        if (status == 200 && json) {
            *ret_json = take_ptr(json);
            break;
        }
    }
    return 0;
}

static int list_resource_urls(const char *url, oauth_fetch_fn *fetch, struct strv *urls,
                              struct buf *scope, struct error *err)
{
    const struct oauth_request ping = { url, "application/json", REMOTE_PING, .head_only = true };
    const char *rest = split(url);
    const int origin = (int)(rest - url);
    struct oauth_reply reply = { 0 };
    AUTO_BUF struct buf named = { 0 };

    int r = fetch(&ping, &reply, err);
    oauth_read_challenge(buf_str(&reply.challenges), "resource_metadata", &named);
    oauth_read_challenge(buf_str(&reply.challenges), "scope", scope);
    buf_done(&reply.challenges);
    buf_done(&reply.body);
    if (r < 0)
        return r;
    if (named.len > 0 && !split(buf_str(&named)))
        return error_say(err, EPROTO, "the remote's resource_metadata is not an https URL");

    if (named.len > 0)
        r = strv_add(urls, buf_str(&named));
    else if (path_len(rest) > 0)
        r = strv_addf(urls, "%.*s" RESOURCE_METADATA "%.*s", origin, url, path_len(rest), rest);
    return r < 0 || strv_addf(urls, "%.*s" RESOURCE_METADATA, origin, url) < 0 ? error_oom(err) : 0;
}

/* Or a remote could have a token made out to another service, and be sent it. */
static bool covers(const char *resource, const char *url)
{
    const char *wide = split(resource), *narrow = split(url);

    if (!wide || !remote_same_origin(resource, url))
        return false;

    const int len = path_len(wide);
    return strncmp(wide, narrow, (size_t)len) == 0 && strchr("/?", narrow[len]);
}

static int find_issuer(const char *url, const char *wanted, oauth_fetch_fn *fetch,
                       struct oauth_discovery *found, char **ret_issuer, struct error *err)
{
    AUTO_STRV struct strv urls = { 0 };
    AUTO_JSON cJSON *json = NULL;
    const cJSON *scope;

    if (list_resource_urls(url, fetch, &urls, &found->scope, err) < 0 ||
        fetch_first(fetch, &urls, &json, err) < 0)
        return error_code(err);
    if (!json) { /* as in MCP 2025-03-26, where the remote is its own authorization server */
        found->resource = strndup(url, strcspn(url, "?"));
        *ret_issuer = strndup(url, (size_t)(split(url) - url));
        return found->resource && *ret_issuer ? 0 : error_oom(err);
    }

    const char *resource = json_get_str(json, "resource");
    const char *issuer =
        cJSON_GetStringValue(cJSON_GetArrayItem(json_get(json, "authorization_servers"), 0));
    if (wanted && oauth_lists(json, "authorization_servers", wanted))
        issuer = wanted;
    if (!covers(resource, url))
        return error_say(
            err, EPROTO,
            "the remote's metadata is for another resource, \"%.300s\"; if that is the "
            "server, put it in the instance's url",
            resource ?: "");
    if (!split(issuer) || strchr(issuer, '?'))
        return error_say(err, EPROTO, "the remote names no authorization server with an https URL");
    if (found->scope.len == 0)
        cJSON_ArrayForEach(scope, json_get(json, "scopes_supported"))
            buf_addf(&found->scope, "%s%s", found->scope.len > 0 ? " " : "",
                     cJSON_GetStringValue(scope) ?: "");
    return str_set(&found->resource, resource) < 0 || str_set(ret_issuer, issuer) < 0
               ? error_oom(err)
               : 0;
}

static int list_server_urls(const char *issuer, struct strv *urls)
{
    const char *path = split(issuer);
    const int origin = (int)(path - issuer), len = path_len(path);

    if (strv_addf(urls, "%.*s" SERVER_METADATA "%.*s", origin, issuer, len, path) < 0 ||
        strv_addf(urls, "%.*s" OPENID_METADATA "%.*s", origin, issuer, len, path) < 0)
        return -ENOMEM;
    return len > 0 ? strv_addf(urls, "%.*s" OPENID_METADATA, origin + len, issuer) : 0;
}

static int check_server(const cJSON *server, const char *issuer, struct error *err)
{
    const char *claimed = json_get_str(server, "issuer") ?: "";

    if (!server)
        return error_say(err, EPROTO,
                         "it has no OAuth metadata; check that the remote takes OAuth");
    if (!same_issuer(claimed, issuer))
        return error_say(err, EPROTO, "its metadata is that of another issuer, \"%.300s\"",
                         claimed);
    if (!split(json_get_str(server, "authorization_endpoint")) ||
        !split(json_get_str(server, "token_endpoint")) ||
        (json_get(server, "registration_endpoint") &&
         !split(json_get_str(server, "registration_endpoint"))))
        return error_say(err, EPROTO, "one of its endpoints is missing, or is not an https URL");
    if (!oauth_lists(server, "code_challenge_methods_supported", "S256"))
        return error_say(err, EPROTO, "it does not offer PKCE with S256, which MCP requires");
    return 0;
}

int oauth_discover(const char *url, const char *wanted, oauth_fetch_fn *fetch,
                   struct oauth_discovery *found, struct error *err)
{
    AUTO_STRV struct strv urls = { 0 };
    AUTO_FREE char *issuer = NULL;

    if (!split(url))
        return error_say(err, EINVAL, "the instance's url must be plain https, in 2k of ASCII");
    if (find_issuer(url, wanted, fetch, found, &issuer, err) < 0)
        return error_code(err);
    if (wanted && !same_issuer(issuer, wanted))
        return error_say(err, EPROTO,
                         "the remote names the authorization server %.300s, and not the "
                         "instance's oauth.issuer; whoever manages it must check which is right",
                         issuer);
    if (list_server_urls(issuer, &urls) < 0)
        return error_oom(err);
    if (fetch_first(fetch, &urls, &found->server, err) < 0 ||
        check_server(found->server, issuer, err) < 0)
        return error_wrap(err, "the authorization server %.300s", issuer);
    return 0;
}

void oauth_discovery_done(struct oauth_discovery *found)
{
    free(found->resource);
    buf_done(&found->scope);
    cJSON_Delete(found->server);
}
