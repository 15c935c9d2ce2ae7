/* A few rows by many panels, with AVX512-VNNI. A core's reading stops whenever its instructions do,
 * so this is one loop over one run of memory, which takes the scales as they are packed and stores
 * each panel's results itself. */
#include "kernels/isa/vector/dot_sums.h"

_Static_assert(LINE_VECTORS == 1 && TW_GEMV_ROWS == 2 * TILE_ROWS,
               "each number of rows has a case");

enum {
    SUMS = 4,      /* in all rows together, since each product waits four cycles for the last */
    BASE_ROWS = 4, /* that are addressed from one register */
    CODES_AHEAD = 96 * TW_CACHE_LINE,
    TABLE_AHEAD = 8 * TW_CACHE_LINE,
    WORD = sizeof(uint32_t),
};

/* How a kernel's weights are packed. */
typedef struct packing {
    tw_encoding encoding;
    int high_bits;
} packing;

typedef vec_words partial_dots[TW_GEMV_ROWS][SUMS];

TW_INLINE vec_words accumulate(vec_words sums, vec_words codes, const char *left) {
    __asm__("vpdpbusd %2%{1to16%}, %1, %0"
            : "+v"(sums)
            : "v"(codes), "m"(*(const char (*)[4])left));
    return sums;
}

TW_INLINE vec_words load_step_codes(packing form, const char *step, const uint8_t *table,
                                    int64_t word) {
    if (!tw_is_nibble(form.encoding)) return vec_load_words(step + word * TW_CACHE_LINE);
    if (form.high_bits)
        return load_split_codes(step, tw_locate_split_line(form.high_bits, word / 2),
                                form.high_bits, (int)word % 2);
    return codes_of_nibbles(form.encoding, vec_load_words(step + word / 2 * TW_CACHE_LINE), table,
                            (int)word % 2);
}

/* Returns the next step. */
TW_INLINE const char *multiply_step(packing form, int rows, partial_dots dots,
                                    const tw_dot_tile *tile, const char *left, const char *step) {
    const int64_t depth = tw_gemv_step_depth(form.encoding, form.high_bits), words = depth / WORD;
    const int64_t lines = depth / tw_quant_line_depth(form.encoding) + (form.high_bits != 0);
    UNROLLED
    for (int64_t word = 0; word < words; word++) {
        if (word < lines)
            tw_prefetch_once((uintptr_t)step + (uintptr_t)(word * TW_CACHE_LINE + CODES_AHEAD));
        const vec_words codes = load_step_codes(form, step, tile->levels.table, word);
        const char *base = left + word * WORD;
        UNROLLED
        for (int row = 0; row < rows; row++) {
            if (row > 0 && row % BASE_ROWS == 0) base += BASE_ROWS * tile->left_stride;
            /* Or the place of each row's every word would be kept, and spilled. */
            if (rows > 1 && row % BASE_ROWS == 0) __asm__("" : "+r"(base));
            vec_words *sums = &dots[row][word % tw_ceil_div(SUMS, rows)];
            *sums = accumulate(*sums, codes, base + row % BASE_ROWS * tile->left_stride);
        }
    }
    return step + lines * TW_CACHE_LINE;
}

/* Where the panels have been read to. */
typedef struct cursor {
    const char *codes;
    tw_span scales, offsets; /* the latter may be absent */
} cursor;

TW_INLINE tw_span start_of(const tw_group_table *table) {
    return (tw_span){(void *)table->data, table->dtype};
}

TW_INLINE vec take_entry(tw_span *table) {
    const vec entry = span_load(*table, 0, VEC_LANES);
    tw_prefetch_nearest((uintptr_t)table->data + TABLE_AHEAD);
    *table = tw_span_at(*table, VEC_LANES);
    return entry;
}

TW_INLINE const tw_segment *in_row(const tw_dot_tile *tile, const tw_segment *first, int row) {
    return (const tw_segment *)((const char *)first + row * tile->left_stride);
}

/* Sets each row's `totals` to its dot products with a segment, whose left bytes start at `k`. */
TW_INLINE void multiply_segment(packing form, int rows, vec *totals, const tw_dot_tile *tile,
                                cursor *at, int64_t k, const tw_segment *segment) {
    partial_dots dots = {0};
    UNROLLED
    for (int row = 0; row < rows; row++)
        dots[row][0] = splat_word(&in_row(tile, segment, row)->start);
    const char *left = tile->left + k, *const end = left + tile->segment_depth;
    do {
        at->codes = multiply_step(form, rows, dots, tile, left, at->codes);
        left += tw_gemv_step_depth(form.encoding, form.high_bits);
    } while (left != end);
    UNROLLED
    for (int row = 0; row < rows; row++)
        totals[row] = vec_from_ints(
            (vec_ints)((dots[row][0] + dots[row][1]) + (dots[row][2] + dots[row][3])));
}

