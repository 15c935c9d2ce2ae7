/* Graphs, their text form, and their operators. See docs/ir.md and docs/operators.md. */
#ifndef TENSORWELD_GRAPH_H
#define TENSORWELD_GRAPH_H

#include <stdbool.h>

#include "tensorweld/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tw_graph tw_graph;

/* Both return NULL on failure, with a message that starts "file:line:column:" if the text is at
 * fault. `text` need not end in a zero. A file is IR text or a .pt2 archive, whose weights are left
 * out; model.h loads those too. */
TW_API tw_graph *tw_graph_parse(const char *text, size_t length, const char *file_name,
                                tw_error *error);
TW_API tw_graph *tw_graph_load(const char *path, tw_error *error);

TW_API void tw_graph_free(tw_graph *graph);

/* Text that parses to an equal graph, for the caller to free(). NULL on failure. */
TW_API char *tw_graph_print(const tw_graph *graph, tw_error *error);

/* The nodes in order, for the caller to free(): a JSON list of objects with an "operator", the
 * names of its "results", and its "arguments" as docs/passes.md spells them. Names are those of the
 * text, and inputs and the return are left out. NULL on failure. */
TW_API char *tw_graph_json(const tw_graph *graph, tw_error *error);

/* Strings in these two live as long as their graph. */
typedef struct tw_symbol_info {
    const char *name;
    int64_t example; /* a typical value, or -1 */
} tw_symbol_info;

typedef struct tw_input_info {
    const char *name;
    bool is_param;
    bool is_stored;   /* the graph writes to it */
    int64_t holds;    /* what an input that passes a size must hold; else 0 */
    tw_tensor tensor; /* row-major, without data */
} tw_input_info;

TW_API int tw_graph_symbol_count(const tw_graph *graph);
TW_API tw_symbol_info tw_graph_symbol(const tw_graph *graph, int index);

/* `symbols` has a value for each symbol. Fails if these make a size negative or too large. */
TW_API int tw_graph_input_count(const tw_graph *graph);
TW_API bool tw_graph_input(const tw_graph *graph, int index, const int64_t *symbols,
                           tw_input_info *info, tw_error *error);

TW_API int tw_graph_output_count(const tw_graph *graph);

/* The table of operators. Its strings are static, and its order may change between releases. */
typedef struct tw_operator_info {
    const char *name;
    int parameter_count;
    const char *const *results; /* their names, ended by NULL */
    const char *format;         /* of its quantised weight or result, such as "int4", or NULL */
    /* The operator that it is without its quantiser, its all-reduce or its groups, and the
     * quantiser that it is or ends with. Either may be NULL. */
    const char *plain, *quantiser;
    bool is_callable; /* false for inputs and the like, which text cannot call */
    bool is_fused, is_collective;
    bool is_grouped; /* a linear with a weight for each group of rows */
} tw_operator_info;

typedef struct tw_parameter_info {
    const char *name;
    /* One of tensor, tensor[], int, int[], float, bool, dtype, string, number, and operand, which
     * is a tensor or a number. */
    const char *type;
    char fallback[32]; /* the default, as IR text; empty if the argument is required */
    bool is_nullable, is_keyword_only;
    int column_axis; /* of a linear's weight, scale or bias: -1 or -2; else 0 */
} tw_parameter_info;

/* An `index` or a `position` that is out of range gives zeros. */
TW_API int tw_operator_count(void);
TW_API tw_operator_info tw_operator(int index);
TW_API tw_parameter_info tw_operator_parameter(int index, int position);

#ifdef __cplusplus
}
#endif

#endif
