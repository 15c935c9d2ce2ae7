/* What the checks of rules and of graphs share: running graphs as they are, on several ranks, and
 * comparing what they give. */
#ifndef TW_CHECK_CHECKER_H
#define TW_CHECK_CHECKER_H

#include "check/instance.h"
#include "engine/program.h"

/* Zero-initialised but for its settings, it is ready. */
typedef struct tw_checker {
    const tw_check_settings *settings;
    tw_check *check;
    tw_error *error;    /* what ends the whole check */
    bool lends_strides; /* or else the host gets contiguous copies of strided operands */
    const tw_rule_set *builtin, *own; /* with the definitions, if rules are to be proved */
    int engine_count;
    tw_engine *engines[TW_MAX_GROUP]; /* they run no pass but the import */
} tw_checker;

bool tw_checker_open(tw_checker *checker, const tw_check_settings *settings, tw_error *error);

/* Returns the findings, or NULL if the checker has failed. */
tw_check *tw_checker_close(tw_checker *checker);

/* Takes over `detail`. */
void tw_checker_find(tw_checker *checker, const char *rule, tw_verdict verdict, int trials,
                     tw_text *detail);

/* Tensors that own their memory, which several may share. Zero-initialised, it is empty. */
typedef struct tw_tensors {
    int count;
    tw_tensor *items;
} tw_tensors;

void tw_tensors_free(tw_tensors *tensors);

/* The first of the tensors that has the memory of this one. */
int tw_memory_owner(const tw_tensors *tensors, int index);

/* One graph for each rank, as IR text that it owns. Zero-initialised, it is empty. */
typedef struct tw_rank_graphs {
    int ranks;
    char *texts[TW_MAX_GROUP];
    tw_tensors results[TW_MAX_GROUP]; /* of the last run: the outputs, then the stored inputs */
    bool lacks_kernel;                /* it failed at an operator that nothing here can run */
} tw_rank_graphs;

void tw_rank_graphs_free(tw_rank_graphs *graphs);

/* `inputs` has each rank's. A failure that is the graph's own goes to `cause`. */
bool tw_rank_graphs_run(tw_checker *checker, tw_rank_graphs *graphs, const tw_tensors *inputs,
                        tw_error *cause);

/* Gives one rank of each side the graph whose outputs are what a rewrite replaces, or what with. */
void tw_take_sides(tw_graph *graph, const tw_rule *rule, const tw_outcome *outcome, int rank,
                   tw_rank_graphs *before, tw_rank_graphs *after, tw_error *error);

typedef enum tw_disparity {
    TW_SAME_BITS,
    TW_SAME,    /* but for the last bits of f32 */
    TW_FLIPS,   /* a few values of a coarser dtype are a step apart, as such last bits cause */
    TW_ROUNDED, /* many are */
    TW_WRONG,
} tw_disparity;

typedef struct tw_difference {
    tw_disparity disparity;
    int rank, result; /* the worst element's */
    int64_t position, count;
    double error; /* the largest in any result, relative to that result's largest value */
} tw_difference;

tw_difference tw_compare_results(const tw_rank_graphs *before, const tw_rank_graphs *after,
                                 double tolerance);

/* Such as "result 0, bf16[2, 4], at [1, 3]: 0.5 before, 0.25 after; 3 of 8 elements differ". */
void tw_describe_difference(tw_text *text, const tw_rank_graphs *before,
                            const tw_rank_graphs *after, tw_difference found);

static inline bool tw_holds_numbers(tw_dtype dtype) {
    return dtype <= TW_F64;
}

/* An element of any dtype. One of fp8 reads as its steps from zero, and any other that is no number
 * of ours as its first byte. */
double tw_element(const tw_tensor *tensor, int64_t position);

