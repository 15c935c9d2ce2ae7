/* The definitions of the quantisers' loops, in portable C. */
#include "kernels/isa/set_quantised.h"

static void find_peaks(float *peaks, const tw_groups *x, tw_peak_side side) {
    for (int64_t first = 0; first < x->count; first += x->size) {
        int32_t peak = 0;
        for (int64_t i = first, end = tw_min(first + x->size, x->count); i < end; i++) {
            int32_t key = (int32_t)TW_PEAK_KEY(tw_float_bits(x->values[i]), side);
            peak = key > peak ? key : peak;
        }
        *peaks++ = tw_float_from_bits((uint32_t)peak);
    }
}

static float sum_four_squares(const float *x) {
    return (x[0] * x[0] + x[8] * x[8]) + (x[4] * x[4] + x[12] * x[12]);
}

static void leave_headroom(float *peaks, const tw_groups *x, tw_headroom room) {
    for (int64_t first = 0; first < x->count; first += x->size, peaks++) {
        const float *values = x->values + first;
        float squares = 0, pair = 0;
        for (int64_t i = 0; i < x->size; i += 2) {
            pair = fmaxf(pair, fabsf(values[i] + values[i + 1]));
            if (i % TW_SPAN < 4)
                squares =
                    fmaxf(squares, sum_four_squares(values + i) + sum_four_squares(values + i + 1));
        }
        *peaks = tw_raised_peak(*peaks,
                                fmaxf(sqrtf(squares) * room.norm_factor, pair * room.pair_factor));
    }
}

/* A NaN gives `low`. */
static float clamp(float value, float low, float high) {
    value = value > low ? value : low;
    return value < high ? value : high;
}

/* Errors are taken in steps of each scale, and then relative to the peak, so that their squares
 * stay in range. */
static float best_scale(const float *values, int64_t count, float peak, const tw_trials *trials,
                        tw_dtype dtype) {
    float scales[TW_TRIALS], reciprocals[TW_TRIALS], errors[TW_TRIALS] = {0};
    for (int trial = 0; trial < TW_TRIALS; trial++) {
        scales[trial] = tw_round_to(dtype, peak / trials->peak_codes[trial]);
        reciprocals[trial] = 1 / scales[trial];
    }
    for (int64_t i = 0; i < count; i++) {
        for (int trial = 0; trial < TW_TRIALS; trial++) {
            float steps = values[i] * reciprocals[trial];
            float miss = steps - rintf(clamp(steps, trials->lowest, trials->highest));
            errors[trial] += miss * miss;
        }
    }
    int32_t best = 0;
    for (uint32_t trial = 0; trial < TW_TRIALS; trial++) {
        float step = scales[trial] / peak, error = errors[trial] * (step * step);
        int32_t key = (int32_t)TW_TRIAL_KEY(tw_float_bits(isnan(error) ? INFINITY : error), trial);
        best = key > best ? key : best;
    }
    return scales[tw_trial_of_key(best)];
}

static void fit(float *peaks, const tw_groups *x, const tw_trials *trials, tw_dtype dtype) {
    for (int64_t first = 0; first < x->count; first += x->size, peaks++)
        *peaks =
            best_scale(x->values + first, tw_min(x->size, x->count - first), *peaks, trials, dtype);
}

static int integer_code(float value, float low, float high) {
    return isnan(value) ? 0 : (int)rintf(clamp(value, low, high));
}

TW_INLINE uint8_t code_of(tw_encoding encoding, float quotient, float offset) {
    switch (encoding) {
    case TW_ENCODING_INT8: return (uint8_t)integer_code(rintf(quotient) + offset, -128, 127);
    case TW_ENCODING_INT4: return (uint8_t)(integer_code(quotient, -8, 7) + 8);
    default: return tw_minifloat_code(tw_minifloat_of(encoding), quotient);
    }
}

TW_INLINE void encode_as(tw_encoding encoding, uint8_t *q, const tw_groups *x, const float *scales,
                         const float *offsets) {
    for (int64_t first = 0, group = 0; first < x->count; first += x->size, group++) {
        for (int64_t i = first, end = tw_min(first + x->size, x->count); i < end; i++) {
            uint8_t code = code_of(encoding, x->values[i] / scales[group],
                                   encoding == TW_ENCODING_INT8 ? offsets[group] : 0);
            if (!tw_is_nibble(encoding))
                q[i] = code;
            else if (i % 2 == 0)
                q[i / 2] = encoding == TW_ENCODING_INT4 ? (uint8_t)(code << 4) : code;
            else
                q[i / 2] |= encoding == TW_ENCODING_INT4 ? code : (uint8_t)(code << 4);
        }
    }
}

static void encode(uint8_t *q, tw_encoding encoding, const tw_groups *x, const float *scales,
                   const float *offsets) {
    TW_WITH_ENCODING(encoding, encode_as, q, x, scales, offsets);
}

static void rotate(float *values, tw_span in, int64_t count, int64_t block) {
    tw_reference_rows.convert((tw_span){values, TW_F32}, in, count);
    for (int64_t distance = 1; distance < block; distance *= 2) {
        for (int64_t first = 0; first < count; first += 2 * distance) {
            for (int64_t i = first; i < first + distance; i++) {
                const float a = values[i], b = values[i + distance];
                values[i] = a + b;
                values[i + distance] = a - b;
            }
        }
    }
    const float factor = tw_hadamard_factor(block);
    for (int64_t i = 0; block > 1 && i < count; i++)
        values[i] *= factor;
}

const tw_quantiser_kernels tw_reference_quantisers = {find_peaks, leave_headroom, fit, encode,
                                                      rotate};
