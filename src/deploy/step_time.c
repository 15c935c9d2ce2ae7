/* The time of one step of a placed sketch. */
#include <math.h>

#include "deploy/placement.h"

/* For each element of the state and each token: a decay, an update and a read, each a multiply-add.
 */
enum { RECURRENCE_OPS = 6 };

/* The fewest experts of any model that an engine's `routing_skew` was fitted to. */
enum { MANY_EXPERTS = 128 };

typedef struct stepping {
    const tw_placement *p;
    tw_step_shape shape;
    tw_timer timer;
    double tokens, sequences; /* the second counts the rows of logits */
} stepping;

static double seconds_of(const stepping *s, const tw_work *work) {
    return tw_kernel_seconds(&s->timer, work);
}

static double unhidden(const stepping *s, double small_ops) {
    return s->p->engine->hides_small_ops ? 0 : small_ops;
}

static double amount_of(const stepping *s, const tw_sketched *k) {
    return k->per_token * s->tokens + k->per_sequence * s->sequences;
}

/* Experts */

/* Some experts are chosen more than others: `skew` is the variance of their popularity, whose mean
 * is 1 and whose distribution is a gamma. Among few experts each stands for several of many, which
 * evens them out. The step waits for the busiest of the `ep` ranks. */
static void route(const stepping *s, const tw_sketched *k, double *rows, double *experts) {
    const double ep = s->p->split.ep;
    const double skew = s->p->engine->routing_skew * fmin(k->experts / MANY_EXPERTS, 1);
    const double own = k->experts / ep, each = s->shape.all_tokens * k->per_token / k->experts;
    const double unused = skew > 0 ? pow(1 + skew * each, -1 / skew) : exp(-each);
    const double deviations = sqrt(2 * log(ep));
    *rows = own * each + deviations * sqrt(own * each * (1 + skew * each));
    *rows = fmin(*rows, each * k->experts);
    *experts = own * (1 - unused) + deviations * sqrt(own * unused * (1 - unused));
    *experts = fmin(fmax(*experts, fmin(k->per_token / ep, own)), fmin(own, *rows));
}

/* Kernels */

static bool has_narrow_rows(const tw_placement *p) {
    if (p->format->dtype == TW_U8) return p->device.matrix_rates[TW_PRECISION_FP4] > 0;
    return p->format->dtype != TW_F32 && p->format->bits < 16;
}

static bool has_quantiser(const tw_placement *p, const tw_sketched *k) {
    const bool follows_experts = k->experts > 0 && k->division == TW_BY_DEPTH;
    return k->kind == TW_SKETCHED_PRODUCT && tw_is_narrowed(p, k) && has_narrow_rows(p) &&
           !p->engine->fuses_quantisers && !(follows_experts && p->device.fuses_experts);
}

/* Fused experts gather their own rows, and their first product ends with the activation. */
static bool is_absorbed(const tw_placement *p, const tw_sketched *k) {
    return k->kind == TW_SKETCHED_FEEDING && p->device.fuses_experts;
}

static double product_seconds(const stepping *s, const tw_sketched *k) {
    const tw_placement *p = s->p;
    const bool is_narrowed = tw_is_narrowed(p, k);
    const double ways = tw_ways_of(p, k), bits = tw_weight_bits(p, k);
    const double element = (double)tw_dtype_size(p->sketch->dtype);
    double rows = amount_of(s, k), matrices = 1, padding = 0;
    if (k->experts > 0) {
        route(s, k, &rows, &matrices);
        padding = matrices * p->engine->expert_tile / 2;
    }
    tw_work work = {TW_WORK_PRODUCT, .dtype = k->dtype, .rows = (rows + padding) / matrices,
                    .columns = k->columns / (k->division == TW_BY_COLUMNS ? ways : 1),
                    .depth = k->depth / (k->division == TW_BY_DEPTH ? ways : 1)};
    const bool narrows_rows = is_narrowed && has_narrow_rows(p);
    if (narrows_rows) work.dtype = p->format->dtype;
    work.has_headroom = narrows_rows && p->rotates && k->block != TW_HEAD_BLOCK;
    work.is_mixed = is_narrowed && (!narrows_rows || (work.dtype == TW_I8 && bits < 8));
    work.has_bf16_weight = bits == 16 && k->dtype == TW_BF16;
    work.ops = 2 * (rows + padding) * work.columns * work.depth;
    work.is_routed = k->experts > 0;
    work.left_elements = rows * work.depth;
    work.right_elements = matrices * work.columns * work.depth;
    work.right_bytes = work.right_elements * bits / 8;
    work.bytes = work.right_bytes + rows * (work.columns + work.depth) * element;
    tw_work quantiser = {TW_WORK_VECTOR, unhidden(s, TW_QUANTISER_OPS * work.left_elements),
                         .dtype = TW_F32};
    if (has_quantiser(p, k)) quantiser.bytes = work.left_elements * (element + 1);
    const double quantising = narrows_rows ? seconds_of(s, &quantiser) : 0;
    const bool is_fused = narrows_rows && !has_quantiser(p, k);
    return seconds_of(s, &work) + quantising - (is_fused ? p->device.launch : 0);
}

