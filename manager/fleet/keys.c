/* A workspace's rows are sealed with a key of its own, and that with its cell's. So a move to
 * another cell rewrites one value. */
#include "manager/fleet/state.h"

#include "manager/tenant/secrets.h"

static int copy_key(const struct store_row *row, void *sealed, struct error *err)
{
    return str_set(sealed, store_row_text(row, 0)) < 0 ? error_oom(err) : 0;
}

int key_of_tenure(const struct tenure *tenure, char **ret_text, struct error *err)
{
    struct manager *manager = tenure->fleet->manager;
    AUTO_FREE char *sealed = NULL;

    return store_read_for(manager->store, "SELECT key FROM tenures WHERE workspace = ?", tenure->id,
                          copy_key, (void *)&sealed, err)
               ?: secrets_unseal(manager, sealed ?: "", ret_text, err);
}

static int use_cell_key(struct fleet *fleet, const char *cell, typeof(fernet_encrypt) *use,
                        const char *text, char **ret_text, struct error *err)
{
    const char *sealed = entry_text(fleet, ENTRY_CELL_KEY, cell, "sealed");
    AUTO_WIPE char *opened = NULL;
    struct fernet_key key;

    if (!sealed || secrets_unseal(fleet->manager, sealed, &opened, err) < 0 ||
        fernet_key_parse(opened, &key) < 0)
        return error_say(err, ENOKEY, "host %s lacks the key of cell %s; restart the cell's task",
                         fleet->name, cell);
    int r = use(&key, text, ret_text, err);
    explicit_bzero(&key, sizeof key);
    return r;
}

int key_wrap(struct fleet *fleet, const char *cell, const char *text, char **ret_wrapped,
             struct error *err)
{
    return use_cell_key(fleet, cell, fernet_encrypt, text, ret_wrapped, err);
}

int key_unwrap(struct fleet *fleet, const char *cell, const char *wrapped, char **ret_text,
               struct error *err)
{
    return use_cell_key(fleet, cell, fernet_decrypt, wrapped ?: "", ret_text, err);
}
