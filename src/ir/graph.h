/* The graph: a list of nodes in which every value is defined before it is used.
 *
 * Values never change. An input reads as what it held on entry, and a store takes effect when the
 * graph ends; so nodes may stand in any order that respects their operands, save that foreign
 * calls marked as ordered keep theirs. One arena holds it all: a removed node stays readable. */
#ifndef TW_IR_GRAPH_H
#define TW_IR_GRAPH_H

#include "ir/ops.h"

typedef struct tw_node tw_node;

/* One mention of a value among a node's arguments. */
typedef struct tw_use {
    tw_node *user;
    tw_arg *arg;
    struct tw_use *next, **link; /* the value's other uses, and the pointer that leads here */
} tw_use;

struct tw_value {
    tw_type type;
    tw_node *node;
    int id;           /* below the graph's value_count */
    const char *name; /* a wish for printing; may be NULL or taken */
    tw_use *uses;
};

/* An operator of the host's, which the host runs unless the importer knows it. */
typedef struct tw_foreign {
    const char *name;            /* such as "aten.add.Tensor" */
    const char *const *keywords; /* for each argument; NULL where it is positional */
    int call;                    /* its number among the foreign calls of the text */
    bool ordered;                /* it has an effect, such as drawing random numbers */
} tw_foreign;

struct tw_node {
    const tw_op *op;
    const tw_foreign *foreign;
    int arg_count, operand_count, result_count;
    tw_arg *args;     /* one for each parameter of a native operator */
    tw_use *operands; /* the tensors among the arguments, lists flattened */
    tw_value *results;
    const char *source; /* the user's file and line, or NULL */

    tw_node *previous, *next;
    uint64_t order; /* grows along the list */
    uint64_t mark;  /* for walks; see tw_graph_new_mark */
    bool removed;   /* `next` then still leads on to the list, so that a walk can continue */
};

typedef struct tw_graph {
    tw_arena arena;
    tw_sizes sizes;
    tw_node *first, *last; /* the last of a finished graph is its return */
    TW_VECTOR(tw_value *) inputs;
    int node_count, value_count;
    uint64_t marks;
    int formed[TW_OP_COUNT]; /* how often the compiler has formed each fused operator */
    int merged_linears;
} tw_graph;

/* NOLINTBEGIN(bugprone-macro-parentheses): these declare their first argument */
#define TW_FOR_NODES(node, graph) for (tw_node *node = (graph)->first; node; (node) = (node)->next)
#define TW_FOR_USES(use, value) for (tw_use *use = (value)->uses; use; (use) = (use)->next)
/* NOLINTEND(bugprone-macro-parentheses) */

/* NULL if memory ran out. tw_graph_free is in the public header. */
tw_graph *tw_graph_create(tw_error *error);

/* Inserts a node before `before`, or at the end, without checking it; see builder.h. The arguments
 * are copied, but not their strings. */
tw_node *tw_graph_insert(tw_graph *graph, tw_node *before, const tw_op *op, const tw_arg *args,
                         int arg_count, const tw_type *results, int result_count);

/* The node's results must be unused. */
void tw_graph_remove(tw_graph *graph, tw_node *node);

/* Removes `node` if it is dead, and then whatever only it kept alive. */
void tw_graph_prune(tw_graph *graph, tw_node *node);
void tw_graph_prune_all(tw_graph *graph);

/* Makes every user of `old` use `replacement`, which takes over its name if it has none. */
void tw_value_replace(tw_value *old, tw_value *replacement);

/* Moves up whatever `values` depend on, so that all are defined before `anchor`. Moves nothing,
 * and returns the obstacle, if that includes `anchor`, an ordered call or one of `barred`. */
const tw_node *tw_graph_hoist(tw_graph *graph, tw_node *anchor, tw_value *const *values,
                              int value_count, tw_node *const *barred, int barred_count);

/* A number that no node's mark holds yet. */
static inline uint64_t tw_graph_new_mark(tw_graph *graph) {
    return ++graph->marks;
}

static inline bool tw_node_is(const tw_node *node, tw_opcode code) {
    return node->op->code == code;
}

static inline const char *tw_node_name(const tw_node *node) {
    return node->foreign ? node->foreign->name : node->op->name;
}

static inline tw_value *tw_operand(const tw_node *node, int index) {
    return node->operands[index].arg->value;
}

/* The argument or result of that name; none or NULL if the operator has no such stage. */
tw_arg tw_node_arg(const tw_node *node, const char *name);
tw_value *tw_node_result(const tw_node *node, const char *name);

/* What `value` is a view of, through any number of views. */
const tw_value *tw_value_base(const tw_value *value);

/* The node that stores to `input` or to a slice of it, or NULL. */
const tw_node *tw_input_store(const tw_value *input);

/* Whether `value` is made by views and one concatenation of parameters that are only read. */
bool tw_value_is_weight(const tw_value *value);

/* Whether `value` is made of such parameters and of constants by the few operators that weights are
 * prepared with: views, casts, concatenation and quantisers. */
bool tw_value_is_constant(const tw_value *value);

/* Checks everything that this header and the shape rules promise. */
bool tw_graph_verify(tw_graph *graph, tw_error *error);

#endif
