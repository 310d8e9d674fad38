#include "manager/core/settings.h"

#include "base/authority.h"
#include "base/str.h"
#include "base/units.h"
#include "front/principal.h"
#include "netns/egress.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <pwd.h>
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

#define SOCKET_FILE "bulkhead.sock"

static void *field_of(struct settings *settings, const struct setting *setting)
{
    return (char *)settings + setting->offset;
}

static int keep(char **field, char *text, struct error *err)
{
    *field = text;
    return text ? 0 : error_oom(err);
}

static void trim_slashes(char *s)
{
    for (size_t n = strlen(s); n > 1 && s[n - 1] == '/'; n--)
        s[n - 1] = '\0';
}

static int parse_url(const char *text, char **ret, struct error *err)
{
    const char *rest = str_after(text, "http://") ?: str_after(text, "https://");

    if (!rest || !*rest || *rest == '/' || strpbrk(rest, " \t\r\n\"@?#"))
        return error_say(err, EINVAL, "not a base URL; write it as https://mcp.example.com");
    if (keep(ret, strdup(text), err) < 0)
        return error_code(err);
    trim_slashes(*ret);
    return 0;
}

static int parse_path(const char *text, char **ret, struct error *err)
{
    AUTO_FREE char *cwd = *text == '/' ? NULL : getcwd(NULL, 0);

    if (*text != '/' && !cwd)
        return error_set(err, errno, "find the working directory for \"%s\"", text);
    if (keep(ret, cwd ? str_format("%s/%s", cwd, text) : strdup(text), err) < 0)
        return error_code(err);
    trim_slashes(*ret);
    return 0;
}

static int parse_list(const struct setting *setting, const char *text, struct strv *ret,
                      struct error *err)
{
    if (strv_split(ret, text, ",") < 0)
        return error_oom(err);
    if (setting->kind != SETTING_PATHS)
        return 0;

    for (size_t i = 0; i < ret->len; i++) {
        int r = path_normalise(ret->items[i], &ret->items[i]);
        if (r == -ENOMEM)
            return error_oom(err);
        if (r < 0)
            return error_say(err, EINVAL, "\"%s\" is not an absolute path with no \"..\"",
                             ret->items[i]);
    }
    return 0;
}

static int parse_policy(const struct setting *setting, const char *text, char **ret,
                        struct error *err)
{
    AUTO_EGRESS struct egress_policy policy = { 0 };
    int r = setting->kind == SETTING_RANGES ? egress_parse_ranges(text, &policy, err)
                                            : egress_parse(text, &policy, err);

    return r < 0 ? r : keep(ret, strdup(text), err);
}

static int parse_choice(const struct setting *setting, const char *text, unsigned *ret,
                        struct error *err)
{
    /* As Python's logging spells it, in a file that AgentArea's services share. */
    const char *word = strcasecmp(text, "warning") == 0 ? "warn" : text;
    const char *choice = setting->choices;

    for (unsigned i = 0; *choice; i++) {
        size_t len = strcspn(choice, "|");
        if (len == strlen(word) && strncasecmp(choice, word, len) == 0) {
            *ret = i;
            return 0;
        }
        choice += len + (choice[len] == '|');
    }
    return error_say(err, EINVAL, "\"%.64s\" is not one of %s", text, setting->choices);
}

static int parse_quantity(const struct setting *setting, const char *text, uint64_t *ret,
                          struct error *err)
{
    static const struct {
        int (*parse)(const char *, uint64_t *, struct error *);
        const char *(*format)(uint64_t, char[UNITS_TEXT_SIZE]);
    } units[] = {
        [SETTING_BYTES] = { parse_bytes, format_bytes },
        [SETTING_CPUS] = { parse_cpus, format_cpus },
        [SETTING_DURATION] = { parse_duration, format_duration },
    };
    uint64_t max = setting->max ?: INT64_MAX;
    char bound[UNITS_TEXT_SIZE];

