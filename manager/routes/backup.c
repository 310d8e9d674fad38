/* Backing up and restoring one workspace, on an upgraded connection (lifecycle/frame.h).
 *
 *     client <-- frames --> we (the rows: snapshot.h) <-- socket --> archiver (the files)
 *
 * A workspace that is being restored is stored as one that is being removed, until its files and
 * rows are whole. So a failure or a crash at any point is cleared away as a removal is. */
#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/str.h"
#include "manager/api/scope.h"
#include "manager/core/manager.h"
#include "manager/core/store.h"
#include "manager/instance/instance.h"
#include "manager/lifecycle/frame.h"
#include "manager/routes/internal.h"
#include "manager/routes/snapshot.h"
#include "manager/sandbox/archiving.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <sys/socket.h>

#define QUEUED_MAX_BYTES (256 * KIB)
#define STALL_MS (10 * 60 * 1000)
#define BACKUPS_MAX 8

struct backup {
    LIST_ENTRY(backup) link;
    struct manager *manager;
    bool restoring;
    bool only_volumes; /* into a workspace that is in service, and waits for a lost host's */
    char *workspace_id, *key;
    struct workspace *workspace; /* held; for a restore, only once the rows have been accepted */
    cJSON *rows;

    struct bufferevent *client;
    struct archiving archiver;
    struct evbuffer *received; /* out of the client's frames, until there is an archiver */
    bool input_ended;          /* the client has sent all of its file */
    bool output_ended;         /* the archiver's socket has closed */
    bool finished;             /* the last frame is queued */
};

static void let_go(struct backup *backup)
{
    archiving_done(&backup->archiver);
    if (backup->workspace && backup->only_volumes)
        backup->workspace->filling = false;
    workspace_release(take_ptr(backup->workspace));
}

static void backup_free(struct backup *backup)
{
    let_go(backup);
    LIST_REMOVE(backup, link);
    if (backup->client)
        bufferevent_free(backup->client);
    if (backup->received)
        evbuffer_free(backup->received);
    cJSON_Delete(backup->rows);
    str_wipe(backup->key);
    free(backup->workspace_id);
    free(backup);
}

/* In as many frames as it takes. Without memory the client is cut off, and so sees a failure. */
static void send_frames(struct backup *backup, enum frame_type type, const void *data,
                        size_t length)
{
    for (size_t done = 0, count; done < length; done += count) {
        uint8_t head[FRAME_HEAD_BYTES];

        frame_write_head(head, type, count = MIN(length - done, FRAME_DATA_MAX));
        if (bufferevent_write(backup->client, head, sizeof head) < 0 ||
            bufferevent_write(backup->client, (const char *)data + done, count) < 0)
            shutdown(bufferevent_getfd(backup->client), SHUT_RDWR);
    }
}

static void tell(struct backup *backup, const char *text)
{
    send_frames(backup, FRAME_STDERR, text, strlen(text));
}

static void discard_input(struct backup *backup)
{
    struct evbuffer *input = bufferevent_get_input(backup->client);

    evbuffer_drain(input, evbuffer_get_length(input));
}

/* The client closes first: closing over its unread input could lose the last frame. */
static void finish(struct backup *backup, const struct error *err)
{
    log_write(err ? LOG_LEVEL_WARN : LOG_LEVEL_INFO, backup->workspace_id, NULL, "%s: %s",
              backup->restoring ? "restore" : "backup", err ? err->text : "done");
    if (err)
        send_frames(backup, FRAME_ERROR, err->text, strlen(err->text));
    else
        send_frames(backup, FRAME_EXIT, "", 1);
    backup->finished = true;
    let_go(backup);
    discard_input(backup);
    bufferevent_enable(backup->client, EV_READ);
    bufferevent_set_timeouts(backup->client, TIMEVAL_MS(STALL_MS), TIMEVAL_MS(STALL_MS));
}

static void finish_restore(struct backup *backup)
{
    struct error err;
    char line[256];

    if (snapshot_install(backup->workspace, backup->rows, &err) < 0) {
        finish(backup, &err);
        return;
    }
    snprintf(line, sizeof line, "Restored workspace %s. Its instances are starting.\n",
             backup->workspace_id);
    tell(backup, line);
    finish(backup, NULL);
}

