/* The vector primitives for 64-bit Arm's NEON. vector/vector.h says what each must do. */
#ifndef TW_KERNELS_ISA_NEON_SIMD_H
#define TW_KERNELS_ISA_NEON_SIMD_H

#include <arm_neon.h>

#include "kernels/isa/set.h"

TW_DECLARE_KERNELS(neon);
#define VEC_EXPORT(table) tw_neon_##table

enum { VEC_LANES = 4, VEC_REGISTERS = 32 };

typedef float32x4_t vec;
typedef uint32x4_t vec_words, vec_mask;
typedef int32x4_t vec_ints;
typedef uint16x4_t vec_halves, vec_shorts;

/* Memory */

TW_INLINE bool vec_favours_one_run(void) {
    return false;
}

/* AVX2's, as no Arm processor has been timed. */
TW_INLINE int64_t vec_lines_in_flight(void) {
    return 32;
}

TW_INLINE vec vec_splat(float value) {
    return vdupq_n_f32(value);
}

TW_INLINE vec vec_load(const void *data) {
    vec value;
    memcpy(&value, data, sizeof value);
    return value;
}

TW_INLINE vec_words vec_load_words(const void *data) {
    return (vec_words)vec_load(data);
}

TW_INLINE void vec_store(void *data, vec value) {
    memcpy(data, &value, sizeof value);
}

#include "kernels/isa/partial_moves.h"

TW_INLINE vec_halves vec_load_halves(const void *data) {
    return (vec_halves)vld1_u8(data);
}

TW_INLINE void vec_store_halves(void *data, vec_halves halves) {
    vst1_u8(data, (uint8x8_t)halves);
}

/* Conversions */

TW_INLINE vec_halves vec_low_bytes(vec value) {
    return vget_low_u16((uint16x8_t)value);
}

TW_INLINE vec vec_from_low_bytes(vec_halves halves) {
    return (vec)vcombine_u16(halves, vdup_n_u16(0));
}

TW_INLINE vec_words vec_extend(vec_halves halves) {
    return vmovl_u16(halves);
}

TW_INLINE vec_halves vec_truncate(vec_words words) {
    return vmovn_u32(words);
}

TW_INLINE vec vec_from_f16(vec_halves halves) {
    return vcvt_f32_f16((float16x4_t)halves);
}

TW_INLINE vec vec_upper_halves(vec_words a, vec_words b) {
    return (vec)vuzp2q_u16((uint16x8_t)a, (uint16x8_t)b);
}

TW_INLINE vec_halves vec_to_f16(vec value) {
    return (vec_halves)vcvt_f16_f32(value);
}

TW_INLINE vec_words vec_round_upper_halves(vec value) {
    const vec_words bits = (vec_words)value;
    return bits + 0x7fff - vtstq_u32(bits, vdupq_n_u32(0x10000));
}

/* Arithmetic */

TW_INLINE vec vec_fma(vec a, vec b, vec c) {
    return vfmaq_f32(c, a, b);
}

/* The intrinsic lets the compiler multiply by one lane, which spares a broadcast. */
TW_INLINE vec vec_fma_into(vec sums, vec a, vec b) {
    return vfmaq_f32(sums, a, b);
}

