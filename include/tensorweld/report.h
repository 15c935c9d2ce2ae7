/* What the compiler did to a graph. */
#ifndef TENSORWELD_REPORT_H
#define TENSORWELD_REPORT_H

#include "tensorweld/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tw_report tw_report;

typedef struct tw_tally {
    const char *name;
    int count;
} tw_tally;

/* A rewrite that nearly happened. Equal ones are counted as one. */
typedef struct tw_miss {
    const char *rule, *reason;
    const char *source; /* the user's file and line, or NULL */
    int count;
    /* How many of the pattern's statements were found. With all, the rewrite itself was refused.
     * Both are 0 for a pass that is no rule. */
    int matched, statements;
} tw_miss;

/* For the range that holds that many tokens. The report does not depend on the program. */
TW_API tw_report *tw_program_report(tw_program *program, int64_t tokens, tw_error *error);
TW_API void tw_report_free(tw_report *report);

/* These return NULL past the last. An operator counts as formed even if a later rewrite absorbed
 * it; a fallback is a foreign operator that is left for the host to run. */
TW_API const tw_tally *tw_report_formed(const tw_report *report, int index);
TW_API const tw_tally *tw_report_fallback(const tw_report *report, int index);
TW_API const tw_tally *tw_report_fired(const tw_report *report, int index); /* by rule */
/* Where a graph is rewritten in place, its calls of custom operators that no rule knows. */
TW_API const tw_tally *tw_report_unknown(const tw_report *report, int index);
TW_API const tw_miss *tw_report_miss(const tw_report *report, int index);
TW_API double tw_report_rewrite_ms(const tw_report *report);

/* Lines for people, or one JSON object. For the caller to free(); NULL on failure. */
TW_API char *tw_report_text(const tw_report *report, tw_error *error);
TW_API char *tw_report_json(const tw_report *report, tw_error *error);

/* One self-contained page: the report, and a layer of the graph before and after each pass. For the
 * caller to free(); NULL on failure. */
TW_API char *tw_program_html(tw_program *program, int64_t tokens, tw_error *error);

#ifdef __cplusplus
}
#endif

#endif
