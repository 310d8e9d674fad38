/* Finds the word that somebody meant to type. */
#pragma once

#include <stddef.h>

/* Start from { .typed = ... } and offer each candidate. */
struct suggestion {
    const char *typed;
    const char *best; /* NULL while no candidate is near enough */
    size_t distance;
};

void suggest_consider(struct suggestion *suggestion, const char *candidate);