static bool has_lost_an_instance(const struct backup *backup)
{
    AUTO_BUF struct buf text = { 0 };
    AUTO_STRV struct strv keys = { 0 };

    snapshot_list_keys(backup->rows, &text);
    if (text.failed || strv_split(&keys, buf_str(&text), "\n") < 0)
        return true;
    STRV_FOREACH(key, &keys)
        if (!instance_find_key(backup->manager, key))
            return true;
    return false;
}

/* The archiver passes over files that go while it reads. A move leaves them until we let go. */
static void finish_backup(struct backup *backup)
{
    static const struct error removed = {
        ENOENT, "the workspace was removed meanwhile, so no backup was made"
    };
    const struct workspace *workspace = backup->workspace;

    if (!workspace->away && workspace->removing) {
        finish(backup, &removed);
        return;
    }
    if (!workspace->away && has_lost_an_instance(backup))
        tell(backup, "warning: an instance was deleted meanwhile, so its files may be missing\n");
    finish(backup, NULL);
}

static void on_archiver_exit(void *userdata, UNUSED int result, const struct error *failure)
{
    static const struct error not_restored = { ECANCELED, "nothing was restored" };
    static const struct error not_saved = { ECANCELED, "no backup was made" };
    struct backup *backup = userdata;
    char notes[FRAME_DATA_MAX];

    backup->archiver.request = NULL;
    tell(backup, archiving_notes(&backup->archiver, notes, sizeof notes));
    if (failure && failure->code == ECANCELED) /* its notes say why */
        failure = backup->restoring ? &not_restored : &not_saved;
    if (failure || backup->only_volumes)
        finish(backup, failure);
    else if (backup->restoring)
        finish_restore(backup);
    else if (backup->output_ended)
        finish_backup(backup);
}

/* Listens to the archiver exactly while the client keeps up. */
static void forward_output(struct backup *backup)
{
    struct evbuffer *input = bufferevent_get_input(backup->archiver.stream);
    char data[FRAME_DATA_MAX];

    for (int count; (count = evbuffer_remove(input, data, sizeof data)) > 0;)
        send_frames(backup, FRAME_STDOUT, data, (size_t)count);
    if (evbuffer_get_length(bufferevent_get_output(backup->client)) >= QUEUED_MAX_BYTES)
        bufferevent_disable(backup->archiver.stream, EV_READ);
    else if (!backup->output_ended)
        bufferevent_enable(backup->archiver.stream, EV_READ);
}

static void forward_input(struct backup *backup);

static void on_progress(UNUSED struct bufferevent *side, void *userdata)
{
    struct backup *backup = userdata;

    if (backup->restoring && !backup->finished)
        forward_input(backup);
    else
        discard_input(backup);
    if (!backup->restoring && !backup->finished)
        forward_output(backup);
}

static void on_archiver_closed(UNUSED struct bufferevent *side, UNUSED short what, void *userdata)
{
    struct backup *backup = userdata;

    backup->output_ended = true;
    if (!backup->restoring && !backup->archiver.request)
        finish_backup(backup);
}

static void on_client_gone(UNUSED struct bufferevent *side, UNUSED short what, void *userdata)
{
    backup_free(userdata);
}

static int start_archiver(struct backup *backup, struct error *err)
{
    const enum archiver_mode mode = backup->only_volumes ? ARCHIVER_RESTORE_VOLUMES
                                    : backup->restoring  ? ARCHIVER_RESTORE
                                                         : ARCHIVER_SAVE;
    AUTO_BUF struct buf keys = { 0 };

    snapshot_list_keys(backup->rows, &keys);
    if (keys.failed)
        return error_oom(err);
    if (archiving_start(&backup->archiver, backup->manager, backup->workspace->slot, mode,
                        buf_str(&keys), on_archiver_exit, backup, err) < 0)
        return error_code(err);
    bufferevent_setcb(backup->archiver.stream, on_progress, on_progress, on_archiver_closed,
                      backup);
    return 0;
}

static int begin_backup(struct backup *backup, struct error *err)
{
    CLEANUP(buf_wipe) struct buf frame = { 0 };

    if (snapshot_take(backup->workspace, backup->key, &frame, &backup->rows, err) < 0)
        return error_code(err);
    send_frames(backup, FRAME_STDOUT, frame.data, frame.len);
    return start_archiver(backup, err);
}

