#include "runtime/image/source.h"

#include <inttypes.h>

#define INDEX_DEPTH_MAX 4

void document_done(struct document *document)
{
    buf_done(&document->text);
}

int document_add(void *userdata, const void *data, size_t n, struct error *err)
{
    struct document *document = userdata;

    if (n > MANIFEST_MAX_BYTES - document->text.len)
        return error_say(err, EFBIG, "the document is larger than the limit of 4 MiB");
    buf_add(&document->text, data, n);
    return document->text.failed ? error_oom(err) : 0;
}

int descriptor_check(const struct descriptor *descriptor, uint64_t size,
                     const struct digest *digest, struct error *err)
{
    if (size < descriptor->size)
        return error_say(err, EBADMSG, "truncated: got %" PRIu64 " of its %" PRIu64 " bytes", size,
                         descriptor->size);
    if (size > descriptor->size)
        return error_say(err, EBADMSG,
                         "size mismatch: it has more than the %" PRIu64 " bytes that were promised",
                         descriptor->size);
    return descriptor->digest.text[0] ? digest_expect(digest, &descriptor->digest, err) : 0;
}

int document_check(const struct document *document, const struct descriptor *descriptor,
                   struct digest *ret_digest, struct error *err)
{
    const struct buf *text = &document->text;

    if (digest_of(buf_str(text), text->len, &descriptor->digest, ret_digest, err) < 0)
        return error_code(err);
    return descriptor_check(descriptor, text->len, ret_digest, err);
}

static int follow(struct source *source, const struct document *document,
                  const struct descriptor *descriptor, int depth, struct source_image *image,
                  struct error *err)
{
    struct digest digest;

    if (document_check(document, descriptor, &digest, err) < 0)
        return error_wrap(err, "the manifest");
    if (manifest_parse(buf_str(&document->text), document->text.len, descriptor->media_type,
                       document->served_as, &image->manifest, err) < 0)
        return error_code(err);
    if (!image->manifest.is_index) {
        image->digest = digest;
        return 0;
    }

    if (depth == 0)
        image->index_digest = digest;
    if (depth == INDEX_DEPTH_MAX)
        return error_say(err, EFBIG, "indexes are nested more than %d deep", INDEX_DEPTH_MAX);

    AUTO_JSON cJSON *index = take_ptr(image->manifest.json);
    AUTO_DOCUMENT struct document next = { 0 };
    struct descriptor chosen = { 0 };
    if (index_choose(json_get(index, "manifests"), &chosen, err) < 0 ||
        source->read_manifest(source, &chosen, &next, err) < 0)
        return error_code(err);
    return follow(source, &next, &chosen, depth + 1, image, err);
}

int source_follow(struct source *source, const struct document *document,
                  const struct descriptor *descriptor, struct source_image *image,
                  struct error *err)
{
    return follow(source, document, descriptor, 0, image, err);
}
