#include "manager/tenant/fernet.h"

#include "base/base64.h"
#include "base/buf.h"
#include "base/clock.h"
#include "base/random.h"
#include "base/str.h"

#include <endian.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

enum {
    VERSION = 0x80,
    TIME_OFFSET = 1,
    IV_OFFSET = 9,
    BLOCK_BYTES = 16,
    HEADER_BYTES = IV_OFFSET + BLOCK_BYTES,
    MAC_BYTES = 32,
    TEXT_MAX_BYTES = 256 << 20, /* OpenSSL counts in an int */
};

DEFINE_CLEANUP(EVP_CIPHER_CTX *, EVP_CIPHER_CTX_free)

static void encode(const uint8_t *data, size_t n, char *out)
{
    base64_encode(data, n, out);
    for (char *at = out; (at = strpbrk(at, "+/"));)
        *at = *at == '+' ? '-' : '_';
}

static int decode(const char *text, struct buf *out)
{
    size_t len = strlen(text);

    return len / 2 > TEXT_MAX_BYTES ? -EINVAL : base64_decode(text, len, BASE64_LOOSE, out);
}

int fernet_key_parse(const char *text, struct fernet_key *ret_key)
{
    CLEANUP(buf_wipe) struct buf bytes = { 0 };

    if (decode(text, &bytes) < 0 || bytes.len != sizeof(*ret_key))
        return -EINVAL;
    memcpy(ret_key, bytes.data, sizeof(*ret_key));
    return 0;
}

void fernet_key_generate(char out[FERNET_KEY_TEXT_SIZE])
{
    uint8_t bytes[sizeof(struct fernet_key)];

    random_bytes(bytes, sizeof(bytes));
    encode(bytes, sizeof(bytes), out);
    explicit_bzero(bytes, sizeof(bytes));
}

static bool sign(const struct fernet_key *key, const uint8_t *data, size_t n,
                 uint8_t mac[MAC_BYTES])
{
    return HMAC(EVP_sha256(), key->signing, sizeof(key->signing), data, n, mac, NULL) != NULL;
}

/* `out` has room for one block more than `in`. Returns the length, or -1. */
static int run_cipher(const struct fernet_key *key, const uint8_t *iv, bool encrypt,
                      const uint8_t *in, size_t n, uint8_t *out)
{
    CLEANUP(EVP_CIPHER_CTX_freep) EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    int body = 0, tail = 0;

    if (!cipher ||
        !EVP_CipherInit_ex(cipher, EVP_aes_128_cbc(), NULL, key->encryption, iv, encrypt) ||
        !EVP_CipherUpdate(cipher, out, &body, in, (int)n) ||
        !EVP_CipherFinal_ex(cipher, out + body, &tail))
        return -1;
    return body + tail;
}

int fernet_encrypt(const struct fernet_key *key, const char *text, char **ret_token,
                   struct error *err)
{
    size_t len = strlen(text);
    if (len > TEXT_MAX_BYTES)
        return error_say(err, E2BIG, "too long to encrypt");

    size_t room = HEADER_BYTES + len + BLOCK_BYTES + MAC_BYTES;
    AUTO_FREE uint8_t *bytes = malloc(room);
    AUTO_FREE char *token = malloc((room + 2) / 3 * 4 + 1);
    if (!bytes || !token)
        return error_oom(err);

    uint64_t now = htobe64(clock_wall_ms() / 1000);
    bytes[0] = VERSION;
    memcpy(bytes + TIME_OFFSET, &now, sizeof(now));
    random_bytes(bytes + IV_OFFSET, BLOCK_BYTES);
    int n =
        run_cipher(key, bytes + IV_OFFSET, true, (const uint8_t *)text, len, bytes + HEADER_BYTES);
    if (n < 0 || !sign(key, bytes, HEADER_BYTES + n, bytes + HEADER_BYTES + n))
        return error_say(err, EIO, "OpenSSL could not encrypt with AES-128-CBC and HMAC-SHA256");

    encode(bytes, HEADER_BYTES + n + MAC_BYTES, token);
    *ret_token = take_ptr(token);
    return 0;
}

int fernet_decrypt(const struct fernet_key *key, const char *token, char **ret_text,
                   struct error *err)
{
    AUTO_BUF struct buf raw = { 0 };
    int r = decode(token, &raw);
    if (r == -ENOMEM)
        return error_oom(err);
    const uint8_t *bytes = (const uint8_t *)raw.data;
    if (r < 0 || raw.len < HEADER_BYTES + BLOCK_BYTES + MAC_BYTES || bytes[0] != VERSION)
        return error_say(err, EBADMSG, "it is not a Fernet token");

    uint8_t mac[MAC_BYTES];
    size_t signed_len = raw.len - MAC_BYTES;
    if (!sign(key, bytes, signed_len, mac))
        return error_say(err, EIO, "OpenSSL could not compute an HMAC-SHA256");
    if (CRYPTO_memcmp(mac, bytes + signed_len, MAC_BYTES) != 0)
        return error_say(err, EKEYREJECTED, "it was encrypted with another key, or altered");

    AUTO_FREE char *text = malloc(signed_len);
    if (!text)
        return error_oom(err);
    int n = run_cipher(key, bytes + IV_OFFSET, false, bytes + HEADER_BYTES,
                       signed_len - HEADER_BYTES, (uint8_t *)text);
    if (n < 0 || memchr(text, '\0', n)) {
        explicit_bzero(text, signed_len);
        return n < 0 ? error_say(err, EBADMSG, "its ciphertext is malformed")
                     : error_say(err, EILSEQ, "its value holds a NUL byte");
    }
    text[n] = '\0';
    *ret_text = take_ptr(text);
    return 0;
}

#define TOKEN_START "gAAAAA" /* the version, and a time of 36 bits at most */
#define TOKEN_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_="

/* NOLINTNEXTLINE(misc-no-recursion): only the key's owner can nest tokens */
int fernet_reseal(const struct fernet_key *from, const struct fernet_key *to, const char *text,
                  char **ret_text, struct error *err)
{
    CLEANUP(buf_wipe) struct buf out = { 0 };

    for (const char *start; (start = strstr(text, TOKEN_START));) {
        const size_t len = strspn(start, TOKEN_CHARACTERS);
        AUTO_FREE char *token = strndup(start, len), *made = NULL;
        AUTO_WIPE char *opened = NULL, *inner = NULL;
        int r = token ? fernet_decrypt(from, token, &opened, err) : error_oom(err);

        if (r == -ENOMEM || (r == 0 && (fernet_reseal(from, to, opened, &inner, err) < 0 ||
                                        fernet_encrypt(to, inner, &made, err) < 0)))
            return error_code(err);
        buf_add(&out, text, (size_t)(start - text));
        buf_add_str(&out, made ?: token);
        text = start + len;
    }
    buf_add_str(&out, text);
    return (*ret_text = buf_take(&out)) ? 0 : error_oom(err);
}
