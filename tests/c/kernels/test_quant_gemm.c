/* The quantised GEMMs and their packing, against sums in double precision. */
#include <float.h>

#include "codes.h"
#include "kernels/isa/set_quantised.h"

typedef enum kind {
    FLOAT,
    INT8,
    INT4,
    E4M3,
    E5M2,
    MXFP4,
    LEVELS,
    INT5,
    INT6,
    NORMAL4,
    IQ4_NL,
    FP4
} kind;
typedef enum offsets { NONE, WHOLE, FRACTIONAL } offsets;

/* A group of 0 is the whole row. */
typedef struct form {
    kind kind;
    int64_t group;
    offsets offsets;
} form;

typedef struct pairing {
    form x, weight;
} pairing;

#define FORM(kind, group) {kind, group, NONE}

static const pairing PLAIN[] = {
    {FORM(INT8, 0), FORM(INT8, 0)},       {FORM(INT8, 0), FORM(INT4, 0)},
    {FORM(MXFP4, 32), FORM(MXFP4, 32)},   {FORM(FLOAT, 0), FORM(INT8, 0)},
    {FORM(FLOAT, 0), FORM(INT4, 0)},      {FORM(FLOAT, 0), FORM(MXFP4, 32)},
    {FORM(E4M3, 0), FORM(E4M3, 0)},       {FORM(E5M2, 0), FORM(E5M2, 0)},
    {{INT8, 0, WHOLE}, {INT8, 0, WHOLE}}, {FORM(FLOAT, 0), FORM(LEVELS, 0)},
    {FORM(INT8, 0), FORM(INT5, 0)},       {FORM(INT8, 0), FORM(INT6, 0)},
    {FORM(INT8, 0), FORM(NORMAL4, 0)},    {FORM(INT8, 0), FORM(IQ4_NL, 0)},
    {FORM(FLOAT, 0), FORM(INT5, 0)},
};

/* For a K that is a multiple of GROUPED_DEPTH. */
enum { GROUPED_DEPTH = 96 };
static const pairing GROUPED[] = {
    {FORM(INT8, 32), FORM(INT8, 0)},
    {FORM(INT8, 0), FORM(INT4, 32)},
    {FORM(INT8, 32), FORM(INT4, 32)},
    {FORM(INT8, 48), FORM(INT4, 8)},
    {FORM(INT8, 4), FORM(INT8, 24)},
    {FORM(INT8, 32), FORM(INT8, 48)},
    {FORM(INT8, 3), FORM(INT4, 2)},
    {FORM(INT8, 0), FORM(INT4, 12)},
    {{INT8, 0, WHOLE}, FORM(INT4, 32)},
    {FORM(INT8, 16), {INT4, 32, WHOLE}},
    {{INT8, 48, FRACTIONAL}, {INT8, 16, FRACTIONAL}},
    {{INT8, 6, WHOLE}, {INT8, 1, FRACTIONAL}},
    {FORM(INT8, 48), FORM(INT4, 32)},
    {{INT8, 12, WHOLE}, {INT4, 12, WHOLE}},
    {FORM(INT8, 6), FORM(INT8, 0)},
    {FORM(MXFP4, 76), FORM(MXFP4, 76)},
    {FORM(MXFP4, 64), FORM(MXFP4, 32)},
    {FORM(MXFP4, 40), FORM(MXFP4, 40)},
    {FORM(MXFP4, 10), FORM(MXFP4, 14)},
    {FORM(FLOAT, 0), FORM(INT4, 32)},
    {FORM(FLOAT, 0), {INT4, 24, WHOLE}},
    {FORM(FLOAT, 0), {INT4, 3, WHOLE}},
    {FORM(FLOAT, 0), {INT8, 12, FRACTIONAL}},
    {FORM(FLOAT, 0), FORM(MXFP4, 10)},
    {FORM(FLOAT, 0), FORM(E4M3, 6)},
    {FORM(E5M2, 3), FORM(E4M3, 32)},
    {FORM(FLOAT, 0), {LEVELS, 24, FRACTIONAL}},
    {FORM(INT8, 32), FORM(LEVELS, 48)},
    {FORM(INT8, 32), {INT5, 32, FRACTIONAL}},
    {FORM(INT8, 32), FORM(INT6, 16)},
    {FORM(INT8, 6), FORM(INT5, 12)},
    {{INT8, 0, WHOLE}, FORM(NORMAL4, 48)},
    {FORM(INT8, 12), FORM(IQ4_NL, 32)},
    {FORM(INT8, 32), FORM(FP4, 16)},
    {FORM(FLOAT, 0), {INT6, 12, WHOLE}},
};

