/* In a directory that only one layer has, overlayfs lists whiteouts as if they were files. */
#pragma once

#include "runtime/image/stack.h"

/* Once the whole stack is complete, removes from its top layer the whiteouts that hide nothing. */
MUST_USE int whiteouts_drop_idle(const struct stack *stack, struct error *err);
