/* The register tile of a product of integers, and the application of offsets after it.
 *
 * A word of each left row is broadcast, and meets a vector of codes for every VEC_LANES columns.
 * The including file defines the four functions below. */
#ifndef TW_KERNELS_ISA_VECTOR_DOT_TILE_H
#define TW_KERNELS_ISA_VECTOR_DOT_TILE_H

#include "kernels/isa/vector/dot_left.h"
#include "kernels/isa/vector/dot_sums.h"

/* The part of a tile that is in registers: all its rows, by as many panels as fit. */
typedef struct pass {
    pass_panels right;
    pass_hints hints;
    int64_t left_stride;
    /* What comes next: in the panels, and in the first left row. */
    int64_t offset;
    const char *left, *segment, *run;
    /* With high bits, `offset` counts only the lines of nibbles, and this says where they are. */
    tw_split_line line;
    int high_bits;
    const tw_integer_levels *levels;
    tile_dots dots;
} pass;

/* Whether MXFP4 may come widened, as biased int8. */
TW_INLINE bool widens_e2m1(void);
/* The panels of a pass, and the fewest that one can have. */
TW_INLINE int pass_width(int rows);
TW_INLINE int least_pass_width(void);
/* Sets `dots` to the products of the lines up to the offset `end`, and moves past them. */
TW_INLINE void multiply_segment(tw_encoding encoding, bool streams, int rows, int panels,
                                pass *state, int64_t end);

TW_INLINE vec_words load_codes(const pass *state, int64_t vector) {
    return vec_load_words(state->right.codes[vector / LINE_VECTORS] + state->offset +
                          vector % LINE_VECTORS * VEC_BYTES);
}

/* The low or the high nibbles of a vector of the line, as unsigned codes. */
TW_INLINE vec_words load_nibbles(tw_encoding encoding, const pass *state, int64_t vector,
                                 int half) {
    if (encoding == TW_ENCODING_SPLIT)
        return load_split_codes(state->right.codes[vector / LINE_VECTORS] +
                                    vector % LINE_VECTORS * VEC_BYTES,
                                state->line, state->high_bits, half);
    return codes_of_nibbles(encoding, load_codes(state, vector), state->levels->table, half);
}

/* Sets each row's dots to the word that it has at `start`. */
TW_INLINE void start_dots(int rows, int panels, pass *state, const char *start) {
    UNROLLED
    for (int row = 0; row < rows; row++) {
        vec_words word = splat_word(start + row * state->left_stride);
        UNROLLED
        for (int v = 0; v < panels * LINE_VECTORS; v++)
            state->dots[row][v] = word;
    }
}

TW_INLINE void clear_dots(int rows, int panels, pass *state) {
    UNROLLED
    for (int i = 0; i < rows * panels * LINE_VECTORS; i++)
        state->dots[i % rows][i / rows] = (vec_words){0};
}

TW_INLINE void begin_line(tw_encoding encoding, bool streams, int panels, pass *state) {
    const bool is_split = encoding == TW_ENCODING_SPLIT;
    if (is_split) state->line = tw_locate_split_line(state->high_bits, state->offset >> 6);
    _Static_assert(TW_CACHE_LINE == 1 << 6, "a signed division would cost more than that shift");
    if (!streams) {
        follow_hints(&state->hints, panels, state->offset);
        return;
    }
    if (is_split && state->line.shift == 0)
        prefetch_codes(panels, &state->right, state->line.high_at);
    prefetch_codes(panels, &state->right, is_split ? state->line.at : state->offset);
}

TW_INLINE void end_line(pass *state, int64_t left_words) {
    state->left += left_words * (int64_t)sizeof(uint32_t);
    state->offset += TW_CACHE_LINE;
}

/* Between the halves of a line. Keeping the line in registers could spill sums. */
TW_INLINE void forget_line(int rows, int panels) {
    if ((rows + 2) * panels * LINE_VECTORS + 4 > VEC_REGISTERS) __asm__ volatile("" ::: "memory");
}

