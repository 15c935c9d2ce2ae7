#include "deploy/sketch.h"

#include <math.h>

#include "passes/parallel/split.h"

enum { LEAST_SPLIT_COLUMNS = 16, CAPACITY = 1 << 20, MOST_STEPS_TO_WINDOW = 4, MOST_MOVES = 16 };

static const char MERGING[] = "merge_projections"; /* add_product does it */

/* What a rank has of a value under tensor parallelism. The greater wins where two meet. */
typedef enum holding { WHOLE, SHARD, PARTIAL_SUM } holding;

typedef struct facts {
    holding held;
    int run;           /* of small nodes, that makes it; 0 for a kernel of its own */
    int reader;        /* the latest run whose bytes count it */
    double window;     /* of a mask, and of what is computed from one */
    bool is_routed;    /* it has a row for each of a token's experts */
    bool is_looked_up; /* in a weight, as an expert's bias is, which needs no copy */
} facts;

typedef struct readers {
    bool by_kernel, by_experts;
} readers;

typedef struct sketcher {
    tw_sketch *sketch;
    tw_arena *arena; /* the sketch's */
    tw_graph *graph;
    int times;
    int64_t *one, *two, *roomier; /* symbols: for 1 and 2 tokens, and for 1 in a larger cache */
    facts *values;
    readers *read;
    const bool *routers;
    TW_VECTOR(tw_sketched) block;
    tw_sketched small, attention; /* what has been gathered for the next of each */
    int run;
    bool has_sorted;                         /* since the last product */
    const tw_value *inputs[TW_BY_DEPTH + 1]; /* of the block's latest product of each division */
    int readers[TW_BY_DEPTH + 1];            /* and where that is in the block */
    double latent; /* the width of the cached values that a product expands */
} sketcher;

static facts *facts_of(const sketcher *s, const tw_value *value) {
    return &s->values[value->id];
}

static bool spans_cache(const sketcher *s, const tw_value *value) {
    return tw_bytes_of(value, s->one) != tw_bytes_of(value, s->roomier);
}

static double elements_of(const tw_value *value, const int64_t *symbols) {
    return tw_bytes_of(value, symbols) / (double)tw_dtype_size(value->type.dtype);
}

static void add_amount(tw_sketched *kernel, double for_one, double for_two) {
    kernel->per_token += for_two - for_one;
    kernel->per_sequence += fmax(0, 2 * for_one - for_two);
}

static void add_bytes(const sketcher *s, tw_sketched *kernel, const tw_value *value) {
    const double for_one = tw_bytes_read(value, s->one), for_two = tw_bytes_read(value, s->two);
    if (facts_of(s, value)->is_looked_up) return;
    if (facts_of(s, value)->is_routed)
        kernel->routed += for_two - for_one;
    else
        add_amount(kernel, for_one, for_two);
}

/* Blocks */

static void end_run(sketcher *s) {
    if (s->small.per_token + s->small.per_sequence + s->small.routed > 0)
        TW_PUSH(&s->graph->arena, s->block, s->small);
    s->small = (tw_sketched){.kind = TW_SKETCHED_VECTOR};
    s->run++;
}

static void add_kernel(sketcher *s, const tw_sketched *kernel) {
    end_run(s);
    TW_PUSH(&s->graph->arena, s->block, *kernel);
    s->has_sorted = false;
}

static void end_attention(sketcher *s) {
    tw_sketched *attention = &s->attention;
    if (attention->pair_ops == 0) return;
    if (s->latent > 0)
        attention->absorbed_ops = 2 * attention->heads * (attention->cached + s->latent);
    add_kernel(s, attention);
    *attention = (tw_sketched){TW_SKETCHED_ATTENTION, .division = TW_BY_COLUMNS};
    s->latent = 0;
}

static void count_kernel(sketcher *s, const tw_sketched *kernel) {
    tw_sketch *sketch = s->sketch;
    int at = 0;
    while (at < sketch->kernels.count &&
           /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): equal ones are made alike */
           memcmp(&sketch->kernels.items[at], kernel, offsetof(tw_sketched, count)) != 0)
        at++;
    if (at == sketch->kernels.count) TW_PUSH(s->arena, sketch->kernels, *kernel);
    sketch->kernels.items[at].count += s->times;
}

