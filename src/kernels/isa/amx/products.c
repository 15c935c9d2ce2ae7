/* Products of bf16 and of bytes on AMX's tile registers.
 *
 * Sixteen lines of a panel are already the right operand of one instruction. A pass takes two
 * panels and up to 32 rows, as an upper and a lower half:
 *
 *            right 6   right 7
 *   left 4   sums 0    sums 1
 *   left 5   sums 2    sums 3 */
#include "kernels/isa/amx/tiles.h"
#include "kernels/isa/vector/panels.h"
#include "kernels/isa/vector/scaling.h"

enum { PASS_PANELS = 2, PASS_COLUMNS = PASS_PANELS * TW_PANEL_COLUMNS, MOST_ROWS = 2 * TMM_ROWS };

/* For steps of so many lines. Loading a configuration is slow, and the thread's may have been
 * changed by another library, so it is read back. */
static void configure(int rows, int lines) {
    const uint8_t upper = (uint8_t)tw_min(rows, TMM_ROWS), lower = (uint8_t)tw_max(rows - upper, 1);
    const uint16_t left_bytes = (uint16_t)(4 * lines);
    const tile_config wanted = {
        .palette = 1,
        .row_bytes = {TMM_BYTES, TMM_BYTES, TMM_BYTES, TMM_BYTES, left_bytes, left_bytes, TMM_BYTES,
                      TMM_BYTES},
        .rows = {upper, upper, lower, lower, upper, lower, (uint8_t)lines, (uint8_t)lines}};
    tile_config current;
    tile_get_config(&current);
    if (memcmp(&current, &wanted, sizeof wanted) != 0) tile_set_config(&wanted);
}

/* Where a pass's operands are. */
typedef struct operands {
    bool has_lower;
    const char *left, *right[PASS_PANELS];
    int64_t left_stride;
} operands;

static void clear_sums(void) {
    tile_zero(0);
    tile_zero(1);
    tile_zero(2);
    tile_zero(3);
}

