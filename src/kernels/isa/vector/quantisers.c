/* The quantisers' loops, in vectors. Each step rounds as the reference's does. */
#include <math.h>

#include "kernels/isa/set_quantised.h"
#include "kernels/isa/vector/vector_pair.h"

TW_INLINE vec load_values(const float *values, int64_t index, int64_t end) {
    return span_load((tw_span){(void *)values, TW_F32}, index, end);
}

TW_INLINE vec_ints peak_keys(vec values, tw_peak_side side) {
    return (vec_ints)TW_PEAK_KEY((vec_words)values, side);
}

TW_INLINE void find_peaks_on(tw_peak_side side, float *peaks, tw_groups row) {
    for (int64_t first = 0; first < row.count; first += row.size) {
        vec_ints peak = {0};
        int64_t i = first, end = tw_min(first + row.size, row.count);
        for (; i + PAIR_LANES <= end; i += PAIR_LANES) {
            const vector_pair values = pair_load(TW_F32, row.values, i);
            peak = vec_max_ints(
                peak, vec_max_ints(peak_keys(values.first, side), peak_keys(values.second, side)));
        }
        for (; i < end; i += VEC_LANES)
            peak = vec_max_ints(peak, peak_keys(load_values(row.values, i, end), side));
        *peaks++ = tw_float_from_bits((uint32_t)vec_fold_max_ints(peak));
    }
}

static void find_peaks(float *peaks, const tw_groups *x, tw_peak_side side) {
    if (side == TW_EITHER_SIDE)
        find_peaks_on(TW_EITHER_SIDE, peaks, *x);
    else
        find_peaks_on(side, peaks, *x);
}

/* The squared norms of a span's two lanes, each in half of the result. */
TW_INLINE vec span_squares(const float *values) {
    enum { VECTORS = TW_SPAN / VEC_LANES };
    vec squares[VECTORS];
    UNROLLED
    for (int64_t v = 0; v < VECTORS; v++)
        squares[v] = vec_load(values + v * VEC_LANES) * vec_load(values + v * VEC_LANES);
    UNROLLED
    for (int level = 0; level < 2; level++) {
        const int distance = 8 >> level, apart = distance / VEC_LANES;
        if (apart == 0) squares[0] += vec_swap(squares[0], distance);
        UNROLLED
        for (int v = 0; v < apart; v++)
            squares[v] += squares[v + apart];
    }
    return squares[0] + vec_swap(squares[0], 1);
}

/* A NaN among these comes only with a peak that is not finite, and that stays as it is. */
static void leave_headroom(float *peaks, const tw_groups *x, tw_headroom room) {
    const tw_groups row = *x;
    for (int64_t first = 0; first < row.count; first += row.size, peaks++) {
        vec squares = vec_zero(), pairs = vec_zero();
        for (int64_t i = first; i < first + row.size; i += TW_SPAN) {
            squares = vec_max(squares, span_squares(row.values + i));
            UNROLLED
            for (int64_t v = 0; v < TW_SPAN / VEC_LANES; v++) {
                const vec values = vec_load(row.values + i + v * VEC_LANES);
                pairs = vec_max(pairs, vec_abs(values + vec_swap(values, 1)));
            }
        }
        const vec wanted = vec_max(vec_sqrt(squares) * room.norm_factor, pairs * room.pair_factor);
        *peaks = tw_raised_peak(*peaks, vec_spread_max(wanted)[0]);
    }
}

/* A NaN gives `low`. */
TW_INLINE vec clamp(vec value, float low, float high) {
    return vec_min(vec_max(value, vec_splat(low)), vec_splat(high));
}

/* Each lane tries one scale, so that its errors are summed in order. */
static float best_scale(const float *values, int64_t count, float peak, const tw_trials *trials,
                        tw_dtype dtype) {
    enum { VECTORS = TW_TRIALS / VEC_LANES };
    static const uint32_t TRIALS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    float scales[TW_TRIALS];
    vec reciprocals[VECTORS], errors[VECTORS] = {0};
    UNROLLED
    for (int64_t v = 0; v < VECTORS; v++) {
        vec scale = vec_round_to(dtype, peak / vec_load(trials->peak_codes + v * VEC_LANES));
        vec_store(scales + v * VEC_LANES, scale);
        reciprocals[v] = 1 / scale;
    }
    for (int64_t i = 0; i < count; i++) {
        UNROLLED
        for (int v = 0; v < VECTORS; v++) {
            vec steps = values[i] * reciprocals[v];
            vec miss = steps - vec_round(clamp(steps, trials->lowest, trials->highest));
            errors[v] += miss * miss;
        }
    }
    vec_ints best = {0};
    UNROLLED
    for (int64_t v = 0; v < VECTORS; v++) {
        vec step = vec_load(scales + v * VEC_LANES) / peak;
        vec error = vec_min(errors[v] * (step * step), vec_splat(INFINITY));
        vec_words numbers = (vec_words)vec_load(TRIALS + v * VEC_LANES);
        best = vec_max_ints(best, (vec_ints)TW_TRIAL_KEY((vec_words)error, numbers));
    }
    return scales[tw_trial_of_key(vec_fold_max_ints(best))];
}

