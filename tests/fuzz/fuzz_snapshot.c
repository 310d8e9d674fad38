/* The rows of a workspace's backup, restored into a real database beside another workspace. Whoever
 * wrote the file has its key, so the input is sealed here:
 *
 *     ROWS \0 TEXT \0 TEXT ...     in the rows, @0 stands for the first text sealed, and so on
 *
 * The neighbour must be untouched, and the manager must start again on what was stored. */
#include "tests/fuzz/workers/world.h"

#include "base/file.h"
#include "manager/audit/audit.h"
#include "manager/core/store.h"
#include "manager/image/image.h"
#include "manager/instance/index.h"
#include "manager/lifecycle/events.h"
#include "manager/lifecycle/exec.h"
#include "manager/lifecycle/instances.h"
#include "manager/package/package.h"
#include "manager/peers/fronts.h"
#include "manager/routes/snapshot.h"
#include "manager/tenant/people.h"
#include "manager/tenant/secrets_internal.h"
#include "manager/tenant/token_internal.h"

#define KEY "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA="
#define TEXTS_MAX 10

#define THEIR_KEY "000000000000000000000000"
#define THEIR_TOKEN "000000000000"
#define THEIR_HASH "0000000000000000000000000000000000000000000000000000000000000000"

static const char neighbour[] =
    "{\"workspaces\":[[\"{}\",1]],"
    "\"instances\":[[\"theirs\",\"" THEIR_KEY "\",\"{\\\"sealed_spec\\\":\\\"@0\\\"}\"]],"
    "\"secrets\":[[\"KEY\",\"@0\",1]],"
    "\"tokens\":[[\"" THEIR_TOKEN "\",\"" THEIR_HASH
    "\",\"n\",\"call\",\"[]\",1,null,null,null,0,0]],"
    "\"tool_pins\":[[\"theirs\",\"a\",\"{}\",null]]}"
    "\0{\"type\":\"command\",\"command\":\"/none\"}";

static int open_store(struct manager *manager, struct error *err)
{
    const struct store_config config = { manager->settings.state_dir, .temporary = true };

    return store_open(manager->base, &config, &manager->store, err);
}

static void close_store(struct manager *manager)
{
    store_close(take_ptr(manager->store));
}

static const struct {
    int (*start)(struct manager *manager, struct error *err);
    void (*stop)(struct manager *manager);
} modules[] = {
    { open_store, close_store },       { metrics_start, metrics_stop },
    { launcher_start, launcher_stop }, { holders_start, holders_stop },
    { fronts_start, fronts_stop },     { workspace_start, workspace_stop },
    { people_start, people_stop },     { token_start, token_stop },
    { secrets_start, secrets_stop },   { events_start, events_stop },
    { audit_start, audit_stop },       { image_start, image_stop },
    { package_start, package_stop },   { workers_start, workers_stop },
    { exec_start, exec_stop },         { instance_start, instance_stop },
};

static struct manager template, manager;

/* The loop never runs, so the launcher starts no worker. */
void world_start_worker(UNUSED int fd)
{
    abort();
}

void world_stop_worker(void)
{
}

static void start(void)
{
    struct error err;

    manager = template;
    manager.base = rig_base;
    for (size_t i = 0; i < ARRAY_LEN(modules); i++)
        REQUIRE(modules[i].start(&manager, &err) == 0);
}

static void stop(void)
{
    manager.exiting = manager.leaving = true;
    for (size_t i = ARRAY_LEN(modules); i-- > 0;) {
        store_flush(manager.store);
        modules[i].stop(&manager);
    }
}

static void add_sealed(struct buf *out, const char *text)
{
    AUTO_FREE char *sealed = NULL;
    struct fernet_key key;
    struct error err;

    REQUIRE(fernet_key_parse(KEY, &key) == 0 && fernet_encrypt(&key, text, &sealed, &err) == 0);
    buf_add_str(out, sealed);
}

/* A NUL follows the input's last byte. */
static void add_envelope(struct buf *out, const char *id, const char *input, size_t size)
{
    const char *texts[TEXTS_MAX] = { 0 }, *text = input;
    AUTO_BUF struct buf rows = { 0 };

    for (size_t i = 0; i < TEXTS_MAX && (text += strlen(text)) < input + size; i++)
        texts[i] = ++text;
    for (const char *at = input; *at; at++)
        if (*at == '@' && at[1] >= '0' && at[1] <= '9')
            add_sealed(&rows, texts[*++at - '0'] ?: "");
        else
            buf_add_char(&rows, *at);
    buf_addf(out, "{\"version\":2,\"workspace_id\":\"%s\",\"key\":\"" KEY "\",\"sealed\":\"", id);
    add_sealed(out, buf_str(&rows));
    buf_add_str(out, "\"}");
}

