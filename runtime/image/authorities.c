#include "runtime/image/authorities.h"

#include "base/file.h"
#include "base/str.h"

#define PEM_MAX_BYTES (4 * MIB)

static int add_file(int dir_fd, const char *path, struct buf *pem, struct error *err)
{
    AUTO_FREE char *text = NULL;

    if (file_read(dir_fd, path, PEM_MAX_BYTES, &text, err) < 0)
        return error_wrap(err, "read a CA certificate");
    if (!strstr(text, "-----BEGIN "))
        return error_say(err, EINVAL, "%s holds no certificate in PEM form", path);
    buf_addf(pem, "%s\n", text);
    return pem->failed ? error_oom(err) : 0;
}

static int add_directory(const char *base, const char *tool, const char *registry, struct buf *pem,
                         struct error *err)
{
    AUTO_FREE char *path = str_format("%s/%s/certs.d/%s", base, tool, registry);

    if (!path)
        return error_oom(err);
    AUTO_CLOSEDIR DIR *dir = opendir(path);
    for (const struct dirent *entry; dir && (entry = dir_next(dir));)
        if (str_ends_with(entry->d_name, ".crt") &&
            add_file(dirfd(dir), entry->d_name, pem, err) < 0)
            return error_wrap(err, "%s", path);
    return 0;
}

int authorities_collect(const char *registry, const char *file, struct buf *pem, struct error *err)
{
    const char *bundle = getenv("SSL_CERT_FILE"), *home = getenv("HOME");

    if ((file && add_file(AT_FDCWD, file, pem, err) < 0) ||
        (!str_empty(bundle) && add_file(AT_FDCWD, bundle, pem, err) < 0) ||
        (!str_empty(home) && add_directory(home, ".config/containers", registry, pem, err) < 0) ||
        add_directory("/etc", "containers", registry, pem, err) < 0 ||
        add_directory("/etc", "docker", registry, pem, err) < 0)
        return error_code(err);
    return 0;
}