typedef struct operand {
    form form; /* its group is not 0 */
    int64_t rows, depth;
    tw_tensor values, scale, offset;
} operand;

static const tw_weight_format *const FORMATS[] = {
    NULL,    FORMAT(INT8), FORMAT(INT4), FORMAT(FP8),     FORMAT(FP8),    FORMAT(MXFP4),
    &UNEVEN, FORMAT(INT5), FORMAT(INT6), FORMAT(NORMAL4), FORMAT(IQ4_NL), FORMAT(FP4)};

static int bits_of(kind of) {
    return FORMATS[of] ? FORMATS[of]->bits : 8;
}

static operand random_operand(fixture *f, form how, int64_t rows, int64_t depth, layout order) {
    if (how.group == 0) how.group = depth > 0 ? depth : 1;
    operand o = {.form = how, .rows = rows, .depth = depth};
    tw_dtype any_float = FLOATS[random_below(f, 3)];
    const tw_dtype dtype = how.kind == FLOAT  ? any_float
                           : how.kind == E5M2 ? TW_F8E5M2
                                              : FORMATS[how.kind]->dtype;
    o.values = random_tensor(f, dtype, SHAPE(rows, depth * bits_of(how.kind) / 8), order);
    for (int64_t i = 0; (how.kind == E4M3 || how.kind == E5M2) && i < rows * depth; i++) {
        if (!isfinite(fp8_value(o.values.dtype, *byte_at(&o.values, i))))
            *byte_at(&o.values, i) = 1;
    }
    shape groups = SHAPE(rows, (depth + how.group - 1) / how.group);
    o.scale = random_tensor(f, how.kind == MXFP4 ? TW_U8 : any_float, groups,
                            (layout)random_below(f, LAYOUT_COUNT));
    o.offset = blank_tensor(f, how.offsets == WHOLE ? TW_I32 : any_float, groups,
                            (layout)random_below(f, LAYOUT_COUNT));
    for (int64_t i = 0; i < tw_tensor_elements(&o.scale); i++) {
        if (how.kind == MXFP4) tw_tensor_set(&o.scale, i, (double)(120 + random_below(f, 10)));
        tw_tensor_set(&o.offset, i,
                      (double)(random_below(f, 513) - 256) / (how.offsets == WHOLE ? 1 : 4));
    }
    return o;
}

static operand rows_of(operand o, int64_t begin, int64_t count) {
    o.rows = count;
    o.values = slice(o.values, 0, begin, count);
    o.scale = slice(o.scale, 0, begin, count);
    o.offset = slice(o.offset, 0, begin, count);
    return o;
}

static tw_gemm_operand quant_of(const operand *o) {
    return (tw_gemm_operand){.format = FORMATS[o->form.kind],
                             .group_size = o->form.group,
                             .values = &o->values,
                             .scale = o->form.kind == FLOAT ? NULL : &o->scale,
                             .offset = o->form.offsets == NONE ? NULL : &o->offset};
}

static double code_value(const operand *o, int64_t position) {
    switch (o->form.kind) {
    case INT4: return int4_value(&o->values, position);
    case MXFP4: return e2m1_value(e2m1_code(&o->values, position));
    case LEVELS:
    case NORMAL4:
    case IQ4_NL:
    case FP4: return FORMATS[o->form.kind]->levels[e2m1_code(&o->values, position)];
    case INT5:
    case INT6: return stream_value(&o->values, bits_of(o->form.kind), position);
    case E4M3:
    case E5M2: return fp8_value(o->values.dtype, *byte_at(&o->values, position));
    default: return tw_tensor_get(&o->values, position);
    }
}

static double *dequantise(fixture *f, const operand *o) {
    double *values = allocate(f, (size_t)(o->rows * o->depth) * sizeof *values, 16);
    double scale = 1, offset = 0;
    for (int64_t i = 0, group = 0; i < o->rows * o->depth; i++) {
        if (o->form.kind != FLOAT && i % o->depth % o->form.group == 0) {
            if (o->form.offsets != NONE) offset = tw_tensor_get(&o->offset, group);
            scale = scale_value(&o->scale, group++);
        }
        values[i] = (code_value(o, i) - offset) * scale;
    }
    return values;
}

static void run_linear(fixture *f, tw_machine machine, const operand *x, const operand *weight,
                       const tw_tensor *bias, const tw_tensor *out) {
    tw_gemm_args args = {.x = quant_of(x), .weight = quant_of(weight), .bias = bias, .out = out};
    void *packed = allocate(f, tw_quant_packed_size(&machine, &args.x, &args.weight), 64);
    tw_pack_quant(&machine, packed, &args.x, &args.weight);

    operand gone = *weight;
    gone.values.data = gone.scale.data = gone.offset.data = NULL;
    args.weight = quant_of(&gone);
    args.packed = packed;
    machine.scratch = allocate(f, tw_gemm_scratch(&machine, &args), 64);
    tw_gemm(&machine, &args);
}

