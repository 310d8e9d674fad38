#include "manager/image/job.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/str.h"
#include "manager/sandbox/sandbox.h"
#include "runtime/image/mirror.h"

#include <sys/file.h>
#include <sys/stat.h>

#define MTIME_TICK_MS 1000

/* When an image was last added or removed, by any process, or 0. */
static uint64_t last_change_ms(const struct images *images)
{
    struct stat st;

    if (fstat(images->catalog.records_fd, &st) < 0)
        return 0;
    return (uint64_t)st.st_mtim.tv_sec * 1000 + (uint64_t)st.st_mtim.tv_nsec / 1000000;
}

int images_reload(struct images *images, struct error *err)
{
    uint64_t changed_ms = last_change_ms(images);

    if (catalog_load(&images->catalog, &images->list, err) < 0)
        return error_code(err);
    /* A second change within the same tick of the file system's clock would not show. */
    images->listed_ms = changed_ms + MTIME_TICK_MS < clock_wall_ms() ? changed_ms : 0;
    return 0;
}

static bool needs_sweep(const struct images *images)
{
    AUTO_CLOSEDIR DIR *staging = fd_opendir(images->catalog.tmp_fd);
    bool unflushed = false;

    for (size_t i = 0; i < images->list.count; i++)
        unflushed |= images->list.records[i]->boot_id[0] != '\0';
    return unflushed || images->list.broken.len > 0 || (staging && dir_next(staging));
}

static int check_default(const char *setting, const char *reference, struct error *err)
{
    if (reference && image_validate_reference(reference, err) < 0)
        return error_wrap(err, "%s", setting);
    return 0;
}

static int check_mirrors(const struct strv *entries, struct error *err)
{
    struct mirror mirror;

    for (size_t i = 0; i < entries->len; i++)
        if (mirror_parse(entries->items[i], &mirror, err) < 0)
            return error_wrap(err, "BULKHEAD_REGISTRY_MIRRORS, entry %zu", i + 1);
    return 0;
}

int image_start(struct manager *manager, struct error *err)
{
    const struct settings *settings = &manager->settings;
    struct images *images = manager->images = malloc(sizeof *images);

    if (!images)
        return error_oom(err);
    *images = (struct images){ .manager = manager, .catalog = CATALOG_INIT };
    TAILQ_INIT(&images->jobs);

    if (check_default("BULKHEAD_COMMAND_IMAGE", settings->command_image, err) < 0 ||
        check_default("BULKHEAD_NPX_IMAGE", settings->npx_image, err) < 0 ||
        check_default("BULKHEAD_UVX_IMAGE", settings->uvx_image, err) < 0 ||
        check_mirrors(&settings->registry_mirrors, err) < 0 ||
        catalog_open(&images->catalog, settings->data_dir, err) < 0 ||
        images_reload(images, err) < 0 || image_jobs_start(images, err) < 0)
        return error_code(err);
    if (needs_sweep(images))
        image_job_sweep(images);
    return 0;
}

void image_stop(struct manager *manager)
{
    struct images *images = take_ptr(manager->images);

    if (!images)
        return;
    image_jobs_stop(images);
    map_done(&images->held);
    manifests_done(&images->manifests);
    catalog_list_done(&images->list);
    catalog_close(&images->catalog);
    free(images);
}

int image_validate_reference(const char *reference, struct error *err)
{
    struct reference parsed;

    return reference_parse(reference, &parsed, err);
}

int image_request_parse(const struct image_request *request, struct reference *ret,
                        struct error *err)
{
    if (reference_parse(request->reference, ret, err) < 0)
        return error_code(err);
    return request->digest ? digest_parse(request->digest, &ret->digest, err) : 0;
}

static const struct image_record *choose(const struct catalog_list *list,
                                         const struct reference *reference, const char *workspace)
{
    const struct image_record *other_tag = NULL;
    struct reference key = *reference;

    if (key.digest.text[0])
        key.tag[0] = '\0';
    for (size_t i = 0; i < list->count; i++) {
        const struct image_record *record = list->records[i];

        if ((record->workspace && !streq(record->workspace, workspace)) ||
            (record->replaced && key.tag[0]) || !catalog_matches(record, &key))
            continue;
        if (streq(record->reference.tag, reference->tag))
            return record;
        other_tag = other_tag ?: record;
    }
    return other_tag;
}

static void image_free(struct image *image)
{
    fd_close(&image->lock_fd);
    image_record_free(image->record);
    free(image);
}
DEFINE_CLEANUP(struct image *, image_free)

/* Servers reach a layer's files through its group, which follows from the subordinate ids. */
static int check_layers(const struct images *images, const struct image_record *record,
                        struct error *err)
{
    gid_t gid = sandbox_host(images->manager)->image_gid;
    struct stat st;

