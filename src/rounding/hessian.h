/* A layer's statistics: the Hessian of its squared error, H = X^T X over its calibration inputs,
 * in the factored form that error feedback needs. */
#ifndef TW_ROUNDING_HESSIAN_H
#define TW_ROUNDING_HESSIAN_H

#include "base/arena.h"
#include "kernels/gemm.h"

/* Work along K goes in blocks: products between them, and plain loops within one. */
enum { TW_FEEDBACK_BLOCK = 64 };

/* With its columns in `order`, the damped H is L diag(pivots) L^T, where L is lower triangular and
 * has ones on its diagonal. H is a mean over the rows of X. */
typedef struct tw_hessian {
    int64_t depth;
    const int32_t *order; /* by rising energy */
    const float *pivots;
    const float *lower; /* L, as [depth, depth] */
    /* For each block, the rows of L^T that it has, from the next block on, as a packed weight. */
    const void *const *packed;
    double trace, damping; /* of H, and what was added to each of its diagonal */
} tw_hessian;

/* `x` is [rows, depth], of any floats, and may have no rows. It is rotated first.
 * Rows that are not finite do not count. All memory is the arena's. */
tw_hessian tw_factor_hessian(const tw_machine *machine, tw_arena *arena, const tw_tensor *x);

/* What this folder's files share. */

/* Zeroed, and aligned as packed weights and scratch must be. */
void *tw_aligned_memory(tw_arena *arena, size_t bytes);

static inline tw_tensor tw_matrix(const void *data, tw_dtype dtype, int64_t rows, int64_t columns,
                                  int64_t stride) {
    return (tw_tensor){.data = (void *)data,
                       .dtype = dtype,
                       .rank = 2,
                       .shape = {rows, columns},
                       .strides = {stride, 1}};
}

/* Writes a row of a matrix of any floats and strides, rotated. */
void tw_load_rotated(const tw_machine *machine, float *out, const tw_tensor *matrix, int64_t row,
                     int64_t rotation);

#endif