static tw_tensor linear(fixture *f, const operand *x, const operand *weight) {
    tw_tensor out = blank_tensor(f, TW_F32, SHAPE(x->rows, weight->rows), DENSE);
    run_linear(f, f->machine, x, weight, NULL, &out);
    return out;
}

/* `tolerance` is relative to the sum of the products' magnitudes. */
static void check_sums(fixture *f, const tw_tensor *out, const operand *x, const operand *weight,
                       const tw_tensor *bias, double tolerance) {
    const double *left = dequantise(f, x), *right = dequantise(f, weight);
    int64_t n = weight->rows, depth = x->depth;
    for (int64_t i = 0; i < x->rows * n; i++) {
        double sum = bias ? tw_tensor_get(bias, i % n) : 0, magnitude = fabs(sum);
        const double *row = left + i / n * depth, *column = right + i % n * depth;
        for (int64_t k = 0; k < depth; k++) {
            sum += row[k] * column[k];
            magnitude += fabs(row[k] * column[k]);
        }
        assert_rounded(tw_tensor_get(out, i), sum, tolerance * magnitude, out->dtype);
    }
}

/* Each side's dequantisation rounds once, and the roundings of a sum grow as a random walk. */
static double tolerance_for(int64_t depth) {
    return (2 + sqrt((double)depth) / 2) * FLT_EPSILON;
}

static void check_linear(fixture *f, pairing pair, int64_t m, int64_t n, int64_t k, layout order) {
    while (k * bits_of(pair.weight.kind) % 8 != 0)
        k++;
    operand x = random_operand(f, pair.x, m, k, PADDED);
    operand weight = random_operand(f, pair.weight, n, k, order);
    tw_tensor biases = random_tensor(f, FLOATS[random_below(f, 3)], SHAPE(n), DENSE);
    const tw_tensor *bias = random_below(f, 2) ? &biases : NULL;
    tw_dtype dtype = random_below(f, 2) ? TW_F32 : FLOATS[random_below(f, 2)];
    tw_tensor out = blank_tensor(f, dtype, SHAPE(m, n), DENSE);
    run_linear(f, f->machine, &x, &weight, bias, &out);
    check_sums(f, &out, &x, &weight, bias, tolerance_for(k));
    release(f);
}

static void linears_take_sizes_around_each_tile(void **state) {
    static const int64_t ROWS[] = {0, 1, 2, 3, 4, 5, 6, 7, 12, 13, 30, 31, 43};
    static const int64_t COLUMNS[] = {0, 1, 7, 15, 16, 17, 32, 33, 49, 63, 64, 65, 130};
    static const int64_t DEPTHS[] = {0, 1, 2, 3, 4, 5, 8, 9, 31, 32, 33, 64, 130};
    for (size_t p = 0; p < COUNT(PLAIN); p++) {
        for (size_t i = 0; i < COUNT(ROWS); i++) {
            check_linear(*state, PLAIN[p], ROWS[i], 70, 16, DENSE);
            check_linear(*state, PLAIN[p], 2, COLUMNS[i], 24, (layout)(i % LAYOUT_COUNT));
            check_linear(*state, PLAIN[p], 1, 20, DEPTHS[i], TRANSPOSED);
            check_linear(*state, PLAIN[p], 31, 3, DEPTHS[i], DENSE);
        }
        check_linear(*state, PLAIN[p], 580, 3, 3, DENSE);       /* blocks of rows */
        check_linear(*state, PLAIN[p], 43, 2, 601, DENSE);      /* slices of K */
        check_linear(*state, PLAIN[p], 1, 270, 70, TRANSPOSED); /* blocks of panels */
    }
}

static void linears_take_any_groups_and_offsets(void **state) {
    static const int64_t SIZES[][3] = {{1, 70, 2}, {3, 17, 1}, {7, 83, 1}, {43, 5, 2}};
    for (size_t p = 0; p < COUNT(GROUPED); p++) {
        for (size_t s = 0; s < COUNT(SIZES); s++)
            check_linear(*state, GROUPED[p], SIZES[s][0], SIZES[s][1], SIZES[s][2] * GROUPED_DEPTH,
                         (layout)((p + s) % LAYOUT_COUNT));
    }
}

