#include "runtime/image/bundle.h"

#include "base/fd.h"
#include "base/map.h"
#include "base/str.h"
#include "runtime/image/decoder.h"
#include "runtime/image/fetch.h"
#include "runtime/image/stack.h"

#include <archive.h>
#include <archive_entry.h>
#include <pthread.h>

#define READ_BYTES (128 * KIB)
#define MEMBERS_MAX 100000
#define LINKS_MAX 8
#define TO_THE_END UINT64_MAX

DEFINE_CLEANUP(struct archive *, archive_read_free)

struct member {
    uint64_t offset, size;
    char link[]; /* the member that it stands for, or "" */
};

struct bundle {
    pthread_mutex_t mutex; /* one question at a time on the channel */
    int channel_fd;
    int tar_fd; /* negative for a folder */
    struct map members;
};

struct copy {
    int fd;
    uint64_t room;
    char buffer[READ_BYTES];
};

static int ask_to_open(struct bundle *bundle, const char *name, struct error *err)
{
    AUTO_MSG struct msg m = { .type = FETCH_OPEN };

    msg_put_str(&m, name);
    pthread_mutex_lock(&bundle->mutex);
    int r = msg_send(bundle->channel_fd, &m);
    if (r == 0)
        r = msg_recv(bundle->channel_fd, &m);
    pthread_mutex_unlock(&bundle->mutex);
    if (r <= 0 || m.type != FETCH_OPENED)
        return error_say(err, EPIPE, "the import command has gone");

    if (msg_get_error(&m, err) < 0)
        return error_code(err);
    int fd = msg_get_fd(&m);
    return fd < 0 ? error_say(err, EPIPE, "the import command sent no file") : fd;
}

/* A size of TO_THE_END reads from where the fd stands, so it serves for a pipe too. */
static int pump(int fd, uint64_t offset, uint64_t size, blob_fn *receive, void *userdata,
                struct error *err)
{
    AUTO_FREE char *buffer = malloc(READ_BYTES);

    if (!buffer)
        return error_oom(err);
    for (uint64_t done = 0; done < size;) {
        ssize_t n = size == TO_THE_END
                        ? read(fd, buffer, READ_BYTES)
                        : pread(fd, buffer, MIN(size - done, READ_BYTES), (off_t)(offset + done));
        if (n < 0)
            return error_set(err, errno, "read");
        if (n == 0)
            break;
        if (receive(userdata, buffer, (size_t)n, err) < 0)
            return error_code(err);
        done += (uint64_t)n;
    }
    return 0;
}

static int copy_claim(void *userdata, void **ret_buffer, size_t *ret_size, struct error *err UNUSED)
{
    struct copy *copy = userdata;

    *ret_buffer = copy->buffer;
    *ret_size = sizeof copy->buffer;
    return 0;
}

static int copy_commit(void *userdata, const void *buffer, size_t length, struct error *err)
{
    struct copy *copy = userdata;

    if (length > copy->room)
        return error_say(err, EFBIG, "the archive is larger than BULKHEAD_MAX_IMAGE_SIZE allows");
    copy->room -= length;
    int r = fd_write_all(copy->fd, buffer, length);
    return r < 0 ? error_set(err, r, "copy the archive") : 0;
}

static int decode(void *decoder, const void *data, size_t n, struct error *err)
{
    return decoder_write(decoder, data, n, err);
}

static int copy_decoded(int from, int staging_fd, uint64_t max_bytes, struct error *err)
{
    AUTO_FREE struct copy *copy = malloc(sizeof *copy);
    AUTO_DECODER struct decoder *decoder =
        decoder_new((struct decoder_output){ copy_claim, copy_commit, copy });

    if (!copy || !decoder)
        return error_oom(err);
    AUTO_CLOSE int fd = openat(staging_fd, "archive", O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0 || unlinkat(staging_fd, "archive", 0) < 0)
        return error_set(err, errno, "copy the archive");

    copy->fd = fd;
    copy->room = max_bytes;
    if (pump(from, 0, TO_THE_END, decode, decoder, err) < 0 || decoder_finish(decoder, err) < 0)
        return error_code(err);
    return take_fd(&fd);
}

/* `docker save` stores a repeated layer as a link to its first copy. */
static int add_member(struct bundle *bundle, struct archive_entry *entry, uint64_t offset,
                      struct error *err)
{
    const char *hard = archive_entry_hardlink(entry), *soft = archive_entry_symlink(entry);
    char name[PATH_MAX], link[PATH_MAX];

    if (!hard && !soft && archive_entry_filetype(entry) != AE_IFREG)
        return 0;
    if (bundle->members.len == MEMBERS_MAX)
        return error_say(err, EFBIG, "the archive has more than %d files", MEMBERS_MAX);
    if (archive_entry_sparse_count(entry) > 0)
        return error_say(err, EBADMSG, "the archive has sparse files; make it without --sparse");
    if (path_clean(archive_entry_pathname(entry) ?: "", name) < 0)
        return 0;

    AUTO_FREE char *target = soft ? str_format("%s/../%s", name, soft) : strdup(hard ?: "");
    if (!target)
        return error_oom(err);
    if (path_clean(target, link) < 0)
        return 0;

