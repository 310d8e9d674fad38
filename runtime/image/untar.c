#include "runtime/image/untar.h"

#include "base/fd.h"
#include "base/str.h"

#include <archive.h>
#include <archive_entry.h>

/* How much of a stream may be something other than file contents: headers and padding. */
#define OVERHEAD_BYTES (16 * MIB)
#define OVERHEAD_BYTES_PER_ENTRY (16 * KIB)

#define BLOCK_BYTES 512

DEFINE_CLEANUP(struct archive *, archive_read_free)

struct input {
    untar_read_fn *read_more;
    void *userdata;
    const struct tally *tally;
    uint64_t bytes;
    bool ended;
    struct error err;
};

static la_ssize_t input_read(struct archive *archive UNUSED, void *userdata, const void **ret_data)
{
    static const char zeros[BLOCK_BYTES];
    struct input *input = userdata;
    const struct tally *tally = input->tally;

    if (input->bytes > tally->bytes + tally->entries * OVERHEAD_BYTES_PER_ENTRY + OVERHEAD_BYTES)
        error_format(&input->err, EFBIG, false, "the archive has too much padding or metadata");
    if (input->err.code)
        return ARCHIVE_FATAL;
    if (input->ended)
        return 0;

    ssize_t n = input->read_more(input->userdata, ret_data, &input->err);
    if (n < 0)
        return ARCHIVE_FATAL;
    input->bytes += (uint64_t)n;
    if (n > 0)
        return n;

    /* `umoci insert` stops at the last file's last byte, and Docker accepts that. */
    input->ended = true;
    *ret_data = zeros;
    return (la_ssize_t)(-input->bytes % BLOCK_BYTES);
}

/* The zeros that complete the last block must not pass for a header or for contents. */
static int check_present(const struct input *input, uint64_t end, struct error *err)
{
    return end > input->bytes ? error_say(err, EBADMSG, "the archive is truncated") : 0;
}

static int archive_failed(struct archive *archive, const struct input *input, struct error *err)
{
    if (input->err.code) {
        *err = input->err;
        return error_code(err);
    }
    return error_say(err, EBADMSG, "the archive is truncated or damaged (%s)",
                     archive_error_string(archive) ?: "unknown cause");
}

static int write_contents(struct archive *archive, const struct input *input,
                          const struct tree_entry *entry, int fd, struct error *err)
{
    const struct timespec times[2] = { entry->mtime, entry->mtime };
    uint64_t position = 0, end = (uint64_t)archive_filter_bytes(archive, 0);

    for (;;) {
        const void *data;
        la_int64_t offset;
        size_t n;

        int r = archive_read_data_block(archive, &data, &n, &offset);
        if (r == ARCHIVE_EOF)
            break;
        if (r != ARCHIVE_OK)
            return archive_failed(archive, input, err);
        end += n;
        if (check_present(input, end, err) < 0)
            return error_code(err);
        if ((uint64_t)offset > entry->size || n > entry->size - (uint64_t)offset)
            return error_say(err, EBADMSG, "the file has more data than its size allows");
        if ((uint64_t)offset != position && lseek(fd, offset, SEEK_SET) < 0)
            return error_set(err, errno, "skip a hole");
        r = fd_write_all(fd, data, n);
        if (r < 0)
            return error_set(err, r, "write");
        position = (uint64_t)offset + n;
    }

    if (position < entry->size && ftruncate(fd, (off_t)entry->size) < 0)
        return error_set(err, errno, "end with a hole");
    return futimens(fd, times) < 0 ? error_set(err, errno, "set its time") : 0;
}

static bool grants_privilege(struct archive_entry *header)
{
    const char *name;
    const void *value;
    size_t size;

    if (archive_entry_filetype(header) != AE_IFREG)
        return false;
    archive_entry_xattr_reset(header);
    while (archive_entry_xattr_next(header, &name, &value, &size) == ARCHIVE_OK)
        if (streq(name, "security.capability"))
            return true;
    return archive_entry_mode(header) & (S_ISUID | S_ISGID);
}

static int add_entry(struct archive *archive, struct archive_entry *header,
                     const struct input *input, struct tree *tree, struct error *err)
{
    const char *hard_link = archive_entry_hardlink(header);
    const struct tree_entry entry = {
        .name = archive_entry_pathname(header),
        .mode = archive_entry_mode(header),
        .mtime = { archive_entry_mtime(header), archive_entry_mtime_nsec(header) },
        .size = (uint64_t)archive_entry_size(header),
        .target = hard_link ?: archive_entry_symlink(header),
        .hard_link = hard_link != NULL,
    };
    AUTO_CLOSE int fd = -1;

    if (!entry.name)
        return error_say(err, EBADMSG, "an entry has no name");
    if (check_present(input, (uint64_t)archive_filter_bytes(archive, 0), err) < 0 ||
        tree_add(tree, &entry, &fd, err) < 0)
        return error_wrap(err, "%.300s", entry.name);
    if (fd < 0 || write_contents(archive, input, &entry, fd, err) == 0)
        return 0;
    return error_wrap(err, "%.300s", entry.name);
}

int untar(untar_read_fn *read_more, void *userdata, const struct tree_options *options,
          struct tally *tally, struct error *err)
{
    struct input input = { .read_more = read_more, .userdata = userdata, .tally = tally };
    CLEANUP(archive_read_freep) struct archive *archive = archive_read_new();
    AUTO_TREE struct tree *tree = tree_new(options, tally);

    if (!archive || !tree || archive_read_support_format_tar(archive) != ARCHIVE_OK ||
        archive_read_support_format_empty(archive) != ARCHIVE_OK)
        return error_oom(err);
    if (archive_read_open(archive, &input, NULL, input_read, NULL) != ARCHIVE_OK)
        return archive_failed(archive, &input, err);

    for (;;) {
        struct archive_entry *header;

        /* In the C locale a name that is not ASCII draws a warning and is passed on byte for byte,
         * as it must be. In a UTF-8 locale libarchive would normalise it. */
        int r = archive_read_next_header(archive, &header);
        if (r == ARCHIVE_EOF)
            break;
        if (r != ARCHIVE_OK && r != ARCHIVE_WARN)
            return archive_failed(archive, &input, err);

        tally->owned += archive_entry_uid(header) != 0;
        tally->privileged += grants_privilege(header);
        if (add_entry(archive, header, &input, tree, err) < 0)
            return error_code(err);
    }

    const void *padding;
    while (input_read(archive, &input, &padding) > 0)
        continue;
    return input.err.code ? archive_failed(archive, &input, err) : tree_finish(tree, err);
}
