#include "cli/workload.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SMALLEST_VOCABULARY = 128, ALIGNMENT = 64 };

/* Aligned as PyTorch's tensors are, so that no vector straddles two cache lines. */
static bool allocate(void **memory, size_t bytes, tw_error *error) {
    free(*memory);
    *memory = aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 1) * ALIGNMENT);
    if (*memory) memset(*memory, 0, bytes);
    return *memory || fail(error, TW_ERROR_MEMORY, "out of memory for %zu bytes", bytes);
}

/* Uniform, with mean 0 and variance 1. */
static double noise(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return ((double)(*state >> 40) * 0x1p-23 - 1) * 1.7320508;
}

/* Values that keep a model in its working range: matrices preserve variance, and vectors are near
 * 1 as norms' weights are. Integers count along their last axis, so they serve as ids or positions.
 */
static void fill(const tw_input_info *info, const tw_tensor *tensor, uint64_t seed) {
    int64_t count = tw_tensor_elements(tensor);
    int64_t width = tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
    int64_t period = strcmp(info->name, "input_ids") ? INT64_MAX : SMALLEST_VOCABULARY;
    double mean = info->is_param && tensor->rank == 1 ? 1 : 0;
    double spread = !info->is_param ? 1 : tensor->rank == 1 ? 0.2 : 1 / sqrt((double)width);
    tw_tensor flat = tw_tensor_dense(tensor->data, tensor->dtype, 1, &count);
    for (int64_t i = 0; i < count; i++) {
        if (tensor->dtype > TW_I64)
            tw_tensor_set(&flat, i, mean + spread * noise(&seed));
        else
            tw_tensor_set(&flat, i,
                          tensor->dtype == TW_BOOL ? 1
                                                   : (double)(info->holds + i % width % period));
    }
}

bool workload_start(workload *work, const compiled *graph, tw_error *error) {
    if (work->inputs) return true;
    int inputs = tw_graph_input_count(graph->graph), outputs = tw_graph_output_count(graph->graph);
    work->inputs = calloc((size_t)inputs + 1, sizeof *work->inputs);
    work->saved = calloc((size_t)inputs + 1, sizeof *work->saved);
    work->owned = calloc((size_t)inputs + 1, sizeof *work->owned);
    work->outputs = calloc((size_t)outputs + 1, sizeof *work->outputs);
    if (!work->inputs || !work->saved || !work->owned || !work->outputs)
        return fail(error, TW_ERROR_MEMORY, "out of memory");
    work->input_count = inputs;
    work->output_count = outputs;
    return true;
}

bool workload_adopt(workload *work, int index, const tw_tensor *tensor, bool is_stored,
                    tw_error *error) {
    tw_tensor *input = &work->inputs[index];
    uint64_t version = input->version + 1;
    *input = *tensor;
    if (tensor->data && !is_stored && (uintptr_t)tensor->data % tw_dtype_size(tensor->dtype) == 0)
        return true;
    if (!allocate(&work->owned[index], bytes_of(tensor), error)) return false;
    if (tensor->data) tw_tensor_flatten(work->owned[index], tensor);
    *input = tw_tensor_dense(work->owned[index], tensor->dtype, tensor->rank, tensor->shape);
    input->identity = (uint64_t)index + 1;
    input->version = version;
    return !is_stored || allocate(&work->saved[index], bytes_of(input), error);
}

static void free_outputs(workload *work) {
    for (int i = 0; i < work->output_count; i++) {
        free(work->outputs[i].data);
        work->outputs[i].data = NULL;
    }
}

bool workload_finish(workload *work, const compiled *graph, tw_error *error) {
    for (int i = 0; i < work->input_count; i++)
        if (work->saved[i])
            memcpy(work->saved[i], work->inputs[i].data, bytes_of(&work->inputs[i]));
    free_outputs(work);
    if ((graph->model &&
         !tw_model_check_inputs(graph->model, work->inputs, work->input_count, error)) ||
        !tw_program_describe(graph->program, work->inputs, work->input_count, work->outputs, NULL,
                             error))
        return false;
    for (int i = 0; i < work->output_count; i++)
        if (!allocate(&work->outputs[i].data, bytes_of(&work->outputs[i]), error)) return false;
    return true;
}

