/* From symbolic types to the tensors of one call, and back. */
#include <inttypes.h>

#include "ir/graph.h"
#include "tensorweld/graph.h"

/* Far above any machine's memory, and far enough below overflow to add many of them. */
static const int64_t MAX_TENSOR_BYTES = (int64_t)1 << 46;
static const int64_t UNBOUND = INT64_MIN;

bool tw_type_evaluate(const tw_type *type, const int64_t *symbols, tw_tensor *tensor,
                      tw_error *error) {
    int64_t shape[TW_MAX_RANK], bytes = (int64_t)tw_dtype_size(type->dtype);
    for (int axis = 0; axis < type->rank; axis++) {
        if (!tw_size_evaluate(type->dims[axis], symbols, &shape[axis]) || shape[axis] < 0)
            return tw_fail(error, TW_ERROR_INPUT, "the size %s of %s is negative or undefined",
                           tw_show_size(type->dims[axis]).text, tw_show_type(type).text);
        if (shape[axis] > 0 &&
            (__builtin_mul_overflow(bytes, shape[axis], &bytes) || bytes > MAX_TENSOR_BYTES))
            return tw_fail(error, TW_ERROR_INPUT, "a tensor of %s would take over 64 TiB",
                           tw_show_type(type).text);
    }
    *tensor = tw_tensor_dense(NULL, type->dtype, type->rank, shape);
    return true;
}

tw_phrase tw_show_tensor(const tw_tensor *tensor) {
    tw_type type = {.dtype = tensor->dtype, .rank = tensor->rank};
    for (int axis = 0; axis < tensor->rank; axis++)
        type.dims[axis] = tw_size_of(tensor->shape[axis]);
    return tw_show_type(&type);
}

static bool check_description(const tw_value *input, const tw_tensor *given, tw_error *error) {
    if (!tw_dtype_name(given->dtype) || given->rank < 0 || given->rank > TW_MAX_RANK)
        return tw_fail(error, TW_ERROR_INPUT, "input '%s' has no valid dtype and rank",
                       input->name);
    if (given->dtype != input->type.dtype || given->rank != input->type.rank)
        return tw_fail(error, TW_ERROR_INPUT, "input '%s' is %s, but the graph takes %s",
                       input->name, tw_show_tensor(given).text, tw_show_type(&input->type).text);
    for (int axis = 0; axis < given->rank; axis++)
        if (given->shape[axis] < 0 || given->strides[axis] < 0)
            return tw_fail(error, TW_ERROR_INPUT, "input '%s' has a negative size or stride",
                           input->name);
    bool released = tw_node_is(input->node, TW_OP_PARAM) && given->identity != 0 &&
                    !tw_arg_is_given(input->node->args[0]);
    if (!given->data && tw_tensor_elements(given) != 0 && !released)
        return tw_fail(error, TW_ERROR_INPUT, "input '%s' has no data", input->name);
    return true;
}

/* Calls `visit` for each size that `input` declares, with the value that `given` has for it. */
typedef bool size_visitor(tw_size declared, int64_t actual, int64_t *symbols);

static bool visit_sizes(const tw_value *input, const tw_tensor *given, size_visitor *visit,
                        int64_t *symbols) {
    for (int axis = 0; axis < given->rank; axis++)
        if (!visit(input->type.dims[axis], given->shape[axis], symbols)) return false;
    tw_arg holds = input->node->args[0];
    return holds.kind != TW_ARG_SIZE || visit(holds.size, *(const int64_t *)given->data, symbols);
}

static bool bind_size(tw_size declared, int64_t actual, int64_t *symbols) {
    int symbol = tw_size_symbol(declared);
    if (symbol >= 0 && symbols[symbol] == UNBOUND) symbols[symbol] = actual;
    return true;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): it is a size_visitor */
static bool size_agrees(tw_size declared, int64_t actual, int64_t *symbols) {
    int64_t expected;
    return tw_size_evaluate(declared, symbols, &expected) && expected == actual;
}

static bool refuse_sizes(const tw_graph *graph, const tw_value *input, const tw_tensor *given,
                         const int64_t *symbols, tw_error *error) {
    char known[400];
    tw_text text = tw_text_over(known, sizeof known);
    for (int i = 0; i < graph->sizes.symbols.count; i++)
        tw_text_printf(&text, "%s%s = %" PRId64, i ? ", " : ", with ",
                       graph->sizes.symbols.items[i].name, symbols[i]);
    if (input->node->args[0].kind == TW_ARG_SIZE)
        return tw_fail(error, TW_ERROR_INPUT, "input '%s' does not hold %s%s", input->name,
                       tw_show_arg(input->node->args[0]).text, known);
    return tw_fail(error, TW_ERROR_INPUT, "input '%s' is %s, but the graph takes %s%s", input->name,
                   tw_show_tensor(given).text, tw_show_type(&input->type).text, known);
}

