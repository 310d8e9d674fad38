#include "cli/backup/pack.h"

#include "base/fd.h"
#include "base/str.h"
#include "cli/backup/archiver.h"

#include <archive.h>
#include <archive_entry.h>
#include <inttypes.h>
#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <time.h>
#include <zstd.h>

#define DEPTH_MAX 256
/* What a restore can name, with room for its staging directory. */
#define PATH_BYTES_MAX (PATH_MAX - 128)
#define WARNINGS_MAX 20
#define SPARSE_RUNS_MAX 10000
/* Encoded, they must stay under the 1 MiB of a header that libarchive will read back. */
#define ATTRIBUTES_MAX_BYTES (64 * KIB)

DEFINE_CLEANUP(struct archive_entry *, archive_entry_free)

struct pack {
    struct archive *archive;
    struct archive_entry_linkresolver *links; /* of the tree that is being added */
    ZSTD_CCtx *zstd;
    int output_fd;
    uint64_t files, bytes, warnings;
    char names[XATTR_LIST_MAX];
    char data[128 * KIB];
    char compressed[128 * KIB];
};

static int failure(const struct pack *pack, struct error *err)
{
    int code = archive_errno(pack->archive);

    if (code > 0 && code != EILSEQ)
        return error_set(err, code, "write the backup");
    return error_say(err, EIO, "write the backup: %s", archive_error_string(pack->archive) ?: "");
}

/* Returns 0, since the backup goes on. */
static int report(struct pack *pack, const char *path, const char *what)
{
    if (pack->warnings++ < WARNINGS_MAX)
        archiver_tell("warning: %.300s %s", path, what);
    return 0;
}

/* libarchive's own zstd filter writes no checksum, so a flipped bit would pass unnoticed. */
static int compress(struct pack *pack, const void *data, size_t length, ZSTD_EndDirective directive)
{
    ZSTD_inBuffer in = { data, length };

    for (size_t left = 1; in.pos < in.size || (directive == ZSTD_e_end && left > 0);) {
        ZSTD_outBuffer out = { pack->compressed, sizeof(pack->compressed) };

        left = ZSTD_compressStream2(pack->zstd, &out, &in, directive);
        int r = ZSTD_isError(left) ? -ENOMEM : fd_write_all(pack->output_fd, out.dst, out.pos);
        if (r < 0) {
            archive_set_error(pack->archive, -r, "compress and write");
            return r;
        }
    }
    return 0;
}

static la_ssize_t on_write(UNUSED struct archive *archive, void *pack, const void *data,
                           size_t length)
{
    return compress(pack, data, length, ZSTD_e_continue) < 0 ? -1 : (la_ssize_t)length;
}

int pack_new(int output_fd, struct pack **ret_pack, struct error *err)
{
    CLEANUP(pack_freep) struct pack *pack = calloc(1, sizeof(*pack));
    if (!pack || !(pack->archive = archive_write_new()) || !(pack->zstd = ZSTD_createCCtx()) ||
        ZSTD_isError(ZSTD_CCtx_setParameter(pack->zstd, ZSTD_c_checksumFlag, 1)))
        return error_oom(err);
    pack->output_fd = output_fd;

    /* Names are bytes, whatever the locale. */
    if (archive_write_set_format_pax(pack->archive) != ARCHIVE_OK ||
        archive_write_set_options(pack->archive, "pax:hdrcharset=BINARY") != ARCHIVE_OK ||
        archive_write_set_bytes_per_block(pack->archive, 0) != ARCHIVE_OK ||
        archive_write_open(pack->archive, pack, NULL, on_write, NULL) != ARCHIVE_OK)
        return failure(pack, err);
    *ret_pack = take_ptr(pack);
    return 0;
}

void pack_free(struct pack *pack)
{
    if (!pack)
        return;
    archive_write_free(pack->archive);
    ZSTD_freeCCtx(pack->zstd);
    free(pack);
}

int pack_bytes(struct pack *pack, const char *path, const void *data, size_t length,
               struct error *err)
{
    CLEANUP(archive_entry_freep) struct archive_entry *entry = archive_entry_new();
    if (!entry)
        return error_oom(err);

    archive_entry_copy_pathname(entry, path);
    archive_entry_set_mode(entry, S_IFREG | S_IRUSR | S_IWUSR);
    archive_entry_set_mtime(entry, time(NULL), 0);
    archive_entry_set_size(entry, (la_int64_t)length);
    if (archive_write_header(pack->archive, entry) != ARCHIVE_OK ||
        (length > 0 && archive_write_data(pack->archive, data, length) < 0))
        return failure(pack, err);
    pack->files++;
    pack->bytes += length;
    return 0;
}

