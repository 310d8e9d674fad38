/* Where unpacked layers lie, for the code that mounts them.
 *
 * Each directory under LAYERS_DIR is an overlayfs lower layer, for a mount with `userxattr`.
 * It never changes once it is there. Its files belong to the daemon's account and to the image
 * group, whose permission bits equal the owner's. Their names and contents are untrusted. */
#pragma once

#include <stdbool.h>
#include <string.h>

/* Relative to the data directory. It is made by the manager, so open it at each launch. */
#define LAYERS_DIR "images/layers"

/* An image has 1 to LAYERS_MAX layers, all with different names. The names are short so that they
 * fit, as relative paths, in the 4 KiB that the kernel allows for mount options. */
#define LAYERS_MAX 127
#define LAYER_NAME_LENGTH 24
#define LAYER_NAME_ALPHABET "0123456789abcdefghijklmnopqrstuv"

static inline bool layer_name_is_valid(const char *name)
{
    return strspn(name, LAYER_NAME_ALPHABET) == LAYER_NAME_LENGTH &&
           name[LAYER_NAME_LENGTH] == '\0';
}
