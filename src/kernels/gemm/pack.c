/* Packs weights into panels, one after the other, in the layout that set.h describes. */
#include "kernels/gemm/pack.h"

#include "kernels/walk.h"

/* Columns whose elements are not adjacent are packed in blocks of this many panels by this many k,
 * so that the panels share the cache lines and pages of a transposed weight. */
enum { BLOCK_PANELS = 16, BLOCK_DEPTH = 64 };

static int64_t panel_bytes(tw_dtype dtype, int64_t depth) {
    return tw_panel_lines(dtype, depth) * TW_CACHE_LINE;
}

size_t tw_packed_size(const tw_machine *machine, tw_dtype dtype, int64_t n, int64_t k) {
    (void)machine;
    return (size_t)(tw_ceil_div(n, TW_PANEL_COLUMNS) * panel_bytes(dtype, k));
}

tw_weight_source tw_weight_source_of(const tw_tensor *pieces, int count) {
    tw_weight_source weight = {.pieces = pieces};
    for (int i = 0; i < count; i++)
        weight.columns += pieces[i].shape[0];
    if (weight.columns == 0) return weight;
    weight.dtype = pieces[0].dtype;
    weight.depth = pieces[0].shape[1];
    weight.panels = tw_ceil_div(weight.columns, TW_PANEL_COLUMNS);
    return weight;
}

void tw_locate_panel(const tw_weight_source *weight, int64_t panel, tw_panel_source *source) {
    int64_t size = tw_float_size(weight->dtype), piece_start = 0;
    const tw_tensor *piece = weight->pieces;
    source->adjacent = true;
    for (int i = 0; i < TW_PANEL_COLUMNS; i++) {
        int64_t column = tw_min(panel * TW_PANEL_COLUMNS + i, weight->columns - 1);
        for (; column >= piece_start + piece->shape[0]; piece++)
            piece_start += piece->shape[0];
        source->columns[i] =
            (char *)piece->data + (column - piece_start) * piece->strides[0] * size;
        source->steps[i] = piece->strides[1] * size;
        if (piece->strides[1] != 1 && weight->depth > 1) source->adjacent = false;
    }
}

TW_INLINE void pack_strided(tw_dtype dtype, char *restrict lines, const tw_panel_source *source,
                            tw_interval depths) {
    int64_t size = tw_float_size(dtype), count = tw_length(depths);
    for (int64_t k = 0; k < tw_round_up(count, tw_line_depth(dtype)); k++) {
        for (int i = 0; i < TW_PANEL_COLUMNS; i++) {
            char *out = lines + tw_panel_index(dtype, k, i) * size;
            if (k < count)
                memcpy(out, source->columns[i] + (depths.begin + k) * source->steps[i],
                       (size_t)size);
            else
                memset(out, 0, (size_t)size);
        }
    }
}

void tw_pack_lines(const tw_kernel_set *set, char *lines, tw_dtype dtype,
                   const tw_panel_source *source, tw_interval depths) {
    if (source->adjacent) {
        const char *columns[TW_PANEL_COLUMNS];
        for (int i = 0; i < TW_PANEL_COLUMNS; i++)
            columns[i] = source->columns[i] + depths.begin * source->steps[i];
        set->gemm->pack(lines, columns, dtype, tw_length(depths));
        return;
    }
    WITH_DTYPE(dtype, pack_strided, lines, source, depths);
}

typedef struct pack_job {
    const tw_kernel_set *set;
    char *packed;
    tw_weight_source weight;
} pack_job;

static void pack_block(const pack_job *job, int64_t first_panel, int64_t count) {
    const tw_dtype dtype = job->weight.dtype;
    const int64_t depth = job->weight.depth, stride = panel_bytes(dtype, depth);
    tw_panel_source sources[BLOCK_PANELS];
    int64_t step = depth;
    for (int64_t i = 0; i < count; i++) {
        tw_locate_panel(&job->weight, first_panel + i, &sources[i]);
        if (!sources[i].adjacent) step = BLOCK_DEPTH;
    }
    for (int64_t k = 0; k < depth; k += step) {
        for (int64_t i = 0; i < count; i++)
            tw_pack_lines(job->set,
                          job->packed + (first_panel + i) * stride + panel_bytes(dtype, k), dtype,
                          &sources[i], (tw_interval){k, tw_min(k + step, depth)});
    }
}

static void pack_task(void *argument, tw_interval panels) {
    const pack_job *job = argument;
    for (int64_t panel = panels.begin; panel < panels.end; panel += BLOCK_PANELS)
        pack_block(job, panel, tw_min(BLOCK_PANELS, panels.end - panel));
}

void tw_pack_weight(const tw_machine *machine, void *packed, const tw_tensor *pieces, int count) {
    pack_job job = {
        .set = machine->set, .packed = packed, .weight = tw_weight_source_of(pieces, count)};
    const tw_weight_source *weight = &job.weight;
    if (weight->depth == 0) return;
    tw_parallel_for(machine, weight->panels, weight->columns * weight->depth, pack_task, &job);
}

void tw_pack_left_row(const tw_kernel_set *set, void *out, tw_span in, int64_t count) {
    tw_span left = {out, tw_micro_kernel_for(set, in.dtype)->left_dtype};
    size_t size = (size_t)tw_float_size(left.dtype);
    if (count == 0) return;
    if (left.dtype == in.dtype)
        memcpy(out, in.data, (size_t)count * size);
    else
        set->rows->convert(left, in, count);
    if (count % tw_line_depth(in.dtype) != 0) memset((char *)out + (size_t)count * size, 0, size);
}
