/* Attention with a running softmax, on the GEMM's micro-kernels.
 *
 * The queries of all heads that share a KV head are the rows of one matrix, token by token. A task
 * takes a block of those rows through the keys, TW_KEY_BLOCK at a time:
 *
 *   pack the keys and the values into panels, once for all rows
 *   for each tile of rows that sees any of them
 *     scores = queries times keys;  weights = exp(scores - max);  outputs += weights times values
 *
 * Scores, weights and outputs are fp32. Decoding differs in two ways. It has too few rows to repay
 * the packing, so it reads the keys and values in place. And it has too few blocks to occupy the
 * threads, so the keys are split into parts too, whose results are merged at the end. The parts
 * follow from the shapes and the mask alone, so that the thread count changes no bit. */
#include <math.h>

#include "kernels/attention/visibility.h"
#include "kernels/gemm/pack.h"
#include "kernels/walk.h"

enum {
    MAX_BLOCK_ROWS = 192,
    MAX_TILE_ROWS = 32, /* which bounds the scores on the stack */
    MAX_IN_PLACE_ROWS = 3 * TW_CACHE_TILE_ROWS,
    /* Keys are split until there are this many tasks. Many rows take more to hold and to merge. */
    FEW_ROWS_TASKS = 32,
    MANY_ROWS_TASKS = 8,
    KEYS_WORTH_A_PART = 4 * TW_KEY_BLOCK,
    FLOAT_SIZE = sizeof(float),
};

typedef struct attention_plan {
    int64_t group;     /* query heads for each KV head */
    int64_t head_rows; /* queries for each KV head */
    int64_t heads;     /* KV heads in the whole batch */
    int64_t blocks_per_head, blocks, block_rows, tile_rows;
    int64_t max_parts;
    int64_t depth, key_lines, query_stride;
    int64_t width; /* of the values, padded to whole tiles */
    bool in_place, widens;

    /* The scratch: the visibility's part, then results, then a workspace for each thread. There is
     * a result for each task if the keys may be split, else for each thread. */
    int64_t results_offset, softmaxes_offset, result_bytes;
    int64_t workspaces_offset, keys_offset, widened_offset, values_offset, workspace_bytes;
    int64_t scratch_bytes;
} attention_plan;

static void lay_out_scratch(attention_plan *plan, const tw_attention_args *args, int threads) {
    int64_t key_bytes = TW_MAX_TILE_PANELS * plan->key_lines * TW_CACHE_LINE;
    int64_t *workspace = &plan->workspace_bytes, *result = &plan->result_bytes;
    tw_reserve(workspace, plan->block_rows * plan->query_stride);
    plan->keys_offset = tw_reserve(workspace, key_bytes);
    plan->widened_offset =
        tw_reserve(workspace, plan->widens ? key_bytes * tw_line_depth(args->k->dtype) : 0);
    plan->values_offset = tw_reserve(workspace, TW_KEY_BLOCK * plan->width * FLOAT_SIZE);

    tw_reserve(result, plan->block_rows * plan->width * FLOAT_SIZE);
    plan->softmaxes_offset =
        tw_reserve(result, plan->block_rows * (int64_t)sizeof(tw_running_softmax));

    int64_t results = plan->max_parts > 1 ? plan->blocks * plan->max_parts : 0;
    tw_reserve(&plan->scratch_bytes, tw_visibility_bytes(args));
    plan->results_offset = tw_reserve(&plan->scratch_bytes, tw_max(results, threads) * *result);
    plan->workspaces_offset = tw_reserve(&plan->scratch_bytes, threads * *workspace);
}