/* These have passes of their own: by single panels for few rows, and by strips for many. */
static void bytes_in_groups_take_any_number_of_panels(void **state) {
    static const pairing PAIRS[] = {{FORM(INT8, 64), FORM(INT8, 64)},
                                    {FORM(INT8, 32), FORM(INT8, 96)},
                                    {FORM(INT8, 96), FORM(INT8, 16)}};
    static const int64_t ROWS[] = {1, 2, 9, 11, 17};
    for (size_t i = 0; i < COUNT(PAIRS) * COUNT(ROWS); i++)
        for (int64_t columns = 5; columns < 150; columns += 48)
            check_linear(*state, PAIRS[i / COUNT(ROWS)], ROWS[i % COUNT(ROWS)], columns, 192,
                         DENSE);
}

static pairing any_pairing(size_t index) {
    return index < COUNT(PLAIN) ? PLAIN[index] : GROUPED[index - COUNT(PLAIN)];
}

static void bits_depend_on_no_other_row_or_column(void **state) {
    fixture *f = *state;
    for (size_t p = 0; p < COUNT(PLAIN) + COUNT(GROUPED); p++) {
        operand x = random_operand(f, any_pairing(p).x, 44, GROUPED_DEPTH, DENSE);
        operand weight = random_operand(f, any_pairing(p).weight, 21, GROUPED_DEPTH, DENSE);
        tw_tensor whole = linear(f, &x, &weight);
        for (int64_t rows = 1; rows <= 7; rows += 3) {
            operand some_x = rows_of(x, 2, rows), some_weight = rows_of(weight, 3, 17);
            tw_tensor part = linear(f, &some_x, &some_weight);
            tw_tensor expected = slice(slice(whole, 0, 2, rows), 1, 3, 17);
            assert_same_bits(&part, &expected);
        }
        release(f);
    }
}

static void check_against_single_rows(fixture *f, const operand *x, const operand *weight,
                                      tw_dtype dtype, bool has_bias) {
    const tw_tensor biases = random_tensor(f, dtype, SHAPE(weight->rows), DENSE);
    const tw_tensor *bias = has_bias ? &biases : NULL;
    const tw_tensor all = blank_tensor(f, dtype, SHAPE(x->rows, weight->rows), DENSE);
    const tw_tensor alone = blank_tensor(f, dtype, SHAPE(1, weight->rows), DENSE);
    run_linear(f, f->machine, x, weight, bias, &all);
    for (int64_t row = x->rows - 1; row >= 0; row -= 7) {
        const operand one = rows_of(*x, row, 1);
        const tw_tensor among = slice(all, 0, row, 1);
        run_linear(f, f->machine, &one, weight, bias, &alone);
        assert_same_bits(&alone, &among);
    }
    release(f);
}

/* Many rows may go as strips, which store their own results. Some numbers of rows cannot. */
static void strips_give_the_bits_of_single_rows(void **state) {
    static const pairing PAIRS[] = {{FORM(INT8, 0), FORM(INT8, 0)},
                                    {FORM(INT8, 32), FORM(INT8, 0)},
                                    {FORM(INT8, 16), FORM(INT8, 48)},
                                    {FORM(INT8, 48), FORM(IQ4_NL, 48)}};
    fixture *f = *state;
    for (int64_t rows = 13; rows <= 48; rows++) {
        const pairing pair = PAIRS[rows % COUNT(PAIRS)];
        const tw_dtype dtype = FLOATS[rows % COUNT(FLOATS)];
        const int64_t columns = 64 + 16 * random_below(f, 4) + (rows % 5 == 0);
        const operand x = random_operand(f, pair.x, rows, GROUPED_DEPTH, DENSE);
        const operand weight = random_operand(f, pair.weight, columns, GROUPED_DEPTH, DENSE);
        check_against_single_rows(f, &x, &weight, dtype, rows / 12 % 2);
    }
}

