#include "manager/sandbox/client.h"

#include "base/channel.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/random.h"
#include "manager/core/manager.h"
#include "manager/core/metrics.h"
#include "runtime/manager_fds.h"
#include "runtime/userns.h"

enum {
    FLUSH_MS = 5000,
    ID_SEED_SHIFT = 2
};

uint64_t client_new_id(struct sandbox_client *client)
{
    return ++client->last_id;
}

int client_send(struct sandbox_client *client, struct msg *m, struct error *err)
{
    int r = channel_send(client->channel, m);
    return r < 0 ? error_set(err, r, "send a request to the launcher") : 0;
}

void client_tell(struct sandbox_client *client, struct msg *m)
{
    struct error err;

    if (client_send(client, m, &err) < 0) {
        log_error("%s", err.text);
        _exit(EXIT_FAILURE);
    }
}

static void receive(void *userdata, struct msg *m)
{
    struct sandbox_client *client = userdata;

    if (!m) {
        log_error("the launcher has gone");
        _exit(EXIT_FAILURE);
    }
    if (m->type == NOTICE_PING) {
        client_tell(client, &(struct msg){ .type = REQUEST_PONG });
    } else if (m->type == NOTICE_POOL) {
        metrics_set(client->manager, METRICS_POOL_READY, msg_get_u32(m));
    } else if (m->type == NOTICE_REPLY) {
        request_hear_reply(client, m);
    } else if (m->type == NOTICE_BROKER) {
        uint32_t slot = msg_get_u32(m), owner_slot = msg_get_u32(m);
        client->peer_hooks.broker(client->manager, slot, owner_slot, msg_get_fd(m));
    } else if (m->type == NOTICE_FRONT || m->type == NOTICE_WORKER ||
               m->type == NOTICE_WORKER_ENDED) {
        peer_hear(client, m);
    } else {
        struct sandbox *sandbox = sandbox_find(client, msg_get_u64(m));
        if (sandbox)
            sandbox_hear(sandbox, m);
    }
}

static void read_host(struct sandbox_client *client, struct msg *m)
{
    struct sandbox_host *host = &client->host;

    host->single_user = msg_get_u32(m);
    host->controllers = msg_get_u32(m);
    host->slot_count = msg_get_u32(m);
    host->first_host_uid = msg_get_u32(m);
    host->image_gid = userns_image_gid(host->single_user);
    client->has_own_authorities = msg_get_u32(m);
}

static int read_sandbox(struct sandbox_client *client, struct msg *m)
{
    uint64_t id = msg_get_u64(m);
    const char *key = msg_get_str(m);
    struct sandbox *sandbox = sandbox_new(client, id, key, msg_get_str(m));

    if (!sandbox || map_put(&client->inherited, key, sandbox) < 0)
        return -ENOMEM;
    sandbox->log_fd = msg_get_fd(m);
    sandbox_read_status(sandbox, m);
    return 0;
}

static int read_process(struct sandbox_client *client, struct msg *m)
{
    struct sandbox *sandbox = sandbox_find(client, msg_get_u64(m));
    struct sandbox_process *process = sandbox ? process_new(sandbox, msg_get_u64(m)) : NULL;

    if (!process)
        return -ENOMEM;
    process->is_server = process->inherited = true;
    process->fds[STDIN_FILENO] = protocol_get_optional_fd(m);
    process->fds[STDOUT_FILENO] = protocol_get_optional_fd(m);
    return 0;
}

/* The socket still blocks here. */
static int read_greeting(struct sandbox_client *client, struct error *err)
{
    for (;;) {
        AUTO_MSG struct msg m = { 0 };
        int r = msg_recv(MANAGER_FD_LAUNCHER, &m);
        if (r <= 0)
            return error_say(err, r ? r : EPIPE,
                             "there is no launcher; this program is started by `bulkhead serve`");
        if (m.type == NOTICE_LISTED)
            return 0;

        if (m.type == NOTICE_HOST)
            read_host(client, &m);
        else
            r = m.type == NOTICE_SANDBOX ? read_sandbox(client, &m) : read_process(client, &m);
        if (r < 0 || (r = msg_end(&m)) < 0)
            return error_set(err, r, "read the launcher's list of sandboxes");
    }
}

int sandbox_client_start(struct manager *manager, struct error *err)
{
    struct sandbox_client *client = manager->sandboxes = calloc(1, sizeof *client);
    if (!client)
        return error_oom(err);
    client->manager = manager;
    TAILQ_INIT(&client->sandboxes);
    TAILQ_INIT(&client->requests);

    /* Ids count up from a random start, so they meet no other manager's, and fit a signed column.
     */
    random_bytes(&client->last_id, sizeof client->last_id);
    client->last_id >>= ID_SEED_SHIFT;

    fcntl(MANAGER_FD_LAUNCHER, F_SETFD, FD_CLOEXEC);
    if (read_greeting(client, err) < 0 || channel_new(manager->base, MANAGER_FD_LAUNCHER, receive,
                                                      client, &client->channel, err) < 0) {
        sandbox_client_stop(manager);
        return error_code(err);
    }
    return 0;
}

void sandbox_client_ready(struct manager *manager)
{
    struct sandbox_client *client = manager->sandboxes;
    struct sandbox *sandbox, *next;

    TAILQ_FOREACH_SAFE(sandbox, &client->sandboxes, link, next) {
        if (sandbox->hooks)
            continue;
        log_info("stopping the sandbox %s, which belongs to no instance", sandbox->key);
        sandbox_free(sandbox);
    }
    client_tell(client, &(struct msg){ .type = REQUEST_READY });
}

void sandbox_client_stop(struct manager *manager)
{
    struct sandbox_client *client = take_ptr(manager->sandboxes);

    if (!client)
        return;
    while (!TAILQ_EMPTY(&client->sandboxes))
        sandbox_leave(TAILQ_FIRST(&client->sandboxes));
    while (!TAILQ_EMPTY(&client->requests))
        sandbox_request_cancel(TAILQ_FIRST(&client->requests));
    if (client->channel)
        channel_flush(client->channel, FLUSH_MS);
    channel_free(client->channel);
    free(client);
}

const struct sandbox_host *sandbox_host(const struct manager *manager)
{
    return &manager->sandboxes->host;
}
