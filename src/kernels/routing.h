/* The kernels that choose experts and order tokens. All that kernels.h promises holds here too. */
#ifndef TW_KERNELS_ROUTING_H
#define TW_KERNELS_ROUTING_H

#include "kernels/kernels.h"

/* The first elements of each row in sorted order, and where they stood. -0 equals 0, and NaN is
 * above every number. */
typedef struct tw_order_args {
    const tw_tensor *x; /* rows, of an arithmetic dtype */
    bool descending;
    bool stable; /* equal elements keep their order; otherwise they fall as in PyTorch's topk */
    bool sorted; /* unless this or `stable` is set, those chosen come in the order of its topk */
    const tw_tensor *values, *indices; /* [..., count], of x's dtype and of i64; count <= width */
} tw_order_args;

size_t tw_order_scratch(const tw_machine *machine, const tw_order_args *args);
void tw_order(const tw_machine *machine, const tw_order_args *args);

/* r(0 + x[0] + x[1] + ...) along an axis other than the last, summed from the left, as over a
 * token's experts. `x` is rows of floats, and `out` has its shape but for a 1 at that axis. */
enum { TW_MOST_SLICES = 32 };
void tw_sum_slices(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x, int axis);

/* Counts the f32 elements of `x` in each of the equal bins from `low` to `high`, into an i64
 * vector. The last bin includes `high`; what lies outside, or is NaN, is not counted. */
void tw_histogram(const tw_machine *machine, const tw_tensor *counts, const tw_tensor *x, float low,
                  float high);

/* floor(x / divisor) of integers, for a positive divisor. Same types. */
void tw_quotient(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x,
                 int64_t divisor);

/* Fills an i64 vector, as far as it goes, with the positions of a boolean vector's true elements.
 * Returns how many there are. */
int64_t tw_true_positions(const tw_tensor *positions, const tw_tensor *mask);

#endif
