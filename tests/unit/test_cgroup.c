/* What cgroup/ does on any host. The limits themselves are proven in tests/vm. */
#include "base/file.h"
#include "cgroup/cgroup.h"
#include "cgroup/kernel_file.h"
#include "tests/unit/support.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static void test_a_key_matches_only_a_whole_word(void **state)
{
    const struct scratch *s = *state;
    static const char text[] = "oom_kill 7\noom 3\nwrite_bytes: 4096\n";
    struct error err = { 0 };

    assert_ok(file_replace(s->fd, "events", text, strlen(text), 0600, &err), err);
    assert_int_equal(kernel_file_number(s->fd, "events", "oom"), 3);
    assert_int_equal(kernel_file_number(s->fd, "events", "oom_kill"), 7);
    assert_int_equal(kernel_file_number(s->fd, "events", "write_bytes"), 4096);
    assert_int_equal(kernel_file_number(s->fd, "events", "kill"), 0);
    assert_int_equal(kernel_file_number(s->fd, "missing", NULL), 0);
}

static void test_without_a_tree_every_operation_is_harmless(UNUSED void **state)
{
    const struct cgroup_tree tree = { .fd = -1 };
    const struct cgroup_limits limits = { .memory_bytes = MIB };
    struct cgroup cgroup;
    struct error err = { 0 };

    assert_ok(cgroup_create(&tree, "w0", &limits, "a", &limits, &cgroup, &err), err);
    assert_int_equal(cgroup.fd, -1);
    assert_int_equal(cgroup_kill(&cgroup), -ENODEV);
    assert_int_equal(cgroup_oom_cause(&tree, &cgroup), CGROUP_OOM_NONE);
    assert_int_equal(cgroup_remove(&tree, &cgroup), 0);
}

/* A process with a misleading name that holds 32 MiB, and says so on ready_fd. */
static _Noreturn void hold_memory(int ready_fd)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_NAME, ") S 1 1 1 1");
    if (mmap(NULL, 32 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1,
             0) != MAP_FAILED &&
        write(ready_fd, "", 1) == 1)
        pause();
    _exit(EXIT_FAILURE);
}

static void test_without_a_cgroup_usage_sums_the_descendants(UNUSED void **state)
{
    int ready[2];
    char byte;
    assert_return_code(pipe(ready), errno);

    pid_t init = fork();
    assert_return_code(init, errno);
    if (init == 0) {
        if (fork() == 0)
            hold_memory(ready[1]);
        hold_memory(ready[1]);
    }
    pid_t stranger = fork();
    assert_return_code(stranger, errno);
    if (stranger == 0)
        hold_memory(ready[1]);
    for (int i = 0; i < 3; i++)
        assert_int_equal(read(ready[0], &byte, 1), 1);

    struct cgroup_usage usage;
    cgroup_usage_read(&(struct cgroup){ .fd = -1 }, init, &usage);
    kill(init, SIGKILL);
    kill(stranger, SIGKILL);
    while (wait(NULL) > 0)
        continue;

    assert_int_equal(usage.pids, 2);
    assert_in_range(usage.memory_bytes, 62 * MIB, 94 * MIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(test_a_key_matches_only_a_whole_word),
        cmocka_unit_test(test_without_a_tree_every_operation_is_harmless),
        cmocka_unit_test(test_without_a_cgroup_usage_sums_the_descendants),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
