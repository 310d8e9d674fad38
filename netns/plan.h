/* The addresses inside a workspace, which are the same in every workspace.
 *
 * An address on the bridge hides the same address outside. Grants change while sandboxes run, so
 * no choice among the private ranges stays safe. These come from reserved space instead, which
 * Linux treats as ordinary unicast, and which a policy may not name. */
#pragma once

#define PLAN_BLOCK_TEXT "254.254.0.0/15"
#define PLAN_BLOCK 0xfefe0000U
#define PLAN_BLOCK_BITS 15

/* The bridge's subnet, which has about as many addresses as a bridge can have ports. */
#define PLAN_SUBNET PLAN_BLOCK
#define PLAN_SUBNET_BITS 22
#define PLAN_SUBNET_SIZE (1U << (32 - PLAN_SUBNET_BITS))

/* The bridge itself: default route, name server and host.docker.internal. */
#define PLAN_GATEWAY_TEXT "254.254.0.1"
#define PLAN_GATEWAY (PLAN_SUBNET + 1)

#define PLAN_FIRST_SANDBOX (PLAN_SUBNET + 2)
#define PLAN_SANDBOXES (PLAN_SUBNET_SIZE - 3)

/* Stand-ins, for names that have no IPv4 address of their own to show to a sandbox. */
#define PLAN_FIRST_STAND_IN 0xfeff0001U
#define PLAN_STAND_INS 0xfffeU

#define PLAN_DNS_PORT 53
#define PLAN_RELAY_PORT 1
