/* Lowering the float linears. The weight is one matrix in pieces, or a stack of matrices. */
#include "runtime/lower/gemm.h"

/* Returns how many bytes of `packed` it used. What is spilled follows all the matrices. */
static size_t pack_matrices(const tw_gemm_step *gemm, const tw_machine *machine, char *packed) {
    const tw_weight_key *key = &gemm->key;
    const bool is_stack = key->pieces->rank == 3;
    const int64_t matrices = key->bytes == 0 ? 0 : is_stack ? key->pieces->shape[0] : 1;
    size_t used = (size_t)matrices * gemm->matrix_bytes;
    for (int64_t i = 0; i < matrices; i++) {
        const tw_tensor matrix = tw_view_matrix(key->pieces, i);
        const tw_tensor *pieces = is_stack ? &matrix : key->pieces;
        char *own = packed + (size_t)i * gemm->matrix_bytes;
        if (gemm->args.is_compact)
            used += tw_pack_compact(machine, own, packed + used, pieces, key->count);
        else
            tw_pack_weight(machine, own, pieces, key->count);
    }
    return used;
}

static bool pack_to_keep(const tw_weight_key *key, tw_pages *packed, void *context) {
    (void)key;
    const tw_gemm_call *call = context;
    packed->bytes = pack_matrices(call->step->detail, &call->run->machine, packed->data);
    return true;
}

/* A weight that is no parameter is packed at every run. */
static bool pack_and_run(const tw_step *step, tw_execution *run) {
    pack_matrices(step->detail, &run->machine, step->tensors[PACKED].data);
    return tw_run_gemm_step(step, run);
}

static bool stays_packed(const tw_lowering *l, const tw_value *piece) {
    const tw_buffer *buffer = l->places[piece->id].buffer;
    return buffer->kind == TW_BUFFER_INPUT && tw_value_is_weight(piece) &&
           l->operands->inputs[buffer->index].identity != 0;
}

static void choose_packing(const tw_lowering *l, tw_gemm_step *gemm, const tw_tensor *weight,
                           bool kept) {
    const int64_t n = weight->shape[weight->rank - 2], k = weight->shape[weight->rank - 1];
    const bool is_compact = kept && l->operands->switches.compacts_weights &&
                            tw_can_compact(l->machine, weight->dtype, k);
    gemm->args.is_compact = is_compact;
    gemm->matrix_bytes = is_compact ? tw_compact_size(l->machine, n, k)
                                    : tw_packed_size(l->machine, weight->dtype, n, k);
    gemm->key.bytes =
        tw_stack_bytes(l, weight, gemm->matrix_bytes + (is_compact ? tw_largest_spill(n, k) : 0));
    gemm->pack = pack_to_keep;
}

/* The forms with an all-reduce take the weight transposed. Turned back, it finds the packed copy
 * that the plain linear of another range has made. */
void tw_lower_linear(tw_lowering *l) {
    const tw_value *weight = tw_operand(l->node, 1);
    const bool plain = l->node->op->family == TW_FAMILY_LINEAR, folded = tw_is_folded(weight->node);
    const int count = folded ? weight->node->operand_count : 1;
    tw_place *places = TW_NEW(&l->schedule->arena, tw_place, SOURCES + count);
    tw_gemm_step *gemm = TW_NEW(&l->schedule->arena, tw_gemm_step, 1);
    bool kept = true;
    for (int i = 0; i < count; i++) {
        const tw_value *piece = folded ? tw_operand(weight->node, i) : weight;
        places[SOURCES + i] = l->places[piece->id];
        gemm->key.recipe = tw_hash_mix(gemm->key.recipe, places[SOURCES + i].offset);
        kept &= stays_packed(l, piece);
    }
    if (!plain) tw_view_swapped(&places[SOURCES].tensor, 0, 1);
    tw_tensor whole = plain ? tw_extent(l, weight) : places[SOURCES].tensor;
    choose_packing(l, gemm, &whole, kept);
    if (!kept) places[PACKED] = tw_scratch(l, gemm->key.bytes);

    places[X] = tw_rows(l, l->places[tw_operand(l->node, 0)->id]);
    if (!plain) places[X] = tw_as_matrix(l, places[X]);
    gemm->args.x.values = &places[X].tensor;
    tw_add_gemm_step(l, kept ? tw_run_gemm_step : pack_and_run, gemm, places, count);
}
