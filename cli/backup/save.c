/* What a backup holds. The database is copied at one instant, and decides the rest: only the
 * workspaces, instances and people's copies that it knows have their files saved. */
#include "cli/backup/archiver.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/json.h"
#include "base/str.h"
#include "base/units.h"
#include "cli/backup/pack.h"
#include "config.h"
#include "manager/core/store.h"
#include "manager/tenant/secrets.h"
#include "manager/tenant/token.h"
#include "runtime/files.h"
#include "runtime/image/catalog.h"
#include "runtime/image/layers.h"

#include <inttypes.h>
#include <sqlite3.h>
#include <sys/file.h>

#define BUSY_TIMEOUT_MS 30000

/* Each row starts with a slot, followed by a slash and what identifies its user. */
#define WORKSPACE_ROWS "SELECT slot || '/' || created_at_ms || '/' || id AS row FROM workspaces"
#define INSTANCE_ROWS                                       \
    "SELECT slot || '/' || key FROM instances, workspaces " \
    "WHERE workspaces.id = instances.workspace ORDER BY slot"
#define COPY_ROWS                                        \
    "SELECT slot || '/' || key FROM copies, workspaces " \
    "WHERE workspaces.id = copies.home ORDER BY slot"

struct save {
    const struct archiver_options *options;
    struct pack *pack;
    sqlite3 *db;
    struct strv workspaces, instances, copies;
};

static void save_done(struct save *save)
{
    pack_free(save->pack);
    sqlite3_close(save->db);
    strv_done(&save->workspaces);
    strv_done(&save->instances);
    strv_done(&save->copies);
}

static int database_failure(const struct save *save, struct error *err)
{
    return error_say(err, EIO, "read " STORE_FILE ": %s", sqlite3_errmsg(save->db));
}

static int add_row(void *rows, UNUSED int count, char **values, UNUSED char **names)
{
    return strv_add(rows, values[0] ?: "") < 0;
}

static int query(const struct save *save, const char *sql, struct strv *rows, struct error *err)
{
    return sqlite3_exec(save->db, sql, add_row, rows, NULL) == SQLITE_OK
               ? 0
               : database_failure(save, err);
}

static int save_manifest(const struct save *save, struct error *err)
{
    AUTO_JSON cJSON *manifest = cJSON_CreateObject();
    AUTO_FREE char *text = NULL;

    if (!json_add_u64(manifest, "version", BACKUP_VERSION) ||
        !json_add_str(manifest, "release", BULKHEAD_VERSION) ||
        !json_add_time(manifest, "created_at", clock_wall_ms()) ||
        !json_add_bool(manifest, "single_user", save->options->single_user) ||
        !(text = cJSON_Print(manifest)))
        return error_oom(err);
    return pack_bytes(save->pack, BACKUP_MANIFEST, text, strlen(text), err);
}

/* The database is migrated only by a daemon, so it may be from before there were any. */
static int list_copies(struct save *save, struct error *err)
{
    AUTO_STRV struct strv tables = { 0 };

    if (query(save, "SELECT name FROM sqlite_master WHERE name = 'copies'", &tables, err) < 0)
        return error_code(err);
    return tables.len > 0 ? query(save, COPY_ROWS, &save->copies, err) : 0;
}

/* A reader sees one instant of a database in WAL mode, and holds up no writer. */
static int save_database(struct save *save, struct error *err)
{
    sqlite3_int64 size = 0;

    if (fchdir(ARCHIVER_FD_STATE) < 0)
        return error_set(err, errno, "enter the state directory");
    if (sqlite3_open_v2(STORE_FILE, &save->db, SQLITE_OPEN_READWRITE, NULL) != SQLITE_OK ||
        sqlite3_busy_timeout(save->db, BUSY_TIMEOUT_MS) != SQLITE_OK)
        return database_failure(save, err);
    if (query(save, "BEGIN;" WORKSPACE_ROWS " WHERE NOT removing", &save->workspaces, err) < 0 ||
        query(save, INSTANCE_ROWS, &save->instances, err) < 0 || list_copies(save, err) < 0)
        return error_code(err);

    unsigned char *image = sqlite3_serialize(save->db, "main", &size, 0);
    int r = image ? query(save, "COMMIT", NULL, err) : database_failure(save, err);
    if (r == 0)
        r = pack_bytes(save->pack, BACKUP_STATE "/" STORE_FILE, image, (size_t)size, err);
    sqlite3_free(image);
    return r;
}

