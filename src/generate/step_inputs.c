/* What a step's inputs hold, for whoever runs its graph: a runner, the command, or Python. */
#include <string.h>

#include "tensorweld/generate.h"

static bool is_token(const tw_step_context *context, int64_t row, int64_t place) {
    return !context->is_token ||
           (place < context->length && context->is_token[row * context->length + place]);
}

static void fill_mask(tw_step_context context, const tw_tensor *mask, int64_t row, int64_t width) {
    bool *const flags = mask->dtype == TW_BOOL ? mask->data : NULL; /* the usual, and quicker */
    for (int64_t i = 0; i < width; i++) {
        const bool is_visible =
            i >= context.first_visible && i < context.length && is_token(&context, row, i);
        if (flags)
            flags[row * width + i] = is_visible;
        else
            tw_tensor_set(mask, row * width + i, is_visible);
    }
}

static void fill_positions(tw_step_context context, const tw_tensor *positions, int64_t row,
                           int64_t width) {
    int64_t position = context.past_length;
    for (int64_t i = 0; context.is_token && i < context.past_length; i++)
        position -= !is_token(&context, row, i);
    for (int64_t i = 0; i < width; i++)
        tw_tensor_set(positions, row * width + i,
                      is_token(&context, row, context.past_length + i) ? (double)position++ : 0);
}

bool tw_step_fill(const tw_step_context *context, const char *name, const tw_tensor *input) {
    const bool is_mask = !strcmp(name, "attention_mask"), is_past = !strcmp(name, "past_length");
    if (!is_mask && !is_past && strcmp(name, "position_ids") != 0) return false;
    const int64_t width = input->rank ? input->shape[input->rank - 1] : 1;
    for (int64_t row = 0; row * width < tw_tensor_elements(input); row++)
        if (is_past)
            tw_tensor_set(input, row, (double)context->past_length);
        else
            (is_mask ? fill_mask : fill_positions)(*context, input, row, width);
    return true;
}

int64_t tw_step_chunk_end(int64_t tokens, int64_t start, int64_t longest, bool is_even) {
    if (!is_even || tokens <= longest) return tokens - start < longest ? tokens : start + longest;
    const int64_t count = (tokens - 1) / longest + 1, index = (start * count + tokens - 1) / tokens;
    return tokens * (index + 1) / count;
}
