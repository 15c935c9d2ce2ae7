#include "cost/work.h"

#include <math.h>

static double size_at(const tw_value *value, int axis, const int64_t *symbols) {
    int64_t size;
    return tw_size_evaluate(tw_dim(&value->type, axis), symbols, &size) ? (double)size : 0;
}

static double elements(const tw_value *value, const int64_t *symbols) {
    double count = 1;
    for (int axis = 0; axis < value->type.rank; axis++)
        count *= size_at(value, axis, symbols);
    return count;
}

/* What is only repeated is read once. */
static double bytes_of(const tw_value *value, const int64_t *symbols) {
    double count = fmin(elements(value, symbols), elements(tw_value_base(value), symbols));
    return count * (double)tw_dtype_size(value->type.dtype);
}

static double all_bytes(const tw_node *node, const int64_t *symbols) {
    double bytes = 0;
    for (int i = 0; i < node->operand_count; i++)
        bytes += bytes_of(tw_operand(node, i), symbols);
    for (int i = 0; i < node->result_count; i++)
        if (node->results[i].uses) bytes += bytes_of(&node->results[i], symbols);
    return bytes;
}

/* Of a grouped linear's weights, those that no row reaches even if rows spread as far as they can.
 */
static double idle_bytes(const tw_node *node, const int64_t *symbols) {
    if (!(node->op->traits & TW_TRAIT_GROUPED)) return 0;
    double groups = size_at(tw_operand(node, 1), 0, symbols), bytes = 0;
    double idle = groups - size_at(node->results, 0, symbols);
    for (int i = 0; i < node->arg_count && idle > 0; i++)
        if (tw_op_column_axis(node->op, i) && node->args[i].kind == TW_ARG_TENSOR)
            bytes += bytes_of(node->args[i].value, symbols) * idle / groups;
    return bytes;
}

static tw_work product_work(const tw_node *node, const int64_t *symbols) {
    const tw_value *x = tw_operand(node, 0);
    bool has_nibbles = x->type.dtype == TW_U8;
    double depth = size_at(x, -1, symbols) * (has_nibbles ? 2 : 1);
    return (tw_work){2 * elements(node->results, symbols) * depth,
                     all_bytes(node, symbols) - idle_bytes(node, symbols), x->type.dtype};
}

/* With a context or `causal`, each new token sees the keys up to its own. */
static tw_work attention_work(const tw_node *node, const int64_t *symbols, int64_t context) {
    const tw_value *q = tw_operand(node, 0), *k = tw_operand(node, 1), *v = tw_operand(node, 2);
    double tokens = size_at(q, 2, symbols), keys = size_at(k, 2, symbols);
    if (tw_node_arg(node, "causal").flag) context = 0;
    double read = context < 0 ? keys : fmin(keys, (double)context + tokens);
    double seen = context < 0 ? keys : fmin(keys, (double)context + (tokens + 1) / 2);
    double share = keys > 0 ? read / keys : 0;
    return (tw_work){2 * seen * (elements(q, symbols) + elements(node->results, symbols)),
                     bytes_of(q, symbols) + bytes_of(node->results, symbols) +
                         share * (bytes_of(k, symbols) + bytes_of(v, symbols)),
                     q->type.dtype};
}

tw_work tw_node_work(const tw_node *node, const int64_t *symbols, int64_t context) {
    tw_work work = {.dtype = TW_F32};
    if ((node->op->traits & TW_TRAIT_VIEW) || node->result_count == 0) return work;
    switch (node->op->family) {
    case TW_FAMILY_EDGE: return work;
    case TW_FAMILY_MATMUL:
    case TW_FAMILY_LINEAR:
    case TW_FAMILY_NARROW_LINEAR: return product_work(node, symbols);
    case TW_FAMILY_ATTENTION: return attention_work(node, symbols, context);
    case TW_FAMILY_GATHER: work.bytes = 2 * bytes_of(node->results, symbols); return work;
    case TW_FAMILY_SCATTER:
        work.bytes = 2 * bytes_of(tw_node_arg(node, "source").value, symbols);
        return work;
    default: /* a few operations for each element, which memory bounds on every machine */
        work.ops = elements(node->results, symbols);
        work.bytes = all_bytes(node, symbols);
        return work;
    }
}
