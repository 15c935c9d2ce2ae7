/* The vector primitives for AVX2, FMA and F16C. vector/vector.h says what each must do. */
#ifndef TW_KERNELS_ISA_AVX2_SIMD_H
#define TW_KERNELS_ISA_AVX2_SIMD_H

#include <immintrin.h>

#include "kernels/isa/set.h"

TW_DECLARE_KERNELS(avx2);
#define VEC_EXPORT(table) tw_avx2_##table

enum { VEC_LANES = 8, VEC_REGISTERS = 16 };

typedef __m256 vec;
typedef __m256i vec_bits;
typedef __m128i vec_halves;
typedef __m256 vec_mask;

#define MM(name) _mm256_##name
#define VNNI_PREFIX "%{vex%} "
#include "kernels/isa/x86_simd.h"

/* Memory */

TW_INLINE bool vec_favours_one_run(void) {
    return false;
}

/* Zen 3 streams slower with more. */
TW_INLINE int64_t vec_lines_in_flight(void) {
    return 32;
}

#include "kernels/isa/partial_moves.h"

TW_INLINE vec_halves vec_load_halves(const void *data) {
    return _mm_loadu_si128(data);
}

TW_INLINE void vec_store_halves(void *data, vec_halves halves) {
    _mm_storeu_si128(data, halves);
}

/* Conversions */

TW_INLINE vec_halves vec_low_bytes(vec value) {
    return _mm256_castsi256_si128((__m256i)value);
}

TW_INLINE vec vec_from_low_bytes(vec_halves halves) {
    return (vec)_mm256_castsi128_si256(halves);
}

TW_INLINE vec_halves vec_truncate(vec_words words) {
    return _mm_packus_epi32(vec_low_bytes((vec)words), _mm256_extracti128_si256((__m256i)words, 1));
}

TW_INLINE vec vec_upper_halves(vec_words a, vec_words b) {
    return (vec)_mm256_permute4x64_epi64(
        _mm256_packus_epi32((__m256i)(a >> 16), (__m256i)(b >> 16)), 0xd8);
}

TW_INLINE vec_halves vec_to_f16(vec value) {
    return _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}

TW_INLINE vec_words vec_round_upper_halves(vec value) {
    const vec_words bits = (vec_words)value;
    return bits + 0x7fff + (bits >> 16 & 1);
}

/* Arithmetic */

/* In two steps, as the power itself may be out of a float's range. */
TW_INLINE vec vec_ldexp(vec value, vec exponent) {
    __m256i whole = _mm256_cvtps_epi32(exponent);
    vec_words first = (vec_words)_mm256_srai_epi32(whole, 1), second = (vec_words)whole - first;
    return value * (vec)((first + 127) << 23) * (vec)((second + 127) << 23);
}

/* Masks */

TW_INLINE vec_mask vec_less(vec a, vec b) {
    return _mm256_cmp_ps(a, b, _CMP_LT_OQ);
}

TW_INLINE vec_mask vec_less_equal(vec a, vec b) {
    return _mm256_cmp_ps(a, b, _CMP_LE_OQ);
}

TW_INLINE vec_mask vec_equal(vec a, vec b) {
    return _mm256_cmp_ps(a, b, _CMP_EQ_OQ);
}

TW_INLINE vec_mask vec_is_nan(vec value) {
    return _mm256_cmp_ps(value, value, _CMP_UNORD_Q);
}

TW_INLINE vec vec_select(vec_mask mask, vec chosen, vec otherwise) {
    return _mm256_blendv_ps(otherwise, chosen, mask);
}

/* Only a lane's sign counts in a mask. */
TW_INLINE vec_mask vec_mask_from_bits(uint64_t bits) {
    return (vec_mask)((uint32_t)bits << (vec_words){31, 30, 29, 28, 27, 26, 25, 24});
}

TW_INLINE uint64_t vec_mask_bits(vec_mask mask) {
    return (uint32_t)_mm256_movemask_ps(mask);
}

TW_INLINE uint64_t vec_nonzero_bytes(vec value) {
    __m256i zeros = _mm256_cmpeq_epi8((__m256i)value, _mm256_setzero_si256());
    return ~(uint32_t)_mm256_movemask_epi8(zeros);
}

/* Across lanes */

TW_INLINE vec vec_swap(vec value, int distance) {
    switch (distance) {
    case 1: return _mm256_permute_ps(value, 0xb1);
    case 2: return _mm256_permute_ps(value, 0x4e);
    default: return _mm256_permute2f128_ps(value, value, 0x01);
    }
}

TW_INLINE void vec_exchange(vec *a, vec *b, int distance) {
    vec first = *a, second = *b;
    switch (distance) {
    case 1:
        *a = _mm256_blend_ps(first, _mm256_moveldup_ps(second), 0xaa);
        *b = _mm256_blend_ps(_mm256_movehdup_ps(first), second, 0xaa);
        break;
    case 2:
        *a = _mm256_shuffle_ps(first, second, 0x44);
        *b = _mm256_shuffle_ps(first, second, 0xee);
        break;
    default:
        *a = _mm256_permute2f128_ps(first, second, 0x20);
        *b = _mm256_permute2f128_ps(first, second, 0x31);
        break;
    }
}

TW_INLINE vec vec_zip(vec even, vec odd, int half) {
    vec low = _mm256_unpacklo_ps(even, odd), high = _mm256_unpackhi_ps(even, odd);
    vec_exchange(&low, &high, 4);
    return half == 0 ? low : high;
}

/* Quantised numbers */

TW_INLINE vec vec_round(vec value) {
    return _mm256_round_ps(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

TW_INLINE vec_ints vec_load_signed_bytes(const void *data) {
    return (vec_ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(data));
}

TW_INLINE vec_shorts vec_load_signed_bytes_as_shorts(const void *data) {
    return (vec_shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(data));
}

TW_INLINE vec vec_gather_bytes(vec_words words, int every) {
    __m128i halves = vec_truncate(words & 0xff);
    if (every == 2) halves = _mm_shuffle_epi8(halves, _mm_set1_epi64x(0x0d0c090805040100));
    return vec_from_low_bytes(_mm_packus_epi16(halves, halves));
}

TW_INLINE vec vec_saturate_bytes(const vec_ints *four) {
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32((__m256i)four[0], (__m256i)four[1]),
                           _mm256_packs_epi32((__m256i)four[2], (__m256i)four[3]));
    return (vec)_mm256_permutevar8x32_epi32(bytes, (__m256i)(vec_ints){0, 4, 1, 5, 2, 6, 3, 7});
}

TW_INLINE vec vec_look_up(const float *table, vec_words indices) {
    return vec_select((vec_mask)(indices << 28),
                      _mm256_permutevar8x32_ps(vec_load(table + 8), (__m256i)indices),
                      _mm256_permutevar8x32_ps(vec_load(table), (__m256i)indices));
}

TW_INLINE vec_words vec_look_up_bytes(const void *table, vec_words indices) {
    return (vec_words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)),
                                          (__m256i)indices);
}

#endif
