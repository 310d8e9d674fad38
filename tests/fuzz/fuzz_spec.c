/* A spec, as a tenant sends it. What is accepted must be safe to use, and must be accepted again
 * when it is read back from the database. */
#include "tests/fuzz/fuzz.h"

#include "base/str.h"
#include "manager/instance/spec.h"

static void check_mounts(const struct spec_mounts *list)
{
    for (size_t i = 0; i < list->len; i++) {
        const char *target = list->items[i].target;

        REQUIRE(list->items[i].source && target[0] == '/');
        REQUIRE(!strstr(target, "/../") && !str_ends_with(target, "/.."));
    }
}

static void check_round_trip(const struct spec *spec)
{
    CLEANUP(spec_done) struct spec again = { 0 };
    CLEANUP(faults_done) struct faults faults = { 0 };
    AUTO_JSON cJSON *stored = NULL;
    struct error err;

    REQUIRE(json_parse(spec->text, strlen(spec->text), JSON_DEFAULT_DEPTH, &stored, &err) == 0);
    spec_parse(stored, &again, &faults);
    REQUIRE(!faults.invalid);
    REQUIRE(again.type == spec->type && again.transport == spec->transport);
    REQUIRE(again.port == spec->port && again.memory_bytes == spec->memory_bytes);
    REQUIRE(strv_equal(&again.args, &spec->args) && streq(again.egress, spec->egress));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    CLEANUP(spec_done) struct spec spec = { 0 };
    CLEANUP(faults_done) struct faults faults = { 0 };
    AUTO_JSON cJSON *json = NULL;
    struct error err;

    if (json_parse((const char *)data, size, JSON_DEFAULT_DEPTH, &json, &err) < 0)
        return 0;
    spec_parse(json, &spec, &faults);
    REQUIRE(faults.invalid == (faults.errors.len > 0));
    if (faults.invalid)
        return 0;

    REQUIRE(spec.type != SPEC_DOCKER || spec.image);
    REQUIRE(spec.type != SPEC_COMMAND || spec.entrypoint.len == 1);
    REQUIRE(!spec_needs_sandbox(&spec) || spec.transport == SPEC_TRANSPORT_STDIO || spec.port);
    check_mounts(&spec.mounts);
    check_mounts(&spec.volumes);
    check_round_trip(&spec);

    AUTO_JSON cJSON *shown = spec_to_public_json(&spec);
    REQUIRE(shown);
    return 0;
}
