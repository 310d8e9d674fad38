#include "netns/gateway/dns.h"

#include <arpa/nameser.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/str.h"
#include "netns/gateway/handover.h"
#include "netns/gateway/report.h"
#include "netns/gateway/resolver.h"
#include "netns/gateway/roster.h"

#define QUERIES_MAX 256 /* in flight, for each workspace */
#define QUERY_BYTES_MAX 1232
#define STREAM_IDLE_MS 15000
#define STREAM_BACKLOG_BYTES (16 * KIB)

/* A new gateway knows no leases, so clients should soon ask again. */
#define TTL_MAX_S 30

/* Siblings are NAME and NAME.bulkhead.internal. */
#define SIBLING_DOMAIN "bulkhead.internal"

static const char *const host_names[] = { "host.docker.internal", "host.containers.internal" };

struct dns_stream {
    LIST_ENTRY(dns_stream) entry;
    struct client *client;
    struct bufferevent *socket;
    struct dns_query *query; /* one at a time */
};

/* Where a reply goes: down a stream, or else to a datagram's source. */
struct dns_asker {
    struct client *client;
    struct dns_stream *stream;
    struct sockaddr_in source;
};

/* Waits for the resolver, which may take longer than the asker stays. */
struct dns_query {
    LIST_ENTRY(dns_query) entry;
    struct dns_asker asker; /* no client once it has gone */
    bool abandoned;         /* its stream has closed */
    struct dns_question question;
};

static void send_reply(const struct dns_asker *asker, const uint8_t *reply, size_t size)
{
    if (asker->stream) {
        const uint16_t length = htons((uint16_t)size);
        bufferevent_write(asker->stream->socket, &length, sizeof(length));
        bufferevent_write(asker->stream->socket, reply, size);
        return;
    }

    /* A reply that finds no room is lost, as UDP allows. */
    sendto(event_get_fd(asker->client->tenant->dns_listener), reply, size, 0,
           (const struct sockaddr *)&asker->source, sizeof(asker->source));
}

static void reply_with(const struct dns_asker *asker, const struct dns_question *question,
                       int rcode, const uint32_t *addresses, size_t count, uint32_t ttl_s)
{
    uint8_t reply[DNS_UDP_MAX];

    send_reply(asker, reply,
               dns_message_write(question, rcode, addresses, count, MIN(ttl_s, TTL_MAX_S), reply));
}

static void reply_empty(const struct dns_asker *asker, const struct dns_question *question,
                        int rcode)
{
    reply_with(asker, question, rcode, NULL, 0, 0);
}

static struct dns_query *start_query(const struct dns_asker *asker,
                                     const struct dns_question *question)
{
    struct quota *quota = asker->client->quota;

    if (quota->query_count >= QUERIES_MAX) {
        report_lookup(asker->client, OUTCOME_FAILED, question->name,
                      "the workspace has too many lookups under way");
        return NULL;
    }

    struct dns_query *query = malloc(sizeof(*query));
    if (!query)
        return NULL;
    *query = (struct dns_query){ .asker = *asker, .question = *question };
    LIST_INSERT_HEAD(&asker->client->queries, query, entry);
    quota->query_count++;
    if (asker->stream)
        asker->stream->query = query;
    return query;
}

/* Returns whether anybody still waits for the reply. */
static bool detach_query(struct dns_query *query)
{
    if (!query->asker.client)
        return false;
    LIST_REMOVE(query, entry);
    query->asker.client->quota->query_count--;
    if (query->asker.stream)
        query->asker.stream->query = NULL;
    return !query->abandoned;
}

static void on_addresses(void *userdata, int rcode, const struct resolver_addresses *found)
{
    AUTO_FREE struct dns_query *query = userdata;
    uint32_t shown[DNS_ADDRESSES_MAX];
    size_t count = 0;

    if (!detach_query(query))
        return;

    struct client *client = query->asker.client;
    for (size_t i = 0; i < found->count; i++) {
        /* An outside answer must not be taken for a sibling, the gateway or a stand-in. */
        if (address_classify(&found->addresses[i]) == ADDRESS_UNUSABLE)
            continue;
        const struct lease *lease =
            leases_add(&client->leases, query->question.name, &found->addresses[i],
                       handover_is_wanted(client, query->question.name, 0));
        if (lease)
            shown[count++] = lease->shown;
    }
    if (rcode == ns_r_servfail)
        report_lookup(client, OUTCOME_FAILED, query->question.name,
                      "the host's name servers gave no answer");
    reply_with(&query->asker, &query->question, rcode, shown, count, found->ttl_s);
}

