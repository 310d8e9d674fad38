/* Builds one layer's directory, entry by entry, by the rules of the OCI image specification.
 *
 * Entries are untrusted. Whatever their names and links, nothing outside the directory is touched.
 * The result is an overlayfs lower layer: ".wh." entries become whiteouts and opaque marks.
 *
 * Layers are built side by side. Only an entry that depends on the layers below waits for them:
 * one whose parent directory this layer has not listed, or a hard link to a lower file.
 *
 * Owners, set-id bits, extended attributes and devices are dropped. A file's group gets its
 * owner's permissions, because the image group is how a server comes to use it. */
#pragma once

#include "runtime/image/stack.h"

#include <stdatomic.h>

/* Shared by all layers of an image. Going past it gives -EFBIG. */
struct budget {
    uint64_t max_bytes, max_entries;
    _Atomic uint64_t bytes, entries;
};

MUST_USE int budget_spend(struct budget *budget, uint64_t bytes, uint64_t entries,
                          struct error *err);

struct tally {
    uint64_t bytes; /* of file contents */
    uint64_t entries;
    uint64_t owned;      /* entries that named an owner other than root */
    uint64_t privileged; /* entries that lost a set-id bit or a capability */
    uint64_t devices;
    uint64_t whiteouts;
};

struct tree_options {
    /* Ends with the directory to fill, which is empty, setgid and of the image group. */
    struct stack stack;
    struct budget *budget;
    /* Blocks until the rest of the stack is complete. May be NULL. */
    int (*wait_for_lower)(void *userdata, struct error *err);
    void *userdata;
};

struct tree_entry {
    const char *name;
    mode_t mode; /* with the file type */
    struct timespec mtime;
    uint64_t size;
    const char *target; /* of a symbolic or a hard link */
    bool hard_link;
};

struct tree;

/* Both arguments must outlive the tree. The process's umask must be 0. NULL without memory. */
struct tree *tree_new(const struct tree_options *options, struct tally *tally);
void tree_free(struct tree *tree);
DEFINE_CLEANUP(struct tree *, tree_free)
#define AUTO_TREE CLEANUP(tree_freep)

/* For a regular file, *ret_fd becomes an fd for the caller to fill, date and close; else -1. */
MUST_USE int tree_add(struct tree *tree, const struct tree_entry *entry, int *ret_fd,
                      struct error *err);

/* Gives the directories that are still open their modes and times. */
MUST_USE int tree_finish(struct tree *tree, struct error *err);
