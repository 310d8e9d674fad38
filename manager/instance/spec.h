/* What a tenant asks to run: a `json_spec`, parsed. Every way in ends here.
 *
 * Parsing is pure. It checks each field by itself and reports every fault; whether this host and
 * this workspace allow it is for validation.h. Values of variables and arguments may be secrets,
 * and no message quotes them. */
#pragma once

#include "base/json.h"
#include "base/strv.h"
#include "manager/instance/faults.h"
#include "manager/tenant/binding.h"

#define SPEC_MAX_VALUES 4096

enum spec_type {
    SPEC_DOCKER,
    SPEC_COMMAND,
    SPEC_URL, /* these two are AgentArea's own business, and have no sandbox */
    SPEC_BUNDLE,
    SPEC_REMOTE, /* its sandbox runs the connector; see spec_remote.h */
};

enum spec_transport {
    SPEC_TRANSPORT_DETECT, /* its port if that opens, else its stdin if that answers */
    SPEC_TRANSPORT_STDIO,
    SPEC_TRANSPORT_HTTP,
};

enum spec_sessions {
    SPEC_SESSIONS_AUTO,
    SPEC_SESSIONS_SHARED,
    SPEC_SESSIONS_ISOLATED,
    SPEC_SESSIONS_ATTACHED, /* `run --stdio`: no bridge; one client takes the process's pipes */
};

struct spec_mount {
    char *source; /* a normalised host path, or the name of a volume */
    char *target;
    bool writable;
};

struct spec_mounts {
    struct spec_mount *items;
    size_t len;
};

struct spec_tools {
    bool has_allow; /* an empty list allows nothing */
    struct strv allow, deny;
    bool pin;
};

/* What each person is asked for. */
struct spec_user_secret {
    char *name, *description;
    struct binding binding; /* with no hosts, the sandbox gets the value */
    bool oauth;             /* it is an account's token, which nobody types */
};

#define SPEC_OAUTH_SECRET "OAUTH_ACCOUNT"

struct spec_oauth {
    char *url; /* the remote's; NULL without `oauth` */
    char *client_id, *issuer, *scope;
    char *client_secret; /* a secret's name */
};

struct spec {
    char *text; /* the JSON that it came from, with sorted keys */
    /* Set on a stored spec that this release does not accept: why. Only `text` is then whole, and
     * nothing may be started from it. */
    char *refusal;
    bool damaged; /* not even `text` could be read, so it must not be stored over the record */

    enum spec_type type;
    enum spec_transport transport;
    enum spec_sessions sessions;
    uint16_t port;             /* 0 for none */
    char *health_path;         /* NULL for "/" */
    char *mcp_path, *sse_path; /* NULL for the usual ones */

    char *image;
    bool has_entrypoint, has_args; /* otherwise the image's hold */
    struct strv entrypoint;        /* of a `command` spec, the command */
    struct strv args;
    char *user;
    char *working_dir;
    struct strv environment;  /* NAME=VALUE, secrets not yet resolved */
    struct strv env_vars;     /* names of secrets */
    struct strv secret_names; /* all that it refers to */
    struct strv labels;       /* NAME=VALUE */

    uint64_t memory_bytes, cpu_millis; /* 0 for the host's default */
    uint64_t pids, disk_bytes;
    struct spec_mounts mounts, volumes;
    bool read_only;
    bool own_files;
    char *egress; /* a policy in its canonical text; NULL for all that the workspace may reach */

    struct spec_tools tools;
    struct strv access; /* as principal_may_call() takes it */
    bool per_user;
    struct spec_user_secret *user_secrets; /* all that it refers to */
    size_t user_secret_count;
    struct spec_oauth oauth;
    bool has_idle_timeout, has_doze_after;
    uint64_t idle_timeout_ms, doze_after_ms;
};

/* Fills a zeroed spec with the fields that are right, and reports the others. */
void spec_parse(const cJSON *json, struct spec *spec, struct faults *faults);
void spec_done(struct spec *spec);

/* The type that spec_parse() would find. */
enum spec_type spec_type_of(const cJSON *json);

static inline bool spec_needs_sandbox(const struct spec *spec)
{
    return spec->type != SPEC_URL && spec->type != SPEC_BUNDLE;
}

const char *spec_type_name(enum spec_type type);
const char *spec_transport_name(enum spec_transport transport); /* NULL until it is detected */

/* Whether they differ only in fields that can change under a running server. */
bool spec_runs_the_same(const struct spec *a, const struct spec *b);

/* The fields that decide what becomes of a person's secret, as text. Free it with str_wipe. */
char *spec_describe_terms(const struct spec *spec);

const struct spec_user_secret *spec_find_user_secret(const struct spec *spec, const char *name);

#define SPEC_FOREACH_USER_SECRET(asked, spec)                           \
    for (const struct spec_user_secret *(asked) = (spec)->user_secrets; \
         (asked) && (asked) < (spec)->user_secrets + (spec)->user_secret_count; (asked)++)

/* Whether it needs files that only one host has. */
static inline bool spec_is_anchored(const struct spec *spec)
{
    return spec->volumes.len + spec->mounts.len > 0;
}

/* Whether it has a volume or a writable mount. */
bool spec_has_storage(const struct spec *spec);

/* Its own, or else the host's. */
struct settings;
uint64_t spec_idle_timeout_ms(const struct spec *spec, const struct settings *settings);

/* The spec as given, secrets and all. NULL for want of memory. */
cJSON *spec_to_json(const struct spec *spec);

/* The fields that a reply may hold: variables keep their names but not their values. */
cJSON *spec_to_public_json(const struct spec *spec);
bool spec_field_is_public(const char *name, const cJSON *value);
bool spec_has_environment(const struct spec *spec);
cJSON *spec_public_environment(const struct spec *spec);
