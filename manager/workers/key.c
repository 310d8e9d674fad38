/* The key that ties a proxied session to its token. It outlives the manager, as sandboxes do, and
 * each worker gets one that is derived from it. */
#include "manager/workers/key.h"

#include "base/file.h"
#include "base/random.h"
#include "manager/tenant/token.h"
#include "manager/workers/internal.h"
#include "worker/signature.h"

#include <nettle/memops.h>

static const char key_file[] = "session.key";

int key_load(struct manager *manager, struct error *err)
{
    struct workers *workers = manager->workers;
    AUTO_FREE char *stored = NULL;
    ssize_t len = file_read(manager->state_fd, key_file, sizeof(workers->key), &stored, err);

    if (len == sizeof(workers->key)) {
        memcpy(workers->key, stored, sizeof(workers->key));
        explicit_bzero(stored, sizeof(workers->key));
        return 0;
    }
    if (len != -ENOENT)
        return error_say(err, EINVAL, "%s/%s cannot be read as a key; delete it to get a new one",
                         manager->settings.state_dir, key_file);

    random_bytes(workers->key, sizeof(workers->key));
    if (manager->settings.temporary_state)
        return 0;
    return file_replace(manager->state_fd, key_file, workers->key, sizeof(workers->key), 0600, err);
}

/* The label is no token's id, so no signature that a client has seen says anything of the result.
 */
void key_derive(const struct worker_client *worker, uint8_t out[32])
{
    signature_digest(worker->holder.manager->workers->key, "/workspace", worker->workspace,
                     strlen(worker->workspace), out);
}

void workers_sign(const struct manager *manager, const char *purpose, const char *text,
                  char signature[SIGNATURE_DIGITS + 1])
{
    signature_with_key(manager->workers->key, purpose, text, strlen(text), signature);
}

bool key_verify(struct worker_client *worker, struct msg *m)
{
    struct manager *manager = worker->holder.manager;
    const char *tag = msg_get_str(m), *caller = msg_get_str(m);
    size_t len;
    const char *id = msg_get_bytes(m, &len), *given = msg_get_str(m);
    const struct token *token = token_find(manager, caller);
    char signature[SIGNATURE_DIGITS + 1];

    if (msg_end(m) < 0 || strlen(tag) > 2 * SIGNATURE_DIGITS)
        return false;
    signature_with_key(manager->workers->key, caller, id, len, signature);

    struct msg *verdict = trunk_begin(worker->holder.trunk, WORKER_VERDICT);
    msg_put_str(verdict, tag);
    msg_put_u32(verdict, token && streq(token->principal.workspace, worker->workspace) &&
                             strlen(given) == SIGNATURE_DIGITS &&
                             memeql_sec(given, signature, SIGNATURE_DIGITS));
    trunk_end(worker->holder.trunk);
    return true;
}
