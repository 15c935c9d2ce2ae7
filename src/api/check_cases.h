/* The cases that a rule is tried on: its two sides, at some types and numbers. */
#ifndef TW_API_CHECK_CASES_H
#define TW_API_CHECK_CASES_H

#include "api/checker.h"

typedef struct tw_case {
    uint64_t seed;
    int scale; /* as a tw_guesser's */
    tw_dtype dtype;
    int ranks;
    tw_side before, after;
    int effort;       /* how many calls of the host it took */
    tw_error refusal; /* why the rule did not apply, if there is a reason */
} tw_case;

/* Each sets the case's sides, or returns false. */
bool tw_guess_case(tw_checker *checker, const tw_rule *rule, tw_case *made);
bool tw_example_case(tw_checker *checker, const tw_rule *rule, const char *example, tw_case *made);
bool tw_traced_case(tw_checker *checker, const tw_replacement *traced, tw_case *made);

#endif
