#include "netns/gateway/resolver.h"

/* The replacements for what later versions deprecate are not in Debian 12's. */
#define CARES_NO_DEPRECATED
#include <ares.h>
#include <arpa/nameser.h>
#include <sys/stat.h>

#include "base/log.h"
#include "base/str.h"

#define CONFIG_PATH "/etc/resolv.conf"

/* A dead first server must leave time for the second within a client's usual five seconds. */
#define TRY_TIMEOUT_MS 2000
#define TRIES 2

struct socket_watch {
    LIST_ENTRY(socket_watch) entry;
    struct event *event;
};

struct resolver {
    struct event_base *base;
    struct host_routes *routes;
    ares_channel channel; /* NULL while the configuration cannot be used */
    struct stat config;
    struct event *timer;
    LIST_HEAD(, socket_watch) watches;
};

struct lookup {
    struct resolver *resolver;
    resolver_addresses_fn *addresses_done;
    resolver_records_fn *records_done;
    void *userdata;
    int family;
    int rcode;
    struct resolver_addresses found;
    char name[NAME_LENGTH_MAX + 1];
};

static void arm_timer(struct resolver *resolver)
{
    struct timeval delay;

    if (resolver->channel && ares_timeout(resolver->channel, NULL, &delay))
        evtimer_add(resolver->timer, &delay);
    else
        evtimer_del(resolver->timer);
}

static void on_event(int fd, short what, void *userdata)
{
    struct resolver *resolver = userdata;

    if (resolver->channel)
        ares_process_fd(resolver->channel, (what & EV_READ) ? fd : ARES_SOCKET_BAD,
                        (what & EV_WRITE) ? fd : ARES_SOCKET_BAD);
    arm_timer(resolver);
}

/* A socket that cannot be watched only makes its queries time out. */
static void on_socket_state(void *userdata, ares_socket_t fd, int readable, int writable)
{
    struct resolver *resolver = userdata;
    struct socket_watch *watch;

    LIST_FOREACH(watch, &resolver->watches, entry) {
        if (event_get_fd(watch->event) == fd) {
            LIST_REMOVE(watch, entry);
            event_free(watch->event);
            free(watch);
            break;
        }
    }
    if (!readable && !writable)
        return;

    const short what = EV_PERSIST | (readable ? EV_READ : 0) | (writable ? EV_WRITE : 0);
    watch = calloc(1, sizeof(*watch));
    if (watch)
        watch->event = event_new(resolver->base, fd, what, on_event, resolver);
    if (!watch || !watch->event) {
        free(watch);
        return;
    }
    event_add(watch->event, NULL);
    LIST_INSERT_HEAD(&resolver->watches, watch, entry);
}

static void close_channel(struct resolver *resolver)
{
    if (resolver->channel)
        ares_destroy(take_ptr(resolver->channel));
}

static bool same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino && a->st_size == b->st_size &&
           a->st_ctim.tv_sec == b->st_ctim.tv_sec && a->st_ctim.tv_nsec == b->st_ctim.tv_nsec;
}

/* The host may have had no network at boot, or may have joined a VPN since. */
static bool refresh_channel(struct resolver *resolver)
{
    static char hosts_then_dns[] = "fb";
    struct stat config;

    if (stat(CONFIG_PATH, &config) < 0)
        config = (struct stat){ 0 };
    if (resolver->channel && same_file(&config, &resolver->config))
        return true;

    close_channel(resolver);
    resolver->config = config;

    /* The flags are given to keep EDNS off: replies are passed on to clients that did not ask. */
    struct ares_options options = {
        .flags = ARES_FLAG_NOALIASES,
        .timeout = TRY_TIMEOUT_MS,
        .tries = TRIES,
        .lookups = hosts_then_dns,
        .sock_state_cb = on_socket_state,
        .sock_state_cb_data = resolver,
    };
    const int status = ares_init_options(&resolver->channel, &options,
                                         ARES_OPT_FLAGS | ARES_OPT_TIMEOUTMS | ARES_OPT_TRIES |
                                             ARES_OPT_LOOKUPS | ARES_OPT_SOCK_STATE_CB);
    if (status != ARES_SUCCESS) {
        log_debug("cannot use " CONFIG_PATH ": %s", ares_strerror(status));
        resolver->channel = NULL;
    }
    return resolver->channel != NULL;
}

int resolver_new(struct event_base *base, struct host_routes *routes, struct resolver **ret,
                 struct error *err)
{
    AUTO_FREE struct resolver *resolver = calloc(1, sizeof(*resolver));
    if (!resolver || ares_library_init(ARES_LIB_INIT_ALL) != ARES_SUCCESS)
        return error_oom(err);