bool is_decoder_step(const compiled *graph) {
    return find_symbol(graph, "batch") && find_symbol(graph, "tokens") &&
           find_symbol(graph, "capacity") && find_input(graph, "input_ids") >= 0 &&
           find_input(graph, "past_length") >= 0;
}

bool workload_fill_step(const workload *work, int index, const char *name, const compiled *graph) {
    const tw_step_context step = {.past_length = work->context,
                                  .length = work->context + *find_symbol(graph, "tokens")};
    return tw_step_fill(&step, name, &work->inputs[index]);
}

static bool prepare_input(workload *work, int index, const compiled *graph, bool is_step,
                          tw_error *error) {
    tw_input_info info;
    if (!tw_graph_input(graph->graph, index, graph->symbols, &info, error)) return false;
    const tw_tensor *input = &work->inputs[index];
    if (info.is_param && input->data &&
        !memcmp(input->shape, info.tensor.shape, sizeof input->shape))
        return true;
    const tw_tensor *held = graph->model ? tw_model_tensor(graph->model, index) : NULL;
    if (held && held->data) return workload_adopt(work, index, held, info.is_stored, error);
    if (!workload_adopt(work, index, &info.tensor, info.is_stored, error)) return false;
    if (!is_step || !workload_fill_step(work, index, info.name, graph))
        fill(&info, input, input->identity * 0x9e3779b97f4a7c15U);
    return true;
}

bool workload_prepare(workload *work, const compiled *graph, tw_error *error) {
    bool prepared = workload_start(work, graph, error), is_step = is_decoder_step(graph);
    for (int i = 0; prepared && i < work->input_count; i++)
        prepared = prepare_input(work, i, graph, is_step, error);
    return prepared && workload_finish(work, graph, error);
}

void workload_free(workload *work) {
    for (int i = 0; i < work->input_count; i++) {
        free(work->owned[i]);
        free(work->saved[i]);
    }
    free_outputs(work);
    free(work->inputs);
    free(work->saved);
    free(work->owned);
    free(work->outputs);
}

bool workload_run(const workload *work, const compiled *graph, tw_error *error) {
    return tw_program_run(graph->program, work->inputs, work->input_count, work->outputs,
                          work->output_count, NULL, error);
}

bool workload_calibrate(const workload *work, const compiled *graph, const invocation *call,
                        tw_error *error) {
    bool is_static = false;
    for (int i = 0; i < call->option_count; i++)
        is_static |= !strcmp(call->options[i].value, "w8a8_static");
    if (!is_static) return true;
    bool done = tw_engine_calibrate(graph->engine, true, error) &&
                workload_run(work, graph, error) &&
                tw_engine_calibrate(graph->engine, false, error);
    workload_restore(work);
    return done;
}

void workload_restore(const workload *work) {
    for (int i = 0; i < work->output_count; i++)
        memset(work->outputs[i].data, 0, bytes_of(&work->outputs[i]));
    for (int i = 0; i < work->input_count; i++)
        if (work->saved[i])
            memcpy(work->inputs[i].data, work->saved[i], bytes_of(&work->inputs[i]));
}

/* Writes the results to `values` unless that is NULL, and returns how many there are. */
static size_t read_results(const workload *work, float *values) {
    size_t total = 0;
    for (int i = -work->input_count; i < work->output_count; i++) {
        if (i < 0 && !work->saved[-1 - i]) continue;
        const tw_tensor *result = i < 0 ? &work->inputs[-1 - i] : &work->outputs[i];
        int64_t count = tw_tensor_elements(result);
        tw_tensor flat = tw_tensor_dense(result->data, result->dtype, 1, &count);
        for (int64_t e = 0; values && e < count; e++)
            values[total + (size_t)e] = (float)tw_tensor_get(&flat, e);
        total += (size_t)count;
    }
    return total;
}

float *workload_results(const workload *work, size_t *count) {
    *count = read_results(work, NULL);
    float *values = calloc(*count + 1, sizeof *values);
    if (values) read_results(work, values);
    return values;
}
