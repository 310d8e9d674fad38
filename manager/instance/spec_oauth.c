#include "manager/instance/spec_oauth.h"

#include "base/str.h"
#include "connector/environment.h"
#include "http/url.h"

#define AUTHORIZATION CONNECTOR_HEADER_PREFIX "Authorization="
#define OAUTH_MAX_BYTES 2048

static void read_client_secret(const struct spec_reader *r, struct spec_oauth *oauth)
{
    AUTO_WIPE char *text = NULL;

    if (!spec_read_text(r, "client_secret", &text))
        return;

    const char *name = str_after(text, "${secret:");
    if (!name || !streq(strchr(name, '}'), "}"))
        faults_error(r->faults, "oauth.client_secret must be ${secret:NAME}, and not the value");
    else if (!oauth->client_id)
        faults_error(r->faults, "oauth.client_secret needs oauth.client_id");
    else if (!(oauth->client_secret = strndup(name, strlen(name) - 1)))
        faults_check_memory(r->faults, -ENOMEM);
}

static void read_members(const struct spec_reader *r, struct spec_oauth *oauth)
{
    const cJSON *member;

    /* An error, since replies show this object and a misspelt member may hold a secret. */
    cJSON_ArrayForEach(member, r->object) {
        const char *key = member->string;

        if (!streq(key, "client_id") && !streq(key, "client_secret") && !streq(key, "issuer") &&
            !streq(key, "scope"))
            faults_error(r->faults,
                         "oauth.%.64s is unknown; use client_id, client_secret, issuer or scope",
                         key);
        else if (strlen(cJSON_GetStringValue(member) ?: "") > OAUTH_MAX_BYTES)
            faults_error(r->faults, "oauth.%s is longer than 2k", key);
    }
    spec_read_text(r, "client_id", &oauth->client_id);
    spec_read_text(r, "scope", &oauth->scope);
    read_client_secret(r, oauth);
    if (spec_read_text(r, "issuer", &oauth->issuer) && !str_after(oauth->issuer, "https://"))
        faults_error(r->faults, "oauth.issuer must be a URL that starts with https://");
    if (oauth->client_secret && !oauth->issuer)
        faults_warn(r->faults, "oauth.client_secret goes to whichever authorization server the "
                               "remote names; put the client's own in oauth.issuer");
}

void spec_parse_oauth(const struct spec_reader *r, struct spec *spec)
{
    const cJSON *json = json_get(r->object, "oauth");
    const char *url = json_get_str(r->object, "url") ?: "";

    if (!json || cJSON_IsFalse(json))
        return;
    if (spec->type != SPEC_REMOTE) {
        faults_warn(r->faults, "oauth is ignored, since it is only for type \"remote\"");
        return;
    }
    if (cJSON_IsObject(json))
        read_members(&(struct spec_reader){ json, "oauth.", r->faults }, &spec->oauth);
    else if (!cJSON_IsTrue(json))
        faults_error(r->faults,
                     "oauth must be true, or an object such as {\"client_id\": \"...\"}");
    STRV_FOREACH(entry, &spec->environment)
        if (strncasecmp(entry, AUTHORIZATION, strlen(AUTHORIZATION)) == 0)
            faults_error(r->faults, "oauth sets Authorization; remove that from headers");
    if (!str_after(url, "https://") || strstr(url, "${") || strchr(url, '#')) {
        faults_error(r->faults, "oauth needs a url that starts with https://, and has no secret "
                                "and no \"#\"");
        return;
    }
    faults_check_memory(r->faults, str_set(&spec->oauth.url, url));
    faults_check_memory(r->faults, strv_add(&spec->environment, CONNECTOR_OAUTH_VARIABLE "=1"));
    faults_check_memory(r->faults, strv_add(&spec->environment, AUTHORIZATION
                                            "Bearer ${user_secret:" SPEC_OAUTH_SECRET "}"));
}

static int bind_to_origin(const char *url, struct binding *binding, struct error *err)
{
    const char *authority = "";
    size_t len = 0;

    url_split(url, &authority, &len);

    AUTO_FREE char *host = strndup(authority, len);
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    if (!host || !json_add_str(cJSON_AddArrayToObject(json, "hosts"), NULL, host))
        return error_oom(err);
    return binding_parse(json, binding, err);
}

void spec_bind_oauth(const struct spec_reader *r, struct spec *spec)
{
    struct error err;

    for (size_t i = 0; i < spec->user_secret_count; i++) {
        struct spec_user_secret *asked = &spec->user_secrets[i];

        if (!streq(asked->name, SPEC_OAUTH_SECRET))
            continue;
        asked->oauth = true;
        if (!spec->oauth.url)
            faults_error(r->faults, SPEC_OAUTH_SECRET " is the name of oauth's token; use another");
        else if (asked->binding.hosts.len > 0)
            faults_error(r->faults, "user_secrets." SPEC_OAUTH_SECRET " is bound to the url's "
                                    "host; give it only a description");
        else if (bind_to_origin(spec->oauth.url, &asked->binding, &err) < 0)
            faults_error(r->faults, "oauth binds each token to the url's %s", err.text);
    }
}

void spec_oauth_done(struct spec *spec)
{
    free(spec->oauth.url);
    free(spec->oauth.client_id);
    free(spec->oauth.client_secret);
    free(spec->oauth.issuer);
    free(spec->oauth.scope);
}