static int save_keys(const struct save *save, struct error *err)
{
    if (faccessat(ARCHIVER_FD_STATE, SECRETS_KEY_FILE, F_OK, 0) < 0)
        archiver_tell("warning: there is no " SECRETS_KEY_FILE "; to read the backup's secrets, a "
                      "daemon needs the same SECRET_MANAGER_ENCRYPTION_KEY");
    if (pack_tree(save->pack, ARCHIVER_FD_STATE, SECRETS_KEY_FILE,
                  BACKUP_STATE "/" SECRETS_KEY_FILE, err) < 0)
        return error_code(err);
    return pack_tree(save->pack, ARCHIVER_FD_STATE, TOKEN_ADMIN_FILE,
                     BACKUP_STATE "/" TOKEN_ADMIN_FILE, err);
}

/* Keys are random and never come back, so these are the snapshot's instances or nobody's. */
static int save_instance_files(const struct save *save, const struct strv *rows, struct error *err)
{
    STRV_FOREACH(instance, rows) {
        AUTO_FREE char *path =
            str_format(BACKUP_STATE "/" FILES_SANDBOXES_DIR "/%s/upper", instance);
        if (!path)
            return error_oom(err);
        if (pack_tree(save->pack, ARCHIVER_FD_STATE, strchr(path, '/') + 1, path, err) < 0)
            return error_code(err);
    }
    return 0;
}

/* A slot is used again. If its workspace still exists after the directory was opened, the directory
 * is that workspace's, and not a successor's whose files a restore would hand to it. */
static int still_exists(const struct save *save, const char *workspace, struct error *err)
{
    char *sql = sqlite3_mprintf(WORKSPACE_ROWS " WHERE slot = %lu AND row = %Q",
                                strtoul(workspace, NULL, 10), workspace);
    AUTO_STRV struct strv rows = { 0 };

    int r = sql ? query(save, sql, &rows, err) : error_oom(err);
    sqlite3_free(sql);
    return r < 0 ? r : rows.len > 0;
}

static int save_slot(const struct save *save, const char *workspace, const char *parent,
                     struct error *err)
{
    AUTO_FREE char *path =
        str_format(BACKUP_DATA "/%s/%.*s", parent, (int)strcspn(workspace, "/"), workspace);
    if (!path)
        return error_oom(err);
    AUTO_CLOSE int fd =
        openat(ARCHIVER_FD_DATA, strchr(path, '/') + 1, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return errno == ENOENT ? 0 : error_set(err, errno, "open %s", path);

    int r = still_exists(save, workspace, err);
    if (r == 0)
        return error_say(err, EAGAIN, "a workspace was deleted meanwhile; run the backup again");
    return r < 0 ? r : pack_tree(save->pack, fd, ".", path, err);
}

/* A package's record goes before its files, which lie among the volumes: a record that is complete
 * then has complete files. */
static int save_volumes(const struct save *save, struct error *err)
{
    STRV_FOREACH(workspace, &save->workspaces)
        if (save_slot(save, workspace, FILES_PACKAGES_DIR, err) < 0 ||
            save_slot(save, workspace, FILES_VOLUMES_DIR, err) < 0)
            return error_code(err);
    return 0;
}

/* The store's lock keeps a layer from being removed halfway. A pull waits for it, to publish. */
static int save_images(const struct save *save, struct error *err)
{
    AUTO_CLOSE int fd = openat(ARCHIVER_FD_DATA, CATALOG_DIR, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (fd < 0 || flock(fd, LOCK_SH) < 0)
        return errno == ENOENT ? 0 : error_set(err, errno, "lock the image store");
    if (pack_tree(save->pack, fd, "records", BACKUP_DATA "/" CATALOG_DIR "/records", err) < 0)
        return error_code(err);
    return pack_tree(save->pack, ARCHIVER_FD_DATA, LAYERS_DIR, BACKUP_DATA "/" LAYERS_DIR, err);
}

/* Leaves out the hidden one that each copy has. */
static size_t count_workspaces(const struct save *save)
{
    size_t count = 0;

    STRV_FOREACH(workspace, &save->workspaces)
        count += !strstr(workspace, "/~~");
    return count;
}

int archiver_save(const struct archiver_options *options, struct error *err)
{
    CLEANUP(save_done) struct save save = { .options = options };
    char size[UNITS_TEXT_SIZE];
    uint64_t files, bytes;

    if (pack_new(ARCHIVER_FD_ARCHIVE, &save.pack, err) < 0 || save_manifest(&save, err) < 0 ||
        save_database(&save, err) < 0 || save_keys(&save, err) < 0 ||
        save_instance_files(&save, &save.instances, err) < 0 ||
        save_instance_files(&save, &save.copies, err) < 0 || save_volumes(&save, err) < 0 ||
        (!options->no_images && save_images(&save, err) < 0) ||
        pack_finish(save.pack, &files, &bytes, err) < 0)
        return error_code(err);

    archiver_tell("Workspaces: %zu, instances: %zu, files: %" PRIu64 " (%s before compression).",
                  count_workspaces(&save), save.instances.len, files, format_bytes(bytes, size));
    return 0;
}
