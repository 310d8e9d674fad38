/* A workspace's rows, as they lead its backup. The archiver's archive follows them.
 *
 *     a skippable frame of zstd, so that tar can still list the files:
 *         {"version": 2, "workspace_id": ..., "key": ..., "sealed": ...}
 *
 * `sealed` is the rows, as JSON under the backup's own Fernet key; `key` is absent if the admin
 * gave it. What the host had sealed in them is sealed under that key instead. Whoever wrote a
 * backup chose its grants and its tokens, but it can add no row to another workspace. */
#pragma once

#include "base/buf.h"
#include "base/json.h"

#define SNAPSHOT_HEAD_BYTES 8

struct manager;
struct workspace;

/* Refuses what is no key, and the host's own. */
MUST_USE int snapshot_check_key(struct manager *manager, const char *key, struct error *err);

/* Appends the frame to `out`, and gives its rows. `key` may be NULL. It blocks to read them. */
MUST_USE int snapshot_take(const struct workspace *workspace, const char *key, struct buf *out,
                           cJSON **ret_rows, struct error *err);

/* The length of the text that follows a frame's head. */
MUST_USE ssize_t snapshot_length(const uint8_t head[SNAPSHOT_HEAD_BYTES], struct error *err);

/* Gives the rows in that text, sealed for this host. `key` may be NULL. */
MUST_USE int snapshot_open(struct manager *manager, const char *workspace_id, const char *key,
                           const char *text, size_t length, cJSON **ret_rows, struct error *err);

/* Refuses rows that would collide with what the host has, or that it cannot honour. */
MUST_USE int snapshot_check_fits(struct manager *manager, const cJSON *rows, struct error *err);

/* The records of a workspace's prepared packages, as the members of an object. */
MUST_USE int snapshot_read_packages(const struct workspace *workspace, cJSON *records,
                                    struct error *err);
MUST_USE int snapshot_write_packages(const struct workspace *workspace, const cJSON *records,
                                     struct error *err);

/* Adds the keys of its instances, one on each line. */
void snapshot_list_keys(const cJSON *rows, struct buf *out);

/* Stores the rows for a new workspace that is marked as being removed, and brings it into service.
 * It blocks, so that nothing comes between the last check and the rows being in memory. */
MUST_USE int snapshot_install(struct workspace *workspace, const cJSON *rows, struct error *err);
