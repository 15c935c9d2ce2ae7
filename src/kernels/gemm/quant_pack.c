/* Packs quantised weights into the lines that set_quantised.h describes, a word at a time. */
#include <stdatomic.h>

#include "kernels/elements.h"
#include "kernels/gemm/pack.h"
#include "kernels/walk.h"

/* Panels are packed in blocks, so that they share the cache lines and pages of a transposed weight.
 */
enum { BLOCK_PANELS = 16, BLOCK_LINES = 16, WORD_BYTES = 4, PACK_WORK = 4 };

static tw_encoding packed_encoding(const tw_gemm_operand *x, const tw_gemm_operand *weight) {
    const tw_encoding given = tw_encoding_of(weight->format, weight->values->dtype);
    return given == TW_ENCODING_INT8 && x->format ? TW_ENCODING_BIASED_INT8 : given;
}

static tw_group_table table_of(tw_dtype dtype, int64_t groups) {
    int64_t group_stride = TW_PANEL_COLUMNS * (int64_t)tw_dtype_size(dtype);
    return (tw_group_table){NULL, dtype, groups, groups * group_stride, group_stride, 0};
}

tw_quant_layout tw_quant_layout_of(const tw_gemm_operand *x, const tw_gemm_operand *weight) {
    tw_quant_layout layout = {.columns = weight->values->shape[0],
                              .shape.encoding = packed_encoding(x, weight),
                              .shape.levels = weight->format->levels,
                              .has_offsets = weight->offset != NULL};
    tw_quant_panels *shape = &layout.shape;
    layout.depth = tw_codes_in_bytes(weight->format, weight->values->shape[1]);
    layout.panels = tw_ceil_div(layout.columns, TW_PANEL_COLUMNS);
    shape->lines = tw_ceil_div(layout.depth, tw_quant_line_depth(shape->encoding));
    if (shape->encoding == TW_ENCODING_SPLIT) shape->high_bits = weight->format->bits - 4;
    shape->stride =
        (shape->lines + tw_ceil_div(shape->lines * shape->high_bits, 4)) * TW_CACHE_LINE;
    shape->group_size = tw_group_size(weight, layout.depth);
    layout.groups = tw_ceil_div(layout.depth, shape->group_size);
    shape->scales = table_of(weight->scale->dtype, layout.groups);
    if (weight->offset) {
        /* bf16 holds every whole number within -256..256. */
        tw_dtype dtype = weight->offset->dtype;
        shape->offsets = table_of(tw_dtype_is_float(dtype) ? dtype : TW_BF16, layout.groups);
    }
    tw_reserve(&layout.bytes, layout.panels * shape->stride);
    layout.scales_at = tw_reserve(&layout.bytes, layout.panels * shape->scales.panel_stride);
    layout.offsets_at = tw_reserve(&layout.bytes, layout.panels * shape->offsets.panel_stride);
    layout.headroom_at =
        tw_reserve(&layout.bytes, shape->encoding == TW_ENCODING_BIASED_INT8 && layout.bytes > 0);
    return layout;
}

static void place_table(tw_group_table *table, const tw_group_table *shape, const char *data,
                        const tw_tile_panels *panels) {
    table->data = data + panels->first * shape->panel_stride;
    table->ahead = tw_max(panels->advance * shape->panel_stride, 2L * TW_CACHE_LINE);
    table->panel_stride = shape->panel_stride * panels->spacing;
}

void tw_place_quant_panels(tw_quant_panels *placed, const tw_quant_layout *layout,
                           const void *packed, const tw_tile_panels *panels) {
    const tw_quant_panels *shape = &layout->shape;
    const char *base = packed;
    placed->count = panels->count;
    placed->codes = base + panels->first * shape->stride;
    placed->ahead = panels->advance * shape->stride;
    placed->stride = shape->stride * panels->spacing;
    place_table(&placed->scales, &shape->scales, base + layout->scales_at, panels);
    if (layout->has_offsets)
        place_table(&placed->offsets, &shape->offsets, base + layout->offsets_at, panels);
}

tw_quant_panels tw_quant_panels_at(const tw_quant_layout *layout, const void *packed,
                                   tw_tile_panels panels) {
    tw_quant_panels result = layout->shape;
    tw_place_quant_panels(&result, layout, packed, &panels);
    return result;
}

size_t tw_quant_packed_size(const tw_machine *machine, const tw_gemm_operand *x,
                            const tw_gemm_operand *weight) {
    (void)machine;
    return (size_t)tw_quant_layout_of(x, weight).bytes;
}

bool tw_may_have_headroom(const tw_quant_layout *layout, const void *packed) {
    return layout->shape.encoding != TW_ENCODING_BIASED_INT8 || !packed ||
           (layout->bytes > 0 && ((const char *)packed)[layout->headroom_at]);
}

typedef struct pack_job {
    const tw_gemm_operand *weight;
    void *packed;
    tw_quant_layout layout;
    atomic_bool *has_headroom; /* as far as the panels have been looked at */
} pack_job;

