#include "cli/step.h"

#include <string.h>

bool is_decoder_step(const compiled *graph) {
    return find_symbol(graph, "batch") && find_symbol(graph, "tokens") &&
           find_symbol(graph, "capacity") && find_input(graph, "input_ids") >= 0 &&
           find_input(graph, "past_length") >= 0;
}

bool is_step_input(const char *name) {
    return !strcmp(name, "past_length") || !strcmp(name, "attention_mask") ||
           !strcmp(name, "position_ids");
}

bool fill_step_input(const compiled *graph, const char *name, const tw_tensor *tensor,
                     int64_t context) {
    bool is_mask = !strcmp(name, "attention_mask");
    if (!is_step_input(name)) return false;
    int64_t width = tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
    int64_t tokens = *find_symbol(graph, "tokens");
    for (int64_t i = 0; i < tw_tensor_elements(tensor); i++)
        tw_tensor_set(tensor, i,
                      is_mask ? i % width - tokens < context
                              : (double)context + (double)(i % width));
    return true;
}
