/* The time of one step of a placed sketch. */
#include <math.h>

#include "deploy/placement.h"

/* For each element of the state and each token: a decay, an update and a read, each a multiply-add.
 */
enum { RECURRENCE_OPS = 6 };

typedef struct stepping {
    const tw_placement *p;
    tw_step_shape shape;
    tw_timer timer;
    double tokens, sequences; /* the second counts the rows of logits */
} stepping;

static double seconds_of(const stepping *s, const tw_work *work) {
    return tw_kernel_seconds(&s->timer, work);
}

static double amount_of(const stepping *s, const tw_sketched *k) {
    return k->per_token * s->tokens + k->per_sequence * s->sequences;
}

/* Experts */

/* Some experts are chosen more than others: `skew` is the variance of their popularity, whose mean
 * is 1 and whose distribution is a gamma. The step waits for the busiest of the `ep` ranks. */
static void route(const stepping *s, const tw_sketched *k, double *rows, double *experts) {
    const double ep = s->p->split.ep, skew = s->p->engine->routing_skew;
    const double own = k->experts / ep, each = s->shape.all_tokens * k->per_token / k->experts;
    const double unused = skew > 0 ? pow(1 + skew * each, -1 / skew) : exp(-each);
    const double deviations = sqrt(2 * log(ep));
    *rows = own * each + deviations * sqrt(own * each * (1 + skew * each));
    *rows = fmin(*rows, each * k->experts);
    *experts = own * (1 - unused) + deviations * sqrt(own * unused * (1 - unused));
    *experts = fmin(fmax(*experts, fmin(k->per_token / ep, own)), fmin(own, *rows));
}

/* Kernels */

static double product_seconds(const stepping *s, const tw_sketched *k) {
    const tw_placement *p = s->p;
    const bool is_narrowed = tw_is_narrowed(p, k);
    const double ways = tw_ways_of(p, k), bits = tw_weight_bits(p, k);
    const double element = (double)tw_dtype_size(p->sketch->dtype);
    double rows = amount_of(s, k), matrices = 1, speed = 1, padding = 0;
    if (k->experts > 0) {
        route(s, k, &rows, &matrices);
        speed = p->engine->expert_speed;
        padding = matrices * p->engine->expert_tile / 2;
    }
    tw_work work = {TW_WORK_PRODUCT, .dtype = k->dtype, .rows = (rows + padding) / matrices,
                    .columns = k->columns / (k->division == TW_BY_COLUMNS ? ways : 1),
                    .depth = k->depth / (k->division == TW_BY_DEPTH ? ways : 1)};
    const bool lacks_fp4 =
        p->format->dtype == TW_U8 && p->device.matrix_rates[TW_PRECISION_FP4] == 0;
    const bool narrows_rows = is_narrowed && p->format->dtype != TW_F32 && !lacks_fp4;
    if (narrows_rows) work.dtype = p->format->dtype;
    work.is_mixed = is_narrowed && (!narrows_rows || (work.dtype == TW_I8 && bits < 8));
    work.has_bf16_weight = bits == 16 && k->dtype == TW_BF16;
    work.ops = 2 * (rows + padding) * work.columns * work.depth / speed;
    work.left_elements = rows * work.depth;
    work.right_elements = matrices * work.columns * work.depth;
    work.right_bytes = work.right_elements * bits / 8;
    if (k->experts > 0) work.right_bytes /= p->engine->expert_memory_speed;
    work.bytes = work.right_bytes + rows * (work.columns + work.depth) * element;
    const tw_work quantiser = {TW_WORK_VECTOR, .bytes = work.left_elements * (element + 1),
                               .dtype = TW_F32};
    const bool is_apart = narrows_rows && work.dtype == TW_U8; /* norms do not write fp4 */
    return seconds_of(s, &work) + (is_apart ? seconds_of(s, &quantiser) : 0);
}

/* Prompts and decoding sequences each have a kernel. Latent attention decodes on the cache as it
 * is, with more arithmetic for each key. */