    AUTO_FREE struct member *member = malloc(sizeof *member + strlen(link) + 1);
    if (!member)
        return error_oom(err);
    *member = (struct member){ offset, (uint64_t)archive_entry_size(entry) };
    memcpy(member->link, link, strlen(link) + 1);
    free(map_remove(&bundle->members, name));
    if (map_put(&bundle->members, name, member) < 0)
        return error_oom(err);
    member = NULL;
    return 0;
}

static int list_members(struct bundle *bundle, struct error *err)
{
    CLEANUP(archive_read_freep) struct archive *archive = archive_read_new();
    struct archive_entry *entry;

    if (!archive || archive_read_support_format_tar(archive) != ARCHIVE_OK)
        return error_oom(err);
    if (lseek(bundle->tar_fd, 0, SEEK_SET) < 0 ||
        archive_read_open_fd(archive, bundle->tar_fd, 16 * KIB) != ARCHIVE_OK)
        return error_say(err, EBADMSG,
                         "it is not a tar file; give an OCI layout or the output of `docker save`");

    for (;;) {
        int r = archive_read_next_header(archive, &entry);
        if (r == ARCHIVE_EOF)
            return 0;
        if (r != ARCHIVE_OK && r != ARCHIVE_WARN)
            return error_say(err, EBADMSG, "the archive is truncated or damaged (%s)",
                             archive_error_string(archive) ?: "unknown cause");
        /* With the header consumed, the count of bytes read is where the contents begin. */
        if (add_member(bundle, entry, (uint64_t)archive_filter_bytes(archive, 0), err) < 0)
            return error_code(err);
    }
}

static int open_tar(struct bundle *bundle, int staging_fd, uint64_t max_bytes, struct error *err)
{
    uint8_t magic[DECODER_MAGIC_BYTES] = { 0 };

    if (pread(bundle->tar_fd, magic, sizeof magic, 0) < 0 || decoder_is_compressed(magic)) {
        AUTO_CLOSE int original = take_fd(&bundle->tar_fd);

        bundle->tar_fd = copy_decoded(original, staging_fd, max_bytes, err);
        if (bundle->tar_fd < 0)
            return error_code(err);
    }
    return list_members(bundle, err);
}

int bundle_open(int channel_fd, int staging_fd, uint64_t max_bytes, struct bundle **ret,
                struct error *err)
{
    struct bundle *bundle = malloc(sizeof *bundle);

    if (!bundle)
        return error_oom(err);
    *bundle = (struct bundle){ .mutex = PTHREAD_MUTEX_INITIALIZER, .channel_fd = channel_fd };

    int r = bundle->tar_fd = ask_to_open(bundle, "", err);
    if (r >= 0)
        r = open_tar(bundle, staging_fd, max_bytes, err);
    if (r < 0 && r != -EISDIR) {
        bundle_free(bundle);
        return r;
    }
    *ret = bundle;
    return 0;
}

static void free_member(const char *name UNUSED, void *member, void *userdata UNUSED)
{
    free(member);
}

void bundle_free(struct bundle *bundle)
{
    if (!bundle)
        return;
    map_each(&bundle->members, free_member, NULL);
    map_done(&bundle->members);
    fd_close(&bundle->tar_fd);
    free(bundle);
}

/* Returns an fd, and the part of it that is the file. */
static int locate(struct bundle *bundle, const char *name, uint64_t *ret_offset, uint64_t *ret_size,
                  struct error *err)
{
    char path[PATH_MAX];
    struct stat st;

    if (path_clean(name, path) < 0 || !path[0])
        return error_say(err, EBADMSG, "\"%.200s\" is not a file's name", name);

    if (bundle->tar_fd < 0) {
        AUTO_CLOSE int fd = ask_to_open(bundle, path, err);
        if (fd < 0)
            return fd;
        if (fstat(fd, &st) < 0 || !S_ISREG(st.st_mode))
            return error_say(err, EBADMSG, "%.200s is not a regular file", path);
        *ret_offset = 0;
        *ret_size = (uint64_t)st.st_size;
        return take_fd(&fd);
    }

    const struct member *member = map_get(&bundle->members, path);
    for (int links = 0; member && member->link[0]; links++)
        member = links < LINKS_MAX ? map_get(&bundle->members, member->link) : NULL;
    if (!member)
        return error_say(err, ENOENT, "%.200s is missing from the archive", path);
    *ret_offset = member->offset;
    *ret_size = member->size;
    int fd = fcntl(bundle->tar_fd, F_DUPFD_CLOEXEC, 0);
    return fd < 0 ? error_set(err, errno, "read the archive") : fd;
}

int bundle_size(struct bundle *bundle, const char *name, uint64_t *ret_bytes, struct error *err)
{
    uint64_t offset;
    AUTO_CLOSE int fd = locate(bundle, name, &offset, ret_bytes, err);

    return MIN(fd, 0);
}

int bundle_read(struct bundle *bundle, const char *name, blob_fn *receive, void *userdata,
                struct error *err)
{
    uint64_t offset = 0, size = 0;
    AUTO_CLOSE int fd = locate(bundle, name, &offset, &size, err);

    return fd < 0 ? fd : pump(fd, offset, size, receive, userdata, err);
}
