/* The quantisers. They give the same bits on every kernel set, and all that kernels.h promises
 * holds here too.
 *
 * x / scale is a true fp32 division, by the scale as it is stored. To i8 it is rounded to nearest
 * even, the offset is added, and the sum is rounded and clamped to -128..127; NaN gives 0. To fp8
 * it is a cast that saturates, infinities too, and keeps NaN. To fewer bits it takes the nearest
 * level; q is then u8, and groups fill whole bytes. A NaN makes the dynamic scale that covers it
 * NaN (its offset 0), and touches no other. Where there are no elements, a scale is 1. By kind:
 *
 *   static       `scale` (any float dtype) and the optional `offset` (any arithmetic dtype, for i8
 *                only) are inputs [K] of stride 0 or 1.
 *   symmetric    scale = max |x| / the greatest level, or 1 if that is stored as 0.
 *   asymmetric   To i8. With the range widened to hold 0, scale = (max - min) / 255, or 1 if that
 *                is stored as 0, and the i32 offset = round(-128 - min / scale).
 *   microscaled  OCP MX. The u8 scale is floor(log2(max |x|)) - floor(log2(the greatest level)) +
 *                127, clamped to 0..254, or 255 if the group has a NaN. The last group may be
 *                short. MXFP4 keeps the sign of a zero, and gives a group with a NaN codes of 0.
 *   fitted       For weights. Each group's scale is chosen to keep its squared error small. Below
 *                8 bits it has either sign. At 8 it leaves headroom, in groups of whole spans. */
#ifndef TW_KERNELS_QUANTISERS_H
#define TW_KERNELS_QUANTISERS_H

#include "base/formats.h"
#include "kernels/kernels.h"

typedef struct tw_quantise_stage {
    tw_quantiser_kind kind;
    const tw_weight_format *format; /* of q; NULL for i8 and fp8, where its dtype says all */
    bool per_tensor;                /* symmetric and asymmetric: one scale for all rows */
    int64_t group_size; /* one scale for each group along the last axis, or with 0 for each row */
    const tw_tensor *q; /* of x's shape, unless it holds nibbles */
    const tw_tensor *scale, *offset; /* dynamic ones are outputs: [], [..., 1] or [..., groups] */
    int64_t rotation; /* if above 1, what is quantised is tw_hadamard of x, in such blocks */
    bool headroom;    /* symmetric, to i8, in groups of whole spans: see headroom.h */
} tw_quantise_stage;

/* Multiplies each `block` of a row by Sylvester's Hadamard matrix over sqrt(block), which is its
 * own inverse. `block` is a power of two that divides the width. `x` is rows of floats; `out` is
 * f32. */
void tw_hadamard(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x,
                 int64_t block);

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

#endif
