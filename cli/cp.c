/* `bulkhead cp`. The instance's end is a process in its sandbox, so a tenant's links lead only
 * where the tenant could go. What that process sends is a tenant's, and runtime/parcel.h distrusts
 * it.
 *
 *     files -- child -- pipe -- our stdin or stdout -- daemon -- the sandbox's init */
#include "base/fd.h"
#include "base/str.h"
#include "base/units.h"
#include "cli/client.h"
#include "cli/output.h"
#include "cli/relay.h"
#include "runtime/parcel.h"

#include <inttypes.h>
#include <libgen.h>
#include <signal.h>
#include <sys/wait.h>

#define MAX_SIZE_DEFAULT "10g"

struct copy {
    bool in;
    const char *remote;
    struct parcel_target local;
};

/* A host's path that has a colon is written with a slash before it, as ./a:b. */
static const char *path_in_instance(const char *operand)
{
    const size_t length = strcspn(operand, ":/");

    return length > 0 && operand[length] == ':' ? operand + length + 1 : NULL;
}

static _Noreturn void run_local_end(const struct copy *copy, int fd)
{
    struct parcel_count count;
    char size[OUTPUT_BYTES_MAX];
    struct error err;

    int r = copy->in ? parcel_send(fd, copy->local.path, &count, &err)
                     : parcel_receive(fd, &copy->local, &count, &err);
    if (r == 0 && !copy->in)
        output_line(stderr, "Files: %" PRIu64 " (%s)", count.files,
                    output_bytes((double)count.bytes, size));
    /* Whoever cut the copy short has said why. */
    if (r < 0 && r != -EPIPE)
        output_error("%s%s", err.text, r == -E2BIG ? "; raise --max-size" : "");
    _exit(r < 0 ? CLI_EXIT_FAILED : 0);
}

static int transfer(const struct copy *copy, int connection_fd, struct error *err)
{
    const int ours = copy->in ? STDIN_FILENO : STDOUT_FILENO;
    AUTO_CLOSE int null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
    int ends[2], status = -1;

    signal(SIGPIPE, SIG_IGN);
    pid_t pid = null_fd < 0 || pipe2(ends, O_CLOEXEC) < 0 ? -1 : fork();
    if (pid < 0)
        return error_set(err, errno, "start the copy");
    if (pid == 0) {
        close(connection_fd);
        close(ends[ours]);
        run_local_end(copy, ends[!ours]);
    }
    dup2(ends[ours], ours);
    dup2(null_fd, !ours);
    close(ends[0]);
    close(ends[1]);

    int r = relay_stdio(connection_fd, err);
    dup2(null_fd, ours);
    waitpid(pid, &status, 0);
    if (r > CLI_EXIT_FAILED)
        return error_say(err, EIO, "the copy was killed in the instance, with status %d", r);
    return r < 0 && r != -EPIPE ? r : r == 0 && status == 0 ? 0 : CLI_EXIT_FAILED;
}

static int connect_to(const struct cli_args *args, const struct copy *copy, struct error *err)
{
    const char *operand = args->operands[copy->in];
    AUTO_FREE char *name = strndup(operand, strcspn(operand, ":"));
    AUTO_JSON cJSON *body = cJSON_CreateObject();
    AUTO_JSON cJSON *instance = NULL;

    if (!name || !json_add_str(body, "direction", copy->in ? "in" : "out") ||
        !json_add_str(body, "path", copy->remote) || !json_add_str(body, "name", copy->local.name))
        return error_oom(err);
    if (client_find_instance(name, cli_value(args, "workspace"), &instance, err) < 0)
        return error_code(err);
    return client_upgrade(client_path("/instances/%s/cp", json_get_str(instance, "instance_id")),
                          FRAME_PROTOCOL, body, err);
}

static int cp(const struct cli_args *args, struct error *err)
{
    const char *from = path_in_instance(args->operands[0]),
               *to = path_in_instance(args->operands[1]);
    struct copy copy = { .in = !from, .remote = from ?: to, .local.path = args->operands[!!from] };

    if (!from == !to || str_empty(copy.remote))
        return cli_usage_error(args, "exactly one of the two must be INSTANCE:PATH");
    if (streq(copy.local.path, "-"))
        return cli_usage_error(args, "it takes no pipe: use `bulkhead exec INSTANCE -- cat PATH`, "
                                     "or write ./- for a file of that name");
    if (parse_bytes(cli_value(args, "max-size") ?: MAX_SIZE_DEFAULT, &copy.local.max_bytes, err) <
        0)
        return cli_usage_error(args, "--max-size: %s", err->text);
    if (copy.in && access(copy.local.path, R_OK) < 0)
        return error_set(err, errno, "%s", copy.local.path);

    AUTO_FREE char *source = strdup(from ?: args->operands[0]);
    if (!source)
        return error_oom(err);
    copy.local.name = basename(source);
    if (streq(copy.local.name, "..") || streq(copy.local.name, "/"))
        copy.local.name = ".";

    AUTO_CLOSE int fd = connect_to(args, &copy, err);
    return fd < 0 ? fd : transfer(&copy, fd, err);
}

const struct cli_command command_cp = {
    .name = "cp",
    .operands = "SOURCE DESTINATION",
    .summary = "Copy a file or a directory into or out of an instance",
    .description =
        "One of the two is INSTANCE:PATH, as the server sees it and with its rights; the image "
        "needs no tools. If DESTINATION is a directory the copy goes inside it, and DIR/. copies "
        "what DIR holds. Files that are there are replaced.\n\n"
        "A link that could lead out of the copy is not brought to this machine.",
    .examples = "bulkhead cp notes:/data/notes.db .\n"
                "bulkhead cp seed/. notes:/data\n",
    .options =
        (const struct cli_option[]){
            CLI_OPTION_WORKSPACE,
            { "max-size", 0, "SIZE",
              "The most to accept from the instance (default: " MAX_SIZE_DEFAULT ")" },
            { 0 },
        },
    .min_operands = 2,
    .max_operands = 2,
    .run = cp,
};
