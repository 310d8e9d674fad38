#include "manager/sandbox/archiving.h"

#include "base/fd.h"
#include "manager/core/manager.h"
#include "runtime/command.h"

#include <event2/bufferevent.h>
#include <event2/event.h>
#include <string.h>
#include <sys/socket.h>

int archiving_start(struct archiving *archiving, struct manager *manager, uint32_t slot,
                    enum archiver_mode mode, const char *keys, sandbox_done_fn *exited,
                    void *userdata, struct error *err)
{
    AUTO_CLOSE int keys_fd = memfd_open("keys", false, err);
    int pair[2];

    if (keys_fd < 0 || (archiving->notes_fd = memfd_open("notes", false, err)) < 0)
        return error_code(err);
    if (pwrite(keys_fd, keys, strlen(keys), 0) != (ssize_t)strlen(keys))
        return error_oom(err);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0)
        return error_set(err, errno, "make a socket for the archiver");
    AUTO_CLOSE int ours = pair[0];
    AUTO_CLOSE int theirs = pair[1];

    if (fd_set_nonblock(ours, true) < 0 ||
        !(archiving->stream = bufferevent_socket_new(manager->base, ours, BEV_OPT_CLOSE_ON_FREE)))
        return error_oom(err);
    take_fd(&ours);
    if (bufferevent_enable(archiving->stream, mode == ARCHIVER_SAVE || mode == ARCHIVER_SAVE_IMAGE
                                                  ? EV_READ
                                                  : EV_WRITE) < 0)
        return error_oom(err);

    const struct sandbox_archive archive = { slot, mode, keys_fd, archiving->notes_fd, theirs };
    return sandbox_archive(manager, &archive, exited, userdata, &archiving->request, err);
}

const char *archiving_notes(const struct archiving *archiving, char *out, size_t size)
{
    ssize_t length = pread(archiving->notes_fd, out, size - 1, 0);

    out[MAX(length, 0)] = '\0';
    return out;
}

void archiving_done(struct archiving *archiving)
{
    sandbox_request_cancel(take_ptr(archiving->request));
    if (archiving->stream)
        bufferevent_free(take_ptr(archiving->stream));
    fd_close(&archiving->notes_fd);
}
