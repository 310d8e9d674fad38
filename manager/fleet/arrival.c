/* Bringing a workspace to this host.
 *
 *     take --(its host is still there)--> handover --> each of its files and logs --> take
 *
 * Volumes that a lost host has brought back go the same way, and end with `settle`. */
#include "manager/fleet/state.h"

#include "base/file.h"
#include "base/log.h"
#include "manager/image/image.h"
#include "manager/instance/index.h"
#include "manager/routes/snapshot.h"
#include "manager/sandbox/archiving.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <sys/socket.h>

#define HANDOVER API_BETWEEN_HOSTS "/handovers/%s?to=%s"

enum {
    ALIKE_MAX = 8,
    PING_MS = 1000,
    PING_SILENCE_MS = 5000,
    CANCEL_MS = 1000,
    FILES_SILENCE_MS = 10 * 60 * 1000,
    /* After an outage, the other hosts get as long to be heard as schema-1.sql allows them. */
    SETTLE_MS = 3000,
    MOVE_TRIES = 8,
    QUEUED_MAX_BYTES = 256 * 1024,
};

struct arrival {
    LIST_ENTRY(arrival) link;
    struct tenure *tenure;
    char *cell; /* NULL for volumes alone */
    bool changes_cell;
    bool fills; /* it has set the workspace's `filling` */
    char from[HOST_NAME_SIZE];

    struct host_request request, ping;
    struct event *ping_due;
    cJSON *manifest;
    const cJSON *files, *log; /* the next of each to fetch */
    struct archiving archiver;
    bool received, unpacked;
    struct error failure;
};

static struct arrival *arrival_of(struct host_request *request)
{
    return CONTAINER_OF(request, struct arrival, request);
}

static struct workspace *workspace_of(const struct arrival *a)
{
    return workspace_find(a->tenure->fleet->manager, a->tenure->id);
}

static void stop_talking(struct arrival *a)
{
    host_request_end(&a->request);
    host_request_end(&a->ping);
    event_drop(&a->ping_due);
    archiving_done(&a->archiver);
    a->request.on_data = NULL;
}

void arrival_free(struct arrival *a)
{
    if (!a)
        return;
    a->tenure->arrival = NULL;
    LIST_REMOVE(a, link);
    stop_talking(a);
    if (a->fills && workspace_of(a))
        workspace_of(a)->filling = false;
    cJSON_Delete(a->manifest);
    free(a->cell);
    free(a);
}

static void on_complained(void *arg, const cJSON *answer, UNUSED const struct error *err)
{
    struct arrival *a = arg;

    tenure_conclude(a->tenure, &a->failure);
    if (answer && a->changes_cell)
        a->tenure->failures = 0; /* that move is over, and the next has tries of its own */
    arrival_free(a);
}

/* A passing fault is not worth telling, and must not end a move. */
static void complain(struct host_request *request, UNUSED const struct error *err)
{
    struct arrival *a = arrival_of(request);
    const struct tenure *tenure = a->tenure;

    if ((tenure->failures < MOVE_TRIES && a->failure.code != EPERM && a->failure.code != ENOSPC) ||
        streq(entry_text(tenure->fleet, ENTRY_PLACEMENT, tenure->id, "trouble"), a->failure.text))
        on_complained(a, NULL, NULL);
    else
        fleet_ask(tenure->fleet, "complain",
                  link_args("workspace", tenure->id, "trouble", a->failure.text, "cell",
                            a->changes_cell ? a->cell : NULL, NULL),
                  on_complained, a);
}

/* The old host would go back to serving by itself, but later. */
static void fail(struct arrival *a, const struct error *failure)
{
    struct fleet *fleet = a->tenure->fleet;
    struct error err;

    a->failure = *failure;
    stop_talking(a);
    a->request.done = complain;
    host_request_add_head(&a->request.head, HTTP_METHOD_DELETE, HANDOVER, a->tenure->id,
                          fleet->name);
    if (!a->manifest || !a->cell ||
        host_request_send(&a->request, fleet, a->from, CANCEL_MS, &err) < 0)
        complain(&a->request, NULL);
}

static void ask_for_handover(struct arrival *a);

