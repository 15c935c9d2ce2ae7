/* The recurrences, against their formulas in double precision, and against themselves in pieces. */
#include "harness.h"
#include "kernels/recurrences.h"

enum { BATCH = 2, TOKENS = 19, HEADS = 4, KEY_HEADS = 2 };

/* Element [a, b, c, d] of a tensor of up to four axes. */
static double at(const tw_tensor *x, int64_t a, int64_t b, int64_t c, int64_t d) {
    const int64_t indices[] = {a, b, c, d};
    int64_t position = 0;
    for (int axis = 0; axis < x->rank && axis < 4; axis++)
        position = position * x->shape[axis] + indices[axis];
    return tw_load_double(element(x, position), x->dtype);
}

static tw_tensor mapped(tw_tensor x, double offset, double factor) {
    for (int64_t i = 0; i < tw_tensor_elements(&x); i++)
        tw_store_double(element(&x, i), x.dtype,
                        (tw_load_double(element(&x, i), x.dtype) + offset) * factor);
    return x;
}

static void check_convolution(fixture *f, tw_dtype dtype, int64_t channels, int64_t taps) {
    const tw_tensor x = random_tensor(f, dtype, SHAPE(BATCH, TOKENS, channels), PADDED);
    const tw_tensor weight = random_tensor(f, dtype, SHAPE(channels, taps), DENSE);
    const tw_tensor bias = random_tensor(f, dtype, SHAPE(channels), DENSE);
    const tw_tensor first = random_tensor(f, dtype, SHAPE(BATCH, taps, channels), DENSE);
    tw_tensor out = blank_tensor(f, dtype, shape_of(&x), DENSE), state = cast(f, first, dtype);
    tw_convolution_args args = {&x, &out, &weight, &bias, .states = {.pool = &state}};
    for (trial t = TRIAL(f, &out, &state); next_trial(&t);) {
        tw_copy(&f->machine, &state, &first);
        tw_causal_conv(&t.machine, &args);
    }
    for (int64_t i = 0; i < tw_tensor_elements(&out); i += 7) {
        const int64_t c = i % channels, token = i / channels % TOKENS, b = i / channels / TOKENS;
        double sum = at(&bias, c, 0, 0, 0);
        for (int64_t tap = 0, read = token + 1 - taps; tap < taps; tap++, read++)
            sum += at(&weight, c, tap, 0, 0) *
                   (read < 0 ? at(&first, b, taps + read, c, 0) : at(&x, b, read, c, 0));
        assert_rounded(at(&out, b, token, c, 0), sum, 1e-5, dtype);
    }
    const tw_tensor latest = slice(x, 1, TOKENS - taps, taps);
    assert_same_bits(&state, &latest);

    const tw_tensor pieces = blank_tensor(f, dtype, shape_of(&x), DENSE);
    tw_copy(&f->machine, &state, &first);
    for (int64_t token = 0, count = 1; token < TOKENS; token += count, count = 2) {
        const tw_tensor own = slice(x, 1, token, count), part = slice(pieces, 1, token, count);
        args.x = &own, args.out = &part;
        tw_causal_conv(&f->machine, &args);
    }
    assert_same_bits(&pieces, &out);
    release(f);
}

static void the_convolution_takes_any_channels_and_taps(void **state) {
    for (size_t i = 0; i < COUNT(FLOATS); i++) {
        check_convolution(*state, FLOATS[i], 1, 1);
        check_convolution(*state, FLOATS[i], 37, 4);
    }
    check_convolution(*state, TW_BF16, 1100, TW_MOST_TAPS);
}

static double length_of(const tw_scan_args *args, const tw_tensor *x, int64_t b, int64_t token,
                        int64_t head) {
    double squares = args->eps;
    for (int64_t row = 0; row < x->shape[3]; row++)
        squares += pow(at(x, b, token, head, row), 2);
    return args->normalises ? sqrt(squares) : 1;
}

/* Follows one column of one head. */
static void check_column(fixture *f, const tw_scan_args *args, const tw_tensor *first, int64_t b,
                         int64_t h, int64_t column) {
    const int64_t rows = args->k->shape[3], own = h / (HEADS / KEY_HEADS);
    double *s = allocate(f, (size_t)rows * sizeof *s, sizeof *s);
    for (int64_t row = 0; row < rows; row++)
        s[row] = at(first, b, h, row, column);
    for (int64_t t = 0; t < TOKENS; t++) {
        const double step = args->dt ? at(args->dt, b, t, h, column) : 1;
        const double key_length = length_of(args, args->k, b, t, own);
        double written = step * at(args->v, b, t, h, column), out = 0;
        for (int64_t row = 0; row < rows; row++) {
            s[row] *= exp(args->dt ? step * at(args->rates, h, row, column, 0)
                                   : at(args->g, b, t, h, row));
            if (args->beta) written -= s[row] * at(args->k, b, t, own, row) / key_length;
        }
        if (args->beta) written *= at(args->beta, b, t, h, 0);
        for (int64_t row = 0; row < rows; row++) {
            s[row] += written * at(args->k, b, t, own, row) / key_length;
            out += s[row] * at(args->q, b, t, own, row);
        }
        out /= length_of(args, args->q, b, t, own) * (args->beta ? sqrt((double)rows) : 1);
        assert_rounded(at(args->out, b, t, h, column), out, 1e-4, args->out->dtype);
    }
    for (int64_t row = 0; row < rows; row++)
        assert_rounded(at(args->states.pool, b, h, row, column), s[row], 1e-4, TW_F32);
}