static void end_block(sketcher *s, tw_block_kind kind) {
    end_run(s);
    for (int i = 0; i < s->block.count; i++) {
        const tw_sketched *each = &s->block.items[i];
        if (each->experts > 0) kind = TW_EXPERT_BLOCK;
        if (kind != TW_EXPERT_BLOCK &&
            (each->kind == TW_SKETCHED_ATTENTION || each->kind == TW_SKETCHED_RECURRENCE))
            kind = TW_MIXER_BLOCK;
    }
    for (int i = 0; i < s->block.count; i++) {
        s->block.items[i].block = kind;
        count_kernel(s, &s->block.items[i]);
    }
    s->block.count = 0;
    memset((void *)s->inputs, 0, sizeof s->inputs);
}

/* The most divided of a node's operands. One that needs whole rows first has them summed. */
static holding take_operands(sketcher *s, const tw_node *node, bool needs_sum) {
    holding most = WHOLE;
    bool has_summed = false;
    for (int i = 0; i < node->operand_count; i++) {
        facts *operand = facts_of(s, tw_operand(node, i));
        if (needs_sum && operand->held == PARTIAL_SUM) {
            operand->held = WHOLE;
            has_summed = true;
        }
        if (operand->held > most) most = operand->held;
    }
    if (has_summed) {
        add_kernel(s, &(tw_sketched){.kind = TW_SKETCHED_SUM});
        end_block(s, TW_MLP_BLOCK);
    }
    return most;
}

static void give_results(const sketcher *s, const tw_node *node, facts made) {
    for (int i = 0; i < node->result_count; i++)
        *facts_of(s, &node->results[i]) = made;
}

/* Products */

static bool is_product(const tw_node *node) {
    return node->op->family == TW_FAMILY_LINEAR || node->op->family == TW_FAMILY_QUANT_LINEAR;
}

/* Whether a norm takes its whole rows on their way to another product, as after a projection to a
 * low rank. No rank could then have only some of its columns. */
static bool is_bottleneck(const tw_value *value, bool is_normed, int moves_left) {
    if (moves_left == 0) return false;
    TW_FOR_USES (use, value) {
        const tw_node *user = use->user;
        if (is_product(user) && is_normed) return true;
        const bool norms = user->op->family == TW_FAMILY_NORM && !is_normed;
        const bool moves = tw_is_view(user) || tw_node_is(user, TW_OP_SCATTER);
        if ((norms || moves) && is_bottleneck(user->results, is_normed || norms, moves_left - 1))
            return true;
    }
    return false;
}

/* Products of one input are one kernel, if they are divided alike. A router is not, and the
 * compiler's own merging would hide it among a shared expert's columns. */
static void add_product(sketcher *s, const tw_sketched *kernel, const tw_value *input) {
    const tw_division division = kernel->division;
    if (s->inputs[division] == input) {
        tw_sketched *merged = &s->block.items[s->readers[division]];
        const double share = kernel->columns / (merged->columns += kernel->columns);
        merged->weight_bits += share * (kernel->weight_bits - merged->weight_bits);
        return;
    }
    if (kernel->experts > 0) s->small.kind = TW_SKETCHED_FEEDING;
    add_kernel(s, kernel);
    s->inputs[division] = input;
    s->readers[division] = s->block.count - 1;
}

static bool is_embedding(const tw_value *weight) {
    TW_FOR_USES (use, tw_value_base(weight)) {
        if (tw_node_is(use->user, TW_OP_GATHER)) return true;
    }
    return false;
}

static void sketch_product(sketcher *s, const tw_node *node) {
    const bool expands_cache = spans_cache(s, node->results);
    if (!expands_cache) end_attention(s);
    const holding held = take_operands(s, node, true);
    const tw_value *x = tw_operand(node, 0), *weight = tw_operand(node, 1);
    const tw_work work = tw_node_work(node, s->one, -1);
    tw_sketched kernel = {TW_SKETCHED_PRODUCT, .dtype = x->type.dtype, .columns = work.columns,
                          .depth = work.depth};
    const double size = work.columns * work.depth;
    if (node->op->traits & TW_TRAIT_GROUPED)
        kernel.experts = (double)tw_dim(&weight->type, -3).constant;
    kernel.weight_bits = 8 * tw_bytes_read(weight, s->one) / (size * fmax(1, kernel.experts));
    if (is_embedding(weight)) s->sketch->tied_bytes = tw_bytes_read(weight, s->one);
    if (expands_cache) {
        kernel.per_token = 1;
        s->latent = work.depth;
    } else {
        add_amount(&kernel, elements_of(node->results, s->one) / work.columns,
                   elements_of(node->results, s->two) / work.columns);
    }
    if (held == SHARD && !expands_cache)
        kernel.division = TW_BY_DEPTH;
    else if (!s->routers[node->results->id] && work.columns >= LEAST_SPLIT_COLUMNS &&
             !is_bottleneck(node->results, false, MOST_MOVES))
        kernel.division = TW_BY_COLUMNS;
    add_product(s, &kernel, tw_value_base(x));
    static const holding MADE[] = {WHOLE, SHARD, PARTIAL_SUM};
    give_results(s, node, (facts){MADE[kernel.division], .is_routed = kernel.experts > 0});
}

