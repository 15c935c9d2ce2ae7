/* The verifier. Text is checked as it is parsed, so a failure here is a pass's fault. */
#include "ir/builder.h"

static bool verify_operands(const tw_node *node, tw_error *error) {
    for (int i = 0; i < node->operand_count; i++) {
        const tw_use *use = &node->operands[i];
        const tw_node *producer = use->arg->value->node;
        if (producer->removed) return tw_fail(error, TW_ERROR_INPUT, "operand %d was removed", i);
        if (producer->order >= node->order)
            return tw_fail(error, TW_ERROR_INPUT, "operand %d is defined after its use", i);
        if (use->user != node || *use->link != use)
            return tw_fail(error, TW_ERROR_INPUT, "operand %d does not list this use", i);
    }
    return true;
}

static bool verify_results(tw_graph *graph, const tw_node *node, tw_error *error) {
    if (node->op->family == TW_FAMILY_EDGE || node->foreign) return true;
    tw_type inferred[TW_MAX_RESULTS];
    if (!tw_infer(&graph->sizes, node->op, node->args, inferred, error)) return false;
    for (int i = 0; i < node->result_count; i++)
        if (!tw_same_type(&inferred[i], &node->results[i].type))
            return tw_fail(error, TW_ERROR_INPUT, "result %d is %s, but should be %s", i,
                           tw_show_type(&node->results[i].type).text,
                           tw_show_type(&inferred[i]).text);
    return true;
}

static bool verify_place(const tw_node *node, tw_error *error) {
    if (node->next && (node->next->previous != node || node->next->order <= node->order))
        return tw_fail(error, TW_ERROR_INPUT, "the list of nodes is out of order");
    if (tw_node_is(node, TW_OP_RETURN) != !node->next)
        return tw_fail(error, TW_ERROR_INPUT, "a graph ends with its one return");
    return true;
}

bool tw_graph_verify(tw_graph *graph, tw_error *error) {
    int position = 0;
    TW_FOR_NODES (node, graph) {
        tw_node_fetch(node->next);
        if (!verify_place(node, error) || !verify_operands(node, error) ||
            !verify_results(graph, node, error)) {
            tw_error_prefix(error, "node %d (%s): ", position, tw_node_name(node));
            return false;
        }
        position++;
    }
    return true;
}
