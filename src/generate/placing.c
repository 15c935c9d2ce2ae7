#include "generate/placing.h"

#include <stdlib.h>

bool tw_placer_open(tw_placer *placer, tw_error *error) {
    const tw_graph *graph = placer->graphs->placing;
    const int count = graph->last->operand_count;
    placer->outputs = calloc(2 * (size_t)count + (size_t)graph->inputs.count, sizeof(tw_tensor));
    if (!placer->outputs) return tw_fail_memory(error);
    placer->output_count = count;
    placer->parts = placer->outputs + count;
    placer->inputs = placer->parts + count;
    placer->engine = tw_engine_create(&(tw_option){"threads", "1"}, 1, error);
    if (placer->engine) placer->program = tw_compile(placer->engine, graph, error);
    return placer->program != NULL;
}

static void free_outputs(tw_placer *placer) {
    for (int i = 0; i < placer->output_count; i++) {
        free(placer->outputs[i].data);
        placer->outputs[i].data = NULL;
    }
}

void tw_placer_close(tw_placer *placer) {
    free_outputs(placer);
    free(placer->outputs);
    tw_program_free(placer->program);
    tw_engine_free(placer->engine);
}

static void set_symbols(const tw_placer *placer, int64_t tokens, int64_t width, int64_t *symbols) {
    symbols[placer->runner->symbols[TW_STEP_BATCH]] = 1;
    symbols[placer->runner->symbols[TW_STEP_TOKENS]] = tokens;
    symbols[placer->runner->symbols[TW_STEP_CAPACITY]] = width;
}

bool tw_placer_reserve(tw_placer *placer, int64_t tokens, int64_t width, tw_error *error) {
    int64_t symbols[TW_STEP_SYMBOLS];
    set_symbols(placer, tokens, width, symbols);
    free_outputs(placer);
    for (int i = 0; i < placer->output_count; i++)
        if (!tw_allocate_like(tw_operand(placer->graphs->placing->last, i), symbols,
                              &placer->outputs[i], error))
            return false;
    return true;
}

static tw_tensor rows_of(tw_tensor whole, int axis, int64_t first, int64_t count) {
    whole.data =
        (char *)whole.data + (size_t)(first * whole.strides[axis]) * tw_dtype_size(whole.dtype);
    whole.shape[axis] = count;
    return whole;
}

static bool place(tw_placer *placer, const tw_step_context *context, int64_t count,
                  int64_t first_row, int64_t width, tw_error *error) {
    const tw_graph *graph = placer->graphs->placing;
    int64_t symbols[TW_STEP_SYMBOLS];
    set_symbols(placer, count, width, symbols);
    tw_tensor given[TW_STEP_ROLES] = {0};
    bool ran = true;
    for (int i = 0; ran && i < graph->inputs.count; i++) {
        const tw_binding binding = placer->graphs->placing_inputs[i];
        if (binding.kind == TW_BIND_WEIGHT) {
            placer->inputs[i] = placer->runner->model->inputs.items[binding.index].tensor;
            continue;
        }
        ran = tw_allocate_like(graph->inputs.items[i], symbols, &given[binding.index], error) &&
              tw_step_fill(context, TW_STEP_ROLE_NAMES[binding.index], &given[binding.index]);
        placer->inputs[i] = given[binding.index];
    }
    for (int i = 0; i < placer->output_count; i++)
        placer->parts[i] =
            rows_of(placer->outputs[i], placer->graphs->placed[i].token_axis, first_row, count);
    ran = ran && tw_program_run(placer->program, placer->inputs, graph->inputs.count, placer->parts,
                                placer->output_count, NULL, error);
    for (int role = 0; role < TW_STEP_ROLES; role++)
        free(given[role].data);
    return ran;
}

