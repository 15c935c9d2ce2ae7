/* The float operators that work on elements and on rows, in vectors.
 *
 * A span's last, partial vector goes through the same code as the others. Where dtypes may differ,
 * they are tested at each load and store, which spares a loop for each combination. */
#include "kernels/isa/vector/functions.h"
#include "kernels/isa/vector/vector_pair.h"

TW_INLINE tw_span typed(tw_dtype dtype, tw_span span) {
    return (tw_span){span.data, dtype};
}

TW_INLINE void convert_spans(tw_span out, tw_span in, int64_t count) {
    for (int64_t i = 0; i < count; i += VEC_LANES)
        span_store(out, i, count, span_load(in, i, count));
}

static void convert(tw_span out, tw_span in, int64_t count) {
    if (out.dtype == TW_F32 && in.dtype == TW_BF16)
        convert_spans(typed(TW_F32, out), typed(TW_BF16, in), count);
    else
        convert_spans(out, in, count);
}

TW_INLINE vec minimum(vec a, vec b) {
    return vec_select(vec_is_nan(a), a, vec_min(a, b));
}

TW_INLINE vec maximum(vec a, vec b) {
    return vec_select(vec_is_nan(a), a, vec_max(a, b));
}

TW_INLINE vec truth(vec_mask mask) {
    return vec_select(mask, vec_splat(1), vec_zero());
}

/* expm1, the logarithms, sin, cos, tan, erfinv and pow are left to the reference. */
#define FLOAT_OPS(X)                                                                               \
    X(NEG, 1, -x[0])                                                                               \
    X(ABS, 1, vec_abs(x[0]))                                                                       \
    X(FLOOR, 1, vec_floor(x[0]))                                                                   \
    X(ROUND, 1, vec_round(x[0]))                                                                   \
    X(SQRT, 1, vec_sqrt(x[0]))                                                                     \
    X(RSQRT, 1, 1 / vec_sqrt(x[0]))                                                                \
    X(EXP, 1, vec_exp(x[0]))                                                                       \
    X(TANH, 1, vec_tanh(x[0]))                                                                     \
    X(ERF, 1, vec_erf(x[0]))                                                                       \
    X(SIGMOID, 1, vec_sigmoid(x[0]))                                                               \
    X(SILU, 1, vec_silu(x[0]))                                                                     \
    X(GELU, 1, vec_gelu(x[0]))                                                                     \
    X(GELU_TANH, 1, vec_gelu_tanh(x[0]))                                                           \
    X(MINIMUM, 2, minimum(x[0], x[1]))                                                             \
    X(MAXIMUM, 2, maximum(x[0], x[1]))                                                             \
    X(EQ, 2, truth(vec_equal(x[0], x[1])))                                                         \
    X(NE, 2, 1 - truth(vec_equal(x[0], x[1])))                                                     \
    X(LT, 2, truth(vec_less(x[0], x[1])))                                                          \
    X(LE, 2, truth(vec_less_equal(x[0], x[1])))                                                    \
    X(FMA, 3, vec_fma(x[0], x[1], x[2]))

/* The spans are copied, since for all the compiler knows a store could change them. */
#define DEFINE_MAP(id, arity, value)                                                               \
    static void map_##id(tw_span out, const tw_span *operands, int64_t count) {                    \
        tw_span spans[arity];                                                                      \
        UNROLLED for (int j = 0; j < (arity); j++) spans[j] = operands[j];                         \
        for (int64_t i = 0; i < count; i += VEC_LANES) {                                           \
            vec x[arity];                                                                          \
            UNROLLED for (int j = 0; j < (arity); j++) x[j] = span_load(spans[j], i, count);       \
            span_store(out, i, count, value);                                                      \
        }                                                                                          \
    }
FLOAT_OPS(DEFINE_MAP)

/* Arithmetic is so quick that testing dtypes would take longer. So there is a loop for each dtype,
 * with a second operand of that one too, or of f32 as a number is. */
