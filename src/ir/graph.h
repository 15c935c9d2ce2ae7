/* The graph: a list of nodes in which every value is defined before it is used.
 *
 * Values never change. An input reads as what it held on entry, and a store takes effect when the
 * graph ends; so nodes may stand in any order that respects their operands, save that foreign
 * calls marked as ordered keep theirs. One arena holds it all: a removed node stays readable. */
#ifndef TW_IR_GRAPH_H
#define TW_IR_GRAPH_H

#include "ir/ops.h"

/* Of the text. Version 2 added guards; a graph without any is printed as version 1. */
enum { TW_IR_VERSION = 2 };

typedef struct tw_node tw_node;

/* One mention of a value among a node's arguments. */
typedef struct tw_use {
    tw_node *user;
    tw_arg *arg;
    struct tw_use *next, **link; /* the value's other uses, and the pointer that leads here */
} tw_use;

/* An operator of the host's, which the host runs unless the importer knows it. */
typedef struct tw_foreign {
    const char *name;            /* such as "aten.add.Tensor" */
    const char *const *keywords; /* for each argument; NULL where it is positional */
    int call;                    /* its number among the foreign calls of the text */
    bool ordered;                /* it has an effect, such as drawing random numbers */
    bool takes_strides;          /* a rule's call of a kernel that needs no contiguous operands */
} tw_foreign;

/* Where a node comes from. One that is built on behalf of another inherits this. */
typedef struct tw_provenance {
    const char *stream;  /* nodes of different labels are never fused; may be NULL */
    const char *maker;   /* the rule or pass that formed it; NULL if it was only translated */
    bool by_user;        /* it stems from one of the user's rules */
    const tw_node *call; /* the foreign call that it was imported from, or NULL */

    /* Among the nodes of the text: the one that it is built for, and the span of all that it
     * absorbed. */
    int position, first, last;
} tw_provenance;

/* What a sweep reads of every node comes first, in one cache line. */
struct tw_node {
    tw_node *next;
    const tw_node *ahead; /* a guess at what comes some steps later, for a sweep to fetch early */
    const tw_op *op;
    bool removed;   /* `next` then still leads on to the list, so that a walk can continue */
    bool is_simple; /* its arguments are as they were when it was last simplified */
    bool is_in_use; /* it has lost no user since it was last found to be alive */
    int arg_count, operand_count, result_count;
    tw_use *operands; /* the tensors among the arguments, lists flattened */
    tw_arg *args;     /* one for each parameter of a native operator */
    tw_value *results;
    const tw_foreign *foreign;
    tw_node *previous;
    uint64_t order;     /* grows along the list */
    uint64_t mark;      /* for walks; see tw_graph_new_mark */
    const char *source; /* the user's file and line, or NULL */
    tw_provenance provenance;
};

/* A graph is valid only for the sizes at which `holds` is not 0. */
typedef struct tw_size_guard {
    tw_size holds;
    const char *text; /* for messages; may be NULL */
} tw_size_guard;

typedef struct tw_graph {
    tw_arena arena;
    tw_sizes sizes;
    tw_node *first, *last; /* the last of a finished graph is its return */
    TW_VECTOR(tw_value *) inputs;
    TW_VECTOR(tw_size_guard) guards;
    int node_count, value_count;
    int op_counts[TW_OP_COUNT];
    tw_node *spare_nodes; /* nodes lie together, apart from their values, so that sweeps are fast */
    int spare_count;
    uint64_t marks;
    uint64_t version;        /* changes whenever a node comes or goes, or a rule fires */
    uint64_t simple_version; /* that which tw_simplify last left */
    tw_table computations;   /* tw_simplify's common subexpressions, kept between calls */
    int formed[TW_OP_COUNT]; /* how often the compiler has formed each fused operator */
    int merged_linears;
} tw_graph;

static inline tw_node *tw_node_after(const tw_node *node) {
    __builtin_prefetch(node->ahead);
    return node->next;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): these declare their first argument */
#define TW_FOR_NODES(node, graph)                                                                  \
    for (tw_node *node = (graph)->first; node; (node) = tw_node_after(node))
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

/* A large graph outgrows the caches, and a sweep would mostly wait for memory. So it fetches the
 * node that it will read next: its uses, arguments and results lie together, in that order. */
static inline void tw_node_fetch(const tw_node *node) {
    enum { LINE = 64, LINES = 6 };
    if (!node) return;
    __builtin_prefetch(node->next);
    __builtin_prefetch(&node->results);
    __builtin_prefetch(&node->provenance.last);
    for (uintptr_t i = 0; i < LINES; i++) /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        __builtin_prefetch((const void *)((uintptr_t)node->operands + i * LINE));
}

static inline bool tw_node_is(const tw_node *node, tw_opcode code) {
    return node->op->code == code;
}

static inline bool tw_is_view(const tw_node *node) {
    return node->op->traits & TW_TRAIT_VIEW;
}

static inline const char *tw_node_name(const tw_node *node) {
    return node->foreign ? node->foreign->name : node->op->name;
}

static inline tw_value *tw_operand(const tw_node *node, int index) {
    return node->operands[index].arg->value;
}

static inline bool tw_same_stream(const tw_node *a, const tw_node *b) {
    const char *first = a->provenance.stream, *second = b->provenance.stream;
    return first == second || (first && second && strcmp(first, second) == 0);
}

/* `new = ordered host.written(old, "WRITER")` follows an operator that writes in place, for each
 * tensor whose memory that changes. From there on, `old` cannot be read. */
#define TW_WRITTEN "host.written"

static inline bool tw_is_write(const tw_node *node) {
    return node->foreign && node->operand_count == 1 && node->result_count == 1 &&
           !strcmp(node->foreign->name, TW_WRITTEN);
}

/* The operator that did so. */
static inline const char *tw_writer_name(const tw_node *write) {
    tw_arg writer = write->args[write->arg_count - 1];
    return writer.kind == TW_ARG_STRING ? writer.string : "an operator";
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

/* The output head among a graph's quantised linears, or NULL. An exported file does not name it,
 * but it is the last of them, and widens its rows. */
const tw_node *tw_quantised_head(const tw_graph *graph);

/* Checks everything that this header and the shape rules promise. */
bool tw_graph_verify(tw_graph *graph, tw_error *error);

/* A new graph with the same symbols and inputs, with stores to the same inputs, and with outputs of
 * the same types. `size` is one of `graph`'s, and becomes the new one's. This takes `graph` apart,
 * which is still to be freed. NULL on failure. */
tw_graph *tw_graph_edges(tw_graph *graph, tw_size *size, tw_error *error);

/* From symbolic types to the tensors of one call, and back */

/* A row-major tensor without data. Fails if a size is negative, or the bytes are beyond count. */
bool tw_type_evaluate(const tw_type *type, const int64_t *symbols, tw_tensor *tensor,
                      tw_error *error);

bool tw_check_guards(const tw_graph *graph, const int64_t *symbols, tw_error *error);

/* Reads the values of the graph's symbols off its inputs, and checks every input against its
 * declaration, and the guards. `symbols` has room for them all. */
bool tw_bind_symbols(const tw_graph *graph, const tw_tensor *inputs, int input_count,
                     int64_t *symbols, tw_error *error);

tw_phrase tw_show_tensor(const tw_tensor *tensor);

#endif
