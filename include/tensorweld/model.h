/* Models: a graph from a file, with the weights and the names that the file gives it.
 * docs/files.md describes the files. A model never changes once it has its weights, but for the
 * buffers that its graph writes, so any number of threads and engines may use it. */
#ifndef TENSORWELD_MODEL_H
#define TENSORWELD_MODEL_H

#include "tensorweld/graph.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tw_model tw_model;

/* Reads a .pt2 archive, or IR text, which has no weights. The weights are compared with their
 * checksums, and mapped: the file must not be overwritten in place while the model lives. NULL on
 * failure, with a message that starts with the path. */
TW_API tw_model *tw_model_load(const char *path, tw_error *error);
TW_API void tw_model_free(tw_model *model);

/* These four give what lasts as long as the model, and NULL for an index out of range. */
TW_API const tw_graph *tw_model_graph(const tw_model *model);
TW_API const char *tw_model_input_name(const tw_model *model, int index);
TW_API const char *tw_model_output_name(const tw_model *model, int index);

/* The file's own tensor for an input, ready for tw_program_run; NULL if the caller is to give that
 * input. Its data is NULL if the model was exported without weights. A buffer that the graph writes
 * is a copy in memory, which keeps its state from run to run. */
TW_API const tw_tensor *tw_model_tensor(const tw_model *model, int index);

/* Gives a weight that the file left out its values, before the model is used: those of the
 * row-major `pieces`, one after another, cast if they are floats of another dtype. A single aligned
 * piece of the weight's dtype is used where it lies, and must outlive the model. */
TW_API bool tw_model_set_weight(tw_model *model, const char *name, const tw_tensor *pieces,
                                int count, tw_error *error);

/* A model holds only for the ranges of sizes, and under the guards, that it was exported with. A
 * run refuses other sizes; these check the symbols' values, or the inputs that give them,
 * beforehand. */
TW_API bool tw_model_check_sizes(const tw_model *model, const int64_t *symbols, tw_error *error);
TW_API bool tw_model_check_inputs(const tw_model *model, const tw_tensor *inputs, int input_count,
                                  tw_error *error);

/* One of the archive's extra files, such as "tokenizer.json", followed by a zero, for the caller to
 * free(). NULL on failure; or, with the status TW_OK, if there is no such file. */
TW_API char *tw_model_extra_file(const tw_model *model, const char *name, size_t *length,
                                 tw_error *error);

#ifdef __cplusplus
}
#endif

#endif
