/* A weak stand-in, so that the manager links before the module exists. */
#include "manager/pending.h"

__attribute__((weak)) int backup_start(UNUSED struct manager *manager, UNUSED struct error *err)
{
    return 0;
}

__attribute__((weak)) void backup_stop(UNUSED struct manager *manager)
{
}
