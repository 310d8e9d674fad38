/* What the gateway tells the manager. It never waits for it: a report that finds the socket full is
 * counted as dropped, and counts are kept for the next try. */
#pragma once

#include "netns/gateway/gateway.h"

MUST_USE int report_start(struct gateway *gateway, struct error *err);
void report_stop(struct gateway *gateway);

/* A line for the sandbox's log. After a burst, each sandbox gets one a second. */
void report_note(struct client *client, const char *fmt, ...) PRINTF(2, 3);

/* Counts a denial, and notes "egress denied: TARGET: REASON". */
void report_denial(struct client *client, const char *target, const char *reason);
void report_connection(struct tenant *tenant);

/* Sends what would otherwise wait for the timer. */
void report_flush_client(struct client *client);
void report_flush_tenant(struct tenant *tenant);
