/* Fused operators give the bits of the sequences that they stand for. The steps of those are
 * checked against formulas elsewhere, and all but the activations are the same on every set. */
#include "harness.h"

static tw_tensor scalar(fixture *f, double value) {
    return filled_tensor(f, TW_F32, SHAPE(1), value);
}

/* Puts zeros of both signs, a subnormal number, an infinity and a NaN into the last row. */
static tw_tensor with_special_values(tw_tensor tensor) {
    static const double SPECIAL[] = {-0.0, 0.0, 1e-39, -INFINITY, NAN};
    int64_t count = tw_tensor_elements(&tensor);
    for (int64_t i = 0; i < (int64_t)COUNT(SPECIAL) && i < count / 2; i++)
        tw_tensor_set(&tensor, count - 1 - i, SPECIAL[i]);
    return tensor;
}

static tw_tensor mean_of(fixture *f, tw_tensor x) {
    shape sizes = shape_of(&x);
    sizes.sizes[sizes.rank - 1] = 1;
    tw_tensor mean = blank_tensor(f, TW_F32, sizes, DENSE);
    tw_rowwise(&f->machine, TW_ROW_MEAN, &mean, &x);
    return mean;
}

static tw_tensor unfused_inverse_rms(fixture *f, tw_tensor x, float eps) {
    tw_tensor mean = mean_of(f, apply(f, TW_SCALAR_MUL, TW_F32, x, x));
    mean = apply(f, TW_SCALAR_ADD, TW_F32, mean, scalar(f, eps));
    return apply(f, TW_SCALAR_RSQRT, TW_F32, mean, mean);
}

static tw_tensor unfused_norm(fixture *f, tw_tensor x, const tw_norm_stage *stage) {
    tw_tensor norm = apply(f, TW_SCALAR_MUL, TW_F32, x, unfused_inverse_rms(f, x, stage->eps));
    if (stage->weight) {
        tw_tensor weight = *stage->weight;
        if (stage->weight_offset != 0)
            weight = apply(f, TW_SCALAR_ADD, TW_F32, weight, scalar(f, stage->weight_offset));
        if (stage->cast_first) norm = cast(f, norm, x.dtype);
        norm = apply(f, TW_SCALAR_MUL, TW_F32, norm, weight);
    }
    norm = cast(f, norm, x.dtype);
    return stage->bias ? apply(f, TW_SCALAR_ADD, x.dtype, norm, *stage->bias) : norm;
}

enum {
    WEIGHT = 1,
    BIAS = 2,
    CAST_FIRST = 4,
    OFFSET = 8,
    RESIDUAL = 16,
    SUM = 32,
    NO_OUT = 64,
    ALL_OPTIONS = 127,
};

static const tw_tensor *kept(fixture *f, tw_tensor tensor) {
    return memcpy(allocate(f, sizeof tensor, 16), &tensor, sizeof tensor);
}

static tw_norm_stage random_stage(fixture *f, tw_dtype dtype, int64_t width, int64_t options) {
    tw_tensor weight = random_tensor(f, FLOATS[random_below(f, 3)], SHAPE(width), DENSE);
    if (width > 1) tw_tensor_set(&weight, 0, -0.0);
    return (tw_norm_stage){
        .weight = options & WEIGHT ? kept(f, weight) : NULL,
        .bias = options & BIAS ? kept(f, random_tensor(f, dtype, SHAPE(width), DENSE)) : NULL,
        .eps = 1e-5F * (float)(1 + random_below(f, 1000)),
        .weight_offset = options & OFFSET ? 1 : 0,
        .cast_first = options & CAST_FIRST};
}

