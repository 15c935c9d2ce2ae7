/* The kernels of a set without a dot-product instruction, for bytes in whole spans. */
#include "kernels/isa/vector/span_pass.h"

/* Tiles */

TW_INLINE void multiply_tile_pass(int rows, bool is_usual, const tw_dot_tile *tile,
                                  int64_t first_row, int first_panel) {
    const int panels = pass_width(rows);
    const pass_hints hints = share_hints(tile->hints, tile->right.lines, first_panel);
    if (first_row > 0)
        multiply_pass(rows, panels, is_usual, IN_CACHE, hints, tile, first_row, first_panel);
    else if (tile->streams)
        multiply_pass(rows, panels, is_usual, STREAMING, hints, tile, 0, first_panel);
    else
        multiply_pass(rows, panels, is_usual, HINTED, hints, tile, 0, first_panel);
}

typedef void pass_kernel(const tw_dot_tile *tile, int64_t first_row, int first_panel);

#define DEFINE_PASS(name, rows, is_usual)                                                          \
    static void name(const tw_dot_tile *tile, int64_t first_row, int first_panel) {                \
        multiply_tile_pass(rows, is_usual, tile, first_row, first_panel);                          \
    }

DEFINE_PASS(any_runs_1, 1, false)
DEFINE_PASS(any_runs_2, 2, false)
DEFINE_PASS(any_runs_3, 3, false)
DEFINE_PASS(usual_runs_1, 1, true)
DEFINE_PASS(usual_runs_2, 2, true)
DEFINE_PASS(usual_runs_3, 3, true)

static pass_kernel *pass_for(int rows, bool is_usual) {
    _Static_assert(PASS_ROWS == 3, "each number of rows has its pass");
    if (rows == 1) return is_usual ? usual_runs_1 : any_runs_1;
    if (rows == 2) return is_usual ? usual_runs_2 : any_runs_2;
    return is_usual ? usual_runs_3 : any_runs_3;
}

static void multiply(const tw_dot_tile *tile) {
    const bool is_usual = tw_has_usual_runs(&tile->levels, tile->depth, tile->segment_depth);
    const int lower = tile->rows > PASS_ROWS ? tile->rows / 2 : 0, upper = tile->rows - lower;
    pass_kernel *const first = pass_for(upper, is_usual), *const second = pass_for(lower, is_usual);
    for (int64_t row = 0; row < tile->rows; row++)
        clear_sums(1, TILE_PANELS, tile->sums + row * TW_SUMS_WIDTH);
    for (int panel = 0; panel < tile->right.count; panel++) {
        if ((panel & (pass_width(upper) - 1)) == 0) first(tile, 0, panel);
        if (lower > 0 && (panel & (pass_width(lower) - 1)) == 0) second(tile, upper, panel);
    }
}

/* Strips */

/* Takes the next rows of the strip, and moves `tile` and `to` past them. */
TW_INLINE void multiply_strip_rows(int rows, tw_dot_tile *tile, tw_epilogue *to,
                                   pass_hints *hints) {
    const int panels = (int)tw_min(pass_width(PASS_ROWS), TW_STRIP_PANELS);
    UNROLLED
    for (int64_t row = 0; row < rows; row++)
        __builtin_prefetch(tw_span_at(to->out, row * to->stride).data, 1);
    clear_sums(rows, TW_STRIP_PANELS, tile->sums);
    for (int panel = 0; panel < TW_STRIP_PANELS; panel += panels)
        *hints = multiply_pass(rows, panels, true, IN_STRIP, *hints, tile, 0, panel);
    for (int64_t row = 0; row < rows; row++, to->out = tw_span_at(to->out, to->stride)) {
        const float *sums = tile->sums + row * TW_SUMS_WIDTH;
        const tw_span bias = {(void *)to->bias, to->out.dtype};
        UNROLLED
        for (int64_t column = 0; column < TW_STRIP_WIDTH; column += 2L * VEC_LANES)
            store_two_vectors(tw_span_at(to->out, column), tw_span_skip(bias, column).data,
                              vec_load(sums + column), vec_load(sums + column + VEC_LANES));
    }
    tile->left += rows * tile->left_stride;
    to->rows -= rows;
}

static void multiply_strip(const tw_dot_tile *shared, const tw_epilogue *whole) {
    tw_dot_tile tile = *shared;
    tw_epilogue to = *whole;
    /* Strips have these anyway. As constants, they spare each pass its tests. */
    tile.dots = NULL;
    tile.right.count = TW_STRIP_PANELS;
    /* The hints' steps are for a line of a whole tile, which takes this many passes. */
    const int64_t passes = 2 * tw_ceil_div(TW_STRIP_PANELS, pass_width(PASS_ROWS));
    pass_hints hints;
    for (int i = 0; i < 2; i++) {
        hints.addresses[i] = tile.hints[i].address;
        hints.steps[i] = (uintptr_t)(tile.hints[i].step * (TW_ROTATION / 4) / passes);
    }
    while (to.rows == PASS_ROWS || to.rows > PASS_ROWS + 1)
        multiply_strip_rows(PASS_ROWS, &tile, &to, &hints);
    while (to.rows > 0)
        multiply_strip_rows(PASS_ROWS - 1, &tile, &to, &hints);
}

/* The prologue */

/* Sets the top bit of each lane that is over `bound`, if none is over twice that. */
TW_INLINE vec_byte_pairs mark_excess(vec_byte_pairs lanes, uint16_t bound) {
    return lanes + (uint16_t)(INT16_MAX - bound);
}

TW_INLINE vec_byte_pairs add_other_lines(vec_byte_pairs lanes, int distance) {
    return lanes + (vec_byte_pairs)vec_swap((vec)lanes, distance);
}

static bool sum_spans(uint32_t *sums, const int8_t *bytes, int64_t spans) {
    typedef int16_t vec_signed_pairs __attribute__((vector_size(sizeof(vec))));
    enum { SPANS = VEC_BYTES / TW_SPAN, SQUARED_BOUND = TW_X_NORM_BOUND * TW_X_NORM_BOUND };
    vec_byte_pairs excess = {0};
    for (int64_t first = 0; first < spans; first += SPANS, bytes += VEC_BYTES) {
        const int64_t count = SPANS == 1 ? 1 : tw_min(spans - first, SPANS);
        const vec_byte_pairs codes =
            (vec_byte_pairs)(count == SPANS ? vec_load(bytes)
                                            : vec_load_bytes(bytes, count * TW_SPAN));
        const vec_byte_pairs even = (vec_byte_pairs)((vec_signed_pairs)(codes << 8) >> 8);
        const vec_byte_pairs odd = (vec_byte_pairs)((vec_signed_pairs)codes >> 8);
        vec_byte_pairs sum = even + odd, squares = even * even + odd * odd;
        excess |=
            (TW_X_PAIR_BOUND - sum) | (TW_X_PAIR_BOUND + sum) | mark_excess(squares, SQUARED_BOUND);
        UNROLLED
        for (int distance = 1; distance <= 2; distance++) {
            sum = add_other_lines(sum, distance);
            squares = add_other_lines(squares, distance);
            excess |= mark_excess(squares, SQUARED_BOUND);
        }
        UNROLLED
        for (int span = 0; span < SPANS; span++)
            if (span < count) sums[first + span] = ((vec_words)sum)[span * (TW_SPAN / 4)];
    }
    return vec_nonzero_bytes((vec)(excess & 0x8000)) == 0;
}

const tw_span_kernels VEC_EXPORT(spans) = {multiply, {multiply_strip}, sum_spans};
