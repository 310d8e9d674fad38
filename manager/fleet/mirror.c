#include "manager/fleet/mirror.h"

#include "base/buf.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/str.h"
#include "manager/core/database.h"
#include "manager/fleet/kinds.h"

/* How badly a row in `dirty` needs sending. */
#define WAITING "0"
#define WANTED "1"
#define REQUIRED "2"

static void add_trigger(struct buf *sql, const struct kind *kind, const char *when, const char *row,
                        const char *condition)
{
    buf_addf(sql,
             "CREATE TEMP TRIGGER \"%s %s\" %s ON main.%s WHEN %s BEGIN"
             "  INSERT INTO dirty SELECT '%s', k1, k2, coalesce(workspace, ''), " REQUIRED
             "  FROM out_%s o WHERE k1 = %s.%s AND k2 = %s%s%s AND NOT EXISTS"
             "  (SELECT 1 FROM workspaces w WHERE w.id = o.workspace AND w.away IS NOT NULL)"
             "  ON CONFLICT DO UPDATE SET need = " REQUIRED "; END;",
             kind->name, when, when, kind->table, condition, kind->name, kind->name, row, kind->key,
             kind->subkey ? row : "''", kind->subkey ? "." : "", kind->subkey ?: "");
}

static void add_kind(struct buf *sql, const struct kind *kind)
{
    buf_addf(sql,
             "CREATE TEMP VIEW out_%s AS SELECT %s AS k1, %s AS k2, %s AS workspace, %s AS body,"
             " %s AS entry FROM %s r WHERE %s;",
             kind->name, kind->key, kind->subkey ?: "''", kind->workspace, kind->body ?: "NULL",
             kind->entry ?: "NULL", kind->table, kind->only ?: "true");
    if (kind->news) {
        buf_addf(sql,
                 "CREATE TEMP TRIGGER %s BEFORE INSERT ON main.%s WHEN %s BEGIN"
                 "  INSERT INTO dirty VALUES ('%s', new.%s, '', '', " REQUIRED ")"
                 "  ON CONFLICT DO UPDATE SET need = " REQUIRED "; END;",
                 kind->name, kind->table, kind->news, kind->name, kind->key);
        return;
    }
    add_trigger(sql, kind, "AFTER INSERT", "new", "true");
    add_trigger(sql, kind, "BEFORE DELETE", "old", "true");
    add_trigger(sql, kind, "BEFORE UPDATE", "old", kind->changed ?: "true");
    add_trigger(sql, kind, "AFTER UPDATE", "new", kind->changed ?: "true");
}

static int install(sqlite3 *db, struct error *err)
{
    AUTO_BUF struct buf sql = { 0 };

    buf_add_str(&sql, "CREATE TEMP TABLE dirty (kind TEXT, k1 TEXT, k2 TEXT, workspace TEXT,"
                      " need INTEGER, UNIQUE (kind, k1, k2, workspace));");
    for (const struct kind *kind = kinds; kind->name; kind++)
        add_kind(&sql, kind);
    buf_add_str(&sql, kinds_dependents);

    buf_add_str(&sql, "CREATE TEMP VIEW every_row AS SELECT NULL AS kind, NULL AS k1, NULL AS k2,"
                      " NULL AS workspace WHERE false");
    for (const struct kind *kind = kinds; kind->name; kind++)
        buf_addf(&sql, " UNION ALL SELECT '%s', k1, k2, coalesce(workspace, '') FROM out_%s",
                 kind->name, kind->name);

    buf_add_str(&sql, "; CREATE TEMP VIEW outgoing AS SELECT *, NULL AS body, NULL AS entry"
                      " FROM dirty WHERE false");
    for (const struct kind *kind = kinds; kind->name; kind++)
        buf_addf(&sql,
                 " UNION ALL SELECT d.*, body, entry FROM dirty d LEFT JOIN out_%s o ON o.k1 = d.k1"
                 " AND o.k2 = d.k2 AND coalesce(o.workspace, '') = d.workspace WHERE kind = '%s'",
                 kind->name, kind->name);
    return sql.failed ? error_oom(err) : database_exec(db, sql.data, err);
}

/* A write that is being put together. */
struct write {
    struct mirror *mirror;
    cJSON *epochs, *changes, *keys;
    bool required;
};

static int seal(const struct mirror *mirror, const char *sealed_key, const char *body, char **ret,
                struct error *err)
{
    AUTO_WIPE char *text = NULL;
    AUTO_FREE char *resealed = NULL;
    struct fernet_key key;