#define ARITHMETIC_OPS(X) X(ADD, 2, a + b) X(SUB, 2, a - b) X(MUL, 2, a *b) X(DIV, 2, a / b)

#define DEFINE_ARITHMETIC(id, arity, value)                                                        \
    TW_INLINE void loop_##id(tw_span out, tw_span left, tw_span right, int64_t count) {            \
        for (int64_t i = 0; i < count; i += VEC_LANES) {                                           \
            vec a = span_load(left, i, count), b = span_load(right, i, count);                     \
            span_store(out, i, count, value);                                                      \
        }                                                                                          \
    }                                                                                              \
    TW_INLINE void typed_##id(tw_dtype dtype, tw_span out, tw_span left, tw_span right,            \
                              int64_t count) {                                                     \
        if (right.dtype == TW_F32)                                                                 \
            loop_##id(typed(dtype, out), typed(dtype, left), typed(TW_F32, right), count);         \
        else                                                                                       \
            loop_##id(typed(dtype, out), typed(dtype, left), typed(dtype, right), count);          \
    }                                                                                              \
    static void map_##id(tw_span out, const tw_span *operands, int64_t count) {                    \
        const tw_span left = operands[0], right = operands[1];                                     \
        if (left.dtype == out.dtype && (right.dtype == out.dtype || right.dtype == TW_F32)) {      \
            WITH_DTYPE(out.dtype, typed_##id, out, left, right, count);                            \
        } else {                                                                                   \
            loop_##id(out, left, right, count);                                                    \
        }                                                                                          \
    }
ARITHMETIC_OPS(DEFINE_ARITHMETIC)

/* Sums */

enum { SUM_VECTORS = TW_SUM_LANES / VEC_LANES, SUM_PAIRS = SUM_VECTORS / 2 };

TW_INLINE float fold_lanes(vec *lanes) {
    UNROLLED
    for (int level = 1; SUM_VECTORS >> level > 0; level++) {
        UNROLLED
        for (int j = 0; j < SUM_VECTORS >> level; j++)
            lanes[j] += lanes[j + (SUM_VECTORS >> level)];
    }
    return vec_fold_sum(lanes[0]);
}

TW_INLINE void lanes_of_pairs(tw_dtype dtype, vec *lanes, const vector_pair *sums) {
    UNROLLED
    for (int64_t j = 0; j < SUM_PAIRS; j++) {
        const vector_pair ordered = pair_in_order(dtype, sums[j]);
        lanes[2 * j] = ordered.first;
        lanes[2 * j + 1] = ordered.second;
    }
}

/* `value` in the lanes before `end`, and `filler` in the others. */
TW_INLINE vec up_to(int64_t end, vec value, vec filler) {
    return end < VEC_LANES ? vec_select(vec_mask_from_bits((1U << end) - 1), value, filler) : value;
}

typedef enum terms { VALUES, SQUARES, DEVIATIONS } terms;

TW_INLINE void sum_in_lanes(tw_dtype dtype, float *total, tw_span in, int64_t count, terms kind,
                            float centre) {
    vector_pair sums[SUM_PAIRS] = {0};
    int64_t first = 0;
    for (; first + TW_SUM_LANES <= count; first += TW_SUM_LANES) {
        UNROLLED
        for (int64_t j = 0; j < SUM_PAIRS; j++) {
            vector_pair value = pair_load(dtype, in.data, first + j * PAIR_LANES);
            if (kind == DEVIATIONS) value = pair_subtract(value, pair_splat(centre));
            sums[j] = pair_add(sums[j], kind == VALUES ? value : pair_multiply(value, value));
        }
    }
    vec lanes[SUM_VECTORS];
    lanes_of_pairs(dtype, lanes, sums);
    UNROLLED
    for (int64_t j = 0; j < SUM_VECTORS; j++) {
        const int64_t index = first + j * VEC_LANES;
        if (index >= count) break;
        vec value = span_load(typed(dtype, in), index, count);
        if (kind == DEVIATIONS) value = up_to(count - index, value - centre, vec_zero());
        if (kind != VALUES) value *= value;
        lanes[j] += value;
    }
    *total = fold_lanes(lanes);
}

