/* The audit log's queue. The loop never runs, so it is as if the disk had stalled. */
#include "base/file.h"
#include "manager/audit/audit.h"
#include "manager/core/manager.h"
#include "tests/unit/support.h"

#include <event2/event.h>

enum {
    FLOOD = 5000
};

static size_t count(const char *log, const char *part)
{
    const char *end = log + strlen(log);
    size_t found = 0;

    while ((log = memmem(log, (size_t)(end - log), part, strlen(part))))
        found++, log++;
    return found;
}

static void test_a_busy_workspace_loses_only_its_own_lines(void **state)
{
    const struct scratch *scratch = *state;
    struct manager manager = {
        .base = event_base_new(),
        .state_fd = scratch->fd,
        .settings = { .audit = SETTINGS_AUDIT_CALLS, .audit_bytes = 64 * MIB },
    };
    char padding[4 * KIB] = { 0 }, lost[64];
    AUTO_FREE char *log = NULL;
    struct error err = { 0 };

    memset(padding, 'x', sizeof padding - 1);
    assert_ok(audit_start(&manager, &err), err);
    for (int i = 0; i < FLOOD; i++)
        audit_change(&manager, &(struct audit_change){ "busy", .object = padding });
    audit_change(&manager, &(struct audit_change){ "quiet" });
    audit_change(&manager, &(struct audit_change){ .action = "the admin's" });
    audit_stop(&manager);
    event_base_free(manager.base);

    assert_ok(file_read(scratch->fd, "audit/audit.jsonl", 64 * MIB, &log, &err), err);
    assert_int_equal(count(log, "\"quiet\""), 1);
    assert_int_equal(count(log, "the admin's"), 1);
    snprintf(lost, sizeof lost, "\"lost\",\"records\":%zu}", FLOOD - count(log, "\"busy\""));
    assert_int_equal(count(log, lost), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(test_a_busy_workspace_loses_only_its_own_lines),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
