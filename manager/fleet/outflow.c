/* What another host fetches of a workspace that is away. */
#include "manager/fleet/state.h"

#include "base/file.h"
#include "base/log.h"
#include "manager/instance/index.h"
#include "manager/instance/log_file.h"
#include "manager/routes/snapshot.h"
#include "manager/sandbox/archiving.h"
#include "runtime/files.h"
#include "runtime/image/layers.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>

#define KEYS_IN_SLOT                                                                              \
    "SELECT key FROM instances WHERE workspace = ?1 UNION ALL SELECT key FROM copies WHERE home " \
    "= ?1"

static const char *const log_suffixes[] = { LOG_PREVIOUS_SUFFIX, LOG_CURRENT_SUFFIX };

struct outflow {
    struct api_request *req;
    struct archiving archiver;
    bool ended; /* the archiver's socket has */
    LIST_ENTRY(outflow) link;
};

bool outflow_is_log(const char *name)
{
    size_t len = name ? strspn(name, "0123456789abcdef") : 0;

    return len == INSTANCE_KEY_DIGITS &&
           (streq(name + len, log_suffixes[0]) || streq(name + len, log_suffixes[1]));
}

static int add_line(const struct store_row *row, void *lines, struct error *err)
{
    buf_addf(lines, "%s\n", store_row_text(row, 0));
    return ((struct buf *)lines)->failed ? error_oom(err) : 0;
}

static int add_session(const struct store_row *row, void *sessions, struct error *err)
{
    const char *fields[] = { store_row_text(row, 0), store_row_text(row, 1),
                             store_row_text(row, 2) };

    return json_add(sessions, NULL, cJSON_CreateStringArray(fields, ARRAY_LEN(fields)))
               ? 0
               : error_oom(err);
}

struct logs {
    int dir_fd;
    cJSON *names;
};

static int add_logs(const struct store_row *row, void *arg, struct error *err)
{
    const struct logs *logs = arg;
    struct stat st;

    for (size_t i = 0; i < ARRAY_LEN(log_suffixes); i++) {
        AUTO_FREE char *name = str_format("%s%s", store_row_text(row, 0), log_suffixes[i]);

        if (!name || (fstatat(logs->dir_fd, name, &st, 0) == 0 && st.st_size > 0 &&
                      !json_add_str(logs->names, NULL, name)))
            return error_oom(err);
    }
    return 0;
}

static bool has_directory(const char *top, const char *dir, uint32_t slot)
{
    AUTO_FREE char *path = str_format("%s/%s/%u", top, dir, slot);

    return !path || access(path, F_OK) == 0 || errno != ENOENT;
}

static int add_files(const struct workspace *w, cJSON *files, struct error *err)
{
    const struct settings *settings = &w->manager->settings;
    AUTO_BUF struct buf keys = { 0 };

    if (!has_directory(settings->state_dir, FILES_SANDBOXES_DIR, w->slot) &&
        !has_directory(settings->data_dir, FILES_VOLUMES_DIR, w->slot))
        return 0;
    if (store_read_for(w->manager->store, KEYS_IN_SLOT, w->id, add_line, &keys, err) < 0)
        return error_code(err);

    cJSON *part = link_args("workspace", w->id, "keys", buf_str(&keys), NULL);
    if (!json_add(files, NULL, part))
        return error_oom(err);
    return snapshot_read_packages(w, cJSON_AddObjectToObject(part, "packages"), err);
}

int outflow_list(struct workspace *workspace, const struct strv *imports, cJSON *manifest,
                 struct error *err)
{
    struct manager *manager = workspace->manager;
    struct logs logs = { manager->instances->logs_fd, cJSON_AddArrayToObject(manifest, "logs") };
    cJSON *files = cJSON_AddArrayToObject(manifest, "files");

    STRV_FOREACH(import, imports)
        if (!json_add(files, NULL, link_args("image", import, NULL)))
            return error_oom(err);
    for (struct workspace *w = NULL; (w = workspace_next_any(manager, w));)
        if (streq(w->away, workspace->id) && add_files(w, files, err) < 0)
            return error_code(err);
    return store_read_for(manager->store, STORE_RECORDS_OF_WORKSPACE, workspace->id, add_session,
                          cJSON_AddArrayToObject(manifest, "sessions"), err)
               ?: store_read_for(manager->store, STORE_KEYS_OF_WORKSPACE, workspace->id, add_logs,
                                 &logs, err);
}

