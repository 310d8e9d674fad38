#include "manager/routes/snapshot.h"

#include "base/file.h"
#include "base/str.h"
#include "config.h"
#include "manager/core/manager.h"
#include "manager/core/store.h"
#include "manager/routes/internal.h"
#include "manager/tenant/grants.h"
#include "manager/tenant/secrets_internal.h"
#include "manager/tenant/token.h"
#include "runtime/files.h"
#include "runtime/sandbox_config.h"

#include <endian.h>
#include <inttypes.h>

#define VERSION 2
#define FRAME_MAGIC 0x184D2A5BU
#define TEXT_MAX_BYTES (256 * MIB)
#define PACKAGE_RECORD_MAX_BYTES (64 * KIB)

#define DAMAGED_TEXT "this is damaged, or not a file that 'bulkhead backup --workspace' wrote"

/* A row is an array of the columns that are selected. ?1 is the workspace, and ?2 the rows. */
#define COLUMN(n) "json_extract(value, '$[" #n "]')"
#define OF_ITS_INSTANCES " IN (SELECT id FROM instances WHERE workspace = ?1)"

enum {
    INSTANCE_ID,
    INSTANCE_KEY,
    INSTANCE_RECORD,
    SECRET_SEALED = 1,
    TOKEN_ID = 0,
};

static const struct table {
    const char *name, *select, *insert;
} tables[] = {
    { "workspaces", "SELECT json_array(grants, created_at_ms) FROM workspaces WHERE id = ?1",
      "UPDATE workspaces SET removing = 0, grants = json_extract(?2, '$[0][0]'),"
      " created_at_ms = json_extract(?2, '$[0][1]') WHERE id = ?1" },
    { "instances",
      "SELECT json_array(id, key, record) FROM instances WHERE workspace = ?1 ORDER BY rowid",
      "INSERT INTO instances (workspace, id, key, record)"
      " SELECT ?1, " COLUMN(0) "," COLUMN(1) "," COLUMN(2) " FROM json_each(?2)" },
    { "secrets", "SELECT json_array(name, sealed, updated_at_ms) FROM secrets WHERE workspace = ?1",
      "INSERT INTO secrets (workspace, name, sealed, updated_at_ms)"
      " SELECT ?1, " COLUMN(0) "," COLUMN(1) "," COLUMN(2) " FROM json_each(?2)" },
    /* A person whom this host has removed gets no token back, nor does one that they made. */
    { "tokens",
      "SELECT json_array(id, hash, name, role, instances, created_at_ms, user, maker, sponsor,"
      " expires_at_ms, used_at_ms) FROM tokens WHERE workspace = ?1 ORDER BY rowid",
      "INSERT INTO tokens (workspace, id, hash, name, role, instances, created_at_ms, user, maker,"
      " sponsor, expires_at_ms, used_at_ms) SELECT ?1, " COLUMN(0) "," COLUMN(1) "," COLUMN(2) "," COLUMN(3) "," COLUMN(4) "," COLUMN(
          5) "," COLUMN(6) "," COLUMN(7) "," COLUMN(8) "," COLUMN(9) "," COLUMN(10) " FROM "
                                                                                    "json_each(?2)"
                                                                                    " WHERE NOT "
                                                                                    "EXISTS "
                                                                                    "(SELECT 1 "
                                                                                    "FROM people "
                                                                                    "WHERE "
                                                                                    "removed_at_ms "
                                                                                    "> 0"
                                                                                    " AND "
                                                                                    "people.name "
                                                                                    "IN (" COLUMN(6) "," COLUMN(
                                                                                        8) "))" },
    { "tool_pins",
      "SELECT json_array(instance_id, tool, approved, pending) FROM tool_pins"
      " WHERE instance_id" OF_ITS_INSTANCES,
      "INSERT INTO tool_pins (instance_id, tool, approved, pending)"
      " SELECT " COLUMN(0) "," COLUMN(1) "," COLUMN(2) "," COLUMN(3) " FROM json_each(?2)"
                                                                     " WHERE " COLUMN(0)
                                                                         OF_ITS_INSTANCES },
};

struct keys {
    const struct fernet_key *from, *to;
};

static const char *text_at(const cJSON *row, int column)
{
    return cJSON_GetStringValue(cJSON_GetArrayItem(row, column)) ?: "";
}

/* Takes `text` over, which is NULL for want of memory. */
static int replace_text(cJSON *item, char *text, struct error *err)
{
    AUTO_FREE char *owned = text;

    return owned && cJSON_SetValuestring(item, owned) ? 0 : error_oom(err);
}

/* A mark before the token, as a bound secret has, stays. What cannot be opened stays damaged, but
 * is not passed on, since the other side might have the key to it. */
