#include "worker/policy/pins.h"

#include "base/json.h"
#include "base/str.h"
#include "worker/proxy/last_tools.h"
#include "worker/stdio/bridge.h"

#include <nettle/sha2.h>

struct pin {
    char *approved;  /* NULL for a new tool */
    char *pending;   /* NULL unless the server now lists something else */
    bool unreadable; /* it lists something else that could not even be kept */
    /* Of the text that was last listed, so that the same again costs no parsing; or zeros. */
    uint8_t seen[SHA256_DIGEST_SIZE];
};

struct pins {
    struct map tools; /* name to struct pin */
    size_t bytes;
    uint64_t trusting_until_ms; /* while the pages of the first list arrive; then 0 */
    bool full;                  /* the limit has been hit, and reported */
};

static size_t text_bytes(const char *text)
{
    return text ? strlen(text) : 0;
}

static void replace(struct pins *pins, char **slot, char *text)
{
    pins->bytes += text_bytes(text) - text_bytes(*slot);
    free(*slot);
    *slot = text;
}

static void free_pin(UNUSED const char *name, void *value, UNUSED void *arg)
{
    struct pin *pin = value;
    free(pin->approved);
    free(pin->pending);
    free(pin);
}

void pins_free(struct pins *pins)
{
    if (!pins)
        return;
    map_each(&pins->tools, free_pin, NULL);
    map_done(&pins->tools);
    free(pins);
}

/* Finds the entry, or adds a zeroed one of that size. */
static void *obtain(struct map *map, const char *key, size_t size)
{
    void *found = map_get(map, key);
    if (found)
        return found;

    AUTO_FREE void *fresh = calloc(1, size);
    return fresh && map_put(map, key, fresh) == 0 ? take_ptr(fresh) : NULL;
}

int pins_set(struct endpoint *endpoint, const char *name, const char *approved, const char *pending)
{
    struct pins *pins = endpoint->pins = endpoint->pins ?: calloc(1, sizeof(*pins));

    if (!pins || !*name)
        return pins ? 0 : -ENOMEM;
    struct pin *pin = obtain(&pins->tools, name, sizeof(*pin));
    if (!pin)
        return -ENOMEM;
    if (*approved && streq(approved, pin->approved))
        return 0;

    /* What the server lists now is known better here. */
    const char *listed = pin->pending ?: pin->approved && *approved ? "" : pending;
    bool differs = *listed && !streq(listed, approved);
    char *now_pending = differs ? strdup(listed) : NULL;
    replace(pins, &pin->pending, now_pending);
    replace(pins, &pin->approved, *approved ? strdup(approved) : NULL);
    pin->unreadable = false;
    memset(pin->seen, 0, sizeof(pin->seen));
    return (differs && !pin->pending) || (*approved && !pin->approved) ? -ENOMEM : 0;
}

struct pins *pins_begin(struct endpoint *endpoint)
{
    if (!endpoint->pins && (endpoint->pins = calloc(1, sizeof(*endpoint->pins))))
        endpoint->pins->trusting_until_ms = clock_now_ms() + PINS_TRUST_MS;
    return endpoint->pins;
}

void pins_end(struct endpoint *endpoint, struct pins *pins, bool last_page)
{
    struct msg *m = pins->trusting_until_ms ? endpoint_report(endpoint, ENTRY_LISTED) : NULL;

    if (m)
        msg_put_u32(m, last_page);
    if (last_page)
        pins->trusting_until_ms = 0;
}

static bool is_trusting(const struct pins *pins)
{
    return pins->trusting_until_ms > 0 && clock_now_ms() < pins->trusting_until_ms;
}

/* The same for any order of keys, spacing or way of escaping. NULL for one that is too large, or
 * that two parsers could read differently. */
