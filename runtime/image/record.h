/* The stored description of one image under one name: all that is needed to list it and run it.
 * It is written by the fetcher from a tenant's data, so it is checked again when it is read. */
#pragma once

#include "base/json.h"
#include "runtime/image/reference.h"

#define RECORD_VERSION 1
#define RECORD_FILE "image.json"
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
    uint64_t stored_ms;                /* of the records of a reference, the latest is current */
    char boot_id[RECORD_BOOT_ID_SIZE]; /* while its files may not be on disk yet; else "" */

    struct record_layer *layers;
    size_t layer_count;
    size_t first_visible; /* the layers below it are hidden by its opaque root */

    /* The fields of struct image_config, and "Passwd" and "Group": the text of those files, or
     * "PasswdError" and "GroupError": why there is none. */
    cJSON *run;
};

void image_record_free(struct image_record *record);
DEFINE_CLEANUP(struct image_record *, image_record_free)
#define AUTO_RECORD CLEANUP(image_record_freep)

/* Sets the id from the workspace, the reference and the digest. */
MUST_USE int image_record_identify(struct image_record *record, struct error *err);

uint64_t image_record_bytes(const struct image_record *record);

/* Reads RECORD_FILE in the directory `name`. -EBADMSG if it is damaged, and -EPROTONOSUPPORT if it
 * is of a later version. */
MUST_USE int image_record_read(int dir_fd, const char *name, struct image_record **ret,
                               struct error *err);

/* Writes RECORD_FILE. Unless `durable`, the directory must be one that nobody reads yet. */
MUST_USE int image_record_write(const struct image_record *record, int dir_fd, bool durable,
                                struct error *err);
