/* An archiver at work on one workspace's files, with a socket that carries the archive. */
#pragma once

#include "manager/sandbox/sandbox.h"

/* Start from { .notes_fd = -1 }. */
struct archiving {
    struct bufferevent *stream;      /* enabled for its direction; the owner sets the callbacks */
    struct sandbox_request *request; /* the owner clears it in `exited` */
    int notes_fd;
};

/* `keys` are the instances', one on each line. */
MUST_USE int archiving_start(struct archiving *archiving, struct manager *manager, uint32_t slot,
                             enum archiver_mode mode, const char *keys, sandbox_done_fn *exited,
                             void *userdata, struct error *err);

/* What the archiver has said to the operator so far. Returns `out`. */
const char *archiving_notes(const struct archiving *archiving, char *out, size_t size);

/* An archiver that is still at work fails when its socket closes. */
void archiving_done(struct archiving *archiving);
