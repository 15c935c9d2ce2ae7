#include "cost/step.h"

#include <math.h>

static tw_cost_row *row_for(tw_step_cost *cost, const tw_node *node) {
    const char *name = tw_node_name(node);
    int foreign_rows = 0;
    for (tw_cost_row *row = cost->rows; row < cost->rows + cost->row_count; row++) {
        foreign_rows += row->is_foreign;
        if (node->foreign && foreign_rows == TW_MAX_FOREIGN_ROWS) name = node->op->name;
        if (row->name == name || (node->foreign && !strcmp(row->name, name))) return row;
    }
    cost->rows[cost->row_count] = (tw_cost_row){.name = name, .is_foreign = node->foreign != NULL};
    return &cost->rows[cost->row_count++];
}

static void add_timing(tw_step_cost *cost, const tw_node *node, const tw_timing *t, double times) {
    tw_cost_row *row = row_for(cost, node);
    row->count += times;
    row->seconds += times * t->seconds;
    row->ops += times * t->ops;
    row->bytes += times * t->bytes;
    for (int i = 0; i < TW_BOUND_COUNT; i++)
        row->by[i] += times * t->by[i];
    cost->seconds += times * t->seconds;
    cost->lacking |= t->lacking;
}

bool tw_add_step_cost(tw_step_cost *cost, const tw_graph *graph, const tw_scenario *scenario,
                      int times, tw_error *error) {
    tw_timer timer;
    tw_footprint footprint;
    if (!tw_timer_start(&timer, graph, scenario, error) ||
        !tw_footprint_of(graph, scenario->symbols, &footprint, error))
        return false;
    TW_FOR_NODES (node, graph) {
        tw_timing timing;
        if (!tw_time_node(&timer, node, &timing, error)) return false;
        if (timing.seconds > 0) add_timing(cost, node, &timing, times);
    }
    cost->ranks = timer.ranks;
    cost->sharing = timer.sharing;
    cost->footprint.weights += times * footprint.weights;
    cost->footprint.cache += times * footprint.cache;
    cost->footprint.inputs += times * footprint.inputs;
    cost->footprint.working = fmax(cost->footprint.working, footprint.working);
    return true;
}

double tw_step_bytes(const tw_step_cost *cost) {
    const tw_footprint *f = &cost->footprint;
    return cost->sharing * (f->weights + f->cache + f->inputs + f->working);
}
