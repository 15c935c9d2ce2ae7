/* What the other drivers use of the norm, and of its sums. */
#ifndef TW_KERNELS_ROWWISE_NORM_H
#define TW_KERNELS_ROWWISE_NORM_H

#include "kernels/isa/set.h"

/* Whether x has so many rows that they are unlikely to be in a near cache. */
static inline bool tw_norm_streams(const tw_tensor *x) {
    return tw_tensor_elements(x) * tw_float_size(x->dtype) > 256 << 10;
}

/* What follows each of four rows that is present. A norm reads in one stage and writes in another,
 * and would leave memory idle in one direction or the other. */
static inline void tw_list_rows_after(tw_next_rows *next, char *const *rows, int64_t row_bytes) {
    next->count = 0;
    for (int i = 0; i < 4; i++)
        if (rows[i]) next->starts[next->count++] = (uintptr_t)rows[i] + (uintptr_t)row_bytes;
}

/* tw_norm of the row at `position`. Returns the result's row: that of args->out, or else `spare`.
 */
tw_span tw_norm_row(const tw_kernel_set *set, const tw_norm_args *args, int64_t position,
                    void *spare);

/* The same for matrices and with a residual, where r(parts[0] + parts[1] + ...) stands for x's row.
 */
void tw_norm_summed_row(const tw_kernel_set *set, const tw_norm_args *args, int64_t position,
                        const char *const *parts, int count);

/* Of a row of any width. All means are taken from this, so that a fused one has the same bits. */
static inline float tw_row_sum(const tw_row_kernels *kernels, tw_span row, int64_t width) {
    double total = 0;
    for (int64_t done = 0; done < width; done += TW_SUM_BLOCK)
        total += kernels->sum(tw_span_at(row, done), tw_min(TW_SUM_BLOCK, width - done));
    return (float)total;
}

#endif
