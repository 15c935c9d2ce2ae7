/* The grouped GEMM.
 *
 * An expert is too small to be worth a round of all threads, and their loads differ too much for
 * each to be one thread's. So the macro-tiles of all groups are laid on one timeline, each as long
 * as it takes, and tasks share that out. A task runs the driver on its parts, alone. */
#include "kernels/gemm/driver.h"

enum {
    MOST_BLOCK_ROWS = 240, /* which bounds a thread's scratch */
    READING_ROWS = 6,      /* reading panels takes as long as multiplying them by these */
    LEAST_TASK_MACRO_TILES = 2,
    PRODUCTS_PER_WORK = 8,
};

/* Rows of one group. */
typedef struct block {
    tw_interval rows;
    int64_t group;
    int64_t start; /* on the timeline */
} block;

typedef struct grouped_job {
    const tw_machine *machine;
    const tw_gemm_args *args;
    const tw_row_groups *groups;

    /* The scratch holds the blocks, and then an equal part for each thread. */
    block *blocks;
    int64_t block_count, threads_offset, thread_bytes;
    int64_t panels, macro_tiles; /* of a block */
    tw_taper taper;
} grouped_job;

static int64_t end_of(const tw_tensor *ends, int64_t group) {
    return tw_load_integer(tw_position_address(ends, 1, group), ends->dtype);
}

int64_t tw_find_bad_group(const tw_tensor *ends, int64_t rows) {
    for (int64_t group = 0, start = 0; group < ends->shape[0]; group++) {
        const int64_t end = end_of(ends, group);
        if (end < start || end > rows) return group;
        start = end;
    }
    return -1;
}

/* Returns its size. A block may have any number of rows, and fewer may need more. */
static size_t plan_scratch(grouped_job *job) {
    if (tw_tensor_elements(job->args->out) == 0) return 0;
    const tw_machine worker = tw_one_thread(job->machine);
    const int64_t rows = tw_row_count(job->args->out);
    const int64_t most_blocks = tw_min(job->groups->ends->shape[0], rows) + rows / MOST_BLOCK_ROWS;
    tw_reserve(&job->threads_offset, most_blocks * (int64_t)sizeof(block));
    for (int64_t count = 1; count <= tw_min(rows, MOST_BLOCK_ROWS); count++)
        job->thread_bytes =
            tw_max(job->thread_bytes, tw_gemm_part_scratch(&worker, job->args, count));
    job->thread_bytes = tw_round_up(job->thread_bytes, TW_CACHE_LINE);
    return (size_t)(job->threads_offset + job->machine->threads * job->thread_bytes);
}

static int64_t macro_tile_length(const block *b) {
    return tw_length(b->rows) + READING_ROWS;
}

/* Returns the timeline's length. */
static int64_t lay_out_blocks(grouped_job *job) {
    int64_t length = 0;
    for (int64_t group = 0, first = 0; group < job->groups->ends->shape[0]; group++) {
        const int64_t rows = end_of(job->groups->ends, group) - first;
        const int64_t count = tw_ceil_div(rows, MOST_BLOCK_ROWS);
        for (int64_t i = 0; i < count; i++) {
            const tw_interval share = tw_share(rows, count, i);
            block *added = &job->blocks[job->block_count++];
            *added = (block){{first + share.begin, first + share.end}, group, length};
            length += job->macro_tiles * macro_tile_length(added);
        }
        first += rows;
    }
    return length;
}

/* The first panel of the block's first macro-tile that starts at `place` or later. */
static int64_t panel_from(const grouped_job *job, const block *b, int64_t place) {
    const int64_t index = tw_ceil_div(tw_max(place - b->start, 0), macro_tile_length(b));
    return tw_min(index * TW_MAX_TILE_PANELS, job->panels);
}

static void timeline_task(void *argument, int64_t task, int thread) {
    const grouped_job *job = argument;
    const tw_interval share = tw_taper_share(&job->taper, task);
    tw_gemm_args args = *job->args;
    tw_machine worker = tw_one_thread(job->machine);
    worker.scratch = (char *)worker.scratch + job->threads_offset + thread * job->thread_bytes;
    for (const block *b = job->blocks; b < job->blocks + job->block_count; b++) {
        if (b->start >= share.end) break;
        const tw_interval panels = {panel_from(job, b, share.begin), panel_from(job, b, share.end)};
        if (tw_length(panels) == 0) continue;
        args.packed =
            (const char *)job->args->packed + (size_t)b->group * job->groups->packed_bytes;
        tw_gemm_part(&worker, &args, b->rows, panels, tw_row_width(args.out));
    }
}

size_t tw_grouped_gemm_scratch(const tw_machine *machine, const tw_gemm_args *args,
                               const tw_row_groups *groups) {
    return plan_scratch(&(grouped_job){.machine = machine, .args = args, .groups = groups});
}

void tw_grouped_gemm(const tw_machine *machine, const tw_gemm_args *args,
                     const tw_row_groups *groups) {
    grouped_job job = {machine, args, groups, .blocks = machine->scratch};
    const tw_tensor *out = args->out;
    if (tw_tensor_elements(out) == 0) return;
    plan_scratch(&job);
    const int64_t columns = tw_row_width(out);
    job.panels = tw_ceil_div(columns, TW_PANEL_COLUMNS);
    job.macro_tiles = tw_ceil_div(job.panels, TW_MAX_TILE_PANELS);
    const int64_t length = lay_out_blocks(&job);
    const int64_t used = job.block_count ? job.blocks[job.block_count - 1].rows.end : 0;
    memset(tw_span_at(tw_span_of(out), used * columns).data, 0,
           (size_t)((tw_row_count(out) - used) * columns * tw_float_size(out->dtype)));
    if (job.block_count == 0) return;

    const int64_t work = length * TW_SUMS_WIDTH * tw_row_width(args->x.values) / PRODUCTS_PER_WORK;
    const int64_t mean_length = length / job.block_count / job.macro_tiles;
    job.taper = tw_make_taper(machine, work, length, LEAST_TASK_MACRO_TILES * mean_length);
    tw_run_tasks(machine, job.taper.tasks, timeline_task, &job);
}