void outflow_handle_log(struct api_request *req)
{
    AUTO_FREE char *text = NULL;
    struct error err = { EINVAL, "that is no log" };
    ssize_t len = outflow_is_log(req->params[0])
                      ? file_read(req->manager->instances->logs_fd, req->params[0],
                                  2 * req->manager->settings.max_log_bytes + MIB, &text, &err)
                      : -EINVAL;

    if (len < 0)
        host_refuse(req, &err);
    else
        http_respond(req->http, 200, "text/plain", text, (size_t)len);
}

static void outflow_end(struct outflow *outflow, bool whole)
{
    if (whole)
        http_stream_end(outflow->req->http);
    else
        http_abort(outflow->req->http);
    archiving_done(&outflow->archiver);
    LIST_REMOVE(outflow, link);
    free(outflow);
}

static void on_client_gone(void *outflow)
{
    outflow_end(outflow, false);
}

static void on_client_drained(void *arg)
{
    const struct outflow *outflow = arg;

    if (!outflow->ended)
        bufferevent_enable(outflow->archiver.stream, EV_READ);
}

static void on_output(struct bufferevent *stream, void *arg)
{
    struct http_request *http = ((struct outflow *)arg)->req->http;
    struct evbuffer *input = bufferevent_get_input(stream);
    size_t len = evbuffer_get_length(input);

    http_stream_write(http, evbuffer_pullup(input, -1), len);
    evbuffer_drain(input, len);
    if (http_stream_congested(http))
        bufferevent_disable(stream, EV_READ);
}

static void on_closed(UNUSED struct bufferevent *stream, short what, void *arg)
{
    struct outflow *outflow = arg;

    outflow->ended = true;
    if (!outflow->archiver.request || !(what & BEV_EVENT_EOF))
        outflow_end(outflow, what & BEV_EVENT_EOF);
}

static void on_exited(void *arg, int result, UNUSED const struct error *err)
{
    struct outflow *outflow = arg;
    char notes[1024];

    outflow->archiver.request = NULL;
    archiving_notes(&outflow->archiver, notes, sizeof notes);
    if (result < 0 || str_after(notes, "warning: "))
        log_write(LOG_LEVEL_WARN, outflow->req->params[0], NULL, "sending its files: %s",
                  str_trim(notes));
    if (result < 0 || outflow->ended)
        outflow_end(outflow, result >= 0);
}

static void send_archive(struct api_request *req, uint32_t slot, enum archiver_mode mode,
                         const char *keys)
{
    struct outflow *outflow = malloc(sizeof *outflow);
    struct error err;

    if (!outflow) {
        http_abort(req->http);
        return;
    }
    *outflow = (struct outflow){ req, .archiver.notes_fd = -1 };
    LIST_INSERT_HEAD(&req->manager->fleet->outflows, outflow, link);
    if (archiving_start(&outflow->archiver, req->manager, slot, mode, keys, on_exited, outflow,
                        &err) < 0) {
        outflow_end(outflow, false);
        return;
    }
    bufferevent_setcb(outflow->archiver.stream, on_output, NULL, on_closed, outflow);
    http_stream_begin(req->http, 200, "application/zstd");
    http_watch(req->http, on_client_gone, on_client_drained, outflow);
}

void outflow_handle_files(struct api_request *req)
{
    const struct workspace *workspace = workspace_find(req->manager, req->params[0]);
    struct error err = { EBUSY, "it no longer has the workspace's files to give" };
    AUTO_BUF struct buf keys = { 0 };

    if (!workspace || !workspace->away || workspace->removing ||
        store_read_for(req->manager->store, KEYS_IN_SLOT, workspace->id, add_line, &keys, &err) < 0)
        host_refuse(req, &err);
    else
        send_archive(req, workspace->slot, ARCHIVER_SAVE, buf_str(&keys));
}

void outflow_handle_image(struct api_request *req)
{
    char names[(1 + LAYERS_MAX) * (LAYER_NAME_LENGTH + 1) + 1];

    if (http_query(req->http, "names", names, sizeof names) <= 0)
        host_refuse(req, &(struct error){ EINVAL, "that is no image" });
    else
        send_archive(req, ARCHIVER_NO_SLOT, ARCHIVER_SAVE_IMAGE, names);
}

void outflows_end(struct fleet *fleet)
{
    for (struct outflow *outflow = LIST_FIRST(&fleet->outflows), *next; outflow; outflow = next) {
        next = LIST_NEXT(outflow, link);
        outflow_end(outflow, false);
    }
}