    if (fernet_decrypt(mirror->host_key, sealed_key, &text, err) < 0 ||
        fernet_key_parse(text, &key) < 0)
        return error_say(err, EUCLEAN, "the workspace's key in " STORE_FILE " is damaged");
    int r = fernet_reseal(mirror->host_key, &key, body, &resealed, err)
                ?: fernet_encrypt(&key, resealed, ret, err);
    explicit_bzero(&key, sizeof key);
    return r;
}

static int add_change(const struct store_row *row, void *arg, struct error *err)
{
    enum {
        KIND,
        KEY,
        WORKSPACE,
        IS_REQUIRED,
        BODY,
        ENTRY,
        EPOCH,
        STAMP,
        SEALED_KEY,
        NAMES
    };
    struct write *write = arg;
    const char *workspace = store_row_text(row, WORKSPACE), *body = store_row_text(row, BODY);
    const char *entry = store_row_text(row, ENTRY);
    const bool required = store_row_int(row, IS_REQUIRED);
    AUTO_FREE char *sealed = NULL;

    write->required |= required;
    if (*workspace && store_row_int(row, EPOCH) == 0)
        return !required ? 0
                         : error_say(err, EAGAIN,
                                     "workspace %s is in no cell of this host; `bulkhead fleet ls` "
                                     "shows the cells",
                                     workspace);
    if (*workspace && *body &&
        seal(write->mirror, store_row_text(row, SEALED_KEY), body, &sealed, err) < 0)
        return error_code(err);
    write->mirror->stamp = MAX(write->mirror->stamp, (uint64_t)store_row_int(row, STAMP));

    AUTO_JSON cJSON *change =
        link_args("kind", store_row_text(row, KIND), "key", store_row_text(row, KEY), "workspace",
                  *workspace ? workspace : NULL, "body", sealed, NULL);
    bool ok = json_add_bool(change, "required", required) &&
              (!*entry || cJSON_AddRawToObject(change, "entry", entry)) &&
              json_add(write->changes, NULL, take_ptr(change)) &&
              json_add(write->keys, NULL, cJSON_CreateRaw(store_row_text(row, NAMES))) &&
              (!*workspace || json_get(write->epochs, workspace) ||
               json_add_u64(write->epochs, workspace, store_row_int(row, EPOCH)));
    return ok ? 0 : error_oom(err);
}

static int read_need(const struct store_row *row, void *need, UNUSED struct error *err)
{
    *(int64_t *)need = store_row_int(row, 0);
    return 0;
}

static int send_changes(struct write *write, cJSON *args, struct database *database,
                        struct error *err)
{
    struct mirror *mirror = write->mirror;
    AUTO_JSON cJSON *answer = NULL;

    if (!mirror->online)
        return error_say(err, ENOTCONN, "the fleet's database cannot be reached");
    mirror->stamp = MAX(mirror->stamp + 1, clock_wall_ms());
    if (!json_add_u64(args, "stamp", mirror->stamp) ||
        !(mirror->unsure = cJSON_PrintUnformatted(write->keys)))
        return error_oom(err);
    if (link_call(&mirror->link, "write", args, &answer, err) < 0) {
        if (err->code == ENOTCONN)
            mirror->online = false;
        return error_code(err);
    }
    mirror->serial = json_get_u64(answer, "serial", 0);
    return database_run(database,
                        "UPDATE tenures SET stamp = ? WHERE workspace IN"
                        " (SELECT workspace FROM dirty)",
                        &STORE_INT(mirror->stamp), 1, err)
               ?: database_run(database, "DELETE FROM dirty", NULL, 0, err);
}

static int push(struct store_mirror *hooks, struct database *database, bool relaxed,
                struct error *err)
{
    struct mirror *mirror = CONTAINER_OF(hooks, struct mirror, hooks);
    AUTO_JSON cJSON *args = cJSON_CreateObject();
    AUTO_JSON cJSON *keys = cJSON_CreateArray();
    struct write write = { mirror, cJSON_AddObjectToObject(args, "epochs"),
                           cJSON_AddArrayToObject(args, "changes"), keys };
    int64_t need = 0;

    if (database_query(database, "SELECT coalesce(max(need), -1) FROM dirty", read_need, &need,
                       err) < 0)
        return error_code(err);
    mirror->has_backlog = need >= 0;
    if (need <= 0)
        return 0;
    if (!relaxed) {
        int r = database_query(database,
                               "SELECT kind, k1 || iif(k2 = '', '', char(10) || k2), o.workspace,"
                               " need = " REQUIRED ", body, entry, epoch, stamp, key,"
                               " json_array(kind, k1, k2, o.workspace)"
                               " FROM outgoing o LEFT JOIN tenures t ON t.workspace = o.workspace",
                               add_change, &write, err)
                    ?: send_changes(&write, args, database, err);
        mirror->has_backlog = r < 0;
        if (r < 0 && (err->code == ENOTCONN || err->code == ESTALE))
            err->code = EAGAIN;
        if (r == 0 || write.required)
            return r < 0 ? error_code(err) : 0;
    }
    return database_run(database, "UPDATE dirty SET need = " WAITING " WHERE need > " WAITING, NULL,
                        0, err);
}

