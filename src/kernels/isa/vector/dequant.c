/* Dequantises panels to fp32, into memory or straight into a product. */
#include "kernels/isa/vector/panels.h"

/* With its fields moved into a half's, an e4m3 code reads as this many times less, subnormal or
 * not. The scale makes up for it. No quantiser gives one so large as to overflow. */
enum { E4M3_SHORTFALL = 256 };

enum { DEQUANT_ROWS = 4 }; /* for more, a slice is widened once */

TW_INLINE vec adjust_scale(tw_encoding encoding, vec scale) {
    if (encoding == TW_ENCODING_E4M3) scale *= (float)E4M3_SHORTFALL;
    return scale;
}

/* Known levels are constants, which leaves the loops a register more. */
TW_INLINE const float *levels_of(tw_encoding encoding, const tw_quant_panels *right) {
    static const float INT4[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    static const float E2M1[16] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                   -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    if (encoding == TW_ENCODING_LEVELS) return right->levels;
    return encoding == TW_ENCODING_INT4 ? INT4 : E2M1;
}

/* The codes at a line's `k`, for one vector of its columns. */
TW_INLINE vec decode(tw_encoding encoding, const float *levels, const char *line, int64_t k,
                     int64_t vector) {
    if (tw_is_nibble(encoding)) {
        vec_words words = (vec_words)vec_load(line + vector * VEC_BYTES);
        return vec_look_up(levels, words >> (int)(k % 4 * 8 + k / 4 * 4));
    }
    const char *bytes = line + k * TW_PANEL_COLUMNS + vector * VEC_LANES;
    if (encoding == TW_ENCODING_INT8) return vec_from_ints(vec_load_signed_bytes(bytes));
    vec_shorts codes = vec_load_signed_bytes_as_shorts(bytes);
    return vec_from_f16(
        (vec_halves)(encoding == TW_ENCODING_E5M2 ? codes << 8 : codes << 7 & 0xbfff));
}

TW_INLINE int64_t lines_per_group(tw_encoding encoding, const tw_quant_panels *right) {
    return tw_ceil_div(right->group_size, tw_quant_line_depth(encoding));
}

TW_INLINE void widen_one(tw_encoding encoding, const float *levels, float *out, const char *line,
                         int64_t k, const vec *offsets, const vec *scales) {
    UNROLLED
    for (int64_t v = 0; v < LINE_VECTORS; v++)
        vec_store(out + v * VEC_LANES,
                  (decode(encoding, levels, line, k, v) - offsets[v]) * scales[v]);
}

TW_INLINE void widen_split(float *out, const tw_quant_panels *right, const char *codes,
                           tw_interval depths, const vec *offsets, const vec *scales) {
    const float bias = (float)(8 << right->high_bits);
    for (int64_t k = depths.begin; k < depths.end; k++, out += TW_PANEL_COLUMNS) {
        const tw_split_line line = tw_locate_split_line(right->high_bits, k >> 3);
        UNROLLED
        for (int64_t v = 0; v < LINE_VECTORS; v++) {
            const vec_words four =
                load_split_codes(codes + v * VEC_BYTES, line, right->high_bits, (int)(k >> 2 & 1));
            const vec levels = vec_from_ints((vec_ints)(four >> (int)(k & 3) * 8 & 0xff)) - bias;
            vec_store(out + v * VEC_LANES, (levels - offsets[v]) * scales[v]);
        }
    }
}

/* Writes the f32 lines of some of a group's k. */
TW_INLINE void widen_group(tw_encoding encoding, float *out, const tw_quant_panels *right,
                           int panel, int64_t group, tw_interval depths) {
    const bool may_have_offsets = !tw_is_fp8(encoding) && encoding != TW_ENCODING_E2M1;
    const float *levels = levels_of(encoding, right);
    const char *codes = right->codes + panel * right->stride;
    const char *entry = tw_table_entry(&right->scales, panel, group);
    vec scales[LINE_VECTORS], offsets[LINE_VECTORS] = {0};
    UNROLLED
    for (int v = 0; v < LINE_VECTORS; v++) {
        scales[v] = adjust_scale(encoding, load_table_vector(right->scales.dtype, entry, v));
        if (may_have_offsets && right->offsets.data)
            offsets[v] = load_table_vector(right->offsets.dtype,
                                           tw_table_entry(&right->offsets, panel, group), v);
    }
    if (encoding == TW_ENCODING_SPLIT) {
        widen_split(out, right, codes, depths, offsets, scales);
        return;
    }
    /* The same place in the next tile. */
    uintptr_t ahead = (uintptr_t)right->ahead;
    tw_prefetch((uintptr_t)entry + (uintptr_t)right->scales.ahead);
    const int64_t depth = tw_quant_line_depth(encoding);
    for (int64_t k = depths.begin; k < depths.end;) {
        const char *line = codes + (uint64_t)k / depth * TW_CACHE_LINE;
        const int64_t first = k & (depth - 1), end = tw_min(first + depths.end - k, depth);
        tw_prefetch((uintptr_t)line + ahead);
        if (__builtin_expect(end - first == depth, true)) {
            UNROLLED
            for (int i = 0; i < depth; i++, out += TW_PANEL_COLUMNS)
                widen_one(encoding, levels, out, line, i, offsets, scales);
        } else {
            for (int64_t i = first; i < end; i++, out += TW_PANEL_COLUMNS)
                widen_one(encoding, levels, out, line, i, offsets, scales);
        }
        k += end - first;
    }
}

TW_INLINE void widen_as(tw_encoding encoding, float *out, const tw_quant_panels *right, int panel,
                        tw_interval lines) {
    const int64_t depth = tw_quant_line_depth(encoding), size = right->group_size;
    const int64_t last = tw_min(lines.end * depth, right->scales.groups * size);
    for (int64_t k = lines.begin * depth, group = k / size; k < last; group++) {
        const int64_t end = tw_min((group + 1) * size, last);
        widen_group(encoding, out, right, panel, group, (tw_interval){k, end});
        out += (end - k) * TW_PANEL_COLUMNS;
        k = end;
    }
}

/* A function of its own, like multiply_levels: sharing one costs the other loops registers. */
static __attribute__((noinline)) void widen_levels(float *out, const tw_quant_panels *right,
                                                   int panel, tw_interval lines) {
    if (right->encoding == TW_ENCODING_SPLIT)
        widen_as(TW_ENCODING_SPLIT, out, right, panel, lines);
    else
        widen_as(TW_ENCODING_LEVELS, out, right, panel, lines);
}

static void widen(float *out, const tw_quant_panels *right, int panel, tw_interval lines) {
    if (right->encoding == TW_ENCODING_LEVELS || right->encoding == TW_ENCODING_SPLIT)
        widen_levels(out, right, panel, lines);
    else
        TW_WITH_ENCODING(right->encoding, widen_as, out, right, panel, lines);
}

TW_INLINE void load_scales_as(tw_dtype dtype, int panels, vec *scales, const pass_panels *located,
                              int64_t offset) {
    UNROLLED
    for (int v = 0; v < panels * LINE_VECTORS; v++)
        scales[v] =
            load_table_vector(dtype, located->scales[v / LINE_VECTORS] + offset, v % LINE_VECTORS);
}

/* The scales that lie `offset` bytes into each panel's table. */
TW_INLINE void load_scales(tw_dtype dtype, int panels, vec *scales, const pass_panels *located,
                           int64_t offset) {
    if (dtype == TW_U8)
        load_scales_as(TW_U8, panels, scales, located, offset);
    else
        WITH_DTYPE(dtype, load_scales_as, panels, scales, located, offset);
    ;
}

TW_INLINE void prefetch_scales(int panels, const pass_panels *located, int64_t offset) {
    UNROLLED
    for (int panel = 0; panel < panels; panel++)
        tw_prefetch((uintptr_t)located->scales[panel] + (uintptr_t)offset);
}

typedef struct product {
    float *sums;
    const char *left;
    int64_t left_stride;
    const tw_quant_panels *right;
} product;

/* The part of a product that is in registers. */
typedef struct pass {
    pass_panels right;
    const float *levels;
    vec scales[TILE_VECTORS], sums[DEQUANT_ROWS][TILE_VECTORS];
} pass;

TW_INLINE void multiply_line(tw_encoding encoding, int rows, int panels, pass *state,
                             const char *left, int64_t left_stride, int64_t offset) {
    UNROLLED
    for (int64_t k = 0; k < tw_quant_line_depth(encoding); k++) {
        UNROLLED
        for (int v = 0; v < panels * LINE_VECTORS; v++) {
            const char *line = state->right.codes[v / LINE_VECTORS] + offset;
            vec weights =
                decode(encoding, state->levels, line, k, v % LINE_VECTORS) * state->scales[v];
            UNROLLED
            for (int row = 0; row < rows; row++)
                state->sums[row][v] =
                    vec_fma(vec_splat(((const float *)(left + row * left_stride))[k]), weights,
                            state->sums[row][v]);
        }
    }
}

TW_INLINE void multiply_pass(tw_encoding encoding, int rows, int panels, const product *work,
                             int first_panel) {
    const tw_quant_panels *right = work->right;
    pass state;
    state.right = locate_panels(panels, right, first_panel);
    state.levels = levels_of(encoding, right);
    UNROLLED
    for (int i = 0; i < rows * panels * LINE_VECTORS; i++)
        state.sums[i % rows][i / rows] = vec_zero();

    const char *left = work->left;
    const int64_t bytes = right->lines * TW_CACHE_LINE;
    const int64_t group_bytes = lines_per_group(encoding, right) * TW_CACHE_LINE;
    for (int64_t offset = 0, entry = 0; offset < bytes; entry += right->scales.group_stride) {
        prefetch_scales(panels, &state.right, entry + right->scales.ahead);
        load_scales(right->scales.dtype, panels, state.scales, &state.right, entry);
        UNROLLED
        for (int v = 0; v < panels * LINE_VECTORS; v++)
            state.scales[v] = adjust_scale(encoding, state.scales[v]);
        for (int64_t end = tw_min(offset + group_bytes, bytes); offset < end;
             offset += TW_CACHE_LINE) {
            prefetch_codes(panels, &state.right, offset);
            multiply_line(encoding, rows, panels, &state, left, work->left_stride, offset);
            left += tw_quant_line_depth(encoding) * sizeof(float);
        }
    }
    float *sums = work->sums + (int64_t)first_panel * TW_PANEL_COLUMNS;
    UNROLLED
    for (int64_t i = 0; i < (int64_t)rows * panels * LINE_VECTORS; i++)
        vec_store(sums + i % rows * TW_SUMS_WIDTH + i / rows * VEC_LANES,
                  state.sums[i % rows][i / rows]);
}

TW_INLINE void multiply_rows(int rows, tw_encoding encoding, const product *work) {
    int panels = fitting_panels(rows + 2, 4);
    for (int first = 0; first < TILE_PANELS && first < work->right->count; first += panels)
        multiply_pass(encoding, rows, panels, work, first);
}

TW_INLINE void multiply_as(tw_encoding encoding, int rows, const product *work) {
    _Static_assert(DEQUANT_ROWS == 4, "there is a case for each number of rows");
    WITH_FEW_ROWS(rows, multiply_rows, encoding, work)
}

static __attribute__((noinline)) void multiply_levels(int rows, product work) {
    multiply_as(TW_ENCODING_LEVELS, rows, &work);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): `sums` is written through `work` */
static void multiply(float *sums, const char *left, int64_t left_stride, int rows,
                     const tw_quant_panels *right) {
    product work = {sums, left, left_stride, right};
    if (right->encoding == TW_ENCODING_LEVELS)
        multiply_levels(rows, work);
    else
        TW_WITH_ENCODING(right->encoding, multiply_as, rows, &work);
}

const tw_dequant_kernels VEC_EXPORT(dequant) = {widen, {DEQUANT_ROWS, TILE_PANELS}, multiply};
