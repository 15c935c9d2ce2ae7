/* A weight's levels as unsigned integers, and how many of their products 16 bits can sum. */
#include "kernels/gemm/integer.h"

/* MXFP4's values count four times on the left, and twice on the right. */
#define E2M1_PRODUCT_SCALE 0.125F

/* So that a run's products, of which a lane has four in each line, sum to -32768..32767. */
static int run_lines_for(int lowest, int highest) {
    return (int)tw_min(tw_min(64 / tw_max(-lowest, 1), 63 / tw_max(highest, 1)), TW_RUN_LINES);
}

/* False unless the levels, or the levels doubled, are signed bytes. */
static bool tabulate_levels(tw_integer_levels *out, const float *levels) {
    int doubled[16], odd = 0, lowest = -1, highest = 0;
    for (int code = 0; code < 16; code++) {
        doubled[code] = (int)(2 * levels[code]);
        if ((float)doubled[code] != 2 * levels[code]) return false;
        odd |= doubled[code] & 1;
        lowest = (int)tw_min(lowest, doubled[code]);
        highest = (int)tw_max(highest, doubled[code]);
    }
    const int divisor = odd ? 1 : 2;
    lowest = (int)tw_min(lowest / divisor, -1);
    highest /= divisor;
    if (highest - lowest > INT8_MAX) lowest = (int)tw_min(lowest, INT8_MIN);
    *out = (tw_integer_levels){
        .bias = -lowest, .run_lines = run_lines_for(lowest, highest), .step = odd ? 0.5F : 1};
    for (int code = 0; code < 16; code++)
        out->table[code] = (uint8_t)(doubled[code] / divisor - lowest);
    return lowest >= INT8_MIN && highest <= INT8_MAX;
}

bool tw_find_levels(tw_integer_levels *out, const tw_gemm_job *job) {
    const tw_weight_format *format = job->args->weight.format;
    const int half = 1 << (format->bits - 1);
    switch (job->weight.shape.encoding) {
    case TW_ENCODING_LEVELS:
        return tabulate_levels(out, format->levels) && (out->step == 1 || !job->weight.has_offsets);
    case TW_ENCODING_E2M1: /* its left is small too */
        *out = (tw_integer_levels){.bias = 12, TW_RUN_LINES, E2M1_PRODUCT_SCALE};
        return true;
    default:
        *out = (tw_integer_levels){.bias = half, run_lines_for(-half, half - 1), 1};
        return true;
    }
}

/* Over n spans, both sides' norms grow by the root of n. */
int tw_run_lines_with_headroom(const tw_gemm_job *job) {
    enum { SPAN_LINES = TW_SPAN / 8, LANE_CODES = TW_SPAN / 2 };
    const tw_integer_levels *levels = &job->integers.levels;
    if (job->weight.shape.encoding == TW_ENCODING_BIASED_INT8) return SPAN_LINES;
    int64_t peak = levels->bias;
    for (int code = 0; code < 16; code++)
        peak = tw_max(peak, levels->table[code] - levels->bias);
    const int64_t span_squared = LANE_CODES * peak * peak * TW_X_NORM_BOUND * TW_X_NORM_BOUND;
    int64_t spans = TW_RUN_LINES / SPAN_LINES;
    while (spans * spans * span_squared > (int64_t)INT16_MAX * INT16_MAX)
        spans /= 2;
    return (int)spans * SPAN_LINES;
}
