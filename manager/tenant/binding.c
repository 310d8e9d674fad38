/* The stored form is "bound1:" and then, sealed, a line of JSON and the value. */
#include "manager/tenant/binding.h"

#include "base/buf.h"
#include "base/clock.h"
#include "base/random.h"
#include "base/str.h"
#include "base/units.h"
#include "manager/tenant/secrets.h"
#include "netns/name.h"

#include <strings.h>

#define MARK "bound"
#define VERSION "1:"
#define ALPHANUMERIC "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"

enum {
    HOSTS_MAX = 16,
    FIELD_NAME_MAX = 128,
    VALUE_MIN_BYTES = 8, /* hiding a shorter one would garble responses */
    VALUE_MAX_BYTES = 8192,
    RANDOM_MIN_CHARS = 16,
};

void binding_done(struct binding *binding)
{
    strv_done(&binding->hosts);
    free(binding->header);
    free(binding->query);
    free(binding->placeholder);
    *binding = (struct binding){ 0 };
}

static int add_host(struct binding *binding, const char *text, struct error *err)
{
    const size_t len = strcspn(text, ":");
    char name[NAME_LENGTH_MAX + 1];
    uint64_t port = 443;

    if (strchr(text, '/'))
        return error_say(err, EINVAL, "give a name alone, such as api.example.com, and no URL");
    if (strpbrk(text, "*,"))
        return error_say(err, EINVAL, "name each host by itself, with no wildcard");
    if (!name_normalise(text, len, name))
        return error_say(err, EINVAL,
                         "give the name that is in its certificate, such as api.example.com or "
                         "api.example.com:8443, and no address");
    if (!strchr(name, '.') || streq(name, "host.docker.internal"))
        return error_say(err, EINVAL,
                         "give the full name of another machine, such as api.example.com");
    if (text[len] && parse_uint(text + len + 1, 1, UINT16_MAX, &port, err) < 0)
        return error_say(err, EINVAL, "its port must be from 1 to 65535");
    if (port == 80)
        return error_say(err, EINVAL, "a bound secret goes only over https; leave the port out");

    AUTO_FREE char *endpoint = str_format("%s:%u", name, (unsigned)port);
    if (!endpoint ||
        (!strv_contains(&binding->hosts, endpoint) && strv_add(&binding->hosts, endpoint) < 0))
        return error_oom(err);
    return 0;
}

static int read_name(const cJSON *json, const char *key, const char *example, char **ret_name,
                     struct error *err)
{
    const char *name = json_get_str(json, key);

    if (!json_get(json, key))
        return 0;
    if (str_empty(name) || strlen(name) > FIELD_NAME_MAX || name[strspn(name, ALPHANUMERIC "-_.")])
        return error_say(err, EINVAL, "the %s must be a name alone, such as %s", key, example);
    return str_set(ret_name, name) < 0 ? error_oom(err) : 0;
}

static bool is_the_brokers(const char *header)
{
    static const char *const names[] = {
        "accept-encoding",  "connection", "content-length", "host",    "keep-alive",
        "proxy-connection", "te",         "trailer",        "upgrade", "transfer-encoding",
    };

    for (size_t i = 0; i < ARRAY_LEN(names); i++)
        if (strcasecmp(header, names[i]) == 0)
            return true;
    return false;
}

int binding_parse(const cJSON *json, struct binding *binding, struct error *err)
{
    const cJSON *list = json_get(json, "hosts");
    AUTO_STRV struct strv hosts = { 0 };

    if (cJSON_GetArraySize(list) > HOSTS_MAX || json_to_strv(list, &hosts) < 0 || hosts.len == 0)
        return error_say(err, EINVAL,
                         "a binding needs 1 to %d hosts: --host api.example.com, or "
                         "\"hosts\": [\"api.example.com\"]",
                         HOSTS_MAX);
    /* By its number: what stands there by mistake may be the value. */
    for (size_t i = 0; i < hosts.len; i++)
        if (add_host(binding, hosts.items[i], err) < 0)
            return error_wrap(err, "host %zu", i + 1);

    if (read_name(json, "header", "X-Api-Key", &binding->header, err) < 0 ||
        read_name(json, "query", "api_key", &binding->query, err) < 0)
        return error_code(err);
    if (binding->header && is_the_brokers(binding->header))
        return error_say(err, EINVAL,
                         "%s cannot carry a secret; name the header that the API reads",
                         binding->header);
    if (!binding->header && !binding->query && str_set(&binding->header, "Authorization") < 0)
        return error_oom(err);
    return 0;
}

bool binding_add_to_json(const struct binding *binding, cJSON *json)
{
    return json_add_strv(json, "hosts", &binding->hosts) &&
           json_add_str(json, "header", binding->header) &&
           json_add_str(json, "query", binding->query);
}

