/* The routes of a fleet: a cell's task, and the operator's commands. */
#include "manager/fleet/state.h"

#include "base/log.h"
#include "front/protocol.h"
#include "manager/tenant/secrets.h"

enum {
    TENDED_MS = 3000
};

static void note_tended(struct fleet *fleet, const char *cell)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): a time, and never followed */
    if (map_put(&fleet->tended, cell, (void *)(uintptr_t)clock_now_ms()) < 0)
        log_warn("there is no memory to note the task of cell %s", cell);
}

static void add_if_tended(const char *cell, void *at_ms, void *list)
{
    if (clock_now_ms() - (uintptr_t)at_ms < TENDED_MS)
        json_add_str(list, NULL, cell);
}

cJSON *cells_list_tended(const struct fleet *fleet)
{
    cJSON *list = cJSON_CreateArray();

    map_each(&fleet->tended, add_if_tended, list);
    return list;
}

static void reply_answer(void *req, const cJSON *answer, const struct error *failure)
{
    struct error err = failure ? *failure : (struct error){ 0 };

    if (err.code == EKEYREJECTED || err.code == ESTALE || err.code == EPROTO)
        err.code = EBUSY;
    if (failure) {
        api_reply_failure(req, "fleet_refused", &err);
        return;
    }
    cJSON *reply = cJSON_Duplicate(answer, true);
    news_spread(((struct api_request *)req)->manager->fleet, json_get_u64(answer, "serial", 0));
    cJSON_DeleteItemFromObjectCaseSensitive(reply, "serial");
    api_reply_json(req, 200, reply);
}

static void on_held(void *arg, const cJSON *answer, const struct error *failure)
{
    struct api_request *req = arg;
    struct fleet *fleet = req->manager->fleet;
    const char *cell = req->params[0];
    AUTO_JSON cJSON *body = failure ? NULL : cJSON_Parse(req->http->body);
    AUTO_FREE char *sealed = NULL;
    struct error err;

    if (!failure && secrets_seal(req->manager, json_get_str(body, "key") ?: "", &sealed, &err) < 0)
        failure = &err;
    if (!failure) {
        struct store_batch *batch = store_batch_new();

        directory_put(fleet, ENTRY_CELL_KEY, cell, link_args("sealed", sealed, NULL), batch);
        if (store_commit(req->manager->store, batch, NULL, NULL, &err) < 0)
            failure = &err;
        note_tended(fleet, cell);
        log_info("holding cell %s at epoch %ju", cell, (uintmax_t)json_get_u64(answer, "epoch", 0));
    }
    reply_answer(req, answer, failure);
}

static void handle_hold(struct api_request *req)
{
    AUTO_JSON cJSON *body = api_parse_body(req);
    const char *key = json_get_str(body, "key"), *job = json_get_str(body, "job");
    char proof[TOKEN_HASH_LENGTH + 1];

    if (!body)
        return;
    if (!key || !job) {
        api_reply_error(req, 400, "invalid_request", "key and job must be strings");
        return;
    }
    token_hash(key, strlen(key), proof);
    fleet_ask(req->manager->fleet, "hold",
              link_args("cell", req->params[0], "job", job, "proof", proof, NULL), on_held, req);
}

struct report {
    struct fleet *fleet;
    const char *cell;
    cJSON *json;
};

static void report_on(const char *id, void *value, void *arg)
{
    const struct tenure *tenure = value;
    const struct report *report = arg;
    const cJSON *placement = entry_find(report->fleet, ENTRY_PLACEMENT, id);
    const char *trouble = json_get_str(placement, "trouble"), *list = NULL;
    struct error err;

    if (!streq(json_get_str(placement, "cell"), report->cell))
        return;
    if (!tenure->serving) {
        list = tenure->refused_ms && trouble ? "refused" : "coming";
    } else if (departure_check_movable(report->fleet->manager, id, &err) < 0) {
        list = "anchored";
        trouble = err.text;
    }
    if (list)
        json_add(json_get(report->json, list), NULL,
                 link_args("workspace_id", id, "trouble", trouble, NULL));
}

