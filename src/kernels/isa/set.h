/* What a kernel set supplies: the innermost loops, over adjacent elements, on one thread.
 *
 * They come in tables. A set that has no code of its own for one names the reference set's.
 * The drivers do the rest: strides, blocking, packing and the split into tasks. */
#ifndef TW_KERNELS_ISA_SET_H
#define TW_KERNELS_ISA_SET_H

#include "base/recurrence_limits.h"
#include "kernels/kernels.h"
#include "kernels/support.h"

/* Rows. Spans may differ in dtype, and an output may be exactly one of the inputs. */

/* Every set sums in one order. Element i of a block is added to lane i % TW_SUM_LANES, and the
 * upper half of the lanes is then added to the lower half until one is left. */
enum { TW_SUM_LANES = 32, TW_SUM_BLOCK = 1024 };

/* A comparison gives 1 or 0. */
typedef void tw_map_kernel(tw_span out, const tw_span *operands, int64_t count);

/* Rows that are used next. As a kernel goes along its own, it may prefetch as far along these. */
typedef struct tw_next_rows {
    int count;
    uintptr_t starts[4];
} tw_next_rows;

/* The part of a norm that follows its reduction. See tw_norm_stage. */
typedef struct tw_scaling {
    float factor;
    tw_span weight, bias; /* absent if their data is NULL */
    float weight_offset;
    bool cast_first;
    tw_next_rows next;
} tw_scaling;

/* The same for a layer norm: r((in - centre) * factor * weight + bias). */
typedef struct tw_standardising {
    float centre, factor;
    tw_span weight, bias; /* absent if their data is NULL */
    tw_next_rows next;
} tw_standardising;

/* Heads that turn by the same angles. All spans have one dtype, and strides are in elements. */
typedef struct tw_rope_heads {
    tw_span out, x, cos, sin;
    int64_t width; /* of what turns */
    int64_t count, out_stride, x_stride;
    bool interleaved;
} tw_rope_heads;

typedef struct tw_row_kernels {
    void (*convert)(tw_span out, tw_span in, int64_t count);
    tw_map_kernel *map[TW_SCALAR_OP_COUNT]; /* NULL stands for the reference's */

    /* The sums take at most TW_SUM_BLOCK elements. A square is rounded before it is added. */
    float (*sum)(tw_span in, int64_t count);
    float (*sum_squares)(tw_span in, int64_t count);
    float (*sum_deviations)(tw_span in, float centre, int64_t count); /* of (in - centre)^2 */
    float (*max)(tw_span in, int64_t count);

    /* r(parts[0] + parts[1] + ...) from the left, of parts with the output's dtype. */
    void (*sum_parts)(tw_span out, const char *const *parts, int part_count, int64_t count);
    /* Sets out = r(that + residual), all of one dtype, and returns its sum_squares. */
    float (*add_residual)(tw_span out, const char *const *parts, int part_count,
                          const void *residual, int64_t count);

    void (*scale)(tw_span out, tw_span in, const tw_scaling *scaling, int64_t count);
    void (*standardise)(tw_span out, tw_span in, const tw_standardising *how, int64_t count);
    void (*rope)(const tw_rope_heads *heads);
    /* It may prefetch what lies `ahead` bytes beyond each input. */
    void (*swiglu)(tw_scalar_op activation, tw_span out, tw_span gate, tw_span up, int64_t count,
                   int64_t ahead);
    void (*muls_add)(tw_span out, tw_span x, tw_span y, float scale, int64_t count);
} tw_row_kernels;

/* GEMMs.
 *
 * The right-hand matrix is cut into panels of TW_PANEL_COLUMNS columns. A panel is a sequence of
 * cache lines, each with the next values along K for all of its columns:
 *
 *   f32    one k     c0 c1 ... c15
 *   f16    two k     c0 c1 ... c15 of the first, then c0 c1 ... c15 of the second
 *   bf16   two k     c0 c0 c1 c1 ... c15 c15, the first k of each pair in front
 *   i8     four k    c0 c0 c0 c0 c1 ... c15, for the keys of a quantised cache, whose K is whole
 * lines
 *
 * An odd K is padded with zeros. Columns past the matrix's last hold values that nothing uses. */
enum {
    TW_PANEL_COLUMNS = 16,
    TW_MAX_TILE_PANELS = 4,
    TW_SUMS_WIDTH = TW_MAX_TILE_PANELS * TW_PANEL_COLUMNS, /* of a tile's sums, whatever its own */
};

