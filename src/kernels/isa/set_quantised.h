/* What a kernel set supplies to the quantisers and the quantised linears. See set.h. */
#ifndef TW_KERNELS_ISA_SET_QUANTISED_H
#define TW_KERNELS_ISA_SET_QUANTISED_H

#include "kernels/formats.h"
#include "kernels/isa/set.h"

/* Quantisers. Every set gives the same bits. */

/* A row, cut into groups of which the last may be short. */
typedef struct tw_groups {
    const float *values;
    int64_t count, size;
} tw_groups;

typedef enum tw_side { TW_EITHER_SIDE, TW_ABOVE_ZERO, TW_BELOW_ZERO } tw_side;

/* A value's bits as an integer that orders the magnitudes on one side, NaN above all. For values on
 * the other side it is negative. */
#define TW_PEAK_KEY(bits, side)                                                                    \
    (((bits) ^ ((side) == TW_BELOW_ZERO ? 0x80000000 : 0)) &                                       \
     ((side) == TW_EITHER_SIDE ? 0x7fffffff : 0xffffffff))

/* The codes that an int4 group's peak is tried at. Those past -8 clip it, for finer steps. */
enum { TW_INT4_TRIALS = 16 };
static const float TW_INT4_PEAK_CODES[TW_INT4_TRIALS] = {
    -8,    -7,     -7.15F, -7.3F, -7.45F, -7.6F, -7.75F, -7.9F,
    -8.1F, -8.25F, -8.4F,  -8.6F, -8.8F,  -9,    -9.3F,  -9.6F};

/* Greatest for the trial of least error, which is not NaN. The low bits tell which trial it is. */
#define TW_TRIAL_KEY(error_bits, trial)                                                            \
    ((((error_bits) & ~(TW_INT4_TRIALS - 1U)) | (trial)) ^ 0x7fffffff)

static inline int tw_trial_of_key(int32_t key) {
    return ~key & (TW_INT4_TRIALS - 1);
}

typedef struct tw_quantiser_kernels {
    /* Each group's greatest magnitude on `side`, or 0. A NaN is on the side of its sign. */
    void (*find_peaks)(float *peaks, const tw_groups *x, tw_side side);
    /* Replaces each group's signed peak by the best of the trial scales, rounded to `dtype`. A
     * trial's squared errors are summed in order. */
    void (*fit_int4)(float *peaks, const tw_groups *x, tw_dtype dtype);
    /* Writes a row of q. Each group has a scale and, for int8, an offset. */
    void (*encode)(uint8_t *q, tw_format format, const tw_groups *x, const float *scales,
                   const float *offsets);
} tw_quantiser_kernels;

/* Narrow weights.
 *
 * They are cut into panels and lines as float weights are. With c.k for column c at k, a line is:
 *
 *   int8, fp8      four k     0.0 1.0 ... 15.0 0.1 1.1 ... 15.3
 *   biased int8    four k     0.0 0.1 0.2 0.3 1.0 ... 15.3
 *   int4, e2m1     eight k    the same in the low nibbles, and the next four k in the high ones
 *
 * K is padded with any codes. No e4m3 code is NaN: its group's scale is NaN in its place. */

static inline int tw_quant_line_depth(tw_format format) {
    return tw_is_nibble(format) ? 8 : 4;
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
    tw_format format;
    int count; /* 1 to TW_TILE_PANELS */
    int64_t lines, group_size;
    const char *codes;
    int64_t stride;
    int64_t ahead; /* what lies this many bytes on is for a later tile, and may be prefetched */
    tw_group_table scales, offsets; /* the offsets are absent if their data is NULL */
} tw_quant_panels;

/* Products with floats, for which each weight becomes (code - offset) * scale in fp32. */

enum { TW_DECODING_ROWS = 4 };

