/* The model's step for a whole batch, and the memory of the paged cache that it runs on. */
#ifndef TW_GENERATE_PAGED_RUNNER_H
#define TW_GENERATE_PAGED_RUNNER_H

#include "base/interval.h"
#include "generate/batch.h"
#include "tensorweld/generate.h"

typedef struct tw_paged_runner tw_paged_runner;

/* NULL on failure. Unless memory ran out, the error says why the model cannot be paged. */
tw_paged_runner *tw_paged_runner_create(tw_engine *engine, const tw_runner *dense,
                                        const tw_generator_settings *settings,
                                        tw_cache_layout *layout, tw_error *error);
void tw_paged_runner_free(tw_paged_runner *runner);
tw_program *tw_paged_runner_program(const tw_paged_runner *runner);

void tw_paged_runner_move(tw_paged_runner *runner, const tw_batch *batch);

/* Gives its memory to the first of these pages that lacks it, and returns whether there was one.
 * None of them may ever have been used. Only a cache that is to be filled anyway does so. */
bool tw_paged_runner_take_memory(tw_paged_runner *runner, tw_interval unused);

/* Runs the batch, whose moves have been made. `logits` has a row for each wanted token.
 * If one entry is to blame for a failure, `culprit` is set to its place. */
bool tw_paged_runner_step(tw_paged_runner *runner, const tw_batch *batch, float *logits,
                          const tw_host *host, int64_t *culprit, tw_error *error);

#endif
