/* The selective scan and the gated delta rule. A state's columns do not affect each other, so a
 * task takes some columns of one head through one sequence. It packs them into strips, and each
 * strip stays in the first-level cache for a tile of tokens. */
#include <math.h>
#include <string.h>

#include "kernels/isa/set.h"
#include "kernels/recurrent/sequences.h"
#include "kernels/walk.h"

enum { STRIP = TW_STRIP_COLUMNS, COLUMNS = 4 * STRIP, TILE_TOKENS = 8 };

/* What a tile holds for each token: vectors as long as the state has rows, and as it has columns.
 */
enum { QUERY, KEY, DECAYS, DECAYED_KEY, ROW_VECTORS };
enum { VALUES, STEPS, OUT, COLUMN_VECTORS };

typedef struct job {
    const tw_kernel_set *set;
    const tw_scan_args *args;
    float *scratch;
    int64_t rows, parts; /* of a head's state; a part has COLUMNS */
} job;

typedef struct task {
    const job *job;
    tw_carried sequence;
    int64_t head;
    tw_interval columns;
    float *state, *rates, *tile;
} task;

static int64_t token_floats(int64_t rows) {
    return ROW_VECTORS * tw_round_up(rows, STRIP) + (int64_t)COLUMN_VECTORS * COLUMNS;
}

static int64_t thread_floats(int64_t rows) {
    return 2 * rows * COLUMNS + TILE_TOKENS * token_floats(rows);
}

static float *row_vector(const task *t, int64_t place, int64_t which) {
    const int64_t rows = t->job->rows;
    return t->tile + place * token_floats(rows) + which * tw_round_up(rows, STRIP);
}

static float *column_vector(const task *t, int64_t place, int64_t which) {
    return row_vector(t, place, ROW_VECTORS) + which * COLUMNS;
}

static tw_span floats(float *data) {
    return (tw_span){data, TW_F32};
}

/* Strips */

static float *strip_row(const task *t, float *strips, int64_t row, int64_t column) {
    return strips + column * t->job->rows + row * STRIP;
}

static void move_state(const task *t, bool packs) {
    const tw_tensor *pool = t->job->args->states.pool;
    const int64_t width = tw_length(t->columns);
    float *own = (float *)t->sequence.state.data + t->head * pool->strides[1] + t->columns.begin;
    if (packs && width % STRIP)
        memset(t->state, 0, (size_t)(t->job->rows * COLUMNS) * sizeof(float));
    for (int64_t row = 0; row < t->job->rows; row++, own += pool->strides[2]) {
        for (int64_t column = 0; column < width; column += STRIP) {
            float *packed = strip_row(t, t->state, row, column);
            float *to = packs ? packed : own + column, *from = packs ? own + column : packed;
            if (column + STRIP <= width) /* of a constant size, which is inlined */
                memcpy(to, from, STRIP * sizeof *to);
            else
                memcpy(to, from, (size_t)(width - column) * sizeof *to);
        }
    }
}

static void pack_rates(const task *t) {
    const tw_tensor *rates = t->job->args->rates;
    const float *own = (float *)rates->data + t->head * rates->strides[0];
    memset(t->rates, 0, (size_t)(t->job->rows * COLUMNS) * sizeof(float));
    for (int64_t column = 0; column < tw_length(t->columns); column++) {
        const float *from = own + (t->columns.begin + column) * rates->strides[2];
        float *to = strip_row(t, t->rates, 0, column - column % STRIP) + column % STRIP;
        for (int64_t row = 0; row < t->job->rows; row++)
            to[row * STRIP] = from[row * rates->strides[1]];
    }
}

/* Tokens */

static tw_span head_of(const task *t, const tw_tensor *x, int64_t token) {
    const int64_t sharers = t->job->args->v->shape[2] / x->shape[2];
    return tw_span_at(tw_token_of(x, &t->sequence, token), t->head / sharers * x->strides[2]);
}

static float number_of(const task *t, const tw_tensor *x, int64_t token) {
    return (float)tw_load_double(head_of(t, x, token).data, x->dtype);
}

static void multiply(const task *t, float *x, float factor, int64_t count) {
    t->job->set->rows->scale(floats(x), floats(x), &(tw_scaling){.factor = factor}, count);
}

static void multiply_each(const task *t, float *out, float *x, float *y, int64_t count) {
    tw_map_kernel_for(t->job->set, TW_SCALAR_MUL)(floats(out), (tw_span[]){floats(x), floats(y)},
                                                  count);
}

static void fill(float *x, float value, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        x[i] = value;
}

static void read_rows(const task *t, float *to, const tw_tensor *x, int64_t token, float scale) {
    const job *j = t->job;
    j->set->rows->convert(floats(to), head_of(t, x, token), j->rows);
    if (j->args->normalises)
        scale /= sqrtf(j->set->rows->sum_squares(floats(to), j->rows) + j->args->eps);
    if (scale != 1) multiply(t, to, scale, j->rows);
}

static void read_columns(const task *t, float *to, const tw_tensor *x, int64_t token) {
    const int64_t width = tw_length(t->columns);
    t->job->set->rows->convert(floats(to), tw_span_at(head_of(t, x, token), t->columns.begin),
                               width);
    fill(to + width, 0, tw_round_up(width, STRIP) - width);
}