static void fit(float *peaks, const tw_groups *x, const tw_trials *trials, tw_dtype dtype) {
    for (int64_t first = 0; first < x->count; first += x->size, peaks++)
        *peaks =
            best_scale(x->values + first, tw_min(x->size, x->count - first), *peaks, trials, dtype);
}

/* Adding a power of two whose last place is one step of the encoding rounds to that step, and
 * leaves the number of steps in the low bits. */
TW_INLINE vec_words minifloat_codes(tw_minifloat type, vec value) {
    int dropped_bits = 23 - type.mantissa_bits;
    float least_normal = tw_power_of_two(1 - type.exponent_bias);
    vec magnitude = vec_min(vec_abs(value), vec_splat(type.greatest));
    vec_words binade = (vec_words)vec_max(magnitude, vec_splat(least_normal)) & 0x7f800000;
    vec_words rounder = binade + ((uint32_t)dropped_bits << 23);
    vec_words steps = (vec_words)(magnitude + (vec)rounder) - rounder;
    vec_words codes = ((binade - tw_float_bits(least_normal)) >> dropped_bits) + steps;
    codes |= (vec_words)value >> 31 << type.sign_bit;
    return (vec_words)vec_select(vec_is_nan(value), (vec)((vec_words){0} + type.nan), (vec)codes);
}

TW_INLINE vec_words integer_codes(vec value, float low, float high) {
    return (vec_words)vec_round_to_ints(
        vec_select(vec_is_nan(value), vec_zero(), clamp(value, low, high)));
}

TW_INLINE vec_words codes_of(tw_encoding encoding, vec quotient, vec offset) {
    switch (encoding) {
    case TW_ENCODING_INT8: return integer_codes(vec_round(quotient) + offset, -128, 127);
    case TW_ENCODING_INT4: return integer_codes(quotient, -8, 7) + 8;
    default: return minifloat_codes(tw_minifloat_of(encoding), quotient);
    }
}

/* Stores the codes of the elements from `index` on, as far as `end`. */
TW_INLINE void store_codes(tw_encoding encoding, uint8_t *q, int64_t index, int64_t end,
                           vec_words codes) {
    int per_byte = tw_is_nibble(encoding) ? 2 : 1;
    if (tw_is_nibble(encoding)) {
        vec_words odd = (vec_words)vec_swap((vec)codes, 1);
        codes = encoding == TW_ENCODING_INT4 ? codes << 4 | odd : codes | odd << 4;
    }
    vec bytes = vec_gather_bytes(codes, per_byte);
    if (__builtin_expect(index + VEC_LANES <= end, true))
        memcpy(q + index / per_byte, &bytes, (size_t)(VEC_LANES / per_byte));
    else
        vec_store_bytes(q + index / per_byte, bytes, (end - index) / per_byte);
}

/* A vector's bytes of int8 codes without an offset. Whatever is too low for an int becomes the
 * lowest, so only the top needs a bound. */
TW_INLINE void encode_bytes(uint8_t *q, const float *values, vec scale) {
    vec_ints codes[4];
    UNROLLED
    for (int64_t v = 0; v < 4; v++) {
        const vec quotient = vec_load(values + v * VEC_LANES) / scale;
        codes[v] = vec_round_to_ints(
            vec_select(vec_is_nan(quotient), vec_zero(), vec_min(quotient, vec_splat(127))));
    }
    vec_store(q, vec_saturate_bytes(codes));
}

/* The same by a product, which is far quicker. Within the codes' range it is less than
 * 2^-15 from the quotient, and so rounds alike unless it is that near to a tie. Returns false if
 * any is, or is not finite. */
TW_INLINE bool encode_clear_bytes(uint8_t *q, const float *values, vec reciprocal) {
    vec_ints codes[4], farthest = {0};
    UNROLLED
    for (int64_t v = 0; v < 4; v++) {
        const vec product = vec_load(values + v * VEC_LANES) * reciprocal;
        codes[v] = vec_round_to_ints(product);
        farthest = vec_max_ints(farthest, (vec_ints)vec_abs(product - vec_from_ints(codes[v])));
    }
    vec_store(q, vec_saturate_bytes(codes));
    const vec_mask is_clear = vec_less((vec)farthest, vec_splat(0.5F - 0x1p-15F));
    return vec_mask_bits(is_clear) == (1U << VEC_LANES) - 1;
}

