/* The vector primitives for AVX-512 F, BW, VL and DQ. vector/vector.h says what each must do. */
#ifndef TW_KERNELS_ISA_AVX512_SIMD_H
#define TW_KERNELS_ISA_AVX512_SIMD_H

#include <immintrin.h>

#include "kernels/isa/set.h"

TW_DECLARE_KERNELS(avx512);
#define VEC_EXPORT(table) tw_avx512_##table

enum { VEC_LANES = 16, VEC_REGISTERS = 32 };

typedef __m512 vec;
typedef __m512i vec_bits;
typedef __m256i vec_halves;
typedef __mmask16 vec_mask;

#define MM(name) _mm512_##name
#define VNNI_PREFIX ""
#include "kernels/isa/x86_simd.h"

/* Memory */

/* Zen 5, which is AMD's first with that extension. */
TW_INLINE bool vec_favours_one_run(void) {
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect");
}

/* Ice Lake streams 5% slower with more, and Zen 4 slower with fewer. */
TW_INLINE int64_t vec_lines_in_flight(void) {
    return __builtin_cpu_is("intel") ? 64 : vec_favours_one_run() ? 96 : 128;
}

TW_INLINE __mmask64 first_bytes(int64_t bytes) {
    return (UINT64_C(1) << bytes) - 1;
}

TW_INLINE vec vec_load_bytes(const void *data, int64_t bytes) {
    return (vec)_mm512_maskz_loadu_epi8(first_bytes(bytes), data);
}

TW_INLINE void vec_store_bytes(void *data, vec value, int64_t bytes) {
    _mm512_mask_storeu_epi8(data, first_bytes(bytes), (__m512i)value);
}

TW_INLINE vec_halves vec_load_halves(const void *data) {
    return _mm256_loadu_si256(data);
}

TW_INLINE void vec_store_halves(void *data, vec_halves halves) {
    _mm256_storeu_si256(data, halves);
}

/* Conversions */

TW_INLINE vec_halves vec_low_bytes(vec value) {
    return _mm512_castsi512_si256((__m512i)value);
}

TW_INLINE vec vec_from_low_bytes(vec_halves halves) {
    return (vec)_mm512_castsi256_si512(halves);
}

TW_INLINE vec_halves vec_truncate(vec_words words) {
    return _mm512_cvtepi32_epi16((__m512i)words);
}

TW_INLINE vec vec_upper_halves(vec_words a, vec_words b) {
    const vec_words pairs = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vec)_mm512_permutex2var_epi16((__m512i)a, (__m512i)(pairs * 0x40004 + 0x30001),
                                          (__m512i)b);
}

TW_INLINE vec_halves vec_to_f16(vec value) {
    return _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

TW_INLINE vec_words vec_round_upper_halves(vec value) {
    const __m512i bits = (__m512i)value, even = (__m512i)((vec_words)value + 0x7fff);
    const __mmask16 is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    return (vec_words)_mm512_mask_add_epi32(even, is_odd, bits, _mm512_set1_epi32(0x8000));
}

/* Arithmetic */

TW_INLINE vec vec_ldexp(vec value, vec exponent) {
    return _mm512_scalef_ps(value, exponent);
}

/* Masks */

TW_INLINE vec_mask vec_less(vec a, vec b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
}

TW_INLINE vec_mask vec_less_equal(vec a, vec b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
}

TW_INLINE vec_mask vec_equal(vec a, vec b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ);
}

TW_INLINE vec_mask vec_is_nan(vec value) {
    return _mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q);
}

TW_INLINE vec vec_select(vec_mask mask, vec chosen, vec otherwise) {
    return _mm512_mask_blend_ps(mask, otherwise, chosen);
}

TW_INLINE vec_mask vec_mask_from_bits(uint64_t bits) {
    return (vec_mask)bits;
}

TW_INLINE uint64_t vec_mask_bits(vec_mask mask) {
    return mask;
}

TW_INLINE uint64_t vec_nonzero_bytes(vec value) {
    return _mm512_test_epi8_mask((__m512i)value, (__m512i)value);
}

/* Across lanes */

TW_INLINE vec vec_swap(vec value, int distance) {
    switch (distance) {
    case 1: return _mm512_permute_ps(value, 0xb1);
    case 2: return _mm512_permute_ps(value, 0x4e);
    case 4: return _mm512_shuffle_f32x4(value, value, 0xb1);
    default: return _mm512_shuffle_f32x4(value, value, 0x4e);
    }
}

TW_INLINE void vec_exchange(vec *a, vec *b, int distance) {
    vec first = *a, second = *b;
    switch (distance) {
    case 1:
        *a = _mm512_mask_moveldup_ps(first, 0xaaaa, second);
        *b = _mm512_mask_movehdup_ps(second, 0x5555, first);
        break;
    case 2:
        *a = _mm512_shuffle_ps(first, second, 0x44);
        *b = _mm512_shuffle_ps(first, second, 0xee);
        break;
    case 4:
        *a = _mm512_mask_shuffle_f32x4(first, 0xf0f0, second, second, 0xa0);
        *b = _mm512_mask_shuffle_f32x4(second, 0x0f0f, first, first, 0xf5);
        break;
    default:
        *a = _mm512_shuffle_f32x4(first, second, 0x44);
        *b = _mm512_shuffle_f32x4(first, second, 0xee);
        break;
    }
}

TW_INLINE vec vec_zip(vec even, vec odd, int half) {
    const vec_ints lanes = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    return _mm512_permutex2var_ps(even, (__m512i)(lanes + 8 * half), odd);
}

/* Quantised numbers */

TW_INLINE vec vec_round(vec value) {
    return _mm512_roundscale_ps(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

TW_INLINE vec_ints vec_load_signed_bytes(const void *data) {
    return (vec_ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(data));
}

TW_INLINE vec_shorts vec_load_signed_bytes_as_shorts(const void *data) {
    return (vec_shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(data));
}

TW_INLINE vec vec_gather_bytes(vec_words words, int every) {
    __m128i bytes =
        every == 1 ? _mm512_cvtepi32_epi8((__m512i)words) : _mm512_cvtepi64_epi8((__m512i)words);
    return (vec)_mm512_castsi128_si512(bytes);
}

TW_INLINE vec vec_saturate_bytes(const vec_ints *four) {
    const vec_ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    const __m512i bytes =
        _mm512_packs_epi16(_mm512_packs_epi32((__m512i)four[0], (__m512i)four[1]),
                           _mm512_packs_epi32((__m512i)four[2], (__m512i)four[3]));
    return (vec)_mm512_permutexvar_epi32((__m512i)order, bytes);
}

TW_INLINE vec vec_look_up(const float *table, vec_words indices) {
    return _mm512_permutexvar_ps((__m512i)indices, vec_load(table));
}

TW_INLINE vec_words vec_look_up_bytes(const void *table, vec_words indices) {
    return (vec_words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)),
                                          (__m512i)indices);
}

#endif
