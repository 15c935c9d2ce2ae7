/* Products of bytes that are summed in 16 bits, a span at a time. See headroom.h.
 *
 * A run is so short that whatever stands between two of them counts. So a pass takes half of a
 * tile's rows, and keeps the totals of a segment's runs in registers too. */
#include "kernels/isa/vector/dot_sums.h"

enum {
    PASS_ROWS = TILE_ROWS / 2,
    SPAN_LINES = TW_SPAN / 4,
    SPAN_BYTES = SPAN_LINES * TW_CACHE_LINE
};

/* Only a tile's first rows wait for memory. */
typedef enum prefetching { IN_CACHE, HINTED, STREAMING } prefetching;

typedef struct pass {
    pass_panels right;
    pass_hints hints;
    int64_t offset; /* of the next span, in the panels */
    const char *left, *start;
    int64_t left_stride, run_bytes;
    tile_dots dots, totals; /* of a run, and of a segment */
} pass;

TW_INLINE vec_words left_word(const pass *state, const char *first_row, int64_t row) {
    return splat_word(first_row + row * state->left_stride);
}

TW_INLINE vec_words load_codes(const pass *state, int64_t line, int64_t vector) {
    return vec_load_words(state->right.codes[vector / LINE_VECTORS] + state->offset +
                          line * TW_CACHE_LINE + vector % LINE_VECTORS * VEC_BYTES);
}

TW_INLINE void multiply_line(int rows, int panels, pass *state, int64_t line) {
    UNROLLED
    for (int64_t v = 0; v < (int64_t)panels * LINE_VECTORS; v += 2) {
        const vec_words right[] = {load_codes(state, line, v), load_codes(state, line, v + 1)};
        UNROLLED
        for (int row = 0; row < rows; row++)
            vec_subtract_byte_pairs(&state->dots[row][v], right,
                                    left_word(state, state->left + line * 4, row));
    }
}

TW_INLINE void multiply_span(prefetching ahead, int rows, int panels, pass *state) {
    /* With so few instructions for a line, the loads themselves run ahead, and memory is faster
     * with fewer prefetches in flight. */
    const int64_t nearer = stream_ahead(panels, 0) * 3 / 8;
    UNROLLED
    for (int64_t line = 0; line < SPAN_LINES; line++) {
        if (ahead == STREAMING)
            prefetch_codes(panels, &state->right, state->offset + line * TW_CACHE_LINE - nearer);
        else if (ahead == HINTED)
            follow_hints(&state->hints, panels, line * TW_CACHE_LINE);
        multiply_line(rows, panels, state, line);
    }
    state->left += TW_SPAN;
    state->offset += SPAN_BYTES;
}

/* The sums count down from the run's start, and are negated as they are widened. */
TW_INLINE void add_run(bool is_first, bool is_usual, prefetching ahead, int rows, int panels,
                       pass *state, int64_t segment_end) {
    const int vectors = panels * LINE_VECTORS;
    const int64_t end = tw_min(state->offset + state->run_bytes, segment_end);
    UNROLLED
    for (int i = 0; i < rows * vectors; i++)
        state->dots[i / vectors][i % vectors] = left_word(state, state->start, i / vectors);
    state->start += sizeof(uint32_t);
    do
        multiply_span(ahead, rows, panels, state);
    while (!is_usual && state->offset != end);
    UNROLLED
    for (int i = 0; i < rows * vectors; i++) {
        vec_words *total = &state->totals[i / vectors][i % vectors];
        const vec_words sum =
            vec_dot_shorts(state->dots[i / vectors][i % vectors], ~(vec_words){0});
        *total = is_first ? sum : vec_add_words_into(*total, sum);
    }
}

