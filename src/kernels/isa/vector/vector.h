/* The vocabulary of the vector kernels. The files of this folder are compiled once for each
 * instruction set, with that set's folder on the include path. Its simd.h supplies:
 *
 *   VEC_EXPORT(table)             the name under which a table is linked
 *   VEC_LANES                     floats in a vector: a divisor of TW_PANEL_COLUMNS
 *   VEC_REGISTERS                 how many the processor has
 *   vec_lines_in_flight()         how far to prefetch, over all the streams that a thread reads
 *   vec_favours_one_run()         whether one stream, prefetched to the nearest cache, is fastest
 *   vec, vec_words                floats and uint32_t, with C's operators and casts of their bits
 *   vec_halves, vec_mask          as many 16-bit values, and as many truths
 *   vec_splat, vec_load, vec_load_words, vec_store, vec_load_halves, vec_store_halves  unaligned
 *   vec_load_bytes, vec_store_bytes       less than a vector, touching no more; the rest reads as 0
 *   vec_low_bytes, vec_from_low_bytes     between halves and the first half of a vector's bytes
 *   vec_extend, vec_truncate              between halves and words below 2^16
 *   vec_upper_halves(a, b)                of the words of both, in order
 *   vec_from_f16, vec_to_f16
 *   vec_round_upper_halves        of the words, to nearest even; the lower halves get any bits
 *   vec_fma, vec_sqrt, vec_floor
 *   vec_fma_into(sums, a, b)      in place and in order: a compiler left to itself spills a tile
 *   vec_min, vec_max              the second operand if they are equal or either is NaN
 *   vec_ldexp                     for whole exponents up to 200 in magnitude, rounding once
 *   vec_less, vec_less_equal, vec_equal, vec_is_nan, vec_select
 *   vec_mask_from_bits, vec_mask_bits, vec_nonzero_bytes      bit i is for lane, or byte, i
 *   vec_swap(v, d)                lane i takes lane i ^ d, d being a power of two
 *   vec_exchange(a, b, d)         swaps a's lane i + d with b's lane i, where i & d is 0
 *   vec_zip(even, odd, h)         the first or the second half of their lanes, taken in turns
 *
 * and for quantised numbers:
 *
 *   vec_ints, vec_shorts          as many int32_t, and as many uint16_t, with C's operators
 *   vec_round, vec_round_to_ints  to nearest even; below an int's range, to the lowest
 *   vec_from_ints, vec_max_ints
 *   vec_load_signed_bytes, vec_load_signed_bytes_as_shorts    VEC_LANES of them
 *   vec_gather_bytes(v, n)        the low byte of every nth word, side by side; n is 1 or 2
 *   vec_saturate_bytes(four)      four vec_ints as signed bytes, in order
 *   vec_look_up(table, v)         one of 16 floats, by the low four bits of each word
 *   vec_look_up_bytes(table, v)   one of 16 bytes, by each byte, which is below 16
 *   vec_zip_bytes(low, high, h)   half of their bytes, paired as 16-bit numbers; h is 0 or 1
 *   vec_unzip_bytes(a, b)         the inverse, from both halves, where the high bytes are 0
 *   vec_add_words_into            like vec_fma_into; it wraps
 *   vec_dot_shorts(a, b)          signed 16-bit products, each pair summed to a word
 *   vec_add_short_pairs(sums, a, b)       adds that of each of two a to each of two sums
 *   vec_subtract_byte_pairs(sums, a, b)   takes from them unsigned times signed bytes, each pair
 *                                         summed to 16 bits; the difference wraps */
#ifndef TW_KERNELS_ISA_VECTOR_VECTOR_H
#define TW_KERNELS_ISA_VECTOR_VECTOR_H

#include "kernels/isa/set.h"
#include "simd.h"

/* Precedes a loop over an array of vectors, which stays in registers only if it is unrolled. */
#if defined(TW_KEEP_LOOPS)
#define UNROLLED
#elif defined(__clang__) /* given a count, it would unroll before the bounds are constants */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

typedef uint16_t vec_byte_pairs __attribute__((vector_size(sizeof(vec)))); /* of bytes */

enum {
    VEC_BYTES = sizeof(vec),
    LINE_VECTORS = TW_PANEL_COLUMNS / VEC_LANES,
    REGISTER_LINES = VEC_REGISTERS / LINE_VECTORS, /* how many lines the registers hold */
    TILE_ROWS = 6, /* WITH_ROWS has a case for each number up to it */
};

TW_INLINE vec vec_zero(void) {
    return vec_splat(0);
}

TW_INLINE vec vec_abs(vec value) {
    return (vec)((vec_words)value & 0x7fffffff);
}

/* `magnitude` has no sign. */
TW_INLINE vec vec_with_sign(vec magnitude, vec sign) {
    return (vec)((vec_words)magnitude | ((vec_words)sign & 0x80000000));
}

