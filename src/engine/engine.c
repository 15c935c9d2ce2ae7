#include <stdlib.h>

#include "engine/engine.h"
#include "runtime/kernel_check.h"

const char *tw_version(void) {
    return TW_VERSION;
}

const char *tw_available_kernel_set(int index) {
    const tw_kernel_set *set = tw_kernel_set_at(index);
    return set ? tw_kernel_set_name(set) : NULL;
}

static bool choose_kernel_set(tw_engine *engine, tw_error *error) {
    const char *forced = getenv("TENSORWELD_ISA");
    engine->kernel_set = tw_kernel_set_find(forced && *forced ? forced : NULL);
    if (engine->kernel_set) return tw_check_kernel_set(engine->kernel_set, error);
    char usable[64];
    tw_text text = tw_text_over(usable, sizeof usable);
    for (int i = 0; tw_available_kernel_set(i); i++)
        tw_text_printf(&text, "%s%s", i ? ", " : "", tw_available_kernel_set(i));
    return tw_fail(error, TW_ERROR_OPTION,
                   "TENSORWELD_ISA is '%s', but the kernel sets for this processor are: %s", forced,
                   usable);
}

static void init_turn(pthread_mutex_t *turn) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(turn, &attributes);
    pthread_mutexattr_destroy(&attributes);
}

static bool choose_device(tw_engine *engine, tw_error *error) {
    return !tw_has_automatic_threshold(engine) || *engine->device.name ||
           tw_find_device(NULL, &engine->device, error);
}

/* Ranks that took their thresholds from different devices would not meet. */
static uint64_t fingerprint_of(const tw_engine *engine) {
    const char *set = tw_engine_kernel_set(engine);
    uint64_t hash =
        tw_hash_mix(tw_pipeline_fingerprint(&engine->pipeline), tw_hash_bytes(set, strlen(set)));
    /* Variants of one set may choose other groups, and so would split a layer otherwise. */
    const tw_scheme *scheme = engine->pipeline.quantisation.scheme;
    if (scheme && scheme->rotates)
        hash = tw_hash_mix(hash, tw_gains_by_headroom(engine->kernel_set));
    for (int i = 0; i < TW_THRESHOLD_COUNT; i++)
        hash = tw_hash_mix(hash, engine->automatic[i] ? tw_device_fingerprint(&engine->device) : 0);
    return hash;
}

tw_engine *tw_engine_create(const tw_option *options, int option_count, tw_error *error) {
    tw_error_clear(error);
    tw_engine *engine = calloc(1, sizeof *engine);
    if (engine) {
        init_turn(&engine->turn);
        if (tw_apply_options(engine, options, option_count, error) &&
            choose_kernel_set(engine, error) && choose_device(engine, error))
            engine->local =
                tw_local_ranks_create(engine->pipeline.parallelism.tp, engine->threads, error);
        if (engine->local) {
            engine->fingerprint = fingerprint_of(engine);
            return engine;
        }
    }
    (void)tw_fail_memory(error); /* unless another cause came first */
    tw_engine_free(engine);
    return NULL;
}

void tw_engine_free(tw_engine *engine) {
    if (!engine) return;
    tw_local_ranks_free(engine->local);
    tw_pipeline_free(&engine->pipeline);
    free(engine->ranges.items);
    tw_calibrator_free(engine->rounding.calibrator);
    tw_close_roundings(&engine->rounding.store);
    free(engine->rounding.known);
    pthread_mutex_destroy(&engine->turn);
    free(engine);
}

int tw_engine_threads(const tw_engine *engine) {
    return engine->local->threads;
}

const char *tw_engine_kernel_set(const tw_engine *engine) {
    return tw_kernel_set_name(engine->kernel_set);
}

void tw_engine_release_weights(tw_engine *engine, uint64_t identity) {
    for (int i = 0; i < engine->local->count; i++)
        tw_weights_release(&engine->local->ranks[i].weights, identity);
}

void tw_engine_move_weights(tw_engine *engine, uint64_t identity, const void *from, void *to) {
    for (int i = 0; i < engine->local->count; i++)
        tw_weights_move(&engine->local->ranks[i].weights, identity, from, to);
}

size_t tw_engine_packed_bytes(tw_engine *engine) {
    size_t bytes = 0;
    for (int i = 0; i < engine->local->count; i++)
        bytes += tw_weights_bytes(&engine->local->ranks[i].weights);
    return bytes;
}

size_t tw_engine_workspace_bytes(const tw_engine *engine) {
    size_t bytes = 0;
    for (int i = 0; i < engine->local->count; i++)
        bytes += atomic_load(&engine->local->ranks[i].workspace_bytes);
    return bytes;
}

bool tw_engine_lock(tw_engine *engine, tw_error *error) {
    tw_error_clear(error);
    return pthread_mutex_lock(&engine->turn) == 0 ||
           tw_fail(error, TW_ERROR_UNSUPPORTED,
                   "an operator that the host runs has called back into the engine that runs it");
}

void tw_engine_unlock(tw_engine *engine) {
    pthread_mutex_unlock(&engine->turn);
}
