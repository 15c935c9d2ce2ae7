/* The inputs of a decoder's step that follow from how many tokens are cached. */
#ifndef TW_CLI_STEP_H
#define TW_CLI_STEP_H

#include "cli/cli.h"

/* Whether the graph has the inputs and symbols of a step as `tensorweld export` writes it. */
bool is_decoder_step(const compiled *graph);

/* Whether that is the name of the length, the mask or the positions. */
bool is_step_input(const char *name);

/* Fills the input if it is one of those, and returns whether it is. */
bool fill_step_input(const compiled *graph, const char *name, const tw_tensor *tensor,
                     int64_t context);

#endif
