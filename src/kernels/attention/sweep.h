/* What attention's driver shares with its tasks, each of which sweeps some queries over keys. */
#ifndef TW_KERNELS_ATTENTION_SWEEP_H
#define TW_KERNELS_ATTENTION_SWEEP_H

#include <stdatomic.h>

#include "kernels/attention/visibility.h"

enum { TW_MAX_BLOCK_QUERIES = 192, TW_PART_KEYS = 4 * TW_KEY_BLOCK };

/* Consecutive queries of one sequence that share a KV head. They are numbered token by token, and
 * within a token by head. */
typedef struct tw_query_block {
    int64_t sequence, batch, kv_head, first_row, rows;
} tw_query_block;

/* What some queries have gathered from some keys. */
typedef struct tw_gathered {
    float *outputs; /* [rows, width] */
    tw_running_softmax *softmaxes;
} tw_gathered;

typedef struct tw_attention_job {
    const tw_kernel_set *set;
    const tw_attention_args *args;
    const tw_micro_kernel *key_kernel;
    /* The two ways to be coarse. */
    bool cuts_weights;
    const tw_direct_attention *on_bytes;
    /* For the first way, where the set has them and they apply: for many queries, and for few. */
    const tw_coarse_attention *fused;
    const tw_direct_attention *on_pairs;
    int64_t group; /* query heads for each KV head */
    int64_t depth, key_lines, query_stride;
    int64_t width;                          /* of the values, padded to whole tiles */
    int64_t keys_at, widened_at, values_at; /* in a thread's workspace, behind the queries */
    tw_visibility visibility;
    atomic_bool lacks_page;
} tw_attention_job;

/* One task's state. */
typedef struct tw_sweep {
    tw_attention_job *job;
    tw_query_block block;
    const tw_query_block *next; /* that the thread is likely to take after it, or NULL */
    char *workspace;
    tw_interval keys;   /* outside which no query sees any */
    tw_interval common; /* that every query sees whole */
    tw_sight sights[TW_MAX_BLOCK_QUERIES];
} tw_sweep;

/* Sets a job's fields up to its visibility, and returns the bytes of a workspace. */
int64_t tw_plan_sweeps(tw_attention_job *job, int64_t block_rows);

/* Sets the rest of a sweep from its first four fields. */
void tw_begin_sweep(tw_sweep *sweep);

/* Starts `out` afresh, and gathers the keys of that part into it. */
void tw_sweep_part(const tw_sweep *sweep, int64_t part, tw_gathered out);

/* The head and the token of one of a block's queries, in q or in the output. */
static inline tw_span tw_query_row(const tw_attention_job *job, const tw_tensor *tensor,
                                   const tw_query_block *block, int64_t row) {
    const int64_t *strides = tensor->strides, number = block->first_row + row;
    const int64_t head = block->kv_head * job->group + number % job->group;
    return tw_span_at(tw_span_of(tensor), block->batch * strides[0] + head * strides[1] +
                                              number / job->group * strides[2]);
}

#endif