/* Few rows may go through a GEMV, which has a loop for each packing and each number of rows. */
static void few_rows_give_the_bits_of_many(void **state) {
    static const pairing PAIRS[] = {
        {FORM(INT8, 0), FORM(INT8, 0)},           {FORM(INT8, 32), FORM(INT8, 0)},
        {FORM(INT8, 16), FORM(INT8, 80)},         {FORM(INT8, 64), FORM(INT4, 32)},
        {FORM(INT8, 96), FORM(IQ4_NL, 96)},       {FORM(INT8, 32), FORM(INT5, 64)},
        {FORM(INT8, 64), FORM(INT6, 64)},         {FORM(INT8, 32), FORM(INT6, 16)},
        {FORM(INT8, 64), {INT4, 32, FRACTIONAL}}, {FORM(INT8, 32), {INT5, 96, WHOLE}},
        {FORM(INT8, 0), {INT8, 0, FRACTIONAL}},   {FORM(INT8, 32), {NORMAL4, 32, WHOLE}}};
    enum { MANY = 18, DEPTH = 192 };
    fixture *f = *state;
    for (size_t i = 0; i < 2 * COUNT(PAIRS); i++) {
        const tw_dtype dtype = FLOATS[i % COUNT(FLOATS)];
        const int64_t columns = 33 + random_below(f, 100);
        const operand x = random_operand(f, PAIRS[i / 2].x, MANY, DEPTH, DENSE);
        const operand weight = random_operand(f, PAIRS[i / 2].weight, columns, DEPTH, DENSE);
        const tw_tensor biases = random_tensor(f, dtype, SHAPE(columns), DENSE);
        const tw_tensor *bias = i % 2 ? &biases : NULL;
        const tw_tensor all = blank_tensor(f, dtype, SHAPE(MANY, columns), DENSE);
        run_linear(f, f->machine, &x, &weight, bias, &all);
        for (int64_t rows = 1; rows <= TW_GEMV_ROWS; rows++) {
            const operand few = rows_of(x, 1, rows);
            const tw_tensor out = blank_tensor(f, dtype, SHAPE(rows, columns), DENSE);
            const tw_tensor expected = slice(all, 0, 1, rows);
            run_linear(f, f->machine, &few, &weight, bias, &out);
            assert_same_bits(&out, &expected);
        }
        release(f);
    }
}

static void shrink_codes(operand *o, int divisor) {
    for (int64_t i = 0; i < tw_tensor_elements(&o->values); i++)
        tw_tensor_set(&o->values, i, trunc(tw_tensor_get(&o->values, i) / divisor));
}

/* Small codes have headroom. */
static void strips_in_spans_give_the_bits_of_single_rows(void **state) {
    static const pairing PAIRS[] = {{FORM(INT8, 64), FORM(INT8, 64)},
                                    {FORM(INT8, 64), FORM(INT8, 192)}};
    enum { DEPTH = 384 };
    fixture *f = *state;
    for (int64_t rows = 13; rows <= 48; rows++) {
        const pairing pair = PAIRS[rows % COUNT(PAIRS)];
        operand x = random_operand(f, pair.x, rows, DEPTH, DENSE);
        operand weight = random_operand(f, pair.weight, 64 + 16 * random_below(f, 3), DEPTH, DENSE);
        shrink_codes(&x, 3);
        shrink_codes(&weight, 2);
        check_against_single_rows(f, &x, &weight, FLOATS[rows % COUNT(FLOATS)], rows / 3 % 2);
    }
}

static void bits_depend_on_no_thread_count(void **state) {
    static const pairing PAIRS[] = {{{INT8, 32, WHOLE}, {INT4, 32, WHOLE}},
                                    {FORM(INT8, 32), FORM(INT8, 0)},
                                    {FORM(INT8, 32), FORM(INT8, 48)},
                                    {FORM(FLOAT, 0), FORM(INT4, 32)}};
    static const int64_t SIZES[][3] = {{1, 200, 192}, {9, 345, 96}, {37, 75, 96}, {401, 70, 96}};
    fixture *f = *state;
    for (size_t i = 0; i < COUNT(PAIRS) * COUNT(SIZES); i++) {
        const int64_t *size = SIZES[i % COUNT(SIZES)];
        operand x = random_operand(f, PAIRS[i / COUNT(SIZES)].x, size[0], size[2], DENSE);
        operand weight = random_operand(f, PAIRS[i / COUNT(SIZES)].weight, size[1], size[2], DENSE);
        tw_tensor out = blank_tensor(f, TW_F32, SHAPE(size[0], size[1]), DENSE);
        for (trial t = TRIAL(f, &out); next_trial(&t);)
            run_linear(f, t.machine, &x, &weight, NULL, &out);
        release(f);
    }
}

static void set_scales(fixture *f, operand *o, double scale) {
    o->scale = filled_tensor(f, o->scale.dtype, shape_of(&o->scale), scale);
}

/* Row 0 is the least code under the greatest offset, and row 1 the opposite. The rest stay random.
 */
static operand extreme_operand(fixture *f, form how, int64_t rows, int64_t depth) {
    operand o = random_operand(f, how, rows, depth, DENSE);
    size_t bytes = (size_t)o.values.shape[1];
    memset(o.values.data, how.kind == INT8 ? 0x80 : 0x00, bytes);
    memset((char *)o.values.data + bytes, how.kind == INT8 ? 0x7f : 0xff, bytes);
    set_scales(f, &o, 1);
    o.offset = filled_tensor(f, TW_I16, shape_of(&o.scale), 255);
    tw_tensor_set(&o.offset, 0, 256);
    tw_tensor_set(&o.offset, 1, -256);
    return o;
}

