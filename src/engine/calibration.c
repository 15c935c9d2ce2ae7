/* Finding the ranges of activations, for static scales. They are kept by the identity of each
 * linear's weight, so that they hold for every graph of a model. */
#include <math.h>
#include <stdlib.h>

#include "engine/program.h"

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

static bool answer_call(void *context, const tw_foreign_call *call) {
    const tw_observer *observer = context;
    const tw_host *caller = observer->caller;
    if (call->number >= 0) return caller && caller->call && caller->call(caller->context, call);
    return widen_range(&observer->program->engine->ranges,
                       observer->program->identities[call->integers[0]], call->operands);
}

static bool should_stop(void *context) {
    const tw_host *caller = ((const tw_observer *)context)->caller;
    return caller && caller->should_stop && caller->should_stop(caller->context);
}

const tw_host *tw_observe(tw_observer *observer, tw_program *program, const tw_host *caller) {
    *observer = (tw_observer){{observer, answer_call, NULL, should_stop}, caller, program};
    return &observer->host;
}

static float largest_seen(const void *context, int input) {
    const tw_program *program = context;
    const struct tw_range *range = find_range(&program->engine->ranges, program->identities[input]);
    return range ? range->largest : -1;
}

tw_calibration tw_program_calibration(const tw_program *program) {
    return (tw_calibration){program->engine->ranges.calibrating, program, largest_seen};
}

bool tw_engine_calibrate(tw_engine *engine, bool calibrating, tw_error *error) {
    if (!tw_engine_lock(engine, error)) return false;
    if (engine->ranges.calibrating != calibrating) {
        engine->ranges.calibrating = calibrating;
        engine->ranges.generation++;
        tw_engine_release_weights(engine, 0); /* the other mode's copies are of no use */
    }
    tw_engine_unlock(engine);
    return true;
}
