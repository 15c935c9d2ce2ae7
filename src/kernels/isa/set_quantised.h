/* What a kernel set supplies to the quantisers and the quantised GEMMs. See set.h. */
#ifndef TW_KERNELS_ISA_SET_QUANTISED_H
#define TW_KERNELS_ISA_SET_QUANTISED_H

#include "kernels/encodings.h"
#include "kernels/headroom.h"
#include "kernels/isa/set.h"

/* Quantisers. Every set gives the same bits. */

/* A row, cut into groups of which the last may be short. */
typedef struct tw_groups {
    const float *values;
    int64_t count, size;
} tw_groups;

typedef enum tw_peak_side { TW_EITHER_SIDE, TW_ABOVE_ZERO, TW_BELOW_ZERO } tw_peak_side;

/* A value's bits as an integer that orders the magnitudes on one side, NaN above all. For values on
 * the other side it is negative. */
#define TW_PEAK_KEY(bits, side)                                                                    \
    (((bits) ^ ((side) == TW_BELOW_ZERO ? 0x80000000 : 0)) &                                       \
     ((side) == TW_EITHER_SIDE ? 0x7fffffff : 0xffffffff))

/* The codes that a group's peak is tried at, and the range of the codes. */
enum { TW_TRIALS = 16 };
typedef struct tw_trials {
    float peak_codes[TW_TRIALS], lowest, highest;
} tw_trials;

/* Greatest for the trial of least error, which is not NaN. The low bits tell which trial it is. */
#define TW_TRIAL_KEY(error_bits, trial)                                                            \
    ((((error_bits) & ~(TW_TRIALS - 1U)) | (trial)) ^ 0x7fffffff)

static inline int tw_trial_of_key(int32_t key) {
    return ~key & (TW_TRIALS - 1);
}

typedef struct tw_quantiser_kernels {
    /* Each group's greatest magnitude on `side`, or 0. A NaN is on the side of its sign. */
    void (*find_peaks)(float *peaks, const tw_groups *x, tw_peak_side side);
    /* Raises the peaks of groups of whole spans to what their lanes and pairs count as. A lane's
     * squares are added at distances of 8, 4 and 1. */
    void (*leave_headroom)(float *peaks, const tw_groups *x, tw_headroom room);
    /* Replaces each group's signed peak by the best of the trial scales, rounded to `dtype`. A
     * trial's squared errors are summed in order. */
    void (*fit)(float *peaks, const tw_groups *x, const tw_trials *trials, tw_dtype dtype);
    /* Writes a row of q. Each group has a scale and, for int8, an offset. */
    void (*encode)(uint8_t *q, tw_encoding encoding, const tw_groups *x, const float *scales,
                   const float *offsets);
    /* tw_hadamard, perhaps in place. Each block is combined in pairs (a + b, a - b) that lie 1
     * apart, then 2, and so on, and is then multiplied by tw_hadamard_factor. */
    void (*rotate)(float *values, tw_span in, int64_t count, int64_t block);
} tw_quantiser_kernels;

static inline float tw_hadamard_factor(int64_t block) {
    return (float)(1 / sqrt((double)block));
}

/* Quantised weights.
 *
 * They are cut into panels and lines as float weights are. With c.k for column c at k, a line is:
 *
 *   int8, fp8      four k     0.0 1.0 ... 15.0 0.1 1.1 ... 15.3
 *   biased int8    four k     0.0 0.1 0.2 0.3 1.0 ... 15.3
 *   nibbles        eight k    the same in the low nibbles, and the next four k in the high ones
 *
 * Codes of 5 or 6 bits have their low four in lines of nibbles. Before every four of those lines,
 * or every two, stands one like them whose nibbles hold the other bits, the first line's lowest.
 *
 * K is padded with any codes. No e4m3 code is NaN: its group's scale is NaN in its place. */

static inline int tw_quant_line_depth(tw_encoding encoding) {
    return tw_is_nibble(encoding) ? 8 : 4;
}

/* Where a panel has a line of nibbles and the line with its codes' high bits, in bytes, and how far
 * up in that line's nibbles those bits are. */
typedef struct tw_split_line {
    int64_t at, high_at;
    int shift;
} tw_split_line;

TW_INLINE tw_split_line tw_locate_split_line(int high_bits, int64_t line) {
    const int log_lines = 3 - high_bits;
    const int64_t block = line >> log_lines, first = block << log_lines;
    return (tw_split_line){(line + block + 1) * TW_CACHE_LINE, (first + block) * TW_CACHE_LINE,
                           (int)(line - first) * high_bits};
}

