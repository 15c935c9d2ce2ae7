/* Coarse attention on pages of i8, with AVX512-VNNI.
 *
 * Widening the cache to floats takes longer than reading it. So the other operand, a query or its
 * weights for one page, is rounded to 16 bits of its peak instead, and each of those two *digits*
 * is multiplied as bytes. The cache is read where it lies, and rearranged in registers. */
#include "kernels/isa/avx512/key_tile.h"
#include "kernels/isa/vector/dot_sums.h"

enum { HIGH, LOW, DIGITS };
enum { LINE_WORDS = 4 }; /* vectors of words for a line of bytes */
enum { PASS_ROWS = 3 };  /* whose sums for a line of values fit the registers */

/* As bits, so that a NaN is the greatest. */
TW_INLINE vec_ints raise_peak(vec_ints peak, vec values) {
    return vec_max_ints(peak, (vec_ints)vec_abs(values));
}

TW_INLINE float fold_peak(vec_ints peaks) {
    const float peak = tw_float_from_bits((uint32_t)vec_fold_max_ints(peaks));
    return peak == 0 ? 1 : peak;
}

TW_INLINE vec join_digits(const vec_words high, const vec_words low) {
    return vec_fma(vec_from_ints((vec_ints)high), vec_splat(256), vec_from_ints((vec_ints)low));
}

/* A processor may drop prefetches that come faster than memory answers, so each line gets two. */
TW_INLINE void prefetch_line(uintptr_t soon, uintptr_t ahead, int64_t offset) {
    tw_prefetch_nearest(soon + (uintptr_t)offset);
    prefetch_weights(1, ahead + (uintptr_t)offset); /* a page is read once, as they are */
}

/* Keys. The instruction wants them unsigned, so each sum starts from what cancels their bias. */

/* It follows a staged query's two rows of signed digits. */
typedef struct query_terms {
    int32_t starts[DIGITS];
    float step;
} query_terms;

static void stage_query(char *staged, tw_span query, int64_t depth) {
    const float greatest = 127 * 256 + 127;
    vec_ints peaks = {0};
    for (int64_t k = 0; k < depth; k += VEC_LANES)
        peaks = raise_peak(peaks, span_load(query, k, depth));
    const float peak = fold_peak(peaks);
    vec_words sums[DIGITS] = {0};
    for (int64_t k = 0; k < depth; k += VEC_LANES) {
        const vec_ints whole = vec_round_to_ints(span_load(query, k, depth) / peak * greatest);
        const vec_ints high = (whole + 128) >> 8;
        const vec_words digits[] = {(vec_words)high, (vec_words)whole - ((vec_words)high << 8)};
        UNROLLED
        for (int64_t digit = 0; digit < DIGITS; digit++) {
            const vec bytes = vec_gather_bytes(digits[digit], 1);
            memcpy(staged + digit * depth + k, &bytes, VEC_LANES);
            sums[digit] += digits[digit];
        }
    }
    *(query_terms *)(staged + DIGITS * depth) =
        (query_terms){{(int32_t)(vec_fold_words(sums[HIGH]) * -128U),
                       (int32_t)(vec_fold_words(sums[LOW]) * -128U)},
                      peak / greatest};
}

/* With the broadcast in the instruction, which compilers leave apart. */
TW_INLINE vec_words add_word_products(vec_words sums, vec_words bytes, const char *word) {
    __asm__("vpdpbusd %2%{1to16%}, %1, %0"
            : "+v"(sums)
            : "v"(bytes), "m"(*(const char (*)[4])word));
    return sums;
}

/* Few rows keep two sums for each digit, since a product must wait for the last to its sum. */
TW_INLINE void score_panel(int rows, const tw_key_tile *tile, int64_t first_key) {
    const int64_t depth = tile->depth, ways = rows <= PASS_ROWS ? 2 : 1;
    vec_words dots[TW_CACHE_TILE_ROWS][DIGITS][2] = {0};
    const query_terms *terms[TW_CACHE_TILE_ROWS];
    UNROLLED
    for (int64_t row = 0; row < rows; row++) {
        terms[row] =
            (const query_terms *)(tile->queries + row * tile->query_stride + DIGITS * depth);
        dots[row][HIGH][0] = splat_word(&terms[row]->starts[HIGH]);
        dots[row][LOW][0] = splat_word(&terms[row]->starts[LOW]);
    }
    for (int64_t k = 0; k < depth; k += VEC_BYTES) {
        vec square[VEC_LANES];
        const int8_t *line = (const int8_t *)tile->keys + first_key * tile->stride + k;
        UNROLLED
        for (int64_t key = 0; key < VEC_LANES; key++, line += tile->stride) {
            __asm__("" : "+r"(line)); /* or each key's address would be kept, and spilled */
            square[key] = (vec)(vec_load_words(line) ^ 0x80808080);
        }
        vec_transpose(square);
        UNROLLED
        for (int64_t word = 0; word < VEC_LANES; word++) {
            prefetch_line(tile->soon, tile->ahead,
                          first_key * depth + k * VEC_LANES + word * VEC_BYTES);
            UNROLLED
            for (int64_t i = 0; i < (int64_t)rows * DIGITS; i++) {
                const char *digits =
                    tile->queries + i / DIGITS * tile->query_stride + i % DIGITS * depth;
                vec_words *own = &dots[i / DIGITS][i % DIGITS][word % ways];
                *own = add_word_products(*own, (vec_words)square[word], digits + k + 4 * word);
            }
        }
    }
    UNROLLED
    for (int64_t row = 0; row < rows; row++) {
        const vec joined = join_digits(dots[row][HIGH][0] + dots[row][HIGH][1],
                                       dots[row][LOW][0] + dots[row][LOW][1]);
        vec_store(tile->scores + row * TW_KEY_BLOCK + first_key, joined * terms[row]->step);
    }
}

