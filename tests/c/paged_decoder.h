/* A small decoder in the form of an export, with seeded weights. Its first layer has a sliding
 * window, and its second sees all. A hybrid has a recurrent layer before those. */
#ifndef TW_TESTS_PAGED_DECODER_H
#define TW_TESTS_PAGED_DECODER_H

#include <unistd.h>

#include "helpers.h"
#include "import/model.h"

enum { VOCABULARY = 12, WINDOW = 70 };

#define PAGED_LAYER(n, mask)                                                                       \
    "  param wq" n ": bf16[64, 32]\n"                                                              \
    "  param wk" n ": bf16[32, 32]\n"                                                              \
    "  param wv" n ": bf16[32, 32]\n"                                                              \
    "  param wo" n ": bf16[32, 64]\n"                                                              \
    "  input keys_" n ": bf16[batch, 2, capacity, 16]\n"                                           \
    "  input values_" n ": bf16[batch, 2, capacity, 16]\n"                                         \
    "  x = rms_norm(h, none, 1e-5)\n"                                                              \
    "  q = linear(x, wq" n ")\n"                                                                   \
    "  q = reshape(q, [batch, tokens, 4, 16])\n"                                                   \
    "  q = permute(q, [0, 2, 1, 3])\n"                                                             \
    "  q = rope(q, cosines, sines)\n"                                                              \
    "  k = linear(x, wk" n ")\n"                                                                   \
    "  k = reshape(k, [batch, tokens, 2, 16])\n"                                                   \
    "  k = permute(k, [0, 2, 1, 3])\n"                                                             \
    "  k = rope(k, cosines, sines)\n"                                                              \
    "  v = linear(x, wv" n ")\n"                                                                   \
    "  v = reshape(v, [batch, tokens, 2, 16])\n"                                                   \
    "  v = permute(v, [0, 2, 1, 3])\n"                                                             \
    "  k = scatter(keys_" n ", -2, places, k)\n"                                                   \
    "  v = scatter(values_" n ", -2, places, v)\n"                                                 \
    "  store(keys_" n ", k)\n"                                                                     \
    "  store(values_" n ", v)\n"                                                                   \
    "  x = attention(q, k, v, " mask ")\n"                                                         \
    "  x = permute(x, [0, 2, 1, 3])\n"                                                             \
    "  x = reshape(x, [batch, tokens, 64])\n"                                                      \
    "  x = linear(x, wo" n ")\n"                                                                   \
    "  h = add(h, x)\n"

#define PAGED_START                                                                                \
    "graph {\n"                                                                                    \
    "  input input_ids: i64[batch, tokens]\n"                                                      \
    "  input attention_mask: bool[batch, capacity]\n"                                              \
    "  input past_length: i64[]\n"                                                                 \
    "  input position_ids: i64[batch, tokens]\n"                                                   \
    "  param embedding: bf16[12, 32]\n"                                                            \
    "  param frequencies: bf16[16]\n"                                                              \
    "  h = gather(embedding, 0, [input_ids])\n"                                                    \
    "  offsets = arange(0, tokens)\n"                                                              \
    "  places = add(offsets, past_length)\n"                                                       \
    "  column = reshape(places, [tokens, 1])\n"                                                    \
    "  numbers = arange(0, capacity)\n"                                                            \
    "  distance = sub(column, numbers)\n"                                                          \
    "  earlier = le(0, distance)\n"                                                                \
    "  near = lt(distance, 70)\n"                                                                  \
    "  real = reshape(attention_mask, [batch, 1, 1, capacity])\n"                                  \
    "  whole = bitwise_and(earlier, real)\n"                                                       \
    "  sliding = bitwise_and(whole, near)\n"                                                       \
    "  positions = reshape(position_ids, [batch, 1, tokens, 1])\n"                                 \
    "  positions = cast(positions, bf16)\n"                                                        \
    "  angles = mul(positions, frequencies)\n"                                                     \
    "  cosines = cos(angles)\n"                                                                    \
    "  sines = sin(angles)\n"

#define PAGED_END                                                                                  \
    "  last = slice(h, -2, -1, 1)\n"                                                               \
    "  logits = linear(last, embedding)\n"                                                         \
    "  return logits\n"                                                                            \
    "}"

#define RECURRENT_LAYER                                                                            \
    "  param taps: bf16[32, 3]\n"                                                                  \
    "  input state_0: bf16[batch, 3, 32]\n"                                                        \
    "  input state_1: f32[batch, 2, 16, 16]\n"                                                     \
    "  x, recent = causal_conv(h, taps, none, state_0)\n"                                          \
    "  x = reshape(x, [batch, tokens, 2, 16])\n"                                                   \
    "  g = full([batch, tokens, 2], -0.01, f32)\n"                                                 \
    "  beta = full([batch, tokens, 2], 0.1, f32)\n"                                                \
    "  x, matrices = gated_delta_rule(x, x, x, g, beta, state_1, eps=1e-6)\n"                      \
    "  store(state_0, recent)\n"                                                                   \
    "  store(state_1, matrices)\n"                                                                 \
    "  x = reshape(x, [batch, tokens, 32])\n"                                                      \
    "  h = add(h, x)\n"

static const char PAGED_DECODER[] =
    PAGED_START PAGED_LAYER("0", "sliding") PAGED_LAYER("1", "whole") PAGED_END;
static const char HYBRID_DECODER[] =
    PAGED_START RECURRENT_LAYER PAGED_LAYER("0", "sliding") PAGED_LAYER("1", "whole") PAGED_END;
static const char RECURRENT_DECODER[] = PAGED_START RECURRENT_LAYER PAGED_END;

static inline tw_model *seeded_decoder(const char *text, uint64_t seed) {
    const temporary file = temporary_file(text);
    tw_error error;
    tw_model *model = tw_model_load(file.path, &error);
    unlink(file.path);
    assert_ok(&error);
    model->decoder.is_decoder = true; /* as an archive's metadata would say */
    model->decoder.max_length = 512;
    for (int i = 0; i < model->inputs.count; i++) {
        tw_model_input *input = &model->inputs.items[i];
        const tw_value *value = model->graph->inputs.items[i];
        input->is_held = tw_node_is(value->node, TW_OP_PARAM);
        if (!input->is_held) continue;
        tw_type_evaluate(&value->type, NULL, &input->tensor, &error);
        float values[64 * 32]; /* of another dtype, so the model copies them */
        const int64_t count = tw_tensor_elements(&input->tensor);
        for (int64_t e = 0; e < count; e++)
            values[e] = (float)(random_below(&seed, 201) - 100) / 300;
        assert_true(tw_model_set_weight(model, input->name,
                                        (tw_tensor[]){TENSOR(values, TW_F32, count)}, 1, &error));
    }
    return model;
}

static inline tw_model *paged_decoder(uint64_t seed) {
    return seeded_decoder(PAGED_DECODER, seed);
}

#endif