static void handle_tend(struct api_request *req)
{
    struct fleet *fleet = req->manager->fleet;
    const char *name = req->params[0];
    const cJSON *cell = entry_find(fleet, ENTRY_CELL, name);
    char epoch[32] = "";

    if (http_query(req->http, "epoch", epoch, sizeof epoch) < 0 ||
        strtoull(epoch, NULL, 10) != json_get_u64(cell, "epoch", 0) ||
        !streq(json_get_str(cell, "host"), fleet->name) ||
        !entry_find(fleet, ENTRY_CELL_KEY, name)) {
        api_reply_error(
            req, 409, "stale_epoch", "stale epoch: cell %.64s is at epoch %ju on host %s by now",
            name, (uintmax_t)json_get_u64(cell, "epoch", 0), json_get_str(cell, "host") ?: "none");
        return;
    }
    struct report report = { fleet, name,
                             cJSON_Parse("{\"coming\": [], \"refused\": [], \"anchored\": []}") };
    note_tended(fleet, name);
    map_each(&fleet->tenures, report_on, &report);
    api_reply_json(req, 200, report.json);
}

static void handle_status(struct api_request *req)
{
    fleet_ask(req->manager->fleet, "status", cJSON_CreateObject(), reply_answer, req);
}

static void handle_move(struct api_request *req)
{
    AUTO_JSON cJSON *body = api_parse_body(req);
    const char *cell = json_get_str(body, "cell");

    api_set_subject(req, req->params[0], NULL);
    if (cell)
        fleet_ask(req->manager->fleet, "move",
                  link_args("workspace", req->params[0], "cell", cell, NULL), reply_answer, req);
    else if (body)
        api_reply_error(req, 400, "invalid_request", "cell must be the name of a cell");
}

static void handle_recover(struct api_request *req)
{
    const struct workspace *workspace = workspace_find(req->manager, req->params[0]);
    const struct tenure *tenure = map_get(&req->manager->fleet->tenures, req->params[0]);
    struct error err;

    api_set_subject(req, req->params[0], NULL);
    if (!tenure || !workspace || !workspace->volumes_host) {
        api_reply_error(req, 409, "fleet_refused", "workspace %.128s waits for no host's volumes",
                        req->params[0]);
        return;
    }
    if (workspace_check_not_filling(workspace, &err) < 0) {
        api_reply_failure(req, "fleet_refused", &err);
        return;
    }
    cJSON *args = link_args("workspace", tenure->id, "volumes", "given up", NULL);
    if (!json_add_u64(args, "epoch", tenure->epoch))
        cJSON_Delete(take_ptr(args));
    fleet_ask(tenure->fleet, "settle", args, reply_answer, req);
}

int cells_add_routes(struct manager *manager, struct error *err)
{
    static const struct api_route routes[] = {
        { HTTP_METHOD_GET, "/fleet", API_ADMIN, handle_status,
          "List the fleet's hosts, its cells, and where each workspace is" },
        { HTTP_METHOD_PUT, "/fleet/cells/{cell}", API_ADMIN, handle_hold,
          "Have this host hold a cell" },
        { HTTP_METHOD_GET, "/fleet/cells/{cell}", API_ADMIN, handle_tend,
          "Whether this host still holds a cell, and what of it waits" },
        { HTTP_METHOD_PUT, "/fleet/moves/{name}", API_ADMIN, handle_move,
          "Begin to move a workspace to another cell" },
        { HTTP_METHOD_POST, "/workspaces/{workspace}/recover", API_ADMIN, handle_recover,
          "Stop waiting for a lost host's volumes" },

        { HTTP_METHOD_POST, API_BETWEEN_HOSTS "/news", API_ADMIN, news_handle },
        { HTTP_METHOD_POST, API_BETWEEN_HOSTS "/handovers/{name}", API_ADMIN,
          departure_handle_offer },
        { HTTP_METHOD_GET, API_BETWEEN_HOSTS "/handovers/{name}", API_ADMIN,
          departure_handle_ping },
        { HTTP_METHOD_DELETE, API_BETWEEN_HOSTS "/handovers/{name}", API_ADMIN,
          departure_handle_cancel },
        { HTTP_METHOD_GET, API_BETWEEN_HOSTS "/files/{name}", API_ADMIN, outflow_handle_files },
        { HTTP_METHOD_GET, API_BETWEEN_HOSTS "/image", API_ADMIN, outflow_handle_image },
        { HTTP_METHOD_GET, API_BETWEEN_HOSTS "/logs/{name}", API_ADMIN, outflow_handle_log },
    };

    api_set_fleet_salt(manager, manager->fleet->authority);
    return api_add_routes(manager, routes, ARRAY_LEN(routes), err);
}