static int check_absent(struct manager *manager, const char *id, struct error *err)
{
    const struct workspace *workspace = workspace_find(manager, id);

    if (!workspace)
        return workspace_check_id(id, err);
    return error_say(err, EEXIST, "workspace %s %s", id,
                     workspace->removing ? "is being removed or restored; try again shortly"
                                         : "exists; remove it first, or restore to another host");
}

static int reserve_workspace(struct backup *backup, struct error *err)
{
    if (check_absent(backup->manager, backup->workspace_id, err) < 0 ||
        snapshot_check_fits(backup->manager, backup->rows, err) < 0 ||
        workspace_acquire(backup->manager, backup->workspace_id, &backup->workspace, err) < 0)
        return error_code(err);

    struct store_batch *batch = store_batch_new();
    backup->workspace->removing = true;
    workspace_save(backup->workspace, batch);
    store_batch_add(batch, "UPDATE workspaces SET removing = 1 WHERE id = ?",
                    STORE_TEXT(backup->workspace_id));
    return store_commit_wait(backup->manager->store, batch, err);
}

/* Does nothing until all of the rows have come. */
static int begin_restore(struct backup *backup, struct error *err)
{
    uint8_t head[SNAPSHOT_HEAD_BYTES] = { 0 };
    const size_t received = evbuffer_get_length(backup->received);

    if (received < sizeof head && !backup->input_ended)
        return 0;
    evbuffer_copyout(backup->received, head, sizeof head);
    const ssize_t length = snapshot_length(head, err);
    if (length < 0)
        return (int)length;
    if (received < sizeof head + (size_t)length)
        return backup->input_ended ? error_say(err, EINVAL, "the backup is cut short") : 0;

    const char *frame = (char *)evbuffer_pullup(backup->received, (ssize_t)sizeof head + length);
    if (!frame)
        return error_oom(err);
    if (snapshot_open(backup->manager, backup->workspace_id, backup->key, frame + sizeof head,
                      (size_t)length, &backup->rows, err) < 0 ||
        (!backup->only_volumes && reserve_workspace(backup, err) < 0) ||
        start_archiver(backup, err) < 0)
        return error_code(err);
    evbuffer_drain(backup->received, sizeof head + (size_t)length);
    return bufferevent_write_buffer(backup->archiver.stream, backup->received) < 0 ? error_oom(err)
                                                                                   : 0;
}

/* Returns 1 if it took a frame, and 0 if it has to wait, for the client or for the archiver. */
static int take_frame(struct backup *backup, struct error *err)
{
    struct evbuffer *input = bufferevent_get_input(backup->client);
    struct evbuffer *to = backup->archiver.stream ? bufferevent_get_output(backup->archiver.stream)
                                                  : backup->received;
    uint8_t head[FRAME_HEAD_BYTES];

    if (evbuffer_copyout(input, head, sizeof head) != sizeof head ||
        (backup->archiver.stream && evbuffer_get_length(to) >= QUEUED_MAX_BYTES))
        return 0;
    const size_t length = frame_length(head);
    if (head[0] != FRAME_STDIN || length > FRAME_DATA_MAX || backup->input_ended)
        return error_say(err, EPROTO,
                         "a client may send only stdin frames, of at most 65536 bytes");
    if (evbuffer_get_length(input) < sizeof head + length)
        return 0;

    evbuffer_drain(input, sizeof head);
    backup->input_ended = length == 0;
    if (evbuffer_remove_buffer(input, to, length) != (int)length)
        return error_oom(err);
    return !backup->archiver.stream && begin_restore(backup, err) < 0 ? error_code(err) : 1;
}

/* Listens to the client exactly while the archiver keeps up. */
static void forward_input(struct backup *backup)
{
    struct error err;
    int r;

    while ((r = take_frame(backup, &err)) > 0)
        ;
    if (r < 0) {
        error_append(&err, "nothing was changed");
        finish(backup, &err);
        return;
    }
    if (evbuffer_get_length(bufferevent_get_input(backup->client)) >= QUEUED_MAX_BYTES)
        bufferevent_disable(backup->client, EV_READ);
    else
        bufferevent_enable(backup->client, EV_READ);
    if (backup->input_ended &&
        evbuffer_get_length(bufferevent_get_output(backup->archiver.stream)) == 0)
        shutdown(bufferevent_getfd(backup->archiver.stream), SHUT_WR);
}