TW_INLINE void begin_pass(pass *state, int panels, const tw_dot_tile *tile, int first_panel) {
    state->right = locate_panels(panels, &tile->right, first_panel);
    state->hints = share_hints(tile->hints, tile->right.lines, first_panel);
    state->left_stride = tile->left_stride;
    state->left = tile->left;
    state->segment = tile->left + tile->segments_at;
    state->run = tile->left + tile->runs_at;
    state->high_bits = tile->right.high_bits;
    state->levels = &tile->levels;
}

TW_INLINE void multiply_pass(tw_encoding encoding, tw_scaling_order order, bool streams, int rows,
                             int panels, const tw_dot_tile *tile, int first_panel) {
    const int64_t column = (int64_t)first_panel * TW_PANEL_COLUMNS;
    /* Places along K are in bytes of a panel, though they may lie within a line. */
    const int64_t unit = TW_CACHE_LINE / tw_quant_line_depth(encoding);
    const int64_t bytes = tile->depth * unit, segment_bytes = tile->segment_depth * unit;
    pass state;
    begin_pass(&state, panels, tile, first_panel);
    int64_t group_left = tile->segments_per_group;
    const float *scales = tile->scales + column;
    uintptr_t next_scales = (uintptr_t)state.right.scales[0] + (uintptr_t)tile->right.scales.ahead;
    float *sums = tile->sums + column;
    int32_t *dots = tile->dots ? tile->dots + column : NULL;

    for (int64_t at = 0; at != bytes; state.segment += sizeof(tw_segment)) {
        state.offset = at & -TW_CACHE_LINE;
        at = tw_min(at + segment_bytes, bytes);
        /* One run keeps the queue of misses so full that widen_table's burst is partly dropped. */
        if (panels == 1 && takes_one_run(rows)) tw_prefetch_nearest(next_scales);
        multiply_segment(encoding, streams, rows, panels, &state,
                         (at + TW_CACHE_LINE - 1) & -TW_CACHE_LINE);
        if (dots) {
            store_dots(rows, panels, state.dots, dots);
            dots += (int64_t)rows * TW_SUMS_WIDTH;
        } else {
            add_scaled(order, rows, panels, state.dots, scales, state.segment, state.left_stride,
                       sums);
        }
        if (--group_left == 0) {
            group_left = tile->segments_per_group;
            scales += TW_SUMS_WIDTH;
            next_scales += (uintptr_t)tile->right.scales.group_stride;
        }
    }
}

TW_INLINE void multiply_rows(int rows, tw_encoding encoding, tw_scaling_order order,
                             const tw_dot_tile *tile) {
    clear_sums(rows, TILE_PANELS, tile->sums);
    if (takes_one_run(rows) && least_pass_width() == 1) {
        for (int panel = 0; panel < tile->right.count; panel++)
            multiply_pass(encoding, order, true, rows, 1, tile, panel);
        return;
    }
    const int panels = pass_width(rows);
    /* One of several tiles has at least half a tile's rows. */
    const bool streams = rows < TILE_ROWS / 2 || tile->streams;
    for (int first = 0; first < TILE_PANELS && first < tile->right.count; first += panels) {
        if (streams)
            multiply_pass(encoding, order, true, rows, panels, tile, first);
        else
            multiply_pass(encoding, order, false, rows, panels, tile, first);
    }
}

/* A function for each variant keeps the compiler's work in bounds. */
#define DEFINE_MULTIPLY(name, encoding, order)                                                     \
    static __attribute__((noinline)) void name(const tw_dot_tile *tile) {                          \
        WITH_ROWS(tile->rows, multiply_rows, encoding, order, tile);                               \
    }

