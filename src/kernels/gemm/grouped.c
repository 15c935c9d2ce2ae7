/* An expert is too small to be worth a round of all threads, and their loads differ too much for
 * each to be one thread's. So the strips of all groups are laid in one line, each as long as it
 * takes, and tasks share out that line. A task runs the plain linear on its parts, alone. */
#include "kernels/gemm/grouped.h"

#include "kernels/gemm/linear.h"
#include "kernels/gemm/quant_linear.h"
#include "kernels/walk.h"

enum {
    MOST_BLOCK_ROWS = 40 * TW_TILE_ROWS, /* which bounds a thread's scratch */
    READING_ROWS = TW_TILE_ROWS, /* reading a strip takes as long as multiplying it by these */
    LEAST_TASK_STRIPS = 2,
    PRODUCTS_PER_WORK = 8,
};

/* Rows of one group. */
typedef struct block {
    tw_interval rows;
    int64_t group;
    int64_t start; /* on the line */
} block;

typedef struct grouped_job grouped_job;
struct grouped_job {
    const tw_machine *machine;
    const tw_row_groups *groups;
    const tw_tensor *x, *out;
    const void *args;
    int64_t (*scratch_for)(const tw_machine *worker, const grouped_job *job, int64_t rows);
    void (*multiply)(const tw_machine *worker, const grouped_job *job, size_t weight_offset,
                     tw_product_part part);

    /* The scratch holds the blocks, and then an equal part for each thread. */
    block *blocks;
    int64_t block_count, threads_offset, thread_bytes;
    int64_t panels, strips;
    tw_taper taper;
};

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

static int64_t row_count(const grouped_job *job) {
    return tw_position_count(job->out, job->out->rank - 1);
}

/* Returns its size. A block may have any number of rows, and fewer may need more. */
static size_t plan_scratch(grouped_job *job) {
    if (tw_tensor_elements(job->out) == 0) return 0;
    const tw_machine worker = tw_one_thread(job->machine);
    const int64_t rows = row_count(job);
    const int64_t most_blocks = tw_min(job->groups->ends->shape[0], rows) + rows / MOST_BLOCK_ROWS;
    tw_reserve(&job->threads_offset, most_blocks * (int64_t)sizeof(block));
    for (int64_t count = 1; count <= tw_min(rows, MOST_BLOCK_ROWS); count++)
        job->thread_bytes = tw_max(job->thread_bytes, job->scratch_for(&worker, job, count));
    job->thread_bytes = tw_round_up(job->thread_bytes, TW_CACHE_LINE);
    return (size_t)(job->threads_offset + job->machine->threads * job->thread_bytes);
}

static int64_t strip_length(const block *b) {
    return tw_length(b->rows) + READING_ROWS;
}

/* Returns the line's length. */
static int64_t lay_out_blocks(grouped_job *job) {
    int64_t length = 0;
    for (int64_t group = 0, first = 0; group < job->groups->ends->shape[0]; group++) {
        const int64_t rows = end_of(job->groups->ends, group) - first;
        const int64_t count = tw_ceil_div(rows, MOST_BLOCK_ROWS);
        for (int64_t i = 0; i < count; i++) {
            const tw_interval share = tw_share(rows, count, i);
            block *added = &job->blocks[job->block_count++];
            *added = (block){{first + share.begin, first + share.end}, group, length};
            length += job->strips * strip_length(added);
        }
        first += rows;
    }
    return length;
}

/* The first panel of the block's first strip that starts at `place` or later. */
static int64_t panel_from(const grouped_job *job, const block *b, int64_t place) {
    const int64_t strip = tw_ceil_div(tw_max(place - b->start, 0), strip_length(b));
    return tw_min(strip * TW_TILE_PANELS, job->panels);
}