/* A number for each group of each column: [panels, groups, TW_PANEL_COLUMNS]. */
typedef struct tw_group_table {
    const char *data;
    tw_dtype dtype; /* a float, or u8 for MXFP4's scales */
    int64_t groups, panel_stride, group_stride;
    int64_t ahead; /* as in tw_quant_panels */
} tw_group_table;

static inline const char *tw_table_entry(const tw_group_table *table, int64_t panel,
                                         int64_t group) {
    return table->data + panel * table->panel_stride + group * table->group_stride;
}

/* The panels of one tile, whole. Strides are in bytes. */
typedef struct tw_quant_panels {
    tw_encoding encoding;
    int count;
    int high_bits; /* of a code, above its nibble */
    int64_t lines, group_size;
    const char *codes;
    int64_t stride;
    int64_t ahead; /* what lies this many bytes on is for a later tile, and may be prefetched */
    tw_group_table scales, offsets; /* the offsets are absent if their data is NULL */
    const float *levels;            /* of nibbles */
} tw_quant_panels;

/* Products with floats, for which each weight becomes (code - offset) * scale in fp32. */

typedef struct tw_dequant_kernels {
    /* Writes some of a panel's lines as f32 lines. */
    void (*widen)(float *out, const tw_quant_panels *right, int panel, tw_interval lines);
    /* Optional, with a shape of no rows if it is absent: the bits of `widen` and the f32
     * micro-kernel, for rows and groups of whole lines, with no offsets and no high bits. It
     * streams, as a tw_tile may. `left_stride` is in bytes. */
    tw_tile_shape shape;
    void (*multiply)(float *sums, const char *left, int64_t left_stride, int rows,
                     const tw_quant_panels *right);
} tw_dequant_kernels;

/* Products of integers: signed bytes on the left, and on the right codes that are unsigned because
 * a bias was added. K is cut into segments, each with one pair of scales. A line that two
 * segments share is read for each: the left has it twice, with zeros for the other's part. */

/* A weight's levels as unsigned integers: level = (integer - bias) * step. The integers are below
 * 128, or else the bias is 128. */
typedef struct tw_integer_levels {
    uint8_t table[16]; /* the integer for each nibble of TW_ENCODING_LEVELS */
    int bias;
    int run_lines; /* see below; 0 if the integers are too large for runs */
    float step;
} tw_integer_levels;

/* What a left row has for each segment. */
typedef struct tw_segment {
    int32_t start; /* the bias times the sum of the row's bytes, negated: it cancels the bias */
    float scale;
} tw_segment;

/* A set without a dot-product instruction sums the products of nibbles in 16 bits, over *runs* of
 * up to so many lines of a segment. A word has two sums, for k % 4 below 2 and from 2 on. They
 * count down from the bias times the sum of the row's bytes there, and so end within 16 bits, if
 * runs are as much shorter as the levels are larger than int4's. With headroom, runs are longer,
 * and bytes have them too. */
enum { TW_RUN_LINES = 8 };

/* With offsets, fp32 holds a segment's terms exactly up to this depth. */
enum { TW_MAX_FP32_SEGMENT = (1 << 24) / (128 * (128 + 256)) };

/* How a segment's dot product meets its two scales. */
typedef enum tw_scaling_order {
    /* It is multiplied by their product. */
    TW_PRODUCT,
    /* For MXFP4, whose scales span all of fp32: the product is at most FLT_MAX, so that a dot
       product of zero does not give NaN. */
    TW_CAPPED_PRODUCT,
    /* For int8 with a scale for each column, and no offsets: the epilogue applies it. */
    TW_COLUMNS_LAST,
} tw_scaling_order;

/* sums [rows, TW_SUMS_WIDTH] = the segments' dot products times their scales, added in order. */
typedef struct tw_dot_tile {
    int rows;
    const char *left; /* padded along K with zeros */
    int64_t left_stride;
    /* Where, from its start, a left row has its tw_segment and its float offset for each, and the
     * word that each run starts from. */
    int64_t segments_at, offsets_at, runs_at;
    tw_quant_panels right;
    const float *scales, *offsets; /* its tables, widened; the offsets are optional */
    tw_integer_levels levels;      /* widening keeps their bias */
    int64_t depth, segment_depth, segments_per_group;
    tw_scaling_order order;
    float *sums;
    /* If not NULL, the bare dot products go here instead: [segments, rows, TW_SUMS_WIDTH]. */
    int32_t *dots;

    bool streams; /* these two as in tw_tile */
    tw_hint hints[2];
} tw_dot_tile;