/* A tile is the part of a result that one call of a micro-kernel computes. Each micro-kernel
 * declares the largest that it takes, and takes any smaller one too. */
typedef struct tw_tile_shape {
    int rows, panels;
} tw_tile_shape;

/* The panels of one tile: first, first + spacing, and so on. */
typedef struct tw_tile_panels {
    int64_t first, spacing;
    int count;
    int advance; /* how many panels on, each one's successor in the next tile lies */
} tw_tile_panels;

static inline int64_t tw_panel_at(tw_tile_panels panels, int64_t index) {
    return panels.first + index * panels.spacing;
}

/* How many values along K a line holds. */
static inline int tw_line_depth(tw_dtype dtype) {
    return dtype == TW_F32 ? 1 : dtype == TW_I8 ? 4 : 2;
}

static inline int64_t tw_panel_lines(tw_dtype dtype, int64_t depth) {
    return dtype == TW_F32 ? depth : dtype == TW_I8 ? depth / 4 : (depth + 1) / 2;
}

/* Where, in elements, a panel holds the value at `k` of `column`. */
static inline int64_t tw_panel_index(tw_dtype dtype, int64_t k, int64_t column) {
    if (dtype == TW_BF16) return (k & ~1) * TW_PANEL_COLUMNS + 2 * column + (k & 1);
    return k * TW_PANEL_COLUMNS + column;
}

/* Memory that a later tile needs. A tile may prefetch `step` more bytes of it for each line that
 * it multiplies. It is never read, so it may run past a buffer's end. A step of 0 is no hint. */
typedef struct tw_hint {
    uintptr_t address;
    int64_t step;
} tw_hint;

/* sums [rows, TW_SUMS_WIDTH] = left [rows, K] times the panels, with each sum taken along K in
 * order. The sums of panels that are not there are left with any value. Strides are in bytes. */
typedef struct tw_tile {
    int rows, panels;
    int64_t lines;
    const char *left; /* of the micro-kernel's left_dtype, padded along K as the panels are */
    int64_t left_stride;
    const char *right;
    int64_t panel_stride;
    char *sums; /* f32 */
    int64_t sums_stride;
    bool resume;    /* whether to start from `sums`, and not from zero */
    bool has_twins; /* for compact panels; see set_compact.h */
    bool adds;      /* for f32: whether to add the result to `sums`, and not replace them */

    /* Whether these are whole panels that no cache holds, and the one behind each is read next.
     * The tile then prefetches along the panels, and ignores the hints. */
    bool streams;
    tw_hint hints[2];
} tw_tile;

/* What becomes of a tile's sums, in some whole rows of the result. */
typedef struct tw_epilogue {
    tw_span out;
    int64_t rows, columns, stride; /* which is in elements */
    const void *bias;              /* optional; of the output's dtype */
} tw_epilogue;

/* A strip is many rows by the same panels. Its tiles have TW_STRIP_TILE_ROWS rows or one less. */
enum { TW_STRIP_TILE_ROWS = 6 };

static inline bool tw_makes_strip(int64_t rows) {
    return rows >= tw_ceil_div(rows, TW_STRIP_TILE_ROWS) * (TW_STRIP_TILE_ROWS - 1);
}

/* A strip of TW_MAX_TILE_PANELS whole panels of floats, and of whole cache lines of the left. */
typedef struct tw_float_strip {
    tw_tile tile; /* of all the rows, without hints */
    /* Optional: it then stands in for the epilogue too. It starts at the strip's first column. */
    const tw_epilogue *to;
    /* Runs of memory that a later strip needs, and that may be prefetched. */
    uintptr_t next[TW_MAX_TILE_PANELS];
    int64_t next_bytes;
} tw_float_strip;

/* Multiplies by panels of one dtype. */
typedef struct tw_micro_kernel {
    tw_tile_shape shape;
    void (*multiply)(const tw_tile *tile);
    tw_dtype left_dtype;
    /* Optional: rewrites lines as f32 lines, for which the f32 micro-kernel gives the same bits in
     * less time. It pays when many tiles share the panels. */
    void (*widen)(float *out, const void *panel, int64_t lines);
    /* For bf16, in a set that compacts: streams whole compact panels of which none is spilled. */
    tw_tile_shape compact_shape;
    void (*multiply_compact)(const tw_tile *tile);
    void (*multiply_strip)(const tw_float_strip *strip); /* optional */
} tw_micro_kernel;

