/* The review: for each workspace, what the directory says, what is here, and the one step that
 * brings the two closer. It acts only on a directory that Postgres has just confirmed. */
#include "manager/fleet/state.h"

#include "base/log.h"
#include "manager/lifecycle/instances.h"

enum {
    RETRY_FIRST_MS = 50,
    RETRY_MAX_MS = 3000,
    LOGGED_FAILURE = 8,
    REFUSED_RETRY_MS = 30000, /* each try stops the workspace for a while */
    UNUSED_MS = 60000,        /* for a placement whose workspace was never made, or is gone */
};

static struct tenure *tenure_ensure(struct fleet *fleet, const char *id)
{
    struct tenure *tenure = map_get(&fleet->tenures, id);

    if (tenure)
        return tenure;
    if (!(tenure = malloc(sizeof *tenure + strlen(id) + 1)) ||
        map_put(&fleet->tenures, id, tenure) < 0) {
        free(tenure);
        return NULL;
    }
    *tenure = (struct tenure){ .fleet = fleet, .used_ms = clock_now_ms() };
    memcpy(tenure->id, id, strlen(id) + 1);
    return tenure;
}

bool tenure_is_here(struct fleet *fleet, const char *id)
{
    const struct tenure *tenure = map_get(&fleet->tenures, id);

    if (tenure && tenure->stored)
        return tenure->serving;

    /* One that has not joined the fleet yet. */
    const struct workspace *workspace = workspace_find(fleet->manager, id);
    return workspace && !workspace->away && !(tenure && tenure->departure);
}

const char *tenure_wanted_by(const struct fleet *fleet, const char *workspace, const char *host)
{
    const cJSON *placement = entry_find(fleet, ENTRY_PLACEMENT, workspace);
    const char *cells[] = { json_get_str(placement, "cell"), json_get_str(placement, "bound_for") };

    for (size_t i = 0; i < ARRAY_LEN(cells); i++)
        if (cells[i] && streq(entry_text(fleet, ENTRY_CELL, cells[i], "host"), host))
            return cells[i];
    return NULL;
}

static void note_volumes(const struct tenure *tenure)
{
    struct fleet *fleet = tenure->fleet;
    struct workspace *workspace = workspace_find(fleet->manager, tenure->id);
    const char *host = entry_text(fleet, ENTRY_PLACEMENT, tenure->id, "volumes");

    if (streq(host, fleet->name))
        host = NULL;
    if (!workspace || (!host && workspace->filling) || streq(workspace->volumes_host, host) ||
        str_set(&workspace->volumes_host, host) < 0)
        return;
    if (!host && fleet->review)
        instance_note_volumes(workspace);
}

void tenure_follow_placement(struct fleet *fleet, const char *workspace)
{
    const cJSON *placement = entry_find(fleet, ENTRY_PLACEMENT, workspace);
    struct tenure *tenure = map_get(&fleet->tenures, workspace);

    if (!tenure || !tenure->serving)
        return;
    /* The stored directory may be older than the stored tenure. */
    if (placement && !fleet->verified && json_get_u64(placement, "epoch", 0) < tenure->epoch)
        return;
    tenure->serving = streq(json_get_str(placement, "host"), fleet->name) &&
                      json_get_u64(placement, "epoch", 0) == tenure->epoch;
    if (streq(json_get_str(placement, "volumes"), fleet->name))
        arrival_call_off(tenure->arrival);
    if (tenure->serving && !tenure->arrival)
        note_volumes(tenure);
}

static void verify(const char *id, void *value, void *stamps)
{
    struct tenure *tenure = value;

    if (tenure->serving && json_get_u64(stamps, id, UINT64_MAX) != tenure->stamp) {
        tenure->serving = false;
        directory_route(tenure->fleet, id);
    }
}

void tenures_verify(struct fleet *fleet, const cJSON *stamps)
{
    map_each(&fleet->tenures, verify, (void *)stamps);
}

void tenures_review_soon(struct fleet *fleet)
{
    if (fleet->review)
        event_active(fleet->review, 0, 0);
}

