#include "generate/source.h"

#include <stdlib.h>

#include "generate/two_graphs.h"

/* Splitting */

enum { FROM_SOURCE = 1, FROM_STEP = 2 };

typedef struct splitting {
    const tw_model *model;
    int source;
    tw_halves *halves;
    TW_VECTOR(int) crossings;
} splitting;

static bool has_size_of(const tw_value *value, const char *symbol, const tw_graph *graph) {
    for (int axis = 0; axis < value->type.rank; axis++) {
        const int own = tw_size_symbol(value->type.dims[axis]);
        if (own >= 0 && !strcmp(graph->sizes.symbols.items[own].name, symbol)) return true;
    }
    return false;
}

static const unsigned char *find_origins(const splitting *s, tw_graph *graph) {
    unsigned char *origins = TW_NEW(&graph->arena, unsigned char, graph->value_count);
    for (int i = 0; i < graph->inputs.count; i++)
        if (!s->model->inputs.items[i].is_held)
            origins[graph->inputs.items[i]->id] = i == s->source ? FROM_SOURCE : FROM_STEP;
    TW_FOR_NODES (node, graph) {
        unsigned char all = 0;
        for (int i = 0; i < node->operand_count; i++)
            all |= origins[tw_operand(node, i)->id];
        for (int i = 0; i < node->result_count; i++) {
            const tw_value *result = &node->results[i];
            const bool varies =
                has_size_of(result, "tokens", graph) || has_size_of(result, "capacity", graph);
            origins[result->id] |= all | (varies ? FROM_STEP : 0);
        }
    }
    return origins;
}

static bool make_decoder(void *context) {
    splitting *s = context;
    tw_graph *graph = s->halves->decoder;
    const unsigned char *origins = find_origins(s, graph);
    TW_FOR_NODES (node, graph) {
        for (int i = 0; !tw_node_is(node, TW_OP_INPUT) && i < node->result_count; i++) {
            tw_value *value = &node->results[i];
            bool crosses = false;
            TW_FOR_USES (use, value) {
                crosses |=
                    origins[value->id] == FROM_SOURCE &&
                    (!use->user->result_count || origins[use->user->results->id] & FROM_STEP);
            }
            if (!crosses) continue;
            TW_PUSH(&graph->arena, s->crossings, value->id);
            tw_node *input =
                tw_graph_insert(graph, node, &TW_OPS[TW_OP_INPUT], &TW_NONE, 1, &value->type, 1);
            input->results->name = "encoded";
            TW_PUSH(&graph->arena, graph->inputs, input->results);
            tw_value_replace(value, input->results);
        }
    }
    tw_graph_prune_all(graph);
    return true;
}

static bool make_encoder(void *context) {
    const splitting *s = context;
    tw_graph *graph = s->halves->encoder;
    tw_value **values = tw_drop_outputs(graph);
    tw_arg *outputs = TW_NEW(&graph->arena, tw_arg, s->crossings.count);
    for (int i = 0; i < s->crossings.count; i++)
        outputs[i] = TW_TENSOR(values[s->crossings.items[i]]);
    tw_return_only(graph, outputs, s->crossings.count);
    return true;
}

bool tw_split_at_source(tw_program *whole, const tw_model *model, int source, tw_halves *halves,
                        tw_error *error) {
    if (!tw_copy_twice(whole, "recognise", &halves->decoder, &halves->encoder, error)) return false;
    splitting s = {model, source, .halves = halves};
    return tw_arena_try(&halves->decoder->arena, make_decoder, &s, error) &&
           tw_arena_try(&halves->encoder->arena, make_encoder, &s, error);
}

/* Sources */

static bool fits(const tw_type *input, const tw_tensor *given) {
    if (given->rank + 1 != input->rank || tw_tensor_elements(given) == 0 || !given->data ||
        (tw_dtype_is_float(input->dtype) ? !tw_dtype_is_float(given->dtype)
                                         : given->dtype != input->dtype))
        return false;
    for (int axis = 0; axis < given->rank; axis++) {
        const tw_size size = input->dims[axis + 1];
        if (tw_size_is_constant(size) && size.constant != given->shape[axis]) return false;
    }
    return true;
}

tw_source *tw_source_create(const tw_type *input, const tw_tensor *given, tw_error *error) {
    if (!fits(input, given)) {
        tw_error_set(error, TW_ERROR_INPUT, "the encoder takes a row of %s, and not %s",
                     tw_show_type(input).text, tw_show_tensor(given).text);
        return NULL;
    }
    const int64_t count = tw_tensor_elements(given);
    int64_t shape[TW_MAX_RANK] = {1};
    memcpy(shape + 1, given->shape, (size_t)given->rank * sizeof *shape);
    tw_source *source = calloc(1, sizeof *source + (size_t)count * tw_dtype_size(input->dtype));
    if (!source) return tw_no_memory(error);
    source->given = tw_tensor_dense(source + 1, input->dtype, input->rank, shape);
    for (int64_t i = 0; i < count; i++)
        tw_tensor_set(&source->given, i, tw_tensor_get(given, i));
    return source;
}

void tw_source_forget_encoded(tw_source *source) {
    for (int i = 0; i < source->encoded_count; i++)
        free(source->encoded[i].data);
    free(source->encoded);
    source->encoded = NULL;
    source->encoded_count = 0;
}

void tw_source_free(tw_source *source) {
    if (source) tw_source_forget_encoded(source);
    free(source);
}
