#include "runtime/launcher/notify.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/str.h"
#include "base/units.h"

#include <inttypes.h>
#include <limits.h>
#include <sys/socket.h>
#include <sys/un.h>

static struct sockaddr_un address = { .sun_family = AF_UNIX };
static socklen_t address_size;

unsigned notify_start(void)
{
    const char *path = getenv("NOTIFY_SOCKET");
    const char *period = getenv("WATCHDOG_USEC");
    uint64_t period_us = 0;
    struct error ignored;

    if (path && (path[0] == '/' || path[0] == '@') &&
        str_copy(address.sun_path, sizeof address.sun_path, path)) {
        address_size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(path));
        if (path[0] == '@')
            address.sun_path[0] = '\0';
    }
    if (period && parse_uint(period, 1, UINT64_MAX, &period_us, &ignored) < 0)
        period_us = 0;

    unsetenv("NOTIFY_SOCKET");
    unsetenv("WATCHDOG_USEC");
    unsetenv("WATCHDOG_PID");
    return (unsigned)MIN(period_us / 1000, UINT_MAX);
}

void notify(const char *state)
{
    if (address_size == 0)
        return;

    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || sendto(fd, state, strlen(state), MSG_NOSIGNAL, &address, address_size) < 0)
        log_warn("cannot notify systemd: %s", strerror(errno));
}

void notify_reloading(void)
{
    char state[64];

    snprintf(state, sizeof state, "RELOADING=1\nMONOTONIC_USEC=%" PRIu64, clock_now_us());
    notify(state);
}
