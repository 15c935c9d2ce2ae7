/* The inputs that a rule is tried on: their values, and how they lie in memory. */
#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "check/checker.h"
#include "runtime/views.h"

static double magnitude(tw_values values, tw_dtype dtype, uint64_t *seed) {
    static const double MIXED[] = {1e-3, 0.05, 1, 30};
    switch (values) {
    case TW_VALUES_SMALL: return 1e-3;
    case TW_VALUES_TINY: return dtype == TW_F16 ? 1e-6 : 1e-20;
    case TW_VALUES_HUGE: return dtype == TW_F16 ? 2e4 : 1e19;
    case TW_VALUES_MIXED: return TW_PICK(seed, MIXED);
    default: return 2;
    }
}

/* Wide integers may be indices, so most are small. Bytes may be fp8, whose top codes are NaN. */
static void fill(const tw_tensor *tensor, tw_values values, uint64_t seed) {
    static const double SPECIAL[] = {NAN, INFINITY, -INFINITY, 0.0, -0.0};
    const tw_dtype dtype = tensor->dtype;
    const int64_t count = tw_tensor_elements(tensor);
    const double largest = magnitude(values, dtype, &seed);
    for (int64_t i = 0; i < count; i++) {
        const double unit = (double)(tw_random(&seed) >> 11) * 0x1p-52 - 1;
        if (!tw_holds_numbers(dtype))
            ((uint8_t *)tensor->data)[i] = (uint8_t)(tw_random(&seed) >> 32 & 0xbf);
        else if (dtype <= TW_I8)
            tw_tensor_set(tensor, i,
                          dtype == TW_BOOL ? unit > -0.5
                                           : floor(128 * unit) + 128 * (dtype == TW_U8));
        else if (dtype <= TW_I64)
            tw_tensor_set(tensor, i, values == TW_VALUES_HUGE ? floor(3e4 * unit) : unit > 0);
        else if (values == TW_VALUES_SPECIAL && tw_random_below(&seed, (int)(count % 1024) + 4) < 2)
            tw_tensor_set(tensor, i, TW_PICK(&seed, SPECIAL));
        else
            tw_tensor_set(tensor, i, largest * unit);
    }
}

/* A rule that is wrong at one value most often names it, or has it in 16 bits. */
static void plant(const tw_tensor *tensor, tw_input_recipe recipe, uint64_t seed) {
    for (int64_t i = 0; tw_dtype_is_arithmetic(tensor->dtype) && i < tw_tensor_elements(tensor);
         i++) {
        const uint16_t bits = (uint16_t)(recipe.first_bits + i);
        if (recipe.values == TW_VALUES_SWEPT && tw_dtype_is_float(tensor->dtype))
            tw_tensor_set(tensor, i,
                          tensor->dtype == TW_F16 ? tw_f16_to_float(bits) : tw_bf16_to_float(bits));
        else if (recipe.planted_count > 0 && tw_chance(&seed, 50))
            tw_tensor_set(tensor, i, recipe.planted[tw_random_below(&seed, recipe.planted_count)]);
    }
}

static void nudge(const tw_tensor *tensor, uint64_t seed) {
    const tw_dtype dtype = tensor->dtype;
    const double step = dtype == TW_BF16 ? 0x1p-8 : dtype == TW_F16 ? 0x1p-11 : 0x1p-23;
    for (int64_t i = 0; tw_dtype_is_float(dtype) && i < tw_tensor_elements(tensor); i++)
        tw_tensor_set(tensor, i,
                      tw_tensor_get(tensor, i) * (1 + (tw_chance(&seed, 50) ? 1.5 : -1.5) * step));
}

/* Marks what the outputs need with `needed`, and what a collective takes from each rank with more.
 */
static void mark_summands(tw_graph *graph, uint64_t needed) {
    graph->last->mark = needed;
    for (const tw_node *node = graph->last; node; node = node->previous) {
        for (int i = 0; i < node->operand_count && node->mark >= needed; i++) {
            const tw_arg *arg = node->operands[i].arg;
            const bool is_collective = node->op->traits & TW_TRAIT_COLLECTIVE;
            const int residual = tw_op_param(node->op, "residual");
            bool varies =
                is_collective ? residual < 0 || arg < &node->args[residual] : node->mark > needed;
            tw_node *producer = arg->value->node;
            if (producer->mark < needed + varies) producer->mark = needed + varies;
        }
    }
}

/* `order` has the axes from the innermost out. */
static void set_strides(tw_tensor *tensor, const int *order, int64_t step, int64_t gap) {
    for (int i = 0; i < tensor->rank; i++) {
        tensor->strides[order[i]] = step;
        step = step * tensor->shape[order[i]] + (i == 0 ? gap : 0);
    }
}

