#ifndef TW_BASE_CLOCK_H
#define TW_BASE_CLOCK_H

#include <time.h>

/* From an arbitrary start, and never going back. */
static inline double tw_now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

#endif
