/* The three methods of the quantised linear, and what their driver lends them.
 *
 * The method depends on the encodings, the groups and K, and never on the number of rows. */
#ifndef TW_KERNELS_GEMM_QUANT_LINEAR_H
#define TW_KERNELS_GEMM_QUANT_LINEAR_H

#include "kernels/gemm/quant_pack.h"
#include "kernels/gemm/strips.h"

/* The methods' own plans. Whatever ends in _at is a distance in bytes. */

typedef struct tw_decoded_plan {
    const tw_decoding_kernels *kernels;
    bool in_registers;
    int64_t slice_depth, widened_at;
} tw_decoded_plan;

typedef struct tw_dots_plan {
    bool in_runs, wide_left, widens, shares_lines;
    int64_t stretch_depth, stretches;
    int64_t spare_at, stretches_at, x_offsets_at, runs_at;              /* in a staged row */
    int64_t scales_at, offsets_at, widened_at, dots_at, column_sums_at; /* in a workspace */
} tw_dots_plan;

typedef struct tw_quant_job {
    const tw_machine *machine;
    const tw_quant_linear_args *args;
    const struct tw_quant_method *method;
    tw_quant_layout weight;
    int64_t x_group_size, blocks, block_rows;

    /* The method's plan. The scratch holds the staged rows [slices, block_rows, left_stride], then
     * what the threads share, then each one's workspace, which starts with its sums. */
    int64_t slices, left_stride, shared_bytes, thread_bytes;
    union {
        tw_decoded_plan decoded;
        tw_dots_plan dots;
    };

    /* The current block of rows. */
    int64_t first_row, rows, tiles, stage_tasks;
} tw_quant_job;

/* One row of x. */
typedef struct tw_quant_row {
    const uint8_t *values;
    const char *scales, *offsets; /* each NULL if x has none */
    int64_t scale_step, offset_step;
    tw_dtype scale_dtype, offset_dtype;
} tw_quant_row;

typedef struct tw_quant_method {
    int64_t bytes_per_k; /* of a staged row, roughly */
    void (*plan)(tw_quant_job *job);
    void (*prepare)(const tw_quant_job *job); /* optional: fills what the threads share */
    void (*stage)(const tw_quant_job *job, int64_t row, const tw_quant_row *x);
    void (*multiply)(const tw_quant_job *job, const tw_strip *strip);
} tw_quant_method;

/* For x of floats or fp8. */
extern const tw_quant_method tw_decoded_method;
/* For integers and MXFP4: the first where tw_dots_apply says so, and the second for any. */
extern const tw_quant_method tw_dots_method, tw_general_method;
bool tw_dots_apply(const tw_quant_job *job);

enum { TW_SUMS_ROW_BYTES = TW_TILE_COLUMNS * sizeof(float) };

static inline float tw_row_scale(const tw_quant_row *x, int64_t group) {
    return tw_load_scale(x->scales + group * x->scale_step, x->scale_dtype);
}

static inline float tw_row_offset(const tw_quant_row *x, int64_t group) {
    if (!x->offsets) return 0;
    return (float)tw_load_double(x->offsets + group * x->offset_step, x->offset_dtype);
}

static inline char *tw_staged_row(const tw_quant_job *job, int64_t slice, int64_t row) {
    return (char *)job->machine->scratch + (slice * job->block_rows + row) * job->left_stride;
}

static inline char *tw_shared_scratch(const tw_quant_job *job) {
    return tw_staged_row(job, job->slices, 0);
}

static inline char *tw_strip_workspace(const tw_quant_job *job, const tw_strip *strip) {
    return tw_shared_scratch(job) + job->shared_bytes + strip->thread * job->thread_bytes;
}

/* `rows` are within the block. */
static inline tw_product_rows tw_quant_result(const tw_quant_job *job, tw_interval rows) {
    const int64_t width = job->weight.columns;
    return (tw_product_rows){
        tw_span_at(tw_span_of(job->args->out), (job->first_row + rows.begin) * width),
        tw_length(rows), width, width, tw_span_of(job->args->bias).data};
}

/* Adds the bias to a tile's sums, and stores them. */
void tw_finish_quant_tile(const tw_quant_job *job, const tw_strip *strip, tw_interval rows,
                          const float *sums);

/* For the grouped driver: a part of tw_quant_linear, and the scratch for one of that many rows. */
void tw_quant_linear_part(const tw_machine *machine, const tw_quant_linear_args *args,
                          tw_product_part part);
int64_t tw_quant_scratch_for(const tw_machine *machine, const tw_quant_linear_args *args,
                             int64_t rows);

#endif
