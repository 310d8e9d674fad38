/* The gateway's settings. The launcher reads them too, so that a bad one stops the start-up. */
#pragma once

#include "netns/egress.h"
#include "netns/proxy.h"

struct gateway_options {
    struct proxy proxy;
    struct egress_policy public_ranges;
    uint64_t connections_max; /* for each workspace */
};

/* Fills a zeroed struct from the environment. Call gateway_options_done() either way. */
MUST_USE int gateway_options_load(struct gateway_options *options, struct error *err);
void gateway_options_done(struct gateway_options *options);

/* Appends the variables that the gateway needs, and no other, out of our own environment. */
MUST_USE int gateway_options_export(struct strv *environment);