/* As routes/backup.c does, but for the files. */
static int restore(const char *id, const char *input, size_t size)
{
    AUTO_BUF struct buf text = { 0 };
    AUTO_JSON cJSON *rows = NULL;
    struct workspace *workspace;
    struct error err;

    add_envelope(&text, id, input, size);
    if (snapshot_open(&manager, id, NULL, text.data, text.len, &rows, &err) < 0 ||
        snapshot_check_fits(&manager, rows, &err) < 0)
        return error_code(&err);

    struct store_batch *batch = store_batch_new();
    REQUIRE(workspace_acquire(&manager, id, &workspace, &err) == 0);
    workspace_save(workspace, batch);
    REQUIRE(store_commit_wait(manager.store, batch, &err) == 0);
    int r = snapshot_install(workspace, rows, &err);
    workspace_release(workspace);
    return r;
}

static int add_row(const struct store_row *row, void *out, UNUSED struct error *err)
{
    buf_addf(out, "%s\n", store_row_text(row, 0));
    return 0;
}

static void read_others(struct buf *out)
{
    struct error err;

    REQUIRE(
        store_read(manager.store,
                   "SELECT json_array(id, grants) FROM workspaces WHERE id != 'restored'"
                   " UNION ALL SELECT id FROM instances WHERE workspace != 'restored'"
                   " UNION ALL SELECT sealed FROM secrets WHERE workspace != 'restored'"
                   " UNION ALL SELECT hash FROM tokens WHERE workspace IS NOT 'restored'"
                   " UNION ALL SELECT json_array(tool, approved, pending) FROM tool_pins WHERE"
                   " instance_id NOT IN (SELECT id FROM instances WHERE workspace = 'restored')",
                   add_row, out, &err) == 0);
}

static void check_neighbour(const struct buf *before)
{
    const struct instance *instance = instance_find(&manager, "theirs");
    const struct token *token = token_find(&manager, THEIR_TOKEN);
    AUTO_BUF struct buf after = { 0 };

    read_others(&after);
    REQUIRE(streq(buf_str(before), buf_str(&after)));
    REQUIRE(instance && streq(instance->workspace->id, "neighbour"));
    REQUIRE(instance_find_key(&manager, THEIR_KEY) == instance);
    REQUIRE(token && streq(token->principal.workspace, "neighbour"));
    REQUIRE(map_get(&manager.tokens->by_hash, THEIR_HASH) == token);
    REQUIRE(manager.tokens->by_hash.len == manager.tokens->by_id.len);
}

static void make_state(void)
{
    struct settings *settings = &template.settings;
    char dir[] = "/dev/shm/fuzz-snapshot-XXXXXX";
    struct error err;

    REQUIRE(mkdtemp(dir) && setenv("BULKHEAD_STATE_DIR", dir, 1) == 0);
    REQUIRE(unsetenv("BULKHEAD_DATA_DIR") == 0 && settings_load(settings, &err) == 0);
    REQUIRE(str_set(&settings->public_url, "http://h") == 0);
    free(take_ptr(settings->redis_url));
    settings->temporary_state = true;
    settings->max_instances = 0; /* so nothing is pulled or installed */
    template.state_fd = open(dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static void remove_state(void)
{
    AUTO_CLOSE int parent_fd = open("/dev/shm", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct error err;

    REQUIRE(tree_remove(parent_fd, strrchr(template.settings.state_dir, '/') + 1, &err) == 0);
    fd_close(&template.state_fd);
    settings_done(&template.settings);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    AUTO_BUF struct buf input = { 0 };
    AUTO_BUF struct buf others = { 0 };
    AUTO_JSON cJSON *rows = NULL;
    struct error err;

    buf_add(&input, data, size);
    rig_begin(data, size);
    make_state();
    start();
    REQUIRE(restore("neighbour", neighbour, sizeof neighbour - 1) == 0);
    read_others(&others);

    /* As an envelope, which the fuzzer cannot sign. */
    REQUIRE(snapshot_open(&manager, "restored", NULL, buf_str(&input), size, &rows, &err) < 0);
    restore("restored", buf_str(&input), size);
    check_neighbour(&others);
    stop();
    start();
    check_neighbour(&others);
    stop();
    remove_state();
    rig_end();
    return 0;
}
