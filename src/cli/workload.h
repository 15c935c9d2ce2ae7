/* Seeded inputs for a graph, and memory for its outputs. */
#ifndef TW_CLI_WORKLOAD_H
#define TW_CLI_WORKLOAD_H

#include "cli/cli.h"

/* Zero-initialised, it is empty. */
typedef struct workload {
    int input_count, output_count;
    tw_tensor *inputs, *outputs;
    void **saved; /* for each input that the graph stores to, what it held at first; else NULL */
} workload;

/* Makes the tensors suit the graph's symbols, keeping the inputs that already do. On failure too,
 * the workload is to be freed. */
bool workload_prepare(workload *work, const compiled *graph, tw_error *error);
void workload_free(workload *work);

/* Undoes a run: its stores, and its outputs, which could otherwise pass for the next one's. */
void workload_restore(const workload *work);

/* What the last run computed, outputs and stored inputs, in one array for the caller to free. */
float *workload_results(const workload *work, size_t *count);

#endif