void tenure_conclude(struct tenure *tenure, const struct error *err)
{
    uint64_t pause_ms = MIN((uint64_t)RETRY_FIRST_MS << MIN(tenure->failures, 16), RETRY_MAX_MS);

    tenure->asking = false;
    tenure->failures = err ? tenure->failures + 1 : 0;
    tenure->retry_ms = !err ? 0 : clock_now_ms() + pause_ms;
    if (err && (err->code == ENOSPC || tenure->failures % 100 == LOGGED_FAILURE))
        log_write(LOG_LEVEL_WARN, tenure->id, NULL, "%s", err->text);
    tenures_review_soon(tenure->fleet);
}

static void on_answer(void *tenure, UNUSED const cJSON *answer, const struct error *err)
{
    tenure_conclude(tenure, err);
}

static void ask(struct tenure *tenure, const char *function, cJSON *args)
{
    const cJSON *placement = entry_find(tenure->fleet, ENTRY_PLACEMENT, tenure->id);

    tenure->asking = true;
    if (!json_add_str(args, "workspace", tenure->id) ||
        !json_add_u64(args, "epoch", json_get_u64(placement, "epoch", 0)))
        cJSON_Delete(take_ptr(args));
    fleet_ask(tenure->fleet, function, args, on_answer, tenure);
}

static void change_cell(struct tenure *tenure, const char *cell)
{
    AUTO_WIPE char *key = NULL;
    AUTO_FREE char *wrapped = NULL;
    struct error err;

    if (key_of_tenure(tenure, &key, &err) < 0 ||
        key_wrap(tenure->fleet, cell, key, &wrapped, &err) < 0)
        tenure_conclude(tenure, &err);
    else
        ask(tenure, "settle", link_args("cell", cell, "key", wrapped, NULL));
}

static bool may_begin_arrival(const struct tenure *tenure)
{
    const cJSON *placement = entry_find(tenure->fleet, ENTRY_PLACEMENT, tenure->id);

    /* An operator who asks again has cleared the trouble. */
    return !tenure->refused_ms || !json_get(placement, "trouble") ||
           clock_now_ms() - tenure->refused_ms > REFUSED_RETRY_MS;
}

static void review_served(struct tenure *tenure, const cJSON *placement,
                          struct workspace *workspace)
{
    struct fleet *fleet = tenure->fleet;
    const char *bound_for = json_get_str(placement, "bound_for");
    const char *volumes = json_get_str(placement, "volumes");

    note_volumes(tenure);
    if (bound_for && streq(entry_text(fleet, ENTRY_CELL, bound_for, "host"), fleet->name))
        change_cell(tenure, bound_for);
    else if (workspace && !streq(volumes, fleet->name) && may_begin_arrival(tenure) &&
             entry_find(fleet, ENTRY_HOST, volumes))
        arrival_begin(tenure, NULL);
    else if (!workspace && clock_now_ms() - tenure->used_ms > UNUSED_MS) {
        tenure->used_ms = clock_now_ms();
        ask(tenure, "settle", cJSON_CreateObject());
    }
}

/* Returns whether it has taken a step, or must wait for one. */
static bool clear_away(struct tenure *tenure, const cJSON *placement, struct workspace *workspace)
{
    const char *self = tenure->fleet->name;
    const bool handed_over = streq(json_get_str(placement, "giver"), self);
    const uint64_t offered = tenure->offered_epoch;
    /* What a failed move has left. */
    const bool spare =
        !tenure->stored || (placement && json_get_u64(placement, "given_up", 0) < offered);
    struct error err;
    int r;

    if (workspace && workspace->removing)
        return true;
    /* Ours would be the only copy, if that `take` arrived after all. */
    if (offered && json_get_u64(placement, "epoch", 0) == offered)
        return false;
    if (tenure->epoch || (offered && !spare))
        r = holdings_strip(tenure, handed_over && !offered, &err);
    else if (streq(json_get_str(placement, "volumes"), self) || (!workspace && !tenure->stored))
        return false;
    else
        r = holdings_discard(tenure, handed_over || spare, &err);
    /* Success does not count, or a move that fails each time would never be given up. */
    if (r < 0)
        tenure_conclude(tenure, &err);
    tenures_review_soon(tenure->fleet);
    return true;
}

static bool holds_a_cell(const struct fleet *fleet)
{
    return fleet->entries[ENTRY_CELL_KEY].len > 0;
}

