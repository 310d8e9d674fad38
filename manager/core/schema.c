/* The tables. A database's user_version is the number of migrations that it has been through, so a
 * migration that has been released is never edited: a change is one more entry. */
#include "manager/core/database.h"

#include <stdio.h>

static const char *const migrations[] = {
    "CREATE TABLE meta ("
    "    name TEXT PRIMARY KEY,"
    "    value TEXT NOT NULL);"

    "CREATE TABLE workspaces ("
    "    id TEXT PRIMARY KEY,"
    "    slot INTEGER NOT NULL UNIQUE,"
    "    grants TEXT NOT NULL," /* JSON */
    "    removing INTEGER NOT NULL DEFAULT 0,"
    "    created_at_ms INTEGER NOT NULL);"

    "CREATE TABLE instances ("
    "    id TEXT PRIMARY KEY,"
    "    workspace TEXT NOT NULL,"
    "    key TEXT NOT NULL UNIQUE,"
    "    record TEXT NOT NULL);" /* JSON */

    /* Deleted instances whose files are not gone yet. */
    "CREATE TABLE graves ("
    "    key TEXT PRIMARY KEY,"
    "    slot INTEGER NOT NULL);"

    "CREATE TABLE tokens ("
    "    id TEXT PRIMARY KEY,"
    "    workspace TEXT NOT NULL REFERENCES workspaces ON DELETE CASCADE,"
    "    hash TEXT NOT NULL UNIQUE,"
    "    name TEXT NOT NULL,"
    "    role TEXT NOT NULL,"
    "    instances TEXT NOT NULL," /* a JSON array; empty for all */
    "    created_at_ms INTEGER NOT NULL);"

    "CREATE TABLE secrets ("
    "    workspace TEXT NOT NULL REFERENCES workspaces ON DELETE CASCADE,"
    "    name TEXT NOT NULL,"
    "    sealed TEXT NOT NULL,"
    "    updated_at_ms INTEGER NOT NULL,"
    "    PRIMARY KEY (workspace, name));"

    /* Events that Redis has not confirmed yet. */
    "CREATE TABLE outbox ("
    "    sequence INTEGER PRIMARY KEY,"
    "    channel TEXT NOT NULL,"
    "    message TEXT NOT NULL);"

    /* Instances that were deleted on purpose while AgentArea's table may still list them. */
    "CREATE TABLE dismissed (id TEXT PRIMARY KEY) WITHOUT ROWID;"

    "CREATE TABLE tool_pins ("
    "    instance_id TEXT NOT NULL,"
    "    tool TEXT NOT NULL,"
    "    approved TEXT," /* canonical JSON, as is pending */
    "    pending TEXT,"
    "    PRIMARY KEY (instance_id, tool));"

    /* Sessions, and what a sleeping instance answers from. */
    "CREATE TABLE mcp_records ("
    "    instance_key TEXT NOT NULL,"
    "    name TEXT NOT NULL,"
    "    body TEXT NOT NULL," /* JSON */
    "    PRIMARY KEY (instance_key, name)) WITHOUT ROWID;"

    "CREATE TRIGGER instance_deleted AFTER DELETE ON instances BEGIN"
    "    DELETE FROM tool_pins WHERE instance_id = old.id;"
    "    DELETE FROM mcp_records WHERE instance_key = old.key;"
    "END;"

    /* A server that is stopping may still have had a record written. */
    "CREATE TRIGGER grave_deleted AFTER DELETE ON graves BEGIN"
    "    DELETE FROM mcp_records WHERE instance_key = old.key;"
    "END;",

    /* A person's token may belong to no workspace. */
    "CREATE TABLE new_tokens ("
    "    id TEXT PRIMARY KEY,"
    "    workspace TEXT REFERENCES workspaces ON DELETE CASCADE,"
    "    hash TEXT NOT NULL UNIQUE,"
    "    name TEXT NOT NULL,"
    "    role TEXT NOT NULL,"
    "    instances TEXT NOT NULL,"
    "    created_at_ms INTEGER NOT NULL,"
    "    user TEXT,"
    "    maker TEXT,"
    "    sponsor TEXT,"
    "    expires_at_ms INTEGER NOT NULL DEFAULT 0,"
    "    used_at_ms INTEGER NOT NULL DEFAULT 0);"
    "INSERT INTO new_tokens (id, workspace, hash, name, role, instances, created_at_ms)"
    "    SELECT * FROM tokens ORDER BY rowid;"
    "DROP TABLE tokens;"
    "ALTER TABLE new_tokens RENAME TO tokens;"

    "CREATE TABLE people ("
    "    name TEXT PRIMARY KEY,"
    "    sign_in_id TEXT,"
    "    groups TEXT NOT NULL," /* one on each line */
    "    seen_at_ms INTEGER NOT NULL,"
    "    removed_at_ms INTEGER NOT NULL) WITHOUT ROWID;",

    /* Each person's own instance of a per_user one, with their secrets. */
    "CREATE TABLE copies ("
    "    key TEXT PRIMARY KEY,"
    "    parent_key TEXT NOT NULL,"
    "    user TEXT NOT NULL,"
    "    home TEXT NOT NULL,"    /* a workspace */
    "    sealed TEXT NOT NULL);" /* JSON */

    "CREATE TRIGGER copy_deleted AFTER DELETE ON copies BEGIN"
    "    DELETE FROM mcp_records WHERE instance_key = old.key;"
    "    INSERT OR IGNORE INTO graves SELECT old.key, slot FROM workspaces WHERE id = old.home;"
    "END;",

    /* For a fleet. A workspace that is away is not served here; the column names it, or for a
     * copy's home the workspace that it belongs to. */
    "ALTER TABLE workspaces ADD COLUMN away TEXT;"

    "CREATE TABLE tenures ("
    "    workspace TEXT PRIMARY KEY,"
    "    epoch INTEGER NOT NULL," /* of the rows that are here; 0 once they have been deleted */
    "    stamp INTEGER NOT NULL,"
    "    key TEXT NOT NULL) WITHOUT ROWID;"

    /* The fleet's directory, for a start without its database. */
    "CREATE TABLE fleet_entries ("
    "    kind TEXT NOT NULL,"
    "    key TEXT NOT NULL,"
    "    entry TEXT NOT NULL," /* JSON */
    "    UNIQUE (kind, key));",
};