static float sum(tw_span in, int64_t count) {
    float total;
    WITH_DTYPE(in.dtype, sum_in_lanes, &total, in, count, VALUES, 0);
    return total;
}

static float sum_squares(tw_span in, int64_t count) {
    float total;
    WITH_DTYPE(in.dtype, sum_in_lanes, &total, in, count, SQUARES, 0);
    return total;
}

static float sum_deviations(tw_span in, float centre, int64_t count) {
    float total;
    WITH_DTYPE(in.dtype, sum_in_lanes, &total, in, count, DEVIATIONS, centre);
    return total;
}

/* The first two are apart from the list, where no store can change them. */
typedef struct addends {
    const char *first, *second, *const *all;
    int count;
} addends;

static inline addends addends_of(const char *const *parts, int count) {
    return (addends){parts[0], count > 1 ? parts[1] : NULL, parts, count};
}

TW_INLINE vec load_as(tw_dtype dtype, const void *data, int64_t index, int64_t end) {
    return span_load((tw_span){(void *)data, dtype}, index, end);
}

TW_INLINE vec add_up(tw_dtype dtype, addends parts, int64_t index, int64_t end) {
    vec total = load_as(dtype, parts.first, index, end);
    if (parts.count > 1) total += load_as(dtype, parts.second, index, end);
    for (int part = 2; part < parts.count; part++)
        total += load_as(dtype, parts.all[part], index, end);
    return total;
}

TW_INLINE void sum_parts_as(tw_dtype dtype, tw_span out, addends parts, int64_t count) {
    int64_t i = 0;
    for (; parts.count == 2 && i + PAIR_LANES <= count; i += PAIR_LANES)
        pair_store(dtype, out.data, i,
                   pair_add(pair_load(dtype, parts.first, i), pair_load(dtype, parts.second, i)));
    for (; i < count; i += VEC_LANES)
        span_store(typed(dtype, out), i, count, add_up(dtype, parts, i, count));
}

static void sum_parts(tw_span out, const char *const *parts, int part_count, int64_t count) {
    const addends all = addends_of(parts, part_count);
    WITH_DTYPE(out.dtype, sum_parts_as, out, all, count);
}

/* Returns the squares of what it stores. */
TW_INLINE vec add_vector(tw_dtype dtype, tw_span out, addends parts, const void *residual,
                         int64_t index, int64_t end) {
    vec value = add_up(dtype, parts, index, end);
    if (parts.count > 1) value = vec_round_to(dtype, value);
    value += load_as(dtype, residual, index, end);
    span_store(typed(dtype, out), index, end, value);
    value = vec_round_to(dtype, value);
    return value * value;
}

TW_INLINE vector_pair add_pairs(tw_dtype dtype, tw_span out, addends parts, const void *residual,
                                int64_t index) {
    vector_pair value = pair_load(dtype, parts.first, index);
    if (parts.count > 1) {
        value = pair_add(value, pair_load(dtype, parts.second, index));
        for (int part = 2; part < parts.count; part++)
            value = pair_add(value, pair_load(dtype, parts.all[part], index));
        value = pair_round(dtype, value);
    }
    value = pair_add(value, pair_load(dtype, residual, index));
    pair_store(dtype, out.data, index, value);
    value = pair_round(dtype, value);
    return pair_multiply(value, value);
}

TW_INLINE void add_residual_as(tw_dtype dtype, float *squares, tw_span out, addends parts,
                               const void *residual, int64_t count) {
    vector_pair sums[SUM_PAIRS] = {0};
    int64_t first = 0;
    for (; first + TW_SUM_LANES <= count; first += TW_SUM_LANES) {
        UNROLLED
        for (int64_t j = 0; j < SUM_PAIRS; j++)
            sums[j] =
                pair_add(sums[j], add_pairs(dtype, out, parts, residual, first + j * PAIR_LANES));
    }
    vec lanes[SUM_VECTORS];
    lanes_of_pairs(dtype, lanes, sums);
    UNROLLED
    for (int64_t j = 0; j < SUM_VECTORS; j++)
        if (first + j * VEC_LANES < count)
            lanes[j] += add_vector(dtype, out, parts, residual, first + j * VEC_LANES, count);
    *squares = fold_lanes(lanes);
}

