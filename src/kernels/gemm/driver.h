/* What the GEMM driver and its methods share.
 *
 * The driver, in gemm.c, has all the loops. A *method* adapts them to one kind of operands: it lays
 * out the packed rows of x, readies the weight's panels, and calls a micro-kernel of the set. Which
 * method runs depends on the formats, the groups and K, and never on the number of rows. */
#ifndef TW_KERNELS_GEMM_DRIVER_H
#define TW_KERNELS_GEMM_DRIVER_H

#include <stdatomic.h>

#include "kernels/gemm/pack.h"
#include "kernels/walk.h"

enum { TW_SUMS_ROW_BYTES = TW_SUMS_WIDTH * sizeof(float) };

/* The methods' own plans. Whatever ends in _at is a distance in bytes. */

typedef struct tw_float_plan {
    const tw_micro_kernel *kernel; /* for the weight's dtype */
    tw_dtype dtype;
    bool widens, streams_compact, in_strips;
    int64_t x_stride;                 /* of rows that are read in place */
    int64_t header_bytes, line_bytes; /* of a packed panel */
} tw_float_plan;

typedef struct tw_integer_plan {
    void (*multiply)(const tw_dot_tile *tile);
    const tw_strip_kernel *strips; /* or NULL */
    tw_integer_levels levels;
    bool in_runs, in_spans, wide_left, widens, shares_lines;
    int64_t segment_depth, segments;
    int64_t spare_at, segments_at, x_offsets_at, runs_at;   /* in a packed row */
    int64_t scales_at, offsets_at, dots_at, column_sums_at; /* in a workspace */
} tw_integer_plan;

struct tw_macro_tile;

/* The scratch holds the packed rows [slices, block_rows, left_stride], then what the threads share,
 * and then each one's workspace. */
typedef struct tw_gemm_job {
    const tw_machine *machine;
    const tw_gemm_args *args;
    const struct tw_gemm_method *method;
    int64_t rows, columns, depth, out_stride;

    /* Of quantised operands. */
    tw_quant_layout weight;
    tw_encoding x_encoding;
    int64_t x_group_size;
    /* Whether the plan counts on headroom. If the prologue finds a row without, it is made anew. */
    bool counts_on_headroom;
    atomic_bool *lacks_headroom;

    /* The plan. The shape is BLIS's MR by NR, `block_rows` its MC and `slice_depth` its KC. */
    tw_tile_shape shape;
    bool reads_one_run;  /* see tw_gemm_kernels */
    bool has_twins;      /* see set_compact.h; a macro-tile's panels then start with an even one */
    bool reads_in_place; /* so that there is no prologue */
    /* Optional: multiplies all rows by any number of adjacent panels, and runs the epilogue. */
    void (*multiply_gemv)(const struct tw_gemm_job *job, struct tw_macro_tile *at,
                          const tw_epilogue *to);
    int64_t blocks, block_rows, slices, slice_depth, panel_bytes;
    int64_t left_stride, shared_bytes, workspace_bytes, sums_at, widened_at;
    union {
        tw_float_plan floats;
        bool dequantises_in_registers;
        tw_integer_plan integers;
    };

    /* The current block of rows, and how its work is shared out. */
    tw_interval block, panels;
    int64_t tiles, row_parts;
    tw_taper taper;
} tw_gemm_job;

/* One row of x, as the prologue has it. */
typedef struct tw_gemm_row {
    const uint8_t *values;
    const char *scales, *offsets; /* each NULL if x has none */
    int64_t scale_step, offset_step;
    tw_dtype scale_dtype, offset_dtype;
} tw_gemm_row;

/* Tiles that lie under each other, and so read the same panels. They are one thread's work. */
typedef struct tw_macro_tile {
    tw_interval tiles; /* of the block, each with a tw_share of its rows */
    tw_tile_panels panels;
    char *workspace;

    /* Where the loops are. */
    int64_t slice, first_row; /* which is within the block */
    int tiles_to_come, rows;
    const char *left;
    float *sums;

    /* What the method keeps from tile to tile. */
    union {
        struct {
            tw_tile tile;
            tw_quant_panels right;
            tw_compact_cursor cursors[TW_MAX_TILE_PANELS];
        };
        struct {
            tw_dot_tile dot_tile;
            const int32_t *column_sums;
        };
    };
} tw_macro_tile;

