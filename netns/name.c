#include "netns/name.h"

#include <string.h>

#define LABEL_LENGTH_MAX 63

static bool is_number(const char *label)
{
    if (strncmp(label, "0x", 2) == 0)
        return label[2 + strspn(label + 2, "0123456789abcdef")] == '\0';
    return label[strspn(label, "0123456789")] == '\0';
}

bool name_normalise(const char *text, size_t length, char ret[static NAME_LENGTH_MAX + 1])
{
    if (length > 0 && text[length - 1] == '.')
        length--;
    if (length > NAME_LENGTH_MAX)
        return false;

    size_t label = 0;
    for (size_t i = 0; i < length; i++) {
        char c = text[i];
        if (c >= 'A' && c <= 'Z')
            c = (char)(c - 'A' + 'a');
        ret[i] = c;

        if (c == '.' && i > label)
            label = i + 1;
        else if (i - label >= LABEL_LENGTH_MAX ||
                 !((c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '-' || c == '_'))
            return false;
    }
    ret[length] = '\0';
    return length > label && !is_number(ret + label);
}

bool name_is_below(const char *name, const char *domain)
{
    const size_t length = strlen(name);
    const size_t suffix = strlen(domain);

    return length > suffix && name[length - suffix - 1] == '.' &&
           strcmp(name + length - suffix, domain) == 0;
}

bool name_is_within(const char *name, const char *domain)
{
    return strcmp(name, domain) == 0 || name_is_below(name, domain);
}
