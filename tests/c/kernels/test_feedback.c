/* Rotation, and rounding with error feedback, against their definitions in double precision. */
#include "codes.h"
#include "kernels/quantisers.h"
#include "rounding/feedback.h"

/* Sylvester's matrix has -1 where a row's and a column's numbers share an odd count of bits. */
static double rotated_value(const double *values, int64_t position, int64_t block) {
    const int64_t column = position % block;
    double sum = 0;
    for (int64_t row = 0; row < block; row++)
        sum += values[position - column + row] * (__builtin_parityll(row & column) ? -1 : 1);
    return sum / sqrt((double)block);
}

static void a_rotation_is_the_product_with_sylvesters_matrix(void **state) {
    fixture *f = *state;
    for (int64_t block = 1; block <= 256; block *= 2) {
        const tw_tensor x = random_tensor(f, FLOATS[block % 3], SHAPE(2, 3, 3 * block), PADDED);
        const tw_tensor out = blank_tensor(f, TW_F32, shape_of(&x), DENSE);
        const tw_tensor reference = blank_tensor(f, TW_F32, shape_of(&x), DENSE);
        tw_hadamard(&f->machine, &out, &x, block);
        tw_hadamard(&f->reference, &reference, &x, block);
        assert_same_bits(&out, &reference);
        const double *values = values_of(f, &x);
        for (int64_t i = 0; i < tw_tensor_elements(&x); i++)
            assert_rounded(tw_tensor_get(&out, i), rotated_value(values, i, block), 2e-6, TW_F32);
    }
}

typedef struct rounding {
    tw_machine machine;
    tw_arena arena;
    const tw_weight_format *format;
    tw_tensor x, weight, codes, scales, errors;
    int64_t rotation;
    double damping;
} rounding;

static bool round_in_arena(void *context) {
    rounding *r = context;
    const tw_hessian hessian = tw_factor_hessian(&r->machine, &r->arena, &r->x);
    r->damping = hessian.damping;
    tw_round_with_feedback(&r->machine, &r->arena, &hessian, &r->weight, r->format,
                           (tw_rounded_rows){r->codes.data, r->scales.data, r->errors.data});
    return true;
}

static void run(rounding *r) {
    tw_error error;
    assert_true(tw_arena_try(&r->arena, round_in_arena, r, &error));
    tw_arena_free(&r->arena);
}

static rounding prepare(fixture *f, const tw_weight_format *format, tw_tensor x, tw_tensor weight) {
    const int64_t rows = weight.shape[0], depth = weight.shape[1];
    return (rounding){
        f->machine,
        .format = format,
        x,
        weight,
        blank_tensor(f, TW_U8, SHAPE(rows, depth * format->bits / 8), DENSE),
        blank_tensor(f, TW_BF16, SHAPE(rows, depth / tw_rotated_group(format->bits, depth)), DENSE),
        blank_tensor(f, TW_F32, SHAPE(rows), DENSE),
        .rotation = tw_rotation_for(depth)};
}

/* Mostly within a few directions, as a model's activations are. */
static tw_tensor correlated_inputs(fixture *f, int64_t rows, int64_t depth) {
    enum { DIRECTIONS = 3 };
    const tw_tensor x = random_tensor(f, TW_BF16, SHAPE(rows, depth), PADDED);
    const tw_tensor directions = random_tensor(f, TW_F32, SHAPE(DIRECTIONS, depth), DENSE);
    const tw_tensor amounts = random_tensor(f, TW_F32, SHAPE(rows, DIRECTIONS), DENSE);
    const double *along = values_of(f, &directions), *by = values_of(f, &amounts);
    for (int64_t i = 0; i < rows * depth; i++) {
        double value = 0.2 * tw_tensor_get(&x, i);
        for (int d = 0; d < DIRECTIONS; d++)
            value += by[i / depth * DIRECTIONS + d] * along[d * depth + i % depth];
        tw_tensor_set(&x, i, value);
    }
    return x;
}

/* The mean over the inputs of the squared error of all results, plus `damping` times that of the
 * weights themselves. */
