#include "manager/instance/faults.h"

#include <stdarg.h>
#include <stdio.h>

#define FAULTS_MAX 100

static void PRINTF(3, 0) add(struct faults *faults, struct strv *list, const char *fmt, va_list ap)
{
    char text[1024];

    vsnprintf(text, sizeof text, fmt, ap);
    if (list->len < FAULTS_MAX && strv_add(list, text) < 0)
        faults->invalid = true;
}

void faults_error(struct faults *faults, const char *fmt, ...)
{
    va_list ap;

    va_start(ap, fmt);
    add(faults, &faults->errors, fmt, ap);
    va_end(ap);
    faults->invalid = true;
}

void faults_warn(struct faults *faults, const char *fmt, ...)
{
    va_list ap;

    va_start(ap, fmt);
    add(faults, &faults->warnings, fmt, ap);
    va_end(ap);
}

void faults_check_memory(struct faults *faults, int result)
{
    if (result < 0)
        faults_error(faults, "the daemon is out of memory; try again");
}

void faults_done(struct faults *faults)
{
    strv_done(&faults->errors);
    strv_done(&faults->warnings);
    faults->invalid = false;
}
