/* What the other drivers use of the norm. */
#ifndef TW_KERNELS_NORM_H
#define TW_KERNELS_NORM_H

#include "kernels/set.h"

/* tw_norm of the row at `position`. Returns the result's row: that of args->out, or else `spare`.
 */
tw_span tw_norm_row(const tw_kernel_set *set, const tw_norm_args *args, int64_t position,
                    void *spare);

/* The same for matrices and with a residual, where r(parts[0] + parts[1] + ...) stands for x's row.
 */
void tw_norm_summed_row(const tw_kernel_set *set, const tw_norm_args *args, int64_t position,
                        const char *const *parts, int count);

#endif
