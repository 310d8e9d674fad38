/* A command's arguments and environment, in a sealed memory file.
 *
 * The manager writes it and a sandbox's init reads it. The launcher only hands it on, so secrets
 * are never in the memory of the process that every sandbox is forked from. */
#pragma once

#include "base/error.h"
#include "base/strv.h"

/* What execve accepts with the usual stack limit. */
#define COMMAND_MAX_BYTES (2 * MIB)

/* Both lists end in NULL; `env` may be NULL. Returns an fd that the caller owns. */
MUST_USE int command_pack(const char *const *argv, const char *const *env, struct error *err);

/* Replaces `argv`, and sets each of the command's variables in `env`. */
MUST_USE int command_unpack(int fd, struct strv *argv, struct strv *env, struct error *err);

/* An empty memory file, and the call that makes its content final. */
MUST_USE int memfd_open(const char *name, bool executable, struct error *err);
MUST_USE int memfd_seal(int fd, struct error *err);
