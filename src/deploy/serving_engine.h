/* What the model knows of some serving software. docs/deployments.md has the format, and the
 * meaning of each figure. In here, times are in seconds. */
#ifndef TW_DEPLOY_SERVING_ENGINE_H
#define TW_DEPLOY_SERVING_ENGINE_H

#include "cost/figures.h"
#include "tensorweld/deploy.h"

typedef enum tw_engine_flag {
    TW_FLAG_TP,
    TW_FLAG_DP,
    TW_FLAG_EP,
    TW_FLAG_PP,
    TW_FLAG_QUANTIZE,
    TW_FLAG_FP8_CACHE,
    TW_FLAG_INT8_CACHE,
    TW_FLAG_BATCH,
    TW_FLAG_COUNT,
} tw_engine_flag;

enum { TW_LONGEST_FLAG = 160 };

struct tw_serving_engine {
    tw_stem name;
    double max_batch, chunk_tokens, idle_chunk_tokens, memory_fraction;
    double head_bits; /* of a quantised model's output head; 0 if that stays as it is */
    double steps_ahead, fuses_quantisers, hides_small_ops, fp8_cache_needs_fp4;   /* each 0 or 1 */
    double narrows_f32, splits_heads_unevenly, batch_per_stage, reserves_answers; /* and these */
    double kernel, collective, expert_efficiency, half_width; /* 0 for the device's own */
    double matrix_speed, memory_speed, link_speed;
    double expert_tile, routing_skew;
    double step, sequence, eager_kernel, request, intake, lock;
    double answer_spread;
    double ttft_error, tpot_error;

    /* A split, or a cache, that has no flag is one that the software lacks. */
    char flags[TW_FLAG_COUNT][TW_LONGEST_FLAG];

    /* Its flag takes the number. Otherwise that split has one rank or all. */
    bool splits_experts_partly, replicates_partly;
};

#endif
