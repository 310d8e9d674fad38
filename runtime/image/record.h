/* The stored description of one image under one name: all that is needed to list it and run it.
 * It is a directory of two files, so that a listing does not load what only a launch needs.
 * It is written by the fetcher from a tenant's data, so it is checked again when it is read. */
#pragma once

#include "base/json.h"
#include "runtime/image/reference.h"

#define RECORD_VERSION 1
#define RECORD_BOOT_ID_SIZE 37

struct record_layer {
    char name[LAYER_NAME_LENGTH + 1];
    struct digest blob; /* what it was unpacked from; empty after `docker save` */
    uint64_t bytes, entries;
};

struct image_record {
    char id[LAYER_NAME_LENGTH + 1]; /* follows from the next three fields */
    char *workspace;                /* that alone may use it; NULL if all may */
    struct reference reference;
    struct digest digest;
    struct digest index_digest; /* of the index that led to it; may be empty */
    bool imported;
    bool replaced;                     /* its tag has moved to another image */
    uint64_t stored_ms;                /* of the records of a reference, the latest is current */
    char boot_id[RECORD_BOOT_ID_SIZE]; /* while its files may not be on disk yet; else "" */

    struct record_layer *layers;
    size_t layer_count;
    size_t first_visible; /* the layers below it are hidden by its opaque root */

    /* The fields of struct image_config, and "Passwd" and "Group": the text of those files, or
     * "PasswdError" and "GroupError": why there is none. NULL until it is read. */
    cJSON *run;
};

void image_record_free(struct image_record *record);
DEFINE_CLEANUP(struct image_record *, image_record_free)
#define AUTO_RECORD CLEANUP(image_record_freep)

/* Sets the id from the workspace, the reference and the digest. */
MUST_USE int image_record_identify(struct image_record *record, struct error *err);

uint64_t image_record_bytes(const struct image_record *record);

/* Reads the record in the directory `name`, all but `run`. -EBADMSG if it is damaged, and
 * -EPROTONOSUPPORT if it is of a later version. */
MUST_USE int image_record_read(int dir_fd, const char *name, struct image_record **ret,
                               struct error *err);
MUST_USE int image_record_read_run(int dir_fd, const char *name, struct image_record *record,
                                   struct error *err);

/* Fills an empty directory that nobody reads yet. Does not wait for the disk. */
MUST_USE int image_record_create(const struct image_record *record, int dir_fd, struct error *err);

/* Replaces all but `run`, atomically and durably. */
MUST_USE int image_record_update(const struct image_record *record, int dir_fd, struct error *err);
