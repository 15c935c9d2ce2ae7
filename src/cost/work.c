/* Work follows from a node's family, traits and types. An operator of no known family, a foreign
 * one included, reads its operands and writes its results, and multiplies by any matrices of
 * weights.
 */
#include "cost/work.h"

#include <math.h>

/* Vector operations for each element, about as kernels spend them. */
enum { PLAIN_OPS = 2, ROW_OPS = 6, FUNCTION_OPS = 12 };

static double size_at(const tw_value *value, int axis, const int64_t *symbols) {
    int64_t size;
    if (value->type.rank < (axis < 0 ? -axis : axis + 1)) return 1;
    return tw_size_evaluate(tw_dim(&value->type, axis), symbols, &size) && size > 0 ? (double)size
                                                                                    : 0;
}

static double elements_of(const tw_value *value, const int64_t *symbols) {
    double count = 1;
    for (int axis = 0; axis < value->type.rank; axis++)
        count *= size_at(value, axis, symbols);
    return count;
}

double tw_bytes_of(const tw_value *value, const int64_t *symbols) {
    return elements_of(value, symbols) * (double)tw_dtype_size(value->type.dtype);
}

bool tw_is_prepared(const tw_value *value) {
    return !tw_node_is(tw_value_base(value)->node, TW_OP_FULL) && tw_value_is_constant(value);
}

double tw_bytes_read(const tw_value *value, const int64_t *symbols) {
    return fmin(tw_bytes_of(value, symbols), tw_bytes_of(tw_value_base(value), symbols));
}

static double all_bytes(const tw_node *node, const int64_t *symbols) {
    double bytes = 0;
    for (int i = 0; i < node->operand_count; i++)
        bytes += tw_bytes_read(tw_operand(node, i), symbols);
    for (int i = 0; i < node->result_count; i++)
        if (node->results[i].uses) bytes += tw_bytes_of(&node->results[i], symbols);
    return bytes;
}

static double ratio(double amount, double count) {
    return count > 0 ? amount / count : 0;
}

/* Products */

/* A stack of weights holds experts. Rows are taken to choose among them evenly and at random, and
 * only the chosen are read. */
static double chosen_experts(const tw_value *weight, double rows, const int64_t *symbols) {
    const double experts = size_at(weight, -3, symbols);
    return experts > 0 ? experts * (1 - pow(1 - 1 / experts, rows)) : 0;
}

static double chosen_bytes(const tw_value *weight, double rows, const int64_t *symbols) {
    return tw_bytes_read(weight, symbols) *
           ratio(chosen_experts(weight, rows, symbols), size_at(weight, -3, symbols));
}

/* From the work as if all rows met one matrix, and all were read. */
static void route(tw_work *work, const tw_node *node, const int64_t *symbols) {
    const tw_value *weight = tw_operand(node, 1);
    const double rows = work->rows, experts = chosen_experts(weight, rows, symbols);
    for (int i = 1; i < node->operand_count; i++) {
        const tw_value *stack = tw_operand(node, i);
        if (i == 1 || (stack->type.rank == 3 && tw_is_prepared(stack)))
            work->bytes -= tw_bytes_read(stack, symbols) - chosen_bytes(stack, rows, symbols);
    }
    work->is_routed = true;
    work->rows = ratio(rows, experts);
    work->right_elements *= experts;
    work->right_bytes = chosen_bytes(weight, rows, symbols);
}

static tw_work product_work(const tw_node *node, const int64_t *symbols) {
    const tw_value *x = tw_operand(node, 0), *weight = tw_operand(node, 1);
    const double results = elements_of(node->results, symbols);
    const double packing = x->type.dtype == TW_U8 ? 2 : 1;
    tw_work work = {TW_WORK_PRODUCT,
                    .bytes = all_bytes(node, symbols),
                    .dtype = x->type.dtype,
                    .columns = size_at(node->results, -1, symbols),
                    .depth = size_at(x, -1, symbols) * packing,
                    .left_elements = elements_of(x, symbols) * packing,
                    .right_bytes = tw_bytes_read(weight, symbols)};
    work.ops = 2 * results * work.depth;
    work.right_elements = work.columns * work.depth;
    work.rows = ratio(results, work.columns);
    work.has_bf16_weight =
        weight->type.dtype == TW_BF16 && node->op->code != TW_OP_MATMUL && tw_is_prepared(weight);
    if (node->op->traits & TW_TRAIT_GROUPED)
        route(&work, node, symbols);
    else if (weight->type.rank > 2)
        work.rows = size_at(x, -2, symbols);
    const tw_node *maker = tw_value_base(x)->node;
    if (tw_node_is(maker, TW_OP_GATHER)) maker = tw_value_base(tw_operand(maker, 0))->node;
    work.has_headroom = work.dtype == TW_I8 && tw_node_arg(maker, "rotation").kind != TW_ARG_NONE;
    const tw_weight_format *format = node->op->format;
    work.is_mixed =
        format && (format->activations != format || weight->type.dtype != x->type.dtype);
    return work;
}