/* Whether so many rows make enough tiles that widening the panels once costs less than doing so in
 * each. */
static inline bool tw_repays_widening(const tw_micro_kernel *kernel, int64_t rows) {
    enum { MOST_PLAIN_TILES = 7 };
    return rows > (int64_t)MOST_PLAIN_TILES * kernel->shape.rows;
}

/* Multiplies a tile that may exceed the micro-kernel's shape, in as many calls as that takes. */
static inline void tw_multiply_tiles(const tw_micro_kernel *kernel, const tw_tile *whole) {
    if (whole->rows <= kernel->shape.rows && whole->panels <= kernel->shape.panels) {
        kernel->multiply(whole);
        return;
    }
    tw_tile tile = *whole;
    for (int64_t panel = 0; panel < whole->panels; panel += tile.panels) {
        tile.panels = (int)tw_min(kernel->shape.panels, whole->panels - panel);
        tile.right = whole->right + panel * tile.panel_stride;
        for (int64_t row = 0; row < whole->rows; row += tile.rows) {
            tile.rows = (int)tw_min(kernel->shape.rows, whole->rows - row);
            tile.left = whole->left + row * tile.left_stride;
            tile.sums =
                whole->sums + row * tile.sums_stride + panel * TW_PANEL_COLUMNS * sizeof(float);
            kernel->multiply(&tile);
        }
    }
}

typedef struct tw_gemm_kernels {
    /* Packs a panel from TW_PANEL_COLUMNS columns, each of `depth` adjacent elements. */
    void (*pack)(void *panel, const char *const *columns, tw_dtype dtype, int64_t depth);
    /* May prefetch what `store` will write to, which would otherwise wait for those lines. */
    void (*prefetch_out)(const tw_epilogue *to, tw_tile_panels panels);
    /* Stores r(sums + bias), from rows of TW_SUMS_WIDTH sums, in those panels' columns. */
    void (*store)(const tw_epilogue *to, tw_tile_panels panels, const float *sums);
    /* Optional: whether a tile of so many rows reads integer panels one by one. */
    bool (*reads_one_run)(int64_t rows);
} tw_gemm_kernels;

/* Attention. It takes keys a block at a time, and names those of a block by the bits of a word. */

enum { TW_MAX_SCORE_ROWS = 32 }; /* of a tile, which bounds the scores on the stack */
enum { TW_KEY_BLOCK = TW_SUMS_WIDTH, TW_TOTAL_LANES = 16, TW_CACHE_TILE_ROWS = 6 };

/* A key whose score is this far below the greatest gets no weight. That keeps subnormal numbers,
 * which are slow to multiply, out of the product with the values. */
#define TW_NEGLIGIBLE_SCORE (-80.0F)

/* A softmax's `max` may stay this far below its greatest score. It then seldom has to rise, which
 * rescales all that it has gathered, and no weight is above 256. */
#define TW_SCORE_SLACK 5.5F

/* One more than the number of the last key in `seen`, which is not 0. */
static inline int tw_seen_end(uint64_t seen) {
    return TW_KEY_BLOCK - __builtin_clzll(seen);
}

/* A query's softmax over the keys so far. */
typedef struct tw_running_softmax {
    float totals[TW_TOTAL_LANES]; /* together, the sum of exp(score - max) */
    float max;
} tw_running_softmax;

/* Some queries' products with one block of keys. Each array has an entry for each query. */
typedef struct tw_score_tile {
    int rows;
    int64_t keys;         /* how many the block has */
    float *scores;        /* [rows, TW_KEY_BLOCK] */
    float scale, softcap; /* see tw_attention_args */
    const uint64_t *seen;
    const tw_span *biases; /* optional */
    /* Optional, of a quantised cache: each key's scale goes to its scores, and each value's to its
     * weights, after they are counted. */
    const float *key_scales, *value_scales;
    /* Only for a set that has `pair_values`: the weights are cut to bf16 before they are counted,
     * and each row's are left in pairs. */
    bool cuts_weights;
    tw_running_softmax *softmaxes;
    float *outputs; /* [rows, width]: the values so far, weighed by exp(score - max) */
    int64_t width;  /* a multiple of TW_SUMS_WIDTH */
} tw_score_tile;

/* Coarse weights and their values make lines of bf16 panels. Each pairs a key with the one that is
 * TW_PAIR_DISTANCE further on, which takes no shuffles. */
