/* Writes trees of files to an archive, while their owners may be changing them.
 *
 * libarchive's own walker goes by path, so a tenant could swap a directory for a link and have
 * another workspace's files saved as its own. Here each step is relative to an fd and follows no
 * link. Nothing that a tenant does to its files fails the backup for the others: what cannot be
 * saved is reported and left out. */
#pragma once

#include "base/error.h"

struct pack;

MUST_USE int pack_new(int output_fd, struct pack **ret_pack, struct error *err);

/* Accepts NULL. */
void pack_free(struct pack *pack);
DEFINE_CLEANUP(struct pack *, pack_free)

/* Adds a private file with this content. */
MUST_USE int pack_bytes(struct pack *pack, const char *path, const void *data, size_t length,
                        struct error *err);

/* Adds the entry `name` of a directory, and all below it, as `path`. It may be missing. */
MUST_USE int pack_tree(struct pack *pack, int dir_fd, const char *name, const char *path,
                       struct error *err);

/* Adds BACKUP_END and ends the archive. Gives the number of its files, and their size before
 * compression. */
MUST_USE int pack_finish(struct pack *pack, uint64_t *ret_files, uint64_t *ret_bytes,
                         struct error *err);
