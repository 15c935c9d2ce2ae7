/* Setting a tw_error. The first failure sticks, so callers may go on and check once. */
#ifndef TW_BASE_ERROR_H
#define TW_BASE_ERROR_H

#include <stdbool.h>

#include "tensorweld/status.h"

#define TW_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define TW_COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

static inline void tw_error_clear(tw_error *error) {
    error->status = TW_OK;
    error->message[0] = '\0';
}

static inline bool tw_failed(const tw_error *error) {
    return error->status != TW_OK;
}

void tw_error_set(tw_error *error, tw_status status, const char *format, ...) TW_PRINTF(3);

/* Puts words before the message of a failure. */
void tw_error_prefix(tw_error *error, const char *format, ...) TW_PRINTF(2);

/* Both are false, so that a function can `return tw_fail(...)`. */
#define tw_fail(...) (tw_error_set(__VA_ARGS__), false)
#define tw_fail_memory(error) tw_fail(error, TW_ERROR_MEMORY, "out of memory")

/* The same for a function that returns a pointer. */
#define tw_no_memory(error) ((void)tw_fail_memory(error), NULL)

#endif
