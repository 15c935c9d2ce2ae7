/* The definitions of the float operators that work on elements and on rows, in portable C. */
#include <math.h>

#include "kernels/isa/reference/spans.h"
#include "kernels/isa/set.h"

static void convert(tw_span out, tw_span in, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        store(out, i, load(in, i));
}

static float silu(float x) {
    return x / (1 + expf(-x));
}

/* The GELUs take the steps that rules/gelu.rules finds, in the same order. */
static float gelu(float x) {
    return 0.5F * x * (1 + erff(x * (float)M_SQRT1_2));
}

static float gelu_tanh(float x) {
    float u = (float)(M_2_SQRTPI * M_SQRT1_2) * (x + 0.044715F * (x * x * x));
    return 0.5F * x * (1 + tanhf(u));
}

/* Newton's method, from a guess that is within a quarter of the root and below it. */
static float inverse_erf(float y) {
    if (!(fabsf(y) < 1)) return fabsf(y) == 1 ? y * INFINITY : NAN;
    const double target = fabsf(y);
    double x = sqrt(-log1p(-target * target)) / M_2_SQRTPI;
    for (int step = 0; step < 12; step++)
        x += (target - erf(x)) * exp(x * x) / M_2_SQRTPI;
    return copysignf((float)x, y);
}

static float minimum(float a, float b) {
    return a < b || isnan(a) ? a : b;
}

static float maximum(float a, float b) {
    return a > b || isnan(a) ? a : b;
}

#define A load(operands[0], i)
#define B load(operands[1], i)
#define C load(operands[2], i)

#define FLOAT_OPS(X)                                                                               \
    X(NEG, -A)                                                                                     \
    X(ABS, fabsf(A))                                                                               \
    X(FLOOR, floorf(A))                                                                            \
    X(ROUND, nearbyintf(A))                                                                        \
    X(SQRT, sqrtf(A))                                                                              \
    X(RSQRT, 1 / sqrtf(A))                                                                         \
    X(EXP, expf(A))                                                                                \
    X(EXPM1, expm1f(A))                                                                            \
    X(LOG, logf(A))                                                                                \
    X(LOG1P, log1pf(A))                                                                            \
    X(LOG2, log2f(A))                                                                              \
    X(LOG10, log10f(A))                                                                            \
    X(SIN, sinf(A))                                                                                \
    X(COS, cosf(A))                                                                                \
    X(TAN, tanf(A))                                                                                \
    X(TANH, tanhf(A))                                                                              \
    X(ERF, erff(A))                                                                                \
    X(ERFINV, inverse_erf(A))                                                                      \
    X(SIGMOID, 1 / (1 + expf(-A)))                                                                 \
    X(SILU, silu(A))                                                                               \
    X(GELU, gelu(A))                                                                               \
    X(GELU_TANH, gelu_tanh(A))                                                                     \
    X(ADD, A + B)                                                                                  \
    X(SUB, A - B)                                                                                  \
    X(MUL, (A) * (B))                                                                              \
    X(DIV, A / B)                                                                                  \
    X(POW, powf(A, B))                                                                             \
    X(MINIMUM, minimum(A, B))                                                                      \
    X(MAXIMUM, maximum(A, B))                                                                      \
    X(EQ, A == B)                                                                                  \
    X(NE, A != B)                                                                                  \
    X(LT, A < B)                                                                                   \
    X(LE, A <= B)                                                                                  \
    X(FMA, fmaf(A, B, C))

#define DEFINE_MAP(id, value)                                                                      \
    static void map_##id(tw_span out, const tw_span *operands, int64_t count) {                    \
        for (int64_t i = 0; i < count; i++)                                                        \
            store(out, i, (float)(value));                                                         \
    }
FLOAT_OPS(DEFINE_MAP)

static float sum_in_lanes(tw_span in, int64_t count, float centre, bool squares) {
    float lanes[TW_SUM_LANES] = {0};
    for (int64_t i = 0; i < count; i++) {
        float value = load(in, i) - centre;
        lanes[i % TW_SUM_LANES] += squares ? value * value : value;
    }
    for (int half = TW_SUM_LANES / 2; half > 0; half /= 2) {
        for (int lane = 0; lane < half; lane++)
            lanes[lane] += lanes[lane + half];
    }
    return lanes[0];
}

