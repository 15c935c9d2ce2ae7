/* Coarse attention for few queries on a cache of bf16, with AVX512-BF16. The cache is read where it
 * lies, and rearranged in registers, with the bits that packed panels would give. */
#include "kernels/isa/avx512/key_tile.h"

enum { LINE_ELEMENTS = VEC_BYTES / sizeof(uint16_t), WORD = sizeof(float), PASS_LINES = 2 };

TW_INLINE vec add_products(vec sums, vec words, const char *word) {
    float left;
    memcpy(&left, word, sizeof left);
    return _mm512_dpbf16_ps(sums, (__m512bh)words, (__m512bh)vec_splat(left));
}

/* What is read next goes to the first cache, and what follows that to the second. */
TW_INLINE void prefetch_line(uintptr_t soon, uintptr_t ahead, int64_t offset) {
    tw_prefetch_nearest(soon + (uintptr_t)offset);
    tw_prefetch(ahead + (uintptr_t)offset);
}

/* The last key stands in for those that the block lacks. */
TW_INLINE void score_panel(int rows, const tw_key_tile *tile, int64_t first_key) {
    const int64_t bytes = tile->depth * 2, stride = tile->stride * 2;
    const char *const first = (const char *)tile->keys + first_key * stride;
    const int64_t present = tile->count - first_key;
    vec sums[TW_CACHE_TILE_ROWS] = {0};
    for (int64_t at = 0; at < bytes; at += VEC_BYTES) {
        vec square[VEC_LANES];
        const char *line = first + at;
        UNROLLED
        for (int64_t key = 0; key < VEC_LANES; key++, line += key < present ? stride : 0) {
            __asm__("" : "+r"(line)); /* or each key's address would be kept, and spilled */
            square[key] = vec_load(line);
        }
        vec_transpose(square);
        UNROLLED
        for (int64_t word = 0; word < VEC_LANES; word++) {
            prefetch_line(tile->soon, tile->ahead,
                          first_key * bytes + at * VEC_LANES + word * VEC_BYTES);
            UNROLLED
            for (int64_t row = 0; row < rows; row++)
                sums[row] =
                    add_products(sums[row], square[word],
                                 tile->queries + row * tile->query_stride + at + word * WORD);
        }
    }
    UNROLLED
    for (int64_t row = 0; row < rows; row++)
        vec_store(tile->scores + row * TW_KEY_BLOCK + first_key, sums[row]);
}

/* A value that is not seen counts as zeros, and is not read. */
TW_INLINE __m512i load_value(const tw_cache_tile *tile, int64_t key, int64_t column) {
    const uint16_t *value = (const uint16_t *)tile->values.data + key * tile->stride + column;
    return tile->seen >> key & 1 ? _mm512_loadu_si512(value) : _mm512_setzero_si512();
}

/* Interleaving leaves every other four columns in each of two vectors. */
TW_INLINE void add_in_order(float *out, vec low, vec high) {
    const vec_ints first = {0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23};
    UNROLLED
    for (int half = 0; half < 2; half++, out += VEC_LANES)
        vec_store(out,
                  _mm512_permutex2var_ps(low, (__m512i)(first + 8 * half), high) + vec_load(out));
}

/* Takes `count` cache lines of each value, from `column` on. */
TW_INLINE void add_columns(int rows, int count, const tw_cache_tile *tile, int64_t column) {
    vec sums[TW_CACHE_TILE_ROWS][2 * PASS_LINES] = {0};
    int64_t offset = column * 2 * TW_KEY_BLOCK;
    for (int64_t line = 0, lines = tw_paired_lines(tw_seen_end(tile->seen)); line < lines; line++) {
        const int64_t key = line + (line & -TW_PAIR_DISTANCE);
        vec words[2 * PASS_LINES];
        UNROLLED
        for (int64_t i = 0; i < count; i++, offset += 2L * VEC_BYTES) {
            const __m512i first = load_value(tile, key, column + i * LINE_ELEMENTS);
            const __m512i second =
                load_value(tile, key + TW_PAIR_DISTANCE, column + i * LINE_ELEMENTS);
            words[2 * i] = (vec)_mm512_unpacklo_epi16(first, second);
            words[2 * i + 1] = (vec)_mm512_unpackhi_epi16(first, second);
            prefetch_line(tile->soon, tile->ahead, offset);
            prefetch_line(tile->soon, tile->ahead, offset + VEC_BYTES);
        }
        UNROLLED
        for (int64_t row = 0; row < rows; row++) {
            const char *weights = (const char *)(tile->weights + row * TW_KEY_BLOCK + line);
            UNROLLED
            for (int v = 0; v < 2 * count; v++)
                sums[row][v] = add_products(sums[row][v], words[v], weights);
        }
    }
    UNROLLED
    for (int64_t row = 0; row < rows; row++) {
        UNROLLED
        for (int64_t i = 0; i < count; i++)
            add_in_order(tile->outputs + row * tile->outputs_stride + column + i * LINE_ELEMENTS,
                         sums[row][2 * i], sums[row][2 * i + 1]);
    }
}

TW_INLINE void add_rows(int rows, const tw_cache_tile *tile) {
    const int64_t pass = (int64_t)PASS_LINES * LINE_ELEMENTS;
    int64_t column = 0;
    for (; column + pass <= tile->width; column += pass)
        add_columns(rows, PASS_LINES, tile, column);
    if (column < tile->width) add_columns(rows, 1, tile, column);
}

static void add_values(const tw_cache_tile *shared) {
    const tw_cache_tile tile = *shared;
    WITH_ROWS(tile.rows, add_rows, &tile)
}

const tw_direct_attention tw_avx512_paired_attention = {.score = score, .add_values = add_values};