/* A segment's start is the bias times the sum of its bytes, negated. */
TW_INLINE void subtract_offsets(int rows, vec *totals, const tw_dot_tile *tile,
                                const tw_segment *segment, vec offsets) {
    const float reciprocal = 1 / (float)tile->levels.bias;
    UNROLLED
    for (int row = 0; row < rows; row++) {
        const vec start = vec_from_ints((vec_ints)splat_word(&in_row(tile, segment, row)->start));
        totals[row] = vec_fma(offsets, vec_round(start * reciprocal), totals[row]);
    }
}

/* It rounds as with_scaled_dots and apply_offsets do. */
TW_INLINE void multiply_panel(packing form, int rows, vec *results, const tw_dot_tile *tile,
                              cursor *at) {
    const bool by_columns = tile->order == TW_COLUMNS_LAST;
    const tw_segment *segment = (const tw_segment *)(tile->left + tile->segments_at);
    vec scales = vec_zero(), offsets = vec_zero(), sums[TW_GEMV_ROWS] = {0};
    for (int64_t k = 0, group_left = 0; k != tile->depth;
         k += tile->segment_depth, group_left--, segment++) {
        if (group_left == 0) {
            scales = take_entry(&at->scales);
            if (at->offsets.data) offsets = take_entry(&at->offsets);
            group_left = tile->segments_per_group;
        }
        vec totals[TW_GEMV_ROWS];
        multiply_segment(form, rows, totals, tile, at, k, segment);
        if (at->offsets.data) subtract_offsets(rows, totals, tile, segment, offsets);
        const vec factors = by_columns ? vec_splat(1) : scales;
        UNROLLED
        for (int row = 0; row < rows; row++)
            sums[row] =
                vec_fma(totals[row], in_row(tile, segment, row)->scale * factors, sums[row]);
    }
    UNROLLED
    for (int row = 0; row < rows; row++)
        results[row] = sums[row] * (by_columns ? scales : vec_splat(1));
}

static __attribute__((noinline)) void store_panel(const tw_epilogue *to, int64_t column,
                                                  const vec *sums) {
    const tw_span bias = {(void *)to->bias, to->out.dtype};
    /* Adding -0 changes no value. */
    const vec addend = bias.data ? span_load(bias, column, to->columns) : vec_splat(-0.0F);
    for (int64_t row = 0; row < to->rows; row++)
        span_store(tw_span_at(to->out, row * to->stride), column, to->columns, sums[row] + addend);
}

/* The tile is a copy, which no store can change. */
TW_INLINE void multiply_rows(int rows, packing form, tw_dot_tile tile, const tw_epilogue *to) {
    cursor at = {tile.right.codes, start_of(&tile.right.scales), start_of(&tile.right.offsets)};
    for (int64_t column = 0; column < (int64_t)tile.right.count * VEC_LANES; column += VEC_LANES) {
        vec sums[TW_GEMV_ROWS];
        multiply_panel(form, rows, sums, &tile, &at);
        store_panel(to, column, sums);
    }
}

TW_INLINE void multiply_more_rows(int beyond_six, packing form, const tw_dot_tile *tile,
                                  const tw_epilogue *to) {
    multiply_rows(TILE_ROWS + beyond_six, form, *tile, to);
}

TW_INLINE void multiply_as(packing form, const tw_dot_tile *tile, const tw_epilogue *to) {
    if (to->rows <= TILE_ROWS) {
        WITH_ROWS(to->rows, multiply_rows, form, *tile, to)
    } else {
        WITH_ROWS(to->rows - TILE_ROWS, multiply_more_rows, form, tile, to)
    }
}

static void multiply(const tw_dot_tile *tile, const tw_epilogue *to) {
    const tw_encoding encoding = tile->right.encoding;
    if (encoding == TW_ENCODING_BIASED_INT8)
        multiply_as((packing){TW_ENCODING_BIASED_INT8, 0}, tile, to);
    else if (encoding == TW_ENCODING_INT4)
        multiply_as((packing){TW_ENCODING_INT4, 0}, tile, to);
    else if (encoding == TW_ENCODING_LEVELS)
        multiply_as((packing){TW_ENCODING_LEVELS, 0}, tile, to);
    else if (tile->right.high_bits == 1)
        multiply_as((packing){TW_ENCODING_SPLIT, 1}, tile, to);
    else
        multiply_as((packing){TW_ENCODING_SPLIT, 2}, tile, to);
}

const tw_gemv_kernel tw_avx512_dot_gemv = {multiply};