    resolver->base = base;
    resolver->routes = routes;
    resolver->timer = evtimer_new(base, on_event, resolver);
    if (!resolver->timer)
        return error_oom(err);
    *ret = take_ptr(resolver);
    return 0;
}

void resolver_free(struct resolver *resolver)
{
    if (!resolver)
        return;
    close_channel(resolver);
    event_free(resolver->timer);
    free(resolver);
    ares_library_cleanup();
}

static int rcode_from_status(int status)
{
    if (status == ARES_SUCCESS || status == ARES_ENODATA)
        return ns_r_noerror;
    return status == ARES_ENOTFOUND ? ns_r_nxdomain : ns_r_servfail;
}

/* Takes the result in place of an earlier one, if it has any address. */
static void collect(struct lookup *lookup, const struct ares_addrinfo *result)
{
    struct resolver_addresses found = { .ttl_s = UINT32_MAX };

    for (const struct ares_addrinfo_node *node = result ? result->nodes : NULL;
         node && found.count < ARRAY_LEN(found.addresses); node = node->ai_next) {
        if (node->ai_family == lookup->family &&
            address_from_sockaddr(node->ai_addr, &found.addresses[found.count])) {
            found.count++;
            found.ttl_s = MIN(found.ttl_s, (uint32_t)MAX(node->ai_ttl, 0));
        }
    }
    if (found.count > 0)
        lookup->found = found;
}

static void ask_for_addresses(struct lookup *lookup, int family);

static void on_addresses(void *userdata, int status, UNUSED int timeouts,
                         struct ares_addrinfo *result)
{
    struct lookup *lookup = userdata;
    struct resolver *resolver = lookup->resolver;

    collect(lookup, result);
    if (result)
        ares_freeaddrinfo(result);
    if (lookup->family == AF_INET)
        lookup->rcode = rcode_from_status(status);

    const bool usable =
        lookup->found.count > 0 && host_can_reach(resolver->routes, &lookup->found.addresses[0]);
    if (lookup->family == AF_INET && !usable && lookup->rcode != ns_r_servfail &&
        resolver->channel) {
        ask_for_addresses(lookup, AF_INET6);
        return;
    }

    lookup->addresses_done(lookup->userdata, lookup->found.count > 0 ? ns_r_noerror : lookup->rcode,
                           &lookup->found);
    free(lookup);
}

static void ask_for_addresses(struct lookup *lookup, int family)
{
    const struct ares_addrinfo_hints hints = {
        .ai_flags = ARES_AI_NOSORT,
        .ai_family = family,
        .ai_socktype = SOCK_STREAM,
    };

    lookup->family = family;
    ares_getaddrinfo(lookup->resolver->channel, lookup->name, NULL, &hints, on_addresses, lookup);
}

void resolver_find_addresses(struct resolver *resolver, const char *name,
                             resolver_addresses_fn *done, void *userdata)
{
    struct lookup *lookup = refresh_channel(resolver) ? malloc(sizeof(*lookup)) : NULL;
    if (!lookup) {
        done(userdata, ns_r_servfail, &(struct resolver_addresses){ 0 });
        return;
    }

    *lookup = (struct lookup){ .resolver = resolver, .addresses_done = done, .userdata = userdata };
    str_copy(lookup->name, sizeof(lookup->name), name);
    ask_for_addresses(lookup, AF_INET);
    arm_timer(resolver);
}

static void on_records(void *userdata, int status, UNUSED int timeouts, unsigned char *reply,
                       int size)
{
    struct lookup *lookup = userdata;

    if (status == ARES_SUCCESS)
        lookup->records_done(lookup->userdata, ns_r_noerror, reply, (size_t)size);
    else
        lookup->records_done(lookup->userdata, rcode_from_status(status), NULL, 0);
    free(lookup);
}

void resolver_find_records(struct resolver *resolver, const char *name, uint16_t type,
                           resolver_records_fn *done, void *userdata)
{
    struct lookup *lookup = refresh_channel(resolver) ? malloc(sizeof(*lookup)) : NULL;
    if (!lookup) {
        done(userdata, ns_r_servfail, NULL, 0);
        return;
    }

    *lookup = (struct lookup){ .resolver = resolver, .records_done = done, .userdata = userdata };
    ares_query(resolver->channel, name, ns_c_in, type, on_records, lookup);
    arm_timer(resolver);
}
