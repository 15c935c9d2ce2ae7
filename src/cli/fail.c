#include <stdarg.h>
#include <stdio.h>

#include "cli/cli.h"

bool fail(tw_error *error, tw_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    error->status = status;
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return false;
}
