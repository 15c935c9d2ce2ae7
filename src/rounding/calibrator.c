#include "rounding/calibrator.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "kernels/walk.h"
#include "rounding/candidates.h"

/* Any change at all moves a bf16 model's later roundings, which adds about as much to the outcome
 * as one layer's 4 bits do. So the noise is this many times as strong. */
static const double AMPLIFICATION = 8;

static const double ROUNDING_SHARE = 0.85; /* of the time; the trials take the rest */

typedef enum phase { WAITING, SURVEYING, ROUNDING, TRYING, ENDED } phase;

typedef struct weight {
    uint64_t key;
    int layer;                /* once it is rounded */
    tw_candidates candidates; /* zeros until then */
} weight;

typedef struct layer {
    uint64_t key;
    double harm; /* to the outcome, at the narrowest width */
} layer;

typedef struct outcome {
    float *values;
    int64_t count;
} outcome;

struct tw_calibrator {
    tw_arena arena;
    phase phase;
    TW_VECTOR(weight) weights;
    TW_VECTOR(layer) layers;
    int64_t elements, rounded_elements;
    outcome exact, latest;
    int tried; /* the layer that gets the noise */

    tw_arena statistics; /* holds the Hessian of one layer */
    tw_hessian hessian;
    uint64_t hessian_key;
    tw_arena work;
};

tw_calibrator *tw_calibrator_create(tw_error *error) {
    tw_calibrator *made = calloc(1, sizeof *made);
    if (!made) (void)tw_fail_memory(error);
    return made;
}

static void forget_statistics(tw_calibrator *c) {
    tw_arena_free(&c->statistics);
    c->hessian_key = 0;
}

void tw_calibrator_free(tw_calibrator *calibrator) {
    if (!calibrator) return;
    forget_statistics(calibrator);
    tw_arena_free(&calibrator->arena);
    free(calibrator->exact.values);
    free(calibrator->latest.values);
    free(calibrator);
}

/* Linears */

typedef struct sighting {
    tw_calibrator *calibrator;
    const tw_machine *machine;
    const tw_seen_linear *linear;
    weight *weight;
    int64_t matrix;
    tw_interval rows;
} sighting;

static weight *find_weight(const tw_calibrator *c, uint64_t key) {
    for (int i = 0; i < c->weights.count; i++)
        if (c->weights.items[i].key == key) return &c->weights.items[i];
    return NULL;
}

static bool note_weight(void *context) {
    sighting *s = context;
    tw_calibrator *c = s->calibrator;
    const int at = TW_PUSH(&c->arena, c->weights, ((weight){s->linear->key, .layer = -1}));
    s->weight = &c->weights.items[at];
    c->elements += tw_tensor_elements(s->linear->weight);
    return true;
}

static bool make_room(void *context) {
    const sighting *s = context;
    tw_calibrator *c = s->calibrator;
    int at = 0;
    while (at < c->layers.count && c->layers.items[at].key != s->linear->layer_key)
        at++;
    if (at == c->layers.count)
        TW_PUSH(&c->arena, c->layers, ((layer){.key = s->linear->layer_key}));
    s->weight->candidates = tw_make_candidates(&c->arena, s->linear->key, s->linear->weight);
    s->weight->layer = at;
    return true;
}

/* The inputs of the rows, as a row-major matrix. */
static tw_tensor inputs_of(const sighting *s, tw_arena *arena) {
    tw_tensor x = *s->linear->x;
    if (s->linear->ends) {
        x.data = tw_position_address(&x, 1, tw_length(s->rows) > 0 ? s->rows.begin : 0);
        x.shape[0] = tw_length(s->rows);
    }
    void *data = tw_arena_alloc(arena, (size_t)tw_tensor_elements(&x) + 1, tw_dtype_size(x.dtype));
    const tw_tensor dense = tw_tensor_dense(data, x.dtype, x.rank, x.shape);
    tw_copy(s->machine, &dense, &x);
    return tw_matrix(data, x.dtype, tw_length(s->rows), tw_row_width(&x), tw_row_width(&x));
}

static bool gather_statistics(void *context) {
    const sighting *s = context;
    tw_calibrator *c = s->calibrator;
    const tw_tensor x = inputs_of(s, &c->statistics);
    c->hessian = tw_factor_hessian(s->machine, &c->statistics, &x);
    c->hessian_key = s->linear->ends ? 0 : s->linear->layer_key;
    return true;
}

static bool round_matrix(void *context) {
    const sighting *s = context;
    tw_calibrator *c = s->calibrator;
    const double share = (double)tw_length(s->rows) / (double)tw_row_count(s->linear->x);
    tw_round_candidates(s->machine, &c->work, &s->weight->candidates, &c->hessian,
                        s->linear->weight, s->matrix, share);
    return true;
}

static bool round_weight(sighting *s, tw_error *error) {
    tw_calibrator *c = s->calibrator;
    const tw_tensor *ends = s->linear->ends;
    bool done = tw_arena_try(&c->arena, make_room, s, error);
    for (; done && s->matrix < s->weight->candidates.matrices; s->matrix++) {
        s->rows = (tw_interval){s->rows.end, ends ? (int64_t)tw_tensor_get(ends, s->matrix)
                                                  : tw_row_count(s->linear->x)};
        if (ends || c->hessian_key != s->linear->layer_key) {
            forget_statistics(c);
            done = tw_arena_try(&c->statistics, gather_statistics, s, error);
        }
        done = done && tw_arena_try(&c->work, round_matrix, s, error);
        tw_arena_free(&c->work);
    }
    c->rounded_elements += tw_tensor_elements(s->linear->weight);
    return done;
}

