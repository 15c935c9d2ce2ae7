/* Calibrating the scheme int4: error feedback, and each layer's bits by its measured sensitivity.
 *
 *   tw_engine_calibrate(engine, true)       the model now runs in floats, and may sample its text
 *   while tw_rounding_next wants a run      make it, on an empty cache
 *   tw_rounding_save(engine, path)
 *   tw_engine_calibrate(engine, false)      this also gives up a calibration that has not ended
 *   tw_rounding_load(engine, path)          a later start needs only this
 *
 * Until a file is loaded, int4 rounds every weight to the nearest of 16 levels. Afterwards, a
 * weight that the file does not have, or that has changed, gets the scheme int8. */
#ifndef TENSORWELD_ROUNDING_H
#define TENSORWELD_ROUNDING_H

#include "tensorweld/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum tw_rounding_run {
    TW_RUN_NO_MORE,
    TW_RUN_EXCERPT, /* a few dozen tokens of the inputs, the same each time; once for each layer */
    TW_RUN_WHOLE,   /* all the inputs as one batch, so that one layer's statistics are enough */
} tw_rounding_run;

/* Whether the engine's scheme has such a calibration. */
TW_API bool tw_rounding_applies(const tw_engine *engine);

/* Takes in the last run, and says which is wanted next. */
TW_API bool tw_rounding_next(tw_engine *engine, tw_rounding_run *run, tw_error *error);

/* How far the runs have come, from 0 to 1. It does not wait for one that is under way. */
TW_API double tw_rounding_progress(const tw_engine *engine);

TW_API bool tw_rounding_save(tw_engine *engine, const char *path, tw_error *error);

/* The file is mapped, and must not be overwritten in place while the engine lives. */
TW_API bool tw_rounding_load(tw_engine *engine, const char *path, tw_error *error);

/* Of a weight's dtype, layout and contents, for naming a model's file in a cache. */
TW_API uint64_t tw_weight_digest(const tw_tensor *weight);

#ifdef __cplusplus
}
#endif

#endif