static void check_norm(fixture *f, tw_dtype dtype, int64_t rows, int64_t width, int64_t options) {
    shape sizes = SHAPE(rows, 1, width);
    tw_tensor x = with_special_values(random_tensor(f, dtype, sizes, PADDED));
    tw_tensor residual = random_tensor(f, dtype, sizes, REPEAT_FIRST);
    tw_tensor out = blank_tensor(f, dtype, sizes, DENSE),
              sum = blank_tensor(f, dtype, sizes, DENSE);
    tw_tensor inverse_rms = blank_tensor(f, TW_F32, SHAPE(rows, 1, 1), DENSE);
    tw_norm_args args = {.x = &x,
                         .residual = options & RESIDUAL ? &residual : NULL,
                         .stage = random_stage(f, dtype, width, options),
                         .out = options & NO_OUT ? NULL : &out,
                         .sum = options & RESIDUAL && options & SUM ? &sum : NULL,
                         .inverse_rms = options & (NO_OUT | BIAS) ? &inverse_rms : NULL};
    for (trial t = TRIAL(f, args.out, args.sum, args.inverse_rms); next_trial(&t);)
        tw_norm(&t.machine, &args);

    tw_tensor input = args.residual ? apply(f, TW_SCALAR_ADD, dtype, x, residual) : x;
    if (args.sum) assert_same_bits(&sum, &input);
    if (args.out) assert_same_bits(&out, kept(f, unfused_norm(f, input, &args.stage)));
    if (args.inverse_rms)
        assert_same_bits(&inverse_rms, kept(f, unfused_inverse_rms(f, input, args.stage.eps)));
    release(f);
}

static void norm_is_its_sequence(void **state) {
    static const int64_t WIDTHS[] = {0, 1, 15, 16, 17, 31, 32, 33, 1023, 1024, 1025, 2100};
    static const int64_t OPTIONS[] = {WEIGHT | CAST_FIRST, RESIDUAL | WEIGHT | BIAS,
                                      RESIDUAL | SUM | WEIGHT | OFFSET};
    for (size_t d = 0; d < COUNT(FLOATS); d++) {
        for (int64_t options = 0; options <= ALL_OPTIONS; options++)
            check_norm(*state, FLOATS[d], 3, 37, options);
        for (size_t w = 0; w < COUNT(WIDTHS) * COUNT(OPTIONS); w++)
            check_norm(*state, FLOATS[d], 2, WIDTHS[w / COUNT(OPTIONS)],
                       OPTIONS[w % COUNT(OPTIONS)]);
    }
    check_norm(*state, TW_F32, 67, 1000, RESIDUAL | SUM | WEIGHT); /* which prefetches */
    check_norm(*state, TW_BF16, 0, 8, WEIGHT);
    check_norm(*state, TW_BF16, 67, 300, RESIDUAL | SUM | WEIGHT | BIAS);
}

static void check_layer_norm(fixture *f, tw_dtype dtype, int64_t rows, int64_t width,
                             int64_t options) {
    shape sizes = SHAPE(rows, 1, width);
    tw_tensor x = with_special_values(random_tensor(f, dtype, sizes, PADDED));
    tw_tensor residual = random_tensor(f, dtype, sizes, REPEAT_FIRST);
    tw_tensor out = blank_tensor(f, dtype, sizes, DENSE),
              sum = blank_tensor(f, dtype, sizes, DENSE);
    tw_norm_args args = {.x = &x,
                         .residual = options & RESIDUAL ? &residual : NULL,
                         .stage = random_stage(f, FLOATS[random_below(f, 3)], width, options),
                         .out = options & NO_OUT ? NULL : &out,
                         .sum = options & RESIDUAL && options & SUM ? &sum : NULL};
    for (trial t = TRIAL(f, args.out, args.sum); next_trial(&t);)
        tw_layer_norm(&t.machine, &args);

    tw_tensor input = args.residual ? apply(f, TW_SCALAR_ADD, dtype, x, residual) : x;
    if (args.sum) assert_same_bits(&sum, &input);
    input = apply(f, TW_SCALAR_SUB, TW_F32, input, mean_of(f, cast(f, input, TW_F32)));
    input = apply(f, TW_SCALAR_MUL, TW_F32, input, unfused_inverse_rms(f, input, args.stage.eps));
    if (args.stage.weight) input = apply(f, TW_SCALAR_MUL, TW_F32, input, *args.stage.weight);
    if (args.stage.bias) input = apply(f, TW_SCALAR_ADD, TW_F32, input, *args.stage.bias);
    if (args.out) assert_same_bits(&out, kept(f, cast(f, input, dtype)));
    release(f);
}

static void layer_norm_is_its_sequence(void **state) {
    static const int64_t WIDTHS[] = {0, 1, 15, 16, 17, 31, 32, 33, 1023, 1024, 1025, 2100};
    for (size_t d = 0; d < COUNT(FLOATS); d++) {
        for (int64_t options = 0; options <= ALL_OPTIONS; options++)
            if (!(options & (CAST_FIRST | OFFSET)))
                check_layer_norm(*state, FLOATS[d], 3, 37, options);
        for (size_t w = 0; w < COUNT(WIDTHS); w++)
            check_layer_norm(*state, FLOATS[d], 2, WIDTHS[w], RESIDUAL | WEIGHT | BIAS);
    }
    check_layer_norm(*state, TW_BF16, 67, 300, RESIDUAL | SUM | WEIGHT | BIAS);
}

