/* The console's files, which are compiled into the manager. */
#pragma once

#include "base/embedded.h"

extern const struct embedded_file console_files[];
