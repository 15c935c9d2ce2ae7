/* The memory that one rank needs for a graph. */
#include <math.h>
#include <stdlib.h>

#include "cost/step.h"

/* Of a value that has memory of its own. */
typedef struct usage {
    double bytes;             /* the part that is held */
    const tw_node *last_user; /* of it, or of any view of it */
} usage;

static bool is_written_in_place(const tw_value *value) {
    if (tw_is_write(value->node)) return true;
    if (!tw_node_is(value->node, TW_OP_SCATTER)) return false;
    TW_FOR_USES (use, value) {
        if (tw_node_is(use->user, TW_OP_STORE)) return true;
    }
    return false;
}

static const tw_value *owner_of(const tw_value *value) {
    value = tw_value_base(value);
    while (is_written_in_place(value))
        value = tw_value_base(tw_operand(value->node, 0));
    return value;
}

static bool only_prepares(const tw_node *node) {
    return (node->op->traits & TW_TRAIT_VIEW) ||
           (node->result_count > 0 && tw_is_prepared(node->results));
}

static bool is_first_use(const tw_use *wanted) {
    TW_FOR_USES (use, wanted->arg->value) {
        if (!only_prepares(use->user)) return use == wanted;
    }
    return false;
}

/* A rank holds only the parts of a weight that it reads, and of a cache that it writes. */
static void note_use(usage *usages, const tw_use *use, const int64_t *symbols) {
    const tw_value *value = use->arg->value, *owner = owner_of(value);
    usage *held = &usages[owner->id];
    const bool is_target = tw_node_is(use->user, TW_OP_STORE) && use == use->user->operands;
    held->last_user = use->user;
    if (is_target || (tw_is_prepared(owner) && is_first_use(use)))
        held->bytes = fmin(held->bytes + tw_bytes_of(value, symbols), tw_bytes_of(owner, symbols));
}

/* Counts the values that `node` makes, and returns the bytes of those that are only passing. */
static double add_results(usage *usages, const tw_node *node, const int64_t *symbols,
                          tw_footprint *footprint) {
    double passing = 0;
    for (const tw_value *value = node->results; value < node->results + node->result_count;
         value++) {
        usage *held = &usages[value->id];
        if (!held->last_user) continue;
        if (tw_is_prepared(value)) {
            footprint->weights += held->bytes;
        } else if (node->op->family != TW_FAMILY_EDGE) {
            passing += held->bytes = tw_bytes_of(value, symbols);
            continue;
        } else if (tw_input_store(value)) {
            footprint->cache += held->bytes;
        } else {
            footprint->inputs += tw_bytes_of(value, symbols);
        }
        held->bytes = 0;
    }
    return passing;
}

bool tw_footprint_of(const tw_graph *graph, const int64_t *symbols, tw_footprint *footprint,
                     tw_error *error) {
    usage *usages = calloc((size_t)graph->value_count + 1, sizeof *usages);
    if (!usages) return tw_fail_memory(error);
    TW_FOR_NODES (node, graph) {
        for (int i = only_prepares(node) ? node->operand_count : 0; i < node->operand_count; i++)
            note_use(usages, &node->operands[i], symbols);
    }
    double live = 0;
    *footprint = (tw_footprint){0};
    TW_FOR_NODES (node, graph) {
        live += add_results(usages, node, symbols, footprint);
        footprint->working = fmax(footprint->working, live);
        for (int i = 0; i < node->operand_count; i++) {
            usage *held = &usages[owner_of(tw_operand(node, i))->id];
            if (held->last_user != node) continue;
            live -= held->bytes;
            held->bytes = 0;
        }
    }
    free(usages);
    return true;
}