static int admit(struct backup *backup, const cJSON *body, struct error *err)
{
    const struct backup *other;
    size_t count = 0;

    LIST_FOREACH(other, &backup->manager->backups, link)
        count++;
    if (count > BACKUPS_MAX)
        return error_say(err, EDQUOT, "%d backups or restores are under way; let one end first",
                         BACKUPS_MAX);
    if (!backup->workspace_id || !backup->received ||
        str_set(&backup->key, json_get_str(body, "key")) < 0)
        return error_oom(err);
    if (json_get(body, "key") && snapshot_check_key(backup->manager, backup->key ?: "", err) < 0)
        return error_code(err);
    if (backup->restoring && !backup->only_volumes)
        return check_absent(backup->manager, backup->workspace_id, err);

    struct workspace *workspace = workspace_find(backup->manager, backup->workspace_id);
    if (!workspace || workspace->removing || workspace->solitary)
        return error_say(err, ENOENT, "there is no workspace %s", backup->workspace_id);
    if (backup->only_volumes && (!backup->restoring || !workspace->volumes_host))
        return error_say(err, EBUSY, "workspace %s waits for no host's volumes", workspace->id);
    if (!backup->restoring && workspace_check_has_volumes(workspace, err) < 0)
        return error_code(err);
    if (workspace->damaged)
        return error_say(err, EBUSY, WORKSPACE_DAMAGED_TEXT);
    if (workspace_check_not_filling(workspace, err) < 0)
        return error_code(err);
    backup->workspace = workspace_hold(workspace);
    workspace->filling = backup->only_volumes;
    return 0;
}

static void handle(struct api_request *req)
{
    AUTO_JSON cJSON *body = api_parse_body(req);
    struct backup *backup = body ? malloc(sizeof *backup) : NULL;
    struct error err;

    if (!backup) {
        if (body)
            api_reply_json(req, 500, NULL);
        return;
    }
    *backup = (struct backup){
        .manager = req->manager,
        .restoring = str_ends_with(req->route->path, "/restore"),
        .workspace_id = strdup(req->params[0]),
        .received = evbuffer_new(),
        .archiver.notes_fd = -1,
        .only_volumes = json_get_bool(body, "only_volumes"),
    };
    LIST_INSERT_HEAD(&req->manager->backups, backup, link);
    if (admit(backup, body, &err) < 0) {
        api_reply_failure(req, backup->restoring ? "restore_failed" : "backup_failed", &err);
        backup_free(backup);
        return;
    }
    log_write(LOG_LEVEL_INFO, backup->workspace_id, NULL, "%s begun by %s",
              backup->restoring ? "restore" : "backup", req->caller.name);

    api_set_subject(req, backup->workspace_id, NULL);
    backup->client = api_upgrade(req, FRAME_PROTOCOL);
    if (!backup->client || bufferevent_enable(backup->client, EV_READ | EV_WRITE) < 0) {
        backup_free(backup);
        return;
    }
    bufferevent_setcb(backup->client, on_progress, on_progress, on_client_gone, backup);
    bufferevent_set_timeouts(backup->client, backup->restoring ? TIMEVAL_MS(STALL_MS) : NULL,
                             TIMEVAL_MS(STALL_MS));
    if (backup->restoring)
        forward_input(backup);
    else if (begin_backup(backup, &err) < 0)
        finish(backup, &err);
}

int backup_add_routes(struct manager *manager, struct error *err)
{
    static const struct api_route routes[] = {
        { HTTP_METHOD_POST, "/workspaces/{workspace}/backup", API_ADMIN, handle,
          "Back up a workspace, on an upgraded connection" },
        { HTTP_METHOD_POST, "/workspaces/{workspace}/restore", API_ADMIN, handle,
          "Restore a workspace that this host lacks, on an upgraded connection" },
    };

    return api_add_routes(manager, routes, ARRAY_LEN(routes), err);
}

void backup_end_all(struct manager *manager)
{
    for (struct backup *next, *backup = LIST_FIRST(&manager->backups); backup; backup = next) {
        next = LIST_NEXT(backup, link);
        backup_free(backup);
    }
}
