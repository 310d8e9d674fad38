#include "runtime/command.h"

#include "base/buf.h"
#include "base/fd.h"
#include "base/str.h"

#include <sys/mman.h>
#include <sys/stat.h>

#ifndef MFD_EXEC
#define MFD_NOEXEC_SEAL 0x0008U
#define MFD_EXEC 0x0010U
#endif

/* The file is a row of strings, each with one of these before it and a NUL after. */
enum {
    TAG_ARGUMENT = 'a',
    TAG_VARIABLE = 'e'
};

int memfd_open(const char *name, bool executable, struct error *err)
{
    const unsigned flags = MFD_CLOEXEC | MFD_ALLOW_SEALING;
    int fd = memfd_create(name, flags | (executable ? MFD_EXEC : MFD_NOEXEC_SEAL));
    if (fd < 0 && errno == EINVAL) /* before Linux 6.3 all are executable */
        fd = memfd_create(name, flags);
    if (fd < 0 && errno == EACCES)
        return error_say(err, EACCES,
                         "this host forbids executable memory files, from which "
                         "sandboxes start; set vm.memfd_noexec to 1");
    return fd < 0 ? error_set(err, errno, "create a memory file") : fd;
}

int memfd_seal(int fd, struct error *err)
{
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE) < 0)
        return error_set(err, errno, "seal a memory file");
    return 0;
}

static int write_strings(int fd, char tag, const char *const *strings, struct error *err)
{
    size_t size = 0;
    for (size_t i = 0; strings && strings[i]; i++)
        size += strlen(strings[i]) + 2;
    if (size > COMMAND_MAX_BYTES)
        return error_say(err, E2BIG, "the arguments or the environment take more than 2 MiB");

    /* Reserved at once, since growing would leave copies of secrets behind. */
    CLEANUP(buf_wipe) struct buf text = { 0 };
    if (!buf_reserve(&text, size))
        return error_oom(err);
    for (size_t i = 0; strings && strings[i]; i++) {
        buf_add_char(&text, tag);
        buf_add(&text, strings[i], strlen(strings[i]) + 1);
    }
    int r = fd_write_all(fd, text.data, text.len);
    return r < 0 ? error_set(err, r, "write the command") : 0;
}

int command_pack(const char *const *argv, const char *const *env, struct error *err)
{
    if (!argv || str_empty(argv[0]))
        return error_say(err, EINVAL, "there is no command to run");

    AUTO_CLOSE int fd = memfd_open("command", false, err);
    if (fd < 0 || write_strings(fd, TAG_ARGUMENT, argv, err) < 0 ||
        write_strings(fd, TAG_VARIABLE, env, err) < 0 || memfd_seal(fd, err) < 0)
        return error_code(err);
    return take_fd(&fd);
}

static int parse(const char *text, size_t size, struct strv *argv, struct strv *env,
                 struct error *err)
{
    AUTO_STRV struct strv variables = { 0 };

    strv_done(argv);
    for (const char *at = text, *end = text + size; at < end; at += strlen(at) + 1) {
        if ((*at != TAG_ARGUMENT && *at != TAG_VARIABLE) || !memchr(at, '\0', (size_t)(end - at)))
            return error_say(err, EBADMSG, "the command is malformed");
        if (strv_add(*at == TAG_ARGUMENT ? argv : &variables, at + 1) < 0)
            return error_oom(err);
    }
    if (argv->len == 0)
        return error_say(err, EBADMSG, "the command is empty");
    return strv_env_merge(env, &variables) < 0 ? error_oom(err) : 0;
}

int command_unpack(int fd, struct strv *argv, struct strv *env, struct error *err)
{
    /* Mapped, not read: several processes share the fd's offset. */
    struct stat st;
    if (fstat(fd, &st) < 0)
        return error_set(err, errno, "stat the command");
    size_t size = (size_t)st.st_size;
    char *text = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (text == MAP_FAILED)
        return error_set(err, errno, "read the command");

    int r = parse(text, size, argv, env, err);
    munmap(text, size);
    return r;
}