static float sum(tw_span in, int64_t count) {
    return sum_in_lanes(in, count, 0, false);
}

static float sum_squares(tw_span in, int64_t count) {
    return sum_in_lanes(in, count, 0, true);
}

static float sum_deviations(tw_span in, float centre, int64_t count) {
    return sum_in_lanes(in, count, centre, true);
}

static float max(tw_span in, int64_t count) {
    float greatest = -INFINITY;
    for (int64_t i = 0; i < count; i++)
        greatest = maximum(greatest, load(in, i));
    return greatest;
}

static void sum_parts(tw_span out, const char *const *parts, int part_count, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float total = load((tw_span){(void *)parts[0], out.dtype}, i);
        for (int part = 1; part < part_count; part++)
            total += load((tw_span){(void *)parts[part], out.dtype}, i);
        store(out, i, total);
    }
}

static float add_residual(tw_span out, const char *const *parts, int part_count,
                          const void *residual, int64_t count) {
    sum_parts(out, parts, part_count, count);
    map_ADD(out, (tw_span[]){out, {(void *)residual, out.dtype}}, count);
    return sum_squares(out, count);
}

static void scale(tw_span out, tw_span in, const tw_scaling *scaling, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float value = load(in, i) * scaling->factor;
        if (scaling->weight.data) {
            float weight = load(scaling->weight, i);
            if (scaling->weight_offset != 0) weight += scaling->weight_offset;
            value = weight * (scaling->cast_first ? tw_round_to(out.dtype, value) : value);
        }
        if (scaling->bias.data) value = tw_round_to(out.dtype, value) + load(scaling->bias, i);
        store(out, i, value);
    }
}

static void standardise(tw_span out, tw_span in, const tw_standardising *how, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float value = (load(in, i) - how->centre) * how->factor;
        if (how->weight.data) value *= load(how->weight, i);
        if (how->bias.data) value += load(how->bias, i);
        store(out, i, value);
    }
}

static void rope_head(tw_span out, tw_span x, tw_span cos, tw_span sin, bool interleaved,
                      int64_t count) {
    tw_dtype dtype = out.dtype;
    for (int64_t pair = 0; pair < count / 2; pair++) {
        int64_t i = interleaved ? 2 * pair : pair, j = interleaved ? i + 1 : i + count / 2;
        float a = load(x, i), b = load(x, j);
        store(out, i, tw_round_to(dtype, a * load(cos, i)) + tw_round_to(dtype, -b * load(sin, i)));
        store(out, j, tw_round_to(dtype, b * load(cos, j)) + tw_round_to(dtype, a * load(sin, j)));
    }
}

static void rope(const tw_rope_heads *heads) {
    for (int64_t head = 0; head < heads->count; head++)
        rope_head(tw_span_at(heads->out, head * heads->out_stride),
                  tw_span_at(heads->x, head * heads->x_stride), heads->cos, heads->sin,
                  heads->interleaved, heads->width);
}

static float activate(tw_scalar_op activation, float x) {
    if (activation == TW_SCALAR_SILU) return silu(x);
    return activation == TW_SCALAR_GELU ? gelu(x) : gelu_tanh(x);
}

static void swiglu(tw_scalar_op activation, tw_span out, tw_span gate, tw_span up, int64_t count,
                   int64_t ahead) {
    (void)ahead;
    for (int64_t i = 0; i < count; i++)
        store(out, i, tw_round_to(out.dtype, activate(activation, load(gate, i))) * load(up, i));
}

static void muls_add(tw_span out, tw_span x, tw_span y, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        store(out, i, tw_round_to(out.dtype, load(x, i) * factor) + load(y, i));
}

#define LIST_MAP(id, value) [TW_SCALAR_##id] = map_##id,

const tw_row_kernels tw_reference_rows = {
    .convert = convert,
    .map = {FLOAT_OPS(LIST_MAP)},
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