    if (setting->kind >= ARRAY_LEN(units) || !units[setting->kind].parse) /* a plain count */
        return parse_uint(text, setting->min, max, ret, err);
    if (units[setting->kind].parse(text, ret, err) < 0)
        return error_code(err);
    if (*ret < setting->min || *ret > max)
        return error_say(err, EINVAL, "\"%.64s\" is out of range; use at %s %s", text,
                         *ret > max ? "most" : "least",
                         units[setting->kind].format(*ret > max ? max : setting->min, bound));
    return 0;
}

static int parse_setting(const struct setting *setting, const char *text, void *field,
                         struct error *err)
{
    switch (setting->kind) {
    case SETTING_TEXT:
    case SETTING_SECRET:
        return keep(field, strdup(text), err);
    case SETTING_URL:
        return parse_url(text, field, err);
    case SETTING_PATH:
        return parse_path(text, field, err);
    case SETTING_EGRESS:
    case SETTING_RANGES:
        return parse_policy(setting, text, field, err);
    case SETTING_LIST:
    case SETTING_PATHS:
        return parse_list(setting, text, field, err);
    case SETTING_BOOL:
        return parse_bool(text, field, err);
    case SETTING_CHOICE:
        return parse_choice(setting, text, field, err);
    default:
        return parse_quantity(setting, text, field, err);
    }
}

/* The variable's value if it is an absolute path, as systemd and XDG require. */
static const char *getenv_path(const char *name)
{
    const char *value = getenv(name);

    return value && *value == '/' ? value : NULL;
}

/* A new string, or NULL with err filled. */
static char *default_state_dir(struct error *err)
{
    const char *systemd = getenv_path("STATE_DIRECTORY"), *xdg = getenv_path("XDG_STATE_HOME");
    const char *home = getenv_path("HOME");

    error_format(err, ENOMEM, false, "out of memory");
    if (systemd)
        return strndup(systemd, strcspn(systemd, ":"));
    if (xdg)
        return str_format("%s/bulkhead", xdg);

    const struct passwd *account = home ? NULL : getpwuid(getuid());
    if (home || account)
        return str_format("%s/.local/state/bulkhead", home ?: account->pw_dir);
    error_format(err, ENOENT, false, "this account has no home; set BULKHEAD_STATE_DIR");
    return NULL;
}

static int fill_directories(struct settings *s, struct error *err)
{
    if (!s->state_dir && !(s->state_dir = default_state_dir(err)))
        return error_code(err);
    if (!s->data_dir && keep(&s->data_dir, strdup(s->state_dir), err) < 0)
        return error_code(err);
    if (s->socket_path)
        return 0;

    const char *runtime = getenv_path("RUNTIME_DIRECTORY");
    char *path = runtime ? str_format("%.*s/" SOCKET_FILE, (int)strcspn(runtime, ":"), runtime)
                         : str_format("%s/" SOCKET_FILE, s->state_dir);
    return keep(&s->socket_path, path, err);
}

/* Where the path leads, as far as it exists. */
static char *resolve(const char *path)
{
    return realpath(path, NULL) ?: strdup(path);
}

int settings_check_mountable(const struct settings *s, const char *dir, struct error *err)
{
    const char *const ours[] = { s->state_dir, s->data_dir };
    AUTO_FREE char *real = resolve(dir);

    for (size_t i = 0; i < ARRAY_LEN(ours); i++) {
        AUTO_FREE char *own = resolve(ours[i]);
        if (!real || !own)
            return error_oom(err);
        if (path_within(real, own) || path_within(own, real))
            return error_say(err, EINVAL,
                             "%s is in or above the state directory %s, which holds every "
                             "workspace's files and secrets; name a directory beside it",
                             dir, ours[i]);
    }
    return 0;
}

int settings_check_provider_url(const char *url, struct error *err)
{
    const char *plain = str_after(url, "http://"), *rest = plain ?: str_after(url, "https://");
    AUTO_FREE char *text = rest ? strndup(rest, strcspn(rest, "/?#")) : NULL;
    struct authority authority;
    struct in_addr address;

    if (text && *text && authority_parse(text, 443, &authority, err) == 0 && !authority.login &&
        (!plain || streq(authority.host, "localhost") || streq(authority.host, "::1") ||
         (inet_pton(AF_INET, authority.host, &address) == 1 &&
          ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET)))
        return 0;
    return error_say(err, EINVAL, "must be an https URL, or http on a loopback address");
}