/* Prompts and decoding sequences each have a kernel. Latent attention decodes on the cache as it
 * is, with more arithmetic for each key. */
static double attention_seconds(const stepping *s, const tw_sketched *k) {
    const tw_step_shape *shape = &s->shape;
    const double tp = s->p->split.tp, window = k->window > 0 ? k->window : INFINITY;
    const double bytes = tw_cached_bytes(s->p, k);
    tw_work work = {TW_WORK_ATTENTION, .dtype = k->dtype, .rows = INFINITY, .columns = INFINITY,
                    .depth = INFINITY};
    double seconds = 0;
    if (shape->decoding > 0) {
        const double keys = fmin(shape->context + shape->decode_tokens, shape->decoding * window);
        work.ops =
            keys * shape->decode_tokens / shape->decoding * fmax(k->pair_ops, k->absorbed_ops) / tp;
        work.bytes = keys * bytes;
        seconds += seconds_of(s, &work);
    }
    if (shape->chunks > 0) {
        work.ops = fmin(shape->chunk_pairs, shape->chunk_tokens * window) * k->pair_ops / tp;
        work.columns = shape->chunk_pairs / shape->chunk_tokens;
        work.bytes = fmin(shape->chunk_keys, shape->chunk_tokens + shape->chunks * window) * bytes;
        seconds += seconds_of(s, &work);
    }
    return seconds;
}

static double vector_seconds(const stepping *s, const tw_sketched *k) {
    const tw_deployment *d = &s->p->split;
    const bool is_whole = k->division == TW_UNDIVIDED;
    const double ways = is_whole ? 1 : d->tp;
    const double routed = k->routed * s->shape.all_tokens / (is_whole ? d->ep : d->tp * d->dp);
    tw_work work = {TW_WORK_VECTOR, .bytes = amount_of(s, k) / ways + routed, .dtype = TW_F32};
    work.ops = unhidden(s, k->ops * s->tokens / ways);
    if (k->kind == TW_SKETCHED_RECURRENCE) {
        work.ops = RECURRENCE_OPS * s->tokens * k->cached / ways;
        /* A guess may be wrong, so the state after each is kept. */
        work.bytes +=
            (s->shape.decoding + s->shape.chunks + s->sequences) * tw_cached_bytes(s->p, k);
    }
    return seconds_of(s, &work);
}

static double gather_seconds(const tw_device *device, const tw_spread *ranks, double bytes) {
    return tw_collective_seconds(device, ranks, bytes, 1, false);
}

/* With kernels of its own, an engine has each rank read all the others' tensors, or else takes two
 * rounds, which send less. Its other collectives are the library's. */
static double all_reduce_seconds(const tw_placement *p, double bytes) {
    const tw_spread *ranks = &p->tensor_ranks;
    if (p->engine->collective == 0) return tw_collective_seconds(&p->device, ranks, bytes, 1, true);
    return fmin(gather_seconds(&p->summing, ranks, ranks->ranks * bytes),
                2 * gather_seconds(&p->summing, ranks, bytes));
}

/* Replicas of attention share their experts. Each token goes to the ranks of its own and comes
 * back, or, if that would send more, all tokens go to all ranks. They go quantised, if the experts
 * take them so. Each rank sends its own part of the tokens, so the sum before only scatters them,
 * and its other half is the gather after. */
static double sum_seconds(const stepping *s, const tw_sketched *k) {
    const tw_placement *p = s->p;
    const double row = p->sketch->token_bytes;
    if (k->block != TW_EXPERT_BLOCK || p->split.dp == 1)
        return all_reduce_seconds(p, s->tokens * row);
    const double routed =
        s->tokens / p->split.tp * p->sketch->choices * p->all_ranks.ranks / p->split.ep;
    const double rows = p->split.ep > 1 ? fmin(routed, s->shape.all_tokens) : s->shape.all_tokens;
    const double narrowing = has_narrow_rows(p) ? (double)tw_dtype_size(p->sketch->dtype) : 1;
    return gather_seconds(&p->device, &p->all_ranks, rows * row / narrowing) +
           gather_seconds(&p->device, &p->all_ranks, rows * row);
}

