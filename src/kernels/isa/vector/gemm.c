/* Micro-kernels on fp32 fused multiply-adds, and the GEMM's packing and storing. */
#include "kernels/isa/vector/compact_tile.h"

TW_INLINE vec accumulate(vec sums, vec left, vec right) {
    return vec_fma_into(sums, left, right);
}

static void multiply_f16(const tw_tile *tile) {
    multiply_tile(TW_F16, tile);
}

static void multiply_bf16(const tw_tile *tile) {
    multiply_tile(TW_BF16, tile);
}

static void multiply_compact(const tw_tile *tile) {
    multiply_compact_tile(TW_BF16, tile);
}

static void multiply_f32(const tw_tile *tile) {
    multiply_tile(TW_F32, tile);
}

static void widen_f16(float *out, const void *panel, int64_t lines) {
    widen_lines(TW_F16, out, panel, lines);
}

static void widen_bf16(float *out, const void *panel, int64_t lines) {
    widen_lines(TW_BF16, out, panel, lines);
}

/* Packs up to a vector's `bytes` from `offset` of VEC_LANES columns, as one vector of each line.
 * A line holds a word of each column, so packing is a transposition of words. */
TW_INLINE void pack_square(char *panel, const char *const *columns, tw_dtype dtype, int64_t vector,
                           int64_t offset, int64_t bytes) {
    vec square[VEC_LANES];
    UNROLLED
    for (int i = 0; i < VEC_LANES; i++) {
        const char *data = columns[vector * VEC_LANES + i] + offset;
        square[i] = bytes == VEC_BYTES ? vec_load(data) : vec_load_bytes(data, bytes);
    }
    vec_transpose(square);
    UNROLLED
    for (int64_t i = 0; i < VEC_LANES; i++) {
        if (i * 4 >= bytes) break;
        char *line = panel + (offset / 4 + i) * TW_CACHE_LINE;
        if (dtype == TW_F16) {
            char *first = line + vector * (VEC_BYTES / 2);
            vec_store_halves(first, vec_truncate((vec_words)square[i] & 0xffff));
            vec_store_halves(first + TW_CACHE_LINE / 2, vec_truncate((vec_words)square[i] >> 16));
        } else {
            vec_store(line + vector * VEC_BYTES, square[i]);
        }
    }
}

static void pack(void *panel, const char *const *columns, tw_dtype dtype, int64_t depth) {
    int64_t bytes = depth * tw_float_size(dtype), rest = bytes % VEC_BYTES;
    for (int64_t offset = 0; offset < bytes - rest; offset += VEC_BYTES) {
        for (int vector = 0; vector < LINE_VECTORS; vector++)
            pack_square(panel, columns, dtype, vector, offset, VEC_BYTES);
    }
    for (int vector = 0; vector < LINE_VECTORS && rest > 0; vector++)
        pack_square(panel, columns, dtype, vector, bytes - rest, rest);
}

static void prefetch_out(const tw_epilogue *to, tw_tile_panels panels) {
    const int in_a_line = panels.spacing == 1 && to->out.dtype != TW_F32 ? 2 : 1;
    for (int i = 0; i < panels.count; i += in_a_line) {
        const int64_t column = tw_panel_at(panels, i) * TW_PANEL_COLUMNS;
        for (int64_t row = 0; row < to->rows; row++)
            __builtin_prefetch(tw_span_at(to->out, row * to->stride + column).data, 1);
    }
}

TW_INLINE void store_as(tw_dtype dtype, tw_epilogue to, tw_tile_panels panels, const float *sums) {
    for (int64_t v = 0; v < (int64_t)panels.count * LINE_VECTORS; v++, sums += VEC_LANES) {
        const int64_t column =
            tw_panel_at(panels, v / LINE_VECTORS) * TW_PANEL_COLUMNS + v % LINE_VECTORS * VEC_LANES;
        if (column >= to.columns) break;
        /* Adding -0 changes no value. */
        const vec addend = to.bias
                               ? span_load((tw_span){(void *)to.bias, dtype}, column, to.columns)
                               : vec_splat(-0.0F);
        for (int64_t row = 0; row < to.rows; row++)
            span_store(tw_span_at((tw_span){to.out.data, dtype}, row * to.stride), column,
                       to.columns, vec_load(sums + row * TW_SUMS_WIDTH) + addend);
    }
}

/* The usual tile of a prompt, in whole vectors of bf16. */
static void store_whole_bf16(uint16_t *out, int64_t stride, int64_t rows, const float *sums) {
    for (; rows > 0; rows--, out += stride, sums += TW_SUMS_WIDTH) {
        UNROLLED
        for (int64_t column = 0; column < TW_SUMS_WIDTH; column += 2L * VEC_LANES)
            vec_store(out + column,
                      vec_to_bf16(vec_load(sums + column), vec_load(sums + column + VEC_LANES)));
    }
}

static void store(const tw_epilogue *to, tw_tile_panels panels, const float *sums) {
    const int64_t column = panels.first * TW_PANEL_COLUMNS;
    if (to->out.dtype == TW_BF16 && !to->bias && panels.spacing == 1 &&
        panels.count == TILE_PANELS && column + TW_SUMS_WIDTH <= to->columns)
        store_whole_bf16((uint16_t *)to->out.data + column, to->stride, to->rows, sums);
    else
        WITH_DTYPE(to->out.dtype, store_as, *to, panels, sums);
}

static bool reads_one_run(int64_t rows) {
    return takes_one_run(rows);
}

const tw_micro_kernel VEC_EXPORT(f16) = {TILE_SHAPE, multiply_f16, TW_F32, .widen = widen_f16};
const tw_micro_kernel VEC_EXPORT(bf16) = {TILE_SHAPE,    multiply_bf16,
                                          TW_F32,        widen_bf16,
                                          COMPACT_SHAPE, .multiply_compact = multiply_compact};
const tw_micro_kernel VEC_EXPORT(f32) = {TILE_SHAPE, multiply_f32, .left_dtype = TW_F32};
const tw_gemm_kernels VEC_EXPORT(gemm) = {pack, prefetch_out, store, reads_one_run};
