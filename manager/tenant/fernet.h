/* Fernet tokens, which AgentArea stores its secrets in, and so do we: AES-128-CBC, then
 * HMAC-SHA256 over the version, a time, the IV and the ciphertext, all in base64url. A token is
 * untrusted until its MAC has been checked. Its age is not. */
#pragma once

#include "base/error.h"

enum {
    FERNET_KEY_TEXT_SIZE = 45
};

struct fernet_key {
    uint8_t signing[16];
    uint8_t encryption[16];
};

/* Returns -EINVAL unless the text is 32 bytes in base64. */
MUST_USE int fernet_key_parse(const char *text, struct fernet_key *ret_key);
void fernet_key_generate(char out[FERNET_KEY_TEXT_SIZE]);

MUST_USE int fernet_encrypt(const struct fernet_key *key, const char *text, char **ret_token,
                            struct error *err);

/* -EBADMSG for what is no token, -EKEYREJECTED for one that was altered or made with another key,
 * and -EILSEQ if the plaintext holds a NUL. Free the result with str_wipe. */
MUST_USE int fernet_decrypt(const struct fernet_key *key, const char *token, char **ret_text,
                            struct error *err);

/* Gives the text with each token of `from` that it holds, and each that those hold, made anew with
 * `to`. All else stays as it is. */
MUST_USE int fernet_reseal(const struct fernet_key *from, const struct fernet_key *to,
                           const char *text, char **ret_text, struct error *err);