static double kernel_seconds(const stepping *s, const tw_sketched *k) {
    switch (k->kind) {
    case TW_SKETCHED_PRODUCT: return product_seconds(s, k);
    case TW_SKETCHED_ATTENTION: return attention_seconds(s, k);
    case TW_SKETCHED_SUM: return sum_seconds(s, k);
    default: return vector_seconds(s, k);
    }
}

/* Steps */

typedef struct pass_time {
    double layers, head, kernels;
} pass_time;

static pass_time time_pass(const tw_placement *p, const tw_step_shape *shape) {
    const tw_scenario scenario = {.device = &p->device};
    const stepping s = {p,
                        *shape,
                        {&scenario, .sharing = p->sharing},
                        shape->decode_tokens + shape->chunk_tokens,
                        shape->decode_tokens + shape->chunks};
    pass_time time = {0};
    for (int i = 0; i < p->sketch->kernels.count; i++) {
        const tw_sketched *k = &p->sketch->kernels.items[i];
        if (k->count == 0 || is_absorbed(p, k)) continue;
        *(k->block == TW_HEAD_BLOCK ? &time.head : &time.layers) +=
            k->count * kernel_seconds(&s, k);
        time.kernels += k->count * (1 + has_quantiser(p, k));
    }
    return time;
}

/* Sequences and prompts are each dealt out evenly, into so many of a pipeline's microbatches. */
static double microbatches_for(double sequences, double stages) {
    return fmax(1, fmin(stages, sequences));
}

/* The largest. */
static tw_step_shape microbatch_of(const tw_step_shape *s, double stages) {
    const double decodes = microbatches_for(s->decoding, stages);
    const double prompts = microbatches_for(s->chunks, stages);
    tw_step_shape part = {s->decoding / decodes,     s->decode_tokens / decodes,
                          s->context / decodes,      s->chunks / prompts,
                          s->chunk_tokens / prompts, s->chunk_keys / prompts,
                          s->chunk_pairs / prompts,  s->all_tokens};
    part.all_tokens *=
        (part.decode_tokens + part.chunk_tokens) / (s->decode_tokens + s->chunk_tokens);
    return part;
}

/* A microbatch passes all stages, and each stage takes all microbatches in turn. The slowest stage
 * is the last, or the one before it. */
static double pipeline_seconds(const tw_placement *p, const tw_step_shape *shape, pass_time time) {
    const int stages = p->split.pp;
    const double largest =
        microbatches_for(shape->chunks > 0 ? shape->chunks : shape->decoding, stages);
    const double last = time.layers * tw_layer_share(p, stages - 1) + time.head;
    const double other = stages > 1 ? time.layers * tw_layer_share(p, stages - 2) : 0;
    return fmax(time.layers + time.head, largest * fmax(last, other));
}

/* A draft is taken to be one more of the model's layers, with its head. */
static double drafting_seconds(const tw_placement *p, const tw_step_shape *shape) {
    if (p->split.draft_tokens == 0 || shape->decoding == 0) return 0;
    const pass_time time =
        time_pass(p, &(tw_step_shape){shape->decoding, shape->decoding, shape->context,
                                      .all_tokens = shape->decoding * p->split.dp});
    return p->split.draft_tokens * (time.layers / p->sketch->layers + time.head);
}

/* A pipeline keeps a microbatch in each stage, and none overtakes the slowest on its way. A
 * step with prompts is no captured graph, and the host may not issue its kernels fast enough. */
double tw_step_seconds(const tw_placement *p, const tw_step_shape *shape) {
    const tw_serving_engine *engine = p->engine;
    const double sequences = shape->decoding + shape->chunks;
    const tw_step_shape part = microbatch_of(shape, p->split.pp);
    const pass_time time = time_pass(p, &part);
    const double handed = (part.decode_tokens + part.chunk_tokens) * p->sketch->token_bytes;
    const double hops = p->split.pp * gather_seconds(&p->device, &p->stages, handed);
    const double issuing = shape->chunks > 0 ? time.kernels * engine->eager_kernel : 0;
    return fmax(pipeline_seconds(p, shape, time) + hops, issuing) + drafting_seconds(p, &part) +
           engine->step + sequences * engine->sequence;
}