/* The first, or second, of each pair among the first 2 * `pairs` columns. */
static tw_tensor pair_members(tw_tensor x, int64_t pairs, bool interleaved, int member) {
    int last = x.rank - 1;
    x = slice(x, last, interleaved ? member : member * pairs, pairs);
    if (interleaved) x.strides[last] *= 2;
    return x;
}

static tw_tensor unfused_rope(fixture *f, tw_tensor x, const tw_rope_stage *rope) {
    int64_t width = rope->cos->shape[rope->cos->rank - 1];
    tw_tensor front = slice(x, x.rank - 1, 0, width);
    tw_tensor rotated = blank_tensor(f, x.dtype, shape_of(&front), DENSE);
    for (int member = 0; member < 2; member++) {
        tw_tensor other = pair_members(x, width / 2, rope->interleaved, 1 - member);
        if (member == 0) other = apply(f, TW_SCALAR_NEG, x.dtype, other, other);
        tw_tensor place = pair_members(rotated, width / 2, rope->interleaved, member);
        tw_copy(&f->machine, &place, &other);
    }
    tw_tensor straight = apply(f, TW_SCALAR_MUL, x.dtype, front, *rope->cos);
    tw_tensor across = apply(f, TW_SCALAR_MUL, x.dtype, rotated, *rope->sin);
    tw_tensor sum = apply(f, TW_SCALAR_ADD, x.dtype, straight, across);
    tw_tensor out = cast(f, x, x.dtype), place = slice(out, x.rank - 1, 0, width);
    tw_copy(&f->machine, &place, &sum);
    return out;
}

static const struct {
    int64_t tokens, width, rotated;
} HEADS[] = {{0, 8, 8},   {2, 0, 0},   {2, 5, 0},   {1, 2, 2},   {2, 14, 14},   {2, 16, 16},
             {2, 19, 18}, {2, 30, 30}, {2, 32, 32}, {2, 80, 34}, {31, 128, 128}};

static void rope_is_its_sequence(void **state) {
    fixture *f = *state;
    for (size_t i = 0; i < COUNT(HEADS) * COUNT(FLOATS) * 2; i++) {
        tw_dtype dtype = FLOATS[i / 2 % COUNT(FLOATS)];
        size_t h = i / 2 / COUNT(FLOATS);
        shape sizes = SHAPE(3, HEADS[h].tokens, HEADS[h].width);
        shape angles = SHAPE(3, HEADS[h].tokens, HEADS[h].rotated);
        tw_tensor x = with_special_values(random_tensor(f, dtype, sizes, PADDED));
        tw_tensor cos = random_tensor(f, dtype, angles, REPEAT_FIRST);
        tw_tensor sin = random_tensor(f, dtype, angles, PADDED);
        tw_rope_stage rope = {&cos, &sin, i % 2};
        /* Neighbouring rows that share both tables, as a token's heads do, go together. */
        for (int shared = 0; shared <= 2; shared++) {
            if (shared > 0) (shared == 1 ? &cos : &sin)->strides[1] = 0;
            tw_tensor out = blank_tensor(f, dtype, sizes, DENSE);
            for (trial t = TRIAL(f, &out); next_trial(&t);)
                tw_rope(&t.machine, &out, &x, &rope);
            assert_same_bits(&out, kept(f, unfused_rope(f, x, &rope)));
        }
        release(f);
    }
}

/* [T, heads * width] as [T, heads, width] */
static tw_tensor split_heads(tw_tensor rows, int64_t heads, int64_t width) {
    return (tw_tensor){.data = rows.data,
                       .dtype = rows.dtype,
                       .rank = 3,
                       .shape = {rows.shape[0], heads, width},
                       .strides = {rows.strides[0], width, 1}};
}

