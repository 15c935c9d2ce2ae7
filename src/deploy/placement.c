/* Dividing a sketch among ranks, and what each then holds. step_time.c has the time. */
#include "deploy/placement.h"

#include <math.h>

#include "base/interval.h"
#include "tensorweld/engine.h"

enum { MOST_DRAFT_TOKENS = 16 };

/* The activations of a step, in rows of the residual stream for each token of a chunk. */
enum { WORKING_ROWS = 16 };

static const tw_served_format FORMATS[] = {
    {"none", 0, TW_F32},     {"bf16", 16, TW_BF16},  {"fp8", 8, TW_F8E4M3},
    {"nvfp4", 4.5, TW_U8},   {"mxfp4", 4.25, TW_U8}, {"mxfp4a16", 4.25, TW_F32},
    {"int8", 8.25, TW_I8},   {"w8a8", 8, TW_I8},     {"w8a8_static", 8, TW_I8},
    {"w8a16", 8, TW_F32},    {"int4", 4.55, TW_I8},  {"w4a8", 4.25, TW_I8},
    {"w4a16", 4.25, TW_F32},
};

static bool choose_format(tw_placement *p, tw_error *error) {
    const char *name = p->split.quantize ? p->split.quantize : "none";
    p->rotates = tw_scheme_rotates(name);
    char known[200];
    tw_text text = tw_text_over(known, sizeof known);
    for (p->format = FORMATS; p->format < FORMATS + TW_COUNT_OF(FORMATS); p->format++) {
        if (!strcmp(p->format->name, name)) return p->split.quantize = p->format->name, true;
        tw_text_printf(&text, "%s, ", p->format->name);
    }
    return tw_fail(error, TW_ERROR_OPTION, "quantize takes %snot '%.100s'", known, name);
}

/* Checkpoints in fp8 and fp4 are served with an fp8 cache. */
static bool choose_cache(tw_placement *p, tw_error *error) {
    static const char *const NAMES[] = {"bf16", "fp8", "int8"};
    const bool has[] = {true, *p->engine->flags[TW_FLAG_FP8_CACHE],
                        *p->engine->flags[TW_FLAG_INT8_CACHE]};
    const char *name = p->split.kv_cache;
    const tw_precision needed =
        p->engine->fp8_cache_needs_fp4 ? TW_PRECISION_FP4 : TW_PRECISION_FP8;
    const bool is_narrow = (p->format->dtype == TW_F8E4M3 || p->format->dtype == TW_U8) &&
                           p->device.matrix_rates[needed] > 0;
    if (!name || !strcmp(name, "auto")) name = NAMES[is_narrow && has[1]];
    for (int i = 0; i < TW_COUNT_OF(NAMES); i++) {
        if (strcmp(name, NAMES[i]) != 0) continue;
        p->split.kv_cache = NAMES[i];
        return has[i] || tw_fail(error, TW_ERROR_OPTION, "the engine %s has no %s cache",
                                 p->engine->name.text, name);
    }
    return tw_fail(error, TW_ERROR_OPTION, "kv_cache takes auto, bf16, fp8 or int8, not '%.100s'",
                   name);
}

static bool check_count(tw_placement *p, const char *name, int *count, tw_engine_flag flag,
                        tw_error *error) {
    if (*count == 0) *count = 1;
    if (*count < 1 || *count > TW_MAX_GROUP)
        return tw_fail(error, TW_ERROR_OPTION, "%s can be 1 to %d, and not %d", name, TW_MAX_GROUP,
                       *count);
    return *count == 1 || *p->engine->flags[flag] ||
           tw_fail(error, TW_ERROR_OPTION, "the engine %s has no %s", p->engine->name.text, name);
}

