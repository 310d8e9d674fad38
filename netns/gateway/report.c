#include "netns/gateway/report.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/msg.h"
#include "netns/protocol.h"

#define FLUSH_DELAY_MS 1000
#define NOTE_COST_MS 1000
#define NOTE_BURST 50
#define NOTE_MAX 1024

static void flush_soon(struct gateway *gateway)
{
    if (!evtimer_pending(gateway->report_timer, NULL))
        evtimer_add(gateway->report_timer, TIMEVAL_MS(FLUSH_DELAY_MS));
}

static bool send_note(const struct client *client, const char *line)
{
    AUTO_MSG struct msg report = { .type = REPORT_NOTE };

    msg_put_u32(&report, client->tenant->slot);
    msg_put_str(&report, client->id);
    msg_put_str(&report, line);
    return msg_send(NETWORK_GATEWAY_FD_REPORT, &report) == 0;
}

static bool pay_for_note(struct client *client)
{
    const uint64_t now_ms = clock_now_ms();

    if (client->notes_paid_until_ms >= now_ms + NOTE_BURST * NOTE_COST_MS)
        return false;
    client->notes_paid_until_ms = MAX(client->notes_paid_until_ms, now_ms) + NOTE_COST_MS;
    return true;
}

void report_note(struct client *client, const char *fmt, ...)
{
    char line[NOTE_MAX];
    va_list arguments;

    va_start(arguments, fmt);
    vsnprintf(line, sizeof(line), fmt, arguments);
    va_end(arguments);

    if (!pay_for_note(client) || !send_note(client, line)) {
        client->notes_dropped++;
        flush_soon(client->tenant->gateway);
    }
}

void report_denial(struct client *client, const char *target, const char *reason)
{
    client->tenant->unreported_denials++;
    flush_soon(client->tenant->gateway);
    report_note(client, "egress denied: %s: %s", target, reason);
}

void report_connection(struct tenant *tenant)
{
    tenant->unreported_connections++;
    flush_soon(tenant->gateway);
}

void report_flush_client(struct client *client)
{
    char line[NOTE_MAX];

    if (client->notes_dropped == 0)
        return;
    snprintf(line, sizeof(line), "egress: %" PRIu64 " more denials and failures were not logged",
             client->notes_dropped);
    if (send_note(client, line))
        client->notes_dropped = 0;
    else
        flush_soon(client->tenant->gateway);
}

void report_flush_tenant(struct tenant *tenant)
{
    if (tenant->unreported_connections == 0 && tenant->unreported_denials == 0)
        return;

    AUTO_MSG struct msg report = { .type = REPORT_COUNTS };
    msg_put_u32(&report, tenant->slot);
    msg_put_u64(&report, tenant->unreported_connections);
    msg_put_u64(&report, tenant->unreported_denials);
    if (msg_send(NETWORK_GATEWAY_FD_REPORT, &report) == 0)
        tenant->unreported_connections = tenant->unreported_denials = 0;
    else
        flush_soon(tenant->gateway);
}

static void on_timer(UNUSED int fd, UNUSED short what, void *userdata)
{
    struct gateway *gateway = userdata;
    struct tenant *tenant;
    struct client *client;

    LIST_FOREACH(tenant, &gateway->tenants, entry) {
        report_flush_tenant(tenant);
        LIST_FOREACH(client, &tenant->clients, entry)
            report_flush_client(client);
    }
}

int report_start(struct gateway *gateway, struct error *err)
{
    const int r = fd_set_nonblock(NETWORK_GATEWAY_FD_REPORT, true);
    if (r < 0)
        return error_set(err, r, "no report socket; only `bulkhead` starts the gateway");

    gateway->report_timer = evtimer_new(gateway->base, on_timer, gateway);
    return gateway->report_timer ? 0 : error_oom(err);
}

void report_stop(struct gateway *gateway)
{
    if (gateway->report_timer)
        event_free(take_ptr(gateway->report_timer));
}