static void add_noise(const weight *w, const tw_tensor *result) {
    uint64_t state = w->key;
    for (int64_t i = 0, count = tw_tensor_elements(result); i < count; i++) {
        const double size =
            AMPLIFICATION * sqrtf(w->candidates.column_errors[i % w->candidates.rows]);
        tw_tensor_set(result, i, tw_tensor_get(result, i) + (tw_chance(&state, 50) ? size : -size));
    }
}

/* A weight that several linears share is rounded for the first. */
bool tw_calibrator_see_linear(tw_calibrator *calibrator, const tw_machine *machine,
                              const tw_seen_linear *linear, tw_error *error) {
    if (calibrator->phase == WAITING || tw_tensor_elements(linear->result) == 0) return true;
    sighting s = {calibrator, machine, linear, .weight = find_weight(calibrator, linear->key)};
    if (!s.weight && !tw_arena_try(&calibrator->arena, note_weight, &s, error)) return false;
    if (calibrator->phase == TRYING && s.weight->layer == calibrator->tried)
        add_noise(s.weight, linear->result);
    return calibrator->phase != ROUNDING || s.weight->layer >= 0 || round_weight(&s, error);
}

/* Outcomes */

/* Of a model that is several graphs, the last one's counts. */
bool tw_calibrator_see_outcome(tw_calibrator *calibrator, const tw_machine *machine,
                               const tw_tensor *seen, tw_error *error) {
    if (calibrator->phase != SURVEYING && calibrator->phase != TRYING) return true;
    outcome *kept = calibrator->phase == SURVEYING ? &calibrator->exact : &calibrator->latest;
    const int64_t count = tw_tensor_elements(seen);
    free(kept->values);
    *kept = (outcome){.values = calloc((size_t)count + 1, sizeof(float))};
    if (!kept->values) return tw_fail_memory(error);
    kept->count = count;
    const tw_tensor dense = tw_tensor_dense(kept->values, TW_F32, seen->rank, seen->shape);
    tw_copy(machine, &dense, seen);
    return true;
}

static bool end_trial(tw_calibrator *c, tw_error *error) {
    if (c->latest.count != c->exact.count)
        return tw_fail(error, TW_ERROR_INPUT, "calibration needs the same excerpt at each run");
    double harm = 0;
    for (int64_t i = 0; i < c->exact.count; i++) {
        const double change = (double)c->latest.values[i] - c->exact.values[i];
        if (isfinite(c->exact.values[i])) harm += isfinite(change) ? change * change : 1e30;
    }
    c->layers.items[c->tried++].harm = harm;
    return true;
}

bool tw_calibrator_next(tw_calibrator *calibrator, tw_rounding_run *run, tw_error *error) {
    forget_statistics(calibrator);
    if (calibrator->phase == TRYING && !end_trial(calibrator, error)) return false;
    if (calibrator->phase < TRYING) calibrator->phase++;
    if (calibrator->phase == TRYING && calibrator->tried == calibrator->layers.count)
        calibrator->phase = ENDED;
    *run = calibrator->phase == ROUNDING ? TW_RUN_WHOLE
           : calibrator->phase == ENDED  ? TW_RUN_NO_MORE
                                         : TW_RUN_EXCERPT;
    return true;
}

double tw_calibrator_progress(const tw_calibrator *calibrator) {
    const tw_calibrator *c = calibrator;
    if (c->phase < TRYING)
        return ROUNDING_SHARE * (double)c->rounded_elements / (double)tw_max(c->elements, 1);
    return 1 - (1 - ROUNDING_SHARE) * (c->layers.count - c->tried) / fmax(c->layers.count, 1);
}

/* The result */

typedef struct saving {
    tw_calibrator *calibrator;
    double bits;
    const char *path;
    tw_error *error;
} saving;

/* A layer's harm is taken to follow its own error from one width to another. */
static tw_width_choice *choose_widths(tw_calibrator *c, double bits) {
    tw_width_choice *choices = TW_NEW(&c->arena, tw_width_choice, c->layers.count + 1);
    for (const weight *w = c->weights.items; w && w < c->weights.items + c->weights.count; w++) {
        for (int width = 0; w->layer >= 0 && width < TW_WIDTHS; width++) {
            choices[w->layer].bits[width] += tw_candidate_bits(&w->candidates, width);
            choices[w->layer].losses[width] += w->candidates.errors[width];
        }
    }
    for (int i = 0; i < c->layers.count; i++)
        for (int width = TW_WIDTHS - 1; width >= 0; width--)
            choices[i].losses[width] *= c->layers.items[i].harm / choices[i].losses[0];
    tw_share_bits(choices, c->layers.count, bits * (double)c->rounded_elements);
    return choices;
}

static bool save(void *context) {
    const saving *s = context;
    tw_calibrator *c = s->calibrator;
    const tw_width_choice *choices = choose_widths(c, s->bits);
    tw_rounded_weight *chosen = TW_NEW(&c->arena, tw_rounded_weight, c->weights.count + 1);
    int count = 0;
    for (int i = 0; i < c->weights.count; i++) {
        const weight *w = &c->weights.items[i];
        if (w->layer >= 0 && choices[w->layer].chosen < TW_STORED_WIDTHS)
            chosen[count++] = w->candidates.rounded[choices[w->layer].chosen];
    }
    return tw_write_roundings(s->path, chosen, count, s->error);
}

bool tw_calibrator_save(tw_calibrator *calibrator, double bits, const char *path, tw_error *error) {
    if (calibrator->phase != ENDED)
        return tw_fail(error, TW_ERROR_INPUT, "the calibration wants more runs");
    return tw_arena_try(&calibrator->arena, save, &(saving){calibrator, bits, path, error}, error);
}