DEFINE_MULTIPLY(multiply_int4, TW_ENCODING_INT4, TW_PRODUCT)
DEFINE_MULTIPLY(multiply_levels, TW_ENCODING_LEVELS, TW_PRODUCT)
DEFINE_MULTIPLY(multiply_split, TW_ENCODING_SPLIT, TW_PRODUCT)
DEFINE_MULTIPLY(multiply_e2m1, TW_ENCODING_E2M1, TW_CAPPED_PRODUCT)
DEFINE_MULTIPLY(multiply_widened_e2m1, TW_ENCODING_BIASED_INT8, TW_CAPPED_PRODUCT)
DEFINE_MULTIPLY(multiply_int8_groups, TW_ENCODING_BIASED_INT8, TW_PRODUCT)
DEFINE_MULTIPLY(multiply_int8_columns, TW_ENCODING_BIASED_INT8, TW_COLUMNS_LAST)

static void scale_columns(int rows, float *sums, const float *scales) {
    for (int row = 0; row < rows; row++, sums += TW_SUMS_WIDTH) {
        UNROLLED
        for (int column = 0; column < TW_SUMS_WIDTH; column += VEC_LANES)
            vec_store(sums + column, vec_load(sums + column) * vec_load(scales + column));
    }
}

static void multiply(const tw_dot_tile *tile) {
    if (tile->right.encoding == TW_ENCODING_INT4) {
        multiply_int4(tile);
    } else if (tile->right.encoding == TW_ENCODING_LEVELS) {
        multiply_levels(tile);
    } else if (tile->right.encoding == TW_ENCODING_SPLIT) {
        multiply_split(tile);
    } else if (tile->right.encoding == TW_ENCODING_E2M1) {
        multiply_e2m1(tile);
    } else if (widens_e2m1() && tile->order == TW_CAPPED_PRODUCT) {
        multiply_widened_e2m1(tile);
    } else if (tile->order == TW_COLUMNS_LAST) {
        multiply_int8_columns(tile);
    } else {
        multiply_int8_groups(tile);
    }
}

TW_INLINE void widen_as(tw_encoding encoding, char *out, const tw_dot_tile *tile, int panel) {
    const tw_integer_levels levels = tile->levels; /* which no store can then change */
    pass state;
    state.right = locate_panels(1, &tile->right, panel);
    state.high_bits = tile->right.high_bits;
    state.levels = &levels;
    const int64_t end = tile->right.lines * TW_CACHE_LINE;
    for (state.offset = 0; state.offset < end; state.offset += TW_CACHE_LINE) {
        begin_line(encoding, true, 1, &state);
        UNROLLED
        for (int v = 0; v < 2 * LINE_VECTORS; v++, out += VEC_BYTES)
            vec_store(out, (vec)load_nibbles(encoding, &state, v % LINE_VECTORS, v / LINE_VECTORS));
    }
}

static void widen(char *out, const tw_dot_tile *tile, int panel) {
    switch (tile->right.encoding) {
    case TW_ENCODING_INT4: widen_as(TW_ENCODING_INT4, out, tile, panel); break;
    case TW_ENCODING_E2M1: widen_as(TW_ENCODING_E2M1, out, tile, panel); break;
    case TW_ENCODING_SPLIT: widen_as(TW_ENCODING_SPLIT, out, tile, panel); break;
    default: widen_as(TW_ENCODING_LEVELS, out, tile, panel); break;
    }
}

TW_INLINE void widen_table_as(tw_dtype dtype, float *out, tw_group_table table, int panels) {
    for (int64_t group = 0; group < table.groups; group++) {
        UNROLLED
        for (int64_t v = 0; v < TILE_VECTORS; v++, out += VEC_LANES) {
            const char *entry = tw_table_entry(&table, tw_min(v / LINE_VECTORS, panels - 1), group);
            if (v % LINE_VECTORS == 0) tw_prefetch((uintptr_t)entry + (uintptr_t)table.ahead);
            vec_store(out, load_table_vector(dtype, entry, v % LINE_VECTORS));
        }
    }
}

static void widen_table(float *out, const tw_group_table *table, int panels) {
    if (table->dtype == TW_U8)
        widen_table_as(TW_U8, out, *table, panels);
    else
        WITH_DTYPE(table->dtype, widen_table_as, out, *table, panels);
    ;
}

