/* bf16 products with AVX512-BF16, whose vdpbf16ps adds two products to each lane at once.
 *
 * A panel's word is already a pair of consecutive k, and so is a word of a bf16 row. The
 * instruction adds the second product first, and treats subnormal numbers as zero. */
#include "kernels/isa/vector/compact_tile.h"

TW_INLINE vec accumulate(vec sums, vec left, vec right) {
    return _mm512_dpbf16_ps(sums, (__m512bh)right, (__m512bh)left);
}

static void multiply(const tw_tile *tile) {
    multiply_tile(TW_F32, tile);
}

static void multiply_compact(const tw_tile *tile) {
    multiply_compact_tile(TW_F32, tile);
}

const tw_micro_kernel tw_avx512_dot_bf16 = {TILE_SHAPE, multiply,      TW_BF16,
                                            NULL,       COMPACT_SHAPE, multiply_compact};