/* With a context or `causal`, each new token sees the keys up to its own. The query heads that
 * share a KV head are the rows of one product. */
static tw_work attention_work(const tw_node *node, const int64_t *symbols, int64_t context) {
    const tw_value *q = tw_operand(node, 0), *k = tw_operand(node, 1), *v = tw_operand(node, 2);
    double tokens = size_at(q, 2, symbols), keys = size_at(k, 2, symbols);
    if (tw_node_arg(node, "causal").flag) context = 0;
    double read = context < 0 ? keys : fmin(keys, (double)context + tokens);
    double seen = context < 0 ? keys : fmin(keys, (double)context + (tokens + 1) / 2);
    return (tw_work){
        TW_WORK_ATTENTION,
        .ops = 2 * seen * (elements_of(q, symbols) + elements_of(node->results, symbols)),
        .bytes = tw_bytes_read(q, symbols) + tw_bytes_of(node->results, symbols) +
                 ratio(read, keys) * (tw_bytes_read(k, symbols) + tw_bytes_read(v, symbols)),
        .dtype = q->type.dtype,
        .rows = tokens * ratio(size_at(q, 1, symbols), size_at(k, 1, symbols)),
        .columns = seen,
        .depth = INFINITY};
}

/* Each token updates all of its sequence's state, and reads it. */
static tw_work recurrence_work(const tw_node *node, const int64_t *symbols) {
    const double rows = size_at(&node->results[1], -2, symbols);
    const double each = tw_node_is(node, TW_OP_CAUSAL_CONV)      ? 2
                        : tw_node_is(node, TW_OP_SELECTIVE_SCAN) ? 5
                                                                 : 7;
    return (tw_work){TW_WORK_VECTOR, .ops = each * rows * elements_of(node->results, symbols),
                     .bytes = all_bytes(node, symbols), .dtype = TW_F32};
}

/* Everything else */

static bool is_function(const tw_op *op) {
    return op->family == TW_FAMILY_SWIGLU || op->family == TW_FAMILY_STEPWISE ||
           op->code == TW_OP_SOFTMAX ||
           (op->family == TW_FAMILY_ELEMENTWISE && op->domain == TW_DOMAIN_REAL);
}

static double ops_per_element(const tw_op *op) {
    const tw_family family = op->family;
    if (family == TW_FAMILY_QUANTISE) return TW_QUANTISER_OPS;
    const bool is_plain = family == TW_FAMILY_REDUCE || family == TW_FAMILY_CAT ||
                          (op->traits & (TW_TRAIT_POINTWISE | TW_TRAIT_CHEAP));
    const double own = is_function(op) ? FUNCTION_OPS : is_plain ? PLAIN_OPS : ROW_OPS;
    return own + (op->quantiser ? TW_QUANTISER_OPS : 0);
}

static tw_work vector_work(const tw_node *node, const int64_t *symbols) {
    double elements = node->operand_count ? elements_of(tw_operand(node, 0), symbols) : 0;
    if (node->result_count) elements = fmax(elements, elements_of(node->results, symbols));
    return (tw_work){TW_WORK_VECTOR, .ops = elements * ops_per_element(node->op),
                     .bytes = all_bytes(node, symbols), .dtype = TW_F32};
}

static tw_work copying_work(const tw_value *copied, const int64_t *symbols) {
    return (tw_work){TW_WORK_VECTOR, .ops = elements_of(copied, symbols),
                     .bytes = 2 * tw_bytes_of(copied, symbols), .dtype = TW_F32};
}

/* Operators of no known family */

/* A matrix, or a stack of them, with one side as long as the rows of the first operand. */
static bool is_factor(const tw_node *node, const tw_value *weight) {
    const tw_type *x = &tw_operand(node, 0)->type, *type = &weight->type;
    if (x->rank == 0 || type->rank < 2 || type->rank > 3 || !tw_is_prepared(weight)) return false;
    if (tw_size_is(tw_dim(type, -1), 1) || tw_size_is(tw_dim(type, -2), 1)) return false;
    return tw_size_equal(tw_dim(x, -1), tw_dim(type, -1)) ||
           tw_size_equal(tw_dim(x, -1), tw_dim(type, -2));
}

