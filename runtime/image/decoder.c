#include "runtime/image/decoder.h"

#include <isa-l/igzip_lib.h>
#include <string.h>
#include <zstd.h>
#include <zstd_errors.h>

#define ZSTD_WINDOW_LOG_MAX 27

enum format {
    FORMAT_PLAIN,
    FORMAT_GZIP,
    FORMAT_ZSTD,
};

struct decoder {
    struct decoder_output output;
    uint8_t *buffer; /* claimed, or NULL */
    size_t size, used;

    uint8_t magic[DECODER_MAGIC_BYTES];
    size_t magic_length;
    enum format format;
    bool inside; /* of a gzip member or a zstd frame: the stream may not end here */

    ZSTD_DCtx *zstd;
    bool gzip_header_read;
    struct isal_gzip_header gzip_header;
    struct inflate_state gzip;
};

struct span {
    const uint8_t *data;
    size_t length;
};

struct decoder *decoder_new(struct decoder_output output)
{
    struct decoder *decoder = calloc(1, sizeof *decoder);

    if (decoder)
        decoder->output = output;
    return decoder;
}

void decoder_free(struct decoder *decoder)
{
    if (decoder)
        ZSTD_freeDCtx(decoder->zstd);
    free(decoder);
}

static enum format sniff(const uint8_t magic[DECODER_MAGIC_BYTES])
{
    bool skippable_frame = (magic[0] & 0xf0) == 0x50 && memcmp(magic + 1, "\x2a\x4d\x18", 3) == 0;

    if (memcmp(magic, "\x1f\x8b\x08", 3) == 0)
        return FORMAT_GZIP;
    return skippable_frame || memcmp(magic, "\x28\xb5\x2f\xfd", 4) == 0 ? FORMAT_ZSTD
                                                                        : FORMAT_PLAIN;
}

bool decoder_is_compressed(const uint8_t magic[DECODER_MAGIC_BYTES])
{
    return sniff(magic) != FORMAT_PLAIN;
}

static void consume(struct span *in, size_t n)
{
    in->data += n;
    in->length -= n;
}

static void step_plain(struct decoder *decoder, struct span *in)
{
    size_t n = MIN(in->length, decoder->size - decoder->used);

    memcpy(decoder->buffer + decoder->used, in->data, n);
    decoder->used += n;
    consume(in, n);
}

static int step_gzip(struct decoder *decoder, struct span *in, struct error *err)
{
    struct inflate_state *state = &decoder->gzip;
    uint32_t offered = (uint32_t)MIN(in->length, GIB);
    int r;

    /* Parallel compressors and eStargz write many members, one after another. */
    if (!decoder->inside) {
        if (in->length == 0)
            return 0;
        isal_inflate_init(state);
        state->crc_flag = ISAL_GZIP_NO_HDR_VER;
        decoder->gzip_header = (struct isal_gzip_header){ 0 };
        decoder->gzip_header_read = false;
        decoder->inside = true;
    }

    state->next_in = (uint8_t *)in->data;
    state->avail_in = offered;
    state->next_out = decoder->buffer + decoder->used;
    state->avail_out = (uint32_t)(decoder->size - decoder->used);

    /* isal_inflate() could read the header, but loses its place if the header comes in pieces. */
    if (!decoder->gzip_header_read) {
        r = isal_read_gzip_header(state, &decoder->gzip_header);
        decoder->gzip_header_read = r == ISAL_DECOMP_OK;
    } else {
        r = isal_inflate(state);
        decoder->inside = state->block_state != ISAL_BLOCK_FINISH;
    }
    if (r != ISAL_DECOMP_OK && r != ISAL_END_INPUT)
        return error_say(err, EBADMSG, "the gzip data is damaged");

    decoder->used = decoder->size - state->avail_out;
    consume(in, offered - state->avail_in);
    return 0;
}

static int step_zstd(struct decoder *decoder, struct span *in, struct error *err)
{
    ZSTD_outBuffer output = { decoder->buffer, decoder->size, decoder->used };
    ZSTD_inBuffer input = { in->data, in->length, 0 };

    if (!decoder->inside && in->length == 0)
        return 0;
    if (!decoder->zstd) {
        decoder->zstd = ZSTD_createDCtx();
        if (!decoder->zstd || ZSTD_isError(ZSTD_DCtx_setParameter(
                                  decoder->zstd, ZSTD_d_windowLogMax, ZSTD_WINDOW_LOG_MAX)))
            return error_oom(err);
    }

    size_t r = ZSTD_decompressStream(decoder->zstd, &output, &input);
    if (ZSTD_getErrorCode(r) == ZSTD_error_frameParameter_windowTooLarge)
        return error_say(err, EFBIG,
                         "the zstd data needs a window larger than the limit of 128 MiB; compress "
                         "it without --long");
    if (ZSTD_isError(r))
        return error_say(err, EBADMSG, "the zstd data is damaged (%s)", ZSTD_getErrorName(r));

    decoder->inside = r != 0;
    decoder->used = output.pos;
    consume(in, input.pos);
    return 0;
}

static int flush(struct decoder *decoder, struct error *err)
{
    size_t length = decoder->used;

    decoder->used = 0;
    return decoder->output.commit(decoder->output.userdata, take_ptr(decoder->buffer), length, err);
}

static int decode(struct decoder *decoder, struct span in, struct error *err)
{
    bool full;

    /* A full buffer may mean that the library holds more, even with no input left. */
    do {
        if (!decoder->buffer) {
            void *buffer = NULL;

            if (decoder->output.claim(decoder->output.userdata, &buffer, &decoder->size, err) < 0)
                return error_code(err);
            decoder->buffer = buffer;
        }

        if (decoder->format == FORMAT_PLAIN)
            step_plain(decoder, &in);
        else if ((decoder->format == FORMAT_GZIP ? step_gzip : step_zstd)(decoder, &in, err) < 0)
            return error_code(err);

        full = decoder->used == decoder->size;
        if (full && flush(decoder, err) < 0)
            return error_code(err);
    } while (in.length > 0 || full);
    return 0;
}

int decoder_write(struct decoder *decoder, const void *data, size_t n, struct error *err)
{
    struct span in = { data, n };

    if (decoder->magic_length < sizeof decoder->magic) {
        size_t more = MIN(n, sizeof decoder->magic - decoder->magic_length);

        memcpy(decoder->magic + decoder->magic_length, data, more);
        decoder->magic_length += more;
        consume(&in, more);
        if (decoder->magic_length < sizeof decoder->magic)
            return 0;
        decoder->format = sniff(decoder->magic);
        if (decode(decoder, (struct span){ decoder->magic, sizeof decoder->magic }, err) < 0)
            return error_code(err);
    }
    return decode(decoder, in, err);
}

int decoder_finish(struct decoder *decoder, struct error *err)
{
    bool stub = decoder->magic_length > 0 && decoder->magic_length < sizeof decoder->magic;

    if (stub || decoder->inside)
        return error_say(err, EBADMSG, "the compressed data is truncated");
    return decoder->used > 0 ? flush(decoder, err) : 0;
}
