/* The quantisers that leave headroom: their bounds, what those cost, and the reference's bits. */
#include <stdlib.h>

#include "codes.h"
#include "kernels/headroom.h"
#include "kernels/quantisers.h"

enum { ROWS = 120, WIDTH = 192 };

typedef struct result {
    tw_tensor q, scale;
} result;

static result quantise(fixture *f, tw_machine machine, const tw_tensor *x,
                       tw_quantise_stage stage) {
    const tw_dtype dtype = stage.kind == TW_QUANTISER_FITTED ? TW_BF16 : TW_F32;
    const result r = {blank_tensor(f, TW_I8, SHAPE(ROWS, WIDTH), DENSE),
                      blank_tensor(f, dtype, SHAPE(ROWS, WIDTH / stage.group_size), DENSE)};
    stage.q = &r.q;
    stage.scale = &r.scale;
    machine.scratch = allocate(f, tw_quantise_scratch(&machine, x, &stage), 64);
    tw_quantise(&machine, x, &stage);
    return r;
}

static tw_quantise_stage stage_for(bool is_weight, int64_t group_size) {
    return (tw_quantise_stage){is_weight ? TW_QUANTISER_FITTED : TW_QUANTISER_SYMMETRIC,
                               FORMAT(INT8), .group_size = group_size, .headroom = !is_weight};
}

/* Near enough to normal, with a mean that differs by row. A rotated outlier is a large one. */
static tw_tensor noise(fixture *f, double mean_step) {
    const tw_tensor x = blank_tensor(f, TW_F32, SHAPE(ROWS, WIDTH), DENSE);
    for (int64_t row = 0, i = 0; row < ROWS; row++) {
        for (int k = 0; k < WIDTH; k++, i++) {
            double sum = mean_step * (double)(row % 20 - 10);
            for (int term = 0; term < 12; term++)
                sum += (double)random_below(f, 1001) / 1000 - 0.5;
            tw_tensor_set(&x, i, row % 3 == 0 && k % 2 ? -sum : sum);
        }
    }
    return x;
}

static void codes_keep_their_bounds(void **state) {
    fixture *f = *state;
    for (int i = 0; i < 6; i++) {
        const bool is_weight = i % 2;
        const tw_tensor x = noise(f, i);
        const result r = quantise(f, f->machine, &x, stage_for(is_weight, 16L << i / 2));
        const int bound = is_weight ? TW_WEIGHT_NORM_BOUND : TW_X_NORM_BOUND;
        const int8_t *codes = r.q.data;
        int greatest = 0;
        for (int span = 0; span < ROWS * WIDTH; span += TW_SPAN) {
            int squares[2] = {0};
            for (int k = span; k < span + TW_SPAN; k += 2) {
                squares[k / 2 % 2] += codes[k] * codes[k] + codes[k + 1] * codes[k + 1];
                assert_true(is_weight || abs(codes[k] + codes[k + 1]) <= TW_X_PAIR_BOUND);
            }
            greatest = (int)tw_max(greatest, tw_max(squares[0], squares[1]));
        }
        assert_in_range(greatest, (bound - 3) * (bound - 3), bound * bound);
        release(f);
    }
}

static double squared_error(fixture *f, const tw_tensor *x, tw_quantise_stage stage) {
    const result r = quantise(f, f->machine, x, stage);
    double error = 0;
    for (int64_t i = 0; i < (int64_t)ROWS * WIDTH; i++) {
        const double scale = tw_tensor_get(&r.scale, i / stage.group_size);
        error += pow(tw_tensor_get(x, i) - tw_tensor_get(&r.q, i) * scale, 2);
    }
    return error;
}

static void weights_gain_and_activations_lose_under_half_a_bit(void **state) {
    fixture *f = *state;
    const tw_tensor x = noise(f, 0);
    const double plain =
        squared_error(f, &x, (tw_quantise_stage){TW_QUANTISER_SYMMETRIC, .group_size = 64});
    assert_true(squared_error(f, &x, stage_for(true, 64)) < 0.95 * plain);
    assert_true(squared_error(f, &x, stage_for(false, 64)) < 2 * plain);
}

static void every_set_gives_the_same_bits(void **state) {
    static const double SPECIALS[] = {0,     3,    NAN,  -NAN,     1e-42,
                                      1e-25, 1e30, 3e38, INFINITY, -INFINITY};
    fixture *f = *state;
    const tw_tensor x = noise(f, 1);
    for (int64_t s = 0; s < (int64_t)COUNT(SPECIALS); s++) {
        for (int64_t k = 0; k < WIDTH; k++)
            tw_tensor_set(&x, 2 * s * WIDTH + k, SPECIALS[s]);
        tw_tensor_set(&x, (2 * s + 1) * WIDTH + 37, SPECIALS[s]);
    }
    for (int form = 0; form < 4; form++) {
        const tw_quantise_stage stage = stage_for(form % 2, form < 2 ? 48 : 64);
        const result got = quantise(f, f->machine, &x, stage);
        const result wanted = quantise(f, f->reference, &x, stage);
        assert_same_bits(&got.q, &wanted.q);
        assert_same_bits(&got.scale, &wanted.scale);
        for (int64_t i = 0; i < tw_tensor_elements(&got.scale); i++) {
            const int64_t special = i * stage.group_size / WIDTH / 2;
            if (special >= (int64_t)COUNT(SPECIALS) || isfinite(SPECIALS[special]))
                assert_true(isfinite(tw_tensor_get(&got.scale, i)));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(codes_keep_their_bounds),
        cmocka_unit_test(weights_gain_and_activations_lose_under_half_a_bit),
        cmocka_unit_test(every_set_gives_the_same_bits),
    };
    return run_on_every_set(tests, COUNT(tests));
}
