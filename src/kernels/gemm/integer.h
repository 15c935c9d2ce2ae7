/* What the parts of the integer method share. See method_integer.c. */
#ifndef TW_KERNELS_GEMM_INTEGER_H
#define TW_KERNELS_GEMM_INTEGER_H

#include "kernels/gemm/driver.h"

enum { TW_RUN_DEPTH = 8 * TW_RUN_LINES };

/* The weight's levels, in integer_levels.c. The first is false if they are no small integers. The
 * second gives the lines of a run where x has headroom, which are a power of two of spans. */
bool tw_find_levels(tw_integer_levels *out, const tw_gemm_job *job);
int tw_run_lines_with_headroom(const tw_gemm_job *job);

/* The prologue, in integer_rows.c. */
void tw_pack_ones(const tw_gemm_job *job);
void tw_pack_integer_row(const tw_gemm_job *job, int64_t index, const tw_gemm_row *x);

/* The method's `multiply_strips`, in integer_strips.c. */
bool tw_multiply_strips(const tw_gemm_job *job, tw_macro_tile *at, const tw_epilogue *to);

static inline bool tw_has_offsets(const tw_gemm_job *job) {
    return job->args->x.offset || job->weight.has_offsets;
}

/* The bytes of a left row that are summed together. */
static inline int64_t tw_run_depth(const tw_integer_plan *own) {
    return own->in_runs ? 8L * own->levels.run_lines : TW_RUN_DEPTH;
}

/* Of the lines that the kernel reads. */
static inline int64_t tw_integer_line_depth(const tw_gemm_job *job) {
    return tw_quant_line_depth(job->integers.widens ? TW_ENCODING_BIASED_INT8
                                                    : job->weight.shape.encoding);
}

/* The most that the lines of one segment can cover. */
static inline int64_t tw_segment_extent(const tw_gemm_job *job) {
    const int64_t depth = job->integers.segment_depth, line = tw_integer_line_depth(job);
    return tw_round_up(depth + (job->integers.shares_lines ? line - tw_gcd(depth, line) : 0), line);
}

#endif
