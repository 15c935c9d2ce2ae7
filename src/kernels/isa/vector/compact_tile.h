/* The register tile of tile.h, for few rows and compact panels. */
#ifndef TW_KERNELS_ISA_VECTOR_COMPACT_TILE_H
#define TW_KERNELS_ISA_VECTOR_COMPACT_TILE_H

#include "kernels/isa/vector/compact_lines.h"
#include "kernels/isa/vector/tile.h"

enum {
    COMPACT_ROWS =
        8, /* up to so many, restoring a weight in registers costs less than storing it */
    PASS_ROWS = REGISTER_LINES < 32 ? COMPACT_ROWS / 2 : COMPACT_ROWS,
    TWINS_LINES_AHEAD = 128,
};
#define COMPACT_SHAPE {COMPACT_ROWS, TILE_PANELS}

typedef struct compact_pass {
    const uint8_t *tables[TILE_PANELS];
    const char *packets[TILE_PANELS];
    tw_patch *patches[TILE_PANELS];
    vec sums[PASS_ROWS][TILE_VECTORS];
} compact_pass;

TW_INLINE void multiply_words(tw_dtype dtype, int rows, int panels, compact_pass *state,
                              const vec_words *words, const char *left, int64_t left_stride) {
    UNROLLED
    for (int64_t k = 0; k < tw_line_depth(dtype); k++) {
        UNROLLED
        for (int row = 0; row < rows; row++) {
            float word;
            memcpy(&word, left + row * left_stride + k * 4, sizeof word);
            UNROLLED
            for (int v = 0; v < panels * LINE_VECTORS; v++)
                state->sums[row][v] = accumulate(state->sums[row][v], vec_splat(word),
                                                 right_of_words(dtype, words[v], k));
        }
    }
}

/* The packet `number`, which lies at `offset` from each panel's first. */
TW_INLINE void multiply_packet(tw_dtype dtype, int rows, int panels, compact_pass *state,
                               int64_t number, int64_t offset, const tw_tile *tile) {
    const int64_t line_bytes = (int64_t)tw_line_depth(dtype) * 4; /* of the left */
    vec_words high[TILE_VECTORS], words[TILE_VECTORS];
    UNROLLED
    for (int line = 0; line < TW_PACKET_LINES; line++) {
        /* Makes the compiler load things again: keeping them in registers would spill sums. */
        if (REGISTER_LINES < 32) __asm__ volatile("" ::: "memory");
        UNROLLED
        for (int64_t panel = 0; panel < panels; panel++)
            if (line % 2 == 0)
                load_high_bytes(high + panel * LINE_VECTORS, state->tables[panel],
                                state->packets[panel] + offset, line / 2, 2 * number + line / 2,
                                &state->patches[panel]);
        UNROLLED
        for (int v = 0; v < panels * LINE_VECTORS; v++)
            words[v] = restore_words(state->packets[v / LINE_VECTORS] + offset, line,
                                     v % LINE_VECTORS, high[v]);
        multiply_words(dtype, rows, panels, state, words,
                       tile->left + (number * TW_PACKET_LINES + line) * line_bytes,
                       tile->left_stride);
    }
}

/* Twins are a single run, so each of its lines asks for a later one. */
TW_INLINE void prefetch_twins(const void *line) {
    prefetch_weights(1, (uintptr_t)line + (uintptr_t)TWINS_LINES_AHEAD * TW_CACHE_LINE);
}

TW_INLINE void prefetch_packets(int panels, bool has_twins, const compact_pass *state,
                                int64_t offset) {
    const int64_t ahead = stream_ahead(panels, offset);
    UNROLLED
    for (int64_t i = 0; i < panels * TW_PACKET_BYTES / TW_CACHE_LINE; i++) {
        if (has_twins)
            prefetch_twins(state->packets[0] + offset + i * TW_CACHE_LINE);
        else
            prefetch_weights(panels, (uintptr_t)state->packets[i % panels] +
                                         (uintptr_t)(ahead + i / panels * TW_CACHE_LINE));
    }
}

TW_INLINE void multiply_compact_pass(tw_dtype dtype, int rows, int panels, bool has_twins,
                                     const tw_tile *tile, int first_panel) {
    compact_pass state;
    UNROLLED
    for (int panel = 0; panel < panels; panel++) {
        const tw_compact_cursor start = tw_open_compact(
            tile->right, tile->panel_stride, tw_min(first_panel + panel, tile->panels - 1),
            2 * tile->lines, has_twins);
        state.tables[panel] = start.header->high_bytes;
        state.packets[panel] = start.packets;
        state.patches[panel] = start.patch;
    }
    for (const char *line = (const char *)state.tables[0]; has_twins && line < state.packets[0];
         line += TW_CACHE_LINE)
        prefetch_twins(line);
    UNROLLED
    for (int i = 0; i < rows * panels * LINE_VECTORS; i++)
        state.sums[i % rows][i / rows] = vec_zero();

    const int64_t packets = tile->lines / TW_PACKET_LINES;
    const int64_t stride = tw_interleaved(has_twins) * TW_PACKET_BYTES;
    for (int64_t number = 0, offset = 0; number < packets; number++, offset += stride) {
        prefetch_packets(panels, has_twins, &state, offset);
        multiply_packet(dtype, rows, panels, &state, number, offset, tile);
    }
    char *sums = tile->sums + (int64_t)first_panel * LINE_VECTORS * VEC_BYTES;
    UNROLLED
    for (int64_t i = 0; i < (int64_t)rows * panels * LINE_VECTORS; i++)
        vec_store(sums + i % rows * tile->sums_stride + i / rows * VEC_BYTES,
                  state.sums[i % rows][i / rows]);
}

TW_INLINE void multiply_compact_rows(int rows, tw_dtype dtype, const tw_tile *tile) {
    if (tile->has_twins) {
        for (int first = 0; first < tile->panels; first += TW_TWINS)
            multiply_compact_pass(dtype, rows, TW_TWINS, true, tile, first);
        return;
    }
    /* A panel takes registers for its sums, its high bytes and its line. */
    const int panels = fitting_panels(rows + 2, 4);
    for (int first = 0; first < tile->panels; first += panels)
        multiply_compact_pass(dtype, rows, panels, false, tile, first);
}

TW_INLINE void multiply_more_rows(int beyond_four, tw_dtype dtype, const tw_tile *tile) {
    multiply_compact_rows(PASS_ROWS - 4 + beyond_four, dtype, tile);
}

/* With TW_F32, the panels' words reach `accumulate` as they are. */
TW_INLINE void multiply_compact_tile(tw_dtype dtype, const tw_tile *shared) {
    _Static_assert(COMPACT_ROWS == 8, "there is a case for each number of rows");
    for (tw_tile tile = *shared;; tile.rows -= PASS_ROWS) {
        if (PASS_ROWS > 4 && tile.rows > 4) {
            WITH_FEW_ROWS(tile.rows - 4, multiply_more_rows, dtype, &tile)
        } else {
            WITH_FEW_ROWS(tile.rows, multiply_compact_rows, dtype, &tile)
        }
        if (tile.rows <= PASS_ROWS) break;
        tile.left += PASS_ROWS * tile.left_stride;
        tile.sums += PASS_ROWS * tile.sums_stride;
    }
}

#endif
