/* Comparing the results of a check, and showing them and its inputs. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "check/checker.h"
#include "runtime/views.h"

enum { SHOWN_VALUES = 12, FLIPS_IN = 32, FEW_FLIPS = 2 };

/* The order of sums, and the last bits of exp and its kin, relative to a result's largest value. */
static const double F32_NOISE = 0x1p-16;

double tw_element(const tw_tensor *tensor, int64_t position) {
    if (tw_holds_numbers(tensor->dtype)) return tw_tensor_get(tensor, position);
    tw_tensor bytes = *tensor;
    bytes.dtype = TW_U8;
    for (int axis = 0; axis < bytes.rank; axis++)
        bytes.strides[axis] *= (int64_t)tw_dtype_size(tensor->dtype);
    const int byte = (int)tw_tensor_get(&bytes, position), code = byte & 0x7f;
    if (tensor->dtype != TW_F8E4M3 && tensor->dtype != TW_F8E5M2) return byte;
    if (code > (tensor->dtype == TW_F8E4M3 ? 0x7e : 0x7c)) return NAN;
    return byte == code ? code : -code;
}

/* Comparing */

/* How far a change in the last bits of f32 can move a value of this dtype, in a result this large.
 */
static double two_steps(tw_dtype dtype, double largest) {
    if (dtype == TW_BF16) return 0x1p-6 * largest;
    if (dtype == TW_F16) return fmax(0x1p-9 * largest, 0x1p-23);
    return dtype == TW_I8 || dtype == TW_F8E4M3 || dtype == TW_F8E5M2;
}

static tw_difference compare(const tw_tensor *before, const tw_tensor *after, double tolerance) {
    if (!tw_same_extent(before, after))
        return (tw_difference){.disparity = TW_WRONG, .position = -1};
    const int64_t count = tw_tensor_elements(before);
    double largest = 0, worst = 0;
    for (int64_t i = 0; i < count; i++)
        if (isfinite(tw_element(before, i))) largest = fmax(largest, fabs(tw_element(before, i)));
    const bool is_real = before->dtype >= TW_F16 && tw_holds_numbers(before->dtype);
    const double allowed = tolerance * largest + (is_real ? F32_NOISE * largest + FLT_MIN : 0);

    tw_difference found = {0};
    for (int64_t i = 0; i < count; i++) {
        const double a = tw_element(before, i), b = tw_element(after, i);
        if (a == b || (isnan(a) && isnan(b))) continue;
        const double gap = isnan(a - b) ? INFINITY : fabs(a - b);
        found.disparity = TW_SAME;
        found.count += gap > allowed;
        if (gap > worst) found.position = i;
        worst = fmax(worst, gap);
    }
    found.error = worst > 0 ? worst / largest : 0;
    if (found.count == 0) return found;
    found.disparity = worst > allowed + two_steps(before->dtype, largest)         ? TW_WRONG
                      : found.count > FEW_FLIPS && found.count * FLIPS_IN > count ? TW_ROUNDED
                                                                                  : TW_FLIPS;
    return found;
}

tw_difference tw_compare_results(const tw_rank_graphs *before, const tw_rank_graphs *after,
                                 double tolerance) {
    tw_difference worst = {0};
    for (int rank = 0; rank < before->ranks; rank++) {
        const tw_tensors *a = &before->results[rank], *b = &after->results[rank];
        for (int i = 0; i < a->count && i < b->count; i++) {
            tw_difference found = compare(&a->items[i], &b->items[i], tolerance);
            found.rank = rank;
            found.result = i;
            const double error = fmax(worst.error, found.error);
            if (found.disparity > worst.disparity) worst = found;
            worst.error = error;
        }
    }
    return worst;
}

/* Showing */

/* As few digits as tell a value from its neighbours in its dtype. */
static void add_element(tw_text *text, const tw_tensor *tensor, int64_t position) {
    const double value = tw_element(tensor, position);
    if (!tw_dtype_is_float(tensor->dtype) && tensor->dtype != TW_F64 && !isnan(value)) {
        tw_text_printf(text, "%" PRId64, (int64_t)fmin(value, 0x1p62));
        return;
    }
    const int digits = tensor->dtype == TW_BF16 ? 4 : tensor->dtype == TW_F16 ? 5 : 7;
    if (value == 0 || !isfinite(value)) {
        tw_text_add_float(text, value);
        return;
    }
    const double unit = pow(10, digits - 1 - floor(log10(fabs(value))));
    char decimal[64];
    tw_text_printf((tw_text[]){tw_text_over(decimal, sizeof decimal)}, "%" PRId64 "e%d",
                   (int64_t)round(value * unit), -(int)round(log10(unit)));
    tw_text_add_float(text, tw_parse_float(decimal, NULL));
}