/* The depths straddle the limits of fp32 and of 32-bit integers. */
static void integer_sums_are_exact(void **state) {
    static const struct {
        int64_t depth;
        kind weight;
        offsets x_offsets, weight_offsets;
    } CASES[] = {
        {64, INT8, NONE, NONE},    {64, INT4, NONE, NONE},       {1030, INT4, NONE, NONE},
        {341, INT8, WHOLE, WHOLE}, {343, INT8, WHOLE, WHOLE},    {1500, INT4, WHOLE, NONE},
        {1501, INT8, NONE, WHOLE}, {131071, INT8, WHOLE, WHOLE}, {131072, INT8, NONE, NONE},
        {200, INT5, NONE, NONE},   {200, INT6, NONE, WHOLE},     {200, NORMAL4, NONE, NONE},
        {200, IQ4_NL, NONE, NONE}, {200, FP4, NONE, NONE}};
    fixture *f = *state;
    for (size_t i = 0; i < 2 * COUNT(CASES); i++) {
        const size_t c = i / 2;
        const int64_t depth = CASES[c].depth, rows = i % 2 ? 11 : 3; /* several tiles, or one */
        operand x = extreme_operand(f, (form){INT8, 0, CASES[c].x_offsets}, rows, depth);
        operand weight =
            extreme_operand(f, (form){CASES[c].weight, 0, CASES[c].weight_offsets}, 3, depth);
        if (depth > 100000) {
            x = rows_of(x, 0, i % 2 ? 7 : 1);
            weight = rows_of(weight, 0, 1);
        }
        tw_tensor out = linear(f, &x, &weight);
        check_sums(f, &out, &x, &weight, NULL, 0);
        release(f);
    }
}

/* Each lane of each span gets these eight codes, with a sign that all of a row's share. */
static void fill_lanes(operand *o, int64_t row, const int *lane, int sign) {
    for (int64_t k = 0; k < o->depth; k++) {
        const int code = sign * lane[k % 16 / 4 * 2 + k % 2];
        tw_tensor_set(&o->values, row * o->depth + k, code);
    }
}

/* The first of each side has the greatest norm that headroom allows, all in line with the other.
 * The second has the greatest pair. The rest exceed a bound, and their sums exceed 16 bits. */
static const int X_LANES[][8] = {{58, 58, 58, 58, 58, 58, 58, 57},
                                 {64, 64},
                                 {0, 0, 65, 64},
                                 {0, 0, 0, 0, -128, -128},
                                 {59, 59, 59, 59, 59, 59, 59, 59},
                                 {127, -127, 127, -127, 127, -127, 127, -127}};
static const int WEIGHT_LANES[][8] = {{71, 71, 70, 70, 70, 70, 70, 70},
                                      {127, 127},
                                      {0, 0, 127, 127},
                                      {0, 0, 0, 0, 127, 127},
                                      {70, -70, 70, -70, 70, -70, 70, -70},
                                      {71, 71, 71, 71, 71, 71, 71, 71}};

static const pairing WITH_HEADROOM[] = {
    {FORM(INT8, 64), FORM(INT8, 64)},    {FORM(INT8, 48), FORM(INT8, 48)},
    {{INT8, 32, WHOLE}, FORM(INT8, 32)}, {FORM(INT8, 0), FORM(NORMAL4, 0)},
    {FORM(INT8, 96), FORM(INT5, 96)},    {FORM(INT8, 64), FORM(INT6, 64)},
    {{INT8, 32, WHOLE}, FORM(INT4, 32)}, {FORM(INT8, 16), FORM(FP4, 16)}};

static void check_headroom(fixture *f, pairing pair, int64_t rows, size_t last_x,
                           size_t weight_lanes) {
    enum { DEPTH = 192, COLUMNS = 67 };
    operand x = random_operand(f, pair.x, rows, DEPTH, DENSE);
    operand weight = extreme_operand(f, pair.weight, COLUMNS, DEPTH);
    for (int64_t row = 0; row < rows; row++)
        fill_lanes(&x, row, X_LANES[row == rows - 1 ? last_x : (size_t)row % 2],
                   row % 3 == 1 ? -1 : 1);
    for (int64_t row = 0; pair.weight.kind == INT8 && row < COLUMNS; row++)
        fill_lanes(&weight, row, WEIGHT_LANES[(size_t)row % weight_lanes], row % 7 < 4 ? 1 : -1);
    set_scales(f, &x, 1);
    x.offset = filled_tensor(f, TW_I32, shape_of(&x.scale), 3);
    tw_tensor out = linear(f, &x, &weight);
    check_sums(f, &out, &x, &weight, NULL, 0);
    release(f);
}