static void conclude(struct store_mirror *hooks, struct database *database, bool committed)
{
    struct mirror *mirror = CONTAINER_OF(hooks, struct mirror, hooks);
    AUTO_FREE char *unsure = take_ptr(mirror->unsure);
    struct error err;

    if (unsure && !committed &&
        database_run(database,
                     "INSERT OR IGNORE INTO dirty SELECT json_extract(value, '$[0]'),"
                     " json_extract(value, '$[1]'), json_extract(value, '$[2]'),"
                     " json_extract(value, '$[3]'), " WAITING " FROM json_each(?)",
                     &STORE_TEXT(unsure), 1, &err) == 0)
        mirror->has_backlog = true;
}

void mirror_flush(struct store_batch *batch)
{
    store_batch_add(batch, "UPDATE dirty SET need = " WANTED " WHERE need = " WAITING, { 0 });
}

void mirror_add_all(struct store_batch *batch, const char *workspace)
{
    store_batch_add(batch,
                    "REPLACE INTO dirty SELECT *, " REQUIRED " FROM every_row WHERE workspace = ?",
                    STORE_TEXT(workspace ?: ""));
}

void mirror_add_heard(struct store_batch *batch, const char *kind, const char *key)
{
    store_batch_add(batch, "DELETE FROM dirty WHERE kind = ? AND k1 = ? AND workspace = ''",
                    STORE_TEXT(kind), STORE_TEXT(key));
}

void mirror_add_token(struct store_batch *batch, const char *entry)
{
    AUTO_FREE char *list = str_format("[%s]", entry); /* NULL stores nothing */

    store_batch_add_values(
        batch, kind_find("token")->insert,
        (const struct store_value[]){ STORE_TEXT(NULL), STORE_TEXT(list), { 0 } });
}

int mirror_open(const struct mirror *mirror, const struct fernet_key *key, const cJSON *sealed_rows,
                cJSON **ret_rows, struct error *err)
{
    AUTO_JSON cJSON *rows = cJSON_CreateObject();
    const cJSON *row;

    cJSON_ArrayForEach(row, sealed_rows) {
        const char *kind = cJSON_GetStringValue(cJSON_GetArrayItem(row, 0)) ?: "";
        AUTO_FREE char *body = NULL, *resealed = NULL;

        if (!kind_find(kind))
            return error_say(err, EPROTO, "it has rows from a newer release; upgrade this host");
        if (fernet_decrypt(key, cJSON_GetStringValue(cJSON_GetArrayItem(row, 1)) ?: "", &body,
                           err) < 0 ||
            fernet_reseal(key, mirror->host_key, body, &resealed, err) < 0)
            return error_wrap(err, "open one of its rows of the kind %s", kind);
        if (!json_add(json_get(rows, kind) ?: cJSON_AddArrayToObject(rows, kind), NULL,
                      cJSON_Parse(resealed)))
            return error_oom(err);
    }
    *ret_rows = take_ptr(rows);
    return *ret_rows ? 0 : error_oom(err);
}

int mirror_add_rows(struct store_batch *batch, const char *workspace, const cJSON *rows,
                    struct error *err)
{
    for (const struct kind *kind = kinds; kind->name && kind->insert; kind++) {
        const cJSON *list = json_get(rows, kind->name);
        AUTO_FREE char *text = list ? cJSON_PrintUnformatted(list) : strdup("[]");
        const struct store_value values[] = { STORE_TEXT(workspace), STORE_TEXT(text), { 0 } };

        if (!text)
            return error_oom(err);
        if (kind->prune)
            store_batch_add_values(batch, kind->prune, values);
        if (list)
            store_batch_add_values(batch, kind->insert, values);
    }
    store_batch_add(batch, "DELETE FROM dirty WHERE workspace = ?", STORE_TEXT(workspace));
    return 0;
}

int mirror_start(struct mirror *mirror, struct store *store, struct error *err)
{
    mirror->hooks.install = install;
    mirror->hooks.push = push;
    mirror->hooks.conclude = conclude;
    return store_set_mirror(store, &mirror->hooks, err);
}

void mirror_stop(struct mirror *mirror, struct store *store)
{
    struct store_batch *batch = store_batch_new();
    struct error err;

    mirror_flush(batch);
    if (mirror->has_backlog && store_commit_wait(store, take_ptr(batch), &err) < 0)
        log_warn("%s", err.text);
    store_batch_free(batch);
    store_drop_mirror(store);
    link_done(&mirror->link);
}