static float add_residual(tw_span out, const char *const *parts, int part_count,
                          const void *residual, int64_t count) {
    const addends all = addends_of(parts, part_count);
    float squares;
    WITH_DTYPE(out.dtype, add_residual_as, &squares, out, all, residual, count);
    return squares;
}

static float max(tw_span in, int64_t count) {
    vec greatest = vec_splat(-INFINITY);
    uint64_t nans = 0;
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        vec value = up_to(count - i, span_load(in, i, count), greatest);
        nans |= vec_mask_bits(vec_is_nan(value));
        greatest = vec_max(value, greatest);
    }
    return nans ? NAN : vec_spread_max(greatest)[0];
}

/* Fused operators. Where the operands have one dtype, there is a loop for each, which takes pairs
 * as far as they go. */

/* For the pair at `index`. */
TW_INLINE void prefetch_next(tw_dtype dtype, const tw_next_rows *next, int64_t index) {
    const int64_t size = tw_float_size(dtype);
    if (next->count == 0 || index * size % TW_CACHE_LINE != 0) return;
    for (int row = 0; row < next->count; row++) {
        UNROLLED
        for (int64_t offset = 0; offset < PAIR_LANES * size; offset += TW_CACHE_LINE)
            tw_prefetch(next->starts[row] + (uintptr_t)(index * size + offset));
    }
}

static void scale_spans(tw_span out, tw_span in, const tw_scaling *how, int64_t first,
                        int64_t count) {
    const tw_span weight = how->weight, bias = how->bias;
    const bool cast_first = how->cast_first;
    /* Adding -0 changes no value, not even the sign of a zero. */
    const float factor = how->factor, offset = how->weight_offset != 0 ? how->weight_offset : -0.0F;
    for (int64_t i = first; i < count; i += VEC_LANES) {
        vec value = span_load(in, i, count) * factor;
        if (weight.data) {
            if (cast_first) value = vec_round_to(out.dtype, value);
            value *= span_load(weight, i, count) + offset;
        }
        if (bias.data) value = vec_round_to(out.dtype, value) + span_load(bias, i, count);
        span_store(out, i, count, value);
    }
}

TW_INLINE void scale_pairs(tw_dtype dtype, void *out, const void *in, const tw_scaling *how,
                           int64_t count) {
    const vector_pair factor = pair_splat(how->factor), offset = pair_splat(how->weight_offset);
    const bool cast_first = how->cast_first, has_offset = how->weight_offset != 0;
    const void *weights = how->weight.data;
    for (int64_t i = 0; i < count; i += PAIR_LANES) {
        prefetch_next(dtype, &how->next, i);
        vector_pair value = pair_multiply(pair_load(dtype, in, i), factor);
        vector_pair weight = pair_load(dtype, weights, i);
        if (cast_first) value = pair_round(dtype, value);
        if (has_offset) weight = pair_add(weight, offset);
        pair_store(dtype, out, i, pair_multiply(value, weight));
    }
}

static void scale(tw_span out, tw_span in, const tw_scaling *how, int64_t count) {
    const bool alike = how->weight.data && !how->bias.data && in.dtype == out.dtype &&
                       how->weight.dtype == out.dtype;
    const int64_t whole = alike ? count - count % PAIR_LANES : 0;
    WITH_DTYPE(out.dtype, scale_pairs, out.data, in.data, how, whole);
    if (whole < count) scale_spans(out, in, how, whole, count);
}