static void qkv_is_its_sequence(void **state) {
    enum { Q_HEADS = 11, KV_HEADS = 2, ALL_HEADS = Q_HEADS + 2 * KV_HEADS };
    fixture *f = *state;
    for (size_t i = 0; i < COUNT(HEADS) * COUNT(FLOATS); i++) {
        tw_dtype dtype = FLOATS[i % COUNT(FLOATS)];
        size_t h = i / COUNT(FLOATS);
        int64_t tokens = HEADS[h].tokens, width = HEADS[h].width, rotated = HEADS[h].rotated;
        tw_tensor qkv = random_tensor(f, dtype, SHAPE(tokens, ALL_HEADS * width), PADDED);
        tw_tensor cos = random_tensor(f, dtype, SHAPE(tokens, rotated), PADDED);
        tw_tensor sin = random_tensor(f, dtype, SHAPE(tokens, rotated), DENSE);
        tw_tensor q = blank_tensor(f, dtype, SHAPE(tokens, Q_HEADS, width), DENSE);
        tw_tensor k = blank_tensor(f, dtype, SHAPE(tokens, KV_HEADS, width), DENSE);
        tw_tensor v = blank_tensor(f, dtype, SHAPE(tokens, KV_HEADS, width), DENSE);
        tw_qkv_args args = {.qkv = &qkv, .rope = {&cos, &sin, i % 2}, .q = &q, .k = &k, .v = &v};
        args.q_norm = random_stage(f, dtype, width, random_below(f, RESIDUAL));
        args.k_norm = random_stage(f, dtype, width, random_below(f, RESIDUAL));
        for (trial t = TRIAL(f, &q, &k, &v); next_trial(&t);)
            tw_qkv_norm_rope(&t.machine, &args);

        tw_tensor heads = split_heads(qkv, ALL_HEADS, width);
        tw_tensor head_cos = split_heads(cos, 1, rotated), head_sin = split_heads(sin, 1, rotated);
        tw_rope_stage rope = {&head_cos, &head_sin, args.rope.interleaved};
        tw_tensor q_norm = unfused_norm(f, slice(heads, 1, 0, Q_HEADS), &args.q_norm);
        tw_tensor k_norm = unfused_norm(f, slice(heads, 1, Q_HEADS, KV_HEADS), &args.k_norm);
        assert_same_bits(&q, kept(f, unfused_rope(f, q_norm, &rope)));
        assert_same_bits(&k, kept(f, unfused_rope(f, k_norm, &rope)));
        assert_same_bits(&v, kept(f, slice(heads, 1, Q_HEADS + KV_HEADS, KV_HEADS)));
        release(f);
    }
}

static void swiglu_and_muls_add_are_their_sequences(void **state) {
    static const int64_t WIDTHS[] = {0, 1, 7, 8, 15, 16, 17, 255, 256, 257, 6000};
    static const tw_scalar_op ACTIVATIONS[] = {TW_SCALAR_SILU, TW_SCALAR_GELU, TW_SCALAR_GELU_TANH};
    fixture *f = *state;
    for (size_t i = 0; i < COUNT(WIDTHS) * COUNT(FLOATS); i++) {
        tw_dtype dtype = FLOATS[i % COUNT(FLOATS)];
        shape sizes = SHAPE(3, WIDTHS[i / COUNT(FLOATS)]);
        tw_tensor x = with_special_values(random_tensor(f, dtype, sizes, i % 2 ? PADDED : SPREAD));
        tw_tensor y = random_tensor(f, dtype, sizes, random_below(f, LAYOUT_COUNT));
        tw_tensor out = blank_tensor(f, dtype, sizes, DENSE);
        for (size_t a = 0; a < COUNT(ACTIVATIONS); a++) {
            for (trial t = TRIAL(f, &out); next_trial(&t);)
                tw_swiglu(&t.machine, ACTIVATIONS[a], &out, &x, &y);
            tw_tensor active = apply(f, ACTIVATIONS[a], dtype, x, x);
            assert_same_bits(&out, kept(f, apply(f, TW_SCALAR_MUL, dtype, active, y)));
        }
        for (trial t = TRIAL(f, &out); next_trial(&t);)
            tw_muls_add(&t.machine, &out, &x, &y, 0.22F);
        tw_tensor scaled = apply(f, TW_SCALAR_MUL, dtype, x, scalar(f, 0.22F));
        assert_same_bits(&out, kept(f, apply(f, TW_SCALAR_ADD, dtype, scaled, y)));
        release(f);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(norm_is_its_sequence),
        cmocka_unit_test(layer_norm_is_its_sequence),
        cmocka_unit_test(rope_is_its_sequence),
        cmocka_unit_test(qkv_is_its_sequence),
        cmocka_unit_test(swiglu_and_muls_add_are_their_sequences),
    };
    return run_on_every_set(tests, COUNT(tests));
}
