/* The operator's log, on stderr, one write to a line. Messages may quote what users sent: it is
 * escaped for the format in use, so it cannot forge a line or steer a terminal. */
#pragma once

#include "base/macro.h"

enum log_level {
    LOG_LEVEL_DEBUG,
    LOG_LEVEL_INFO,
    LOG_LEVEL_WARN,
    LOG_LEVEL_ERROR,
};

enum log_format {
    LOG_FORMAT_TEXT,
    LOG_FORMAT_JSON,
};

/* process names the writer, as "manager", and must stay valid. */
void log_setup(const char *process, enum log_level level, enum log_format format);

/* The workspace and the instance become fields of the line. Either may be NULL. Keeps errno. */
void log_write(enum log_level level, const char *workspace, const char *instance, const char *fmt,
               ...) PRINTF(4, 5);

#define log_debug(...) log_write(LOG_LEVEL_DEBUG, NULL, NULL, __VA_ARGS__)
#define log_info(...) log_write(LOG_LEVEL_INFO, NULL, NULL, __VA_ARGS__)
#define log_warn(...) log_write(LOG_LEVEL_WARN, NULL, NULL, __VA_ARGS__)
#define log_error(...) log_write(LOG_LEVEL_ERROR, NULL, NULL, __VA_ARGS__)
