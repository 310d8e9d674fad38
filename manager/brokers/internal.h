/* What the files of this folder share. */
#pragma once

#include "manager/brokers/brokers.h"
#include "manager/brokers/issuer.h"
#include "manager/core/manager.h"

struct brokers {
    struct issuer issuer;
    TAILQ_HEAD(, refresh) refreshes;
    struct event *turn, *renewal;
    LIST_HEAD(, report_reader) readers;
};

/* reports.c: takes the fd over. */
void reports_follow(struct manager *manager, uint32_t slot, uint32_t owner_slot, int fd);
void reports_stop(struct brokers *brokers);
