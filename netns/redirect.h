/* The nftables rules that hand a workspace's outbound traffic to the gateway.
 * They keep nothing in: without them a packet has no way out at all. */
#pragma once

#include "base/error.h"

/* Installs them through a NETLINK_NETFILTER socket of the workspace's namespace.
 * Closing that socket soon afterwards can wait for the kernel's clean-up, so keep it. */
MUST_USE int redirect_install(int netfilter_fd, struct error *err);