enum { TW_PAIR_DISTANCE = 16, TW_PAIRED_PANEL_BYTES = TW_KEY_BLOCK / 2 * TW_CACHE_LINE };

static inline int64_t tw_paired_lines(int64_t keys) {
    return keys / (2L * TW_PAIR_DISTANCE) * TW_PAIR_DISTANCE +
           tw_min(keys % (2L * TW_PAIR_DISTANCE), TW_PAIR_DISTANCE);
}

/* Of an element of a KV cache, which holds floats or i8. */
static inline int64_t tw_cached_size(tw_dtype dtype) {
    return dtype == TW_I8 ? 1 : tw_float_size(dtype);
}

/* Some queries, and one block of values where the caller has it. Strides are in elements. */
typedef struct tw_cache_tile {
    int rows;       /* 1 to TW_CACHE_TILE_ROWS */
    uint64_t seen;  /* by any of them; not 0 */
    tw_span values; /* [TW_KEY_BLOCK, width], as far as the last key that is seen */
    int64_t stride, width;
    uintptr_t ahead;      /* as many bytes as it reads may be prefetched from here on */
    uintptr_t soon;       /* the same, for what is read next and has been prefetched before */
    const float *weights; /* [rows, TW_KEY_BLOCK] */
    float *outputs;       /* [rows, width] */
    int64_t outputs_stride;
} tw_cache_tile;

typedef struct tw_attention_kernels {
    /* Which of up to TW_KEY_BLOCK mask entries are true, or for floats are not `hiding` or less. */
    uint64_t (*seen_keys)(const void *mask, tw_dtype dtype, float hiding, int64_t count);
    /* Turns scores into weights, 0 for keys that are not seen whatever their score, and brings the
     * softmaxes and the outputs to the new maxima. */
    void (*weigh)(const tw_score_tile *tile);
    /* Stores a query's outputs over its softmax's total, and returns that total. */
    float (*normalise)(tw_span out, const float *outputs, const tw_running_softmax *softmax,
                       int64_t width);
    /* Writes `keys` rows of `width` values as f32 panels of TW_KEY_BLOCK lines, with zeros for the
     * keys that are not seen. `stride` is in elements. */
    void (*pack_values)(float *panels, tw_span values, int64_t stride, uint64_t seen, int64_t keys,
                        int64_t width);

    /* Optional, for so few queries that packing would take longer than multiplying: adds weights
     * times the seen values to the outputs, with the bits that the f32 micro-kernel gives. */
    void (*add_values)(const tw_cache_tile *tile);
    /* Optional: as pack_values, from bf16 to panels of TW_KEY_BLOCK / 2 paired lines. Unless
     * `ahead` is 0, it prefetches the first two panels' worth of bytes, of every four from there
     * on. */
    void (*pair_values)(void *panels, const uint16_t *values, int64_t stride, uint64_t seen,
                        int64_t width, uintptr_t ahead);
    const tw_micro_kernel *byte_keys; /* for panels of i8; it may have `widen` alone */
} tw_attention_kernels;

/* Many queries and one block of keys, all of bf16. The arrays are as in tw_score_tile. */
typedef struct tw_coarse_block {
    int64_t rows;
    const char *queries; /* as a tile's left rows */
    int64_t query_stride, key_lines;
    const char *keys, *values; /* panels, of which the values' are paired */
    float scale;
    const uint64_t *seen;
    tw_running_softmax *softmaxes;
    float *outputs;
    int64_t width;
} tw_coarse_block;

/* Stands in for both products and `weigh`, with the same bits, where weights are cut and scores are
 * only scaled. It takes whole tiles of queries, and returns how many queries those had. */
typedef struct tw_coarse_attention {
    int64_t (*attend)(const tw_coarse_block *block);
} tw_coarse_attention;

/* Some queries, and one block of keys where the caller has it. One of i8 is a whole page. */
typedef struct tw_key_tile {
    int rows;            /* 1 to TW_CACHE_TILE_ROWS */
    const char *queries; /* as they were staged */
    int64_t query_stride;
    const void *keys;
    int64_t count, stride, depth;
    uintptr_t ahead, soon; /* as in tw_cache_tile */
    float *scores;         /* [rows, TW_KEY_BLOCK], for at least `count` keys */
} tw_key_tile;

/* Both products of coarse attention on the cache as it lies, whose rows are whole cache lines. */
typedef struct tw_direct_attention {
    /* In the room of its f32. Without it, a query is staged as a tile's left row. */
    void (*stage_query)(char *staged, tw_span query, int64_t depth);
    void (*score)(const tw_key_tile *tile);
    void (*add_values)(const tw_cache_tile *tile);
} tw_direct_attention;