static void stretch_task(void *argument, int64_t task, int thread) {
    const grouped_job *job = argument;
    const tw_interval stretch = tw_taper_share(&job->taper, task);
    tw_machine worker = tw_one_thread(job->machine);
    worker.scratch = (char *)worker.scratch + job->threads_offset + thread * job->thread_bytes;
    for (const block *b = job->blocks; b < job->blocks + job->block_count; b++) {
        if (b->start >= stretch.end) break;
        const tw_interval panels = {panel_from(job, b, stretch.begin),
                                    panel_from(job, b, stretch.end)};
        if (tw_length(panels) > 0)
            job->multiply(&worker, job, (size_t)b->group * job->groups->packed_bytes,
                          (tw_product_part){b->rows, panels});
    }
}

static void run_groups(grouped_job job) {
    if (tw_tensor_elements(job.out) == 0) return;
    plan_scratch(&job);
    const int64_t columns = tw_row_width(job.out);
    job.blocks = job.machine->scratch;
    job.panels = tw_ceil_div(columns, TW_PANEL_COLUMNS);
    job.strips = tw_ceil_div(job.panels, TW_TILE_PANELS);
    const int64_t length = lay_out_blocks(&job);
    const int64_t used = job.block_count ? job.blocks[job.block_count - 1].rows.end : 0;
    memset(tw_span_at(tw_span_of(job.out), used * columns).data, 0,
           (size_t)((row_count(&job) - used) * columns * tw_float_size(job.out->dtype)));
    if (job.block_count == 0) return;

    const int64_t work = length * TW_TILE_COLUMNS * tw_row_width(job.x) / PRODUCTS_PER_WORK;
    const int64_t mean_strip = length / job.block_count / tw_max(job.strips, 1);
    job.taper = tw_make_taper(job.machine, work, length, LEAST_TASK_STRIPS * mean_strip);
    tw_run_tasks(job.machine, job.taper.tasks, stretch_task, &job);
}

/* Floats */

static int64_t float_scratch(const tw_machine *worker, const grouped_job *job, int64_t rows) {
    return tw_linear_scratch_for(worker, job->args, rows);
}

static void multiply_floats(const tw_machine *worker, const grouped_job *job, size_t weight_offset,
                            tw_product_part part) {
    tw_linear_args args = *(const tw_linear_args *)job->args;
    args.packed = (const char *)args.packed + weight_offset;
    tw_linear_part(worker, &args, part, tw_row_width(args.out));
}

static grouped_job float_job(const tw_machine *machine, const tw_linear_args *args,
                             const tw_row_groups *groups) {
    return (grouped_job){
        machine, groups, args->x, args->out, args, float_scratch, .multiply = multiply_floats};
}

size_t tw_grouped_linear_scratch(const tw_machine *machine, const tw_linear_args *args,
                                 const tw_row_groups *groups) {
    grouped_job job = float_job(machine, args, groups);
    return plan_scratch(&job);
}

void tw_grouped_linear(const tw_machine *machine, const tw_linear_args *args,
                       const tw_row_groups *groups) {
    run_groups(float_job(machine, args, groups));
}

/* Narrow weights */

static int64_t quant_scratch(const tw_machine *worker, const grouped_job *job, int64_t rows) {
    return tw_quant_scratch_for(worker, job->args, rows);
}

static void multiply_quant(const tw_machine *worker, const grouped_job *job, size_t weight_offset,
                           tw_product_part part) {
    tw_quant_linear_args args = *(const tw_quant_linear_args *)job->args;
    args.packed = (const char *)args.packed + weight_offset;
    tw_quant_linear_part(worker, &args, part);
}

static grouped_job quant_job(const tw_machine *machine, const tw_quant_linear_args *args,
                             const tw_row_groups *groups) {
    return (grouped_job){machine,
                         groups,
                         args->x.values,
                         args->out,
                         args,
                         quant_scratch,
                         .multiply = multiply_quant};
}

size_t tw_grouped_quant_linear_scratch(const tw_machine *machine, const tw_quant_linear_args *args,
                                       const tw_row_groups *groups) {
    grouped_job job = quant_job(machine, args, groups);
    return plan_scratch(&job);
}

void tw_grouped_quant_linear(const tw_machine *machine, const tw_quant_linear_args *args,
                             const tw_row_groups *groups) {
    run_groups(quant_job(machine, args, groups));
}
