/* Images, as the rest of the manager sees them.
 *
 *     image_find()       is it stored? Then hold it.
 *     image_pull()       if not: fetch it, then hold it.
 *     image_configure()  what to run in it, by Docker's rules.
 *     image_release()    when the instance is deleted or moves to another image.
 *
 * References, and everything that an image says, come from tenants. A held image cannot be
 * removed, by this process or by another that shares the data directory, so an instance holds its
 * image for as long as it exists, running or not. All calls belong to the manager's loop. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/error.h"

struct image;
struct image_wait;
struct manager;

/* Opens the store and registers the routes. Start it before anything that holds an image. */
MUST_USE int image_start(struct manager *manager, struct error *err);
void image_stop(struct manager *manager);

struct image_request {
    const char *reference; /* as the user wrote it */
    const char *workspace; /* the tenant that asks; NULL for the operator */
    const char *digest;    /* the image_digest() that an instance is pinned to, or NULL */
};

/* Checks the syntax of a reference. No I/O. */
MUST_USE int image_validate_reference(const char *reference, struct error *err);

/* Holds a stored image that the workspace may use. -ENOENT means that it has to be pulled. */
MUST_USE int image_find(struct manager *manager, const struct image_request *request,
                        struct image **ret_image, struct error *err);

/* Called once, from the loop, never from inside the call that was given it. On success err is NULL
 * and the callee owns a hold on image. Otherwise err->text is fit to show to the tenant, and
 * result is -ENOENT (no such image, tag or platform), -EACCES (login refused), -EPERM (the
 * operator's policy), -ENOSPC, -EFBIG (a limit), -EBADMSG (damaged), or a network error. */
typedef void image_pull_fn(void *userdata, int result, struct image *image,
                           const struct error *err);

/* Asks the registry what the reference means now, and fetches what is missing. An imported image
 * has no registry, and is returned as it is. Requests for one image share one pull, which has a
 * deadline of its own. *ret_wait is valid until done is called or the wait is cancelled. */
MUST_USE int image_pull(struct manager *manager, const struct image_request *request,
                        image_pull_fn *done, void *userdata, struct image_wait **ret_wait,
                        struct error *err);

/* As image_pull_fn. download_bytes is the compressed size of all layers. */
typedef void image_check_fn(void *userdata, int result, uint64_t download_bytes,
                            const struct error *err);

/* Finds out from the manifest alone whether a pull would work. Stores nothing. With exists_only it
 * asks just whether there is such an image, which no rate limit counts; download_bytes may be 0. */
MUST_USE int image_check(struct manager *manager, const struct image_request *request,
                         bool exists_only, image_check_fn *done, void *userdata,
                         struct image_wait **ret_wait, struct error *err);

/* Gives up a pull or a check; its callback will not run. Accepts NULL. */
void image_wait_cancel(struct image_wait *wait);

/* Takes one more hold, and returns its argument. */
struct image *image_hold(struct image *image);

/* Accepts NULL. */
void image_release(struct image *image);

/* "sha256:...": the manifest's digest. Store it with the instance as its pin. */
const char *image_digest(const struct image *image);

/* For one that was imported: what the archiver needs to copy it, as a new string of lines. The
 * first names it. NULL for any other, and without memory. */
char *image_describe_import(const struct image *image);
bool image_import_is_stored(const struct manager *manager, const char *description);

/* Unpacked size. */
uint64_t image_size_bytes(const struct image *image);

/* The layers' directory names under LAYERS_DIR (runtime/image/layers.h), lowest first.
 * The array ends in NULL and lives as long as the hold. */
const char *const *image_layers(const struct image *image, size_t *ret_count);

/* The image for a `command` spec that names none: BULKHEAD_COMMAND_IMAGE if it is set, the Node or
 * uv image for an npx, npm, uvx or uv that the host lacks, and otherwise NULL: the host base. */
const char *image_for_command(const struct manager *manager, const char *command, bool host_has_it);

/* What a spec says instead of the image. Arrays end in NULL; a NULL field keeps the image's.
 * A `command` spec passes its command as entrypoint and its arguments as cmd. */
struct image_overrides {
    char *const *entrypoint; /* [] and [""] mean none; all but [] also discard the command */
    char *const *cmd;
    char *const *env; /* NAME=VALUE */
    const char *user; /* user, uid, user:group or uid:gid */
};

/* All that a launch needs from an image. Owns its strings. */
struct image_launch {
    char **argv; /* never empty */
    char **env;  /* the image's, then the overrides; has a PATH; may hold secrets */
    char *working_dir;
    char *user_name; /* NULL if the image's /etc/passwd does not know uid */
    char *home;      /* $HOME, else the user's directory in /etc/passwd, else NULL */
    uid_t uid;
    gid_t gid;
    int stop_signal;
};

/* -EINVAL if there is nothing to run, or the user is malformed or unknown to the image. */
MUST_USE int image_configure(struct image *image, const struct image_overrides *overrides,
                             struct image_launch *ret_launch, struct error *err);

/* Wipes and frees. Accepts a zeroed struct. */
void image_launch_done(struct image_launch *launch);

/* Removes the images that a workspace pulled with its own login. Returns 1 while that is under way,
 * and 0 once none is left. Call it until then, and only then let the id go to another tenant. */
MUST_USE int image_remove_private(struct manager *manager, const char *workspace,
                                  struct error *err);