static void prepare_scan(const task *t, int64_t token, int64_t place) {
    const tw_scan_args *args = t->job->args;
    float *values = column_vector(t, place, VALUES), *steps = column_vector(t, place, STEPS);
    read_rows(t, row_vector(t, place, QUERY), args->q, token, 1);
    if (args->dt->rank == 3) {
        const float step = number_of(t, args->dt, token);
        const float rate = ((float *)args->rates->data)[t->head * args->rates->strides[0]];
        fill(row_vector(t, place, DECAYS), expf(step * rate), t->job->rows);
        multiply(t, values, step, tw_length(t->columns));
        return;
    }
    read_columns(t, steps, args->dt, token);
    multiply_each(t, values, values, steps, tw_length(t->columns));
}

static void prepare_delta_rule(const task *t, int64_t token, int64_t place) {
    const job *j = t->job;
    float *decays = row_vector(t, place, DECAYS), *decayed = row_vector(t, place, DECAYED_KEY);
    read_rows(t, row_vector(t, place, QUERY), j->args->q, token, 1 / sqrtf((float)j->rows));
    if (j->args->g->rank == 3) {
        fill(decays, expf(number_of(t, j->args->g, token)), j->rows);
    } else {
        const tw_span logarithms = head_of(t, j->args->g, token);
        tw_map_kernel_for(j->set, TW_SCALAR_EXP)(floats(decays), &logarithms, j->rows);
    }
    multiply_each(t, decayed, row_vector(t, place, KEY), decays, j->rows);
}

static void run_tile(const task *t, int64_t first, int64_t count) {
    const tw_scan_args *args = t->job->args;
    const int64_t width = tw_length(t->columns);
    float betas[TILE_TOKENS] = {0};
    for (int64_t i = 0; i < count; i++) {
        read_rows(t, row_vector(t, i, KEY), args->k, first + i, 1);
        read_columns(t, column_vector(t, i, VALUES), args->v, first + i);
        (args->dt ? prepare_scan : prepare_delta_rule)(t, first + i, i);
        if (args->beta) betas[i] = number_of(t, args->beta, first + i);
    }
    for (int64_t column = 0; column < width; column += STRIP)
        for (int64_t i = 0; i < count; i++)
            t->job->set->recurrences->advance(&(tw_strip_step){
                .rows = t->job->rows,
                .state = strip_row(t, t->state, 0, column),
                .query = row_vector(t, i, QUERY),
                .key = row_vector(t, i, KEY),
                .decays = row_vector(t, i, DECAYS),
                .values = column_vector(t, i, VALUES) + column,
                .out = column_vector(t, i, OUT) + column,
                .decayed_key = args->beta ? row_vector(t, i, DECAYED_KEY) : NULL,
                .beta = betas[i],
                .rates = t->rates ? strip_row(t, t->rates, 0, column) : NULL,
                .steps = column_vector(t, i, STEPS) + column,
            });
    for (int64_t i = 0; i < count; i++)
        t->job->set->rows->convert(tw_span_at(head_of(t, args->out, first + i), t->columns.begin),
                                   floats(column_vector(t, i, OUT)), width);
}

/* Sequences change fastest, so that each thread's block has as much of a long one. */
static void run_task(void *argument, int64_t number, int thread) {
    const job *j = argument;
    const tw_scan_args *args = j->args;
    const int64_t sequences = tw_sequence_count(&args->states, args->v);
    const int64_t first = number / sequences % j->parts * COLUMNS;
    float *own = j->scratch + thread * thread_floats(j->rows);
    const bool has_rates = args->dt && args->dt->rank == 4;
    const task t = {j,
                    tw_carried_at(&args->states, args->v, number % sequences),
                    number / sequences / j->parts,
                    {first, tw_min(first + COLUMNS, args->v->shape[3])},
                    own,
                    has_rates ? own + j->rows * COLUMNS : NULL,
                    own + 2 * j->rows * COLUMNS};
    const tw_interval tokens = t.sequence.tokens;
    if (has_rates) pack_rates(&t);
    move_state(&t, true);
    for (int64_t token = tokens.begin; token < tokens.end; token += TILE_TOKENS)
        run_tile(&t, token, tw_min(TILE_TOKENS, tokens.end - token));
    move_state(&t, false);
}

size_t tw_scan_scratch(const tw_machine *machine, const tw_scan_args *args) {
    return (size_t)(machine->threads * thread_floats(args->k->shape[3])) * sizeof(float);
}

void tw_scan(const tw_machine *machine, const tw_scan_args *args) {
    const tw_tensor *v = args->v;
    job j = {machine->set, args, machine->scratch, args->k->shape[3],
             tw_ceil_div(v->shape[3], COLUMNS)};
    const int64_t work = tw_tensor_elements(v) * j.rows;
    if (work == 0) return;
    const tw_machine alone = tw_one_thread(machine);
    tw_run_tasks(tw_task_count(machine, work) > 1 ? machine : &alone,
                 tw_sequence_count(&args->states, v) * v->shape[2] * j.parts, run_task, &j);
}
