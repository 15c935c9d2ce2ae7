#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/text.h"

void tw_error_set(tw_error *error, tw_status status, const char *format, ...) {
    if (tw_failed(error)) return;
    error->status = status;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

void tw_error_prefix(tw_error *error, const char *format, ...) {
    tw_error cause = *error;
    tw_text text = tw_text_over(error->message, sizeof error->message);
    va_list arguments;
    va_start(arguments, format);
    tw_text_vprintf(&text, format, arguments);
    va_end(arguments);
    tw_text_add(&text, cause.message);
}
