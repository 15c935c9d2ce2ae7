/* Lowering a foreign call into a call of the host. */
#include "ir/json.h"
#include "runtime/lower/lower.h"

typedef TW_VECTOR(int64_t) integers;

static void collect_integers(tw_lowering *l, const tw_arg *args, int count, integers *found) {
    for (int i = 0; i < count; i++) {
        if (args[i].kind == TW_ARG_LIST) collect_integers(l, args[i].items, args[i].count, found);
        if (args[i].kind == TW_ARG_SIZE)
            TW_PUSH(&l->schedule->arena, *found, tw_evaluate(l, args[i].size));
    }
}

static bool run_foreign(const tw_step *step, tw_execution *run) {
    if (!run->host || !run->host->call)
        return tw_fail(run->error, TW_ERROR_UNSUPPORTED,
                       "tensorweld has no kernel for this operator, and there is no PyTorch here "
                       "to run it");
    return run->host->call(run->host->context, step->detail) ||
           tw_fail(run->error, TW_ERROR_HOST, "the host failed to run it");
}

static void add_call(tw_lowering *l) {
    const tw_node *node = l->node;
    tw_arena *arena = &l->schedule->arena;
    int operands = node->operand_count, count = operands + node->result_count;
    tw_place *places = TW_NEW(arena, tw_place, count);
    int *inputs = TW_NEW(arena, int, operands);
    for (int i = 0; i < operands; i++) {
        places[i] = l->places[tw_operand(node, i)->id];
        inputs[i] = places[i].buffer->kind == TW_BUFFER_INPUT ? places[i].buffer->index : -1;
    }
    for (int i = operands; i < count; i++)
        places[i] = tw_result(l, &node->results[i - operands]);
    integers found = {0};
    collect_integers(l, node->args, node->arg_count, &found);

    tw_step *step = tw_add_step(l, run_foreign, places, count);
    tw_foreign_call *call = TW_NEW(arena, tw_foreign_call, 1);
    *call = (tw_foreign_call){
        .name = node->foreign->name,
        .number = node->foreign->call,
        .operand_count = operands,
        .operands = step->tensors,
        .operand_inputs = inputs,
        .integer_count = found.count,
        .integers = found.items,
        .result_count = node->result_count,
        .results = step->tensors + operands,
        .arguments = tw_json_call(arena, node),
    };
    step->detail = call;
}

/* The ranks of one graph must all go on with the same values, random ones too. */
void tw_lower_foreign(tw_lowering *l) {
    const tw_role *role = l->operands->role;
    if (!tw_is_follower(l->operands)) add_call(l);
    if (!role || !(role->duties || l->node->foreign->ordered)) return;
    for (int i = 0; i < l->node->result_count; i++)
        tw_add_broadcast(l, tw_result(l, &l->node->results[i]));
}