/* Overlayfs keeps its marks in them, as that a directory hides the one below. */
static void add_attributes(struct pack *pack, int fd, struct archive_entry *entry)
{
    ssize_t length = flistxattr(fd, pack->names, sizeof(pack->names));
    size_t total = 0;

    for (const char *name = pack->names; length > 0 && name < pack->names + length;
         name += strlen(name) + 1) {
        ssize_t size =
            str_after(name, "user.") ? fgetxattr(fd, name, pack->data, XATTR_SIZE_MAX) : -1;
        if (size < 0)
            continue;
        total += strlen(name) + (size_t)size;
        if (total > ATTRIBUTES_MAX_BYTES) {
            report(pack, archive_entry_pathname(entry), "has too many attributes to keep them all");
            return;
        }
        archive_entry_xattr_add_entry(entry, name, pack->data, (size_t)size);
    }
}

static void add_holes(int fd, const struct stat *st, struct archive_entry *entry)
{
    off_t start, end = 0;

    if (st->st_blocks * S_BLKSIZE >= st->st_size)
        return;
    for (int runs = 1; end < st->st_size; runs++) {
        start = lseek(fd, end, SEEK_DATA);
        if (start < 0 && errno != ENXIO)
            start = end;
        if (start < 0 || start > st->st_size)
            start = st->st_size;
        end = runs < SPARSE_RUNS_MAX ? lseek(fd, start, SEEK_HOLE) : -1;
        if (end <= start || end > st->st_size)
            end = st->st_size;
        archive_entry_sparse_add_entry(entry, start, end - start);
    }
}

/* A negative fd stands for a hole, which libarchive must be given but does not look at. Reading
 * holes would let a tenant's empty terabytes hold up the backup. */
static int add_run(struct pack *pack, int fd, off_t start, off_t end, const char *path,
                   struct error *err)
{
    static char zeros[4 * MIB];
    char *data = fd < 0 ? zeros : pack->data;
    const size_t room = fd < 0 ? sizeof(zeros) : sizeof(pack->data);

    while (start < end) {
        size_t length = MIN(room, (size_t)(end - start));
        ssize_t count = fd < 0 ? (ssize_t)length : pread(fd, data, length, start);
        if (count < 0)
            return error_set(err, errno, "read %s", path);
        if (count == 0) /* it has shrunk */
            return add_run(pack, -1, start, end, path, err);
        if (archive_write_data(pack->archive, data, (size_t)count) < 0)
            return failure(pack, err);
        start += count;
    }
    return 0;
}

/* Writes exactly the size and the holes that the header gave. */
static int add_content(struct pack *pack, int fd, const struct stat *before,
                       struct archive_entry *entry, struct error *err)
{
    const char *path = archive_entry_pathname(entry);
    const bool sparse = archive_entry_sparse_reset(entry) > 0;
    la_int64_t done = 0, start, length;
    struct stat after;

    for (; archive_entry_sparse_next(entry, &start, &length) == ARCHIVE_OK; done = start + length)
        if (add_run(pack, -1, done, start, path, err) < 0 ||
            add_run(pack, fd, start, start + length, path, err) < 0)
            return error_code(err);
    if (add_run(pack, sparse ? -1 : fd, done, before->st_size, path, err) < 0)
        return error_code(err);
    pack->bytes += (uint64_t)before->st_size;

    if (fstat(fd, &after) == 0 && after.st_mtim.tv_sec == before->st_mtim.tv_sec &&
        after.st_mtim.tv_nsec == before->st_mtim.tv_nsec && after.st_size == before->st_size)
        return 0;
    return report(pack, path, "was being written while it was read");
}

/* fd is open for reading if it is a file or a directory, and else is O_PATH. */
static int add_entry(struct pack *pack, int fd, const struct stat *st, const char *path,
                     struct error *err)
{
    CLEANUP(archive_entry_freep) struct archive_entry *entry = archive_entry_new();
    struct archive_entry *deferred = NULL;
    if (!entry)
        return error_oom(err);

    archive_entry_copy_stat(entry, st);
    archive_entry_unset_atime(entry);
    archive_entry_unset_ctime(entry);
    archive_entry_copy_pathname(entry, path);
    if (S_ISLNK(st->st_mode)) {
        ssize_t length = readlinkat(fd, "", pack->data, PATH_MAX);
        if (length < 0)
            return error_set(err, errno, "read the link %s", path);
        pack->data[length] = '\0';
        archive_entry_copy_symlink(entry, pack->data);
    } else if (S_ISREG(st->st_mode) || S_ISDIR(st->st_mode)) {
        add_attributes(pack, fd, entry);
    }
    if (S_ISREG(st->st_mode))
        archive_entry_linkify(pack->links, &entry, &deferred);