TW_INLINE void encode_as(tw_encoding encoding, uint8_t *q, tw_groups x, const float *scales,
                         const float *offsets) {
    bool has_offsets = encoding == TW_ENCODING_INT8;
    if (x.size == 1 && !tw_is_nibble(encoding)) {
        for (int64_t i = 0; i < x.count; i += VEC_LANES) {
            vec quotient = load_values(x.values, i, x.count) / load_values(scales, i, x.count);
            vec offset = has_offsets ? load_values(offsets, i, x.count) : vec_zero();
            store_codes(encoding, q, i, x.count, codes_of(encoding, quotient, offset));
        }
        return;
    }
    for (int64_t first = 0, group = 0; first < x.count; first += x.size, group++) {
        vec scale = vec_splat(scales[group]), offset = vec_splat(has_offsets ? offsets[group] : 0);
        int64_t i = first, end = tw_min(first + x.size, x.count);
        const float reciprocal = isnormal(1 / scales[group]) ? 1 / scales[group] : NAN;
        for (; has_offsets && offset[0] == 0 && i + VEC_BYTES <= end; i += VEC_BYTES)
            if (!encode_clear_bytes(q + i, x.values + i, vec_splat(reciprocal)))
                encode_bytes(q + i, x.values + i, scale);
        for (; i < end; i += VEC_LANES)
            store_codes(encoding, q, i, end,
                        codes_of(encoding, load_values(x.values, i, end) / scale, offset));
    }
}

static void encode(uint8_t *q, tw_encoding encoding, const tw_groups *x, const float *scales,
                   const float *offsets) {
    TW_WITH_ENCODING(encoding, encode_as, q, *x, scales, offsets);
}

TW_INLINE vec rotate_lanes(vec value) {
    static const uint32_t LANES[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    UNROLLED
    for (int level = 0; 1 << level < VEC_LANES; level++) {
        const vec_words signs = vec_load_words(LANES) >> level << 31;
        value = vec_fma(value, (vec)((vec_words)vec_splat(1) | signs), vec_swap(value, 1 << level));
    }
    return value;
}

/* A block of the usual size stays in registers. */
TW_INLINE void rotate_usual_blocks(tw_dtype dtype, float *values, void *in, int64_t count) {
    enum { VECTORS = TW_ROTATION / VEC_LANES };
    const float factor = tw_hadamard_factor(TW_ROTATION);
    for (int64_t first = 0; first < count; first += TW_ROTATION, values += TW_ROTATION) {
        const tw_span own = tw_span_at((tw_span){in, dtype}, first);
        vec block[VECTORS];
        UNROLLED
        for (int64_t v = 0; v < VECTORS; v++)
            block[v] = rotate_lanes(span_load(own, v * VEC_LANES, TW_ROTATION));
        UNROLLED
        for (int level = 0; 1 << level < VECTORS; level++) {
            UNROLLED
            for (int v = 0; v < VECTORS; v++) {
                if (v >> level & 1) continue;
                const vec a = block[v], b = block[v + (1 << level)];
                block[v] = a + b;
                block[v + (1 << level)] = a - b;
            }
        }
        UNROLLED
        for (int64_t v = 0; v < VECTORS; v++)
            vec_store(values + v * VEC_LANES, block[v] * factor);
    }
}

static void rotate(float *values, tw_span in, int64_t count, int64_t block) {
    if (block == TW_ROTATION) {
        WITH_DTYPE(in.dtype, rotate_usual_blocks, values, in.data, count);
        return;
    }
    if (block < VEC_LANES) {
        tw_reference_quantisers.rotate(values, in, count, block);
        return;
    }
    for (int64_t i = 0; i < count; i += VEC_LANES)
        vec_store(values + i, rotate_lanes(span_load(in, i, count)));
    for (int64_t distance = VEC_LANES; distance < block; distance *= 2) {
        for (int64_t i = 0; i < count; i += VEC_LANES) {
            if (i & distance) continue;
            const vec a = vec_load(values + i), b = vec_load(values + i + distance);
            vec_store(values + i, a + b);
            vec_store(values + i + distance, a - b);
        }
    }
    const float factor = tw_hadamard_factor(block);
    for (int64_t i = 0; i < count; i += VEC_LANES)
        vec_store(values + i, vec_load(values + i) * factor);
}

const tw_quantiser_kernels VEC_EXPORT(quantisers) = {find_peaks, leave_headroom, fit, encode,
                                                     rotate};
