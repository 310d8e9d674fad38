/* Which of the store's rows a fleet shares, and in what form. The texts are SQL, for mirror.c. */
#pragma once

struct kind {
    const char *name;
    const char *table;
    const char *key, *subkey; /* its columns; the second may be NULL */

    /* Expressions over the row `r`. Each but the first may be NULL. */
    const char *workspace; /* or it belongs to none, and every host has it */
    const char *body;      /* JSON, for the host that serves the workspace */
    const char *entry;     /* JSON, for the directory */
    const char *only;      /* which rows count */

    /* Conditions over `old` and `new`, which may be NULL: whether an update matters; and for a row
     * that is only ever replaced, whether this part of it is different. */
    const char *changed, *news;

    /* ?1 is the workspace, and ?2 an array of bodies. The first deletes the rows that it lacks. */
    const char *prune, *insert;
};

/* Ends with one that has no name. Those that can be inserted come first, parents before children.
 */
extern const struct kind kinds[];

/* Triggers for the rows whose workspace is that of another row. */
extern const char kinds_dependents[];

const struct kind *kind_find(const char *name);
