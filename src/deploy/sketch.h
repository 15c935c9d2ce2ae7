/* A sketch of a decoder: the kernels that any serving software would run for its graph.
 *
 * Such software has its own kernels, so only what the graph forces is kept: the products, one
 * kernel for each attention or recurrence, one for all the small work between two of those, and
 * the places where a split would need a sum. Equal kernels are one entry with a count. */
#ifndef TW_DEPLOY_SKETCH_H
#define TW_DEPLOY_SKETCH_H

#include "estimate/estimator.h"

typedef enum tw_sketched_kind {
    TW_SKETCHED_VECTOR,
    TW_SKETCHED_FEEDING, /* small work that makes the rows of experts' products */
    TW_SKETCHED_PRODUCT,
    TW_SKETCHED_ATTENTION,
    TW_SKETCHED_RECURRENCE,
    TW_SKETCHED_SUM, /* of the ranks' partial results, which ends a block */
} tw_sketched_kind;

typedef enum tw_block_kind {
    TW_MLP_BLOCK,
    TW_MIXER_BLOCK, /* with attention or a recurrence */
    TW_EXPERT_BLOCK,
    TW_HEAD_BLOCK,
} tw_block_kind;

/* How tensor parallelism divides a kernel. Any but a product is whole, or by columns. */
typedef enum tw_division { TW_UNDIVIDED, TW_BY_COLUMNS, TW_BY_DEPTH } tw_division;

/* It has no padding, and is compared as bytes. */
typedef struct tw_sketched {
    tw_sketched_kind kind;
    tw_block_kind block;
    tw_division division;
    tw_dtype dtype; /* of the activations */

    /* A product's rows, or else the bytes that are moved. */
    double per_token, per_sequence;
    double ops;    /* of small work, for each token */
    double routed; /* further bytes for each token, which the ranks of its experts move */

    double columns, depth, experts, weight_bits;

    /* For one query and one key. The second is of latent attention, on the cache as it is. */
    double pair_ops, absorbed_ops;
    double heads, kv_heads, window;
    double cached; /* attention's elements for each token, or a recurrence's for each sequence */

    double count;
} tw_sketched;

typedef struct tw_sketch {
    TW_VECTOR(tw_sketched) kernels;
    double other_weight_bytes; /* the embedding's, mostly, unless it is tied */
    double tied_bytes;         /* of an embedding that is also the head's weight */
    double layers, experts, heads;
    double token_bytes, choices; /* of the residual stream; and the experts that a token goes to */
    tw_dtype dtype;
    const struct tw_sketch *in_16_bits; /* the same model as bf16, if it is f32; or else itself */
} tw_sketch;

/* It is made at the first call, and lives as long as the estimator. NULL on failure. */
const tw_sketch *tw_sketch_of(tw_estimator *estimator, tw_error *error);

#endif