static int check_value(const char *value, struct error *err)
{
    const size_t len = strlen(value);

    if (len < VALUE_MIN_BYTES || len > VALUE_MAX_BYTES)
        return error_say(err, EINVAL, "a bound secret must have %d to %d characters",
                         VALUE_MIN_BYTES, VALUE_MAX_BYTES);
    for (size_t i = 0; i < len; i++)
        if (value[i] < ' ' || value[i] > '~' || (value[i] == ' ' && (i == 0 || i == len - 1)))
            return error_say(
                err, EINVAL,
                "a bound secret goes in a header, so it must be one line of ASCII with "
                "no space around it; character %zu does not fit",
                i + 1);
    return 0;
}

/* Some clients check a key's shape before they use it. Only what is public is kept. */
static char *make_placeholder(const char *value)
{
    static const char *const prefixes[] = {
        "AIza",     "gho_",     "ghp_",     "ghs_",     "ghu_",     "github_pat_", "glpat-",
        "hf_",      "lin_api_", "ntn_",     "rk_live_", "rk_test_", "secret_",     "sk-ant-",
        "sk-proj-", "sk-",      "sk_live_", "sk_test_", "sntrys_",  "sntryu_",     "tvly-",
        "xapp-",    "xoxb-",    "xoxp-",    "Bearer ",
    };
    struct buf text = { 0 };

    for (size_t i = 0; i < ARRAY_LEN(prefixes) && text.len == 0; i++)
        if (str_after(value, prefixes[i]))
            buf_add_str(&text, prefixes[i]);
    for (size_t n = MAX(strlen(value) - text.len, RANDOM_MIN_CHARS); n > 0; n--)
        buf_add_char(&text, ALPHANUMERIC[random_below(strlen(ALPHANUMERIC))]);
    return buf_take(&text);
}

int binding_seal(struct manager *manager, const struct binding *binding,
                 const struct binding *earlier, const char *value, char **ret_sealed,
                 struct error *err)
{
    const bool keeps = earlier && earlier->placeholder;
    AUTO_FREE char *sealed = NULL;

    if (check_value(value, err) < 0)
        return error_code(err);

    AUTO_JSON cJSON *json = cJSON_CreateObject();
    AUTO_FREE char *placeholder = keeps ? strdup(earlier->placeholder) : make_placeholder(value);
    const bool built = placeholder && binding_add_to_json(binding, json) &&
                       json_add_str(json, "placeholder", placeholder) &&
                       json_add_u64(json, "since_ms", keeps ? earlier->since_ms : clock_wall_ms());
    AUTO_FREE char *line = built ? cJSON_PrintUnformatted(json) : NULL;
    AUTO_WIPE char *text = line ? str_format("%s\n%s", line, value) : NULL;
    if (!text)
        return error_oom(err);
    if (secrets_seal(manager, text, &sealed, err) < 0)
        return error_code(err);
    return (*ret_sealed = str_format(MARK VERSION "%s", sealed)) ? 0 : error_oom(err);
}

bool binding_is_in(const char *sealed)
{
    return str_after(sealed, MARK);
}

static int read_stored(const char *line, size_t len, struct binding *ret, struct error *err)
{
    CLEANUP(binding_done) struct binding binding = { 0 };
    AUTO_JSON cJSON *json = NULL;

    if (json_parse(line, len, JSON_DEFAULT_DEPTH, &json, err) < 0 ||
        binding_parse(json, &binding, err) < 0)
        return error_code(err);
    binding.since_ms = json_get_u64(json, "since_ms", 0);
    if (!json_get_str(json, "placeholder"))
        return error_say(err, EBADMSG, "its binding is damaged");
    if (str_set(&binding.placeholder, json_get_str(json, "placeholder")) < 0)
        return error_oom(err);
    *ret = binding;
    binding = (struct binding){ 0 };
    return 0;
}

int binding_unseal(struct manager *manager, const char *sealed, struct binding *binding,
                   char **ret_value, struct error *err)
{
    const char *token = str_after(sealed, MARK VERSION);
    AUTO_WIPE char *text = NULL;

    if (!token)
        return error_say(err, EPROTO, "a newer Bulkhead has bound it");
    if (secrets_unseal(manager, token, &text, err) < 0)
        return error_code(err);

    const char *end = strchr(text, '\n');
    if (!end)
        return error_say(err, EBADMSG, "its encrypted form is damaged");
    if (binding && read_stored(text, (size_t)(end - text), binding, err) < 0)
        return error_code(err);
    return ret_value && str_set(ret_value, end + 1) < 0 ? error_oom(err) : 0;
}