static char *canonical(struct span definition, size_t max_depth)
{
    AUTO_JSON cJSON *json = NULL;
    struct error err;

    if (definition.len > PIN_MAX_BYTES ||
        json_parse(definition.data, definition.len, max_depth, &json, &err) < 0 ||
        json_sort_keys(json) < 0)
        return NULL;
    return cJSON_PrintUnformatted(json);
}

static bool has_room(const struct pins *pins, const struct pin *pin, const char *text)
{
    return text && (pin || pins->tools.len < PINS_MAX) &&
           strlen(text) < WORKER_MESSAGE_MAX_BYTES / 2 &&
           pins->bytes + strlen(text) <= PINS_MAX_BYTES;
}

static void report(struct endpoint *endpoint, const char *name, bool first_sight, const char *text)
{
    /* An older list would undo this, as it passed the filter again. */
    last_tools_keep(endpoint, (struct span){ 0 });

    struct msg *m = endpoint_report(endpoint, ENTRY_PIN);
    if (!m)
        return;
    msg_put_str(m, name);
    msg_put_u32(m, first_sight);
    msg_put_str(m, text);
}

/* Takes the canonical text over. Returns the tool's pin, which may be new, or NULL. */
static struct pin *compare(struct endpoint *endpoint, const char *name, char *taken)
{
    AUTO_FREE char *text = taken;
    struct pins *pins = endpoint->pins;
    struct pin *pin = map_get(&pins->tools, name);

    if (text && pin && streq(text, pin->approved)) {
        /* The process that listed something else may not be this one. */
        if ((pin->pending || pin->unreadable) && endpoint->bridge)
            bridge_doubt_tools(endpoint->bridge);
        if (pin->pending)
            report(endpoint, name, false, text);
        replace(pins, &pin->pending, NULL);
    } else if (!text || !pin || !streq(text, pin->pending)) {
        bool first_sight = !pin && is_trusting(pins);

        if (!has_room(pins, pin, text) || !(pin = obtain(&pins->tools, name, sizeof(*pin)))) {
            if (pin)
                pin->unreadable = true;
            if (!pins->full)
                endpoint_logf(
                    endpoint,
                    "the tool \"%s\" is withheld: its definition is ambiguous JSON, or "
                    "past the limits for pins (256 KiB each; 2048 tools and 8 MiB in all)",
                    name);
            pins->full = true;
            return pin;
        }
        report(endpoint, name, first_sight, text);
        replace(pins, first_sight ? &pin->approved : &pin->pending, take_ptr(text));
    }
    pin->unreadable = false;
    return pin;
}

bool pins_observe(struct endpoint *endpoint, struct pins *pins, const char *name,
                  struct span definition)
{
    struct pin *pin = map_get(&pins->tools, name);
    uint8_t digest[SHA256_DIGEST_SIZE];
    struct sha256_ctx context;

    sha256_init(&context);
    sha256_update(&context, definition.len, (const uint8_t *)definition.data);
    sha256_digest(&context, sizeof(digest), digest);
    if (!pin || memcmp(digest, pin->seen, sizeof(digest)) != 0) {
        /* With no room for any new tool, it would be parsed in vain at every list. */
        bool hopeless = !pin && pins->full && pins->bytes + definition.len > PINS_MAX_BYTES;
        char *text = hopeless ? NULL : canonical(definition, endpoint->settings->max_json_depth);
        if (!(pin = compare(endpoint, name, text)))
            return false;
        memcpy(pin->seen, digest, sizeof(digest));
    }
    return pin->approved && !pin->pending && !pin->unreadable;
}

const char *pins_refuse_call(const struct endpoint *endpoint, const char *name)
{
    const struct pins *pins = endpoint->pins;
    const struct pin *pin = pins ? map_get(&pins->tools, name) : NULL;

    if (!pin)
        return "it is not pinned yet; list the tools first, as `bulkhead tools` does";
    if (pin->unreadable)
        return "its definition cannot be pinned; the instance's log tells its managers why";
    return pin->approved && !pin->pending ? NULL : "it is new or has changed, and needs approval";
}