    for (size_t i = 0; i < record->layer_count; i++)
        if (fstatat(images->catalog.layers_fd, record->layers[i].name, &st, 0) < 0 ||
            st.st_gid != gid)
            return error_say(
                err, ESTALE,
                "a layer of the stored image is missing, or was unpacked under other "
                "subordinate ids; the operator can run `bulkhead image prune` and fetch it again");
    return 0;
}

static int hold_record(struct images *images, const char *id, struct image **ret, struct error *err)
{
    struct image *known = map_get(&images->held, id);
    if (known) {
        *ret = image_hold(known);
        return 0;
    }

    CLEANUP(image_freep) struct image *image = calloc(1, sizeof *image);
    if (!image)
        return error_oom(err);
    image->lock_fd = catalog_lock(images->catalog.records_fd, id, LOCK_SH);
    if (image->lock_fd == -EWOULDBLOCK || image->lock_fd == -ENOENT)
        return error_say(err, ENOENT, "the image is being removed");
    if (image->lock_fd < 0)
        return error_set(err, image->lock_fd, "lock the image");
    if (image_record_read(images->catalog.records_fd, id, &image->record, err) < 0 ||
        image_record_read_run(images->catalog.records_fd, id, image->record, err) < 0 ||
        check_layers(images, image->record, err) < 0)
        return error_code(err);

    const struct image_record *record = image->record;
    for (size_t i = record->first_visible; i < record->layer_count; i++)
        image->layers[i - record->first_visible] = record->layers[i].name;
    if (map_put(&images->held, record->id, image) < 0)
        return error_oom(err);
    image->images = images;
    *ret = image_hold(take_ptr(image));
    return 0;
}

static int hold_listed(struct images *images, const struct reference *reference,
                       const char *workspace, struct image **ret, struct error *err)
{
    const struct image_record *record = choose(&images->list, reference, workspace);
    char text[REFERENCE_TEXT_SIZE];

    if (!record)
        return error_say(err, ENOENT, "%s is not stored", reference_format(reference, text));
    return hold_record(images, record->id, ret, err);
}

int images_hold(struct images *images, const struct reference *reference, const char *workspace,
                struct image **ret_image, struct error *err)
{
    int r = hold_listed(images, reference, workspace, ret_image, err);
    if (r != -ENOENT || (images->listed_ms && images->listed_ms == last_change_ms(images)))
        return r;

    /* Another process may have changed the store. */
    if (images_reload(images, err) < 0)
        return error_code(err);
    return hold_listed(images, reference, workspace, ret_image, err);
}

const struct image_record *images_listed(const struct image *image)
{
    struct image_record *const *record = image->images->list.records;

    while (!streq((*record)->id, image->record->id))
        record++;
    return *record;
}

int image_find(struct manager *manager, const struct image_request *request,
               struct image **ret_image, struct error *err)
{
    struct reference reference;

    if (image_request_parse(request, &reference, err) < 0)
        return error_code(err);
    return images_hold(manager->images, &reference, request->workspace, ret_image, err);
}

struct image *image_hold(struct image *image)
{
    image->holds++;
    return image;
}

void image_release(struct image *image)
{
    if (!image || --image->holds > 0)
        return;
    map_remove(&image->images->held, image->record->id);
    image_free(image);
}

const char *image_digest(const struct image *image)
{
    return image->record->digest.text;
}

uint64_t image_size_bytes(const struct image *image)
{
    return image_record_bytes(image->record);
}

const char *const *image_layers(const struct image *image, size_t *ret_count)
{
    *ret_count = image->record->layer_count - image->record->first_visible;
    return image->layers;
}

const char *image_for_command(const struct manager *manager, const char *command, bool host_has_it)
{
    const struct settings *settings = &manager->settings;

    if (settings->command_image || host_has_it)
        return settings->command_image;
    if (streq(command, "npx") || streq(command, "npm"))
        return settings->npx_image;
    return streq(command, "uvx") || streq(command, "uv") ? settings->uvx_image : NULL;
}

char *image_describe_import(const struct image *image)
{
    struct buf lines = { 0 };

    if (!image->record->imported)
        return NULL;
    buf_addf(&lines, "%s\n", image->record->id);
    for (size_t i = 0; i < image->record->layer_count; i++)
        buf_addf(&lines, "%s\n", image->record->layers[i].name);
    return buf_take(&lines);
}

bool image_import_is_stored(const struct manager *manager, const char *description)
{
    char id[LAYER_NAME_LENGTH + 1];

    str_copy(id, sizeof id, description);
    return layer_name_is_valid(id) &&
           faccessat(manager->images->catalog.records_fd, id, F_OK, 0) == 0;
}
