/* Shows the daemon's report of a pull or an import on stderr: a bar for each active layer on a
 * terminal, and one plain line for each finished layer elsewhere. */
#pragma once

#include "base/json.h"
#include "runtime/image/layers.h"

struct image_progress {
    const char *verb, *reference; /* for the heading: "Pulling", "node:22" */
    bool started, terminal;
    size_t layer_count, lines_drawn;
    struct {
        bool active;
        uint64_t bytes, total_bytes;
    } layers[LAYERS_MAX];
    cJSON *image; /* the final line, after success */
};

/* Erases the bars. */
void image_progress_done(struct image_progress *progress);
#define AUTO_IMAGE_PROGRESS CLEANUP(image_progress_done)

/* A client_line_fn. Returns 1 at the final line, or the error that it holds. */
int image_progress_line(char *line, size_t length, void *context, struct error *err);