static void sums_are_exact_within_headroom_and_beyond(void **state) {
    for (size_t i = 0; i < COUNT(WITH_HEADROOM); i++) {
        for (int64_t rows = 1; rows <= 7; rows++)
            check_headroom(*state, WITH_HEADROOM[i], rows, 0, COUNT(WEIGHT_LANES) - 1);
        for (size_t last_x = 0; last_x < COUNT(X_LANES); last_x++)
            check_headroom(*state, WITH_HEADROOM[i], last_x % 2 ? 37 : 2, last_x,
                           COUNT(WEIGHT_LANES) - 1);
        check_headroom(*state, WITH_HEADROOM[i], 37, 0, COUNT(WEIGHT_LANES));
    }
    check_headroom(*state, WITH_HEADROOM[0], 580, 4, 1); /* only the second block lacks it */
}

static const tw_span_kernels *own_spans;
static int rows_summed;

static bool count_and_sum(uint32_t *sums, const int8_t *bytes, int64_t spans) {
    rows_summed++;
    return own_spans->sum(sums, bytes, spans);
}

/* How often the prologue reads one row of x that lacks headroom. */
static int prologues_for(fixture *f, pairing pair) {
    enum { DEPTH = 192, COLUMNS = 16 };
    own_spans = f->set->dots->spans;
    const tw_span_kernels spans = {own_spans->multiply, own_spans->strips, count_and_sum};
    tw_dot_kernels dots = *f->set->dots;
    tw_kernel_set set = *f->set;
    tw_machine machine = f->machine;
    dots.spans = &spans;
    set.dots = &dots;
    machine.set = &set;

    operand x = random_operand(f, pair.x, 1, DEPTH, DENSE);
    const operand weight = random_operand(f, pair.weight, COLUMNS, DEPTH, DENSE);
    const tw_tensor out = blank_tensor(f, TW_F32, SHAPE(1, COLUMNS), DENSE);
    fill_lanes(&x, 0, X_LANES[COUNT(X_LANES) - 1], 1);
    rows_summed = 0;
    run_linear(f, machine, &x, &weight, NULL, &out);
    release(f);
    return rows_summed;
}

static void headroom_is_tried_only_where_it_would_lengthen_runs(void **state) {
    fixture *f = *state;
    if (!tw_gains_by_headroom(f->set)) return;
    assert_int_equal(prologues_for(f, (pairing){FORM(INT8, 32), FORM(INT5, 32)}), 1);
    assert_int_equal(prologues_for(f, (pairing){FORM(INT8, 32), FORM(INT6, 16)}), 1);
    assert_int_equal(prologues_for(f, (pairing){FORM(INT8, 64), FORM(INT5, 64)}), 2);
}

/* Each row has one code, at some k, and zeros. */
static operand every_fp8_code(fixture *f, kind of, int64_t depth) {
    operand o = random_operand(f, (form)FORM(of, 4), 256, depth, DENSE);
    memset(o.values.data, 0, (size_t)(256 * depth));
    for (int64_t code = 0; code < 256; code++)
        *byte_at(&o.values, code * depth + code % depth) = (uint8_t)code;
    set_scales(f, &o, 1);
    return o;
}

static void every_fp8_code_is_decoded(void **state) {
    enum { DEPTH = 8 };
    fixture *f = *state;
    for (kind of = E4M3; of <= E5M2; of++) {
        for (int64_t rows = 1; rows <= 7; rows += 6) {
            operand codes = every_fp8_code(f, of, DEPTH);
            operand twos = random_operand(f, (form)FORM(of, 0), rows, DEPTH, DENSE);
            memset(twos.values.data, 0x40, (size_t)rows * DEPTH);
            set_scales(f, &twos, 1);
            tw_tensor as_weight = linear(f, &twos, &codes), as_x = linear(f, &codes, &twos);
            check_sums(f, &as_weight, &twos, &codes, NULL, 0);
            check_sums(f, &as_x, &codes, &twos, NULL, 0);
        }
    }
}

/* Rows take the scales in turn: first with codes of 0.5 and one of 0, and then with zeros. */
static operand extreme_mxfp4(fixture *f, int64_t rows) {
    static const double SCALES[] = {0, 127, 254, 255};
    operand o = random_operand(f, (form)FORM(MXFP4, 8), rows, 8, DENSE);
    o.scale = blank_tensor(f, TW_U8, SHAPE(rows, 1), DENSE);
    for (int64_t row = 0; row < rows; row++) {
        tw_tensor_set(&o.scale, row, SCALES[row % 4]);
        memset(byte_at(&o.values, row * 4), row / 4 % 2 ? 0x00 : 0x11, 4);
        *byte_at(&o.values, row * 4) &= 0x0f;
    }
    return o;
}

