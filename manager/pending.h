/* A module whose own header is still to come. */
#pragma once

#include "manager/manager.h"

int backup_start(struct manager *manager, struct error *err);
void backup_stop(struct manager *manager);
