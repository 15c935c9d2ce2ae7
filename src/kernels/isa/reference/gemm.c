/* The GEMM's kernels in portable C. The loops over a panel's columns are left for the compiler to
 * vectorise, which changes no sum's order. */
#include "kernels/isa/reference/spans.h"
#include "kernels/isa/set.h"

enum { TILE_ROWS = 6 };

TW_INLINE void pack_as(tw_dtype dtype, char *panel, const char *const *columns, int64_t depth) {
    int64_t size = tw_float_size(dtype);
    if (depth % tw_line_depth(dtype) != 0)
        memset(panel + (tw_panel_lines(dtype, depth) - 1) * TW_CACHE_LINE, 0, TW_CACHE_LINE);
    for (int64_t k = 0; k < depth; k++) {
        for (int column = 0; column < TW_PANEL_COLUMNS; column++)
            memcpy(panel + tw_panel_index(dtype, k, column) * size, columns[column] + k * size,
                   (size_t)size);
    }
}

static void pack(void *panel, const char *const *columns, tw_dtype dtype, int64_t depth) {
    WITH_DTYPE(dtype, pack_as, panel, columns, depth);
}

static void prefetch_out(const tw_epilogue *to, tw_tile_panels panels) {
    (void)to, (void)panels;
}

static void store_tile(const tw_epilogue *to, tw_tile_panels panels, const float *sums) {
    for (int64_t i = 0; i < (int64_t)panels.count * TW_PANEL_COLUMNS; i++) {
        const int64_t column =
            tw_panel_at(panels, i / TW_PANEL_COLUMNS) * TW_PANEL_COLUMNS + i % TW_PANEL_COLUMNS;
        for (int64_t row = 0; row < to->rows && column < to->columns; row++) {
            float sum = sums[row * TW_SUMS_WIDTH + i];
            if (to->bias) sum += load_element(to->bias, to->out.dtype, column);
            store(to->out, row * to->stride + column, sum);
        }
    }
}

TW_INLINE void widen_lines(tw_dtype dtype, float *restrict out, const char *panel, int64_t lines) {
    for (int64_t line = 0; line < lines; line++, panel += TW_CACHE_LINE) {
        for (int k = 0; k < tw_line_depth(dtype); k++) {
            for (int column = 0; column < TW_PANEL_COLUMNS; column++)
                *out++ = load_element(panel, dtype, tw_panel_index(dtype, k, column));
        }
    }
}

static void widen_f16(float *out, const void *panel, int64_t lines) {
    widen_lines(TW_F16, out, panel, lines);
}

static void widen_bf16(float *out, const void *panel, int64_t lines) {
    widen_lines(TW_BF16, out, panel, lines);
}

/* sums += left [depth] times right [depth, TW_PANEL_COLUMNS] */
static void accumulate(float *restrict sums, const float *left, const float *right, int64_t depth) {
    for (int64_t k = 0; k < depth; k++) {
#pragma GCC unroll 1 /* unrolled first, it would be vectorised along K, where the order is fixed   \
                      */
        for (int column = 0; column < TW_PANEL_COLUMNS; column++)
            sums[column] += left[k] * right[k * TW_PANEL_COLUMNS + column];
    }
}

TW_INLINE void multiply_panel(tw_dtype dtype, const tw_tile *tile, int64_t panel) {
    enum { CHUNK_LINES = 32 };
    float widened[CHUNK_LINES * 2 * TW_PANEL_COLUMNS];
    int64_t depth = tw_line_depth(dtype);
    char *sums = tile->sums + panel * TW_PANEL_COLUMNS * (int64_t)sizeof(float);
    float own[TILE_ROWS][TW_PANEL_COLUMNS] = {0};
    for (int row = 0; row < tile->rows && tile->resume; row++)
        memcpy(own[row], sums + row * tile->sums_stride, sizeof own[row]);

    for (int64_t line = 0; line < tile->lines; line += CHUNK_LINES) {
        int64_t lines = tw_min(CHUNK_LINES, tile->lines - line);
        const char *right = tile->right + panel * tile->panel_stride + line * TW_CACHE_LINE;
        if (dtype != TW_F32) widen_lines(dtype, widened, right, lines);
        for (int row = 0; row < tile->rows; row++) {
            const float *left = (const float *)(tile->left + row * tile->left_stride);
            accumulate(own[row], left + line * depth,
                       dtype == TW_F32 ? (const float *)right : widened, lines * depth);
        }
    }
    for (int row = 0; row < tile->rows; row++) {
        float *kept = (float *)(sums + row * tile->sums_stride);
        for (int column = 0; column < TW_PANEL_COLUMNS; column++)
            kept[column] = tile->adds ? kept[column] + own[row][column] : own[row][column];
    }
}

static void multiply_f16(const tw_tile *tile) {
    for (int panel = 0; panel < tile->panels; panel++)
        multiply_panel(TW_F16, tile, panel);
}

static void multiply_bf16(const tw_tile *tile) {
    for (int panel = 0; panel < tile->panels; panel++)
        multiply_panel(TW_BF16, tile, panel);
}

static void multiply_f32(const tw_tile *tile) {
    for (int panel = 0; panel < tile->panels; panel++)
        multiply_panel(TW_F32, tile, panel);
}

#define SHAPE {TILE_ROWS, TW_MAX_TILE_PANELS}
const tw_micro_kernel tw_reference_f16 = {SHAPE, multiply_f16, TW_F32, .widen = widen_f16};
const tw_micro_kernel tw_reference_bf16 = {SHAPE, multiply_bf16, TW_F32, .widen = widen_bf16};
const tw_micro_kernel tw_reference_f32 = {SHAPE, multiply_f32, .left_dtype = TW_F32};
const tw_gemm_kernels tw_reference_gemm = {pack, prefetch_out, .store = store_tile};
