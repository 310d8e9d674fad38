#include "runtime/image/record.h"

#include "base/file.h"
#include "base/str.h"

#define RECORD_FILE "image.json"
#define RECORD_MAX_BYTES (64 * KIB)
#define RUN_FILE "run.json"
#define RUN_MAX_BYTES (2 * MIB)

void image_record_free(struct image_record *record)
{
    if (!record)
        return;
    free(record->workspace);
    free(record->layers);
    cJSON_Delete(record->run);
    free(record);
}

int image_record_identify(struct image_record *record, struct error *err)
{
    char reference[REFERENCE_TEXT_SIZE];

    return digest_name(record->id, err, "%s %s %s", reference_format(&record->reference, reference),
                       record->digest.text, record->workspace ?: "");
}

uint64_t image_record_bytes(const struct image_record *record)
{
    uint64_t bytes = 0;

    for (size_t i = 0; i < record->layer_count; i++)
        bytes += record->layers[i].bytes;
    return bytes;
}

static int get_optional_digest(const cJSON *json, const char *key, struct digest *ret,
                               struct error *err)
{
    const char *text = json_get_str(json, key);

    return str_empty(text) ? 0 : digest_parse(text, ret, err);
}

static int layers_from_json(const cJSON *array, struct image_record *record, struct error *err)
{
    size_t count = (size_t)cJSON_GetArraySize(array);
    const cJSON *item;

    if (count > LAYERS_MAX || record->first_visible >= count)
        return error_say(err, EBADMSG, "wrong number of layers");
    record->layers = calloc(count, sizeof *record->layers);
    if (!record->layers)
        return error_oom(err);

    cJSON_ArrayForEach(item, array) {
        struct record_layer *layer = &record->layers[record->layer_count++];
        const char *name = json_get_str(item, "name");

        if (!name || !layer_name_is_valid(name))
            return error_say(err, EBADMSG, "malformed layer name");
        str_copy(layer->name, sizeof layer->name, name);
        layer->bytes = json_get_u64(item, "bytes", 0);
        layer->entries = json_get_u64(item, "entries", 0);
        if (get_optional_digest(item, "blob", &layer->blob, err) < 0)
            return error_code(err);
    }
    return 0;
}

static int from_json(const cJSON *json, struct image_record *record, struct error *err)
{
    if (json_get_u64(json, "version", 0) > RECORD_VERSION)
        return error_say(err, EPROTONOSUPPORT,
                         "it was written by a newer version of Bulkhead; upgrade, or use another "
                         "BULKHEAD_DATA_DIR");

    record->imported = json_get_bool(json, "imported");
    record->replaced = json_get_bool(json, "replaced");
    record->stored_ms = json_get_u64(json, "stored_ms", 0);
    record->first_visible = json_get_u64(json, "first_visible", 0);
    str_copy(record->boot_id, sizeof record->boot_id, json_get_str(json, "boot_id") ?: "");
    if (str_set(&record->workspace, json_get_str(json, "workspace")) < 0)
        return error_oom(err);

    if (reference_parse(json_get_str(json, "reference"), &record->reference, err) < 0 ||
        digest_parse(json_get_str(json, "digest"), &record->digest, err) < 0 ||
        get_optional_digest(json, "index_digest", &record->index_digest, err) < 0 ||
        layers_from_json(json_get(json, "layers"), record, err) < 0)
        return error_code(err);
    return image_record_identify(record, err);
}

static int read_json(int dir_fd, const char *name, const char *file, size_t max_bytes, cJSON **ret,
                     struct error *err)
{
    AUTO_FREE char *path = str_format("%s/%s", name, file);
    AUTO_FREE char *text = NULL;

    if (!path)
        return error_oom(err);
    AUTO_CLOSE int fd =
        fd_open(dir_fd, path, O_RDONLY | O_NONBLOCK, 0, RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS);
    if (fd < 0)
        return error_set(err, fd, "open %s", file);
    ssize_t length = fd_read_text(fd, max_bytes, &text, err);
    return length < 0 ? error_code(err)
                      : json_parse(text, (size_t)length, JSON_DEFAULT_DEPTH, ret, err);
}