/* Attention */

/* The constant that a position is moved back by, just before a mask compares it with another. */
static double window_before(const tw_value *value, int steps) {
    const tw_node *node = value->node;
    double number;
    if (steps == 0 || node->operand_count != 1) return 0;
    if ((tw_node_is(node, TW_OP_SUB) || tw_node_is(node, TW_OP_ADD)) &&
        tw_arg_number(node->args[1], &number) &&
        (tw_node_is(node, TW_OP_SUB) ? number : -number) > 1)
        return fabs(number);
    return window_before(tw_operand(node, 0), steps - 1);
}

static double window_of(const sketcher *s, const tw_node *node) {
    const bool compares = tw_node_is(node, TW_OP_LT) || tw_node_is(node, TW_OP_LE);
    double window = 0;
    for (int i = 0; i < node->operand_count; i++) {
        const tw_value *operand = tw_operand(node, i);
        window = fmax(window, facts_of(s, operand)->window);
        if (compares) window = fmax(window, window_before(operand, MOST_STEPS_TO_WINDOW));
    }
    return window;
}

/* How many times a value has each head, where a model repeats them before it caches them. */
static double repeats_in(const sketcher *s, const tw_value *value) {
    const tw_node *node = value->node;
    if (!tw_is_view(node) && !tw_node_is(node, TW_OP_ROPE)) return 1;
    const tw_value *from = tw_operand(node, 0);
    const bool repeats = tw_node_is(node, TW_OP_EXPAND);
    return repeats_in(s, from) *
           (repeats ? elements_of(value, s->one) / elements_of(from, s->one) : 1);
}

/* All that spans the cache is one kernel, in however many nodes the model spells it. */
static void sketch_over_cache(sketcher *s, const tw_node *node) {
    tw_sketched *attention = &s->attention;
    const double window = window_of(s, node);
    const bool attends = tw_node_is(node, TW_OP_ATTENTION) || tw_node_is(node, TW_OP_MATMUL);
    if (tw_node_is(node, TW_OP_SCATTER) && tw_operand(node, 0)->type.rank == 4) {
        const tw_value *source = tw_node_arg(node, "source").value;
        const double repeats = repeats_in(s, source);
        attention->cached += elements_of(source, s->one) / repeats;
        attention->kv_heads = (double)source->type.dims[1].constant / repeats;
        attention->dtype = source->type.dtype;
    } else if (attends) {
        const tw_type *queries = &tw_operand(node, 0)->type;
        int64_t rows = 1;
        tw_size_evaluate(tw_dim(queries, -1), s->one, &rows);
        attention->pair_ops += round(tw_node_work(node, s->one, -1).ops / CAPACITY);
        attention->heads = elements_of(tw_operand(node, 0), s->one) / (double)rows;
        attention->window = fmax(attention->window, window);
    }
    const bool goes_on = node->result_count > 0 && spans_cache(s, node->results);
    give_results(s, node, (facts){attends ? SHARD : WHOLE, .window = goes_on ? window : 0});
}

static bool touches_cache(const sketcher *s, const tw_node *node) {
    for (int i = 0; i < node->operand_count; i++)
        if (spans_cache(s, tw_operand(node, i))) return true;
    return node->result_count > 0 && spans_cache(s, node->results);
}

/* The rest */

/* A convolution's state is too small to count. */
static bool is_recurrence(const tw_node *node) {
    return node->op->family == TW_FAMILY_RECURRENCE && !tw_node_is(node, TW_OP_CAUSAL_CONV);
}

static void sketch_recurrence(sketcher *s, const tw_node *node) {
    tw_sketched kernel = {TW_SKETCHED_RECURRENCE, .division = TW_BY_COLUMNS,
                          .dtype = node->results[1].type.dtype,
                          .cached = elements_of(&node->results[1], s->one)};
    for (int i = 0; i < tw_op_param(node->op, "state"); i++)
        add_bytes(s, &kernel, tw_operand(node, i));
    add_bytes(s, &kernel, node->results);
    add_kernel(s, &kernel);
    give_results(s, node, (facts){.held = SHARD});
}

