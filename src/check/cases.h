/* The cases that a rule is tried on: its two sides, at some types and numbers. */
#ifndef TW_CHECK_CASES_H
#define TW_CHECK_CASES_H

#include "check/checker.h"

typedef struct tw_case {
    uint64_t seed;
    int scale;     /* as a tw_guesser's */
    int64_t width; /* the same */
    tw_dtype dtype;
    int ranks;
    tw_rank_graphs before, after;
    char *arguments;  /* of a traced rule, on the heap */
    bool attends;     /* see tw_rule_attends */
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
