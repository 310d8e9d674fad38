/* Takes from the gateway all that it does not need, before it reads a tenant's first byte. */
#pragma once

#include "base/error.h"

/* Afterwards the process can make IP sockets and read the resolver's files. It cannot see the
 * hidden directories, write a file, reach a Unix socket, start a program or signal a process. */
MUST_USE int confine_gateway(struct error *err);