/* Each row goes to one expert, unless a table of indices sends it to several. */
static double routed_rows(const tw_node *node, const int64_t *symbols) {
    const tw_value *x = tw_operand(node, 0);
    double rows = ratio(elements_of(x, symbols), size_at(x, -1, symbols));
    for (int i = 1; i < node->operand_count; i++) {
        const tw_value *indices = tw_operand(node, i);
        const tw_dtype dtype = indices->type.dtype;
        if ((dtype == TW_I32 || dtype == TW_I64) && indices->type.rank > 1 &&
            !tw_is_prepared(indices))
            rows = fmax(rows, elements_of(indices, symbols));
    }
    return rows;
}

static tw_work inferred_work(const tw_node *node, const int64_t *symbols) {
    tw_work work = vector_work(node, symbols);
    for (int i = 1; i < node->operand_count; i++) {
        const tw_value *x = tw_operand(node, 0), *weight = tw_operand(node, i);
        if (!is_factor(node, weight)) continue;
        if (work.kind != TW_WORK_PRODUCT)
            work = (tw_work){TW_WORK_PRODUCT, .bytes = work.bytes, .dtype = x->type.dtype,
                             .left_elements = elements_of(x, symbols)};
        const double rows = routed_rows(node, symbols);
        const double experts = chosen_experts(weight, rows, symbols);
        work.is_routed = weight->type.rank == 3;
        work.rows = ratio(rows, experts);
        work.columns = size_at(weight, -1, symbols);
        work.depth = size_at(weight, -2, symbols);
        work.ops += 2 * rows * work.columns * work.depth;
        work.bytes -= tw_bytes_read(weight, symbols) - chosen_bytes(weight, rows, symbols);
        work.right_bytes += chosen_bytes(weight, rows, symbols);
        work.right_elements += experts * work.columns * work.depth;
        work.is_mixed |= weight->type.dtype != x->type.dtype;
    }
    return work;
}

/* Nodes */

static double ending_bytes(const tw_node *collective, const int64_t *symbols) {
    const tw_value *residual = tw_arg_value(tw_node_arg(collective, "residual"));
    const tw_value *sum = tw_node_result(collective, "sum");
    return residual ? tw_bytes_of(residual, symbols) * (sum && sum->uses ? 2 : 1) : 0;
}

tw_work tw_ending_work(const tw_node *collective, const int64_t *symbols) {
    if (tw_op_param(collective->op, "residual") < 0) return (tw_work){.dtype = TW_F32};
    return (tw_work){TW_WORK_VECTOR, .ops = ROW_OPS * elements_of(collective->results, symbols),
                     .bytes = ending_bytes(collective, symbols), .dtype = TW_F32};
}

tw_work tw_node_work(const tw_node *node, const int64_t *symbols, int64_t context) {
    tw_work work = {.dtype = TW_F32};
    if ((node->op->traits & TW_TRAIT_VIEW) || tw_is_write(node)) return work;
    if (node->op->traits & (TW_TRAIT_POINTWISE | TW_TRAIT_ROWWISE))
        return vector_work(node, symbols);
    switch (node->op->family) {
    case TW_FAMILY_EDGE:
    case TW_FAMILY_BLOCKS: return work;
    case TW_FAMILY_STORE: {
        const tw_family maker = tw_value_base(tw_operand(node, 1))->node->op->family;
        const bool is_in_place = maker == TW_FAMILY_SCATTER || maker == TW_FAMILY_RECURRENCE;
        return is_in_place ? work : copying_work(tw_operand(node, 1), symbols);
    }
    case TW_FAMILY_RECURRENCE: return recurrence_work(node, symbols);
    case TW_FAMILY_ALL_REDUCE:
        if (tw_op_param(node->op, "mat2") < 0) return work;
        work = product_work(node, symbols);
        work.bytes -= ending_bytes(node, symbols);
        return work;
    case TW_FAMILY_MATMUL:
    case TW_FAMILY_LINEAR:
    case TW_FAMILY_QUANT_LINEAR: return product_work(node, symbols);
    case TW_FAMILY_ATTENTION: return attention_work(node, symbols, context);
    case TW_FAMILY_GATHER: return copying_work(node->results, symbols);
    case TW_FAMILY_SCATTER: return copying_work(tw_node_arg(node, "source").value, symbols);
    case TW_FAMILY_CAT:
    case TW_FAMILY_QKV: return vector_work(node, symbols);
    default: return inferred_work(node, symbols);
    }
}
