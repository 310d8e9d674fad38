#include "manager/sandbox/client.h"

#include "base/fd.h"
#include "base/log.h"
#include "base/str.h"
#include "base/units.h"
#include "manager/core/manager.h"
#include "runtime/files.h"

struct sandbox_request {
    TAILQ_ENTRY(sandbox_request) link;
    struct sandbox_client *client;
    uint64_t id;
    sandbox_done_fn *done;
    void *userdata;
};

void sandbox_request_cancel(struct sandbox_request *request)
{
    if (request)
        TAILQ_REMOVE(&request->client->requests, request, link);
    free(request);
}

void request_hear_reply(struct sandbox_client *client, struct msg *m)
{
    uint64_t id = msg_get_u64(m);
    struct sandbox_request *request;
    struct error err;

    int result = msg_get_error(m, &err);
    AUTO_CLOSE int fd = protocol_get_optional_fd(m);
    if (result == 0 && msg_end(m) < 0)
        result = error_set(&err, EMFILE, "receive a socket from the launcher");

    TAILQ_FOREACH(request, &client->requests, link)
        if (request->id == id)
            break;
    const struct sandbox_request found = request ? *request : (struct sandbox_request){ 0 };
    sandbox_request_cancel(request);

    if (found.done)
        found.done(found.userdata, fd >= 0 ? take_fd(&fd) : result, result < 0 ? &err : NULL);
    else if (request && result < 0)
        log_warn("%s", err.text);
}

/* Starts a message with a new request's id. */
static struct msg begin(struct sandbox_client *client, enum request_type type)
{
    struct msg m = { .type = type };

    msg_put_u64(&m, client_new_id(client));
    return m;
}

/* Sends the message that was begun last. */
static int submit(struct sandbox_client *client, struct msg *m, sandbox_done_fn *done,
                  void *userdata, struct sandbox_request **ret_request, struct error *err)
{
    AUTO_FREE struct sandbox_request *request = malloc(sizeof *request);

    if (!request) {
        msg_done(m);
        return error_oom(err);
    }
    if (client_send(client, m, err) < 0)
        return error_code(err);
    *request = (struct sandbox_request){
        .client = client,
        .id = client->last_id,
        .done = done,
        .userdata = userdata,
    };
    TAILQ_INSERT_TAIL(&client->requests, request, link);
    if (ret_request)
        *ret_request = request;
    request = NULL;
    return 0;
}

int sandbox_sync(struct manager *manager, sandbox_done_fn *done, void *userdata, struct error *err)
{
    struct msg m = begin(manager->sandboxes, REQUEST_SYNC);

    return submit(manager->sandboxes, &m, done, userdata, NULL, err);
}

int sandbox_socket(struct sandbox *sandbox, int family, sandbox_done_fn *done, void *userdata,
                   struct sandbox_request **ret_request, struct error *err)
{
    struct msg m = begin(sandbox->client, REQUEST_SOCKET);

    msg_put_u64(&m, sandbox->id);
    msg_put_u32(&m, (uint32_t)family);
    return submit(sandbox->client, &m, done, userdata, ret_request, err);
}

int sandbox_amend(struct sandbox *sandbox, const struct sandbox_limits *limits, const char *egress,
                  sandbox_done_fn *done, void *userdata, struct sandbox_request **ret_request,
                  struct error *err)
{
    struct msg m = begin(sandbox->client, REQUEST_AMEND);

    msg_put_u64(&m, sandbox->id);
    protocol_put_limits(&m, limits);
    msg_put_str(&m, streq(egress, "") ? "none" : egress);
    return submit(sandbox->client, &m, done, userdata, ret_request, err);
}

int sandbox_ask_for_logins(struct manager *manager, struct error *err)
{
    struct msg m = { .type = REQUEST_LOGINS };
    int sockets[2];

    if (msg_socketpair(sockets, err) < 0)
        return error_code(err);
    AUTO_CLOSE int ours = sockets[0];
    msg_put_fd(&m, sockets[1]);
    return client_send(manager->sandboxes, &m, err) < 0 ? error_code(err) : take_fd(&ours);
}

static struct msg begin_deletion(struct manager *manager, enum delete_kind kind, uint32_t slot,
                                 const char *name)
{
    struct msg m = begin(manager->sandboxes, REQUEST_DELETE);

    msg_put_u32(&m, kind);
    msg_put_u32(&m, slot);
    msg_put_str(&m, name);
    return m;
}

