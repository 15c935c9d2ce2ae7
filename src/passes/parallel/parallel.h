/* Tensor and sequence parallelism. docs/parallelism.md describes what these passes make. */
#ifndef TW_PASSES_PARALLEL_PARALLEL_H
#define TW_PASSES_PARALLEL_PARALLEL_H

#include "rewrite/rewrite.h"

typedef struct tw_parallelism {
    int tp;
    int64_t sp_threshold; /* 0 unless the user gave one */
    enum { TW_EXPERTS_UNKNOWN, TW_EXPERTS_ABSENT, TW_EXPERTS_PRESENT } experts;
    bool scales_apart; /* each rank scales its own part of a row, as other software does */
} tw_parallelism;

/* Whether the graph is already one rank's part of a larger one. */
bool tw_has_collectives(const tw_graph *graph);

/* Makes a one-device graph into the part that `rank` runs, among the `tp` consecutive ranks that
 * hold it. Inputs and outputs stay whole. Every rank's part has the same collectives. */
bool tw_shard(tw_graph *graph, int rank, const tw_parallelism *how, tw_error *error);

/* The tokens from which sequence parallelism applies. Without a graph, for a dense model. */
int64_t tw_sp_threshold(const tw_parallelism *settings, const tw_graph *graph);

/* The name by which `disable` turns that setting off. */
#define TW_SEQUENCE_SLICES "sequence_parallel.slices"

typedef struct tw_sequence_settings {
    int64_t threshold;
    bool sinks_quantisers; /* the gather sinks below a norm's quantiser too */
    bool slices; /* a whole operand gives up this rank's rows; else it ends the sharded part */
    bool keeps_batch_axis;    /* blocks of [1, T, H] are [1, T/p, H], and not matrices */
    const tw_rule_set *rules; /* for the foreign operators that work row by row */
} tw_sequence_settings;

/* Splits each all-reduce that leads to a norm into its two halves, and sinks the gather below the
 * norm. Under the threshold, it notes misses instead. */
bool tw_split_sequence(tw_rewriter *rewriter, const tw_sequence_settings *settings);

#endif
