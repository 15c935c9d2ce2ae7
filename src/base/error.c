#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void tw_error_set(tw_error *error, tw_status status, const char *format, ...) {
    if (tw_failed(error)) return;
    error->status = status;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

void tw_error_prefix(tw_error *error, const char *format, ...) {
    const tw_error cause = *error;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    const size_t used = strlen(error->message), room = sizeof error->message - used;
    snprintf(error->message + used, room, "%.*s", (int)room - 1, cause.message);
}
