#include "runtime/image/catalog.h"

#include "base/file.h"
#include "base/str.h"

#include <sys/file.h>

int catalog_open(struct catalog *catalog, const char *data_dir, struct error *err)
{
    AUTO_FREE char *boot_id = NULL;

    AUTO_CLOSE int data_fd = dir_make(AT_FDCWD, data_dir, 0700, err);
    if (data_fd < 0 || (catalog->fd = dir_make(data_fd, CATALOG_DIR, 0700, err)) < 0 ||
        (catalog->layers_fd = dir_make(data_fd, LAYERS_DIR, 0700, err)) < 0 ||
        (catalog->records_fd = dir_make(catalog->fd, "records", 0700, err)) < 0 ||
        (catalog->tmp_fd = dir_make(catalog->fd, "tmp", 0700, err)) < 0 ||
        file_read(AT_FDCWD, "/proc/sys/kernel/random/boot_id", KIB, &boot_id, err) < 0)
        return error_wrap(err, "open the image store");
    str_copy(catalog->boot_id, sizeof catalog->boot_id, str_trim(boot_id));
    return 0;
}

void catalog_close(struct catalog *catalog)
{
    fd_close(&catalog->fd);
    fd_close(&catalog->layers_fd);
    fd_close(&catalog->records_fd);
    fd_close(&catalog->tmp_fd);
}

void catalog_list_done(struct catalog_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        image_record_free(list->records[i]);
    free(list->records);
    strv_done(&list->broken);
    *list = (struct catalog_list){ 0 };
}

static int load_one(const struct catalog *catalog, const char *name, struct catalog_list *list,
                    struct error *err)
{
    AUTO_RECORD struct image_record *record = NULL;
    struct error why = { 0 };

    /* Any other failure says nothing about the record, and must not get its layers collected. */
    int r = image_record_read(catalog->records_fd, name, &record, &why);
    if (r < 0 && r != -EBADMSG && r != -ENOENT && r != -ENOTDIR) {
        *err = why;
        return r;
    }
    if (r < 0 || !streq(record->id, name) ||
        (record->boot_id[0] && !streq(record->boot_id, catalog->boot_id)))
        return strv_add(&list->broken, name) < 0 ? error_oom(err) : 0;

    struct image_record **grown = reallocarray(list->records, list->count + 1, sizeof *grown);
    if (!grown)
        return error_oom(err);
    list->records = grown;
    list->records[list->count++] = take_ptr(record);
    return 0;
}

static int latest_first(const void *a, const void *b)
{
    uint64_t first = (*(struct image_record *const *)a)->stored_ms;
    uint64_t second = (*(struct image_record *const *)b)->stored_ms;

    return (first < second) - (first > second);
}

int catalog_load(const struct catalog *catalog, struct catalog_list *list, struct error *err)
{
    AUTO_CATALOG_LIST struct catalog_list loaded = { 0 };
    AUTO_CLOSEDIR DIR *dir = fd_opendir(catalog->records_fd);

    if (!dir)
        return error_set(err, errno, "list the images");
    for (const struct dirent *entry; errno = 0, (entry = dir_next(dir));)
        if (load_one(catalog, entry->d_name, &loaded, err) < 0)
            return error_code(err);
    if (errno)
        return error_set(err, errno, "list the images");
    if (loaded.count > 0)
        qsort(loaded.records, loaded.count, sizeof *loaded.records, latest_first);

    struct catalog_list old = *list;
    *list = loaded;
    loaded = old;
    return 0;
}

bool catalog_matches(const struct image_record *record, const struct reference *reference)
{
    if (!reference_same_repository(&record->reference, reference))
        return false;
    if (reference->tag[0])
        return streq(record->reference.tag, reference->tag);
    return digest_equal(&record->digest, &reference->digest) ||
           digest_equal(&record->index_digest, &reference->digest);
}

int catalog_lock(int dir_fd, const char *name, int operation)
{
    struct stat opened, named;

    AUTO_CLOSE int fd = openat(dir_fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0 || flock(fd, operation | LOCK_NB) < 0 || fstat(fd, &opened) < 0)
        return -errno;

    /* Whoever held it between the open and the lock may have moved it away. */
    if (fstatat(dir_fd, name, &named, AT_SYMLINK_NOFOLLOW) < 0)
        return -errno;
    return opened.st_ino == named.st_ino ? take_fd(&fd) : -ENOENT;
}
