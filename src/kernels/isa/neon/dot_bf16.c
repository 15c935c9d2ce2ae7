/* bf16 products with bfdot, which adds two products to each lane at once.
 *
 * A panel's word is already a pair of consecutive k, and so is a word of a bf16 row. The
 * instruction adds the two products first. It rounds to odd, and treats subnormal numbers as zero.
 */
#include "kernels/isa/vector/compact_tile.h"

/* All lanes of `left` are alike. Naming only the first spares a broadcast. */
TW_INLINE vec accumulate(vec sums, vec left, vec right) {
    __asm__ volatile("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sums) : "w"(right), "w"(left[0]));
    return sums;
}

static void multiply(const tw_tile *tile) {
    multiply_tile(TW_F32, tile);
}

static void multiply_compact(const tw_tile *tile) {
    multiply_compact_tile(TW_F32, tile);
}

const tw_micro_kernel tw_neon_dot_bf16 = {
    TILE_SHAPE, multiply, TW_BF16, NULL, COMPACT_SHAPE, .multiply_compact = multiply_compact};
