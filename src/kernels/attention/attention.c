/* Attention with a running softmax: its tasks, and how their results come together.
 *
 * The keys are cut into parts at the multiples of TW_PART_KEYS. A query gathers each part afresh,
 * and folds the parts in order. One task may do all of that for a block of queries. Decoding has
 * too few blocks to occupy the threads, so there tasks take some parts each, and the folding comes
 * last. The arithmetic is the same, so a query's bits depend on nothing but what it sees. */
#include <math.h>

#include "kernels/attention/sweep.h"
#include "kernels/walk.h"

enum {
    MIN_BLOCK_QUERIES = 48, /* fewer would not repay the packing */
    BLOCKS_PER_THREAD = 4,
    MOST_SPLIT_QUERIES = 256, /* in all heads, since each holds a result for every part */
    SPLIT_TASKS_PER_THREAD = 12,
    FLOAT_SIZE = sizeof(float),
};

typedef struct attention_job {
    tw_attention_job common;
    int64_t sequences, head_rows; /* the latter are a batch entry's queries for each KV head */
    int64_t queries, block_rows;
    bool may_split;

    /* The scratch: the visibility's part, the blocks, the results, and each thread's workspace. A
     * thread has two results, unless the keys are split; then each part has one, for all queries.
     */
    char *scratch;
    int64_t blocks_at, outputs_at, softmaxes_at, workspaces_at, workspace_bytes, scratch_bytes;

    tw_query_block *blocks;
    int64_t block_count, tasks_per_block;
    tw_interval parts;
} attention_job;

/* False if the output is empty. */
static bool plan_job(attention_job *job, const tw_machine *machine, const tw_attention_args *args) {
    const tw_tensor *q = args->q;
    *job = (attention_job){.common = {.set = machine->set, .args = args},
                           .queries = tw_position_count(q, 3)};
    if (job->queries == 0 || tw_row_width(args->v) == 0) return false;
    job->sequences = args->ends ? args->ends->shape[0] : q->shape[0];
    job->head_rows = q->shape[1] / args->k->shape[1] * q->shape[2];
    const int64_t wanted = machine->threads > 1 ? BLOCKS_PER_THREAD * machine->threads : 1;
    const int64_t even = tw_max(tw_ceil_div(job->queries, wanted), MIN_BLOCK_QUERIES);
    job->block_rows = tw_min(tw_min(even, TW_MAX_BLOCK_QUERIES), job->head_rows);
    job->workspace_bytes = tw_plan_sweeps(&job->common, job->block_rows);
    job->may_split = machine->threads > 1 && job->queries <= MOST_SPLIT_QUERIES;

    const int64_t blocks = job->sequences * args->k->shape[1] + job->queries / job->block_rows;
    const int64_t parts = job->may_split ? tw_ceil_div(tw_key_count(args), TW_PART_KEYS) : 0;
    const int64_t results = tw_max(parts * job->queries, 2 * job->block_rows * machine->threads);
    int64_t *bytes = &job->scratch_bytes;
    tw_reserve(bytes, tw_visibility_bytes(args));
    job->blocks_at = tw_reserve(bytes, blocks * (int64_t)sizeof(tw_query_block));
    job->outputs_at = tw_reserve(bytes, results * job->common.width * FLOAT_SIZE);
    job->softmaxes_at = tw_reserve(bytes, results * (int64_t)sizeof(tw_running_softmax));
    job->workspaces_at = tw_reserve(bytes, machine->threads * job->workspace_bytes);
    return true;
}

size_t tw_attention_scratch(const tw_machine *machine, const tw_attention_args *args) {
    attention_job job;
    plan_job(&job, machine, args);
    return (size_t)job.scratch_bytes;
}

/* A head's later tokens come first: under a causal mask they take longest. False unless the
 * sequences' ends rise to the last token. */
static bool list_blocks(attention_job *job) {
    const tw_attention_args *args = job->common.args;
    const int64_t *ends = args->ends ? args->ends->data : NULL, tokens = args->q->shape[2];
    job->blocks = (tw_query_block *)(job->scratch + job->blocks_at);
    for (int64_t sequence = 0; sequence < job->sequences; sequence++) {
        const int64_t begin = ends && sequence > 0 ? ends[sequence - 1] : 0;
        const int64_t end = ends ? ends[sequence] : tokens;
        if (end < begin || end > tokens) return false;
        const int64_t rows = (end - begin) * job->common.group;
        const int64_t count = tw_ceil_div(rows, job->block_rows);
        for (int64_t head = 0; head < args->k->shape[1]; head++) {
            for (int64_t index = count - 1; index >= 0; index--) {
                const tw_interval own = tw_share(rows, count, index);
                job->blocks[job->block_count++] =
                    (tw_query_block){sequence, ends ? 0 : sequence, head,
                                     begin * job->common.group + own.begin, tw_length(own)};
            }
        }
    }
    return !ends || (job->sequences > 0 && ends[job->sequences - 1] == tokens);
}

/* Results */

static tw_gathered result_at(const attention_job *job, int64_t row) {
    return (tw_gathered){(float *)(job->scratch + job->outputs_at) + row * job->common.width,
                         (tw_running_softmax *)(job->scratch + job->softmaxes_at) + row};
}

static tw_gathered result_of_part(const attention_job *job, const tw_query_block *block,
                                  int64_t part) {
    const int64_t head = block->batch * job->common.args->k->shape[1] + block->kv_head;
    return result_at(job, part * job->queries + head * job->head_rows + block->first_row);
}