typedef struct tw_decoding_kernels {
    /* Writes some of a panel's lines as f32 lines. */
    void (*widen)(float *out, const tw_quant_panels *right, int panel, tw_interval lines);
    /* Optional: the bits of `widen` and the f32 multiplier, for up to TW_DECODING_ROWS rows of
     * whole lines, groups of whole lines and no offsets. It streams, as a tw_tile may.
     * `left_stride` is in bytes. */
    void (*multiply)(float *sums, const char *left, int64_t left_stride, int rows,
                     const tw_quant_panels *right);
} tw_decoding_kernels;

/* Products of integers: signed bytes on the left, and on the right codes that are unsigned because
 * tw_format_bias was added. K is cut into stretches, each with one pair of scales. A line that two
 * stretches share is read for each: the left has it twice, with zeros for the other's part. */

/* What a left row has for each stretch. */
typedef struct tw_stretch {
    int32_t start; /* the bias times the sum of the row's bytes, negated: it cancels the bias */
    float scale;
} tw_stretch;

/* A set without a dot-product instruction sums the products of nibbles in 16 bits, over *runs* of
 * up to so many lines of a stretch. A word has two sums, for k % 4 below 2 and from 2 on. They
 * count down from the bias times the sum of the row's bytes there, and so end within -32768..32512.
 */
enum { TW_RUN_LINES = 8 };

/* How a stretch's dot product meets its two scales. */
typedef enum tw_scaling_order {
    /* It is multiplied by their product. */
    TW_PRODUCT,
    /* For MXFP4, whose scales span all of fp32: the product is at most FLT_MAX, so that a dot
       product of zero does not give NaN. */
    TW_CAPPED_PRODUCT,
    /* For int8 with a scale for each column, and no offsets: that scale waits for the whole sum. */
    TW_COLUMNS_LAST,
} tw_scaling_order;

/* sums [rows, TW_TILE_COLUMNS] = the stretches' dot products times their scales, added in order. */
typedef struct tw_dot_tile {
    int rows;         /* 1 to TW_TILE_ROWS */
    const char *left; /* padded along K with zeros */
    int64_t left_stride;
    /* Where, from its start, a left row has its tw_stretch and its float offset for each, and the
     * word that each run starts from. */
    int64_t stretches_at, offsets_at, runs_at;
    tw_quant_panels right;
    const float *scales, *offsets; /* its tables, widened; the offsets are optional */
    int bias;                      /* of the codes, which widening keeps */
    int64_t depth, stretch_depth, stretches_per_group;
    tw_scaling_order order;
    float *sums;
    /* If not NULL, the bare dot products go here instead: [stretches, rows, TW_TILE_COLUMNS]. */
    int32_t *dots;

    bool streams; /* these two as in tw_tile */
    tw_hint hints[2];
} tw_dot_tile;

typedef struct tw_dot_kernels {
    void (*multiply)(const tw_dot_tile *tile);
    /* Makes `sums` from `dots`, with offsets. `column_sums` are the dots of a row of ones, or NULL
     * if the left has no offsets. */
    void (*apply_offsets)(const tw_dot_tile *tile, const int32_t *column_sums);
    /* Rewrites some panels' table as [groups, TW_TILE_COLUMNS], and prefetches the next strip's. */
    void (*widen_table)(float *out, const tw_group_table *table, int panels);
    /* Optional: rewrites lines of nibbles as twice as many lines of biased int8, with the bias
     * that they had. It pays when many tiles share the panels. */
    void (*widen)(char *out, const char *codes, tw_format format, int64_t lines);
    /* Whether it has no dot-product instruction. Nibbles then want the starts of runs, and biased
     * int8 a left of int16_t, with each four k in the order 0 2 1 3. */
    bool in_shorts;
} tw_dot_kernels;

#define TW_DECLARE_QUANTISED_KERNELS(folder)                                                       \
    extern const tw_quantiser_kernels tw_##folder##_quantisers;                                    \
    extern const tw_decoding_kernels tw_##folder##_decoding

TW_DECLARE_QUANTISED_KERNELS(reference);

#endif