/* Has no blocks if the output is empty. */
static attention_plan make_plan(const tw_machine *machine, const tw_attention_args *args) {
    const tw_tensor *q = args->q, *k = args->k;
    attention_plan plan = {0};
    if (tw_position_count(q, 3) == 0 || tw_row_width(args->v) == 0) return plan;

    plan.group = q->shape[1] / k->shape[1];
    plan.head_rows = plan.group * q->shape[2];
    plan.heads = q->shape[0] * k->shape[1];
    plan.blocks_per_head = tw_ceil_div(plan.head_rows, MAX_BLOCK_ROWS);
    plan.blocks = plan.heads * plan.blocks_per_head;
    plan.block_rows = tw_ceil_div(plan.head_rows, plan.blocks_per_head);
    const tw_micro_kernel *kernel = tw_micro_kernel_for(machine->set, k->dtype);
    bool many_rows = tw_repays_widening(kernel, plan.block_rows);
    plan.max_parts = tw_ceil_div(many_rows ? MANY_ROWS_TASKS : FEW_ROWS_TASKS, plan.blocks);

    plan.depth = tw_row_width(q);
    plan.key_lines = tw_panel_lines(k->dtype, plan.depth);
    plan.in_place = machine->set->attention->score_keys && plan.block_rows <= MAX_IN_PLACE_ROWS;
    plan.tile_rows = plan.in_place ? TW_CACHE_TILE_ROWS : tw_min(kernel->shape.rows, MAX_TILE_ROWS);
    tw_dtype query_dtype = plan.in_place ? TW_F32 : kernel->left_dtype;
    plan.query_stride = tw_round_up(plan.depth * tw_float_size(query_dtype), TW_CACHE_LINE);
    plan.width = tw_round_up(tw_row_width(args->v), TW_SUMS_WIDTH);
    plan.widens = many_rows && kernel->widen;
    lay_out_scratch(&plan, args, machine->threads);
    return plan;
}

size_t tw_attention_scratch(const tw_machine *machine, const tw_attention_args *args) {
    return (size_t)make_plan(machine, args).scratch_bytes;
}

typedef struct attention_job {
    const tw_kernel_set *set;
    const tw_attention_args *args;
    char *scratch;
    attention_plan plan;
    tw_visibility visibility;
    int64_t parts, part_keys;
} attention_job;

/* Consecutive queries of one KV head. */
typedef struct row_block {
    int64_t batch, kv_head, first_row, rows;
} row_block;

/* A head's later tokens come first: under a causal mask they take longest. */
static row_block block_at(const attention_job *job, int64_t index) {
    const attention_plan *plan = &job->plan;
    int64_t head = index / plan->blocks_per_head, kv_heads = job->args->k->shape[1];
    tw_interval rows = tw_share(plan->head_rows, plan->blocks_per_head,
                                plan->blocks_per_head - 1 - index % plan->blocks_per_head);
    return (row_block){head / kv_heads, head % kv_heads, rows.begin, rows.end - rows.begin};
}

typedef struct query {
    int64_t head, token;
} query;

static query query_at(const attention_job *job, const row_block *block, int64_t row) {
    int64_t group = job->plan.group, position = block->first_row + row;
    return (query){block->kv_head * group + position % group, position / group};
}

static tw_span row_at(const tw_tensor *tensor, int64_t batch, int64_t head, int64_t token) {
    const int64_t *strides = tensor->strides;
    return tw_span_at((tw_span){tensor->data, tensor->dtype},
                      batch * strides[0] + head * strides[1] + token * strides[2]);
}

/* What the rows of a block have gathered from some of the keys. */
typedef struct block_result {
    float *outputs;
    tw_running_softmax *softmaxes;
} block_result;

static block_result result_at(const attention_job *job, int64_t index) {
    char *base = job->scratch + job->plan.results_offset + index * job->plan.result_bytes;
    return (block_result){(float *)base, (tw_running_softmax *)(base + job->plan.softmaxes_offset)};
}

/* One task's state. */
typedef struct sweep {
    const attention_job *job;
    row_block block;
    block_result result;
    char *workspace; /* the staged queries are at its start */
    tw_sight sights[MAX_BLOCK_ROWS];
    int64_t end_key;

    /* For the current block of keys. */
    int64_t first_key;
    uint64_t seen[MAX_BLOCK_ROWS];
    tw_tile keys; /* the right-hand side of the scores' tiles */
    const tw_micro_kernel *key_kernel;
} sweep;

/* Returns the keys outside which no row sees any. */
static tw_interval begin_sweep(sweep *state) {
    const attention_job *job = state->job;
    const attention_plan *plan = &job->plan;
    const row_block *block = &state->block;
    tw_interval keys = {job->visibility.end, 0};
    for (int64_t row = 0; row < block->rows; row++) {
        query at = query_at(job, block, row);
        tw_span q = row_at(job->args->q, block->batch, at.head, at.token);
        char *staged = state->workspace + row * plan->query_stride;
        if (plan->in_place)
            job->set->attention->stage_query((float *)staged, q, plan->depth);
        else
            tw_pack_left_row(job->set, staged, q, plan->depth);
        state->result.softmaxes[row] = (tw_running_softmax){.max = -INFINITY};
        tw_sight sight = tw_sight_of(&job->visibility, block->batch, at.head, at.token);
        state->sights[row] = sight;
        if (sight.keys.begin >= sight.keys.end) continue;
        keys =
            (tw_interval){tw_min(keys.begin, sight.keys.begin), tw_max(keys.end, sight.keys.end)};
    }
    memset(state->result.outputs, 0, (size_t)(block->rows * plan->width * FLOAT_SIZE));
    return keys;
}

