/* A decoder whose logits can be worked out by hand. */
#ifndef TW_TESTS_TOY_DECODER_H
#define TW_TESTS_TOY_DECODER_H

#include <unistd.h>

#include "helpers.h"
#include "import/model.h"

/* It caches each token's id plus its position. Its two logits are the sum of what the mask leaves
 * of the cache, and the count of that. */
static inline tw_model *toy_decoder(void) {
    const temporary file = temporary_file("graph {\n"
                                          "  input input_ids: i64[batch, tokens]\n"
                                          "  input attention_mask: bool[batch, capacity]\n"
                                          "  input past_length: i64[]\n"
                                          "  input position_ids: i64[batch, tokens]\n"
                                          "  input keys_0: f32[batch, 1, capacity, 1]\n"
                                          "  offsets = arange(0, tokens)\n"
                                          "  slots = add(offsets, past_length)\n"
                                          "  sums = add(input_ids, position_ids)\n"
                                          "  floats = cast(sums, f32)\n"
                                          "  fresh = reshape(floats, [batch, 1, tokens, 1])\n"
                                          "  keys = scatter(keys_0, -2, slots, fresh)\n"
                                          "  rows = reshape(keys, [batch, 1, capacity])\n"
                                          "  flags = cast(attention_mask, f32)\n"
                                          "  mask = reshape(flags, [batch, 1, capacity])\n"
                                          "  visible = mul(rows, mask)\n"
                                          "  total = sum(visible, -1)\n"
                                          "  count = sum(mask, -1)\n"
                                          "  logits = cat([total, count], -1)\n"
                                          "  store(keys_0, keys)\n"
                                          "  return logits\n"
                                          "}");
    tw_error error;
    tw_model *model = tw_model_load(file.path, &error);
    unlink(file.path);
    assert_ok(&error);
    model->decoder.is_decoder = true; /* as an archive's metadata would say */
    return model;
}

#endif
