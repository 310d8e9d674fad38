#include "base/log.h"

#include "base/buf.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/str.h"

static const char *const level_names[] = { "DEBUG", "INFO", "WARN", "ERROR" };

static struct {
    const char *process;
    enum log_level level;
    enum log_format format;
} config = { "bulkhead", LOG_LEVEL_INFO, LOG_FORMAT_TEXT };

void log_setup(const char *process, enum log_level level, enum log_format format)
{
    config.process = process;
    config.level = level;
    config.format = format;
}

static void add_field(struct buf *line, const char *name, const char *value)
{
    if (!value)
        return;
    if (config.format == LOG_FORMAT_JSON) {
        buf_addf(line, ",\"%s\":", name);
        buf_add_json(line, value, strlen(value));
    } else {
        buf_addf(line, " %s=", name);
        buf_add_printable(line, value, strlen(value));
    }
}

void log_write(enum log_level level, const char *workspace, const char *instance, const char *fmt,
               ...)
{
    if (level < config.level)
        return;

    int saved = errno;
    char message[3072], now[CLOCK_TEXT_SIZE];
    va_list ap;

    va_start(ap, fmt);
    vsnprintf(message, sizeof message, fmt, ap);
    va_end(ap);
    clock_format(clock_wall_ms(), now);

    AUTO_BUF struct buf line = { 0 };
    if (config.format == LOG_FORMAT_JSON) {
        buf_addf(&line, "{\"time\":\"%s\",\"level\":\"%s\"", now, level_names[level]);
        add_field(&line, "process", config.process);
        add_field(&line, "msg", message);
    } else {
        buf_addf(&line, "%s %-5s %s: ", now, level_names[level], config.process);
        buf_add_printable(&line, message, strlen(message));
    }
    add_field(&line, "workspace", workspace);
    add_field(&line, "instance", instance);
    buf_add_str(&line, config.format == LOG_FORMAT_JSON ? "}\n" : "\n");

    /* There is nowhere to report that the log itself failed. */
    UNUSED int r = line.failed ? 0 : fd_write_all(STDERR_FILENO, line.data, line.len);
    errno = saved;
}