/* Returns the keys that any row sees. */
static uint64_t find_seen(sweep *state) {
    uint64_t any = 0, seen = 0;
    for (int64_t row = 0; row < state->block.rows; row++) {
        const tw_sight *sight = &state->sights[row];
        bool repeats =
            row > 0 && sight->mask == sight[-1].mask && sight->keys.end == sight[-1].keys.end;
        if (!repeats) seen = tw_seen_in_block(&state->job->visibility, sight, state->first_key);
        state->seen[row] = seen;
        any |= seen;
    }
    return any;
}

static tw_span cache_block(const sweep *state, const tw_tensor *cache) {
    return row_at(cache, state->block.batch, state->block.kv_head, state->first_key);
}

static void pack_keys(sweep *state, int64_t count) {
    const attention_job *job = state->job;
    const attention_plan *plan = &job->plan;
    const tw_tensor *k = job->args->k;
    tw_span first = cache_block(state, k);
    char *packed = state->workspace + plan->keys_offset;
    int64_t panels = tw_ceil_div(count, TW_PANEL_COLUMNS), lines = plan->key_lines;
    for (int64_t panel = 0; panel < panels; panel++) {
        const char *columns[TW_PANEL_COLUMNS];
        for (int i = 0; i < TW_PANEL_COLUMNS; i++) {
            int64_t key = tw_min(panel * TW_PANEL_COLUMNS + i, count - 1);
            columns[i] = tw_span_at(first, key * k->strides[2]).data;
        }
        job->set->gemm->pack(packed + panel * lines * TW_CACHE_LINE, columns, k->dtype,
                             plan->depth);
    }

    state->key_kernel = tw_micro_kernel_for(job->set, k->dtype);
    if (plan->widens) {
        char *widened = state->workspace + plan->widened_offset;
        state->key_kernel->widen((float *)widened, packed, panels * lines);
        state->key_kernel = job->set->f32;
        packed = widened;
        lines *= tw_line_depth(k->dtype);
    }
    state->keys = (tw_tile){.lines = lines,
                            .left_stride = plan->query_stride,
                            .right = packed,
                            .panel_stride = lines * TW_CACHE_LINE,
                            .sums_stride = (int64_t)TW_KEY_BLOCK * FLOAT_SIZE};
}

static void pack_values(const sweep *state, uint64_t seen) {
    const attention_job *job = state->job;
    const tw_tensor *v = job->args->v;
    job->set->attention->pack_values((float *)(state->workspace + job->plan.values_offset),
                                     cache_block(state, v), v->strides[2], seen, tw_seen_end(seen),
                                     tw_row_width(v));
}

static void weigh_scores(const sweep *state, int64_t first_row, int rows, int64_t keys,
                         void *scores) {
    const attention_job *job = state->job;
    const tw_tensor *mask = job->args->mask;
    bool biased = mask && mask->dtype != TW_BOOL;
    tw_span biases[MAX_TILE_ROWS];
    for (int row = 0; biased && row < rows; row++) {
        tw_span whole_row = {state->sights[first_row + row].mask, mask->dtype};
        biases[row] = tw_span_at(whole_row, state->first_key);
    }
    tw_score_tile tile = {.rows = rows,
                          .keys = keys,
                          .scores = scores,
                          .scale = job->args->scale,
                          .softcap = job->args->softcap,
                          .seen = &state->seen[first_row],
                          .biases = biased ? biases : NULL,
                          .softmaxes = &state->result.softmaxes[first_row],
                          .outputs = state->result.outputs + first_row * job->plan.width,
                          .width = job->plan.width};
    job->set->attention->weigh(&tile);
}