/* All but `plan` and `multiply` are optional. */
typedef struct tw_gemm_method {
    /* Calls tw_plan_blocks, sets the shape and `left_stride`, and reserves the scratch it needs. */
    void (*plan)(tw_gemm_job *job);
    /* The prologue: the first fills what the threads share, and the second writes a packed row. */
    void (*pack_shared)(const tw_gemm_job *job);
    void (*pack_row)(const tw_gemm_job *job, int64_t row, const tw_gemm_row *x);
    /* Sets what all of a task's macro-tiles share. In decoding each takes only microseconds, and
     * memory stands idle between them. */
    void (*begin_task)(const tw_gemm_job *job, tw_macro_tile *at);
    /* Readies the current slice of the panels for all the tiles. */
    void (*begin_slice)(const tw_gemm_job *job, tw_macro_tile *at);
    /* Runs the micro-kernel on the current tile and slice. */
    void (*multiply)(const tw_gemm_job *job, tw_macro_tile *at);
    /* Does that and any epilogue for all the tiles at once, or else returns false. */
    bool (*multiply_strips)(const tw_gemm_job *job, tw_macro_tile *at, const tw_epilogue *to);
    /* The epilogue's first step: applies the scales and offsets that the micro-kernel has not. */
    void (*scale)(const tw_gemm_job *job, const tw_macro_tile *at);
    bool prefetches_out; /* whether a tile's results are worth fetching while it is multiplied */
} tw_gemm_method;

/* For float weights, and for quantised ones with x of floats or fp8. */
extern const tw_gemm_method tw_float_method, tw_dequantised_method;
/* For any other x: the first where the function says so, and the second for all. */
extern const tw_gemm_method tw_integer_method, tw_general_method;
bool tw_integer_method_applies(tw_gemm_job *job); /* it leaves the levels in the plan */

/* Blocks hold so few rows, of about `left_size` bytes for each k, as stay in the last cache. */
static inline void tw_plan_blocks(tw_gemm_job *job, int64_t left_size) {
    enum { MAX_BYTES = 3 << 20, MIN_ROWS = 48, MAX_ROWS = 576 };
    const int64_t fitting_rows = MAX_BYTES / tw_max(job->depth * left_size, 1);
    job->blocks = tw_ceil_div(job->rows, tw_min(tw_max(fitting_rows, MIN_ROWS), MAX_ROWS));
    job->block_rows = tw_ceil_div(job->rows, job->blocks);
}

/* For rows of floats. Without this call, K is one slice. */
static inline void tw_plan_slices(tw_gemm_job *job, int64_t slice_depth, int64_t left_size) {
    job->slice_depth = slice_depth;
    job->slices = tw_ceil_div(job->depth, slice_depth);
    /* The extra line keeps a tile's rows out of each other's cache sets. */
    job->left_stride = slice_depth * left_size + TW_CACHE_LINE;
}

static inline bool tw_favours_one_run(const tw_gemm_job *job, int64_t rows) {
    const tw_gemm_kernels *kernels = job->machine->set->gemm;
    return kernels->reads_one_run && kernels->reads_one_run(rows);
}

static inline tw_interval tw_slice_depths(const tw_gemm_job *job, int64_t slice) {
    const int64_t first = slice * job->slice_depth;
    return (tw_interval){first, tw_min(first + job->slice_depth, job->depth)};
}

static inline char *tw_packed_row(const tw_gemm_job *job, int64_t slice, int64_t row) {
    return (char *)job->machine->scratch + (slice * job->block_rows + row) * job->left_stride;
}

static inline char *tw_shared_scratch(const tw_gemm_job *job) {
    return tw_packed_row(job, job->slices, 0);
}

static inline float tw_row_scale(const tw_gemm_row *x, int64_t group) {
    return tw_load_scale(x->scales + group * x->scale_step, x->scale_dtype);
}

static inline float tw_row_offset(const tw_gemm_row *x, int64_t group) {
    if (!x->offsets) return 0;
    return (float)tw_load_double(x->offsets + group * x->offset_step, x->offset_dtype);
}

/* Whether a set's own epilogues take the bias, as they do one of the output's dtype. */
static inline bool tw_set_takes_bias(const tw_gemm_job *job) {
    return !job->args->bias || job->args->bias->dtype == job->args->out->dtype;
}

static inline tw_epilogue tw_epilogue_from(const tw_epilogue *to, int64_t column) {
    tw_epilogue rest = *to;
    rest.out = tw_span_at(to->out, column);
    rest.columns -= column;
    rest.bias = tw_span_skip((tw_span){(void *)to->bias, to->out.dtype}, column).data;
    return rest;
}

/* Has a tile of so many `lines` bring in the packed rows of the next. */
static inline tw_hint tw_next_rows_hint(const tw_gemm_job *job, const tw_macro_tile *at,
                                        int64_t lines) {
    const int64_t bytes = at->rows * job->left_stride;
    return (tw_hint){(uintptr_t)at->left + (uintptr_t)bytes, bytes / lines};
}

/* For the grouped GEMM and matmul: some rows by some panels of tw_gemm, into rows that are
 * `out_stride` elements apart, and the scratch for a part of that many rows. Compact panels must
 * start with an even one. */
void tw_gemm_part(const tw_machine *machine, const tw_gemm_args *args, tw_interval rows,
                  tw_interval panels, int64_t out_stride);
int64_t tw_gemm_part_scratch(const tw_machine *machine, const tw_gemm_args *args, int64_t rows);

#endif
