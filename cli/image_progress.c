#include "cli/image_progress.h"

#include "base/str.h"
#include "cli/output.h"

#include <sys/ioctl.h>
#include <unistd.h>

#define BAR_COLUMNS_MAX 40
#define TEXT_COLUMNS 42 /* all of a line but its bar */
#define BARS_MAX 8

static void erase(struct image_progress *progress)
{
    if (progress->lines_drawn > 0)
        fprintf(stderr, "\033[%zuA\033[J", progress->lines_drawn);
    progress->lines_drawn = 0;
}

void image_progress_done(struct image_progress *progress)
{
    erase(progress);
    cJSON_Delete(take_ptr(progress->image));
}

static void draw_bar(struct image_progress *progress, const char *label, uint64_t bytes,
                     uint64_t total_bytes)
{
    static const char filled[BAR_COLUMNS_MAX + 1] = "========================================";
    char done[OUTPUT_BYTES_MAX], total[OUTPUT_BYTES_MAX], line[128];
    struct winsize window = { 0 };

    int columns =
        ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : 80;
    int width = MAX(MIN(columns - TEXT_COLUMNS, BAR_COLUMNS_MAX), 0);
    double part = total_bytes ? (double)MIN(bytes, total_bytes) / (double)total_bytes : 1;
    snprintf(line, sizeof line, "%-13s [%-*.*s] %s / %s", label, width, (int)(part * width), filled,
             output_bytes((double)bytes, done), output_bytes((double)total_bytes, total));

    /* A line that wrapped would spoil the count of lines to erase. */
    fprintf(stderr, "%.*s\n", columns - 1, line);
    progress->lines_drawn++;
}

static void draw(struct image_progress *progress)
{
    uint64_t bytes = 0, total_bytes = 0;

    for (size_t i = 0; i < progress->layer_count; i++) {
        char label[48];

        bytes += progress->layers[i].bytes;
        total_bytes += progress->layers[i].total_bytes;
        snprintf(label, sizeof label, "layer %zu/%zu", i + 1, progress->layer_count);
        if (progress->layers[i].active && progress->lines_drawn < BARS_MAX)
            draw_bar(progress, label, progress->layers[i].bytes, progress->layers[i].total_bytes);
    }
    if (progress->layer_count > 1)
        draw_bar(progress, "total", bytes, total_bytes);
}

static void update_layer(struct image_progress *progress, const cJSON *event)
{
    uint64_t number = json_get_u64(event, "layer", 0), count = json_get_u64(event, "layers", 0);
    const char *state = json_get_str(event, "state");
    char size[OUTPUT_BYTES_MAX];

    if (number == 0 || number > count || count > LAYERS_MAX)
        return;
    __typeof__(progress->layers[0]) *layer = &progress->layers[number - 1];
    progress->layer_count = count;
    layer->bytes = json_get_u64(event, "bytes", 0);
    layer->total_bytes = json_get_u64(event, "total_bytes", 0);
    layer->active = streq(state, "unpacking");
    if (streq(state, "done") || streq(state, "cached"))
        output_line(stderr, "layer %zu/%zu: %s, %s", (size_t)number, (size_t)count, state,
                    output_bytes((double)layer->total_bytes, size));
}

int image_progress_line(char *line, size_t length, void *context, struct error *err)
{
    struct image_progress *progress = context;
    AUTO_JSON cJSON *event = cJSON_ParseWithLength(line, length);

    erase(progress);
    if (!event)
        return error_say(err, EPROTO, "the daemon's report is not JSON");
    if (json_get(event, "error"))
        return error_say(err, EIO, "%s", json_get_str(event, "message") ?: "it failed");
    if (json_get(event, "digest")) {
        progress->image = take_ptr(event);
        return 1;
    }

    if (!progress->started) {
        progress->started = true;
        progress->terminal = isatty(STDERR_FILENO) && !streq(getenv("TERM"), "dumb");
        output_line(stderr, "%s %s", progress->verb, progress->reference);
    }
    if (json_get_str(event, "note"))
        output_line(stderr, "note: %s", json_get_str(event, "note"));
    else
        update_layer(progress, event);
    if (progress->terminal)
        draw(progress);
    return 0;
}