static void on_records(void *userdata, int rcode, const uint8_t *upstream, size_t size)
{
    AUTO_FREE struct dns_query *query = userdata;
    uint8_t truncated[DNS_UDP_MAX];

    if (!detach_query(query))
        return;
    if (!upstream) {
        reply_empty(&query->asker, &query->question, rcode);
        return;
    }
    if (size > (query->asker.stream ? UINT16_MAX : DNS_UDP_MAX)) {
        send_reply(&query->asker, truncated,
                   dns_message_write_truncated(&query->question, truncated));
        return;
    }

    AUTO_FREE uint8_t *reply = malloc(size);
    if (reply && dns_message_adopt(&query->question, memcpy(reply, upstream, size), size))
        send_reply(&query->asker, reply, size);
    else
        reply_empty(&query->asker, &query->question, ns_r_servfail);
}

/* Returns 0 for a name that is not of this workspace. */
static uint32_t find_local_name(const struct tenant *tenant, const char *name)
{
    char label[NAME_LENGTH_MAX + 1];

    if (name_is_within(name, "localhost"))
        return INADDR_LOOPBACK;
    for (size_t i = 0; i < ARRAY_LEN(host_names); i++)
        if (streq(name, host_names[i]))
            return INSIDE_GATEWAY;

    str_copy(label, sizeof(label), name);
    if (name_is_below(label, SIBLING_DOMAIN))
        label[strlen(label) - strlen("." SIBLING_DOMAIN)] = '\0';
    const struct client *sibling = roster_find_name(tenant, label);
    return sibling ? sibling->address : 0;
}

/* Returns why the sandbox may not look the name up, or NULL. */
static const char *find_objection(const struct client *client, const char *name)
{
    if (!egress_may_resolve(&client->grant, name))
        return "the name is not granted to the workspace (the operator's `bulkhead workspace set "
               "--egress`)";
    if (client->has_wish && !egress_may_resolve(&client->wish, name))
        return "the name is not in the instance's `egress`";
    return NULL;
}

/* The types that are passed on as they come. The others hold addresses, which a sandbox should
 * learn only with a lease, or ask for whole zones. */
static bool is_forwarded(uint16_t type)
{
    enum {
        TLSA = 52,
        URI = 256,
        CAA = 257
    };
    static const uint16_t types[] = { ns_t_ns,  ns_t_cname, ns_t_soa, ns_t_ptr, ns_t_mx, ns_t_txt,
                                      ns_t_srv, ns_t_naptr, TLSA,     URI,      CAA };

    for (size_t i = 0; i < ARRAY_LEN(types); i++)
        if (types[i] == type)
            return true;
    return false;
}

static void answer_from_outside(const struct dns_asker *asker, const struct dns_question *question)
{
    struct gateway *gateway = asker->client->tenant->gateway;

    if (question->type != ns_t_a && !is_forwarded(question->type)) {
        reply_empty(asker, question, ns_r_noerror);
        return;
    }
    if (question->type == ns_t_a && proxy_takes_name(&gateway->options.proxy, question->name)) {
        const struct lease *lease = leases_add(&asker->client->leases, question->name, NULL, true);
        if (lease)
            reply_with(asker, question, ns_r_noerror, &lease->shown, 1, TTL_MAX_S);
        else
            reply_empty(asker, question, ns_r_servfail);
        return;
    }

    struct dns_query *query = start_query(asker, question);
    if (!query)
        reply_empty(asker, question, ns_r_servfail);
    else if (question->type == ns_t_a)
        resolver_find_addresses(gateway->resolver, question->name, on_addresses, query);
    else
        resolver_find_records(gateway->resolver, question->name, question->type, on_records, query);
}

