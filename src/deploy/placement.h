/* A sketch as one rank of a deployment has it: its memory, and its time for a step. */
#ifndef TW_DEPLOY_PLACEMENT_H
#define TW_DEPLOY_PLACEMENT_H

#include "deploy/serving_engine.h"
#include "deploy/sketch.h"

/* A format of weights, as published checkpoints have it. */
typedef struct tw_served_format {
    const char *name;
    double bits;    /* with the scales; 0 leaves the graph's own */
    tw_dtype dtype; /* of a product's activations, as in tw_work; f32 leaves the graph's own */
} tw_served_format;

typedef struct tw_placement {
    const tw_sketch *sketch;
    const tw_serving_engine *engine;
    const tw_served_format *format;
    tw_deployment split; /* without zeros or defaults */
    tw_device device;    /* as the engine gets to use it */
    tw_device summing;   /* the same, with the fixed costs of the engine's own all-reduce */
    tw_spread tensor_ranks, all_ranks, stages;
    int sharing;
    bool rotates; /* the format is one of the compiler's schemes that do */

    /* Of the pipeline's stage that has room for the fewest tokens. */
    double layer_share;
    double weight_bytes, room_bytes; /* the second is left for the cache, and may be negative */
} tw_placement;

/* Fails for a split that the model, the engine or the device's links do not allow. */
bool tw_place_sketch(const tw_sketch *sketch, const tw_deployment *deployment,
                     tw_placement *placement, tw_error *error);

/* Why the engine cannot be started with that split, though it can be priced; or NULL. */
const char *tw_split_obstacle(const tw_placement *p);

/* The most sequences that one replica of attention runs at once, in all stages. */
static inline double tw_most_running(const tw_deployment *d) {
    return d->engine->max_batch * (d->engine->batch_per_stage ? d->pp : 1);
}

/* Of the model's layers. A stage has whole ones, and those that are left over go to the stages just
 * before the last, since the first has the embedding and the last the head. */
double tw_layer_share(const tw_placement *p, int stage);

/* The ranks that divide one matrix, or one row. */
double tw_ways_of(const tw_placement *p, const tw_sketched *k);

/* Checkpoints leave the routers and the head as they are. One of 4 bits, of a mixture of experts,
 * leaves attention too, since the experts have nearly all of its weights. */
bool tw_is_narrowed(const tw_placement *p, const tw_sketched *k);

double tw_weight_bits(const tw_placement *p, const tw_sketched *k);

/* Attention's for each token, or a recurrence's for each sequence. Where ranks outnumber the KV
 * heads, each still has a whole one. */
double tw_cached_bytes(const tw_placement *p, const tw_sketched *k);

/* One rank's cache and state for a sequence of that length. */
double tw_sequence_bytes(const tw_placement *placement, double length);

/* A step, as the busiest of the replicas of attention has it. */
typedef struct tw_step_shape {
    double decoding, decode_tokens,
        context; /* those sequences; their new and their cached tokens */
    double chunks, chunk_tokens, chunk_keys, chunk_pairs; /* of prompts */
    double all_tokens;                                    /* of all the replicas */
} tw_step_shape;

static inline void tw_add_chunk(tw_step_shape *shape, double sequences, double past, double count) {
    shape->chunks += sequences;
    shape->chunk_tokens += sequences * count;
    shape->chunk_keys += sequences * (past + count);
    shape->chunk_pairs += sequences * count * (past + (count + 1) / 2);
}

/* With any drafting, and with the host's part. */
double tw_step_seconds(const tw_placement *placement, const tw_step_shape *shape);

#endif
