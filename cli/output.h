/* Printing for people. Text that came from a tenant, a server or a registry can hold terminal
 * escapes; everything here shows control characters as \xNN instead of passing them on. */
#pragma once

#include "base/json.h"
#include "cli/cli.h"

#include <stdio.h>

enum output_style {
    OUTPUT_PLAIN,
    OUTPUT_BOLD,
    OUTPUT_DIM,
    OUTPUT_RED,
    OUTPUT_GREEN,
    OUTPUT_YELLOW,
};

/* The escape that starts a style, or with OUTPUT_PLAIN ends it. It is "" unless the stream is a
 * terminal that can show it and NO_COLOR is unset. */
const char *output_style(FILE *stream, enum output_style style);

/* Writes untrusted bytes. Newlines and tabs pass. */
void output_text(FILE *stream, const char *text, size_t length);

/* Formats one line, makes it harmless and adds the newline. */
void output_line(FILE *stream, const char *format, ...) PRINTF(2, 3);

/* "warning: ..." and "bulkhead: ..." on stderr. */
void output_warning(const char *format, ...) PRINTF(1, 2);
void output_error(const char *format, ...) PRINTF(1, 2);

/* Prints indented JSON on stdout. */
int output_json(const cJSON *value, struct error *err);

/* Prints valid JSON as it is laid out, and a newline. */
void output_json_text(const char *text, size_t length);

enum output_format {
    OUTPUT_TEXT,  /* a string, number or boolean, or an array of them joined by commas */
    OUTPUT_STATE, /* text, coloured by what it says: running, error, ... */
    OUTPUT_BYTES, /* a number, as "12.5 MiB" */
    OUTPUT_AGE,   /* an RFC 3339 time or Unix seconds, as "3m" */
};

struct output_column {
    const char *title; /* NULL ends a table */
    const char *field; /* a member of each row; "a.b" descends. A missing value shows as "-" */
    enum output_format format;
};

/* Prints an array of objects on stdout as an aligned table. */
int output_table(const cJSON *rows, const struct output_column *columns, struct error *err);

/* Prints a listing: the array itself if --json was given, else the table. */
int output_list(const struct cli_args *args, const cJSON *rows, const struct output_column *columns,
                struct error *err);

/* Follows a column's field from a row. NULL if it is absent. */
const cJSON *output_field(const cJSON *row, const char *field);

/* Prints each string of the reply's "warnings". `subject` leads each line, unless it is NULL. */
void output_reply_warnings(const cJSON *reply, const char *subject);

/* Writes a size as "12.5 MiB" and returns buffer. */
#define OUTPUT_BYTES_MAX 16
const char *output_bytes(double bytes, char buffer[OUTPUT_BYTES_MAX]);
