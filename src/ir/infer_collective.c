/* The shape rules of the collectives. */
#include "ir/shape_rule.h"

int tw_group_position(tw_arg rank, tw_arg group) {
    for (int i = 0; i < group.count; i++)
        if (tw_arg_identical(group.items[i], rank)) return i;
    return -1;
}

bool tw_expect_group(const call *c) {
    tw_arg rank = arg(c, "rank"), group = arg(c, "rank_group");
    for (int i = 0; i < group.count; i++)
        if (tw_group_position(group.items[i], group) != i)
            return REFUSE(c, "rank_group is %s, which repeats a rank", tw_show_arg(group).text);
    return tw_group_position(rank, group) >= 0 ||
           REFUSE(c, "rank %s is not in rank_group, %s", tw_show_arg(rank).text,
                  tw_show_arg(group).text);
}

static bool infer_product(const call *c, tw_type *product) {
    if (!expect_floats(c, "mat1", 1) || !expect_floats(c, "mat2", 2)) return false;
    const tw_type *rows = type_of(c, "mat1");
    tw_size columns = tw_dim(type_of(c, "mat2"), -1);
    *product = with_width(*rows, columns);
    return expect_type(c, "mat2", &(tw_type){rows->dtype, 2, {tw_dim(rows, -1), columns}}) &&
           expect_vector(c, "bias", rows->dtype, columns);
}

bool tw_infer_all_reduce(const call *c) {
    bool has_norm = tw_op_param(c->op, "residual") >= 0;
    tw_type sum = c->args[0].value->type;
    if (!(tw_op_param(c->op, "mat2") >= 0 ? infer_product(c, &sum)
                                          : expect_floats(c, "x", has_norm)))
        return false;
    c->results[0] = c->results[1] = sum;
    return !has_norm ||
           (expect_type(c, "residual", &sum) && expect_weight(c, "weight", tw_dim(&sum, -1)));
}

/* Gathering what is not a block takes all ranks to hold as much as this one. */
bool tw_infer_blocks(const call *c) {
    tw_arg group = arg(c, "rank_group");
    tw_type *out = c->results;
    *out = *type_of(c, "x");
    tw_size *size = &out->dims[out->rank + arg(c, "dim").size.constant];
    tw_block ours = {*size, tw_group_position(arg(c, "rank"), group), group.count}, given;
    if (c->op->code == TW_OP_REDUCE_SCATTER) {
        *size = tw_size_block(c->sizes, ours);
        return expect_floats(c, "x", 1);
    }
    if (!tw_size_is_block(*size, &given)) {
        *size = apply(c, TW_SIZE_MUL, *size, tw_size_of(group.count));
        return true;
    }
    *size = given.whole;
    return (given.index == ours.index && given.count == ours.count) ||
           REFUSE(c, "x is %s, but this rank holds block %d of %d",
                  tw_show_type(type_of(c, "x")).text, (int)ours.index, group.count);
}
