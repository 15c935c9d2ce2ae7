/* An engine's side of calibrating int4, and of finding the stored weights again. */
#include <stdlib.h>

#include "engine/program.h"
#include "runtime/views.h"

bool tw_rounding_applies(const tw_engine *engine) {
    const tw_scheme *scheme = engine->pipeline.quantisation.scheme;
    return scheme && scheme->widest;
}

static bool is_calibrating(const tw_engine *engine, tw_error *error) {
    return engine->rounding.calibrator ||
           tw_fail(error, TW_ERROR_OPTION, "this needs quantize=int4, and tw_engine_calibrate");
}

bool tw_rounding_next(tw_engine *engine, tw_rounding_run *run, tw_error *error) {
    if (!tw_engine_lock(engine, error)) return false;
    tw_calibrator *calibrator = engine->rounding.calibrator;
    const bool done = is_calibrating(engine, error) && tw_calibrator_next(calibrator, run, error);
    if (done) atomic_store(&engine->rounding.progress, tw_calibrator_progress(calibrator));
    tw_engine_unlock(engine);
    return done;
}

double tw_rounding_progress(const tw_engine *engine) {
    return atomic_load(&engine->rounding.progress);
}

bool tw_rounding_save(tw_engine *engine, const char *path, tw_error *error) {
    if (!tw_engine_lock(engine, error)) return false;
    const bool saved = is_calibrating(engine, error) &&
                       tw_calibrator_save(engine->rounding.calibrator,
                                          engine->pipeline.quantisation.bits, path, error);
    tw_engine_unlock(engine);
    return saved;
}

bool tw_rounding_load(tw_engine *engine, const char *path, tw_error *error) {
    if (!tw_engine_lock(engine, error)) return false;
    tw_rounding_store store = {0};
    const bool loaded =
        (tw_rounding_applies(engine) ||
         tw_fail(error, TW_ERROR_OPTION, "stored roundings are for quantize=int4")) &&
        tw_open_roundings(&store, path, error);
    if (loaded) {
        tw_pages_unload(store.mapping, store.mapped_bytes);
        tw_close_roundings(&engine->rounding.store);
        engine->rounding.store = store;
        engine->ranges.generation++;
        tw_engine_release_weights(engine, 0);
    }
    tw_engine_unlock(engine);
    return loaded;
}

/* Digests */

uint64_t tw_weight_digest(const tw_tensor *weight) {
    uint64_t digest = tw_digest_bytes(weight->data, tw_tensor_span(weight));
    for (int axis = 0; axis < weight->rank; axis++) {
        digest = tw_hash_mix(digest, (uint64_t)weight->shape[axis]);
        if (weight->shape[axis] > 1) digest = tw_hash_mix(digest, (uint64_t)weight->strides[axis]);
    }
    tw_unload_if_mapped(weight);
    return tw_hash_mix(digest, weight->dtype);
}

static bool is_same_weight(const tw_tensor *known, const tw_tensor *given) {
    return known->identity == given->identity && known->identity != 0 &&
           tw_same_layout(known, given) && (!given->data || known->data == given->data);
}

/* Each weight is read once for all of an engine's programs, and again when it has changed. */
static bool find_digest(tw_rounding *rounding, const tw_tensor *weight, tw_known_weight *found,
                        tw_error *error) {
    tw_known_weight *known = rounding->known;
    int at = 0;
    while (at < rounding->known_count && !is_same_weight(&known[at].tensor, weight))
        at++;
    if (at < rounding->known_count && known[at].tensor.version == weight->version) {
        *found = known[at];
        return true;
    }
    *found = (tw_known_weight){*weight, weight->data ? tw_weight_digest(weight) : 0};
    if (weight->identity == 0) return true;
    if (at == rounding->known_count) {
        known = realloc(rounding->known, (size_t)(at + 1) * sizeof *known);
        if (!known) return tw_fail_memory(error);
        rounding->known = known;
        rounding->known_count++;
    }
    known[at] = *found;
    return true;
}

bool tw_update_digests(tw_program *program, const tw_tensor *inputs, bool *changed,
                       tw_error *error) {
    tw_rounding *rounding = &program->engine->rounding;
    if (!rounding->calibrator && !rounding->store.mapping) return true;
    for (int i = 0; i < program->edges->inputs.count; i++) {
        const tw_tensor *given = &inputs[i];
        tw_known_weight *last = &program->weights[i];
        if (!tw_node_is(program->edges->inputs.items[i]->node, TW_OP_PARAM) || given->rank < 2 ||
            (is_same_weight(&last->tensor, given) && last->tensor.version == given->version))
            continue;
        if (!find_digest(rounding, given, last, error)) return false;
        *changed |= program->digests[i] != last->digest;
        program->digests[i] = last->digest;
    }
    return true;
}
