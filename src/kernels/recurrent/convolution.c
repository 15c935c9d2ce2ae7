/* The causal convolution. A task takes some channels through all tokens of all sequences. */
#include <string.h>

#include "kernels/isa/set.h"
#include "kernels/recurrent/sequences.h"
#include "kernels/walk.h"

/* Threads share blocks of channels. A pass over the tokens takes as many as its weights allow,
 * since short pieces of rows are slow to read. */
enum { BLOCK_CHANNELS = 256, MOST_WEIGHTS = 8192 };

typedef struct job {
    const tw_kernel_set *set;
    const tw_convolution_args *args;
} job;

/* The input that came `back` tokens before the end of `read` of the sequence's. */
static tw_span input_at(const tw_convolution_args *args, const tw_carried *sequence, int64_t read,
                        int64_t back) {
    const tw_tensor *pool = args->states.pool;
    if (back <= read) return tw_token_of(args->x, sequence, sequence->tokens.begin + read - back);
    return tw_span_at(sequence->state, (pool->shape[1] + read - back) * pool->strides[1]);
}

static void convolve_sequence(const job *j, const tw_carried *sequence, tw_taps *taps,
                              tw_interval channels) {
    const tw_convolution_args *args = j->args;
    const int64_t width = tw_length(channels), tokens = tw_length(sequence->tokens);
    tw_map_kernel *activate =
        args->activation ? tw_map_kernel_for(j->set, *args->activation) : NULL;
    for (int64_t t = 0; t < tokens; t++) {
        for (int i = 0; i < taps->count; i++)
            taps->inputs[i] =
                tw_span_at(input_at(args, sequence, t + 1, taps->count - i), channels.begin).data;
        const tw_span out = tw_span_at(tw_token_of(args->out, sequence, sequence->tokens.begin + t),
                                       channels.begin);
        j->set->recurrences->convolve(out, taps, width);
        if (activate) activate(out, &out, width);
    }
    for (int i = 0; tokens > 0 && i < taps->count; i++)
        memcpy(tw_span_at(input_at(args, sequence, 0, taps->count - i), channels.begin).data,
               tw_span_at(input_at(args, sequence, tokens, taps->count - i), channels.begin).data,
               (size_t)(width * tw_float_size(args->x->dtype)));
}

static void convolve_channels(const job *j, tw_interval channels) {
    const tw_convolution_args *args = j->args;
    const int64_t width = tw_length(channels), count = args->weight->shape[1];
    float by_channel[MOST_WEIGHTS], by_tap[MOST_WEIGHTS];
    j->set->rows->convert((tw_span){by_channel, TW_F32},
                          tw_span_at(tw_span_of(args->weight), channels.begin * count),
                          width * count);
    for (int64_t i = 0; i < count; i++)
        for (int64_t c = 0; c < width; c++)
            by_tap[i * width + c] = by_channel[c * count + i];
    tw_taps taps = {(int)count, by_tap,
                    .bias = tw_span_skip(tw_span_of(args->bias), channels.begin).data};
    for (int64_t s = 0; s < tw_sequence_count(&args->states, args->x); s++) {
        const tw_carried sequence = tw_carried_at(&args->states, args->x, s);
        convolve_sequence(j, &sequence, &taps, channels);
    }
}

static void convolve_blocks(void *context, tw_interval blocks) {
    const job *j = context;
    const int64_t end = tw_min(blocks.end * BLOCK_CHANNELS, j->args->x->shape[2]);
    const int64_t step = MOST_WEIGHTS / j->args->weight->shape[1] / BLOCK_CHANNELS * BLOCK_CHANNELS;
    for (int64_t first = blocks.begin * BLOCK_CHANNELS; first < end; first += step)
        convolve_channels(j, (tw_interval){first, tw_min(first + step, end)});
}

void tw_causal_conv(const tw_machine *machine, const tw_convolution_args *args) {
    const int64_t elements = tw_tensor_elements(args->x);
    if (elements == 0) return;
    tw_parallel_for(machine, tw_ceil_div(args->x->shape[2], BLOCK_CHANNELS),
                    8 * elements + 3 * tw_tensor_elements(args->weight), convolve_blocks,
                    &(job){machine->set, args});
}