static void add_packed_values(const sweep *state, int64_t first_row, int rows, int64_t keys,
                              const void *weights) {
    const attention_job *job = state->job;
    const float *values = (const float *)(state->workspace + job->plan.values_offset);
    int64_t width = tw_row_width(job->args->v);
    tw_tile tile = {.rows = rows,
                    .lines = keys,
                    .left = weights,
                    .left_stride = (int64_t)TW_KEY_BLOCK * FLOAT_SIZE,
                    .panel_stride = (int64_t)TW_KEY_BLOCK * TW_CACHE_LINE,
                    .sums_stride = job->plan.width * FLOAT_SIZE,
                    .resume = true};
    for (int64_t column = 0; column < width; column += TW_SUMS_WIDTH) {
        tile.panels = (int)tw_ceil_div(tw_min(TW_SUMS_WIDTH, width - column), TW_PANEL_COLUMNS);
        tile.right = (const char *)(values + column * TW_KEY_BLOCK);
        tile.sums = (char *)(state->result.outputs + first_row * job->plan.width + column);
        tw_multiply_tiles(job->set->f32, &tile);
    }
}

static void attend_packed(const sweep *state, int64_t first_row, int rows, uint64_t seen) {
    _Alignas(TW_CACHE_LINE) float scores[MAX_TILE_ROWS * TW_KEY_BLOCK];
    int64_t keys = tw_seen_end(seen);
    tw_tile tile = state->keys;
    tile.rows = rows;
    tile.panels = (int)tw_ceil_div(keys, TW_PANEL_COLUMNS);
    tile.left = state->workspace + first_row * tile.left_stride;
    tile.sums = (char *)scores;
    tw_multiply_tiles(state->key_kernel, &tile);
    weigh_scores(state, first_row, rows, keys, scores);
    add_packed_values(state, first_row, rows, keys, scores);
}

/* Keys and values are mostly laid out alike. Then reading a block's keys can prefetch its values,
 * and reading those the next block's keys, and memory is never idle. */
static void attend_in_place(const sweep *state, int64_t first_row, int rows, uint64_t seen) {
    const attention_job *job = state->job;
    const tw_tensor *k = job->args->k, *v = job->args->v;
    tw_span keys = cache_block(state, k), values = cache_block(state, v);
    uintptr_t to_values = (uintptr_t)values.data - (uintptr_t)keys.data;
    uintptr_t block_bytes = (uintptr_t)(TW_KEY_BLOCK * k->strides[2] * tw_float_size(k->dtype));
    bool alike = k->strides[2] == v->strides[2];
    bool last = state->first_key + TW_KEY_BLOCK >= state->end_key;

    _Alignas(TW_CACHE_LINE) float scores[TW_CACHE_TILE_ROWS * TW_KEY_BLOCK];
    tw_cache_tile tile = {.rows = rows,
                          .seen = seen,
                          .cache = keys,
                          .cache_stride = k->strides[2],
                          .width = job->plan.depth,
                          .ahead = alike ? to_values : 0,
                          .scores = scores,
                          .vectors =
                              (float *)(state->workspace + first_row * job->plan.query_stride),
                          .vectors_stride = job->plan.query_stride / FLOAT_SIZE};
    job->set->attention->score_keys(&tile);
    weigh_scores(state, first_row, rows, tw_seen_end(seen), scores);

    tile.cache = values;
    tile.cache_stride = v->strides[2];
    tile.width = tw_row_width(v);
    tile.ahead = alike && !last ? block_bytes - to_values : 0;
    tile.vectors = state->result.outputs + first_row * job->plan.width;
    tile.vectors_stride = job->plan.width;
    job->set->attention->add_values(&tile);
}

static void attend_key_block(sweep *state) {
    bool in_place = state->job->plan.in_place;
    int64_t tile_rows = state->job->plan.tile_rows;
    uint64_t any = find_seen(state);
    if (!any) return;
    if (!in_place) {
        pack_keys(state, tw_seen_end(any));
        pack_values(state, any);
    }
    for (int64_t first_row = 0; first_row < state->block.rows; first_row += tile_rows) {
        int rows = (int)tw_min(tile_rows, state->block.rows - first_row);
        uint64_t seen = 0;
        for (int row = 0; row < rows; row++)
            seen |= state->seen[first_row + row];
        if (!seen) continue;
        if (in_place)
            attend_in_place(state, first_row, rows, seen);
        else
            attend_packed(state, first_row, rows, seen);
    }
}

static float total_of(const tw_running_softmax *softmax) {
    float total = 0;
    for (int lane = 0; lane < TW_TOTAL_LANES; lane++)
        total += softmax->totals[lane];
    return total;
}

