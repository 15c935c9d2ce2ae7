#ifndef TW_KERNELS_ROWWISE_ROW_SUM_H
#define TW_KERNELS_ROWWISE_ROW_SUM_H

#include "kernels/isa/set.h"

/* Of a row of any width. All means are taken from this, so that a fused one has the same bits. */
static inline float tw_row_sum(const tw_row_kernels *kernels, tw_span row, int64_t width) {
    double total = 0;
    for (int64_t done = 0; done < width; done += TW_SUM_BLOCK)
        total += kernels->sum(tw_span_at(row, done), tw_min(TW_SUM_BLOCK, width - done));
    return (float)total;
}

#endif
