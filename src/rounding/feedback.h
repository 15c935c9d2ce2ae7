/* Rounding a weight with error feedback, as GPTQ does: each column along K is rounded in turn, and
 * those that are left make up for its error, as far as the inputs are correlated. */
#ifndef TW_ROUNDING_FEEDBACK_H
#define TW_ROUNDING_FEEDBACK_H

#include "rounding/hessian.h"

/* Each has an element, or a row, for each of the weight's rows. */
typedef struct tw_rounded_rows {
    uint8_t *codes;
    uint16_t *scales; /* bf16, for each tw_rotated_group */
    float *errors; /* the mean square of what rounding adds to that row's results, with damping */
} tw_rounded_rows;

/* `weight` is [N, K], of any floats and strides, and is rotated as the inputs were. The format has
 * fewer than 8 bits. The arena lends working memory. */
void tw_round_with_feedback(const tw_machine *machine, tw_arena *arena, const tw_hessian *hessian,
                            const tw_tensor *weight, const tw_weight_format *format,
                            tw_rounded_rows out);

#endif