/* Values. Here the weights are the unsigned side. */

typedef struct rounded_weights {
    _Alignas(TW_CACHE_LINE) uint8_t digits[DIGITS][TW_KEY_BLOCK];
    float step;
} rounded_weights;

TW_INLINE void round_weights(rounded_weights *out, const float *weights) {
    const float greatest = UINT16_MAX;
    vec_ints peaks = {0};
    UNROLLED
    for (int64_t key = 0; key < TW_KEY_BLOCK; key += VEC_LANES)
        peaks = raise_peak(peaks, vec_load(weights + key));
    /* With a smaller peak, the factor would overflow. */
    const float found = fold_peak(peaks), peak = found < 0x1p-110F ? 0x1p-110F : found;
    vec_ints digits[DIGITS][LINE_WORDS];
    UNROLLED
    for (int64_t v = 0; v < LINE_WORDS; v++) {
        const vec_ints whole =
            vec_round_to_ints(vec_load(weights + v * VEC_LANES) * (greatest / peak));
        digits[HIGH][v] = (whole >> 8) - 128;
        digits[LOW][v] = (whole & 0xff) - 128;
    }
    UNROLLED
    for (int digit = 0; digit < DIGITS; digit++)
        vec_store(out->digits[digit],
                  (vec)((vec_words)vec_saturate_bytes(digits[digit]) ^ 0x80808080));
    out->step = peak / greatest;
}

/* A line of each of four values becomes a word for each column. Vector i has the columns from 4 i
 * on, of every 16. */
TW_INLINE void interleave(vec_words *words, const int8_t *values, int64_t stride) {
    UNROLLED
    for (int64_t half = 0; half < 2; half++) {
        const __m512i first = (__m512i)vec_zip_bytes(vec_load_words(values),
                                                     vec_load_words(values + stride), (int)half);
        const __m512i second = (__m512i)vec_zip_bytes(
            vec_load_words(values + 2 * stride), vec_load_words(values + 3 * stride), (int)half);
        words[2 * half] = (vec_words)_mm512_unpacklo_epi16(first, second);
        words[2 * half + 1] = (vec_words)_mm512_unpackhi_epi16(first, second);
    }
}

TW_INLINE void add_line(int rows, const tw_cache_tile *tile, const rounded_weights *weights,
                        float *outputs, int64_t column) {
    vec_words dots[PASS_ROWS][DIGITS][LINE_WORDS] = {0};
    const int8_t *values = (const int8_t *)tile->values.data + column;
    for (int64_t key = 0, end = tw_seen_end(tile->seen); key < end; key += 4) {
        vec_words words[LINE_WORDS];
        interleave(words, values + key * tile->stride, tile->stride);
        UNROLLED
        for (int64_t i = 0; i < 4; i++)
            prefetch_line(tile->soon, tile->ahead, column * TW_KEY_BLOCK + (key + i) * VEC_BYTES);
        UNROLLED
        for (int i = 0; i < rows * DIGITS; i++) {
            const vec_words digits = splat_word(weights[i / DIGITS].digits[i % DIGITS] + key);
            vec_words *own = dots[i / DIGITS][i % DIGITS];
            UNROLLED
            for (int v = 0; v < LINE_WORDS; v++)
                own[v] = vec_dot_bytes_into(own[v], digits, words[v]);
        }
    }
    UNROLLED
    for (int64_t row = 0; row < rows; row++) {
        vec sums[LINE_WORDS];
        UNROLLED
        for (int v = 0; v < LINE_WORDS; v++)
            sums[v] = join_digits(dots[row][HIGH][v], dots[row][LOW][v]);
        vec_exchange(&sums[0], &sums[1], 4);
        vec_exchange(&sums[2], &sums[3], 4);
        vec_exchange(&sums[0], &sums[2], 8);
        vec_exchange(&sums[1], &sums[3], 8);
        float *out = outputs + row * tile->outputs_stride + column;
        UNROLLED
        for (int64_t v = 0; v < LINE_WORDS; v++, out += VEC_LANES)
            vec_store(out, vec_fma(sums[v], vec_splat(weights[row].step), vec_load(out)));
    }
}

TW_INLINE void add_rows(int rows, const tw_cache_tile *tile, int64_t first_row) {
    rounded_weights weights[PASS_ROWS];
    UNROLLED
    for (int64_t row = 0; row < rows; row++)
        round_weights(&weights[row], tile->weights + (first_row + row) * TW_KEY_BLOCK);
    for (int64_t column = 0; column < tile->width; column += VEC_BYTES)
        add_line(rows, tile, weights, tile->outputs + first_row * tile->outputs_stride, column);
}

static void add_values(const tw_cache_tile *shared) {
    const tw_cache_tile tile = *shared;
    for (int64_t row = 0; row < tile.rows; row += PASS_ROWS) {
        switch (tile.rows - row) {
        case 1: add_rows(1, &tile, row); break;
        case 2: add_rows(2, &tile, row); break;
        default: add_rows(PASS_ROWS, &tile, row); break;
        }
    }
}

const tw_direct_attention tw_avx512_byte_attention = {stage_query, score, add_values};
