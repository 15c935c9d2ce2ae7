/* The passes that are not rules. None touches data, and each returns whether it changed the graph.
 * The manager runs them; see pipeline.h. */
#ifndef TW_PASSES_PASSES_H
#define TW_PASSES_PASSES_H

#include "ir/graph.h"

/* Folds views and casts that change nothing, merges equal nodes, and removes dead ones. */
bool tw_simplify(tw_graph *graph);

/* The same, but what the graph as it was given computes twice stays so. `disable` chooses this by
 * the name. */
bool tw_simplify_keeping_repeats(tw_graph *graph);
#define TW_MERGE_REPEATS "canonicalise.repeats"

/* Moves a view that keeps rows whole below the operators that work row by row, so that it does not
 * stand between two that would fuse. */
bool tw_sink_views(tw_graph *graph);

/* Has latent attention read its compressed cache, with the up-projections absorbed into its queries
 * and its results. Those products are grouped linears, whose groups are heads and not experts. */
bool tw_absorb_expansions(tw_graph *graph);
bool tw_is_linear_by_heads(const tw_node *node);

/* Whether it is a quantiser as the schemes int8 and int4 have them. */
bool tw_quantises_rotated(const tw_node *node);

/* Whether the graph's other roundings outweigh those of coarse attention; and the pass that lets
 * the kernels narrow the operands of each attention. */
bool tw_hides_coarseness(const tw_graph *graph);
bool tw_coarsen_attention(tw_graph *graph, tw_error *error);

/* Has each quantiser of rotated activations leave headroom, if its groups allow. */
bool tw_leave_headroom(tw_graph *graph);

/* Makes the linears of one input into one, on their concatenated weights. */
bool tw_merge_projections(tw_graph *graph);

/* Moves a choice of rows above the operators whose other rows nobody reads. */
bool tw_hoist_slices(tw_graph *graph);

/* The tokens of one call: the product of the residual stream's leading sizes, or 1 if the imported
 * graph has nothing that looks like one. */
tw_size tw_token_count(tw_graph *graph);

#endif
