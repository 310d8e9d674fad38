/* Modules whose own headers are still to come. */
#pragma once

#include "manager/manager.h"

#define PENDING_MODULE(name)                                      \
    int name##_start(struct manager *manager, struct error *err); \
    void name##_stop(struct manager *manager);

PENDING_MODULE(backup)
PENDING_MODULE(egress_reports)
