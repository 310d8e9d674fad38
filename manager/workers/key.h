/* Signatures with the key in session.key, which outlives the manager. */
#pragma once

#include "worker/protocol.h"

struct manager;

/* `purpose` begins with a slash, as no token's id does, and has only this one use. */
void workers_sign(const struct manager *manager, const char *purpose, const char *text,
                  char signature[SIGNATURE_DIGITS + 1]);
