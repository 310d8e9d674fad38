#include "manager/lifecycle/events.h"

#include "base/clock.h"
#include "base/json.h"
#include "base/map.h"
#include "base/random.h"
#include "base/str.h"
#include "manager/api/api.h"
#include "manager/api/scope.h"
#include "manager/core/manager.h"
#include "manager/instance/instance.h"
#include "manager/lifecycle/outbox.h"
#include "manager/tenant/workspace.h"

#include <stdio.h>
#include <time.h>

#define STATUS_CHANNEL "MCPServerInstanceStatusChanged"
#define ERROR_CHANNEL "MCPServerInstanceError"

struct listener {
    TAILQ_ENTRY(listener) link;
    struct events *events;
    struct api_request *req;
    char only[WORKSPACE_ID_MAX + 1];
};

struct events {
    struct outbox *outbox;  /* NULL without Redis */
    struct map last_status; /* by id: the word that Redis was last told */
    TAILQ_HEAD(, listener) listeners;
    events_observer *observer;
    void *observer_data;
};

struct change {
    const char *id, *name, *workspace;
    const char *status; /* AgentArea's word */
    const char *state;  /* ours */
    const char *url, *error;
};

static cJSON *change_to_json(const struct change *change)
{
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    bool ok = json_add_str(json, "instance_id", change->id) &&
              json_add_str(json, "name", change->name) &&
              json_add_time(json, "timestamp", clock_wall_ms());

    return ok ? take_ptr(json) : NULL;
}

static bool add_status(cJSON *json, const struct change *change)
{
    return json_add_str(json, "status", change->status) &&
           json_add_str(json, "container_id", change->url ? change->id : NULL) &&
           json_add_str(json, "url", change->url);
}

/* Takes `data` over. */
static void publish(struct events *events, const char *channel, cJSON *data)
{
    char id[48], suffix[9];
    struct tm tm;
    time_t now = time(NULL);
    size_t len = strftime(id, sizeof(id), "evt_%Y%m%d_%H%M%S_", gmtime_r(&now, &tm));
    random_hex(suffix, sizeof(suffix) - 1);
    str_copy(id + len, sizeof(id) - len, suffix);

    AUTO_JSON cJSON *message = cJSON_CreateObject();
    cJSON *headers = cJSON_AddObjectToObject(message, "headers");
    cJSON *event = cJSON_AddObjectToObject(message, "data");
    if (!json_add(event, "data", data) || !headers || !json_add_str(event, "event_id", id) ||
        !json_add_time(event, "timestamp", clock_wall_ms()) ||
        !json_add_str(event, "event_type", channel))
        return;

    AUTO_FREE char *text = cJSON_PrintUnformatted(message);
    if (text)
        outbox_add(events->outbox, channel, text);
}

static void tell_redis(struct events *events, const struct change *change)
{
    if (change->error) {
        AUTO_JSON cJSON *data = change_to_json(change);
        if (json_add_str(data, "error", change->error))
            publish(events, ERROR_CHANNEL, take_ptr(data));
    }
    if (change->status) {
        AUTO_JSON cJSON *data = change_to_json(change);
        if (add_status(data, change))
            publish(events, STATUS_CHANNEL, take_ptr(data));
    }
}

static void drop_listener(void *arg)
{
    struct listener *listener = arg;

    TAILQ_REMOVE(&listener->events->listeners, listener, link);
    http_abort(listener->req->http);
    free(listener);
}

static void tell_listeners(struct events *events, const struct change *change)
{
    if (TAILQ_EMPTY(&events->listeners))
        return;

    AUTO_JSON cJSON *json = change_to_json(change);
    bool ok = add_status(json, change) && json_add_str(json, "state", change->state) &&
              json_add_str(json, "workspace_id", change->workspace) &&
              json_add_str(json, "error", change->error);
    AUTO_FREE char *text = ok ? cJSON_PrintUnformatted(json) : NULL;

    struct listener *listener, *next;
    TAILQ_FOREACH_SAFE(listener, &events->listeners, link, next) {
        struct api_request *req = listener->req;
        if ((listener->only[0] && !streq(listener->only, change->workspace)) ||
            !api_may_see_instance(req, change->workspace ? change->workspace : "", change->id))
            continue;
        /* A client that would miss an event is cut off, so that it knows. */
        if (!text || http_stream_congested(req->http))
            drop_listener(listener);
        else
            http_sse_send(req->http, "status", NULL, text, strlen(text));
    }
}

