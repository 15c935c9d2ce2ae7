/* Seeded choices, the same on every machine. */
#ifndef TW_BASE_RANDOM_H
#define TW_BASE_RANDOM_H

#include "base/arena.h"

static inline uint64_t tw_random(uint64_t *state) {
    *state += 0x9e3779b97f4a7c15;
    return tw_hash_mix(tw_hash_mix(0, *state), *state >> 32);
}

static inline int tw_random_below(uint64_t *state, int bound) {
    return (int)((tw_random(state) >> 16) % (uint64_t)bound);
}

static inline bool tw_chance(uint64_t *state, int percent) {
    return tw_random_below(state, 100) < percent;
}

#define TW_PICK(state, array) ((array)[tw_random_below(state, TW_COUNT_OF(array))])

#endif
