#include "passes/observers.h"

static const char *const POSITIONAL[6] = {0};
static const tw_foreign RANGE = {TW_RANGE_OBSERVER, POSITIONAL, -1, .ordered = true};
static const tw_foreign LINEAR = {TW_LINEAR_OBSERVER, POSITIONAL, -1, .ordered = true};
static const tw_foreign OUTCOME = {TW_OUTCOME_OBSERVER, POSITIONAL, -1, .ordered = true};

bool tw_is_observer(const tw_node *node) {
    return node->foreign == &RANGE || node->foreign == &LINEAR || node->foreign == &OUTCOME;
}

int tw_input_number(const tw_graph *graph, const tw_value *input) {
    int number = 0;
    while (graph->inputs.items[number] != input)
        number++;
    return number;
}

uint64_t tw_weight_key_of(const tw_graph *graph, const tw_node *linear, const uint64_t *digests) {
    const tw_value *weight = tw_operand(linear, 1);
    uint64_t key = digests ? digests[tw_input_number(graph, tw_value_base(weight))] : 0;
    for (; tw_is_view(weight->node); weight = tw_operand(weight->node, 0))
        for (int i = 1; i < weight->node->arg_count; i++)
            key = tw_hash_mix(key + weight->node->op->code, tw_arg_hash(weight->node->args[i]));
    return key >> 1 | 1;
}

void tw_observe_range(tw_graph *graph, tw_node *linear) {
    const int weight = tw_input_number(graph, tw_value_base(tw_operand(linear, 1)));
    const tw_arg args[] = {linear->args[0], TW_INT(weight)};
    tw_graph_insert(graph, linear, &TW_OPS[TW_OP_FOREIGN], args, 2, NULL, 0)->foreign = &RANGE;
}

/* That of an earlier observer of the same x, or else `own`. */
static tw_arg first_key(const tw_value *x, tw_arg own) {
    TW_FOR_USES (use, x) {
        if (use->user->foreign == &LINEAR && tw_operand(use->user, 1) == x)
            return use->user->args[use->user->arg_count - 1];
    }
    return own;
}

void tw_observe_linear(tw_graph *graph, tw_node *linear, const uint64_t *digests) {
    const tw_arg key = TW_INT((int64_t)tw_weight_key_of(graph, linear, digests));
    const tw_type *type = &linear->results->type;
    tw_node *copy =
        tw_graph_insert(graph, linear, linear->op, linear->args, linear->arg_count, type, 1);
    tw_arg args[6] = {TW_TENSOR(copy->results), linear->args[0], linear->args[1]};
    int count = 3;
    if (linear->op->traits & TW_TRAIT_GROUPED) args[count++] = tw_node_arg(linear, "ends");
    args[count++] = key;
    args[count++] = first_key(tw_operand(linear, 0), key);
    tw_node *observer =
        tw_graph_insert(graph, linear, &TW_OPS[TW_OP_FOREIGN], args, count, type, 1);
    observer->foreign = &LINEAR;
    tw_value_replace(linear->results, observer->results);
    tw_graph_remove(graph, linear);
}

void tw_observe_outcome(tw_graph *graph, const tw_node *head) {
    const tw_value *outcome = head ? tw_value_base(tw_operand(head, 0)) : NULL;
    for (int i = 0; !outcome && i < graph->last->operand_count; i++)
        if (tw_dtype_is_float(tw_operand(graph->last, i)->type.dtype))
            outcome = tw_operand(graph->last, i);
    if (!outcome) return;
    const tw_arg arg = TW_TENSOR((tw_value *)outcome);
    tw_graph_insert(graph, graph->last, &TW_OPS[TW_OP_FOREIGN], &arg, 1, NULL, 0)->foreign =
        &OUTCOME;
}
