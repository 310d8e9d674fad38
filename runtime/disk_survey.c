#include "runtime/disk_survey.h"

#include "base/buf.h"
#include "base/fd.h"
#include "base/str.h"
#include "runtime/command.h"
#include "runtime/disk_measure.h"
#include "runtime/files.h"

#include <inttypes.h>
#include <sys/stat.h>

struct walk {
    const struct strv *slots;
    struct disk_config side; /* state_fd is the directory that is being walked */
    struct buf records;
};

static const struct top {
    const char *name;
    unsigned levels; /* below it, that have records of their own */
    bool by_slot;
} tops[] = {
    { FILES_SANDBOXES_DIR, 2, true }, { FILES_VOLUMES_DIR, 2, true }, { FILES_COPIES_DIR, 1, true },
    { FILES_PACKAGES_DIR, 1, true },  { FILES_LOGS_DIR, 1, false },
};

/* What lies below a directory. */
static int measure(const struct walk *walk, const char *path, uint64_t *ret_bytes,
                   struct error *err)
{
    struct disk_request request = { .as_du = true };

    str_copy(request.paths, sizeof request.paths - 1, path);
    struct disk_measure *m = disk_measure_new(&walk->side, &request);
    int r = m ? 1 : -ENOMEM;
    while (r > 0)
        r = disk_measure_step(m, ret_bytes);
    disk_measure_free(m);
    return r < 0 ? error_set(err, r, "measure %s", path) : 0;
}

static DIR *open_listing(const struct walk *walk, const char *path)
{
    AUTO_CLOSE int fd =
        fd_open(walk->side.state_fd, path, O_PATH | O_DIRECTORY, 0, RESOLVE_NO_SYMLINKS);

    return fd < 0 ? NULL : fd_opendir(fd);
}

static int visit(struct walk *walk, const char *path, unsigned levels, bool by_slot,
                 struct error *err)
{
    const struct dirent *entry = NULL;
    uint64_t below = 0;
    struct stat st;

    if (fstatat(walk->side.state_fd, path, &st, AT_SYMLINK_NOFOLLOW) < 0)
        return 0;
    if (levels == 0 && S_ISDIR(st.st_mode) && measure(walk, path, &below, err) < 0)
        return error_code(err);
    buf_addf(&walk->records, "%" PRIu64 " %s", (uint64_t)st.st_blocks * S_BLKSIZE + below, path);
    buf_add_char(&walk->records, '\0');

    const bool chosen = by_slot && walk->slots->len > 0;
    AUTO_CLOSEDIR DIR *dir = levels > 0 && !chosen ? open_listing(walk, path) : NULL;
    for (size_t i = 0; chosen ? i < walk->slots->len : dir && (entry = dir_next(dir)); i++) {
        AUTO_FREE char *child =
            str_format("%s/%s", path, chosen ? walk->slots->items[i] : entry->d_name);
        if ((child ? visit(walk, child, levels - 1, false, err) : error_oom(err)) < 0)
            return error_code(err);
    }
    return 0;
}

static int visit_side(struct walk *walk, int dir_fd, struct error *err)
{
    walk->side.state_fd = dir_fd;

    AUTO_CLOSEDIR DIR *dir = fd_opendir(dir_fd);
    if (!dir)
        return error_set(err, errno, "list the daemon's directory");
    for (const struct dirent *entry; (entry = dir_next(dir));) {
        struct top top = { 0 };

        for (size_t i = 0; i < ARRAY_LEN(tops); i++)
            if (streq(tops[i].name, entry->d_name))
                top = tops[i];
        if ((top.name || walk->slots->len == 0) &&
            visit(walk, entry->d_name, top.levels, top.by_slot, err) < 0)
            return error_code(err);
    }
    return 0;
}

static int publish(const struct buf *records, struct error *err)
{
    AUTO_CLOSE int fd = records->failed ? error_oom(err) : memfd_open("survey", false, err);
    if (fd < 0)
        return fd;

    int r = fd_write_all(fd, buf_str(records), records->len);
    if (r < 0 || lseek(fd, 0, SEEK_SET) < 0)
        return error_set(err, r ?: errno, "write down the sizes");
    return take_fd(&fd);
}

int disk_survey(const struct disk_config *config, const struct strv *slots, struct error *err)
{
    struct walk walk = { .slots = slots };
    struct stat state, data;

    if (fstat(config->state_fd, &state) < 0 || fstat(config->data_fd, &data) < 0)
        return error_set(err, errno, "stat the daemon's directories");

    int r = visit_side(&walk, config->state_fd, err);
    if (r == 0 && (state.st_dev != data.st_dev || state.st_ino != data.st_ino))
        r = visit_side(&walk, config->data_fd, err);
    if (r == 0)
        r = publish(&walk.records, err);
    buf_done(&walk.records);
    return r;
}