static void on_taken(void *arg, const cJSON *taken, const struct error *failure)
{
    struct arrival *a = arg;
    struct tenure *tenure = a->tenure;
    struct fleet *fleet = tenure->fleet;
    struct error err;

    if (failure && failure->code == EBUSY && !a->manifest) {
        ask_for_handover(a);
        return;
    }
    if (failure) {
        fail(a, failure);
        return;
    }
    AUTO_JSON cJSON *manifest = take_ptr(a->manifest);
    AUTO_FREE char *cell = take_ptr(a->cell);
    if (!streq(a->from, fleet->name))
        log_write(LOG_LEVEL_INFO, tenure->id, NULL, "%s host %s",
                  !cell      ? "its volumes have come from"
                  : manifest ? "handed over by"
                             : "taken from the lost",
                  a->from);
    arrival_free(a);
    if (cell && holdings_load(tenure, cell, taken, json_get(manifest, "sessions"), &err) < 0)
        failure = &err;
    tenure_conclude(tenure, failure);
}

static void take(struct arrival *a)
{
    struct tenure *tenure = a->tenure;
    struct fleet *fleet = tenure->fleet;
    const struct workspace *workspace = workspace_of(a);
    const bool has_files = tenure->stored || (workspace && !workspace->away);
    /* A handover does not make up for those. */
    const bool lost_volumes =
        !has_files && streq(entry_text(fleet, ENTRY_PLACEMENT, tenure->id, "volumes"), fleet->name);
    const uint64_t epoch = a->cell ? json_get_u64(a->manifest, "epoch", 0) : tenure->epoch;
    char fresh[FERNET_KEY_TEXT_SIZE]; /* for a workspace that has none yet */
    AUTO_FREE char *wrapped = NULL;
    struct error err;

    fernet_key_generate(fresh);
    if (a->cell &&
        (key_wrap(fleet, a->cell, json_get_str(a->manifest, "key") ?: fresh, &wrapped, &err) < 0 ||
         (a->manifest && !lost_volumes && holdings_note_whole(tenure, epoch, &err) < 0))) {
        fail(a, &err);
        return;
    }
    cJSON *args = link_args("workspace", tenure->id, "cell", a->cell, "key", wrapped, "volumes",
                            a->cell ? NULL : "handed over", NULL);
    if (!json_add_bool(args, "has_files", has_files) ||
        (a->manifest && !json_add_u64(args, "epoch", epoch)))
        cJSON_Delete(take_ptr(args));
    /* From here on only the answer ends the arrival, so the pings' failures are ignored. */
    a->request.done = NULL;
    fleet_ask(fleet, a->cell ? "take" : "settle", args, on_taken, a);
}

static void fetch_next(struct arrival *a);

static void on_log(struct host_request *request, const struct error *failure)
{
    struct arrival *a = arrival_of(request);
    const char *name = cJSON_GetStringValue(a->log);
    AUTO_CLOSE int fd = failure
                            ? -1
                            : openat(a->tenure->fleet->manager->instances->logs_fd, name,
                                     O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, S_IRUSR | S_IWUSR);

    if (fd < 0 || write(fd, buf_str(&request->body), request->body.len) < 0)
        log_write(LOG_LEVEL_WARN, a->tenure->id, NULL, "the log %s stays behind: %s", name,
                  failure ? failure->text : strerror(errno));
    a->log = a->log->next;
    fetch_next(a);
}

static void feed_archiver(struct bufferevent *stream, void *arg)
{
    struct arrival *a = arg;

    if (a->request.call.client)
        http_client_resume(a->request.call.client);
    if (a->received && evbuffer_get_length(bufferevent_get_output(stream)) == 0)
        shutdown(bufferevent_getfd(stream), SHUT_WR);
}

static void on_archive(struct host_request *request, const char *data, size_t len)
{
    struct arrival *a = arrival_of(request);
    struct bufferevent *stream = a->archiver.stream;

    if (a->unpacked)
        return;
    if (bufferevent_write(stream, data, len) < 0)
        fail(a, &(struct error){ ENOMEM, "out of memory" });
    else if (evbuffer_get_length(bufferevent_get_output(stream)) > QUEUED_MAX_BYTES)
        http_client_pause(request->call.client);
}

/* Only the other host knows whether the archive was whole, and only our archiver whether it fits.
 */
static void conclude_files(struct arrival *a)
{
    if (!a->received || !a->unpacked) {
        feed_archiver(a->archiver.stream, a);
        return;
    }
    archiving_done(&a->archiver);
    a->files = a->files->next;
    fetch_next(a);
}

static void on_received(struct host_request *request, const struct error *failure)
{
    struct arrival *a = arrival_of(request);

    a->received = true;
    if (failure)
        fail(a, failure);
    else
        conclude_files(a);
}

