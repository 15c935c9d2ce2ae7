/* Lowering the float linear, alone, grouped or with an all-reduce. */
#include "runtime/lower.h"

enum { OUT, X = TW_REDUCTION_PLACES, BIAS, ENDS, SCRATCH, PACKED, PIECES };

typedef struct product {
    const tw_step *step;
    tw_run *run;
} product;

static size_t matrix_bytes(const tw_machine *machine, const tw_tensor *weight) {
    return tw_packed_size(machine, weight->dtype, weight->shape[weight->rank - 2],
                          weight->shape[weight->rank - 1]);
}

/* The pieces are those of one matrix, or there is one, a stack of matrices. */
static bool pack_pieces(const tw_weight_key *key, void *packed, void *context) {
    const tw_machine *machine = &((tw_run *)context)->machine;
    const tw_tensor *stack = key->pieces;
    if (stack->rank == 2) tw_pack_weight(machine, packed, key->pieces, key->count);
    for (int64_t i = 0; stack->rank == 3 && key->bytes > 0 && i < stack->shape[0]; i++) {
        const tw_tensor matrix = tw_view_matrix(stack, i);
        tw_pack_weight(machine, (char *)packed + (size_t)i * matrix_bytes(machine, stack), &matrix,
                       1);
    }
    return true;
}

static bool run_kernel(const tw_step *step, tw_run *run, const tw_linear_args *args) {
    const tw_tensor *ends = tw_step_tensor(step, ENDS);
    if (ends && !tw_check_groups(ends, args->x, run->error)) return false;
    if (ends)
        tw_grouped_linear(
            &run->machine, args,
            &(tw_row_groups){ends, matrix_bytes(&run->machine, &step->tensors[PIECES])});
    else
        tw_linear(&run->machine, args);
    return true;
}

static bool multiply(const tw_step *step, tw_run *run, const tw_tensor *x, const tw_tensor *out) {
    const tw_tensor *fresh = tw_step_tensor(step, PACKED);
    tw_linear_args args = {x, NULL, tw_step_tensor(step, BIAS), out};
    args.packed = fresh ? fresh->data
                        : tw_weights_lock(run->weights, step->detail, pack_pieces, run, run->error);
    if (!args.packed) return false;
    const bool done = run->only_packs || run_kernel(step, run, &args);
    if (!fresh) tw_weights_unlock(run->weights);
    return done;
}

static bool multiply_rows(void *context, tw_interval rows, void *into) {
    const product *job = context;
    tw_tensor x = tw_view_rows(&job->step->tensors[X], rows),
              out = tw_view_rows(job->step->tensors, rows);
    out.data = into;
    return multiply(job->step, job->run, &x, &out);
}

/* A weight that is no parameter has a place to be packed into at every run. */
static bool run_linear(const tw_step *step, tw_run *run) {
    const tw_tensor *t = step->tensors;
    run->machine.scratch = t[SCRATCH].data;
    if (tw_step_tensor(step, PACKED)) pack_pieces(step->detail, t[PACKED].data, run);
    if (step->node->op->family == TW_FAMILY_LINEAR) return multiply(step, run, &t[X], &t[OUT]);
    return tw_run_reduction(
        step, run, (tw_reduction){.produce = multiply_rows, .context = &(product){step, run}});
}

static bool stays_packed(const tw_lowering *l, const tw_value *piece) {
    const tw_buffer *buffer = l->places[piece->id].buffer;
    return buffer->kind == TW_BUFFER_INPUT && tw_value_is_weight(piece) &&
           l->operands->inputs[buffer->index].identity != 0;
}

static size_t scratch_bytes(const tw_lowering *l, const tw_place *places) {
    const tw_tensor *x = &places[X].tensor, *out = &places[OUT].tensor;
    if (places[ENDS].buffer)
        return tw_grouped_linear_scratch(l->machine, &(tw_linear_args){.x = x, .out = out},
                                         &(tw_row_groups){.ends = &places[ENDS].tensor});
    if (tw_node_is(l->node, TW_OP_LINEAR))
        return tw_linear_scratch(l->machine, &(tw_linear_args){.x = x});
    size_t most = 0;
    for (int longer = 0; longer < 2; longer++) {
        tw_tensor tile = tw_view_rows(x, tw_sample_tile(out, longer));
        size_t bytes = tw_linear_scratch(l->machine, &(tw_linear_args){.x = &tile});
        if (bytes > most) most = bytes;
    }
    return most;
}

/* The forms with an all-reduce take the weight transposed. Turned back, it finds the packed copy
 * that the plain linear of another range has made. */
void tw_lower_linear(tw_lowering *l) {
    const tw_value *weight = tw_operand(l->node, 1);
    const bool plain = l->node->op->family == TW_FAMILY_LINEAR, folded = tw_is_folded(weight->node);
    const int count = folded ? weight->node->operand_count : 1;
    tw_place *places = TW_NEW(&l->schedule->arena, tw_place, PIECES + count);
    tw_weight_key *key = TW_NEW(&l->schedule->arena, tw_weight_key, 1);
    bool kept = true;
    for (int i = 0; i < count; i++) {
        const tw_value *piece = folded ? tw_operand(weight->node, i) : weight;
        places[PIECES + i] = l->places[piece->id];
        key->recipe = tw_hash_mix(key->recipe, places[PIECES + i].offset);
        kept &= stays_packed(l, piece);
    }
    if (!plain) tw_view_swapped(&places[PIECES].tensor, 0, 1);
    tw_tensor whole = plain ? tw_extent(l, weight) : places[PIECES].tensor;
    key->bytes = tw_stack_bytes(l, &whole, matrix_bytes(l->machine, &whole));
    if (!kept) places[PACKED] = tw_scratch(l, key->bytes);

    places[X] = tw_rows(l, l->places[tw_operand(l->node, 0)->id]);
    places[BIAS] = tw_rows(l, tw_argument(l, "bias"));
    places[ENDS] = tw_argument(l, "ends");
    if (plain) {
        places[OUT] = tw_result(l, l->node->results);
    } else {
        places[X] = tw_as_matrix(l, places[X]);
        tw_reduction_places(l, places);
    }
    places[SCRATCH] = tw_scratch(l, scratch_bytes(l, places));
    tw_step *step = tw_add_step(l, run_linear, places, PIECES + count);
    step->key_count = kept ? count : 0;
    step->detail = key;
    key->pieces = &step->tensors[PIECES];
    key->count = count;
}