static int read_failed(const char *name, struct error *err)
{
    if (err->code == EINVAL)
        err->code = EBADMSG;
    return error_wrap(err, "the image record %s", name);
}

int image_record_read(int dir_fd, const char *name, struct image_record **ret, struct error *err)
{
    AUTO_RECORD struct image_record *record = calloc(1, sizeof *record);
    AUTO_JSON cJSON *json = NULL;

    if (!record)
        return error_oom(err);
    if (read_json(dir_fd, name, RECORD_FILE, RECORD_MAX_BYTES, &json, err) < 0 ||
        from_json(json, record, err) < 0)
        return read_failed(name, err);
    *ret = take_ptr(record);
    return 0;
}

int image_record_read_run(int dir_fd, const char *name, struct image_record *record,
                          struct error *err)
{
    if (read_json(dir_fd, name, RUN_FILE, RUN_MAX_BYTES, &record->run, err) < 0)
        return read_failed(name, err);
    return 0;
}

static cJSON *to_json(const struct image_record *record)
{
    AUTO_JSON cJSON *json = cJSON_CreateObject();
    char reference[REFERENCE_TEXT_SIZE];

    bool ok = json_add_u64(json, "version", RECORD_VERSION) &&
              json_add_str(json, "reference", reference_format(&record->reference, reference)) &&
              json_add_str(json, "workspace", record->workspace) &&
              json_add_str(json, "digest", record->digest.text) &&
              json_add_str(json, "index_digest", record->index_digest.text) &&
              json_add_bool(json, "imported", record->imported) &&
              json_add_bool(json, "replaced", record->replaced) &&
              json_add_u64(json, "stored_ms", record->stored_ms) &&
              json_add_str(json, "boot_id", record->boot_id) &&
              json_add_u64(json, "first_visible", record->first_visible) &&
              json_add(json, "layers", cJSON_CreateArray());

    for (size_t i = 0; ok && i < record->layer_count; i++) {
        const struct record_layer *layer = &record->layers[i];
        cJSON *item = cJSON_CreateObject();

        ok = json_add(json_get(json, "layers"), NULL, item) &&
             json_add_str(item, "name", layer->name) &&
             json_add_str(item, "blob", layer->blob.text) &&
             json_add_u64(item, "bytes", layer->bytes) &&
             json_add_u64(item, "entries", layer->entries);
    }
    return ok ? take_ptr(json) : NULL;
}

static char *to_text(const struct image_record *record)
{
    AUTO_JSON cJSON *json = to_json(record);

    return json ? cJSON_PrintUnformatted(json) : NULL;
}

static int create_file(int dir_fd, const char *name, const char *text)
{
    AUTO_CLOSE int fd = fd_open(dir_fd, name, O_WRONLY | O_CREAT | O_EXCL, 0600, 0);

    return fd < 0 ? fd : fd_write_all(fd, text, strlen(text));
}

int image_record_create(const struct image_record *record, int dir_fd, struct error *err)
{
    AUTO_FREE char *text = to_text(record);
    AUTO_FREE char *run = cJSON_PrintUnformatted(record->run);

    if (!text || !run)
        return error_oom(err);
    if (strlen(run) > RUN_MAX_BYTES)
        return error_say(err, EFBIG, "the image's command and environment exceed 2 MiB");
    int r = create_file(dir_fd, RECORD_FILE, text) ?: create_file(dir_fd, RUN_FILE, run);
    return r < 0 ? error_set(err, r, "write the image record") : 0;
}

int image_record_update(const struct image_record *record, int dir_fd, struct error *err)
{
    AUTO_FREE char *text = to_text(record);

    return text ? file_replace(dir_fd, RECORD_FILE, text, strlen(text), 0600, err) : error_oom(err);
}
