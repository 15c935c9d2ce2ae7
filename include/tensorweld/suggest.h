/* Finding fusions that no rule has. docs/suggestions.md says how. */
#ifndef TENSORWELD_SUGGEST_H
#define TENSORWELD_SUGGEST_H

#include "tensorweld/estimate.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tw_suggestions tw_suggestions;

/* Later versions may append members. */
typedef struct tw_suggestion {
    const char *name;      /* its operator and its rule are both "suggested.NAME" */
    const char *operators; /* that it would fuse, with spaces between */
    const char *source;    /* the user's file and line, or NULL */
    int count;             /* of its places in the graph */
    double gain_ms;        /* in all of them */
    bool is_proved;
    /* The texts of NAME.rules, with the definition and the rule, of NAME.py, and of test_NAME.py.
     */
    const char *rules, *kernel, *test;
} tw_suggestion;

/* The subgraphs that are left unfused in that case, and that one kernel could compute. Those that
 * would save the most come first. NULL on failure. */
TW_API tw_suggestions *tw_estimator_suggest(tw_estimator *estimator, const tw_step_case *step,
                                            tw_error *error);
TW_API void tw_suggestions_free(tw_suggestions *suggestions);

/* NULL past the last. */
TW_API const tw_suggestion *tw_suggestion_at(const tw_suggestions *suggestions, int index);

/* A table for people, or one JSON object. For the caller to free(); NULL on failure. */
TW_API char *tw_suggestions_text(const tw_suggestions *suggestions, tw_error *error);
TW_API char *tw_suggestions_json(const tw_suggestions *suggestions, tw_error *error);

#ifdef __cplusplus
}
#endif

#endif
