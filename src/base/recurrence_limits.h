/* The limits of the recurrences, which their shape rule checks and their kernels rely on. */
#ifndef TW_BASE_RECURRENCE_LIMITS_H
#define TW_BASE_RECURRENCE_LIMITS_H

enum { TW_MOST_TAPS = 16, TW_MOST_STATE_ROWS = 1024 };

#endif