int sandbox_delete_files(struct manager *manager, uint32_t slot, const char *key,
                         sandbox_done_fn *done, void *userdata,
                         struct sandbox_request **ret_request, struct error *err)
{
    struct msg m = begin_deletion(manager, DELETE_INSTANCE, slot, key);
    return submit(manager->sandboxes, &m, done, userdata, ret_request, err);
}

int sandbox_delete_volume(struct manager *manager, uint32_t slot, const char *name,
                          sandbox_done_fn *done, void *userdata,
                          struct sandbox_request **ret_request, struct error *err)
{
    struct msg m = begin_deletion(manager, DELETE_VOLUME, slot, name);
    return submit(manager->sandboxes, &m, done, userdata, ret_request, err);
}

int sandbox_delete_workspace(struct manager *manager, uint32_t slot, sandbox_done_fn *done,
                             void *userdata, struct sandbox_request **ret_request,
                             struct error *err)
{
    struct msg m = begin_deletion(manager, DELETE_WORKSPACE, slot, NULL);
    return submit(manager->sandboxes, &m, done, userdata, ret_request, err);
}

int sandbox_archive(struct manager *manager, const struct sandbox_archive *archive,
                    sandbox_done_fn *done, void *userdata, struct sandbox_request **ret_request,
                    struct error *err)
{
    struct msg m = begin(manager->sandboxes, REQUEST_ARCHIVE);

    msg_put_u32(&m, archive->slot);
    msg_put_u32(&m, archive->mode);
    protocol_lend_fd(&m, archive->keys_fd);
    protocol_lend_fd(&m, archive->notes_fd);
    protocol_lend_fd(&m, archive->archive_fd);
    return submit(manager->sandboxes, &m, done, userdata, ret_request, err);
}

int sandbox_survey(struct manager *manager, const struct strv *slots, sandbox_done_fn *done,
                   void *userdata, struct sandbox_request **ret_request, struct error *err)
{
    struct msg m = begin(manager->sandboxes, REQUEST_SURVEY);

    msg_put_strv(&m, slots);
    return submit(manager->sandboxes, &m, done, userdata, ret_request, err);
}

int sandbox_limit_workspace(struct manager *manager, uint32_t slot,
                            const struct sandbox_limits *limits, sandbox_done_fn *done,
                            void *userdata, struct sandbox_request **ret_request, struct error *err)
{
    struct msg m = begin(manager->sandboxes, REQUEST_LIMIT);

    msg_put_u32(&m, slot);
    protocol_put_limits(&m, limits);
    return submit(manager->sandboxes, &m, done, userdata, ret_request, err);
}

void sandbox_tell_owner(struct manager *manager, uint32_t slot, uint32_t owner_slot)
{
    struct msg m = { .type = REQUEST_OWNER };

    msg_put_u32(&m, slot);
    msg_put_u32(&m, owner_slot);
    client_tell(manager->sandboxes, &m);
}

int sandbox_grant_workspace(struct manager *manager, uint32_t slot,
                            const struct network_grants *grants, sandbox_done_fn *done,
                            void *userdata, struct sandbox_request **ret_request, struct error *err)
{
    struct msg m = begin(manager->sandboxes, REQUEST_GRANT);

    msg_put_u32(&m, slot);
    protocol_put_grants(&m, grants);
    return submit(manager->sandboxes, &m, done, userdata, ret_request, err);
}

static DIR *open_listing(int dir_fd, const char *name)
{
    AUTO_CLOSE int fd = openat(dir_fd, name, O_PATH | O_DIRECTORY | O_CLOEXEC);
    return fd < 0 ? NULL : fd_opendir(fd);
}

void sandbox_sweep_files(struct manager *manager,
                         bool (*wanted)(void *userdata, const char *path, const char *key),
                         void *userdata)
{
    AUTO_CLOSEDIR DIR *slots = open_listing(manager->state_fd, FILES_SANDBOXES_DIR);
    struct error err;

    for (const struct dirent *slot_entry; slots && (slot_entry = dir_next(slots));) {
        uint64_t slot;
        if (parse_uint(slot_entry->d_name, 0, UINT32_MAX, &slot, &err) < 0)
            continue;

        AUTO_CLOSEDIR DIR *keys = open_listing(dirfd(slots), slot_entry->d_name);
        for (const struct dirent *entry; keys && (entry = dir_next(keys));) {
            const char *key = entry->d_name;
            char path[FILES_PATH_SIZE];

            if (sandbox_key_is_valid(key) &&
                !wanted(userdata, files_instance_path((uint32_t)slot, key, path), key) &&
                sandbox_delete_files(manager, (uint32_t)slot, key, NULL, NULL, NULL, &err) < 0)
                log_warn("cannot delete the leftover files of %s: %s", key, err.text);
        }
    }
}