static void on_unpacked(void *arg, UNUSED int result, const struct error *failure)
{
    struct arrival *a = arg;
    char notes[512];
    struct error err;

    a->archiver.request = NULL;
    a->unpacked = true;
    if (!failure) {
        conclude_files(a);
        return;
    }
    char *why = str_trim((char *)archiving_notes(&a->archiver, notes, sizeof notes));
    error_format(&err, ENOSPC, false, "host %s cannot take its files: %s", a->tenure->fleet->name,
                 *why ? str_after(why, "bulkhead: ") ?: why : failure->text);
    a->tenure->refused_ms = clock_now_ms();
    fail(a, &err);
}

static int fetch_archive(struct arrival *a, uint32_t slot, enum archiver_mode mode,
                         const char *keys, struct error *err)
{
    struct fleet *fleet = a->tenure->fleet;

    if (archiving_start(&a->archiver, fleet->manager, slot, mode, keys, on_unpacked, a, err) < 0)
        return error_code(err);
    bufferevent_setcb(a->archiver.stream, NULL, feed_archiver, NULL, a);
    a->received = a->unpacked = false;
    a->request.on_data = on_archive;
    a->request.done = on_received;
    return host_request_send(&a->request, fleet, a->from, FILES_SILENCE_MS, err);
}

static bool waits_for_us(const struct arrival *a)
{
    const struct fleet *fleet = a->tenure->fleet;

    return streq(json_get_str(a->manifest, "waits_for"), fleet->name) &&
           streq(entry_text(fleet, ENTRY_PLACEMENT, a->tenure->id, "volumes"), fleet->name);
}

/* A workspace that waited for our volumes may bring others, from a recovery that was cut short. */
static enum archiver_mode choose_mode(const struct arrival *a)
{
    if (!a->cell)
        return ARCHIVER_RESTORE_VOLUMES;
    return waits_for_us(a) ? ARCHIVER_RESTORE_OTHERS : ARCHIVER_RESTORE;
}

/* Returns 1 for what is not needed: an image that is here, or the home of a copy that has gone. */
static int begin_files(struct arrival *a, struct error *err)
{
    struct manager *manager = a->tenure->fleet->manager;
    const char *image = json_get_str(a->files, "image");
    const char *id = json_get_str(a->files, "workspace") ?: "";
    struct workspace *workspace = workspace_find(manager, id);

    if (image ? image_import_is_stored(manager, image) : !a->cell && !workspace)
        return 1;
    if (image) {
        host_request_add_head(&a->request.head, HTTP_METHOD_GET,
                              API_BETWEEN_HOSTS "/image?names=%s", image);
        return fetch_archive(a, ARCHIVER_NO_SLOT, ARCHIVER_RESTORE_IMAGE, image, err);
    }
    if (a->cell && (holdings_reserve(a->tenure, id, &workspace, err) < 0 ||
                    snapshot_write_packages(workspace, json_get(a->files, "packages"), err) < 0))
        return error_code(err);
    host_request_add_head(&a->request.head, HTTP_METHOD_GET, API_BETWEEN_HOSTS "/files/%s", id);
    return fetch_archive(a, workspace->slot, choose_mode(a), json_get_str(a->files, "keys") ?: "",
                         err);
}

static void fetch_next(struct arrival *a)
{
    struct error err;
    int r = 0;

    host_request_end(&a->request);
    a->request.on_data = NULL;
    while (a->files && (r = begin_files(a, &err)) > 0)
        a->files = a->files->next;
    while (a->log && !outflow_is_log(cJSON_GetStringValue(a->log)))
        a->log = a->log->next;

    if (!a->files && a->log) {
        a->request.done = on_log;
        host_request_add_head(&a->request.head, HTTP_METHOD_GET, API_BETWEEN_HOSTS "/logs/%s",
                              cJSON_GetStringValue(a->log));
        r = host_request_send(&a->request, a->tenure->fleet, a->from, PING_SILENCE_MS, &err);
    } else if (!a->files) {
        take(a);
        return;
    }
    if (r < 0)
        fail(a, &err);
}

static void on_ping_answered(struct host_request *ping, const struct error *failure)
{
    struct arrival *a = CONTAINER_OF(ping, struct arrival, ping);

    if (failure && a->request.done)
        fail(a, failure);
    else
        evtimer_add(a->ping_due, TIMEVAL_MS(PING_MS));
}

