/* What every unit test includes: cmocka, and a scratch directory. */
#pragma once

#include "base/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

/* Fails with the error's text unless the call, which fills err, returns 0 or more. */
#define assert_ok(call, err)                       \
    do {                                           \
        if ((call) < 0)                            \
            fail_msg("%s: %s", #call, (err).text); \
    } while (0)

#define assert_contains(text, part)                              \
    do {                                                         \
        if (!strstr(text, part))                                 \
            fail_msg("\"%s\" does not hold \"%s\"", text, part); \
    } while (0)

struct scratch {
    char path[64];
    int fd;
};

/* For cmocka_unit_test_setup_teardown: *state is a struct scratch, empty at first. */
int scratch_setup(void **state);
int scratch_teardown(void **state);
#define scratch_test(test) cmocka_unit_test_setup_teardown(test, scratch_setup, scratch_teardown)