static bool is_news_to_redis(struct events *events, const struct instance *instance,
                             const char *status)
{
    const char *last = map_get(&events->last_status, instance->id);

    if (instance->state == INSTANCE_RESTARTING && !instance->error)
        return false; /* the reason follows, once the sandbox has ended */
    if (instance->state == INSTANCE_DELETED)
        map_remove(&events->last_status, instance->id);
    else if (map_put(&events->last_status, instance->id, (void *)status) < 0)
        return true;

    /* One that goes while it is validated was refused, which is not "stopped". */
    if (streq(status, "stopped") && streq(last, "validating"))
        return false;
    return !streq(last, status);
}

void events_status(struct instance *instance)
{
    struct events *events = instance->manager->events;
    if (events->observer)
        events->observer(instance, events->observer_data);
    /* One that moves to another host has not stopped. */
    if ((!events->outbox && TAILQ_EMPTY(&events->listeners)) || instance->workspace->away)
        return;

    const char *status = instance_words[instance->state].event;
    AUTO_FREE char *url = streq(status, "running") && spec_needs_sandbox(&instance->spec)
                              ? str_format("/mcp/%s", instance->id)
                              : NULL;
    const struct change change = {
        .id = instance->id,
        .name = instance->name,
        .workspace = instance->workspace->id,
        .status = status,
        .state = instance_state_name(instance),
        .url = url,
        .error = streq(status, "failed") ? instance->error : NULL,
    };
    tell_listeners(events, &change);
    if (events->outbox && is_news_to_redis(events, instance, status))
        tell_redis(events, &change);
}

void events_refusal(struct manager *manager, const struct events_refusal *refusal)
{
    struct events *events = manager->events;
    struct change change = {
        .id = refusal->id,
        .name = refusal->name,
        .workspace = refusal->workspace_id,
        .error = refusal->reason,
    };

    /* A refused change leaves the instance as it was, so then there is only the error. */
    const struct instance *existing = instance_find(manager, refusal->id);
    if (!existing || existing->state == INSTANCE_STOPPING) {
        change.status = change.state = "failed";
        map_remove(&events->last_status, refusal->id);
        tell_listeners(events, &change);
    }
    if (events->outbox)
        tell_redis(events, &change);
}

void events_observe(struct manager *manager, events_observer *observer, void *userdata)
{
    manager->events->observer = observer;
    manager->events->observer_data = userdata;
}

void events_follow(struct api_request *req)
{
    AUTO_FREE struct listener *listener = malloc(sizeof(*listener));
    if (!listener) {
        api_reply_json(req, 500, NULL);
        return;
    }
    if (!workspace_filter_for_request(req, listener->only))
        return;

    listener->req = req;
    listener->events = req->manager->events;
    TAILQ_INSERT_TAIL(&listener->events->listeners, listener, link);
    http_sse_begin(req->http);
    http_watch(req->http, drop_listener, NULL, take_ptr(listener));
}

int events_start(struct manager *manager, struct error *err)
{
    struct events *events = manager->events = calloc(1, sizeof(*events));
    if (!events)
        return error_oom(err);
    TAILQ_INIT(&events->listeners);
    return manager->settings.redis_url ? outbox_new(manager, &events->outbox, err) : 0;
}

void events_stop(struct manager *manager)
{
    struct events *events = take_ptr(manager->events);
    struct listener *listener, *next;

    if (!events)
        return;
    TAILQ_FOREACH_SAFE(listener, &events->listeners, link, next)
        drop_listener(listener);
    outbox_free(events->outbox);
    map_done(&events->last_status);
    free(events);
}
