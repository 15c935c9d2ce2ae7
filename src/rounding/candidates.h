/* One weight, rounded at each width that a layer may get. */
#ifndef TW_ROUNDING_CANDIDATES_H
#define TW_ROUNDING_CANDIDATES_H

#include "rounding/budget.h"
#include "rounding/hessian.h"
#include "rounding/store.h"

/* The last width is 8 bits, for which rounding to nearest is enough. Nothing is kept of it. */
enum { TW_STORED_WIDTHS = TW_WIDTHS - 1 };

typedef struct tw_candidates {
    int64_t matrices, rows, depth;
    tw_rounded_weight rounded[TW_STORED_WIDTHS];
    /* The mean square of what rounding adds to the results: summed over the columns at each width,
     * and for each column at the narrowest. */
    double errors[TW_WIDTHS];
    float *column_errors;
} tw_candidates;

/* Makes room for a weight that is a matrix or a stack of them. */
tw_candidates tw_make_candidates(tw_arena *arena, uint64_t key, const tw_tensor *weight);

/* Rounds the matrix at `index`, which met that `share` of the rows. `work` lends working memory. */
void tw_round_candidates(const tw_machine *machine, tw_arena *work, tw_candidates *candidates,
                         const tw_hessian *hessian, const tw_tensor *weight, int64_t index,
                         double share);

/* What the weight takes at that width, with its scales. */
double tw_candidate_bits(const tw_candidates *candidates, int width);

#endif
