/* Packs weights into panels, one after the other, in the layout that set.h describes. */
#include "kernels/set.h"
#include "kernels/walk.h"

/* Columns whose elements are not adjacent are packed in blocks of this many panels by this many k,
 * so that the panels share the cache lines and pages of a transposed weight. */
enum { BLOCK_PANELS = 16, BLOCK_DEPTH = 64 };

typedef struct pack_job {
    const tw_product_kernels *kernels;
    char *packed;
    const tw_tensor *pieces;
    tw_dtype dtype;
    int64_t columns, depth, panels, panel_bytes, tasks;
} pack_job;

/* Where a panel's columns are. */
typedef struct panel_source {
    const char *columns[TW_PANEL_COLUMNS];
    int64_t steps[TW_PANEL_COLUMNS]; /* along K, in bytes */
    bool adjacent;                   /* whether every step is one element */
} panel_source;

static int64_t panel_bytes(tw_dtype dtype, int64_t depth) {
    return tw_panel_lines(dtype, depth) * TW_CACHE_LINE;
}

size_t tw_packed_size(const tw_machine *machine, tw_dtype dtype, int64_t n, int64_t k) {
    (void)machine;
    return (size_t)(tw_ceil_div(n, TW_PANEL_COLUMNS) * panel_bytes(dtype, k));
}

/* The last column also fills the rest of the last panel. */
static void locate_panel(const pack_job *job, int64_t panel, panel_source *source) {
    int64_t size = tw_float_size(job->dtype), piece_start = 0;
    const tw_tensor *piece = job->pieces;
    source->adjacent = true;
    for (int i = 0; i < TW_PANEL_COLUMNS; i++) {
        int64_t column = tw_min(panel * TW_PANEL_COLUMNS + i, job->columns - 1);
        for (; column >= piece_start + piece->shape[0]; piece++)
            piece_start += piece->shape[0];
        source->columns[i] =
            (char *)piece->data + (column - piece_start) * piece->strides[0] * size;
        source->steps[i] = piece->strides[1] * size;
        if (piece->strides[1] != 1 && job->depth > 1) source->adjacent = false;
    }
}

/* `depths` may end with the k that pads an odd K. */
TW_INLINE void pack_strided(tw_dtype dtype, char *restrict panel, const panel_source *source,
                            tw_interval depths, int64_t depth) {
    int64_t size = tw_float_size(dtype);
    for (int64_t k = depths.begin; k < depths.end; k++) {
        for (int i = 0; i < TW_PANEL_COLUMNS; i++) {
            char *out = panel + tw_panel_index(dtype, k, i) * size;
            if (k < depth)
                memcpy(out, source->columns[i] + k * source->steps[i], (size_t)size);
            else
                memset(out, 0, (size_t)size);
        }
    }
}

static void pack_block(const pack_job *job, int64_t first_panel, int64_t count) {
    char *packed = job->packed + first_panel * job->panel_bytes;
    panel_source sources[BLOCK_PANELS];
    bool adjacent = true;
    for (int64_t i = 0; i < count; i++) {
        locate_panel(job, first_panel + i, &sources[i]);
        adjacent = adjacent && sources[i].adjacent;
    }
    if (adjacent) {
        for (int64_t i = 0; i < count; i++)
            job->kernels->pack(packed + i * job->panel_bytes, sources[i].columns, job->dtype,
                               job->depth);
        return;
    }

    int64_t padded_depth = tw_round_up(job->depth, tw_line_depth(job->dtype));
    for (int64_t k = 0; k < padded_depth; k += BLOCK_DEPTH) {
        tw_interval depths = {k, tw_min(k + BLOCK_DEPTH, padded_depth)};
        for (int64_t i = 0; i < count; i++) {
            char *panel = packed + i * job->panel_bytes;
            switch (job->dtype) {
            case TW_F16: pack_strided(TW_F16, panel, &sources[i], depths, job->depth); break;
            case TW_BF16: pack_strided(TW_BF16, panel, &sources[i], depths, job->depth); break;
            default: pack_strided(TW_F32, panel, &sources[i], depths, job->depth); break;
            }
        }
    }
}

static void pack_task(void *argument, int64_t task, int thread) {
    (void)thread;
    const pack_job *job = argument;
    tw_interval panels = tw_share(job->panels, job->tasks, task);
    for (int64_t panel = panels.begin; panel < panels.end; panel += BLOCK_PANELS)
        pack_block(job, panel, tw_min(BLOCK_PANELS, panels.end - panel));
}

void tw_pack_weight(const tw_machine *machine, void *packed, const tw_tensor *pieces, int count) {
    pack_job job = {.kernels = machine->set->products, .packed = packed, .pieces = pieces};
    for (int i = 0; i < count; i++)
        job.columns += pieces[i].shape[0];
    if (job.columns == 0 || pieces[0].shape[1] == 0) return;
    job.dtype = pieces[0].dtype;
    job.depth = pieces[0].shape[1];
    job.panels = tw_ceil_div(job.columns, TW_PANEL_COLUMNS);
    job.panel_bytes = panel_bytes(job.dtype, job.depth);
    job.tasks = tw_min(tw_task_count(machine, job.columns * job.depth), job.panels);
    tw_run_tasks(machine, job.tasks, pack_task, &job);
}
