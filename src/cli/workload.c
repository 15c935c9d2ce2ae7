#include "cli/workload.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static size_t bytes_of(const tw_tensor *tensor) {
    return (size_t)tw_tensor_elements(tensor) * tw_dtype_size(tensor->dtype);
}

static bool allocate(void **memory, size_t bytes, tw_error *error) {
    free(*memory);
    *memory = calloc(1, bytes + 1);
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
    double mean = info->is_param && tensor->rank == 1 ? 1 : 0;
    double spread = !info->is_param ? 1 : tensor->rank == 1 ? 0.2 : 1 / sqrt((double)width);
    tw_tensor flat = tw_tensor_dense(tensor->data, tensor->dtype, 1, &count);
    for (int64_t i = 0; i < count; i++) {
        if (tensor->dtype > TW_I64)
            tw_tensor_set(&flat, i, mean + spread * noise(&seed));
        else
            tw_tensor_set(&flat, i,
                          tensor->dtype == TW_BOOL ? 1 : (double)(info->holds + i % width));
    }
}

static bool prepare_input(workload *work, int index, const compiled *graph, tw_error *error) {
    tw_input_info info;
    if (!tw_graph_input(graph->graph, index, graph->symbols, &info, error)) return false;
    tw_tensor *input = &work->inputs[index];
    if (info.is_param && input->data &&
        !memcmp(input->shape, info.tensor.shape, sizeof input->shape))
        return true;

    info.tensor.data = input->data;
    info.tensor.identity = (uint64_t)index + 1;
    info.tensor.version = input->version + 1;
    *input = info.tensor;
    if (!allocate(&input->data, bytes_of(input), error)) return false;
    fill(&info, input, input->identity * 0x9e3779b97f4a7c15U);
    if (!info.is_stored) return true;
    if (!allocate(&work->saved[index], bytes_of(input), error)) return false;
    memcpy(work->saved[index], input->data, bytes_of(input));
    return true;
}

static void free_outputs(workload *work) {
    for (int i = 0; i < work->output_count; i++) {
        free(work->outputs[i].data);
        work->outputs[i].data = NULL;
    }
}

bool workload_prepare(workload *work, const compiled *graph, tw_error *error) {
    if (!work->inputs) {
        int inputs = tw_graph_input_count(graph->graph),
            outputs = tw_graph_output_count(graph->graph);
        work->inputs = calloc((size_t)inputs + 1, sizeof *work->inputs);
        work->saved = calloc((size_t)inputs + 1, sizeof *work->saved);
        work->outputs = calloc((size_t)outputs + 1, sizeof *work->outputs);
        if (!work->inputs || !work->saved || !work->outputs)
            return fail(error, TW_ERROR_MEMORY, "out of memory");
        work->input_count = inputs;
        work->output_count = outputs;
    }
    for (int i = 0; i < work->input_count; i++)
        if (!prepare_input(work, i, graph, error)) return false;
    free_outputs(work);
    if (!tw_program_describe(graph->program, work->inputs, work->input_count, work->outputs, NULL,
                             error))
        return false;
    for (int i = 0; i < work->output_count; i++)
        if (!allocate(&work->outputs[i].data, bytes_of(&work->outputs[i]), error)) return false;
    return true;
}

void workload_free(workload *work) {
    for (int i = 0; i < work->input_count; i++) {
        free(work->inputs[i].data);
        free(work->saved[i]);
    }
    free_outputs(work);
    free(work->inputs);
    free(work->saved);
    free(work->outputs);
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