static int read_version(sqlite3 *db, struct error *err)
{
    sqlite3_stmt *query = NULL;
    if (sqlite3_prepare_v2(db, "PRAGMA user_version", -1, &query, NULL) != SQLITE_OK)
        return database_error(db, err);

    int r = 0;
    if (sqlite3_step(query) != SQLITE_ROW)
        r = database_error(db, err);
    else if ((r = sqlite3_column_int(query, 0)) < 0)
        r = error_say(err, EUCLEAN, "its schema version is %d", r);
    sqlite3_finalize(query);
    return r;
}

static int migrate_to(sqlite3 *db, int version, struct error *err)
{
    char stamp[64];
    snprintf(stamp, sizeof(stamp), "PRAGMA user_version = %d; COMMIT", version);

    int r = database_exec(db, "BEGIN IMMEDIATE", err);
    if (r == 0)
        r = database_exec(db, migrations[version - 1], err);
    if (r == 0)
        r = database_exec(db, stamp, err);
    if (r < 0) {
        sqlite3_exec(db, "ROLLBACK", NULL, NULL, NULL);
        return error_wrap(err, "migrate to schema version %d", version);
    }
    return 0;
}

int schema_migrate(sqlite3 *db, struct error *err)
{
    const int latest = (int)ARRAY_LEN(migrations);
    int version = read_version(db, err);
    if (version < 0)
        return version;
    if (version > latest)
        return error_say(err, EPROTO,
                         "it has schema version %d, and this release knows only up to %d; run the "
                         "newer Bulkhead that wrote it, or restore an older backup",
                         version, latest);

    /* Only now: a database that is refused must stay as it was. */
    int r = database_exec(db, "PRAGMA journal_mode = WAL", err);
    while (r == 0 && version < latest)
        r = migrate_to(db, ++version, err);
    return r;
}