TW_INLINE void standardise_as(tw_dtype dtype, tw_span out, tw_span in, const tw_standardising *how,
                              int64_t count) {
    const tw_span weight = how->weight, bias = how->bias;
    const float centre = how->centre, factor = how->factor;
    const bool alike = weight.data && bias.data && weight.dtype == dtype && bias.dtype == dtype;
    int64_t i = 0;
    for (; alike && i + PAIR_LANES <= count; i += PAIR_LANES) {
        prefetch_next(dtype, &how->next, i);
        vector_pair value = pair_subtract(pair_load(dtype, in.data, i), pair_splat(centre));
        value = pair_multiply(value, pair_splat(factor));
        value = pair_multiply(value, pair_load(dtype, weight.data, i));
        pair_store(dtype, out.data, i, pair_add(value, pair_load(dtype, bias.data, i)));
    }
    for (; i < count; i += VEC_LANES) {
        vec value = (span_load(typed(dtype, in), i, count) - centre) * factor;
        if (weight.data) value *= span_load(weight, i, count);
        if (bias.data) value += span_load(bias, i, count);
        span_store(typed(dtype, out), i, count, value);
    }
}

static void standardise(tw_span out, tw_span in, const tw_standardising *how, int64_t count) {
    WITH_DTYPE(out.dtype, standardise_as, out, in, how, count);
}

typedef struct rope_row {
    tw_span out, cos, sin;
} rope_row;

TW_INLINE void rotate(tw_dtype dtype, rope_row row, int64_t index, int64_t end, vec x, vec turned) {
    vec straight = vec_round_to(dtype, x * span_load(typed(dtype, row.cos), index, end));
    vec across = vec_round_to(dtype, turned * span_load(typed(dtype, row.sin), index, end));
    span_store(typed(dtype, row.out), index, end, straight + across);
}

TW_INLINE void rope_neighbours(tw_dtype dtype, rope_row row, tw_span x, int64_t count) {
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        vec value = span_load(typed(dtype, x), i, count), swapped = vec_swap(value, 1);
        rotate(dtype, row, i, count, value,
               vec_select(vec_mask_from_bits(0x5555), -swapped, swapped));
    }
}

TW_INLINE vector_pair rounded_product(tw_dtype dtype, vector_pair x, tw_span table, int64_t index) {
    return pair_round(dtype, pair_multiply(x, pair_load(dtype, table.data, index)));
}

TW_INLINE void rope_halves(tw_dtype dtype, rope_row row, tw_span x, int64_t half) {
    int64_t i = 0;
    for (; i + PAIR_LANES <= half; i += PAIR_LANES) {
        const vector_pair a = pair_load(dtype, x.data, i), b = pair_load(dtype, x.data, half + i);
        pair_store(dtype, row.out.data, i,
                   pair_subtract(rounded_product(dtype, a, row.cos, i),
                                 rounded_product(dtype, b, row.sin, i)));
        pair_store(dtype, row.out.data, half + i,
                   pair_add(rounded_product(dtype, b, row.cos, half + i),
                            rounded_product(dtype, a, row.sin, half + i)));
    }
    for (; i < half; i += VEC_LANES) {
        vec a = span_load(typed(dtype, x), i, half);
        vec b = span_load(typed(dtype, x), half + i, 2 * half);
        rotate(dtype, row, i, half, a, -b);
        rotate(dtype, row, half + i, 2 * half, b, a);
    }
}

TW_INLINE void rope_as(tw_dtype dtype, tw_rope_heads heads) {
    for (int64_t head = 0; head < heads.count; head++) {
        const rope_row row = {tw_span_at(typed(dtype, heads.out), head * heads.out_stride),
                              heads.cos, heads.sin};
        const tw_span x = tw_span_at(typed(dtype, heads.x), head * heads.x_stride);
        if (heads.interleaved)
            rope_neighbours(dtype, row, x, heads.width);
        else
            rope_halves(dtype, row, x, heads.width / 2);
    }
}

static void rope(const tw_rope_heads *heads) {
    WITH_DTYPE(heads->out.dtype, rope_as, *heads);
}

