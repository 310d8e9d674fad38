/* Prepared packages: an `npx` or `uvx` command is installed once, and then started directly.
 *
 *     package_recognises()  if not, run the command as typed.
 *     package_find()        is it installed? Then hold it.
 *     package_prepare()     if not, or for an update: install it, then hold it.
 *     package_command()     what to run, with package_layer() under the writable layer.
 *     package_release()     when the instance is deleted or moves to another version.
 *
 * An install runs a tenant's code, so it has a sandbox of its own in that workspace, sees none of
 * the instance's environment, and is never used by another workspace. An instance holds its package
 * for as long as it exists. All calls belong to the manager's loop. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

struct image;
struct manager;
struct package;
struct package_wait;
struct workspace;

/* Start it after the workspaces and images, and before the instances. */
MUST_USE int package_start(struct manager *manager, struct error *err);
void package_stop(struct manager *manager);

struct package_request {
    struct workspace *workspace;
    char *const *argv;   /* the command and its arguments, with ${secret:NAME} not yet replaced */
    char *const *env;    /* the spec's NAME=VALUE or NAME list, of which only the names are read */
    struct image *image; /* the instance's root, or NULL for the host base */
    const char *pin;     /* the package_layer() that the instance is pinned to, or NULL */
};

/* No I/O. */
bool package_recognises(const struct package_request *request);

/* Holds the pinned install, or else the workspace's newest. -ENOENT: it has to be prepared. */
MUST_USE int package_find(struct manager *manager, const struct package_request *request,
                          struct package **ret_package, struct error *err);

/* Called once, from the loop, never from inside package_prepare(). On success the callee owns a
 * hold on package. Otherwise err->text is fit to show to the tenant, and ends with the installer's
 * last words. */
typedef void package_prepare_fn(void *userdata, int result, struct package *package,
                                const struct error *err);

/* Installs what the command means now, under the install's own deadline. Equal requests share one
 * install. *ret_wait is valid until done is called or the wait is cancelled. */
MUST_USE int package_prepare(struct manager *manager, const struct package_request *request,
                             package_prepare_fn *done, void *userdata,
                             struct package_wait **ret_wait, struct error *err);

/* The callback will not run. Accepts NULL. */
void package_wait_cancel(struct package_wait *wait);

/* Accepts NULL. */
void package_release(struct package *package);

/* The layer's name, for the sandbox. Store it with the instance as its pin. */
const char *package_layer(const struct package *package);

/* For people: "@modelcontextprotocol/server-memory@2025.9.25". */
const char *package_version(const struct package *package);

/* The entry point followed by the server's own arguments out of `argv`, which is the request's
 * with secrets replaced. The caller frees the array and its strings. NULL when out of memory. */
char **package_command(const struct package *package, char *const *argv);

/* A directory of the package's programs, to go in front of the sandbox's PATH. */
const char *package_bin_dir(const struct package *package);
