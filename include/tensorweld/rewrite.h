/* Rules and passes of your own, and rewriting a graph that you will run yourself.
 * docs/passes.md has the forms of the JSON that is named here. */
#ifndef TENSORWELD_REWRITE_H
#define TENSORWELD_REWRITE_H

#include "tensorweld/report.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The functions that add to an engine must come before its first program, and before any
 * other thread uses it. After a failure the engine is as it was. */

/* Adds the rules of a text, as the option `rules` does for a file. */
TW_API bool tw_engine_add_rules(tw_engine *engine, const char *text, size_t length,
                                const char *file_name, tw_error *error);

/* Rules that a host traces */

typedef struct tw_scalar {
    const char *name;
    double example;
} tw_scalar;

/* A pattern and its replacement, as two graphs of IR text with the same inputs and as many outputs.
 * The engine looks for the outline of a pattern, and has the host trace both again for each set of
 * types and numbers that it finds. So the rule is exact at any shape and dtype. */
typedef struct tw_replacement {
    const char *name;
    int level;
    int64_t first_token, last_token; /* of the ranges that it applies in; a last of 0 is no limit */

    const char *const *patterns; /* traced on examples */
    int pattern_count;
    const char
        *example; /* the replacement for the first of them, to find mistakes by; may be NULL */
    const tw_scalar *scalars; /* numbers in the patterns that stand for any number */
    int scalar_count;

    void *context;

    /* `arguments` is JSON: the type of each input, and the value of each scalar. The two texts must
     * last until the next call. Returning false passes the match over; with an error of the status
     * TW_ERROR_UNSUPPORTED it is a miss, and with any other it ends the run. */
    bool (*trace)(void *context, const char *arguments, const char **pattern,
                  const char **replacement, tw_error *error);

    /* Has the last word on a match, which `match` describes in JSON. Refuses as `trace` does.
     * May be NULL. */
    bool (*accepts)(void *context, const char *arguments, const char *match, tw_error *error);
} tw_replacement;

/* Copies all but the context. Several may have one name, if they are traced in different ways. */
TW_API bool tw_engine_add_replacement(tw_engine *engine, const tw_replacement *replacement,
                                      tw_error *error);

/* Says that the kernels which the replacements of that name call take operands of any strides. */
TW_API bool tw_engine_allow_strides(tw_engine *engine, const char *name, tw_error *error);

/* Passes */

/* The graph, as a pass sees it. It lasts for the call. */
typedef struct tw_pass_run tw_pass_run;

typedef struct tw_pass {
    const char *name;   /* for errors and for the page */
    const char *before; /* a built-in pass; NULL runs it after them all */
    void *context;
    /* Is called once for each range of token counts, with the range's start. */
    bool (*run)(void *context, tw_pass_run *graph, int64_t tokens, tw_error *error);
} tw_pass;

TW_API bool tw_engine_add_pass(tw_engine *engine, const tw_pass *pass, tw_error *error);

typedef struct tw_node_info {
    const char *name;      /* of its operator; "input", "param" and "return" are the edges */
    const char *source;    /* the user's file and line, or NULL */
    const char *arguments; /* JSON, in which a tensor has its type and the index of its node */
    int operand_count;
    const int *operands; /* the indices of their nodes; -1 for one that this pass made */
    int user_count;
} tw_node_info;

/* The nodes are numbered in the order that they had when the pass began. False for one that has
 * been replaced since. `info` lasts as long as the run. */
TW_API int tw_pass_node_count(const tw_pass_run *graph);
TW_API bool tw_pass_node(tw_pass_run *graph, int index, tw_node_info *info);

/* Applies the first of the rules in `rules` that matches with that node as its root, under all the
 * conditions that any rule has. Returns whether one did. A refusal is a miss; a mistake in the text
 * fails the run. */
TW_API bool tw_pass_rewrite(tw_pass_run *graph, int index, const char *rules);

/* Rewriting only */

typedef struct tw_edits tw_edits;

typedef struct tw_edit_request {
    const char *text; /* the graph, as IR text in which no name is assigned twice */
    size_t length;
    int64_t tokens; /* the start of the range; 0 takes the graph's count if that is static */
    const char *before_pass; /* stops before this built-in pass; may be NULL */
    bool wants_page;         /* keep what tw_edits_html needs */
} tw_edit_request;

/* Runs the passes, and works out the few changes that give the caller's own graph their fusions, in
 * the operators of the engine's dialect. NULL on failure. */
TW_API tw_edits *tw_engine_edit(tw_engine *engine, const tw_edit_request *request, tw_error *error);

/* An operator of the dialect's that the host cannot call. */
typedef struct tw_missing_operator {
    const char *name, *reason; /* the reason is that of the misses */
} tw_missing_operator;

typedef struct tw_edit_limits {
    const tw_missing_operator *missing;
    int missing_count;
    bool users_only; /* forms nothing but by the user's rules */
} tw_edit_limits;

/* As tw_engine_edit, with the next best fusion wherever the limits rule one out. */
TW_API tw_edits *tw_engine_edit_within(tw_engine *engine, const tw_edit_request *request,
                                       const tw_edit_limits *limits, tw_error *error);
TW_API void tw_edits_free(tw_edits *edits);

/* These last as long as the edits. The page is NULL unless it was asked for. */
TW_API const char *tw_edits_json(const tw_edits *edits);
TW_API const tw_report *tw_edits_report(const tw_edits *edits);
TW_API const char *tw_edits_html(const tw_edits *edits);

/* The built-in passes, in their order. NULL past the last. */
TW_API const char *tw_pass_name(int index);

#ifdef __cplusplus
}
#endif

#endif
