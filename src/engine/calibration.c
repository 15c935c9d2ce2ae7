/* Answering the observers while an engine calibrates. The ranges of activations, for static scales,
 * are kept by the identity of each linear's weight, so that they hold for every graph of a model.
 */
#include <math.h>
#include <stdlib.h>

#include "engine/program.h"
#include "passes/observers.h"

static struct tw_range *find_range(const tw_activation_ranges *ranges, uint64_t identity) {
    for (int i = 0; identity != 0 && i < ranges->count; i++)
        if (ranges->items[i].identity == identity) return &ranges->items[i];
    return NULL;
}

/* A NaN or an infinity would leave no steps for the other values, so those do not count. */
static bool widen_range(tw_activation_ranges *ranges, uint64_t identity, const tw_tensor *x) {
    if (identity == 0) return true;
    struct tw_range *range = find_range(ranges, identity);
    if (!range) {
        range = realloc(ranges->items, (size_t)(ranges->count + 1) * sizeof *range);
        if (!range) return false;
        ranges->items = range;
        range += ranges->count++;
        *range = (struct tw_range){identity, 0};
    }
    for (int64_t i = 0, count = tw_tensor_elements(x); i < count; i++) {
        float magnitude = fabsf((float)tw_tensor_get(x, i));
        if (isfinite(magnitude) && magnitude > range->largest) range->largest = magnitude;
    }
    return true;
}

static bool see_linear(const tw_observer *observer, const tw_foreign_call *call) {
    enum { RESULT, X, WEIGHT, ENDS };
    tw_rounding *rounding = &observer->program->engine->rounding;
    const tw_seen_linear linear = {.key = (uint64_t)call->integers[0],
                                   .layer_key = (uint64_t)call->integers[1],
                                   .x = &call->operands[X],
                                   .weight = &call->operands[WEIGHT],
                                   .ends =
                                       call->operand_count > ENDS ? &call->operands[ENDS] : NULL,
                                   .result = call->results};
    const tw_execution *run = observer->run;
    tw_copy(&run->machine, call->results, &call->operands[RESULT]);
    if (!tw_calibrator_see_linear(rounding->calibrator, &run->machine, &linear, run->error))
        return false;
    atomic_store(&rounding->progress, tw_calibrator_progress(rounding->calibrator));
    return true;
}

static bool answer_call(void *context, const tw_foreign_call *call) {
    const tw_observer *observer = context;
    const tw_host *caller = observer->caller;
    tw_engine *engine = observer->program->engine;
    const char *ours = call->number < 0 ? call->name : "";
    if (!strcmp(ours, TW_LINEAR_OBSERVER)) return see_linear(observer, call);
    if (!strcmp(ours, TW_OUTCOME_OBSERVER))
        return tw_calibrator_see_outcome(engine->rounding.calibrator, &observer->run->machine,
                                         call->operands, observer->run->error);
    if (!strcmp(ours, TW_RANGE_OBSERVER))
        return widen_range(&engine->ranges, observer->program->identities[call->integers[0]],
                           call->operands);
    return caller && caller->call && caller->call(caller->context, call);
}

static bool should_stop(void *context) {
    const tw_host *caller = ((const tw_observer *)context)->caller;
    return caller && caller->should_stop && caller->should_stop(caller->context);
}

void tw_observe(tw_observer *observer, tw_program *program, tw_execution *run) {
    *observer = (tw_observer){{observer, answer_call, NULL, should_stop}, run->host, program, run};
    run->host = &observer->host;
}

static float largest_seen(const void *context, int input) {
    const tw_program *program = context;
    const struct tw_range *range = find_range(&program->engine->ranges, program->identities[input]);
    return range ? range->largest : -1;
}

static const tw_weight_format *stored_format(const void *context, uint64_t key) {
    const tw_program *program = context;
    const tw_rounded_weight *found = tw_find_rounding(&program->engine->rounding.store, key);
    return found ? found->format : NULL;
}

tw_calibration tw_program_calibration(const tw_program *program) {
    const tw_engine *engine = program->engine;
    return (tw_calibration){engine->ranges.calibrating, program, largest_seen, program->digests,
                            engine->rounding.store.mapping ? stored_format : NULL};
}

static bool switch_calibrator(tw_engine *engine, bool calibrating, tw_error *error) {
    tw_calibrator_free(engine->rounding.calibrator);
    engine->rounding.calibrator = NULL;
    atomic_store(&engine->rounding.progress, 0);
    if (!calibrating || !tw_rounding_applies(engine)) return true;
    return (engine->rounding.calibrator = tw_calibrator_create(error)) != NULL;
}

bool tw_engine_calibrate(tw_engine *engine, bool calibrating, tw_error *error) {
    if (!tw_engine_lock(engine, error)) return false;
    if (engine->ranges.calibrating != calibrating &&
        switch_calibrator(engine, calibrating, error)) {
        engine->ranges.calibrating = calibrating;
        engine->ranges.generation++;
        tw_engine_release_weights(engine, 0); /* the other mode's copies are of no use */
    }
    tw_engine_unlock(engine);
    return !tw_failed(error);
}