/* A total of 0 means that the query saw no key. Its outputs are 0 too, so dividing gives NaN. */
static void store_row(const attention_job *job, const row_block *block, int64_t row, void *outputs,
                      float total) {
    query at = query_at(job, block, row);
    tw_span out = row_at(job->args->out, block->batch, at.head, at.token);
    int64_t width = tw_row_width(job->args->out);
    if (total == 0 && !job->args->blind_is_nan) {
        memset(out.data, 0, (size_t)(width * tw_float_size(out.dtype)));
        return;
    }
    tw_scaling scaling = {.factor = 1 / total};
    job->set->rows->scale(out, (tw_span){outputs, TW_F32}, &scaling, width);
}

static void sweep_task(void *argument, int64_t task, int thread) {
    const attention_job *job = argument;
    const attention_plan *plan = &job->plan;
    sweep state; /* not cleared: it is large, and few of its rows may be in use */
    state.job = job;
    state.block = block_at(job, task / job->parts);
    state.result = result_at(job, job->parts > 1 ? task : thread);
    state.workspace = job->scratch + plan->workspaces_offset + thread * plan->workspace_bytes;

    tw_interval keys = begin_sweep(&state);
    int64_t part_begin = job->visibility.begin + task % job->parts * job->part_keys;
    state.end_key = tw_min(keys.end, part_begin + job->part_keys);
    state.first_key = tw_max(keys.begin - keys.begin % TW_KEY_BLOCK, part_begin);
    for (; state.first_key < state.end_key; state.first_key += TW_KEY_BLOCK)
        attend_key_block(&state);

    if (job->parts > 1) return;
    for (int64_t row = 0; row < state.block.rows; row++)
        store_row(job, &state.block, row, state.result.outputs + row * plan->width,
                  total_of(&state.result.softmaxes[row]));
}

/* Brings a row's parts to one maximum, and adds them up in the first part's outputs. */
static void merge_row(const attention_job *job, int64_t index, const row_block *block,
                      int64_t row) {
    int64_t first = index * job->parts, width = job->plan.width;
    float max = -INFINITY, total = 0;
    for (int64_t part = 0; part < job->parts; part++)
        max = fmaxf(max, result_at(job, first + part).softmaxes[row].max);

    tw_span merged = {result_at(job, first).outputs + row * width, TW_F32};
    for (int64_t part = 0; part < job->parts; part++) {
        block_result result = result_at(job, first + part);
        const tw_running_softmax *softmax = &result.softmaxes[row];
        tw_span outputs = {result.outputs + row * width, TW_F32};
        float factor = softmax->max == max ? 1 : expf(softmax->max - max);
        total += factor * total_of(softmax);
        if (part == 0)
            job->set->rows->scale(merged, outputs, &(tw_scaling){.factor = factor}, width);
        else
            job->set->rows->muls_add(merged, outputs, merged, factor, width);
    }
    store_row(job, block, row, merged.data, total);
}

static void merge_task(void *argument, int64_t task, int thread) {
    (void)thread;
    const attention_job *job = argument;
    row_block block = block_at(job, task);
    for (int64_t row = 0; row < block.rows; row++)
        merge_row(job, task, &block, row);
}

/* Runs the tasks on the calling thread if their `work` is too small for the pool. */
static void run_tasks(const tw_machine *machine, int64_t work, int64_t count, tw_task *task,
                      attention_job *job) {
    tw_machine alone = tw_one_thread(machine);
    tw_run_tasks(tw_task_count(machine, work) > 1 ? machine : &alone, count, task, job);
}

void tw_attention(const tw_machine *machine, const tw_attention_args *args) {
    attention_job job = {.set = machine->set,
                         .args = args,
                         .scratch = machine->scratch,
                         .plan = make_plan(machine, args)};
    const attention_plan *plan = &job.plan;
    if (plan->blocks == 0) return;
    job.visibility = tw_find_visibility(machine, args, job.scratch);

    int64_t keys = tw_max(job.visibility.end - job.visibility.begin, 1);
    int64_t wanted_parts = tw_min(plan->max_parts, tw_ceil_div(keys, KEYS_WORTH_A_PART));
    job.part_keys = tw_round_up(tw_ceil_div(keys, wanted_parts), TW_KEY_BLOCK);
    job.parts = tw_ceil_div(keys, job.part_keys);

    int64_t tasks = plan->blocks * job.parts;
    int64_t tiles = plan->blocks * tw_ceil_div(plan->block_rows, plan->tile_rows);
    run_tasks(machine, 2 * tiles * keys * (plan->depth + plan->width), tasks, sweep_task, &job);
    if (job.parts > 1)
        run_tasks(machine, 2 * tasks * plan->block_rows * plan->width, plan->blocks, merge_task,
                  &job);
}