bool tw_place_entry(tw_placer *placer, const tw_batch_entry *entry, int64_t first_row,
                    int64_t width, tw_error *error) {
    const int64_t length = entry->past + entry->count;
    bool *is_token = malloc((size_t)length), is_padded = false;
    if (!is_token) return tw_fail_memory(error);
    for (int64_t i = 0; i < length; i++)
        is_padded |= !(is_token[i] = entry->tokens[i] != TW_NO_TOKEN);
    const tw_step_context context = {entry->past, length, .is_token = is_padded ? is_token : NULL};
    const bool ran = place(placer, &context, entry->count, first_row, width, error);
    if (!ran) tw_explain_length(placer->runner->model, length, error);
    free(is_token);
    return ran;
}

/* Probes */

/* The length that the model was made for, within what a probe can afford. */
static int64_t far_length(const tw_placer *placer) {
    enum { UNSTATED = 1 << 13, MOST = 1 << 18 };
    const int64_t stated = placer->runner->model->decoder.max_length;
    return stated > 0 ? tw_min(stated, MOST) : UNSTATED;
}

static bool probe(tw_placer *placer, int64_t past, int64_t count, int64_t length, tw_error *error) {
    return tw_placer_reserve(placer, count, length + 1, error) &&
           place(placer, &(tw_step_context){.past_length = past, .length = length}, count, 0,
                 length + 1, error);
}

/* By attention's own rule. */
static bool hides(const tw_tensor *mask, int64_t index) {
    const double entry = tw_tensor_get(mask, index);
    return mask->dtype == TW_BOOL ? entry == 0 : entry <= -0x1p127;
}

/* Of the last probe's first token, or its second, without the keys after `position`. */
static uint64_t digest_row(const tw_placer *placer, int64_t row, int64_t position,
                           bool *sees_ahead) {
    uint64_t digest = 0;
    for (int i = 0; i < placer->output_count; i++) {
        const tw_placed *placed = &placer->graphs->placed[i];
        tw_tensor own = rows_of(placer->outputs[i], placed->token_axis, row, 1);
        if (placed->is_mask) {
            *sees_ahead |= !hides(&own, position + 1);
            own.shape[own.rank - 1] = position + 1;
        }
        for (int64_t e = 0; e < tw_tensor_elements(&own); e++) {
            const double value = tw_tensor_get(&own, e);
            digest = tw_hash_mix(digest, tw_hash_bytes((const char *)&value, sizeof value));
        }
    }
    return digest;
}

bool tw_placer_check(tw_placer *placer, tw_error *error) {
    bool sees_ahead = false;
    if (!probe(placer, 1, 1, 2, error)) return false;
    const uint64_t at_the_end = digest_row(placer, 0, 1, &sees_ahead);
    if (!probe(placer, 0, 2, 2 * far_length(placer), error)) return false;
    if (digest_row(placer, 1, 1, &sees_ahead) != at_the_end)
        return tw_fail(error, TW_ERROR_UNSUPPORTED,
                       "its positions depend on the sequence's length");
    return !sees_ahead ||
           tw_fail(error, TW_ERROR_UNSUPPORTED, "its masks do not hide later tokens");
}

/* How far back any head of that row sees. */
static int64_t reach_of(const tw_placer *placer, int output, int64_t row, int64_t position) {
    const tw_tensor own =
        rows_of(placer->outputs[output], placer->graphs->placed[output].token_axis, row, 1);
    const int64_t width = own.shape[own.rank - 1];
    int64_t first = position;
    for (int64_t start = 0; start < tw_tensor_elements(&own); start += width)
        for (int64_t key = 0; key < first; key++)
            if (!hides(&own, start + key)) first = key;
    return position + 1 - first;
}

/* A window is the same for neighbours, which a chunk of chunked attention is not. Should a mask
 * see further after all, attention finds no page there and fails. */
bool tw_placer_find_windows(tw_placer *placer, int64_t *windows, tw_error *error) {
    const int64_t length = tw_max(far_length(placer), 2);
    if (!probe(placer, length - 2, 2, length, error)) return false;
    for (int i = 0; i < placer->output_count; i++) {
        if (!placer->graphs->placed[i].is_mask) continue;
        const int64_t reach = reach_of(placer, i, 1, length - 1);
        windows[i] = reach == reach_of(placer, i, 0, length - 2) ? reach : 0;
    }
    free_outputs(placer);
    return true;
}
