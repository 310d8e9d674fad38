#include "manager/confine.h"

#include "base/file.h"
#include "base/log.h"
#include "base/str.h"
#include "cgroup/files.h"
#include "confine/ruleset.h"
#include "manager/core/manager.h"
#include "manager/core/postgres.h"
#include "runtime/manager_fds.h"
#include "runtime/toolchain.h"

#include <libgen.h>
#include <limits.h>

#define READ_FILE LANDLOCK_ACCESS_FS_READ_FILE
#define WRITE_FILE LANDLOCK_ACCESS_FS_WRITE_FILE

static const struct {
    const char *path;
    uint64_t access;
} system_paths[] = {
    /* Libraries, the fetcher's loader, and most toolchains. */
    { "/bin", READ_FILE },
    { "/lib", RULESET_READ | LANDLOCK_ACCESS_FS_EXECUTE },
    { "/lib64", RULESET_READ | LANDLOCK_ACCESS_FS_EXECUTE },
    { "/nix/store", RULESET_READ | LANDLOCK_ACCESS_FS_EXECUTE },
    { "/opt", READ_FILE },
    { "/sbin", READ_FILE },
    { "/usr", RULESET_READ },
    /* Name lookups and certificate authorities. */
    { "/etc", RULESET_READ },
    { "/run/NetworkManager", READ_FILE },
    { "/run/resolvconf", READ_FILE },
    { "/run/systemd/resolve", READ_FILE },
    { "/var/lib/ca-certificates", RULESET_READ },
    /* The sandboxes' usage. A fetcher writes its own oom_score_adj. */
    { "/proc", RULESET_READ | WRITE_FILE },
    { CGROUP_MOUNT, READ_FILE },
    { "/dev/null", READ_FILE | WRITE_FILE },
    { "/dev/urandom", READ_FILE },
};

static void allow_in(struct ruleset *rules, const char *dir, const char *name, uint64_t access)
{
    AUTO_FREE char *path = str_format("%s/%s", dir, name);

    ruleset_allow(rules, path, access);
}

/* A link in it may lead to another disk. One that the account owns is not followed, since a
 * manager that had been taken over could leave it there to widen the rules of the next. */
static void allow_own_directory(struct ruleset *rules, const char *path)
{
    AUTO_CLOSEDIR DIR *dir = opendir(path);
    struct stat st;

    ruleset_allow(rules, path, RULESET_WRITE);
    for (const struct dirent *entry; dir && (entry = dir_next(dir));) {
        if (fstatat(dirfd(dir), entry->d_name, &st, AT_SYMLINK_NOFOLLOW) < 0 ||
            !S_ISLNK(st.st_mode))
            continue;
        if (st.st_uid != getuid())
            allow_in(rules, path, entry->d_name, RULESET_WRITE);
        else
            log_warn("the link %s/%s is not followed out of its directory; give it to root with "
                     "`chown -h`, or mount the directory there",
                     path, entry->d_name);
    }
}

/* An operator's file is renewed by a rename, or by turning a link on the way to it. So the rule is
 * for the directory of the file, and for that of each link, unless it is as high as /var. */
static void allow_renewable(struct ruleset *rules, const char *file)
{
    char path[PATH_MAX];
    struct stat st;

    if (str_empty(file))
        return;
    if (realpath(file, path))
        ruleset_allow(rules, dirname(path), READ_FILE);

    str_copy(path, sizeof path, file);
    bool is_file = true;
    for (char *slash; (slash = strrchr(path, '/')) && slash > path; is_file = false) {
        bool is_link = lstat(path, &st) == 0 && S_ISLNK(st.st_mode);

        *slash = '\0';
        if (is_file || (is_link && strchr(path + 1, '/')))
            ruleset_allow(rules, path, READ_FILE);
    }
}

static int allow_operators_files(struct ruleset *rules, const struct settings *s)
{
    const char *const named[] = {
        s->tls_cert,
        s->tls_key,
        s->fleet_identity,
        s->redis_ca_file,
        s->registry_ca,
        s->otel_certificate,
        s->registry_auth_file,
        getenv("OPENSSL_CONF"),
        getenv("SSL_CERT_FILE"),
        "/etc/hosts",
        "/etc/resolv.conf",
    };
    AUTO_STRV struct strv database = { 0 };
    AUTO_STRV struct strv authorities = { 0 };
    AUTO_STRV struct strv programs = { 0 };

    if (postgres_list_files(s, &database) < 0 ||
        strv_split(&authorities, getenv("SSL_CERT_DIR") ?: "", ":") < 0 ||
        toolchain_list_places(&programs) < 0)
        return -ENOMEM;

    for (size_t i = 0; i < ARRAY_LEN(named); i++)
        allow_renewable(rules, named[i]);
    STRV_FOREACH(file, &database)
        allow_renewable(rules, file);
    STRV_FOREACH(dir, &authorities)
        ruleset_allow(rules, dir, RULESET_READ);
    STRV_FOREACH(place, &programs)
        ruleset_allow(rules, place, READ_FILE);

    /* Such a home is allowed already, and its links are not to be trusted. */
    const char *home = getenv("HOME");
    if (str_empty(home) || path_within(home, s->state_dir) || path_within(home, s->data_dir))
        return 0;
    allow_in(rules, home, ".config/containers", RULESET_READ);
    if (postgres_is_configured(s) || s->fleet_database_url) {
        allow_in(rules, home, ".pg_service.conf", READ_FILE);
        allow_in(rules, home, ".pgpass", READ_FILE);
        allow_in(rules, home, ".postgresql", READ_FILE);
    }
    return 0;
}

int confine_manager(struct manager *manager, struct error *err)
{
    const struct settings *s = &manager->settings;
    struct ruleset rules = ruleset_new();

    for (size_t i = 0; i < ARRAY_LEN(system_paths); i++)
        ruleset_allow(&rules, system_paths[i].path, system_paths[i].access);
    ruleset_allow(&rules, "/proc/self/exe", READ_FILE);
    ruleset_allow_fd(&rules, MANAGER_FD_FETCHER, RULESET_RUN);
    allow_own_directory(&rules, s->state_dir);
    if (!streq(s->data_dir, s->state_dir))
        allow_own_directory(&rules, s->data_dir);

    /* A single user's command may be a script anywhere, whose first line names its interpreter. */
    if (s->single_user)
        ruleset_allow(&rules, "/", RULESET_READ);
    else if (allow_operators_files(&rules, s) < 0)
        rules.failure = rules.failure ?: ENOMEM;
    return ruleset_enter(&rules, err) < 0 ? error_wrap(err, "confine the manager") : 0;
}
