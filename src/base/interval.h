/* Counting items, and dividing a run of them. */
#ifndef TW_BASE_INTERVAL_H
#define TW_BASE_INTERVAL_H

#include <stdint.h>

enum { TW_MAX_GROUP = 64 }; /* the ranks of one collective */

static inline int64_t tw_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t tw_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t tw_ceil_div(int64_t count, int64_t unit) {
    return (count + unit - 1) / unit;
}

static inline int64_t tw_round_up(int64_t count, int64_t unit) {
    return tw_ceil_div(count, unit) * unit;
}

static inline int64_t tw_gcd(int64_t a, int64_t b) {
    return b ? tw_gcd(b, a % b) : a;
}

/* The items from `begin` up to, and without, `end`. */
typedef struct tw_interval {
    int64_t begin, end;
} tw_interval;

static inline int64_t tw_length(tw_interval interval) {
    return interval.end - interval.begin;
}

/* One of `count` consecutive blocks that cover `items`. Where they are uneven, the first ones have
 * one more, as with torch.tensor_split. */
static inline tw_interval tw_block_of(int64_t items, int64_t count, int64_t index) {
    int64_t least = items / count, spare = items % count;
    int64_t begin = index * least + (index < spare ? index : spare);
    return (tw_interval){begin, begin + least + (index < spare)};
}

#endif