void tw_describe_difference(tw_text *text, const tw_rank_graphs *before,
                            const tw_rank_graphs *after, tw_difference found) {
    const tw_tensor *a = &before->results[found.rank].items[found.result];
    const tw_tensor *b = &after->results[found.rank].items[found.result];
    if (before->ranks > 1) tw_text_printf(text, "on rank %d of %d, ", found.rank, before->ranks);
    tw_text_printf(text, "result %d, %s, ", found.result, tw_show_tensor(a).text);
    if (found.position < 0) {
        tw_text_printf(text, "becomes %s", tw_show_tensor(b).text);
        return;
    }
    tw_text_add(text, "has ");
    add_element(text, a, found.position);
    tw_text_add(text, " at [");
    for (int64_t axis = 0, inner = tw_tensor_elements(a); axis < a->rank; axis++) {
        inner /= a->shape[axis];
        tw_text_printf(text, "%s%" PRId64, axis ? ", " : "",
                       found.position / inner % a->shape[axis]);
    }
    tw_text_add(text, "], which becomes ");
    add_element(text, b, found.position);
    tw_text_printf(
        text, "; %" PRId64 " of %" PRId64 " elements differ%s", found.count, tw_tensor_elements(a),
        found.disparity < TW_WRONG ? ", as a rounding that was added or removed makes them" : "");
}

static void add_layout(tw_text *text, const tw_graph *graph, const tw_tensors *inputs, int index) {
    const tw_tensor *tensor = &inputs->items[index];
    for (int axis = 0; axis < tensor->rank && !tw_is_row_major(tensor); axis++)
        tw_text_printf(text, "%s%" PRId64 "%s", axis ? ", " : " with the strides [",
                       tensor->strides[axis], axis == tensor->rank - 1 ? "]" : "");
    const int owner = tw_memory_owner(inputs, index);
    if (owner != index)
        tw_text_printf(text, " in the memory of %s", graph->inputs.items[owner]->name);
}

void tw_describe_inputs(tw_text *text, const tw_rank_graphs *graphs, const tw_tensors *inputs) {
    tw_error error;
    tw_graph *graph = tw_graph_parse(graphs->texts[0], strlen(graphs->texts[0]), "<check>", &error);
    text->failed |= !graph;
    for (int rank = 0; graph && rank < graphs->ranks; rank++) {
        for (int i = 0; i < inputs[rank].count && i < graph->inputs.count; i++) {
            const tw_tensor *tensor = &inputs[rank].items[i];
            const int64_t count = tw_tensor_elements(tensor);
            tw_text_add(text, "\n  ");
            if (graphs->ranks > 1) tw_text_printf(text, "rank %d's ", rank);
            tw_text_printf(text, "%s: %s", graph->inputs.items[i]->name,
                           tw_show_tensor(tensor).text);
            add_layout(text, graph, &inputs[rank], i);
            tw_text_add(text, " = [");
            for (int64_t at = 0; at < count && at < SHOWN_VALUES; at++) {
                tw_text_add(text, at ? ", " : "");
                add_element(text, tensor, at);
            }
            tw_text_add(text, count > SHOWN_VALUES ? ", ...]" : "]");
        }
    }
    tw_graph_free(graph);
}

void tw_describe_statements(tw_text *text, const char *heading, const tw_rank_graphs *graphs) {
    tw_error error;
    tw_graph *graph = tw_graph_parse(graphs->texts[0], strlen(graphs->texts[0]), "<check>", &error);
    if (graph) tw_graph_prune_all(graph);
    char *printed = graph ? tw_graph_print(graph, &error) : NULL;
    text->failed |= !printed;
    tw_text_printf(text, "\n  %s:", heading);
    for (const char *line = printed; line && *line; line += strcspn(line, "\n") + 1)
        if (*line == ' ' && strncmp(line, "  input ", 8) != 0 && strncmp(line, "  symbol ", 9) != 0)
            tw_text_printf(text, "\n  %.*s", (int)strcspn(line, "\n"), line);
    free(printed);
    tw_graph_free(graph);
}
