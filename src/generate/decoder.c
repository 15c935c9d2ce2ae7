/* A decoder: a runner with one batch of sequences, which share a KV cache and a sampler. */
#include "tensorweld/decoder.h"

#include <inttypes.h>
#include <stdlib.h>

#include "generate/sampling.h"
#include "import/model.h"
#include "tensorweld/generate.h"

typedef struct running_batch {
    tw_kv_cache *cache;
    float *logits; /* [count, vocabulary] */
    tw_sequence **sequences;
    int64_t count;
} running_batch;

struct tw_decoder {
    const tw_model *model;
    tw_runner *runner;
    tw_sampler *sampler;
    const tw_host *host;
    running_batch batch;
};

tw_decoder *tw_decoder_create(tw_engine *engine, const tw_model *model, tw_error *error) {
    tw_error_clear(error);
    tw_decoder *d = calloc(1, sizeof *d);
    if (!d) return tw_no_memory(error);
    d->model = model;
    d->runner = tw_runner_create(engine, model, error);
    if (d->runner) d->sampler = tw_sampler_create(tw_runner_vocabulary(d->runner), 0, error);
    if (d->sampler && tw_decoder_reset(d, 1, error)) return d;
    tw_decoder_free(d);
    return NULL;
}

static void free_batch(running_batch *b) {
    for (int64_t i = 0; i < b->count; i++)
        tw_sequence_free(b->sequences[i]);
    free(b->sequences);
    free(b->logits);
    tw_kv_cache_free(b->cache);
}

void tw_decoder_free(tw_decoder *decoder) {
    if (!decoder) return;
    free_batch(&decoder->batch);
    tw_sampler_free(decoder->sampler);
    tw_runner_free(decoder->runner);
    free(decoder);
}

bool tw_decoder_reset(tw_decoder *decoder, int64_t batch, tw_error *error) {
    running_batch b = {.cache = tw_runner_create_cache(decoder->runner, batch, error)};
    if (!b.cache) return false;
    b.logits = calloc((size_t)batch, (size_t)decoder->sampler->vocabulary * sizeof *b.logits);
    b.sequences = b.logits ? calloc((size_t)batch, sizeof *b.sequences) : NULL;
    bool made = b.sequences || tw_fail_memory(error);
    while (made && b.count < batch)
        made = (b.sequences[b.count++] = tw_sequence_create(decoder->sampler, error)) != NULL;
    free_batch(made ? &decoder->batch : &b);
    if (made) decoder->batch = b;
    return made;
}

void tw_decoder_set_host(tw_decoder *decoder, const tw_host *host) {
    decoder->host = host;
}

bool tw_decoder_step(tw_decoder *decoder, const int64_t *tokens, int64_t count, tw_error *error) {
    const running_batch *b = &decoder->batch;
    bool ran = true;
    for (int64_t i = 0; ran && i < b->count; i++)
        ran = tw_sequence_append(b->sequences[i], tokens + i * count, count, error);
    ran = ran &&
          tw_runner_step(decoder->runner, b->cache, b->sequences, b->logits, decoder->host, error);
    for (int64_t i = 0; !ran && i < b->count; i++)
        tw_sequence_truncate(b->sequences[i], tw_kv_cache_describe(b->cache).length);
    return ran;
}

const float *tw_decoder_logits(const tw_decoder *decoder, int64_t sequence) {
    const tw_decoder_info info = tw_decoder_describe(decoder);
    const bool exists = info.length > 0 && sequence >= 0 && sequence < info.batch;
    return exists ? decoder->batch.logits + sequence * info.vocabulary : NULL;
}

static bool set_sampling(tw_sampler *sampler, tw_sampling given, tw_error *error) {
    sampler->seed = given.seed;
    return tw_sampler_set(sampler, "temperature", &given.temperature, 1, error) &&
           tw_sampler_set(sampler, "top_k", &(double){(double)given.top_k}, 1, error) &&
           tw_sampler_set(sampler, "top_p", given.top_p != 0 ? &given.top_p : &(double){1}, 1,
                          error) &&
           tw_sampler_set(sampler, "min_p", &given.min_p, 1, error) &&
           tw_sampler_set(sampler, "repetition_penalty", &given.repetition_penalty, 1, error);
}

int64_t tw_decoder_sample(tw_decoder *decoder, int64_t sequence, tw_sampling *sampling,
                          tw_error *error) {
    tw_error_clear(error);
    const float *logits = tw_decoder_logits(decoder, sequence);
    if (!logits)
        tw_error_set(error, TW_ERROR_INPUT, "no step has given logits for sequence %" PRId64,
                     sequence);
    if (!logits || !set_sampling(decoder->sampler, sampling ? *sampling : (tw_sampling){0}, error))
        return TW_NO_TOKEN;
    const int64_t token = tw_sequence_sample(decoder->batch.sequences[sequence], logits, error);
    if (sampling) sampling->seed = decoder->sampler->seed;
    return token;
}

bool tw_decoder_is_stop(const tw_decoder *decoder, int64_t token) {
    for (int i = 0; i < decoder->model->decoder.stop_tokens.count; i++)
        if (decoder->model->decoder.stop_tokens.items[i] == token) return true;
    return false;
}

tw_decoder_info tw_decoder_describe(const tw_decoder *decoder) {
    const tw_kv_cache_info cache = tw_kv_cache_describe(decoder->batch.cache);
    return (tw_decoder_info){decoder->sampler->vocabulary, decoder->model->decoder.max_length,
                             cache.batch, cache.length, cache.bytes};
}

tw_program *tw_decoder_program(const tw_decoder *decoder) {
    return tw_runner_program(decoder->runner);
}