/* The usual segment is a group of the scheme int8, where each span is a run. */
TW_INLINE void multiply_segment(bool is_usual, prefetching ahead, int rows, int panels, pass *state,
                                int64_t end) {
    add_run(true, is_usual, ahead, rows, panels, state, end);
    if (is_usual) {
        UNROLLED
        for (int run = 1; run < TW_ROTATION / TW_SPAN; run++)
            add_run(false, is_usual, ahead, rows, panels, state, end);
        return;
    }
    while (state->offset != end)
        add_run(false, is_usual, ahead, rows, panels, state, end);
}

/* A power of two. One row waits for memory, which four streams read faster than two. */
TW_INLINE int pass_width(int rows) {
    return rows == 1 ? TILE_PANELS : fitting_panels(2 * rows + 1, 2);
}

TW_INLINE void multiply_pass(int rows, bool is_usual, prefetching ahead, const tw_dot_tile *tile,
                             int64_t first_row, int first_panel) {
    const int panels = pass_width(rows);
    const int64_t column = (int64_t)first_panel * TW_PANEL_COLUMNS,
                  corner = first_row * TW_SUMS_WIDTH + column;
    const int64_t bytes = tile->depth * TW_PANEL_COLUMNS;
    const int64_t segment_bytes = tile->segment_depth * TW_PANEL_COLUMNS;
    pass state;
    state.right = locate_panels(panels, &tile->right, first_panel);
    state.hints = share_hints(tile->hints, tile->right.lines, first_panel);
    state.offset = 0;
    state.run_bytes = 2L * tile->levels.run_lines * TW_CACHE_LINE;
    state.left_stride = tile->left_stride;
    state.left = tile->left + first_row * tile->left_stride;
    state.start = state.left + tile->runs_at;
    const char *segment = state.left + tile->segments_at;
    const float *scales = tile->scales + column;
    float *sums = tile->sums + corner;
    int32_t *dots = tile->dots ? tile->dots + corner : NULL;
    for (int64_t group_left = tile->segments_per_group; state.offset != bytes;
         segment += sizeof(tw_segment)) {
        multiply_segment(is_usual, ahead, rows, panels, &state,
                         tw_min(state.offset + segment_bytes, bytes));
        if (dots) {
            store_dots(rows, panels, state.totals, dots);
            dots += (int64_t)tile->rows * TW_SUMS_WIDTH;
        } else {
            add_scaled(TW_PRODUCT, rows, panels, state.totals, scales, segment, state.left_stride,
                       sums);
        }
        if (--group_left == 0) {
            group_left = tile->segments_per_group;
            scales += TW_SUMS_WIDTH;
        }
    }
}

typedef void pass_kernel(const tw_dot_tile *tile, int64_t first_row, int first_panel);

#define DEFINE_PASS(name, rows, is_usual)                                                          \
    static void name(const tw_dot_tile *tile, int64_t first_row, int first_panel) {                \
        if (first_row > 0)                                                                         \
            multiply_pass(rows, is_usual, IN_CACHE, tile, first_row, first_panel);                 \
        else if (tile->streams)                                                                    \
            multiply_pass(rows, is_usual, STREAMING, tile, 0, first_panel);                        \
        else                                                                                       \
            multiply_pass(rows, is_usual, HINTED, tile, 0, first_panel);                           \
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
    const bool is_usual = 8 * tile->levels.run_lines == TW_SPAN &&
                          tile->segment_depth == TW_ROTATION && tile->depth % TW_ROTATION == 0;
    const int lower = tile->rows > PASS_ROWS ? tile->rows / 2 : 0, upper = tile->rows - lower;
    pass_kernel *const first = pass_for(upper, is_usual), *const second = pass_for(lower, is_usual);
    for (int64_t row = 0; row < tile->rows; row++)
        clear_sums(1, tile->sums + row * TW_SUMS_WIDTH);
    for (int panel = 0; panel < tile->right.count; panel++) {
        if ((panel & (pass_width(upper) - 1)) == 0) first(tile, 0, panel);
        if (lower > 0 && (panel & (pass_width(lower) - 1)) == 0) second(tile, upper, panel);
    }
}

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

const tw_span_kernels VEC_EXPORT(spans) = {multiply, sum_spans};
