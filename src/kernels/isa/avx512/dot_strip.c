/* Strips of bytes with AVX512-VNNI. A tile of two panels has room in the registers for its fp32
 * sums beside its dots, so they stay there from the first segment until they are stored as results.
 */
#include "kernels/isa/avx512/strip.h"
#include "kernels/isa/vector/dot_sums.h"

enum { PANELS = TW_STRIP_PANELS, UNROLLED_LINES = TW_STRIP_DEPTH_UNIT / 4 };

/* Where a strip has got to. */
typedef struct cursor {
    const char *left;
    tw_span out;
    uintptr_t hints[2];
} cursor;

typedef vec tile_sums[TILE_ROWS][PANELS];

TW_INLINE void follow_strip_hints(const tw_hint *hints, cursor *at) {
    tw_prefetch(at->hints[0]);
    at->hints[0] += (uintptr_t)hints[0].step * UNROLLED_LINES;
    UNROLLED
    for (int half = 0; half < 2; half++) {
        tw_prefetch_nearest(at->hints[1]);
        at->hints[1] += (uintptr_t)hints[1].step * (UNROLLED_LINES / 2);
    }
}

TW_INLINE void multiply_line(int rows, tile_dots dots, const tw_dot_tile *tile, const char *left,
                             const char *codes) {
    const vec_words right[PANELS] = {vec_load_words(codes),
                                     vec_load_words(codes + tile->right.stride)};
    UNROLLED
    for (int row = 0; row < rows; row++) {
        const vec_words word = splat_word(left + row * tile->left_stride);
        UNROLLED
        for (int panel = 0; panel < PANELS; panel++)
            dots[row][panel] = vec_dot_bytes_into(dots[row][panel], right[panel], word);
    }
}

TW_INLINE void add_segment(tw_scaling_order order, int rows, tile_sums sums,
                           const tw_dot_tile *tile, cursor *at, int64_t first, const char *segment,
                           const float *scales) {
    tile_dots dots;
    UNROLLED
    for (int row = 0; row < rows; row++)
        dots[row][0] = dots[row][1] =
            splat_word(segment + row * tile->left_stride + offsetof(tw_segment, start));
    const char *left = at->left + first, *const end = left + tile->segment_depth;
    const char *codes = tile->right.codes + first * TW_PANEL_COLUMNS;
    do {
        follow_strip_hints(tile->hints, at);
        UNROLLED
        for (int line = 0; line < UNROLLED_LINES; line++, left += 4, codes += TW_CACHE_LINE)
            multiply_line(rows, dots, tile, left, codes);
    } while (left != end);
    UNROLLED
    for (int row = 0; row < rows; row++) {
        const vec scale =
            vec_splat(((const tw_segment *)(segment + row * tile->left_stride))->scale);
        UNROLLED
        for (int64_t panel = 0; panel < PANELS; panel++)
            sums[row][panel] = with_scaled_dots(order, sums[row][panel], dots[row][panel], scale,
                                                vec_load(scales + panel * VEC_LANES));
    }
}

TW_INLINE void multiply_tile(tw_scaling_order order, int rows, const tw_dot_tile *tile,
                             const tw_epilogue *to, cursor *at) {
    tile_sums sums = {0};
    const char *segment = at->left + tile->segments_at;
    const float *scales = tile->scales;
    int64_t group_left = tile->segments_per_group;
    for (int64_t k = 0; k != tile->depth; k += tile->segment_depth, segment += sizeof(tw_segment)) {
        add_segment(order, rows, sums, tile, at, k, segment, scales);
        if (--group_left == 0) {
            group_left = tile->segments_per_group;
            scales += TW_SUMS_WIDTH;
        }
    }
    UNROLLED
    for (int64_t i = 0; i < (int64_t)rows * PANELS; i++)
        if (order == TW_COLUMNS_LAST)
            sums[i / PANELS][i % PANELS] *= vec_load(tile->scales + i % PANELS * VEC_LANES);
    UNROLLED
    for (int row = 0; row < rows; row++, at->out = tw_span_at(at->out, to->stride))
        store_two_vectors(at->out, to->bias, sums[row][0], sums[row][1]);
    at->left += rows * tile->left_stride;
}

TW_INLINE void multiply_tiles(tw_scaling_order order, tw_dot_tile tile, tw_epilogue to) {
    cursor at = {tile.left, to.out, {tile.hints[0].address, tile.hints[1].address}};
    int64_t rows = to.rows;
    for (; takes_whole_tile(rows); rows -= TILE_ROWS)
        multiply_tile(order, TILE_ROWS, &tile, &to, &at);
    for (; rows > 0; rows -= TILE_ROWS - 1)
        multiply_tile(order, TILE_ROWS - 1, &tile, &to, &at);
}

static void multiply(const tw_dot_tile *tile, const tw_epilogue *to) {
    if (tile->order == TW_COLUMNS_LAST)
        multiply_tiles(TW_COLUMNS_LAST, *tile, *to);
    else
        multiply_tiles(TW_PRODUCT, *tile, *to);
}

const tw_strip_kernel tw_avx512_dot_strips = {multiply};
