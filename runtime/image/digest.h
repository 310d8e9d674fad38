/* Content digests. Text becomes a struct digest only through digest_parse(), so one is always safe
 * to put in a URL or a path. */
#pragma once

#include "base/error.h"
#include "runtime/image/layers.h"

/* "sha256:" and 64 hex digits, or "sha512:" and 128; "" where there is none. */
struct digest {
    char text[sizeof "sha512:" + 128];
};

MUST_USE int digest_parse(const char *text, struct digest *ret, struct error *err);
bool digest_equal(const struct digest *a, const struct digest *b);
bool digest_same_algorithm(const struct digest *a, const struct digest *b);
const char *digest_hex(const struct digest *digest);

/* Hashes with the algorithm of `like`, or with SHA-256 if that is NULL or empty. */
MUST_USE int digest_of(const void *data, size_t n, const struct digest *like, struct digest *ret,
                       struct error *err);

/* -EBADMSG, naming both, if they differ. */
MUST_USE int digest_expect(const struct digest *got, const struct digest *want, struct error *err);

/* Derives a file name, in the form of a layer's, from any text. */
MUST_USE int digest_name(char ret[LAYER_NAME_LENGTH + 1], struct error *err, const char *fmt, ...)
    PRINTF(3, 4);

/* Start from { 0 }. Adding to a hasher that was never started does nothing. */
struct hasher {
    struct evp_md_ctx_st *context;
    bool failed;
};

MUST_USE int hasher_start(struct hasher *hasher, const struct digest *like, struct error *err);
void hasher_add(struct hasher *hasher, const void *data, size_t n);
MUST_USE int hasher_finish(struct hasher *hasher, struct digest *ret, struct error *err);
void hasher_done(struct hasher *hasher);
#define AUTO_HASHER CLEANUP(hasher_done)
