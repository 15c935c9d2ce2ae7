/* A task starts on panels that nothing has prefetched, so it must not be too short. */
#include "kernels/strips.h"

#include "kernels/walk.h"

enum {
    MAX_BLOCK_BYTES = 3 << 20,
    MIN_BLOCK_ROWS = 8 * TW_TILE_ROWS,
    MAX_BLOCK_ROWS = 96 * TW_TILE_ROWS,
    PRODUCTS_PER_WORK = 8, /* multiplications that take as long as one unit of work */
    MIN_TASK_BYTES = 256 << 10,
    MIN_TASK_PANELS = 2 * TW_TILE_PANELS,
    MIN_TASK_STRIPS = 3,
    MIN_TASK_TILES = 40,
    FEW_TILES = 2,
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
    int64_t tiles, panels;
    tw_taper taper;
} strips_job;

/* For few tiles of rows, where reading the weight takes the time: tasks share out the panels. */
static void panels_task(void *argument, int64_t task, int thread) {
    const strips_job *job = argument;
    const tw_interval share = tw_taper_share(&job->taper, task), all = job->strips->panels;
    const tw_interval panels = {all.begin + share.begin, all.begin + share.end};
    for (int64_t panel = panels.begin; panel < panels.end; panel += TW_TILE_PANELS) {
        tw_strip strip = {.tiles = {0, job->tiles},
                          .panels = {panel, tw_min(panel + TW_TILE_PANELS, panels.end)},
                          .thread = thread};
        job->strips->multiply(job->strips->context, &strip);
    }
}

/* For more, where arithmetic takes the time: tasks share out the tiles, strip after strip. */
static void tiles_task(void *argument, int64_t task, int thread) {
    const strips_job *job = argument;
    const tw_interval all = job->strips->panels;
    tw_interval tiles = tw_taper_share(&job->taper, task);
    while (tiles.begin < tiles.end) {
        int64_t first = tiles.begin % job->tiles;
        int64_t panel = all.begin + tiles.begin / job->tiles * TW_TILE_PANELS;
        int64_t count = tw_min(job->tiles - first, tiles.end - tiles.begin);
        tw_strip strip = {.tiles = {first, first + count},
                          .panels = {panel, tw_min(panel + TW_TILE_PANELS, all.end)},
                          .thread = thread};
        job->strips->multiply(job->strips->context, &strip);
        tiles.begin += count;
    }
}

void tw_run_strips(const tw_machine *machine, const tw_strips *strips) {
    strips_job job = {.strips = strips,
                      .tiles = tw_ceil_div(strips->rows, TW_TILE_ROWS),
                      .panels = tw_length(strips->panels)};
    int64_t work = job.panels * TW_PANEL_COLUMNS * tw_max(strips->depth, 1) *
                   tw_ceil_div(strips->rows, PRODUCTS_PER_WORK);
    if (job.tiles <= FEW_TILES) {
        int64_t least = tw_ceil_div(MIN_TASK_BYTES, tw_max(strips->panel_bytes, 1));
        job.taper = tw_make_taper(machine, work, job.panels, tw_max(least, MIN_TASK_PANELS));
        tw_run_tasks(machine, job.taper.tasks, panels_task, &job);
    } else {
        int64_t count = tw_ceil_div(job.panels, TW_TILE_PANELS);
        int64_t least = tw_min(MIN_TASK_STRIPS * job.tiles, MIN_TASK_TILES);
        job.taper = tw_make_taper(machine, work, count * job.tiles, least);
        tw_run_tasks(machine, job.taper.tasks, tiles_task, &job);
    }
}