/* fmin and fmax would choose otherwise among zeros and NaNs. */
TW_INLINE vec vec_min(vec a, vec b) {
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

TW_INLINE vec vec_max(vec a, vec b) {
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

TW_INLINE vec vec_sqrt(vec value) {
    return vsqrtq_f32(value);
}

TW_INLINE vec vec_floor(vec value) {
    return vrndmq_f32(value);
}

/* In two steps, as the power itself may be out of a float's range. */
TW_INLINE vec vec_ldexp(vec value, vec exponent) {
    const vec_ints whole = vcvtnq_s32_f32(exponent);
    const vec_words first = (vec_words)(whole >> 1), second = (vec_words)whole - first;
    return value * (vec)((first + 127) << 23) * (vec)((second + 127) << 23);
}

/* Masks */

TW_INLINE vec_mask vec_less(vec a, vec b) {
    return vcltq_f32(a, b);
}

TW_INLINE vec_mask vec_less_equal(vec a, vec b) {
    return vcleq_f32(a, b);
}

TW_INLINE vec_mask vec_equal(vec a, vec b) {
    return vceqq_f32(a, b);
}

TW_INLINE vec_mask vec_is_nan(vec value) {
    return ~vceqq_f32(value, value);
}

TW_INLINE vec vec_select(vec_mask mask, vec chosen, vec otherwise) {
    return vbslq_f32(mask, chosen, otherwise);
}

TW_INLINE vec_mask vec_mask_from_bits(uint64_t bits) {
    return vtstq_u32(vdupq_n_u32((uint32_t)bits), (vec_words){1, 2, 4, 8});
}

TW_INLINE uint64_t vec_mask_bits(vec_mask mask) {
    return vaddvq_u32(mask & (vec_words){1, 2, 4, 8});
}

TW_INLINE uint64_t vec_nonzero_bytes(vec value) {
    const uint8x16_t bits = vtstq_u8((uint8x16_t)value, (uint8x16_t)value) &
                            (uint8x16_t)vdupq_n_u64(0x8040201008040201);
    return vaddv_u8(vget_low_u8(bits)) | (uint64_t)vaddv_u8(vget_high_u8(bits)) << 8;
}

/* Across lanes */

TW_INLINE vec vec_swap(vec value, int distance) {
    return distance == 1 ? vrev64q_f32(value) : vextq_f32(value, value, 2);
}

TW_INLINE void vec_exchange(vec *a, vec *b, int distance) {
    const vec first = *a, second = *b;
    if (distance == 1) {
        *a = vtrn1q_f32(first, second);
        *b = vtrn2q_f32(first, second);
    } else {
        *a = (vec)vtrn1q_u64((uint64x2_t)first, (uint64x2_t)second);
        *b = (vec)vtrn2q_u64((uint64x2_t)first, (uint64x2_t)second);
    }
}

TW_INLINE vec vec_zip(vec even, vec odd, int half) {
    return half == 0 ? vzip1q_f32(even, odd) : vzip2q_f32(even, odd);
}

/* Quantised numbers */

TW_INLINE vec vec_round(vec value) {
    return vrndnq_f32(value);
}

TW_INLINE vec_ints vec_round_to_ints(vec value) {
    return vcvtnq_s32_f32(value);
}

TW_INLINE vec vec_from_ints(vec_ints value) {
    return vcvtq_f32_s32(value);
}

TW_INLINE vec_ints vec_max_ints(vec_ints a, vec_ints b) {
    return vmaxq_s32(a, b);
}

TW_INLINE vec_shorts vec_load_signed_bytes_as_shorts(const void *data) {
    uint32_t four;
    memcpy(&four, data, sizeof four);
    return (vec_shorts)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(four)));
}

TW_INLINE vec_ints vec_load_signed_bytes(const void *data) {
    return vmovl_s16((int16x4_t)vec_load_signed_bytes_as_shorts(data));
}

TW_INLINE vec vec_gather_bytes(vec_words words, int every) {
    return (vec)vqtbl1q_u8((uint8x16_t)words,
                           (uint8x16_t)vdupq_n_u32(every == 1 ? 0x0c080400 : 0x0800));
}

TW_INLINE vec vec_saturate_bytes(const vec_ints *four) {
    return (vec)vqmovn_high_s16(vqmovn_s16(vqmovn_high_s32(vqmovn_s32(four[0]), four[1])),
                                vqmovn_high_s32(vqmovn_s32(four[2]), four[3]));
}

TW_INLINE vec vec_look_up(const float *table, vec_words indices) {
    return (vec)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table),
                           (uint8x16_t)((indices & 15) * 0x04040404 + 0x03020100));
}

TW_INLINE vec_words vec_look_up_bytes(const void *table, vec_words indices) {
    return (vec_words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

TW_INLINE vec_words vec_zip_bytes(vec_words low, vec_words high, int half) {
    return (vec_words)(half == 0 ? vzip1q_u8((uint8x16_t)low, (uint8x16_t)high)
                                 : vzip2q_u8((uint8x16_t)low, (uint8x16_t)high));
}

TW_INLINE vec_words vec_unzip_bytes(vec_words first, vec_words second) {
    return (vec_words)vuzp1q_u8((uint8x16_t)first, (uint8x16_t)second);
}

TW_INLINE vec_words vec_add_words_into(vec_words sums, vec_words terms) {
    return sums + terms;
}

TW_INLINE uint16x8_t dot_byte_pairs(vec_words a, vec_words b) {
    const uint16x8_t unsigned_side = (uint16x8_t)a;
    const uint16x8_t even = (uint16x8_t)((int16x8_t)((uint16x8_t)b << 8) >> 8);
    const uint16x8_t odd = (uint16x8_t)((int16x8_t)b >> 8);
    return vmlaq_u16((unsigned_side & 0xff) * even, unsigned_side >> 8, odd);
}

TW_INLINE void vec_subtract_byte_pairs(vec_words *sums, const vec_words *a, vec_words b) {
    sums[0] = (vec_words)((uint16x8_t)sums[0] - dot_byte_pairs(a[0], b));
    sums[1] = (vec_words)((uint16x8_t)sums[1] - dot_byte_pairs(a[1], b));
}

TW_INLINE vec_words vec_dot_shorts(vec_words a, vec_words b) {
    return (vec_words)vpaddq_s32(vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b)),
                                 vmull_high_s16((int16x8_t)a, (int16x8_t)b));
}

TW_INLINE void vec_add_short_pairs(vec_words *sums, const vec_words *a, vec_words b) {
    sums[0] = vec_add_words_into(sums[0], vec_dot_shorts(a[0], b));
    sums[1] = vec_add_words_into(sums[1], vec_dot_shorts(a[1], b));
}

#endif