/* Adds the upper half of the lanes to the lower half, until one is left. */
TW_INLINE float vec_fold_sum(vec value) {
    UNROLLED
    for (int level = 1; VEC_LANES >> level > 0; level++)
        value += vec_swap(value, VEC_LANES >> level);
    return value[0];
}

TW_INLINE int32_t vec_fold_max_ints(vec_ints value) {
    UNROLLED
    for (int level = 1; VEC_LANES >> level > 0; level++)
        value = vec_max_ints(value, (vec_ints)vec_swap((vec)value, VEC_LANES >> level));
    return value[0];
}

TW_INLINE uint32_t vec_fold_words(vec_words value) {
    UNROLLED
    for (int level = 1; VEC_LANES >> level > 0; level++)
        value += (vec_words)vec_swap((vec)value, VEC_LANES >> level);
    return value[0];
}

/* The greatest lane, in every lane. */
TW_INLINE vec vec_spread_max(vec value) {
    UNROLLED
    for (int level = 1; VEC_LANES >> level > 0; level++)
        value = vec_max(value, vec_swap(value, VEC_LANES >> level));
    return value;
}

TW_INLINE void vec_transpose(vec *square) {
    UNROLLED
    for (int level = 0; 1 << level < VEC_LANES; level++) {
        UNROLLED
        for (int i = 0; i < VEC_LANES; i++) {
            if ((i >> level & 1) == 0)
                vec_exchange(&square[i], &square[i + (1 << level)], 1 << level);
        }
    }
}

/* tw_bf16_from_float in each word's upper half. The processors' own conversion would flush
 * subnormal numbers. */
TW_INLINE vec_words vec_round_to_bf16_words(vec value) {
    const vec rounded = (vec)vec_round_upper_halves(value);
    return (vec_words)vec_select(vec_is_nan(value), vec_splat(tw_bf16_to_float(0x7fc0)), rounded);
}

/* Both vectors, as one of bf16. */
TW_INLINE vec vec_to_bf16(vec first, vec second) {
    return vec_upper_halves(vec_round_to_bf16_words(first), vec_round_to_bf16_words(second));
}

TW_INLINE vec vec_round_to(tw_dtype dtype, vec value) {
    if (dtype == TW_BF16) return (vec)(vec_round_to_bf16_words(value) & 0xffff0000);
    return dtype == TW_F16 ? vec_from_f16(vec_to_f16(value)) : value;
}

/* The vector at `index` of a span that ends at `end`, with zeros beyond that. */
TW_INLINE vec span_load(tw_span span, int64_t index, int64_t end) {
    bool whole = __builtin_expect(index + VEC_LANES <= end, true);
    if (span.dtype == TW_F32) {
        const float *data = (const float *)span.data + index;
        return whole ? vec_load(data) : vec_load_bytes(data, (end - index) * 4);
    }
    const uint16_t *data = (const uint16_t *)span.data + index;
    vec_halves halves =
        whole ? vec_load_halves(data) : vec_low_bytes(vec_load_bytes(data, (end - index) * 2));
    return span.dtype == TW_BF16 ? (vec)(vec_extend(halves) << 16) : vec_from_f16(halves);
}

TW_INLINE void span_store(tw_span span, int64_t index, int64_t end, vec value) {
    bool whole = __builtin_expect(index + VEC_LANES <= end, true);
    if (span.dtype == TW_F32) {
        float *data = (float *)span.data + index;
        if (whole)
            vec_store(data, value);
        else
            vec_store_bytes(data, value, (end - index) * 4);
        return;
    }
    uint16_t *data = (uint16_t *)span.data + index;
    vec_halves halves = span.dtype == TW_BF16 ? vec_truncate(vec_round_to_bf16_words(value) >> 16)
                                              : vec_to_f16(value);
    if (whole)
        vec_store_halves(data, halves);
    else
        vec_store_bytes(data, vec_from_low_bytes(halves), (end - index) * 2);
}

/* As WITH_DTYPE, with a tile's number of rows. */
#define WITH_ROWS(rows, loop, ...)                                                                 \
    switch (rows) {                                                                                \
    case 1: loop(1, __VA_ARGS__); break;                                                           \
    case 2: loop(2, __VA_ARGS__); break;                                                           \
    case 3: loop(3, __VA_ARGS__); break;                                                           \
    case 4: loop(4, __VA_ARGS__); break;                                                           \
    case 5: loop(5, __VA_ARGS__); break;                                                           \
    default: loop(6, __VA_ARGS__); break;                                                          \
    }

/* And with at most four. */
#define WITH_FEW_ROWS(rows, loop, ...)                                                             \
    switch (rows) {                                                                                \
    case 1: loop(1, __VA_ARGS__); break;                                                           \
    case 2: loop(2, __VA_ARGS__); break;                                                           \
    case 3: loop(3, __VA_ARGS__); break;                                                           \
    default: loop(4, __VA_ARGS__); break;                                                          \
    }

#endif
