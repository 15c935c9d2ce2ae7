/* Giving a model the weights that its file left out. */
#include <inttypes.h>

#include "import/model.h"
#include "runtime/views.h"
#include "runtime/weights.h"

typedef struct gathering {
    tw_arena *arena;
    tw_tensor *weight;
    const tw_tensor *pieces;
    int count;
} gathering;

/* A file need not align its tensors. */
static float load_float(const char *element, tw_dtype dtype) {
    uint16_t half;
    float single;
    if (dtype == TW_F32) return memcpy(&single, element, sizeof single), single;
    memcpy(&half, element, sizeof half);
    return dtype == TW_BF16 ? tw_bf16_to_float(half) : tw_f16_to_float(half);
}

static void convert(void *to, tw_dtype dtype, const tw_tensor *from) {
    const size_t count = (size_t)tw_tensor_elements(from), size = tw_dtype_size(from->dtype);
    for (size_t i = 0; i < count; i++) {
        const float value = load_float((const char *)from->data + i * size, from->dtype);
        if (dtype == TW_F32)
            ((float *)to)[i] = value;
        else
            ((uint16_t *)to)[i] =
                dtype == TW_BF16 ? tw_bf16_from_float(value) : tw_f16_from_float(value);
    }
}

static bool gather(void *context) {
    const gathering *g = context;
    const size_t size = tw_dtype_size(g->weight->dtype);
    char *to = tw_arena_alloc(g->arena, (size_t)tw_tensor_elements(g->weight), size);
    g->weight->data = to;
    for (const tw_tensor *piece = g->pieces; piece < g->pieces + g->count; piece++) {
        const size_t bytes = (size_t)tw_tensor_elements(piece) * size;
        if (piece->dtype == g->weight->dtype)
            memcpy(to, piece->data, bytes);
        else
            convert(to, g->weight->dtype, piece);
        tw_unload_if_mapped(piece);
        to += bytes;
    }
    return true;
}

static bool make_up(const tw_tensor *weight, const tw_tensor *pieces, int count) {
    int64_t missing = tw_tensor_elements(weight);
    for (int i = 0; i < count && missing >= 0; i++) {
        const bool converts =
            tw_dtype_is_float(pieces[i].dtype) && tw_dtype_is_float(weight->dtype);
        if (!pieces[i].data || !tw_is_row_major(&pieces[i]) || tw_tensor_elements(&pieces[i]) < 0 ||
            (pieces[i].dtype != weight->dtype && !converts))
            return false;
        missing -= tw_tensor_elements(&pieces[i]);
    }
    return missing == 0 && tw_is_row_major(weight);
}

bool tw_model_set_weight(tw_model *model, const char *name, const tw_tensor *pieces, int count,
                         tw_error *error) {
    tw_error_clear(error);
    tw_tensor *weight = NULL;
    for (int i = 0; !weight && i < model->inputs.count; i++) {
        tw_model_input *input = &model->inputs.items[i];
        if (input->is_held && !input->tensor.data && !strcmp(input->name, name) &&
            !tw_input_store(model->graph->inputs.items[i]))
            weight = &input->tensor;
    }
    if (!weight)
        return tw_fail(error, TW_ERROR_INPUT, "%s lacks no weight '%s'", model->path, name);
    if (!make_up(weight, pieces, count))
        return tw_fail(error, TW_ERROR_INPUT,
                       "the pieces are not the %" PRId64 " row-major %s values of '%s'",
                       tw_tensor_elements(weight), tw_dtype_name(weight->dtype), name);
    if (count != 1 || pieces->dtype != weight->dtype ||
        (uintptr_t)pieces->data % tw_dtype_size(weight->dtype) != 0) {
        tw_arena *arena = &model->graph->arena;
        return tw_arena_try(arena, gather, &(gathering){arena, weight, pieces, count}, error);
    }
    weight->data = pieces->data;
    weight->identity = (uintptr_t)pieces->data; /* so that tied weights share what is packed */
    weight->is_mapped = pieces->is_mapped;
    return true;
}
