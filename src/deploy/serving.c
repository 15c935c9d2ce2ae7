/* One deployment's estimate: whether it fits, its times, and the flags that start it. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "deploy/simulation.h"

enum { LONGEST_REQUEST = 1 << 22, MOST_CLIENTS = 16384, LONGEST_NOTES = 1024 };

typedef struct owned_serving {
    tw_serving serving;
    char device[TW_MAX_DEVICE_NAME];
    tw_stem engine;
    tw_phrase misfit;
    char flags[TW_FLAG_COUNT * 2 * TW_LONGEST_FLAG];
    char notes[LONGEST_NOTES];
    tw_text noted; /* over those */
} owned_serving;

static bool check_load(const tw_load *load, tw_error *error) {
    const struct {
        const char *name;
        int64_t count, most;
    } counts[] = {{"prompt_tokens", load->prompt_tokens, LONGEST_REQUEST},
                  {"output_tokens", load->output_tokens, LONGEST_REQUEST},
                  {"concurrency", load->concurrency, MOST_CLIENTS},
                  {"batch", load->batch, INT32_MAX},
                  {"tokens", load->tokens, INT32_MAX},
                  {"context", load->context, INT32_MAX}};
    for (int i = 0; i < TW_COUNT_OF(counts); i++)
        if (counts[i].count < 0 || counts[i].count > counts[i].most)
            return tw_fail(error, TW_ERROR_OPTION, "%s can be up to %" PRId64 ", and not %" PRId64,
                           counts[i].name, counts[i].most, counts[i].count);
    if (load->rate != 0 && !(load->rate >= 1e-6 && load->rate <= 1e9))
        return tw_fail(error, TW_ERROR_OPTION, "rate can be from 1e-6 to 1e9 requests a second");
    const int senders = (load->concurrency > 0) + (load->rate > 0);
    if (!senders && !load->prompt_tokens && !load->output_tokens)
        return load->tokens > 0 ||
               tw_fail(error, TW_ERROR_OPTION,
                       "give prompt_tokens, output_tokens and concurrency, or one step's tokens");
    if (load->batch || load->tokens || load->context)
        return tw_fail(
            error, TW_ERROR_OPTION,
            "batch, tokens and context are for one step, and not for a load of requests");
    return (senders == 1 && load->prompt_tokens && load->output_tokens) ||
           tw_fail(error, TW_ERROR_OPTION,
                   "a load needs prompt_tokens, output_tokens, and either concurrency or rate");
}

/* Flags */

/* A name in braces stands for its value. */
static void add_flag(tw_text *text, const char *flag, const tw_deployment *d, int64_t batch) {
    const int64_t chunk = (int64_t)d->engine->chunk_tokens;
    const struct {
        const char *name, *word;
        int64_t number;
    } values[] = {{"{tp}", NULL, d->tp},         {"{dp}", NULL, d->dp},
                  {"{ep}", NULL, d->ep},         {"{pp}", NULL, d->pp},
                  {"{batch}", NULL, batch},      {"{ranks}", NULL, (int64_t)d->tp * d->dp},
                  {"{chunk}", NULL, chunk},      {"{all_chunks}", NULL, chunk * d->dp},
                  {"{quantize}", d->quantize, 0}};
    if (*flag && text->length) tw_text_add(text, " ");
    while (*flag) {
        int i = 0;
        while (i < TW_COUNT_OF(values) &&
               strncmp(flag, values[i].name, strlen(values[i].name)) != 0)
            i++;
        if (i == TW_COUNT_OF(values)) {
            tw_text_printf(text, "%c", *flag++);
            continue;
        }
        flag += strlen(values[i].name);
        if (values[i].word)
            tw_text_add(text, values[i].word);
        else
            tw_text_printf(text, "%" PRId64, values[i].number);
    }
}

static void write_flags(owned_serving *owned, const tw_placement *p) {
    const tw_serving *s = &owned->serving;
    const int64_t batches = (int64_t)s->dp * (p->engine->batch_per_stage ? s->pp : 1);
    const int64_t most = (int64_t)p->engine->max_batch;
    const int64_t batch =
        s->load.rate > 0 ? most : tw_min(tw_ceil_div(s->load.concurrency, batches), most);
    const bool is_needed[TW_FLAG_COUNT] = {s->tp * s->dp > 1,
                                           s->dp > 1,
                                           s->ep > 1,
                                           s->pp > 1,
                                           p->format->bits > 0 && p->format->bits < 16,
                                           !strcmp(s->kv_cache, "fp8"),
                                           !strcmp(s->kv_cache, "int8"),
                                           batch > 0};
    tw_text text = tw_text_over(owned->flags, sizeof owned->flags);
    for (int i = 0; i < TW_FLAG_COUNT; i++)
        if (is_needed[i]) add_flag(&text, p->engine->flags[i], &p->split, batch);
}

/* Notes */

static void note(owned_serving *owned, const char *words, const char *cause) {
    tw_text_printf(&owned->noted, "%s%s%s.", owned->noted.length ? " " : "", words, cause);
    owned->serving.notes = owned->notes;
}

static void note_what_flags_lack(owned_serving *owned, const tw_placement *p) {
    const char *obstacle = tw_split_obstacle(p);
    owned->noted = tw_text_over(owned->notes, sizeof owned->notes);
    if (obstacle) note(owned, "This engine will not start with this split, since ", obstacle);
    if (p->split.draft_tokens) note(owned, "The flags leave out ", "the draft model");
    if (p->split.prefill_tp) note(owned, "The flags leave out ", "the devices for prompts");
}

