/* Rounding weights to the levels of any format below 8 bits, in portable C. */
#ifndef TW_KERNELS_LEVELS_H
#define TW_KERNELS_LEVELS_H

#include "kernels/encodings.h"

enum { TW_MOST_LEVELS = 64 };

/* A format's levels from the lowest to the highest. A *rank* is a place in that order. */
typedef struct tw_levels {
    const tw_weight_format *format;
    int count;
    float peak; /* the level of greatest magnitude */
    float values[TW_MOST_LEVELS];
    float bounds[TW_MOST_LEVELS]; /* halfway down to the level before */
    uint8_t codes[TW_MOST_LEVELS];
} tw_levels;

tw_levels tw_levels_of(const tw_weight_format *format);

/* Of two that are as near, the lower. A NaN gives 0. */
TW_INLINE int tw_nearest_rank(const tw_levels *levels, float value) {
    int rank = 0;
    for (int step = levels->count / 2; step > 0; step /= 2)
        rank += step & -(value > levels->bounds[rank + step]);
    return rank;
}

/* Adds the code at `k` to a row that began as zeros. */
TW_INLINE void tw_put_code(uint8_t *row, const tw_weight_format *format, int64_t k, uint8_t code) {
    const int64_t bit = (k ^ format->high_nibble_first) * format->bits;
    row[bit >> 3] |= (uint8_t)(code << (bit & 7));
    if ((bit & 7) + format->bits > 8) row[(bit >> 3) + 1] |= (uint8_t)(code >> (8 - (bit & 7)));
}

/* A scale that `dtype` holds, and that keeps the squared error of the values small. `peak` is the
 * value of greatest magnitude. */
float tw_fit_scale(const tw_levels *levels, const float *values, int64_t count, float peak,
                   tw_dtype dtype);

/* Writes a row of codes. Each `group_size` values have a scale. */
void tw_encode_levels(uint8_t *row, const tw_levels *levels, const float *values, int64_t count,
                      int64_t group_size, const float *scales);

#endif