/* Our attention keeps no rounding of the graph's, and skips masked keys whatever they hold. */
static inline bool tw_rule_attends(const tw_rule *rule) {
    for (int i = 0; i < tw_rule_statements(rule); i++)
        if (tw_rule_statement(rule, i)->op == &TW_OPS[TW_OP_ATTENTION]) return true;
    return false;
}

/* Whether it brings in a grouped linear, which skips experts without rows whatever they hold. */
static inline bool tw_rule_routes(const tw_rule *rule) {
    for (int i = 0; i < tw_rule_statements(rule); i++) {
        const tw_op *op = tw_rule_statement(rule, i)->op;
        if (op && op->traits & TW_TRAIT_GROUPED) return i >= rule->pattern.count;
    }
    return false;
}

typedef enum tw_values {
    TW_VALUES_ORDINARY,
    TW_VALUES_SMALL,
    TW_VALUES_TINY,
    TW_VALUES_HUGE,
    TW_VALUES_MIXED,   /* each input has a magnitude of its own */
    TW_VALUES_SPECIAL, /* with NaN, infinities and zeros */
    TW_VALUES_COUNT,
    /* These are for a rule that has no proof. */
    TW_VALUES_PLANTED, /* with the numbers of the recipe */
    TW_VALUES_SWEPT,   /* values of 16 bits in a row, from the recipe's first */
} tw_values;

typedef enum tw_input_layout {
    TW_LAYOUT_CONTIGUOUS,
    TW_LAYOUT_ALIASED, /* contiguous, and inputs of one type are one tensor */
    TW_LAYOUT_SLICED,  /* with a gap after each row */
    TW_LAYOUT_TRANSPOSED,
    TW_LAYOUT_PERMUTED, /* whole rows in another order, as of heads and tokens */
    TW_LAYOUT_STEPPED,  /* every other element */
    TW_LAYOUT_BROADCAST,
    TW_LAYOUT_COUNT,
} tw_input_layout;

typedef struct tw_input_recipe {
    tw_values values;
    tw_input_layout layout;
    bool nudged; /* each float moves by up to a step of its dtype */
    uint64_t seed;
    int scale;             /* for the graph's symbols; see tw_guesser */
    int64_t most_elements; /* of any value of the graph */
    const double *planted;
    int planted_count, first_bits;
} tw_input_recipe;

/* Seeded inputs for one rank's graph. Those that go into a collective differ from rank to rank.
 * False, and no error, if the graph is too large. */
bool tw_make_inputs(const char *text, int rank, tw_input_recipe recipe, tw_tensors *inputs,
                    tw_error *error);

/* The inputs' values and the statements that the outputs need, indented. */
void tw_describe_inputs(tw_text *text, const tw_rank_graphs *graphs, const tw_tensors *inputs);
void tw_describe_statements(tw_text *text, const char *heading, const tw_rank_graphs *graphs);

/* The cases that a rule is tried on: its two sides, at some types and numbers */

typedef struct tw_case {
    uint64_t seed;
    int scale;     /* as a tw_guesser's */
    int64_t width; /* the same */
    tw_dtype dtype;
    int ranks;
    tw_rank_graphs before, after;
    char *arguments;  /* of a traced rule, on the heap */
    bool attends;     /* see tw_rule_attends */
    bool routes;      /* see tw_rule_routes */
    int effort;       /* how many calls of the host it took */
    tw_error refusal; /* why the rule did not apply, if there is a reason */
} tw_case;

/* Each sets the case's sides, or returns false. */
bool tw_guess_case(tw_checker *checker, const tw_rule *rule, tw_case *made);
bool tw_example_case(tw_checker *checker, const tw_rule *rule, const char *example, tw_case *made);
bool tw_traced_case(tw_checker *checker, const tw_rule *outline, tw_case *made);

bool tw_example_has_rank(const char *example);

/* Asks a traced rule's own condition, with the strides of `inputs` if they are given. */
bool tw_case_accepts(tw_checker *checker, const tw_rule *rule, tw_case *made,
                     const tw_tensors *inputs);

#endif