static bool check_split(tw_placement *p, tw_error *error) {
    tw_deployment *d = &p->split;
    const tw_sketch *sketch = p->sketch;
    if (!check_count(p, "tp", &d->tp, TW_FLAG_TP, error) ||
        !check_count(p, "dp", &d->dp, TW_FLAG_DP, error) ||
        !check_count(p, "ep", &d->ep, TW_FLAG_EP, error) ||
        !check_count(p, "pp", &d->pp, TW_FLAG_PP, error))
        return false;
    const int ranks = d->tp * d->dp;
    if (ranks > TW_MAX_GROUP)
        return tw_fail(error, TW_ERROR_OPTION, "tp * dp can be up to %d", TW_MAX_GROUP);
    if (d->tp > sketch->heads)
        return tw_fail(error, TW_ERROR_OPTION, "tp is %d, and the model has only %g heads", d->tp,
                       sketch->heads);
    if (d->ep > fmax(1, sketch->experts))
        return tw_fail(error, TW_ERROR_OPTION, "ep is %d, and the model has %g experts", d->ep,
                       sketch->experts);
    if (ranks % d->ep != 0)
        return tw_fail(error, TW_ERROR_OPTION, "ep is %d, and must divide tp * dp, which is %d",
                       d->ep, ranks);
    if (d->pp > sketch->layers)
        return tw_fail(error, TW_ERROR_OPTION, "pp is %d, and the model has only %g layers", d->pp,
                       sketch->layers);
    if (d->draft_tokens < 0 || d->draft_tokens > MOST_DRAFT_TOKENS)
        return tw_fail(error, TW_ERROR_OPTION, "draft_tokens can be up to %d", MOST_DRAFT_TOKENS);
    if (d->draft_tokens ? !(d->acceptance > 0 && d->acceptance <= 1) : d->acceptance != 0)
        return tw_fail(error, TW_ERROR_OPTION,
                       "speculation needs draft_tokens, and an acceptance above 0 and at most 1");
    return true;
}

static bool divides_heads(const tw_placement *p) {
    const double tp = p->split.tp;
    for (int i = 0; i < p->sketch->kernels.count; i++) {
        const tw_sketched *k = &p->sketch->kernels.items[i];
        if (k->kind != TW_SKETCHED_ATTENTION) continue;
        if (fmod(k->heads, tp) != 0 || fmod(fmax(k->kv_heads, tp), fmin(k->kv_heads, tp)) > 0)
            return false;
    }
    return true;
}

const char *tw_split_obstacle(const tw_placement *p) {
    const tw_deployment *d = &p->split;
    if (!p->engine->splits_heads_unevenly && !divides_heads(p))
        return "tp must divide the heads, and divide the KV heads or be a multiple of them";
    if (d->dp > 1 && d->tp > 1 && !p->engine->replicates_partly)
        return "dp must be 1, or take all the ranks";
    if (d->ep > 1 && d->ep < d->tp * d->dp && !p->engine->splits_experts_partly)
        return "ep must be 1, or take all the ranks";
    return NULL;
}

/* Of so many ranks, with that many devices from one to the next. */
static bool spread_over(const tw_device *device, int count, int stride, tw_spread *spread,
                        tw_error *error) {
    tw_arg ranks[TW_MAX_GROUP];
    for (int i = 0; i < count; i++)
        ranks[i] = TW_INT((int64_t)i * stride);
    return tw_spread_of(device, TW_LIST(ranks, count), 0, spread, error);
}

static void adapt_device(tw_placement *p) {
    const tw_serving_engine *engine = p->engine;
    tw_device *device = &p->device;
    if (engine->kernel > 0) device->launch = engine->kernel;
    if (engine->half_width > 0) device->half_width = engine->half_width;
    if (engine->expert_efficiency > 0) device->expert_efficiency = engine->expert_efficiency;
    device->matrix_efficiency *= engine->matrix_speed;
    device->memory_efficiency *= engine->memory_speed;
    for (int i = 0; i < device->link_count; i++)
        device->links[i].efficiency *= engine->link_speed;
    p->summing = *device;
    /* Such kernels work only within a host. */
    for (int i = 0; engine->collective > 0 && i < device->link_count; i++)
        if (device->links[i].devices > 0) p->summing.links[i].startup = engine->collective;
}

double tw_layer_share(const tw_placement *p, int stage) {
    const int last = p->split.pp - 1, turn = stage == last ? last : last - 1 - stage;
    const tw_interval own = tw_block_of((int64_t)p->sketch->layers, p->split.pp, turn);
    return (double)tw_length(own) / p->sketch->layers;
}

double tw_ways_of(const tw_placement *p, const tw_sketched *k) {
    const tw_deployment *d = &p->split;
    if (k->division == TW_UNDIVIDED) return 1;
    return k->experts > 0 ? (double)(d->tp * d->dp) / d->ep : d->tp;
}