/* Estimating */

static bool fits(owned_serving *owned, const tw_placement *p, const char *role, double sequences,
                 double length) {
    const double needed = sequences * tw_sequence_bytes(p, length);
    if (needed <= p->room_bytes) return true;
    tw_text text = tw_text_over(owned->misfit.text, sizeof owned->misfit.text);
    tw_text_printf(
        &text,
        "each device%s is %.3g GB short, with %.3g GB of weights and %.3g GB of cache for "
        "%g x %g tokens",
        role, (needed - p->room_bytes) / 1e9, p->weight_bytes / 1e9, needed / 1e9, sequences,
        length);
    owned->serving.misfit = owned->misfit.text;
    return false;
}

static void estimate_step(owned_serving *owned, const tw_placement *p) {
    tw_serving *s = &owned->serving;
    if (s->load.batch == 0) s->load.batch = 1;
    const double own = ceil((double)s->load.batch / s->dp), tokens = (double)s->load.tokens;
    const double context = (double)s->load.context;
    tw_step_shape shape = {.all_tokens = (double)s->load.batch * tokens};
    if (!fits(owned, p, "", own, context + tokens)) return;
    if (tokens <= 1 + p->split.draft_tokens)
        shape = (tw_step_shape){own, own * tokens, own * context, .all_tokens = shape.all_tokens};
    else
        tw_add_chunk(&shape, own, context, tokens);
    s->step_ms = 1e3 * tw_step_seconds(p, &shape);
    s->tokens_per_s = 1e3 * shape.all_tokens / s->step_ms;
    s->tokens_per_s_per_device = s->tokens_per_s / s->devices;
}

static void describe(owned_serving *owned, const tw_placement *p, const tw_load *load) {
    const tw_deployment *d = &p->split;
    const double length =
        (double)(load->prompt_tokens + load->output_tokens + load->context + load->tokens);
    memcpy(owned->device, p->device.name, sizeof owned->device);
    owned->engine = p->engine->name;
    owned->serving =
        (tw_serving){owned->device,
                     owned->engine.text,
                     d->quantize,
                     d->kv_cache,
                     d->tp,
                     d->dp,
                     d->ep,
                     d->pp,
                     d->prefill_tp,
                     d->tp * d->dp * d->pp / p->sharing + d->prefill_tp,
                     *load,
                     .weight_bytes = p->sharing * p->weight_bytes,
                     .capacity_bytes = p->device.memory,
                     .cache_tokens = floor(fmax(0, p->room_bytes) / tw_sequence_bytes(p, length) *
                                           length * d->dp),
                     .flags = owned->flags};
    write_flags(owned, p);
    note_what_flags_lack(owned, p);
}

static bool place_prefill(const tw_placement *decode, const tw_load *load, tw_placement *prefill,
                          tw_error *error) {
    const tw_deployment *d = &decode->split;
    if (load->tokens > 0 || decode->device.link_count == 0)
        return tw_fail(error, TW_ERROR_OPTION,
                       "prefill_tp needs a load of requests, and devices with a link");
    const tw_deployment own = {d->device, d->engine, d->quantize, d->kv_cache, .tp = d->prefill_tp};
    if (tw_place_sketch(decode->sketch, &own, prefill, error)) return true;
    tw_error_prefix(error, "for prefill_tp, ");
    return false;
}

static bool estimate_load(owned_serving *owned, const tw_placement *p, const tw_placement *prefill,
                          tw_error *error) {
    const double longest = (double)tw_longest_request(&owned->serving.load, p->engine);
    if (!fits(owned, p, "", 1, longest) ||
        (prefill && !fits(owned, prefill, " for prompts", 1, longest)))
        return true;
    bool has_settled;
    if (!tw_simulate(p, prefill, &owned->serving, &has_settled, error)) return false;
    if (!has_settled)
        note(owned, "The times may be too low, since ",
             "the simulation ended before the load had settled");
    return true;
}

tw_serving *tw_estimator_serve(tw_estimator *estimator, const tw_deployment *deployment,
                               const tw_load *load, tw_error *error) {
    tw_error_clear(error);
    if (!deployment->device || !deployment->engine) {
        tw_error_set(error, TW_ERROR_OPTION, "a deployment needs a device and an engine");
        return NULL;
    }
    const tw_pipeline *options = &estimator->setups->engine.pipeline;
    tw_deployment chosen = *deployment;
    if (!chosen.quantize && options->quantisation.scheme)
        chosen.quantize = options->quantisation.scheme->name;
    if (!chosen.tp) chosen.tp = options->parallelism.tp;
    const tw_sketch *sketch = check_load(load, error) ? tw_sketch_of(estimator, error) : NULL;
    tw_placement placement, prefill;
    if (!sketch || !tw_place_sketch(sketch, &chosen, &placement, error) ||
        (chosen.prefill_tp && !place_prefill(&placement, load, &prefill, error)))
        return NULL;
    owned_serving *owned = calloc(1, sizeof *owned);
    if (!owned) return tw_no_memory(error);
    describe(owned, &placement, load);
    if (load->tokens > 0)
        estimate_step(owned, &placement);
    else if (!estimate_load(owned, &placement, chosen.prefill_tp ? &prefill : NULL, error))
        return free(owned), NULL;
    return &owned->serving;
}

void tw_serving_free(tw_serving *serving) {
    free(serving);
}
