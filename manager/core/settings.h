/* The operator's settings, read from the environment. `serve` reads them to refuse bad ones early,
 * and each manager reads them again. settings_table.c gives their names, defaults and meanings.
 * A text that is unset or empty is NULL. */
#pragma once

#include "base/error.h"
#include "base/log.h"
#include "base/strv.h"

/* Below these no server starts; the ceiling only keeps the arithmetic in range. */
#define SETTINGS_MEMORY_MIN_BYTES (4 * MIB)
#define SETTINGS_CPU_MIN_MILLIS 10
#define SETTINGS_CPU_MAX_MILLIS 4096000

enum settings_auth {
    SETTINGS_AUTH_TOKEN,
    SETTINGS_AUTH_NONE
};
enum settings_limits {
    SETTINGS_LIMITS_ENFORCE,
    SETTINGS_LIMITS_BEST_EFFORT
};
enum settings_audit {
    SETTINGS_AUDIT_OFF,
    SETTINGS_AUDIT_CALLS,
    SETTINGS_AUDIT_FULL
};

struct settings {
    char *server_host;
    uint64_t server_port;
    char *public_url;
    char *socket_path;
    enum settings_auth auth;
    char *admin_token;
    struct strv allowed_hosts;
    struct strv allowed_origins;
    char *tls_cert;
    char *tls_key;

    char *oidc_issuer, *oidc_audience, *oidc_user_claim, *oidc_groups_claim, *oidc_scopes;
    char *oidc_client_id, *oidc_client_secret;
    struct strv oidc_admins;

    char *otel_endpoint, *otel_traces_endpoint, *otel_headers, *otel_protocol, *otel_certificate;
    char *otel_service_name, *otel_resource_attributes, *otel_sampler, *otel_sampler_arg;
    char *otel_exporter;
    bool otel_disabled;
    uint64_t metrics_instances;

    char *state_dir;
    char *data_dir;
    bool single_user;
    bool temporary_state;
    char *encryption_key;
    unsigned secret_manager;
    enum log_level log_level;
    enum log_format log_format;
    enum settings_audit audit;
    uint64_t audit_bytes;

    uint64_t max_instances;
    uint64_t workspace_instances;
    uint64_t workspace_state_bytes;
    uint64_t default_memory_bytes;
    uint64_t default_cpu_millis;
    enum settings_limits limits;
    uint64_t disk_floor_bytes;
    struct strv host_mounts;
    uint64_t startup_timeout_ms;
    uint64_t shutdown_timeout_ms;
    uint64_t exit_timeout_ms;
    uint64_t health_interval_ms;
    uint64_t health_timeout_ms;
    uint64_t idle_timeout_ms, doze_after_ms;
    bool doze_swap;
    uint64_t pool_size;

    uint64_t call_timeout_ms;
    uint64_t session_timeout_ms;
    uint64_t session_idle_timeout_ms;
    uint64_t max_sessions;
    uint64_t max_session_processes;
    uint64_t sse_keepalive_ms;

    char *egress;
    char *egress_private;
    uint64_t egress_connections;

    char *command_image;
    char *npx_image;
    char *uvx_image;
    struct strv registries;
    struct strv insecure_registries;
    struct strv registry_mirrors;
    char *registry_ca;
    char *registry_auth_file;
    uint64_t pull_timeout_ms;
    bool prepare_packages;
    uint64_t install_timeout_ms;
    char *install_egress;
    uint64_t install_memory_bytes;
    char *npm_registry;
    char *npm_token;
    char *pypi_index;

    uint64_t max_header_bytes;
    uint64_t max_body_bytes;
    uint64_t max_message_bytes;
    uint64_t max_json_depth;
    uint64_t max_image_bytes;
    uint64_t max_image_entries;
    uint64_t max_log_bytes;
    uint64_t header_timeout_ms;
    uint64_t body_timeout_ms;
    uint64_t write_timeout_ms;
    uint64_t keepalive_timeout_ms;
    uint64_t max_connections;
    uint64_t workspace_connections;
    uint64_t workspace_rate;

    char *fleet_database_url, *fleet_address, *fleet_identity;
    uint64_t fleet_grace_ms;

    char *redis_url;
    char *redis_ca_file;
    char *database_url;
    char *postgres_host;
    char *postgres_port;
    char *postgres_user;
    char *postgres_password;
    char *postgres_db;
    char *postgres_sslmode;
    bool skip_instance_sync;
    uint64_t reconcile_interval_ms;
    char *name_prefix;
    char *owner_label;
    char *network_prefix;
    char *container_runtime;
    char *traefik_entrypoint;
    char *traefik_upstream;
};

/* Fails on the first value that does not parse, and names it. state_dir, data_dir and socket_path
 * are always set, and absolute. Call settings_done() after a failure too. */
MUST_USE int settings_load(struct settings *settings, struct error *err);

/* The same for the paths alone: a command must find the daemon whatever else the shell has set. */
MUST_USE int settings_load_paths(struct settings *settings, struct error *err);

void settings_done(struct settings *settings);

/* Refuses to open a host directory to tenants if it is in or above our own. */
MUST_USE int settings_check_mountable(const struct settings *s, const char *dir, struct error *err);

/* Those before SETTING_LIST are kept as a string. */
enum setting_kind {
    SETTING_TEXT,
    SETTING_SECRET, /* text that is never shown */
    SETTING_URL,    /* http or https; kept without a final slash */
    SETTING_PATH,   /* made absolute */
    SETTING_EGRESS,
    SETTING_RANGES,
    SETTING_LIST,  /* with commas */
    SETTING_PATHS, /* a list of absolute paths */
    SETTING_BOOL,
    SETTING_CHOICE,
    SETTING_COUNT,
    SETTING_BYTES,
    SETTING_CPUS,
    SETTING_DURATION,
};

struct setting {
    const char *name;
    size_t offset;
    enum setting_kind kind;
    const char *fallback; /* or NULL */
    const char *help;
    const char *choices; /* "a|b", in the order of the field's enum */
    uint64_t min, max;   /* a max of 0 is none */
    const char *section; /* on the first row of each group */
};

extern const struct setting settings_table[];
extern const size_t settings_count;

/* Whether keys may be fetched from there: over https, or from this machine. */
MUST_USE int settings_check_provider_url(const char *url, struct error *err);