/* Notes what each kernel reads, through any views. */
static void find_readers(sketcher *s) {
    TW_FOR_NODES (node, s->graph) {
        if (tw_is_view(node) ||
            !(is_product(node) || is_recurrence(node) || touches_cache(s, node)))
            continue;
        for (int i = 0; i < node->operand_count; i++) {
            readers *known = &s->read[tw_value_base(tw_operand(node, i))->id];
            known->by_kernel = true;
            known->by_experts |= i == 0 && node->op->traits & TW_TRAIT_GROUPED;
        }
    }
}

/* A run moves only what comes into it and what leaves it. Experts are chosen before rows are moved
 * to them, which makes two kernels, in however many sorts the model spells it. */
static void sketch_small(sketcher *s, const tw_node *node) {
    if (tw_is_view(node)) {
        give_results(s, node, *facts_of(s, tw_operand(node, 0)));
        return;
    }
    const holding held = take_operands(s, node, node->op->family == TW_FAMILY_NORM);
    for (int i = 0; i < node->operand_count; i++) {
        const tw_value *operand = tw_operand(node, i);
        facts *known = facts_of(s, operand);
        if (known->run != s->run && known->reader != s->run && !tw_value_is_constant(operand))
            add_bytes(s, &s->small, operand);
        known->reader = s->run;
    }
    const bool looks_up =
        tw_node_is(node, TW_OP_GATHER) && tw_value_is_constant(tw_operand(node, 0));
    give_results(s, node,
                 (facts){held, .run = s->run, .is_routed = s->read[node->results->id].by_experts,
                         .is_looked_up = looks_up});
    for (int i = 0; i < node->result_count; i++)
        if (s->read[node->results[i].id].by_kernel || i > 0)
            add_bytes(s, &s->small, &node->results[i]);
    s->small.ops += tw_node_work(node, s->two, -1).ops - tw_node_work(node, s->one, -1).ops;
    if (held == SHARD) s->small.division = TW_BY_COLUMNS;
    if (node->op->family != TW_FAMILY_ORDER || s->has_sorted) return;
    end_run(s);
    s->has_sorted = true;
}

static bool sketch_graph(void *context) {
    sketcher *s = context;
    s->values = TW_NEW(&s->graph->arena, facts, s->graph->value_count);
    s->read = TW_NEW(&s->graph->arena, readers, s->graph->value_count);
    find_readers(s);
    s->routers = tw_find_routers(s->graph);
    s->attention = (tw_sketched){TW_SKETCHED_ATTENTION, .division = TW_BY_COLUMNS};
    s->run = 1;
    TW_FOR_NODES (node, s->graph) {
        if (node->op->family == TW_FAMILY_EDGE || node->result_count == 0 ||
            tw_value_is_constant(node->results))
            continue;
        if (is_product(node))
            sketch_product(s, node);
        else if (touches_cache(s, node))
            sketch_over_cache(s, node);
        else if (is_recurrence(node))
            sketch_recurrence(s, node);
        else
            sketch_small(s, node);
    }
    end_attention(s);
    end_block(s, TW_HEAD_BLOCK);
    return true;
}

/* The whole */

/* Where a model widens a router's factors, engines only sum in the wider dtype. */
static void narrow_products(tw_sketch *sketch) {
    for (int i = 0; i < sketch->kernels.count; i++) {
        tw_sketched *k = &sketch->kernels.items[i];
        if (k->kind != TW_SKETCHED_PRODUCT || k->dtype != TW_F32) continue;
        k->dtype = sketch->dtype;
        k->weight_bits = fmin(k->weight_bits, 8 * (double)tw_dtype_size(k->dtype));
    }
}

static void add_totals(tw_sketch *sketch) {
    for (int i = 0; i < sketch->kernels.count; i++) {
        const tw_sketched *k = &sketch->kernels.items[i];
        sketch->other_weight_bytes -=
            k->count * k->columns * k->depth * fmax(1, k->experts) * k->weight_bits / 8;
        if (k->kind == TW_SKETCHED_ATTENTION || k->kind == TW_SKETCHED_RECURRENCE)
            sketch->layers += k->count;
        if (k->kind == TW_SKETCHED_ATTENTION) sketch->dtype = k->dtype;
        if (k->experts > 0) sketch->choices = k->per_token;
        sketch->experts = fmax(sketch->experts, k->experts);
        sketch->heads = fmax(sketch->heads, k->heads);
    }
    for (int i = 0; i < sketch->kernels.count; i++)
        if (sketch->kernels.items[i].division == TW_BY_DEPTH)
            sketch->token_bytes =
                sketch->kernels.items[i].columns * (double)tw_dtype_size(sketch->dtype);
    sketch->other_weight_bytes = fmax(0, sketch->other_weight_bytes);
}