static tw_quant_panels panel_at(const pack_job *job, int64_t panel) {
    return tw_quant_panels_at(&job->layout, job->packed, (tw_tile_panels){panel, 1, 1, 1});
}

/* The last column also fills the rest of the last panel. */
static const char *column_of(const pack_job *job, const tw_tensor *tensor, int64_t panel,
                             int64_t column) {
    return tw_position_address(tensor, 1,
                               tw_min(panel * TW_PANEL_COLUMNS + column, job->layout.columns - 1));
}

static void pack_table(const pack_job *job, const tw_group_table *table, const tw_tensor *source,
                       int64_t panel) {
    int64_t size = table->group_stride / TW_PANEL_COLUMNS;
    int64_t step = source->strides[1] * (int64_t)tw_dtype_size(source->dtype);
    for (int64_t column = 0; column < TW_PANEL_COLUMNS; column++) {
        const char *in = column_of(job, source, panel, column);
        char *out = (char *)table->data + column * size;
        if (source->dtype == table->dtype) {
            tw_move_elements(out, table->group_stride, in, step, size, job->layout.groups);
            continue;
        }
        for (int64_t group = 0; group < job->layout.groups; group++)
            tw_store_double(out + group * table->group_stride, table->dtype,
                            tw_load_double(in + group * step, source->dtype));
    }
}

/* Up to four bytes, the first lowest. */
TW_INLINE uint32_t load_word(const uint8_t *bytes, int64_t step, int64_t count) {
    uint32_t word = 0;
    for (int64_t i = 0; i < count; i++)
        word |= (uint32_t)bytes[i * step] << 8 * i;
    return word;
}

/* Exchanges the bits of `mask` with those `distance` above them. */
static uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
    uint32_t difference = (word ^ word >> distance) & mask;
    return word ^ difference ^ difference << distance;
}

/* From the order 0 1 2 3 4 5 6 7 to 0 4 1 5 2 6 3 7. */
static uint32_t interleave_nibbles(uint32_t word) {
    return swap_bits(swap_bits(word, 0x0000ff00, 8), 0x00f000f0, 4);
}

static void store_line(uint8_t *restrict line, tw_encoding encoding, bool high_nibble_first,
                       const uint32_t *words) {
    if (encoding != TW_ENCODING_BIASED_INT8 && !tw_is_nibble(encoding)) {
        for (int k = 0; k < WORD_BYTES; k++) {
            for (int column = 0; column < TW_PANEL_COLUMNS; column++)
                line[k * TW_PANEL_COLUMNS + column] = (uint8_t)(words[column] >> 8 * k);
        }
        return;
    }
    for (int column = 0; column < TW_PANEL_COLUMNS; column++) {
        uint32_t word = words[column];
        if (high_nibble_first) word = swap_bits(word, 0x0f0f0f0f, 4);
        word = tw_is_nibble(encoding) ? interleave_nibbles(word) : word ^ 0x80808080;
        for (int k = 0; k < WORD_BYTES; k++)
            line[column * WORD_BYTES + k] = (uint8_t)(word >> 8 * k);
    }
}

static void pack_lines(const pack_job *job, int64_t panel, const uint8_t *const *columns,
                       tw_interval lines) {
    const tw_tensor *values = job->weight->values;
    const tw_quant_panels *shape = &job->layout.shape;
    uint8_t *codes = (uint8_t *)job->packed + panel * shape->stride;
    int64_t step = values->strides[1];
    for (int64_t line = lines.begin; line < lines.end; line++) {
        int64_t first = line * WORD_BYTES, count = values->shape[1] - first;
        uint32_t words[TW_PANEL_COLUMNS];
        for (int column = 0; column < TW_PANEL_COLUMNS; column++) {
            const uint8_t *bytes = columns[column] + first * step;
            words[column] = count < WORD_BYTES ? load_word(bytes, step, count)
                            : step == 1        ? load_word(bytes, 1, WORD_BYTES)
                                               : load_word(bytes, step, WORD_BYTES);
        }
        store_line(codes + line * TW_CACHE_LINE, shape->encoding,
                   job->weight->format->high_nibble_first, words);
    }
}

static void pack_split_lines(const pack_job *job, int64_t panel, const uint8_t *const *columns,
                             tw_interval lines) {
    const tw_tensor *values = job->weight->values;
    const int bits = job->weight->format->bits, high_bits = bits - 4;
    uint8_t *codes = (uint8_t *)job->packed + panel * job->layout.shape.stride;
    const int64_t step = values->strides[1];
    for (int64_t line = lines.begin; line < lines.end; line++) {
        const tw_split_line place = tw_locate_split_line(high_bits, line);
        const int64_t first = line * bits, count = tw_min(values->shape[1] - first, bits);
        if (place.shift == 0) memset(codes + place.high_at, 0, TW_CACHE_LINE);
        for (int column = 0; column < TW_PANEL_COLUMNS; column++) {
            uint64_t eight = 0;
            for (int64_t i = 0; i < count; i++)
                eight |= (uint64_t)columns[column][(first + i) * step] << 8 * i;
            for (int k = 0; k < WORD_BYTES; k++) {
                const uint64_t mask = (1U << bits) - 1;
                const uint64_t low = eight >> k * bits & mask,
                               high = eight >> (k + 4) * bits & mask;
                const int byte = column * WORD_BYTES + k;
                codes[place.at + byte] = (uint8_t)((low & 15) | high << 4);
                codes[place.high_at + byte] |= (uint8_t)((low >> 4 | (high & 0xf0)) << place.shift);
            }
        }
    }
}