static double attention_seconds(const stepping *s, const tw_sketched *k) {
    const tw_step_shape *shape = &s->shape;
    const double tp = s->p->split.tp, window = k->window > 0 ? k->window : INFINITY;
    const double bytes = tw_cached_bytes(s->p, k) / s->p->engine->cache_speed;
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
        work.bytes = fmin(shape->chunk_keys, shape->chunk_tokens + shape->chunks * window) * bytes;
        seconds += seconds_of(s, &work);
    }
    return seconds;
}

static double vector_seconds(const stepping *s, const tw_sketched *k) {
    const double ways = k->division == TW_UNDIVIDED ? 1 : s->p->split.tp;
    tw_work work = {TW_WORK_VECTOR, .bytes = amount_of(s, k) / ways, .dtype = TW_F32};
    if (k->kind == TW_SKETCHED_RECURRENCE) {
        work.ops = RECURRENCE_OPS * s->tokens * k->cached / ways;
        work.bytes += 2 * (s->shape.decoding + s->shape.chunks) * tw_cached_bytes(s->p, k) /
                      s->p->engine->cache_speed;
    }
    return seconds_of(s, &work);
}

static double collective_seconds(const tw_placement *p, const tw_spread *ranks, double bytes,
                                 bool is_all_reduce) {
    return tw_collective_seconds(&p->device, ranks, bytes, 1, is_all_reduce);
}

/* Replicas of attention share their experts. Each token goes to the ranks of its own and comes
 * back, or, if that would send more, all tokens go to all ranks. */
static double sum_seconds(const stepping *s, const tw_sketched *k) {
    const tw_placement *p = s->p;
    const double row = p->sketch->token_bytes;
    if (k->block != TW_EXPERT_BLOCK || p->split.dp == 1)
        return collective_seconds(p, &p->tensor_ranks, s->tokens * row, true);
    const double routed =
        s->tokens / p->split.tp * p->sketch->choices * p->all_ranks.ranks / p->split.ep;
    const double rows = p->split.ep > 1 ? fmin(routed, s->shape.all_tokens) : s->shape.all_tokens;
    return 2 * collective_seconds(p, &p->all_ranks, rows * row, false) +
           collective_seconds(p, &p->tensor_ranks, s->tokens * row, false);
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
        if (k->count == 0) continue;
        *(k->block == TW_HEAD_BLOCK ? &time.head : &time.layers) +=
            k->count * kernel_seconds(&s, k);
        time.kernels += k->count;
    }
    return time;
}

static tw_step_shape scaled(const tw_step_shape *s, double by) {
    return (tw_step_shape){s->decoding * by,    s->decode_tokens * by, s->context * by,
                           s->chunks * by,      s->chunk_tokens * by,  s->chunk_keys * by,
                           s->chunk_pairs * by, s->all_tokens * by};
}

/* A draft is taken to be one more of the model's layers, with its head. */
static double drafting_seconds(const tw_placement *p, const tw_step_shape *shape) {
    if (p->split.draft_tokens == 0 || shape->decoding == 0) return 0;
    const pass_time time =
        time_pass(p, &(tw_step_shape){shape->decoding, shape->decoding, shape->context,
                                      .all_tokens = shape->decoding * p->split.dp});
    return p->split.draft_tokens * (time.layers / p->sketch->layers + time.head);
}

/* A pipeline keeps a part of the sequences in each stage, so each waits for its own part alone. A
 * step with prompts is no captured graph, and the host may not issue its kernels fast enough. */
double tw_step_seconds(const tw_placement *p, const tw_step_shape *shape) {
    const tw_serving_engine *engine = p->engine;
    const double sequences = shape->decoding + shape->chunks;
    const tw_step_shape part = scaled(shape, 1 / fmin(p->split.pp, sequences));
    const pass_time time = time_pass(p, &part);
    const double hops = p->split.pp * collective_seconds(p, &p->stages,
                                                         (part.decode_tokens + part.chunk_tokens) *
                                                             p->sketch->token_bytes,
                                                         false);
    const double issuing = shape->chunks > 0 ? time.kernels * engine->eager_kernel : 0;
    return fmax(time.layers + time.head + hops, issuing) + drafting_seconds(p, &part) +
           engine->step + sequences * engine->sequence;
}
