/* Decompresses an untrusted stream as it arrives: gzip, zstd or nothing.
 * As in Docker, its first bytes decide which, because media types are often wrong about it. */
#pragma once

#include "base/error.h"

/* Where the result goes, in buffers that the receiver lends. Both return a negative errno with
 * err filled to stop the decoder. Each buffer but the last is committed full. */
struct decoder_output {
    int (*claim)(void *userdata, void **ret_buffer, size_t *ret_size, struct error *err);
    int (*commit)(void *userdata, const void *buffer, size_t length, struct error *err);
    void *userdata;
};

struct decoder;

/* NULL without memory. */
struct decoder *decoder_new(struct decoder_output output);
void decoder_free(struct decoder *decoder);
DEFINE_CLEANUP(struct decoder *, decoder_free)
#define AUTO_DECODER CLEANUP(decoder_freep)

/* -EBADMSG for damaged or truncated data; -EFBIG if it asks for a window of over 128 MiB. */
MUST_USE int decoder_write(struct decoder *decoder, const void *data, size_t n, struct error *err);
MUST_USE int decoder_finish(struct decoder *decoder, struct error *err);

#define DECODER_MAGIC_BYTES 4
bool decoder_is_compressed(const uint8_t magic[DECODER_MAGIC_BYTES]);
