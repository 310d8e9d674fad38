#include "netns/options.h"

#include "base/str.h"
#include "base/units.h"

#define DEFAULT_CONNECTIONS 1024

static const char *const exported[] = {
    "BULKHEAD_EGRESS_CONNECTIONS",
    "BULKHEAD_EGRESS_PRIVATE",
    "HTTPS_PROXY",
    "https_proxy",
    "NO_PROXY",
    "no_proxy",
    "LOG_FORMAT",
    "LOG_LEVEL",
    "ASAN_OPTIONS",
    "LSAN_OPTIONS",
    "UBSAN_OPTIONS",
};

/* Lower case wins, as in curl, which the fetcher uses. */
static const char *choose_variable(const char *lower, const char *upper)
{
    return str_empty(getenv(lower)) ? upper : lower;
}

int gateway_options_load(struct gateway_options *options, struct error *err)
{
    const char *proxy = choose_variable("https_proxy", "HTTPS_PROXY");
    const char *no_proxy = choose_variable("no_proxy", "NO_PROXY");
    if (proxy_parse(getenv(proxy), getenv(no_proxy), &options->proxy, err) < 0)
        return error_wrap(err, "%s", proxy);

    if (egress_parse_ranges(getenv("BULKHEAD_EGRESS_PRIVATE"), &options->public_ranges, err) < 0)
        return error_wrap(err, "BULKHEAD_EGRESS_PRIVATE");

    const char *connections = getenv("BULKHEAD_EGRESS_CONNECTIONS");
    options->connections_max = DEFAULT_CONNECTIONS;
    if (!str_empty(connections) &&
        parse_uint(connections, 1, UINT32_MAX, &options->connections_max, err) < 0)
        return error_wrap(err, "BULKHEAD_EGRESS_CONNECTIONS");
    return 0;
}

void gateway_options_done(struct gateway_options *options)
{
    proxy_done(&options->proxy);
    egress_done(&options->public_ranges);
}

int gateway_options_export(struct strv *environment)
{
    for (size_t i = 0; i < ARRAY_LEN(exported); i++) {
        const char *value = getenv(exported[i]);
        if (value && strv_env_set(environment, exported[i], value) < 0)
            return -ENOMEM;
    }
    return 0;
}
