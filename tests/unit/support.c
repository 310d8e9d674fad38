#include "tests/unit/support.h"

#include "base/file.h"

int scratch_setup(void **state)
{
    static struct scratch scratch;

    scratch = (struct scratch){ .path = "/var/tmp/bulkhead-unit-XXXXXX" };
    if (!mkdtemp(scratch.path))
        return -1;
    scratch.fd = open(scratch.path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    *state = &scratch;
    return scratch.fd < 0 ? -1 : 0;
}

int scratch_teardown(void **state)
{
    struct scratch *scratch = *state;
    struct error err;

    fd_close(&scratch->fd);
    return tree_remove(AT_FDCWD, scratch->path, &err);
}
