/* The kernels that carry a state along tokens. kernels.h says what holds for all kernels.
 *
 * They take one token after another, and never a chunk as a product. So a token's bits do not
 * depend on where its sequence was cut, and a prompt gives the state that decoding would. */
#ifndef TW_KERNELS_RECURRENCES_H
#define TW_KERNELS_RECURRENCES_H

#include "base/recurrence_limits.h"
#include "kernels/kernels.h"

/* Each batch entry is a sequence, and has the state of its own number. Or else B is 1, and the T
 * tokens are those of several sequences, each up to its entry of `ends`. */
typedef struct tw_states {
    const tw_tensor *pool;         /* rows [slots, ...], which is updated in place */
    const tw_tensor *ends, *slots; /* optional; rows i64 [sequences]. Without slots, in order. */
} tw_states;

/* Whether `ends` rise to the last of the tokens, and the slots differ and are in the pool. */
bool tw_states_are_valid(const tw_states *states, int64_t tokens);

/* r(activation(r(bias + sum of weight[c, i] * x[t + 1 + i - taps, c]))), summed from the left. The
 * state, [slots, taps, C], holds the latest inputs. All have one dtype. */
typedef struct tw_convolution_args {
    const tw_tensor *x, *out;       /* rows [B, T, C] */
    const tw_tensor *weight;        /* row-major [C, taps] */
    const tw_tensor *bias;          /* optional; rows [C] */
    const tw_scalar_op *activation; /* optional */
    tw_states states;
} tw_convolution_args;

void tw_causal_conv(const tw_machine *machine, const tw_convolution_args *args);

/* Each head has a matrix S, in a state of f32 [slots, H, K, V]. A token decays S, adds the outer
 * product of its key and a row u, and gives its query times S.
 *
 * In the scan, S decays by exp(dt * rates), and u is dt * v. In the delta rule, S decays by exp(g),
 * u is beta * (v - k S) of the decayed S, and the query is scaled by 1 / sqrt(K). */
typedef struct tw_scan_args {
    const tw_tensor *q, *k;   /* rows [B, T, key heads, K] */
    const tw_tensor *v, *out; /* rows [B, T, H, V] */
    tw_states states;

    const tw_tensor *dt;    /* f32 [B, T, H], or rows [B, T, H, V]; NULL for the delta rule */
    const tw_tensor *rates; /* f32 [H], or with the second, [H, K, V] */

    const tw_tensor *g;    /* f32 [B, T, H], or rows [B, T, H, K] */
    const tw_tensor *beta; /* [B, T, H] */
    bool normalises;       /* q and k are first multiplied by rsqrt(their sum of squares + eps) */
    float eps;
} tw_scan_args;

size_t tw_scan_scratch(const tw_machine *machine, const tw_scan_args *args);
void tw_scan(const tw_machine *machine, const tw_scan_args *args);

#endif
