/* Image references, read as Docker reads them: [HOST[:PORT]/]PATH[:TAG][@DIGEST].
 * The text is a tenant's. Every field of a parsed reference is safe in a URL. Pure. */
#pragma once

#include "base/strv.h"
#include "runtime/image/digest.h"

#define REFERENCE_DEFAULT_REGISTRY "docker.io"
#define REFERENCE_NAME_MAX 255
#define REFERENCE_TAG_MAX 128
#define REFERENCE_TEXT_SIZE 800

struct reference {
    char registry[REFERENCE_NAME_MAX + 1];   /* lower case, with its port */
    char repository[REFERENCE_NAME_MAX + 1]; /* "library/node" */
    char tag[REFERENCE_TAG_MAX + 1];         /* "" if there is a digest, which outranks a tag */
    struct digest digest;
};

MUST_USE int reference_parse(const char *text, struct reference *ret, struct error *err);

/* The full form, "docker.io/library/node:22". Returns out. */
const char *reference_format(const struct reference *reference, char out[REFERENCE_TEXT_SIZE]);

bool reference_same_repository(const struct reference *a, const struct reference *b);
bool reference_equal(const struct reference *a, const struct reference *b);

/* Whether a pattern of the form HOST[:PORT][/PATH] covers the reference, by whole components.
 * As in Docker's credential files, it may be a URL. Returns 0 if not, and otherwise a number that
 * grows with the length of PATH. */
size_t reference_match(const struct reference *reference, const char *pattern);

bool reference_listed(const struct reference *reference, const struct strv *patterns);