/* Brings each query's two results to the greater of their maxima, and adds them in `whole`. */
static void fold(const tw_attention_job *job, tw_gathered whole, tw_gathered part, int64_t rows) {
    for (int64_t row = 0; row < rows; row++) {
        tw_running_softmax *all = &whole.softmaxes[row];
        const tw_running_softmax *own = &part.softmaxes[row];
        const tw_span sums = {whole.outputs + row * job->width, TW_F32};
        const tw_span addends = {part.outputs + row * job->width, TW_F32};
        const bool rises = own->max > all->max;
        const tw_running_softmax *low = rises ? all : own, *high = rises ? own : all;
        const float factor = low->max == high->max ? 1 : expf(low->max - high->max);
        job->set->rows->muls_add(sums, rises ? sums : addends, rises ? addends : sums, factor,
                                 job->width);
        for (int lane = 0; lane < TW_TOTAL_LANES; lane++)
            all->totals[lane] = low->totals[lane] * factor + high->totals[lane];
        all->max = high->max;
    }
}

/* A total of 0 means that the query saw no key. Its outputs are 0 too, so dividing gives NaN. */
static void store_block(const tw_attention_job *job, const tw_query_block *block,
                        tw_gathered whole) {
    const int64_t width = tw_row_width(job->args->out);
    for (int64_t row = 0; row < block->rows; row++) {
        const tw_span out = tw_query_row(job, job->args->out, block, row);
        const float total = job->set->attention->normalise(out, whole.outputs + row * job->width,
                                                           &whole.softmaxes[row], width);
        if (total == 0 && !job->args->blind_is_nan)
            memset(out.data, 0, (size_t)(width * tw_float_size(out.dtype)));
    }
}

/* Tasks */

static void begin_task(attention_job *job, int64_t block, int thread, tw_sweep *sweep) {
    sweep->job = &job->common;
    sweep->block = job->blocks[block];
    sweep->next = block + 1 < job->block_count ? &job->blocks[block + 1] : NULL;
    sweep->workspace = job->scratch + job->workspaces_at + thread * job->workspace_bytes;
    tw_begin_sweep(sweep);
}

static void block_task(void *argument, int64_t task, int thread) {
    attention_job *job = argument;
    tw_sweep sweep; /* not cleared: it is large, and few of its rows may be in use */
    begin_task(job, task, thread, &sweep);
    const tw_gathered whole = result_at(job, 2 * job->block_rows * thread);
    const tw_gathered next = result_at(job, (2 * thread + 1) * job->block_rows);
    int64_t part = sweep.keys.begin / TW_PART_KEYS;
    tw_sweep_part(&sweep, part, whole);
    for (part++; part * TW_PART_KEYS < sweep.keys.end; part++) {
        tw_sweep_part(&sweep, part, next);
        fold(&job->common, whole, next, sweep.block.rows);
    }
    store_block(&job->common, &sweep.block, whole);
}

static void parts_task(void *argument, int64_t task, int thread) {
    attention_job *job = argument;
    tw_sweep sweep;
    begin_task(job, task / job->tasks_per_block, thread, &sweep);
    const tw_interval own =
        tw_share(tw_length(job->parts), job->tasks_per_block, task % job->tasks_per_block);
    for (int64_t part = job->parts.begin + own.begin; part < job->parts.begin + own.end; part++)
        tw_sweep_part(&sweep, part, result_of_part(job, &sweep.block, part));
}

static void fold_task(void *argument, int64_t task, int thread) {
    (void)thread;
    const attention_job *job = argument;
    const tw_query_block *block = &job->blocks[task];
    const tw_gathered whole = result_of_part(job, block, job->parts.begin);
    for (int64_t part = job->parts.begin + 1; part < job->parts.end; part++)
        fold(&job->common, whole, result_of_part(job, block, part), block->rows);
    store_block(&job->common, block, whole);
}

/* Runs the tasks on the calling thread if their `work` is too small for the pool. */
static void run_tasks(const tw_machine *machine, int64_t work, int64_t count, tw_task *task,
                      attention_job *job) {
    tw_machine alone = tw_one_thread(machine);
    tw_run_tasks(tw_task_count(machine, work) > 1 ? machine : &alone, count, task, job);
}

bool tw_attention(const tw_machine *machine, const tw_attention_args *args) {
    attention_job job;
    if (!plan_job(&job, machine, args)) return true;
    job.scratch = machine->scratch;
    if (!list_blocks(&job)) return false;
    const tw_visibility seen = job.common.visibility =
        tw_find_visibility(machine, args, job.scratch);
    job.parts = (tw_interval){seen.begin / TW_PART_KEYS, tw_ceil_div(seen.end, TW_PART_KEYS)};
    job.tasks_per_block = tw_min(tw_length(job.parts), (int64_t)SPLIT_TASKS_PER_THREAD *
                                                           machine->threads / job.block_count);

    const int64_t tiles = tw_max(job.block_count, job.queries / TW_CACHE_TILE_ROWS);
    const int64_t width = job.common.width;
    const int64_t work = 2 * tiles * tw_max(seen.end - seen.begin, 1) * (job.common.depth + width);
    if (job.may_split && job.tasks_per_block > 1) {
        run_tasks(machine, work, job.block_count * job.tasks_per_block, parts_task, &job);
        run_tasks(machine, 2 * tw_length(job.parts) * job.queries * width, job.block_count,
                  fold_task, &job);
    } else {
        run_tasks(machine, work, job.block_count, block_task, &job);
    }
    return !job.common.lacks_page;
}
