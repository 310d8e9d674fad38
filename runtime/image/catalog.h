/* The image store, for reading. Several processes may use one store at once.
 *
 *     DATA/images/layers/NAME/           an unpacked layer (layers.h)
 *     DATA/images/records/ID/            an image (record.h)
 *     DATA/images/tmp/NAME/              a job's staging directory
 *
 * Everything appears and disappears by rename, so reading needs no lock. Locks are flock() on
 * directories, and so end with their process: a shared one on a record says that it is in use, and
 * an exclusive one on images/ or on a staging directory that a fetcher is changing it.
 *
 * A layer's name follows from its content and that of all the layers below it, because what is
 * unpacked depends on them. */
#pragma once

#include "runtime/image/record.h"

#define CATALOG_DIR "images"

struct catalog {
    int fd, layers_fd, records_fd, tmp_fd;
    char boot_id[RECORD_BOOT_ID_SIZE];
    uint64_t lock_timeout_ms; /* how long a change waits for another process's; 0 for ever */
};

#define CATALOG_INIT ((struct catalog){ -1, -1, -1, -1, "", 0 })

/* Makes the directories if need be. Call catalog_close() after a failure too. */
MUST_USE int catalog_open(struct catalog *catalog, const char *data_dir, struct error *err);
void catalog_close(struct catalog *catalog);
#define AUTO_CATALOG CLEANUP(catalog_close)

/* Start from { 0 }. */
struct catalog_list {
    struct image_record **records; /* latest first */
    size_t count;
    /* Entries that are damaged, or whose files a power failure may have cut short. */
    struct strv broken;
};

void catalog_list_done(struct catalog_list *list);
#define AUTO_CATALOG_LIST CLEANUP(catalog_list_done)

/* Replaces the list. It is complete, or else this fails and leaves it alone. */
MUST_USE int catalog_load(const struct catalog *catalog, struct catalog_list *list,
                          struct error *err);

/* Whether the reference names the record: by its tag, or by a digest in its repository. */
bool catalog_matches(const struct image_record *record, const struct reference *reference);

/* Opens and locks a directory with LOCK_SH or LOCK_EX, without waiting. Returns its fd,
 * -EWOULDBLOCK if it is held otherwise, -ENOENT if it is gone, or another negative errno. */
MUST_USE int catalog_lock(int dir_fd, const char *name, int operation);
