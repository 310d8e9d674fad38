#include "runtime/image/reference.h"

#include "base/str.h"

#include <stdio.h>

#define DIGITS "0123456789"
#define LOWER "abcdefghijklmnopqrstuvwxyz"
#define UPPER "ABCDEFGHIJKLMNOPQRSTUVWXYZ"

static bool is_docker_hub(const char *host)
{
    return streq(host, "index.docker.io") || streq(host, "registry-1.docker.io") ||
           streq(host, REFERENCE_DEFAULT_REGISTRY);
}

static void lower_case(char *s)
{
    for (; *s; s++)
        if (*s >= 'A' && *s <= 'Z')
            *s += 'a' - 'A';
}

static bool port_is_valid(const char *s)
{
    size_t n = strspn(s, DIGITS);

    return n > 0 && n <= 5 && s[n] == '\0' && s[0] != '0' && strtol(s, NULL, 10) <= 65535;
}

static bool registry_is_valid(const char *s)
{
    if (*s == '[') {
        size_t n = strspn(s + 1, DIGITS "abcdef:");
        if (n < 2 || s[n + 1] != ']')
            return false;
        s += n + 2;
    } else {
        for (;; s++) {
            size_t n = strspn(s, LOWER DIGITS "-");
            if (n == 0 || s[0] == '-' || s[n - 1] == '-')
                return false;
            s += n;
            if (*s != '.')
                break;
        }
    }
    return *s == '\0' || (*s == ':' && port_is_valid(s + 1));
}

/* Runs of letters and digits, joined by one of "/", ".", "_", "__" or any number of "-". */
static bool repository_is_valid(const char *s)
{
    for (;;) {
        size_t n = strspn(s, LOWER DIGITS);
        if (n == 0)
            return false;
        s += n;
        if (*s == '\0')
            return true;
        if (*s == '-')
            s += strspn(s, "-");
        else if (str_after(s, "__"))
            s += 2;
        else if (strchr("/._", *s))
            s++;
        else
            return false;
    }
}

static bool tag_is_valid(const char *s)
{
    size_t n = strspn(s, LOWER UPPER DIGITS "_.-");

    return n > 0 && n <= REFERENCE_TAG_MAX && s[n] == '\0' && s[0] != '.' && s[0] != '-';
}

static int parse_name(char *name, struct reference *reference, struct error *err)
{
    const char *registry = REFERENCE_DEFAULT_REGISTRY;
    const char *path = name;
    char *slash = strchr(name, '/');

    if (strlen(name) > REFERENCE_NAME_MAX)
        return error_say(err, EINVAL, "the name is longer than %d characters", REFERENCE_NAME_MAX);

    /* The first component is a host only if it has a dot or a port, or is localhost. */
    if (slash && (name + strcspn(name, ".:") < slash || str_after(name, "localhost/"))) {
        *slash = '\0';
        lower_case(name);
        if (!registry_is_valid(name))
            return error_say(err, EINVAL, "the registry must be HOST or HOST:PORT");
        registry = is_docker_hub(name) ? REFERENCE_DEFAULT_REGISTRY : name;
        path = slash + 1;
    }

    if (strpbrk(path, UPPER))
        return error_say(err, EINVAL, "the repository's name must be in lower case");
    if (!repository_is_valid(path))
        return error_say(err, EINVAL, "expected [HOST[:PORT]/]NAME[:TAG][@DIGEST]");

    bool official = is_docker_hub(registry) && !strchr(path, '/');
    int n = snprintf(reference->repository, sizeof reference->repository, "%s%s",
                     official ? "library/" : "", path);
    /* The limit holds for the full form too, or we could not read back what we write. */
    if (strlen(registry) + 1 + (size_t)n > REFERENCE_NAME_MAX)
        return error_say(err, EINVAL, "the name is longer than %d characters", REFERENCE_NAME_MAX);
    str_copy(reference->registry, sizeof reference->registry, registry);
    return 0;
}

static int parse(char *text, struct reference *reference, struct error *err)
{
    if (strstr(text, "://"))
        return error_say(err, EINVAL, "it is not a URL; leave out the scheme");

    char *at = strchr(text, '@');
    if (at) {
        *at = '\0';
        if (digest_parse(at + 1, &reference->digest, err) < 0)
            return error_code(err);
    }

    const char *tag = "latest";
    char *colon = strrchr(text, ':');
    if (colon && !strchr(colon, '/')) {
        *colon = '\0';
        tag = colon + 1;
        if (!tag_is_valid(tag))
            return error_say(err, EINVAL,
                             "a tag is 1 to %d letters, digits, \"_\", \".\" and \"-\", and "
                             "starts with neither of the last two",
                             REFERENCE_TAG_MAX);
    }
    if (!at)
        str_copy(reference->tag, sizeof reference->tag, tag);

    if (strlen(text) == 64 && strspn(text, DIGITS "abcdef") == 64)
        return error_say(err, EINVAL, "that is an image's id; give its name");
    return parse_name(text, reference, err);
}

int reference_parse(const char *text, struct reference *ret, struct error *err)
{
    struct reference reference = { 0 };
    char copy[REFERENCE_TEXT_SIZE];

    if (str_empty(text))
        return error_say(err, EINVAL, "the image reference is empty");
    if (!str_copy(copy, sizeof copy, text))
        return error_say(err, EINVAL, "the image reference \"%.60s...\" is too long", text);
    if (parse(copy, &reference, err) < 0)
        return error_wrap(err, "invalid image reference \"%.300s\"", text);
    *ret = reference;
    return 0;
}

const char *reference_format(const struct reference *reference, char out[REFERENCE_TEXT_SIZE])
{
    bool tagged = reference->tag[0];

    snprintf(out, REFERENCE_TEXT_SIZE, "%s/%s%c%s", reference->registry, reference->repository,
             tagged ? ':' : '@', tagged ? reference->tag : reference->digest.text);
    return out;
}

bool reference_same_repository(const struct reference *a, const struct reference *b)
{
    return streq(a->registry, b->registry) && streq(a->repository, b->repository);
}

bool reference_equal(const struct reference *a, const struct reference *b)
{
    return reference_same_repository(a, b) && streq(a->tag, b->tag) &&
           digest_equal(&a->digest, &b->digest);
}

static const char *after_scheme(const char *pattern)
{
    return str_after(pattern, "https://") ?: str_after(pattern, "http://");
}

size_t reference_match(const struct reference *reference, const char *pattern)
{
    const char *in_url = after_scheme(pattern);
    char host[REFERENCE_TEXT_SIZE];

    if (!str_copy(host, sizeof host, in_url ?: pattern))
        return 0;
    char *path = host + strcspn(host, "/");
    if (*path)
        *path++ = '\0';
    lower_case(host);
    if (strcmp(is_docker_hub(host) ? REFERENCE_DEFAULT_REGISTRY : host, reference->registry) != 0)
        return 0;

    /* The path of a URL is that of the API, as in https://index.docker.io/v1/. */
    size_t length = in_url ? 0 : strlen(path);
    while (length > 0 && path[length - 1] == '/')
        length--;
    if (length == 0)
        return 1;
    if (strncmp(reference->repository, path, length) != 0)
        return 0;
    char next = reference->repository[length];
    return next == '\0' || next == '/' ? 1 + length : 0;
}

bool reference_listed(const struct reference *reference, const struct strv *patterns)
{
    /* An operator who writes https://ghcr.io/acme does not mean all of ghcr.io. */
    STRV_FOREACH(pattern, patterns)
        if (reference_match(reference, after_scheme(pattern) ?: pattern))
            return true;
    return false;
}
