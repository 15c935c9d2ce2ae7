#include "cost/timing.h"

#include <math.h>

/* A product that is fused with its all-reduce runs in tiles, so that each is sent while the next is
 * computed. */
enum { TILE_ROWS = 256, MOST_TILES = 4 };

/* Widening to bytes makes four elements in the time that widening to floats makes one. */
enum { BYTES_PER_LANE = 4 };

/* For each element of a widened copy: it is read, written in 16 bits, and read again. */
enum { COPY_BYTES = 4 };

const char *tw_bound_name(tw_bound bound) {
    static const char *const NAMES[] = {"compute", "memory", "launch", "link", "host"};
    return (unsigned)bound < TW_BOUND_COUNT ? NAMES[bound] : NULL;
}

tw_bound tw_main_bound(const double *by) {
    int most = 0;
    for (int i = 1; i < TW_BOUND_COUNT; i++)
        if (by[i] > by[most]) most = i;
    return (tw_bound)most;
}

/* Ranks */

static bool place_group(tw_timer *timer, const tw_node *collective, tw_error *error) {
    const tw_arg group = tw_node_arg(collective, "rank_group");
    if (tw_arg_identical(group, timer->group)) return true;
    timer->group = group;
    return tw_spread_of(timer->scenario->device, group, timer->scenario->ranks_per_host,
                        &timer->spread, error);
}

bool tw_timer_start(tw_timer *timer, const tw_graph *graph, const tw_scenario *scenario,
                    tw_error *error) {
    *timer = (tw_timer){
        .scenario = scenario, .ranks = 1, .sharing = 1, .head = tw_quantised_head(graph)};
    TW_FOR_NODES (node, graph) {
        if (!(node->op->traits & TW_TRAIT_COLLECTIVE)) continue;
        if (!place_group(timer, node, error)) return false;
        if (timer->spread.ranks <= timer->ranks) continue;
        timer->ranks = timer->spread.ranks;
        timer->sharing = tw_ranks_sharing(scenario->device, &timer->spread);
    }
    return true;
}

/* Kernels */

static tw_precision precision_of(tw_dtype dtype) {
    switch (dtype) {
    case TW_F16: return TW_PRECISION_F16;
    case TW_BF16: return TW_PRECISION_BF16;
    case TW_I8: return TW_PRECISION_INT8;
    case TW_F8E4M3:
    case TW_F8E5M2: return TW_PRECISION_FP8;
    case TW_U8: return TW_PRECISION_FP4;
    default: return TW_PRECISION_F32;
    }
}

/* That of the narrowest precision that the device has and that can stand in; failing all, that of
 * its vector units. */
static double matrix_rate(const tw_device *device, tw_precision precision) {
    const tw_precision stand_ins[] = {precision,
                                      precision == TW_PRECISION_FP4 ? TW_PRECISION_FP8 : precision,
                                      TW_PRECISION_BF16, TW_PRECISION_F16, TW_PRECISION_F32};
    for (int i = 0; i < (precision == TW_PRECISION_F32 ? 1 : TW_COUNT_OF(stand_ins)); i++)
        if (device->matrix_rates[stand_ins[i]] > 0) return device->matrix_rates[stand_ins[i]];
    return device->vector_rate;
}

/* Each side has a cost that the others share, such as loading a weight for the rows that meet it.
 * At a length of `half`, it is as great as the products' own. Kernels change their tiles for a
 * shorter side, so that it is never greater. */
static double overhead(double side, double half) {
    return side > half ? half / side : half > 0;
}

static double arithmetic_seconds(const tw_device *device, const tw_work *work, double tiles) {
    if (work->kind == TW_WORK_VECTOR) return work->ops / device->vector_rate;
    const double rate = matrix_rate(device, precision_of(work->dtype)) * device->matrix_efficiency *
                        (work->kind == TW_WORK_ATTENTION ? device->attention_efficiency : 1) *
                        (work->is_routed ? device->expert_efficiency : 1) *
                        (work->has_headroom ? device->rotated_speed : 1);
    return work->ops / rate *
           (1 + overhead(work->rows / tiles, device->half_rows) +
            overhead(work->columns, device->half_width) +
            overhead(work->depth, device->half_width));
}

static double memory_rate(const tw_device *device) {
    return device->bandwidth * device->memory_efficiency;
}

static bool lacks(const tw_device *device, const tw_work *work) {
    const tw_precision precision = precision_of(work->dtype);
    return work->kind != TW_WORK_VECTOR && precision != TW_PRECISION_F32 &&
           device->matrix_rates[precision] == 0;
}

