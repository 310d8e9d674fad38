#include "cli/sockets.h"

#include "base/fd.h"
#include "base/str.h"
#include "base/units.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

DEFINE_CLEANUP(struct addrinfo *, freeaddrinfo)

static int listen_on(const struct addrinfo *address)
{
    const int on = 1;
    AUTO_CLOSE int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) < 0 ||
        bind(fd, address->ai_addr, address->ai_addrlen) < 0 || listen(fd, SOMAXCONN) < 0)
        return -errno;
    return take_fd(&fd);
}

int sockets_listen_tcp(const char *host, uint16_t port, struct error *err)
{
    const struct addrinfo hints = { .ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM };
    CLEANUP(freeaddrinfop) struct addrinfo *addresses = NULL;
    char service[8];

    snprintf(service, sizeof(service), "%u", port);
    int r = getaddrinfo(host, service, &hints, &addresses);
    if (r != 0)
        return error_say(err, EINVAL,
                         "cannot listen on '%s': %s; give --listen an address of this "
                         "host, such as 127.0.0.1:%u",
                         host, gai_strerror(r), port);

    /* A name's next address is tried only if this host lacks the first, never if it is taken. */
    int fd = -EADDRNOTAVAIL;
    for (const struct addrinfo *address = addresses;
         address && (fd == -EADDRNOTAVAIL || fd == -EAFNOSUPPORT); address = address->ai_next)
        fd = listen_on(address);
    if (fd >= 0)
        return fd;

    error_format(err, fd, true, "listen on %s port %u", host, port);
    if (fd == -EADDRINUSE)
        return error_hint(err, "stop the program that has the port, or choose another with "
                               "--listen or SERVER_PORT");
    if (fd == -EACCES)
        return error_hint(err, "ports below 1024 need privileges, so choose a higher one with "
                               "--listen or SERVER_PORT");
    return error_hint(err, "give --listen or SERVER_HOST an address of this host");
}

/* Calls bind() or connect(), by way of the directory's fd if the path is too long. */
static int use_path(int fd, const char *path, bool binding)
{
    struct sockaddr_un address = { .sun_family = AF_UNIX };
    AUTO_CLOSE int dir_fd = -1;

    if (!str_copy(address.sun_path, sizeof(address.sun_path), path)) {
        const char *name = strrchr(path, '/');
        if (!name)
            return -ENAMETOOLONG;
        AUTO_FREE char *dir = strndup(path, (size_t)(name - path) + 1);
        dir_fd = dir ? open(dir, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
        if (dir_fd < 0)
            return -errno;
        if ((size_t)snprintf(address.sun_path, sizeof(address.sun_path), "/proc/self/fd/%d%s",
                             dir_fd, name) >= sizeof(address.sun_path))
            return -ENAMETOOLONG;
    }

    const struct sockaddr *generic = (const struct sockaddr *)&address;
    int r = binding ? bind(fd, generic, sizeof(address)) : connect(fd, generic, sizeof(address));
    return r < 0 ? -errno : 0;
}

int sockets_connect_unix(const char *path)
{
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -errno;

    int r = use_path(fd, path, false);
    return r < 0 ? r : take_fd(&fd);
}

static int clear_dead_socket(const char *path, struct error *err)
{
    struct stat st;

    if (lstat(path, &st) < 0)
        return 0;
    if (!S_ISSOCK(st.st_mode))
        return error_say(err, EEXIST,
                         "%s exists and is not a socket; set BULKHEAD_SOCKET to "
                         "another path",
                         path);

    AUTO_CLOSE int peer = sockets_connect_unix(path);
    if (peer != -ECONNREFUSED)
        return error_say(err, EADDRINUSE,
                         "another daemon has the socket %s; stop it, or set "
                         "BULKHEAD_SOCKET to another path",
                         path);
    return unlink(path) < 0 ? error_set(err, errno, "remove the dead socket %s", path) : 0;
}

int sockets_listen_unix(const char *path, struct error *err)
{
    if (clear_dead_socket(path, err) < 0)
        return error_code(err);

    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return error_set(err, errno, "make a socket");

    /* Whoever can connect is an administrator, so the mode must be right from the start. */
    mode_t mask = umask(S_IXUSR | S_IXGRP | S_IRWXO);
    int r = use_path(fd, path, true);
    umask(mask);
    if (r < 0 || listen(fd, SOMAXCONN) < 0) {
        error_format(err, r < 0 ? r : errno, true, "listen on %s", path);
        return error_hint(err, "set BULKHEAD_SOCKET to a path that this account may create");
    }
    return take_fd(&fd);
}

int sockets_export_address(const char *address, struct error *err)
{
    const char *colon = strrchr(address, ':');
    const char *port = colon ? colon + 1 : address;
    size_t host_length = colon ? (size_t)(colon - address) : 0;
    uint64_t number;

    if (parse_uint(port, 0, UINT16_MAX, &number, err) < 0)
        return error_say(err, EINVAL, "--listen: '%s' is not HOST:PORT, such as 127.0.0.1:8000",
                         address);

    bool bracketed = host_length >= 2 && address[0] == '[' && address[host_length - 1] == ']';
    AUTO_FREE char *host = strndup(address + bracketed, host_length - 2 * bracketed);
    if (!host || (*host && setenv("SERVER_HOST", host, 1) < 0) ||
        setenv("SERVER_PORT", port, 1) < 0)
        return error_oom(err);
    return 0;
}
