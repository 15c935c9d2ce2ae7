/* Compiling graphs and running them.
 *
 * An engine holds what programs share: options, rules, threads, packed weights and working memory.
 * All of these functions may be called from any thread. The runs of one engine take turns; to run
 * graphs at the same time, give each an engine. */
#ifndef TENSORWELD_ENGINE_H
#define TENSORWELD_ENGINE_H

#include "tensorweld/graph.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tw_engine tw_engine;
typedef struct tw_program tw_program;

/* docs/options.md lists the keys. Lists are separated by commas; `rules` names one file, and may
 * be given again. */
typedef struct tw_option {
    const char *key, *value;
} tw_option;

/* Whether that value of the option "quantize" rotates weights and activations, as "int8" does. */
TW_API bool tw_scheme_rotates(const char *name);

/* NULL on failure. The environment variable TENSORWELD_ISA is read here. */
TW_API tw_engine *tw_engine_create(const tw_option *options, int option_count, tw_error *error);

/* Its programs must have been freed. */
TW_API void tw_engine_free(tw_engine *engine);

TW_API int tw_engine_threads(const tw_engine *engine);
TW_API const char *tw_engine_kernel_set(const tw_engine *engine);

/* Frees the packed copies made from the allocation `identity` (see tw_tensor), or with 0, all of
 * them. Whatever a later run needs, it packs again. */
TW_API void tw_engine_release_weights(tw_engine *engine, uint64_t identity);

/* Says that the allocation `identity`, whose bytes lay at `from`, now has them unchanged at `to`.
 * Its packed copies are kept, and serve the runs that give the new address. */
TW_API void tw_engine_move_weights(tw_engine *engine, uint64_t identity, const void *from,
                                   void *to);

/* While an engine calibrates, its programs run in floats, and note the range of each linear's input
 * under the identity of its weight. The scheme w8a8_static takes its scales from those. For int4,
 * see rounding.h. */
TW_API bool tw_engine_calibrate(tw_engine *engine, bool calibrating, tw_error *error);

/* The bytes that the engine now holds for packed weights, and for the values within a run. */
TW_API size_t tw_engine_packed_bytes(tw_engine *engine);
TW_API size_t tw_engine_workspace_bytes(const tw_engine *engine);

/* The program keeps its own copy of the graph. Each range of token counts is rewritten when it is
 * first needed, so the functions below may fail for the rules' sake too. NULL on failure. */
TW_API tw_program *tw_compile(tw_engine *engine, const tw_graph *graph, tw_error *error);
TW_API void tw_program_free(tw_program *program);

/* Whether the graph has foreign calls that the importer does not know. */
TW_API bool tw_program_needs_host(const tw_program *program);

/* The operators of PyTorch that the importer knows, one on each line, for the caller to free(). The
 * names lack "aten.", "prims." and ".default", as in "add.Tensor" and "exp". NULL on failure. */
TW_API char *tw_imported_operators(tw_error *error);

/* The token count of a call in which the graph's symbols have these values, or -1. */
TW_API int64_t tw_program_tokens(const tw_program *program, const int64_t *symbols);

/* The rewritten graph for that many tokens, as IR text for the caller to free(). With `after_pass`,
 * as it stands after that pass. NULL on failure. */
TW_API char *tw_program_print(tw_program *program, int64_t tokens, const char *after_pass,
                              tw_error *error);

/* Describes the outputs of a call with these inputs, row-major and without data, and gives its
 * token count. `outputs` has room for tw_graph_output_count; `tokens` may be NULL. */
TW_API bool tw_program_describe(tw_program *program, const tw_tensor *inputs, int input_count,
                                tw_tensor *outputs, int64_t *tokens, tw_error *error);

typedef enum tw_input_use { TW_INPUT_UNUSED, TW_INPUT_PACKED, TW_INPUT_READ } tw_input_use;

/* How the program's runs so far have used an input. Where they needed only its packed copy, the
 * caller may free a parameter's memory, and from then on pass its description with NULL data. */
TW_API tw_input_use tw_program_input_use(tw_program *program, int index);

/* A call of an operator that tensorweld has no kernel for. */
typedef struct tw_foreign_call {
    const char *name;
    int number; /* among the foreign calls of the graph that was compiled, in their order */

    /* Its tensor arguments and its integer arguments, each in order, with lists flattened. The
     * operands are only to be read, and only during the call. */
    int operand_count;
    const tw_tensor *operands;
    const int *operand_inputs; /* for each, the input whose memory it lies in, or -1 */
    int integer_count;
    const int64_t *integers;

    int result_count;
    const tw_tensor *results; /* to be filled */

    /* All its arguments, as the JSON of docs/passes.md. A call that a rule made has the number -1,
     * and is known by this and its name alone. */
    const char *arguments;
} tw_foreign_call;

/* What the caller of a run may lend it. Any function may be NULL. */
typedef struct tw_host {
    void *context;

    /* Runs a foreign call, on the caller's thread, and returns whether it could. */
    bool (*call)(void *context, const tw_foreign_call *call);

    /* Calls `work` on up to `threads` threads at once, the caller's among them, and returns when
     * all have. A host with a pool of its own gives this, so that two pools do not fight for the
     * cores. */
    void (*fork)(void *context, int threads, void (*work)(void *argument), void *argument);

    /* Is asked between operators, on the caller's thread, so it must be quick. If it says so, the
     * run fails with TW_ERROR_INTERRUPTED. */
    bool (*should_stop)(void *context);
} tw_host;

/* Sizes that break one of the graph's guards, such as those of an exported program, are refused.
 * Outputs are as tw_program_describe says, with any strides. Neither they nor an input that the
 * graph stores to may overlap themselves or any other tensor. `host` may be NULL. After a failure
 * in the middle of a run, outputs and stored inputs may be partly written. */
TW_API bool tw_program_run(tw_program *program, const tw_tensor *inputs, int input_count,
                           const tw_tensor *outputs, int output_count, const tw_host *host,
                           tw_error *error);

#ifdef __cplusplus
}
#endif

#endif
