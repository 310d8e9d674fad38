/* Host names. A name is compared, and passed on, only in the form that name_normalise() gives. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define NAME_LENGTH_MAX 253

/* Lower-cases a name and drops its final dot. Returns false unless each label is 1 to 63 letters,
 * digits, '-' and '_'. A name that ends in a number is refused too: resolvers and proxies read
 * "2130706433" and "0x7f.1" as addresses. */
bool name_normalise(const char *text, size_t length, char ret[static NAME_LENGTH_MAX + 1]);

/* Whether `name` is a subdomain of `domain`, at any depth, and not `domain` itself. */
bool name_is_below(const char *name, const char *domain);

/* Whether `name` is `domain` or below it. */
bool name_is_within(const char *name, const char *domain);