static int reseal(const struct keys *keys, cJSON *item, struct error *err)
{
    const char *old = cJSON_GetStringValue(item);
    const char *token = old && strrchr(old, ':') ? strrchr(old, ':') + 1 : old;
    AUTO_WIPE char *text = NULL;
    AUTO_FREE char *sealed = NULL;

    if (!old)
        return 0;
    int r = fernet_decrypt(keys->from, token, &text, err);
    if (r == -ENOMEM || (r == 0 && fernet_encrypt(keys->to, text, &sealed, err) < 0))
        return error_code(err);
    return replace_text(item, str_format("%.*s%s", (int)(token - old), old, sealed ?: "damaged"),
                        err);
}

static int reseal_record(const struct keys *keys, cJSON *item, struct error *err)
{
    const char *text = cJSON_GetStringValue(item);
    AUTO_JSON cJSON *record = NULL;
    const cJSON *earlier;

    int r = text ? json_parse(text, strlen(text), JSON_DEFAULT_DEPTH, &record, err) : 0;
    if (!record)
        return !text || r == -ENOMEM ? r : replace_text(item, strdup("damaged"), err);
    cJSON_ArrayForEach(earlier, json_get(record, "history"))
        if (reseal(keys, json_get(earlier, "sealed_spec"), err) < 0)
            return error_code(err);
    if (reseal(keys, json_get(record, "sealed_spec"), err) < 0)
        return error_code(err);
    return replace_text(item, cJSON_PrintUnformatted(record), err);
}

static int reseal_rows(const struct keys *keys, cJSON *rows, struct error *err)
{
    const cJSON *row;

    cJSON_ArrayForEach(row, json_get(rows, "instances"))
        if (reseal_record(keys, cJSON_GetArrayItem(row, INSTANCE_RECORD), err) < 0)
            return error_code(err);
    cJSON_ArrayForEach(row, json_get(rows, "secrets"))
        if (reseal(keys, cJSON_GetArrayItem(row, SECRET_SEALED), err) < 0)
            return error_code(err);
    return 0;
}

static int parse_key(const char *text, struct fernet_key *ret_key, struct error *err)
{
    if (fernet_key_parse(text, ret_key) < 0)
        return error_say(
            err, EINVAL,
            "a backup's key is 32 bytes in base64; `openssl rand -base64 32` makes one");
    return 0;
}

static int try_on_data_key(const struct store_row *row, void *key, struct error *err)
{
    AUTO_WIPE char *text = NULL;

    if (fernet_decrypt(key, store_row_text(row, 0), &text, err) < 0)
        return 0;
    return error_say(err, EINVAL,
                     "that is the host's key, which must not leave with a workspace; "
                     "`openssl rand -base64 32` makes another");
}

int snapshot_check_key(struct manager *manager, const char *text, struct error *err)
{
    struct fernet_key key;

    return parse_key(text, &key, err)
               ?: store_read(manager->store, "SELECT value FROM meta WHERE name = 'data_key'",
                             try_on_data_key, &key, err);
}

static int add_row(const struct store_row *row, void *rows, struct error *err)
{
    return json_add(rows, NULL, cJSON_Parse(store_row_text(row, 0))) ? 0 : error_oom(err);
}

static int open_packages(const struct workspace *workspace, struct error *err)
{
    AUTO_FREE char *path = str_format("%s/" FILES_PACKAGES_DIR "/%u",
                                      workspace->manager->settings.data_dir, workspace->slot);

    return path ? dir_make(AT_FDCWD, path, S_IRWXU, err) : error_oom(err);
}

static bool is_package(const char *name)
{
    return name && str_after(name, SANDBOX_OWN_VOLUME_PREFIX) && sandbox_volume_name_is_valid(name);
}

/* The records go before the files: one that is complete then has complete files. */
int snapshot_read_packages(const struct workspace *workspace, cJSON *records, struct error *err)
{
    AUTO_CLOSE int fd = open_packages(workspace, err);
    if (fd < 0)
        return fd;
    AUTO_CLOSEDIR DIR *dir = fd_opendir(fd);
    if (!dir)
        return error_set(err, errno, "list the packages");

    for (const struct dirent *entry; (entry = dir_next(dir));) {
        AUTO_FREE char *text = NULL;

        if (!is_package(entry->d_name))
            continue;
        ssize_t r = file_read(fd, entry->d_name, PACKAGE_RECORD_MAX_BYTES, &text, err);
        if (r < 0 && r != -ENOENT)
            return error_code(err);
        if (!json_add_str(records, entry->d_name, text))
            return error_oom(err);
    }
    return 0;
}

int snapshot_write_packages(const struct workspace *workspace, const cJSON *records,
                            struct error *err)
{
    AUTO_CLOSE int fd = open_packages(workspace, err);
    const cJSON *record;

