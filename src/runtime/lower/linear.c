/* Lowering the float linear, alone, grouped or with an all-reduce. */
#include "runtime/lower/lower.h"

enum { OUT, X = TW_REDUCTION_PLACES, BIAS, ENDS, SCRATCH, PACKED, PIECES };

typedef struct product {
    const tw_step *step;
    tw_execution *run;
} product;

/* The weight is one matrix in pieces, or a stack of matrices. */
typedef struct linear_step {
    tw_weight_key key;
    size_t matrix_bytes;
    bool is_compact;
} linear_step;

/* Returns how many bytes of `packed` it used. What is spilled follows all the matrices. */
static size_t pack_matrices(const linear_step *linear, const tw_machine *machine, char *packed) {
    const tw_weight_key *key = &linear->key;
    const bool is_stack = key->pieces->rank == 3;
    const int64_t matrices = key->bytes == 0 ? 0 : is_stack ? key->pieces->shape[0] : 1;
    size_t used = (size_t)matrices * linear->matrix_bytes;
    for (int64_t i = 0; i < matrices; i++) {
        const tw_tensor matrix = tw_view_matrix(key->pieces, i);
        const tw_tensor *pieces = is_stack ? &matrix : key->pieces;
        char *own = packed + (size_t)i * linear->matrix_bytes;
        if (linear->is_compact)
            used += tw_pack_compact(machine, own, packed + used, pieces, key->count);
        else
            tw_pack_weight(machine, own, pieces, key->count);
    }
    return used;
}

static bool pack_to_keep(const tw_weight_key *key, tw_pages *packed, void *context) {
    (void)key;
    const product *job = context;
    tw_pages_trim(packed, pack_matrices(job->step->detail, &job->run->machine, packed->data));
    return true;
}

static bool run_kernel(const tw_step *step, tw_execution *run, const tw_linear_args *args) {
    const tw_row_groups groups = {tw_step_tensor(step, ENDS),
                                  ((const linear_step *)step->detail)->matrix_bytes};
    if (groups.ends && !tw_check_groups(groups.ends, args->x, run->error)) return false;
    if (groups.ends)
        tw_grouped_linear(&run->machine, args, &groups);
    else
        tw_linear(&run->machine, args);
    return true;
}

static bool multiply(const tw_step *step, tw_execution *run, const tw_tensor *x,
                     const tw_tensor *out) {
    const linear_step *linear = step->detail;
    const tw_tensor *fresh = tw_step_tensor(step, PACKED);
    tw_linear_args args = {x, NULL, tw_step_tensor(step, BIAS), out, linear->is_compact};
    args.packed = fresh ? fresh->data
                        : tw_lock_weight(run, &linear->key, pack_to_keep, &(product){step, run});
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
static bool run_linear(const tw_step *step, tw_execution *run) {
    const tw_tensor *t = step->tensors;
    run->machine.scratch = t[SCRATCH].data;
    if (tw_step_tensor(step, PACKED)) pack_matrices(step->detail, &run->machine, t[PACKED].data);
    if (step->node->op->family == TW_FAMILY_LINEAR) return multiply(step, run, &t[X], &t[OUT]);
    return tw_run_reduction(
        step, run, (tw_reduction){.produce = multiply_rows, .context = &(product){step, run}});
}

static bool stays_packed(const tw_lowering *l, const tw_value *piece) {
    const tw_buffer *buffer = l->places[piece->id].buffer;
    return buffer->kind == TW_BUFFER_INPUT && tw_value_is_weight(piece) &&
           l->operands->inputs[buffer->index].identity != 0;
}

static size_t scratch_bytes(const tw_lowering *l, const tw_place *places, bool is_compact) {
    const tw_tensor *x = &places[X].tensor, *out = &places[OUT].tensor;
    tw_linear_args args = {.x = x, .out = out, .is_compact = is_compact};
    if (places[ENDS].buffer)
        return tw_grouped_linear_scratch(l->machine, &args,
                                         &(tw_row_groups){.ends = &places[ENDS].tensor});
    if (tw_node_is(l->node, TW_OP_LINEAR)) return tw_linear_scratch(l->machine, &args);
    size_t most = 0;
    for (int longer = 0; longer < 2; longer++) {
        const tw_tensor tile = tw_view_rows(x, tw_sample_tile(out, longer));
        args.x = &tile;
        size_t bytes = tw_linear_scratch(l->machine, &args);
        if (bytes > most) most = bytes;
    }
    return most;
}

static void choose_packing(const tw_lowering *l, linear_step *linear, const tw_tensor *weight,
                           bool kept) {
    const int64_t n = weight->shape[weight->rank - 2], k = weight->shape[weight->rank - 1];
    linear->is_compact = kept && l->operands->switches.compacts_weights &&
                         tw_can_compact(l->machine, weight->dtype, k);
    linear->matrix_bytes = linear->is_compact ? tw_compact_size(n, k)
                                              : tw_packed_size(l->machine, weight->dtype, n, k);
    linear->key.bytes = tw_stack_bytes(
        l, weight, linear->matrix_bytes + (linear->is_compact ? tw_largest_spill(n, k) : 0));
}

/* The forms with an all-reduce take the weight transposed. Turned back, it finds the packed copy
 * that the plain linear of another range has made. */
void tw_lower_linear(tw_lowering *l) {
    const tw_value *weight = tw_operand(l->node, 1);
    const bool plain = l->node->op->family == TW_FAMILY_LINEAR, folded = tw_is_folded(weight->node);
    const int count = folded ? weight->node->operand_count : 1;
    tw_place *places = TW_NEW(&l->schedule->arena, tw_place, PIECES + count);
    linear_step *linear = TW_NEW(&l->schedule->arena, linear_step, 1);
    tw_weight_key *key = &linear->key;
    bool kept = true;
    for (int i = 0; i < count; i++) {
        const tw_value *piece = folded ? tw_operand(weight->node, i) : weight;
        places[PIECES + i] = l->places[piece->id];
        key->recipe = tw_hash_mix(key->recipe, places[PIECES + i].offset);
        kept &= stays_packed(l, piece);
    }
    if (!plain) tw_view_swapped(&places[PIECES].tensor, 0, 1);
    tw_tensor whole = plain ? tw_extent(l, weight) : places[PIECES].tensor;
    choose_packing(l, linear, &whole, kept);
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
    places[SCRATCH] = tw_scratch(l, scratch_bytes(l, places, linear->is_compact));
    tw_step *step = tw_add_step(l, run_linear, places, PIECES + count);
    step->key_count = kept ? count : 0;
    step->detail = linear;
    key->pieces = &step->tensors[PIECES];
    key->count = count;
}