/* A strip of integers has TW_STRIP_PANELS whole panels, which stay in the first cache. */
enum {
    TW_STRIP_PANELS = 2,
    TW_STRIP_WIDTH = TW_STRIP_PANELS * TW_PANEL_COLUMNS,
    TW_STRIP_DEPTH_UNIT = 16
};

/* Stands in for tw_dot_kernels.multiply and the epilogue, with the same bits. It takes biased int8
 * without offsets or caps, where K is whole segments and those are multiples of the unit. `to` has
 * the rows, and starts at the strip's first column. The hints go on from tile to tile, and the
 * second may have twice the step of the first, which is at most a quarter of a line. */
typedef struct tw_strip_kernel {
    void (*multiply)(const tw_dot_tile *tile, const tw_epilogue *to);
} tw_strip_kernel;

enum { TW_GEMV_ROWS = 12 };

/* A step is four lines, or the two that share a line of high bits. */
static inline int64_t tw_gemv_step_depth(tw_encoding encoding, int high_bits) {
    return (high_bits == 2 ? 2L : 4L) * tw_quant_line_depth(encoding);
}

/* The same for up to TW_GEMV_ROWS rows and any number of adjacent panels, with their tables as they
 * are packed. It takes any codes but MXFP4's, where K is whole segments and those are whole steps.
 * Only the weight may have offsets, in segments of up to TW_MAX_FP32_SEGMENT.
 * `to` starts at the first panel's column. */
typedef struct tw_gemv_kernel {
    void (*multiply)(const tw_dot_tile *tile, const tw_epilogue *to);
} tw_gemv_kernel;

/* The usual segment is a group of the scheme int8, where each span is a run. */
static inline bool tw_has_usual_runs(const tw_integer_levels *levels, int64_t depth,
                                     int64_t segment_depth) {
    return 8 * levels->run_lines == TW_SPAN && segment_depth == TW_ROTATION &&
           depth % TW_ROTATION == 0;
}

/* For biased int8 whose runs are whole spans. See headroom.h. */
typedef struct tw_span_kernels {
    void (*multiply)(const tw_dot_tile *tile); /* in the order TW_PRODUCT */
    tw_strip_kernel strips; /* only for the usual runs: longer ones gain nothing */
    /* Sums each span's two lanes into a word. Returns whether all have the headroom of x. */
    bool (*sum)(uint32_t *sums, const int8_t *bytes, int64_t spans);
} tw_span_kernels;

typedef struct tw_dot_kernels {
    tw_tile_shape shape;
    /* For the prologue: copies a row's bytes, perhaps in place, and sets its segments' starts. */
    void (*pack_left)(int8_t *row, tw_segment *segments, const int8_t *bytes, int64_t depth,
                      int64_t segment_depth, int bias);
    void (*multiply)(const tw_dot_tile *tile);
    /* These two are for the epilogue. The first multiplies each column of `sums` by its scale. The
     * second makes `sums` from `dots`, with offsets. `column_sums` are the dots of a row of ones,
     * or NULL if the left has no offsets. */
    void (*scale_columns)(int rows, float *sums, const float *scales);
    void (*apply_offsets)(const tw_dot_tile *tile, const int32_t *column_sums);
    /* Rewrites some panels' table as [groups, TW_SUMS_WIDTH], and prefetches the next tile's. */
    void (*widen_table)(float *out, const tw_group_table *table, int panels);
    /* Rewrites a panel's lines of nibbles as twice as many lines of biased int8, with the bias that
     * they had. With a dot-product instruction, it pays when many tiles share the panels. */
    void (*widen)(char *out, const tw_dot_tile *tile, int panel);
    /* Only if it has no dot-product instruction. Nibbles then want the starts of runs, and biased
     * int8 a left of int16_t, with each four k in the order 0 2 1 3. */
    const tw_span_kernels *spans;
} tw_dot_kernels;

/* Stands in for tw_dot_kernels.multiply, with the same bits, from `least_rows` on. It takes biased
 * int8 without offsets, where K and the segments are multiples of `depth_unit`. */
typedef struct tw_matrix_unit {
    tw_tile_shape shape;
    void (*multiply)(const tw_dot_tile *tile);
    int least_rows, depth_unit;
} tw_matrix_unit;

#endif