    if (fd < 0)
        return fd;
    cJSON_ArrayForEach(record, records) {
        if (!is_package(record->string) || !cJSON_IsString(record))
            return error_say(err, EINVAL, DAMAGED_TEXT);
        if (file_replace(fd, record->string, record->valuestring, strlen(record->valuestring),
                         S_IRUSR | S_IWUSR, err) < 0)
            return error_code(err);
    }
    return 0;
}

static int read_rows(const struct workspace *workspace, cJSON *rows, struct error *err)
{
    for (const struct table *table = tables; table < tables + ARRAY_LEN(tables); table++)
        if (store_read_for(workspace->manager->store, table->select, workspace->id, add_row,
                           cJSON_AddArrayToObject(rows, table->name), err) < 0)
            return error_code(err);
    return snapshot_read_packages(workspace, cJSON_AddObjectToObject(rows, "packages"), err);
}

static int add_frame(const cJSON *json, struct buf *out, struct error *err)
{
    AUTO_WIPE char *text = cJSON_PrintUnformatted(json);
    if (!text)
        return error_oom(err);
    if (strlen(text) > TEXT_MAX_BYTES)
        return error_say(err, E2BIG, "the workspace has stored too much for a backup of its own");

    const uint32_t head[] = { htole32(FRAME_MAGIC), htole32((uint32_t)strlen(text)) };
    buf_add(out, head, sizeof head);
    buf_add_str(out, text);
    return out->failed ? error_oom(err) : 0;
}

int snapshot_take(const struct workspace *workspace, const char *given, struct buf *out,
                  cJSON **ret_rows, struct error *err)
{
    AUTO_JSON cJSON *rows = cJSON_CreateObject();
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    AUTO_FREE char *sealed = NULL;
    char made[FERNET_KEY_TEXT_SIZE];
    struct fernet_key key;
    const struct keys keys = { &workspace->manager->secrets->keyring.data, &key };

    fernet_key_generate(made);
    if (parse_key(given ?: made, &key, err) < 0 || read_rows(workspace, rows, err) < 0 ||
        reseal_rows(&keys, rows, err) < 0)
        return error_code(err);

    AUTO_FREE char *text = cJSON_PrintUnformatted(rows);
    if (!text)
        return error_oom(err);
    if (fernet_encrypt(&key, text, &sealed, err) < 0)
        return error_code(err);
    if (!json_add_u64(json, "version", VERSION) ||
        !json_add_str(json, "release", BULKHEAD_VERSION) ||
        !json_add_str(json, "workspace_id", workspace->id) ||
        !json_add_str(json, "key", given ? NULL : made) || !json_add_str(json, "sealed", sealed))
        return error_oom(err);
    *ret_rows = take_ptr(rows);
    return add_frame(json, out, err);
}

ssize_t snapshot_length(const uint8_t head[SNAPSHOT_HEAD_BYTES], struct error *err)
{
    uint32_t words[2];

    memcpy(words, head, sizeof words);
    if (le32toh(words[0]) != FRAME_MAGIC || le32toh(words[1]) > TEXT_MAX_BYTES)
        return error_say(err, EINVAL,
                         DAMAGED_TEXT
                         "; a whole host's is for `bulkhead restore` without --workspace");
    return le32toh(words[1]);
}

static int check_envelope(const cJSON *json, const char *workspace_id, const char *given,
                          struct error *err)
{
    const uint64_t version = json_get_u64(json, "version", 0);
    const char *id = json_get_str(json, "workspace_id");

    if (version > VERSION)
        return error_say(err, EPROTO,
                         "the backup has format version %" PRIu64 ", and this release reads "
                         "version %d; restore it with Bulkhead %.32s or later",
                         version, VERSION, json_get_str(json, "release") ?: "?");
    if (version != VERSION || !id || !json_get_str(json, "sealed"))
        return error_say(err, EINVAL, DAMAGED_TEXT);
    if (!streq(id, workspace_id))
        return error_say(err, EINVAL, "this is a backup of workspace %.128s, not of %.128s", id,
                         workspace_id);
    if (!given && !json_get_str(json, "key"))
        return error_say(err, ENOKEY, "the backup's key was kept apart; give it with --key-file");
    return 0;
}

