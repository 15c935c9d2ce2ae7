/* Headroom: bounds on int8 codes under which their products can be summed in 16 bits.
 *
 * A processor without a dot-product instruction multiplies pairs of bytes into 16-bit lanes. A
 * *span* is 16 codes along K. One lane gets the products of its even pairs, and another those of
 * its odd pairs. By Cauchy and Schwarz, a lane's sum is at most the product of the two sides' norms
 * there. The instruction itself saturates, unless each pair of x has a small enough sum.
 *
 * Quantisers can leave this room. The GEMM checks for it, and gives the same bits without it. */
#ifndef TW_KERNELS_HEADROOM_H
#define TW_KERNELS_HEADROOM_H

#include <float.h>
#include <stdint.h>

#include "base/formats.h"

enum { TW_X_PAIR_BOUND = 128, TW_X_NORM_BOUND = 164, TW_WEIGHT_NORM_BOUND = 199 };

_Static_assert(INT16_MAX >= TW_X_NORM_BOUND * TW_WEIGHT_NORM_BOUND, "a lane's sum must fit");
_Static_assert(INT16_MAX >= TW_X_PAIR_BOUND * UINT8_MAX, "a pair's products must fit");

/* How large a lane's norm and a pair's sum count, beside the greatest magnitude. */
typedef struct tw_headroom {
    float norm_factor, pair_factor;
} tw_headroom;

/* Rounding adds up to sqrt(8) / 2 to a norm, and 1 to a pair's sum. A weight's scale may itself be
 * rounded down by 2^-8. Its pairs are free, as half of one is never above the peak. */
static const tw_headroom TW_X_HEADROOM = {127 / (TW_X_NORM_BOUND - 1.5F), 1};
static const tw_headroom TW_WEIGHT_HEADROOM = {127 / (TW_WEIGHT_NORM_BOUND - 2.5F), 0.5F};

/* No lane's norm is three times the peak, unless its squares have overflowed. */
static inline float tw_raised_peak(float peak, float wanted) {
    const float most = 3 * peak < FLT_MAX ? 3 * peak : FLT_MAX;
    const float raised = wanted < most ? wanted : most;
    return raised > peak ? raised : peak;
}

#endif