static void mxfp4_takes_extreme_scales(void **state) {
    fixture *f = *state;
    operand weight = extreme_mxfp4(f, 8);
    for (int64_t rows = 4; rows <= 44; rows += 20) {
        operand x = extreme_mxfp4(f, rows);
        operand floats = random_operand(f, (form)FORM(FLOAT, 0), rows, 8, DENSE);
        floats.values = filled_tensor(f, TW_F32, SHAPE(rows, 8), 0.25);
        tw_tensor out = linear(f, &x, &weight), of_floats = linear(f, &floats, &weight);
        check_sums(f, &out, &x, &weight, NULL, 0);
        check_sums(f, &of_floats, &floats, &weight, NULL, 0);
    }
}

static void poison(fixture *f, operand *o, int64_t row) {
    tw_tensor *target = o->form.kind == FLOAT ? &o->values : &o->scale;
    *target = cast(f, *target, target->dtype);
    tw_tensor_set(target, row * target->shape[1], o->form.kind == MXFP4 ? 255 : NAN);
}

static void nan_stays_in_its_row_and_column(void **state) {
    fixture *f = *state;
    for (size_t p = 0; p < COUNT(PLAIN) + COUNT(GROUPED); p++) {
        operand x = random_operand(f, any_pairing(p).x, 3, GROUPED_DEPTH, DENSE);
        operand weight = random_operand(f, any_pairing(p).weight, 5, GROUPED_DEPTH, DENSE);
        poison(f, &x, 1);
        poison(f, &weight, 4);
        tw_tensor out = linear(f, &x, &weight);
        for (int64_t i = 0; i < 15; i++)
            assert_int_equal(isnan(tw_tensor_get(&out, i)) != 0, i / 5 == 1 || i % 5 == 4);
        release(f);
    }
}

static void x_may_have_leading_axes(void **state) {
    fixture *f = *state;
    operand x = random_operand(f, (form){INT8, 32, WHOLE}, 3, 64, PADDED), batch = x;
    operand weight = random_operand(f, (form)FORM(INT4, 32), 5, 64, DENSE);
    batch.values = broadcast(x.values, SHAPE(2, 3, 64));
    batch.scale = broadcast(x.scale, SHAPE(2, 3, 2));
    batch.offset = broadcast(x.offset, SHAPE(2, 3, 2));
    tw_tensor out = blank_tensor(f, TW_F32, SHAPE(2, 3, 5), DENSE);
    run_linear(f, f->machine, &batch, &weight, NULL, &out);
    tw_tensor expected = broadcast(linear(f, &x, &weight), SHAPE(2, 3, 5));
    assert_same_bits(&out, &expected);
}

static void packed_weights_stay_quantised(void **state) {
    fixture *f = *state;
    for (size_t p = 0; p < COUNT(PLAIN) + COUNT(GROUPED); p++) {
        operand x = random_operand(f, any_pairing(p).x, 1, GROUPED_DEPTH, DENSE);
        operand weight = random_operand(f, any_pairing(p).weight, 64, GROUPED_DEPTH, DENSE);
        tw_gemm_operand left = quant_of(&x), right = quant_of(&weight);
        size_t per_group = tw_dtype_size(weight.scale.dtype) +
                           (right.offset ? tw_dtype_size(weight.offset.dtype) : 0);
        const size_t headroom_line = right.format == FORMAT(INT8) ? 64 : 0;
        assert_true(tw_quant_packed_size(&f->machine, &left, &right) - headroom_line <=
                    (size_t)tw_tensor_elements(&weight.values) +
                        (size_t)tw_tensor_elements(&weight.scale) * per_group);
        release(f);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(linears_take_sizes_around_each_tile),
        cmocka_unit_test(linears_take_any_groups_and_offsets),
        cmocka_unit_test(bytes_in_groups_take_any_number_of_panels),
        cmocka_unit_test(bits_depend_on_no_other_row_or_column),
        cmocka_unit_test(strips_give_the_bits_of_single_rows),
        cmocka_unit_test(few_rows_give_the_bits_of_many),
        cmocka_unit_test(strips_in_spans_give_the_bits_of_single_rows),
        cmocka_unit_test(bits_depend_on_no_thread_count),
        cmocka_unit_test(integer_sums_are_exact),
        cmocka_unit_test(sums_are_exact_within_headroom_and_beyond),
        cmocka_unit_test(headroom_is_tried_only_where_it_would_lengthen_runs),
        cmocka_unit_test(every_fp8_code_is_decoded),
        cmocka_unit_test(mxfp4_takes_extreme_scales),
        cmocka_unit_test(nan_stays_in_its_row_and_column),
        cmocka_unit_test(x_may_have_leading_axes),
        cmocka_unit_test(packed_weights_stay_quantised),
    };
    return run_on_every_variant(tests, COUNT(tests));
}
