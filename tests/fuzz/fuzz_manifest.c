/* Indexes, manifests and configurations: whatever is accepted is within bounds and well named. */
#include "runtime/image/manifest.h"
#include "tests/fuzz/fuzz.h"

static void check_digest(const struct digest *digest)
{
    struct digest again;
    struct error err;

    REQUIRE(digest_parse(digest->text, &again, &err) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    AUTO_MANIFEST struct manifest manifest = { 0 };
    AUTO_IMAGE_CONFIG struct image_config config = { 0 };
    const char *text = size ? (const char *)data : "";
    struct descriptor chosen;
    struct error err;

    if (image_config_parse(text, size, 1, &config, &err) == 0)
        check_digest(&config.diff_ids[0]);
    if (manifest_parse(text, size, NULL, NULL, &manifest, &err) < 0)
        return 0;

    if (manifest.is_index && index_choose(json_get(manifest.json, "manifests"), &chosen, &err) == 0)
        check_digest(&chosen.digest);
    REQUIRE(manifest.is_index == (manifest.layer_count == 0) && manifest.layer_count <= LAYERS_MAX);
    for (size_t i = 0; i < manifest.layer_count; i++)
        check_digest(&manifest.layers[i].digest);
    return 0;
}
