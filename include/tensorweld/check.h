/* Checking that rewrites keep the answer. docs/checking.md says what is tried, and what counts as
 * the same. */
#ifndef TENSORWELD_CHECK_H
#define TENSORWELD_CHECK_H

#include "tensorweld/rewrite.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tw_check tw_check;

typedef enum tw_verdict { TW_PASSED, TW_REFUTED, TW_UNCHECKED, TW_PROVED } tw_verdict;

typedef struct tw_finding {
    const char *rule; /* for a graph that passed or is unchecked, "graph" */
    tw_verdict verdict;
    int trials;
    /* The counterexample, or why it is unchecked. After tw_prove_rules, also why there is no proof,
     * or what the proof leaves open. Otherwise it is empty. */
    const char *detail;
} tw_finding;

/* What a checker needs of operators that tensorweld has no kernel for. Where a check has several
 * ranks, a call has two more integers after its own: the rank, and the number of ranks. */
typedef struct tw_check_host {
    void *context;

    /* The parameters of an operator, as "NAME:KIND" with spaces between. The kinds are tensor,
     * tensors, float, int, ints, bool, dtype and str, with a '?' if it may be none. NULL if the
     * host cannot run the operator. It must last until the next call. */
    const char *(*signature)(void *context, const char *name);

    /* Sets the dtypes and shapes of a call's results. Its operands have no data. False if the
     * operator does not take these arguments. */
    bool (*describe)(void *context, const tw_foreign_call *call, tw_tensor *results,
                     tw_error *error);

    bool (*call)(void *context, const tw_foreign_call *call, tw_error *error);
} tw_check_host;

/* Zero-initialised, it has the defaults. A host's error of the status TW_ERROR_HOST ends a check.
 */
typedef struct tw_check_settings {
    const tw_check_host *host; /* may be NULL */
    bool builtin;              /* checks the built-in rules, in place of the user's */
    const char *rule;          /* only those of this name, or of this name before a dot */
    int trials;                /* for each rule; 0 is 48, or 16 on several ranks */
    uint64_t seed;
    double tolerance; /* a further allowed error, relative to the largest value of a result */
} tw_check_settings;

/* Runs both sides of each of the engine's rules on generated inputs. NULL on failure. */
TW_API tw_check *tw_check_rules(tw_engine *engine, const tw_check_settings *settings,
                                tw_error *error);

/* The same, but a rule that is not refuted is TW_PROVED if its sides have one normal form. One
 * without a proof is tried on more values. */
TW_API tw_check *tw_prove_rules(tw_engine *engine, const tw_check_settings *settings,
                                tw_error *error);

/* Runs the graph on these inputs after each pass, and finds the first rewrite that changed
 * its results. The inputs are only read. NULL on failure. */
TW_API tw_check *tw_check_graph(tw_engine *engine, const tw_graph *graph, const tw_tensor *inputs,
                                int input_count, const tw_check_settings *settings,
                                tw_error *error);

TW_API void tw_check_free(tw_check *check);

/* NULL past the last. */
TW_API const tw_finding *tw_check_finding(const tw_check *check, int index);

/* Lines for people, or one JSON object. For the caller to free(); NULL on failure. */
TW_API char *tw_check_text(const tw_check *check, tw_error *error);
TW_API char *tw_check_json(const tw_check *check, tw_error *error);

#ifdef __cplusplus
}
#endif

#endif