/* A recurrence's state stays as it is. */
static const tw_sketch *in_16_bits(tw_arena *arena, const tw_sketch *wide) {
    if (wide->dtype != TW_F32) return wide;
    tw_sketch *sketch = tw_arena_copy(arena, wide, 1, sizeof *wide);
    sketch->kernels.items =
        tw_arena_copy(arena, wide->kernels.items, wide->kernels.count, sizeof(tw_sketched));
    sketch->in_16_bits = sketch;
    sketch->dtype = TW_BF16;
    sketch->other_weight_bytes /= 2;
    sketch->tied_bytes /= 2;
    sketch->token_bytes /= 2;
    for (int i = 0; i < sketch->kernels.count; i++) {
        tw_sketched *k = &sketch->kernels.items[i];
        if (k->kind != TW_SKETCHED_RECURRENCE) k->dtype = TW_BF16;
        k->weight_bits = fmin(k->weight_bits, 16);
        if (k->kind == TW_SKETCHED_PRODUCT) continue;
        k->per_token /= 2;
        k->per_sequence /= 2;
        k->routed /= 2;
    }
    return sketch;
}

typedef struct job {
    tw_estimator *estimator;
    tw_prepared_case prepared;
    tw_rewriter rewriter;
    tw_error *error;
} job;

static int64_t *symbols_for(const job *j, int64_t tokens, int64_t capacity) {
    const tw_layer_sample *sample = j->estimator->sample;
    const int count = sample->outline->sizes.symbols.count;
    int64_t *symbols = TW_NEW(&j->estimator->arena, int64_t, count);
    memcpy(symbols, j->prepared.symbols, (size_t)count * sizeof *symbols);
    symbols[sample->roles.tokens] = tokens;
    symbols[sample->roles.capacity] = capacity;
    return symbols;
}

static bool make_sketch(void *context) {
    job *j = context;
    const tw_layer_sample *sample = j->estimator->sample;
    tw_sketch *sketch = TW_NEW(&j->estimator->arena, tw_sketch, 1);
    const sketcher start = {sketch, &j->estimator->arena, .one = symbols_for(j, 1, CAPACITY),
                            .two = symbols_for(j, 2, CAPACITY),
                            .roomier = symbols_for(j, 1, (int64_t)2 * CAPACITY)};
    sketch->other_weight_bytes = j->prepared.cost.footprint.weights;
    for (int i = 0; i < sample->part_count; i++) {
        tw_graph_free(j->rewriter.graph);
        if (!tw_rewrite_for(sample, sample->texts[i], &j->prepared.trial, false, &j->rewriter,
                            j->error))
            return false;
        sketcher s = start;
        s.graph = j->rewriter.graph;
        s.times = sample->times[i];
        if (!tw_arena_try(&s.graph->arena, sketch_graph, &s, j->error)) return false;
    }
    add_totals(sketch);
    if (sketch->heads == 0 || sketch->token_bytes == 0)
        return tw_fail(j->error, TW_ERROR_INPUT, "the graph has no attention over its cache");
    narrow_products(sketch);
    sketch->in_16_bits = in_16_bits(&j->estimator->arena, sketch);
    j->estimator->sketch = sketch;
    return true;
}

const tw_sketch *tw_sketch_of(tw_estimator *estimator, tw_error *error) {
    const tw_layer_sample *sample = estimator->sample;
    if (estimator->sketch) return estimator->sketch;
    if (sample->communicates || sample->roles.capacity < 0 || sample->roles.tokens < 0 ||
        sample->roles.cache_grows) {
        tw_error_set(error, TW_ERROR_INPUT,
                     "a deployment needs a whole decoder with its KV cache, as 'tensorweld export' "
                     "writes it");
        return NULL;
    }
    tw_device device;
    job j = {estimator, .error = error};
    const tw_step_case step = {&device, .batch = 1, .tokens = 1, .quantize = "none", .tp = 1};
    if (tw_builtin_device("generic-cpu", &device, error) &&
        tw_prepare_case(estimator, &step, &j.prepared, error) &&
        tw_pipeline_disable(&j.prepared.pipeline, MERGING, strlen(MERGING), error))
        tw_arena_try(&estimator->arena, make_sketch, &j, error);
    tw_graph_free(j.rewriter.graph);
    tw_release_case(&j.prepared);
    return estimator->sketch;
}
