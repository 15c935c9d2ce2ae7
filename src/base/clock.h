/* Measuring time, and waiting without a system call. */
#ifndef TW_BASE_CLOCK_H
#define TW_BASE_CLOCK_H

#include <stdlib.h>
#include <time.h>

/* From an arbitrary start, and never going back. */
static inline double tw_now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

/* Compares two doubles, for qsort. */
static inline int tw_ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Sorts the values, of which there is at least one. Of two in the middle, it takes the greater. */
static inline double tw_median(double *values, size_t count) {
    qsort(values, count, sizeof *values, tw_ascending);
    return values[count / 2];
}

/* One round of a busy wait, which leaves the core to its other thread. */
static inline void tw_spin_once(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
