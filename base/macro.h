/* Attributes and small macros that every file uses. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/param.h> /* MIN, MAX */
#include <sys/queue.h>

#define MUST_USE __attribute__((warn_unused_result))
#define UNUSED __attribute__((unused))
#define PRINTF(format_index, first_arg) __attribute__((format(printf, format_index, first_arg)))
#define CLEANUP(function) __attribute__((cleanup(function)))

#define ARRAY_LEN(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(ptr, type, member) ((type *)(void *)((char *)(ptr)-offsetof(type, member)))

#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)
#define GIB (UINT64_C(1) << 30)

/* Yields a pointer and leaves NULL behind, so that its cleanup does nothing. */
#define take_ptr(ptr)                   \
    ({                                  \
        __typeof__(ptr) taken_ = (ptr); \
        (ptr) = NULL;                   \
        taken_;                         \
    })

/* Defines destructor##p, for use as CLEANUP(destructor##p) on a variable of that pointer type. */
#define DEFINE_CLEANUP(type, destructor)                                                 \
    static inline void destructor##p(type *ptr) /* NOLINT(bugprone-macro-parentheses) */ \
    {                                                                                    \
        if (*ptr)                                                                        \
            destructor(*ptr);                                                            \
    }

static inline void freep(void *ptr)
{
    free(*(void **)ptr);
}
#define AUTO_FREE CLEANUP(freep)

/* As in the BSDs: the body may remove and free var. */
#ifndef TAILQ_FOREACH_SAFE
#define TAILQ_FOREACH_SAFE(var, head, field, next) \
    for ((var) = TAILQ_FIRST(head); (var) && ((next) = TAILQ_NEXT(var, field), 1); (var) = (next))
#endif