static void answer(const struct dns_asker *asker, const uint8_t *packet, size_t size)
{
    struct dns_question question;

    const int rcode = dns_message_read(packet, size, &question);
    if (rcode != ns_r_noerror) {
        if (rcode > 0)
            reply_empty(asker, &question, rcode);
        return;
    }

    /* A sibling has a new address after each restart, so the answer is not to be kept. */
    const uint32_t local = find_local_name(asker->client->tenant, question.name);
    if (local) {
        reply_with(asker, &question, ns_r_noerror, &local, question.type == ns_t_a, 0);
        return;
    }

    /* Reverse lookups would list the host's network. */
    if (name_is_within(question.name, SIBLING_DOMAIN) ||
        name_is_within(question.name, "in-addr.arpa") ||
        name_is_within(question.name, "ip6.arpa")) {
        reply_empty(asker, &question, ns_r_nxdomain);
        return;
    }

    const char *objection = find_objection(asker->client, question.name);
    if (!objection) {
        answer_from_outside(asker, &question);
        return;
    }
    /* Clients ask for A and AAAA together, which is one denial. Some of them take REFUSED for a
     * broken server and wait, but all give up at once on NXDOMAIN. */
    if (question.type != ns_t_aaaa)
        report_not_admitted(asker->client,
                            &(struct egress_target){ .name = question.name, .name_only = true },
                            objection);
    reply_empty(asker, &question, ns_r_nxdomain);
}

void dns_receive(struct tenant *tenant, int fd)
{
    uint8_t packet[QUERY_BYTES_MAX];
    struct dns_asker asker = { 0 };
    socklen_t source_size = sizeof(asker.source);

    const ssize_t size =
        recvfrom(fd, packet, sizeof(packet), 0, (struct sockaddr *)&asker.source, &source_size);
    if (size < 0)
        return;
    asker.client = roster_identify(tenant, &asker.source);
    if (asker.client && asker.client->tenant->dns_listener)
        answer(&asker, packet, (size_t)size);
}

static void free_stream(struct dns_stream *stream)
{
    /* The query goes on counting against the workspace until the resolver is done with it. */
    if (stream->query) {
        stream->query->asker.stream = NULL;
        stream->query->abandoned = true;
    }
    stream->client->quota->connection_count--;
    stream->client->tenant->gateway->connection_count--;
    LIST_REMOVE(stream, entry);
    bufferevent_free(stream->socket);
    free(stream);
}

/* Runs when there is input, and when a reply has gone out. */
static void on_stream_progress(struct bufferevent *socket, void *userdata)
{
    struct dns_stream *stream = userdata;
    struct evbuffer *input = bufferevent_get_input(socket);
    uint8_t packet[QUERY_BYTES_MAX];
    uint16_t length;

    while (!stream->query &&
           evbuffer_get_length(bufferevent_get_output(socket)) < STREAM_BACKLOG_BYTES &&
           evbuffer_copyout(input, &length, sizeof(length)) == sizeof(length)) {
        const size_t size = ntohs(length);
        if (size > sizeof(packet)) {
            free_stream(stream);
            return;
        }
        if (evbuffer_get_length(input) < sizeof(length) + size)
            return;
        evbuffer_drain(input, sizeof(length));
        evbuffer_remove(input, packet, size);
        answer(&(struct dns_asker){ .client = stream->client, .stream = stream }, packet, size);
    }

    /* A client that asks faster than it reads has to wait. */
    if (evbuffer_get_length(input) >= STREAM_BACKLOG_BYTES)
        bufferevent_disable(socket, EV_READ);
    else
        bufferevent_enable(socket, EV_READ);
}

static void on_stream_end(UNUSED struct bufferevent *socket, UNUSED short what, void *userdata)
{
    free_stream(userdata);
}

void dns_serve_stream(struct client *client, int fd)
{
    struct gateway *gateway = client->tenant->gateway;

    struct dns_stream *stream = calloc(1, sizeof(*stream));
    if (stream)
        stream->socket = bufferevent_socket_new(gateway->base, fd, BEV_OPT_CLOSE_ON_FREE);
    if (!stream || !stream->socket) {
        free(stream);
        close(fd);
        return;
    }

    stream->client = client;
    LIST_INSERT_HEAD(&client->streams, stream, entry);
    client->quota->connection_count++;
    gateway->connection_count++;
    bufferevent_setcb(stream->socket, on_stream_progress, on_stream_progress, on_stream_end,
                      stream);
    bufferevent_set_timeouts(stream->socket, TIMEVAL_MS(STREAM_IDLE_MS),
                             TIMEVAL_MS(STREAM_IDLE_MS));
    if (bufferevent_enable(stream->socket, EV_READ) < 0)
        free_stream(stream);
}

void dns_drop_all(struct client *client)
{
    while (!LIST_EMPTY(&client->streams))
        free_stream(LIST_FIRST(&client->streams));
    while (!LIST_EMPTY(&client->queries)) {
        struct dns_query *query = LIST_FIRST(&client->queries);
        detach_query(query);
        query->asker.client = NULL;
    }
}
