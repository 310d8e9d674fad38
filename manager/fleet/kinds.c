#include "manager/fleet/kinds.h"

#include "base/str.h"
#include "manager/tenant/token_internal.h"

#define OF(column) "json_extract(value, '$." #column "')"
#define BODIES " FROM json_each(?2)"
#define ITS(column) " IN (SELECT " #column " FROM instances WHERE workspace = ?1)"
#define STORED(column) "(SELECT " #column " FROM people WHERE name = new.name)"

/* clang-format off */
const struct kind kinds[] = {
    {
        "workspace", "workspaces", "id", .workspace = "id",
        .body = "json_object('grants', grants, 'removing', removing,"
                " 'created_at_ms', created_at_ms)",
        .entry = "iif(json_valid(grants) AND NOT removing,"
                 " json_object('members', json_extract(grants, '$.members'),"
                 " 'managers', json_extract(grants, '$.managers')), NULL)",
        .only = "id NOT LIKE '~~%'", /* a copy's home is a host's own */
        .changed = "old.grants IS NOT new.grants OR old.removing IS NOT new.removing",
        .insert = "UPDATE workspaces SET (grants, removing, created_at_ms) ="
                  " (SELECT " OF(grants) "," OF(removing) "," OF(created_at_ms) BODIES ")"
                  " WHERE id = ?1",
    },
    {
        "instance", "instances", "id", .workspace = "workspace",
        .body = "json_object('id', id, 'key', key, 'record', record)",
        .entry = "json_patch(json_object('workspace', workspace, 'key', key), iif("
                 "json_valid(record), coalesce(json_extract(record, '$.entry'), '{}'), '{}'))",
        .prune = "DELETE FROM instances WHERE workspace = ?1"
                 " AND key NOT IN (SELECT " OF(key) BODIES ")",
        .insert = "REPLACE INTO instances (workspace, id, key, record)"
                  " SELECT ?1, " OF(id) "," OF(key) "," OF(record) BODIES,
    },
    {
        "secret", "secrets", "workspace", "name", .workspace = "workspace",
        .body = "json_object('name', name, 'sealed', sealed, 'updated_at_ms', updated_at_ms)",
        .prune = "DELETE FROM secrets WHERE workspace = ?1 AND ?2 IS NOT NULL",
        .insert = "INSERT INTO secrets (workspace, name, sealed, updated_at_ms)"
                  " SELECT ?1, " OF(name) "," OF(sealed) "," OF(updated_at_ms) BODIES,
    },
    {
        "token", "tokens", "id", .workspace = "workspace",
        .body = TOKEN_ENTRY_SQL, .entry = TOKEN_ENTRY_SQL,
        .prune = "DELETE FROM tokens WHERE workspace = ?1 AND ?2 IS NOT NULL",
        .insert = "REPLACE INTO tokens (workspace, id, hash, name, role, instances, created_at_ms,"
                  " user, maker, sponsor, expires_at_ms, used_at_ms) SELECT ?1, " OF(id) ","
                  OF(hash) "," OF(name) "," OF(role) "," OF(instances) "," OF(created_at_ms) ","
                  OF(user) "," OF(maker) "," OF(sponsor) "," OF(expires_at_ms) "," OF(used_at_ms)
                  BODIES,
    },
    {
        "pin", "tool_pins", "instance_id", "tool",
        .workspace = "(SELECT workspace FROM instances WHERE id = r.instance_id)",
        .body = "json_object('instance_id', instance_id, 'tool', tool, 'approved', approved,"
                " 'pending', pending)",
        .only = "instance_id IN (SELECT id FROM instances)",
        .prune = "DELETE FROM tool_pins WHERE instance_id" ITS(id) " AND ?2 IS NOT NULL",
        .insert = "REPLACE INTO tool_pins (instance_id, tool, approved, pending)"
                  " SELECT " OF(instance_id) "," OF(tool) "," OF(approved) "," OF(pending) BODIES
                  " WHERE " OF(instance_id) ITS(id),
    },
    {
        "copy", "copies", "key",
        .workspace = "(SELECT workspace FROM instances WHERE key = r.parent_key)",
        .body = "json_object('key', key, 'parent_key', parent_key, 'user', user, 'home', home,"
                " 'sealed', sealed)",
        .only = "parent_key IN (SELECT key FROM instances)",
        .prune = "DELETE FROM copies WHERE home IN (SELECT id FROM workspaces WHERE away = ?1)"
                 " AND key NOT IN (SELECT " OF(key) BODIES ")",
        .insert = "REPLACE INTO copies (key, parent_key, user, home, sealed) SELECT " OF(key) ","
                  OF(parent_key) "," OF(user) "," OF(home) "," OF(sealed) BODIES
                  " WHERE " OF(parent_key) ITS(key),
    },

    /* Any host writes a person's row whole. In parts, what it has not changed cannot undo another
     * host's change. */
    {
        "person", "people", "name", .workspace = "NULL",
        .entry = "json_object('sign_in_id', sign_in_id, 'groups', groups)",
        .news = "new.sign_in_id IS NOT " STORED(sign_in_id) " OR new.groups IS NOT " STORED(groups),
    },
    {
        "visit", "people", "name", .workspace = "NULL",
        .entry = "json_object('at_ms', seen_at_ms)",
        .news = "new.seen_at_ms > coalesce(" STORED(seen_at_ms) ", 0)",
    },
    {
        "removal", "people", "name", .workspace = "NULL",
        .entry = "json_object('at_ms', removed_at_ms)",
        .only = "removed_at_ms > 0",
        .news = "new.removed_at_ms != coalesce(" STORED(removed_at_ms) ", 0)",
    },
    { 0 },
};

#define NOTE_DEPENDENTS(when, row, condition)                                                   \
    "CREATE TEMP TRIGGER \"dependents " when "\" " when " ON main.instances WHEN " condition    \
    " AND (SELECT away FROM workspaces WHERE id = " row ".workspace) IS NULL BEGIN"             \
    "  INSERT INTO dirty SELECT 'pin', instance_id, tool, " row ".workspace, 2 FROM tool_pins"  \
    "  WHERE instance_id = old.id ON CONFLICT DO UPDATE SET need = 2;"                          \
    "  INSERT INTO dirty SELECT 'copy', key, '', old.workspace, 2 FROM copies"                  \
    "  WHERE parent_key = old.key ON CONFLICT DO UPDATE SET need = 2; END;"

const char kinds_dependents[] =
    NOTE_DEPENDENTS("BEFORE DELETE", "old", "true")
    NOTE_DEPENDENTS("BEFORE UPDATE", "old", "old.workspace != new.workspace")
    NOTE_DEPENDENTS("AFTER UPDATE", "new", "old.workspace != new.workspace");
/* clang-format on */

const struct kind *kind_find(const char *name)
{
    for (const struct kind *kind = kinds; kind->name; kind++)
        if (streq(kind->name, name))
            return kind;
    return NULL;
}
