/* Sharing out a budget of bits among layers. */
#ifndef TW_ROUNDING_BUDGET_H
#define TW_ROUNDING_BUDGET_H

enum { TW_WIDTHS = 4 };

/* What a layer would take, and the harm that it would do, at each width from the narrowest on. */
typedef struct tw_width_choice {
    double bits[TW_WIDTHS], losses[TW_WIDTHS];
    int chosen;
} tw_width_choice;

/* Starts each at its narrowest, even if that exceeds the budget. It then keeps widening the layer
 * that gains most for each bit, of those that the budget allows. */
void tw_share_bits(tw_width_choice *layers, int count, double budget);

#endif