/* Recurrences. See recurrences.h. */

/* One token's inputs to a convolution. They and the bias have the output's dtype. */
typedef struct tw_taps {
    int count;
    const float *weights; /* [count, channels] */
    const void *bias;     /* optional */
    const void *inputs[TW_MOST_TAPS];
} tw_taps;

enum { TW_STRIP_COLUMNS = 32 };

/* One token, and a strip of a state's columns. Sums run down the rows in order. */
typedef struct tw_strip_step {
    int64_t rows;
    float *state;                      /* [rows, TW_STRIP_COLUMNS] */
    const float *query, *key, *decays; /* [rows] */
    const float *values;               /* [TW_STRIP_COLUMNS] */
    float *out;

    /* Optional. What is written is then beta * (values - decayed_key times the state). */
    const float *decayed_key;
    float beta;
    /* Optional, and like the state. An element then decays by exp(its rate * its column's step). */
    const float *rates, *steps;
} tw_strip_step;

typedef struct tw_recurrence_kernels {
    void (*convolve)(tw_span out, const tw_taps *taps, int64_t channels);
    void (*advance)(const tw_strip_step *step);
} tw_recurrence_kernels;

struct tw_kernel_set {
    const char *name;
    bool (*is_supported)(void);
    bool is_opt_in; /* it has yet to be tried on a real processor, so only its name finds it */
    const tw_row_kernels *rows;
    const tw_gemm_kernels *gemm;
    const tw_micro_kernel *f16, *bf16, *f32;
    const tw_attention_kernels *attention;
    const tw_coarse_attention *coarse_attention; /* optional */
    const tw_direct_attention *byte_attention;   /* optional; on pages of i8, as integers */
    const tw_direct_attention *paired_attention; /* optional; on bf16, with the bits of panels */
    const tw_recurrence_kernels *recurrences;
    const struct tw_compaction_kernels *compaction; /* optional; see set_compact.h */

    /* See set_quantised.h. Without `dots`, integers are multiplied in portable C. */
    const struct tw_quantiser_kernels *quantisers;
    const struct tw_dequant_kernels *dequant;
    const struct tw_dot_kernels *dots;
    const struct tw_strip_kernel *strips;     /* optional */
    const struct tw_gemv_kernel *gemv;        /* optional */
    const struct tw_matrix_unit *matrix_unit; /* optional */
};

/* Declares the tables that a folder may define. */
#define TW_DECLARE_KERNELS(folder)                                                                 \
    extern const tw_row_kernels tw_##folder##_rows;                                                \
    extern const tw_gemm_kernels tw_##folder##_gemm;                                               \
    extern const tw_micro_kernel tw_##folder##_f16, tw_##folder##_bf16, tw_##folder##_f32;         \
    extern const tw_attention_kernels tw_##folder##_attention;                                     \
    extern const tw_recurrence_kernels tw_##folder##_recurrences;                                  \
    extern const struct tw_compaction_kernels tw_##folder##_compaction;                            \
    extern const struct tw_quantiser_kernels tw_##folder##_quantisers;                             \
    extern const struct tw_dequant_kernels tw_##folder##_dequant;                                  \
    extern const struct tw_span_kernels tw_##folder##_spans;                                       \
    extern const struct tw_dot_kernels tw_##folder##_dots

/* Initialises a set with a folder's tables, but for the float micro-kernels and the optional. */
#define TW_TABLES_OF(folder)                                                                       \
    .rows = &tw_##folder##_rows, .gemm = &tw_##folder##_gemm,                                      \
    .attention = &tw_##folder##_attention, .quantisers = &tw_##folder##_quantisers,                \
    .dequant = &tw_##folder##_dequant, .recurrences = &tw_##folder##_recurrences

TW_DECLARE_KERNELS(reference);

static inline tw_map_kernel *tw_map_kernel_for(const tw_kernel_set *set, tw_scalar_op op) {
    return set->rows->map[op] ? set->rows->map[op] : tw_reference_rows.map[op];
}

static inline const tw_micro_kernel *tw_micro_kernel_for(const tw_kernel_set *set, tw_dtype dtype) {
    if (dtype == TW_F32) return set->f32;
    return dtype == TW_BF16 ? set->bf16 : set->f16;
}

#endif
