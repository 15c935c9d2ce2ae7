/* The quantisers and the quantised linears. All that kernels.h promises holds here too. */
#ifndef TW_KERNELS_QUANTISED_H
#define TW_KERNELS_QUANTISED_H

#include "kernels/kernels.h"

/* Quantisers. They give the same bits on every kernel set.
 *
 * x / scale is a true fp32 division, by the scale as it is stored. To i8 it is rounded to nearest
 * even, the offset is added, and the sum is rounded and clamped to -128..127; NaN gives 0. To fp8
 * it is a cast that saturates, infinities too, and keeps NaN. A NaN makes the dynamic scale that
 * covers it NaN (its offset 0), and touches no other. Where there are no elements, a scale is 1. */

typedef enum tw_quantiser {
    /* `scale` (any float dtype) and the optional `offset` (any arithmetic dtype, for i8 only) are
     * inputs [K] of stride 0 or 1. */
    TW_QUANTISE_STATIC,
    /* scale = max |x| / M, with M = 127, 448 or 57344 by q's dtype. If it is stored as 0, it is 1.
     */
    TW_QUANTISE_SYMMETRIC,
    /* To i8. With the range widened to hold 0, scale = (max - min) / 255, or 1 if that is stored as
     * 0, and the i32 offset = round(-128 - min / scale). */
    TW_QUANTISE_ASYMMETRIC,
    /* OCP MX. q is u8 [..., K/2], the even element in the low nibble and bit 3 the sign, also of a
     * zero. The u8 scale is floor(log2(max |x|)) - 2 + 127, clamped to 0..254, or 255 if the group
     * has a NaN, whose codes are then 0. Groups are even, and the last may be short. */
    TW_QUANTISE_MXFP4,
    /* For weights. q is u8 [..., K/2]: -8..7 stored plus 8, the even element in the high nibble.
     * Each even group has a scale of either sign, chosen to keep its squared error small. */
    TW_QUANTISE_INT4,
} tw_quantiser;

typedef struct tw_quantise_stage {
    tw_quantiser kind;
    bool per_tensor;    /* symmetric and asymmetric: one scale for all rows */
    int64_t group_size; /* one scale for each group along the last axis, or with 0 for each row */
    const tw_tensor *q; /* i8, f8e4m3 or f8e5m2 of x's shape, unless stated above */
    const tw_tensor *scale, *offset; /* dynamic ones are outputs: [], [..., 1] or [..., groups] */
} tw_quantise_stage;

/* One function serves all three kernels below; `x` is theirs, or the gate. */
size_t tw_quantise_scratch(const tw_machine *machine, const tw_tensor *x,
                           const tw_quantise_stage *stage);

/* `x` is rows of floats. */
void tw_quantise(const tw_machine *machine, const tw_tensor *x, const tw_quantise_stage *stage);

/* These quantise the result of tw_norm or tw_swiglu, rounded as it would be, in one pass over each
 * row, or two for a scale per tensor. The norm's own outputs stay optional. `gate` and `up` are
 * rows. */
void tw_norm_quantise(const tw_machine *machine, const tw_norm_args *norm,
                      const tw_quantise_stage *stage);
void tw_swiglu_quantise(const tw_machine *machine, tw_scalar_op activation, const tw_tensor *gate,
                        const tw_tensor *up, const tw_quantise_stage *stage);

/* Quantised linears: r(dequant(x) @ dequant(w)^T + bias), where dequant(q) = (q - offset) * scale.
 *
 * Nothing is rounded below fp32 before r(). Where both sides are integers or MXFP4, the sum over
 * each stretch of K is exact, offsets included, however long it is. A stretch has one pair of
 * scales, and is at least as long as the greatest common divisor of the two sides' groups. As
 * with tw_linear, an element's bits depend on neither the other rows nor the other columns. */

typedef enum tw_encoding {
    TW_ENCODING_FLOAT, /* activations only; they have no scale */
    TW_ENCODING_INT8,
    TW_ENCODING_INT4, /* weights only; as TW_QUANTISE_INT4 packs them */
    TW_ENCODING_FP8,  /* e4m3 or e5m2, by the dtype */
    TW_ENCODING_MXFP4,
} tw_encoding;

/* Rows of K numbers in a narrow form. A group holds `group_size` of them; it divides K, and may be
 * of any size, except that MXFP4's is even and may leave the last group short. */
typedef struct tw_quant_tensor {
    tw_encoding encoding;
    int64_t group_size;
    const tw_tensor *values; /* [..., K], or u8 [..., K/2] */
    const tw_tensor *scale;  /* [..., groups], free strides; floats, or u8 for MXFP4 */
    /* Optional, for integers: like `scale`, of any arithmetic dtype, holding whole numbers within
     * -256..256. (A fraction is honoured too, though the sums are then not exact.) */
    const tw_tensor *offset;
} tw_quant_tensor;

/* A weight's `values` are [N, ...] with free strides. The packed form is as narrow as they and the
 * scales are, within a few percent, and suits activations of the encoding, the group size and the
 * presence of an offset that `x` has; nothing else of `x` is read. The pairs (x, weight) are:
 * float with any weight, int8 with int8 or int4, fp8 with fp8, and MXFP4 with MXFP4. */
size_t tw_quant_packed_size(const tw_machine *machine, const tw_quant_tensor *x,
                            const tw_quant_tensor *weight);
void tw_pack_quant(const tw_machine *machine, void *packed, const tw_quant_tensor *x,
                   const tw_quant_tensor *weight);

typedef struct tw_quant_linear_args {
    tw_quant_tensor x;      /* `values` is rows */
    tw_quant_tensor weight; /* as it was packed; its tensors' data is not read, and may be gone */
    const void *packed;
    const tw_tensor *bias; /* optional; rows [N], of any float dtype */
    const tw_tensor *out;  /* [..., N], of any float dtype */
} tw_quant_linear_args;

size_t tw_quant_linear_scratch(const tw_machine *machine, const tw_quant_linear_args *args);
void tw_quant_linear(const tw_machine *machine, const tw_quant_linear_args *args);

#endif
