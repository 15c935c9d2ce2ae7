/* Running the placing graph of paged_graph.h, and finding out what its masks do. */
#ifndef TW_GENERATE_PLACING_H
#define TW_GENERATE_PLACING_H

#include "generate/batch.h"
#include "generate/paged_graph.h"

typedef struct tw_placer {
    const tw_runner *runner;
    const tw_paged_graphs *graphs;
    tw_engine *engine; /* its own: this work is neither quantised nor shared among ranks */
    tw_program *program;
    int output_count;
    tw_tensor *outputs; /* for all the tokens of a step */
    tw_tensor *parts, *inputs;
} tw_placer;

/* The placer starts with its first two fields set, and is to be closed in any case. */
bool tw_placer_open(tw_placer *placer, tw_error *error);
void tw_placer_close(tw_placer *placer);

/* Makes the outputs anew, for so many tokens, with masks that are `width` wide. */
bool tw_placer_reserve(tw_placer *placer, int64_t tokens, int64_t width, tw_error *error);

/* Fills the outputs' rows from `first_row` on, for one sequence. */
bool tw_place_entry(tw_placer *placer, const tw_batch_entry *entry, int64_t first_row,
                    int64_t width, tw_error *error);

/* Fails with TW_ERROR_UNSUPPORTED if a token's row depends on what comes after it. */
bool tw_placer_check(tw_placer *placer, tw_error *error);

/* Sets each mask's sliding window, by output; 0 if it has none. */
bool tw_placer_find_windows(tw_placer *placer, int64_t *windows, tw_error *error);

#endif