static void add_origin(tw_text *text, const tw_graph *graph, int symbol) {
    for (int i = 0; i < graph->inputs.count; i++) {
        const tw_value *input = graph->inputs.items[i];
        for (int axis = 0; axis < input->type.rank; axis++) {
            if (tw_size_symbol(input->type.dims[axis]) != symbol) continue;
            tw_text_printf(text, " (axis %d of input '%s')", axis, input->name);
            return;
        }
    }
}

static bool refuse_guard(const tw_graph *graph, const tw_size_guard *guard, const int64_t *symbols,
                         tw_error *error) {
    char known[600];
    tw_text text = tw_text_over(known, sizeof known);
    for (int i = 0; i < graph->sizes.symbols.count; i++) {
        tw_text_printf(&text, "%s%s = %" PRId64, i ? ", " : ", but here ",
                       graph->sizes.symbols.items[i].name, symbols[i]);
        add_origin(&text, graph, i);
    }
    if (guard->text)
        return tw_fail(error, TW_ERROR_INPUT, "the model was exported for sizes with %s%s",
                       guard->text, known);
    return tw_fail(error, TW_ERROR_INPUT, "the graph is only for sizes with %s != 0%s",
                   tw_show_size(guard->holds).text, known);
}

bool tw_check_guards(const tw_graph *graph, const int64_t *symbols, tw_error *error) {
    for (int i = 0; i < graph->guards.count; i++) {
        int64_t holds;
        if (!tw_size_evaluate(graph->guards.items[i].holds, symbols, &holds) || !holds)
            return refuse_guard(graph, &graph->guards.items[i], symbols, error);
    }
    return true;
}

bool tw_bind_symbols(const tw_graph *graph, const tw_tensor *inputs, int input_count,
                     int64_t *symbols, tw_error *error) {
    enum { AHEAD = 8 };
    if (input_count != graph->inputs.count)
        return tw_fail(error, TW_ERROR_INPUT, "the graph takes %d inputs, not %d",
                       graph->inputs.count, input_count);
    for (int i = 0; i < graph->sizes.symbols.count; i++)
        symbols[i] = UNBOUND;
    for (int i = 0; i < input_count; i++) {
        /* A model's weights have pushed its hundreds of inputs out of the caches. */
        if (i + 2 * AHEAD < input_count) {
            __builtin_prefetch(graph->inputs.items[i + 2 * AHEAD]);
            __builtin_prefetch(graph->inputs.items[i + 2 * AHEAD]->type.dims);
            __builtin_prefetch(graph->inputs.items[i + AHEAD]->node);
            __builtin_prefetch(graph->inputs.items[i + AHEAD / 2]->node->args);
        }
        if (!check_description(graph->inputs.items[i], &inputs[i], error)) return false;
        visit_sizes(graph->inputs.items[i], &inputs[i], bind_size, symbols);
    }
    for (int i = 0; i < graph->sizes.symbols.count; i++)
        if (symbols[i] == UNBOUND)
            return tw_fail(error, TW_ERROR_INPUT,
                           "no input gives the symbol %s its value: it must be the size of an "
                           "input's axis, or be held by an input",
                           graph->sizes.symbols.items[i].name);
    for (int i = 0; i < input_count; i++)
        if (!visit_sizes(graph->inputs.items[i], &inputs[i], size_agrees, symbols))
            return refuse_sizes(graph, graph->inputs.items[i], &inputs[i], symbols, error);
    return tw_check_guards(graph, symbols, error);
}

/* The public view of a graph's edges */

int tw_graph_symbol_count(const tw_graph *graph) {
    return graph->sizes.symbols.count;
}

tw_symbol_info tw_graph_symbol(const tw_graph *graph, int index) {
    if (index < 0 || index >= graph->sizes.symbols.count) return (tw_symbol_info){NULL, -1};
    const tw_symbol *symbol = &graph->sizes.symbols.items[index];
    return (tw_symbol_info){symbol->name, symbol->example};
}

int tw_graph_input_count(const tw_graph *graph) {
    return graph->inputs.count;
}

bool tw_graph_input(const tw_graph *graph, int index, const int64_t *symbols, tw_input_info *info,
                    tw_error *error) {
    tw_error_clear(error);
    if (index < 0 || index >= graph->inputs.count)
        return tw_fail(error, TW_ERROR_INPUT, "the graph has no input %d", index);
    const tw_value *input = graph->inputs.items[index];
    *info = (tw_input_info){.name = input->name,
                            .is_param = tw_node_is(input->node, TW_OP_PARAM),
                            .is_stored = tw_input_store(input) != NULL};
    tw_arg holds = input->node->args[0];
    if (holds.kind == TW_ARG_SIZE && !tw_size_evaluate(holds.size, symbols, &info->holds))
        return tw_fail(error, TW_ERROR_INPUT, "the size %s is undefined", tw_show_arg(holds).text);
    return tw_type_evaluate(&input->type, symbols, &info->tensor, error);
}

int tw_graph_output_count(const tw_graph *graph) {
    return graph->last->operand_count;
}