static void review(struct tenure *tenure)
{
    struct fleet *fleet = tenure->fleet;
    const cJSON *placement = entry_find(fleet, ENTRY_PLACEMENT, tenure->id);
    struct workspace *workspace = workspace_find(fleet->manager, tenure->id);
    const bool ours = streq(json_get_str(placement, "host"), fleet->name);
    const bool live = workspace && !workspace->away;
    const char *cell =
        ours ? json_get_str(placement, "cell") : tenure_wanted_by(fleet, tenure->id, fleet->name);

    if (tenure->departure)
        departure_review(tenure->departure);
    if (tenure->asking || tenure->arrival || tenure->departure)
        return;
    if (live && tenure->stored && !tenure->serving) {
        departure_begin(tenure);
        return;
    }
    if (!fleet->online_since_ms || clock_now_ms() < tenure->retry_ms)
        return;

    if (tenure->serving) {
        review_served(tenure, placement, workspace);
    } else if (live && !ours) {
        if (!placement && holds_a_cell(fleet) && !workspace->removing)
            ask(tenure, "place", link_args("joining", "yes", NULL));
    } else if (!ours && clear_away(tenure, placement, workspace)) {
        return;
    } else if (ours && !tenure->stored && !entry_find(fleet, ENTRY_CELL_KEY, cell) &&
               !streq(entry_text(fleet, ENTRY_CELL, cell, "host"), fleet->name)) {
        ask(tenure, "disclaim", cJSON_CreateObject());
    } else if (cell && may_begin_arrival(tenure)) {
        arrival_begin(tenure, cell);
    } else if (!cell && !workspace && !tenure->stored) {
        free(map_remove(&fleet->tenures, tenure->id));
    }
}

struct agenda {
    struct fleet *fleet;
    struct strv ids;
    uint64_t next_ms;
};

static void consider_placement(const char *id, void *placement, void *arg)
{
    struct fleet *fleet = arg;

    if (streq(json_get_str(placement, "host"), fleet->name) ||
        tenure_wanted_by(fleet, id, fleet->name))
        tenure_ensure(fleet, id);
}

static void list_tenure(const char *id, void *value, void *arg)
{
    const struct tenure *tenure = value;
    struct agenda *agenda = arg;

    if (tenure->retry_ms > clock_now_ms())
        agenda->next_ms = MIN(agenda->next_ms, tenure->retry_ms - clock_now_ms() + 1);
    if (strv_add(&agenda->ids, id) < 0)
        agenda->next_ms = MIN(agenda->next_ms, RETRY_FIRST_MS);
}

void tenures_review(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct fleet *fleet = arg;
    struct agenda agenda = { fleet, .next_ms = RETRY_MAX_MS };

    if (fleet->manager->exiting)
        return;
    map_each(&fleet->entries[ENTRY_PLACEMENT], consider_placement, fleet);
    for (struct workspace *w = NULL; (w = workspace_next_any(fleet->manager, w));)
        if (!w->personal || w->away)
            tenure_ensure(fleet, w->away ?: w->id);
    map_each(&fleet->tenures, list_tenure, &agenda);
    evtimer_add(fleet->review, TIMEVAL_MS(agenda.next_ms));
    STRV_FOREACH(id, &agenda.ids)
        review(map_get(&fleet->tenures, id));
    strv_done(&agenda.ids);
    directory_review(fleet);
    orders_review(fleet);
}

static int load_row(const struct store_row *row, void *arg, struct error *err)
{
    struct fleet *fleet = arg;
    struct tenure *tenure = tenure_ensure(fleet, store_row_text(row, 0));

    if (!tenure)
        return error_oom(err);
    const struct workspace *workspace = workspace_find(fleet->manager, tenure->id);
    tenure->stored = true;
    tenure->epoch = (uint64_t)store_row_int(row, 1);
    tenure->stamp = (uint64_t)store_row_int(row, 2);
    tenure->offered_epoch = tenure->epoch ? 0 : tenure->stamp;
    tenure->serving = tenure->epoch && !(workspace && workspace->away);
    return 0;
}

int tenures_load(struct fleet *fleet, struct error *err)
{
    return store_read(fleet->manager->store, "SELECT workspace, epoch, stamp FROM tenures",
                      load_row, fleet, err);
}

static void free_tenure(UNUSED const char *id, void *value, UNUSED void *arg)
{
    struct tenure *tenure = value;

    arrival_free(tenure->arrival);
    departure_free(tenure->departure);
    free(tenure);
}

void tenures_free(struct fleet *fleet)
{
    map_each(&fleet->tenures, free_tenure, NULL);
    map_done(&fleet->tenures);
}