int snapshot_open(struct manager *manager, const char *workspace_id, const char *given,
                  const char *text, size_t length, cJSON **ret_rows, struct error *err)
{
    AUTO_JSON cJSON *json = NULL;
    AUTO_JSON cJSON *rows = NULL;
    AUTO_WIPE char *plain = NULL;
    struct fernet_key key;

    if (api_parse_json(text, length, JSON_DEFAULT_DEPTH, &json, err) < 0)
        return error_say(err, EINVAL, DAMAGED_TEXT);
    if (check_envelope(json, workspace_id, given, err) < 0 ||
        parse_key(given ?: json_get_str(json, "key"), &key, err) < 0)
        return error_code(err);
    if (fernet_decrypt(&key, json_get_str(json, "sealed"), &plain, err) < 0 ||
        json_parse(plain, strlen(plain), JSON_DEFAULT_DEPTH, &rows, err) < 0)
        return error_say(err, EINVAL, "the backup is damaged%s",
                         given ? ", or has another key" : "");
    for (const struct table *table = tables; table < tables + ARRAY_LEN(tables); table++)
        if (!cJSON_IsArray(json_get(rows, table->name)))
            return error_say(err, EINVAL, DAMAGED_TEXT);
    if (reseal_rows(&(struct keys){ &key, &manager->secrets->keyring.data }, rows, err) < 0)
        return error_code(err);
    *ret_rows = take_ptr(rows);
    return 0;
}

static int parse_grants(const cJSON *rows, struct workspace_grants *grants, struct error *err)
{
    const char *text = text_at(cJSON_GetArrayItem(json_get(rows, "workspaces"), 0), 0);
    AUTO_JSON cJSON *json = NULL;

    if (json_parse(text, strlen(text), JSON_DEFAULT_DEPTH, &json, err) < 0 || !cJSON_IsObject(json))
        return error_say(err, EINVAL, DAMAGED_TEXT);
    return grants_parse(json, grants, err);
}

int snapshot_check_fits(struct manager *manager, const cJSON *rows, struct error *err)
{
    CLEANUP(grants_done) struct workspace_grants grants = { 0 };
    const cJSON *row;

    if (parse_grants(rows, &grants, err) < 0 ||
        grants_check_on_host(&manager->settings, &grants, err) < 0)
        return error_wrap(err, "the workspace's grants");
    cJSON_ArrayForEach(row, json_get(rows, "instances")) {
        const char *id = text_at(row, INSTANCE_ID), *key = text_at(row, INSTANCE_KEY);

        if (!*id || strlen(id) > INSTANCE_ID_MAX || strlen(key) != INSTANCE_KEY_DIGITS ||
            !sandbox_key_is_valid(key))
            return error_say(err, EINVAL, DAMAGED_TEXT);
        if (instance_check_vacant(manager, id, key, err) < 0)
            return error_code(err);
    }
    cJSON_ArrayForEach(row, json_get(rows, "tokens")) {
        const char *id = text_at(row, TOKEN_ID);

        if (strlen(id) != TOKEN_ID_LENGTH || id[strspn(id, "0123456789abcdef")])
            return error_say(err, EINVAL, DAMAGED_TEXT);
        if (token_find(manager, id))
            return error_say(err, EEXIST, "this host has a token with the id %s; revoke that", id);
    }
    return 0;
}

void snapshot_list_keys(const cJSON *rows, struct buf *out)
{
    const cJSON *row;

    cJSON_ArrayForEach(row, json_get(rows, "instances"))
        if (sandbox_key_is_valid(text_at(row, INSTANCE_KEY)))
            buf_addf(out, "%s\n", text_at(row, INSTANCE_KEY));
}

static int store_rows(const struct workspace *workspace, const cJSON *rows, struct error *err)
{
    struct store_batch *batch = store_batch_new();

    for (const struct table *table = tables; table < tables + ARRAY_LEN(tables); table++) {
        AUTO_FREE char *text = cJSON_PrintUnformatted(json_get(rows, table->name));
        if (!text) {
            store_batch_free(batch);
            return error_oom(err);
        }
        store_batch_add_values(
            batch, table->insert,
            (const struct store_value[]){ STORE_TEXT(workspace->id), STORE_TEXT(text), { 0 } });
    }
    return store_commit_wait(workspace->manager->store, batch, err);
}

int snapshot_install(struct workspace *workspace, const cJSON *rows, struct error *err)
{
    const cJSON *own = cJSON_GetArrayItem(json_get(rows, "workspaces"), 0);
    struct manager *manager = workspace->manager;

    if (workspace->removal || manager->exiting)
        return error_say(err, ECANCELED,
                         "the workspace was removed meanwhile, or the daemon stops");
    if (snapshot_check_fits(manager, rows, err) < 0 ||
        parse_grants(rows, &workspace->grants, err) < 0 ||
        snapshot_write_packages(workspace, json_get(rows, "packages"), err) < 0 ||
        store_rows(workspace, rows, err) < 0)
        return error_code(err);

    workspace->removing = false;
    workspace->created_at_ms = (uint64_t)MAX(cJSON_GetNumberValue(cJSON_GetArrayItem(own, 1)), 0);
    workspace_tell_fronts(workspace);
    if (token_load(manager, workspace->id, err) < 0 ||
        secrets_load(manager, workspace->id, err) < 0 ||
        instance_load_workspace(workspace, err) < 0)
        return error_hint(err, "the workspace is stored, and a reload brings all of it up");
    return 0;
}