/* The old host keeps the workspace stopped only while it hears from us. */
static void ping(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct arrival *a = arg;
    struct fleet *fleet = a->tenure->fleet;
    struct error err;

    host_request_end(&a->ping);
    host_request_add_head(&a->ping.head, HTTP_METHOD_GET, HANDOVER, a->tenure->id, fleet->name);
    if (host_request_send(&a->ping, fleet, a->from, PING_SILENCE_MS, &err) < 0)
        on_ping_answered(&a->ping, &err);
}

static int begin_filling(struct arrival *a, struct error *err)
{
    struct workspace *workspace = workspace_of(a);

    if (workspace_check_not_filling(workspace, err) < 0)
        return error_code(err);
    if (workspace)
        a->fills = workspace->filling = true;
    return 0;
}

static void on_offered(struct host_request *request, const struct error *failure)
{
    static const struct error no_memory = { ENOMEM, "out of memory" };
    struct arrival *a = arrival_of(request);
    struct error err;

    if (failure || !(a->manifest = cJSON_Parse(buf_str(&request->body))) ||
        (a->cell &&
         timer_set(&a->ping_due, a->tenure->fleet->manager->base, PING_MS, ping, a) < 0)) {
        fail(a, failure ?: &no_memory);
        return;
    }
    if (a->changes_cell && !json_get_str(a->manifest, "key")) {
        fail(a, &(struct error){ EBUSY, "the move was called off" });
        return;
    }
    /* The review must first clear that away, or set it aside. */
    if (a->cell && a->tenure->stored && !waits_for_us(a)) {
        fail(a, &(struct error){ EBUSY, "an earlier copy of it is still here" });
        return;
    }
    if (!a->cell && begin_filling(a, &err) < 0) {
        fail(a, &err);
        return;
    }
    a->files = cJSON_GetArrayItem(json_get(a->manifest, "files"), 0);
    a->log = cJSON_GetArrayItem(json_get(a->manifest, "logs"), 0);
    fetch_next(a);
}

static void ask_for_handover(struct arrival *a)
{
    struct fleet *fleet = a->tenure->fleet;
    const uint64_t patience_ms = 2 * fleet->manager->settings.shutdown_timeout_ms + PING_SILENCE_MS;
    struct error err;

    a->request.done = on_offered;
    host_request_add_head(&a->request.head, HTTP_METHOD_POST, HANDOVER, a->tenure->id, fleet->name);
    if (host_request_send(&a->request, fleet, a->from, patience_ms, &err) < 0)
        fail(a, &err);
}

void arrival_call_off(struct arrival *a)
{
    if (a && !a->cell && !a->manifest && a->request.done == on_offered)
        arrival_free(a);
}

/* Those that wait for a lost host's volumes, or for a slow host, must not hold up the others. */
static bool has_room(const struct fleet *fleet, const char *from, bool only_volumes)
{
    const struct arrival *a;
    size_t alike = 0;

    LIST_FOREACH(a, &fleet->arrivals, link)
        alike += streq(a->from, from) && !a->cell == only_volumes;
    return alike < ALIKE_MAX;
}

void arrival_begin(struct tenure *tenure, const char *cell)
{
    struct fleet *fleet = tenure->fleet;
    const cJSON *placement = entry_find(fleet, ENTRY_PLACEMENT, tenure->id);
    const char *from = json_get_str(placement, cell ? "host" : "volumes") ?: "";
    struct arrival *a = has_room(fleet, from, !cell) ? malloc(sizeof *a) : NULL;
    struct error err;

    if (!a)
        return;
    *a = (struct arrival){
        .tenure = tenure,
        .changes_cell = cell && !streq(cell, json_get_str(placement, "cell")),
        .ping.done = on_ping_answered,
        .archiver.notes_fd = -1,
    };
    tenure->arrival = a;
    tenure->refused_ms = 0;
    LIST_INSERT_HEAD(&fleet->arrivals, a, link);
    str_copy(a->from, sizeof a->from, from);
    if (str_set(&a->cell, cell) < 0)
        arrival_free(a);
    else if (!cell && departure_check_movable(fleet->manager, tenure->id, &err) < 0)
        fail(a, &err);
    else if (streq(a->from, fleet->name) ||
             (cell && !a->changes_cell && clock_now_ms() - fleet->online_since_ms >= SETTLE_MS))
        take(a);
    else
        ask_for_handover(a);
}