bool tw_is_narrowed(const tw_placement *p, const tw_sketched *k) {
    if (p->format->bits == 0) return false;
    if (k->block == TW_HEAD_BLOCK) return p->engine->head_bits > 0 && p->format->bits < 16;
    if (k->block == TW_MIXER_BLOCK) return p->format->bits >= 8 || p->sketch->experts == 0;
    return k->division != TW_UNDIVIDED;
}

double tw_weight_bits(const tw_placement *p, const tw_sketched *k) {
    if (!tw_is_narrowed(p, k)) return k->weight_bits;
    return k->block == TW_HEAD_BLOCK ? p->engine->head_bits : p->format->bits;
}

double tw_cached_bytes(const tw_placement *p, const tw_sketched *k) {
    const double own = (double)tw_dtype_size(k->dtype);
    if (k->kind == TW_SKETCHED_RECURRENCE) return k->cached * own / p->split.tp;
    return k->cached * (strcmp(p->split.kv_cache, "bf16") ? 1 : own) *
           ceil(k->kv_heads / p->split.tp) / k->kv_heads;
}

/* One rank's. A head that is tied to the embedding needs its own copy in another stage. */
static double stage_weight_bytes(const tw_placement *p, int stage) {
    const tw_sketch *sketch = p->sketch;
    const bool is_last = stage == p->split.pp - 1;
    const double others = sketch->other_weight_bytes + (is_last ? 0 : sketch->tied_bytes);
    double bytes = stage == 0 ? others / p->split.tp : 0;
    for (const tw_sketched *k = sketch->kernels.items;
         k < sketch->kernels.items + sketch->kernels.count; k++) {
        const double experts = k->experts > 0 ? ceil(k->experts / p->split.ep) : 1;
        const double share = k->block == TW_HEAD_BLOCK ? is_last : tw_layer_share(p, stage);
        bytes += share * k->count * experts * k->columns * k->depth / tw_ways_of(p, k) *
                 tw_weight_bits(p, k) / 8;
    }
    return bytes;
}

static void weigh(tw_placement *p) {
    const double usable = p->device.memory / p->sharing * p->engine->memory_fraction -
                          WORKING_ROWS * p->engine->idle_chunk_tokens * p->sketch->token_bytes;
    for (int stage = 0; stage < p->split.pp; stage++) {
        const double share = tw_layer_share(p, stage), bytes = stage_weight_bytes(p, stage);
        if (stage > 0 && (usable - bytes) / share >= p->room_bytes / p->layer_share) continue;
        p->layer_share = share;
        p->weight_bytes = bytes;
        p->room_bytes = usable - bytes;
    }
}

bool tw_place_sketch(const tw_sketch *sketch, const tw_deployment *deployment, tw_placement *p,
                     tw_error *error) {
    *p = (tw_placement){sketch, deployment->engine, .split = *deployment,
                        .device = *deployment->device};
    const tw_deployment *d = &p->split;
    if (!choose_format(p, error) || !choose_cache(p, error) || !check_split(p, error) ||
        !spread_over(&p->device, d->tp, 1, &p->tensor_ranks, error) ||
        !spread_over(&p->device, d->tp * d->dp, 1, &p->all_ranks, error) ||
        !spread_over(&p->device, d->pp, d->tp * d->dp, &p->stages, error))
        return false;
    if (p->engine->narrows_f32 || p->format->dtype == TW_BF16) p->sketch = sketch->in_16_bits;
    p->sharing = tw_ranks_sharing(&p->device, &p->all_ranks);
    adapt_device(p);
    weigh(p);
    return true;
}

double tw_sequence_bytes(const tw_placement *p, double length) {
    double bytes = 0;
    for (int i = 0; i < p->sketch->kernels.count; i++) {
        const tw_sketched *k = &p->sketch->kernels.items[i];
        const double tokens = k->kind == TW_SKETCHED_RECURRENCE ? 1
                              : k->window > 0                   ? fmin(length, k->window)
                                                                : length;
        if (k->cached > 0) bytes += k->count * tokens * tw_cached_bytes(p, k);
    }
    return bytes * p->layer_share;
}
