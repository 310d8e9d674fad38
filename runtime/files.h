/* Where tenants' files are kept.
 *
 *     STATE/sandboxes/SLOT/KEY/upper   what the instance wrote to its root, HOME included
 *     STATE/sandboxes/SLOT/KEY/work    overlayfs's scratch space; worthless when not mounted
 *     STATE/trash/                     files that are being deleted
 *     DATA/volumes/SLOT/NAME           a volume
 *
 * SLOT is decimal, and NAME has passed sandbox_check_volume_name(). `upper` and a volume belong to
 * the workspace's id (runtime/userns.h), and their contents are untrusted. */
#pragma once

#define FILES_SANDBOXES_DIR "sandboxes"
#define FILES_TRASH_DIR "trash"
#define FILES_VOLUMES_DIR "volumes"
