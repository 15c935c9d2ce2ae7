#include "kernels/levels.h"

#include <string.h>

tw_levels tw_levels_of(const tw_weight_format *format) {
    tw_levels levels = {.format = format, .count = 1 << format->bits};
    const int half = levels.count / 2;
    for (int code = 0; code < levels.count; code++) {
        const float value = format->bits == 4 ? format->levels[code] : (float)(code - half);
        int rank = code;
        for (; rank > 0 && levels.values[rank - 1] > value; rank--) {
            levels.values[rank] = levels.values[rank - 1];
            levels.codes[rank] = levels.codes[rank - 1];
        }
        levels.values[rank] = value;
        levels.codes[rank] = (uint8_t)code;
        if (fabsf(value) > fabsf(levels.peak)) levels.peak = value;
    }
    for (int rank = 1; rank < levels.count; rank++)
        levels.bounds[rank] = (levels.values[rank - 1] + levels.values[rank]) / 2;
    return levels;
}

/* Relative to the peak, so that the squares stay in range. */
static float squared_error(const tw_levels *levels, const float *values, int64_t count, float peak,
                           float scale) {
    const float reciprocal = 1 / scale, step = scale / peak;
    float sum = 0;
    for (int64_t i = 0; i < count; i++) {
        const float steps = values[i] * reciprocal;
        const float miss = steps - levels->values[tw_nearest_rank(levels, steps)];
        sum += miss * miss;
    }
    return sum * step * step;
}

/* Clipping the peak buys finer steps, and the more values there are, the more of it pays. The
 * search goes on along ever more clipping until it has been worse for a while. */
float tw_fit_scale(const tw_levels *levels, const float *values, int64_t count, float peak,
                   tw_dtype dtype) {
    enum { MOST_TRIALS = 24, PATIENCE = 3 };
    float exact = peak / levels->peak, best = tw_round_to(dtype, exact), least = INFINITY;
    for (int trial = 0, last = PATIENCE; trial <= last && trial < MOST_TRIALS; trial++) {
        const float scale = tw_round_to(dtype, exact);
        const float error = squared_error(levels, values, count, peak, scale);
        if (error < least) {
            least = error;
            best = scale;
            last = trial + PATIENCE;
        }
        exact *= 0.955F;
    }
    return best;
}

void tw_encode_levels(uint8_t *row, const tw_levels *levels, const float *values, int64_t count,
                      int64_t group_size, const float *scales) {
    memset(row, 0, (size_t)tw_bytes_of_codes(levels->format, count));
    for (int64_t k = 0; k < count; scales++)
        for (const int64_t end = k + group_size; k < end; k++)
            tw_put_code(row, levels->format, k,
                        levels->codes[tw_nearest_rank(levels, values[k] / *scales)]);
}