static void lay_out(tw_tensor *tensor, tw_input_layout layout) {
    const int rank = tensor->rank;
    int order[TW_MAX_RANK];
    for (int i = 0; i < rank; i++)
        order[i] = layout == TW_LAYOUT_TRANSPOSED ? i : rank - 1 - i;
    if (layout == TW_LAYOUT_PERMUTED && rank > 2) {
        order[1] = rank - 3;
        order[2] = rank - 2;
    }
    set_strides(tensor, order, layout == TW_LAYOUT_STEPPED ? 2 : 1,
                layout == TW_LAYOUT_SLICED ? 3 : 0);
    if (layout == TW_LAYOUT_BROADCAST && rank > 0) tensor->strides[0] = 0;
}

/* The gaps hold values too, as they do in a slice of a larger tensor. */
static bool allocate(tw_tensor *tensor, tw_input_recipe recipe, uint64_t seed) {
    const int64_t span = (int64_t)(tw_tensor_span(tensor) / tw_dtype_size(tensor->dtype));
    tensor->data = calloc((size_t)span + 1, tw_dtype_size(tensor->dtype));
    const tw_tensor memory = tw_tensor_dense(tensor->data, tensor->dtype, 1, &span);
    if (tensor->data) fill(&memory, recipe.values, seed);
    if (tensor->data && recipe.values > TW_VALUES_COUNT) plant(&memory, recipe, seed + 1);
    if (tensor->data && recipe.nudged) nudge(&memory, ~seed);
    return tensor->data;
}

static bool has_collective(const tw_graph *graph) {
    TW_FOR_NODES (node, graph)
        if (node->mark && (node->op->traits & TW_TRAIT_COLLECTIVE)) return true;
    return false;
}

/* If the pattern's collective is a host's, its first input stands for what the ranks give it. */
static bool is_summand(const tw_graph *graph, int input) {
    return graph->inputs.items[input]->node->mark > 1 || (input == 0 && !has_collective(graph));
}

static void *find_alias(const tw_graph *graph, const tw_tensors *inputs, const tw_tensor *tensor) {
    for (int i = 0; i < inputs->count; i++)
        if (tw_same_extent(&inputs->items[i], tensor) &&
            (!has_collective(graph) || is_summand(graph, i) == is_summand(graph, inputs->count)))
            return inputs->items[i].data;
    return NULL;
}

/* Some inputs stay contiguous, or a kernel could take one's strides for another's. */
static bool make_inputs(tw_graph *graph, const int64_t *symbols, int rank, tw_input_recipe recipe,
                        tw_tensors *inputs, tw_error *error) {
    mark_summands(graph, 1);
    for (int i = 0; i < graph->inputs.count; i++) {
        tw_input_info info;
        if (!tw_graph_input(graph, i, symbols, &info, error)) return false;
        tw_tensor *tensor = &info.tensor;
        const uint64_t seed = tw_hash_mix(recipe.seed, (uint64_t)i);
        if (tw_chance((uint64_t[]){seed}, 75)) lay_out(tensor, recipe.layout);
        if (recipe.layout == TW_LAYOUT_ALIASED) tensor->data = find_alias(graph, inputs, tensor);
        if (i > 0 && recipe.values == TW_VALUES_SWEPT) recipe.values = TW_VALUES_ORDINARY;
        if (!tensor->data &&
            !allocate(tensor, recipe, tw_hash_mix(seed, is_summand(graph, i) ? (uint64_t)rank : 0)))
            return tw_fail_memory(error);
        inputs->items[inputs->count++] = *tensor;
    }
    return true;
}

/* A wide row beside another can make a tensor that takes seconds to fill. */
static bool is_affordable(const tw_graph *graph, const int64_t *symbols, int64_t most,
                          tw_error *error) {
    TW_FOR_NODES (node, graph) {
        for (int i = 0; i < node->result_count; i++) {
            tw_tensor tensor;
            if (!tw_type_evaluate(&node->results[i].type, symbols, &tensor, error)) return false;
            if (tw_tensor_elements(&tensor) > most) return false;
        }
    }
    return true;
}

bool tw_make_inputs(const char *text, int rank, tw_input_recipe recipe, tw_tensors *inputs,
                    tw_error *error) {
    tw_tensors_free(inputs);
    tw_graph *graph = tw_graph_parse(text, strlen(text), "<check>", error);
    if (!graph) return false;
    int64_t *symbols = calloc((size_t)graph->sizes.symbols.count + 1, sizeof *symbols);
    inputs->items = calloc((size_t)graph->inputs.count + 1, sizeof *inputs->items);
    for (int i = 0; symbols && i < graph->sizes.symbols.count; i++)
        symbols[i] = tw_guess_size(&recipe.seed, recipe.scale > 1 ? 1 : recipe.scale);
    bool made = symbols && inputs->items
                    ? is_affordable(graph, symbols, recipe.most_elements, error) &&
                          make_inputs(graph, symbols, rank, recipe, inputs, error)
                    : tw_fail_memory(error);
    free(symbols);
    tw_graph_free(graph);
    return made;
}