    bool has_content = S_ISREG(st->st_mode) && !archive_entry_hardlink(entry);
    if (has_content)
        add_holes(fd, st, entry);
    int status = archive_write_header(pack->archive, entry);
    if (status == ARCHIVE_FAILED)
        return report(pack, path, "cannot be put in an archive, and is left out");
    if (status < ARCHIVE_WARN)
        return failure(pack, err);
    pack->files += !S_ISDIR(st->st_mode);
    return has_content ? add_content(pack, fd, st, entry, err) : 0;
}

static int add_tree(struct pack *pack, int dir_fd, const char *name, const char *path, int depth,
                    struct error *err);

static int add_children(struct pack *pack, int fd, const char *path, int depth, struct error *err)
{
    AUTO_CLOSEDIR DIR *dir = fd_opendir(fd);

    for (const struct dirent *child; dir && (errno = 0, child = dir_next(dir));) {
        AUTO_FREE char *child_path = str_format("%s/%s", path, child->d_name);
        if (!child_path)
            return error_oom(err);
        if (add_tree(pack, fd, child->d_name, child_path, depth + 1, err) < 0)
            return error_code(err);
    }
    return errno == 0 || errno == ENOENT ? 0 : error_set(err, errno, "list %s", path);
}

static int add_tree(struct pack *pack, int dir_fd, const char *name, const char *path, int depth,
                    struct error *err)
{
    struct stat st;

    if (depth > DEPTH_MAX || strlen(path) > PATH_BYTES_MAX)
        return report(pack, path, "lies too deep, and is left out");

    /* Opened twice, so that only what is known to be a file or a directory is opened for real. */
    AUTO_CLOSE int path_fd = openat(dir_fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (path_fd < 0 || fstat(path_fd, &st) < 0)
        return errno == ENOENT ? 0 : error_set(err, errno, "open %s", path);
    if (S_ISSOCK(st.st_mode))
        return 0;
    if (!S_ISREG(st.st_mode) && !S_ISDIR(st.st_mode))
        return add_entry(pack, path_fd, &st, path, err);

    char link[32];
    snprintf(link, sizeof(link), "/proc/self/fd/%d", path_fd);
    AUTO_CLOSE int fd = open(link, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 && errno == EWOULDBLOCK)
        return report(pack, path, "is held under a lease, and is left out");
    if (fd < 0) {
        error_format(err, errno, true, "open %s", path);
        return error_hint(err, "have the account's subordinate ids changed since it was written?");
    }
    fd_close(&path_fd);

    if (add_entry(pack, fd, &st, path, err) < 0)
        return error_code(err);
    return S_ISDIR(st.st_mode) ? add_children(pack, fd, path, depth, err) : 0;
}

int pack_tree(struct pack *pack, int dir_fd, const char *name, const char *path, struct error *err)
{
    /* Links are told by inode, and one that is freed meanwhile may go to another tenant's file. */
    pack->links = archive_entry_linkresolver_new();
    if (!pack->links)
        return error_oom(err);
    archive_entry_linkresolver_set_strategy(pack->links, ARCHIVE_FORMAT_TAR);

    int r = add_tree(pack, dir_fd, name, path, 0, err);
    archive_entry_linkresolver_free(take_ptr(pack->links));
    return r;
}

int pack_finish(struct pack *pack, uint64_t *ret_files, uint64_t *ret_bytes, struct error *err)
{
    /* The last member has a frame of its own, so a reader meets it only past the checksum. */
    if (archive_write_finish_entry(pack->archive) != ARCHIVE_OK ||
        compress(pack, NULL, 0, ZSTD_e_end) < 0)
        return failure(pack, err);
    if (pack_bytes(pack, BACKUP_END, NULL, 0, err) < 0)
        return error_code(err);
    if (archive_write_close(pack->archive) != ARCHIVE_OK || compress(pack, NULL, 0, ZSTD_e_end) < 0)
        return failure(pack, err);
    if (pack->warnings > WARNINGS_MAX)
        archiver_tell("warning: and %" PRIu64 " more like these", pack->warnings - WARNINGS_MAX);
    *ret_files = pack->files;
    *ret_bytes = pack->bytes;
    return 0;
}
