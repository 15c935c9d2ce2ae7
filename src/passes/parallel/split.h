/* Computing only a rank's part of a value.
 *
 * A slice is pushed up through the nodes that make the value, for as long as each can work on its
 * own part. Wherever that ends, the whole is computed and sliced. So any split of any graph is
 * right, and one that reaches a linear's columns also saves the work.
 *
 * A split is traced for all ranks at once, so that they all decide alike, and built for one. */
#ifndef TW_PASSES_PARALLEL_SPLIT_H
#define TW_PASSES_PARALLEL_SPLIT_H

#include "ir/builder.h"

/* The ranks that share a graph, as collectives name them. */
typedef struct tw_ranks {
    int count, position;
    tw_arg rank, group;
    bool scales_apart; /* as in tw_parallelism */
} tw_ranks;

typedef struct tw_split {
    const tw_interval *spans; /* by rank */
    int axis;                 /* from the end; 0 leaves the value whole */
    bool overlaps;            /* ranks may share a span, as they do a KV head */
} tw_split;

typedef struct tw_part {
    tw_value *value;
    tw_split split;
    struct tw_part **operands; /* NULL for those used whole; none if the whole is to be sliced */
    struct tw_part *sibling;   /* another part of the same node */
    tw_value *built;
} tw_part;

/* The parts that one linear needs. Zero-initialised but for its first two fields, it is empty. */
typedef struct tw_splitter {
    tw_graph *graph;
    const tw_ranks *ranks;
    TW_VECTOR(tw_part *) parts;
    tw_table by_node;
} tw_splitter;

/* Makes `split`, of an axis of size `from`, take the same fractions of one of size `to`. False if
 * that would divide an element. */
bool tw_split_rescale(const tw_splitter *splitter, tw_split *split, tw_size from, tw_size to);

/* Traces the splits of `user`'s operands into `parts`, one for each. Returns whether any reaches
 * the columns of a linear that nothing needs whole. */
bool tw_split_trace(tw_splitter *splitter, const tw_node *user, const tw_split *splits,
                    tw_part **parts);

/* Fills `args` with the node's, where each operand that has a part is replaced by this rank's. */
void tw_split_arguments(tw_splitter *splitter, const tw_node *node, tw_part *const *parts,
                        tw_arg *args, tw_error *error);

/* Whether it is a linear, of any format, plain or grouped, with a weight that can be sliced at no
 * cost. */
bool tw_is_divisible_linear(const tw_node *node);

/* The axis of a linear's argument that runs along the result's columns, or 0. */
int tw_linear_column_axis(const tw_node *node, int position);

/* The size of the blocks in which a node rotates its rows, or 1. */
int64_t tw_rotation_of(const tw_node *node);

/* A query group is the query heads that read one KV head. These are the KV heads of `heads`. */
static inline tw_interval tw_kv_heads_of(tw_interval heads, int64_t group) {
    return (tw_interval){heads.begin / group, (heads.end + group - 1) / group};
}

/* Between the two halves of the work: split_trace.c and split_build.c. */
enum { TW_HEADS_AXIS = -3 };
bool tw_has_kv_heads(const tw_node *attention, int operand);
int64_t tw_heads_per_kv_head(const tw_node *attention);
const tw_node *tw_cache_store(const tw_node *scatter);
bool tw_scales_whole_rows(const tw_node *node);

/* Mixtures of experts */

bool tw_has_experts(const tw_graph *graph);

/* By the id of each value that the graph has now: whether a router gives it, which is a linear with
 * a column for each expert, from whose result the groups of rows are worked out. */
const bool *tw_find_routers(tw_graph *graph);

/* Moves the all-reduce of sharded experts below the sum over each token's experts, and merges it
 * with that of a shared expert. Values from `first_new` on are those that sharding has made. */
void tw_delay_expert_sums(tw_graph *graph, const tw_ranks *ranks, int first_new, tw_error *error);

#endif
