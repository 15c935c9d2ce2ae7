/* The operators that work element by element. This one list feeds the IR's operator table and the
 * kernels. A row is (ID, name, operands, domain, commutes); the domain says which dtypes it takes:
 *
 *   REAL      floats
 *   NUMBER    floats and integers; integers wrap
 *   BITS      integers and booleans
 *   COMPARE   floats, integers and booleans, giving a boolean
 *
 * Each means what PyTorch's operator of that name means, NaN and infinities included. */
#ifndef TW_BASE_SCALAR_OPS_H
#define TW_BASE_SCALAR_OPS_H

#define TW_SCALAR_OPS(X)                                                                           \
    X(NEG, neg, 1, NUMBER, false)                                                                  \
    X(ABS, abs, 1, NUMBER, false)                                                                  \
    X(FLOOR, floor, 1, REAL, false)                                                                \
    X(ROUND, round, 1, REAL, false) /* ties to even */                                             \
    X(SQRT, sqrt, 1, REAL, false)                                                                  \
    X(RSQRT, rsqrt, 1, REAL, false) /* 1 / sqrt(x), both correctly rounded in fp32 */              \
    X(EXP, exp, 1, REAL, false)                                                                    \
    X(EXPM1, expm1, 1, REAL, false)                                                                \
    X(LOG, log, 1, REAL, false)                                                                    \
    X(LOG1P, log1p, 1, REAL, false)                                                                \
    X(LOG2, log2, 1, REAL, false)                                                                  \
    X(LOG10, log10, 1, REAL, false)                                                                \
    X(SIN, sin, 1, REAL, false)                                                                    \
    X(COS, cos, 1, REAL, false)                                                                    \
    X(TAN, tan, 1, REAL, false)                                                                    \
    X(TANH, tanh, 1, REAL, false)                                                                  \
    X(ERF, erf, 1, REAL, false)                                                                    \
    X(ERFINV, erfinv, 1, REAL, false)                                                              \
    X(SIGMOID, sigmoid, 1, REAL, false)                                                            \
    X(SILU, silu, 1, REAL, false)                                                                  \
    X(GELU, gelu, 1, REAL, false)                                                                  \
    X(GELU_TANH, gelu_tanh, 1, REAL, false)                                                        \
    X(BITWISE_NOT, bitwise_not, 1, BITS, false)                                                    \
    X(ADD, add, 2, NUMBER, true)                                                                   \
    X(SUB, sub, 2, NUMBER, false)                                                                  \
    X(MUL, mul, 2, NUMBER, true)                                                                   \
    X(DIV, div, 2, REAL, false)                                                                    \
    X(POW, pow, 2, REAL, false)                                                                    \
    X(MINIMUM, minimum, 2, NUMBER, true)                                                           \
    X(MAXIMUM, maximum, 2, NUMBER, true)                                                           \
    X(BITWISE_AND, bitwise_and, 2, BITS, true)                                                     \
    X(BITWISE_OR, bitwise_or, 2, BITS, true)                                                       \
    X(BITWISE_XOR, bitwise_xor, 2, BITS, true)                                                     \
    X(EQ, eq, 2, COMPARE, true)                                                                    \
    X(NE, ne, 2, COMPARE, true)                                                                    \
    X(LT, lt, 2, COMPARE, false)                                                                   \
    X(LE, le, 2, COMPARE, false)                                                                   \
    X(FMA, fma, 3, REAL, true) /* a * b + c, with one fp32 rounding */

typedef enum tw_scalar_op {
#define TW_SCALAR_ID(id, name, operands, domain, commutes) TW_SCALAR_##id,
    TW_SCALAR_OPS(TW_SCALAR_ID)
#undef TW_SCALAR_ID
        TW_SCALAR_OP_COUNT
} tw_scalar_op;

#endif
