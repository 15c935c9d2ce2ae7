/* The AMX kernels' own source, on a software model of the tile instructions. The model follows the
 * pseudocode in Intel's manual, and aborts where the processor would fault. */
#include <float.h>
#include <stdlib.h>

#include "kernels/isa/amx/tiles.h"
#include "kernels/isa/vector/vector.h"

enum { WORDS = TMM_BYTES / 4 };

static struct {
    tile_config config;
    uint32_t words[TMM_REGISTERS][TMM_ROWS][WORDS];
} unit;

static void fault_unless(bool is_valid) {
    if (!is_valid) abort();
}

static void set_config(const tile_config *config) {
    fault_unless(config->palette == 1 && config->start_row == 0);
    for (int i = 0; i < 16; i++) {
        const int rows = config->rows[i], bytes = config->row_bytes[i];
        fault_unless(rows <= (i < TMM_REGISTERS ? TMM_ROWS : 0) && bytes <= TMM_BYTES &&
                     (rows == 0) == (bytes == 0));
    }
    unit.config = *config;
    memset(unit.words, 0, sizeof unit.words);
}

static void zero(int tmm) {
    fault_unless(unit.config.rows[tmm] > 0);
    memset(unit.words[tmm], 0, sizeof unit.words[tmm]);
}

static void load(int tmm, const char *data, int64_t stride) {
    zero(tmm);
    for (int row = 0; row < unit.config.rows[tmm]; row++)
        memcpy(unit.words[tmm][row], data + row * stride, unit.config.row_bytes[tmm]);
}

static void store(int tmm, char *data, int64_t stride) {
    fault_unless(unit.config.rows[tmm] > 0);
    for (int row = 0; row < unit.config.rows[tmm]; row++)
        memcpy(data + row * stride, unit.words[tmm][row], unit.config.row_bytes[tmm]);
}

static vec flushed(vec value) {
    return vec_select(vec_less(vec_abs(value), vec_splat(FLT_MIN)),
                      vec_with_sign(vec_zero(), value), value);
}

/* The even products and the odd ones are summed apart. Subnormal numbers are zero. */
static vec add_bf16(vec sums, const uint32_t *left, const uint32_t *right, int64_t steps) {
    vec even = vec_zero(), odd = vec_zero();
    for (int64_t k = 0; k < steps; k++) {
        const vec_words a = left[k] + (vec_words){0}, b = vec_load_words(right + k * WORDS);
        even = flushed(vec_fma(flushed((vec)(a << 16)), flushed((vec)(b << 16)), even));
        odd = flushed(vec_fma(flushed((vec)(a & 0xffff0000)), flushed((vec)(b & 0xffff0000)), odd));
    }
    return flushed(flushed(sums) + flushed(even + odd));
}

static vec add_bytes(vec sums, const uint32_t *left, const uint32_t *right, int64_t steps) {
    vec_words total = (vec_words)sums;
    for (int64_t k = 0; k < steps; k++)
        for (int shift = 0; shift < 32; shift += 8)
            total += (uint32_t)(int8_t)(left[k] >> shift) *
                     (vec_load_words(right + k * WORDS) >> shift & 0xff);
    return (vec)total;
}

static void dot(vec (*add)(vec, const uint32_t *, const uint32_t *, int64_t), int sums, int left,
                int right) {
    const tile_config *config = &unit.config;
    fault_unless(config->rows[sums] > 0 && config->rows[sums] == config->rows[left] &&
                 config->row_bytes[sums] == config->row_bytes[right] &&
                 config->row_bytes[left] == 4 * config->rows[right]);
    for (int row = 0; row < config->rows[sums]; row++) {
        for (int column = 0; column < WORDS; column += VEC_LANES) {
            uint32_t *own = &unit.words[sums][row][column];
            vec_store(own, add(vec_load(own), unit.words[left][row],
                               (const uint32_t *)unit.words[right] + column, config->rows[right]));
        }
    }
}

#undef tile_get_config
#undef tile_set_config
#undef tile_zero
#undef tile_load
#undef tile_store
#undef tile_dot_bf16
#undef tile_dot_bytes
#define tile_get_config(into) (*(into) = unit.config)
#define tile_set_config set_config
#define tile_zero zero
#define tile_load load
#define tile_store store
#define tile_dot_bf16(...) dot(add_bf16, __VA_ARGS__)
#define tile_dot_bytes(...) dot(add_bytes, __VA_ARGS__)
#define tw_avx2_amx_bf16 emulated_amx_bf16
#define tw_avx2_amx_bytes emulated_amx_bytes

/* NOLINTNEXTLINE(bugprone-suspicious-include): the very same source is what is under test */
#include "kernels/isa/amx/products.c"