/* Offsets. With a and b for those of x and w,
 *
 *   sum (x - a)(w - b) = sum xw - a sum w - b sum (x - a)
 *
 * Up to TW_MAX_FP32_SEGMENT, fp32 holds all but the last difference. Longer segments take f64. */

typedef double vec_doubles __attribute__((vector_size(2 * VEC_BYTES)));

TW_INLINE vec subtract_offsets(bool in_f64, vec_ints dots, float a, vec_ints column_sums, vec b,
                               double row_sum) {
    if (!in_f64)
        return vec_fma(b, vec_splat((float)-row_sum),
                       vec_fma(vec_splat(-a), vec_from_ints(column_sums), vec_from_ints(dots)));
    vec_doubles exact = __builtin_convertvector(dots, vec_doubles) -
                        (double)a * __builtin_convertvector(column_sums, vec_doubles) -
                        row_sum * __builtin_convertvector(b, vec_doubles);
    return __builtin_convertvector(exact, vec);
}

TW_INLINE void add_with_offsets(bool in_f64, const tw_dot_tile *tile, const int32_t *column_sums,
                                int64_t segment, int64_t group) {
    vec scales[TILE_VECTORS], offsets[TILE_VECTORS] = {0};
    vec_ints columns[TILE_VECTORS] = {0};
    UNROLLED
    for (int64_t v = 0; v < TILE_VECTORS; v++) {
        int64_t entry = group * TW_SUMS_WIDTH + v * VEC_LANES;
        scales[v] = vec_load(tile->scales + entry);
        if (tile->offsets) offsets[v] = vec_load(tile->offsets + entry);
        if (column_sums)
            columns[v] = (vec_ints)vec_load(column_sums + segment * TW_SUMS_WIDTH + v * VEC_LANES);
    }
    const int32_t *dots = tile->dots + segment * tile->rows * TW_SUMS_WIDTH;
    double start_to_sum = -1.0 / tile->levels.bias, depth = (double)tile->segment_depth;
    float *sums = tile->sums;
    for (int row = 0; row < tile->rows; row++, dots += TW_SUMS_WIDTH, sums += TW_SUMS_WIDTH) {
        const char *left = tile->left + row * tile->left_stride;
        tw_segment terms = ((const tw_segment *)(left + tile->segments_at))[segment];
        float offset = column_sums ? ((const float *)(left + tile->offsets_at))[segment] : 0;
        double row_sum = terms.start * start_to_sum - offset * depth;
        UNROLLED
        for (int64_t v = 0; v < TILE_VECTORS; v++) {
            vec dot = subtract_offsets(in_f64, (vec_ints)vec_load(dots + v * VEC_LANES), offset,
                                       columns[v], offsets[v], row_sum);
            vec_store(sums + v * VEC_LANES,
                      vec_fma(dot, terms.scale * scales[v], vec_load(sums + v * VEC_LANES)));
        }
    }
}

static void apply_offsets(const tw_dot_tile *shared, const int32_t *column_sums) {
    const tw_dot_tile tile = *shared; /* for all the compiler knows, a store could change it */
    int64_t segments = tw_ceil_div(tile.depth, tile.segment_depth);
    for (int64_t segment = 0, group = 0; segment < segments; group++) {
        for (int64_t i = 0; i < tile.segments_per_group; i++, segment++) {
            if (tile.segment_depth > TW_MAX_FP32_SEGMENT)
                add_with_offsets(true, &tile, column_sums, segment, group);
            else
                add_with_offsets(false, &tile, column_sums, segment, group);
        }
    }
}

/* The fields of a tw_dot_kernels. */
#define DOT_KERNELS                                                                                \
    .shape = TILE_SHAPE, .pack_left = pack_left, .multiply = multiply,                             \
    .scale_columns = scale_columns, .apply_offsets = apply_offsets, .widen_table = widen_table,    \
    .widen = widen

#endif
