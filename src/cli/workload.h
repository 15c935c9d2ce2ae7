/* The inputs of a run, given or seeded, and memory for its outputs. */
#ifndef TW_CLI_WORKLOAD_H
#define TW_CLI_WORKLOAD_H

#include "cli/cli.h"

/* Whether the graph has the inputs and symbols of a step as `tensorweld export` writes it. */
bool is_decoder_step(const compiled *graph);

/* Zero-initialised, it is empty. */
typedef struct workload {
    int input_count, output_count;
    tw_tensor *inputs, *outputs;
    void **saved;    /* for each input that the graph stores to, what it held at first; else NULL */
    void **owned;    /* for each input, its memory, unless that is a file's */
    int64_t context; /* how many tokens a decoder's step finds in its cache */
} workload;

/* Makes the tensors suit the graph's symbols, keeping the inputs that already do. They are the
 * model's own where it has them, and otherwise seeded. On failure too, the workload is to be freed.
 */
bool workload_prepare(workload *work, const compiled *graph, tw_error *error);
void workload_free(workload *work);

/* The same in three steps, for a command that has its own inputs. An input without data becomes
 * zeros; any other is copied only if it is stored to, or not aligned. */
bool workload_start(workload *work, const compiled *graph, tw_error *error);
bool workload_adopt(workload *work, int index, const tw_tensor *tensor, bool is_stored,
                    tw_error *error);
bool workload_finish(workload *work, const compiled *graph, tw_error *error);

/* Fills an adopted input if it is a step's mask, positions or past length, and says if it is. */
bool workload_fill_step(const workload *work, int index, const char *name, const compiled *graph);

bool workload_run(const workload *work, const compiled *graph, tw_error *error);

/* Finds static scales from these inputs, if the options need any. */
bool workload_calibrate(const workload *work, const compiled *graph, const invocation *call,
                        tw_error *error);

/* Undoes a run: its stores, and its outputs, which could otherwise pass for the next one's. */
void workload_restore(const workload *work);

/* What the last run computed, outputs and stored inputs, in one array for the caller to free. */
float *workload_results(const workload *work, size_t *count);

#endif