/* A weight is widened as it is read. Where the device lacks the first factor's dtype, a kernel
 * before the product also writes a copy of that in 16 bits. */
static double widening_seconds(const tw_device *device, const tw_work *work, double tiles) {
    const double rate = device->widening_rate > 0 ? device->widening_rate : device->vector_rate;
    const double weight = tiles * work->right_elements / rate;
    if (!lacks(device, work))
        return work->is_mixed ? weight / (work->dtype == TW_I8 ? BYTES_PER_LANE : 1) : 0;
    return weight + device->launch +
           work->left_elements * fmax(1 / rate, COPY_BYTES / memory_rate(device));
}

/* Arithmetic and memory overlap, though in a product perhaps not wholly. Widening hides behind
 * neither, and so is never free. */
static void add_kernel(const tw_timer *timer, const tw_work *work, double tiles, tw_timing *t) {
    const tw_device *device = timer->scenario->device;
    if (work->kind == TW_WORK_NONE) return;
    const double readings = tiles * (work->has_bf16_weight ? device->bf16_weight_share : 1);
    const double bytes = work->bytes + (readings - 1) * work->right_bytes;
    const double memory = timer->sharing * bytes / memory_rate(device) /
                          (work->kind == TW_WORK_ATTENTION ? device->cache_efficiency : 1);
    const double arithmetic = timer->sharing * arithmetic_seconds(device, work, tiles);
    const double widening = timer->sharing * widening_seconds(device, work, tiles);
    const double extra = work->kind == TW_WORK_VECTOR ? 0 : device->matrix_extra;
    const double unhidden = work->kind == TW_WORK_PRODUCT ? device->unhidden_share : 0;
    const double both = fmax(memory, arithmetic) + unhidden * fmin(memory, arithmetic);
    t->by[memory >= arithmetic ? TW_BOUND_MEMORY : TW_BOUND_COMPUTE] += both;
    t->by[TW_BOUND_COMPUTE] += widening;
    t->by[TW_BOUND_LAUNCH] += extra;
    t->busy += both + widening + extra;
    t->ops += work->ops;
    t->bytes += work->bytes;
    if (lacks(device, work)) t->lacking |= 1U << precision_of(work->dtype);
}

double tw_kernel_seconds(const tw_timer *timer, const tw_work *work) {
    tw_timing timing = {0};
    add_kernel(timer, work, 1, &timing);
    return timing.busy + timer->scenario->device->launch;
}

/* Nodes */

/* Each tile reads the weight and starts a collective of its own, and only a part of the shorter of
 * the two kinds of work hides behind the other. So such a fusion can lose. */
static void time_collective(const tw_timer *timer, const tw_node *node, const tw_work *product,
                            tw_timing *t) {
    const tw_device *device = timer->scenario->device;
    const int64_t *symbols = timer->scenario->symbols;
    const tw_value *whole =
        tw_node_is(node, TW_OP_REDUCE_SCATTER) ? tw_operand(node, 0) : node->results;
    const double tiles = fmax(1, fmin(floor(product->rows / TILE_ROWS), MOST_TILES));
    const tw_work ending = tw_ending_work(node, symbols);
    add_kernel(timer, product, tiles, t);
    add_kernel(timer, &ending, 1, t);
    t->transfer = tw_collective_seconds(device, &timer->spread, tw_bytes_of(whole, symbols), tiles,
                                        node->op->family != TW_FAMILY_BLOCKS);
    t->by[TW_BOUND_LINK] = t->transfer;
    t->seconds = t->transfer - device->overlap * (tiles - 1) / tiles * fmin(t->busy, t->transfer);
}

static bool is_done_beforehand(const tw_node *node) {
    return node->result_count > 0 && !node->foreign && tw_value_is_constant(node->results);
}

bool tw_time_node(tw_timer *timer, const tw_node *node, tw_timing *timing, tw_error *error) {
    const tw_scenario *scenario = timer->scenario;
    tw_work work = tw_node_work(node, scenario->symbols, scenario->context);
    /* The pass `headroom` does not run in an estimate. It would spare the head. */
    if (scenario->lacks_headroom || node == timer->head) work.has_headroom = false;
    *timing = (tw_timing){0};
    if (node->op->traits & TW_TRAIT_COLLECTIVE) {
        if (!place_group(timer, node, error)) return false;
        time_collective(timer, node, &work, timing);
    } else if (work.kind == TW_WORK_NONE || is_done_beforehand(node)) {
        return true;
    } else {
        add_kernel(timer, &work, 1, timing);
    }
    timing->by[TW_BOUND_LAUNCH] += scenario->device->launch;
    timing->busy += scenario->device->launch;
    timing->seconds += timing->busy;
    return true;
}