static int check_sign_in(const struct settings *s, struct error *err)
{
    STRV_FOREACH(who, &s->oidc_admins)
        if (principal_parse_who(who, err) < 0)
            return error_wrap(err, "BULKHEAD_OIDC_ADMINS");
    if (s->oidc_client_secret && !s->oidc_client_id)
        return error_say(err, EINVAL, "BULKHEAD_OIDC_CLIENT_SECRET needs BULKHEAD_OIDC_CLIENT_ID");
    if (s->oidc_client_id && !s->oidc_issuer)
        return error_say(err, EINVAL, "BULKHEAD_OIDC_CLIENT_ID needs BULKHEAD_OIDC_ISSUER");
    if (!s->oidc_issuer)
        return 0;
    if (s->auth == SETTINGS_AUTH_NONE)
        return error_say(err, EINVAL,
                         "under BULKHEAD_AUTH=none nobody is asked to sign in; unset it or "
                         "BULKHEAD_OIDC_ISSUER");
    return settings_check_provider_url(s->oidc_issuer, err) < 0
               ? error_wrap(err, "BULKHEAD_OIDC_ISSUER")
               : 0;
}

static int check_together(const struct settings *s, struct error *err)
{
    if (!s->tls_cert != !s->tls_key)
        return error_say(err, EINVAL, "TLS needs both BULKHEAD_TLS_CERT and BULKHEAD_TLS_KEY");
    if (!s->fleet_database_url != !s->fleet_address || !s->fleet_address != !s->fleet_identity)
        return error_say(err, EINVAL,
                         "a host of a fleet needs all of BULKHEAD_FLEET_DATABASE_URL, "
                         "BULKHEAD_FLEET_ADDRESS and BULKHEAD_FLEET_IDENTITY");
    STRV_FOREACH(dir, &s->host_mounts)
        if (settings_check_mountable(s, dir, err) < 0)
            return error_wrap(err, "BULKHEAD_HOST_MOUNTS");
    return check_sign_in(s, err);
}

static bool is_given(const char *name)
{
    const char *text = getenv(name) ?: "";

    return text[strspn(text, " \t\r\n")] != '\0';
}

static int load(struct settings *settings, bool paths_only, struct error *err)
{
    *settings = (struct settings){
        .log_format = isatty(STDERR_FILENO) ? LOG_FORMAT_TEXT : LOG_FORMAT_JSON,
    };
    for (const struct setting *s = settings_table; s < settings_table + settings_count; s++) {
        AUTO_WIPE char *given = strdup(getenv(s->name) ?: "");
        if (!given)
            return error_oom(err);

        /* An environment file saved on Windows leaves a CR on each value. */
        const char *text = str_trim(given);
        if (!*text)
            text = s->fallback;
        if (paths_only && s->kind != SETTING_PATH)
            continue;
        if (text && parse_setting(s, text, field_of(settings, s), err) < 0)
            return error_wrap(err, "%s", s->name);
    }
    if (!is_given("BULKHEAD_EXIT_TIMEOUT") && is_given("SHUTDOWN_TIMEOUT"))
        settings->exit_timeout_ms = settings->shutdown_timeout_ms;
    return fill_directories(settings, err);
}

int settings_load(struct settings *settings, struct error *err)
{
    return load(settings, false, err) < 0 ? error_code(err) : check_together(settings, err);
}

int settings_load_paths(struct settings *settings, struct error *err)
{
    return load(settings, true, err);
}

void settings_done(struct settings *settings)
{
    for (const struct setting *s = settings_table; s < settings_table + settings_count; s++) {
        if (s->kind == SETTING_LIST || s->kind == SETTING_PATHS)
            strv_done(field_of(settings, s));
        else if (s->kind < SETTING_LIST)
            str_wipe(*(char **)field_of(settings, s));
    }
    *settings = (struct settings){ 0 };
}
