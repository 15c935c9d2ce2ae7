/* The step that every linear becomes: float or quantised, and alone, grouped or with an all-reduce.
 * The lowerings in linear.c and quant_linear.c supply the operands, and say how to pack. */
#ifndef TW_RUNTIME_LOWER_GEMM_H
#define TW_RUNTIME_LOWER_GEMM_H

#include "runtime/lower/lower.h"

/* The parts of an operand, and the step's places. The last are what the weight is made from. */
enum { VALUES, SCALE, OFFSET, PARTS };
enum { OUT, X = TW_REDUCTION_PLACES, BIAS = X + PARTS, ENDS, SCRATCH, PACKED, SOURCES };

/* What the step's `detail` starts with. */
typedef struct tw_gemm_step {
    tw_gemm_args args; /* but for `packed` */
    tw_weight_key key; /* its bytes are those of all the matrices */
    size_t matrix_bytes;
    tw_packer *pack; /* for a weight that is kept; its context is a tw_gemm_call */
} tw_gemm_step;

typedef struct tw_gemm_call {
    const tw_step *step;
    tw_execution *run;
} tw_gemm_call;

/* The packed size of a weight that is a matrix or a stack of them, given that of one matrix. */
size_t tw_stack_bytes(const tw_lowering *l, const tw_tensor *weight, size_t matrix_bytes);

/* Adds the step, and points `gemm` at its tensors. The caller has described the operands, and has
 * filled the places of x's parts and of the `sources`, and PACKED unless the weight is kept. */
void tw_add_gemm_step(tw_lowering *l, tw_action *action, tw_gemm_step *gemm, tw_place *places,
                      int sources);

/* The action, once any weight that is not kept has been packed. */
tw_action tw_run_gemm_step;

#endif
