/* Decompresses the input and unpacks it twice, the second time over the first, with a canary beside
 * the layers. Nothing but the layer being built may change, and nothing in it may be privileged. */
#include "base/buf.h"
#include "base/file.h"
#include "runtime/image/decoder.h"
#include "runtime/image/untar.h"
#include "runtime/image/whiteouts.h"
#include "tests/fuzz/fuzz.h"

#include <linux/landlock.h>
#include <pthread.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define SCRATCH_DIR "/dev/shm"
#define BLOCK 512
#define CHECKSUM_AT 148
#define CHECKSUM_BYTES 8
#define MAGIC_AT 257
#define TAR_MAX_BYTES (256 * KIB)

static int claim(void *tar, void **ret_buffer, size_t *ret_size, struct error *err)
{
    *ret_size = 4 * KIB;
    *ret_buffer = ((struct buf *)tar)->len < TAR_MAX_BYTES ? buf_reserve(tar, *ret_size) : NULL;
    return *ret_buffer ? 0 : error_say(err, EFBIG, "enough");
}

static int commit(void *tar, const void *buffer UNUSED, size_t length, struct error *err UNUSED)
{
    buf_commit(tar, length);
    return 0;
}

/* Otherwise nearly every mutation would end at the header's checksum. */
static void mend_checksums(struct buf *tar)
{
    for (size_t at = 0; at + BLOCK <= tar->len; at += BLOCK) {
        char *header = tar->data + at;
        unsigned sum = 0;

        if (memcmp(header + MAGIC_AT, "ustar", 5) != 0)
            continue;
        memset(header + CHECKSUM_AT, ' ', CHECKSUM_BYTES);
        for (size_t i = 0; i < BLOCK; i++)
            sum += (uint8_t)header[i];
        snprintf(header + CHECKSUM_AT, CHECKSUM_BYTES, "%06o", sum);
    }
}

static ssize_t read_all(void *userdata, const void **ret_data, struct error *err UNUSED)
{
    struct buf *rest = userdata;
    size_t length = rest->len;

    *ret_data = rest->data;
    rest->len = 0;
    return (ssize_t)length;
}

static void check_tree(int dir_fd)
{
    AUTO_CLOSEDIR DIR *dir = fd_opendir(dir_fd);
    struct stat st;

    REQUIRE(dir);
    for (const struct dirent *entry; (entry = dir_next(dir));) {
        REQUIRE(fstatat(dir_fd, entry->d_name, &st, AT_SYMLINK_NOFOLLOW) == 0);
        REQUIRE(!(st.st_mode & (S_ISUID | S_ISGID)) && st.st_rdev == 0 && !S_ISBLK(st.st_mode));
        if (S_ISDIR(st.st_mode)) {
            AUTO_CLOSE int child = openat(dir_fd, entry->d_name, O_RDONLY | O_NOFOLLOW);
            check_tree(child);
        }
    }
}

static void unpack(struct buf tar, const struct stack *stack)
{
    struct budget budget = { .max_bytes = MIB, .max_entries = 300 };
    const struct tree_options options = { .stack = *stack, .budget = &budget };
    struct tally tally = { 0 };
    struct error err;

    if (untar(read_all, &tar, &options, &tally, &err) == 0)
        REQUIRE(whiteouts_drop_idle(stack, &err) == 0);
    check_tree(stack->fds[stack->count - 1]);
}

struct trial {
    struct buf tar;
    int top_fd, layer_fds[2];
};

/* Should the unpacker have a hole, it must not lead to the developer's files. Landlock binds one
 * thread, so the fuzzer itself can still write its corpus. */
static void *run_fenced(void *userdata)
{
    const struct trial *trial = userdata;
    const uint64_t changes =
        ((LANDLOCK_ACCESS_FS_REFER << 1) - 1) &
        ~(LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR);
    const struct landlock_ruleset_attr handled = { .handled_access_fs = changes };
    const struct landlock_path_beneath_attr rule = { changes, trial->top_fd };

    AUTO_CLOSE int ruleset = (int)syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0);
    REQUIRE(ruleset < 0 ||
            (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
             syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &rule, 0) == 0 &&
             syscall(SYS_landlock_restrict_self, ruleset, 0) == 0));

    unpack(trial->tar, &(struct stack){ trial->layer_fds, 1 });
    unpack(trial->tar, &(struct stack){ trial->layer_fds, 2 });
    return NULL;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    AUTO_BUF struct buf tar = { 0 };
    AUTO_DECODER struct decoder *decoder =
        decoder_new((struct decoder_output){ claim, commit, &tar });
    char path[] = SCRATCH_DIR "/bulkhead-fuzz-XXXXXX";
    struct stat before, after;
    struct error err;

    if (size == 0 || decoder_write(decoder, data, size, &err) < 0 ||
        decoder_finish(decoder, &err) < 0)
        return 0;
    mend_checksums(&tar);

    REQUIRE(mkdtemp(path));
    AUTO_CLOSE int top = open(path, O_RDONLY);
    int fds[] = { dir_make(top, "lower", 0700, &err), dir_make(top, "upper", 0700, &err) };
    REQUIRE(mknodat(top, "canary", S_IFREG | 0600, 0) == 0);
    REQUIRE(futimens(top, (struct timespec[2]){ { 1, 0 }, { 1, 0 } }) == 0);
    REQUIRE(fstatat(top, "canary", &before, 0) == 0);

    struct trial trial = { tar, top, { fds[0], fds[1] } };
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, run_fenced, &trial) == 0);
    REQUIRE(pthread_join(thread, NULL) == 0);

    REQUIRE(fstatat(top, "canary", &after, 0) == 0 && after.st_size == 0 && after.st_nlink == 1 &&
            after.st_mode == before.st_mode && after.st_mtime == before.st_mtime);
    REQUIRE(fstat(top, &after) == 0 && after.st_mtime == 1);
    fd_close(&fds[0]);
    fd_close(&fds[1]);
    AUTO_CLOSE int scratch = open(SCRATCH_DIR, O_RDONLY);
    REQUIRE(tree_remove(scratch, path_leaf(path), &err) == 0);
    return 0;
}