static double true_error(fixture *f, const rounding *r, const tw_tensor *x, double damping) {
    const int64_t depth = r->weight.shape[1], count = tw_tensor_elements(&r->weight);
    double *rounded = allocate(f, (size_t)count * sizeof *rounded, 16);
    double *misses = values_of(f, &r->weight), sum = 0;
    for (int64_t i = 0; i < count; i++)
        rounded[i] = tw_tensor_get(&r->scales, i / tw_rotated_group(r->format->bits, depth)) *
                     (r->format->bits == 4 ? r->format->levels[e2m1_code(&r->codes, i)]
                                           : (double)stream_value(&r->codes, r->format->bits, i));
    for (int64_t i = 0; i < count; i++) {
        misses[i] -= rotated_value(rounded, i, r->rotation);
        sum += damping * (double)x->shape[0] * misses[i] * misses[i];
    }
    const double *inputs = values_of(f, x);
    for (int64_t row = 0; row < x->shape[0]; row++) {
        for (int64_t column = 0; column < r->weight.shape[0]; column++) {
            double miss = 0;
            for (int64_t k = 0; k < depth; k++)
                miss += inputs[row * depth + k] * misses[column * depth + k];
            sum += miss * miss;
        }
    }
    return sum / (double)x->shape[0];
}

static const tw_weight_format *const FORMATS[] = {FORMAT(NORMAL4), FORMAT(INT5), FORMAT(INT6)};

static void feedback_beats_the_nearest_level_and_knows_its_error(void **state) {
    static const int64_t DEPTHS[] = {200, 64, 72};
    fixture *f = *state;
    for (size_t i = 0; i < COUNT(FORMATS); i++) {
        const tw_tensor x = correlated_inputs(f, 3 * DEPTHS[i], DEPTHS[i]);
        const tw_tensor weight =
            random_tensor(f, FLOATS[i], SHAPE(9, DEPTHS[i]), i ? DENSE : TRANSPOSED);
        rounding fed = prepare(f, FORMATS[i], x, weight);
        rounding nearest = prepare(f, FORMATS[i], slice(x, 0, 0, 0), weight);
        run(&fed);
        run(&nearest);
        double reported = 0;
        for (int64_t row = 0; row < weight.shape[0]; row++)
            reported += tw_tensor_get(&fed.errors, row);
        assert_true(true_error(f, &fed, &x, 0) < 0.15 * true_error(f, &nearest, &x, 0));
        assert_true(fabs(true_error(f, &fed, &x, fed.damping) / reported - 1) < 0.002);
        release(f);
    }
}

static void without_inputs_it_is_the_plain_quantiser(void **state) {
    fixture *f = *state;
    for (size_t i = 0; i < COUNT(FORMATS); i++) {
        const tw_tensor weight = random_tensor(f, TW_BF16, SHAPE(5, 256), DENSE);
        rounding r = prepare(f, FORMATS[i], filled_tensor(f, TW_F32, SHAPE(2, 256), NAN), weight);
        run(&r);
        const tw_tensor q = blank_tensor(f, TW_U8, shape_of(&r.codes), DENSE);
        const tw_tensor scales = blank_tensor(f, TW_BF16, shape_of(&r.scales), DENSE);
        const tw_quantise_stage stage = {TW_QUANTISER_FITTED, FORMATS[i],
                                         .group_size = 128,   .q = &q,
                                         .scale = &scales,    .rotation = r.rotation};
        tw_machine machine = f->machine;
        machine.scratch = allocate(f, tw_quantise_scratch(&machine, &weight, &stage), 64);
        tw_quantise(&machine, &weight, &stage);
        assert_same_bits(&r.codes, &q);
        assert_same_bits(&r.scales, &scales);
    }
}

static void one_huge_row_does_not_drown_the_others(void **state) {
    fixture *f = *state;
    const tw_tensor x = correlated_inputs(f, 200, 64), others = slice(x, 0, 2, 198);
    const tw_tensor weight = random_tensor(f, TW_F32, SHAPE(9, 64), DENSE);
    rounding plain = prepare(f, FORMAT(NORMAL4), others, weight);
    rounding spiked = prepare(f, FORMAT(NORMAL4), x, weight);
    tw_tensor_set(&x, 5, 1e4);
    tw_tensor_set(&x, 64, INFINITY);
    run(&plain);
    run(&spiked);
    assert_true(true_error(f, &spiked, &others, 0) < 1.5 * true_error(f, &plain, &others, 0));
}

static void bits_depend_on_no_thread_count(void **state) {
    fixture *f = *state;
    rounding r = prepare(f, FORMAT(INT5), correlated_inputs(f, 70, 136),
                         random_tensor(f, TW_BF16, SHAPE(100, 136), DENSE));
    for (trial t = TRIAL(f, &r.codes, &r.scales, &r.errors); next_trial(&t);) {
        r.machine = t.machine;
        run(&r);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rotation_is_the_product_with_sylvesters_matrix),
        cmocka_unit_test(feedback_beats_the_nearest_level_and_knows_its_error),
        cmocka_unit_test(without_inputs_it_is_the_plain_quantiser),
        cmocka_unit_test(one_huge_row_does_not_drown_the_others),
        cmocka_unit_test(bits_depend_on_no_thread_count),
    };
    return run_on_every_set(tests, COUNT(tests));
}
