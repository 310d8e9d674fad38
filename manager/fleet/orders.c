/* AgentArea's orders. Every host hears each, and the one that has its workspace carries it out. An
 * order waits here while that is being settled. */
#include "manager/fleet/dispatch.h"

#include "base/log.h"
#include "manager/agentarea/agentarea.h"
#include "manager/lifecycle/order.h"

enum {
    ORDERS_MAX = 8192
};

struct held_order {
    TAILQ_ENTRY(held_order) link;
    struct fleet *fleet;
    enum order_kind kind;
    cJSON *json; /* its texts and its spec */
    uint64_t until_ms;
    bool placing;
};

enum verdict {
    CARRY_OUT,
    NOT_OURS,
    WAIT,
    PLACE,
};

static enum verdict judge(struct fleet *fleet, const struct order *order,
                          char workspace[WORKSPACE_ID_MAX + 1])
{
    const struct instance *own = instance_find(fleet->manager, order->id);
    const char *id =
        own ? own->workspace->id : entry_text(fleet, ENTRY_INSTANCE, order->id, "workspace");
    struct error err;

    if (!id && order->kind == ORDER_DELETE)
        return NOT_OURS;
    /* An id that is no workspace's is refused by whichever host the instance's own leads to. */
    if (id || (order->workspace_id && workspace_check_id(order->workspace_id, &err) == 0))
        str_copy(workspace, WORKSPACE_ID_MAX + 1, id ?: order->workspace_id);
    else
        workspace_solitary_id(order->id, workspace);

    const char *host = entry_text(fleet, ENTRY_PLACEMENT, workspace, "host");
    if (dispatch_is_ready(fleet, workspace))
        return CARRY_OUT;
    if (!host)
        return PLACE;
    return streq(host, fleet->name) || tenure_wanted_by(fleet, workspace, fleet->name) ? WAIT
                                                                                       : NOT_OURS;
}

static void carry_out(struct fleet *fleet, struct order order)
{
    if (dispatch_cannot_adopt(fleet, order.id, order.workspace_id)) {
        log_write(LOG_LEVEL_WARN, order.workspace_id, order.id,
                  "it stays isolated alone, since its workspace is on another host");
        order.workspace_id = NULL;
    }
    agentarea_carry_out(fleet->manager, &order);
}

static void held_order_free(struct held_order *held)
{
    TAILQ_REMOVE(&held->fleet->orders, held, link);
    held->fleet->order_count--;
    cJSON_Delete(held->json);
    free(held);
}

static void on_placed(void *arg, UNUSED const cJSON *answer, const struct error *err)
{
    struct held_order *held = arg;

    held->placing = false;
    if (!err)
        tenures_review_soon(held->fleet);
}

/* Returns whether it goes on waiting. */
static bool attend(struct held_order *held)
{
    struct fleet *fleet = held->fleet;
    char workspace[WORKSPACE_ID_MAX + 1];
    const struct order order = {
        .kind = held->kind,
        .id = json_get_str(held->json, "id"),
        .name = json_get_str(held->json, "name"),
        .workspace_id = json_get_str(held->json, "workspace"),
        .spec = json_get(held->json, "spec"),
    };

    if (held->placing)
        return true;
    enum verdict verdict = judge(fleet, &order, workspace);
    if (verdict == CARRY_OUT)
        carry_out(fleet, order);
    if (verdict == CARRY_OUT || verdict == NOT_OURS)
        return false;
    if (clock_now_ms() >= held->until_ms) {
        log_write(LOG_LEVEL_WARN, workspace, order.id,
                  "AgentArea's request is dropped, since its workspace has not come to this host");
        return false;
    }
    held->placing = verdict == PLACE && fleet->online_since_ms;
    if (held->placing)
        fleet_ask(fleet, "place", link_args("workspace", workspace, NULL), on_placed, held);
    return true;
}

void orders_review(struct fleet *fleet)
{
    CLEANUP(map_done) struct map waiting = { 0 }; /* ids, whose later orders must not pass */
    struct held_order *held, *next;

    TAILQ_FOREACH_SAFE(held, &fleet->orders, link, next) {
        const char *id = json_get_str(held->json, "id");

        if (!map_get(&waiting, id) && !attend(held))
            held_order_free(held);
        else if (map_put(&waiting, id, held) < 0)
            return;
    }
}

void orders_intercept(struct manager *manager, const struct order *order)
{
    struct fleet *fleet = manager->fleet;
    char workspace[WORKSPACE_ID_MAX + 1];
    enum verdict verdict = fleet->order_count ? WAIT : judge(fleet, order, workspace);

    if (verdict == CARRY_OUT)
        carry_out(fleet, *order);
    if (verdict == CARRY_OUT || verdict == NOT_OURS)
        return;

    AUTO_JSON cJSON *json =
        link_args("id", order->id, "name", order->name, "workspace", order->workspace_id, NULL);
    struct held_order *held = fleet->order_count < ORDERS_MAX ? malloc(sizeof *held) : NULL;
    if (!held || !json ||
        (order->spec && !json_add(json, "spec", cJSON_Duplicate(order->spec, true)))) {
        log_write(LOG_LEVEL_ERROR, NULL, order->id,
                  "too much waits; AgentArea's request is dropped");
        free(held);
        return;
    }
    *held = (struct held_order){
        .fleet = fleet,
        .kind = order->kind,
        .json = take_ptr(json),
        .until_ms = clock_now_ms() + manager->settings.startup_timeout_ms,
    };
    TAILQ_INSERT_TAIL(&fleet->orders, held, link);
    fleet->order_count++;
    tenures_review_soon(fleet);
}

void orders_drop(struct fleet *fleet)
{
    struct held_order *held, *next;

    TAILQ_FOREACH_SAFE(held, &fleet->orders, link, next)
        held_order_free(held);
}
