/* What is wrong with a request, as sentences for the tenant. Start from { 0 }. */
#pragma once

#include "base/strv.h"

struct faults {
    struct strv errors, warnings; /* the first hundred of each */
    bool invalid;                 /* there was an error, even if it could not be listed */
};

void faults_error(struct faults *faults, const char *fmt, ...) PRINTF(2, 3);
void faults_warn(struct faults *faults, const char *fmt, ...) PRINTF(2, 3);

/* Reports a negative result of a call that can only run out of memory. */
void faults_check_memory(struct faults *faults, int result);

void faults_done(struct faults *faults);
