/* Making up graphs that hold a rule's pattern, for the checker. A pattern has no types, so they are
 * guessed, from those that the graph has so far, until the shape rules and the guards agree. */
#ifndef TW_CHECK_INSTANCE_H
#define TW_CHECK_INSTANCE_H

#include "rewrite/rule.h"

typedef struct tw_guesser {
    tw_graph *graph;
    uint64_t seed;
    tw_dtype dtype; /* of most floats */
    int scale;      /* 0 keeps sizes tiny; at 2, some are beyond a vector's width */
    int rank, ranks;

    /* For foreign calls: the kinds of a statement's arguments, and the types of a node's results.
     */
    void *context;
    void (*parameters)(void *context, const tw_statement *statement, tw_param *params);
    bool (*types)(void *context, tw_node *call);

    TW_VECTOR(const tw_value *) models; /* the values that guesses are made from */
    int64_t width;                      /* if not 0, that of the first input's rows */
} tw_guesser;

/* Fills the empty graph, inside its arena's tw_arena_try. False if the guesses led nowhere. */
bool tw_guess_instance(tw_guesser *guesser, const tw_rule *rule);

int64_t tw_guess_size(uint64_t *seed, int scale);
double tw_guess_number(uint64_t *seed, bool is_epsilon);

/* The place of an argument that is to be guessed. */
typedef struct tw_blank {
    tw_param param;
    const char *name; /* for an input that is made for it */
    bool is_epsilon;
} tw_blank;

/* `model` is the statement's first operand, or NULL. A tensor is a new input. `stubborn` says that
 * likely guesses have failed. */
tw_arg tw_guess_argument(tw_guesser *guesser, uint64_t *seed, const tw_blank *blank,
                         const tw_value *model, bool stubborn);

/* The statements of both sides, the pattern's first. */
static inline int tw_rule_statements(const tw_rule *rule) {
    return rule->pattern.count + rule->replacement.count;
}

static inline const tw_statement *tw_rule_statement(const tw_rule *rule, int index) {
    return index < rule->pattern.count ? &rule->pattern.items[index]
                                       : &rule->replacement.items[index - rule->pattern.count];
}

/* Whether it is a norm's epsilon, or is added under a root. A negative one would cancel the sum,
 * and magnify the last bits in which two sound sides differ. */
bool tw_is_epsilon(const tw_rule *rule, int variable);

#endif