/* Every sum of the column is NaN either way, and decoding is spared a special case. */
static void move_nans_to_scales(const tw_quant_panels *panel) {
    enum { NAN_BITS = 0x7f };
    uint8_t *codes = (uint8_t *)panel->codes, has_nan = 0;
    for (int64_t i = 0; i < panel->stride; i++)
        has_nan |= (codes[i] & NAN_BITS) == NAN_BITS;
    for (int64_t i = 0; has_nan && i < panel->stride; i++) {
        if ((codes[i] & NAN_BITS) != NAN_BITS) continue;
        codes[i] = 0;
        int64_t group = i / TW_PANEL_COLUMNS / panel->group_size;
        tw_span scales = {(char *)tw_table_entry(&panel->scales, 0, group), panel->scales.dtype};
        tw_store_double(tw_span_at(scales, i % TW_PANEL_COLUMNS).data, scales.dtype, NAN);
    }
}

/* Of biased int8, in whole spans. */
static bool has_headroom(const tw_quant_panels *panel) {
    enum { SPAN_LINES = TW_SPAN / WORD_BYTES };
    const uint8_t *codes = (const uint8_t *)panel->codes;
    int32_t greatest = 0;
    for (int64_t line = 0; line < panel->lines; line += SPAN_LINES) {
        int32_t squares[TW_CACHE_LINE] = {0};
        for (int i = 0; i < SPAN_LINES; i++, codes += TW_CACHE_LINE) {
            for (int byte = 0; byte < TW_CACHE_LINE; byte++)
                squares[byte] += (int16_t)((codes[byte] - 128) * (codes[byte] - 128));
        }
        for (int byte = 0; byte < TW_CACHE_LINE; byte += 2) {
            const int32_t lane = squares[byte] + squares[byte + 1];
            greatest = lane > greatest ? lane : greatest;
        }
    }
    return greatest <= TW_WEIGHT_NORM_BOUND * TW_WEIGHT_NORM_BOUND;
}

static void pack_block(const pack_job *job, int64_t first_panel, int64_t count) {
    const tw_gemm_operand *weight = job->weight;
    const uint8_t *columns[BLOCK_PANELS][TW_PANEL_COLUMNS];
    for (int64_t i = 0; i < count; i++) {
        for (int column = 0; column < TW_PANEL_COLUMNS; column++)
            columns[i][column] =
                (const uint8_t *)column_of(job, weight->values, first_panel + i, column);
    }
    int64_t lines = job->layout.shape.lines;
    int64_t block_lines = weight->values->strides[1] == 1 ? lines : BLOCK_LINES;
    for (int64_t line = 0; line < lines; line += block_lines) {
        for (int64_t i = 0; i < count; i++)
            (job->layout.shape.high_bits ? pack_split_lines : pack_lines)(
                job, first_panel + i, columns[i],
                (tw_interval){line, tw_min(line + block_lines, lines)});
    }
    for (int64_t index = first_panel; index < first_panel + count; index++) {
        tw_quant_panels panel = panel_at(job, index);
        pack_table(job, &panel.scales, weight->scale, index);
        if (weight->offset) pack_table(job, &panel.offsets, weight->offset, index);
        if (panel.encoding == TW_ENCODING_E4M3) move_nans_to_scales(&panel);
        if (*job->has_headroom && !has_headroom(&panel)) *job->has_headroom = false;
    }
}

static void pack_task(void *argument, tw_interval panels) {
    const pack_job *job = argument;
    for (int64_t panel = panels.begin; panel < panels.end; panel += BLOCK_PANELS)
        pack_block(job, panel, tw_min(BLOCK_PANELS, panels.end - panel));
}

void tw_pack_quant(const tw_machine *machine, void *packed, const tw_gemm_operand *x,
                   const tw_gemm_operand *weight) {
    pack_job job = {.weight = weight, .packed = packed, .layout = tw_quant_layout_of(x, weight)};
    if (job.layout.bytes == 0) return;
    const bool is_biased = job.layout.shape.encoding == TW_ENCODING_BIASED_INT8;
    atomic_bool found =
        is_biased && job.layout.depth % TW_SPAN == 0 && tw_gains_by_headroom(machine->set);
    job.has_headroom = &found;
    tw_parallel_for(machine, job.layout.panels, job.layout.bytes * PACK_WORK, pack_task, &job);
    if (is_biased) ((char *)packed)[job.layout.headroom_at] = found ? 1 : 0;
}