static void load_sums(bool has_lower, const char *sums, int64_t stride) {
    tile_load(0, sums, stride);
    tile_load(1, sums + TMM_BYTES, stride);
    if (!has_lower) return;
    tile_load(2, sums + TMM_ROWS * stride, stride);
    tile_load(3, sums + TMM_ROWS * stride + TMM_BYTES, stride);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the instruction writes to it */
static void store_sums(bool has_lower, char *sums, int64_t stride) {
    tile_store(0, sums, stride);
    tile_store(1, sums + TMM_BYTES, stride);
    if (!has_lower) return;
    tile_store(2, sums + TMM_ROWS * stride, stride);
    tile_store(3, sums + TMM_ROWS * stride + TMM_BYTES, stride);
}

#define MULTIPLY_STEP(dot, from, line)                                                             \
    do {                                                                                           \
        const char *upper = (from)->left + 4 * (line);                                             \
        tile_load(4, upper, (from)->left_stride);                                                  \
        tile_load(6, (from)->right[0] + (line) * TW_CACHE_LINE, TW_CACHE_LINE);                    \
        dot(0, 4, 6);                                                                              \
        tile_load(7, (from)->right[1] + (line) * TW_CACHE_LINE, TW_CACHE_LINE);                    \
        dot(1, 4, 7);                                                                              \
        if (!(from)->has_lower) break;                                                             \
        tile_load(5, upper + TMM_ROWS * (from)->left_stride, (from)->left_stride);                 \
        dot(2, 5, 6);                                                                              \
        dot(3, 5, 7);                                                                              \
    } while (false)

static void prefetch_step(const operands *from, int64_t line, int lines) {
    for (int64_t i = 0; i < (int64_t)PASS_PANELS * lines; i++)
        tw_prefetch((uintptr_t)from->right[i % PASS_PANELS] +
                    (uintptr_t)stream_ahead(PASS_PANELS, (line + i / PASS_PANELS) * TW_CACHE_LINE));
}

/* bf16. Its steps start at multiples of 32 k however K is sliced, so the bits do not change. */

/* Another configuration would clear the sums, so the last lines are padded with zeros. */
static void multiply_last_lines(const operands *from, int rows, int64_t line, int64_t count) {
    _Alignas(TW_CACHE_LINE) char left[MOST_ROWS][TMM_BYTES] = {0};
    _Alignas(TW_CACHE_LINE) char right[PASS_PANELS][TMM_ROWS * TW_CACHE_LINE] = {0};
    for (int row = 0; row < rows; row++)
        memcpy(left[row], from->left + row * from->left_stride + 4 * line, (size_t)(4 * count));
    for (int panel = 0; panel < PASS_PANELS; panel++)
        memcpy(right[panel], from->right[panel] + line * TW_CACHE_LINE,
               (size_t)count * TW_CACHE_LINE);
    const operands padded = {from->has_lower, (char *)left, {right[0], right[1]}, TMM_BYTES};
    MULTIPLY_STEP(tile_dot_bf16, &padded, INT64_C(0));
}

static void multiply_bf16(const tw_tile *tile) {
    configure(tile->rows, TMM_ROWS);
    for (int64_t panel = 0; panel < tile->panels; panel += PASS_PANELS) {
        const operands from = {
            tile->rows > TMM_ROWS,
            tile->left,
            {tile->right + panel * tile->panel_stride,
             tile->right + tw_min(panel + 1, tile->panels - 1) * tile->panel_stride},
            tile->left_stride};
        char *sums = tile->sums + panel * TMM_BYTES;
        if (tile->resume)
            load_sums(from.has_lower, sums, tile->sums_stride);
        else
            clear_sums();
        int64_t line = 0;
        for (; line + TMM_ROWS <= tile->lines; line += TMM_ROWS) {
            if (tile->streams) prefetch_step(&from, line, TMM_ROWS);
            MULTIPLY_STEP(tile_dot_bf16, &from, line);
        }
        if (line < tile->lines) multiply_last_lines(&from, tile->rows, line, tile->lines - line);
        store_sums(from.has_lower, sums, tile->sums_stride);
    }
}

/* Bytes. The sums are exact, and are scaled as the vector kernels scale theirs. */

static void scale_segment(const tw_dot_tile *tile, int64_t segment, int64_t column,
                          const int32_t *dots) {
    const float *scales =
        tile->scales + segment / tile->segments_per_group * TW_SUMS_WIDTH + column;
    for (int64_t row = 0; row < tile->rows; row++, dots += PASS_COLUMNS) {
        const tw_segment own = ((const tw_segment *)(tile->left + row * tile->left_stride +
                                                     tile->segments_at))[segment];
        float *sums = tile->sums + row * TW_SUMS_WIDTH + column;
        UNROLLED
        for (int64_t i = 0; i < PASS_COLUMNS; i += VEC_LANES)
            add_scaled_dots(tile->order, sums + i, vec_load_words(dots + i) + (uint32_t)own.start,
                            vec_splat(own.scale), vec_load(scales + i));
    }
}

static void multiply_bytes(const tw_dot_tile *tile) {
    const int64_t lines = tile->depth / 4, segment_lines = tile->segment_depth / 4;
    const int step = (lines | segment_lines) % TMM_ROWS == 0 ? TMM_ROWS : TMM_ROWS / 2;
    configure(tile->rows, step);
    memset(tile->sums, 0, (size_t)tile->rows * TW_SUMS_WIDTH * sizeof(float));
    for (int panel = 0; panel < tile->right.count; panel += PASS_PANELS) {
        const pass_panels right = locate_panels(PASS_PANELS, &tile->right, panel);
        const operands from = {
            tile->rows > TMM_ROWS, tile->left, {right.codes[0], right.codes[1]}, tile->left_stride};
        for (int64_t line = 0, segment = 0; line < lines; segment++) {
            _Alignas(TW_CACHE_LINE) int32_t dots[MOST_ROWS * PASS_COLUMNS];
            clear_sums();
            for (const int64_t end = tw_min(line + segment_lines, lines); line < end;
                 line += step) {
                if (tile->streams) prefetch_step(&from, line, step);
                MULTIPLY_STEP(tile_dot_bytes, &from, line);
            }
            store_sums(from.has_lower, (char *)dots, sizeof dots / MOST_ROWS);
            scale_segment(tile, segment, (int64_t)panel * TW_PANEL_COLUMNS, dots);
        }
    }
}

const tw_micro_kernel VEC_EXPORT(amx_bf16) = {
    {MOST_ROWS, TILE_PANELS}, multiply_bf16, .left_dtype = TW_BF16};
const tw_matrix_unit VEC_EXPORT(amx_bytes) = {
    {MOST_ROWS, TILE_PANELS}, multiply_bytes, .least_rows = 8, .depth_unit = TMM_BYTES / 2};
