/* A thread that helps another starts on panels that it has not prefetched, so a task must not be
 * too short. */
#include "kernels/gemm/strips.h"

#include "kernels/walk.h"

enum {
    MAX_BLOCK_BYTES = 3 << 20,
    MIN_BLOCK_ROWS = 8 * TW_TILE_ROWS,
    MAX_BLOCK_ROWS = 96 * TW_TILE_ROWS,
    PRODUCTS_PER_WORK = 8, /* multiplications that take as long as one unit of work */
    MIN_TASK_BYTES = 64 << 10,
    MIN_TASK_STRIPS = 3,
    MIN_TASK_TILES = 40,
    MIN_BAND_TILES = 32,
};

int64_t tw_row_blocks(int64_t rows, int64_t row_bytes) {
    int64_t fitting_rows = MAX_BLOCK_BYTES / tw_max(row_bytes, 1);
    return tw_ceil_div(rows, tw_min(tw_max(fitting_rows, MIN_BLOCK_ROWS), MAX_BLOCK_ROWS));
}

tw_product_part tw_whole_product(const tw_tensor *out) {
    return (tw_product_part){{0, tw_position_count(out, out->rank - 1)},
                             {0, tw_ceil_div(tw_row_width(out), TW_PANEL_COLUMNS)}};
}

typedef struct strips_job {
    const tw_strips *strips;
    int64_t tiles, panels, bands;
    tw_taper taper;
} strips_job;

/* For few tiles of rows, where reading the weight takes the time: threads share out the panels.
 * A strip takes one from each quarter of the share, so that the strips together read four long
 * runs of memory. Those come up to a fifth faster than a short one for each panel. */
static void panels_task(void *argument, int64_t task, int thread) {
    const strips_job *job = argument;
    const tw_interval share = tw_taper_block(&job->taper, task);
    const int64_t count = tw_length(share), spacing = tw_ceil_div(count, TW_TILE_PANELS);
    const tw_interval strips = tw_taper_part(&job->taper, task, spacing);
    for (int64_t i = strips.begin; i < strips.end; i++) {
        const tw_tile_panels panels = {job->strips->panels.begin + share.begin + i, spacing,
                                       (int)tw_ceil_div(count - i, spacing)};
        job->strips->multiply(job->strips->context, &(tw_strip){{0, job->tiles}, panels, thread});
    }
}

/* For more, where arithmetic takes the time: tasks share out the tiles, strip after strip of one
 * band of rows, and then of the next. With a band for each thread, the rows that a thread has made
 * stay in its caches, and so do the results that it will go on with. */
static void tiles_task(void *argument, int64_t task, int thread) {
    const strips_job *job = argument;
    const tw_interval all = job->strips->panels;
    const int64_t strips = tw_ceil_div(job->panels, TW_TILE_PANELS);
    tw_interval items = tw_taper_share(&job->taper, task);
    for (int64_t index = 0; items.begin < items.end; index++) {
        const tw_interval band = tw_share(job->tiles, job->bands, index);
        while (items.begin < tw_min(items.end, band.end * strips)) {
            const int64_t item = items.begin - band.begin * strips;
            const int64_t first = band.begin + item % tw_length(band);
            const int64_t panel = all.begin + item / tw_length(band) * TW_TILE_PANELS;
            const int64_t count = tw_min(band.end - first, tw_length(items));
            tw_strip strip = {.tiles = {first, first + count},
                              .panels = {panel, 1, (int)tw_min(TW_TILE_PANELS, all.end - panel)},
                              .thread = thread};
            job->strips->multiply(job->strips->context, &strip);
            items.begin += count;
        }
    }
}

void tw_run_strips(const tw_machine *machine, const tw_strips *strips) {
    strips_job job = {.strips = strips,
                      .tiles = tw_ceil_div(strips->rows, TW_TILE_ROWS),
                      .panels = tw_length(strips->panels)};
    int64_t work = job.panels * TW_PANEL_COLUMNS * tw_max(strips->depth, 1) *
                   tw_ceil_div(strips->rows, PRODUCTS_PER_WORK);
    if (job.tiles <= TW_FEW_TILES) {
        int64_t least = tw_ceil_div(MIN_TASK_BYTES, tw_max(strips->panel_bytes, 1));
        job.taper = tw_make_taper(machine, work, job.panels, tw_max(least, TW_TILE_PANELS));
        tw_run_tasks(machine, job.taper.tasks, panels_task, &job);
    } else {
        int64_t count = tw_ceil_div(job.panels, TW_TILE_PANELS);
        int64_t least = tw_min(MIN_TASK_STRIPS * job.tiles, MIN_TASK_TILES);
        job.bands = tw_max(tw_min(job.tiles / MIN_BAND_TILES, machine->threads), 1);
        job.taper = tw_make_taper(machine, work, count * job.tiles, least);
        tw_run_tasks(machine, job.taper.tasks, tiles_task, &job);
    }
}
