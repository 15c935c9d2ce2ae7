/* Lowering the activations that round at each step. Each is a chain of its definition's steps. */
#include "runtime/lower/lower.h"

typedef struct steps {
    tw_chain *chain;
    tw_dtype dtype;
    tw_lowering *l;
    tw_place places[1 + TW_CHAIN_INPUTS];
} steps;

static int input(steps *s, tw_place place) {
    s->places[1 + s->chain->input_count] = tw_repeated(place, &s->places->tensor);
    return s->chain->input_count++;
}

static int number(steps *s, double value) {
    return input(s, tw_constant(s->l, TW_FLOAT(value), TW_F32));
}

/* `b` is -1 for an operator with one operand. */
static int step(steps *s, tw_scalar_op op, int a, int b) {
    s->chain->links[s->chain->link_count] =
        (tw_chain_link){TW_LINK_MAP, op, s->dtype, 1 + (b >= 0), {a, b}};
    return TW_CHAIN_INPUTS + s->chain->link_count++;
}

static void clamped_swiglu(steps *s, int x) {
    const double most = tw_node_arg(s->l->node, "limit").number;
    const int limit = number(s, most), least = number(s, -most), one = number(s, 1);
    const int alpha = number(s, tw_node_arg(s->l->node, "alpha").number);
    const int gate = step(s, TW_SCALAR_MINIMUM, x, limit);
    const int opening = step(s, TW_SCALAR_SIGMOID, step(s, TW_SCALAR_MUL, gate, alpha), -1);
    const int gated = step(s, TW_SCALAR_MUL, gate, opening);
    const int raised = step(s, TW_SCALAR_MAXIMUM, input(s, tw_argument(s->l, "up")), least);
    step(s, TW_SCALAR_MUL, step(s, TW_SCALAR_ADD, step(s, TW_SCALAR_MINIMUM, raised, limit), one),
         gated);
}

static void stepwise_gelu(steps *s, int x) {
    const int cube = s->dtype == TW_F16 ? step(s, TW_SCALAR_POW, x, number(s, 3))
                                        : step(s, TW_SCALAR_MUL, step(s, TW_SCALAR_MUL, x, x), x);
    const int bent = step(s, TW_SCALAR_ADD, step(s, TW_SCALAR_MUL, cube, number(s, 0.044715)), x);
    const int curve =
        step(s, TW_SCALAR_TANH, step(s, TW_SCALAR_MUL, bent, number(s, 0.7978845608028654)), -1);
    const int doubled = step(s, TW_SCALAR_ADD, curve, number(s, 1));
    step(s, TW_SCALAR_MUL, step(s, TW_SCALAR_MUL, x, number(s, 0.5)), doubled);
}

void tw_lower_stepwise(tw_lowering *l) {
    steps s = {TW_NEW(&l->schedule->arena, tw_chain, 1),
               l->node->results->type.dtype,
               l,
               {tw_result(l, l->node->results)}};
    (tw_node_is(l->node, TW_OP_STEPWISE_GELU) ? stepwise_gelu
                                              : clamped_swiglu)(&s, input(&s, tw_argument(l, "x")));
    tw_add_step(l, tw_run_chain, s.places, 1 + s.chain->input_count)->detail = s.chain;
}