static const tw_tensor *one_token(const tw_tensor *x, int64_t token, tw_tensor *part) {
    if (x) *part = slice(*x, 1, token, 1);
    return x ? part : NULL;
}

static void check_token_by_token(fixture *f, tw_scan_args whole, const tw_tensor *first) {
    const tw_tensor out = blank_tensor(f, whole.out->dtype, shape_of(whole.out), DENSE);
    const tw_tensor state = cast(f, *first, TW_F32);
    tw_machine machine = f->machine;
    machine.scratch = allocate(f, tw_scan_scratch(&machine, &whole), 64);
    for (int64_t token = 0; token < TOKENS; token++) {
        tw_tensor parts[7];
        tw_scan_args own = whole;
        const tw_tensor **operands[] = {&own.q, &own.k,    &own.v,  &own.dt,
                                        &own.g, &own.beta, &own.out};
        own.out = &out, own.states.pool = &state;
        for (size_t i = 0; i < COUNT(operands); i++)
            *operands[i] = one_token(*operands[i], token, &parts[i]);
        tw_scan(&machine, &own);
    }
    assert_same_bits(&out, whole.out);
    assert_same_bits(&state, whole.states.pool);
}

/* `is_fine` gives each row its own decay, or in the scan, each element. */
static void check_scan(fixture *f, bool is_delta, bool is_fine, int64_t rows, int64_t columns) {
    const tw_dtype dtype = FLOATS[random_below(f, COUNT(FLOATS))];
    const shape keys = SHAPE(BATCH, TOKENS, KEY_HEADS, rows), heads = SHAPE(BATCH, TOKENS, HEADS);
    const shape values = SHAPE(BATCH, TOKENS, HEADS, columns);
    const shape fine = is_delta ? SHAPE(BATCH, TOKENS, HEADS, rows) : values;
    const tw_tensor q = random_tensor(f, dtype, keys, PADDED),
                    k = random_tensor(f, dtype, keys, DENSE);
    const tw_tensor v = random_tensor(f, dtype, values, PADDED);
    const tw_tensor steps =
        mapped(random_tensor(f, TW_F32, is_fine ? fine : heads, DENSE), 2, is_delta ? -0.1 : 0.1);
    const tw_tensor beta = mapped(random_tensor(f, dtype, heads, SPREAD), 2, 0.25);
    const tw_tensor rates = mapped(
        random_tensor(f, TW_F32, is_fine ? SHAPE(HEADS, rows, columns) : SHAPE(HEADS), TRANSPOSED),
        2, -1);
    const tw_tensor first = random_tensor(f, TW_F32, SHAPE(BATCH, HEADS, rows, columns), DENSE);
    tw_tensor out = blank_tensor(f, is_delta ? dtype : TW_F32, values, DENSE);
    tw_tensor state = cast(f, first, TW_F32);
    tw_scan_args args = {&q, &k, &v, &out, {.pool = &state}, .dt = &steps, .rates = &rates};
    if (is_delta)
        args = (tw_scan_args){&q,
                              &k,
                              &v,
                              &out,
                              {.pool = &state},
                              .g = &steps,
                              .beta = &beta,
                              .normalises = true,
                              .eps = 0.01F};
    for (trial t = TRIAL(f, &out, &state); next_trial(&t);) {
        tw_copy(&f->machine, &state, &first);
        t.machine.scratch = allocate(f, tw_scan_scratch(&t.machine, &args), 64);
        tw_scan(&t.machine, &args);
    }
    for (int64_t i = 0; i < 8; i++)
        check_column(f, &args, &first, i % BATCH, i / BATCH,
                     i < 2 ? columns - 1 : random_below(f, columns));
    check_token_by_token(f, args, &first);
    release(f);
}

static void the_scans_take_any_state(void **state) {
    for (int kind = 0; kind < 4; kind++) {
        check_scan(*state, kind & 1, kind & 2, 1, 1);
        check_scan(*state, kind & 1, kind & 2, 35, 32);
        check_scan(*state, kind & 1, kind & 2, 9, 161);
    }
}

static void sequences_need_rising_ends_and_their_own_slots(void **state) {
    static const struct {
        int64_t ends[2], slots[2];
        bool is_valid;
    } CASES[] = {{{2, 5}, {2, 0}, true},   {{5, 5}, {0, 1}, true},  {{6, 5}, {0, 1}, false},
                 {{2, 4}, {0, 1}, false},  {{2, 5}, {1, 1}, false}, {{2, 5}, {0, 3}, false},
                 {{-1, 5}, {0, 1}, false}, {{2, 5}, {-1, 0}, false}};
    const tw_tensor pool = blank_tensor(*state, TW_F32, SHAPE(3, 1, 1), DENSE);
    for (size_t i = 0; i < COUNT(CASES); i++) {
        const tw_tensor ends = tw_tensor_dense((void *)CASES[i].ends, TW_I64, 1, (int64_t[]){2});
        const tw_tensor slots = tw_tensor_dense((void *)CASES[i].slots, TW_I64, 1, (int64_t[]){2});
        assert_int_equal(tw_states_are_valid(&(tw_states){&pool, &ends, &slots}, 5),
                         CASES[i].is_valid);
    }
    release(*state);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_convolution_takes_any_channels_and_taps),
        cmocka_unit_test(the_scans_take_any_state),
        cmocka_unit_test(sequences_need_rising_ends_and_their_own_slots),
    };
    return run_on_every_set(tests, COUNT(tests));
}
