#include "runtime/image/digest.h"

#include "base/buf.h"
#include "base/str.h"

#include <openssl/evp.h>
#include <openssl/sha.h>
#include <stdio.h>

#define PREFIX_LENGTH (sizeof "sha256:" - 1)

static bool has_form(const char *text, const char *prefix, size_t digits)
{
    const char *hex = str_after(text, prefix);

    return hex && strspn(hex, "0123456789abcdef") == digits && hex[digits] == '\0';
}

int digest_parse(const char *text, struct digest *ret, struct error *err)
{
    if (!text)
        return error_say(err, EINVAL, "a digest is missing");
    if (!has_form(text, "sha256:", 64) && !has_form(text, "sha512:", 128))
        return error_say(err, EINVAL,
                         "\"%.160s\" is not a digest: expected sha256: and 64 lower-case hex "
                         "digits, or sha512: and 128",
                         text);
    str_copy(ret->text, sizeof ret->text, text);
    return 0;
}

bool digest_equal(const struct digest *a, const struct digest *b)
{
    return streq(a->text, b->text);
}

bool digest_same_algorithm(const struct digest *a, const struct digest *b)
{
    return strncmp(a->text, b->text, PREFIX_LENGTH) == 0;
}

const char *digest_hex(const struct digest *digest)
{
    return digest->text[0] ? digest->text + PREFIX_LENGTH : "";
}

int digest_of(const void *data, size_t n, const struct digest *like, struct digest *ret,
              struct error *err)
{
    AUTO_HASHER struct hasher hasher = { 0 };

    if (hasher_start(&hasher, like, err) < 0)
        return error_code(err);
    hasher_add(&hasher, data, n);
    return hasher_finish(&hasher, ret, err);
}

int digest_expect(const struct digest *got, const struct digest *want, struct error *err)
{
    if (digest_equal(got, want))
        return 0;
    return error_say(err, EBADMSG, "digest mismatch: expected %s, but the content is %s",
                     want->text, got->text);
}

int digest_name(char ret[LAYER_NAME_LENGTH + 1], struct error *err, const char *fmt, ...)
{
    AUTO_BUF struct buf text = { 0 };
    unsigned char hash[SHA256_DIGEST_LENGTH];
    va_list ap;

    va_start(ap, fmt);
    buf_vaddf(&text, fmt, ap);
    va_end(ap);
    if (text.failed || !SHA256((const unsigned char *)buf_str(&text), text.len, hash))
        return error_oom(err);

    /* Five bits of each byte make 120 in all. */
    for (size_t i = 0; i < LAYER_NAME_LENGTH; i++)
        ret[i] = LAYER_NAME_ALPHABET[hash[i] % 32];
    ret[LAYER_NAME_LENGTH] = '\0';
    return 0;
}

int hasher_start(struct hasher *hasher, const struct digest *like, struct error *err)
{
    const EVP_MD *type = like && str_after(like->text, "sha512:") ? EVP_sha512() : EVP_sha256();

    hasher->context = EVP_MD_CTX_new();
    if (!hasher->context || !EVP_DigestInit_ex(hasher->context, type, NULL))
        return error_say(err, EIO, "OpenSSL cannot start a hash");
    return 0;
}

void hasher_add(struct hasher *hasher, const void *data, size_t n)
{
    if (hasher->context && !EVP_DigestUpdate(hasher->context, data, n))
        hasher->failed = true;
}

int hasher_finish(struct hasher *hasher, struct digest *ret, struct error *err)
{
    unsigned char hash[EVP_MAX_MD_SIZE];
    unsigned size = 0;

    if (hasher->failed || !EVP_DigestFinal_ex(hasher->context, hash, &size))
        return error_say(err, EIO, "OpenSSL cannot finish a hash");
    str_copy(ret->text, sizeof ret->text, size == SHA512_DIGEST_LENGTH ? "sha512:" : "sha256:");
    hex_encode(hash, size, ret->text + PREFIX_LENGTH);
    return 0;
}

void hasher_done(struct hasher *hasher)
{
    EVP_MD_CTX_free(take_ptr(hasher->context));
}