TW_INLINE vec activate(tw_scalar_op activation, vec x) {
    if (activation == TW_SCALAR_SILU) return vec_silu(x);
    return activation == TW_SCALAR_GELU ? vec_gelu(x) : vec_gelu_tanh(x);
}

enum { SILU_PAIRS = VEC_REGISTERS / 8 };

/* SiLU's chain is so long that few vectors would be under way at once. So each stage takes several.
 */
TW_INLINE void silu_pairs(tw_dtype dtype, int pairs, tw_span out, tw_span gate, tw_span up,
                          int64_t first, int64_t ahead) {
    vector_pair divisors[SILU_PAIRS], active[SILU_PAIRS];
    UNROLLED
    for (int64_t j = 0; j < pairs; j++) {
        const vector_pair x = pair_load(dtype, gate.data, first + j * PAIR_LANES);
        divisors[j] = (vector_pair){vec_one_plus_exp(-x.first), vec_one_plus_exp(-x.second)};
    }
    UNROLLED
    for (int64_t j = 0, i = first; j < pairs; j++, i += PAIR_LANES) {
        tw_prefetch_nearest((uintptr_t)tw_span_at(typed(dtype, gate), i).data + (uintptr_t)ahead);
        tw_prefetch_nearest((uintptr_t)tw_span_at(typed(dtype, up), i).data + (uintptr_t)ahead);
        const vector_pair x = pair_load(dtype, gate.data, i);
        active[j] = (vector_pair){x.first / divisors[j].first, x.second / divisors[j].second};
    }
    UNROLLED
    for (int64_t j = 0, i = first; j < pairs; j++, i += PAIR_LANES)
        pair_store(dtype, out.data, i,
                   pair_multiply(pair_round(dtype, active[j]), pair_load(dtype, up.data, i)));
}

TW_INLINE void swiglu_as(tw_dtype dtype, tw_scalar_op activation, tw_span out, tw_span gate,
                         tw_span up, int64_t count, int64_t ahead) {
    int64_t i = 0;
    if (activation == TW_SCALAR_SILU) {
        for (const int64_t step = (int64_t)SILU_PAIRS * PAIR_LANES; i + step <= count; i += step)
            silu_pairs(dtype, SILU_PAIRS, out, gate, up, i, ahead);
        for (; i + PAIR_LANES <= count; i += PAIR_LANES)
            silu_pairs(dtype, 1, out, gate, up, i, ahead);
    }
    for (; i < count; i += VEC_LANES) {
        vec active = activate(activation, span_load(typed(dtype, gate), i, count));
        span_store(typed(dtype, out), i, count,
                   vec_round_to(dtype, active) * span_load(typed(dtype, up), i, count));
    }
}

static void swiglu(tw_scalar_op activation, tw_span out, tw_span gate, tw_span up, int64_t count,
                   int64_t ahead) {
    WITH_DTYPE(out.dtype, swiglu_as, activation, out, gate, up, count, ahead);
}

TW_INLINE void muls_add_as(tw_dtype dtype, tw_span out, tw_span x, tw_span y, float factor,
                           int64_t count) {
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        vec product = vec_round_to(dtype, span_load(typed(dtype, x), i, count) * factor);
        span_store(typed(dtype, out), i, count, product + span_load(typed(dtype, y), i, count));
    }
}

static void muls_add(tw_span out, tw_span x, tw_span y, float factor, int64_t count) {
    WITH_DTYPE(out.dtype, muls_add_as, out, x, y, factor, count);
}

#define LIST_MAP(id, arity, value) [TW_SCALAR_##id] = map_##id,

const tw_row_kernels VEC_EXPORT(rows) = {
    .convert = convert,
    .map = {FLOAT_OPS(LIST_MAP) ARITHMETIC_OPS(LIST_MAP)},
    .sum = sum,
    .sum_squares = sum_squares,
    .sum_deviations = sum_deviations,
    .max = max,
    .sum_parts = sum_parts,
    .add_residual = add_residual,
    .scale = scale,
    .standardise = standardise,
    .rope = rope,
    .swiglu = swiglu,
    .muls_add = muls_add,
};
