#include "rounding/budget.h"

#include <stddef.h>

void tw_share_bits(tw_width_choice *layers, int count, double budget) {
    for (int i = 0; i < count; i++) {
        layers[i].chosen = 0;
        budget -= layers[i].bits[0];
    }
    for (;;) {
        tw_width_choice *best = NULL;
        double best_rate = 0;
        int best_width = 0;
        for (tw_width_choice *layer = layers; layer < layers + count; layer++) {
            for (int width = layer->chosen + 1; width < TW_WIDTHS; width++) {
                const double cost = layer->bits[width] - layer->bits[layer->chosen];
                const double rate = (layer->losses[layer->chosen] - layer->losses[width]) / cost;
                if (cost > budget || !(rate > best_rate)) continue;
                best = layer;
                best_rate = rate;
                best_width = width;
            }
        }
        if (!best) return;
        budget -= best->bits[best_width] - best->bits[best->chosen];
        best->chosen = best_width;
    }
}
