/* The gateway's messages (base/msg.h). Each begins with its workspace's slot, as a u32.
 * Nothing is answered, and the gateway can send the launcher nothing at all. */
#pragma once

/* From the launcher. A sandbox is known by its address, a u32 that follows the slot. */
enum gateway_update {
    /* fd of the relay's listener, fd of the name server */
    UPDATE_SERVE_WORKSPACE = 1,
    UPDATE_FORGET_WORKSPACE,
    /* address, u32 slot of the workspace whose limits it counts against, str id, strv names,
     * str own policy ("" for none of its own), str granted policy, bytes of u16 host ports.
     * For a known address, that slot, the id and the names stay. */
    UPDATE_SET_SANDBOX,
    /* address, u32 host port, fd of a listener on the sandbox's loopback */
    UPDATE_SERVE_HOST_PORT,
    /* address */
    UPDATE_FORGET_SANDBOX,
    /* address, strv of the HOST:PORT that its secrets are bound to, fd of its socket to the broker
     */
    UPDATE_SET_BOUND,
};

/* To a broker, on one sandbox's socket, and so with no slot. See netns/gateway/handover.h. */
enum gateway_handover {
    HANDOVER_CONNECTION = 1, /* str name, u32 port; fds: the inner and outer sockets, a lifeline */
};

/* To the manager. The gateway handles tenants' packets, so these are checked like any input. */
enum gateway_report {
    /* str id of the sandbox, u32 outcome, str name, str address, u32 port, str reason,
     * and a struct egress_remedy as u32 and str.
     * A lookup has no address and no port; any text may be empty. */
    REPORT_ATTEMPT = 1,
    /* str id, then for each outcome a u64: the attempts that came too fast to be reported */
    REPORT_MISSED,
};

enum gateway_outcome {
    OUTCOME_ALLOWED,
    OUTCOME_DENIED,
    OUTCOME_FAILED,
    OUTCOME_COUNT,
};

/* In the gateway's environment, followed by a number: a directory that it must hide. */
#define GATEWAY_HIDE_VARIABLE "BULKHEAD_GATEWAY_HIDE_"
